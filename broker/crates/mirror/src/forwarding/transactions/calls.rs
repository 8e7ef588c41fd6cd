//! A producer's calls, as the source's coordinator gets them.

use ferry_coordinator::transaction::{Outcome, Producer, State, TransactionMetadata};
use ferry_wire::{TopicPartition, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, EndTxnRequest,
    GroupId, InitProducerIdRequest,
};

use crate::forwarding::relay::{Relay, RelayCall};

const FIRST_INIT_WITH_PRODUCER: i16 = 3;
/// Later versions are calls between brokers.
const LAST_ADD_OF_A_CLIENT: i16 = 3;
/// In later versions each transaction's end raises the epoch.
const LAST_CLASSIC_END: i16 = 4;

/// What a producer adds to its transaction.
#[derive(Clone, Copy)]
pub enum Addition<'a> {
    Partitions(&'a [TopicPartition]),
    Group(&'a str),
}

/// Returns whether the error says that the id has another producer by now.
pub(super) fn is_fenced(error: ResponseError) -> bool {
    use ResponseError::{InvalidProducerEpoch, InvalidProducerIdMapping, ProducerFenced};
    matches!(error, InvalidProducerEpoch | InvalidProducerIdMapping | ProducerFenced)
}

/// The error as this cluster's coordinator would give it.
fn checked(code: i16) -> Result<(), ResponseError> {
    match ResponseError::try_from_code(code) {
        None => Ok(()),
        Some(ResponseError::InvalidProducerEpoch) => Err(ResponseError::ProducerFenced),
        Some(error) => Err(error),
    }
}

/// Returns whether the source still takes the producer for the id's owner. It repeats the end of
/// the last transaction, which changes nothing, or else aborts the one that is open.
pub(super) async fn is_current(
    relay: &Relay<'_>,
    entry: &TransactionMetadata,
) -> Result<bool, ResponseError> {
    let outcome = match entry.state {
        State::Complete(outcome) => outcome,
        _ => Outcome::Abort,
    };
    match end_on_source(relay, entry.producer, outcome).await {
        Ok(()) | Err(ResponseError::InvalidTxnState) => Ok(true),
        Err(error) if is_fenced(error) => Ok(false),
        Err(error) => Err(error),
    }
}

pub(super) async fn init_on_source(
    relay: &Relay<'_>,
    timeout_ms: i32,
    mut current: Option<Producer>,
    known: Option<&TransactionMetadata>,
) -> Result<Producer, ResponseError> {
    if current.is_some()
        && relay.version_of::<InitProducerIdRequest>().await? < FIRST_INIT_WITH_PRODUCER
    {
        // Such a source would let a zombie take the id back from its successor (KIP-360).
        let known = known.filter(|entry| Some(entry.producer) == current.take());
        if !is_current(relay, known.ok_or(ResponseError::ProducerFenced)?).await? {
            return Err(ResponseError::ProducerFenced);
        }
    }
    let current = current.unwrap_or(Producer::new(-1, -1));
    let request = InitProducerIdRequest::default()
        .with_transactional_id(Some(text(&relay.key).into()))
        .with_transaction_timeout_ms(timeout_ms)
        .with_producer_id(current.id.0.into())
        .with_producer_epoch(current.epoch.0);
    let build = |_| Ok(request.clone());
    let call = RelayCall::<InitProducerIdRequest, _>::up_to(i16::MAX, build, |it| it.error_code);
    let response = relay.call(call).await?;
    checked(response.error_code)?;
    Ok(Producer::new(response.producer_id.0, response.producer_epoch))
}

pub(super) async fn add_on_source(
    relay: &Relay<'_>,
    producer: Producer,
    addition: Addition<'_>,
) -> Result<(), ResponseError> {
    let partitions = match addition {
        Addition::Partitions(partitions) => partitions,
        Addition::Group(group) => {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(text(&relay.key).into())
                .with_producer_id(producer.id.0.into())
                .with_producer_epoch(producer.epoch.0)
                .with_group_id(GroupId(text(group)));
            let build = |_| Ok(request.clone());
            let call =
                RelayCall::<AddOffsetsToTxnRequest, _>::up_to(i16::MAX, build, |it| it.error_code);
            return checked(relay.call(call).await?.error_code);
        }
    };
    let topics = partitions.chunk_by(|a, b| a.topic == b.topic).map(|run| {
        let topic = AddPartitionsToTxnTopic::default().with_name(topic_name(&run[0].topic));
        topic.with_partitions(run.iter().map(|it| it.partition).collect())
    });
    let request = AddPartitionsToTxnRequest::default()
        .with_v3_and_below_transactional_id(text(&relay.key).into())
        .with_v3_and_below_producer_id(producer.id.0.into())
        .with_v3_and_below_producer_epoch(producer.epoch.0)
        .with_v3_and_below_topics(topics.collect());
    // Either all are added or none is, and those that are not to blame say only that.
    let code = |response: &AddPartitionsToTxnResponse| {
        let topics = response.results_by_topic_v3_and_below.iter();
        let codes =
            topics.flat_map(|it| &it.results_by_partition).map(|it| it.partition_error_code);
        let not_attempted = ResponseError::OperationNotAttempted.code();
        codes.max_by_key(|code| (*code != 0, *code != not_attempted)).unwrap_or(0)
    };
    let call = RelayCall::up_to(LAST_ADD_OF_A_CLIENT, |_| Ok(request.clone()), code);
    checked(code(&relay.call(call).await?))
}

pub(super) async fn end_on_source(
    relay: &Relay<'_>,
    producer: Producer,
    outcome: Outcome,
) -> Result<(), ResponseError> {
    let request = EndTxnRequest::default()
        .with_transactional_id(text(&relay.key).into())
        .with_producer_id(producer.id.0.into())
        .with_producer_epoch(producer.epoch.0)
        .with_committed(outcome == Outcome::Commit);
    let build = |_| Ok(request.clone());
    let call = RelayCall::<EndTxnRequest, _>::up_to(LAST_CLASSIC_END, build, |it| it.error_code);
    checked(relay.call(call).await?.error_code)
}
