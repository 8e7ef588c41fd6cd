//! Groups under the classic protocol: all members join, their leader assigns, all fetch the result.
//!
//! Only finished rebalances are recorded. One in progress lives in memory, and after a restart its
//! members start it again from the last record.

mod join;
mod rebalance;
mod record;
mod sync;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use ferry_wire::{Timestamp, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::{JoinGroupResponse, SyncGroupResponse};

pub(super) use self::join::{Join, new_member_id};
pub(super) use self::sync::check_sync_protocol;
use super::caller::check_identity;
use super::embedded::{CONSUMER, Subscription};
use super::operation::{GroupOperation, Timer, millis};
use super::{Caller, GroupReply};
use crate::Ticket;

/// Legal transitions:
///
/// ```text
/// Empty               -> PreparingRebalance   a member joins
/// PreparingRebalance  -> CompletingRebalance  all have joined, or time is up
/// PreparingRebalance  -> Empty                nobody is left
/// CompletingRebalance -> Stable               the leader sends the assignment
/// CompletingRebalance -> PreparingRebalance   a member comes, goes or changes
/// Stable              -> PreparingRebalance   the same, or the leader joins again
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Empty,
    /// The first rebalance after `Empty` lingers, since members tend to start together.
    PreparingRebalance(Option<InitialDelay>),
    CompletingRebalance,
    Stable,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct InitialDelay {
    /// By how much the wait may still be extended.
    remaining: Duration,
    member_added: bool,
}

ferry_wire::wire_struct! {
    /// An assignor that a member can run, with what that assignor needs to know of the member.
    #[derive(Debug, Eq)]
    pub(super) struct Protocol {
        pub name: String,
        pub metadata: Bytes,
    }
}

#[derive(Debug, Default)]
pub(super) struct Member {
    pub instance_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub rebalance_timeout_ms: i32,
    pub session_timeout_ms: i32,
    /// The protocols that the member can run, in order of preference.
    pub protocols: Vec<Protocol>,
    pub assignment: Bytes,
    pub waiting: Waiting,
}

/// Where a member stands in the running rebalance.
#[derive(Debug, Default)]
pub(super) struct Waiting {
    join: Option<Ticket>,
    sync: Option<Ticket>,
    /// It has not been part of any generation yet.
    is_new: bool,
    /// It was told of this generation and has not asked for its assignment.
    owes_sync: bool,
}

impl Member {
    fn metadata_for(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|it| it.name == protocol).map(|it| &it.metadata)
    }

    fn keep_alive(&self, member_id: &str, operation: &mut GroupOperation<'_>) {
        operation.start(Timer::Session(member_id.to_owned()), millis(self.session_timeout_ms));
    }

    fn refuse_parked(
        &mut self,
        member_id: &str,
        error: ResponseError,
        operation: &mut GroupOperation<'_>,
    ) {
        if let Some(ticket) = self.waiting.join.take() {
            operation.reply(ticket, join_refusal(member_id, error));
        }
        if let Some(ticket) = self.waiting.sync.take() {
            operation.reply(ticket, sync_refusal(error));
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct ClassicGroup {
    state: State,
    /// When the last record was written.
    recorded_at: Timestamp,
    pub generation: i32,
    /// It is empty for a group that never had members.
    pub protocol_type: String,
    protocol: Option<String>,
    leader: Option<String>,
    pub members: BTreeMap<String, Member>,
    /// Ids handed out with MEMBER_ID_REQUIRED, whose owners have yet to come back with them.
    expected: BTreeSet<String>,
}

impl ClassicGroup {
    pub fn is_empty(&self) -> bool {
        self.state == State::Empty
    }

    pub fn is_of_consumers(&self) -> bool {
        self.protocol_type == CONSUMER
    }

    /// Returns whether members are on their way in or out.
    pub fn is_changing(&self) -> bool {
        !matches!(self.state, State::Empty | State::Stable) || !self.expected.is_empty()
    }

    pub fn empty_since(&self) -> Timestamp {
        if self.is_empty() { self.recorded_at } else { Timestamp::NONE }
    }

    /// Returns `None` if the members' subscriptions cannot be read.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        let mut topics = BTreeSet::new();
        for member in self.members.values() {
            topics.extend(self.topics_of(member)?);
        }
        Some(topics)
    }

    fn topics_of(&self, member: &Member) -> Option<BTreeSet<String>> {
        let metadata = self.metadata_of(member).filter(|_| self.is_of_consumers())?;
        Some(Subscription::decode_topics(metadata).ok()?.into_iter().collect())
    }

    /// Returns what the member sent for the group's protocol, or else for the one that it prefers.
    pub fn metadata_of<'a>(&self, member: &'a Member) -> Option<&'a Bytes> {
        let chosen = self.protocol.as_ref().and_then(|protocol| member.metadata_for(protocol));
        chosen.or(member.protocols.first().map(|protocol| &protocol.metadata))
    }

    /// Starts the timers of a group that was made from its record.
    pub fn resume(&mut self, operation: &mut GroupOperation<'_>) {
        for (member_id, member) in &self.members {
            member.keep_alive(member_id, operation);
        }
        if self.members.len() > operation.config.classic_max_size {
            self.rebalance("it is larger than group.max.size", operation);
        } else if self.was_just_downgraded() {
            self.rebalance("it went back to the classic protocol", operation);
        }
    }

    pub fn check_generation(&self, caller: &Caller) -> Result<&Member, ResponseError> {
        let member = self.check_member(&caller.member_id, caller.instance_id.as_deref())?;
        // Until they have rejoined, the members of a downgraded group go by their own epochs.
        // Refusing those would cost them their last commits.
        if caller.generation == self.generation
            || (self.was_just_downgraded() && (0..self.generation).contains(&caller.generation))
        {
            Ok(member)
        } else {
            Err(ResponseError::IllegalGeneration)
        }
    }

    /// A commit counts as a sign of life.
    pub fn accept_commit(
        &self,
        caller: &Caller,
        operation: &mut GroupOperation<'_>,
    ) -> Result<(), ResponseError> {
        let member = self.check_generation(caller)?;
        if self.state == State::CompletingRebalance {
            return Err(ResponseError::RebalanceInProgress);
        }
        member.keep_alive(&caller.member_id, operation);
        Ok(())
    }

    pub fn heartbeat(
        &self,
        caller: &Caller,
        operation: &mut GroupOperation<'_>,
    ) -> Result<(), ResponseError> {
        self.check_generation(caller)?.keep_alive(&caller.member_id, operation);
        match self.state {
            State::PreparingRebalance(_) => Err(ResponseError::RebalanceInProgress),
            _ => Ok(()),
        }
    }

    /// Sends every parked request away to try again, before the group changes protocol.
    pub fn interrupt(&mut self, operation: &mut GroupOperation<'_>) {
        for (member_id, member) in &mut self.members {
            member.refuse_parked(member_id, ResponseError::RebalanceInProgress, operation);
        }
        operation.cancel(Timer::Join);
        operation.cancel(Timer::Sync);
    }

    pub fn state_name(&self) -> &'static str {
        match self.state {
            State::Empty => "Empty",
            State::PreparingRebalance(_) => "PreparingRebalance",
            State::CompletingRebalance => "CompletingRebalance",
            State::Stable => "Stable",
        }
    }

    /// Subscriptions and assignments are in flux during a rebalance, and are left out then.
    pub fn describe(&self) -> DescribedGroup {
        let protocol = self.protocol.as_deref().filter(|_| self.state == State::Stable);
        let members = self.members.iter().map(|(member_id, member)| {
            let described = DescribedGroupMember::default()
                .with_member_id(text(member_id))
                .with_group_instance_id(member.instance_id.as_ref().map(text))
                .with_client_id(text(&member.client_id))
                .with_client_host(text(&member.client_host));
            match protocol.and_then(|protocol| member.metadata_for(protocol)) {
                Some(metadata) => described
                    .with_member_metadata(metadata.clone())
                    .with_member_assignment(member.assignment.clone()),
                None => described,
            }
        });
        DescribedGroup::default()
            .with_group_state(text(self.state_name()))
            .with_protocol_type(text(&self.protocol_type))
            .with_protocol_data(text(protocol.unwrap_or_default()))
            .with_members(members.collect())
    }

    /// Returns true until the first generation after the consumer protocol is formed.
    fn was_just_downgraded(&self) -> bool {
        self.leader.is_none() && !self.is_empty()
    }

    fn is_leader(&self, member_id: &str) -> bool {
        self.leader.as_deref() == Some(member_id)
    }

    fn static_member(&self, instance_id: &str) -> Option<&String> {
        let mut members = self.members.iter();
        members.find(|(_, it)| it.instance_id.as_deref() == Some(instance_id)).map(|(id, _)| id)
    }

    fn check_member(
        &self,
        member_id: &str,
        instance_id: Option<&str>,
    ) -> Result<&Member, ResponseError> {
        let member = self.members.get(member_id).map(|it| (it, it.instance_id.as_deref()));
        check_identity(member, instance_id, |id| self.static_member(id).is_some())
    }
}

pub(super) fn join_refusal(member_id: &str, error: ResponseError) -> GroupReply {
    let response = JoinGroupResponse::default().with_member_id(text(member_id));
    GroupReply::Join(response.with_error_code(error.code()))
}

pub(super) fn sync_refusal(error: ResponseError) -> GroupReply {
    GroupReply::Sync(SyncGroupResponse::default().with_error_code(error.code()))
}
