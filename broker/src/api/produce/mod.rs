//! Produce.

mod append;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use ferry_env::blocking;
use ferry_metadata::names::is_internal;
use ferry_mirror::forwarding::{ForwardedWrite, SentWrite, WriteOptions, WritePermit};
use ferry_replica::Partition;
use ferry_wire::batch::{BatchHeader, Rejected};
use ferry_wire::clients::UseKind;
use ferry_wire::mirror::ForwardingState;
use ferry_wire::security::{Operation, QuotaKind};
use ferry_wire::{ApiError, Offset, Timestamp, TopicId, TopicPartition, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use tokio::time::{Instant, timeout_at};

use self::append::{
    FIRST_WITH_ZSTD, PartitionWrite, Written, no_transactional_id, validate, write_all,
};
use super::access::On;
use super::{Context, RawHandler, Reply, RequestError, millis, outcome, timed};

const FIRST_WITH_LEADER_HINTS: i16 = 10;
const FIRST_WITH_TOPIC_IDS: i16 = 13;
const ACKS_NONE: i16 = 0;
const ACKS_ALL: i16 = -1;
/// A request's time-out is meant for replication, and with other `acks` a client may give none.
const MIN_FORWARDING_TIME: Duration = Duration::from_secs(10);

/// Where one partition's part of a request has gone.
enum Taken {
    Here(Written),
    ToSource(SentWrite),
}

impl RawHandler for ProduceRequest {
    async fn reply(self, context: Context) -> Result<Reply, RequestError> {
        let may_transact = check_transactional_id(&context, &self);
        let deadline = Instant::now() + millis(self.timeout_ms).max(MIN_FORWARDING_TIME);
        let forwarded = forwarded_partitions(&context, &self);
        let permit = context.forwarder().permit_writes(&forwarded, deadline).await;
        let permit = permit.ok_or(RequestError::HeldTooLong)?;
        let (mut response, writes) = find_partitions(&context, &self, &may_transact);

        let bytes: usize = writes.iter().flatten().map(|write| write.records.len()).sum();
        let (results, busy) = timed(pin!(take_all(&context, &self, writes, permit))).await;
        response.throttle_time_ms =
            context.charge(QuotaKind::Produce, bytes as f64).max(context.charge_time(busy));
        let metrics = &context.services.metrics;
        for result in &results {
            match result {
                Ok(Taken::Here(written)) => drop(
                    metrics.produced_records.inc_by((written.end - written.base_offset) as u64),
                ),
                Ok(Taken::ToSource(_)) => {}
                Err(rejected) => drop(metrics.refused_writes_with(rejected.error.kind).inc()),
            }
        }

        note_uses(&context, &self, &results);

        let (acks, deadline) = (self.acks, Instant::now() + millis(self.timeout_ms));
        if acks == ACKS_NONE {
            return silence(results);
        }
        Ok(Reply::Later(Box::pin(async move {
            let answers =
                response.responses.iter_mut().flat_map(|topic| &mut topic.partition_responses);
            for (answer, result) in answers.zip(results) {
                match result {
                    Ok(Taken::ToSource(sent)) => {
                        let (theirs, throttle) = sent.answer().await;
                        *answer = theirs.with_index(answer.index);
                        response.throttle_time_ms = response.throttle_time_ms.max(throttle);
                    }
                    Ok(Taken::Here(written)) if acks == ACKS_ALL => {
                        let replicated = replicated(&written, deadline).await;
                        fill_in(answer, replicated.map(|()| written).map_err(Into::into));
                    }
                    Ok(Taken::Here(written)) => fill_in(answer, Ok(written)),
                    Err(rejected) => fill_in(answer, Err(rejected)),
                }
            }
            point_to_new_leaders(&context, &mut response);
            context.encode(&response)
        })))
    }
}

/// The request's partitions whose topics are forwarded, or have been until a switch.
fn forwarded_partitions(context: &Context, request: &ProduceRequest) -> Vec<TopicPartition> {
    let (image, mut found) = (context.services.metadata.image(), Vec::new());
    for asked in &request.topic_data {
        let topic = image.topic(&asked.name).or_else(|| image.topic_by_id(TopicId(asked.topic_id)));
        if let Some(topic) = topic.filter(|it| it.forwarding() != ForwardingState::Unknown) {
            let indexes = asked.partition_data.iter().map(|data| data.index);
            found.extend(indexes.map(|index| TopicPartition::new(topic.name.clone(), index)));
        }
    }
    found
}

/// Returns a response with a place for each partition, and a write for each in the same order.
fn find_partitions(
    context: &Context,
    request: &ProduceRequest,
    may_transact: &Result<(), ApiError>,
) -> (ProduceResponse, Vec<Result<PartitionWrite, ApiError>>) {
    let (mut response, mut writes) = (ProduceResponse::default(), Vec::new());
    for topic in &request.topic_data {
        let mut answers = Vec::new();
        let allowed = may_transact.clone().and_then(|()| check_topic(context, topic));
        for data in &topic.partition_data {
            let partition = allowed
                .clone()
                .and_then(|()| find_partition(context, request.acks, topic, data.index));
            writes.push(partition.map(|partition| PartitionWrite {
                partition,
                records: data.records.clone().unwrap_or_default(),
            }));
            answers.push(PartitionProduceResponse::default().with_index(data.index));
        }
        // A copy of the name, since the request's own would keep its whole frame alive.
        let answer = TopicProduceResponse::default().with_name(ferry_wire::topic_name(&topic.name));
        response
            .responses
            .push(answer.with_topic_id(topic.topic_id).with_partition_responses(answers));
    }
    (response, writes)
}

/// Appends each write here, or passes it on to a mirror's source. Answers in their order.
async fn take_all(
    context: &Context,
    request: &ProduceRequest,
    writes: Vec<Result<PartitionWrite, ApiError>>,
    permit: WritePermit,
) -> Vec<Result<Taken, Rejected>> {
    let transactional_id = request.transactional_id.as_ref().map(|id| id.as_str());
    let (mut local, mut forwarded, mut is_forwarded) = (Vec::new(), Vec::new(), Vec::new());
    for write in writes {
        is_forwarded
            .push(write.as_ref().is_ok_and(|it| permit.forwards(&it.partition.name().topic)));
        match write {
            Ok(write) if is_forwarded.last() == Some(&true) => forwarded.push(write),
            write => local.push(write),
        }
    }
    let (mut sent, mut appended) = (Vec::new().into_iter(), Vec::new().into_iter());
    if !forwarded.is_empty() {
        let timeout = millis(request.timeout_ms).max(MIN_FORWARDING_TIME);
        let (acks, version, deadline) = (request.acks, context.version, Instant::now() + timeout);
        let options = WriteOptions { acks, transactional_id, version, deadline };
        sent = forward(context, forwarded, permit, options).await.into_iter();
    }
    if !local.is_empty() {
        appended = write_all(context, local, transactional_id).await.into_iter();
    }
    let next = |is_forwarded| {
        if is_forwarded {
            sent.next().map(|sent| sent.map(Taken::ToSource))
        } else {
            appended.next().map(|written| written.map(Taken::Here))
        }
    };
    is_forwarded.into_iter().filter_map(next).collect()
}

/// What this cluster would refuse after the switch is refused now, so that it shows early.
async fn forward(
    context: &Context,
    writes: Vec<PartitionWrite>,
    permit: WritePermit,
    options: WriteOptions<'_>,
) -> Vec<Result<SentWrite, Rejected>> {
    let zstd_allowed = context.version >= FIRST_WITH_ZSTD;
    let check = move |write: PartitionWrite| {
        let records = write.records.clone();
        Ok(ForwardedWrite { partition: validate(write, zstd_allowed)?.partition, records })
    };
    let checked: Vec<Result<_, Rejected>> =
        blocking(move || writes.into_iter().map(check).collect()).await;
    let mut valid = Vec::new();
    let verdicts = Vec::from_iter(checked.into_iter().map(|it| it.map(|write| valid.push(write))));
    let client = context.moved_client();
    let mut sent =
        context.forwarder().forward_writes(permit, client, valid, options).await.into_iter();
    verdicts.into_iter().filter_map(|verdict| verdict.map(|()| sent.next()).transpose()).collect()
}

/// With `acks=0`, only the end of the connection can tell of a failure.
fn silence(results: Vec<Result<Taken, Rejected>>) -> Result<Reply, RequestError> {
    let mut forwarded = Vec::new();
    for result in results {
        match result.map_err(|rejected| RequestError::UnacknowledgedWrite(rejected.error))? {
            Taken::ToSource(sent) => forwarded.push(sent),
            Taken::Here(_) => {}
        }
    }
    if forwarded.is_empty() {
        return Ok(Reply::Silence);
    }
    Ok(Reply::Later(Box::pin(async move {
        for sent in forwarded {
            let (answer, _) = sent.answer().await;
            if let Some(kind) = ResponseError::try_from_code(answer.error_code) {
                let message = answer.error_message.as_deref().unwrap_or_default();
                return Err(RequestError::UnacknowledgedWrite(ApiError::new(kind, message)));
            }
        }
        Ok(Vec::new().into())
    })))
}

fn note_uses(context: &Context, request: &ProduceRequest, results: &[Result<Taken, Rejected>]) {
    let (image, mut results) = (context.services.metadata.image(), results.iter());
    let mut has_written = false;
    for topic in &request.topic_data {
        let taken = results.by_ref().take(topic.partition_data.len()).flatten().count();
        // A producer that a fence keeps out has not moved yet, so it is worth knowing too.
        let kind = if taken > 0 { UseKind::Produce } else { UseKind::RefusedProduce };
        let known = image.topic(&topic.name).or_else(|| image.topic_by_id(TopicId(topic.topic_id)));
        if let Some(topic) = known {
            context.note_use(kind, &topic.name);
        }
        has_written |= taken > 0;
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

async fn replicated(written: &Written, deadline: Instant) -> Result<(), ApiError> {
    let committed =
        timeout_at(deadline, written.partition.wait_for_commit(written.epoch, written.end)).await;
    committed.map_err(|_| ApiError::new(ResponseError::RequestTimedOut, who_is_late(written)))?
}

fn who_is_late(Written { partition, end, .. }: &Written) -> String {
    let is_replicated = partition.reader().offsets().limit(partition.view_of_mirror().0) >= *end;
    let leadership = partition.leadership().ok().filter(|_| is_replicated);
    match leadership.as_ref().and_then(|it| it.topic.awaited_by(partition.name().partition)) {
        Some(awaited) => format!(
            "The synchronous mirror '{0}' of cluster {1} did not follow in time. Bring it back, or \
             go on without it: kafka-cluster-mirrors --detach --mirror {0}",
            awaited.mirror, awaited.cluster_id
        ),
        None => "The replicas did not follow in time.".into(),
    }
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
