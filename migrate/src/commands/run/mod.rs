//! `migrate run`: the steps that are left, of one wave or of all, and then the account.

mod edits;
mod order;
mod step;
mod wave;

use std::time::Duration;

use super::job::Job;
use super::reports::ReportWriter;
use super::signals::until_interrupted;
use super::summary;
use crate::clusters::fence::Fences;
use crate::clusters::{Lease, Migration};
use crate::failure::{Failure, NextSteps, Result};
use crate::journal::{Entry, Journal, Lock, LockScope, Running};
use crate::judge::{Account, Occasion};
use crate::playbook::{Action, Step};
use crate::report::{Ending, Event, Reporter};
use crate::steps::{self, Operator};

pub async fn run(job: &Job, operator: &mut impl Operator, reporter: &Reporter) -> Result<()> {
    let scope = job.wave.as_deref().map_or(LockScope::Whole, LockScope::Wave);
    let _lock = Lock::take(&job.state_dir, scope).await?;
    let mut journal = Journal::open(&job.state_dir, &job.playbook.name)?;
    journal.fit(&job.playbook)?;
    if job.wave.is_some() {
        journal.withdraw_question(&job.wave)?;
    }
    job.refuse_half_rollback(journal.history())?;
    let migration = Migration::new(&job.playbook, reporter).focused_on(job.wave.as_ref());
    let mut run = Run { job, migration, journal, wave: None, locks: Vec::new() };
    let left: Vec<_> =
        job.steps().filter(|it| run.journal.history().is_left(it, &job.playbook)).collect();
    run.refuse_rivals(&left)?;
    run.migration.announce();

    let mut lease = Lease::new(&run.migration.destination, &job.playbook.name, &job.state_dir)?;
    let result = until_interrupted(async {
        if left.is_empty() {
            reporter.note("every step has run already, so only the account is drawn again");
            return run.close(Duration::ZERO).await;
        }
        run.reach_clusters(&left, &mut lease).await?;
        run.journal.record(Entry::Accounted { is_closed: false })?;
        ReportWriter::new(job, reporter).under_way(&mut run.journal, None, "A run");
        let work = async {
            run.run_in_order(&left, operator).await?;
            run.close(job.playbook.patience).await
        };
        lease.during(work).await
    })
    .await;
    lease.release().await;
    run.conclude(result, left.is_empty()).await
}

struct Run<'a> {
    job: &'a Job,
    migration: Migration<'a>,
    journal: Journal,
    /// The wave that it is in the middle of.
    wave: Option<String>,
    /// What it holds for now, besides the lock of its job.
    locks: Vec<Lock>,
}

impl Run<'_> {
    /// A run of everything would come to that wave later, when applications may be stopped.
    fn refuse_rivals(&self, left: &[&Step]) -> Result<()> {
        let running = Running::look(&self.job.state_dir);
        let mut waves = left.iter().filter_map(|step| step.wave.as_ref());
        match waves.find(|wave| self.job.wave.is_none() && running.has(Some(wave))) {
            Some(wave) => Err(Lock::refusal(&self.job.state_dir, LockScope::Wave(wave))
                .remedy("Let it end, or run the other waves one by one, with --wave.")),
            None => Ok(()),
        }
    }

    /// Reaches the clusters before a question or a hook stops anyone's applications.
    async fn reach_clusters(&mut self, left: &[&Step], lease: &mut Lease) -> Result<()> {
        let history = self.journal.history();
        let all = self.job.playbook.steps.len();
        if self.job.steps().any(|step| !history.is_left(step, &self.job.playbook)) {
            self.migration.reporter.note(format!("resuming at step {} of {all}", left[0].number));
        }
        let restarts = left.iter().any(|it| history.part(it.wave.as_ref()).rolled_back.is_some());
        let first = left.iter().find(|step| step.action.needs_destination());
        if first.is_some() || restarts {
            let with_source = restarts || first.is_some_and(|step| step.action.needs_source());
            step::pin_clusters(&self.migration, &mut self.journal, with_source).await?;
            if with_source {
                self.migration.release_coordinators().await?;
            }
            lease.take().await?;
        }
        Ok(())
    }

    /// Draws the account that the exit code rests on, unless the playbook touches no cluster.
    async fn close(&mut self, patience: Duration) -> Result<Option<Account>> {
        if self.job.wave.is_some() {
            self.wave.clone_from(&self.job.wave);
            return self.account(&self.migration.clone(), patience).await;
        }
        self.hold_all_waves().await?;
        let account = self.account(&self.migration.clone(), patience).await?;
        let is_closed = account.as_ref().is_none_or(|it| it.open_items().next().is_none());
        if is_closed {
            let job = self.job;
            for wave in job.playbook.waves.iter() {
                if self.journal.history().part(Some(&wave.name)).is_in_doubt() {
                    self.close_wave(wave).await?;
                }
            }
        }
        if is_closed == self.journal.history().is_in_doubt
            && !account.as_ref().is_some_and(Account::is_blind)
        {
            self.journal.record(Entry::Accounted { is_closed })?;
        }
        Ok(account)
    }

    async fn account(
        &mut self,
        migration: &Migration<'_>,
        patience: Duration,
    ) -> Result<Option<Account>> {
        if !self.job.playbook.actions().any(Action::needs_destination) {
            return Ok(None);
        }
        Box::pin(steps::settle(migration, &mut self.journal, Occasion::End, patience))
            .await
            .map(Some)
    }

    /// Says how the run has ended, and writes the reports.
    async fn conclude(mut self, result: Result<Option<Account>>, was_finished: bool) -> Result<()> {
        let job = self.job;
        let reporter = self.migration.reporter;
        let (account, failure) = match result {
            Ok(account) => {
                let failure = account.as_ref().and_then(|it| it.require_closed(NOT_MOVED).err());
                (account, failure)
            }
            // The report in this folder is about other clusters, and stays true of them.
            Err(failure) if failure.is_other_cluster => return Err(failure),
            Err(failure) => (None, Some(failure)),
        };
        account
            .iter()
            .flat_map(|it| &it.items)
            .for_each(|it| reporter.write_json(&Event::Accounted(it)));
        let fences = Fences::look(&self.migration, self.journal.history()).await;
        let reports = ReportWriter::new(job, reporter);
        let Some(failure) = failure else {
            let summary = summary::of_run(
                &job.playbook,
                job.wave.as_ref(),
                self.journal.history(),
                account.as_ref(),
                &fences,
            );
            if let Some(wave) = &job.wave {
                self.record_wave(wave, Some(&summary))?;
            }
            reporter.emit(Event::Summary(&summary));
            reports.of_success(
                &mut self.journal,
                job.wave.as_ref(),
                account.as_ref(),
                Ending::Finished,
                summary,
            );
            return Ok(());
        };

        steps::remember_losses(&failure.findings, &mut self.journal)
            .unwrap_or_else(|it| reporter.warn(it.message));
        // The reports are the proof to keep, also once the source has been switched off.
        let is_news = !was_finished || account.as_ref().is_some_and(|it| !it.is_blind());
        if is_news {
            self.doubt_waves(account.as_ref(), &failure, &fences);
        }
        let state =
            summary::unfinished_state(job, job.wave.as_ref(), self.journal.history(), &fences);
        if job.wave.is_none() && (is_news || self.journal.history().is_in_doubt) {
            reports.of_failure(&mut self.journal, None, account.as_ref(), &failure, &state);
        } else if is_news {
            reports.of_progress(&mut self.journal);
        }
        let next_steps = NextSteps { state, next: job.command("run") };
        Err(Failure { next_steps: Some(Box::new(next_steps)), ..failure })
    }
}

const NOT_MOVED: &str = "not everything has moved";
