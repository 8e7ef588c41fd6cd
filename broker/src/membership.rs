//! This broker's standing in the cluster: it registers, sends heartbeats, and takes its leave.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use anyhow::{anyhow, bail};
use ferry_metadata::features;
use ferry_metadata::records::Endpoint;
use ferry_wire::{random_uuid, text};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::broker_registration_request::{Feature, Listener};
use kafka_protocol::messages::{BrokerHeartbeatRequest, BrokerRegistrationRequest};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use crate::node::{Node, blocking};

/// Between attempts while there is no controller, and between the beats of a start or a shutdown.
const SHORT_PAUSE: Duration = Duration::from_millis(50);

/// Recovering → Serving → Leaving → Left.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Standing {
    #[default]
    Recovering,
    Serving,
    Leaving,
    Left,
}

#[derive(Debug, Default)]
pub(crate) struct Membership {
    epoch: AtomicI64,
    standing: watch::Sender<Standing>,
    /// No controller has answered for a whole session.
    cut_off: AtomicBool,
}

impl Node {
    /// Tells this run of the broker from earlier ones.
    pub fn broker_epoch(&self) -> i64 {
        self.membership.epoch.load(Ordering::Relaxed)
    }

    /// Whether to hang up on a request for metadata. A broker that is cut off has probably been
    /// replaced as a leader, and librdkafka would ask it for ever. It still answers half of them,
    /// since it may be the controllers that are gone, and then nobody knows better.
    pub fn sends_client_elsewhere(&self) -> bool {
        self.membership.cut_off.load(Ordering::Relaxed) && rand::random()
    }

    /// Returns once the controller knows this broker, which stays fenced until [`Self::unfence`].
    pub async fn register(self: &Arc<Self>, endpoints: Vec<Endpoint>) -> anyhow::Result<()> {
        let patience = self.config.settings().millis("initial.broker.registration.timeout.ms");
        let (deadline, mut leader) = (Instant::now() + patience, self.quorum.leader());
        let has_caught_up = tokio::select! {
            waited = timeout_at(deadline, leader.wait_for(|it| it.caught_up)) => matches!(waited, Ok(Ok(_))),
            () = self.lifetime.stopping() => false,
        };
        if !has_caught_up {
            return Err(self.cannot_join("no leader of the quorum answers"));
        }
        let node = self.clone();
        let clean_epoch =
            blocking(move || node.replicas.whole_since(&node.quorum.committed())).await?;
        let request = self.registration(endpoints, clean_epoch);
        loop {
            let obstacle = match self
                .try_controller(request.clone())
                .await
                .map(|response| (response.error_code.err(), response))
            {
                Ok((None, response)) => {
                    self.membership.epoch.store(response.broker_epoch, Ordering::Relaxed);
                    self.spawn_vital("heartbeats", send_heartbeats(self.clone()));
                    return Ok(());
                }
                // The run before this one may be dead, and its session about to end.
                Ok((Some(ResponseError::DuplicateBrokerRegistration), _)) => {
                    format!("another broker is running with node.id {}", self.id())
                }
                Ok((Some(error), _)) if error.is_retriable() => {
                    format!("the controller answered {error}")
                }
                Ok((Some(error), _)) => {
                    bail!("the controller refused this broker with {error}; its log says why")
                }
                Err(error) => error.message,
            };
            if Instant::now() > deadline || self.is_stopping() {
                return Err(self.cannot_join(&obstacle));
            }
            let _ = timeout(SHORT_PAUSE, leader.changed()).await;
        }
    }

    fn cannot_join(&self, obstacle: &str) -> anyhow::Error {
        let cause = self.lifetime.failure().unwrap_or(obstacle);
        anyhow!(
            "cannot join the cluster ({cause}); check node.id, cluster.id and controller.quorum.voters, \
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
        let features = features::SUPPORTED.iter().map(|feature| {
            Feature::default()
                .with_name(text(feature.name))
                .with_min_supported_version(feature.min)
                .with_max_supported_version(feature.max)
        });
        BrokerRegistrationRequest::default()
            .with_broker_id(self.id().0.into())
            .with_cluster_id(text(&self.cluster_id))
            .with_incarnation_id(random_uuid())
            .with_listeners(listeners.collect())
            .with_features(features.collect())
            .with_rack(self.config.settings().text("broker.rack").map(text))
            .with_log_dirs(self.replicas.folder_ids(&self.quorum.committed()))
            .with_previous_broker_epoch(clean_epoch.unwrap_or(-1))
    }

    /// Says that the logs are ready, and returns once this broker sees itself unfenced.
    pub async fn unfence(&self) -> anyhow::Result<()> {
        self.membership.standing.send_replace(Standing::Serving);
        let mut images = self.metadata.subscribe();
        tokio::select! {
            Ok(_) = images.wait_for(|image| image.is_active(self.id(), Some(self.broker_epoch()))) => Ok(()),
            () = self.lifetime.stopping() => Err(anyhow!("{}", self.lifetime.failure().unwrap_or("it was stopped"))),
        }
    }

    /// Hands this broker's partitions to others. Gives up when its session would have ended anyway.
    pub async fn leave(&self) {
        let settings = self.config.settings();
        let has_heirs = self.metadata.image().live_brokers().any(|broker| broker.id != self.id());
        if !has_heirs || !settings.flag("controlled.shutdown.enable") || self.is_stopping() {
            return;
        }
        let mut standing = self.membership.standing.subscribe();
        self.membership.standing.send_replace(Standing::Leaving);
        let left = standing.wait_for(|standing| *standing == Standing::Left);
        if timeout(settings.millis("broker.session.timeout.ms"), left).await.is_err() {
            tracing::warn!("stopping without a handover: no controller answered");
        }
    }
}

async fn send_heartbeats(node: Arc<Node>) {
    let interval = node.config.settings().millis("broker.heartbeat.interval.ms");
    let (mut changes, mut images) =
        (node.membership.standing.subscribe(), node.metadata.subscribe());
    let session = node.config.settings().millis("broker.session.timeout.ms");
    let mut answered_at = Instant::now();
    loop {
        let standing = *changes.borrow_and_update();
        let request = BrokerHeartbeatRequest::default()
            .with_broker_id(node.id().0.into())
            .with_broker_epoch(node.broker_epoch())
            .with_current_metadata_offset(node.metadata.image().end_offset().0 - 1)
            .with_want_fence(standing == Standing::Recovering)
            .with_want_shut_down(standing == Standing::Leaving);
        // A controller that hangs must not use up the session while another is being elected.
        let answer =
            timeout(interval, node.try_controller(request)).await.ok().and_then(Result::ok);
        if answer.as_ref().is_some_and(|response| response.error_code == 0) {
            answered_at = Instant::now();
        }
        node.membership.cut_off.store(answered_at.elapsed() > session, Ordering::Relaxed);
        let pause = match answer.map(|response| (response.error_code.err(), response)) {
            Some((Some(ResponseError::StaleBrokerEpoch), _)) => {
                return node.lifetime.fail(format!(
                    "broker {} was unregistered, or another has taken its node.id",
                    node.id()
                ));
            }
            Some((None, response)) if response.should_shut_down => {
                node.membership.standing.send_replace(Standing::Left);
                return;
            }
            Some((None, _)) if standing == Standing::Leaving => {
                // Until it has seen its partitions go, it cannot send their clients onward.
                let _ =
                    timeout(interval, images.wait_for(|image| !image.is_active(node.id(), None)))
                        .await;
                SHORT_PAUSE
            }
            Some((None, response)) if !response.is_fenced || standing == Standing::Recovering => {
                interval
            }
            _ => SHORT_PAUSE,
        };
        let _ = timeout(pause, changes.changed()).await;
    }
}
