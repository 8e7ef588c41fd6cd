//! ListGroups, DescribeGroups, ConsumerGroupDescribe and DeleteGroups.

use std::collections::HashSet;

use ferry_coordinator::Decision;
use ferry_coordinator::group::GroupShard;
use ferry_wire::{ApiError, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DeleteGroupsRequest,
    DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse, GroupId,
    ListGroupsRequest, ListGroupsResponse,
};

use super::{code, each_group};
use crate::api::cluster::operations_if;
use crate::api::{Context, Handler, outcome};

/// With no authorizer everyone may Read, Delete, Describe, DescribeConfigs and AlterConfigs.
const ALL_GROUP_OPERATIONS: i32 = 0b1101_0100_1000;

impl Handler for ListGroupsRequest {
    async fn handle(self, context: &Context) -> ListGroupsResponse {
        let shards = context.node.groups().read_all(move |shard| shard.list(&self)).await;
        // A list with one shard missing would look complete.
        let error = match shards.into_iter().collect::<Result<Vec<_>, _>>() {
            Ok(groups) => return ListGroupsResponse::default().with_groups(groups.concat()),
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
            let result = describe(context, &group_id, GroupShard::describe_classic).await;
            let (code, message) = outcome(&result);
            let is_missing = code == ResponseError::GroupIdNotFound.code();
            let mut group = result.unwrap_or_default().with_group_id(group_id);
            if is_missing {
                group.group_state = text("Dead");
            }
            // Before version 6 a missing group is just a dead one.
            if context.version >= 6 {
                (group.error_code, group.error_message) = (code, message);
            } else if !is_missing {
                group.error_code = code;
            }
            let operations = operations_if(asked && group.error_code == 0, ALL_GROUP_OPERATIONS);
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
            let (code, message) = outcome(&result);
            (result.unwrap_or_default().with_group_id(group_id))
                .with_error_code(code)
                .with_error_message(message)
                .with_authorized_operations(operations_if(asked && code == 0, ALL_GROUP_OPERATIONS))
        });
        ConsumerGroupDescribeResponse::default().with_groups(groups.await)
    }
}

impl Handler for DeleteGroupsRequest {
    async fn handle(self, context: &Context) -> DeleteGroupsResponse {
        let results = each_group(distinct(self.groups_names), |group_id| async move {
            let result = context.decide(group_id.clone(), |shard, id, _| shard.delete(id)).await;
            DeletableGroupResult::default().with_group_id(group_id).with_error_code(code(&result))
        });
        DeleteGroupsResponse::default().with_results(results.await)
    }
}

async fn describe<T: Send + 'static>(
    context: &Context,
    group_id: &GroupId,
    describe: fn(&GroupShard, &str) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    let id = group_id.clone();
    context
        .node
        .groups()
        .decide(group_id, move |shard, _| Decision::new(describe(shard, &id)))
        .await?
}

/// Keeps a small request from asking for one large answer many times over.
fn distinct(mut group_ids: Vec<GroupId>) -> Vec<GroupId> {
    let mut seen = HashSet::new();
    group_ids.retain(|id| seen.insert(id.clone()));
    group_ids
}
