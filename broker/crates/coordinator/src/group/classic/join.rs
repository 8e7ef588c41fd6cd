//! JoinGroup.

use std::time::Duration;

use bytes::Bytes;
use ferry_wire::text;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};

use super::{ClassicGroup, Member, Protocol, State, Waiting, join_refusal};
use crate::Ticket;
use crate::group::key::MAX_NAME_BYTES;
use crate::group::operation::{GroupOperation, Timer, millis};
use crate::group::{Client, GroupConfig, GroupReply, check_joinable_id};

/// How long a member may wait for its first generation. Its client may be long gone by then.
const NEW_MEMBER_TIMEOUT: Duration = Duration::from_mins(5);
/// One group may have handed out this many ids without seeing them used.
const MAX_EXPECTED_MEMBERS: usize = 100_000;
/// This keeps a generated member id short enough for a record.
const MAX_ID_PREFIX_BYTES: usize = 1024;

/// A JoinGroup request, checked and copied out of its frame.
#[derive(Debug)]
pub(in crate::group) struct Join {
    pub ticket: Ticket,
    pub client: Client,
    /// It is empty at a member's first attempt.
    pub member_id: String,
    pub instance_id: Option<String>,
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    pub protocol_type: String,
    /// The protocols that the member can run. There is at least one.
    pub protocols: Vec<Protocol>,
}

impl Join {
    pub fn new(
        request: &JoinGroupRequest,
        client: Client,
        ticket: Ticket,
        config: &GroupConfig,
    ) -> Result<Self, ResponseError> {
        check_joinable_id(&request.group_id)?;
        let session_timeout_ms = request.session_timeout_ms;
        if !config.classic_session_timeouts.contains(&millis(session_timeout_ms)) {
            return Err(ResponseError::InvalidSessionTimeout);
        }
        if request.protocol_type.is_empty() || request.protocols.is_empty() {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        let mut names = (request.protocols.iter().map(|protocol| &protocol.name))
            .chain([&request.protocol_type, &request.member_id])
            .chain(&request.group_instance_id);
        if names.any(|name| name.len() > MAX_NAME_BYTES) {
            return Err(ResponseError::InvalidRequest);
        }
        let protocols = request.protocols.iter().map(|protocol| Protocol {
            name: protocol.name.to_string(),
            metadata: Bytes::copy_from_slice(&protocol.metadata),
        });
        Ok(Self {
            ticket,
            client,
            member_id: request.member_id.to_string(),
            instance_id: request.group_instance_id.as_ref().map(ToString::to_string),
            session_timeout_ms,
            rebalance_timeout_ms: match request.rebalance_timeout_ms {
                -1 => session_timeout_ms,
                given => given,
            },
            protocol_type: request.protocol_type.to_string(),
            protocols: protocols.collect(),
        })
    }

    /// Such a client learns its id before it is parked, so that a retry adds no second member.
    pub fn must_fetch_id_first(&self) -> bool {
        self.member_id.is_empty() && self.instance_id.is_none() && self.client.version >= 4
    }
}

pub(in crate::group) fn new_member_id(join: &Join, operation: &mut GroupOperation<'_>) -> String {
    let prefix = join.instance_id.as_ref().unwrap_or(&join.client.id);
    format!("{}-{}", &prefix[..prefix.floor_char_boundary(MAX_ID_PREFIX_BYTES)], operation.new_id())
}

impl ClassicGroup {
    /// Replies to the join's ticket, now or later, unless it returns an error.
    pub fn join(
        &mut self,
        join: Join,
        operation: &mut GroupOperation<'_>,
    ) -> Result<(), ResponseError> {
        if !self.has_room_for(&join.member_id, operation.config.classic_max_size) {
            if self.remove(&join.member_id, operation) {
                self.rebalance("it is larger than group.max.size", operation);
            }
            return Err(ResponseError::GroupMaxSizeReached);
        }
        if !self.can_work_with(&join) {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        if join.must_fetch_id_first() {
            return self.hand_out_id(&join, operation);
        }
        if join.member_id.is_empty() {
            let member_id = new_member_id(&join, operation);
            match join.instance_id.as_deref().and_then(|id| self.static_member(id)).cloned() {
                Some(old_id) => self.replace_static_member(&old_id, member_id, join, operation),
                None => self.add(member_id, join, operation),
            }
        } else if join.instance_id.is_none() && self.expected.remove(&join.member_id) {
            self.add(join.member_id.clone(), join, operation);
        } else {
            self.rejoin(join, operation)?;
        }
        Ok(())
    }

    fn has_room_for(&self, member_id: &str, max_size: usize) -> bool {
        let member = self.members.get(member_id);
        match self.state {
            _ if self.members.len() < max_size => true,
            // Counting only those who are back lets a group shrink to a lowered limit.
            State::PreparingRebalance(_) => {
                member.is_some_and(|member| member.waiting.join.is_some())
                    || self.members.values().filter(|it| it.waiting.join.is_some()).count()
                        < max_size
            }
            _ => member.is_some(),
        }
    }

    fn can_work_with(&self, join: &Join) -> bool {
        self.is_empty()
            || (self.protocol_type == join.protocol_type
                && join.protocols.iter().any(|protocol| self.all_support(&protocol.name)))
    }

    fn hand_out_id(
        &mut self,
        join: &Join,
        operation: &mut GroupOperation<'_>,
    ) -> Result<(), ResponseError> {
        if self.expected.len() >= MAX_EXPECTED_MEMBERS {
            return Err(ResponseError::CoordinatorLoadInProgress);
        }
        let member_id = new_member_id(join, operation);
        operation.reply(join.ticket, join_refusal(&member_id, ResponseError::MemberIdRequired));
        operation.start(Timer::Session(member_id.clone()), millis(join.session_timeout_ms));
        self.expected.insert(member_id);
        Ok(())
    }

    fn add(&mut self, member_id: String, join: Join, operation: &mut GroupOperation<'_>) {
        if let State::PreparingRebalance(Some(delay)) = &mut self.state {
            delay.member_added = true;
        }
        self.protocol_type.clone_from(&join.protocol_type);
        if self.is_empty() {
            self.leader = Some(member_id.clone());
        }
        let mut member = Member {
            instance_id: join.instance_id.clone(),
            waiting: Waiting { is_new: true, ..Waiting::default() },
            ..Member::default()
        };
        member.park(&member_id, join, operation);
        operation.start(Timer::Session(member_id.clone()), NEW_MEMBER_TIMEOUT);
        let reason = format!("{member_id} joined");
        self.members.insert(member_id, member);
        self.rebalance(&reason, operation);
    }

    fn rejoin(
        &mut self,
        join: Join,
        operation: &mut GroupOperation<'_>,
    ) -> Result<(), ResponseError> {
        let member_id = join.member_id.clone();
        let member = self.check_member(&member_id, join.instance_id.as_deref())?;
        // A follower with nothing new to say has only missed its answer. A leader that comes
        // back to a stable group has seen the topics change.
        let repeats = member.protocols == join.protocols
            && match self.state {
                State::CompletingRebalance => true,
                State::Stable => !self.is_leader(&member_id),
                State::Empty | State::PreparingRebalance(_) => false,
            };
        if repeats {
            operation.reply(join.ticket, GroupReply::Join(self.join_response(&member_id)));
        } else if let Some(member) = self.members.get_mut(&member_id) {
            member.park(&member_id, join, operation);
            self.rebalance(&format!("{member_id} joined again"), operation);
        }
        Ok(())
    }

    /// A restarted static member takes its earlier self's place, if possible without a rebalance.
    fn replace_static_member(
        &mut self,
        old_id: &str,
        new_id: String,
        join: Join,
        operation: &mut GroupOperation<'_>,
    ) {
        let Some(mut member) = self.members.remove(old_id) else { return };
        let (ticket, can_skip_assignment) = (join.ticket, join.client.version >= 9);
        let old_topics = self.topics_of(&member);
        member.refuse_parked(old_id, ResponseError::FencedInstanceId, operation);
        operation.cancel(Timer::Session(old_id.to_owned()));
        member.park(&new_id, join, operation);
        member.keep_alive(&new_id, operation);
        let same_topics = old_topics == self.topics_of(&member);
        let leads = self.is_leader(old_id);
        if leads {
            self.leader = Some(new_id.clone());
        }
        self.members.insert(new_id.clone(), member);
        if self.state != State::Stable || !same_topics || self.elect_protocol() != self.protocol {
            return self.rebalance(&format!("{new_id} replaced {old_id}"), operation);
        }
        let mut response = self.join_response(&new_id);
        if leads && can_skip_assignment {
            response.skip_assignment = true;
        } else if leads {
            // An older client would compute an assignment that nobody fetches, so it is not told.
            response.leader = text(old_id);
            response.members.clear();
        }
        self.members.entry(new_id).and_modify(|member| member.waiting.join = None);
        operation.write([self.record(operation)]);
        operation.reply(ticket, GroupReply::Join(response));
    }

    pub(super) fn join_response(&self, member_id: &str) -> JoinGroupResponse {
        let mut response = JoinGroupResponse::default()
            .with_generation_id(self.generation)
            .with_protocol_type(Some(text(&self.protocol_type)))
            .with_protocol_name(self.protocol.as_ref().map(text))
            .with_leader(text(self.leader.as_deref().unwrap_or_default()))
            .with_member_id(text(member_id));
        if self.is_leader(member_id) {
            response.members.extend(self.members.iter().map(|(member_id, member)| {
                JoinGroupResponseMember::default()
                    .with_member_id(text(member_id))
                    .with_group_instance_id(member.instance_id.as_ref().map(text))
                    .with_metadata(self.metadata_of(member).cloned().unwrap_or_default())
            }));
        }
        response
    }
}

impl Member {
    fn park(&mut self, member_id: &str, join: Join, operation: &mut GroupOperation<'_>) {
        self.refuse_parked(member_id, ResponseError::RebalanceInProgress, operation);
        self.waiting.join = Some(join.ticket);
        self.client_id = join.client.id;
        self.client_host = join.client.host;
        self.session_timeout_ms = join.session_timeout_ms;
        self.rebalance_timeout_ms = join.rebalance_timeout_ms;
        self.protocols = join.protocols;
    }
}
