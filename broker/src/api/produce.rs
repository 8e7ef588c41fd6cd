//! Produce.

use std::sync::Arc;

use bytes::Bytes;
use ferry_log::Origin;
use ferry_metadata::names::is_internal;
use ferry_wire::batch::{ProduceRules, Rejected, validate_produced};
use ferry_wire::{ApiError, Now, Offset, Timestamp, TopicId, TopicPartition, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use tokio::time::{Instant, timeout_at};

use super::{Context, RawHandler, Reply, RequestError, millis, outcome};
use crate::node::blocking;
use crate::replicas::Partition;

const FIRST_WITH_ZSTD: i16 = 7;
const FIRST_WITH_TOPIC_IDS: i16 = 13;
const ACKS_NONE: i16 = 0;
const ACKS_ALL: i16 = -1;

/// One partition's part of a request.
struct Write {
    partition: Arc<Partition>,
    records: Bytes,
}

struct Written {
    partition: Arc<Partition>,
    base_offset: Offset,
    end: Offset,
    log_append_time: Option<Timestamp>,
}

impl RawHandler for ProduceRequest {
    async fn reply(self, context: Context) -> Result<Reply, RequestError> {
        let deadline = Instant::now() + millis(self.timeout_ms);
        let mut response = ProduceResponse::default();
        let mut writes = Vec::new();
        for topic in &self.topic_data {
            let mut answers = Vec::new();
            for data in &topic.partition_data {
                let partition = find_partition(&context, self.acks, topic, data.index);
                writes.push(partition.map(|partition| Write {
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

        let (node, zstd_allowed) = (context.node.clone(), context.version >= FIRST_WITH_ZSTD);
        let mut results: Vec<_> = blocking(move || {
            let results = writes.into_iter().map(|write| append(write?, zstd_allowed));
            let count = |result: &Result<Written, Rejected>| match result {
                Ok(written) => drop(
                    node.metrics
                        .produced_records
                        .inc_by((written.end - written.base_offset) as u64),
                ),
                Err(rejected) => node.metrics.count_refused_write(rejected.error.kind),
            };
            results.inspect(count).collect()
        })
        .await;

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
            context.encode(&response)
        })))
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
        FIRST_WITH_TOPIC_IDS.. => context.node.leader_by_id(TopicId(topic.topic_id), index)?,
        _ => context.node.leader(&TopicPartition::new(topic.name.as_str(), index))?,
    };
    let name = &partition.name().topic;
    if is_internal(name) {
        return Err(ApiError::new(
            ResponseError::InvalidTopicException,
            format!("Only the broker writes to {name}."),
        ));
    }
    Ok(partition)
}

fn append(Write { partition, records }: Write, zstd_allowed: bool) -> Result<Written, Rejected> {
    let now = Now::read().wall;
    let rules = ProduceRules { zstd_allowed, ..(*partition.leadership()?.rules).clone() };
    let validated = validate_produced(records, &rules, now)?;
    let appended = partition.lead(|log, leadership| {
        leadership.check_writable(partition.name().partition)?;
        Ok(log.append_as_leader(&validated.bytes, leadership.epoch, Origin::Client, now)?)
    });
    let appended = appended.inspect_err(|error| {
        if error.kind == ResponseError::KafkaStorageError {
            tracing::error!("cannot write to {}: {}", partition.name(), error.message);
        }
    })?;
    Ok(Written {
        partition,
        base_offset: appended.base_offset,
        end: appended.last_offset + 1,
        log_append_time: validated.log_append_time,
    })
}

async fn replicated(written: &Written, deadline: Instant) -> Result<(), ApiError> {
    let committed =
        timeout_at(deadline, written.partition.wait_for_high_watermark(written.end)).await;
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
            (answer.error_code, answer.error_message) = outcome::<()>(&Err(error));
            answer.record_errors.extend(records.into_iter().map(|record| {
                BatchIndexAndErrorMessage::default()
                    .with_batch_index(record.index)
                    .with_batch_index_error_message(Some(text(record.message)))
            }));
        }
    }
}
