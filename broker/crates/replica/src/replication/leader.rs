//! Leading a partition: who is in sync, and what is committed.
//!
//! The ISR changes only when the metadata log says so. While a change is pending, a record commits
//! only once every replica of the old and of the new ISR has it, since either could be in force.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use ferry_metadata::IsrChange;
use ferry_metadata::records::Partition;
use ferry_wire::{LeaderEpoch, NodeId, Offset};
use kafka_protocol::ResponseError;

use super::sync_mirror::MirrorProgress;

/// The high watermark waits this long for a replica that is about to join, which under steady
/// writes could otherwise never reach it.
const JOIN_GRACE: Duration = Duration::from_secs(1);

/// A follower's fetch, which says that it has everything before `offset`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FollowerFetch {
    pub follower: NodeId,
    pub broker_epoch: Option<i64>,
    /// Whether the metadata shows that incarnation as fit for an ISR.
    pub is_active: bool,
    pub offset: Offset,
}

#[derive(Debug, Clone, Copy)]
struct FollowerProgress {
    fetch: FollowerFetch,
    fetched_at: Instant,
    leader_end_at_fetch: Offset,
    /// The last moment at which the leader had nothing that this follower now lacks.
    caught_up_at: Option<Instant>,
}

/// An ISR change that the metadata does not show yet. It goes from Unsent to Sent, and is dropped
/// once the metadata shows a newer partition epoch. Until then a copy of any attempt may still take
/// effect, so one that fails goes back to Unsent.
#[derive(Debug, Clone)]
struct Pending {
    isr: Vec<(NodeId, Option<i64>)>,
    /// The replicas that any attempt would add.
    joining: Vec<NodeId>,
    sent: bool,
}

#[derive(Debug, Clone)]
pub struct Leader {
    partition: Partition,
    min_isr: usize,
    max_lag: Duration,
    epoch_start: Offset,
    since: Instant,
    /// This broker has followed nobody from this epoch on.
    first_epoch: LeaderEpoch,
    /// The epoch in which a mirror last truncated the log.
    cut_in: Option<LeaderEpoch>,
    followers: BTreeMap<NodeId, FollowerProgress>,
    pending: Option<Pending>,
    pub(crate) mirror: MirrorProgress,
}

impl Leader {
    pub fn new(
        partition: Partition,
        min_isr: usize,
        max_lag: Duration,
        log_end: Offset,
        now: Instant,
    ) -> Self {
        Self {
            first_epoch: partition.leader_epoch,
            cut_in: None,
            partition,
            min_isr,
            max_lag,
            epoch_start: log_end,
            since: now,
            followers: BTreeMap::new(),
            pending: None,
            mirror: MirrorProgress::default(),
        }
    }

    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// Takes in newer metadata, in which this broker still leads.
    pub fn update(&mut self, partition: Partition, min_isr: usize, log_end: Offset, now: Instant) {
        assert_eq!(partition.leader, self.partition.leader, "only a leader keeps its followers");
        if partition.leader_epoch != self.partition.leader_epoch {
            // Another may have led in between, and the followers may have matched its log.
            let Self { first_epoch, cut_in, .. } = *self;
            *self = Self {
                first_epoch,
                cut_in,
                ..Self::new(partition, min_isr, self.max_lag, log_end, now)
            };
            return;
        }
        if partition.partition_epoch > self.partition.partition_epoch {
            self.pending = None;
        }
        // One that was dropped may have restarted, and must show its log again.
        self.followers
            .retain(|id, _| partition.isr.contains(id) || !self.partition.isr.contains(id));
        self.partition = partition;
        self.min_isr = min_isr;
    }

    pub(crate) fn ends_in_sync(&self) -> impl Iterator<Item = (Offset, NodeId)> {
        let in_sync = self.followers.iter().filter(|(id, _)| self.partition.isr.contains(id));
        in_sync.map(|(id, progress)| (progress.fetch.offset, *id))
    }

    pub(crate) fn has_enough_replicas(&self) -> bool {
        self.partition.isr.len() >= self.partition.min_isr(self.min_isr)
    }

    /// A new leader's high watermark may trail the last one's until it reaches this offset.
    pub fn epoch_start(&self) -> Offset {
        self.epoch_start
    }

    pub fn has_led_since(&self, epoch: LeaderEpoch) -> bool {
        self.first_epoch <= epoch
    }

    /// This must be called before a mirror truncates the log, which otherwise only grows.
    pub fn about_to_truncate(&mut self) {
        self.cut_in = Some(self.partition.leader_epoch);
    }

    /// Returns whether this broker's log still has what it appended as the leader of `epoch`. If
    /// not, the high watermark says nothing about those records.
    pub(crate) fn keeps_writes_of(&self, epoch: LeaderEpoch) -> bool {
        self.has_led_since(epoch) && self.cut_in < Some(epoch)
    }

    /// Refuses a broker that is no replica, and a late fetch from one that has since restarted.
    pub fn fetched(
        &mut self,
        fetch: FollowerFetch,
        log_end: Offset,
        now: Instant,
    ) -> Result<(), ResponseError> {
        let last = self.followers.get(&fetch.follower).copied();
        let is_replica = fetch.follower != self.partition.leader
            && self.partition.replicas.contains(&fetch.follower);
        if !is_replica || last.is_some_and(|last| last.fetch.broker_epoch > fetch.broker_epoch) {
            return Err(ResponseError::NotLeaderOrFollower);
        }
        let caught_up_at = match last.filter(|last| last.fetch.broker_epoch == fetch.broker_epoch) {
            _ if fetch.offset >= log_end => Some(now),
            Some(last) if fetch.offset >= last.leader_end_at_fetch => Some(last.fetched_at),
            last => last.and_then(|last| last.caught_up_at),
        };
        self.followers.insert(
            fetch.follower,
            FollowerProgress { fetch, fetched_at: now, leader_end_at_fetch: log_end, caught_up_at },
        );
        Ok(())
    }

    /// Returns the end of what is committed, if that is known. Nothing commits while the ISR is
    /// below its minimum: that is what keeps the replicas which left it eligible to lead.
    pub fn committed(&self, log_end: Offset, now: Instant) -> Option<Offset> {
        let joining = self.pending.iter().flat_map(|pending| &pending.joining);
        let mut required =
            self.partition.isr.iter().chain(joining).filter(|id| **id != self.partition.leader);
        let held_by_all = required
            .try_fold(log_end, |end, id| Some(end.min(self.followers.get(id)?.fetch.offset)))?;
        let about_to_join = (self.followers.values()).filter(|one| {
            let may_join = one.fetch.is_active && self.partition.is_online(one.fetch.follower);
            may_join && one.caught_up_at.is_some_and(|at| now < at + JOIN_GRACE)
        });
        self.has_enough_replicas()
            .then(|| about_to_join.map(|one| one.fetch.offset).fold(held_by_all, Offset::min))
    }

    /// The followers that have not fetched at `log_end` in this epoch, and must for it to commit.
    /// With `all`, or while the ISR is too small, those outside the ISR count too.
    pub fn lacking(&self, log_end: Offset, all: bool) -> Vec<NodeId> {
        let (Partition { replicas, isr, leader, .. }, enough) =
            (&self.partition, self.has_enough_replicas());
        let is_joining = |id| self.pending.as_ref().is_some_and(|it| it.joining.contains(id));
        let has_all = |id| self.followers.get(id).is_some_and(|one| one.fetch.offset >= log_end);
        let lacks = |id| {
            let is_in_sync = isr.contains(id);
            let is_awaited = all || is_in_sync || is_joining(id);
            (!is_in_sync && !enough) || (is_awaited && !has_all(id))
        };
        replicas.iter().filter(|id| *id != leader && lacks(*id)).copied().collect()
    }

    /// Returns whether every later leader will have the log as it is. That the ISR has it is not
    /// enough: a replica may still join with no more than the high watermark.
    pub fn has_replicated(&self, high_watermark: Offset, log_end: Offset, all: bool) -> bool {
        high_watermark >= log_end && self.lacking(log_end, all).is_empty()
    }

    /// Returns whether a follower that holds `log`, and names no epoch, must fetch it anew. One
    /// that may be elected must not go back for nothing: as the leader it would hand out offsets a
    /// second time.
    pub fn doubts(&self, follower: NodeId, log: Range<Offset>) -> bool {
        !((self.may_lead(follower) || self.is_counted(follower)) && log.is_empty())
    }

    /// Returns whether a follower must show that its log does not end in a gap of this one. Epochs
    /// cannot tell: one that the source cut short seems to last up to the next batch that was
    /// copied.
    ///
    /// Unless a mirror holds the log, one that may be elected has shown that already, and must not
    /// go back: as the leader it would hand out offsets a second time.
    pub fn checks_gaps_of(&self, follower: NodeId, is_mirrored: bool) -> bool {
        !self.is_counted(follower) && (is_mirrored || !self.may_lead(follower))
    }

    fn may_lead(&self, follower: NodeId) -> bool {
        let Partition { isr, eligible, last_known_eligible, .. } = &self.partition;
        [isr, eligible, last_known_eligible].iter().any(|ids| ids.contains(&follower))
    }

    /// A fetch that has been counted may have put the follower on its way into the ISR.
    fn is_counted(&self, follower: NodeId) -> bool {
        self.followers.contains_key(&follower)
            || self.pending.as_ref().is_some_and(|pending| pending.joining.contains(&follower))
    }

    /// Returns whether [`Self::propose`] has something to send that should not wait for the next
    /// timer.
    pub fn has_joiner(&self, high_watermark: Offset, now: Instant) -> bool {
        self.pending.is_none() && self.joiners(high_watermark, now).next().is_some()
    }

    fn joiners(&self, high_watermark: Offset, now: Instant) -> impl Iterator<Item = NodeId> {
        let ready = move |one: &&FollowerProgress| {
            one.fetch.is_active
                && one.fetch.offset
                    >= high_watermark.max(self.epoch_start).max(self.mirror.replicated())
                && now < one.fetched_at + self.max_lag
        };
        let partition @ Partition { replicas, isr, .. } = &self.partition;
        self.followers
            .values()
            .filter(ready)
            .map(|one| one.fetch.follower)
            .filter(|id| replicas.contains(id) && !isr.contains(id) && partition.is_online(*id))
    }

    fn is_lagging(&self, id: NodeId, log_end: Offset, now: Instant) -> bool {
        let progress = self.followers.get(&id);
        let caught_up_at = progress.and_then(|one| one.caught_up_at).unwrap_or(self.since);
        id != self.partition.leader
            && progress.is_none_or(|one| one.fetch.offset < log_end)
            && now > caught_up_at + self.max_lag
    }

    /// The ISR change to send to the controller now, if any. Report its failure to [`Self::failed`].
    pub fn propose(
        &mut self,
        high_watermark: Offset,
        log_end: Offset,
        now: Instant,
    ) -> Option<IsrChange> {
        if self.pending.is_none() {
            let joining: Vec<_> = self.joiners(high_watermark, now).collect();
            let staying =
                self.partition.isr.iter().copied().filter(|id| !self.is_lagging(*id, log_end, now));
            let isr: Vec<_> = staying.chain(joining.iter().copied()).collect();
            if isr != self.partition.isr {
                for id in &joining {
                    // Joining counts as being caught up, or it would be dropped again at once.
                    self.followers.entry(*id).and_modify(|one| one.caught_up_at = Some(now));
                }
                self.pending = Some(Pending { isr: self.with_epochs(&isr), joining, sent: false });
            }
        }
        let pending = self.pending.as_mut().filter(|pending| !pending.sent)?;
        pending.sent = true;
        let Partition { topic_id, index, leader_epoch, partition_epoch, .. } = self.partition;
        Some(IsrChange { topic_id, index, leader_epoch, partition_epoch, isr: pending.isr.clone() })
    }

    fn with_epochs(&self, isr: &[NodeId]) -> Vec<(NodeId, Option<i64>)> {
        isr.iter()
            .map(|id| (*id, self.followers.get(id).and_then(|one| one.fetch.broker_epoch)))
            .collect()
    }

    /// `error` is `None` if no answer came.
    pub fn failed(&mut self, change: &IsrChange, error: Option<ResponseError>) {
        let Partition { leader_epoch, partition_epoch, isr, .. } = &self.partition;
        let is_current =
            (change.leader_epoch, change.partition_epoch) == (*leader_epoch, *partition_epoch);
        let Some(pending) = self.pending.as_mut().filter(|_| is_current) else { return };
        match error {
            Some(ResponseError::IneligibleReplica) => {
                self.followers.retain(|id, _| !pending.joining.contains(id));
                // A copy may still arrive, at a better moment. A change that changes nothing voids it.
                pending.isr = isr.iter().map(|id| (*id, None)).collect();
                pending.sent = false;
            }
            // The metadata that explains these is on its way.
            Some(
                ResponseError::FencedLeaderEpoch
                | ResponseError::InvalidUpdateVersion
                | ResponseError::NewLeaderElected,
            ) => {}
            _ => pending.sent = false,
        }
    }
}
