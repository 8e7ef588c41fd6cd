//! `migrate verify`: every check, from scratch. It only reads the journal, so it may run at any time.

use std::collections::HashSet;
use std::time::Instant;

use super::{Job, until_interrupted};
use crate::checks::{self, Scope, Verdict};
use crate::failure::{Finding, Result};
use crate::journal::{ByPartition, Journal};
use crate::migration::Migration;
use crate::outage::Outages;
use crate::playbook::{CATCH_UP_TIMEOUT, Playbook, Side, VERIFY_DATA_TIMEOUT};
use crate::report::{Event, Report, Summary};

const CHECKS: usize = 3;

pub async fn verify(job: &Job, report: &Report) -> Result<()> {
    let history = Journal::read(&job.state_dir, &job.playbook.name)?;
    let migration = Migration::new(&job.playbook, report);
    migration.announce();
    until_interrupted(async {
        let ids = migration.identify(&history, true).await?;
        migration.refuse_foreign_mirror(ids.get(&Side::Source)).await?;
        let outages = Outages::new(job.playbook.patience, report);
        let scope = outages.repeat(async || Scope::take(&migration, &history).await).await?;

        let mut all =
            Checks { report, started: 0, summary: Summary::default(), found: HashSet::new() };
        let offsets = checks::offsets(&migration, &scope, CATCH_UP_TIMEOUT);
        all.run("verify_offsets", "offsets", offsets).await?;
        all.run("verify_groups", "groups", checks::groups(&migration, &scope)).await?;
        let nothing = ByPartition::default();
        let data = checks::data(&migration, &scope, nothing, VERIFY_DATA_TIMEOUT, |_| Ok(()));
        all.run("verify_data", "records", data).await?;
        all.conclude(&job.playbook, &scope)
    })
    .await
}

/// Goes on after a check that fails, so that one command shows every difference.
struct Checks<'a> {
    report: &'a Report,
    started: usize,
    summary: Summary,
    found: HashSet<Finding>,
}

impl Checks<'_> {
    async fn run(
        &mut self,
        step: &str,
        subject: &str,
        check: impl Future<Output = Result<Verdict>>,
    ) -> Result<()> {
        self.started += 1;
        let (number, began) = (self.started, Instant::now());
        self.report.emit(Event::StepStarted { number, of: CHECKS, step });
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

    fn conclude(self, playbook: &Playbook, scope: &Scope) -> Result<()> {
        if !self.found.is_empty() {
            return Err(checks::differences_found(self.found.len()));
        }
        let message = match scope.is_at_cut() {
            true => "No difference was found at the cut.",
            false => "No difference was found so far. The mirror has not been stopped.",
        };
        let summary = Summary { message: message.to_owned(), ..self.summary };
        self.report.emit(Event::Summary(&summary.completed(playbook)));
        Ok(())
    }
}
