//! `stop_mirror`: a promotion, or with `force` a failover.

use std::time::Duration;

use ferry_wire::mirror::MirrorState;
use tokio::time::{Instant, sleep};

use super::promotion;
use crate::clusters::Migration;
use crate::clusters::observe::FORCED_SOURCE_TIMEOUT;
use crate::clusters::observe::rollback::baseline;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Cut, Entry, History, Journal, Measured, Outcome, Stop, Turn, commits_since};
use crate::judge::progress::unmirrored;
use crate::judge::{Aspects, Kind, Mirror, Occasion, partitions_of, short_of_cut};
use crate::playbook::{Side, StopOptions};
use crate::report::Event;
use crate::words::{self, count, some_of};

/// The stop syncs each partition to disk and waits for its replicas, however short `timeout` is.
const MIN_STOP_TIMEOUT: Duration = Duration::from_secs(5);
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
            // Applications may have used a topic that someone else has stopped.
            if mirror.stopped_topics.is_empty() {
                journal.record(Entry::PromotionBaseline(baseline(migration).await?))?;
            }
            let source = if options.force {
                measure_if_possible(migration, journal.history()).await
            } else {
                Some(promotion::await_safety(migration, journal, options).await?)
            };
            // No other wave may start topics between this look and a stop of the whole mirror.
            let _turn = journal.turn(Turn::Mirror).await?;
            let mirror = migration.mirror().await?;
            let warnings = aborted_transactions(&mirror).collect();
            migration.stop_decided.cancel();
            journal.record(Entry::StopDecided { source, warnings })?;
            assert!(journal.history().cutover().is_stop_decided, "a stop is in the journal first");
            ask_for_stop(migration, &mirror).await?;
        }
        migration.stop_decided.cancel();
        record_stop(migration, journal).await?;
    }
    conclude(migration, journal.history(), options).await
}

/// Waits for a stop that has been asked for, and writes its cuts down.
async fn record_stop(migration: &Migration<'_>, journal: &mut Journal) -> Result<()> {
    let measured = journal.history().cutover().measured_for_stop.clone();
    journal.record(Entry::Stopped(await_stop(migration, measured).await?))
}

fn aborted_transactions(mirror: &Mirror) -> impl Iterator<Item = String> {
    mirror.partitions.iter().flat_map(|(partition, copy)| {
        copy.open_transactions.iter().map(|open| {
            let what =
                format!("the stop aborted the open transaction of producer {}", open.producer_id);
            Finding::at(partition, open.first_offset, what).message
        })
    })
}

/// Whatever the source can still tell makes the list of losses exact.
async fn measure_if_possible(migration: &Migration<'_>, history: &History) -> Option<Measured> {
    let source = migration.source.impatient(FORCED_SOURCE_TIMEOUT);
    let hurried = Migration { source, ..migration.clone() };
    let groups = &migration.whole.groups;
    let topics = &migration.playbook.topics;
    let measured = async {
        let ids = hurried.identify(history, true).await?;
        hurried.refuse_foreign_mirror(ids.get(&Side::Source)).await?;
        let topic_partitions: Vec<_> = partitions_of(&hurried.selected_topics().await?).collect();
        let positions = hurried.source.positions(groups, topics).await?;
        Ok::<_, Failure>(Measured {
            partitions: hurried.source.bounds(&topic_partitions).await?,
            positions,
        })
    };
    measured.await.inspect_err(|error| migration.reporter.note(&error.message)).ok()
}

async fn ask_for_stop(migration: &Migration<'_>, mirror: &Mirror) -> Result<()> {
    // Stopping the whole mirror also ends its search for new topics, so prefer that.
    let only = mirror.only_ours();
    if only.is_some() && migration.playbook.wave.is_none() {
        let others = some_of(&mirror.other_topics);
        migration
            .reporter
            .warn(format!("the mirror keeps its topics outside the playbook: {others}"));
    }
    let client = migration.destination.patient();
    let stopping = client.stop_mirror(&migration.playbook.name, only.as_deref()).await;
    stopping.map(drop).map_err(|error| migration.destination.failure(error))
}

pub(super) async fn await_stop(
    migration: &Migration<'_>,
    measured: Option<Measured>,
) -> Result<Stop> {
    let playbook = migration.playbook;
    let own = playbook.stops().find(|(wave, _)| *wave == playbook.wave.as_ref());
    let timeout = own.map_or(playbook.patience, |(_, options)| options.timeout);
    // Syncing many partitions takes a while, so the time counts from the last that finished.
    let mut progressed = Instant::now();
    let mut fewest = usize::MAX;
    let mut meter = migration.reporter.meter();
    let mirror = loop {
        let mirror = migration.mirror().await?;
        let waiting = mirror.partitions.iter().filter(|(_, copy)| {
            copy.state != MirrorState::Stopped || copy.cut_offset.known().is_none()
        });
        let waiting: Vec<_> = waiting
            .map(|(partition, copy)| match &copy.error_message {
                Some(error) => Finding::of_partition(partition, format!("{}: {error}", copy.state)),
                None => Finding::of_partition(partition, format!("is still {}", copy.state)),
            })
            .collect();
        let Some(first) = waiting.first() else { break mirror };
        if waiting.len() < fewest {
            progressed = Instant::now();
            fewest = waiting.len();
        }
        // A partition whose leader does not answer is an outage, and gets the playbook's patience.
        let is_down = mirror.partitions.values().any(|copy| copy.state == MirrorState::Unknown);
        let limit = if is_down { timeout.max(playbook.patience) } else { timeout };
        if progressed.elapsed() > limit.max(MIN_STOP_TIMEOUT) {
            let message = format!(
                "the stop has made no progress for {}",
                words::duration(progressed.elapsed())
            );
            return Err(Failure::unfinished(message)
                .findings(waiting)
                .remedy("It goes on by itself; the destination's log says what holds it up. Run again to wait longer."));
        }
        let total = mirror.partitions.len() as i64;
        meter.update(total - waiting.len() as i64, total, Some(first.message.clone()));
        sleep(STOP_POLL_INTERVAL).await;
    };
    let cuts = mirror.partitions.iter().map(|(partition, copy)| {
        let source = measured.as_ref().and_then(|measured| measured.partitions.get(partition));
        (partition.clone(), Cut { source: source.copied(), copied: copy.cut_offset })
    });
    let groups = &migration.whole.groups;
    let topics = &migration.playbook.topics;
    Ok(Stop {
        cuts: cuts.collect(),
        source_positions: measured.map(|measured| measured.positions),
        destination_positions: migration.destination.positions(groups, topics).await?,
        losses: mirror.losses(),
    })
}

pub(super) async fn conclude(
    migration: &Migration<'_>,
    history: &History,
    options: &StopOptions,
) -> Result<Outcome> {
    let stop = history.stop().expect("the stop has been recorded");
    for (topic_partition, cut) in stop.cuts.iter() {
        let topic = &*topic_partition.topic;
        let partition = topic_partition.partition;
        let offset = cut.source.map(|_| cut.offset().0);
        migration.reporter.emit(Event::Cut { topic, partition, offset, copied: cut.copied.0 });
    }
    let mut warnings = history.cutover().stop_warnings.clone();
    warnings.extend_from_slice(&stop.losses);
    let partitions = count(stop.cuts.len(), "partition");
    if options.force {
        warnings.extend(what_may_be_lost(stop, history.cutover().measured_for_stop.as_ref()));
        let message = format!("forced the stop of {partitions}; the destination takes writes");
        return Ok(Outcome::new(message).warnings(warnings));
    }

    let account = migration.account_of(history, Occasion::Check, Aspects::NONE).await?;
    let open = account.open_in(&[Kind::Topic, Kind::Partition]);
    if !open.is_empty() {
        let message = "the mirror has stopped, but the copy is not all that the source has";
        return Err(Failure::open(message, open).passing(account.may_pass));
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
    lost.extend(stop.cuts.iter().filter_map(|(partition, cut)| short_of_cut(partition, cut)));
    let behind = commits_since(&stop.destination_positions, &measured.positions);
    lost.extend(behind.map(|(group, partition, offset)| {
        Finding::at(partition, offset, "the destination does not have this position")
            .in_group(group)
    }));
    let forced = "the stop was forced: whatever the source takes from now on is not copied";
    [forced.to_owned()].into_iter().chain(lost.into_iter().map(|finding| finding.message)).collect()
}
