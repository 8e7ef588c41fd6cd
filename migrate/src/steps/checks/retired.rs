//! `verify_retired`: nobody uses the source any more, and the groups work on the destination.

use std::collections::BTreeSet;
use std::time::Duration;

use ferry_wire::TopicPartition;
use tokio::time::{Instant, sleep};

use super::scope::ComparedPartitions;
use crate::clusters::Migration;
use crate::clusters::clients::{self, Depth, Observer, RequestLog, Selection};
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{History, Outcome, Positions, commits_since};
use crate::judge::clients::{Cause, Client, Detail, Placement, list};
use crate::judge::{
    Occasion, differences_found, has_unnamed_reads, positions_at_stops, quiet_claim, still_in_use,
};
use crate::playbook::{Playbook, RetireOptions, Side, covers};
use crate::report::Event;
use crate::words::{self, count, some_of};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(10);
/// This is enough for all commits between two looks at a very busy cluster.
const DEPTH: Depth = Depth { bytes: 64 << 20, ..Depth::BRIEF };

const UNLOGGED: &str = "a consumer that neither joins a group nor commits may still read the source; \
                        only its request logs show one, and `verify_retired` takes them as `source_logs`";

pub async fn verify_retired(
    migration: &Migration<'_>,
    history: &History,
    options: &RetireOptions,
) -> Result<Outcome> {
    let Playbook { groups, topics, wave, .. } = migration.playbook;
    let whole = history.settle(migration.whole);
    let placement = Placement { playbook: &whole, history };
    let is_ours = |topic: &str| {
        let place = placement.of(topic);
        place.selected && covers(wave.as_ref(), place.wave.as_ref())
    };
    let ours = Selection { is_wanted: &is_ours, copied: clients::copied(history, Side::Source) };
    let mut source = Observer::new(migration.source.clone(), DEPTH);
    let began = Instant::now();
    let mut logs = open_logs(migration, &options.source_logs).await?;
    let mut unplaced = BTreeSet::new();
    source.look(&ours).await;
    let mut quiet_since = Instant::now();
    let mut blind_since = None;
    let mut meter = migration.reporter.meter();
    let first_seen = migration.destination.positions(groups, topics).await?;
    let at_stop = positions_at_stops(history, wave.as_ref()).unwrap_or(first_seen);
    let mut last_uses = Vec::new();
    loop {
        let asked = Instant::now();
        let scope = ComparedPartitions::take(migration, history).await?;
        if !scope.is_at_cut() {
            return Err(Failure::found("the mirror has not been stopped")
                .remedy("Run `stop_mirror` first, or give the --state-dir of the run that did."));
        }
        if !scope.findings.is_empty() {
            return Err(differences_found(scope.findings));
        }
        let seen = source.look(&ours).await;
        let gaps = |cause| {
            seen.gaps.iter().filter(move |it| it.cause == cause).map(|it| it.message.clone())
        };
        // Time in which a client could have gone unseen is not quiet time.
        let mut obstacles: Vec<_> = gaps(Cause::Failed).map(Finding::new).collect();
        blind_since = (!obstacles.is_empty()).then(|| blind_since.unwrap_or(asked));
        if blind_since.is_some_and(|since| since.elapsed() > migration.playbook.patience) {
            return Err(Failure::unfinished("cannot see who uses the source").findings(obstacles));
        }
        // Selected or not, a client that uses these topics on the source still needs it.
        let at_work: Vec<_> = list(&seen, placement).into_iter().filter(|it| it.active).collect();
        let (uses, others): (Vec<_>, Vec<_>) =
            at_work.iter().partition(|it| it.topics.iter().any(|topic| is_ours(topic)));
        obstacles.extend(uses.into_iter().filter_map(|it| still_in_use(it, seen.time)));
        for (name, group) in &seen.groups {
            if group.topics().is_empty() && group.members.iter().any(|it| it.topics.is_none()) {
                obstacles.push(Finding::of_group(
                    name,
                    "is rebalancing on the source, and may read any topic",
                ));
            }
        }
        if !obstacles.is_empty() {
            quiet_since = Instant::now();
            last_uses.clone_from(&obstacles);
        }
        let is_expected = |group: &&String| {
            groups.matches(group)
                && !options.idle_groups.as_ref().is_some_and(|idle| idle.matches(group))
        };
        let is_moved = |at: &TopicPartition| {
            is_ours(&at.topic) && history.stops().any(|it| it.cuts.contains_key(at))
        };
        let placed = seen.groups.iter().filter(|(_, it)| it.positions.keys().any(is_moved));
        let expected: Vec<_> = placed.map(|it| it.0).filter(is_expected).collect();
        obstacles.extend(not_arrived(migration, &expected, &at_stop).await?);

        let quiet = asked.saturating_duration_since(quiet_since);
        // Logs are large, so they are read only when nothing else is in the way.
        if obstacles.is_empty() && quiet >= options.quiet_for && !logs.is_empty() {
            let metadata = migration.source.metadata().await?;
            for log in &mut logs {
                let Some(new) = log.new_clients(placement, &metadata).await? else {
                    obstacles.push(Finding::new(format!("{} has no new line", log.pattern)));
                    continue;
                };
                let uses = new.iter().filter(|it| it.topics.iter().any(|topic| is_ours(topic)));
                obstacles.extend(uses.filter_map(|it| still_in_use(it, seen.time)));
                // Such a reader may be another wave's, but none is left after the last.
                let readers = new.iter().filter(|it| has_unnamed_reads(it));
                let readers = readers.map(|it| it.describe(seen.time));
                if wave.is_some() {
                    unplaced.extend(readers);
                } else {
                    obstacles.extend(
                        readers.map(|it| Finding::new(format!("still reading the source: {it}"))),
                    );
                }
            }
            if !obstacles.is_empty() {
                quiet_since = Instant::now();
                last_uses.clone_from(&obstacles);
            }
        }
        if obstacles.is_empty() && quiet >= options.quiet_for {
            let mut outcome =
                conclude(migration, history, expected.len(), options.quiet_for).await?;
            for message in gaps(Cause::Limit).filter(|_| logs.is_empty()) {
                migration.reporter.emit(Event::Unseen { message: &message });
            }
            if logs.is_empty() && !migration.source.can_mirror().await? {
                outcome.warnings.push(UNLOGGED.to_owned());
            }
            outcome.warnings.extend(gaps(Cause::Denied));
            outcome.warnings.extend(logs.iter().filter_map(RequestLog::unread));
            if !unplaced.is_empty() {
                let readers = some_of(&unplaced);
                outcome.warnings.push(format!("these may read this wave's topics: {readers}"));
            }
            let is_placeless =
                |it: &&&Client| it.topics.is_empty() && !matches!(it.detail, Detail::Connection(_));
            let placeless =
                some_of(others.iter().filter(is_placeless).map(|it| it.describe(seen.time)));
            if wave.is_none() && !placeless.is_empty() {
                outcome.warnings.push(format!(
                    "still at work on the source, on no topic that shows: {placeless}"
                ));
            }
            return Ok(outcome);
        }
        if began.elapsed() > options.timeout {
            // A client that comes now and then may have been missing from this very look.
            let obstacles = if obstacles.is_empty() { last_uses } else { obstacles };
            let waited = words::duration(options.timeout);
            return Err(Failure::found(format!("the source is still needed after {waited}"))
                .findings(obstacles)
                .remedy("Move those applications. List groups that are dead in `idle_groups`."));
        }
        let done = quiet.as_secs() as i64;
        let total = options.quiet_for.as_secs() as i64;
        meter.update(done, total, obstacles.first().map(|it| it.message.clone()));
        sleep((options.quiet_for / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
    }
}

/// A log shows only its own broker's clients, so fewer logs than brokers prove nothing.
async fn open_logs(migration: &Migration<'_>, patterns: &[String]) -> Result<Vec<RequestLog>> {
    let patterns = BTreeSet::from_iter(patterns);
    let brokers = migration.source.metadata_with_errors().await?.0.brokers.len();
    if (1..brokers).contains(&patterns.len()) {
        let message = format!(
            "the source has {brokers} brokers, but `source_logs` names the log of {}",
            patterns.len()
        );
        return Err(Failure::bad_input(message).remedy("Give a pattern for each broker."));
    }
    let mut logs = Vec::new();
    for pattern in patterns {
        logs.push(RequestLog::open(migration.playbook.folder(), pattern).await?);
    }
    Ok(logs)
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
    // The verdict is left to the run's summary. The journal would keep it past a rollback.
    Ok(Outcome::proof(format!("{groups} at work on the destination; {}", quiet_claim(quiet_for))))
}
