//! Consumer groups and their offsets: the state behind one partition of `__consumer_offsets`.
//!
//! Groups follow the classic protocol (JoinGroup and SyncGroup) or the consumer protocol of KIP-848.
//! Offsets belong to the group's id, so they outlast a change from one to the other.

mod admin;
mod caller;
mod classic;
mod config;
mod consumer;
mod embedded;
mod import;
mod key;
mod membership;
mod offsets;
mod operation;
#[cfg(test)]
mod tests;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use ferry_wire::{ApiError, Now, ProducerId, Timestamp, WireError};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupResponse, SyncGroupResponse};
use uuid::Uuid;

pub use self::caller::Caller;
pub use self::config::{Assignor, GroupConfig, MigrationPolicy};
pub use self::consumer::subscriptions::compile as compile_pattern;
pub use self::embedded::subscribed_topics;
pub use self::import::{ImportedGroup, ImportedMember};
pub use self::offsets::{
    Commit, FetchedOffset, LoggedOffset, MirroredOffset, PartitionOffset, Removable, SyncOutcome,
};
pub use self::topics::{TopicInfo, Topics};

use self::classic::ClassicGroup;
use self::consumer::ConsumerGroup;
use self::key::{ConsumerGroupKey, GroupKey, MAX_NAME_BYTES};
use self::offsets::Offsets;
use self::operation::{ShardContext, Timer};
use crate::{Decision, Record, Shard};

/// Who sent a request, and at which version of its API.
#[derive(Debug, Clone)]
pub struct Client {
    pub id: String,
    /// The client's address as Kafka shows it, after a slash.
    pub host: String,
    pub version: i16,
}

/// The answer to a parked request.
#[derive(Debug, Clone, PartialEq)]
pub enum GroupReply {
    Join(JoinGroupResponse),
    Sync(SyncGroupResponse),
}

#[derive(Debug, Default)]
struct Group {
    membership: Membership,
    offsets: Offsets,
    /// The [`ShardContext::topics_version`] that the group's subscriptions were last checked against.
    topics_checked: u64,
}

#[derive(Debug)]
enum Membership {
    /// This is also the form of a group that only stores offsets.
    Classic(ClassicGroup),
    Consumer(ConsumerGroup),
}

impl Default for Membership {
    fn default() -> Self {
        Self::Classic(ClassicGroup::default())
    }
}

impl Membership {
    fn is_empty(&self) -> bool {
        match self {
            Self::Classic(group) => group.is_empty(),
            Self::Consumer(group) => group.is_empty(),
        }
    }

    /// The records that delete all but the group's offsets.
    fn tombstones(&self, group_id: &str) -> Vec<Record> {
        match self {
            Self::Classic(_) => vec![GroupKey::Classic.tombstone(group_id)],
            Self::Consumer(group) => group.tombstones(group_id),
        }
    }
}

/// The groups whose ids hash to one partition of `__consumer_offsets`.
#[derive(Debug)]
pub struct GroupShard {
    groups: BTreeMap<String, Group>,
    /// The groups in which each producer has offsets that wait for its transaction's end.
    open_transactions: BTreeMap<ProducerId, BTreeSet<String>>,
    /// It counts replayed offsets, to tell which of two came later in the log.
    offsets_replayed: u64,
    loaded_at: Timestamp,
    next_expiry_check: Option<Instant>,
    context: ShardContext,
}

impl GroupShard {
    /// Member ids are made from `seed`, so it has to be random.
    pub fn new(config: Arc<GroupConfig>, topics: Arc<Topics>, seed: Uuid) -> Self {
        Self {
            groups: BTreeMap::new(),
            open_transactions: BTreeMap::new(),
            offsets_replayed: 0,
            loaded_at: Timestamp::NONE,
            next_expiry_check: None,
            context: ShardContext::new(config, topics, seed),
        }
    }

    /// Timers that are running keep their deadlines.
    pub fn set_config(&mut self, config: Arc<GroupConfig>) {
        self.context.config = config;
    }

    /// Tells the shard which topics exist now. It costs nothing if they are the ones it knows.
    pub fn set_topics(&mut self, topics: Arc<Topics>, now: Now) {
        if !Arc::ptr_eq(&topics, &self.context.topics) {
            let before = std::mem::replace(&mut self.context.topics, topics);
            self.context.topics_version += 1;
            self.schedule_removal_of_deleted_topics(&before, now);
        }
    }

    fn membership_mut(&mut self, group_id: &str) -> Option<&mut Membership> {
        self.groups.get_mut(group_id).map(|group| &mut group.membership)
    }

    fn replay_classic(&mut self, group_id: String, value: Option<&[u8]>) -> Result<(), WireError> {
        match value {
            Some(value) => {
                let membership = &mut self.groups.entry(group_id).or_default().membership;
                if matches!(membership, Membership::Consumer(_)) {
                    *membership = Membership::default();
                }
                if let Membership::Classic(group) = membership {
                    group.replay(value)?;
                }
            }
            None if matches!(self.membership_mut(&group_id), Some(Membership::Classic(_))) => {
                self.forget_membership(&group_id);
            }
            None => {}
        }
        Ok(())
    }

    /// Compaction may have removed any earlier record, so none is required to have come first.
    fn replay_consumer(
        &mut self,
        group_id: String,
        key: ConsumerGroupKey,
        value: Option<&[u8]>,
    ) -> Result<(), WireError> {
        if value.is_some() {
            let membership = &mut self.groups.entry(group_id.clone()).or_default().membership;
            if matches!(membership, Membership::Classic(_)) {
                *membership = Membership::Consumer(ConsumerGroup::default());
            }
        }
        if let Some(Membership::Consumer(group)) = self.membership_mut(&group_id) {
            if key == ConsumerGroupKey::Epoch && value.is_none() {
                self.forget_membership(&group_id);
            } else {
                group.replay(key, value)?;
            }
        }
        Ok(())
    }

    fn forget_membership(&mut self, group_id: &str) {
        match self.groups.get_mut(group_id) {
            Some(group) if !group.offsets.is_empty() => group.membership = Membership::default(),
            _ => drop(self.groups.remove(group_id)),
        }
    }

    fn expiry_check_due(&self) -> Option<Instant> {
        self.next_expiry_check.filter(|_| !self.groups.is_empty())
    }
}

impl Shard for GroupShard {
    type Reply = GroupReply;
    type Action = Infallible;

    fn replay(
        &mut self,
        record: &Record,
        transaction: Option<ProducerId>,
    ) -> Result<(), WireError> {
        let value = record.value.as_deref();
        match GroupKey::decode(&record.key)? {
            Some((group, GroupKey::Offset(partition))) => {
                self.replay_offset(group, partition, value, transaction)
            }
            Some((group, GroupKey::Classic)) => self.replay_classic(group, value),
            Some((group, GroupKey::Consumer(key))) => self.replay_consumer(group, key, value),
            None => Ok(()),
        }
    }

    fn replay_marker(&mut self, producer: ProducerId, committed: bool) {
        for group_id in self.open_transactions.remove(&producer).unwrap_or_default() {
            if let Some(group) = self.groups.get_mut(&group_id) {
                group.offsets.end_transaction(producer, committed);
            }
        }
    }

    /// The group whose membership it changes. Heartbeats do not depend on offsets.
    fn subject(record: &Record) -> Option<String> {
        match GroupKey::decode(&record.key).ok()?? {
            (_, GroupKey::Offset(_)) => None,
            (group_id, _) => Some(group_id),
        }
    }

    fn follow(&mut self, latest: &Self) {
        self.context.topics = latest.context.topics.clone();
    }

    fn loaded(&mut self, now: Now) -> Decision<Self> {
        self.loaded_at = now.wall;
        self.next_expiry_check = Some(now.instant + self.context.config.retention_check_interval);
        for (group_id, group) in &mut self.groups {
            let mut operation = self.context.operation(group_id, now);
            match &mut group.membership {
                Membership::Classic(group) => group.resume(&mut operation),
                Membership::Consumer(group) => group.resume(&mut operation),
            }
        }
        Decision::default()
    }

    /// Handles one timer, so that each decision sees the records of the one before.
    fn tick(&mut self, now: Now) -> Decision<Self> {
        if self.expiry_check_due().is_some_and(|due| due <= now.instant) {
            self.next_expiry_check =
                Some(now.instant + self.context.config.retention_check_interval);
            for group_id in self.groups.keys() {
                self.context.timers.set((group_id.clone(), Timer::Expiry), now.instant);
            }
        }
        let Some((group_id, timer)) = self.context.timers.pop_due(now.instant) else {
            return Decision::default();
        };
        let Some(group) = self.groups.get_mut(&group_id) else { return Decision::default() };
        let mut operation = self.context.operation(&group_id, now);
        match (timer, &mut group.membership) {
            (Timer::Expiry, _) => group.expire_offsets(self.loaded_at, &mut operation),
            (Timer::TopicDeleted(topic, id), _) => group.remove_topic(&topic, id, &mut operation),
            (timer, Membership::Classic(group)) => group.time_out(timer, &mut operation),
            (timer, Membership::Consumer(group)) => group.time_out(timer, &mut operation),
        }
        operation.finish(())
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.context.timers.earliest().into_iter().chain(self.expiry_check_due()).min()
    }
}

fn group_not_found(group_id: &str) -> ApiError {
    ApiError::new(ResponseError::GroupIdNotFound, format!("Group {group_id} not found."))
}

/// The empty id may hold offsets, for the sake of old clients, but never members.
fn check_joinable_id(group_id: &str) -> Result<(), ResponseError> {
    let usable = (1..=MAX_NAME_BYTES).contains(&group_id.len());
    if usable { Ok(()) } else { Err(ResponseError::InvalidGroupId) }
}

fn error_code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().err().map_or(0, ResponseError::code)
}
