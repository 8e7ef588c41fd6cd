//! One wave of a run: what comes before its first step, and its own account after its last.

use std::collections::{BTreeMap, BTreeSet};

use super::{NOT_MOVED, Run, edits};
use crate::clusters::fence::Fences;
use crate::commands::reports::ReportWriter;
use crate::commands::summary;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Entry, Lock, LockScope};
use crate::judge::{Account, Summary};
use crate::playbook::{Step, Wave};
use crate::report::Ending;
use crate::steps::{self, Operator, Outages};

impl Run<'_> {
    pub(super) async fn run_wave(
        &mut self,
        wave: &Wave,
        operator: &mut impl Operator,
    ) -> Result<()> {
        let job = self.job;
        let name = Some(wave.name.clone());
        if job.wave.is_none() {
            self.locks.push(Lock::take(&job.state_dir, LockScope::Wave(&wave.name)).await?);
        }
        self.journal.withdraw_question(&name)?;
        job.refuse_half_rollback(self.journal.history())?;
        let steps = &job.playbook.steps[wave.steps.clone()];
        // Another run has done it meanwhile.
        if !steps.iter().any(|step| self.journal.history().is_left(step, &job.playbook)) {
            return Ok(());
        }
        edits::refuse_any(job)?;
        self.mirror_again(Some(wave)).await?;
        if self.journal.history().part(name.as_ref()).stop.is_none() {
            self.assign_topics(steps).await?;
            self.repeat_trailing_steps()?;
        }

        self.wave.clone_from(&name);
        self.record_wave(&wave.name, None)?;
        ReportWriter::new(job, self.migration.reporter).under_way(
            &mut self.journal,
            name.as_ref(),
            "A run",
        );
        self.run_steps(steps.iter(), self.migration.clone(), operator).await?;
        if job.wave.is_none() {
            self.close_wave(wave).await?;
            self.wave = None;
        }
        Ok(())
    }

    /// Returns to mirroring whatever this wave needs of those that were rolled back, or else the
    /// whole of a playbook that has no waves.
    pub(super) async fn mirror_again(&mut self, wave: Option<&Wave>) -> Result<()> {
        let job = self.job;
        let reporter = self.migration.reporter;
        let own = wave.map(|wave| wave.name.clone());
        let history = self.journal.history();
        let part = history.settle(&job.playbook).in_wave(own.as_deref());
        let back = history.parts().filter(|(_, cutover)| cutover.rolled_back.is_some());
        let is_needed = |other: &&Option<String>| {
            **other == own
                || history.topics_of(other).iter().any(|topic| part.topics.matches(topic))
        };
        let needed: Vec<_> = back.map(|(other, _)| other).filter(is_needed).cloned().collect();
        for other in needed {
            let _lock = match other.as_deref().filter(|_| other != own) {
                Some(name) => Some(Lock::take(&job.state_dir, LockScope::Wave(name)).await?),
                None => None,
            };
            self.journal.refresh()?;
            self.journal.enter(&other);
            if self.journal.history().cutover().rolled_back.is_some() {
                let restart =
                    async || Box::pin(steps::restart(&self.migration, &mut self.journal)).await;
                Outages::new(job.playbook.patience, reporter).repeat(restart).await?;
            }
        }
        self.journal.enter(&own);
        if self.journal.history().cutover().stop.is_some() {
            return Ok(());
        }
        let part = self.journal.history().settle(&job.playbook).in_wave(own.as_deref());
        let migration = self.migration.for_part(&part);
        let catch_up = async || Box::pin(steps::catch_up(&migration, &mut self.journal)).await;
        Outages::new(job.playbook.patience, reporter).repeat(catch_up).await
    }

    /// Writes down which wave has which topic, so that no later edit changes this one unseen.
    async fn assign_topics(&mut self, steps: &[Step]) -> Result<()> {
        let job = self.job;
        let migration = &self.migration;
        if !steps.iter().any(|step| step.action.needs_source()) {
            return Ok(());
        }
        let list = async || migration.selected_topics().await;
        let topics = Outages::new(job.playbook.patience, migration.reporter).repeat(list).await?;
        self.journal.decide(|history| {
            job.refuse_changes(history)?;
            let settled = history.settle(&job.playbook);
            let known = history.assigned.keys();
            let now = topics
                .keys()
                .chain(known)
                .map(|topic| (topic.clone(), settled.wave_of(topic).map(|wave| wave.name.clone())));
            let news: BTreeMap<_, _> =
                now.filter(|(topic, wave)| history.assigned.get(topic) != Some(wave)).collect();
            Ok((!news.is_empty()).then_some(Entry::Assigned(news)))
        })
    }

    /// The steps after the last wave count only if no wave has been cut since.
    fn repeat_trailing_steps(&mut self) -> Result<()> {
        let Some(first) = self.job.playbook.trailing_steps().first() else { return Ok(()) };
        self.journal.enter(&None);
        self.journal.decide(|history| {
            Ok(history.done(first).map(|_| Entry::WaveRewound { to: first.index }))
        })
    }

    /// Records the wave as closed, with the summary of an account that has nothing open. Without a
    /// summary, the wave is in doubt.
    pub(super) fn record_wave(&mut self, wave: &str, summary: Option<&Summary>) -> Result<()> {
        self.journal.enter(&Some(wave.to_owned()));
        let proven = summary.map(|it| it.proven.clone()).unwrap_or_default();
        self.journal.record(Entry::WaveAccounted { is_closed: summary.is_some(), proven })
    }

    /// Writes one wave's report in a run of all. What is open there stops the run at its next
    /// account.
    pub(super) async fn close_wave(&mut self, wave: &Wave) -> Result<()> {
        let job = self.job;
        let name = Some(&wave.name);
        let migration = self.migration.focused_on(name);
        let account = self.account(&migration, job.playbook.patience).await?;
        let fences = Fences::look(&migration, self.journal.history()).await;
        let reports = ReportWriter::new(job, migration.reporter);
        if let Some(failure) = account.as_ref().and_then(|it| it.require_closed(NOT_MOVED).err()) {
            let state = summary::unfinished_state(job, name, self.journal.history(), &fences);
            reports.of_failure(&mut self.journal, name, account.as_ref(), &failure, &state);
            return steps::remember_losses(&failure.findings, &mut self.journal);
        }
        let summary =
            summary::of_run(&job.playbook, name, self.journal.history(), account.as_ref(), &fences);
        self.record_wave(&wave.name, Some(&summary))?;
        reports.of_success(&mut self.journal, name, account.as_ref(), Ending::Finished, summary);
        Ok(())
    }

    /// Replaces the report of the wave that failed, and of each finished one that a finding is
    /// about.
    pub(super) fn doubt_waves(
        &mut self,
        account: Option<&Account>,
        failure: &Failure,
        fences: &Fences,
    ) {
        let job = self.job;
        let reporter = self.migration.reporter;
        let settled = self.journal.history().settle(&job.playbook);
        let wave_of =
            |finding: &Finding| Some(settled.wave_of(finding.topic.as_ref()?)?.name.clone());
        let named = failure.findings.iter().filter(|it| it.code.is_some()).filter_map(wave_of);
        let named =
            named.filter(|wave| self.journal.history().part(Some(wave)).promotion().is_some());
        let waves: BTreeSet<String> = named.chain(self.wave.clone()).collect();
        for wave in &waves {
            let mut failure = failure.clone();
            if self.wave.as_ref() != Some(wave) {
                failure.findings.retain(|finding| wave_of(finding).as_ref() == Some(wave));
            }
            self.record_wave(wave, None).unwrap_or_else(|it| reporter.warn(it.message));
            let state = summary::unfinished_state(job, Some(wave), self.journal.history(), fences);
            ReportWriter::new(job, reporter).of_failure(
                &mut self.journal,
                Some(wave),
                account,
                &failure,
                &state,
            );
        }
    }
}
