//! Serving classic clients inside a consumer-protocol group, as during a rolling upgrade.
//!
//! JoinGroup does the work of a heartbeat, SyncGroup hands over the result, and Heartbeat asks for
//! another join whenever there is a step to take.

use std::collections::BTreeSet;

use bytes::Bytes;
use ferry_wire::text;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupResponse, SyncGroupRequest, SyncGroupResponse};

use super::records::Classic;
use super::{ConsumerGroup, Member, MemberState, Partitions};
use crate::Ticket;
use crate::group::classic::{Join, check_sync_protocol, join_refusal, new_member_id};
use crate::group::embedded::{Assignment, CONSUMER, Subscription};
use crate::group::operation::{GroupOperation, Timer, millis};
use crate::group::{Caller, GroupReply, Topics};

impl ConsumerGroup {
    /// Replies to the join's ticket at once, unless it returns an error.
    pub fn join_classic(
        &self,
        join: Join,
        operation: &mut GroupOperation<'_>,
    ) -> Result<(), ResponseError> {
        let instance_id = join.instance_id.as_deref();
        if !self.has_room_for(&join.member_id, instance_id, operation.config.consumer_max_size) {
            return Err(ResponseError::GroupMaxSizeReached);
        }
        let (protocol, subscription) =
            self.read_subscription(&join).ok_or(ResponseError::InconsistentGroupProtocol)?;
        let is_first_attempt = join.member_id.is_empty();
        let member_id =
            if is_first_attempt { new_member_id(&join, operation) } else { join.member_id.clone() };
        if join.must_fetch_id_first() {
            operation.reply(join.ticket, join_refusal(&member_id, ResponseError::MemberIdRequired));
            operation.start(Timer::Session(member_id), millis(join.session_timeout_ms));
            return Ok(());
        }
        // Members, and ids just handed out, have a session. One that was thrown out has to hear
        // of it, or it would go on reading partitions that are now another's.
        if !is_first_attempt
            && instance_id.is_none()
            && !operation.is_running(Timer::Session(member_id.clone()))
        {
            return Err(ResponseError::UnknownMemberId);
        }
        let mut draft = self.clone();
        if let Some(instance) = instance_id {
            if !is_first_attempt {
                self.check_member(&member_id, instance_id)?;
            } else if let Some((old_id, _)) = self.static_member(instance) {
                draft.replace_static_member(old_id, &member_id, operation);
            }
        }
        let member = Member {
            instance_id: join.instance_id,
            client_id: join.client.id,
            client_host: join.client.host,
            rebalance_timeout_ms: join.rebalance_timeout_ms,
            classic: Some(Classic {
                session_timeout_ms: join.session_timeout_ms,
                protocols: join.protocols,
            }),
            ..Member::subscribing(&subscription)
        };
        member.keep_alive(&member_id, operation);
        operation.cancel(Timer::Rebalance(member_id.clone()));
        member.expect_progress(&member_id, operation);
        draft.update_member(&member_id, member, true, operation);
        draft.reconcile(
            &member_id,
            Some(&Partitions::from_names(&subscription.owned, operation.topics)),
        );
        let response = JoinGroupResponse::default()
            .with_generation_id(draft.current_of(&member_id).epoch)
            .with_member_id(text(member_id))
            .with_protocol_type(Some(text(CONSUMER)))
            .with_protocol_name(Some(text(protocol)));
        operation.reply(join.ticket, GroupReply::Join(response));
        self.change_to(&draft, operation);
        Ok(())
    }

    /// The joiner's favourite protocol and its subscription, if it could also share a classic
    /// group with the other classic members.
    fn read_subscription(&self, join: &Join) -> Option<(String, Subscription)> {
        let all_support = |name: &String| {
            let mut others = self.members.values().filter_map(|member| member.classic.as_ref());
            others.all(|other| other.protocols.iter().any(|protocol| protocol.name == *name))
        };
        let fits = join.protocol_type == CONSUMER
            && join.protocols.iter().any(|protocol| all_support(&protocol.name));
        let favourite = join.protocols.first().filter(|_| fits)?;
        Some((favourite.name.clone(), Subscription::decode(&favourite.metadata).ok()?))
    }

    pub fn sync_classic(
        &self,
        caller: &Caller,
        request: &SyncGroupRequest,
        ticket: Ticket,
        operation: &mut GroupOperation<'_>,
    ) -> Result<(), ResponseError> {
        let member_id = &caller.member_id;
        let (member, classic) = self.check_classic_caller(caller)?;
        // This comes before the protocol is checked, since the member may have been told the
        // classic group's.
        let current = self.current_of(member_id);
        if current.epoch < self.epoch && current.state != MemberState::UnrevokedPartitions {
            member.expect_progress(member_id, operation);
            return Err(ResponseError::RebalanceInProgress);
        }
        check_sync_protocol(request, CONSUMER, classic.protocols.first().map(|it| &*it.name))?;
        operation.cancel(Timer::Rebalance(member_id.clone()));
        member.keep_alive(member_id, operation);
        let response = SyncGroupResponse::default()
            .with_protocol_type(request.protocol_type.clone())
            .with_protocol_name(request.protocol_name.clone())
            .with_assignment(classic.encode(&current.assigned, operation.topics));
        operation.reply(ticket, GroupReply::Sync(response));
        Ok(())
    }

    pub fn heartbeat_classic(
        &self,
        caller: &Caller,
        operation: &mut GroupOperation<'_>,
    ) -> Result<(), ResponseError> {
        let member_id = &caller.member_id;
        let (member, _) = self.check_classic_caller(caller)?;
        member.keep_alive(member_id, operation);
        let current = self.current_of(member_id);
        let has_step_to_take = match current.state {
            _ if current.epoch < self.epoch => true,
            MemberState::Stable => false,
            MemberState::UnrevokedPartitions => true,
            MemberState::UnreleasedPartitions => {
                self.held_by_others(member_id, &self.target_of(member_id).0).is_empty()
            }
        };
        if has_step_to_take {
            member.expect_progress(member_id, operation);
            return Err(ResponseError::RebalanceInProgress);
        }
        Ok(())
    }

    /// Answers LeaveGroup, which is also how an administrator removes members of either kind.
    pub fn leave_classic(
        &self,
        leavers: &[(&str, Option<&str>)],
        operation: &mut GroupOperation<'_>,
    ) -> Vec<Result<(), ResponseError>> {
        let mut leaving = Vec::new();
        let outcomes = leavers.iter().map(|&(member_id, instance_id)| {
            let member_id = match instance_id.filter(|_| member_id.is_empty()) {
                Some(id) => self.static_member(id).ok_or(ResponseError::UnknownMemberId)?.0,
                None => self.check_member(member_id, instance_id).map(|_| member_id)?,
            };
            leaving.push(member_id.to_owned());
            Ok(())
        });
        let outcomes = outcomes.collect();
        if !leaving.is_empty() {
            let mut draft = self.clone();
            draft.expel(&leaving, operation);
            self.change_to(&draft, operation);
        }
        outcomes
    }

    fn check_classic_caller(&self, caller: &Caller) -> Result<(&Member, &Classic), ResponseError> {
        let member = self.check_member(&caller.member_id, caller.instance_id.as_deref())?;
        let classic = member.classic.as_ref().ok_or(ResponseError::UnknownMemberId)?;
        self.check_epoch(&caller.member_id, caller.generation)?;
        Ok((member, classic))
    }
}

impl Member {
    pub(super) fn subscribing(subscription: &Subscription) -> Self {
        let topics: BTreeSet<_> = subscription.topics.iter().cloned().collect();
        let rack_id = subscription.rack.clone().filter(|rack| !rack.is_empty());
        Self { topics: topics.into_iter().collect(), rack_id, ..Self::default() }
    }
}

impl Classic {
    /// Encodes an assignment at the version of the member's own subscription.
    pub(super) fn encode(&self, assigned: &Partitions, topics: &Topics) -> Bytes {
        let subscription = self.protocols.first().map(|it| Subscription::decode(&it.metadata));
        let version = subscription.and_then(Result::ok).map_or(0, |it| it.version);
        Assignment::encode(version, &assigned.with_names(topics))
    }
}
