//! The steps. Each is safe to repeat, since a run that is killed starts its step again.

mod carry;
mod confirm;
mod fence;
mod groups;
mod hook;
mod identity;
mod mirror;
mod promotion;
mod restart;
mod steer;
mod stop;
mod wait;

use std::time::Duration;

use crate::account::{Account, Occasion};
use crate::checks::{self, Verdict};
use crate::failure::Result;
use crate::journal::{Entry, Journal, Outcome};
use crate::migration::Migration;
use crate::observe::reversed::baseline;
use crate::playbook::{Action, CATCH_UP_TIMEOUT, Step};
use crate::preflight;
pub use carry::{remember_losses, settle};
pub use confirm::{Approver, Operator, Terminal, Yes, approval};
pub use fence::unfence_source;
pub use groups::sync_step as sync_groups;
pub use mirror::{
    create as create_mirror, discover as discover_topics, list_topics, matches_nothing,
    refuse_missing, settings as mirror_settings, unmatched_patterns,
};
pub use restart::{catch_up, restart};
pub use steer::{pause as pause_mirror, throttle};

pub async fn perform(
    step: &Step,
    migration: &Migration<'_>,
    journal: &mut Journal,
    operator: &mut impl Operator,
) -> Result<Outcome> {
    match &step.action {
        Action::Preflight { ignore } => {
            preflight::examine(migration, journal.history()).await?.conclude(migration, ignore)
        }
        Action::CreateMirror { .. } => {
            guard(migration, journal).await?;
            mirror::create(migration, journal.history()).await
        }
        Action::DiscoverTopics { restart, timeout } => {
            guard(migration, journal).await?;
            let outcome = mirror::discover(migration, *restart, *timeout).await?;
            // A rollback needs this if someone else stops the mirror.
            if journal.history().baseline.is_none() {
                journal.record(Entry::CopyBaseline(baseline(migration).await?))?;
            }
            Ok(outcome)
        }
        Action::Throttle { rate } => steer::throttle(migration, *rate).await,
        Action::PauseMirror => steer::pause(migration).await,
        Action::ResumeMirror => steer::resume(migration).await,
        Action::CopyQuotas => identity::copy_quotas(migration, journal).await,
        Action::CopyUsers { replace } => identity::copy_users(migration, journal, *replace).await,
        Action::MoveGroups { groups, timeout } => {
            groups::move_groups(migration, journal, groups.as_ref(), *timeout).await
        }
        Action::FenceSource(options) => fence::fence_source(migration, journal, options).await,
        Action::UnfenceSource => fence::unfence_source(migration, journal).await,
        Action::WaitForLag { below, timeout } => wait::for_lag(migration, *below, *timeout).await,
        Action::WaitForZeroLag { quiet_for, timeout } => {
            let wait = wait::for_zero_lag(migration, *quiet_for, *timeout);
            if quiet_for.is_zero() { wait.await } else { migration.glancing(wait).await }
        }
        Action::SyncGroups => groups::sync_step(migration).await,
        Action::StopMirror(options) => stop::stop(migration, journal, options).await,
        Action::VerifyOffsets { timeout } => {
            take_up_new_topics(migration, journal).await?;
            checks::offsets(migration, journal.history(), *timeout).await?.into_outcome()
        }
        Action::VerifyGroups => {
            take_up_new_topics(migration, journal).await?;
            checks::groups(migration, journal.history()).await?.into_outcome()
        }
        Action::VerifyData { timeout } => verify_data(migration, journal, *timeout).await,
        Action::VerifyConfigs => {
            take_up_new_topics(migration, journal).await?;
            carry::refresh(migration, Some("")).await?;
            remembered(checks::configs(migration, journal.history()).await?, journal)
        }
        Action::VerifyAcls => {
            carry::refresh(migration, Some("")).await?;
            remembered(checks::acls(migration, journal.history()).await?, journal)
        }
        Action::VerifyRetired(options) => {
            checks::retired(migration, journal.history(), options).await
        }
        Action::VerifyHandover => checks::handover(migration).await,
        Action::Confirm { question, timeout } => {
            confirm::confirm(migration, journal, operator, step.number, question, *timeout).await
        }
        Action::Run { command, timeout } => {
            hook::run(migration, journal, step, command, *timeout).await
        }
        Action::DeleteMirror => mirror::delete(migration).await,
    }
}

async fn verify_data(
    migration: &Migration<'_>,
    journal: &mut Journal,
    timeout: Duration,
) -> Result<Outcome> {
    take_up_new_topics(migration, journal).await?;
    carry::remember_copies(&migration.mirror_if_any().await?.unwrap_or_default().marks, journal)?;
    let history = journal.history().clone();
    let keep = |entry| journal.record(entry);
    checks::records(migration, &history, timeout, keep).await?.into_outcome()
}

/// Refuses to copy where something would be left behind or laid open, with or without `preflight`.
async fn guard(migration: &Migration<'_>, journal: &mut Journal) -> Result<()> {
    // A destination that cannot mirror has a plainer error than any finding.
    migration.listing().await?;
    let account = settle(migration, journal, Occasion::Start, migration.playbook.patience).await?;
    account.require_closed("it is not safe to copy")
}

/// While the mirror runs, a topic that has only just appeared is taken up, not reported.
async fn take_up_new_topics(migration: &Migration<'_>, journal: &Journal) -> Result<()> {
    if journal.history().stop().is_none() && !migration.mirror().await?.is_stopping {
        wait::until_copying(migration, CATCH_UP_TIMEOUT).await?;
    }
    Ok(())
}

fn remembered((verdict, account): (Verdict, Account), journal: &mut Journal) -> Result<Outcome> {
    carry::remember(&account, journal)?;
    verdict.into_outcome()
}
