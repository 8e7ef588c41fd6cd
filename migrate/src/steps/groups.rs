//! `sync_groups`, which `stop_mirror` does too, and `move_groups`.

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_wire::mirror::{GroupSync, OffsetOutcome};
use ferry_wire::{Offset, TopicPartition};

use super::wait::Watch;
use crate::clusters::Migration;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Entry, Journal, Outcome, Position, Positions, commits_since, position};
use crate::judge::progress::still_committing;
use crate::playbook::{Names, Playbook};
use crate::words::{self, count, some_of};

/// Consumers that assign their own partitions show only by their commits.
const SECOND_LOOK_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Synced {
    groups: usize,
    positions: usize,
    /// It names each group that was skipped or clamped.
    pub warnings: Vec<String>,
    /// It names each group that could not be synced at all.
    pub errors: Vec<Finding>,
}

pub async fn sync_groups(migration: &Migration<'_>) -> Result<Outcome> {
    let synced = sync(migration).await?;
    if !synced.errors.is_empty() {
        return Err(Failure::unfinished("not every group could be synced")
            .findings(synced.errors)
            .passing(true));
    }
    let positions = count(synced.positions, "position");
    let groups = count(synced.groups, "group");
    Ok(Outcome::new(format!("synced {positions} of {groups}")).warnings(synced.warnings))
}

/// Waits until the groups have left the source and the destination has their very positions.
pub async fn move_groups(
    migration: &Migration<'_>,
    journal: &mut Journal,
    only: Option<&Names>,
    timeout: Duration,
) -> Result<Outcome> {
    let Playbook { groups, topics, .. } = migration.playbook;
    let is_chosen = |it: &str| groups.matches(it) && only.is_none_or(|only| only.matches(it));
    let on_source = async || {
        let mut positions = migration.source.positions(groups, topics).await?;
        positions.retain(|group, _| is_chosen(group));
        Ok::<Positions, Failure>(positions)
    };
    let mut watch = Watch::new(migration, timeout).naming_clients();
    loop {
        let progress = watch.progress().await?;
        let before = on_source().await?;
        if before.is_empty() {
            return Err(Failure::found("no chosen group has a position in these topics")
                .remedy("Correct `groups`, or remove the step."));
        }
        let synced = sync(migration).await?;
        tokio::time::sleep(SECOND_LOOK_AFTER).await;
        let readers = migration.source.readers_of(&progress.topics()).await?;
        let readers = readers.iter().filter(|it| is_chosen(&it.group));
        let mut obstacles: Vec<_> = readers.map(|it| it.finding(&migration.source)).collect();

        let now = on_source().await?;
        let copied = migration.destination.positions(groups, topics).await?;
        obstacles.extend(still_committing(&before, &now));
        // A position that retention has passed resumes at the oldest record on either side.
        let unequal = commits_since(&copied, &now).filter(|(_, partition, at)| {
            progress.source.get(partition).is_some_and(|it| *at >= it.start)
        });
        let unequal = Vec::from_iter(unequal);
        if obstacles.is_empty() {
            let returned = &journal.history().cutover().returned_groups;
            migration.destination.commit(&left_behind(&unequal, returned, &copied)).await?;
        }
        obstacles.extend(unequal.into_iter().map(|(group, partition, offset)| {
            Finding::at(partition, offset, "the destination does not have this position")
                .in_group(group)
        }));
        if obstacles.is_empty() {
            let moved = format!("{} ({})", count(now.len(), "group"), some_of(now.keys()));
            journal.record(Entry::GroupsMoved(now))?;
            return Ok(Outcome::new(format!("{moved} can now consume on the destination")));
        }
        if !watch.pause(&progress, &obstacles).await {
            synced.warnings.iter().for_each(|warning| migration.reporter.warn(warning));
            let waited = words::duration(timeout);
            return Err(Failure::found(format!(
                "still not safe to move the groups after {waited}"
            ))
            .findings(watch.named(obstacles).await)
            .remedy("Stop their consumers on both sides, and let the copy catch up."));
        }
    }
}

/// Returns those of the source's positions whose copy is still as a rollback left it. The mirror
/// does not replace these, because they were committed on the destination.
fn left_behind(
    unequal: &[(&str, &TopicPartition, Offset)],
    returned: &Positions,
    copied: &Positions,
) -> Positions {
    let mut found = Positions::new();
    for &(group, partition, offset) in unequal {
        let then = position(returned, group, partition);
        if then.is_some() && then == position(copied, group, partition) {
            found
                .entry(group.to_owned())
                .or_default()
                .0
                .insert(partition.clone(), Position(offset));
        }
    }
    found
}

pub(super) async fn sync(migration: &Migration<'_>) -> Result<Synced> {
    let client = migration.destination.patient();
    let groups = client.sync_mirror_groups(&migration.playbook.name, None).await;
    let mut synced = Synced::default();
    for GroupSync { group, status, offsets } in
        groups.map_err(|error| migration.destination.failure(error))?
    {
        if let Err(error) = status.result() {
            synced.errors.push(Finding::of_group(&group, format!("was not synced: {error}")));
            continue;
        }
        let mut by_outcome = BTreeMap::<_, Vec<_>>::new();
        for offset in offsets.iter().filter(|o| migration.playbook.topics.matches(&o.topic)) {
            let partition = TopicPartition::new(offset.topic.as_str(), offset.partition);
            by_outcome.entry(offset.outcome).or_default().push(partition);
        }
        by_outcome
            .iter()
            .for_each(|(outcome, partitions)| synced.add(&group, *outcome, partitions));
    }
    Ok(synced)
}

impl Synced {
    fn add(&mut self, group: &str, outcome: OffsetOutcome, partitions: &[TopicPartition]) {
        let what = match outcome {
            OffsetOutcome::Synced => {
                self.groups += 1;
                self.positions += partitions.len();
                return;
            }
            OffsetOutcome::ClampedToStart => "was clamped up to the oldest record left",
            OffsetOutcome::ClampedToEnd => "was clamped down to the end of the copy",
            OffsetOutcome::GroupActive => "was skipped, since it has members on the destination",
            OffsetOutcome::CommittedOnDestination => {
                "was skipped, since it has committed on the destination"
            }
            OffsetOutcome::PartitionNotReady | OffsetOutcome::Unknown => {
                let what =
                    format!("was not synced: the copy is not ready ({})", some_of(partitions));
                return self.errors.push(Finding::of_group(group, what));
            }
        };
        self.warnings.push(format!("group {group} {what} ({})", some_of(partitions)));
    }
}
