//! Kafka's `TransactionLogKey` and `TransactionLogValue`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferry_wire::fields::{Reader, Writer, encoded};
use ferry_wire::{ProducerId, TopicPartition, WireError};

use super::{Producer, Protocol, State, TransactionMetadata};

const KEY_TYPE: i16 = 0;
const VALUE_VERSION: i16 = 1;

const PREVIOUS_ID_TAG: u32 = 0;
const NEXT_ID_TAG: u32 = 1;
const PROTOCOL_TAG: u32 = 2;
/// These tags are Ferry's own, and Kafka skips them.
const RELAYED_TAG: u32 = 12790;
const LAST_TOPIC_TAG: u32 = 12791;
const EPOCH_PER_TRANSACTION: i16 = 2;

pub(super) fn key(transactional_id: &str) -> Bytes {
    Writer::new(false).put(&KEY_TYPE).string(transactional_id).take()
}

/// Returns `None` for a record of another type.
pub(super) fn read_key(key: &[u8]) -> Result<Option<String>, WireError> {
    let mut input = Reader::new(key, false);
    (input.get::<i16>()? == KEY_TYPE).then(|| input.get()).transpose()
}

pub(super) fn value(entry: &TransactionMetadata) -> Bytes {
    let state = State::BY_CODE.iter().take_while(|state| **state != entry.state).count() as i8;
    let mut out = Writer::new(true);
    out.put(&VALUE_VERSION).put(&entry.producer.id).put(&entry.producer.epoch);
    out.put(&i32::try_from(entry.timeout.as_millis()).unwrap_or(i32::MAX)).put(&state);
    if entry.state == State::Empty {
        out.length(None);
    } else {
        out.array(entry.partitions_by_topic(), |out, (topic, partitions)| {
            out.string(topic).put(&partitions).no_tags();
        });
    }
    let bumps = entry.protocol == Protocol::EpochPerTransaction;
    out.put(&entry.updated).put(&entry.started).tags(&[
        (PREVIOUS_ID_TAG, entry.previous_id.as_ref().map(encoded)),
        (NEXT_ID_TAG, entry.next_id.as_ref().map(encoded)),
        (PROTOCOL_TAG, bumps.then(|| encoded(&EPOCH_PER_TRANSACTION))),
        (RELAYED_TAG, entry.relayed.as_ref().map(encoded)),
        (LAST_TOPIC_TAG, entry.last_topic.as_ref().map(encoded)),
    ]);
    out.take()
}

pub(super) fn read_value(value: &[u8]) -> Result<TransactionMetadata, WireError> {
    let mut input = Reader::new(value, false);
    let version: i16 = input.get()?;
    if !(0..=VALUE_VERSION).contains(&version) {
        return Err(WireError::malformed(format!(
            "a transaction record has the unknown version {version}"
        )));
    }
    input.set_flexible(version >= 1);
    let producer = Producer { id: input.get()?, epoch: input.get()? };
    let timeout = Duration::from_millis(input.get::<i32>()?.max(0).unsigned_abs().into());
    let mut entry = TransactionMetadata::empty(producer, timeout);
    let code: i8 = input.get()?;
    entry.state = *State::BY_CODE.get(code as usize).ok_or_else(|| {
        WireError::malformed(format!("a transaction record has the unknown state {code}"))
    })?;
    entry.partitions = read_partitions(&mut input)?;
    entry.updated = input.get()?;
    entry.started = input.get()?;
    input.tags(|tag, field| {
        match tag {
            PREVIOUS_ID_TAG => entry.previous_id = field.get::<ProducerId>()?.known(),
            NEXT_ID_TAG => entry.next_id = field.get::<ProducerId>()?.known(),
            RELAYED_TAG => entry.relayed = Some(field.get()?),
            LAST_TOPIC_TAG => entry.last_topic = Some(field.get()?),
            PROTOCOL_TAG if field.get::<i16>()? >= EPOCH_PER_TRANSACTION => {
                entry.protocol = Protocol::EpochPerTransaction;
            }
            _ => {}
        }
        Ok(())
    })?;
    Ok(entry)
}

/// A transaction in another cluster's `__transaction_state` that will commit, whatever happens.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PreparedCommit {
    /// The id and epoch that its records have.
    pub producer: Producer,
    pub partitions: BTreeSet<TopicPartition>,
}

impl PreparedCommit {
    /// Returns `None` for a record of any other state or type.
    pub fn read(key: &[u8], value: Option<&[u8]>) -> Result<Option<Self>, WireError> {
        let entry = read_key(key)?.and(value).map(read_value).transpose()?;
        let entry = entry.filter(|entry| entry.state == State::Prepare(super::Outcome::Commit));
        Ok(entry.map(|entry| Self {
            producer: entry.before_bump().unwrap_or(entry.producer),
            partitions: entry.partitions,
        }))
    }
}

fn read_partitions(input: &mut Reader<'_>) -> Result<BTreeSet<TopicPartition>, WireError> {
    let mut partitions = BTreeSet::new();
    input.nullable_array(|input| {
        let topic = Arc::<str>::from(input.get::<String>()?);
        let indexes = input.get::<Vec<i32>>()?.into_iter();
        partitions.extend(indexes.map(|index| TopicPartition::new(Arc::clone(&topic), index)));
        input.skip_tags()
    })?;
    Ok(partitions)
}

impl TransactionMetadata {
    pub fn partitions_by_topic(&self) -> BTreeMap<&str, Vec<i32>> {
        let mut topics = BTreeMap::<&str, Vec<i32>>::new();
        for partition in &self.partitions {
            topics.entry(&partition.topic).or_default().push(partition.partition);
        }
        topics
    }
}

#[cfg(test)]
mod tests {
    use ferry_wire::Timestamp;

    use super::*;
    use crate::transaction::Outcome;

    const HEAD: &[u8] = b"\0\0\0\0\0\0\0\x07\0\x03\0\0\x03\xe8\x02";
    const TIMES: &[u8] = b"\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\x08";

    fn preparing() -> TransactionMetadata {
        TransactionMetadata {
            state: State::Prepare(Outcome::Commit),
            partitions: [TopicPartition::new("t", 5)].into(),
            updated: Timestamp(9),
            started: Timestamp(8),
            ..TransactionMetadata::empty(Producer::new(7, 3), Duration::from_secs(1))
        }
    }

    #[test]
    fn records_have_kafkas_layout() {
        assert_eq!(&key("ab")[..], b"\0\0\0\x02ab");
        let entry = TransactionMetadata {
            protocol: Protocol::EpochPerTransaction,
            next_id: Some(ProducerId(1)),
            ..preparing()
        };
        let tags = b"\x02\x01\x08\0\0\0\0\0\0\0\x01\x02\x02\0\x02";
        let bytes = [b"\0\x01", HEAD, b"\x02\x02t\x02\0\0\0\x05\0", TIMES, tags].concat();
        assert_eq!(value(&entry), bytes);
        assert_eq!(read_value(&bytes), Ok(entry));
    }

    #[test]
    fn the_older_version_is_read_too() {
        let bytes = [b"\0\0", HEAD, b"\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x05", TIMES].concat();
        assert_eq!(read_value(&bytes), Ok(preparing()));
    }

    #[test]
    fn a_damaged_value_is_an_error_and_a_foreign_key_is_skipped() {
        let bytes = value(&preparing());
        assert!((0..bytes.len()).all(|length| read_value(&bytes[..length]).is_err()));
        assert_eq!(read_key(b"\0\x09anything"), Ok(None));
    }
}
