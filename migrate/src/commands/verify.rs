//! `migrate verify`: every check, from scratch. It only reads the journal, so it may run at any
//! time.

use std::collections::HashSet;
use std::time::{Instant, SystemTime};

use super::job::Job;
use super::signals::until_interrupted;
use crate::clusters::Migration;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{ByPartition, History, Journal};
use crate::judge::{self, Occasion, Summary};
use crate::playbook::{CATCH_UP_TIMEOUT, Playbook, VERIFY_DATA_TIMEOUT};
use crate::report::{Event, Reporter};
use crate::steps::Outages;
use crate::steps::checks::{self, Verdict};
use crate::words::some_of;

const CHECKS_OF_A_PART: usize = 4;

pub async fn verify(job: &Job, deep: bool, reporter: &Reporter) -> Result<()> {
    let mut history = Journal::read(&job.state_dir, &job.playbook.name)?;
    job.refuse_half_rollback(&history)?;
    let playbook = history.settle(&job.playbook);
    let mut parts = playbook.parts();
    parts.retain(|part| job.covers(part.wave.as_ref()));
    let is_back = |part: &mut Playbook| history.part(part.wave.as_ref()).rolled_back.is_some();
    let back: Vec<_> = parts.extract_if(.., is_back).collect();
    if parts.is_empty() {
        let what = job.wave.as_ref().map_or("this migration".to_owned(), |it| format!("wave {it}"));
        return Err(Failure::found(format!("{what} was rolled back after a promotion")).remedy(
            format!(
                "`{}` checks that everything is back. `{}` moves it again.",
                job.command("rollback"),
                job.command("run")
            ),
        ));
    }
    history.compared = ByPartition::default();
    history.differences = ByPartition::default();
    let migration = Migration::new(&job.playbook, reporter).focused_on(job.wave.as_ref());
    migration.announce();
    until_interrupted(async {
        migration.refuse_other_clusters(&history).await?;
        if parts.iter().all(|part| history.part(part.wave.as_ref()).stop.is_none()) {
            let part = playbook.in_wave(job.wave.as_deref());
            let migration = migration.for_part(&part);
            migration.mirror().await?;
            if migration.selected_topics().await?.is_empty() {
                return Err(judge::nothing_selected(migration.playbook));
            }
        }
        let is_mirrored_back = !history.mirrored_back.topics.is_empty();
        let more = 1 + usize::from(is_mirrored_back);
        let mut all = Checks::new(reporter, parts.len() * CHECKS_OF_A_PART + more);
        for part in &parts {
            let migration = migration.for_part(part);
            all.wave = part.wave.as_deref();
            let offsets =
                async || checks::verify_offsets(&migration, &history, CATCH_UP_TIMEOUT).await;
            all.run(&migration, "verify_offsets", "offsets", offsets).await?;
            let groups = async || checks::verify_groups(&migration, &history).await;
            all.run(&migration, "verify_groups", "groups", groups).await?;
            all.configs(&migration, &history).await?;
            all.data(&migration, &mut history, deep || playbook.is_deep()).await?;
        }
        all.wave = None;
        let acls = async || Ok(checks::verify_acls(&migration, &history).await?.0);
        all.run(&migration, "verify_acls", "ACLs", acls).await?;
        all.summary = Summary::default();
        if is_mirrored_back {
            let back = async || {
                checks::verify_mirror_back(&migration, &history, VERIFY_DATA_TIMEOUT).await
            };
            all.run(&migration, "mirror_back", "the copy back", back).await?;
        }

        // Reading the records may have taken hours, so the verdict rests on a new look.
        let account = migration.account(&history, Occasion::Check).await?;
        account.items.iter().for_each(|item| reporter.write_json(&Event::Accounted(item)));
        all.show(account.open());
        let mut summary = account.summary(&playbook, &history);
        // The account repeats every check but that of the copy back.
        summary.add_part(None, all.conclude()?);
        let scope = job.wave.as_ref().map(|wave| format!(" in wave {wave}")).unwrap_or_default();
        summary.message = if account.pairs.is_empty() && history.stops().next().is_none() {
            format!("No partition was compared{scope}.")
        } else if account.pairs.values().all(|pair| pair.cut.is_some()) {
            format!("No difference was found at the cut{scope}.")
        } else if account.pairs.values().any(|pair| pair.cut.is_some()) {
            format!("No difference was found so far{scope}. Some topics are still mirrored.")
        } else {
            format!("No difference was found so far{scope}. The mirror has not been stopped.")
        };
        if !back.is_empty() {
            let waves = some_of(back.iter().flat_map(|part| &part.wave));
            summary.message += &format!(" Rolled back, and so not compared: {waves}.");
        }
        reporter.emit(Event::Summary(&summary.completed(&job.playbook, &[])));
        Ok(())
    })
    .await
}

/// Goes on after a check that fails, so that one command shows every difference.
pub(super) struct Checks<'a> {
    reporter: &'a Reporter,
    wave: Option<&'a str>,
    started: usize,
    of: usize,
    summary: Summary,
    found: HashSet<Finding>,
}

impl<'a> Checks<'a> {
    pub fn new(reporter: &'a Reporter, of: usize) -> Self {
        Self {
            reporter,
            wave: None,
            started: 0,
            of,
            summary: Summary::default(),
            found: HashSet::new(),
        }
    }

    pub async fn configs(&mut self, migration: &Migration<'_>, history: &History) -> Result<()> {
        let configs = async || Ok(checks::verify_configs(migration, history).await?.0);
        self.run(migration, "verify_configs", "topic configs", configs).await
    }

    /// Adds to `history` what it has compared.
    pub async fn data(
        &mut self,
        migration: &Migration<'_>,
        history: &mut History,
        deep: bool,
    ) -> Result<()> {
        let data = async || {
            let earlier = history.clone();
            let keep = |entry| {
                history.apply(&None, entry, SystemTime::now());
                Ok(())
            };
            checks::verify_data(migration, &earlier, deep, VERIFY_DATA_TIMEOUT, keep).await
        };
        self.run(migration, "verify_data", "records", data).await
    }

    async fn run(
        &mut self,
        migration: &Migration<'_>,
        step: &str,
        subject: &str,
        check: impl AsyncFnMut() -> Result<Verdict>,
    ) -> Result<()> {
        self.started += 1;
        let number = self.started;
        let began = Instant::now();
        self.reporter.emit(Event::StepStarted { number, of: self.of, step, wave: self.wave });
        let outages = Outages::new(migration.playbook.patience, self.reporter);
        let Verdict { differences, outcome } = outages.repeat(check).await?;
        if differences.is_empty() {
            self.reporter.step_finished(number, step, &outcome.message, began);
            self.summary.add(subject, &outcome);
        } else if !self.show(differences) {
            self.reporter.note("no difference besides those above");
        }
        Ok(())
    }

    /// Shows those that are new, and returns whether there were any.
    fn show(&mut self, mut differences: Vec<Finding>) -> bool {
        differences.retain(|difference| self.found.insert(difference.clone()));
        self.reporter.findings(&differences);
        !differences.is_empty()
    }

    pub fn conclude(self) -> Result<Summary> {
        if self.found.is_empty() {
            return Ok(self.summary);
        }
        let failure = judge::differences_found(self.found.into_iter().collect());
        Err(Failure { findings: Vec::new(), ..failure })
    }
}
