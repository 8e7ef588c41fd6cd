//! The steps. Each is safe to repeat, since a run that is killed starts its step again.

pub mod checks;
mod confirm;
mod evidence;
mod fence;
mod forwarding;
mod groups;
mod hook;
mod identity;
mod mirror;
mod mirror_back;
mod outage;
pub mod pause;
mod preflight;
mod promotion;
mod read_ahead;
mod restart;
pub mod rollback;
mod settle;
mod steer;
mod stop;
mod switch;
mod verify;
mod wait;
mod workers;

use crate::clusters::Migration;
use crate::clusters::observe::rollback::baseline;
use crate::failure::Result;
use crate::journal::{Entry, Journal, Outcome};
use crate::judge::Occasion;
use crate::playbook::{Action, Step};
use verify::{remembered, take_up_new_topics};

pub use crate::clusters::observe::preflight::Probing;
pub use confirm::{Approver, Operator, Terminal, Yes, approval};
pub use evidence::remember_losses;
pub use forwarding::unforward;
pub use groups::sync_groups;
pub use mirror::{create_mirror, discover_topics, list_topics};
pub use outage::Outages;
pub use preflight::preflight;
pub use read_ahead::ReadAhead;
pub use restart::{catch_up, restart};
pub use settle::settle;
pub use steer::{pause_mirror, throttle};
pub use switch::adopt_switch;

pub async fn perform(
    step: &Step,
    migration: &Migration<'_>,
    journal: &mut Journal,
    operator: &mut impl Operator,
) -> Result<Outcome> {
    match &step.action {
        Action::Preflight { ignore } => {
            preflight::preflight(migration, journal.history(), ignore, Probing::Allowed).await
        }
        Action::CreateMirror { .. } => {
            guard(migration, journal).await?;
            mirror::create_mirror(migration, journal.history()).await
        }
        Action::DiscoverTopics { restart, timeout } => {
            guard(migration, journal).await?;
            let outcome = mirror::discover_topics(migration, *restart, *timeout).await?;
            // A rollback needs this if someone else stops the mirror.
            if journal.history().baseline.is_none() {
                journal.record(Entry::CopyBaseline(baseline(migration).await?))?;
            }
            Ok(outcome)
        }
        Action::Throttle { rate } => steer::throttle(migration, *rate).await,
        Action::PauseMirror => steer::pause_mirror(migration).await,
        Action::ResumeMirror => steer::resume_mirror(migration).await,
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
            if quiet_for.is_zero() {
                wait.await
            } else {
                migration.while_observing_source(wait).await
            }
        }
        Action::SyncGroups => groups::sync_groups(migration).await,
        Action::StopMirror(options) => stop::stop(migration, journal, options).await,
        Action::ForwardClients { timeout } => {
            forwarding::forward_clients(migration, journal, *timeout).await
        }
        Action::WaitForClients { quiet_for, timeout } => {
            switch::adopt_switch(migration, journal).await?;
            forwarding::wait_for_clients(migration, journal, *quiet_for, *timeout).await
        }
        Action::SwitchOver { fence, stop } => {
            switch::switch_over(migration, journal, *fence, stop).await
        }
        Action::MirrorBack { required, timeout } => {
            mirror_back::start(migration, journal, *required, *timeout).await
        }
        Action::VerifyOffsets { timeout } => {
            take_up_new_topics(migration, journal).await?;
            checks::verify_offsets(migration, journal.history(), *timeout).await?.into_outcome()
        }
        Action::VerifyGroups => {
            take_up_new_topics(migration, journal).await?;
            checks::verify_groups(migration, journal.history()).await?.into_outcome()
        }
        Action::VerifyData { deep, timeout } => {
            verify::data(migration, journal, *deep, *timeout).await
        }
        Action::VerifyConfigs => {
            take_up_new_topics(migration, journal).await?;
            migration.refresh_mirror(Some("")).await?;
            remembered(checks::verify_configs(migration, journal.history()).await?, journal)
        }
        Action::VerifyAcls => {
            migration.refresh_mirror(Some("")).await?;
            remembered(checks::verify_acls(migration, journal.history()).await?, journal)
        }
        Action::VerifyRetired(options) => {
            let outcome = checks::verify_retired(migration, journal.history(), options).await?;
            mirror_back::retire(migration, journal, outcome).await
        }
        Action::VerifyHandover => checks::verify_handover(migration).await,
        Action::Confirm { question, timeout } => {
            confirm::confirm(migration, journal, operator, step.number, question, *timeout).await
        }
        Action::Run { command, timeout } => {
            hook::run(migration, journal, step, command, *timeout).await
        }
        Action::DeleteMirror => mirror::delete_mirror(migration).await,
    }
}

/// Refuses to copy where something would be left behind or laid open, with or without `preflight`.
async fn guard(migration: &Migration<'_>, journal: &mut Journal) -> Result<()> {
    // A destination that cannot mirror has a plainer error than any finding.
    migration.listing().await?;
    let account = settle(migration, journal, Occasion::Start, migration.playbook.patience).await?;
    account.require_closed("it is not safe to copy")
}
