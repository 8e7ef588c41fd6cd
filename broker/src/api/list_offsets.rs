//! ListOffsets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_env::blocking;
use ferry_log::{Isolation, TimestampedOffset};
use ferry_mirror::Upstream;
use ferry_replica::{Leadership, Partition, ReplicaManager};
use ferry_wire::mirror::Whose;
use ferry_wire::security::Operation;
use ferry_wire::{ApiError, LeaderEpoch, Offset, Timestamp, TopicPartition};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};
use tokio::time::Instant;

use super::access::On;
use super::fetch::isolation;
use super::{Context, Handler, Services, duplicates};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;

/// How long an answer waits for a copy, before the client is told to ask again. Clients give a
/// request 10 seconds or more.
const BARRIER_PATIENCE: Duration = Duration::from_secs(4);

pub(super) fn leader_in_epoch(
    replicas: &ReplicaManager,
    topic: &str,
    index: i32,
    epoch: i32,
) -> Result<(Arc<Partition>, Arc<Leadership>), ApiError> {
    let partition = replicas.leader(&TopicPartition::new(topic, index))?;
    let leadership = partition.leadership()?;
    leadership.check_epoch(LeaderEpoch(epoch).known())?;
    Ok((partition, leadership))
}

impl Handler for ListOffsetsRequest {
    async fn handle(self, context: &Context) -> ListOffsetsResponse {
        let (services, request) = (&context.services, Arc::new(self));
        let look = |ends: Ends| {
            let (context, request) = (context.clone(), request.clone());
            blocking(move || list_offsets(&context, &request, &ends))
        };
        let response = look(Ends::new()).await;
        let whose = Whose::from_tags(&request.unknown_tagged_fields);
        if request.replica_id.0 != -1 || whose == Some(Whose::Copy) {
            return response;
        }
        let mut names = depending_on_the_end(&request, &response);
        if whose != Some(Whose::Source) {
            names.retain(|name| is_mirrored(&services.broker.replicas, name));
        }
        if names.is_empty() {
            return response;
        }
        look(ask_sources(services, names, whose).await).await
    }
}

/// What to say instead of the copy's end, for the partitions where that is not the answer.
type Ends = HashMap<TopicPartition, CopyEnd>;

#[derive(Clone, Copy)]
enum CopyEnd {
    NotYet,
    Elsewhere(Option<Offset>),
}

pub(super) fn is_mirrored(replicas: &ReplicaManager, name: &TopicPartition) -> bool {
    let leadership = replicas.leader(name).and_then(|partition| partition.leadership());
    leadership.is_ok_and(|leadership| leadership.topic.is_mirrored(name.partition))
}

/// The partitions whose answers could be others if their logs were longer.
fn depending_on_the_end(
    request: &ListOffsetsRequest,
    response: &ListOffsetsResponse,
) -> Vec<TopicPartition> {
    let mut names = Vec::new();
    for (topic, answers) in request.topics.iter().zip(&response.topics) {
        for (asked, answer) in topic.partitions.iter().zip(&answers.partitions) {
            let found_none = asked.timestamp >= 0 && answer.offset < 0;
            let depends = found_none || matches!(asked.timestamp, LATEST | MAX_TIMESTAMP);
            if depends && answer.error_code == 0 {
                names.push(TopicPartition::new(topic.name.as_str(), asked.partition_index));
            }
        }
    }
    names
}

async fn ask_sources(
    services: &Arc<Services>,
    names: Vec<TopicPartition>,
    whose: Option<Whose>,
) -> Ends {
    if whose == Some(Whose::Source) {
        let ends = services.broker.mirroring.barrier.source_ends(&names).await;
        let end =
            |name: TopicPartition| (name.clone(), CopyEnd::Elsewhere(ends.get(&name).copied()));
        return names.into_iter().map(end).collect();
    }
    let deadline = Instant::now() + BARRIER_PATIENCE;
    let upstreams = if whose.is_some() {
        services.broker.mirroring.barrier.upstreams(&names, deadline).await
    } else {
        services.broker.mirroring.barrier.pass(&names, deadline).await
    };
    let end = |(name, upstream)| match upstream {
        Upstream::Nothing | Upstream::Lost => None,
        _ if whose.is_none() => Some((name, CopyEnd::NotYet)),
        Upstream::EndsAt(end) => Some((name, CopyEnd::Elsewhere(Some(end)))),
        Upstream::Unknown => Some((name, CopyEnd::Elsewhere(None))),
    };
    names.into_iter().zip(upstreams).filter_map(end).collect()
}

/// Returns an error after which every client asks again. Java 2.1 knows only the older one.
fn not_available(version: i16) -> ResponseError {
    if version >= 5 { ResponseError::OffsetNotAvailable } else { ResponseError::LeaderNotAvailable }
}

fn list_offsets(
    context: &Context,
    request: &ListOffsetsRequest,
    ends: &Ends,
) -> ListOffsetsResponse {
    let (services, version) = (&context.services, context.version);
    let isolation = if request.replica_id.0 == -1 {
        isolation(request.isolation_level)
    } else {
        Isolation::LogEnd
    };
    let is_for_mirror = Whose::from_tags(&request.unknown_tagged_fields) == Some(Whose::Copy)
        && isolation == Isolation::HighWatermark
        && context.allows(Operation::Alter, On::Cluster);
    // A synchronous mirror has more than the high watermark, which cannot move without it.
    let isolation_of = |partition: &Partition| {
        if is_for_mirror { partition.view_of_mirror().0 } else { isolation }
    };
    let named = request
        .topics
        .iter()
        .flat_map(|topic| topic.partitions.iter().map(|one| (&topic.name, one.partition_index)));
    let repeated = duplicates(named);
    let topics = request.topics.iter().map(|topic| {
        let allowed = context.check(Operation::Describe, On::Topic(&topic.name));
        let partitions = topic.partitions.iter().map(|asked| {
            let answer =
                ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
            if repeated.contains(&(&topic.name, asked.partition_index)) {
                return answer.with_error_code(ResponseError::InvalidRequest.code());
            }
            match ends.get(&TopicPartition::new(topic.name.as_str(), asked.partition_index)) {
                Some(CopyEnd::NotYet) => {
                    return answer.with_error_code(not_available(version).code());
                }
                Some(CopyEnd::Elsewhere(end)) => {
                    return answer.with_offset(end.unwrap_or(Offset::NONE).0);
                }
                None => {}
            }
            match allowed.clone().and_then(|()| {
                find_offset(&services.broker.replicas, &topic.name, asked, isolation_of, version)
            }) {
                Err(error) => answer.with_error_code(error.code()),
                Ok(None) => answer,
                Ok(Some(found)) => answer
                    .with_offset(found.offset.0)
                    .with_timestamp(found.timestamp.0)
                    .with_leader_epoch(if version >= 4 {
                        found.leader_epoch.0
                    } else {
                        LeaderEpoch::NONE.0
                    }),
            }
        });
        ListOffsetsTopicResponse::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

fn find_offset(
    replicas: &ReplicaManager,
    topic: &str,
    asked: &ListOffsetsPartition,
    isolation_of: impl Fn(&Partition) -> Isolation,
    version: i16,
) -> Result<Option<TimestampedOffset>, ApiError> {
    let (partition, leadership) =
        leader_in_epoch(replicas, topic, asked.partition_index, asked.current_leader_epoch)?;
    let isolation = isolation_of(&partition);
    let (reader, offsets) = (partition.reader(), partition.reader().offsets());
    let place = |offset, leader_epoch| {
        Some(TimestampedOffset { offset, timestamp: Timestamp::NONE, leader_epoch })
    };
    // Until then a new leader could give a lower answer than the last one did (KIP-207).
    let known = offsets.high_watermark.max(offsets.limit(isolation));
    let is_settled = partition.with_followers(|leader, _| known >= leader.epoch_start())?;
    if asked.timestamp == LATEST && isolation != Isolation::LogEnd && !is_settled {
        let message = "The new leader does not yet know what is committed.";
        return Err(ApiError::new(not_available(version), message));
    }
    Ok(match (asked.timestamp, version) {
        (LATEST, _) => place(offsets.limit(isolation), leadership.epoch),
        (EARLIEST, _) | (EARLIEST_LOCAL, 8..) => {
            place(offsets.start, reader.epoch_at(offsets.start).unwrap_or(LeaderEpoch::NONE))
        }
        (MAX_TIMESTAMP, 7..) => reader.max_timestamp(isolation)?,
        (LATEST_TIERED, 9..) => None,
        (time @ 0.., _) => reader.offset_for_timestamp(Timestamp(time), isolation)?,
        (other, _) => {
            let message =
                format!("Timestamp {other} means nothing in ListOffsets version {version}.");
            return Err(ApiError::new(ResponseError::UnsupportedVersion, message));
        }
    })
}
