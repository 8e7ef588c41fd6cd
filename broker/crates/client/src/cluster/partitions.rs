//! Calls that each partition's leader answers.

use std::collections::BTreeMap;

use ferry_wire::mirror::Whose;
use ferry_wire::{LeaderEpoch, Offset, ProducerEpoch, ProducerId, Timestamp, TopicPartition};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::describe_producers_response::ProducerState;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{
    BrokerId, DeleteRecordsRequest, DescribeProducersRequest, ListOffsetsRequest,
    OffsetForLeaderEpochRequest,
};

use super::{Answers, Cluster, by_topic};
use crate::{ClientError, Connection};

/// Makes a leader answer as it would a consumer: with its high watermark, not its log's end.
pub(super) const CONSUMER: BrokerId = BrokerId(-1);

/// Makes a broker answer with its log's end. Kafka keeps this id for tools.
const TOOL: BrokerId = BrokerId(-2);

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OffsetSpec {
    /// The log start offset.
    Earliest,
    /// The high watermark.
    Latest,
    /// The last stable offset: where a `read_committed` consumer stops.
    LastStable,
    /// The log end offset. It is past the high watermark while followers lack records that `acks=1`
    /// has acknowledged.
    LogEnd,
}

/// Where a leader epoch ends on the leader.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EpochEnd {
    /// The newest epoch in the log that is not above the one asked for.
    pub epoch: LeaderEpoch,
    pub end_offset: Offset,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ActiveProducer {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
    pub last_sequence: i32,
    pub last_timestamp: Timestamp,
    /// The first offset of its open transaction.
    pub transaction_start: Option<Offset>,
}

/// This is more than a broker usually leads, and few enough that the reply stays small.
fn partitions_per_request(_: &Connection) -> usize {
    20_000
}

/// An offset, with its record's time if that was what the leader searched by.
type TimedOffset = Option<(Offset, Timestamp)>;

fn offset_only(_: &TopicPartition, found: TimedOffset) -> Result<Option<Offset>, ClientError> {
    Ok(found.map(|(offset, _)| offset))
}

impl Cluster {
    /// For a mirrored partition it gives the copy's own offsets, and does not wait for the source.
    pub async fn list_offsets(
        &self,
        partitions: &[TopicPartition],
        spec: OffsetSpec,
    ) -> Answers<TopicPartition, Offset> {
        let timestamp = if spec == OffsetSpec::Earliest { EARLIEST } else { LATEST };
        let read = |key: &TopicPartition, found: Option<(Offset, Timestamp)>| {
            found
                .map(|it| it.0)
                .ok_or_else(|| ClientError::refused(key, ResponseError::OffsetNotAvailable))
        };
        self.look_up(partitions, timestamp, spec, Whose::Copy, read).await
    }

    /// The first offset whose record is from `time` or later, if there is one.
    pub async fn offsets_at(
        &self,
        partitions: &[TopicPartition],
        time: Timestamp,
    ) -> Answers<TopicPartition, Option<Offset>> {
        self.look_up(partitions, time.0.max(0), OffsetSpec::Latest, Whose::Copy, offset_only).await
    }

    /// The offset and the time of the first record that has a time, if there is one.
    pub async fn first_records(
        &self,
        partitions: &[TopicPartition],
    ) -> Answers<TopicPartition, Option<(Offset, Timestamp)>> {
        self.look_up(partitions, 0, OffsetSpec::Latest, Whose::Copy, |_, found| Ok(found)).await
    }

    /// Returns the high watermark of `whose` log, or `None` where the leader cannot find that out.
    pub async fn ends_of(
        &self,
        partitions: &[TopicPartition],
        whose: Whose,
    ) -> Answers<TopicPartition, Option<Offset>> {
        self.look_up(partitions, LATEST, OffsetSpec::Latest, whose, offset_only).await
    }

    async fn look_up<V: Send>(
        &self,
        partitions: &[TopicPartition],
        timestamp: i64,
        spec: OffsetSpec,
        whose: Whose,
        read: fn(&TopicPartition, TimedOffset) -> Result<V, ClientError>,
    ) -> Answers<TopicPartition, V> {
        let ask = |connection: Connection, keys: Vec<TopicPartition>| async move {
            let entry = |key: &TopicPartition| {
                ListOffsetsPartition::default()
                    .with_partition_index(key.partition)
                    .with_timestamp(timestamp)
            };
            let request = ListOffsetsRequest::default()
                .with_unknown_tagged_fields(whose.to_tags())
                .with_replica_id(if spec == OffsetSpec::LogEnd { TOOL } else { CONSUMER })
                .with_isolation_level((spec == OffsetSpec::LastStable).into())
                .with_timeout_ms(self.broker_timeout_ms())
                .with_topics(by_topic(&keys, entry, |name, entries| {
                    ListOffsetsTopic::default().with_name(name).with_partitions(entries)
                }));
            let mut replies = Vec::new();
            for topic in connection.send(&request).await?.topics {
                for found in topic.partitions {
                    let key = TopicPartition::new(topic.name.as_str(), found.partition_index);
                    let checked = ClientError::check(&key, found.error_code, None);
                    let found = Offset(found.offset).known().zip(Some(Timestamp(found.timestamp)));
                    let answer = checked.and_then(|()| read(&key, found));
                    replies.push((key, answer));
                }
            }
            Ok(replies)
        };
        self.forget_leaders(partitions);
        self.fan_out(partitions.to_vec(), partitions_per_request, ask).await
    }

    /// Answers `None` where the leader cannot place the epoch.
    pub async fn offsets_for_leader_epochs(
        &self,
        epochs: &BTreeMap<TopicPartition, LeaderEpoch>,
    ) -> Answers<TopicPartition, Option<EpochEnd>> {
        self.ends_of_epochs(epochs, Some(Whose::Copy)).await
    }

    /// With no `whose`, a mirrored partition answers as it would a consumer.
    pub async fn ends_of_epochs(
        &self,
        epochs: &BTreeMap<TopicPartition, LeaderEpoch>,
        whose: Option<Whose>,
    ) -> Answers<TopicPartition, Option<EpochEnd>> {
        let ask = |connection: Connection, keys: Vec<TopicPartition>| async move {
            let entry = |key: &TopicPartition| {
                OffsetForLeaderPartition::default()
                    .with_partition(key.partition)
                    .with_leader_epoch(epochs[key].0)
            };
            let request = OffsetForLeaderEpochRequest::default()
                .with_unknown_tagged_fields(whose.map(Whose::to_tags).unwrap_or_default())
                .with_replica_id(CONSUMER)
                .with_topics(by_topic(&keys, entry, |name, entries| {
                    OffsetForLeaderTopic::default().with_topic(name).with_partitions(entries)
                }));
            let mut replies = Vec::new();
            for topic in connection.send(&request).await?.topics {
                for found in topic.partitions {
                    let key = TopicPartition::new(topic.topic.as_str(), found.partition);
                    let epoch = LeaderEpoch(found.leader_epoch);
                    let end = Offset(found.end_offset)
                        .known()
                        .map(|end_offset| EpochEnd { epoch, end_offset });
                    let checked = ClientError::check(&key, found.error_code, None);
                    replies.push((key, checked.map(|()| end)));
                }
            }
            Ok(replies)
        };
        self.forget_leaders(epochs.keys());
        self.fan_out(epochs.keys().cloned(), partitions_per_request, ask).await
    }

    /// Deletes the records before each offset. Answers with the new log start.
    pub async fn delete_records(
        &self,
        before: &BTreeMap<TopicPartition, Offset>,
    ) -> Answers<TopicPartition, Offset> {
        let ask = |connection: Connection, keys: Vec<TopicPartition>| async move {
            let entry = |key: &TopicPartition| {
                DeleteRecordsPartition::default()
                    .with_partition_index(key.partition)
                    .with_offset(before[key].0)
            };
            let request = DeleteRecordsRequest::default()
                .with_timeout_ms(self.broker_timeout_ms())
                .with_topics(by_topic(&keys, entry, |name, entries| {
                    DeleteRecordsTopic::default().with_name(name).with_partitions(entries)
                }));
            let mut replies = Vec::new();
            for topic in connection.send(&request).await?.topics {
                for found in topic.partitions {
                    let key = TopicPartition::new(topic.name.as_str(), found.partition_index);
                    let checked = ClientError::check(&key, found.error_code, None);
                    replies.push((key, checked.map(|()| Offset(found.low_watermark))));
                }
            }
            Ok(replies)
        };
        self.fan_out(before.keys().cloned(), partitions_per_request, ask).await
    }

    /// A leader older than Kafka 2.8 gives [`ClientError::Unsupported`].
    pub async fn describe_producers(
        &self,
        partitions: &[TopicPartition],
    ) -> Answers<TopicPartition, Vec<ActiveProducer>> {
        let ask = |connection: Connection, keys: Vec<TopicPartition>| async move {
            let request = DescribeProducersRequest::default().with_topics(by_topic(
                &keys,
                |key| key.partition,
                |name, indexes| {
                    TopicRequest::default().with_name(name).with_partition_indexes(indexes)
                },
            ));
            let mut replies = Vec::new();
            for topic in connection.send(&request).await?.topics {
                for found in topic.partitions {
                    let key = TopicPartition::new(topic.name.as_str(), found.partition_index);
                    let checked =
                        ClientError::check(&key, found.error_code, found.error_message.as_ref());
                    let producers = found.active_producers.iter().map(active_producer).collect();
                    replies.push((key, checked.map(|()| producers)));
                }
            }
            Ok(replies)
        };
        self.forget_leaders(partitions);
        // One partition can have thousands of producers.
        self.fan_out(partitions.to_vec(), |_| 200, ask).await
    }
}

fn active_producer(state: &ProducerState) -> ActiveProducer {
    ActiveProducer {
        id: ProducerId(state.producer_id.0),
        epoch: i16::try_from(state.producer_epoch).map_or(ProducerEpoch::NONE, ProducerEpoch),
        last_sequence: state.last_sequence,
        last_timestamp: Timestamp(state.last_timestamp),
        transaction_start: Offset(state.current_txn_start_offset).known(),
    }
}
