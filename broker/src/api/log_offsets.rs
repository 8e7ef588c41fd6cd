//! ListOffsets and OffsetForLeaderEpoch.

use std::sync::Arc;

use ferry_log::{Isolation, TimestampedOffset};

use ferry_wire::security::Operation;
use ferry_wire::{ApiError, LeaderEpoch, Timestamp, TopicPartition};
use kafka_protocol::ResponseError;

use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
};

use super::access::On;
use super::fetch::isolation;
use super::{Context, Handler, duplicates};
use crate::node::{Node, blocking};
use crate::replicas::{Leadership, Partition};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;

fn leader_in_epoch(
    node: &Node,
    topic: &str,
    index: i32,
    epoch: i32,
) -> Result<(Arc<Partition>, Arc<Leadership>), ApiError> {
    let partition = node.leader(&TopicPartition::new(topic, index))?;
    let leadership = partition.leadership()?;
    leadership.check_epoch(LeaderEpoch(epoch).known())?;
    Ok((partition, leadership))
}

impl Handler for ListOffsetsRequest {
    async fn handle(self, context: &Context) -> ListOffsetsResponse {
        let context = context.clone();
        blocking(move || list_offsets(&context, &self)).await
    }
}

fn list_offsets(context: &Context, request: &ListOffsetsRequest) -> ListOffsetsResponse {
    let (node, version) = (&context.node, context.version);
    let isolation = if request.replica_id.0 == -1 {
        isolation(request.isolation_level)
    } else {
        Isolation::LogEnd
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
            match allowed
                .clone()
                .and_then(|()| find_offset(node, &topic.name, asked, isolation, version))
            {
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
    node: &Node,
    topic: &str,
    asked: &ListOffsetsPartition,
    isolation: Isolation,
    version: i16,
) -> Result<Option<TimestampedOffset>, ApiError> {
    let (partition, leadership) =
        leader_in_epoch(node, topic, asked.partition_index, asked.current_leader_epoch)?;
    let (reader, offsets) = (partition.reader(), partition.reader().offsets());
    let place = |offset, leader_epoch| {
        Some(TimestampedOffset { offset, timestamp: Timestamp::NONE, leader_epoch })
    };
    // Until then a new leader could give a lower answer than the last one did (KIP-207).
    let is_settled =
        partition.with_followers(|leader, _| offsets.high_watermark >= leader.epoch_start())?;
    if asked.timestamp == LATEST && isolation != Isolation::LogEnd && !is_settled {
        let kind = if version >= 5 {
            ResponseError::OffsetNotAvailable
        } else {
            ResponseError::LeaderNotAvailable
        };
        return Err(ApiError::new(kind, "The new leader does not yet know what is committed."));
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

impl Handler for OffsetForLeaderEpochRequest {
    async fn handle(self, context: &Context) -> OffsetForLeaderEpochResponse {
        let is_broker = context.allows(Operation::ClusterAction, On::Cluster);
        let topics = self.topics.into_iter().map(|topic| {
            let allowed = if is_broker {
                Ok(())
            } else {
                context.check(Operation::Describe, On::Topic(&topic.topic))
            };
            let partitions = topic.partitions.iter().map(|asked| {
                let answer = EpochEndOffset::default().with_partition(asked.partition);
                let leader = leader_in_epoch(
                    &context.node,
                    &topic.topic,
                    asked.partition,
                    asked.current_leader_epoch,
                );
                match allowed.clone().and(leader).map(|(partition, leadership)| {
                    partition.end_of_epoch(LeaderEpoch(asked.leader_epoch), &leadership)
                }) {
                    Err(error) => answer.with_error_code(error.code()),
                    Ok(None) => answer,
                    Ok(Some(end)) => {
                        answer.with_leader_epoch(end.epoch.0).with_end_offset(end.end_offset.0)
                    }
                }
            });
            OffsetForLeaderTopicResult::default()
                .with_partitions(partitions.collect())
                .with_topic(topic.topic)
        });
        OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
    }
}
