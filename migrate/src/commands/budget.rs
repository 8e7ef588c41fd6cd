//! The applications' pause: how long it took, and what happens when it takes too long.

use std::time::{Duration, SystemTime};

use tokio::time::timeout;

use crate::failure::{Failure, Finding, Result};
use crate::journal::{Entry, History, Journal};
use crate::migration::Migration;
use crate::outage::Outages;
use crate::playbook::{Action, Pause, Playbook};
use crate::report::PauseTaken;
use crate::report::words;
use crate::steps;
use crate::survey::Survey;

/// Applications are waiting, so the reasons get no longer than this.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(5);

/// The pause that has begun and can still be given up, if there is one.
fn under_way(playbook: &Playbook, history: &History) -> Option<Pause> {
    let at = history.finished.len();
    playbook.pauses().find(|pause| {
        let has_begun = at > pause.first || (at == pause.first && history.attempt.is_some());
        has_begun && at <= pause.stop
    })
}

/// A question may wait for hours with the applications running, so it counts from its answer.
fn start_of(pause: Pause, playbook: &Playbook, history: &History) -> Option<SystemTime> {
    let is_question = matches!(playbook.steps[pause.first].action, Action::Confirm { .. });
    match history.finished.get(pause.first) {
        Some(done) if is_question => Some(done.ended),
        Some(done) => Some(done.began),
        None => history.attempt.as_ref().filter(|_| !is_question).map(|attempt| attempt.began),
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
    let holdups = timeout(DIAGNOSIS_TIMEOUT, holdups(migration)).await;
    Failure::unfinished(format!("the pause has used up its `max_pause` of {limit}"))
        .findings(holdups.ok().and_then(Result::ok).unwrap_or_default())
}

async fn holdups(migration: &Migration<'_>) -> Result<Vec<Finding>> {
    let earlier = Survey::take(migration).await?;
    let readers = migration.source.readers_of(&earlier.topics()).await?;
    tokio::time::sleep(DIAGNOSIS_TIMEOUT / 5).await;
    let survey = Survey::take(migration).await?;
    let mut found = survey.not_copying();
    found.extend(survey.unequal());
    found.extend(survey.in_doubt());
    found.extend(survey.open_transactions(migration.playbook));
    found.extend(survey.written_since(&earlier.source));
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
    // First, so that no crash leaves a fence that is gone counting as a step that is done.
    if let Some(to) = first_to_repeat(migration.playbook, journal.history()) {
        journal.record(Entry::Rewound { to })?;
    }
    let outages = Outages::new(migration.playbook.patience, migration.report);
    let lifted = outages.repeat(async || steps::unfence_source(migration, journal).await).await?;
    lifted.warnings.iter().for_each(|warning| migration.report.warn(warning));
    Ok(lifted.message)
}

/// The start of this wave's pause, or the step of an earlier fence that still stands.
fn first_to_repeat(playbook: &Playbook, history: &History) -> Option<usize> {
    let is_ours = |at: &usize| playbook.steps[*at].wave == playbook.wave;
    let begun = history.finished.len() + usize::from(history.attempt.is_some());
    let fence = (0..begun.min(playbook.steps.len()))
        .filter(is_ours)
        .rfind(|at| playbook.steps[*at].name == "fence_source")
        .filter(|_| !history.cutover().source_fence.is_empty());
    let pause = under_way(playbook, history).map(|pause| pause.first).filter(is_ours);
    pause.into_iter().chain(fence).min()
}

/// The pauses that are over.
pub fn taken(playbook: &Playbook, history: &History) -> Vec<PauseTaken> {
    let taken = playbook.pauses().filter_map(|pause| {
        let (last, first) = (history.finished.get(pause.last)?, &history.finished[pause.first]);
        let length = last.ended.duration_since(start_of(pause, playbook, history)?).ok()?;
        let from = if first.step == "confirm" { "the answer to" } else { "the start of" };
        let of_wave = last.wave.as_ref().map(|wave| format!(" of wave {wave}")).unwrap_or_default();
        let message = format!(
            "The pause{of_wave} took {}, from {from} step {} ({}) to the end of step {} ({}).",
            words::duration(length),
            pause.first + 1,
            first.step,
            pause.last + 1,
            last.step
        );
        Some(PauseTaken { wave: last.wave.clone(), seconds: words::seconds(length), message })
    });
    taken.collect()
}
