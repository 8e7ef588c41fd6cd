//! A raw read of one partition, for checks and tests.

use std::sync::atomic::{AtomicBool, AtomicI16, AtomicI32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use ferry_wire::{Offset, ProducerId, TopicPartition, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;

use super::fan_out::left_out;
use super::{Cluster, EmptyReply};
use crate::{ClientError, Connection};

/// Later versions name a topic by its id, which old clusters lack.
const LAST_VERSION_BY_NAME: i16 = 12;
/// In later versions a leader may name another replica to read from, in place of any records.
const LAST_VERSION_FROM_LEADER: i16 = 10;
/// This is the default of Kafka's own consumer.
const WAIT: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    ReadUncommitted,
    ReadCommitted,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fetched {
    /// The batches are as the log stores them. The first may start before the offset that was asked
    /// for, and the last may be cut short.
    pub records: Bytes,
    pub log_start: Offset,
    pub last_stable: Offset,
    pub high_watermark: Offset,
    /// The leader lists them only under [`Isolation::ReadCommitted`].
    pub aborted: Vec<AbortedTransaction>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer_id: ProducerId,
    pub first_offset: Offset,
}

impl Cluster {
    /// Returns what is there now, without waiting for more. No records means that the log has none
    /// from `offset` up to the end that the reply names: a reply that holds them back is retried.
    pub async fn fetch(
        &self,
        partition: &TopicPartition,
        offset: Offset,
        max_bytes: i32,
        isolation: Isolation,
    ) -> Result<Fetched, ClientError> {
        let max_bytes = &AtomicI32::new(max_bytes);
        let newest = &AtomicI16::new(LAST_VERSION_BY_NAME);
        let was_held_back = &AtomicBool::new(false);
        let ask = |connection: Connection, _| async move {
            let size = max_bytes.load(Ordering::Relaxed);
            // Kafka before 3.8 gives a read from its remote store only as long as the fetch waits.
            let wait = if was_held_back.load(Ordering::Relaxed) { WAIT } else { Duration::ZERO };
            let entry = FetchPartition::default()
                .with_partition(partition.partition)
                .with_fetch_offset(offset.0)
                .with_partition_max_bytes(size);
            let topic = FetchTopic::default().with_topic(topic_name(&partition.topic));
            let request = FetchRequest::default()
                .with_max_bytes(size)
                .with_max_wait_ms(wait.as_millis() as i32)
                .with_isolation_level((isolation == Isolation::ReadCommitted).into())
                .with_topics(vec![topic.with_partitions(vec![entry])]);
            let version =
                connection.version_up_to::<FetchRequest>(newest.load(Ordering::Relaxed))?;
            let reply = connection.send_waiting(&request, version, wait).await?;
            ClientError::check(partition, reply.error_code, None)?;
            let subject = format!("{partition} at offset {offset}");
            let over_quota = || {
                // Kafka 2.1 never sends a reply that is larger than a window of its quota.
                max_bytes.store(size / 2, Ordering::Relaxed);
                let kind = ResponseError::ThrottlingQuotaExceeded;
                ClientError::refused_with(&subject, kind, "a quota holds this client back")
            };
            let is_throttled = reply.throttle_time_ms > 0;
            let Some(data) = reply.responses.into_iter().flat_map(|topic| topic.partitions).next()
            else {
                let address = connection.address();
                return Err(if is_throttled { over_quota() } else { left_out(address, partition) });
            };
            ClientError::check(&subject, data.error_code, None)?;
            if data.preferred_read_replica.0 >= 0 {
                newest.store(LAST_VERSION_FROM_LEADER, Ordering::Relaxed);
                return Err(ClientError::refused(&subject, ResponseError::ReplicaNotAvailable));
            }
            let fetched = fetched(data);
            let offsets = offset..fetched.end(isolation);
            if fetched.records.is_empty() && !offsets.is_empty() {
                if is_throttled {
                    return Err(over_quota());
                }
                let empty = [(partition.clone(), EmptyReply { offsets, newest: None })];
                if self.prove_gaps(&connection, empty.into()).await?.is_empty() {
                    was_held_back.store(true, Ordering::Relaxed);
                    let why = "the leader gives no records though its log goes on; if they are in \
                               tiered storage, check that store and its fetch quota";
                    let kind = ResponseError::OffsetNotAvailable;
                    return Err(ClientError::refused_with(&subject, kind, why));
                }
            }
            Ok(vec![(partition.clone(), Ok(fetched))])
        };
        let mut answers = self.fan_out([partition.clone()], |_| 1, ask).await.all()?;
        Ok(answers.remove(partition).expect("every key gets an answer"))
    }
}

impl Fetched {
    /// The first offset that a reader at this level is not given yet.
    pub fn end(&self, isolation: Isolation) -> Offset {
        match isolation {
            Isolation::ReadUncommitted => self.high_watermark,
            Isolation::ReadCommitted => self.last_stable,
        }
    }
}

fn fetched(data: PartitionData) -> Fetched {
    let aborted = data.aborted_transactions.iter().flatten().map(|aborted| AbortedTransaction {
        producer_id: ProducerId(aborted.producer_id.0),
        first_offset: Offset(aborted.first_offset),
    });
    Fetched {
        aborted: aborted.collect(),
        records: data.records.unwrap_or_default(),
        log_start: Offset(data.log_start_offset),
        last_stable: Offset(data.last_stable_offset),
        high_watermark: Offset(data.high_watermark),
    }
}
