//! The keys of `__consumer_offsets`: a record type, a group id, and what else the type needs.

use bytes::Bytes;
use ferry_wire::fields::{Reader, Writer};
use ferry_wire::{TopicPartition, WireError};

use crate::Record;

/// The longest string that a key, or a value without flexible encoding, can hold.
pub(super) const MAX_NAME_BYTES: usize = i16::MAX as usize;

/// A key without its group id.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum GroupKey {
    Offset(TopicPartition),
    Classic,
    Consumer(ConsumerGroupKey),
}

/// Which of the records of a KIP-848 group a key names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum ConsumerGroupKey {
    Epoch,
    /// Only Kafka 4.0 and earlier write it. We delete it along with its group.
    PartitionMetadata,
    Member(String),
    TargetEpoch,
    Target(String),
    Current(String),
    Regex(String),
}

impl GroupKey {
    pub fn record(&self, group_id: &str, value: Bytes) -> Record {
        Record::new(self.encode(group_id), value)
    }

    pub fn tombstone(&self, group_id: &str) -> Record {
        Record::tombstone(self.encode(group_id))
    }

    fn encode(&self, group_id: &str) -> Bytes {
        let (record_type, name): (i16, Option<&str>) = match self {
            Self::Offset(partition) => (1, Some(&partition.topic)),
            Self::Classic => (2, None),
            Self::Consumer(ConsumerGroupKey::Epoch) => (3, None),
            Self::Consumer(ConsumerGroupKey::PartitionMetadata) => (4, None),
            Self::Consumer(ConsumerGroupKey::Member(member)) => (5, Some(member)),
            Self::Consumer(ConsumerGroupKey::TargetEpoch) => (6, None),
            Self::Consumer(ConsumerGroupKey::Target(member)) => (7, Some(member)),
            Self::Consumer(ConsumerGroupKey::Current(member)) => (8, Some(member)),
            Self::Consumer(ConsumerGroupKey::Regex(pattern)) => (16, Some(pattern)),
        };
        let mut out = Writer::new(false);
        out.put(&record_type).string(group_id);
        if let Some(name) = name {
            out.string(name);
        }
        if let Self::Offset(partition) = self {
            out.put(&partition.partition);
        }
        out.take()
    }

    /// Returns the group id and the rest. Returns `None` for the types of share groups, streams
    /// groups and whatever Kafka adds later.
    pub fn decode(bytes: &[u8]) -> Result<Option<(String, Self)>, WireError> {
        let mut input = Reader::new(bytes, false);
        let record_type: i16 = input.get()?;
        if !matches!(record_type, 0..=8 | 16) {
            return Ok(None);
        }
        let group_id = input.get()?;
        let key = match record_type {
            0 | 1 => Self::Offset(TopicPartition::new(input.get::<String>()?, input.get()?)),
            2 => Self::Classic,
            3 => Self::Consumer(ConsumerGroupKey::Epoch),
            4 => Self::Consumer(ConsumerGroupKey::PartitionMetadata),
            5 => Self::Consumer(ConsumerGroupKey::Member(input.get()?)),
            6 => Self::Consumer(ConsumerGroupKey::TargetEpoch),
            7 => Self::Consumer(ConsumerGroupKey::Target(input.get()?)),
            8 => Self::Consumer(ConsumerGroupKey::Current(input.get()?)),
            _ => Self::Consumer(ConsumerGroupKey::Regex(input.get()?)),
        };
        Ok(Some((group_id, key)))
    }
}

/// Starts a value with its version.
pub(super) fn value_writer(version: i16, flexible: bool) -> Writer {
    let mut out = Writer::new(flexible);
    out.put(&version);
    out
}

/// Reads a value's version, and readies a reader for the rest.
pub(super) fn value_reader(
    bytes: &[u8],
    newest: i16,
    first_flexible: i16,
) -> Result<(i16, Reader<'_>), WireError> {
    let mut input = Reader::new(bytes, false);
    let version = input.get()?;
    if !(0..=newest).contains(&version) {
        return Err(WireError::malformed(format!(
            "a group record has version {version}, and the newest known is {newest}"
        )));
    }
    input.set_flexible(version >= first_flexible);
    Ok((version, input))
}
