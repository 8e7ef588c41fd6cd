//! OffsetFetch.

use std::collections::HashSet;

use ferry_coordinator::group::FetchedOffset;
use ferry_mirror::forwarding::GroupCall;
use ferry_wire::security::Operation;
use ferry_wire::{Offset, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::OffsetFetchRequest;
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::offset_fetch_response::*;

use super::{code, each_group, topics_of};
use crate::api::access::On;
use crate::api::{Context, Handler, partitions_of};

impl Handler for OffsetFetchRequest {
    async fn handle(mut self, context: &Context) -> OffsetFetchResponse {
        let require_stable = self.require_stable;
        if context.version >= 8 {
            // Asking twice for all of a group's offsets gets them once.
            let mut whole = HashSet::new();
            self.groups.retain(|it| it.topics.is_some() || whole.insert(it.group_id.clone()));
            let groups = each_group(self.groups, |group| fetch(context, group, require_stable));
            return OffsetFetchResponse::default().with_groups(groups.await);
        }
        // Older versions ask about one group, in structs of other names.
        let topics = self.topics.map(|topics| {
            let topics = topics.into_iter().map(|it| {
                let topic = OffsetFetchRequestTopics::default().with_name(it.name);
                topic.with_partition_indexes(it.partition_indexes)
            });
            topics.collect()
        });
        let request =
            OffsetFetchRequestGroup::default().with_group_id(self.group_id).with_topics(topics);
        let group = fetch(context, request, require_stable).await;
        let topics = group.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.into_iter().map(|it| {
                OffsetFetchResponsePartition::default()
                    .with_partition_index(it.partition_index)
                    .with_committed_offset(it.committed_offset)
                    .with_committed_leader_epoch(it.committed_leader_epoch)
                    .with_metadata(it.metadata)
                    .with_error_code(it.error_code)
            });
            OffsetFetchResponseTopic::default()
                .with_name(topic.name)
                .with_partitions(partitions.collect())
        });
        OffsetFetchResponse::default()
            .with_error_code(group.error_code)
            .with_topics(topics.collect())
    }
}

async fn fetch(
    context: &Context,
    request: OffsetFetchRequestGroup,
    require_stable: bool,
) -> OffsetFetchResponseGroup {
    let OffsetFetchRequestGroup { group_id, member_id, member_epoch, mut topics, .. } = request;
    let allowed =
        context.check(Operation::Describe, On::Group(&group_id)).map_err(|denial| denial.kind);
    let is_denied = |it: &mut OffsetFetchRequestTopics| {
        allowed.is_ok() && context.check(Operation::Describe, On::Topic(&it.name)).is_err()
    };
    let denied: Vec<_> = topics
        .as_mut()
        .map(|topics| topics.extract_if(.., is_denied).collect())
        .unwrap_or_default();
    let wanted = topics.map(|topics| {
        let partitions = topics
            .iter()
            .flat_map(|it| partitions_of(&it.name, it.partition_indexes.iter().copied()));
        partitions.collect::<Vec<_>>()
    });
    // Version 1 has no place for an error but its partitions.
    let to_blame = wanted.as_ref().filter(|_| context.version < 2).cloned().unwrap_or_default();
    let (id, key) = (group_id.clone(), group_id.clone());
    let asked = wanted.clone();
    let local = context.services.broker.groups.read(&key, move |committed, latest| {
        let is_member = member_id.as_ref().is_some_and(|it| !it.is_empty()) || member_epoch >= 0;
        let member = is_member.then(|| (member_id.as_deref().unwrap_or_default(), member_epoch));
        let mut offsets = committed.fetch_offsets(&id, member, wanted.clone(), require_stable)?;
        if require_stable {
            // A transaction's offsets that are not yet replicated may still come to count.
            latest.mark_unstable(&id, &mut offsets);
        }
        Ok(offsets)
    });
    let result = async {
        allowed?;
        let topics = topics_of(asked.iter().flatten());
        match context.relay(&key, GroupCall::Read(&topics)).await? {
            Some(relay) => relay.fetch_offsets(asked.as_deref(), require_stable).await,
            None => local.await.map_err(|error| error.kind)?,
        }
    };
    let mut result = result.await;
    if let Ok(fetched) = &mut result {
        fetched.retain(|it| {
            context.allows(Operation::Describe, On::Topic(&it.committed.partition.topic))
        });
    }
    let error_code = code(&result);
    let fetched =
        result.unwrap_or_else(|_| to_blame.into_iter().map(FetchedOffset::none).collect());
    let by_topic =
        fetched.chunk_by(|a, b| a.committed.partition.topic == b.committed.partition.topic);
    let topics = by_topic.map(|offsets| {
        let partitions = offsets.iter().map(|FetchedOffset { committed, unstable }| {
            let unstable = unstable.then(|| ResponseError::UnstableOffsetCommit.code());
            OffsetFetchResponsePartitions::default()
                .with_partition_index(committed.partition.partition)
                .with_committed_offset(committed.offset.0)
                .with_committed_leader_epoch(committed.leader_epoch.0)
                .with_metadata(Some(text(&committed.metadata)))
                .with_error_code(unstable.unwrap_or(error_code))
        });
        let name = topic_name(&offsets[0].committed.partition.topic);
        OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions.collect())
    });
    let denied = denied.into_iter().filter(|_| error_code == 0).map(denied_topic);
    OffsetFetchResponseGroup::default()
        .with_group_id(group_id)
        .with_error_code(error_code)
        .with_topics(topics.chain(denied).collect())
}

fn denied_topic(asked: OffsetFetchRequestTopics) -> OffsetFetchResponseTopics {
    let partitions = asked.partition_indexes.iter().map(|index| {
        OffsetFetchResponsePartitions::default()
            .with_partition_index(*index)
            .with_committed_offset(Offset::NONE.0)
            .with_error_code(ResponseError::TopicAuthorizationFailed.code())
    });
    OffsetFetchResponseTopics::default().with_partitions(partitions.collect()).with_name(asked.name)
}
