//! One step of a run, between two journal entries.

use std::time::Instant;

use tokio::time::sleep;

use super::edits;
use crate::clusters::Migration;
use crate::commands::job::Job;
use crate::failure::{Failure, Result};
use crate::journal::{Entry, FinishedStep, Journal, Outcome};
use crate::judge::Occasion;
use crate::playbook::{Action, Side, Step};
use crate::report::{Event, Reporter};
use crate::steps::{self, Operator, Outages, ReadAhead, pause};
use crate::words::some_of;

/// `migration` is about the step's wave, which the journal has entered.
pub async fn run(
    job: &Job,
    step: &Step,
    migration: &Migration<'_>,
    journal: &mut Journal,
    operator: &mut impl Operator,
) -> Result<()> {
    assert_eq!(journal.history().wave, step.wave, "a step is recorded under its own wave");
    let reporter = migration.reporter;
    let number = step.number;
    // Once the applications are stopped, an edit is no reason to keep them waiting.
    let mut pauses =
        job.playbook.pauses().filter(|it| job.playbook.steps[it.stop].wave == step.wave);
    let is_before_pause = pauses.next().is_none_or(|it| number <= it.first + 1);
    if let Some(wave) = step.wave.as_ref().filter(|_| is_before_pause) {
        edits::refuse_of_wave(job, wave, journal.history())?;
    }
    if step.action.hands_over() && job.playbook.pauses().any(|it| it.first + 1 == number) {
        refuse_hopeless_pause(step, migration, journal).await?;
    }
    let of = job.playbook.steps.len();
    let wave = step.wave.as_deref();
    reporter.emit(Event::StepStarted { number, of, step: step.name, wave });
    warn_of_half_run_hook(step, journal, reporter);
    // Another run may have begun a wave by a newer playbook.
    journal.decide(|history| {
        let fits = history.check_part(step.wave.as_ref(), &job.playbook);
        fits.map_err(|mistake| Failure::in_playbook(&job.playbook.path, mistake))?;
        Ok(Some(Entry::StepStarted { step: step.name.to_owned() }))
    })?;
    let began = Instant::now();
    let outcome = within_max_pause(job, step, migration, journal, operator).await;
    let outcome =
        match outcome.and_then(|it| refuse_to_begin_edited(job, step, journal).map(|()| it)) {
            Ok(outcome) => outcome,
            Err(failure) => return Err(after_failure(migration, journal, failure).await),
        };
    journal.record(Entry::StepFinished(FinishedStep {
        step: step.name.to_owned(),
        fingerprint: step.fingerprint.clone(),
        at_cut: journal.history().stop().is_some(),
        outcome: outcome.clone(),
    }))?;
    outcome.warnings.iter().for_each(|warning| reporter.warn(warning));
    reporter.step_finished(number, step.name, &outcome.message, began);
    Ok(())
}

/// A wave may be edited until its first step has finished, and so also while that step waits.
fn refuse_to_begin_edited(job: &Job, step: &Step, journal: &mut Journal) -> Result<()> {
    journal.refresh()?;
    let history = journal.history();
    let cutover = journal.history().cutover();
    let is_free = step.index == 0 && !cutover.is_under_way() && cutover.stop.is_none();
    match step.wave.as_ref().filter(|_| is_free) {
        Some(wave) => edits::refuse_of_wave(job, wave, history),
        None => Ok(()),
    }
}

/// What would keep the promotion from happening should be known before anyone stops applications.
async fn refuse_hopeless_pause(
    step: &Step,
    migration: &Migration<'_>,
    journal: &mut Journal,
) -> Result<()> {
    // A hook that was cut off may have stopped them already.
    if matches!(step.action, Action::Run { .. }) && journal.history().attempt_at(step).is_some() {
        return Ok(());
    }
    let account =
        steps::settle(migration, journal, Occasion::Pause, migration.playbook.patience).await?;
    account.require_closed("the cutover cannot begin")
}

async fn within_max_pause(
    job: &Job,
    step: &Step,
    migration: &Migration<'_>,
    journal: &mut Journal,
    operator: &mut impl Operator,
) -> Result<Outcome> {
    // A script that is cut off leaves the applications in a state that nobody knows.
    let is_hook = matches!(step.action, Action::Run { .. });
    let Some(left) = pause::time_left(migration.playbook, journal.history()).filter(|_| !is_hook)
    else {
        return perform(job, step, migration, journal, operator).await;
    };
    if !left.is_zero() {
        tokio::select! {
            result = perform(job, step, migration, journal, operator) => return result,
            Some(()) = migration.stop_decided.run_until_cancelled(sleep(left)) => {}
        }
    }
    Err(pause::overrun(migration).await)
}

/// A run that ends cannot keep to `max_pause`, so it gives the pause up first.
async fn after_failure(
    migration: &Migration<'_>,
    journal: &mut Journal,
    failure: Failure,
) -> Failure {
    // The step's own failure matters more than one to write it down.
    drop(journal.record(Entry::StepFailed { message: failure.message.clone() }));
    if pause::time_left(migration.playbook, journal.history()).is_none()
        || pause::is_stopped_elsewhere(migration).await
    {
        return failure;
    }
    match pause::give_up(migration, journal).await {
        Ok(lifted) => {
            migration.reporter.note(lifted);
            let remedy = failure.remedy.as_ref().map(|it| format!(" For that run: {it}"));
            let moved = some_of(journal.history().cutover().moved_groups.keys());
            let staying = (!moved.is_empty()).then(|| {
                format!(" The groups that have moved ({moved}) stay on the destination, unless you roll back.")
            });
            failure.remedy(format!(
                "The cutover is called off: start the applications on the source again.{} The next \
                 run begins the pause anew.{}",
                staying.unwrap_or_default(),
                remedy.unwrap_or_default()
            ))
        }
        Err(second) => {
            migration.reporter.warn(format!("could not lift the fence: {second}"));
            failure
        }
    }
}

async fn perform(
    job: &Job,
    step: &Step,
    migration: &Migration<'_>,
    journal: &mut Journal,
    operator: &mut impl Operator,
) -> Result<Outcome> {
    let read_ahead = ReadAhead::beside(step, job.steps(), migration, journal);
    let attempt = async || {
        if step.action.needs_destination() {
            pin_clusters(migration, journal, step.action.needs_source()).await?;
        }
        steps::perform(step, migration, journal, operator).await
    };
    let work = Outages::new(job.playbook.patience, migration.reporter).repeat(attempt);
    let Some(mut read_ahead) = read_ahead else { return work.await };
    tokio::select! {
        biased;
        outcome = work => outcome,
        never = Box::pin(read_ahead.follow()) => match never {},
    }
}

pub async fn pin_clusters(
    migration: &Migration<'_>,
    journal: &mut Journal,
    with_source: bool,
) -> Result<()> {
    let ids = migration.identify(journal.history(), with_source).await?;
    // This comes before pinning, so that correcting a wrong address needs no new journal.
    let source_id = ids.get(&Side::Source).or(journal.history().cluster_ids.get(&Side::Source));
    migration.refuse_foreign_mirror(source_id).await?;
    journal.pin(ids)
}

fn warn_of_half_run_hook(step: &Step, journal: &Journal, reporter: &Reporter) {
    let was_cut_off = journal.history().attempt_at(step).is_some_and(|it| it.failure.is_none());
    if was_cut_off && matches!(step.action, Action::Run { .. }) {
        reporter.warn("the last run was cut off during this command, which now runs again");
    }
}
