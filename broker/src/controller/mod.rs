//! The controller's driver: runs one decision at a time, commits its records, and replays them.

mod dead_brokers;
mod heartbeats;

use std::sync::Arc;
use std::time::Duration;

use ferry_cluster::{Settings, not_controller};
use ferry_env::{Lifetime, blocking, clock};
use ferry_metadata::config::{keys, topic_keys};
use ferry_metadata::{ClusterImage, Controller, Sessions, features};
use ferry_raft::VoterChange;
use ferry_wire::security::{ScramCredential, ScramMechanism};
use ferry_wire::{ApiError, LeaderEpoch, Offset};
use tokio::sync::{Mutex, oneshot, watch};

use crate::config::BrokerConfig;
use crate::quorum::QuorumHandle;

pub(crate) struct ControllerHandle {
    quorum: QuorumHandle,
    /// It is held from the start of a decision until its records have committed, or never will.
    turn: Arc<Mutex<()>>,
    applied: watch::Receiver<Arc<ClusterImage>>,
    lifetime: Arc<Lifetime>,
    /// The `min.insync.replicas` that a new cluster starts with.
    min_insync_replicas: usize,
    first_users: Arc<[ScramCredential]>,
    session_timeout: Duration,
    /// The brokers' sessions, which last for one epoch of the quorum.
    sessions: parking_lot::Mutex<Option<(LeaderEpoch, SharedSessions)>>,
}

type SharedSessions = Arc<parking_lot::Mutex<Sessions>>;

fn is_new(image: &ClusterImage) -> bool {
    image.feature_level(features::METADATA_VERSION) == 0
}

impl ControllerHandle {
    pub fn new(
        config: &BrokerConfig,
        quorum: QuorumHandle,
        applied: watch::Receiver<Arc<ClusterImage>>,
        lifetime: Arc<Lifetime>,
    ) -> anyhow::Result<Self> {
        let min_insync_replicas = config.settings().get(topic_keys::MIN_INSYNC_REPLICAS);
        let first_users = ferry_storage::read_first_users(&config.storage.metadata_dir)?.into();
        Ok(Self {
            quorum,
            turn: Arc::default(),
            applied,
            lifetime,
            min_insync_replicas,
            first_users,
            session_timeout: config.settings().get(keys::BROKER_SESSION_TIMEOUT_MS),
            sessions: Default::default(),
        })
    }

    /// Starts what a node does unasked whenever it is the active controller.
    pub fn start(self: &Arc<Self>, settings: &Settings) {
        self.lifetime.spawn_vital("the controller", self.clone().bootstrap());
        self.lifetime
            .spawn_vital("watching the brokers", heartbeats::run(self.clone(), settings.clone()));
        let interval = settings.get(keys::BROKER_HEARTBEAT_INTERVAL_MS);
        self.lifetime
            .spawn_vital("finding dead brokers", dead_brokers::watch(self.clone(), interval));
    }

    /// Gives a new cluster its first records, as soon as it has an active controller.
    async fn bootstrap(self: Arc<Self>) {
        let mut leader = self.quorum.leader();
        leader.mark_changed();
        while leader.changed().await.is_ok() {
            // Every decision begins with them, so a failure here is made up for by the next.
            if self.commit(|_| Ok(())).await.is_ok() {
                return;
            }
        }
    }

    pub fn sessions(&self) -> Result<SharedSessions, ApiError> {
        let leader = self.quorum.leader().borrow().clone();
        if !leader.active {
            return Err(not_controller());
        }
        let mut slot = self.sessions.lock();
        slot.take_if(|(epoch, _)| *epoch != leader.epoch);
        let new = || Arc::new(Sessions::new(self.session_timeout, clock::instant()).into());
        Ok(slot.get_or_insert_with(|| (leader.epoch, new())).1.clone())
    }

    /// The controllers of a new cluster must log in to each other before it has any metadata.
    pub fn scram_credential(
        &self,
        image: &ClusterImage,
        user: &str,
        mechanism: ScramMechanism,
    ) -> Option<ScramCredential> {
        if is_new(image) {
            self.first_users
                .iter()
                .rfind(|it| it.user == user && it.mechanism == mechanism)
                .cloned()
        } else {
            image.scram_credential(user, mechanism).cloned()
        }
    }

    /// Returns once the decision's records are committed and this broker has applied them.
    /// A decision that fails leaves no record. Only the active controller decides; if it loses its
    /// leadership meanwhile, the error is NOT_CONTROLLER too, and the records may yet commit.
    pub async fn decide<T: Send + 'static>(
        &self,
        decision: impl FnOnce(&mut Controller) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        // A refusal waits too: whoever hears "already exists" must then find the topic.
        let (answer, seen) = self.run(decision).await?;
        let mut applied = self.applied.clone();
        tokio::select! {
            biased;
            Ok(_) = applied.wait_for(|image| image.end_offset() >= seen) => answer,
            () = self.lifetime.stopping() => Err(not_controller()),
        }
    }

    /// Like [`Self::decide`], without waiting for this node's own broker.
    pub async fn commit<T: Send + 'static>(
        &self,
        decision: impl FnOnce(&mut Controller) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.run(decision).await?.0
    }

    /// Returns the decision's answer, and the end of the log that it rests on.
    async fn run<T: Send + 'static>(
        &self,
        decision: impl FnOnce(&mut Controller) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(Result<T, ApiError>, Offset), ApiError> {
        let turn = self.turn.clone().lock_owned().await;
        let leader = self.quorum.leader().borrow().clone();
        if !leader.active {
            return Err(not_controller());
        }
        let image = self.quorum.committed();
        let (base, min_insync_replicas) = (image.end_offset(), self.min_insync_replicas);
        let first_users = if is_new(&image) { self.first_users.clone() } else { Arc::default() };
        let decided = blocking(move || {
            let mut controller = Controller::new(&image);
            controller.bootstrap(min_insync_replicas);
            let added =
                first_users.iter().try_for_each(|user| controller.put_scram_credential(user));
            (added.and_then(|()| decision(&mut controller)), controller.into_records())
        });
        let (answer, records) = decided.await;
        if answer.is_err() || records.is_empty() {
            return Ok((answer, base));
        }
        let end = base + records.len() as i64;
        let (quorum, (sender, outcome)) = (self.quorum.clone(), oneshot::channel());
        // A task of its own keeps the turn even if the caller gives up.
        self.lifetime.spawn(async move {
            let _ = sender.send(quorum.append(leader.epoch, base, &records).await);
            drop(turn);
        });
        outcome.await.map_err(|_| not_controller())??;
        Ok((answer, end))
    }

    /// Takes a turn like a decision, since a decision counts on the offsets that its records get.
    /// The change goes on even if its outcome is dropped.
    pub fn change_voters(
        &self,
        change: VoterChange,
    ) -> impl Future<Output = Result<(), ApiError>> + use<> {
        let (turn, quorum, (sender, outcome)) =
            (self.turn.clone(), self.quorum.clone(), oneshot::channel());
        self.lifetime.spawn(async move {
            let _turn = turn.lock().await;
            let is_active = quorum.leader().borrow().active;
            let changed =
                if is_active { quorum.change_voters(change).await } else { Err(not_controller()) };
            let _ = sender.send(changed);
        });
        async { outcome.await.map_err(|_| not_controller())? }
    }

    /// Decides on each item separately, and commits those that succeed together.
    pub async fn decide_each<I: Send + 'static, T: Send + 'static>(
        &self,
        items: Vec<I>,
        validate_only: bool,
        mut decision: impl FnMut(&mut Controller, I) -> Result<T, ApiError> + Send + 'static,
    ) -> Vec<Result<T, ApiError>> {
        let count = items.len();
        let decided = self.decide(move |controller| {
            let each = items
                .into_iter()
                .map(|item| controller.atomically(|controller| decision(controller, item)));
            let results = each.collect();
            if validate_only {
                controller.discard_records();
            }
            Ok(results)
        });
        decided.await.unwrap_or_else(|error| (0..count).map(|_| Err(error.clone())).collect())
    }
}
