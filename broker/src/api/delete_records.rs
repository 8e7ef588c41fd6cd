//! DeleteRecords.

use std::sync::Arc;

use ferry_env::blocking;
use ferry_metadata::names::is_internal;
use ferry_replica::{Partition, ReplicaManager};
use ferry_wire::security::Operation;
use ferry_wire::{ApiError, Offset, TopicPartition};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use tokio::time::{Instant, timeout_at};

use super::access::On;
use super::{Context, Handler, millis};

const UP_TO_HIGH_WATERMARK: i64 = -1;

/// A partition and its new log start.
type Trimmed = Result<(Arc<Partition>, Offset), ApiError>;

impl Handler for DeleteRecordsRequest {
    async fn handle(self, context: &Context) -> DeleteRecordsResponse {
        let deadline = Instant::now() + millis(self.timeout_ms);
        let mut wanted = Vec::new();
        for topic in &self.topics {
            let name = Arc::<str>::from(topic.name.as_str());
            let allowed = context.check(Operation::Delete, On::Topic(&name));
            for one in &topic.partitions {
                wanted.push(allowed.clone().map(|()| {
                    (TopicPartition::new(name.clone(), one.partition_index), one.offset)
                }));
            }
        }
        let image = context.services.metadata.image();
        let forwarded = wanted.iter().flatten().filter(|(name, _)| image.is_forwarded(&name.topic));
        let forwarded = forwarded.map(|(name, before)| (name.clone(), Offset(*before))).collect();
        let mut on_source =
            context.forwarder().delete_records(context.moved_client(), forwarded).await;
        let services = context.services.clone();
        let mut trimmed =
            blocking(move || trim_all(&services.broker.replicas, wanted)).await.into_iter();

        let mut response = DeleteRecordsResponse::default();
        for topic in self.topics {
            let mut answers = Vec::new();
            for (asked, trimmed) in topic.partitions.iter().zip(&mut trimmed) {
                let name = TopicPartition::new(topic.name.as_str(), asked.partition_index);
                let followed = match on_source.remove(&name) {
                    Some(start) => start,
                    None => followed(&context.services.broker.replicas, trimmed, deadline).await,
                };
                answers.push(
                    DeleteRecordsPartitionResult::default()
                        .with_partition_index(asked.partition_index)
                        .with_error_code(followed.as_ref().err().map_or(0, ApiError::code))
                        .with_low_watermark(followed.unwrap_or(Offset::NONE).0),
                );
            }
            let result = DeleteRecordsTopicResult::default().with_name(topic.name);
            response.topics.push(result.with_partitions(answers));
        }
        response
    }
}

fn trim_all(
    replicas: &ReplicaManager,
    wanted: Vec<Result<(TopicPartition, i64), ApiError>>,
) -> Vec<Trimmed> {
    let trimmed: Vec<_> = wanted
        .into_iter()
        .map(|one| one.and_then(|(name, before)| trim(replicas, &name, before)))
        .collect();
    let partitions = trimmed.iter().flatten().map(|(partition, _)| &**partition);
    let Err(error) = replicas.checkpoint_log_starts(partitions) else { return trimmed };
    tracing::error!("deleted records may return after a restart: {error}");
    let failure = ApiError::new(ResponseError::KafkaStorageError, error.to_string());
    trimmed.into_iter().map(|one| one.and(Err(failure.clone()))).collect()
}

fn trim(replicas: &ReplicaManager, name: &TopicPartition, before: i64) -> Trimmed {
    if is_internal(&name.topic) {
        return Err(ApiError::new(
            ResponseError::InvalidTopicException,
            "An internal topic cannot be trimmed.",
        ));
    }
    let partition = replicas.leader(name)?;
    let start = partition.lead(|log, leadership| {
        leadership.topic.check_not_mirrored()?;
        if !log.config().delete {
            return Err(ApiError::new(
                ResponseError::PolicyViolation,
                "The topic's cleanup.policy lacks delete.",
            ));
        }
        log.advance_log_start(match before {
            UP_TO_HIGH_WATERMARK => log.offsets().high_watermark,
            0.. => Offset(before),
            _ => {
                return Err(ApiError::new(
                    ResponseError::OffsetOutOfRange,
                    "The offset is negative.",
                ));
            }
        })?;
        Ok(log.offsets().start)
    })?;
    Ok((partition, start))
}

/// Waits for the live followers, or the records would return with the next leader.
async fn followed(
    replicas: &ReplicaManager,
    trimmed: Trimmed,
    deadline: Instant,
) -> Result<Offset, ApiError> {
    let (partition, start) = trimmed?;
    let mut images = replicas.metadata.subscribe();
    loop {
        let changed = partition.changed();
        let image = images.borrow_and_update().clone();
        let is_live = |id| image.broker(id).is_some_and(|broker| !broker.fenced);
        if partition.followers_start_at(start, is_live)? {
            return Ok(start);
        }
        let either = async {
            tokio::select! {
                () = changed => {}
                Ok(()) = images.changed() => {}
            }
        };
        timeout_at(deadline, either).await.map_err(|_| {
            ApiError::new(ResponseError::RequestTimedOut, "The replicas did not follow in time.")
        })?;
    }
}
