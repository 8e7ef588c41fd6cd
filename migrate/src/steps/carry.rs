//! Carries the source's latest changes over, so that the account is left with what cannot be.

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_wire::{Offset, TopicPartition};
use tokio::time::{Instant, sleep};

use super::{identity, mirror};
use crate::account::{Account, Occasion};
use crate::code::Code;
use crate::failure::{Exit, Finding, Result};
use crate::journal::{ByPartition, Difference, Entry, Journal, Position, Positions};
use crate::migration::Migration;
use crate::playbook::Action;
use crate::report::words;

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

/// Left alone, a mirror brings topics, configs, ACLs and groups up to date only once a minute.
pub(super) async fn refresh(migration: &Migration<'_>, groups: Option<&str>) -> Result<()> {
    let Some(mirror) = migration.mirror_if_any().await? else { return Ok(()) };
    let is_running = mirror.stopped_topics.is_empty() && !mirror.partitions.is_empty();
    if is_running {
        mirror::start(migration, false).await?;
    }
    // After a wave's cut, ACLs still follow the source for as long as later waves are copied.
    if is_running || !mirror.other_topics.is_empty() {
        let (name, destination) = (&migration.playbook.name, &migration.destination);
        let synced = destination.patient().sync_mirror_groups(name, groups).await;
        synced.map_err(|error| destination.failure(error))?;
    }
    Ok(())
}

/// Repeats `copy_users` and `copy_quotas`, if they have run. The account names what they refuse.
pub(super) async fn follow_identity(
    migration: &Migration<'_>,
    journal: &mut Journal,
) -> Result<()> {
    let history = journal.history();
    let done = || migration.whole.steps.iter().filter(|step| history.done(step).is_some());
    let has_quotas = done().any(|step| step.action == Action::CopyQuotas);
    let mut users = done().filter_map(|step| match step.action {
        Action::CopyUsers { replace } => Some(replace),
        _ => None,
    });
    let users = users.next_back();
    let mut results = Vec::new();
    if let Some(replace) = users {
        results.push(identity::copy_users(migration, journal, replace).await);
    }
    if has_quotas {
        results.push(identity::copy_quotas(migration, journal).await);
    }
    results
        .into_iter()
        .filter_map(Result::err)
        .find(|it| it.exit != Exit::Found)
        .map_or(Ok(()), Err)
}

async fn carry(migration: &Migration<'_>, journal: &mut Journal, occasion: Occasion) -> Result<()> {
    follow_identity(migration, journal).await?;
    let question = migration.question(journal.history(), occasion);
    if occasion == Occasion::Start || !question.is_about_a_copy() {
        return Ok(());
    }
    let mut parts = vec![migration.playbook.clone()];
    if occasion == Occasion::End {
        parts = question.playbook.parts();
        parts.retain(|part| migration.focus.takes(part.wave.as_ref()));
    }
    for part in parts.iter().filter(|part| !question.is_paused(part.wave.as_ref())) {
        refresh(&migration.for_part(part), None).await?;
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
    let is_following = !migration.question(journal.history(), occasion).is_over();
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
            migration.report.note(failure.message);
        }
        if may_pass && rounds == 0 {
            let (first, limit) = (&account.open()[0], words::duration(patience));
            migration.report.warn(format!("trying again for up to {limit}: {}", first.message));
        }
        rounds += 1;
        sleep(PAUSE).await;
    }
}

/// A later account must know which ACLs both sides had, to see that one was revoked.
pub(super) fn remember(account: &Account, journal: &mut Journal) -> Result<()> {
    if let Some(acls) = account.shared_acls.as_ref().filter(|it| **it != journal.history().acls) {
        journal.record(Entry::AclsCompared(acls.clone()))?;
    }
    remember_copies(&account.marks, journal)?;
    let known = &journal.history().configs;
    let mut new = account.configs.clone();
    new.retain(|topic, set| known.get(topic) != Some(set));
    if !new.is_empty() {
        journal.record(Entry::ConfigsCompared(new))?;
    }
    Ok(())
}

/// A comparison of records speaks only for the copy that it read.
pub(super) fn remember_copies(
    marks: &BTreeMap<TopicPartition, String>,
    journal: &mut Journal,
) -> Result<()> {
    let new =
        marks.iter().filter(|(place, mark)| journal.history().copies.get(place) != Some(mark));
    let new: ByPartition<_> = new.map(|(place, mark)| (place.clone(), mark.clone())).collect();
    if new.is_empty() { Ok(()) } else { journal.record(Entry::CopiesSeen(new)) }
}

/// A later account must know of these, since the source may delete the evidence.
pub fn remember_losses(findings: &[Finding], journal: &mut Journal) -> Result<()> {
    let (mut writes, mut commits) = (ByPartition::default(), Positions::new());
    for (finding, place) in findings.iter().filter_map(|it| Some((it, it.place()?))) {
        let Finding { offset, message, .. } = finding.clone();
        match (finding.code, &finding.group, offset) {
            (Some(Code::WrittenAfterCut), ..)
                if !journal.history().late_writes.contains_key(&place) =>
            {
                writes.0.insert(place, Difference { offset, message });
            }
            (Some(Code::CommittedAfterCut), Some(group), Some(offset)) => {
                commits.entry(group.clone()).or_default().0.insert(place, Position(Offset(offset)));
            }
            _ => {}
        }
    }
    if writes.is_empty() && commits.is_empty() {
        return Ok(());
    }
    journal.record(Entry::TakenLate { writes, commits })
}
