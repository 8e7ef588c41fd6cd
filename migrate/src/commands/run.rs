//! `migrate run`: the unfinished steps, in order, each between two journal entries.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::fences::Fences;
use super::{Job, budget, dossier, summary, until_interrupted};
use crate::account::{Account, Occasion};
use crate::failure::{Failure, Result, Standing};
use crate::journal::{Entry, FinishedStep, Journal, Outcome};
use crate::lease::Lease;
use crate::migration::Migration;
use crate::outage::Outages;
use crate::playbook::{Action, Side, Step};
use crate::report::{Event, Report};
use crate::steps::{self, Operator};

pub async fn run(job: &Job, operator: &mut impl Operator, report: &Report) -> Result<()> {
    let mut journal = Journal::open(&job.state_dir, &job.playbook.name)?;
    job.refuse_changes(journal.history())?;
    job.refuse_rolled_back(journal.history())?;
    let migration = Migration::new(&job.playbook, report);
    migration.announce();

    let was_finished = journal.history().finished.len() == job.playbook.steps.len();
    let mut lease = Lease::new(&migration.destination, &job.playbook.name, &job.state_dir)?;
    let result = until_interrupted(async {
        if was_finished {
            report.note("every step has run already, so only the account is drawn again");
            return close(&migration, &mut journal, Duration::ZERO).await;
        }
        reach_clusters(&migration, &mut journal, &mut lease).await?;
        journal.record(Entry::Accounted { is_closed: false })?;
        dossier::under_way(job, journal.history(), "A run", report);
        lease
            .during(async {
                run_steps(job, &migration, &mut journal, operator).await?;
                close(&migration, &mut journal, job.playbook.patience).await
            })
            .await
    })
    .await;
    lease.release().await;

    let (account, failure) = match result {
        Ok(account) => {
            let failure =
                account.as_ref().and_then(|it| it.require_closed("not everything has moved").err());
            (account, failure)
        }
        // The report in this folder is about other clusters, and stays true of them.
        Err(failure) if failure.is_stranger => return Err(failure),
        Err(failure) => (None, Some(failure)),
    };
    if let Some(failure) = &failure {
        steps::remember_losses(&failure.findings, &mut journal)
            .unwrap_or_else(|it| report.warn(it.message));
    }
    let history = journal.history();
    account.iter().flat_map(|it| &it.items).for_each(|it| report.write_json(&Event::Accounted(it)));
    let fences = Fences::look(&migration, history).await;
    if let Some(failure) = failure {
        let state = summary::standing(job, history, &fences);
        // The report is the proof to keep, also once the source has been switched off.
        if history.is_in_doubt || !was_finished {
            dossier::of_failure(job, history, account.as_ref(), &failure, &state, report);
        }
        let standing = Standing { state, next: job.command("run") };
        return Err(Failure { standing: Some(Box::new(standing)), ..failure });
    }
    let summary = summary::of_run(&job.playbook, history, account.as_ref(), &fences);
    report.emit(Event::Summary(&summary));
    dossier::of_run(job, history, account.as_ref(), summary, report);
    Ok(())
}

/// Draws the account that the exit code rests on, unless the playbook touches no cluster.
async fn close(
    migration: &Migration<'_>,
    journal: &mut Journal,
    patience: Duration,
) -> Result<Option<Account>> {
    let mut account = None;
    if migration.playbook.actions().any(Action::needs_destination) {
        account = Some(steps::settle(migration, journal, Occasion::End, patience).await?);
    }
    let is_closed = account.as_ref().is_none_or(|it| it.open_items().next().is_none());
    if is_closed == journal.history().is_in_doubt
        && !account.as_ref().is_some_and(Account::is_blind)
    {
        journal.record(Entry::Accounted { is_closed })?;
    }
    Ok(account)
}

/// Before a question or a hook stops anyone's applications.
async fn reach_clusters(
    migration: &Migration<'_>,
    journal: &mut Journal,
    lease: &mut Lease,
) -> Result<()> {
    let (steps, done) = (&migration.playbook.steps, journal.history().finished.len());
    if done > 0 {
        migration.report.note(format!("resuming at step {} of {}", done + 1, steps.len()));
    }
    if let Some(first) = steps[done..].iter().find(|step| step.action.needs_destination()) {
        pin_clusters(migration, journal, first.action.needs_source()).await?;
        lease.take().await?;
    }
    Ok(())
}

async fn run_steps(
    job: &Job,
    whole: &Migration<'_>,
    journal: &mut Journal,
    operator: &mut impl Operator,
) -> Result<()> {
    let (steps, report) = (&job.playbook.steps, whole.report);
    for (number, step) in (1..).zip(steps).skip(journal.history().finished.len()) {
        let wave = step.wave.as_deref();
        let part = journal.history().settle(&job.playbook).in_wave(wave);
        let migration = whole.for_part(&part);
        if job.playbook.pauses().any(|it| it.first + 1 == number) && step.action.hands_over() {
            refuse_hopeless_pause(&migration, journal).await?;
        }
        report.emit(Event::StepStarted { number, of: steps.len(), step: step.name, wave });
        warn_of_half_run_hook(step, journal, report);
        journal.enter(&step.wave)?;
        journal.record(Entry::StepStarted { step: step.name.to_owned() })?;
        let began = Instant::now();
        let outcome = match within_budget(job, step, &migration, journal, operator).await {
            Ok(outcome) => outcome,
            Err(failure) => return Err(after_failure(&migration, journal, failure).await),
        };
        journal.record(Entry::StepFinished(FinishedStep {
            step: step.name.to_owned(),
            fingerprint: step.fingerprint.clone(),
            at_cut: journal.history().stop().is_some(),
            outcome: outcome.clone(),
        }))?;
        outcome.warnings.iter().for_each(|warning| report.warn(warning));
        report.step_finished(number, step.name, &outcome.message, began);
    }
    Ok(())
}

/// What would keep the promotion from happening should be known before anyone stops applications.
async fn refuse_hopeless_pause(migration: &Migration<'_>, journal: &mut Journal) -> Result<()> {
    // After a crash in this step, they may be stopped already.
    if journal.history().attempt.is_some() {
        return Ok(());
    }
    let account =
        steps::settle(migration, journal, Occasion::Pause, migration.playbook.patience).await?;
    account.require_closed("the cutover cannot begin")
}

async fn within_budget(
    job: &Job,
    step: &Step,
    migration: &Migration<'_>,
    journal: &mut Journal,
    operator: &mut impl Operator,
) -> Result<Outcome> {
    // A script that is cut off leaves the applications in a state that nobody knows.
    let is_hook = matches!(step.action, Action::Run { .. });
    let Some(left) = budget::time_left(migration.playbook, journal.history()).filter(|_| !is_hook)
    else {
        return perform(job, step, migration, journal, operator).await;
    };
    if !left.is_zero() {
        tokio::select! {
            result = perform(job, step, migration, journal, operator) => return result,
            Some(()) = migration.budget.run_until_cancelled(sleep(left)) => {}
        }
    }
    Err(budget::overrun(migration).await)
}

/// A run that ends cannot keep to `max_pause`, so it gives the pause up first.
async fn after_failure(
    migration: &Migration<'_>,
    journal: &mut Journal,
    failure: Failure,
) -> Failure {
    // The step's own failure matters more than one to write it down.
    drop(journal.record(Entry::StepFailed { message: failure.message.clone() }));
    if budget::time_left(migration.playbook, journal.history()).is_none()
        || budget::is_stopped_elsewhere(migration).await
    {
        return failure;
    }
    match budget::give_up(migration, journal).await {
        Ok(lifted) => {
            migration.report.note(lifted);
            let remedy = failure.remedy.as_ref().map(|it| format!(" For that run: {it}"));
            failure.remedy(format!(
                "The cutover is called off: start the applications on the source again. The next \
                 run begins the pause anew.{}",
                remedy.unwrap_or_default()
            ))
        }
        Err(second) => {
            migration.report.warn(format!("could not lift the fence: {second}"));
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
    let attempt = async || {
        if step.action.needs_destination() {
            pin_clusters(migration, journal, step.action.needs_source()).await?;
        }
        steps::perform(&step.action, migration, journal, &job.state_dir, operator).await
    };
    Outages::new(job.playbook.patience, migration.report).repeat(attempt).await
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
