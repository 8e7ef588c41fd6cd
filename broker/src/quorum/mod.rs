//! The quorum's driver. Every node runs it, as a voter or as an observer.

mod beside;
mod driver;
mod event;
mod images;
mod links;
mod log;
mod replay;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use ferry_cluster::{LoadedMetadata, QuorumLeader, not_controller};
use ferry_env::{Lifetime, clock};
use ferry_metadata::{ClusterImage, Record};
use ferry_raft::wire::Identity;
use ferry_raft::{
    Description, Input, LogView, Quorum, QuorumConfig, QuorumId, Request, Response, VoterChange,
    VoterSet,
};
use ferry_storage::{Storage, move_aside};
use ferry_wire::{ApiError, LeaderEpoch, NodeId, Offset};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

pub(crate) use self::beside::{StoredQuorum, read_beside};
pub(crate) use self::images::Images;

use crate::config::BrokerConfig;
use driver::QuorumDriver;
use event::QuorumEvent;
use links::VoterLinks;
use log::{MetadataLog, io_error_in};
use replay::Replayer;

/// Past this, whoever has another event for the driver waits.
const MAX_EVENTS: usize = 1024;

#[derive(Clone)]
pub(crate) struct QuorumHandle {
    pub identity: Arc<Identity>,
    events: mpsc::Sender<QuorumEvent>,
    leader: watch::Receiver<QuorumLeader>,
    committed: watch::Receiver<Arc<ClusterImage>>,
    voters: watch::Receiver<VoterSet>,
    /// The driver. It is `None` once the quorum has been closed.
    driver: Arc<Mutex<Option<QuorumDriver>>>,
}

impl QuorumHandle {
    /// Opens the metadata log and joins the quorum. It blocks the thread.
    pub fn start(
        config: &BrokerConfig,
        storage: &Storage,
        lifetime: &Arc<Lifetime>,
    ) -> anyhow::Result<Self> {
        let dir = config.storage.metadata_log_dir();
        let directory = storage.metadata.id().context("the metadata folder has no id")?;
        let member = config.quorum.for_node(config.node_id, directory);
        let is_new = !dir.try_exists()?;
        let (disk, mut quorum, replayer) = open_or_replace(&dir, config, &member)
            .with_context(|| format!("cannot open {}", dir.display()))?;
        if disk.end().offset == Offset(0) && config.roles.controller {
            let kept = keep_from_founding(&mut quorum, storage);
            // An empty log would be in the way of the true one, which may be moved here.
            if kept.is_err() && is_new {
                std::fs::remove_dir_all(&dir)?;
            }
            kept?;
        }
        let settings = config.quorum.clone();
        let identity = Arc::new(Identity {
            cluster_id: storage.cluster_id.clone(),
            id: config.node_id,
            listener: settings.listener.clone(),
        });
        let (events, inbox) = mpsc::channel(MAX_EVENTS);
        let driver = QuorumDriver {
            id: config.node_id,
            links: VoterLinks {
                me: identity.clone(),
                settings: settings.clone(),
                security: config.security.clone(),
                events: events.clone(),
                lifetime: lifetime.clone(),
                open: Default::default(),
            },
            voters: watch::Sender::new(quorum.voters().clone()),
            leader: watch::Sender::default(),
            committed: watch::Sender::new(Arc::new(replayer.image.clone())),
            waiters: Default::default(),
            settings,
            quorum,
            disk,
            replayer,
            folder: storage.metadata.clone(),
            _occupancy: storage.metadata.occupy(),
        };
        let (leader, committed) = (driver.leader.subscribe(), driver.committed.subscribe());
        let voters = driver.voters.subscribe();
        let driver = Arc::new(Mutex::new(Some(driver)));
        let running = driver::run(driver.clone(), (events.clone(), inbox), lifetime.clone());
        lifetime.spawn_vital("the quorum", running);
        Ok(Self { identity, events, leader, committed, voters, driver })
    }

    pub fn leader(&self) -> watch::Receiver<QuorumLeader> {
        self.leader.clone()
    }

    /// The voters as this node knows them. Static ones that it was not told are missing.
    pub fn voters(&self) -> VoterSet {
        self.voters.borrow().clone()
    }

    /// All that this node has replayed, which the broker may not have applied yet.
    pub fn committed(&self) -> Arc<ClusterImage> {
        self.committed.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<ClusterImage>> {
        self.committed.clone()
    }

    /// Waits until this node has replayed everything before `end`.
    pub async fn replayed(&self, end: Offset) {
        let mut images = self.committed.clone();
        let _stopped = images.wait_for(|image| image.end_offset() >= end).await;
    }

    /// Waits until this node has replayed what the leader has committed. Returns that, and the
    /// later images. It must be called only once. `None` means that the node is stopping.
    pub async fn follow(&self) -> Option<(LoadedMetadata, Arc<Images>)> {
        self.ask(QuorumEvent::Subscribe).await
    }

    /// Answers another node, which takes itself for one of `quorum_id`.
    pub async fn answer(
        &self,
        request: Request,
        quorum_id: Option<QuorumId>,
    ) -> Result<Response, ResponseError> {
        let answer = self.ask(|response| QuorumEvent::Request(request, quorum_id, response));
        answer.await.unwrap_or(Err(ResponseError::BrokerNotAvailable))
    }

    /// Returns `None` unless this node leads.
    pub async fn describe(&self) -> Option<Description> {
        self.ask(QuorumEvent::Describe).await.flatten()
    }

    /// Commits, as one batch, records that were decided in `epoch` on the image that ends at `base`.
    pub async fn append(
        &self,
        epoch: LeaderEpoch,
        base: Offset,
        records: &[Record],
    ) -> Result<(), ApiError> {
        let values = records.iter().map(Record::encode).collect();
        let outcome = self.ask(|outcome| QuorumEvent::Append { epoch, base, values, outcome });
        outcome.await.unwrap_or_else(|| Err(not_controller()))
    }

    /// Returns once the change has committed. No append may be under way.
    pub async fn change_voters(&self, change: VoterChange) -> Result<(), ApiError> {
        let outcome = self.ask(|outcome| QuorumEvent::ChangeVoters(change, outcome));
        outcome.await.unwrap_or_else(|| Err(not_controller()))
    }

    /// Stands in no further election. A leader hands over, and stays to vote for its successor.
    pub async fn retire(&self, config: &BrokerConfig) {
        let (me, mut leader) = (Some(self.identity.id), self.leader());
        let hands_over = leader.borrow().id == me && self.voters().len() > 1;
        if self.events.send(QuorumEvent::Input(Input::Retire)).await.is_ok() && hands_over {
            let succeeded = leader.wait_for(|leader| leader.id.is_some() && leader.id != me);
            let _ = tokio::time::timeout(config.quorum.timeouts.fetch, succeeded).await;
        }
    }

    /// Blocks until the driver's turn has ended.
    pub fn close(&self) -> anyhow::Result<()> {
        let closed = self.driver.lock().take().map_or(Ok(()), |mut driver| driver.disk.close());
        closed.context("cannot close the metadata log")
    }

    async fn ask<T>(&self, event: impl FnOnce(oneshot::Sender<T>) -> QuorumEvent) -> Option<T> {
        let (sender, answer) = oneshot::channel();
        self.events.send(event(sender)).await.ok()?;
        tokio::select! {
            biased;
            answer = answer => answer.ok(),
            () = self.events.closed() => None,
        }
    }
}

/// Fails unless a stopped node's metadata log is sound from its start to its end. It blocks the
/// thread.
pub(crate) fn check_stored(config: &BrokerConfig) -> anyhow::Result<()> {
    let dir = config.storage.metadata_log_dir();
    let remedy = "start Ferry on it to see what to do";
    let mut disk = MetadataLog::open(&dir, config.quorum.segment_bytes, remedy)?;
    let (mut replayer, end) = (Replayer::new(), disk.end().offset);
    while replayer.image.end_offset() < end {
        replayer.advance(&disk, end)?;
    }
    Ok(disk.close()?)
}

/// A node that knows of no other has no other copy of the log to turn to.
fn open_or_replace(
    dir: &Path,
    config: &BrokerConfig,
    member: &QuorumConfig,
) -> anyhow::Result<(MetadataLog, Quorum, Replayer)> {
    let (disk, mut quorum, replayer) = match open(dir, config, member) {
        Err(error) if error.is::<Damage>() && !config.quorum.is_alone => {
            let aside = move_aside(dir)?;
            ferry_log::sync_dir(&config.storage.metadata_dir)?;
            tracing::error!(
                "{}; it is kept in {}, and the node copies the log from the quorum's leader. If most \
                 controllers are in this state, none is elected: stop all, and copy a sound one's folder here",
                error.root_cause(),
                aside.display()
            );
            open(dir, config, member)?
        }
        opened => opened?,
    };
    let is_set_aside = |entry: std::fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.starts_with(ferry_metadata::names::METADATA_TOPIC) && name.ends_with("-stray")
    };
    if std::fs::read_dir(&config.storage.metadata_dir)?.flatten().any(is_set_aside) {
        quorum.remember_history();
    }
    Ok((disk, quorum, replayer))
}

/// A controller with partitions and no metadata has lost that. A new quorum would know none of them.
fn keep_from_founding(quorum: &mut Quorum, storage: &Storage) -> anyhow::Result<()> {
    let Some(partition) = storage.any_partition() else { return Ok(()) };
    let (partition, folder) = (partition.display(), storage.metadata.path.display());
    let remedy = "name the folder that has __cluster_metadata-0 in metadata.log.dir, or restore \
                  that; to begin a new cluster, move the partitions away";
    ensure!(
        quorum.is_catching_up() || !quorum.is_sole_voter(),
        "this node has partitions such as {partition}, but no metadata in {folder}; {remedy}"
    );
    tracing::warn!(
        "this node has partitions, but no metadata in {folder}, so it only joins a quorum that \
         exists. If there is none, {remedy}"
    );
    quorum.remember_history();
    Ok(())
}

/// Marks an error that comes from what the metadata log's files hold.
#[derive(Debug, thiserror::Error)]
#[error("the metadata log is damaged")]
struct Damage;

fn as_damage(error: anyhow::Error) -> anyhow::Error {
    if io_error_in(&error).is_some() { error } else { error.context(Damage) }
}

fn open(
    dir: &Path,
    config: &BrokerConfig,
    member: &QuorumConfig,
) -> anyhow::Result<(MetadataLog, Quorum, Replayer)> {
    let settings = &config.quorum;
    let remedy = if settings.is_alone { "restore it from a backup" } else { "it cannot be used" };
    let disk = MetadataLog::open(dir, settings.segment_bytes, remedy).map_err(as_damage)?;
    let stored = disk.read_election().context("move quorum-state away; the log has what it needs");
    let stored = stored.map_err(as_damage)?;
    let is_static = disk.voters().at(disk.end().offset).is_none();
    if let Some(stored) = stored.as_ref().filter(|_| is_static && config.roles.controller) {
        check_static_voters(stored.voters.clone(), member, settings.is_alone)?;
    }
    let quorum = Quorum::new(member.clone(), stored, &disk, rand::random(), clock::now());
    // A sole voter's whole log commits as soon as it leads again, so it leads only once all of
    // that is understood.
    let known = if quorum.is_sole_voter() {
        disk.end()
    } else {
        disk.latest_snapshot().unwrap_or_default()
    };
    let mut replayer = Replayer::new();
    while replayer.image.end_offset() < known.offset {
        replayer.advance(&disk, known.offset)?;
    }
    if quorum.is_catching_up() && quorum.is_voter() {
        tracing::info!(
            "this controller started empty; it votes once the quorum proves to be new, or once it \
             has heard from every other controller and copied the leader's log"
        );
    }
    if config.roles.controller && quorum.voters().is_empty() {
        tracing::info!(
            "this controller waits for a quorum at its bootstrap servers; a new cluster's first one is \
             formatted with --standalone or --initial-controllers"
        );
    }
    Ok((disk, quorum, replayer))
}

/// A controller that took other static voters could be elected by two different majorities.
fn check_static_voters(
    mut before: Vec<NodeId>,
    now: &QuorumConfig,
    is_alone: bool,
) -> anyhow::Result<()> {
    before.sort_unstable();
    let ids = Vec::from_iter(before.iter().map(NodeId::to_string)).join(", ");
    ensure!(
        before.is_empty() || before == now.static_voters.ids(),
        "it belongs to a quorum of the static voters {ids}; name those in controller.quorum.voters. \
         They can change only after: kafka-features.sh upgrade --feature kraft.version=1"
    );
    ensure!(
        !before.is_empty() || !is_alone,
        "it belongs to a quorum of other nodes; name them in controller.quorum.bootstrap.servers"
    );
    Ok(())
}
