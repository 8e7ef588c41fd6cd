//! JoinGroup, SyncGroup, Heartbeat, LeaveGroup and ConsumerGroupHeartbeat.

use ferry_coordinator::Decision;
use ferry_coordinator::group::{GroupReply, GroupShard};
use ferry_wire::clients::UseKind;
use ferry_wire::security::Operation;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, HeartbeatRequest,
    HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, LeaveGroupResponse,
    SyncGroupRequest, SyncGroupResponse,
};

use super::code;
use crate::api::access::On;
use crate::api::{Context, Handler, outcome};

impl Handler for JoinGroupRequest {
    async fn handle(self, context: &Context) -> JoinGroupResponse {
        context.note_use(UseKind::Group, &self.group_id);
        let (group_id, client) = (self.group_id.clone(), context.client());
        let refusal = JoinGroupResponse::default().with_member_id(self.member_id.clone());
        let groups = &context.services.broker.groups;
        let reply = groups
            .park(&group_id, move |shard, ticket, now| shard.join(&self, client, ticket, now));
        let mut response = match reply.await {
            Ok(GroupReply::Join(response)) => response,
            Ok(GroupReply::Sync(_)) => unreachable!("a join's ticket gets a join's reply"),
            Err(error) => refusal.with_error_code(error.code()),
        };
        // "No protocol" is null from version 7 on, and the empty string before.
        let name = response.protocol_name.take().unwrap_or_default();
        response.protocol_name = (context.version < 7 || response.error_code == 0).then_some(name);
        response
    }
}

impl Handler for SyncGroupRequest {
    async fn handle(self, context: &Context) -> SyncGroupResponse {
        let (group_id, groups) = (self.group_id.clone(), &context.services.broker.groups);
        let reply =
            groups.park(&group_id, move |shard, ticket, now| shard.sync(&self, ticket, now));
        let error = match reply.await.map_err(|error| error.kind) {
            Ok(GroupReply::Sync(response)) => return response,
            Ok(GroupReply::Join(_)) => unreachable!("a sync's ticket gets a sync's reply"),
            // Clients do not expect that error here, and a load loses the rebalance anyway.
            Err(ResponseError::CoordinatorLoadInProgress) => ResponseError::RebalanceInProgress,
            Err(error) => error,
        };
        SyncGroupResponse::default().with_error_code(error.code())
    }
}

impl Handler for HeartbeatRequest {
    async fn handle(self, context: &Context) -> HeartbeatResponse {
        context.note_use(UseKind::Group, &self.group_id);
        let group_id = self.group_id.clone();
        let result = (context.services.broker.groups)
            .consult(&group_id, move |shard, now| Decision::new(shard.heartbeat(&self, now)));
        match result.await.map_err(|error| error.kind).flatten() {
            // Sessions start anew once the group is loaded, so the member need do nothing.
            Err(ResponseError::CoordinatorLoadInProgress) => HeartbeatResponse::default(),
            result => HeartbeatResponse::default().with_error_code(code(&result)),
        }
    }
}

impl Handler for LeaveGroupRequest {
    async fn handle(self, context: &Context) -> LeaveGroupResponse {
        let is_batched = context.version >= 3;
        let members = if is_batched {
            self.members
        } else {
            vec![MemberIdentity::default().with_member_id(self.member_id)]
        };
        let result =
            context.decide(self.group_id, move |shard, id, now| shard.leave(id, &members, now));
        let response = LeaveGroupResponse::default();
        match result.await {
            Ok(members) if is_batched => response.with_members(members),
            Ok(members) => response.with_error_code(members.first().map_or(0, |it| it.error_code)),
            Err(error) => response.with_error_code(error.code()),
        }
    }
}

impl Handler for ConsumerGroupHeartbeatRequest {
    async fn handle(self, context: &Context) -> ConsumerGroupHeartbeatResponse {
        context.note_use(UseKind::Group, &self.group_id);
        let (group_id, client) = (self.group_id.clone(), context.client());
        let (groups, joins_or_leaves) = (&context.services.broker.groups, self.member_epoch <= 0);
        let heartbeat =
            move |shard: &mut GroupShard, now| shard.consumer_heartbeat(&self, client, now).into();
        let result = if joins_or_leaves {
            groups.decide(&group_id, heartbeat).await.flatten()
        } else {
            groups.consult(&group_id, heartbeat).await.flatten()
        };
        let (code, message) = outcome(&result);
        let mut response = result.unwrap_or_default();
        if let Some(assignment) = &mut response.assignment {
            // A pattern may match topics that this member must not know of.
            let image = context.services.metadata.image();
            assignment.topic_partitions.retain(|assigned| {
                let topic = image.topic_by_id(ferry_wire::TopicId(assigned.topic_id));
                topic
                    .is_none_or(|topic| context.allows(Operation::Describe, On::Topic(&topic.name)))
            });
        }
        response.with_error_code(code).with_error_message(message)
    }
}
