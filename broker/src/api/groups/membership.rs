//! JoinGroup, SyncGroup, Heartbeat, LeaveGroup and ConsumerGroupHeartbeat.

use ferry_coordinator::Decision;
use ferry_coordinator::group::{Caller, GroupReply, GroupShard, subscribed_topics};
use ferry_mirror::forwarding::GroupCall;
use ferry_wire::ApiError;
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
        let refusal = JoinGroupResponse::default().with_member_id(self.member_id.clone());
        let joined = join(self, context).await;
        let mut response = joined.unwrap_or_else(|error| refusal.with_error_code(error.code()));
        // "No protocol" is null from version 7 on, and the empty string before.
        let name = response.protocol_name.take().unwrap_or_default();
        response.protocol_name = (context.version < 7 || response.error_code == 0).then_some(name);
        response
    }
}

async fn join(
    request: JoinGroupRequest,
    context: &Context,
) -> Result<JoinGroupResponse, ResponseError> {
    let metadata = request.protocols.first().map(|protocol| &protocol.metadata[..]);
    let topics = subscribed_topics(&request.protocol_type, metadata.unwrap_or_default());
    if let Some(relay) = context.relay(&request.group_id, GroupCall::Join(&topics)).await? {
        return relay.join(&request, context.version, &topics).await;
    }
    let (group_id, client) = (request.group_id.clone(), context.client());
    let join = move |shard: &mut GroupShard, ticket, now| shard.join(&request, client, ticket, now);
    match context.services.broker.groups.park(&group_id, join).await.map_err(|error| error.kind)? {
        GroupReply::Join(response) => Ok(response),
        GroupReply::Sync(_) => unreachable!("a join's ticket gets a join's reply"),
    }
}

impl Handler for SyncGroupRequest {
    async fn handle(self, context: &Context) -> SyncGroupResponse {
        let error = match sync(self, context).await {
            Ok(response) => return response,
            // Clients do not expect that error here, and a load loses the rebalance anyway.
            Err(ResponseError::CoordinatorLoadInProgress) => ResponseError::RebalanceInProgress,
            Err(error) => error,
        };
        SyncGroupResponse::default().with_error_code(error.code())
    }
}

async fn sync(
    request: SyncGroupRequest,
    context: &Context,
) -> Result<SyncGroupResponse, ResponseError> {
    if let Some(relay) = context.relay(&request.group_id, GroupCall::Member).await? {
        return relay.sync(&request).await;
    }
    let group_id = request.group_id.clone();
    let sync = move |shard: &mut GroupShard, ticket, now| shard.sync(&request, ticket, now);
    match context.services.broker.groups.park(&group_id, sync).await.map_err(|error| error.kind)? {
        GroupReply::Sync(response) => Ok(response),
        GroupReply::Join(_) => unreachable!("a sync's ticket gets a sync's reply"),
    }
}

impl Handler for HeartbeatRequest {
    async fn handle(self, context: &Context) -> HeartbeatResponse {
        context.note_use(UseKind::Group, &self.group_id);
        match heartbeat(self, context).await {
            // Sessions start anew once the group is loaded, so the member need do nothing.
            Err(ResponseError::CoordinatorLoadInProgress) => HeartbeatResponse::default(),
            result => HeartbeatResponse::default().with_error_code(code(&result)),
        }
    }
}

async fn heartbeat(request: HeartbeatRequest, context: &Context) -> Result<(), ResponseError> {
    if let Some(relay) = context.relay(&request.group_id, GroupCall::Heartbeat).await? {
        let instance_id = request.group_instance_id.as_ref();
        let member = Caller::new(&request.member_id, instance_id, request.generation_id);
        return relay.heartbeat(&member).await;
    }
    let group_id = request.group_id.clone();
    let beat = move |shard: &mut GroupShard, now| Decision::new(shard.heartbeat(&request, now));
    context.services.broker.groups.consult(&group_id, beat).await.map_err(|error| error.kind)?
}

impl Handler for LeaveGroupRequest {
    async fn handle(self, context: &Context) -> LeaveGroupResponse {
        let is_batched = context.version >= 3;
        let members = if is_batched {
            self.members
        } else {
            vec![MemberIdentity::default().with_member_id(self.member_id)]
        };
        let result = async {
            if let Some(relay) = context.relay(&self.group_id, GroupCall::Member).await? {
                return relay.leave(&members).await;
            }
            context
                .decide(self.group_id, move |shard, id, now| shard.leave(id, &members, now))
                .await
        };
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
        if let Err(refusal) = refuse_if_relayed(&self, context).await {
            let (code, message) = outcome::<()>(&Err(refusal));
            let response = ConsumerGroupHeartbeatResponse::default();
            return response.with_error_code(code).with_error_message(message);
        }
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

/// A member under the consumer protocol would split a group that lives on a mirror's source.
async fn refuse_if_relayed(
    request: &ConsumerGroupHeartbeatRequest,
    context: &Context,
) -> Result<(), ApiError> {
    if request.member_epoch != 0 {
        return Ok(());
    }
    let topics = request.subscribed_topic_names.iter().flatten();
    let topics = Vec::from_iter(topics.map(|name| name.to_string()));
    match context.relay(&request.group_id, GroupCall::Read(&topics)).await {
        Ok(None) => Ok(()),
        Ok(Some(_)) => Err(ApiError::new(
            ResponseError::UnsupportedVersion,
            "The group lives on a mirror's source until the switch. Set group.protocol=classic.",
        )),
        Err(kind) => Err(ApiError::new(kind, "It is not known where the group lives.")),
    }
}
