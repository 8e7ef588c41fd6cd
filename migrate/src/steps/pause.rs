//! The applications' pause: how long it took, and what happens when it takes too long.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, timeout};

use super::fence;
use super::outage::Outages;
use crate::clusters::Migration;
use crate::clusters::clients::BlockingClients;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Entry, History, Journal};
use crate::judge::PauseTaken;
use crate::playbook::{Action, Pause, Playbook, Step};
use crate::words;

/// Applications are waiting, so the reasons get no longer than this.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(5);

/// The pause that has begun and can still be given up, if there is one.
fn under_way(playbook: &Playbook, history: &History) -> Option<Pause> {
    let step = |at: usize| &playbook.steps[at];
    playbook.pauses().filter(|pause| step(pause.stop).wave == playbook.wave).find(|pause| {
        let first = step(pause.first);
        let has_begun = history.done(first).is_some() || history.attempt_at(first).is_some();
        has_begun && history.done(step(pause.stop)).is_none()
    })
}

/// A question may wait for hours with the applications running, so it counts from its answer.
fn start_of(pause: Pause, playbook: &Playbook, history: &History) -> Option<SystemTime> {
    let first = &playbook.steps[pause.first];
    let is_question = matches!(first.action, Action::Confirm { .. });
    match history.done(first) {
        Some(done) if is_question => Some(done.ended),
        Some(done) => Some(done.began),
        None => history.attempt_at(first).filter(|_| !is_question).map(|attempt| attempt.began),
    }
}

/// What is left of `max_pause`, while it applies.
pub fn time_left(playbook: &Playbook, history: &History) -> Option<Duration> {
    let is_open = !history.cutover().is_stop_decided && history.stop().is_none();
    let pause = under_way(playbook, history).filter(|_| is_open)?;
    let used = start_of(pause, playbook, history)?.elapsed().unwrap_or_default();
    Some(playbook.max_pause?.saturating_sub(used))
}

pub async fn overrun(migration: &Migration<'_>) -> Failure {
    let limit = words::duration(migration.playbook.max_pause.unwrap_or_default());
    let mut blocking = BlockingClients::new(&migration.source);
    let began = Instant::now();
    let holdups = timeout(DIAGNOSIS_TIMEOUT, holdups(migration, &mut blocking)).await;
    let found = holdups.ok().and_then(Result::ok).unwrap_or_default();
    let time_left = DIAGNOSIS_TIMEOUT.saturating_sub(began.elapsed());
    let found = if found.is_empty() {
        blocking.recent_writes(time_left).await
    } else {
        blocking.named_within(found, time_left).await
    };
    Failure::unfinished(format!("the pause has used up its `max_pause` of {limit}")).findings(found)
}

async fn holdups(
    migration: &Migration<'_>,
    blocking: &mut BlockingClients,
) -> Result<Vec<Finding>> {
    let earlier = migration.progress().await?;
    blocking.watch(earlier.topics());
    let readers = migration.source.readers_of(&earlier.topics()).await?;
    tokio::time::sleep(DIAGNOSIS_TIMEOUT / 5).await;
    let progress = migration.progress().await?;
    let mut found = progress.obstacles(migration.playbook);
    found.extend(progress.written_since(&earlier.source));
    found.extend(readers.iter().map(|it| it.finding(&migration.source)));
    Ok(found)
}

/// Whether someone else has made the destination writable, as far as it tells in time.
pub async fn is_stopped_elsewhere(migration: &Migration<'_>) -> bool {
    let mirror = timeout(DIAGNOSIS_TIMEOUT, migration.mirror_if_any()).await;
    matches!(mirror, Ok(Ok(Some(mirror))) if !mirror.stopped_topics.is_empty())
}

/// Lifts the fence, and has the next run begin the pause anew.
pub async fn give_up(migration: &Migration<'_>, journal: &mut Journal) -> Result<String> {
    // This comes first, so that no crash leaves a fence that is gone counting as a step that is
    // done.
    if let Some(to) = first_to_repeat(migration.playbook, journal.history()) {
        journal.record(Entry::WaveRewound { to })?;
    }
    let outages = Outages::new(migration.playbook.patience, migration.reporter);
    let lifted = outages.repeat(async || fence::unfence_source(migration, journal).await).await?;
    lifted.warnings.iter().for_each(|warning| migration.reporter.warn(warning));
    Ok(lifted.message)
}

/// The start of this wave's pause, or the step of an earlier fence that still stands.
fn first_to_repeat(playbook: &Playbook, history: &History) -> Option<usize> {
    let has_begun =
        |step: &&Step| history.done(step).is_some() || history.attempt_at(step).is_some();
    let begun = playbook.steps_of(playbook.wave.as_deref()).filter(has_begun);
    let fence = begun.filter(|step| step.name == "fence_source").last();
    let fence = fence.filter(|_| !history.cutover().source_fence.is_empty());
    let pause = under_way(playbook, history).map(|pause| &playbook.steps[pause.first]);
    pause.into_iter().chain(fence).map(|step| step.index).min()
}

/// The pauses that are over.
pub fn taken(playbook: &Playbook, history: &History) -> Vec<PauseTaken> {
    let taken = playbook.pauses().filter_map(|pause| {
        let wave = &playbook.steps[pause.last].wave;
        let last = history.done(&playbook.steps[pause.last])?;
        let first = history.done(&playbook.steps[pause.first])?;
        let length = last.ended.duration_since(start_of(pause, playbook, history)?).ok()?;
        let from = if first.step == "confirm" { "the answer to" } else { "the start of" };
        let of_wave = wave.as_ref().map(|wave| format!(" of wave {wave}")).unwrap_or_default();
        let message = format!(
            "The pause{of_wave} took {}, from {from} step {} ({}) to the end of step {} ({}).",
            words::duration(length),
            pause.first + 1,
            first.step,
            pause.last + 1,
            last.step
        );
        Some(PauseTaken { wave: wave.clone(), seconds: words::seconds(length), message })
    });
    taken.collect()
}
