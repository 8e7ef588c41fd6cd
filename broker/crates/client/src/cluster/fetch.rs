//! A raw read of one partition, for checks and tests.

use bytes::Bytes;
use ferry_wire::{Offset, ProducerId, TopicPartition, topic_name};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;

use super::Cluster;
use super::fan_out::left_out;
use crate::{ClientError, Connection};

/// Later versions name a topic by its id, which old clusters lack.
const LAST_VERSION_BY_NAME: i16 = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    ReadUncommitted,
    ReadCommitted,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fetched {
    /// As stored. The first batch may start before the offset asked for, and the last be cut short.
    pub records: Bytes,
    pub log_start: Offset,
    pub last_stable: Offset,
    pub high_watermark: Offset,
    /// Only given under [`Isolation::ReadCommitted`].
    pub aborted: Vec<AbortedTransaction>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer_id: ProducerId,
    pub first_offset: Offset,
}

impl Cluster {
    /// Returns what is there now, without waiting for more.
    pub async fn fetch(
        &self,
        partition: &TopicPartition,
        offset: Offset,
        max_bytes: i32,
        isolation: Isolation,
    ) -> Result<Fetched, ClientError> {
        let entry = FetchPartition::default()
            .with_partition(partition.partition)
            .with_fetch_offset(offset.0)
            .with_partition_max_bytes(max_bytes);
        let topic = FetchTopic::default().with_topic(topic_name(&partition.topic));
        let request = &FetchRequest::default()
            .with_max_bytes(max_bytes)
            .with_isolation_level((isolation == Isolation::ReadCommitted).into())
            .with_topics(vec![topic.with_partitions(vec![entry])]);
        let ask = |connection: Connection, _| async move {
            let version = connection.version_up_to::<FetchRequest>(LAST_VERSION_BY_NAME)?;
            let reply = connection.send_at(request, version).await?;
            ClientError::check(partition, reply.error_code, None)?;
            let Some(data) = reply.responses.into_iter().flat_map(|topic| topic.partitions).next()
            else {
                // A throttled fetch comes back empty. The retry waits out the throttle.
                let kind = kafka_protocol::ResponseError::ThrottlingQuotaExceeded;
                return Err(match reply.throttle_time_ms {
                    1.. => {
                        ClientError::refused_with(partition, kind, "a quota holds this client back")
                    }
                    _ => left_out(connection.address(), partition),
                });
            };
            ClientError::check(
                format_args!("{partition} at offset {offset}"),
                data.error_code,
                None,
            )?;
            Ok(vec![(partition.clone(), Ok(fetched(data)))])
        };
        let mut answers = self.fan_out([partition.clone()], |_| 1, ask).await.all()?;
        Ok(answers.remove(partition).expect("every key gets an answer"))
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
