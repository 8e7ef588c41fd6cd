//! ListTransactions, DescribeTransactions, DescribeProducers and WriteTxnMarkers: how an operator
//! finds a hanging transaction and aborts it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use ferry_coordinator::group::compile_pattern;
use ferry_coordinator::transaction::{Producer, Protocol, State, TransactionMetadata};
use ferry_coordinator_runtime::Marker;
use ferry_env::{blocking, clock};
use ferry_replica::ReplicaManager;
use ferry_wire::security::Operation;
use ferry_wire::{ApiError, Offset, TopicPartition, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::describe_transactions_response::{
    TopicData, TransactionState as Described,
};
use kafka_protocol::messages::list_transactions_response::TransactionState as Listed;
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
    DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse,
    WriteTxnMarkersRequest, WriteTxnMarkersResponse,
};

use super::outcome_of;
use crate::api::access::On;
use crate::api::{Context, Handler, Services, outcome, partitions_of};

impl Handler for ListTransactionsRequest {
    async fn handle(self, context: &Context) -> ListTransactionsResponse {
        let mut response = ListTransactionsResponse::default();
        response.unknown_state_filters =
            self.state_filters.iter().filter(|name| !State::is_name(name)).cloned().collect();
        match list(&context.services, self).await {
            Ok(mut listed) => {
                listed.retain(|it| {
                    context.allows(Operation::Describe, On::TransactionalId(&it.transactional_id))
                });
                response.with_transaction_states(listed)
            }
            Err(error) => response.with_error_code(error.code()),
        }
    }
}

async fn list(
    services: &Services,
    request: ListTransactionsRequest,
) -> Result<Vec<Listed>, ApiError> {
    let pattern = request.transactional_id_pattern.filter(|pattern| !pattern.is_empty());
    let pattern =
        blocking(move || pattern.map(|pattern| compile_pattern(&pattern)).transpose()).await;
    let pattern = pattern.map_err(|error| {
        ApiError::new(ResponseError::InvalidRegularExpression, error.to_string())
    })?;
    let states: HashSet<String> =
        request.state_filters.iter().map(|name| name.to_string()).collect();
    let producers: HashSet<i64> = request.producer_id_filters.iter().map(|id| id.0).collect();
    let longer_than = u64::try_from(request.duration_filter).ok().map(Duration::from_millis);
    let now = clock::wall();
    let select = move |id: &str, entry: &TransactionMetadata| {
        let wanted = (states.is_empty() || states.contains(entry.state.name()))
            && (producers.is_empty() || producers.contains(&entry.producer.id.0))
            && longer_than.is_none_or(|duration| now.since(entry.started) > duration)
            && pattern.as_ref().is_none_or(|pattern| pattern.is_match(id));
        wanted.then(|| {
            Listed::default()
                .with_transactional_id(text(id).into())
                .with_producer_id(entry.producer.id.0.into())
                .with_transaction_state(text(entry.state.name()))
        })
    };
    services.broker.transactions.list(select).await
}

impl Handler for DescribeTransactionsRequest {
    async fn handle(self, context: &Context) -> DescribeTransactionsResponse {
        let mut response = DescribeTransactionsResponse::default();
        // Asking twice gets one answer, so a small request cannot make a huge reply.
        let mut seen = HashSet::new();
        for id in self.transactional_ids.into_iter().filter(|id| seen.insert(id.clone())) {
            let found = match context.check(Operation::Describe, On::TransactionalId(&id)) {
                Ok(()) => context.services.broker.transactions.describe(&id).await,
                Err(denial) => Err(denial),
            };
            let mut described = match found {
                Ok(Some(entry)) => describe(&entry),
                Ok(None) => Described::default()
                    .with_error_code(ResponseError::TransactionalIdNotFound.code()),
                Err(error) => Described::default().with_error_code(error.code()),
            };
            described.topics.retain(|it| context.allows(Operation::Describe, On::Topic(&it.topic)));
            response.transaction_states.push(described.with_transactional_id(id));
        }
        response
    }
}

fn describe(entry: &TransactionMetadata) -> Described {
    let topics = entry.partitions_by_topic().into_iter().map(|(name, partitions)| {
        TopicData::default().with_topic(topic_name(name)).with_partitions(partitions)
    });
    Described::default()
        .with_transaction_state(text(entry.state.name()))
        .with_transaction_timeout_ms(i32::try_from(entry.timeout.as_millis()).unwrap_or(i32::MAX))
        .with_transaction_start_time_ms(entry.started.0)
        .with_producer_id(entry.producer.id.0.into())
        .with_producer_epoch(entry.producer.epoch.0)
        .with_topics(topics.collect())
}

impl Handler for DescribeProducersRequest {
    async fn handle(self, context: &Context) -> DescribeProducersResponse {
        let context = context.clone();
        let describe_all = move || {
            let mut seen = HashSet::new();
            let topics = self.topics.into_iter().map(|topic| {
                let allowed = context.check(Operation::Read, On::Topic(&topic.name));
                let partitions =
                    partitions_of(&topic.name, topic.partition_indexes.iter().copied())
                        .filter(|partition| seen.insert(partition.clone()))
                        .map(|partition| {
                            producers_of(
                                &context.services.broker.replicas,
                                allowed.clone(),
                                &partition,
                            )
                        });
                TopicResponse::default().with_partitions(partitions.collect()).with_name(topic.name)
            });
            topics.collect()
        };
        DescribeProducersResponse::default().with_topics(blocking(describe_all).await)
    }
}

fn producers_of(
    replicas: &ReplicaManager,
    allowed: Result<(), ApiError>,
    name: &TopicPartition,
) -> PartitionResponse {
    let producers = allowed
        .and_then(|()| replicas.leader(name))
        .and_then(|partition| partition.lead(|log, _| Ok(log.producers())));
    let (code, message) = outcome(&producers);
    let states = producers.unwrap_or_default().into_iter().map(|producer| {
        ProducerState::default()
            .with_producer_id(producer.id.0.into())
            .with_producer_epoch(producer.epoch.0.into())
            .with_last_sequence(producer.last_sequence())
            .with_last_timestamp(producer.last_timestamp.0)
            .with_coordinator_epoch(producer.coordinator_epoch)
            .with_current_txn_start_offset(producer.transaction_start.unwrap_or(Offset::NONE).0)
    });
    PartitionResponse::default()
        .with_partition_index(name.partition)
        .with_error_code(code)
        .with_error_message(message)
        .with_active_producers(states.collect())
}

impl Handler for WriteTxnMarkersRequest {
    async fn handle(self, context: &Context) -> WriteTxnMarkersResponse {
        let mut response = WriteTxnMarkersResponse::default();
        for marker in self.markers {
            response.markers.push(write(&context.services, marker).await);
        }
        response
    }
}

async fn write(services: &Arc<Services>, request: WritableTxnMarker) -> WritableTxnMarkerResult {
    let bumps = request.unknown_tagged_fields.contains_key(&Marker::BUMPING_TAG);
    let marker = Marker {
        protocol: if bumps { Protocol::EpochPerTransaction } else { Protocol::Classic },
        producer: Producer::new(request.producer_id.0, request.producer_epoch),
        outcome: outcome_of(request.transaction_result),
        coordinator_epoch: request.coordinator_epoch,
    };
    let mut partitions = Vec::new();
    for topic in &request.topics {
        partitions.extend(partitions_of(&topic.name, topic.partition_indexes.iter().copied()));
    }
    let mut results =
        services.broker.transactions.write_markers(marker, partitions).await.into_iter();
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partition_indexes.iter().zip(&mut results).map(|(index, result)| {
            WritableTxnMarkerPartitionResult::default()
                .with_partition_index(*index)
                .with_error_code(outcome(&result).0)
        });
        WritableTxnMarkerTopicResult::default()
            .with_partitions(partitions.collect())
            .with_name(topic.name)
    });
    WritableTxnMarkerResult::default()
        .with_topics(topics.collect())
        .with_producer_id(request.producer_id)
}
