//! What a mirror's home does: brings its topics, ACLs and groups up to date, at intervals and on demand.

use std::sync::Arc;
use std::time::Duration;

use ferry_mirror::Choice;
use ferry_mirror::calls::{RefreshMirrorRequest, RefreshMirrorResponse};
use ferry_wire::mirror::DesiredState;
use ferry_wire::{ApiError, Now, Timestamp};
use tokio::sync::{Mutex, MutexGuard, Notify};

use super::groups::Scope;
use super::source::Source;
use super::topics::Reach;
use super::{acls, calls, groups, topics};
use crate::node::Node;

/// How many errors of one refresh are kept for `--describe`.
const MAX_ERRORS: usize = 20;
/// A refresh that fails as a whole, or is cut short, is repeated this soon.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Refresher {
    /// Held from reading the source to storing what was read, so that old offsets never
    /// overwrite newer ones.
    turn: Mutex<()>,
    give_way: Notify,
    latest: parking_lot::Mutex<Latest>,
}

#[derive(Clone, Default)]
pub(super) struct Latest {
    pub succeeded: Option<Timestamp>,
    pub errors: Vec<String>,
}

impl Refresher {
    async fn wait_for_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().await
    }

    /// Cuts the periodic refresh short: a stop must not wait for a source that hangs.
    async fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.give_way.notify_waiters();
        self.wait_for_turn().await
    }

    pub fn latest(&self) -> Latest {
        self.latest.lock().clone()
    }

    fn record(&self, source: &Source, mut errors: Vec<String>) {
        let (mirror, has_succeeded) = (&source.mirror, errors.is_empty());
        errors.splice(..0, source.config.flaws().map(|(_, message)| message));
        errors.dedup();
        errors.truncate(MAX_ERRORS);
        let mut latest = self.latest.lock();
        for error in errors.iter().filter(|error| !latest.errors.contains(error)) {
            tracing::warn!(mirror, "cannot refresh: {error}");
        }
        if has_succeeded {
            latest.succeeded = Some(Now::read().wall);
        }
        latest.errors = errors;
    }
}

pub(super) async fn run(node: Arc<Node>, source: Arc<Source>) {
    let interval = node.config.settings().millis("mirror.metadata.refresh.interval.ms");
    let refresher = &source.refresher;
    let is_home = |image: &Arc<_>| calls::is_home(&node, image, &source.mirror);
    let mut images = node.metadata.subscribe();
    while images.wait_for(is_home).await.is_ok() {
        let outcome = tokio::select! {
            outcome = refresh(&node, &source) => Some(outcome),
            () = refresher.give_way.notified() => None,
        };
        let pause = if matches!(outcome, Some(Ok(_))) { interval } else { RETRY_INTERVAL };
        if let Some(outcome) = outcome {
            refresher.record(&source, outcome.unwrap_or_else(|error| vec![error.message]));
        }
        tokio::time::sleep(pause.min(interval)).await;
    }
}

/// Returns what went wrong for single topics and groups.
async fn refresh(node: &Arc<Node>, source: &Source) -> Result<Vec<String>, ApiError> {
    let _turn = source.refresher.wait_for_turn().await;
    let image = node.metadata.image();
    let any = |desired| image.topics_of_mirror(&source.mirror).any(|(_, t)| t.desired == desired);
    // A mirror whose topics are all paused finds no new ones either.
    let is_idle = any(DesiredState::Paused) || image.mirror(&source.mirror)?.selections.is_empty();
    if is_idle && !any(DesiredState::Mirroring) {
        return Ok(Vec::new());
    }
    let mut errors = topics::refresh(node, source, Reach::NewTopics).await?;
    errors.extend(acls::sync(node, source).await);
    for group in groups::sync(node, source, &Scope::default()).await? {
        let failure = group.status.result().err();
        errors.extend(failure.map(|error| format!("Group {}: {}", group.group, error.message)));
    }
    Ok(errors)
}

pub(crate) async fn on_demand(
    node: &Arc<Node>,
    request: RefreshMirrorRequest,
) -> Result<RefreshMirrorResponse, ApiError> {
    let RefreshMirrorRequest { mirror, metadata_end, groups, topics, last } = request;
    if !calls::is_home(node, &*calls::image_at(node, metadata_end).await?, &mirror) {
        return Err(calls::not_home(node.id(), &mirror));
    }
    let source = super::source(node, &mirror)?;
    let (groups, topics) = (Choice::parse(groups)?, Choice::parse(topics)?);
    let _turn = match last {
        true => source.refresher.take_turn().await,
        false => source.refresher.wait_for_turn().await,
    };
    let scope = Scope { groups, topics, durable: last };
    // Boxed, or the three together would swell the future of every call that may sync.
    let follow = |reach| Box::pin(topics::refresh(node, &source, reach));
    let sync_groups = || Box::pin(groups::sync(node, &source, &scope));
    let sync_acls = || Box::pin(acls::sync(node, &source));
    let topics_and_groups = async {
        if last {
            return tokio::join!(follow(Reach::Configs), sync_groups());
        }
        // A group may have an offset on a new partition.
        (follow(Reach::NewPartitions).await, sync_groups().await)
    };
    // No part waits for another's failure, so a source that is down holds a stop up only once.
    let ((errors, groups), acl_errors) = tokio::join!(topics_and_groups, sync_acls());
    for error in errors.unwrap_or_else(|error| vec![error.message]).iter().chain(&acl_errors) {
        tracing::warn!(mirror, "cannot refresh: {error}");
    }
    Ok(RefreshMirrorResponse { groups: groups?, ..Default::default() })
}
