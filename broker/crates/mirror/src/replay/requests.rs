//! The two requests by which a replay writes. Neither is ever repeated: after a failure, only the
//! source's log can tell what has happened.

use std::time::Duration;

use bytes::Bytes;
use ferry_client::{ClientError, Cluster, Connection};
use ferry_wire::old_markers::{Marker, MarkerTopic, WriteTxnMarkersV0Request};
use ferry_wire::{Offset, TopicPartition, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::{
    ProduceRequest, ProducerId, TransactionalId, WriteTxnMarkersRequest,
};

use super::producer::Producer;

const REPLICATION_TIMEOUT: Duration = Duration::from_secs(20);
/// From the next version on, a broker adds the partition to the coordinator's transaction.
const LAST_PRODUCE: i16 = 11;
/// From the next version on, a marker's epoch must be above its transaction's.
const LAST_WRITE_TXN_MARKERS: i16 = 1;

pub(super) async fn leader(
    cluster: &Cluster,
    partition: &TopicPartition,
) -> Result<Connection, ClientError> {
    let mut addresses = cluster.leader_addresses(std::slice::from_ref(partition), false).await?;
    cluster.connection(&addresses.pop().unwrap_or_else(|| Err(no_answer(partition)))?).await
}

/// Returns the offset that the batch was given.
pub(super) async fn produce(
    connection: &Connection,
    partition: &TopicPartition,
    batch: Bytes,
    transactional_id: Option<&str>,
) -> Result<Offset, ClientError> {
    let data = PartitionProduceData::default().with_index(partition.partition);
    let topic = TopicProduceData::default()
        .with_name(topic_name(&partition.topic))
        .with_partition_data(vec![data.with_records(Some(batch))]);
    let request = ProduceRequest::default()
        .with_transactional_id(transactional_id.map(|id| TransactionalId(text(id))))
        .with_acks(-1)
        .with_timeout_ms(REPLICATION_TIMEOUT.as_millis() as i32)
        .with_topic_data(vec![topic]);
    let version = connection.version_up_to::<ProduceRequest>(LAST_PRODUCE)?;
    let reply = connection.send_waiting(&request, version, REPLICATION_TIMEOUT).await?;
    let answer = reply.responses.into_iter().flat_map(|it| it.partition_responses).next();
    let answer = answer.ok_or_else(|| no_answer(partition))?;
    ClientError::check(partition, answer.error_code, answer.error_message.as_ref())?;
    Ok(Offset(answer.base_offset))
}

/// Appends `count` markers, whether or not the producer has a transaction. The reply has no offset.
pub(super) async fn write_markers(
    connection: &Connection,
    partition: &TopicPartition,
    producer: Producer,
    commit: bool,
    count: usize,
) -> Result<(), ClientError> {
    let Ok(version) = connection.version_up_to::<WriteTxnMarkersRequest>(LAST_WRITE_TXN_MARKERS)
    else {
        return write_old_markers(connection, partition, producer, commit, count).await;
    };
    let topic = WritableTxnMarkerTopic::default()
        .with_name(topic_name(&partition.topic))
        .with_partition_indexes(vec![partition.partition]);
    let marker = WritableTxnMarker::default()
        .with_producer_id(ProducerId(producer.id.0))
        .with_producer_epoch(producer.epoch.0)
        .with_transaction_result(commit)
        .with_topics(vec![topic]);
    let request = WriteTxnMarkersRequest::default().with_markers(vec![marker; count]);
    let reply = connection.send_waiting(&request, version, REPLICATION_TIMEOUT).await?;
    let mut answers = reply.markers.iter().flat_map(|it| &it.topics).flat_map(|it| &it.partitions);
    answers.try_for_each(|answer| ClientError::check(partition, answer.error_code, None))
}

async fn write_old_markers(
    connection: &Connection,
    partition: &TopicPartition,
    producer: Producer,
    commit: bool,
    count: usize,
) -> Result<(), ClientError> {
    let topics = vec![MarkerTopic {
        name: partition.topic.to_string(),
        partitions: vec![partition.partition],
    }];
    let marker = Marker {
        producer_id: producer.id,
        producer_epoch: producer.epoch,
        commit,
        topics,
        coordinator_epoch: 0,
    };
    let request = WriteTxnMarkersV0Request { markers: vec![marker; count] };
    let version = connection.version_of::<WriteTxnMarkersV0Request>()?;
    let reply = connection.send_waiting(&request, version, REPLICATION_TIMEOUT).await?;
    let mut answers = reply.markers.iter().flat_map(|it| &it.topics).flat_map(|it| &it.partitions);
    answers.try_for_each(|answer| ClientError::check(partition, answer.error_code, None))
}

fn no_answer(partition: &TopicPartition) -> ClientError {
    ClientError::refused(partition, ResponseError::NetworkException)
}
