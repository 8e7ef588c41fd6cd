//! A group's committed offsets, and those that wait for a transaction to end.

mod expiry;
mod mirrored;
mod requests;

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::fields::encoded;
use ferry_wire::{LeaderEpoch, Offset, ProducerId, Timestamp, TopicId, TopicPartition, WireError};

pub use self::mirrored::{LoggedOffset, MirroredOffset, Removable, SyncOutcome};
pub use self::requests::{Commit, FetchedOffset, PartitionOffset};
use super::key::{GroupKey, value_reader, value_writer};
use super::{GroupShard, Topics};
use crate::Record;

const TOPIC_ID_TAG: u32 = 0;
/// This tag marks an offset that a mirror copied from its source. It is Ferry's own, and Kafka
/// skips it.
const MIRRORED_TAG: u32 = 12790;

/// Kafka's `OffsetCommitValue`.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Value {
    offset: Offset,
    leader_epoch: LeaderEpoch,
    metadata: String,
    committed_at: Timestamp,
    /// Only old clients ask for a retention of their own.
    expires_at: Option<Timestamp>,
    topic_id: Option<TopicId>,
    mirrored: bool,
}

impl Value {
    fn record(&self, group_id: &str, partition: &TopicPartition) -> Record {
        let value = match &self.expires_at {
            // Version 1 alone has room for it.
            Some(expires_at) => value_writer(1, false)
                .put(&self.offset)
                .put(&self.metadata)
                .put(&self.committed_at)
                .put(expires_at)
                .take(),
            None => value_writer(4, true)
                .put(&self.offset)
                .put(&self.leader_epoch)
                .put(&self.metadata)
                .put(&self.committed_at)
                .tags(&[
                    (TOPIC_ID_TAG, self.topic_id.as_ref().map(encoded)),
                    (MIRRORED_TAG, self.mirrored.then(|| encoded(&true))),
                ])
                .take(),
        };
        GroupKey::Offset(partition.clone()).record(group_id, value)
    }

    fn decode(bytes: &[u8]) -> Result<Self, WireError> {
        let (version, mut input) = value_reader(bytes, 4, 4)?;
        let mut value = Self {
            offset: input.get()?,
            leader_epoch: input.get_if(version >= 3, LeaderEpoch::NONE)?,
            metadata: input.get()?,
            committed_at: input.get()?,
            expires_at: Some(input.get_if(version == 1, Timestamp::NONE)?)
                .filter(|at| *at != Timestamp::NONE),
            topic_id: None,
            mirrored: false,
        };
        input.tags(|tag, field| {
            match tag {
                TOPIC_ID_TAG => value.topic_id = field.get::<TopicId>()?.known(),
                MIRRORED_TAG => value.mirrored = field.get()?,
                _ => {}
            }
            Ok(())
        })?;
        Ok(value)
    }

    /// Returns false if it was committed for another topic of the same name.
    fn is_for(&self, topic_id: TopicId) -> bool {
        self.topic_id.is_none_or(|id| id == topic_id)
    }
}

#[derive(Debug)]
struct Stored {
    value: Value,
    /// Its place in the log among the shard's offsets.
    sequence: u64,
    /// When a mirror last found the same offset on its source. No record holds it.
    confirmed_at: Timestamp,
}

type ByPartition = BTreeMap<TopicPartition, Stored>;

#[derive(Debug, Default)]
pub(super) struct Offsets {
    committed: ByPartition,
    /// The offsets of each producer's open transaction. None of these maps is empty.
    pending: BTreeMap<ProducerId, ByPartition>,
}

impl Offsets {
    pub fn is_empty(&self) -> bool {
        self.committed.is_empty() && self.pending.is_empty()
    }

    pub fn end_transaction(&mut self, producer: ProducerId, committed: bool) {
        let pending = self.pending.remove(&producer).filter(|_| committed);
        for (partition, offset) in pending.unwrap_or_default() {
            // The later record wins, not the later marker: that is the one compaction keeps.
            if self.committed.get(&partition).is_none_or(|old| old.sequence < offset.sequence) {
                self.committed.insert(partition, offset);
            }
        }
    }

    /// The records that delete every offset, pending ones included.
    pub fn tombstones(&self, group_id: &str) -> Vec<Record> {
        tombstones(group_id, self.all().map(|(partition, _)| partition))
    }

    fn all(&self) -> impl Iterator<Item = (&TopicPartition, &Stored)> {
        self.committed.iter().chain(self.pending.values().flatten())
    }

    /// Leaves out an offset whose topic was deleted and made anew before it could be removed.
    fn current(&self, partition: &TopicPartition, topics: &Topics) -> Option<&Value> {
        let value = &self.committed.get(partition)?.value;
        topics.get(&partition.topic).is_none_or(|topic| value.is_for(topic.id)).then_some(value)
    }

    fn pending_for(&self, partition: &TopicPartition) -> Option<&Value> {
        let all = self.pending.values().filter_map(|offsets| offsets.get(partition));
        all.max_by_key(|stored| stored.sequence).map(|stored| &stored.value)
    }

    fn remove(&mut self, partition: &TopicPartition) {
        self.committed.remove(partition);
        self.pending.retain(|_, offsets| {
            offsets.remove(partition);
            !offsets.is_empty()
        });
    }
}

fn tombstones<'a>(
    group_id: &str,
    partitions: impl IntoIterator<Item = &'a TopicPartition>,
) -> Vec<Record> {
    let distinct: BTreeSet<_> = partitions.into_iter().collect();
    distinct.into_iter().map(|it| GroupKey::Offset(it.clone()).tombstone(group_id)).collect()
}

impl GroupShard {
    pub(super) fn replay_offset(
        &mut self,
        group_id: String,
        partition: TopicPartition,
        value: Option<&[u8]>,
        transaction: Option<ProducerId>,
    ) -> Result<(), WireError> {
        let Some(value) = value.map(Value::decode).transpose()? else {
            if let Some(group) = self.groups.get_mut(&group_id) {
                group.offsets.remove(&partition);
            }
            return Ok(());
        };
        if let Some(producer) = transaction {
            self.open_transactions.entry(producer).or_default().insert(group_id.clone());
        }
        let offsets = &mut self.groups.entry(group_id).or_default().offsets;
        let destination = match transaction {
            Some(producer) => offsets.pending.entry(producer).or_default(),
            None => &mut offsets.committed,
        };
        self.offsets_replayed += 1;
        let sequence = self.offsets_replayed;
        destination.insert(partition, Stored { value, sequence, confirmed_at: Timestamp::NONE });
        Ok(())
    }
}
