//! Takes over a group from another cluster, as a coordinator does from the one before it.

use std::collections::BTreeSet;

use bytes::Bytes;
use ferry_wire::{Now, Timestamp};

use super::classic::{ClassicGroup, Member, Protocol};
use super::key::GroupKey;
use super::{GroupShard, Membership, PartitionOffset};
use crate::Decision;

/// A classic group that is `Stable` or `Empty`.
#[derive(Debug, Clone, Default)]
pub struct ImportedGroup {
    pub protocol_type: String,
    pub protocol: String,
    pub generation: i32,
    /// The members, with the leader first.
    pub members: Vec<ImportedMember>,
    pub offsets: Vec<PartitionOffset>,
}

#[derive(Debug, Clone, Default)]
pub struct ImportedMember {
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    pub metadata: Bytes,
    pub assignment: Bytes,
}

impl GroupShard {
    /// Returns whether the group has members here, or has committed here. A commit from before the
    /// time that `copied_since` gives for its topic does not count.
    pub fn is_in_use(&self, group_id: &str, copied_since: impl Fn(&str) -> Timestamp) -> bool {
        self.groups.get(group_id).is_some_and(|group| {
            !group.membership.is_empty() || group.offsets.has_own_commit(copied_since)
        })
    }

    /// Returns each group that is in use, with the topics that it subscribes to or has offsets on.
    pub fn groups_in_use(
        &self,
        copied_since: impl Fn(&str) -> Timestamp,
    ) -> Vec<(String, BTreeSet<String>)> {
        let in_use = self.groups.iter().filter(|(id, _)| self.is_in_use(id, &copied_since));
        let with_topics = in_use.map(|(id, group)| {
            let mut topics = group.subscribed_topics().unwrap_or_default();
            topics.extend(group.offsets.topics().map(str::to_owned));
            (id.to_string(), topics)
        });
        with_topics.collect()
    }

    /// Replaces the group's members and offsets. The members go on with no rebalance.
    pub fn import(&mut self, group_id: &str, imported: ImportedGroup, now: Now) -> Decision<Self> {
        let ImportedGroup { protocol_type, protocol, generation, members, offsets } = imported;
        let mut records = self.replace_offsets(group_id, offsets, now);
        let Some(leader) = members.first().map(|member| member.id.clone()) else {
            return Decision::default().with_records(records);
        };
        if let Some(former @ Membership::Consumer(_)) = self.membership_mut(group_id) {
            records.extend(former.tombstones(group_id));
        }
        let members = members.into_iter().map(|it| {
            let member = Member {
                instance_id: it.instance_id,
                client_id: it.client_id,
                client_host: it.client_host,
                rebalance_timeout_ms: it.rebalance_timeout_ms,
                session_timeout_ms: it.session_timeout_ms,
                protocols: vec![Protocol { name: protocol.clone(), metadata: it.metadata }],
                assignment: it.assignment,
                ..Member::default()
            };
            (it.id, member)
        });
        let members = members.collect();
        let mut operation = self.context.operation(group_id, now);
        operation.write(records);
        let group = ClassicGroup::stable(protocol_type, protocol, generation, leader, members);
        group.adopt(&mut operation);
        operation.finish(())
    }

    /// Removes the members of an import that was called off. Its offsets stay, as a mirror's.
    pub fn forget_imported_members(&self, group_id: &str) -> Decision<Self> {
        let has_members = self.groups.get(group_id).is_some_and(
            |group| matches!(&group.membership, Membership::Classic(it) if !it.is_empty()),
        );
        Decision::default().with_records(has_members.then(|| GroupKey::Classic.tombstone(group_id)))
    }
}
