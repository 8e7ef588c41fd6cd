//! The steps. Each is safe to repeat, since a run that is killed starts its step again.

mod fence;
mod groups;
mod identity;
mod mirror;
mod operator;
mod steer;
mod stop;
mod wait;

use std::path::Path;

use crate::checks::{self, Scope};
use crate::failure::Result;
use crate::journal::{Entry, Journal, Outcome};
use crate::migration::Migration;
use crate::playbook::{Action, CATCH_UP_TIMEOUT};
use crate::preflight;
pub use fence::unfence_source;
pub use groups::sync_step as sync_groups;
pub use identity::needs_zookeeper;
pub use mirror::{
    create as create_mirror, discover as discover_topics, list_topics, settings as mirror_settings,
    unmatched_patterns,
};
pub use operator::{Operator, Terminal, Yes};
pub use steer::{pause as pause_mirror, throttle};
pub use stop::record_stop;

pub async fn perform(
    action: &Action,
    migration: &Migration<'_>,
    journal: &mut Journal,
    state_dir: &Path,
    operator: &mut impl Operator,
) -> Result<Outcome> {
    match action {
        Action::Preflight { ignore } => {
            preflight::examine(migration, journal.history()).await?.conclude(migration, ignore)
        }
        Action::CreateMirror { .. } => mirror::create(migration, journal.history()).await,
        Action::DiscoverTopics { restart, timeout } => {
            mirror::discover(migration, *restart, *timeout).await
        }
        Action::Throttle { rate } => steer::throttle(migration, *rate).await,
        Action::PauseMirror => steer::pause(migration).await,
        Action::ResumeMirror => steer::resume(migration).await,
        Action::CopyQuotas => identity::copy_quotas(migration).await,
        Action::CopyUsers { replace } => identity::copy_users(migration, *replace).await,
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
            let scope = scope(migration, journal).await?;
            checks::offsets(migration, &scope, *timeout).await?.into_outcome()
        }
        Action::VerifyGroups => {
            let scope = scope(migration, journal).await?;
            checks::groups(migration, &scope).await?.into_outcome()
        }
        Action::VerifyData { timeout } => {
            let scope = scope(migration, journal).await?;
            let earlier = journal.history().compared.clone();
            let keep = |progress| journal.record(Entry::DataCompared(progress));
            checks::data(migration, &scope, earlier, *timeout, keep).await?.into_outcome()
        }
        Action::VerifyConfigs => {
            let scope = scope(migration, journal).await?;
            refresh(migration).await?;
            let fence = &journal.history().cutover().source_fence;
            let (verdict, configs) = checks::configs(migration, &scope, fence).await?;
            journal.record(Entry::ConfigsCompared(configs))?;
            verdict.into_outcome()
        }
        Action::VerifyAcls => {
            refresh(migration).await?;
            let (verdict, acls) = checks::acls(migration, journal.history()).await?;
            journal.record(Entry::AclsCompared(acls))?;
            verdict.into_outcome()
        }
        Action::VerifyRetired(options) => {
            checks::retired(migration, journal.history(), options).await
        }
        Action::VerifyHandover => checks::handover(migration).await,
        Action::Confirm { question, timeout } => {
            operator::confirm(migration, operator, question, *timeout).await
        }
        Action::Run { command, timeout } => {
            operator::run_hook(migration, journal.history(), state_dir, command, *timeout).await
        }
        Action::DeleteMirror => mirror::delete(migration).await,
    }
}

/// While the mirror runs, a topic that has only just appeared is taken up, not reported.
async fn scope(migration: &Migration<'_>, journal: &Journal) -> Result<Scope> {
    if journal.history().stop().is_none() && !migration.mirror().await?.is_stopping {
        wait::until_copying(migration, CATCH_UP_TIMEOUT).await?;
    }
    Scope::take(migration, journal.history()).await
}

/// Left alone, a mirror brings configs and ACLs up to date only once a minute.
async fn refresh(migration: &Migration<'_>) -> Result<()> {
    let mirror = migration.mirror_if_any().await?;
    if mirror.is_some_and(|it| it.stopped_topics.is_empty() && !it.partitions.is_empty()) {
        mirror::start(migration, false).await?;
        // ACLs are synced along with groups, even with none.
        let (name, destination) = (&migration.playbook.name, &migration.destination);
        let synced = destination.patient().sync_mirror_groups(name, Some("")).await;
        synced.map_err(|error| destination.failure(error))?;
    }
    Ok(())
}
