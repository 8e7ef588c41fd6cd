//! Removing offsets that are old, or whose topic is gone.

use std::collections::BTreeSet;

use ferry_wire::{Now, Timestamp, TopicId};

use super::{Stored, tombstones};
use crate::group::operation::{GroupOperation, Timer};
use crate::group::{Group, GroupShard, Membership, Topics};

impl Group {
    /// Returns `None` if the members may be reading anything.
    pub(in crate::group) fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        match &self.membership {
            Membership::Classic(group) => group.subscribed_topics(),
            Membership::Consumer(group) => {
                Some(group.subscribed_topics().into_iter().map(str::to_owned).collect())
            }
        }
    }

    /// Removes the offsets that have been out of use for the whole retention time, and then the
    /// group itself if nothing is left of it.
    pub(in crate::group) fn expire_offsets(
        &self,
        loaded_at: Timestamp,
        operation: &mut GroupOperation<'_>,
    ) {
        let empty_since = match &self.membership {
            Membership::Classic(group) if group.is_changing() => return,
            Membership::Classic(group) => group.empty_since(),
            Membership::Consumer(_) => Timestamp::NONE,
        };
        let Some(subscribed) = self.subscribed_topics() else { return };
        let has_expired = |stored: &Stored| {
            let value = &stored.value;
            // A mirror's confirmations are not recorded, so one may have come just before the load.
            let confirmed_at =
                if value.mirrored { stored.confirmed_at.max(loaded_at) } else { Timestamp::NONE };
            let last_use = value.committed_at.max(empty_since).max(confirmed_at);
            operation.now.wall
                >= value.expires_at.unwrap_or(last_use + operation.config.offsets_retention)
        };
        let expired = self.offsets.committed.iter().filter(|(partition, stored)| {
            !subscribed.contains(&*partition.topic)
                && has_expired(stored)
                && self.offsets.pending_for(partition).is_none()
        });
        let records = tombstones(operation.group_id, expired.map(|(partition, _)| partition));
        let all_gone =
            records.len() == self.offsets.committed.len() && self.offsets.pending.is_empty();
        if !records.is_empty() {
            tracing::info!(group = operation.group_id, count = records.len(), "offsets expired");
        }
        operation.write(records);
        if all_gone && self.membership.is_empty() {
            operation.write(self.membership.tombstones(operation.group_id));
        }
    }

    pub(in crate::group) fn remove_topic(
        &self,
        topic: &str,
        id: TopicId,
        operation: &mut GroupOperation<'_>,
    ) {
        let doomed = (self.offsets.all())
            .filter(|(partition, stored)| &*partition.topic == topic && stored.value.is_for(id));
        operation.write(tombstones(operation.group_id, doomed.map(|(partition, _)| partition)));
    }
}

impl GroupShard {
    /// Acts only on topics that were seen to go. One that is merely absent might be unknown to a
    /// broker whose metadata lags, and its offsets are left to expire.
    pub(in crate::group) fn schedule_removal_of_deleted_topics(
        &mut self,
        before: &Topics,
        now: Now,
    ) {
        for (group_id, group) in &self.groups {
            let mut previous = None;
            for topic in group.offsets.all().map(|(partition, _)| &partition.topic) {
                if previous.replace(topic) != Some(topic)
                    && let Some(known) = before.get(topic)
                    && self.context.topics.name_of(known.id).is_none()
                {
                    let timer = Timer::TopicDeleted(topic.clone(), known.id);
                    self.context.timers.set((group_id.clone(), timer), now.instant);
                }
            }
        }
    }
}
