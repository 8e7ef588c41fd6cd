//! Writes to one partition of the source as an ordinary producer, one batch at a time.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use ferry_client::{ClientError, Metadata};
use ferry_mirror::fence::{LAST_PRODUCE_BY_NAME, with_wrong_checksum};
use ferry_wire::batch::{BatchBuilder, Record, add_to_sequence};
use ferry_wire::{Offset, ProducerEpoch, ProducerId, Timestamp, TopicPartition, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use parking_lot::Mutex;

use super::cluster::{Cluster, is_denied};
use crate::failure::{Failure, Result};
use crate::judge::rollback::TopicLimits;

const REPLICATION_TIMEOUT: Duration = Duration::from_secs(20);

pub type ProducerIdAndEpoch = (ProducerId, ProducerEpoch);

/// Returns `None` if the source denies this client idempotent writes.
pub async fn new_producer(cluster: &Cluster) -> Result<Option<ProducerIdAndEpoch>> {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let request = request.with_transaction_timeout_ms(i32::MAX);
    let ask = || async {
        let reply = cluster.client.send(&request).await?;
        ClientError::check("a producer id", reply.error_code, None)?;
        Ok((ProducerId(reply.producer_id.0), ProducerEpoch(reply.producer_epoch)))
    };
    match cluster.client.retrying(ask).await {
        Err(error) if is_denied(&error) => Ok(None),
        answer => answer.map(Some).map_err(|error| cluster.failure(error)),
    }
}

pub struct Writer<'a> {
    cluster: &'a Cluster,
    partition: &'a TopicPartition,
    limits: &'a TopicLimits,
    producer: Option<ProducerIdAndEpoch>,
    sequence: i32,
    acks: i16,
    /// The leader's address is kept until a write fails.
    leader: Mutex<Option<String>>,
}

impl<'a> Writer<'a> {
    pub fn new(
        cluster: &'a Cluster,
        metadata: &Metadata,
        partition: &'a TopicPartition,
        limits: &'a TopicLimits,
        producer: Option<ProducerIdAndEpoch>,
    ) -> Self {
        // Old brokers refuse `acks=all` for ever on a topic with too few replicas. Reading the
        // records back waits for the followers just as well.
        let replicas = metadata.partition(partition).map_or(usize::MAX, |it| it.replicas.len());
        Self {
            cluster,
            partition,
            limits,
            producer: producer.filter(|_| limits.old_format.is_none()),
            sequence: 0,
            acks: if replicas < limits.min_in_sync { 1 } else { -1 },
            leader: Mutex::new(leader_of(metadata, partition)),
        }
    }

    /// Writes some of the first records. Returns how many, and the offset after them.
    pub async fn write(&mut self, mut records: &[Record<'_>]) -> Result<(usize, Offset)> {
        let mut empty = BatchBuilder::new(Timestamp::NONE);
        if let Some((id, epoch)) = self.producer {
            empty = empty.producer(id, epoch, self.sequence);
        }
        loop {
            let too_large = || ClientError::refused(self.partition, ResponseError::MessageTooLarge);
            let packed = self.limits.pack(records, empty.clone());
            let (batch, count) = packed.ok_or_else(|| self.failure(too_large()))?;
            assert!((1..=records.len()).contains(&count), "a batch has some of the first records");
            let batch = Bytes::from(batch);
            // Without idempotence, only a look at the log can tell whether to send it again.
            let sent = match self.producer {
                Some(_) => self.cluster.client.retrying(|| self.send(batch.clone())).await,
                None => self.send(batch).await,
            };
            match sent {
                Ok(first) => {
                    self.sequence = add_to_sequence(self.sequence, count as i32);
                    return Ok((count, first + count as i64));
                }
                // A broker that converts a batch, or cannot fit it in a segment, needs less.
                Err(error) if count > 1 && is_about_size(&error) => records = &records[..count / 2],
                Err(error) => return Err(self.failure(error)),
            }
        }
    }

    /// Offers a batch with a wrong checksum. A broker checks the right first, and writes nothing.
    pub async fn is_allowed(&self) -> Result<bool> {
        let batch = with_wrong_checksum(
            BatchBuilder::new(SystemTime::now().into()).push(Some(&[]), None).finish(),
        );
        let offer = || async {
            match self.send(batch.clone()).await {
                Err(error) if is_denied(&error) => Ok(false),
                Err(error) if error.kind() == Some(ResponseError::CorruptMessage) => Ok(true),
                answer => answer.map(|_| true),
            }
        };
        self.cluster.client.retrying(offer).await.map_err(|error| self.failure(error))
    }

    async fn send(&self, batch: Bytes) -> std::result::Result<Offset, ClientError> {
        let client = &self.cluster.client;
        let partition = self.partition;
        let known = self.leader.lock().take();
        let address = match known {
            Some(address) => address,
            None => {
                leader_of(&client.metadata_for(&[partition.topic.to_string()]).await?, partition)
                    .ok_or_else(|| {
                        ClientError::refused(partition, ResponseError::LeaderNotAvailable)
                    })?
            }
        };
        let data = PartitionProduceData::default().with_index(partition.partition);
        let topic = TopicProduceData::default()
            .with_name(topic_name(&partition.topic))
            .with_partition_data(vec![data.with_records(Some(batch))]);
        let request = ProduceRequest::default()
            .with_acks(self.acks)
            .with_timeout_ms(REPLICATION_TIMEOUT.as_millis() as i32)
            .with_topic_data(vec![topic]);
        let connection = client.connection(&address).await?;
        let version = connection.version_up_to::<ProduceRequest>(LAST_PRODUCE_BY_NAME)?;
        let reply = connection.send_waiting(&request, version, REPLICATION_TIMEOUT).await?;
        let answer = reply.responses.into_iter().flat_map(|it| it.partition_responses).next();
        let answer = answer
            .ok_or_else(|| ClientError::refused(partition, ResponseError::NetworkException))?;
        ClientError::check(partition, answer.error_code, answer.error_message.as_ref())?;
        *self.leader.lock() = Some(address);
        Ok(Offset(answer.base_offset))
    }

    fn failure(&self, error: ClientError) -> Failure {
        use ResponseError::*;
        let remedy = match error.kind() {
            Some(TopicAuthorizationFailed) => "Grant this client Write on the topic.",
            Some(MessageTooLarge) => "Raise the topic's max.message.bytes.",
            Some(RecordListTooLarge) => "Raise the topic's segment.bytes.",
            Some(InvalidTimestamp) => "Raise the topic's limits on timestamps.",
            Some(NotEnoughReplicas | NotEnoughReplicasAfterAppend) => {
                "Bring the partition's replicas back, or lower its min.insync.replicas."
            }
            _ => "The next rollback goes on from here.",
        };
        // The next attempt has a new producer id, and first finds what this one has written.
        let is_forgotten = matches!(
            error.kind(),
            Some(UnknownProducerId | OutOfOrderSequenceNumber | DuplicateSequenceNumber)
        );
        let failure = Failure::unfinished(format!("cannot write to the source: {error}"));
        failure.remedy(remedy).passing(error.is_retriable() || is_forgotten)
    }
}

fn is_about_size(error: &ClientError) -> bool {
    matches!(error.kind(), Some(ResponseError::MessageTooLarge | ResponseError::RecordListTooLarge))
}

fn leader_of(metadata: &Metadata, partition: &TopicPartition) -> Option<String> {
    Some(metadata.brokers.get(&metadata.partition(partition)?.leader?)?.address.clone())
}
