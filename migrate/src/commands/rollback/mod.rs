//! `migrate rollback`: makes the source the cluster to use again. It is safe to repeat.

mod copy_back;
mod offset_map;
mod promoted;

use std::io::IsTerminal;
use std::time::Duration;

use super::fences::Fences;
use super::run::pin_clusters;
use super::{Job, budget, dossier, summary, until_interrupted};
use crate::failure::{Failure, Result, Standing};
use crate::journal::{Entry, Journal, Outcome};
use crate::lease::Lease;
use crate::migration::Migration;
use crate::outage::Outages;
use crate::playbook::Playbook;
use crate::report::words::some_of;
use crate::report::{Event, Report, Summary};
use crate::steps::{self, Operator};

/// A destination that is down may be the reason for the rollback.
const DESTINATION_TIMEOUT: Duration = Duration::from_secs(5);

const CHECKPOINTS: &str = "Records that are copied back get new offsets, so checkpoints kept \
                           outside Kafka since the cut will be wrong.";

pub async fn rollback(
    job: &Job,
    wave: Option<&str>,
    operator: &mut impl Operator,
    report: &Report,
) -> Result<()> {
    let parts = chosen_parts(&job.history()?.settle(&job.playbook), wave)?;
    if job.history()?.cluster_ids.is_empty() {
        let message = format!("{} has no journal of a run", job.state_dir.display());
        return Err(Failure::bad_input(message).remedy("Give the --state-dir that the run had."));
    }
    let mut journal = Journal::open(&job.state_dir, &job.playbook.name)?;
    let migration = Migration::new(&job.playbook, report);
    migration.announce();
    let mut lease = Lease::new(&migration.destination, &job.playbook.name, &job.state_dir)?;
    let result = until_interrupted(async {
        let sees_destination = reach(&migration, &mut journal, &mut lease).await?;
        lease.during(undo(job, &migration, &parts, sees_destination, &mut journal, operator)).await
    })
    .await;
    lease.release().await;

    match result {
        Ok(summary) => {
            report.emit(Event::Summary(&summary));
            dossier::of_rollback(job, journal.history(), summary, report);
            Ok(())
        }
        Err(failure) => {
            let state = summary::mirror_state(
                &job.playbook,
                journal.history(),
                &Fences::look(&migration, journal.history()).await,
            );
            let wave = wave.map(|wave| format!(" --wave {wave}")).unwrap_or_default();
            let standing = Standing { state, next: job.command("rollback") + &wave };
            Err(Failure { standing: Some(Box::new(standing)), ..failure })
        }
    }
}

/// The latest first.
fn chosen_parts(playbook: &Playbook, wave: Option<&str>) -> Result<Vec<Playbook>> {
    let mut parts = playbook.parts();
    parts.retain(|part| wave.is_none() || part.wave.as_deref() == wave);
    parts.reverse();
    if parts.is_empty() {
        let names = some_of(playbook.waves.iter().map(|wave| &wave.name));
        return Err(Failure::bad_input(format!(
            "the playbook has no wave `{}`",
            wave.unwrap_or_default()
        ))
        .remedy(if names.is_empty() {
            "Leave --wave out.".into()
        } else {
            format!("Use one of: {names}.")
        }));
    }
    Ok(parts)
}

/// Returns whether the destination answers.
async fn reach(
    migration: &Migration<'_>,
    journal: &mut Journal,
    lease: &mut Lease,
) -> Result<bool> {
    if let Err(failure) = migration.destination.impatient(DESTINATION_TIMEOUT).cluster_id().await {
        migration.report.warn(&failure.message);
        migration.source.pinned_id(journal.history()).await?;
        return Ok(false);
    }
    pin_clusters(migration, journal, true).await?;
    lease.take().await.map(|()| true)
}

async fn undo(
    job: &Job,
    whole: &Migration<'_>,
    parts: &[Playbook],
    sees_destination: bool,
    journal: &mut Journal,
    operator: &mut impl Operator,
) -> Result<Summary> {
    let (mut summary, mut messages) = (Summary::default(), Vec::new());
    for part in parts {
        let migration = whole.for_part(part);
        journal.enter(&part.wave)?;
        let outcome = match is_promoted(&migration, sees_destination, journal).await? {
            true => after_promotion(job, &migration, journal, operator).await?,
            false => before_promotion(&migration, sees_destination, journal).await?,
        };
        let mut found = Summary { warnings: outcome.warnings, ..Summary::default() };
        let wave = part.wave.as_ref().map(|wave| format!("Wave {wave}: ")).unwrap_or_default();
        if outcome.is_proof {
            found.proven.push(outcome.message);
            messages
                .push(format!("{wave}The destination is fenced, and the source has its records."));
        } else {
            messages.push(format!("{wave}{}", outcome.message));
        }
        summary.add_part(part.wave.as_ref(), found);
    }
    let (name, messages) = (&job.playbook.name, messages.join(" "));
    summary.message = format!("{name} is rolled back. {messages} Applications can use the source.");
    Ok(summary)
}

/// The destination decides, since a run may have died between its stop and its journal.
async fn is_promoted(
    migration: &Migration<'_>,
    sees_destination: bool,
    journal: &mut Journal,
) -> Result<bool> {
    let cutover = journal.history().cutover();
    if cutover.rolled_back.is_some() {
        return Ok(true);
    }
    if !sees_destination && (cutover.is_stop_decided || cutover.stop.is_some()) {
        return Err(Failure::unfinished(
            "the destination may have records that the source lacks, and does not answer",
        )
        .remedy("Bring it back. To give those records up, remove the source's fence by hand."));
    }
    if sees_destination && cutover.stop.is_none() {
        match migration.mirror_if_any().await? {
            Some(mirror) if mirror.is_stopping => steps::record_stop(migration, journal).await?,
            Some(mirror) => mirror.refuse_stopped()?,
            None => {}
        }
    }
    Ok(journal.history().stop().is_some())
}

async fn before_promotion(
    migration: &Migration<'_>,
    sees_destination: bool,
    journal: &mut Journal,
) -> Result<Outcome> {
    migration.report.note(budget::give_up(migration, journal).await?);
    let mut warnings = Vec::new();
    let moved = &journal.history().cutover().moved_groups;
    if !moved.is_empty() {
        let groups = some_of(moved.keys());
        warnings.push(format!(
            "on the source, these groups still stand where they were moved: {groups}"
        ));
    }
    if !sees_destination {
        warnings.push(
            "the destination was not asked whether someone else has stopped the mirror".to_owned(),
        );
    }
    let message = "Nothing was promoted, and the source has no fence of this run. The mirror is left as it is.";
    Ok(Outcome::new(message).warnings(warnings))
}

async fn after_promotion(
    job: &Job,
    migration: &Migration<'_>,
    journal: &mut Journal,
    operator: &mut impl Operator,
) -> Result<Outcome> {
    if let Some(outcome) = &journal.history().cutover().rolled_back {
        migration.report.note("this was done earlier; nothing is copied or checked now");
        return Ok(outcome.clone());
    }
    if !job.yes && !std::io::stdin().is_terminal() {
        return Err(Failure::bad_input("a rollback after the promotion has no terminal to ask on")
            .remedy(format!("Run this in a terminal, or add --yes. {CHECKPOINTS}")));
    }
    let what =
        migration.playbook.wave.as_ref().map_or("The mirror".into(), |it| format!("Wave {it}"));
    let question =
        format!("{what} was promoted. {CHECKPOINTS} Fence the destination, and copy back?");
    operator.confirm(&question, migration.report).await?;

    let undo = async || promoted::undo(migration, journal, &job.state_dir).await;
    let mut outcome = Outages::new(job.playbook.patience, migration.report).repeat(undo).await?;
    outcome.warnings.insert(0, CHECKPOINTS.to_owned());
    journal.record(Entry::RolledBack(outcome.clone()))?;
    Ok(outcome)
}
