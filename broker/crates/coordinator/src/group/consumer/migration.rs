//! Changing a group's protocol while its members keep consuming.

use std::sync::Arc;
use std::time::Duration;

use ferry_wire::ApiError;
use kafka_protocol::ResponseError;

use super::records::Classic;
use super::{ConsumerGroup, Current, Member, MemberState, Partitions};
use crate::group::GroupConfig;
use crate::group::classic::{self, ClassicGroup};
use crate::group::embedded::{Assignment, Subscription};
use crate::group::operation::{GroupOperation, Timer};

impl ConsumerGroup {
    /// Makes a group of the same members with the same partitions, the generation serving as
    /// everyone's epoch.
    pub fn upgraded_from(
        classic: &ClassicGroup,
        operation: &GroupOperation<'_>,
    ) -> Result<Self, ApiError> {
        if classic.is_empty() {
            return Ok(Self::default());
        }
        let refusal = |why: &str| {
            let message = format!(
                "Group {} has members that use the classic protocol, and cannot change to the \
                 consumer protocol because {why}. Stop them first, or set group.protocol=classic.",
                operation.group_id
            );
            ApiError::new(ResponseError::GroupIdNotFound, message)
        };
        if !operation.config.migration_policy.upgrade {
            return Err(refusal("group.consumer.migration.policy forbids it"));
        } else if !classic.is_of_consumers() {
            return Err(refusal("they are not consumers"));
        } else if classic.members.len() > operation.config.consumer_max_size {
            return Err(refusal("it is larger than group.consumer.max.size"));
        }
        let epoch = classic.generation;
        let mut group = Self { epoch, target_epoch: epoch, ..Self::default() };
        let mut claims = Vec::new();
        for (member_id, old) in &classic.members {
            let subscription = classic.metadata_of(old).map(|bytes| Subscription::decode(bytes));
            let (Some(Ok(subscription)), Ok(assignment)) =
                (subscription, Assignment::decode(&old.assignment))
            else {
                return Err(refusal("their subscriptions or assignments cannot be read"));
            };
            if assignment.has_user_data {
                return Err(refusal("they use a custom assignor"));
            }
            let member = Member {
                instance_id: old.instance_id.clone(),
                client_id: old.client_id.clone(),
                client_host: old.client_host.clone(),
                rebalance_timeout_ms: old.rebalance_timeout_ms,
                classic: Some(Classic {
                    session_timeout_ms: old.session_timeout_ms,
                    protocols: old.protocols.clone(),
                }),
                ..Member::subscribing(&subscription)
            };
            let assigned = Partitions::from_names(&assignment.partitions, operation.topics);
            group.members.insert(member_id.clone(), Arc::new(member));
            group.targets.insert(member_id.clone(), Arc::new(assigned.clone()));
            let current = Current { epoch, previous_epoch: epoch, assigned, ..Current::default() };
            group.current.insert(member_id.clone(), Arc::new(current));
            claims.push((member_id, Partitions::from_names(&subscription.owned, operation.topics)));
        }
        for (member_id, owned) in claims {
            group.await_revocation(member_id, &owned);
        }
        Ok(group)
    }

    /// A cooperative member may not have heard yet that the last assignment took partitions from
    /// it. They must not go to another before it joins again without them.
    fn await_revocation(&mut self, member_id: &str, owned: &Partitions) {
        let before = (*self.current_of(member_id)).clone();
        let taken = &owned.0 - &before.assigned.0;
        let revoking = Partitions(&taken - &self.held_by_others(member_id, &taken));
        if !revoking.0.is_empty() {
            let after = Current { state: MemberState::UnrevokedPartitions, revoking, ..before };
            self.current.insert(member_id.to_owned(), Arc::new(after));
        }
    }

    pub(super) fn should_downgrade(&self, config: &GroupConfig) -> bool {
        config.migration_policy.downgrade
            && (1..=config.classic_max_size).contains(&self.members.len())
            && self.members.values().all(|member| member.classic.is_some())
    }

    /// Writes the classic group that takes this one's place.
    pub(super) fn downgrade(&self, operation: &mut GroupOperation<'_>) {
        let members = self.members.iter().filter_map(|(member_id, member)| {
            let classic = member.classic.as_ref()?;
            // The member keeps what it may still be reading, in case the group is upgraded again
            // before it rejoins.
            let current = self.current_of(member_id);
            let held = Partitions(&current.assigned.0 | &current.revoking.0);
            let member = classic::Member {
                instance_id: member.instance_id.clone(),
                client_id: member.client_id.clone(),
                client_host: member.client_host.clone(),
                rebalance_timeout_ms: member.rebalance_timeout_ms,
                session_timeout_ms: classic.session_timeout_ms,
                protocols: classic.protocols.clone(),
                assignment: classic.encode(&held, operation.topics),
                ..classic::Member::default()
            };
            Some((member_id.clone(), member))
        });
        let record = ClassicGroup::record_of_downgrade(self.epoch, members.collect(), operation);
        operation.write([record]);
        for member_id in self.members.keys() {
            operation.cancel(Timer::Rebalance(member_id.clone()));
        }
        operation.start(Timer::Downgraded, Duration::ZERO);
    }
}
