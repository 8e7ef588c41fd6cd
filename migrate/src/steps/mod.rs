//! The steps. Each is safe to repeat, since a run that is killed starts its step again.

mod groups;
mod mirror;
mod operator;
mod stop;
mod wait;

use std::path::Path;

use crate::checks::{self, Scope};
use crate::failure::Result;
use crate::journal::{Entry, Journal, Outcome};
use crate::migration::Migration;
use crate::playbook::{Action, CATCH_UP_TIMEOUT};
pub use operator::{Operator, Terminal, Yes};

pub async fn perform(
    action: &Action,
    migration: &Migration<'_>,
    journal: &mut Journal,
    state_dir: &Path,
    operator: &mut impl Operator,
) -> Result<Outcome> {
    match action {
        Action::CreateMirror { config } => {
            mirror::create(migration, journal.history(), config).await
        }
        Action::DiscoverTopics { timeout } => mirror::discover(migration, *timeout).await,
        Action::WaitForLag { below, timeout } => wait::for_lag(migration, *below, *timeout).await,
        Action::WaitForZeroLag { quiet_for, timeout } => {
            wait::for_zero_lag(migration, *quiet_for, *timeout).await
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
    if journal.history().stop.is_none() && !migration.mirror().await?.is_stopping {
        wait::until_copying(migration, CATCH_UP_TIMEOUT).await?;
    }
    Scope::take(migration, journal.history()).await
}
