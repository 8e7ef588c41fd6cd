//! `migrate verify`: every check, from scratch. It only reads the journal, so it may run at any time.

use std::collections::HashSet;
use std::time::Instant;

use super::{Job, until_interrupted};
use crate::checks::{self, Scope, Verdict};
use crate::failure::{Finding, Result};
use crate::journal::{ByPartition, History, Journal};
use crate::migration::Migration;
use crate::outage::Outages;
use crate::playbook::{CATCH_UP_TIMEOUT, VERIFY_DATA_TIMEOUT};
use crate::report::{Event, Report, Summary};

const CHECKS_OF_A_PART: usize = 4;

pub async fn verify(job: &Job, report: &Report) -> Result<()> {
    let history = Journal::read(&job.state_dir, &job.playbook.name)?;
    job.refuse_rolled_back(&history)?;
    let migration = Migration::new(&job.playbook, report);
    migration.announce();
    until_interrupted(async {
        migration.refuse_strangers(&history).await?;
        let parts = job.playbook.parts();
        let mut all = Checks::new(report, parts.len() * CHECKS_OF_A_PART + 1);
        let (mut summary, mut is_at_cut) = (Summary::default(), true);
        for part in &parts {
            all.wave = part.wave.as_deref();
            is_at_cut &=
                verify_part(&migration.for_part(part), &history.of(part), &mut all).await?;
            summary.add_part(part, std::mem::take(&mut all.summary));
        }
        (all.wave, all.summary) = (None, summary);
        let acls = async { Ok(checks::acls(&migration, &history).await?.0) };
        all.run("verify_acls", "ACLs", acls).await?;

        let message = match is_at_cut {
            true => "No difference was found at the cut.",
            false => "No difference was found so far. The mirror has not been stopped.",
        };
        let summary = Summary { message: message.to_owned(), ..all.conclude()? };
        report.emit(Event::Summary(&summary.completed(&job.playbook, &["quotas", "users"])));
        Ok(())
    })
    .await
}

/// Returns whether it compared at the cut.
async fn verify_part(
    migration: &Migration<'_>,
    history: &History,
    all: &mut Checks<'_>,
) -> Result<bool> {
    let outages = Outages::new(migration.playbook.patience, migration.report);
    let scope = outages.repeat(async || Scope::take(migration, history).await).await?;
    all.run("verify_offsets", "offsets", checks::offsets(migration, &scope, CATCH_UP_TIMEOUT))
        .await?;
    all.run("verify_groups", "groups", checks::groups(migration, &scope)).await?;
    all.configs_and_data(migration, &scope, history).await?;
    Ok(scope.is_at_cut())
}

/// Goes on after a check that fails, so that one command shows every difference.
pub(super) struct Checks<'a> {
    report: &'a Report,
    wave: Option<&'a str>,
    started: usize,
    of: usize,
    summary: Summary,
    found: HashSet<Finding>,
}

impl<'a> Checks<'a> {
    pub fn new(report: &'a Report, of: usize) -> Self {
        Self {
            report,
            wave: None,
            started: 0,
            of,
            summary: Summary::default(),
            found: HashSet::new(),
        }
    }

    pub async fn configs_and_data(
        &mut self,
        migration: &Migration<'_>,
        scope: &Scope,
        history: &History,
    ) -> Result<()> {
        let fence = &history.cutover().source_fence;
        let configs = async { Ok(checks::configs(migration, scope, fence).await?.0) };
        self.run("verify_configs", "topic configs", configs).await?;
        let nothing = ByPartition::default();
        let data = checks::data(migration, scope, nothing, VERIFY_DATA_TIMEOUT, |_| Ok(()));
        self.run("verify_data", "records", data).await
    }

    pub async fn run(
        &mut self,
        step: &str,
        subject: &str,
        check: impl Future<Output = Result<Verdict>>,
    ) -> Result<()> {
        self.started += 1;
        let (number, began) = (self.started, Instant::now());
        self.report.emit(Event::StepStarted { number, of: self.of, step, wave: self.wave });
        let Verdict { mut differences, outcome } = check.await?;
        if differences.is_empty() {
            outcome.warnings.iter().for_each(|warning| self.report.warn(warning));
            self.report.step_finished(number, step, &outcome.message, began);
            self.summary.add(subject, &outcome);
            return Ok(());
        }
        differences.retain(|difference| self.found.insert(difference.clone()));
        self.report.findings(&differences);
        if differences.is_empty() {
            self.report.note("no difference besides those above");
        }
        Ok(())
    }

    pub fn conclude(self) -> Result<Summary> {
        match self.found.len() {
            0 => Ok(self.summary),
            found => Err(checks::differences_found(found)),
        }
    }
}
