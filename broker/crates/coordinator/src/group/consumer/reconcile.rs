//! Moving one member toward its target, so that no partition ever has two holders.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::partitions::{Partition, Partitions};
use super::{ConsumerGroup, Current, MemberState};

impl ConsumerGroup {
    /// Takes the next step, if there is one. `owned` is what the member says that it holds; if it
    /// does not say, it is taken to hold all that it was given.
    pub(super) fn reconcile(&mut self, member_id: &str, owned: Option<&Partitions>) {
        let before = self.current_of(member_id);
        let still_owns = |partitions: &BTreeSet<Partition>| {
            !partitions.is_empty() && owned.is_none_or(|owned| !owned.0.is_disjoint(partitions))
        };
        let epoch_if_revoking = match before.state {
            MemberState::Stable if before.epoch == self.target_epoch => return,
            MemberState::UnrevokedPartitions if still_owns(&before.revoking.0) => return,
            // A second revocation in a row gets an epoch of its own, to tell the two apart.
            MemberState::UnrevokedPartitions => before.epoch.saturating_add(1),
            MemberState::Stable | MemberState::UnreleasedPartitions => before.epoch,
        };
        let target = self.target_of(member_id);
        let mut assigned = &before.assigned.0 & &target.0;
        let surplus = &before.assigned.0 - &target.0;
        let (state, epoch, revoking) = if still_owns(&surplus) {
            (MemberState::UnrevokedPartitions, epoch_if_revoking, surplus)
        } else {
            let held = self.held_by_others(member_id, &(&target.0 - &assigned));
            assigned = &target.0 - &held;
            let state = if held.is_empty() {
                MemberState::Stable
            } else {
                MemberState::UnreleasedPartitions
            };
            (state, self.target_epoch, BTreeSet::new())
        };
        assert!(assigned.is_disjoint(&revoking), "a member cannot keep what it must give up");
        let since =
            |partition: &Partition| (*partition, before.held_since(partition).unwrap_or(epoch));
        let after = Current {
            assignment_epochs: assigned.union(&revoking).map(since).collect(),
            epoch,
            // It stays when the epoch does, for a member that has missed more than one answer.
            previous_epoch: if epoch == before.epoch {
                before.previous_epoch
            } else {
                before.epoch
            },
            state,
            assigned: Partitions(assigned),
            revoking: Partitions(revoking),
        };
        if after != *before {
            self.current.insert(member_id.to_owned(), Arc::new(after));
        }
    }

    /// Returns those of `wanted` that another member holds or has yet to give up.
    pub(super) fn held_by_others(
        &self,
        member_id: &str,
        wanted: &BTreeSet<Partition>,
    ) -> BTreeSet<Partition> {
        let others = self.current.iter().filter(|(other, _)| *other != member_id);
        let holdings = others.flat_map(|(_, current)| [&current.assigned.0, &current.revoking.0]);
        holdings.flat_map(|held| held.intersection(wanted)).copied().collect()
    }
}
