//! What a transaction asks of other brokers: markers of its partitions' leaders, and leave to write
//! of its coordinator.

use std::collections::{BTreeMap, HashMap};

use ferry_cluster::Peers;
use ferry_coordinator::transaction::{Outcome, Producer, Protocol};
use ferry_wire::{ApiError, NodeId, TopicPartition, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::add_partitions_to_txn_request::{
    AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction,
};
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::{AddPartitionsToTxnRequest, TopicName, WriteTxnMarkersRequest};
use kafka_protocol::protocol::Request;

use super::Marker;

type Verdicts = Vec<Result<(), ApiError>>;

/// Answers for each partition, in their order.
pub(super) async fn write_markers(
    peers: &Peers,
    leader: NodeId,
    marker: Marker,
    partitions: &[TopicPartition],
) -> Verdicts {
    let topics = by_topic(partitions).map(|(name, indexes)| {
        WritableTxnMarkerTopic::default().with_name(name).with_partition_indexes(indexes)
    });
    let bumps = marker.protocol == Protocol::EpochPerTransaction;
    let tag = bumps.then(|| (Marker::BUMPING_TAG, Default::default()));
    let marker = WritableTxnMarker::default()
        .with_unknown_tagged_fields(tag.into_iter().collect())
        .with_producer_id(marker.producer.id.0.into())
        .with_producer_epoch(marker.producer.epoch.0)
        .with_transaction_result(marker.outcome == Outcome::Commit)
        .with_coordinator_epoch(marker.coordinator_epoch)
        .with_topics(topics.collect());
    let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
    let response = match call(peers, leader, &request).await {
        Ok(response) => response,
        Err(error) => return vec![Err(error); partitions.len()],
    };
    let topics = response.markers.iter().flat_map(|marker| &marker.topics);
    let codes = topics.flat_map(|topic| {
        let name = topic.name.as_str();
        topic.partitions.iter().map(move |one| ((name, one.partition_index), one.error_code))
    });
    verdicts(leader, partitions, codes.collect())
}

/// Has the coordinator add the partitions to the transaction, or only confirm that they are in it.
pub(super) async fn ask_coordinator(
    peers: &Peers,
    coordinator: NodeId,
    (id, producer): (&str, Producer),
    partitions: &[TopicPartition],
    verify_only: bool,
) -> Result<Verdicts, ApiError> {
    let topics = by_topic(partitions).map(|(name, indexes)| {
        AddPartitionsToTxnTopic::default().with_name(name).with_partitions(indexes)
    });
    let transaction = AddPartitionsToTxnTransaction::default()
        .with_transactional_id(text(id).into())
        .with_producer_id(producer.id.0.into())
        .with_producer_epoch(producer.epoch.0)
        .with_verify_only(verify_only)
        .with_topics(topics.collect());
    let request = AddPartitionsToTxnRequest::default().with_transactions(vec![transaction]);
    let unavailable = |cause: &str| {
        let message = format!("Cannot ask the transaction's coordinator: {cause}");
        ApiError::new(ResponseError::CoordinatorNotAvailable, message)
    };
    let response = call(peers, coordinator, &request).await;
    let response = response.map_err(|error| unavailable(&error.message))?;
    if let Some(error) = response.error_code.err() {
        return Err(unavailable(&format!("broker {coordinator} answered {error}")));
    }
    let topics = response.results_by_transaction.iter().flat_map(|one| &one.topic_results);
    let codes = topics.flat_map(|topic| {
        let (name, results) = (topic.name.as_str(), topic.results_by_partition.iter());
        results.map(move |one| ((name, one.partition_index), one.partition_error_code))
    });
    let verdicts = verdicts(coordinator, partitions, codes.collect());
    // The partitions exist here, so the coordinator's metadata is only behind.
    let is_behind = |error: &ApiError| error.kind == ResponseError::UnknownTopicOrPartition;
    if verdicts.iter().any(|verdict| verdict.as_ref().is_err_and(is_behind)) {
        return Err(unavailable("it has not heard of the topic yet"));
    }
    Ok(verdicts)
}

async fn call<R: Request>(
    peers: &Peers,
    broker: NodeId,
    request: &R,
) -> Result<R::Response, ApiError> {
    let _permit = peers.permit_to_call(Some(broker)).await?;
    peers.send_to_broker(broker, request).await
}

fn by_topic(partitions: &[TopicPartition]) -> impl Iterator<Item = (TopicName, Vec<i32>)> {
    let mut topics = BTreeMap::<&str, Vec<i32>>::new();
    for partition in partitions {
        topics.entry(&partition.topic).or_default().push(partition.partition);
    }
    topics.into_iter().map(|(name, indexes)| (topic_name(name), indexes))
}

fn verdicts(
    broker: NodeId,
    partitions: &[TopicPartition],
    codes: HashMap<(&str, i32), i16>,
) -> Verdicts {
    let verdict = |partition: &TopicPartition| {
        let code = codes.get(&(&*partition.topic, partition.partition));
        let error = code.map_or(Some(ResponseError::NetworkException), |code| code.err());
        error.map_or(Ok(()), |kind| {
            Err(ApiError::new(kind, format!("Broker {broker} answered {kind} for {partition}.")))
        })
    };
    partitions.iter().map(verdict).collect()
}
