//! `stop_mirror`: a promotion, or with `force` a failover.

use std::collections::BTreeSet;
use std::time::Duration;

use ferry_wire::mirror::MirrorState;
use tokio::time::{Instant, sleep, sleep_until};

use super::groups;
use super::wait::Watch;
use crate::checks::{self, Scope};
use crate::failure::{Failure, Finding, Result};
use crate::journal::{Cut, Entry, History, Journal, Measured, Outcome, Positions, Stop};
use crate::migration::{Migration, Mirror};
use crate::playbook::{Playbook, Side, StopOptions};
use crate::report::Event;
use crate::report::words::{self, count, some_of};
use crate::site::partitions_of;
use crate::survey::{Survey, unmirrored};

/// One look cannot tell an idle source from a slow writer that the mirror keeps up with.
const SECOND_LOOK_AFTER: Duration = Duration::from_secs(1);
/// A failover does not wait long for a source that is probably gone.
const FORCED_SOURCE_TIMEOUT: Duration = Duration::from_secs(5);
/// The stop syncs every partition to disk and waits for its replicas.
const STOP_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub async fn stop(
    migration: &Migration<'_>,
    journal: &mut Journal,
    options: &StopOptions,
) -> Result<Outcome> {
    if journal.history().stop().is_none() {
        let mirror = migration.mirror().await?;
        if mirror.partitions.is_empty() {
            let message =
                format!("the mirror has no topic that matches {}", migration.playbook.topics);
            return Err(Failure::found(message).remedy("Correct `topics`."));
        }
        if !mirror.is_stopping {
            let (source, mut warnings) = match options.force {
                true => (measure_if_possible(migration, journal.history()).await, Vec::new()),
                false => await_promotion(migration, options).await?,
            };
            // A group that `move_groups` moved is meant to be skipped.
            for (group, moved_at) in &journal.history().cutover().moved_groups {
                if source.as_ref().and_then(|it| it.positions.get(group)) == Some(moved_at) {
                    warnings.retain(|it| !it.starts_with(&format!("group {group} was skipped")));
                }
            }
            let mirror = migration.mirror().await?;
            warnings.extend(aborted_transactions(&mirror));
            migration.budget.cancel();
            journal.record(Entry::StopDecided { source, warnings })?;
            ask_for_stop(migration, &mirror).await?;
        }
        migration.budget.cancel();
        record_stop(migration, journal).await?;
    }
    conclude(migration, journal.history(), options).await
}

/// Waits for a stop that has been asked for, and writes its cuts down.
pub async fn record_stop(migration: &Migration<'_>, journal: &mut Journal) -> Result<()> {
    let measured = journal.history().cutover().measured_for_stop.clone();
    journal.record(Entry::Stopped(await_stop(migration, measured).await?))
}

/// Waits until nothing forbids a promotion. Returns the source as it then is, and the warnings
/// of the last group sync.
async fn await_promotion(
    migration: &Migration<'_>,
    options: &StopOptions,
) -> Result<(Option<Measured>, Vec<String>)> {
    let Playbook { groups, topics, .. } = migration.playbook;
    let mut watch = Watch::new(migration, options.timeout);
    loop {
        let mut survey = watch.survey().await?;
        let mut found = blockers(migration, &survey, options).await?;
        if found.is_empty() {
            let before_sync = migration.source.positions(groups, topics).await?;
            let first_look = migration.last_glance.unchanged_since(&survey.source, &before_sync);
            let synced = groups::sync(migration).await?;
            sleep_until(first_look + SECOND_LOOK_AFTER).await;
            let (positions, copied) = tokio::try_join!(
                migration.source.positions(groups, topics),
                migration.destination.positions(groups, topics)
            )?;
            let earlier = std::mem::replace(&mut survey, watch.survey().await?);

            found = synced.errors;
            found.extend(not_synced(&before_sync, &positions, &copied, &synced.explained));
            found.extend(survey.written_since(&earlier.source));
            found.extend(blockers(migration, &survey, options).await?);
            if !options.allow_active_groups {
                found.extend(checks::still_committing(&before_sync, &positions));
            }
            if found.is_empty() {
                return Ok((
                    Some(Measured { partitions: survey.source, positions }),
                    synced.warnings,
                ));
            }
        }
        migration.last_glance.forget();
        if !watch.pause(&survey, &found).await {
            let waited = words::duration(options.timeout);
            return Err(Failure::found(format!("still not safe to promote after {waited}"))
                .findings(found)
                .remedy(
                    "Stop the applications on the source. `abort_transactions: [producer ids]` \
                     and `allow_active_groups: true` each waive one rule; `force: true` waives \
                     all, and may lose records.",
                ));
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
    blockers.extend(survey.open_transactions(&options.abort_transactions));
    if !options.allow_active_groups {
        let readers = migration.source.readers_of(&survey.topics()).await?;
        blockers.extend(readers.iter().map(|it| it.finding(&migration.source)));
    }
    Ok(blockers)
}

/// A sync that met a moving coordinator can miss a group without knowing it.
fn not_synced(
    before_sync: &Positions,
    after_sync: &Positions,
    copied: &Positions,
    explained: &BTreeSet<String>,
) -> Vec<Finding> {
    let moving: BTreeSet<_> =
        checks::commits_since(before_sync, after_sync).map(|it| it.0).collect();
    checks::commits_since(copied, after_sync)
        .filter(|(group, ..)| !explained.contains(*group) && !moving.contains(group))
        .map(|(group, place, offset)| {
            Finding::at(place, offset, "the destination does not have this position yet")
                .in_group(group)
        })
        .collect()
}

fn aborted_transactions(mirror: &Mirror) -> impl Iterator<Item = String> {
    mirror.partitions.iter().flat_map(|(place, copy)| {
        copy.open_transactions.iter().map(|open| {
            let what =
                format!("the stop aborted the open transaction of producer {}", open.producer_id);
            Finding::at(place, open.first_offset, what).message
        })
    })
}

/// Whatever the source can still tell makes the list of losses exact.
async fn measure_if_possible(migration: &Migration<'_>, history: &History) -> Option<Measured> {
    let source = migration.source.impatient(FORCED_SOURCE_TIMEOUT);
    let hurried = Migration { source, ..migration.clone() };
    let Playbook { groups, topics, .. } = migration.playbook;
    let measured = async {
        let ids = hurried.identify(history, true).await?;
        hurried.refuse_foreign_mirror(ids.get(&Side::Source)).await?;
        let places: Vec<_> = partitions_of(&hurried.selected_topics().await?).collect();
        let positions = hurried.source.positions(groups, topics).await?;
        Ok::<_, Failure>(Measured { partitions: hurried.source.bounds(&places).await?, positions })
    };
    measured.await.inspect_err(|error| migration.report.note(&error.message)).ok()
}

async fn ask_for_stop(migration: &Migration<'_>, mirror: &Mirror) -> Result<()> {
    // Stopping the whole mirror also ends its search for new topics, so prefer that.
    let only = mirror.only_ours();
    if only.is_some() && migration.playbook.wave.is_none() {
        let others = some_of(&mirror.other_topics);
        migration
            .report
            .warn(format!("the mirror keeps its topics outside the playbook: {others}"));
    }
    let cluster = migration.destination.patient();
    let stopping = cluster.stop_mirror(&migration.playbook.name, only.as_deref()).await;
    stopping.map(drop).map_err(|error| migration.destination.failure(error))
}

async fn await_stop(migration: &Migration<'_>, measured: Option<Measured>) -> Result<Stop> {
    let deadline = Instant::now() + STOP_TIMEOUT;
    let mut meter = migration.report.meter();
    let mirror = loop {
        let mirror = migration.mirror().await?;
        let waiting = mirror.partitions.iter().filter(|(_, copy)| {
            copy.state != MirrorState::Stopped || copy.cut_offset.known().is_none()
        });
        let waiting: Vec<_> = waiting
            .map(|(place, copy)| match &copy.error_message {
                Some(error) => Finding::of_partition(place, format!("{}: {error}", copy.state)),
                None => Finding::of_partition(place, format!("is still {}", copy.state)),
            })
            .collect();
        let Some(first) = waiting.first() else { break mirror };
        if Instant::now() > deadline {
            let message = format!("the stop has not ended after {}", words::duration(STOP_TIMEOUT));
            return Err(Failure::unfinished(message)
                .findings(waiting)
                .remedy("It goes on by itself; the destination's log says what holds it up."));
        }
        let total = mirror.partitions.len() as i64;
        meter.update(total - waiting.len() as i64, total, Some(first.message.clone()));
        sleep(STOP_POLL_INTERVAL).await;
    };
    let cuts = mirror.partitions.iter().map(|(place, copy)| {
        let source = measured.as_ref().and_then(|measured| measured.partitions.get(place));
        (place.clone(), Cut { source: source.copied(), copied: copy.cut_offset })
    });
    let Playbook { groups, topics, .. } = migration.playbook;
    Ok(Stop {
        cuts: cuts.collect(),
        source_positions: measured.map(|measured| measured.positions),
        destination_positions: migration.destination.positions(groups, topics).await?,
        losses: mirror.losses(),
    })
}

async fn conclude(
    migration: &Migration<'_>,
    history: &History,
    options: &StopOptions,
) -> Result<Outcome> {
    let stop = history.stop().expect("the stop has been recorded");
    for (place, cut) in stop.cuts.iter() {
        let (topic, partition) = (&*place.topic, place.partition);
        let offset = cut.source.map(|_| cut.offset().0);
        migration.report.emit(Event::Cut { topic, partition, offset, copied: cut.copied.0 });
    }
    let mut warnings = history.cutover().stop_warnings.clone();
    warnings.extend_from_slice(&stop.losses);
    let partitions = count(stop.cuts.len(), "partition");
    if options.force {
        warnings.extend(what_may_be_lost(stop, history.cutover().measured_for_stop.as_ref()));
        let message = format!("forced the stop of {partitions}; the destination takes writes");
        return Ok(Outcome::new(message).warnings(warnings));
    }

    let scope = Scope::take(migration, history).await?;
    warnings.extend(scope.warnings.into_iter().filter(|it| !stop.losses.contains(it)));
    if !scope.findings.is_empty() {
        return Err(Failure::found(
            "the mirror has stopped, but the source has more than the copy",
        )
        .findings(scope.findings)
        .remedy("Stop the writer and copy its records by hand. `force: true` accepts the loss."));
    }
    let message = match history.cutover().measured_for_stop {
        Some(_) => format!("promoted {partitions} at zero lag; the destination takes writes"),
        None => format!("found {partitions} stopped already, each at the source's end"),
    };
    Ok(Outcome::new(message).warnings(warnings))
}

fn what_may_be_lost(stop: &Stop, measured: Option<&Measured>) -> Vec<String> {
    let Some(measured) = measured else {
        let warning = "the source was not measured: whatever the mirror had not yet copied is \
                       missing, and groups resume from their last sync";
        return vec![warning.to_owned()];
    };
    let mut lost = unmirrored(measured.partitions.keys(), &stop.cuts);
    lost.extend(stop.cuts.iter().filter_map(|(place, cut)| checks::short_of_cut(place, cut)));
    let behind = checks::commits_since(&stop.destination_positions, &measured.positions);
    lost.extend(behind.map(|(group, place, offset)| {
        Finding::at(place, offset, "the destination does not have this position").in_group(group)
    }));
    let forced = "the stop was forced: whatever the source takes from now on is not copied";
    [forced.to_owned()].into_iter().chain(lost.into_iter().map(|finding| finding.message)).collect()
}
