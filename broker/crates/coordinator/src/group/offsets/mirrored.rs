//! Storing the offsets that a mirror read from its source cluster, and removing those that left it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ferry_wire::{
    ApiError, LeaderEpoch, Now, Offset, Timestamp, TopicId, TopicPartition, WireError,
};
use kafka_protocol::ResponseError;

use super::{Offsets, PartitionOffset, Value, tombstones};
use crate::group::key::{GroupKey, MAX_NAME_BYTES};
use crate::group::{GroupShard, Topics};
use crate::{Decision, Record};

/// A group's offset on the source, already clamped to the local log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MirroredOffset {
    pub partition: TopicPartition,
    pub offset: Offset,
    pub leader_epoch: LeaderEpoch,
    pub metadata: String,
    /// When the mirror last started this partition. A commit made here since then is kept.
    pub mirror_started: Timestamp,
}

/// A commit in another cluster's `__consumer_offsets`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LoggedOffset {
    pub group_id: String,
    pub committed: PartitionOffset,
    pub topic_id: Option<TopicId>,
}

impl LoggedOffset {
    /// Returns `None` for a tombstone, and for a record of another type.
    pub fn read(key: &[u8], value: Option<&[u8]>) -> Result<Option<Self>, WireError> {
        let (Some((group_id, GroupKey::Offset(partition))), Some(value)) =
            (GroupKey::decode(key)?, value)
        else {
            return Ok(None);
        };
        let Value { offset, leader_epoch, metadata, topic_id, .. } = Value::decode(value)?;
        let committed = PartitionOffset { partition, offset, leader_epoch, metadata };
        Ok(Some(Self { group_id, committed, topic_id }))
    }
}

/// What became of one [`MirroredOffset`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SyncOutcome {
    Stored,
    /// The group has this offset already.
    Unchanged,
    /// The group is running on this cluster.
    GroupHasMembers,
    /// This other offset was committed here since the mirror started, or is in an open transaction.
    KeptLocalCommit(Offset),
    UnknownPartition,
}

/// The topics whose offsets a mirror may remove. It removes those that it stored, and those that
/// were committed here before the time that goes with the topic.
#[derive(Debug, Clone, Default)]
pub struct Removable(pub HashMap<Arc<str>, Timestamp>);

impl GroupShard {
    pub fn groups_with_removable_offsets(
        &self,
        removable: &Removable,
    ) -> impl Iterator<Item = &str> {
        let groups = self.groups.keys().map(String::as_str);
        groups.filter(|group| self.removable_offsets(group, removable).next().is_some())
    }

    /// A group that is running on this cluster has none.
    pub fn removable_offsets(
        &self,
        group_id: &str,
        removable: &Removable,
    ) -> impl Iterator<Item = &TopicPartition> {
        let group = self.groups.get(group_id).filter(|group| group.membership.is_empty());
        group.into_iter().flat_map(move |group| {
            group.offsets.committed.iter().filter_map(move |(partition, stored)| {
                let started = removable.0.get(&partition.topic)?;
                let is_local = !stored.value.mirrored && stored.value.committed_at >= *started;
                (!is_local && group.offsets.pending_for(partition).is_none()).then_some(partition)
            })
        })
    }

    /// Removes those of the offsets that are removable still, and the group with its last one.
    pub fn remove_mirrored_offsets(
        &self,
        group_id: &str,
        gone: &HashSet<TopicPartition>,
        removable: &Removable,
    ) -> Decision<Self> {
        let doomed = self.removable_offsets(group_id, removable).filter(|it| gone.contains(it));
        let mut records = tombstones(group_id, doomed);
        if let Some(group) = self.groups.get(group_id).filter(|_| !records.is_empty()) {
            tracing::info!(group = group_id, count = records.len(), "offsets left the source");
            if records.len() == group.offsets.all().count() {
                records.extend(group.membership.tombstones(group_id));
            }
        }
        Decision::default().with_records(records)
    }

    /// Answers for each offset in turn.
    pub fn sync_offsets(
        &mut self,
        group_id: &str,
        offsets: Vec<MirroredOffset>,
        now: Now,
    ) -> Result<Decision<Self, Vec<SyncOutcome>>, ApiError> {
        if group_id.len() > MAX_NAME_BYTES {
            let message = format!("A group id can have at most {MAX_NAME_BYTES} bytes.");
            return Err(ApiError::new(ResponseError::InvalidGroupId, message));
        }
        let mut none = Offsets::default();
        let local = match self.groups.get_mut(group_id) {
            Some(group) if !group.membership.is_empty() => {
                return Ok(Decision::new(vec![SyncOutcome::GroupHasMembers; offsets.len()]));
            }
            Some(group) => &mut group.offsets,
            None => &mut none,
        };
        let topics = &self.context.topics;
        let mut decision = Decision::new(Vec::with_capacity(offsets.len()));
        for source in offsets {
            let outcome = local.compare(&source, topics);
            decision.answer.push(outcome);
            if outcome == SyncOutcome::Stored {
                let value = Value {
                    offset: source.offset,
                    leader_epoch: source.leader_epoch,
                    metadata: source.metadata,
                    committed_at: now.wall,
                    expires_at: None,
                    topic_id: topics.id_for(&source.partition),
                    mirrored: true,
                };
                decision.records.push(value.record(group_id, &source.partition));
            } else if outcome == SyncOutcome::Unchanged
                && let Some(stored) = local.committed.get_mut(&source.partition)
            {
                stored.confirmed_at = now.wall;
            }
        }
        Ok(decision)
    }

    /// The records that leave the group with exactly these offsets, on the topics that exist here.
    pub(in crate::group) fn replace_offsets(
        &self,
        group_id: &str,
        offsets: Vec<PartitionOffset>,
        now: Now,
    ) -> Vec<Record> {
        let kept: HashSet<_> = offsets.iter().map(|it| &it.partition).collect();
        let held = self.groups.get(group_id).into_iter().flat_map(|group| group.offsets.all());
        let mut records = tombstones(group_id, held.map(|it| it.0).filter(|it| !kept.contains(it)));
        for PartitionOffset { partition, offset, leader_epoch, metadata } in offsets {
            let Some(topic_id) = self.context.topics.id_for(&partition) else { continue };
            let value = Value {
                offset,
                leader_epoch,
                metadata,
                committed_at: now.wall,
                expires_at: None,
                topic_id: Some(topic_id),
                mirrored: true,
            };
            records.push(value.record(group_id, &partition));
        }
        records
    }
}

impl Offsets {
    pub(in crate::group) fn has_own_commit(&self, since: impl Fn(&str) -> Timestamp) -> bool {
        self.all().any(|(partition, stored)| {
            !stored.value.mirrored && stored.value.committed_at >= since(&partition.topic)
        })
    }

    pub(in crate::group) fn topics(&self) -> impl Iterator<Item = &str> {
        self.all().map(|(partition, _)| &*partition.topic)
    }

    fn compare(&self, source: &MirroredOffset, topics: &Topics) -> SyncOutcome {
        if topics.id_for(&source.partition).is_none() {
            return SyncOutcome::UnknownPartition;
        }
        if let Some(pending) = self.pending_for(&source.partition) {
            // After a failback it may be left from before the failover. Only a later record wins
            // over it, should its transaction commit.
            return if pending.committed_at < source.mirror_started {
                SyncOutcome::Stored
            } else {
                SyncOutcome::KeptLocalCommit(pending.offset)
            };
        }
        let Some(local) = self.current(&source.partition, topics) else {
            return SyncOutcome::Stored;
        };
        if !local.mirrored && local.committed_at >= source.mirror_started {
            return if local.offset == source.offset {
                SyncOutcome::Unchanged
            } else {
                SyncOutcome::KeptLocalCommit(local.offset)
            };
        }
        // An equal commit from before the mirror started is written again, which renews its age.
        let unchanged = local.mirrored
            && (local.offset, local.leader_epoch) == (source.offset, source.leader_epoch)
            && local.metadata == source.metadata;
        if unchanged { SyncOutcome::Unchanged } else { SyncOutcome::Stored }
    }
}
