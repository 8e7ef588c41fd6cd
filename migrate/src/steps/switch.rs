//! `switch_over`: has the brokers switch, and writes down what they did.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_wire::clients::UseKind;
use ferry_wire::forwarding::{self, PromoteMirrorRequest, SwitchPhase};
use ferry_wire::mirror::ForwardingState;
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep};

use super::forwarding::{elections, forward, refusal};
use super::stop::{await_stop, conclude};
use super::wait::Watch;
use super::{fence, settle};
use crate::clusters::observe::rollback::baseline;
use crate::clusters::{Migration, Reach};
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Bounds, Entry, Journal, Measured, Outcome, Positions, Stop, Turn};
use crate::judge::Occasion;
use crate::judge::fence::SIZE_LIMIT_RISKS;
use crate::playbook::{FenceMethod, Side, StopOptions};
use crate::words::count;

/// The brokers look once more for direct clients, for this long.
const QUIET_MS: i32 = 1_000;
/// Applications work off what has waited, before another try makes them wait again.
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub async fn switch_over(
    migration: &Migration<'_>,
    journal: &mut Journal,
    method: FenceMethod,
    options: &StopOptions,
) -> Result<Outcome> {
    let mut watch = Watch::new(migration, options.timeout);
    while !adopt_switch(migration, journal).await? {
        let progress = watch.progress().await?;
        let obstacles = ask_for_switch(migration, journal, method).await?;
        if obstacles.is_empty() || adopt_switch(migration, journal).await? {
            continue;
        }
        if !watch.pause(&progress, &obstacles).await {
            journal.record(Entry::SwitchCalledOff)?;
            return Err(watch.timed_out("a moment to switch", &progress, obstacles).remedy(
                "The source is still the truth, and applications go on. Remove the causes.",
            ));
        }
        sleep(RETRY_PAUSE).await;
    }
    let mut outcome = conclude(migration, journal.history(), options).await?;
    let cutover = journal.history().cutover();
    let fenced = if !cutover.source_fence.limited.is_empty() {
        outcome.warnings.push(SIZE_LIMIT_RISKS.to_owned());
        "; the source has a size limit"
    } else if !cutover.source_fence.is_empty() {
        "; the source denies writes"
    } else {
        outcome.warnings.push("this switch has put no fence on the source".to_owned());
        ""
    };
    let partitions = count(cutover.stop.as_ref().map_or(0, |stop| stop.cuts.len()), "partition");
    outcome.message = format!("switched {partitions}; the destination is the truth{fenced}");
    Ok(outcome)
}

/// Returns what has kept the brokers from deciding the switch.
async fn ask_for_switch(
    migration: &Migration<'_>,
    journal: &mut Journal,
    method: FenceMethod,
) -> Result<Vec<Finding>> {
    let account = settle(migration, journal, Occasion::Pause, migration.playbook.patience).await?;
    account.require_closed("it is not safe to switch")?;
    let elections = elections(migration).await?;
    let mirror = migration.mirror().await?;
    let described = migration
        .destination
        .forwarding(migration.playbook, Some(mirror.names()), Reach::ForwardedClients)
        .await?;
    if described.topics.iter().any(|topic| topic.state != ForwardingState::Forwarded) {
        let obstacles = forward(migration, &mirror, &elections).await?.obstacles;
        if !obstacles.is_empty() {
            return Ok(obstacles.iter().map(Finding::new).collect());
        }
    }
    journal.record(Entry::PromotionBaseline(baseline(migration).await?))?;
    journal.record(Entry::Agreed(account.agreed))?;
    let groups = described.clients.into_iter().filter(|it| it.kind == UseKind::Group);
    journal.record(Entry::SwitchAsked { running_groups: groups.map(|it| it.name).collect() })?;

    // No other wave may start topics between this look and a switch of the whole mirror.
    let _turn = journal.turn(Turn::Mirror).await?;
    let request = PromoteMirrorRequest {
        mirror: migration.playbook.name.clone(),
        topics: migration.mirror().await?.only_ours(),
        fence: match method {
            FenceMethod::Auto => forwarding::FenceMethod::Unknown,
            FenceMethod::Acls => forwarding::FenceMethod::Acls,
            FenceMethod::SizeLimit => forwarding::FenceMethod::SizeLimit,
            FenceMethod::Watch => forwarding::FenceMethod::None,
        },
        quiet_ms: QUIET_MS,
        elections,
    };
    let reply = migration.destination.patient().promote_mirror(&request).await;
    if reply.as_ref().is_err_and(|error| error.kind() == Some(ResponseError::InvalidRequest)) {
        journal.record(Entry::SwitchCalledOff)?;
        // A switch first looks for new topics, and what it has found may be another wave's.
        if request.topics.is_none() && migration.mirror().await?.only_ours().is_some() {
            return Ok(vec![Finding::new("the mirror has just found a topic of another wave")]);
        }
    }
    let obstacles = reply.map_err(|error| refusal(migration, error))?.obstacles;
    Ok(obstacles.iter().map(Finding::new).collect())
}

/// Waits until the brokers have ended any switch of this wave, whoever asked for it. Returns
/// whether they have decided one, which the journal then has.
pub async fn adopt_switch(migration: &Migration<'_>, journal: &mut Journal) -> Result<bool> {
    if journal.history().stop().is_some() {
        return Ok(true);
    }
    let mirror = migration.mirror_if_any().await?.filter(|it| !it.partitions.is_empty());
    let Some(mirror) = mirror else { return Ok(false) };
    let deadline = Instant::now() + migration.playbook.patience;
    let topics = loop {
        let topics = migration
            .destination
            .forwarding(migration.playbook, Some(mirror.names()), Reach::Topics)
            .await?
            .topics;
        if topics.iter().all(|topic| topic.switch == SwitchPhase::Unknown) {
            break topics;
        }
        if Instant::now() > deadline {
            return Err(Failure::unfinished("a switch is still under way, or being called off")
                .remedy("The brokers end it by themselves, once they reach the source."));
        }
        sleep(POLL_INTERVAL).await;
    };
    if topics.iter().any(|topic| topic.state != ForwardingState::Switched) {
        return Ok(false);
    }
    migration.stop_decided.cancel();
    let mut fence = journal.history().cutover().source_fence.clone();
    fence.extend(topics.into_iter().map(|topic| topic.fence));
    journal.record(Entry::Forwarded)?;
    journal.record(Entry::FenceDecided { side: Side::Source, fence })?;
    journal.record(Entry::StopDecided { source: None, warnings: Vec::new() })?;
    fence::freeze(migration, journal).await?;

    let partitions = Vec::from_iter(mirror.partitions.into_keys());
    let (source, groups) = (&migration.source, &migration.whole.groups);
    let (partitions, positions) = tokio::try_join!(
        source.bounds(&partitions),
        source.positions(groups, &migration.playbook.topics)
    )?;
    let mut stop = await_stop(migration, Some(Measured { partitions, positions })).await?;
    let topics = BTreeSet::from_iter(stop.cuts.keys().map(|partition| &*partition.topic));
    let mut running = journal.history().cutover().switch.clone().unwrap_or_default();
    running.extend(migration.destination.readers_of(&topics).await?.into_iter().map(|it| it.group));
    hand_over_in_other_waves(migration, journal, &running).await?;
    journal.record(Entry::GroupsMoved(wind_back(&mut stop, &running)))?;
    journal.record(Entry::Stopped(stop)).map(|()| true)
}

/// A group moves whole, so its positions in the topics of later waves have left the source too.
async fn hand_over_in_other_waves(
    migration: &Migration<'_>,
    journal: &mut Journal,
    running: &BTreeSet<String>,
) -> Result<()> {
    let (whole, own) = (migration.whole, &migration.playbook.wave);
    if own.is_none() || running.is_empty() {
        return Ok(());
    }
    let mut waves = BTreeMap::<_, Positions>::new();
    let settled = journal.history().settle(whole);
    let all = migration.source.positions(&whole.groups, &whole.topics).await?;
    for (group, positions) in all.into_iter().filter(|(group, _)| running.contains(group)) {
        for (partition, position) in positions.0 {
            let wave = settled.wave_of(&partition.topic).map(|wave| wave.name.clone());
            if wave != *own && journal.history().part(wave.as_ref()).stop.is_none() {
                waves
                    .entry(wave)
                    .or_default()
                    .entry(group.clone())
                    .or_default()
                    .0
                    .insert(partition, position);
            }
        }
    }
    let recorded = waves.into_iter().try_for_each(|(wave, positions)| {
        journal.enter(&wave);
        journal.record(Entry::GroupsMoved(positions))
    });
    journal.enter(own);
    recorded
}

/// Takes out of `stop` what has happened since the decision, since nothing stands still to be
/// measured. Returns the positions of the running groups at the decision.
fn wind_back(stop: &mut Stop, running: &BTreeSet<String>) -> Positions {
    // The brokers have seen both logs end at the cut, so anything more was written after it.
    for cut in stop.cuts.0.values_mut() {
        let cap = |offset| cut.copied.min(offset);
        cut.source = cut.source.map(|Bounds { start, stable, end, written }| Bounds {
            start: cap(start),
            stable: cap(stable),
            end: cap(end),
            written: cap(written),
        });
    }
    let mut moved = Positions::new();
    for group in running {
        let at_cut = stop.source_positions.as_ref().and_then(|it| it.get(group));
        let mut positions = stop.destination_positions.remove(group).unwrap_or_default();
        // A position below the source's stays as it is, so that the account finds it.
        positions.0.retain(|partition, position| {
            let then = at_cut.and_then(|it| it.get(partition));
            then.inspect(|then| position.0 = position.0.min(then.0)).is_some()
        });
        moved.insert(group.clone(), positions.clone());
        stop.destination_positions.insert(group.clone(), positions);
    }
    moved
}
