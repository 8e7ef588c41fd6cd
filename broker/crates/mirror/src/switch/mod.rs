//! Runs a switch, which makes this cluster the truth for some forwarded topics. The mirror's
//! coordinator does so.
//!
//! 1. It checks that the copies keep up and that no client is direct, and plans the fence.
//! 2. `Draining`: new transactions wait, and the open ones end.
//! 3. `Holding`: writes and group calls wait, and those on their way land. The fence goes up, the
//!    groups are imported, and the copies reach the source's ends.
//! 4. One decision of the controller stops the topics. Their leaders do the rest by themselves.
//!
//! Any failure before that decision calls the switch off, and what was held goes to the source
//! after all. The switch is stored in the metadata, so whoever coordinates the mirror next can call
//! it off too.

mod calling_off;
mod holding;
mod preparing;

use std::sync::Arc;

use ferry_env::Lifetime;
use ferry_metadata::ClusterImage;
use ferry_wire::ApiError;
use ferry_wire::forwarding::PromoteMirrorRequest;
use ferry_wire::mirror::{ChangedTopic, DesiredState, ForwardingState};
use kafka_protocol::ResponseError;
use tokio::sync::{Mutex, oneshot};

use self::calling_off::call_off;
use crate::channel::{MirrorChannel, RETRY_PAUSE, not_coordinator};
use crate::coordinator::ClusterMirrorCoordinator;
use crate::forwarding::release_members;
use crate::protocol::calls::{RunSwitchRequest, RunSwitchResponse};
use crate::protocol::choice::{Choice, invalid, try_again};
use crate::source::SourceCluster;
use crate::source::registry::Sources;

pub struct Switcher {
    channel: MirrorChannel,
    sources: Arc<Sources>,
    coordinator: Arc<ClusterMirrorCoordinator>,
    lifetime: Arc<Lifetime>,
    /// It is held while this broker runs a switch, or calls one off.
    turn: Mutex<()>,
}

impl Switcher {
    pub(crate) fn new(
        sources: Arc<Sources>,
        coordinator: Arc<ClusterMirrorCoordinator>,
        lifetime: Arc<Lifetime>,
    ) -> Self {
        let channel = sources.channel.clone();
        Self { channel, sources, coordinator, lifetime, turn: Mutex::default() }
    }

    /// Calls off any switch that nobody runs: one that has failed, or an earlier coordinator's.
    pub(crate) async fn run(self: Arc<Self>) {
        let mut images = self.channel.metadata.subscribe();
        let is_due = |image: &Arc<ClusterImage>| self.switching_mirror(image).is_some();
        while images.wait_for(is_due).await.is_ok() {
            let _turn = self.turn.lock().await;
            let Some(mirror) = self.switching_mirror(&self.channel.metadata.image()) else {
                continue;
            };
            let called_off = async {
                let source = self.sources.get(&mirror)?;
                let refresher = self.coordinator.refresher(&source);
                let _syncs = refresher.suspend().await;
                call_off(&source).await
            };
            if let Err(error) = called_off.await {
                tracing::warn!(mirror, "cannot call the switch off yet: {}", error.message);
                tokio::time::sleep(RETRY_PAUSE * 5).await;
            }
        }
    }

    /// The mirror that has a switch, if this broker coordinates it.
    fn switching_mirror(&self, image: &ClusterImage) -> Option<String> {
        let mirror = image.forwarding_mirror().filter(|it| it.forwarding.switch.is_under_way())?;
        self.channel.is_coordinator(image, &mirror.name).then(|| mirror.name.clone())
    }

    pub async fn switch(
        self: &Arc<Self>,
        RunSwitchRequest { metadata_end, call }: RunSwitchRequest,
    ) -> Result<RunSwitchResponse, ApiError> {
        if !self.channel.is_coordinator(&*self.channel.image_at(metadata_end).await?, &call.mirror)
        {
            return Err(not_coordinator(self.channel.identity.id, &call.mirror));
        }
        let source = self.sources.get(&call.mirror)?;
        let (this, (sender, outcome)) = (self.clone(), oneshot::channel());
        // It is a task of its own, so that it does not end with its caller.
        self.lifetime.spawn_vital("a switch", async move {
            let _turn = this.turn.lock().await;
            // A caller that has given up while it waited for its turn will ask again.
            if !sender.is_closed() {
                _ = sender.send(Box::pin(this.attempt(&source, call)).await);
            }
        });
        outcome.await.map_err(|_| try_again("The mirror's coordinator is stopping."))?
    }

    async fn attempt(
        &self,
        source: &Arc<SourceCluster>,
        call: PromoteMirrorRequest,
    ) -> Result<RunSwitchResponse, ApiError> {
        let choice = Choice::parse(call.topics.clone())?;
        let (topics, all) = chosen(&*self.channel.current_image().await, &call.mirror, &choice)?;
        if topics.is_empty() {
            return Ok(RunSwitchResponse { topics: all, ..Default::default() });
        }
        let refresher = self.coordinator.refresher(source);
        let _syncs = refresher.suspend().await;
        source.lift_late_fence(None).await?;
        let mut obstacles = self.coordinator.refresh_for_switch(source).await;
        // That refresh may have found more.
        let (topics, _) = chosen(&self.channel.metadata.image(), &call.mirror, &choice)?;
        let (switch, coordinators) =
            preparing::prepare(source, &call, topics, &mut obstacles).await?;
        if !obstacles.is_empty() {
            return Ok(RunSwitchResponse { obstacles, ..Default::default() });
        }
        let (mirror, count) = (&source.mirror, switch.topics.len());
        match holding::carry_out(source, &switch, &coordinators, call).await {
            Ok(topics) => {
                tracing::info!(mirror, topics = count, groups = switch.groups.len(), "switched");
                self.lifetime.spawn(release_members(source.clone(), switch.groups));
                Ok(RunSwitchResponse { topics, ..Default::default() })
            }
            Err(error) => {
                tracing::warn!(mirror, "calling the switch off: {}", error.message);
                // If this fails, `run` goes on with it.
                if call_off(source).await.is_ok()
                    // Another coordinator may have called it off before this one raised its fence.
                    && let Err(left) = source.lift_late_fence(None).await
                {
                    tracing::error!(mirror, "{}", left.message);
                }
                Err(error)
            }
        }
    }
}

/// Returns the names of the chosen topics that are still to be switched, and all chosen topics.
fn chosen(
    image: &ClusterImage,
    mirror: &str,
    choice: &Choice,
) -> Result<(Vec<String>, Vec<ChangedTopic>), ApiError> {
    let (mut names, mut all) = (Vec::new(), Vec::new());
    for (topic, desired) in choice.topics(image, mirror)? {
        match image.topic(&topic.name).map(|it| it.forwarding()) {
            Some(ForwardingState::Forwarded) => names.push(topic.name.clone()),
            _ if desired == DesiredState::Stopped => {}
            _ => {
                return Err(invalid(format!(
                    "Topic '{}' is not forwarded. Run --forward and move its clients first, or \
                     use --stop.",
                    topic.name
                )));
            }
        }
        all.push(topic);
    }
    Ok((names, all))
}

/// Returns whether the error may pass, so that the call is worth repeating.
pub(crate) fn may_pass(error: &ApiError) -> bool {
    use ResponseError::{BrokerNotAvailable, OperationNotAttempted};
    error.kind.is_retriable() && error.kind != ResponseError::UnknownTopicOrPartition
        || matches!(error.kind, BrokerNotAvailable | OperationNotAttempted)
}
