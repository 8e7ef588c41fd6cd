//! `migrate run`: the unfinished steps, in order, each between two journal entries.

use std::time::Instant;

use super::{Job, summary, until_interrupted};
use crate::failure::{Failure, Result, Standing};
use crate::journal::{Entry, FinishedStep, Journal, Outcome};
use crate::migration::Migration;
use crate::outage::Outages;
use crate::playbook::{Action, Side, Step};
use crate::report::{Event, Report};
use crate::steps::{self, Operator};

pub async fn run(job: &Job, operator: &mut impl Operator, report: &Report) -> Result<()> {
    let mut journal = Journal::open(&job.state_dir, &job.playbook.name)?;
    job.refuse_changes(journal.history())?;
    let migration = Migration::new(&job.playbook, report);
    migration.announce();

    let was_finished = journal.history().finished.len() == job.playbook.steps.len();
    if !was_finished {
        let result = until_interrupted(run_steps(job, &migration, &mut journal, operator)).await;
        result.map_err(|failure| {
            let state = summary::standing(&job.playbook, journal.history());
            let standing = Standing { state, next: job.resume_command() };
            Failure { standing: Some(Box::new(standing)), ..failure }
        })?;
    }
    report.emit(Event::Summary(&summary::of_run(&job.playbook, journal.history(), was_finished)));
    Ok(())
}

async fn run_steps(
    job: &Job,
    migration: &Migration<'_>,
    journal: &mut Journal,
    operator: &mut impl Operator,
) -> Result<()> {
    let (steps, report) = (&job.playbook.steps, migration.report);
    let done = journal.history().finished.len();
    if done > 0 {
        report.note(format!("resuming at step {} of {}", done + 1, steps.len()));
    }
    // Reach the clusters before a question or a hook stops anyone's applications.
    if let Some(first) = steps[done..].iter().find(|step| step.action.needs_destination()) {
        pin_clusters(migration, journal, first.action.needs_source()).await?;
    }

    for (number, step) in (1..).zip(steps).skip(done) {
        report.emit(Event::StepStarted { number, of: steps.len(), step: step.name });
        warn_of_half_run_hook(step, journal, report);
        journal.record(Entry::StepStarted { step: step.name.to_owned() })?;
        let began = Instant::now();
        let outcome =
            perform(job, step, migration, journal, operator).await.inspect_err(|failure| {
                // The step's own failure matters more than one to write it down.
                drop(journal.record(Entry::StepFailed { message: failure.message.clone() }));
            })?;
        journal.record(Entry::StepFinished(FinishedStep {
            step: step.name.to_owned(),
            fingerprint: step.fingerprint.clone(),
            at_cut: journal.history().stop.is_some(),
            outcome: outcome.clone(),
        }))?;
        outcome.warnings.iter().for_each(|warning| report.warn(warning));
        report.step_finished(number, step.name, &outcome.message, began);
    }
    Ok(())
}

async fn perform(
    job: &Job,
    step: &Step,
    migration: &Migration<'_>,
    journal: &mut Journal,
    operator: &mut impl Operator,
) -> Result<Outcome> {
    let mut outages = Outages::new(job.playbook.patience, migration.report);
    loop {
        let attempt = async {
            if step.action.needs_destination() {
                pin_clusters(migration, journal, step.action.needs_source()).await?;
            }
            steps::perform(&step.action, migration, journal, &job.state_dir, operator).await
        };
        match attempt.await {
            Ok(outcome) => return Ok(outcome),
            Err(failure) => outages.ride_out(failure).await?,
        }
    }
}

async fn pin_clusters(
    migration: &Migration<'_>,
    journal: &mut Journal,
    with_source: bool,
) -> Result<()> {
    let ids = migration.identify(journal.history(), with_source).await?;
    // Before pinning, so that correcting a wrong address needs no new journal.
    let source_id = ids.get(&Side::Source).or(journal.history().cluster_ids.get(&Side::Source));
    migration.refuse_foreign_mirror(source_id).await?;
    for (side, cluster_id) in ids {
        if !journal.history().cluster_ids.contains_key(&side) {
            journal.record(Entry::Pinned { side, cluster_id })?;
        }
    }
    Ok(())
}

fn warn_of_half_run_hook(step: &Step, journal: &Journal, report: &Report) {
    let attempt = journal.history().attempt.as_ref();
    let was_cut_off = attempt.is_some_and(|it| it.step == step.name && it.failure.is_none());
    if was_cut_off && matches!(step.action, Action::Run { .. }) {
        report.warn("the last run was cut off during this command, which now runs again");
    }
}
