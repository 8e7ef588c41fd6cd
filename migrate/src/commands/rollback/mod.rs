//! `migrate rollback`: makes the source the cluster to use again. It is safe to repeat.

mod verdict;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::job::Job;
use super::reports::ReportWriter;
use super::signals::until_interrupted;
use crate::clusters::fence::Fences;
use crate::clusters::observe::rollback;
use crate::clusters::{Lease, Migration};
use crate::failure::{Failure, NextSteps, Result};
use crate::journal::{Cutover, Entry, History, Journal, Lock, LockScope};
use crate::judge::Unseen;
use crate::judge::rollback::{Mirroring, RollbackFacts, draw};
use crate::playbook::{Action, Playbook, Side, Step};
use crate::report::{Ending, Event, Reporter};
use crate::steps::rollback::{Look, Rollback};
use crate::steps::{self, Operator, Outages, approval, pause};
use crate::words::some_of;

/// A destination that is down may be the reason for the rollback.
const DESTINATION_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(300);

pub async fn rollback(job: &Job, operator: &mut impl Operator, reporter: &Reporter) -> Result<()> {
    if job.history()?.cluster_ids.is_empty() {
        let message = format!("{} has no journal of a run", job.state_dir.display());
        return Err(Failure::bad_input(message).remedy("Give the --state-dir that the run had."));
    }
    let _locks = lock(job).await?;
    let mut journal = Journal::open(&job.state_dir, &job.playbook.name)?;
    journal.fit(&job.playbook)?;
    let wave = job.wave.as_deref();
    let mut parts = journal.history().settle(&job.playbook).parts();
    parts.retain(|part| job.covers(part.wave.as_ref()));
    parts.reverse();
    parts.iter().try_for_each(|part| journal.withdraw_question(&part.wave))?;
    let migration = Migration::new(&job.playbook, reporter).focused_on(job.wave.as_ref());
    migration.announce();
    let mut lease = Lease::new(&migration.destination, &job.playbook.name, &job.state_dir)?;
    let mut command = RollbackCommand {
        job,
        parts: &parts,
        rollback: Rollback { migration: &migration, wave, refusals: BTreeMap::new() },
        has_begun: &Cell::new(false),
        writable: Vec::new(),
    };
    let result = until_interrupted(async {
        match reach(&migration, &mut journal, &mut lease).await? {
            None => lease.during(command.undo(&mut journal, operator)).await.map(Some),
            Some(silence) => command.undo_blindly(&mut journal, silence).await,
        }
    })
    .await;
    lease.release().await;

    command.conclude(&mut journal, result).await
}

/// A rollback of all waves keeps every run out.
async fn lock(job: &Job) -> Result<Vec<Lock>> {
    let waves = job.playbook.waves.iter().filter(|wave| job.covers(Some(&wave.name)));
    let whole = [LockScope::Whole, LockScope::Shared].into_iter().filter(|_| job.wave.is_none());
    let mut locks = Vec::new();
    for scope in whole.chain(waves.map(|wave| LockScope::Wave(&wave.name))) {
        locks.push(Lock::take(&job.state_dir, scope).await?);
    }
    Ok(locks)
}

/// Returns why the destination does not answer, if it does not.
async fn reach(
    migration: &Migration<'_>,
    journal: &mut Journal,
    lease: &mut Lease,
) -> Result<Option<Failure>> {
    if let Err(failure) = migration.destination.impatient(DESTINATION_TIMEOUT).cluster_id().await {
        migration.reporter.warn(&failure.message);
        migration.source.pinned_id(journal.history()).await?;
        return Ok(Some(failure));
    }
    let ids = migration.identify(journal.history(), true).await?;
    // Apache Kafka may have taken the destination over.
    if migration.destination.can_mirror().await? {
        migration.refuse_foreign_mirror(ids.get(&Side::Source)).await?;
    }
    journal.pin(ids)?;
    lease.take().await.map(|()| None)
}

fn may_be_promoted(cutover: &Cutover) -> bool {
    cutover.is_stop_decided
        || cutover.switch.is_some()
        || cutover.stop.is_some()
        || cutover.destination_fence.is_some()
}

/// Returns the waves among `parts` that have a report.
fn begun_waves<'a>(parts: &'a [Playbook], history: &History) -> Vec<&'a String> {
    let waves = parts.iter().filter_map(|part| part.wave.as_ref());
    waves.filter(|wave| *history.part(Some(wave)) != Cutover::default()).collect()
}

struct RollbackCommand<'a> {
    job: &'a Job,
    parts: &'a [Playbook],
    rollback: Rollback<'a>,
    /// Something may have been changed.
    has_begun: &'a Cell<bool>,
    /// These topics were seen to be stopped, though the journal has no stop of them.
    writable: Vec<String>,
}

impl<'a> RollbackCommand<'a> {
    /// Replaces the reports before the first change, so that a kill leaves no stale success.
    fn beginning(&self) -> impl Fn(&mut Journal) + use<'a> {
        let parts = self.parts;
        let has_begun = self.has_begun;
        let reports = ReportWriter::new(self.job, self.rollback.migration.reporter);
        move |journal| {
            if !has_begun.replace(true) {
                for wave in
                    begun_waves(parts, journal.history()).into_iter().map(Some).chain([None])
                {
                    reports.under_way(journal, wave, "A rollback");
                }
            }
        }
    }

    /// Says how the rollback has ended, and writes the reports.
    async fn conclude(&self, journal: &mut Journal, result: Result<Option<Look>>) -> Result<()> {
        let job = self.job;
        let migration = self.rollback.migration;
        let reporter = migration.reporter;
        let reports = ReportWriter::new(job, migration.reporter);
        let (look, failure) = match result {
            Ok(look) => {
                let account = look.as_ref().map(|it| &it.assessment.account);
                let failure =
                    account.and_then(|it| it.require_closed("not everything is back").err());
                (look, failure)
            }
            // The report in this folder is about other clusters, and stays true of them.
            Err(failure) if failure.is_other_cluster && !self.has_begun.get() => {
                return Err(failure);
            }
            Err(failure) => (None, Some(failure)),
        };
        let account = look.as_ref().map(|it| &it.assessment.account);
        account
            .iter()
            .flat_map(|it| &it.items)
            .for_each(|it| reporter.write_json(&Event::Accounted(it)));
        let fences = Fences::look(migration, journal.history()).await;
        let others = if job.wave.is_none() {
            begun_waves(self.parts, journal.history())
        } else {
            Vec::new()
        };
        let reported = others.into_iter().map(Some).chain([job.wave.as_ref()]);

        let Some(failure) = failure else {
            for wave in reported {
                let summary = verdict::summary(
                    &self.rollback,
                    self.parts,
                    wave,
                    look.as_ref(),
                    journal.history(),
                    &fences,
                );
                if wave == job.wave.as_ref() {
                    reporter.emit(Event::Summary(&summary));
                }
                reports.of_success(journal, wave, account, Ending::RolledBack, summary);
            }
            return Ok(());
        };
        // A refusal that changed nothing leaves the run's reports, unless they are known to be
        // stale.
        let is_back = |part: &Playbook| {
            journal.history().part(part.wave.as_ref()).destination_fence.is_some()
        };
        let is_stale = !self.writable.is_empty() || self.parts.iter().any(is_back);
        let state = |journal: &Journal, wave| {
            verdict::state_after_failure(
                &job.playbook,
                wave,
                journal.history(),
                &fences,
                &self.writable,
            )
        };
        if self.has_begun.get() || account.is_some() || is_stale {
            for wave in reported {
                let state = state(journal, wave);
                reports.of_failure(journal, wave, account, &failure, &state);
            }
            if job.wave.is_some() {
                // The migration's report of its end is gone, and only a whole account brings it
                // back.
                if self.has_begun.get() {
                    drop(journal.record(Entry::Accounted { is_closed: false }));
                }
                reports.of_progress(journal);
            }
        }
        let next_steps =
            NextSteps { state: state(journal, job.wave.as_ref()), next: job.command("rollback") };
        Err(Failure { next_steps: Some(Box::new(next_steps)), ..failure })
    }

    /// Lifts the fence of a wave that was not promoted, and has the next run begin its pause anew.
    async fn give_up(&self, part: &'a Playbook, journal: &mut Journal) -> Result<()> {
        let migration = self.rollback.migration.for_part(part);
        journal.enter(&part.wave);
        self.beginning()(journal);
        let has_begun = journal.history().cutover().progress.has_begun();
        let lifted = pause::give_up(&migration, journal).await?;
        if has_begun || self.parts.len() == 1 {
            migration.reporter.note(lifted);
        }
        Ok(())
    }

    /// Does what is safe without the destination. There is no account if the journal shows nothing
    /// that could have happened there.
    async fn undo_blindly(&self, journal: &mut Journal, silence: Failure) -> Result<Option<Look>> {
        let mut is_in_doubt = false;
        let mut was_back = false;
        for part in self.parts {
            match journal.history().cutover_of(part.wave.as_ref()).filter(|it| may_be_promoted(it))
            {
                Some(cutover) if cutover.rolled_back.is_some() => was_back = true,
                Some(_) => is_in_doubt = true,
                None if journal.history().part(part.wave.as_ref()).is_forwarded => {
                    let message = format!("the forwarding cannot be turned off: {silence}");
                    return Err(Failure::unfinished(message).remedy(
                        "This playbook has asked for no switch, so restart the applications \
                         against the source. Roll back again once the destination answers.",
                    ));
                }
                None => self.give_up(part, journal).await?,
            }
        }
        if is_in_doubt {
            let message = format!(
                "the destination may have records that the source lacks, and does not answer: {silence}"
            );
            return Err(Failure::unfinished(message).remedy(
                "Bring it back. To give those records up, remove the source's fence by hand.",
            ));
        }
        let query = self.rollback.query(journal.history());
        if !was_back && !query.has_moved_groups() {
            return Ok(None);
        }
        let facts = RollbackFacts {
            time: std::time::SystemTime::now(),
            source: rollback::topics_only(&self.rollback.migration.source, &query).await,
            destination: Err(Unseen::from(silence)),
            mirroring: Mirroring::default(),
            identity: None,
        };
        Ok(Some(Look { assessment: draw(&query, &facts), facts }))
    }

    /// Each wave that is forwarded ends up either promoted in the journal, or only mirrored.
    async fn end_forwarding(&self, journal: &mut Journal) -> Result<()> {
        for part in self.parts {
            let migration = self.rollback.migration.for_part(part);
            let forwards = |step: &Step| matches!(step.action, Action::ForwardClients { .. });
            if !part.steps_of(part.wave.as_deref()).any(forwards)
                && !journal.history().part(part.wave.as_ref()).is_forwarded
            {
                continue;
            }
            journal.enter(&part.wave);
            let end = async || {
                if !steps::adopt_switch(&migration, journal).await? {
                    steps::unforward(&migration, journal).await?;
                }
                Ok(())
            };
            Outages::new(part.patience, migration.reporter).repeat(end).await?;
        }
        Ok(())
    }

    async fn undo(&mut self, journal: &mut Journal, operator: &mut impl Operator) -> Result<Look> {
        let job = self.job;
        let reporter = self.rollback.migration.reporter;
        self.end_forwarding(journal).await?;
        // The destination decides what was promoted: anyone may have stopped the mirror.
        let first = async || {
            let look = self.rollback.look(journal.history()).await?;
            match look.facts.source.as_ref().and(look.facts.destination.as_ref()) {
                Ok(_) => Ok(look),
                Err(unseen) => Err(Failure::unfinished(&unseen.why).passing(unseen.is_passing)),
            }
        };
        let look = Outages::new(job.playbook.patience, reporter).repeat(first).await?;
        let work = &look.assessment.work;
        let history = journal.history();
        let is_unknown = |wave: &Option<String>| {
            let cutover = history.cutover_of(wave.as_ref());
            cutover.is_none_or(|it| it.stop.is_none() && it.destination_fence.is_none())
        };
        let unknown = work.topics.iter().filter(|(wave, _)| is_unknown(wave));
        self.writable = unknown.flat_map(|(_, topics)| topics.keys().cloned()).collect();
        for part in self.parts.iter().filter(|part| !work.promoted.contains(&part.wave)) {
            self.give_up(part, journal).await?;
        }

        if !work.promoted.is_empty() {
            self.confirm(&look, journal, operator).await?;
            let begin = self.beginning();
            let rollback = &mut self.rollback;
            let undo = async || rollback.undo_promotions(journal, &job.state_dir, &begin).await;
            Outages::new(job.playbook.patience, reporter).repeat(undo).await?;
        } else if !work.commits.is_empty() {
            self.rollback.commit(&look).await?;
        }
        self.close(journal).await
    }

    async fn confirm<O: Operator>(
        &self,
        look: &Look,
        journal: &mut Journal,
        operator: &mut O,
    ) -> Result<()> {
        let reporter = self.rollback.migration.reporter;
        let history = journal.history();
        let waves = look.assessment.work.promoted.iter().filter(|wave| {
            history.cutover_of(wave.as_ref()).is_none_or(|it| it.rolled_back.is_none())
        });
        let waves: Vec<_> = waves.collect();
        if waves.is_empty() {
            reporter.note("this was done earlier, so only what is new goes back");
            return Ok(());
        }
        if !self.job.yes && !std::io::stdin().is_terminal() {
            let message = "a rollback after the promotion has no terminal to ask on";
            return Err(Failure::bad_input(message).remedy("Run this in a terminal, or add --yes."));
        }
        let what = match Vec::from_iter(waves.iter().copied().flatten()).as_slice() {
            [] => "The mirror was".to_owned(),
            [wave] => format!("Wave {wave} was"),
            waves => format!("Waves {} were", some_of(waves)),
        };
        let source = look.facts.source.as_ref().ok();
        let is_new = |topic: &&String| source.is_some_and(|it| !it.topics.contains_key(*topic));
        let new = some_of(look.assessment.work.missing.iter().filter(is_new));
        let new =
            if new.is_empty() { new } else { format!(" These new topics go back too: {new}.") };
        let question = format!("{what} promoted.{new} Fence the destination, and copy back?");
        operator.confirm(&question, reporter).await?;
        for wave in waves {
            journal.enter(wave);
            journal.record(Entry::Approved(approval(None, &question, O::HOW)))?;
        }
        Ok(())
    }

    /// Draws the account that the exit code rests on, and writes down what it found settled.
    async fn close(&self, journal: &mut Journal) -> Result<Look> {
        let began = Instant::now();
        let look = loop {
            let look = self.rollback.look_after_changes(journal, false).await?;
            if !look.assessment.account.may_pass || began.elapsed() > self.job.playbook.patience {
                break look;
            }
            sleep(PAUSE).await;
        };
        verdict::record(&self.rollback, &look, journal)?;
        Ok(look)
    }
}
