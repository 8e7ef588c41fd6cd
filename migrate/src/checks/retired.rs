//! `verify_retired`: nobody uses the source any more, and the groups work on the destination.

use std::collections::BTreeSet;
use std::time::Duration;

use ferry_mirror::NameFilter;
use tokio::time::{Instant, sleep};

use super::{Scope, differences_found};
use crate::account::{Account, Occasion};
use crate::failure::{Failure, Finding, Result};
use crate::journal::{History, Outcome, Positions, commits_since};
use crate::migration::Migration;
use crate::playbook::{Playbook, RetireOptions};
use crate::report::words::{self, count};
use crate::survey::still_committing;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(10);

pub async fn verify(
    migration: &Migration<'_>,
    history: &History,
    options: &RetireOptions,
) -> Result<Outcome> {
    let Playbook { groups, topics, .. } = migration.playbook;
    let (began, mut quiet_since) = (Instant::now(), Instant::now());
    let mut meter = migration.report.meter();
    // Selected or not, a group that commits on the source still needs it.
    let mut earlier = migration.source.all_positions(topics).await?;
    let first_seen = migration.destination.positions(groups, topics).await?;
    let at_stop = history.stop().map_or(&first_seen, |stop| &stop.destination_positions);
    loop {
        let asked = Instant::now();
        let scope = Scope::take(migration, history).await?;
        if !scope.is_at_cut() {
            return Err(Failure::found("the mirror has not been stopped")
                .remedy("Run `stop_mirror` first, or give the --state-dir of the run that did."));
        }
        if !scope.findings.is_empty() {
            return Err(differences_found(scope.findings));
        }
        let now = migration.source.all_positions(topics).await?;
        let mut obstacles = still_in_use(migration, &scope, &earlier, &now).await?;
        if !obstacles.is_empty() {
            quiet_since = Instant::now();
        }
        let is_expected = |group: &&String| {
            groups.matches(group)
                && !options.idle_groups.as_ref().is_some_and(|idle| idle.matches(group))
        };
        let expected: Vec<_> = now.keys().filter(is_expected).collect();
        obstacles.extend(not_arrived(migration, &expected, at_stop).await?);

        let quiet = asked.saturating_duration_since(quiet_since);
        if obstacles.is_empty() && quiet >= options.quiet_for {
            return conclude(migration, history, expected.len(), options.quiet_for).await;
        }
        if began.elapsed() > options.timeout {
            let waited = words::duration(options.timeout);
            return Err(Failure::found(format!("the source is still needed after {waited}"))
                .findings(obstacles)
                .remedy("Move those applications. List groups that are dead in `idle_groups`."));
        }
        let (done, total) = (quiet.as_secs() as i64, options.quiet_for.as_secs() as i64);
        meter.update(done, total, obstacles.first().map(|it| it.message.clone()));
        earlier = now;
        sleep((options.quiet_for / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
    }
}

async fn still_in_use(
    migration: &Migration<'_>,
    scope: &Scope,
    earlier: &Positions,
    now: &Positions,
) -> Result<Vec<Finding>> {
    let commits = still_committing(earlier, now);
    let readers = migration.source.readers_of(&scope.topics()).await?;
    Ok(commits.chain(readers.iter().map(|it| it.finding(&migration.source))).collect())
}

async fn not_arrived(
    migration: &Migration<'_>,
    expected: &[&String],
    at_stop: &Positions,
) -> Result<Vec<Finding>> {
    let Playbook { groups, topics, .. } = migration.playbook;
    let now = migration.destination.positions(groups, topics).await?;
    let committing: BTreeSet<_> = commits_since(at_stop, &now).map(|it| it.0).collect();
    // On a quiet topic, a group that has joined has nothing to commit.
    let described = migration.destination.groups().await?;
    let has_members = |group: &str| described.get(group).is_some_and(|it| !it.members.is_empty());
    let absent = expected.iter().filter(|it| !committing.contains(it.as_str()) && !has_members(it));
    let what = "has neither members nor a new commit on the destination";
    Ok(absent.map(|group| Finding::of_group(group, what)).collect())
}

async fn conclude(
    migration: &Migration<'_>,
    history: &History,
    groups: usize,
    quiet_for: Duration,
) -> Result<Outcome> {
    let account = migration.account(history, Occasion::Retirement).await?;
    account
        .require_closed("the source is still needed")
        .map_err(|it| it.passing(account.may_pass))?;
    let groups = count(groups, "group");
    let verdict = verdict(&account, quiet_for);
    Ok(Outcome {
        message: format!("{groups} at work on the destination; {}", verdict.message),
        ..verdict
    })
}

/// What may be said of a source that was quiet for this long, by an account with nothing open.
pub fn verdict(account: &Account, quiet_for: Duration) -> Outcome {
    let quiet = format!("the source took no commit for {}", words::duration(quiet_for));
    match account.left_behind() {
        None => Outcome::proof(format!("{quiet}; the old cluster can go")),
        Some(left) => {
            Outcome::proof(quiet).warnings(vec![format!("keep the old cluster, for {left}")])
        }
    }
}

/// A mirror takes any topic that is named in full, but for Kafka's own.
pub fn is_application_topic(topic: &str) -> bool {
    !topic.starts_with("__") || NameFilter::topics(topic, "").is_ok_and(|it| it.matches(topic))
}
