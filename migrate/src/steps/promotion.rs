//! What must hold before `stop_mirror` makes the destination writable.

use std::time::Duration;

use ferry_metadata::names::OFFSETS_TOPIC;
use tokio::time::{Instant, sleep, sleep_until};

use super::wait::Watch;
use super::{evidence, groups, identity, settle};
use crate::clusters::{Migration, observe};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{ByPartition, Entry, Journal, Measured, Positions};
use crate::judge::progress::{self, MirrorProgress, still_committing};
use crate::judge::{self, Account, Facts, Occasion, is_accepted};
use crate::playbook::StopOptions;
use crate::words;

/// One look cannot tell an idle source from a slow writer that the mirror keeps up with.
const SECOND_LOOK_AFTER: Duration = Duration::from_secs(1);
/// Applications are waiting, so a finding that carrying over has not closed by then ends the step.
const CARRYING_TIME: Duration = Duration::from_secs(10);
/// A busy application's transaction ends within this. A longer one is waited for with the rest.
const TRANSACTION_TIME: Duration = Duration::from_secs(1);

/// Waits until nothing forbids a promotion, and returns the source as it then is.
pub(super) async fn await_safety(
    migration: &Migration<'_>,
    journal: &mut Journal,
    options: &StopOptions,
) -> Result<Measured> {
    let mut watch = Watch::new(migration, options.timeout).naming_clients();
    let mut stuck_since = None;
    loop {
        let mut progress = watch.progress().await?;
        let mut found = blockers(migration, &progress, options).await?;
        if found.is_empty() {
            let look = second_look(migration, journal, options, &progress).await?;
            // The logs go last, so that little can be written between this look and the stop.
            let earlier = std::mem::replace(&mut progress, watch.progress().await?);
            found = look.obstacles;
            found.extend(progress.written_since(&earlier.source));
            found.extend(blockers(migration, &progress, options).await?);
            let is_still = found.is_empty();
            found.extend(look.account.open());
            if found.is_empty() {
                evidence::remember(&look.account, journal)?;
                journal.record(Entry::Agreed(look.account.agreed))?;
                return Ok(Measured { partitions: progress.source, positions: look.positions });
            }
            let is_stuck = is_still && !look.account.may_pass;
            stuck_since = is_stuck.then(|| stuck_since.unwrap_or_else(Instant::now));
            let can_be_carried = |it: &Finding| it.code.is_some_and(settle::can_be_carried);
            let is_hopeless = stuck_since.is_some_and(|since| {
                since.elapsed() > CARRYING_TIME.min(options.timeout)
                    || !found.iter().any(can_be_carried)
            });
            if is_hopeless {
                look.account.require_closed("it is not safe to promote")?;
            }
        }
        migration.last_observation.forget();
        if !watch.pause(&progress, &found).await {
            let message =
                format!("still not safe to promote after {}", words::duration(options.timeout));
            let failure = Failure::open(message, watch.named(found).await);
            let first =
                failure.remedy.clone().unwrap_or("Stop the applications on the source.".into());
            return Err(failure.remedy(format!(
                "{first} `abort_transactions: [producer ids]` and `allow_active_groups: true` each \
                 waive one rule; `force: true` waives all, and may lose records."
            )));
        }
    }
}

async fn blockers(
    migration: &Migration<'_>,
    progress: &MirrorProgress,
    options: &StopOptions,
) -> Result<Vec<Finding>> {
    let mut blockers = progress.obstacles(migration.playbook);
    if !options.allow_active_groups {
        let readers = migration.source.readers_of(&progress.topics()).await?;
        blockers.extend(readers.iter().map(|it| it.finding(&migration.source)));
    }
    Ok(blockers)
}

struct SecondLook {
    account: Account,
    /// The groups on the source, as the account saw them.
    positions: Positions,
    /// What has moved on the source since the first look, or may yet.
    obstacles: Vec<Finding>,
}

/// Carries the last changes over, lets the quiet time pass, and draws the account.
async fn second_look(
    migration: &Migration<'_>,
    journal: &mut Journal,
    options: &StopOptions,
    first: &MirrorProgress,
) -> Result<SecondLook> {
    let groups = &migration.whole.groups;
    let topics = &migration.playbook.topics;
    let before = migration.source.positions(groups, topics).await?;
    let first_look = migration.last_observation.unchanged_since(&first.source, &before);
    let (synced, followed, pending) = tokio::join!(
        groups::sync(migration),
        identity::follow_identity(migration, journal),
        pending_commits(migration, first)
    );
    let mut obstacles = followed.and(pending)?;
    synced?;
    sleep_until(first_look + SECOND_LOOK_AFTER).await;

    journal.refresh()?;
    let query = migration.query(journal.history(), Occasion::Promotion);
    let facts = observe::facts(migration, &query).await?;
    let mut account = judge::draw(&query, &facts);
    let positions = positions(migration, &facts);
    let moving: Vec<_> = still_committing(&before, &positions).collect();
    if options.allow_active_groups {
        // Such a group never stands still. The stop syncs it once more.
        let is_moving = |it: &Finding| moving.iter().any(|other| other.group == it.group);
        account.items.retain(|item| item.finding.group.is_none() || !is_moving(&item.finding));
    } else {
        obstacles.extend(moving);
    }
    Ok(SecondLook { account, positions, obstacles })
}

fn positions(migration: &Migration<'_>, facts: &Facts) -> Positions {
    let groups = facts.source.iter().flat_map(|source| source.groups.iter().flatten());
    let selected = groups.filter(|(name, _)| migration.whole.groups.matches(name));
    let chosen = selected.filter_map(|(name, group)| {
        let all = group.as_ref().ok()?.positions.iter();
        let ours = all.filter(|(partition, _)| migration.playbook.topics.matches(&partition.topic));
        let ours: ByPartition<_> = ours.map(|(partition, it)| (partition.clone(), *it)).collect();
        (!ours.is_empty()).then(|| (name.clone(), ours))
    });
    chosen.collect()
}

/// An open transaction may hold a group's next position, though it writes to none of these topics.
async fn pending_commits(
    migration: &Migration<'_>,
    progress: &MirrorProgress,
) -> Result<Vec<Finding>> {
    let source = &migration.source;
    let partitions = source.metadata_with_errors().await?.0.partitions_of(OFFSETS_TOPIC);
    if partitions.is_empty() {
        return unstable_groups(migration, progress).await;
    }
    // Such a transaction is open in the offsets topic too, which shows it on every version.
    let began = Instant::now();
    let first = source.bounds(&partitions).await?;
    let mut open = first.clone();
    loop {
        open.0.retain(|partition, bounds| bounds.stable < first[partition].end);
        if open.is_empty() || began.elapsed() > TRANSACTION_TIME {
            break;
        }
        sleep(TRANSACTION_TIME / 20).await;
        open = source.bounds(&Vec::from_iter(open.keys().cloned())).await?;
    }
    let named = observe::transactions(source, &Vec::from_iter(open.keys().cloned())).await;
    let findings = open.iter().flat_map(|(partition, bounds)| {
        let named = named.get(partition).map(Vec::as_slice).unwrap_or_default();
        progress::open_transactions(migration.playbook, partition, bounds, named)
    });
    let explained = findings.map(|it| Finding {
        message: format!("{}, which holds a group's offsets", it.message),
        ..it
    });
    Ok(explained.collect())
}

/// Asks the coordinators, for a client that may not see the offsets topic. Coordinators tell from
/// Kafka 2.5 on.
async fn unstable_groups(
    migration: &Migration<'_>,
    progress: &MirrorProgress,
) -> Result<Vec<Finding>> {
    let source = &migration.source;
    let mut groups = source.group_names().await?;
    groups.retain(|group| migration.whole.groups.matches(group));
    let partitions = Vec::from_iter(progress.source.keys().cloned());
    let pending = source.client.pending_offsets(&groups, &partitions).await.all();
    let mut found = Vec::new();
    for (group, partitions) in pending.map_err(|error| source.failure(error))? {
        for partition in partitions {
            let finding = Finding::of_partition(&partition, "an open transaction holds its offset");
            found.push(finding.in_group(&group).coded(Code::OpenTransaction).acceptable());
        }
    }
    found.retain(|finding| !is_accepted(&migration.playbook.accept, finding));
    Ok(found)
}
