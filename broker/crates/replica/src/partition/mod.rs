//! One partition on this broker: the single owner of its log, and those who wait on it.

mod log_end;
mod role;
mod sync_mirror;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferry_env::clock;
use ferry_log::{
    EpochEnd, Log, LogConfig, LogError, LogOffsets, LogReader, PartitionState, Progress,
};
use ferry_wire::{ApiError, LeaderEpoch, NodeId, Offset, TopicId, TopicPartition};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

pub(crate) use self::log_end::settle_end;
pub(crate) use self::role::PartitionMetadata;
pub use self::role::{Following, Leadership};

use self::role::Role;
use crate::replication::Leader;

/// Where a log is. Each folder is an index into `log.dirs`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub folder: usize,
    /// The folder that it is moving to, and how much is there.
    pub future: Option<(usize, Progress)>,
}

impl Place {
    /// The checkpoints of both must speak of the log, since a start may find it in either.
    pub(crate) fn folders(self) -> impl Iterator<Item = usize> {
        [self.folder].into_iter().chain(self.future.map(|(folder, _)| folder))
    }
}

#[derive(Debug)]
pub struct Partition {
    name: TopicPartition,
    topic_id: TopicId,
    /// Its folder changes only while `log` is held.
    place: Mutex<Place>,
    /// The log. Its lock is held across disk writes.
    log: Mutex<Log>,
    /// It passes to another role only while `log` is held, so that fencing cannot race a write.
    role: Mutex<Role>,
    /// The log starts that followers have reported to this broker as their leader.
    follower_starts: Mutex<BTreeMap<NodeId, Offset>>,
    reader: LogReader,
    changed: Notify,
    /// It is set by all work on the log, so that frequent upkeep can pass an idle one by.
    touched: AtomicBool,
    /// The leadership under which a fetch last found this log to be a prefix of the leader's.
    matched: Mutex<Option<Following>>,
    /// Every other copy has answered, and lacks what this leader has lost.
    is_beyond_repair: AtomicBool,
    /// It is held through a pass of compaction, since a log may have only one at a time.
    pub(crate) compacting: Mutex<()>,
}

impl Partition {
    pub(crate) fn new(name: TopicPartition, topic_id: TopicId, folder: usize, log: Log) -> Self {
        let reader = log.reader();
        Self {
            name,
            topic_id,
            place: Mutex::new(Place { folder, future: None }),
            log: Mutex::new(log),
            role: Mutex::new(Role::Idle),
            follower_starts: Mutex::default(),
            reader,
            changed: Notify::new(),
            touched: true.into(),
            matched: Mutex::new(None),
            is_beyond_repair: false.into(),
            compacting: Mutex::default(),
        }
    }

    pub fn name(&self) -> &TopicPartition {
        &self.name
    }

    pub fn topic_id(&self) -> TopicId {
        self.topic_id
    }

    pub fn folder(&self) -> usize {
        self.place().folder
    }

    pub fn place(&self) -> Place {
        *self.place.lock()
    }

    pub(crate) fn set_place(&self, place: Place) {
        *self.place.lock() = place;
    }

    pub fn reader(&self) -> &LogReader {
        &self.reader
    }

    pub fn leadership(&self) -> Result<Arc<Leadership>, ApiError> {
        match &*self.role.lock() {
            Role::Leading(leadership, _) => Ok(leadership.clone()),
            _ => Err(not_leader(&self.name)),
        }
    }

    pub fn following(&self) -> Option<Following> {
        match *self.role.lock() {
            Role::Following(following) => Some(following),
            _ => None,
        }
    }

    pub(crate) fn note_match(&self, following: Following) {
        *self.matched.lock() = Some(following);
    }

    /// The leadership that it follows, once a fetch has found this log to be a prefix of that one.
    pub fn matched_leader(&self) -> Option<Following> {
        self.following().filter(|following| *self.matched.lock() == Some(*following))
    }

    pub fn is_beyond_repair(&self) -> bool {
        self.is_beyond_repair.load(Ordering::Relaxed)
    }

    pub(crate) fn set_beyond_repair(&self, is_so: bool) {
        self.is_beyond_repair.store(is_so, Ordering::Relaxed);
    }

    /// Consults or informs the leader's view of its followers. It does not block.
    pub fn with_followers<T>(
        &self,
        work: impl FnOnce(&mut Leader, LogOffsets) -> T,
    ) -> Result<T, ApiError> {
        match &mut *self.role.lock() {
            Role::Leading(_, followers) => Ok(work(followers, self.reader.offsets())),
            _ => Err(not_leader(&self.name)),
        }
    }

    /// Runs a leader's work on the log. It blocks the thread. The leadership cannot change
    /// meanwhile.
    pub fn lead<T>(
        &self,
        work: impl FnOnce(&mut Log, &Leadership) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        self.with_log(|log| work(log, &*self.leadership()?))
    }

    /// Runs a follower's work on the log, unless the partition follows otherwise by now. It blocks
    /// the thread.
    pub fn follow<T>(&self, following: Following, work: impl FnOnce(&mut Log) -> T) -> Option<T> {
        self.with_log(|log| (self.following() == Some(following)).then(|| work(log)))
    }

    /// Runs work that any replica does, as the log's owner. It blocks the thread. It wakes readers
    /// afterwards.
    pub fn with_log<T>(&self, work: impl FnOnce(&mut Log) -> T) -> T {
        let mut log = self.log.lock();
        self.touched.store(true, Ordering::Relaxed);
        let before = log.offsets();
        let result = work(&mut log);
        if let Some(committed) = self.newly_committed() {
            log.set_high_watermark(committed);
        }
        // A log that has failed halfway through a change keeps the offsets that its readers see.
        let shown = self.reader.offsets();
        assert!(
            shown.high_watermark <= shown.end,
            "the high watermark of {} has passed its end",
            self.name
        );
        if log.offsets() != before {
            self.changed.notify_waiters();
        }
        result
    }

    /// Like [`Self::with_log`], but does nothing from when `work` finds the log at rest until
    /// other work has run.
    pub(crate) fn unless_at_rest<T>(&self, work: impl FnOnce(&mut Log) -> (T, bool)) -> Option<T> {
        self.touched.load(Ordering::Relaxed).then(|| {
            self.with_log(|log| {
                let (result, is_at_rest) = work(log);
                self.touched.store(!is_at_rest, Ordering::Relaxed);
                result
            })
        })
    }

    /// The high watermark that a leader's followers allow, if it is above the present one. Any
    /// [`Self::with_log`] puts it into effect. What a synchronous mirror may read moves at once.
    pub fn newly_committed(&self) -> Option<Offset> {
        let ahead = |followers: &mut Leader, offsets: LogOffsets| {
            let waiting = offsets.high_watermark < offsets.end;
            let replicated =
                waiting.then(|| followers.committed(offsets.end, clock::instant()))??;
            let readable = followers.mirror.replicated();
            let committed = followers.mirror.hold_back(replicated);
            if followers.mirror.replicated() > readable {
                self.changed.notify_waiters();
            }
            Some(committed).filter(|end| *end > offsets.high_watermark)
        };
        match &mut *self.role.lock() {
            Role::Leading(_, followers) => ahead(followers, self.reader.offsets()),
            _ => None,
        }
    }

    /// Refuses, before it is appended, a write that could not commit.
    pub fn check_enough_replicas(&self) -> Result<(), ApiError> {
        self.with_followers(|followers, _| followers.has_enough_replicas())?
            .then_some(())
            .ok_or_else(|| {
                let message = format!(
                    "Fewer replicas of {} are in sync than min.insync.replicas asks.",
                    self.name
                );
                ApiError::new(ResponseError::NotEnoughReplicas, message)
            })
    }

    pub fn note_follower_start(&self, follower: NodeId, start: Offset) {
        if self.follower_starts.lock().insert(follower, start) != Some(start) {
            self.changed.notify_waiters();
        }
    }

    /// Returns whether each follower that `counts` has dropped the records before `start`.
    pub fn followers_start_at(
        &self,
        start: Offset,
        counts: impl Fn(NodeId) -> bool,
    ) -> Result<bool, ApiError> {
        self.with_followers(|leader, _| {
            let (state, starts) = (leader.partition(), self.follower_starts.lock());
            let mut followers =
                state.replicas.iter().filter(|id| **id != state.leader && counts(**id));
            followers.all(|id| starts.get(id).is_some_and(|reported| *reported >= start))
        })
    }

    /// The followers in the ISR whose logs reach `offset`, each after the end of its log.
    pub fn followers_holding(&self, offset: Offset) -> Vec<(Offset, NodeId)> {
        let ends = self.with_followers(|leader, _| Vec::from_iter(leader.ends_in_sync()));
        let (mut ends, starts) = (ends.unwrap_or_default(), self.follower_starts.lock());
        ends.retain(|(end, id)| starts.get(id).is_some_and(|it| (*it..=*end).contains(&offset)));
        ends
    }

    /// Completes when the offsets or the leadership change. It counts from its creation, so make it
    /// before testing the condition.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Returns once what was appended in `epoch`, up to `end`, is committed. It fails if this
    /// broker stops leading first, or a mirror truncates: the records at those offsets may then be
    /// others.
    pub async fn wait_for_commit(&self, epoch: LeaderEpoch, end: Offset) -> Result<(), ApiError> {
        loop {
            let changed = self.changed();
            let high_watermark = self.reader.offsets().high_watermark;
            if !self.with_followers(|leader, _| leader.keeps_writes_of(epoch))? {
                return Err(not_leader(&self.name));
            }
            if high_watermark >= end {
                return Ok(());
            }
            changed.await;
        }
    }

    pub fn end_of_epoch(&self, asked: LeaderEpoch, leadership: &Leadership) -> Option<EpochEnd> {
        crate::replication::end_of_epoch(&self.reader, asked, leadership.epoch)
    }

    pub(crate) fn update(&self, metadata: PartitionMetadata<'_>, config: &LogConfig) {
        self.with_log(|log| {
            log.set_config(config.clone());
            let leader_epoch = metadata.state.leader_epoch;
            let is_mirrored = metadata.topic.is_mirrored(self.name.partition);
            if let Err(error) =
                log.set_partition_state(PartitionState { leader_epoch, is_mirrored })
            {
                tracing::error!("cannot store the producers of {}: {error}", self.name);
            }
            // Its followers would cut their logs to match this one.
            if metadata.leads() && self.reader.is_end_in_doubt() {
                *self.role.lock() = Role::Idle;
                return;
            }
            // On a mirrored partition only the source's batches add epochs.
            if metadata.leads() && !is_mirrored {
                log.begin_epoch(leader_epoch);
            }
            self.role.lock().take_on(metadata, log.offsets().end);
        });
        self.changed.notify_waiters();
    }

    /// Gives up its role, and closes or deletes the log.
    pub(crate) fn retire(&self, end: fn(&mut Log) -> Result<(), LogError>) -> Result<(), LogError> {
        let mut log = self.log.lock();
        *self.role.lock() = Role::Idle;
        self.changed.notify_waiters();
        end(&mut log)
    }
}

pub(crate) fn not_leader(name: &TopicPartition) -> ApiError {
    ApiError::new(ResponseError::NotLeaderOrFollower, format!("This broker does not lead {name}."))
}
