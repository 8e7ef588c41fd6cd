//! What must hold before `stop_mirror` makes the destination writable.

use std::time::Duration;

use ferry_metadata::names::OFFSETS_TOPIC;
use tokio::time::{Instant, sleep, sleep_until};

use super::wait::Watch;
use super::{carry, groups};
use crate::account::{self, Account, Facts, Occasion, is_accepted};
use crate::code::Code;
use crate::failure::{Failure, Finding, Result};
use crate::journal::{ByPartition, Entry, Journal, Measured, Positions};
use crate::migration::Migration;
use crate::observe;
use crate::playbook::StopOptions;
use crate::report::words;
use crate::survey::{self, Survey, still_committing};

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
        let mut survey = watch.survey().await?;
        let mut found = blockers(migration, &survey, options).await?;
        if found.is_empty() {
            let look = second_look(migration, journal, options, &survey).await?;
            // The logs go last, so that little can be written between this look and the stop.
            let earlier = std::mem::replace(&mut survey, watch.survey().await?);
            found = look.obstacles;
            found.extend(survey.written_since(&earlier.source));
            found.extend(blockers(migration, &survey, options).await?);
            let is_still = found.is_empty();
            found.extend(look.account.open());
            if found.is_empty() {
                carry::remember(&look.account, journal)?;
                journal.record(Entry::Agreed(look.account.agreed))?;
                return Ok(Measured { partitions: survey.source, positions: look.positions });
            }
            let is_stuck = is_still && !look.account.may_pass;
            stuck_since = is_stuck.then(|| stuck_since.unwrap_or_else(Instant::now));
            let can_be_carried = |it: &Finding| it.code.is_some_and(carry::can_be_carried);
            let is_hopeless = stuck_since.is_some_and(|since| {
                since.elapsed() > CARRYING_TIME.min(options.timeout)
                    || !found.iter().any(can_be_carried)
            });
            if is_hopeless {
                look.account.require_closed("it is not safe to promote")?;
            }
        }
        migration.last_glance.forget();
        if !watch.pause(&survey, &found).await {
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
    survey: &Survey,
    options: &StopOptions,
) -> Result<Vec<Finding>> {
    let mut blockers = survey.not_copying();
    blockers.extend(survey.unequal());
    blockers.extend(survey.in_doubt());
    blockers.extend(survey.open_transactions(migration.playbook));
    if !options.allow_active_groups {
        let readers = migration.source.readers_of(&survey.topics()).await?;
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
    first: &Survey,
) -> Result<SecondLook> {
    let (groups, topics) = (&migration.whole.groups, &migration.playbook.topics);
    let before = migration.source.positions(groups, topics).await?;
    let first_look = migration.last_glance.unchanged_since(&first.source, &before);
    let (synced, followed, pending) = tokio::join!(
        groups::sync(migration),
        carry::follow_identity(migration, journal),
        pending_commits(migration, first)
    );
    let mut obstacles = followed.and(pending)?;
    synced?;
    sleep_until(first_look + SECOND_LOOK_AFTER).await;

    journal.refresh()?;
    let question = migration.question(journal.history(), Occasion::Promotion);
    let facts = observe::facts(migration, &question).await?;
    let mut account = account::draw(&question, &facts);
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
        let ours = all.filter(|(place, _)| migration.playbook.topics.matches(&place.topic));
        let ours: ByPartition<_> = ours.map(|(place, it)| (place.clone(), *it)).collect();
        (!ours.is_empty()).then(|| (name.clone(), ours))
    });
    chosen.collect()
}

/// An open transaction may hold a group's next position, though it writes to none of these topics.
async fn pending_commits(migration: &Migration<'_>, survey: &Survey) -> Result<Vec<Finding>> {
    let source = &migration.source;
    let places = source.survey().await?.0.partitions_of(OFFSETS_TOPIC);
    if places.is_empty() {
        return unstable_groups(migration, survey).await;
    }
    // Such a transaction is open in the offsets topic too, which shows it on every version.
    let (began, first) = (Instant::now(), source.bounds(&places).await?);
    let mut open = first.clone();
    loop {
        open.0.retain(|place, bounds| bounds.stable < first[place].end);
        if open.is_empty() || began.elapsed() > TRANSACTION_TIME {
            break;
        }
        sleep(TRANSACTION_TIME / 20).await;
        open = source.bounds(&Vec::from_iter(open.keys().cloned())).await?;
    }
    let named = survey::transactions(source, &Vec::from_iter(open.keys().cloned())).await;
    let findings = open.iter().flat_map(|(place, bounds)| {
        let named = named.get(place).map(Vec::as_slice).unwrap_or_default();
        survey::open_transactions(migration.playbook, place, bounds, named)
    });
    let explained = findings.map(|it| Finding {
        message: format!("{}, which holds a group's offsets", it.message),
        ..it
    });
    Ok(explained.collect())
}

/// For a client that may not see the offsets topic. Coordinators tell from Kafka 2.5 on.
async fn unstable_groups(migration: &Migration<'_>, survey: &Survey) -> Result<Vec<Finding>> {
    let source = &migration.source;
    let mut groups = source.group_names().await?;
    groups.retain(|group| migration.whole.groups.matches(group));
    let places = Vec::from_iter(survey.source.keys().cloned());
    let pending = source.cluster.pending_offsets(&groups, &places).await.all();
    let mut found = Vec::new();
    for (group, places) in pending.map_err(|error| source.failure(error))? {
        for place in places {
            let finding = Finding::of_partition(&place, "an open transaction holds its offset");
            found.push(finding.in_group(&group).coded(Code::OpenTransaction).acceptable());
        }
    }
    found.retain(|finding| !is_accepted(&migration.playbook.accept, finding));
    Ok(found)
}
