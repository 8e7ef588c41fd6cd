//! Reading and writing groups' committed offsets.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::{LeaderEpoch, Offset, TopicPartition, text};
use futures::future::try_join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetFetchRequest};

use super::fan_out::{Replies, match_up};
use super::groups::{check_group, group_id};
use super::{Answers, Cluster, by_topic};
use crate::{ClientError, Connection};

const REQUIRE_STABLE_SINCE: i16 = 7;
const MANY_GROUPS_SINCE: i16 = 8;
/// Later versions name topics by their ids.
const TOPIC_NAMES_UNTIL: i16 = 9;
/// Bounds the groups times the partitions that one request names.
const OFFSETS_PER_REQUEST: usize = 50_000;

pub type GroupOffsets = BTreeMap<TopicPartition, CommittedOffset>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CommittedOffset {
    pub offset: Offset,
    pub leader_epoch: Option<LeaderEpoch>,
    pub metadata: String,
}

/// Reads the topics of either layout of the reply: their types differ, their fields do not.
macro_rules! read_offsets {
    ($group:expr, $reply:expr) => {
        check_group($group, $reply.error_code).and_then(|()| {
            let mut offsets = GroupOffsets::new();
            for topic in &$reply.topics {
                for found in &topic.partitions {
                    let key = TopicPartition::new(topic.name.as_str(), found.partition_index);
                    ClientError::check(
                        format_args!("group {} on {key}", $group),
                        found.error_code,
                        None,
                    )?;
                    if let Some(offset) = Offset(found.committed_offset).known() {
                        let leader_epoch = LeaderEpoch(found.committed_leader_epoch).known();
                        let metadata = found.metadata.as_deref().unwrap_or_default().to_owned();
                        offsets.insert(key, CommittedOffset { offset, leader_epoch, metadata });
                    }
                }
            }
            Ok(offsets)
        })
    };
}

/// Reads, from either layout, the partitions whose offsets an open transaction holds.
macro_rules! read_pending {
    ($group:expr, $reply:expr) => {
        check_group($group, $reply.error_code).and_then(|()| {
            let mut pending = BTreeSet::new();
            for topic in &$reply.topics {
                for found in &topic.partitions {
                    let key = TopicPartition::new(topic.name.as_str(), found.partition_index);
                    if found.error_code == ResponseError::UnstableOffsetCommit.code() {
                        pending.insert(key);
                    } else if found.error_code != ResponseError::UnknownTopicOrPartition.code() {
                        let subject = format_args!("group {} on {key}", $group);
                        ClientError::check(subject, found.error_code, None)?;
                    }
                }
            }
            Ok(pending)
        })
    };
}

impl Cluster {
    /// Each group's offsets on the topics that this client may describe. A group that does not
    /// exist has none. An open transaction may yet move them: see [`Self::pending_offsets`].
    pub async fn committed_offsets(&self, groups: &[String]) -> Answers<String, GroupOffsets> {
        self.fan_out(groups.to_vec(), groups_per_request, fetch_offsets).await
    }

    /// For each group, those of `partitions` on which an open transaction holds an offset. It does
    /// not wait. Ask this first and read the offsets after it, so that no commit falls between.
    ///
    /// The partitions are named because Kafka does not otherwise tell of a group's first commit on
    /// one. Before Kafka 2.5 a coordinator tells of none.
    pub async fn pending_offsets(
        &self,
        groups: &[String],
        partitions: &[TopicPartition],
    ) -> Answers<String, BTreeSet<TopicPartition>> {
        let ask = |to, groups| fetch_pending(to, groups, partitions);
        self.fan_out(groups.to_vec(), groups_per_request, ask).await
    }

    /// Commits from outside the group, which a coordinator allows only while it has no members.
    pub async fn commit_offsets(
        &self,
        group: &str,
        offsets: &GroupOffsets,
    ) -> Result<(), ClientError> {
        let entry = |key: &TopicPartition| {
            let committed = &offsets[key];
            OffsetCommitRequestPartition::default()
                .with_partition_index(key.partition)
                .with_committed_offset(committed.offset.0)
                .with_committed_leader_epoch(committed.leader_epoch.unwrap_or(LeaderEpoch::NONE).0)
                .with_committed_metadata(Some(text(&committed.metadata)))
        };
        let topics = by_topic(offsets.keys(), entry, |name, entries| {
            OffsetCommitRequestTopic::default().with_name(name).with_partitions(entries)
        });
        let request =
            &OffsetCommitRequest::default().with_group_id(group_id(group)).with_topics(topics);
        let ask = |connection: Connection, _| async move {
            let mut replies = Vec::new();
            for topic in connection.send(request).await?.topics {
                for found in topic.partitions {
                    let key = TopicPartition::new(topic.name.as_str(), found.partition_index);
                    let checked = ClientError::check(
                        format_args!("group {group} on {key}"),
                        found.error_code,
                        None,
                    );
                    replies.push((key, checked));
                }
            }
            let outcomes =
                match_up(connection.address(), offsets.keys().cloned().collect(), Ok(replies));
            Ok(vec![(group.to_owned(), outcomes.into_iter().try_for_each(|(_, outcome)| outcome))])
        };
        self.fan_out([group.to_owned()], |_| 1, ask).await.all().map(drop)
    }
}

/// A request names few groups, since one can have offsets on thousands of partitions. An old
/// coordinator takes one group in each request, and gets as many requests at once as a connection
/// carries.
fn groups_per_request(connection: &Connection) -> usize {
    match connection.version_of::<OffsetFetchRequest>() {
        Ok(MANY_GROUPS_SINCE..) => 20,
        _ => 4,
    }
}

async fn fetch_offsets(
    connection: Connection,
    groups: Vec<String>,
) -> Replies<String, GroupOffsets> {
    let version = connection.version_up_to::<OffsetFetchRequest>(TOPIC_NAMES_UNTIL)?;
    let request = OffsetFetchRequest::default();
    let mut replies = Vec::new();
    if version >= MANY_GROUPS_SINCE {
        let entry = |group: &String| {
            OffsetFetchRequestGroup::default().with_group_id(group_id(group)).with_topics(None)
        };
        let request = request.with_groups(groups.iter().map(entry).collect());
        for reply in connection.send_at(&request, version).await?.groups {
            let group = reply.group_id.as_str();
            replies.push((group.to_owned(), read_offsets!(group, reply)));
        }
    } else {
        let ask = |group: &String| request.clone().with_group_id(group_id(group)).with_topics(None);
        let requests: Vec<_> = groups.iter().map(ask).collect();
        let asked: Vec<_> = requests.iter().map(|it| connection.send_at(it, version)).collect();
        for (group, reply) in groups.into_iter().zip(try_join_all(asked).await?) {
            let offsets = read_offsets!(&group, reply);
            replies.push((group, offsets));
        }
    }
    Ok(replies)
}

async fn fetch_pending(
    connection: Connection,
    groups: Vec<String>,
    partitions: &[TopicPartition],
) -> Replies<String, BTreeSet<TopicPartition>> {
    let version = connection.version_up_to::<OffsetFetchRequest>(TOPIC_NAMES_UNTIL)?;
    if version < REQUIRE_STABLE_SINCE || partitions.is_empty() {
        return Ok(groups.into_iter().map(|group| (group, Ok(BTreeSet::new()))).collect());
    }
    let request = OffsetFetchRequest::default().with_require_stable(true);
    let index = |key: &TopicPartition| key.partition;
    let mut replies = Vec::new();
    if version >= MANY_GROUPS_SINCE {
        let topics = by_topic(partitions, index, |name, indexes| {
            OffsetFetchRequestTopics::default().with_name(name).with_partition_indexes(indexes)
        });
        let entry = OffsetFetchRequestGroup::default().with_topics(Some(topics));
        for groups in groups.chunks((OFFSETS_PER_REQUEST / partitions.len()).max(1)) {
            let entries = groups.iter().map(|it| entry.clone().with_group_id(group_id(it)));
            let request = request.clone().with_groups(entries.collect());
            for reply in connection.send_at(&request, version).await?.groups {
                let group = reply.group_id.as_str();
                replies.push((group.to_owned(), read_pending!(group, reply)));
            }
        }
    } else {
        let topics = by_topic(partitions, index, |name, indexes| {
            OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(indexes)
        });
        let request = request.with_topics(Some(topics));
        let requests: Vec<_> =
            groups.iter().map(|group| request.clone().with_group_id(group_id(group))).collect();
        let asked: Vec<_> = requests.iter().map(|it| connection.send_at(it, version)).collect();
        for (group, reply) in groups.into_iter().zip(try_join_all(asked).await?) {
            let pending = read_pending!(&group, reply);
            replies.push((group, pending));
        }
    }
    Ok(replies)
}
