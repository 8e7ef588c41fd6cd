//! Produce.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use ferry_coordinator::transaction::Producer;
use ferry_coordinator_runtime::{SupportedOperation, opens_transaction};
use ferry_env::{blocking, clock};
use ferry_log::{Log, LogError, Origin};
use ferry_metadata::names::is_internal;
use ferry_replica::Partition;
use ferry_wire::batch::{BatchHeader, ProduceRules, Rejected, Validated, validate_produced};
use ferry_wire::clients::UseKind;
use ferry_wire::security::{Operation, QuotaKind};
use ferry_wire::{ApiError, LeaderEpoch, Offset, Timestamp, TopicId, TopicPartition, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use tokio::time::{Instant, timeout_at};

use super::access::On;
use super::{Context, RawHandler, Reply, RequestError, millis, outcome, timed};

const FIRST_WITH_ZSTD: i16 = 7;
const FIRST_WITH_LEADER_HINTS: i16 = 10;
const FIRST_WITH_TOPIC_IDS: i16 = 13;
/// The first version that knows TRANSACTION_ABORTABLE, and the first that adds its partitions.
const FIRST_TRANSACTION_VERSIONS: (i16, i16) = (11, 12);
const ACKS_NONE: i16 = 0;
const ACKS_ALL: i16 = -1;

/// One partition's part of a request.
struct PartitionWrite {
    partition: Arc<Partition>,
    records: Bytes,
}

struct Valid {
    partition: Arc<Partition>,
    batch: Validated,
}

struct Written {
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
    base_offset: Offset,
    end: Offset,
    log_append_time: Option<Timestamp>,
}

impl RawHandler for ProduceRequest {
    async fn reply(self, context: Context) -> Result<Reply, RequestError> {
        let may_transact = check_transactional_id(&context, &self);
        let deadline = Instant::now() + millis(self.timeout_ms);
        let mut response = ProduceResponse::default();
        let mut writes = Vec::new();
        for topic in &self.topic_data {
            let mut answers = Vec::new();
            let allowed = may_transact.clone().and_then(|()| check_topic(&context, topic));
            for data in &topic.partition_data {
                let partition = allowed
                    .clone()
                    .and_then(|()| find_partition(&context, self.acks, topic, data.index));
                writes.push(partition.map(|partition| PartitionWrite {
                    partition,
                    records: data.records.clone().unwrap_or_default(),
                }));
                answers.push(PartitionProduceResponse::default().with_index(data.index));
            }
            // A copy of the name, since the request's own would keep its whole frame alive.
            let answer =
                TopicProduceResponse::default().with_name(ferry_wire::topic_name(&topic.name));
            response
                .responses
                .push(answer.with_topic_id(topic.topic_id).with_partition_responses(answers));
        }

        let transactional_id = self.transactional_id.as_ref().map(|id| id.as_str());
        let bytes: usize = writes.iter().flatten().map(|write| write.records.len()).sum();
        let (mut results, busy) = timed(pin!(write_all(&context, writes, transactional_id))).await;
        response.throttle_time_ms =
            context.charge(QuotaKind::Produce, bytes as f64).max(context.charge_time(busy));
        let metrics = &context.services.metrics;
        for result in &results {
            match result {
                Ok(written) => drop(
                    metrics.produced_records.inc_by((written.end - written.base_offset) as u64),
                ),
                Err(rejected) => drop(metrics.refused_writes_with(rejected.error.kind).inc()),
            }
        }

        note_uses(&context, &self, &results);

        let acks = self.acks;
        if acks == ACKS_NONE {
            let refusal = results.into_iter().find_map(Result::err);
            return refusal.map_or(Ok(Reply::Silence), |rejected| {
                Err(RequestError::UnacknowledgedWrite(rejected.error))
            });
        }
        Ok(Reply::Later(Box::pin(async move {
            for result in results.iter_mut().filter(|_| acks == ACKS_ALL) {
                if let Ok(written) = result
                    && let Err(error) = replicated(written, deadline).await
                {
                    *result = Err(error.into());
                }
            }
            let answers =
                response.responses.iter_mut().flat_map(|topic| &mut topic.partition_responses);
            answers.zip(results).for_each(|(answer, result)| fill_in(answer, result));
            point_to_new_leaders(&context, &mut response);
            context.encode(&response)
        })))
    }
}

fn note_uses(context: &Context, request: &ProduceRequest, results: &[Result<Written, Rejected>]) {
    let mut results = results.iter();
    let mut has_written = false;
    for topic in &request.topic_data {
        let of_topic = results.by_ref().take(topic.partition_data.len());
        if let Some(written) = of_topic.flatten().last() {
            context.note_use(UseKind::Produce, &written.partition.name().topic);
            has_written = true;
            continue;
        }
        // A producer that a fence keeps out has not moved yet, so it is worth knowing too.
        let image = context.services.metadata.image();
        let known = image.topic(&topic.name).or_else(|| image.topic_by_id(TopicId(topic.topic_id)));
        if let Some(topic) = known {
            context.note_use(UseKind::RefusedProduce, &topic.name);
        }
    }
    if let Some(id) = request.transactional_id.as_ref().filter(|_| has_written) {
        context.note_use(UseKind::Transaction, id);
    }
}

fn check_transactional_id(context: &Context, request: &ProduceRequest) -> Result<(), ApiError> {
    let mut batches = (request.topic_data.iter().flat_map(|topic| &topic.partition_data))
        .filter_map(|data| BatchHeader::parse(data.records.as_ref()?).ok());
    match &request.transactional_id {
        _ if !batches.any(|batch| batch.is_transactional()) => Ok(()),
        Some(id) => context.check(Operation::Write, On::TransactionalId(id)),
        None => Err(no_transactional_id()),
    }
}

fn check_topic(context: &Context, topic: &TopicProduceData) -> Result<(), ApiError> {
    if context.version < FIRST_WITH_TOPIC_IDS {
        return context.check(Operation::Write, On::Topic(&topic.name));
    }
    match context.services.metadata.image().topic_by_id(TopicId(topic.topic_id)) {
        Some(topic) => context.check_unnamed(Operation::Write, &topic.name),
        None => Err(ApiError::new(ResponseError::UnknownTopicId, "No topic has this id.")),
    }
}

fn find_partition(
    context: &Context,
    acks: i16,
    topic: &TopicProduceData,
    index: i32,
) -> Result<Arc<Partition>, ApiError> {
    if !(ACKS_ALL..=1).contains(&acks) {
        return Err(ApiError::new(
            ResponseError::InvalidRequiredAcks,
            "acks must be 0, 1 or -1 (all).",
        ));
    }
    let partition = match context.version {
        FIRST_WITH_TOPIC_IDS.. => {
            context.services.broker.replicas.leader_by_id(TopicId(topic.topic_id), index)?
        }
        _ => context
            .services
            .broker
            .replicas
            .leader(&TopicPartition::new(topic.name.as_str(), index))?,
    };
    let name = &partition.name().topic;
    if is_internal(name) {
        return Err(ApiError::new(
            ResponseError::InvalidTopicException,
            format!("Only the broker writes to {name}."),
        ));
    }
    if acks == ACKS_ALL {
        partition.check_enough_replicas()?;
    }
    Ok(partition)
}

/// A write that opens a transaction on its partition takes a second step, after the transaction
/// coordinator has admitted it. All others are appended at once.
async fn write_all(
    Context { services, version, .. }: &Context,
    writes: Vec<Result<PartitionWrite, ApiError>>,
    transactional_id: Option<&str>,
) -> Vec<Result<Written, Rejected>> {
    let operation = SupportedOperation::of_version(*version, FIRST_TRANSACTION_VERSIONS);
    let owner = services.clone();
    let zstd_allowed = *version >= FIRST_WITH_ZSTD;
    let (mut results, openers) = blocking(move || {
        let mut openers = BTreeMap::<Producer, Vec<(usize, Valid)>>::new();
        let first_step = |(place, write): (usize, Result<PartitionWrite, ApiError>)| {
            let write = validate(write?, zstd_allowed)?;
            let mut opener = None;
            let written = append(&write, |log, batch| {
                opener =
                    opens_transaction(log, batch).filter(|_| operation.is_guarded(&owner.settings));
                // This stands only if the request has no id to ask the coordinator with.
                opener.map_or(Ok(()), |_| Err(no_transactional_id()))
            });
            if let Some(producer) = opener {
                openers.entry(producer).or_default().push((place, write));
            }
            written
        };
        (writes.into_iter().enumerate().map(first_step).collect::<Vec<_>>(), openers)
    })
    .await;

    let Some(id) = transactional_id else { return results };
    for (producer, writes) in openers {
        let partitions: Vec<_> = writes.iter().map(|(_, write)| write.partition.clone()).collect();
        let guards = services.broker.transactions.admit(id, producer, &partitions, operation).await;
        results = blocking(move || {
            for ((place, write), guard) in writes.into_iter().zip(guards) {
                results[place] = append(&write, |log, batch| {
                    guard.as_ref().map_err(|error| operation.refusal_of_produce(error))?.check()?;
                    operation.check_first_sequence(log, batch)
                });
            }
            results
        })
        .await;
    }
    results
}

fn no_transactional_id() -> ApiError {
    let message = "A transactional batch needs a transactional id in its request.";
    ApiError::new(ResponseError::TransactionalIdAuthorizationFailed, message)
}

fn validate(
    PartitionWrite { partition, records }: PartitionWrite,
    zstd_allowed: bool,
) -> Result<Valid, Rejected> {
    let rules = ProduceRules { zstd_allowed, ..(*partition.leadership()?.rules).clone() };
    Ok(Valid { batch: validate_produced(records, &rules, clock::wall())?, partition })
}

/// `allow` has the last word, while the partition is held.
fn append(
    Valid { partition, batch }: &Valid,
    allow: impl FnOnce(&Log, &BatchHeader<'_>) -> Result<(), ApiError>,
) -> Result<Written, Rejected> {
    let appended = partition.lead(|log, leadership| {
        leadership.check_writable(partition.name().partition)?;
        allow(log, &BatchHeader::parse(&batch.bytes).map_err(LogError::from)?)?;
        Ok((
            log.append_as_leader(&batch.bytes, leadership.epoch, Origin::Client, clock::wall())?,
            leadership.epoch,
        ))
    });
    let (appended, epoch) = appended.inspect_err(|error| {
        if error.kind == ResponseError::KafkaStorageError {
            tracing::error!("cannot write to {}: {}", partition.name(), error.message);
        }
    })?;
    Ok(Written {
        partition: partition.clone(),
        epoch,
        base_offset: appended.base_offset,
        end: appended.last_offset + 1,
        log_append_time: batch.log_append_time.map(|now| appended.first_stored.unwrap_or(now)),
    })
}

async fn replicated(written: &Written, deadline: Instant) -> Result<(), ApiError> {
    let committed =
        timeout_at(deadline, written.partition.wait_for_commit(written.epoch, written.end)).await;
    committed.map_err(|_| {
        ApiError::new(ResponseError::RequestTimedOut, "The replicas did not follow in time.")
    })?
}

fn fill_in(answer: &mut PartitionProduceResponse, result: Result<Written, Rejected>) {
    match result {
        Ok(written) => {
            answer.base_offset = written.base_offset.0;
            answer.log_append_time_ms = written.log_append_time.unwrap_or(Timestamp::NONE).0;
            answer.log_start_offset = written.partition.reader().offsets().start.0;
        }
        Err(Rejected { error, records }) => {
            answer.base_offset = Offset::NONE.0;
            let (code, message) = outcome::<()>(&Err(error));
            answer.error_code = code;
            answer.error_message = message;
            answer.record_errors.extend(records.into_iter().map(|record| {
                BatchIndexAndErrorMessage::default()
                    .with_batch_index(record.index)
                    .with_batch_index_error_message(Some(text(record.message)))
            }));
        }
    }
}

/// Spares a producer the round trip for metadata, and its pause before the retry (KIP-951).
fn point_to_new_leaders(context: &Context, response: &mut ProduceResponse) {
    if context.version < FIRST_WITH_LEADER_HINTS {
        return;
    }
    let image = context.services.metadata.image();
    for topic in &mut response.responses {
        let known = image.topic_by_id(TopicId(topic.topic_id)).or(image.topic(&topic.name));
        for answer in topic
            .partition_responses
            .iter_mut()
            .filter(|answer| answer.error_code == ResponseError::NotLeaderOrFollower.code())
        {
            let Some(state) = known.and_then(|topic| topic.partition(answer.index)) else {
                continue;
            };
            let Some(broker) = image.broker(state.leader) else { continue };
            let Some(endpoint) = broker.endpoint(&context.peer.listener) else { continue };
            answer.current_leader.leader_id = broker.id.0.into();
            answer.current_leader.leader_epoch = state.leader_epoch.0;
            if response.node_endpoints.iter().all(|listed| listed.node_id != broker.id.0) {
                let services = NodeEndpoint::default()
                    .with_node_id(broker.id.0.into())
                    .with_rack(broker.rack.as_ref().map(text));
                response
                    .node_endpoints
                    .push(services.with_host(text(&endpoint.host)).with_port(endpoint.port.into()));
            }
        }
    }
}
