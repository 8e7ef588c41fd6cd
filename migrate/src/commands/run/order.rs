//! The order of a run: stretches of shared steps and waves, each under its own lock.

use std::time::Duration;

use super::{Run, step};
use crate::clusters::Migration;
use crate::failure::{Failure, Result};
use crate::journal::{Lock, LockScope, Running};
use crate::judge::Focus;
use crate::playbook::Step;
use crate::steps::Operator;

impl<'a> Run<'a> {
    /// `left` are the steps that were left when the run began.
    pub(super) async fn run_in_order(
        &mut self,
        left: &[&Step],
        operator: &mut impl Operator,
    ) -> Result<()> {
        let playbook = &self.job.playbook;
        let steps: Vec<_> = self.job.steps().collect();
        for stretch in steps.chunk_by(|one, next| one.wave == next.wave) {
            self.locks.clear();
            match stretch[0].wave.as_ref().and_then(|name| playbook.wave_named(name)) {
                // A wave that is rolled back meanwhile is not moved again unasked.
                Some(wave) if left.iter().any(|step| step.wave == stretch[0].wave) => {
                    self.run_wave(wave, operator).await?;
                }
                Some(_) => {}
                None => self.run_shared(stretch, operator).await?,
            }
        }
        self.locks.clear();
        Ok(())
    }

    async fn run_shared(&mut self, stretch: &[&Step], operator: &mut impl Operator) -> Result<()> {
        let playbook = &self.job.playbook;
        let folder = &self.job.state_dir;
        self.journal.refresh()?;
        if !stretch.iter().any(|step| self.journal.history().is_left(step, playbook)) {
            return Ok(());
        }
        if playbook.trailing_steps().first().is_some_and(|first| first.number == stretch[0].number)
        {
            self.hold_all_waves().await?;
        }
        let mut lock = Lock::wait(folder, LockScope::Shared, Duration::from_millis(500)).await?;
        if lock.is_none() {
            self.migration
                .reporter
                .note("another run is doing the steps before the waves; waiting for it");
            lock = Lock::wait(folder, LockScope::Shared, Duration::MAX).await?;
        }
        self.locks.extend(lock);
        self.journal.withdraw_question(&None)?;
        if playbook.waves.is_empty() {
            self.mirror_again(None).await?;
        }
        // These steps are about everything, whichever wave has asked for them.
        self.run_steps(stretch.iter().copied(), self.migration.focused_on(None), operator).await
    }

    /// Does those that are not done.
    pub(super) async fn run_steps(
        &mut self,
        steps: impl Iterator<Item = &Step>,
        mut migration: Migration<'a>,
        operator: &mut impl Operator,
    ) -> Result<()> {
        for step in steps {
            self.journal.refresh()?;
            if self.journal.history().done(step).is_some() {
                continue;
            }
            if self.job.wave.is_none() && step.wave.is_some() {
                let mut others = Running::look(&self.job.state_dir).waves;
                others.retain(|wave| Some(wave) != step.wave.as_ref());
                migration.focus = Focus::AllBut(others);
            }
            let part =
                self.journal.history().settle(&self.job.playbook).in_wave(step.wave.as_deref());
            // It is boxed, since this future holds that of every kind of step.
            Box::pin(step::run(
                self.job,
                step,
                &migration.for_part(&part),
                &mut self.journal,
                operator,
            ))
            .await?;
        }
        Ok(())
    }

    /// Locks every wave, for what may only follow the last one. It fails unless every wave is done.
    pub(super) async fn hold_all_waves(&mut self) -> Result<()> {
        let job = self.job;
        for wave in job.playbook.waves.iter() {
            self.locks.push(Lock::take(&job.state_dir, LockScope::Wave(&wave.name)).await?);
        }
        self.journal.refresh()?;
        job.refuse_changes(self.journal.history())?;
        job.refuse_half_rollback(self.journal.history())?;
        let left = job
            .playbook
            .steps
            .iter()
            .filter(|it| self.journal.history().is_left(it, &job.playbook));
        match left.filter_map(|step| step.wave.as_ref()).next() {
            Some(wave) => Err(Failure::unfinished(format!(
                "wave {wave} was rolled back while this run went on"
            ))
            .remedy("Run again when it is to be moved anew.")),
            None => Ok(()),
        }
    }
}
