//! This broker registers with the controller, sends heartbeats, and takes its leave.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{anyhow, bail};
use ferry_cluster::{ControllerChannel, MetadataCache, NodeIdentity, Settings};
use ferry_env::{Lifetime, Restart, blocking};
use ferry_metadata::config::keys;
use ferry_metadata::features;
use ferry_metadata::records::Endpoint;
use ferry_replica::ReplicaManager;
use ferry_wire::{random_uuid, text};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::broker_registration_request::{Feature, Listener};
use kafka_protocol::messages::{BrokerHeartbeatRequest, BrokerRegistrationRequest};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use uuid::Uuid;

use crate::quorum::QuorumHandle;

/// The pause between attempts while there is no controller, and between the beats of a start or a
/// shutdown.
const SHORT_PAUSE: Duration = Duration::from_millis(50);

/// A broker passes through these in order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum BrokerState {
    #[default]
    Recovery,
    Running,
    PendingControlledShutdown,
    ShuttingDown,
}

pub(crate) struct BrokerLifecycleManager {
    identity: NodeIdentity,
    settings: Settings,
    metadata: MetadataCache,
    quorum: QuorumHandle,
    controller: ControllerChannel,
    replicas: Arc<ReplicaManager>,
    lifetime: Arc<Lifetime>,
    state: watch::Sender<BrokerState>,
    incarnation: Uuid,
    /// No controller has answered for a whole session.
    cut_off: AtomicBool,
}

impl BrokerLifecycleManager {
    pub fn new(
        quorum: QuorumHandle,
        controller: ControllerChannel,
        replicas: Arc<ReplicaManager>,
        lifetime: Arc<Lifetime>,
    ) -> Self {
        Self {
            identity: replicas.identity.clone(),
            settings: replicas.settings.clone(),
            metadata: replicas.metadata.clone(),
            quorum,
            controller,
            replicas,
            lifetime,
            state: watch::Sender::default(),
            incarnation: random_uuid(),
            cut_off: AtomicBool::new(false),
        }
    }

    /// Returns whether to hang up on a request for metadata. A broker that is cut off has probably
    /// been replaced as a leader, and librdkafka would ask it for ever. It still answers half of
    /// them, since it may be the controllers that are gone, and then nobody knows better.
    pub fn sends_client_elsewhere(&self) -> bool {
        self.cut_off.load(Ordering::Relaxed) && rand::random()
    }

    /// Returns once the controller knows this broker, which stays fenced until [`Self::unfence`].
    pub async fn register(self: &Arc<Self>, endpoints: Vec<Endpoint>) -> anyhow::Result<()> {
        let patience = self.settings.get(keys::INITIAL_BROKER_REGISTRATION_TIMEOUT_MS);
        let (deadline, mut leader) = (Instant::now() + patience, self.quorum.leader());
        let has_caught_up = tokio::select! {
            waited = timeout_at(deadline, leader.wait_for(|it| it.caught_up)) => matches!(waited, Ok(Ok(_))),
            () = self.lifetime.stopping() => false,
        };
        if !has_caught_up {
            return Err(self.cannot_join("no leader of the quorum answers"));
        }
        let manager = self.clone();
        let clean_epoch =
            blocking(move || manager.replicas.whole_since(&manager.quorum.committed())).await?;
        let request = self.registration(endpoints, clean_epoch);
        loop {
            let mut pause = SHORT_PAUSE;
            let obstacle = match self
                .controller
                .send(&request)
                .await
                .map(|response| (response.error_code.err(), response))
            {
                Ok((None, response)) => {
                    self.identity.registered(response.broker_epoch);
                    self.lifetime.spawn_vital("heartbeats", send_heartbeats(self.clone()));
                    return Ok(());
                }
                // The run before this one may be dead, and its session about to end.
                Ok((Some(ResponseError::DuplicateBrokerRegistration), _)) => {
                    pause = SHORT_PAUSE * 10;
                    format!("another broker is running with node.id {}", self.identity.id)
                }
                Ok((Some(error), _)) if error.is_retriable() => {
                    format!("the controller answered {error}")
                }
                Ok((Some(error), _)) => {
                    bail!("the controller refused this broker with {error}; its log says why")
                }
                Err(error) => error.message,
            };
            if Instant::now() > deadline || self.lifetime.is_stopping() {
                return Err(self.cannot_join(&obstacle));
            }
            let _ = timeout(pause, leader.changed()).await;
        }
    }

    /// Returns whether the metadata has these endpoints for this broker, and asks for that if not.
    pub async fn advertise(&self, endpoints: Vec<Endpoint>) -> bool {
        let image = self.quorum.committed();
        let registered = image.broker(self.identity.id);
        // A broker that has been replaced must not register anew.
        let own = registered.filter(|broker| broker.incarnation == self.incarnation);
        if own.is_none_or(|broker| broker.endpoints == endpoints) {
            return true;
        }
        let _seen_in_the_metadata = self.controller.send(&self.registration(endpoints, None)).await;
        false
    }

    fn cannot_join(&self, obstacle: &str) -> anyhow::Error {
        let cause = self.lifetime.failure().unwrap_or(obstacle);
        anyhow!(
            "cannot join the cluster ({cause}); check node.id, cluster.id and the controller.quorum keys, \
             and that most controllers run"
        )
    }

    fn registration(
        &self,
        endpoints: Vec<Endpoint>,
        clean_epoch: Option<i64>,
    ) -> BrokerRegistrationRequest {
        let listeners = endpoints.into_iter().map(|endpoint| {
            Listener::default()
                .with_name(text(endpoint.listener))
                .with_host(text(endpoint.host))
                .with_port(endpoint.port)
                .with_security_protocol(endpoint.security_protocol)
        });
        let features = features::all().map(|feature| {
            Feature::default()
                .with_name(text(feature.name))
                .with_min_supported_version(feature.min)
                .with_max_supported_version(feature.max)
        });
        BrokerRegistrationRequest::default()
            .with_broker_id(self.identity.id.0.into())
            .with_cluster_id(text(&*self.identity.cluster_id))
            .with_incarnation_id(self.incarnation)
            .with_listeners(listeners.collect())
            .with_features(features.collect())
            .with_rack(self.settings.get(keys::BROKER_RACK).map(text))
            .with_log_dirs(self.replicas.folder_ids(&self.quorum.committed()))
            .with_previous_broker_epoch(clean_epoch.unwrap_or(-1))
    }

    /// Says that the logs are ready, and returns once this broker sees itself unfenced.
    pub async fn unfence(&self) -> anyhow::Result<()> {
        self.state.send_replace(BrokerState::Running);
        let mut images = self.metadata.subscribe();
        tokio::select! {
            Ok(_) = images.wait_for(|image| image.is_active(self.identity.id, Some(self.identity.broker_epoch()))) => Ok(()),
            () = self.lifetime.stopping() => Err(anyhow!("{}", self.lifetime.failure().unwrap_or("it was stopped"))),
        }
    }

    /// Stops, since the controller has ended this broker's epoch. A registration that the last
    /// process sent as it died can arrive after this one's, and the controller cannot tell that.
    async fn give_way(&self, registered_at: Instant) {
        let (id, epoch) = (self.identity.id, self.identity.broker_epoch());
        let mut images = self.metadata.subscribe();
        let has_heir = images.wait_for(|image| image.broker(id).is_some_and(|it| it.epoch > epoch));
        let _ = timeout(self.settings.get(keys::BROKER_HEARTBEAT_INTERVAL_MS), has_heir).await;
        let is_registered = self.metadata.image().broker(id).is_some();
        let patience = self.settings.get(keys::INITIAL_BROKER_REGISTRATION_TIMEOUT_MS);
        if is_registered && registered_at.elapsed() < patience {
            let cause = format!(
                "broker {id} was registered again, by its last process or by another with its node.id"
            );
            return self.lifetime.fail_and(Restart::Once, cause);
        }
        self.lifetime
            .fail(format!("broker {id} was unregistered, or another has taken its node.id"));
    }

    /// Hands this broker's partitions to others. It gives up when its session would have ended
    /// anyway.
    pub async fn leave(&self) {
        let settings = &self.settings;
        let has_heirs =
            self.metadata.image().live_brokers().any(|broker| broker.id != self.identity.id);
        if !has_heirs
            || !settings.get(keys::CONTROLLED_SHUTDOWN_ENABLE)
            || self.lifetime.is_stopping()
        {
            return;
        }
        let mut state = self.state.subscribe();
        self.state.send_replace(BrokerState::PendingControlledShutdown);
        let left = state.wait_for(|state| *state == BrokerState::ShuttingDown);
        if timeout(settings.get(keys::BROKER_SESSION_TIMEOUT_MS), left).await.is_err() {
            tracing::warn!("stopping without a handover: no controller answered");
        }
    }
}

async fn send_heartbeats(manager: Arc<BrokerLifecycleManager>) {
    let interval = manager.settings.get(keys::BROKER_HEARTBEAT_INTERVAL_MS);
    let (mut changes, mut images) = (manager.state.subscribe(), manager.metadata.subscribe());
    let session = manager.settings.get(keys::BROKER_SESSION_TIMEOUT_MS);
    let registered_at = Instant::now();
    let mut answered_at = registered_at;
    loop {
        let state = *changes.borrow_and_update();
        let request = BrokerHeartbeatRequest::default()
            .with_broker_id(manager.identity.id.0.into())
            .with_broker_epoch(manager.identity.broker_epoch())
            .with_current_metadata_offset(manager.metadata.image().end_offset().0 - 1)
            .with_want_fence(state == BrokerState::Recovery)
            .with_want_shut_down(state == BrokerState::PendingControlledShutdown);
        // A controller that hangs must not use up the session while another is being elected.
        let sent_at = Instant::now();
        let answer =
            timeout(interval, manager.controller.send(&request)).await.ok().and_then(Result::ok);
        if answer.as_ref().is_some_and(|response| response.error_code == 0) {
            answered_at = Instant::now();
        }
        if answer.as_ref().is_some_and(|response| response.error_code == 0 && !response.is_fenced) {
            // A heartbeat ends a fence at once, so its answer does not show that there was none.
            let is_current = manager.identity.has_lease()
                || timeout(interval, manager.controller.catch_up()).await == Ok(true);
            if is_current {
                // The margin is for a controller that has been replaced and does not know it yet.
                manager.identity.extend_lease(sent_at + (session + interval).min(2 * session) / 2);
            }
        }
        manager.cut_off.store(answered_at.elapsed() > session, Ordering::Relaxed);
        let pause = match answer.map(|response| (response.error_code.err(), response)) {
            Some((Some(ResponseError::StaleBrokerEpoch), _)) => {
                return manager.give_way(registered_at).await;
            }
            Some((None, response)) if response.should_shut_down => {
                manager.state.send_replace(BrokerState::ShuttingDown);
                return;
            }
            Some((None, _)) if state == BrokerState::PendingControlledShutdown => {
                // Until it has seen its partitions go, it cannot send their clients onward.
                let _ = timeout(
                    interval,
                    images.wait_for(|image| !image.is_active(manager.identity.id, None)),
                )
                .await;
                SHORT_PAUSE
            }
            Some((None, response)) if !response.is_fenced || state == BrokerState::Recovery => {
                interval
            }
            _ => SHORT_PAUSE,
        };
        let _ = timeout(pause, changes.changed()).await;
    }
}
