//! AddPartitionsToTxn and AddOffsetsToTxn.

use ferry_coordinator::transaction::{Producer, Protocol};
use ferry_metadata::names::OFFSETS_TOPIC;
use ferry_mirror::forwarding::Addition;
use ferry_wire::security::Operation;
use ferry_wire::{ApiError, TopicPartition};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTransaction;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse,
};

use super::{FIRST_WITH_PRODUCER_FENCED, fencing_code};
use crate::api::access::On;
use crate::api::{Context, Handler, partitions_of};

/// From here on it is a call between brokers, for many transactions at once.
const FIRST_BATCHED: i16 = 4;

impl Handler for AddPartitionsToTxnRequest {
    async fn handle(self, context: &Context) -> AddPartitionsToTxnResponse {
        let mut response = AddPartitionsToTxnResponse::default();
        if context.version < FIRST_BATCHED {
            let transaction = AddPartitionsToTxnTransaction::default()
                .with_transactional_id(self.v3_and_below_transactional_id)
                .with_producer_id(self.v3_and_below_producer_id)
                .with_producer_epoch(self.v3_and_below_producer_epoch)
                .with_topics(self.v3_and_below_topics);
            response.results_by_topic_v3_and_below =
                answer(context, transaction).await.topic_results;
        }
        for transaction in self.transactions {
            response.results_by_transaction.push(answer(context, transaction).await);
        }
        response
    }
}

async fn answer(
    context: &Context,
    transaction: AddPartitionsToTxnTransaction,
) -> AddPartitionsToTxnResult {
    let mut codes = add_or_verify(context, &transaction).await.into_iter();
    let topics = transaction.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut codes).map(|(index, code)| {
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(*index)
                .with_partition_error_code(code)
        });
        AddPartitionsToTxnTopicResult::default()
            .with_results_by_partition(partitions.collect())
            .with_name(topic.name)
    });
    AddPartitionsToTxnResult::default()
        .with_topic_results(topics.collect())
        .with_transactional_id(transaction.transactional_id)
}

/// An error code for each partition. Either all are added or none is.
async fn add_or_verify(
    context @ Context { services, version, .. }: &Context,
    transaction: &AddPartitionsToTxnTransaction,
) -> Vec<i16> {
    let mut partitions = Vec::new();
    for topic in &transaction.topics {
        partitions.extend(partitions_of(&topic.name, topic.partitions.iter().copied()));
    }
    let (image, id) = (services.metadata.image(), &transaction.transactional_id);
    // A broker has checked its client's rights already.
    let check =
        |on| if *version < FIRST_BATCHED { context.check(Operation::Write, on) } else { Ok(()) };
    if let Err(denial) = check(On::TransactionalId(id)) {
        return vec![denial.code(); partitions.len()];
    }
    let faults: Vec<_> = (partitions.iter())
        .map(|partition| match check(On::Topic(&partition.topic)) {
            Err(denial) => Some(denial.kind),
            Ok(()) => image
                .partition(partition)
                .is_none()
                .then_some(ResponseError::UnknownTopicOrPartition),
        })
        .collect();
    if faults.iter().any(Option::is_some) {
        return faults
            .iter()
            .map(|it| it.unwrap_or(ResponseError::OperationNotAttempted).code())
            .collect();
    }
    let producer = Producer::new(transaction.producer_id.0, transaction.producer_epoch);
    let (count, coordinator) = (partitions.len(), &services.broker.transactions);
    let results = if transaction.verify_only {
        coordinator.verify_partitions(id, producer, partitions.into()).await
    } else {
        let added = if *version >= FIRST_BATCHED {
            let protocol = Protocol::EpochPerTransaction;
            coordinator.try_to_add(id, producer, partitions.into(), protocol).await
        } else {
            add(context, id, producer, Addition::Partitions(&partitions), &partitions).await
        };
        added.map(|()| vec![Ok(()); count])
    };
    let code = |result: &Result<(), ApiError>| {
        fencing_code(result, *version >= FIRST_WITH_PRODUCER_FENCED)
    };
    match results {
        Ok(results) => results.iter().map(code).collect(),
        Err(error) => vec![code(&Err(error)); count],
    }
}

/// Adds to a client's transaction, on whichever cluster that runs. `partitions` are those that get
/// its marker if it runs here.
async fn add(
    context: &Context,
    id: &str,
    producer: Producer,
    addition: Addition<'_>,
    partitions: &[TopicPartition],
) -> Result<(), ApiError> {
    let client = context.moved_client();
    if context.forwarder().add_to_transaction(client, id, producer, addition).await? {
        return Ok(());
    }
    let coordinator = &context.services.broker.transactions;
    coordinator.add_partitions(id, producer, partitions.into(), Protocol::Classic).await
}

impl Handler for AddOffsetsToTxnRequest {
    async fn handle(self, context: &Context) -> AddOffsetsToTxnResponse {
        let broker = &context.services.broker;
        let added = async {
            broker.auto_topics.ensure_internal_topic(OFFSETS_TOPIC).await?;
            let partitions = [broker.groups.partition_of(&self.group_id)?];
            let producer = Producer::new(self.producer_id.0, self.producer_epoch);
            let addition = Addition::Group(&self.group_id);
            add(context, &self.transactional_id, producer, addition, &partitions).await
        };
        let code = fencing_code(&added.await, context.version >= FIRST_WITH_PRODUCER_FENCED);
        AddOffsetsToTxnResponse::default().with_error_code(code)
    }
}
