//! SyncGroup.

use std::collections::HashMap;

use bytes::Bytes;
use ferry_wire::text;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::{ClassicGroup, State, sync_refusal};
use crate::Ticket;
use crate::group::operation::{GroupOperation, Timer};
use crate::group::{Caller, GroupReply};

impl ClassicGroup {
    /// Replies to the ticket, now or once the leader has assigned, unless it returns an error.
    pub fn sync(
        &mut self,
        caller: &Caller,
        request: &SyncGroupRequest,
        ticket: Ticket,
        operation: &mut GroupOperation<'_>,
    ) -> Result<(), ResponseError> {
        self.check_generation(caller)?;
        if self.was_just_downgraded() {
            return Err(ResponseError::RebalanceInProgress);
        }
        check_sync_protocol(request, &self.protocol_type, self.protocol.as_deref())?;
        if matches!(self.state, State::PreparingRebalance(_)) {
            return Err(ResponseError::RebalanceInProgress);
        }
        let success = SyncGroupResponse::default()
            .with_protocol_type(Some(text(&self.protocol_type)))
            .with_protocol_name(self.protocol.as_ref().map(text));
        let member = self.members.get_mut(&caller.member_id);
        let member = member.ok_or(ResponseError::UnknownMemberId)?;
        member.waiting.owes_sync = false;
        if self.state == State::Stable {
            member.keep_alive(&caller.member_id, operation);
            operation.reply(
                ticket,
                GroupReply::Sync(success.with_assignment(member.assignment.clone())),
            );
        } else {
            if let Some(earlier) = member.waiting.sync.replace(ticket) {
                operation.reply(earlier, sync_refusal(ResponseError::RebalanceInProgress));
            }
            if self.is_leader(&caller.member_id) {
                self.assign(request, &success, operation);
            }
        }
        if !self.members.values().any(|member| member.waiting.owes_sync) {
            operation.cancel(Timer::Sync);
        }
        Ok(())
    }

    /// Records the leader's assignment; replaying that makes the group stable.
    fn assign(
        &mut self,
        request: &SyncGroupRequest,
        success: &SyncGroupResponse,
        operation: &mut GroupOperation<'_>,
    ) {
        let assignments: HashMap<&str, &Bytes> =
            request.assignments.iter().map(|it| (&*it.member_id, &it.assignment)).collect();
        let assignment_of =
            |member_id: &str| assignments.get(member_id).copied().cloned().unwrap_or_default();
        operation.write([self.record_with(|member_id, _| assignment_of(member_id), operation)]);
        for (member_id, member) in &mut self.members {
            if let Some(ticket) = member.waiting.sync.take() {
                let response = success.clone().with_assignment(assignment_of(member_id));
                operation.reply(ticket, GroupReply::Sync(response));
                member.keep_alive(member_id, operation);
            }
        }
        let (generation, members) = (self.generation, self.members.len());
        tracing::info!(group = operation.group_id, generation, members, "the group is stable");
    }
}

/// Newer clients repeat what JoinGroup told them.
pub(in crate::group) fn check_sync_protocol(
    request: &SyncGroupRequest,
    protocol_type: &str,
    protocol: Option<&str>,
) -> Result<(), ResponseError> {
    let consistent = request.protocol_type.as_deref().is_none_or(|it| it == protocol_type)
        && request.protocol_name.as_deref().is_none_or(|it| Some(it) == protocol);
    if consistent { Ok(()) } else { Err(ResponseError::InconsistentGroupProtocol) }
}
