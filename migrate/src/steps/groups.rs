//! `sync_groups`, which `stop_mirror` does too.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::TopicPartition;
use ferry_wire::mirror::{GroupSync, OffsetOutcome};

use crate::failure::{Failure, Finding, Result};
use crate::journal::Outcome;
use crate::migration::Migration;
use crate::report::words::{count, some_of};

#[derive(Default)]
pub(super) struct Synced {
    groups: usize,
    positions: usize,
    /// Each group that was skipped or clamped.
    pub warnings: Vec<String>,
    /// Their names.
    pub explained: BTreeSet<String>,
    /// Each group that could not be synced at all.
    pub errors: Vec<Finding>,
}

pub async fn sync_step(migration: &Migration<'_>) -> Result<Outcome> {
    let synced = sync(migration).await?;
    if !synced.errors.is_empty() {
        return Err(Failure::unfinished("not every group could be synced")
            .findings(synced.errors)
            .passing(true));
    }
    let (positions, groups) = (count(synced.positions, "position"), count(synced.groups, "group"));
    Ok(Outcome::new(format!("synced {positions} of {groups}")).warnings(synced.warnings))
}

pub(super) async fn sync(migration: &Migration<'_>) -> Result<Synced> {
    let cluster = migration.destination.patient();
    let groups = cluster.sync_mirror_groups(&migration.playbook.name, None).await;
    let mut synced = Synced::default();
    for GroupSync { group, status, offsets } in
        groups.map_err(|error| migration.destination.failure(error))?
    {
        if let Err(error) = status.result() {
            synced.errors.push(Finding::of_group(&group, format!("was not synced: {error}")));
            continue;
        }
        let mut by_outcome = BTreeMap::<_, Vec<_>>::new();
        for offset in offsets.iter().filter(|o| migration.playbook.topics.names.matches(&o.topic)) {
            let place = TopicPartition::new(offset.topic.as_str(), offset.partition);
            by_outcome.entry(offset.outcome).or_default().push(place);
        }
        by_outcome.iter().for_each(|(outcome, places)| synced.add(&group, *outcome, places));
    }
    Ok(synced)
}

impl Synced {
    fn add(&mut self, group: &str, outcome: OffsetOutcome, places: &[TopicPartition]) {
        let what = match outcome {
            OffsetOutcome::Synced => {
                self.groups += 1;
                self.positions += places.len();
                return;
            }
            OffsetOutcome::ClampedToStart => "was clamped up to the oldest record left",
            OffsetOutcome::ClampedToEnd => "was clamped down to the end of the copy",
            OffsetOutcome::GroupActive => "was skipped, since it has members on the destination",
            OffsetOutcome::CommittedOnDestination => {
                "was skipped, since it has committed on the destination"
            }
            OffsetOutcome::PartitionNotReady | OffsetOutcome::Unknown => {
                let what = format!("was not synced: the copy is not ready ({})", some_of(places));
                return self.errors.push(Finding::of_group(group, what));
            }
        };
        self.explained.insert(group.to_owned());
        self.warnings.push(format!("group {group} {what} ({})", some_of(places)));
    }
}
