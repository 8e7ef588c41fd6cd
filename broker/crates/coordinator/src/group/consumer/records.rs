//! Kafka's `ConsumerGroup*` records: writing the difference between two groups, and replaying it.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferry_wire::fields::{Field, Reader, Writer, encoded};
use ferry_wire::{Timestamp, TopicId, WireError, wire_struct};

use super::partitions::Partition;
use super::{ConsumerGroup, Partitions, Table};
use crate::Record;
use crate::group::classic::Protocol;
use crate::group::key::{ConsumerGroupKey, GroupKey, value_reader, value_writer};

/// What a member has said of itself.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Member {
    pub instance_id: Option<String>,
    pub rack_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    /// The subscribed topics. They are sorted, and none comes twice.
    pub topics: Vec<String>,
    /// The subscribed pattern. It is empty if there is none.
    pub regex: String,
    pub rebalance_timeout_ms: i32,
    pub assignor: Option<String>,
    /// It is set while the member speaks the classic protocol.
    pub classic: Option<Classic>,
}

/// Legal transitions: each state leads to any other, but `UnrevokedPartitions` is left only once
/// the member reports that it has let go.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum MemberState {
    /// It holds all of its target for its epoch.
    #[default]
    Stable = 0,
    /// It has to give up partitions before it can move to the next epoch.
    UnrevokedPartitions = 1,
    /// It waits for partitions that others still hold.
    UnreleasedPartitions = 2,
}

wire_struct! {
    #[derive(Debug, Eq)]
    pub(super) struct Classic {
        pub session_timeout_ms: i32,
        pub protocols: Vec<Protocol>,
    }

    #[derive(Debug, Eq)]
    pub(super) struct Resolved {
        pub topics: Vec<String>,
        pub metadata_offset: i64,
        pub resolved_at: Timestamp,
    }
}

/// How far a member has come.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Current {
    pub epoch: i32,
    pub previous_epoch: i32,
    pub state: MemberState,
    pub assigned: Partitions,
    pub revoking: Partitions,
    /// Read it through [`Self::held_since`].
    pub assignment_epochs: BTreeMap<Partition, i32>,
}

impl Current {
    /// The epoch at which the member got a partition, if it holds it.
    pub fn held_since(&self, partition: &Partition) -> Option<i32> {
        let holds = self.assigned.0.contains(partition) || self.revoking.0.contains(partition);
        holds.then(|| self.assignment_epochs.get(partition).copied().unwrap_or(self.epoch.max(0)))
    }
}

/// The assignment epochs are a tagged field that Kafka added after 4.1, which skips it.
impl Field for Current {
    fn write(&self, out: &mut Writer) {
        out.put(&self.epoch).put(&self.previous_epoch).put(&self.state);
        for held in [&self.assigned, &self.revoking] {
            out.array(held.by_topic(), |out, (topic, partitions)| {
                let epochs = partitions.iter().filter_map(|it| self.held_since(&(topic, *it)));
                let epochs = encoded(&epochs.collect::<Vec<_>>());
                out.put(&topic).put(&partitions).tags(&[(0, Some(epochs))]);
            });
        }
        out.no_tags();
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let (epoch, previous_epoch, state) = (input.get()?, input.get()?, input.get()?);
        let mut current = Self { epoch, previous_epoch, state, ..Self::default() };
        for held in [&mut current.assigned, &mut current.revoking] {
            input.array(|input| {
                let (topic, indexes): (TopicId, Vec<i32>) = (input.get()?, input.get()?);
                let partitions = || indexes.iter().map(|index| (topic, *index));
                held.0.extend(partitions());
                input.tags(|tag, field| {
                    let epochs: Option<Vec<i32>> = field.get_if(tag == 0, None)?;
                    current.assignment_epochs.extend(partitions().zip(epochs.unwrap_or_default()));
                    Ok(())
                })
            })?;
        }
        Ok(current)
    }
}

impl Field for MemberState {
    fn write(&self, out: &mut Writer) {
        out.put(&(*self as i8));
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        Ok(match input.get::<i8>()? {
            0 => Self::Stable,
            2 => Self::UnreleasedPartitions,
            // This is also the safe reading of a state that we do not know: nothing is taken as let
            // go.
            _ => Self::UnrevokedPartitions,
        })
    }
}

impl Field for Member {
    fn write(&self, out: &mut Writer) {
        // A tagged struct that may be null starts with a varint that says it is there.
        let classic = self.classic.as_ref().map(|it| Writer::new(true).varint(1).put(it).take());
        out.put(&self.instance_id)
            .put(&self.rack_id)
            .put(&self.client_id)
            .put(&self.client_host)
            .put(&self.topics)
            .string(&self.regex)
            .put(&self.rebalance_timeout_ms)
            .put(&self.assignor)
            .tags(&[(0, classic)]);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let mut member = Self {
            instance_id: input.get()?,
            rack_id: input.get()?,
            client_id: input.get()?,
            client_host: input.get()?,
            topics: input.get()?,
            regex: input.get::<Option<String>>()?.unwrap_or_default(),
            rebalance_timeout_ms: input.get()?,
            assignor: input.get()?,
            classic: None,
        };
        input.tags(|tag, field| {
            if tag == 0 && field.varint()? == 1 {
                member.classic = Some(field.get()?);
            }
            Ok(())
        })?;
        Ok(member)
    }
}

struct Changes<'a> {
    group_id: &'a str,
    records: Vec<Record>,
}

impl Changes<'_> {
    fn set(&mut self, key: ConsumerGroupKey, write: impl FnOnce(&mut Writer) -> &mut Writer) {
        let value = write(&mut value_writer(0, true)).take();
        self.records.push(GroupKey::Consumer(key).record(self.group_id, value));
    }

    fn delete(&mut self, key: ConsumerGroupKey) {
        self.records.push(GroupKey::Consumer(key).tombstone(self.group_id));
    }

    fn delete_missing<T>(
        &mut self,
        old: &Table<T>,
        new: &Table<T>,
        key: fn(String) -> ConsumerGroupKey,
    ) {
        if !old.ptr_eq(new) {
            for name in old.keys().filter(|name| !new.contains_key(*name)) {
                self.delete(key(name.clone()));
            }
        }
    }

    /// Kafka's replay insists on this order.
    fn delete_all_missing(&mut self, old: &ConsumerGroup, new: &ConsumerGroup) {
        self.delete_missing(&old.current, &new.current, ConsumerGroupKey::Current);
        self.delete_missing(&old.targets, &new.targets, ConsumerGroupKey::Target);
        self.delete_missing(&old.members, &new.members, ConsumerGroupKey::Member);
        self.delete_missing(&old.regexes, &new.regexes, ConsumerGroupKey::Regex);
    }
}

fn changed<'a, T: Eq>(
    old: &'a Table<T>,
    new: &'a Table<T>,
) -> impl Iterator<Item = (String, &'a T)> {
    let candidates = (!old.ptr_eq(new)).then(|| new.iter()).into_iter().flatten();
    let changed = candidates.filter(|(name, value)| old.get(*name) != Some(value));
    changed.map(|(name, value)| (name.clone(), &**value))
}

impl ConsumerGroup {
    /// The records that make this group out of `old`, or out of nothing.
    pub fn records_since(&self, old: Option<&Self>, group_id: &str) -> Vec<Record> {
        let nothing = Self::default();
        let old = old.unwrap_or(&nothing);
        let mut changes = Changes { group_id, records: Vec::new() };
        changes.delete_all_missing(old, self);
        for (member_id, member) in changed(&old.members, &self.members) {
            changes.set(ConsumerGroupKey::Member(member_id), |out| out.put(member));
        }
        for (pattern, resolved) in changed(&old.regexes, &self.regexes) {
            changes.set(ConsumerGroupKey::Regex(pattern), |out| out.put(resolved));
        }
        if (old.epoch, old.metadata_hash) != (self.epoch, self.metadata_hash) {
            let hash = (self.metadata_hash != 0).then(|| encoded(&self.metadata_hash));
            changes.set(ConsumerGroupKey::Epoch, |out| out.put(&self.epoch).tags(&[(0, hash)]));
        }
        for (member_id, target) in changed(&old.targets, &self.targets) {
            changes.set(ConsumerGroupKey::Target(member_id), |out| out.put(target).no_tags());
        }
        if old.target_epoch != self.target_epoch {
            changes.set(ConsumerGroupKey::TargetEpoch, |out| out.put(&self.target_epoch).no_tags());
        }
        for (member_id, current) in changed(&old.current, &self.current) {
            changes.set(ConsumerGroupKey::Current(member_id), |out| out.put(current));
        }
        changes.records
    }

    pub fn tombstones(&self, group_id: &str) -> Vec<Record> {
        let mut changes = Changes { group_id, records: Vec::new() };
        changes.delete_all_missing(self, &Self::default());
        changes.delete(ConsumerGroupKey::TargetEpoch);
        changes.delete(ConsumerGroupKey::PartitionMetadata);
        changes.delete(ConsumerGroupKey::Epoch);
        changes.records
    }

    pub fn replay(&mut self, key: ConsumerGroupKey, value: Option<&[u8]>) -> Result<(), WireError> {
        let input = value.map(|value| value_reader(value, 0, 0)).transpose()?.map(|(_, it)| it);
        match (key, input) {
            (ConsumerGroupKey::Member(id), input) => replay_entry(&mut self.members, id, input),
            (ConsumerGroupKey::Target(id), input) => replay_entry(&mut self.targets, id, input),
            (ConsumerGroupKey::Current(id), input) => replay_entry(&mut self.current, id, input),
            (ConsumerGroupKey::Regex(pattern), input) => {
                replay_entry(&mut self.regexes, pattern, input)
            }
            (ConsumerGroupKey::TargetEpoch, input) => {
                self.target_epoch = input.map_or(Ok(0), |mut input| input.get())?;
                Ok(())
            }
            (ConsumerGroupKey::Epoch, Some(mut input)) => {
                self.epoch = input.get()?;
                self.metadata_hash = 0;
                input.tags(|tag, field| {
                    self.metadata_hash = field.get_if(tag == 0, self.metadata_hash)?;
                    Ok(())
                })
            }
            (ConsumerGroupKey::Epoch | ConsumerGroupKey::PartitionMetadata, _) => Ok(()),
        }
    }
}

fn replay_entry<T: Field>(
    table: &mut Table<T>,
    name: String,
    value: Option<Reader<'_>>,
) -> Result<(), WireError> {
    match value {
        Some(mut value) => table.insert(name, Arc::new(value.get()?)),
        None => table.remove(&name),
    };
    Ok(())
}
