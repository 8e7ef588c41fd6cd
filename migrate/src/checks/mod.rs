//! The checks that a playbook asks for by name. Each is a part of the account, and changes nothing.

mod data;
mod handover;
mod offsets;
mod retired;
mod scope;

use std::time::Duration;

use crate::account::{Account, Aspects, Kind, Occasion, is_accepted};
use crate::code::Code;
use crate::failure::{Failure, Finding, Result};
use crate::journal::{ByPartition, Difference, Entry, History, Outcome};
use crate::migration::Migration;
use crate::report::words::count;
pub use data::{Cleanup, conclusion as data_conclusion, only_aborts_follow};
pub use handover::verify as handover;
pub use offsets::verify as offsets;
pub use retired::{is_application_topic, verdict as retirement, verify as retired};
pub use scope::Scope;

pub struct Verdict {
    pub differences: Vec<Finding>,
    /// Its message is true only if there is no difference.
    pub outcome: Outcome,
}

impl Verdict {
    fn of(account: &Account, kinds: &[Kind], claim: Outcome) -> Self {
        Self { differences: account.open_in(kinds), outcome: claim.warnings(account.warnings()) }
    }

    pub fn into_outcome(self) -> Result<Outcome> {
        if self.differences.is_empty() {
            return Ok(self.outcome);
        }
        Err(differences_found(self.differences))
    }
}

pub fn differences_found(differences: Vec<Finding>) -> Failure {
    let message = format!("found {} between the clusters", count(differences.len(), "difference"));
    let failure = Failure::open(message, differences);
    let remedies = failure.remedy.as_ref().map(|it| format!(" {it}")).unwrap_or_default();
    failure.remedy(format!("Keep the source until each one is put right or understood.{remedies}"))
}

/// Fails, in a way that is tried again, while something cannot be seen just now.
async fn look(migration: &Migration<'_>, history: &History, aspects: Aspects) -> Result<Account> {
    let account = migration.account_of(history, Occasion::Check, aspects).await?;
    let open = account.open();
    match open.iter().find(|it| account.may_pass && it.code == Some(Code::Unseen)) {
        Some(unseen) => Err(Failure::found(&unseen.message).passing(true).findings(open.clone())),
        None => Ok(account),
    }
}

pub async fn groups(migration: &Migration<'_>, history: &History) -> Result<Verdict> {
    let account = look(migration, history, Aspects { groups: true, ..Aspects::NONE }).await?;
    let verdict = Verdict::of(&account, &[Kind::Group], account.groups_claim(None));
    if !verdict.differences.is_empty() && account.pairs.values().any(|pair| pair.cut.is_none()) {
        let note = "until the stop, positions are copied once a minute, or by `sync_groups`";
        migration.report.note(note);
    }
    Ok(verdict)
}

pub async fn configs(migration: &Migration<'_>, history: &History) -> Result<(Verdict, Account)> {
    let account = look(migration, history, Aspects { configs: true, ..Aspects::NONE }).await?;
    Ok((Verdict::of(&account, &[Kind::Config], account.configs_claim(None)), account))
}

pub async fn acls(migration: &Migration<'_>, history: &History) -> Result<(Verdict, Account)> {
    let account = look(migration, history, Aspects { access: true, ..Aspects::NONE }).await?;
    Ok((Verdict::of(&account, &[Kind::Acl], account.acls_claim()), account))
}

/// Compares records, going on from `history`. It hands `keep` its progress and what it found, so
/// that no later account can forget a difference.
pub async fn records(
    migration: &Migration<'_>,
    history: &History,
    limit: Duration,
    mut keep: impl FnMut(Entry) -> Result<()>,
) -> Result<Verdict> {
    let mut afresh = history.clone();
    afresh.differences = ByPartition::default();
    let scope = Scope::take(migration, &afresh).await?;
    // A partition that differed is read again from its start, to see whether it still does.
    afresh.compared.0.retain(|place, _| !history.differences.contains_key(place));
    let progress = |compared| keep(Entry::DataCompared(compared));
    let mut verdict = data::verify(migration, &scope, afresh.compared, limit, progress).await?;

    let earlier = history.differences.keys().filter(|place| scope.pairs.contains_key(place));
    let mut found: ByPartition<_> = earlier.map(|place| (place.clone(), None)).collect();
    for finding in verdict.differences.iter_mut().filter(|finding| finding.code.is_none()) {
        *finding = finding.clone().coded(Code::RecordsDiffer).acceptable();
        let difference = Difference { offset: finding.offset, message: finding.message.clone() };
        found.0.extend(finding.place().map(|place| (place, Some(difference))));
    }
    if !found.is_empty() {
        keep(Entry::RecordsDiffer(found))?;
    }
    let accepted =
        verdict.differences.extract_if(.., |it| is_accepted(&migration.playbook.accept, it));
    verdict.outcome.warnings.extend(accepted.map(|it| format!("accepted: {}", it.message)));
    Ok(verdict)
}
