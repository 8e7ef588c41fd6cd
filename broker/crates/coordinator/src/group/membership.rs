//! The requests by which members come, stay and go, each sent on to the group's protocol.

use ferry_wire::{ApiError, Now};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, HeartbeatRequest,
    JoinGroupRequest, SyncGroupRequest,
};

use super::classic::{Join, join_refusal, sync_refusal};
use super::consumer::{ConsumerGroup, Heartbeat};
use super::{
    Caller, Client, GroupShard, Membership, check_joinable_id, error_code, group_not_found,
};
use crate::{Decision, Ticket};

impl GroupShard {
    /// Answers JoinGroup. The ticket gets a [`GroupReply::Join`](super::GroupReply::Join), now or later.
    pub fn join(
        &mut self,
        request: &JoinGroupRequest,
        client: Client,
        ticket: Ticket,
        now: Now,
    ) -> Decision<Self> {
        let group_id = &**request.group_id;
        let mut operation = self.context.operation(group_id, now);
        let outcome = Join::new(request, client, ticket, operation.config).and_then(|join| {
            let has_use_for_id = self.groups.get(group_id).is_some_and(|group| {
!matches!(&group.membership, Membership::Consumer(group) if group.is_empty())
});
            if !join.member_id.is_empty() && !has_use_for_id {
                return Err(ResponseError::UnknownMemberId);
            }
            let membership = &mut self.groups.entry(group_id.to_owned()).or_default().membership;
            if matches!(membership, Membership::Consumer(group) if group.is_empty()) {
                // The new group has to exist before its predecessor's tombstones are replayed.
                operation.write(std::mem::take(membership).tombstones(group_id));
            }
            match membership {
                Membership::Classic(group) => group.join(join, &mut operation),
                Membership::Consumer(group) => group.join_classic(join, &mut operation),
            }
        });
        match outcome {
            Ok(()) => {}
            Err(error @ ResponseError::GroupMaxSizeReached) => {
                operation.reply(ticket, join_refusal("", error));
            }
            Err(error) => operation.reply(ticket, join_refusal(&request.member_id, error)),
        }
        operation.finish(())
    }

    /// Answers SyncGroup. The ticket gets a [`GroupReply::Sync`](super::GroupReply::Sync), now or later.
    pub fn sync(&mut self, request: &SyncGroupRequest, ticket: Ticket, now: Now) -> Decision<Self> {
        let instance_id = request.group_instance_id.as_ref();
        let caller = Caller::new(&request.member_id, instance_id, request.generation_id);
        let mut operation = self.context.operation(&request.group_id, now);
        let outcome = check_joinable_id(operation.group_id).and_then(|()| {
            match self.groups.get_mut(operation.group_id).map(|group| &mut group.membership) {
                Some(Membership::Classic(group)) => {
                    group.sync(&caller, request, ticket, &mut operation)
                }
                Some(Membership::Consumer(group)) => {
                    group.sync_classic(&caller, request, ticket, &mut operation)
                }
                None => Err(ResponseError::UnknownMemberId),
            }
        });
        if let Err(error) = outcome {
            operation.reply(ticket, sync_refusal(error));
        }
        operation.finish(())
    }

    /// Answers the classic protocol's Heartbeat, which never writes.
    pub fn heartbeat(&mut self, request: &HeartbeatRequest, now: Now) -> Result<(), ResponseError> {
        check_joinable_id(&request.group_id)?;
        let instance_id = request.group_instance_id.as_ref();
        let caller = Caller::new(&request.member_id, instance_id, request.generation_id);
        let mut operation = self.context.operation(&request.group_id, now);
        match self.groups.get(operation.group_id).map(|group| &group.membership) {
            Some(Membership::Classic(group)) => group.heartbeat(&caller, &mut operation),
            Some(Membership::Consumer(group)) => group.heartbeat_classic(&caller, &mut operation),
            None => Err(ResponseError::UnknownMemberId),
        }
    }

    /// Answers LeaveGroup.
    pub fn leave(
        &mut self,
        group_id: &str,
        members: &[MemberIdentity],
        now: Now,
    ) -> Result<Decision<Self, Vec<MemberResponse>>, ResponseError> {
        check_joinable_id(group_id)?;
        let leavers: Vec<_> =
            members.iter().map(|it| (&*it.member_id, it.group_instance_id.as_deref())).collect();
        let mut operation = self.context.operation(group_id, now);
        let outcomes = match self.groups.get_mut(group_id).map(|group| &mut group.membership) {
            Some(Membership::Classic(group)) => group.leave(&leavers, &mut operation),
            Some(Membership::Consumer(group)) => group.leave_classic(&leavers, &mut operation),
            None => vec![Err(ResponseError::UnknownMemberId); members.len()],
        };
        let responses = members.iter().zip(outcomes).map(|(member, outcome)| {
            MemberResponse::default()
                .with_member_id(member.member_id.clone())
                .with_group_instance_id(member.group_instance_id.clone())
                .with_error_code(error_code(&outcome))
        });
        Ok(operation.finish(responses.collect()))
    }

    /// Answers ConsumerGroupHeartbeat, the consumer protocol's one request. Unless the member joins
    /// or leaves, the shard stays sound if the decision's records are dropped.
    pub fn consumer_heartbeat(
        &mut self,
        request: &ConsumerGroupHeartbeatRequest,
        client: Client,
        now: Now,
    ) -> Result<Decision<Self, ConsumerGroupHeartbeatResponse>, ApiError> {
        let topics_version = self.context.topics_version;
        let mut operation = self.context.operation(&request.group_id, now);
        let heartbeat = Heartbeat::new(request, client, &mut operation)?;
        let group_id = operation.group_id;
        let Some(group) = self.groups.get_mut(group_id) else {
            if !heartbeat.is_join() {
                return Err(group_not_found(group_id));
            }
            let (draft, response) =
                ConsumerGroup::default().heartbeat(heartbeat, true, &mut operation)?;
            operation.write(draft.records_since(None, group_id));
            return Ok(operation.finish(response));
        };
        let response = match &mut group.membership {
            Membership::Consumer(current) => {
                let topics_changed = group.topics_checked != topics_version;
                let stays = !heartbeat.is_leave();
                let (draft, response) =
                    current.heartbeat(heartbeat, topics_changed, &mut operation)?;
                current.change_to(&draft, &mut operation);
                // Records may be dropped, and then the topics must be checked again.
                if stays && !operation.has_written() {
                    group.topics_checked = topics_version;
                }
                response
            }
            Membership::Classic(classic) if heartbeat.is_join() => {
                let upgraded = ConsumerGroup::upgraded_from(classic, &operation)?;
                let (draft, response) = upgraded.heartbeat(heartbeat, true, &mut operation)?;
                classic.interrupt(&mut operation);
                draft.resume(&mut operation);
                operation.write(group.membership.tombstones(group_id));
                operation.write(draft.records_since(None, group_id));
                response
            }
            Membership::Classic(_) => return Err(super::admin::wrong_type(group_id, "consumer")),
        };
        Ok(operation.finish(response))
    }
}
