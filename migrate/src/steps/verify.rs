//! The `verify_*` steps of a run, which bring the mirror up to date before they check it.

use std::time::{Duration, Instant};

use super::checks::{self, Verdict};
use super::{evidence, wait, workers};
use crate::clusters::Migration;
use crate::failure::Result;
use crate::journal::{Journal, Outcome};
use crate::judge::Account;
use crate::playbook::CATCH_UP_TIMEOUT;

pub(super) async fn data(
    migration: &Migration<'_>,
    journal: &mut Journal,
    deep: bool,
    timeout: Duration,
) -> Result<Outcome> {
    take_up_new_topics(migration, journal).await?;
    let marks = migration.mirror_if_any().await?.unwrap_or_default().marks;
    evidence::remember_copies(&marks, journal)?;
    let began = Instant::now();
    workers::take_their_results(migration, journal, &marks, deep, timeout).await?;
    let timeout = timeout.saturating_sub(began.elapsed());
    let history = journal.history().clone();
    let keep = |entry| journal.record(entry);
    checks::verify_data(migration, &history, deep, timeout, keep).await?.into_outcome()
}

/// While the mirror runs, a topic that has only just appeared is taken up, not reported.
pub(super) async fn take_up_new_topics(migration: &Migration<'_>, journal: &Journal) -> Result<()> {
    if journal.history().stop().is_none() && !migration.mirror().await?.is_stopping {
        // A partition whose leader is down is not being copied either.
        wait::until_copying(migration, CATCH_UP_TIMEOUT.max(migration.playbook.patience)).await?;
    }
    Ok(())
}

pub(super) fn remembered(
    (verdict, account): (Verdict, Account),
    journal: &mut Journal,
) -> Result<Outcome> {
    evidence::remember(&account, journal)?;
    verdict.into_outcome()
}
