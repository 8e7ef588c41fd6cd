//! Kafka's `GroupMetadataValue`: a classic group at the end of a rebalance.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferry_wire::{Timestamp, WireError};

use super::{ClassicGroup, Member, Protocol, State, Waiting};
use crate::Record;
use crate::group::embedded::CONSUMER;
use crate::group::key::{GroupKey, value_reader, value_writer};
use crate::group::operation::GroupOperation;

impl ClassicGroup {
    /// The record of a group that comes from the consumer protocol with these members.
    /// It names no leader, which makes [`resume`](Self::resume) rebalance, after a restart too.
    pub fn record_of_downgrade(
        generation: i32,
        members: BTreeMap<String, Member>,
        operation: &GroupOperation<'_>,
    ) -> Record {
        let protocol_type = CONSUMER.to_owned();
        let mut group = Self { generation, protocol_type, members, ..Self::default() };
        group.protocol = group.elect_protocol();
        group.record(operation)
    }

    pub fn stable(
        protocol_type: String,
        protocol: String,
        generation: i32,
        leader: String,
        members: BTreeMap<String, Member>,
    ) -> Self {
        let (protocol, leader, state) = (Some(protocol), Some(leader), State::Stable);
        Self { state, generation, protocol_type, protocol, leader, members, ..Self::default() }
    }

    /// Records a group that has formed on another cluster, and starts its members' sessions.
    pub fn adopt(&self, operation: &mut GroupOperation<'_>) {
        operation.write([self.record(operation)]);
        for (member_id, member) in &self.members {
            member.keep_alive(member_id, operation);
        }
    }

    pub(super) fn record(&self, operation: &GroupOperation<'_>) -> Record {
        self.record_with(|_, member| member.assignment.clone(), operation)
    }

    pub(super) fn record_with(
        &self,
        assignment: impl Fn(&str, &Member) -> Bytes,
        operation: &GroupOperation<'_>,
    ) -> Record {
        let value = value_writer(3, false)
            .put(&self.protocol_type)
            .put(&self.generation)
            .put(&self.protocol)
            .put(&self.leader)
            .put(&operation.now.wall)
            .array(&self.members, |out, (member_id, member)| {
                out.put(member_id)
                    .put(&member.instance_id)
                    .put(&member.client_id)
                    .put(&member.client_host)
                    .put(&member.rebalance_timeout_ms)
                    .put(&member.session_timeout_ms)
                    .put(&self.metadata_of(member).cloned().unwrap_or_default())
                    .put(&assignment(member_id, member));
            })
            .take();
        GroupKey::Classic.record(operation.group_id, value)
    }

    /// Makes the group `Stable` or `Empty`. Members keep what a record has no room for: the
    /// protocols that lost the vote, and what they are waiting for.
    pub fn replay(&mut self, value: &[u8]) -> Result<(), WireError> {
        let (version, mut input) = value_reader(value, 4, 4)?;
        self.protocol_type = input.get()?;
        self.generation = input.get()?;
        self.protocol = input.get()?;
        self.leader = input.get()?;
        self.recorded_at = input.get_if(version >= 2, Timestamp::NONE)?;
        let members = input.array(|input| {
            let member_id: String = input.get()?;
            let instance_id = input.get_if(version >= 3, None)?;
            let (client_id, client_host) = (input.get()?, input.get()?);
            let rebalance_timeout_ms = input.get_if(version >= 1, -1)?;
            let session_timeout_ms = input.get()?;
            let (metadata, assignment) = (input.get()?, input.get()?);
            input.skip_tags()?;
            let name = self.protocol.clone().unwrap_or_default();
            let (protocols, waiting) = match self.members.remove(&member_id) {
                Some(known) if known.metadata_for(&name) == Some(&metadata) => {
                    (known.protocols, known.waiting)
                }
                _ => (vec![Protocol { name, metadata }], Waiting::default()),
            };
            let member = Member {
                instance_id,
                client_id,
                client_host,
                rebalance_timeout_ms: match rebalance_timeout_ms {
                    -1 => session_timeout_ms,
                    given => given,
                },
                session_timeout_ms,
                protocols,
                assignment,
                waiting,
            };
            Ok((member_id, member))
        })?;
        self.members = members.into_iter().collect();
        self.state = if self.members.is_empty() { State::Empty } else { State::Stable };
        Ok(())
    }
}
