//! What one decision about one group works with.

use std::sync::Arc;
use std::time::Duration;

use ferry_wire::{Now, TopicId};
use twox_hash::XxHash3_128;
use uuid::Uuid;

use super::{GroupConfig, GroupReply, GroupShard, Topics};
use crate::{Deadlines, Decision, Record, Ticket};

/// One of a group's timers. It may outlive its cause, so whoever handles it checks again.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// This member has gone silent.
    Session(String),
    /// This member of a consumer-protocol group has not done its part of a rebalance.
    Rebalance(String),
    /// A classic group has waited long enough for members to join.
    Join,
    /// A classic group has waited long enough for members to fetch their assignments.
    Sync,
    /// A group that just became classic has to rebalance.
    Downgraded,
    Expiry,
    TopicDeleted(Arc<str>, TopicId),
}

/// The part of a shard that its groups share.
#[derive(Debug)]
pub(super) struct ShardContext {
    pub config: Arc<GroupConfig>,
    pub topics: Arc<Topics>,
    /// It rises whenever `topics` is replaced.
    pub topics_version: u64,
    pub timers: Deadlines<(String, Timer)>,
    /// Member ids are hashes of this counter, which starts at a random place.
    id_counter: u128,
}

impl ShardContext {
    pub fn new(config: Arc<GroupConfig>, topics: Arc<Topics>, seed: Uuid) -> Self {
        Self {
            config,
            topics,
            topics_version: 1,
            timers: Deadlines::default(),
            id_counter: seed.as_u128(),
        }
    }

    pub fn operation<'a>(&'a mut self, group_id: &'a str, now: Now) -> GroupOperation<'a> {
        GroupOperation {
            group_id,
            now,
            config: &self.config,
            topics: &self.topics,
            timers: &mut self.timers,
            id_counter: &mut self.id_counter,
            decision: Decision::default(),
        }
    }
}

/// A decision in the making, about one group.
pub(super) struct GroupOperation<'a> {
    pub group_id: &'a str,
    pub now: Now,
    pub config: &'a GroupConfig,
    pub topics: &'a Topics,
    timers: &'a mut Deadlines<(String, Timer)>,
    id_counter: &'a mut u128,
    decision: Decision<GroupShard>,
}

impl GroupOperation<'_> {
    pub fn write(&mut self, records: impl IntoIterator<Item = Record>) {
        self.decision.records.extend(records);
    }

    pub fn has_written(&self) -> bool {
        !self.decision.records.is_empty()
    }

    pub fn reply(&mut self, ticket: Ticket, reply: GroupReply) {
        self.decision.replies.push((ticket, reply));
    }

    pub fn start(&mut self, timer: Timer, after: Duration) {
        self.timers.set((self.group_id.to_owned(), timer), self.now.instant + after);
    }

    pub fn is_running(&self, timer: Timer) -> bool {
        self.timers.contains(&(self.group_id.to_owned(), timer))
    }

    pub fn cancel(&mut self, timer: Timer) {
        self.timers.cancel(&(self.group_id.to_owned(), timer));
    }

    pub fn new_id(&mut self) -> Uuid {
        *self.id_counter = self.id_counter.wrapping_add(1);
        let bytes = XxHash3_128::oneshot(&self.id_counter.to_be_bytes()).to_be_bytes();
        uuid::Builder::from_random_bytes(bytes).into_uuid()
    }

    pub fn finish<T>(self, answer: T) -> Decision<GroupShard, T> {
        self.decision.map(|()| answer)
    }
}

/// A time-out as requests and records carry it. A negative one has passed already.
pub(super) fn millis(milliseconds: i32) -> Duration {
    Duration::from_millis(u64::try_from(milliseconds).unwrap_or(0))
}
