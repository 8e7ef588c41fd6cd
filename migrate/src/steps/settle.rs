//! Draws an account after it has carried over what can be, so that only real findings stay open.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::evidence::remember;
use super::identity::follow_identity;
use crate::clusters::Migration;
use crate::code::Code;
use crate::failure::Result;
use crate::journal::Journal;
use crate::judge::{Account, Occasion};
use crate::words;

/// A change reaches every broker well within this.
const SPREADING_TIME: Duration = Duration::from_secs(3);
const MIN_ROUNDS: u32 = 2;
const PAUSE: Duration = Duration::from_millis(300);

/// Whether carrying changes over, or a moment's wait, may close a finding of this code.
pub(super) fn can_be_carried(code: Code) -> bool {
    use Code::*;
    matches!(
        code,
        AclMissing
            | AclRevoked
            | Behind
            | ConfigDiffers
            | NotCopying
            | NotMoved
            | PositionDiffers
            | PositionMissing
            | QuotaDiffers
            | UserDiffers
    )
}

async fn carry(migration: &Migration<'_>, journal: &mut Journal, occasion: Occasion) -> Result<()> {
    follow_identity(migration, journal).await?;
    let query = migration.query(journal.history(), occasion);
    if occasion == Occasion::Start || !query.is_about_a_copy() {
        return Ok(());
    }
    let mut parts = vec![migration.playbook.clone()];
    if occasion == Occasion::End {
        parts = query.playbook.parts();
        parts.retain(|part| migration.focus.takes(part.wave.as_ref()));
    }
    for part in parts.iter().filter(|part| !query.is_paused(part.wave.as_ref())) {
        migration.for_part(part).refresh_mirror(None).await?;
    }
    Ok(())
}

/// Draws the account of everything, after carrying over what can be. It waits up to `patience` for
/// what cannot be seen just now.
pub async fn settle(
    migration: &Migration<'_>,
    journal: &mut Journal,
    occasion: Occasion,
    patience: Duration,
) -> Result<Account> {
    let began = Instant::now();
    let is_following = !migration.query(journal.history(), occasion).is_over();
    let mut rounds = 0;
    loop {
        journal.refresh()?;
        let account = migration.account(journal.history(), occasion).await?;
        let codes: Vec<_> = account.open_items().filter_map(|it| it.finding.code).collect();
        let may_be_carried = is_following
            && codes.iter().any(|code| can_be_carried(*code))
            && (rounds < MIN_ROUNDS || began.elapsed() < SPREADING_TIME);
        let may_pass = account.may_pass && !codes.is_empty() && began.elapsed() < patience;
        if !may_be_carried && !may_pass {
            remember(&account, journal)?;
            return Ok(account);
        }
        if is_following && let Err(failure) = carry(migration, journal, occasion).await {
            migration.reporter.note(failure.message);
        }
        if may_pass && rounds == 0 {
            let first = &account.open()[0];
            let limit = words::duration(patience);
            migration.reporter.warn(format!("trying again for up to {limit}: {}", first.message));
        }
        rounds += 1;
        sleep(PAUSE).await;
    }
}
