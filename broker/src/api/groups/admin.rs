//! ListGroups, DescribeGroups, ConsumerGroupDescribe and DeleteGroups.

use std::collections::HashSet;

use ferry_coordinator::group::GroupShard;
use ferry_mirror::forwarding::GroupCall;
use ferry_wire::security::Operation;
use ferry_wire::{ApiError, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DeleteGroupsRequest,
    DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse, GroupId,
    ListGroupsRequest, ListGroupsResponse,
};

use super::{code, each_group};
use crate::api::access::On;
use crate::api::{Context, Handler, outcome};

impl Handler for ListGroupsRequest {
    async fn handle(self, context: &Context) -> ListGroupsResponse {
        let shards = context.services.broker.groups.read_all(move |shard| shard.list(&self)).await;
        // A list with one shard missing would look complete.
        let error = match shards.into_iter().collect::<Result<Vec<_>, _>>() {
            Ok(groups) => {
                let mut groups = groups.concat();
                if !context.allows(Operation::Describe, On::Cluster) {
                    groups
                        .retain(|it| context.allows(Operation::Describe, On::Group(&it.group_id)));
                }
                return ListGroupsResponse::default().with_groups(groups);
            }
            Err(error) if error.kind == ResponseError::CoordinatorLoadInProgress => error.kind,
            Err(_) => ResponseError::CoordinatorNotAvailable,
        };
        ListGroupsResponse::default().with_error_code(error.code())
    }
}

impl Handler for DescribeGroupsRequest {
    async fn handle(self, context: &Context) -> DescribeGroupsResponse {
        let asked = self.include_authorized_operations;
        let groups = each_group(distinct(self.groups), |group_id| async move {
            let result = describe_classic(context, &group_id).await;
            let (code, message) = outcome(&result);
            let is_missing = code == ResponseError::GroupIdNotFound.code();
            let mut group = result.unwrap_or_default().with_group_id(group_id);
            if is_missing {
                group.group_state = text("Dead");
            }
            // Before version 6 a missing group is just a dead one.
            if context.version >= 6 {
                group.error_code = code;
                group.error_message = message;
            } else if !is_missing {
                group.error_code = code;
            }
            let operations =
                context.operations_if(asked && group.error_code == 0, On::Group(&group.group_id));
            group.with_authorized_operations(operations)
        });
        DescribeGroupsResponse::default().with_groups(groups.await)
    }
}

impl Handler for ConsumerGroupDescribeRequest {
    async fn handle(self, context: &Context) -> ConsumerGroupDescribeResponse {
        let asked = self.include_authorized_operations;
        let groups = each_group(distinct(self.group_ids), |group_id| async move {
            let result = describe(context, &group_id, GroupShard::describe_consumer).await;
            let result = result.and_then(|group| {
                let assignments =
                    group.members.iter().flat_map(|it| [&it.assignment, &it.target_assignment]);
                for topic in assignments.flat_map(|it| &it.topic_partitions) {
                    context.check_unnamed(Operation::Describe, &topic.topic_name)?;
                }
                Ok(group)
            });
            let (code, message) = outcome(&result);
            let operations = context.operations_if(asked && code == 0, On::Group(&group_id));
            (result.unwrap_or_default().with_group_id(group_id))
                .with_error_code(code)
                .with_error_message(message)
                .with_authorized_operations(operations)
        });
        ConsumerGroupDescribeResponse::default().with_groups(groups.await)
    }
}

impl Handler for DeleteGroupsRequest {
    async fn handle(self, context: &Context) -> DeleteGroupsResponse {
        let results = each_group(distinct(self.groups_names), |group_id| async move {
            let result = delete(context, &group_id).await;
            DeletableGroupResult::default().with_group_id(group_id).with_error_code(code(&result))
        });
        DeleteGroupsResponse::default().with_results(results.await)
    }
}

async fn delete(context: &Context, group_id: &GroupId) -> Result<(), ResponseError> {
    context.check(Operation::Delete, On::Group(group_id)).map_err(|denial| denial.kind)?;
    let relay = context.relay(group_id, GroupCall::Delete).await?;
    if let Some(relay) = &relay {
        relay.delete().await?;
    }
    // The copy of a relayed group's offsets goes too, if there is one yet.
    let deleted = context.decide(group_id.clone(), |shard, id, _| shard.delete(id)).await;
    if relay.is_some() { Ok(()) } else { deleted }
}

async fn describe_classic(
    context: &Context,
    group_id: &GroupId,
) -> Result<DescribedGroup, ApiError> {
    context.check(Operation::Describe, On::Group(group_id))?;
    let from_source = |kind| ApiError::new(kind, "The group's coordinator has not described it.");
    match context.relay(group_id, GroupCall::Read(&[])).await.map_err(from_source)? {
        Some(relay) => relay.describe().await.map_err(from_source),
        None => describe(context, group_id, GroupShard::describe_classic).await,
    }
}

async fn describe<T: PartialEq + Send + 'static>(
    context: &Context,
    group_id: &GroupId,
    describe: fn(&GroupShard, &str) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    context.check(Operation::Describe, On::Group(group_id))?;
    let id = group_id.clone();
    context.services.broker.groups.read(group_id, move |shard, _| describe(shard, &id)).await?
}

/// Keeps a small request from asking for one large answer many times over.
fn distinct(mut group_ids: Vec<GroupId>) -> Vec<GroupId> {
    let mut seen = HashSet::new();
    group_ids.retain(|id| seen.insert(id.clone()));
    group_ids
}
