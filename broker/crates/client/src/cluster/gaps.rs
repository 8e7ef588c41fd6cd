//! Tells a gap at the end of a log from records that the leader holds back.
//!
//! Both look alike: a fetch below the high watermark gets no records and no error. Only compaction
//! makes such a gap. But a leader answers the same when its remote store is slow or over its quota.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use ferry_wire::{Offset, Timestamp, TopicPartition};
use kafka_protocol::messages::ListOffsetsRequest;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};

use super::partitions::CONSUMER;
use super::{Cluster, ConfigResource, by_topic};
use crate::{ClientError, Connection};

/// Asks for the first offset that is on the leader's own disk.
const EARLIEST_LOCAL: i64 = -4;
/// Older brokers have no tiered storage.
const EARLIEST_LOCAL_SINCE: i16 = 8;

/// A reply without records, though the partition had room for a batch and no quota applied.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EmptyReply {
    /// They run from the offset that was asked for up to the reply's high watermark.
    pub offsets: Range<Offset>,
    /// The greatest timestamp that the reader has seen before them.
    pub newest: Option<Timestamp>,
}

type EmptyReplies = BTreeMap<TopicPartition, EmptyReply>;

impl Cluster {
    /// The partitions that truly have no batch at those offsets. `leader` gave the replies, so that
    /// what it says of its disk holds for them. It takes three requests at most.
    pub async fn prove_gaps(
        &self,
        leader: &Connection,
        mut replies: EmptyReplies,
    ) -> Result<BTreeSet<TopicPartition>, ClientError> {
        if leader.version_of::<ListOffsetsRequest>()? >= EARLIEST_LOCAL_SINCE {
            let starts = self.look_up_at(leader, &replies, |_| EARLIEST_LOCAL).await?;
            replies.retain(|name, reply| {
                matches!(starts.get(name), Some(Ok(Some(start))) if *start <= reply.offsets.start)
            });
        }
        let topic_of = |name: &TopicPartition| ConfigResource::Topic(name.topic.to_string());
        let topics: Vec<_> = replies.keys().map(topic_of).collect();
        let configs = BTreeMap::from_iter(self.describe_configs(&topics).await);
        replies.retain(|name, _| {
            configs[&topic_of(name)].as_ref().is_ok_and(|configs| {
                let policy = configs.get("cleanup.policy").and_then(|it| it.value.as_deref());
                policy.is_none_or(|policy| policy.contains("compact"))
            })
        });
        // A search by time takes another way through the broker, and may find what a fetch did not.
        let later = |reply: &EmptyReply| reply.newest.map_or(0, |it| it.0.saturating_add(1).max(0));
        let found = self.look_up_at(leader, &replies, later).await?;
        replies.retain(|name, reply| match found.get(name) {
            Some(Ok(offset)) => offset.is_none_or(|offset| !reply.offsets.contains(&offset)),
            // The oldest message format has no timestamps to search by.
            Some(Err(error)) => !error.is_retriable(),
            None => false,
        });
        Ok(replies.into_keys().collect())
    }

    async fn look_up_at(
        &self,
        leader: &Connection,
        replies: &EmptyReplies,
        timestamp: impl Fn(&EmptyReply) -> i64,
    ) -> Result<BTreeMap<TopicPartition, Result<Option<Offset>, ClientError>>, ClientError> {
        let mut found = BTreeMap::new();
        if replies.is_empty() {
            return Ok(found);
        }
        let entry = |name: &TopicPartition| {
            ListOffsetsPartition::default()
                .with_partition_index(name.partition)
                .with_timestamp(timestamp(&replies[name]))
        };
        let request = ListOffsetsRequest::default()
            .with_replica_id(CONSUMER)
            .with_timeout_ms(self.broker_timeout_ms())
            .with_topics(by_topic(replies.keys(), entry, |name, entries| {
                ListOffsetsTopic::default().with_name(name).with_partitions(entries)
            }));
        for topic in leader.send(&request).await?.topics {
            for answer in topic.partitions {
                let name = TopicPartition::new(topic.name.as_str(), answer.partition_index);
                let checked = ClientError::check(&name, answer.error_code, None);
                found.insert(name, checked.map(|()| Offset(answer.offset).known()));
            }
        }
        Ok(found)
    }
}
