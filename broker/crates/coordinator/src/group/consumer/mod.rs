//! Groups under the consumer protocol of KIP-848: the broker assigns, and moves each member toward
//! its share, heartbeat by heartbeat, without stopping the others.
//!
//! A decision edits a *draft*, a cheap copy of the group, and writes the difference as records.
//! The group itself changes only when those are replayed.

mod assignors;
mod classic_members;
mod describe;
mod heartbeat;
mod migration;
mod partitions;
mod reconcile;
mod records;
pub(super) mod subscriptions;

use std::sync::Arc;

use imbl::OrdMap;
use kafka_protocol::ResponseError;

pub(super) use self::heartbeat::Heartbeat;
use self::partitions::Partitions;
use self::records::{Current, Member, MemberState, Resolved};
use super::caller::check_identity;
use super::operation::{GroupOperation, Timer, millis};
use super::{Caller, Commit, PartitionOffset, Topics};

/// The epoch of a static member that has left and keeps its partitions for its return.
const AWAY_EPOCH: i32 = -2;

/// A table has one entry per record, so that a change to one is a change to the other.
type Table<T> = OrdMap<String, Arc<T>>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct ConsumerGroup {
    /// The group epoch. It rises whenever the assignment has to be computed again.
    epoch: i32,
    /// A hash of the subscribed topics' ids and sizes.
    metadata_hash: i64,
    /// The epoch that `targets` were computed for.
    target_epoch: i32,
    members: Table<Member>,
    /// What each member should hold in the end.
    targets: Table<Partitions>,
    /// What each member holds now.
    current: Table<Current>,
    /// The topics that each subscribed pattern matches.
    regexes: Table<Resolved>,
}

impl ConsumerGroup {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Starts the timers of a group that was made from records.
    pub fn resume(&self, operation: &mut GroupOperation<'_>) {
        for (member_id, member) in &self.members {
            member.keep_alive(member_id, operation);
            if !self.current_of(member_id).revoking.0.is_empty() {
                member.expect_progress(member_id, operation);
            }
        }
    }

    pub fn time_out(&self, timer: Timer, operation: &mut GroupOperation<'_>) {
        let (member_id, what) = match timer {
            Timer::Session(member_id) => (member_id, "session"),
            Timer::Rebalance(member_id) => (member_id, "rebalance"),
            _ => return,
        };
        if self.members.contains_key(&member_id) {
            tracing::info!(
                group = operation.group_id,
                "removing {member_id}, whose {what} timed out"
            );
            let mut draft = self.clone();
            draft.expel(&[member_id], operation);
            self.change_to(&draft, operation);
        }
    }

    /// Writes what turns this group into `draft`.
    pub fn change_to(&self, draft: &Self, operation: &mut GroupOperation<'_>) {
        if draft.should_downgrade(operation.config) {
            operation.write(self.tombstones(operation.group_id));
            draft.downgrade(operation);
        } else {
            operation.write(draft.records_since(Some(self), operation.group_id));
        }
    }

    pub fn check_commit(&self, commit: &Commit, topics: &Topics) -> Result<(), ResponseError> {
        let Caller { member_id, generation: epoch, .. } = &commit.committer;
        let member = self.members.get(member_id).ok_or(ResponseError::UnknownMemberId)?;
        let transactional = commit.transaction.is_some();
        if !transactional && !commit.knows_member_epochs() && member.classic.is_none() {
            return Err(ResponseError::UnsupportedVersion);
        }
        // A commit that crossed a rise of the epoch is good for what the member held all along.
        let current = self.current_of(member_id);
        let held_all_along = |PartitionOffset { partition, .. }: &PartitionOffset| {
            // A partition that does not exist is refused on its own.
            topics.id_for(partition).is_none_or(|topic| {
                current.held_since(&(topic, partition.partition)).is_some_and(|at| at <= *epoch)
            })
        };
        match self.check_epoch(member_id, *epoch) {
            Err(ResponseError::StaleMemberEpoch)
                if *epoch < current.epoch && commit.offsets.iter().all(held_all_along) =>
            {
                Ok(())
            }
            Err(_) if transactional => Err(ResponseError::IllegalGeneration),
            outcome => outcome,
        }
    }

    pub fn check_epoch(&self, member_id: &str, epoch: i32) -> Result<(), ResponseError> {
        let member = self.members.get(member_id).ok_or(ResponseError::UnknownMemberId)?;
        match member.classic {
            _ if epoch == self.current_of(member_id).epoch => Ok(()),
            Some(_) => Err(ResponseError::IllegalGeneration),
            None => Err(ResponseError::StaleMemberEpoch),
        }
    }

    fn current_of(&self, member_id: &str) -> Arc<Current> {
        self.current.get(member_id).cloned().unwrap_or_default()
    }

    fn target_of(&self, member_id: &str) -> Arc<Partitions> {
        self.targets.get(member_id).cloned().unwrap_or_default()
    }

    fn static_member(&self, instance_id: &str) -> Option<(&String, &Arc<Member>)> {
        self.members.iter().find(|(_, member)| member.instance_id.as_deref() == Some(instance_id))
    }

    fn check_member(
        &self,
        member_id: &str,
        instance_id: Option<&str>,
    ) -> Result<&Member, ResponseError> {
        let member = self.members.get(member_id).map(|it| (&**it, it.instance_id.as_deref()));
        check_identity(member, instance_id, |id| self.static_member(id).is_some())
    }

    /// Returns whether a newcomer fits. A static member that replaces itself needs no room.
    fn has_room_for(&self, member_id: &str, instance_id: Option<&str>, max_size: usize) -> bool {
        self.members.len() < max_size
            || self.members.contains_key(member_id)
            || instance_id.is_some_and(|id| self.static_member(id).is_some())
    }

    fn remove(&mut self, member_id: &str, operation: &mut GroupOperation<'_>) {
        self.members.remove(member_id);
        self.targets.remove(member_id);
        self.current.remove(member_id);
        operation.cancel(Timer::Session(member_id.to_owned()));
        operation.cancel(Timer::Rebalance(member_id.to_owned()));
    }

    /// Removes members for good. The next heartbeat shares out what they held.
    fn expel(&mut self, member_ids: &[String], operation: &mut GroupOperation<'_>) {
        for member_id in member_ids {
            self.remove(member_id, operation);
        }
        self.refresh_subscriptions(false, operation);
        self.bump_epoch();
    }

    /// Hands all that a static member had to its successor.
    fn replace_static_member(
        &mut self,
        old_id: &str,
        new_id: &str,
        operation: &mut GroupOperation<'_>,
    ) {
        if old_id != new_id && self.members.contains_key(new_id) {
            // Two members become one, and the other's share must be assigned again.
            self.bump_epoch();
        }
        let member = self.members.get(old_id).cloned().unwrap_or_default();
        let target = self.target_of(old_id);
        let current = Current { epoch: 0, previous_epoch: 0, ..(*self.current_of(old_id)).clone() };
        self.remove(old_id, operation);
        self.members.insert(new_id.to_owned(), member);
        self.targets.insert(new_id.to_owned(), target);
        self.current.insert(new_id.to_owned(), Arc::new(current));
    }

    fn bump_epoch(&mut self) {
        self.epoch = self.epoch.saturating_add(1);
    }

    /// Stores a member as its request describes it, and brings the targets up to date.
    fn update_member(
        &mut self,
        member_id: &str,
        member: Member,
        topics_changed: bool,
        operation: &mut GroupOperation<'_>,
    ) {
        let before = self.members.get(member_id).cloned();
        let resubscribed = before.as_ref().is_none_or(|before| {
            (&before.topics, &before.regex, &before.assignor)
                != (&member.topics, &member.regex, &member.assignor)
        });
        if before.as_deref() != Some(&member) {
            self.members.insert(member_id.to_owned(), Arc::new(member));
        }
        if resubscribed || topics_changed {
            let other_topics = self.refresh_subscriptions(topics_changed, operation);
            if resubscribed || other_topics {
                self.bump_epoch();
            }
        }
        if self.epoch > self.target_epoch {
            self.assign_targets(operation);
        }
    }
}

impl Member {
    fn keep_alive(&self, member_id: &str, operation: &mut GroupOperation<'_>) {
        let own = self.classic.as_ref().map(|classic| millis(classic.session_timeout_ms));
        let timeout =
            own.unwrap_or_else(|| operation.config.session_timeout_of(operation.group_id));
        operation.start(Timer::Session(member_id.to_owned()), timeout);
    }

    /// Gives the member its rebalance time-out to take the next step, unless that already runs.
    fn expect_progress(&self, member_id: &str, operation: &mut GroupOperation<'_>) {
        let timer = Timer::Rebalance(member_id.to_owned());
        if !operation.is_running(timer.clone()) {
            operation.start(timer, millis(self.rebalance_timeout_ms));
        }
    }
}
