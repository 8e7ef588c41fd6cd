//! Undoes a promotion: fences the destination, and brings its records and positions back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use ferry_client::{CommittedOffset, GroupOffsets};
use ferry_wire::TopicPartition;
use tokio::time::{Instant, sleep};

use super::copy_back::{self, Stretch};
use super::offset_map::{self, OffsetMap};
use crate::failure::{Failure, Finding, Result};
use crate::fence;
use crate::journal::{Bounds, ByPartition, Entry, Journal, Outcome, Position};
use crate::migration::Migration;
use crate::playbook::{FenceMethod, FenceOptions, Playbook, Side};
use crate::report::words::{count, some_of};
use crate::site::{Topics, partitions_of};
use crate::steps;

const QUIET_FOR: Duration = Duration::from_secs(1);
const FENCE_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub async fn undo(
    migration: &Migration<'_>,
    journal: &mut Journal,
    state_dir: &Path,
) -> Result<Outcome> {
    let cuts = journal.history().stop().map(|stop| stop.cuts.clone()).unwrap_or_default();
    let migrated: BTreeSet<_> = cuts.keys().map(|place| &*place.topic).collect();
    let mut topics = migration.destination.topics().await?;
    topics.retain(|topic, _| migration.playbook.topics.names.matches(topic));
    let (topics, new): (Topics, Topics) =
        topics.into_iter().partition(|it| migrated.contains(&*it.0));
    let places: Vec<_> = partitions_of(&topics).collect();
    refuse_obstacles(migration, &places, &migrated).await?;

    migration.report.note("fencing the destination");
    let ends = fence_destination(migration, journal, &topics).await?;
    migration.report.note(steps::unfence_source(migration, journal).await?.message);
    let mut bases = journal.history().cutover().copy_back_from.clone().unwrap_or_default();
    let now = migration.source.bounds(&places).await?;
    for (place, bounds) in now.iter() {
        bases.0.entry(place.clone()).or_insert(Position(bounds.written));
    }
    journal.record(Entry::CopyBackDecided(bases.clone()))?;

    let mut warnings = Vec::new();
    let mut stretches = BTreeMap::new();
    for place in &places {
        let (base, end) = (bases[place].0, ends[place]);
        let cut = cuts.get(place).map(|cut| cut.copied.min(base));
        let cut = cut.unwrap_or_default();
        if end.start > cut {
            let what =
                format!("the destination had deleted {} already", count(end.start - cut, "offset"));
            warnings.push(Finding::at(place, cut, what).message);
        }
        stretches
            .insert(place.clone(), Stretch { cut, from: cut.max(end.start), to: end.end, base });
    }
    let maps = copy_back::copy(migration, stretches).await?;
    let groups = move_groups_back(migration, &maps).await?;
    refuse_growth(&ends, &migration.destination.bounds(&places).await?)?;

    let path = offset_map::write(state_dir, migration.playbook.wave.as_deref(), &maps)?;
    migration.report.note(format!("the map of offsets is {}", path.display()));
    let mixed: Vec<_> = maps.iter().filter(|(_, map)| map.strangers > 0).map(|it| it.0).collect();
    if !mixed.is_empty() {
        warnings.push(format!(
            "the source has other offsets after the cut, whose records a group skips if it had \
             read on at the destination ({})",
            some_of(mixed)
        ));
    }
    if !new.is_empty() {
        warnings.push(format!(
            "topics that were not migrated are not copied back: {}",
            some_of(new.keys())
        ));
    }
    let records = count(maps.values().map(OffsetMap::records).sum::<i64>(), "record");
    let message = format!(
        "{records} copied back and read equal on the source; positions of {} moved back",
        count(groups, "group")
    );
    Ok(Outcome::proof(message).warnings(warnings))
}

/// Before anything is fenced, while a refusal costs nothing.
async fn refuse_obstacles(
    migration: &Migration<'_>,
    places: &[TopicPartition],
    topics: &BTreeSet<&str>,
) -> Result<()> {
    let on_source: BTreeSet<_> = partitions_of(&migration.source.topics().await?).collect();
    let missing = places.iter().filter(|place| !on_source.contains(place));
    let mut found: Vec<_> =
        missing.map(|it| Finding::of_partition(it, "the source lacks it")).collect();
    for site in [&migration.destination, &migration.source] {
        found.extend(site.readers_of(topics).await?.iter().map(|readers| readers.finding(site)));
    }
    if found.is_empty() {
        return Ok(());
    }
    Err(Failure::found("it is not safe to roll back yet").findings(found).remedy(
        "Stop the applications on both clusters, and create any partition that the source lacks.",
    ))
}

/// Returns the destination's final offsets.
async fn fence_destination(
    migration: &Migration<'_>,
    journal: &mut Journal,
    topics: &Topics,
) -> Result<ByPartition<Bounds>> {
    let site = &migration.destination;
    let method =
        if site.acls().await?.is_some() { FenceMethod::Acls } else { FenceMethod::SizeLimit };
    let options =
        FenceOptions { method, allow_everyone: None, quiet_for: QUIET_FOR, timeout: FENCE_TIMEOUT };
    let mut fence = journal.history().cutover().destination_fence.clone().unwrap_or_default();
    fence::plan(site, topics, &options, &mut fence).await?;
    journal.record(Entry::FenceDecided { side: Side::Destination, fence: fence.clone() })?;
    fence::raise(site, &fence, FENCE_TIMEOUT).await?;
    fence::await_stillness(site, topics, &fence, &options).await?;

    let places: Vec<_> = partitions_of(topics).collect();
    let (deadline, mut meter) =
        (Instant::now() + migration.playbook.patience, migration.report.meter());
    loop {
        let bounds = site.bounds(&places).await?;
        let open = bounds.iter().filter(|(_, it)| it.stable < it.written);
        let what = "a transaction is open on the destination, or its followers are behind";
        let open: Vec<_> = open.map(|(place, it)| Finding::at(place, it.stable, what)).collect();
        let Some(first) = open.first() else { return Ok(bounds) };
        if Instant::now() > deadline {
            return Err(Failure::found("not every record on the destination is settled")
                .findings(open)
                .remedy("Let the transactions end or time out."));
        }
        meter.update(
            (places.len() - open.len()) as i64,
            places.len() as i64,
            Some(first.message.clone()),
        );
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns how many groups there are.
async fn move_groups_back(
    migration: &Migration<'_>,
    maps: &BTreeMap<TopicPartition, OffsetMap>,
) -> Result<usize> {
    let Playbook { groups, topics, .. } = migration.playbook;
    let (source, destination) = (&migration.source, &migration.destination);
    let names: Vec<_> = destination.positions(groups, topics).await?.into_keys().collect();
    let committed = destination.cluster.committed_offsets(&names).await.all();
    let mut moved = 0;
    for (group, offsets) in committed.map_err(|error| destination.failure(error))? {
        // The destination's leader epochs mean nothing on the source.
        let shifted = offsets.into_iter().filter_map(|(place, it)| {
            let offset = maps.get(&place)?.position(it.offset);
            Some((place, CommittedOffset { offset, leader_epoch: None, metadata: it.metadata }))
        });
        let shifted: GroupOffsets = shifted.collect();
        if !shifted.is_empty() {
            source
                .cluster
                .commit_offsets(&group, &shifted)
                .await
                .map_err(|error| source.failure(error))?;
            moved += 1;
        }
    }
    Ok(moved)
}

fn refuse_growth(then: &ByPartition<Bounds>, now: &ByPartition<Bounds>) -> Result<()> {
    let grown = fence::growth(then, now, "written past the fence");
    match grown.is_empty() {
        true => Ok(()),
        false => Err(Failure::found("the destination took records during the rollback")
            .findings(grown)
            .remedy("Stop that producer; the next rollback copies the rest.")),
    }
}
