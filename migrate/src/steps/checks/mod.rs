//! The checks that a playbook asks for by name. Each is a part of the account, and changes nothing.

mod data;
mod handover;
mod mirror_back;
mod offsets;
mod retired;
mod scope;

use crate::clusters::Migration;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{History, Outcome};
use crate::judge::{Account, Aspects, Kind, Occasion, differences_found};

pub use data::verify_data;
pub use handover::verify_handover;
pub use mirror_back::verify_mirror_back;
pub use offsets::verify_offsets;
pub use retired::verify_retired;
pub use scope::ComparedPartitions;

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

/// Fails, in a way that is tried again, while something cannot be seen just now.
async fn look(migration: &Migration<'_>, history: &History, aspects: Aspects) -> Result<Account> {
    let account = migration.account_of(history, Occasion::Check, aspects).await?;
    let open = account.open();
    match open.iter().find(|it| account.may_pass && it.code == Some(Code::Unseen)) {
        Some(unseen) => Err(Failure::found(&unseen.message).passing(true).findings(open.clone())),
        None => Ok(account),
    }
}

pub async fn verify_groups(migration: &Migration<'_>, history: &History) -> Result<Verdict> {
    let account = look(migration, history, Aspects { groups: true, ..Aspects::NONE }).await?;
    let verdict = Verdict::of(&account, &[Kind::Group], account.groups_claim(None));
    if !verdict.differences.is_empty() && account.pairs.values().any(|pair| pair.cut.is_none()) {
        let note = "until the stop, positions are copied once a minute, or by `sync_groups`";
        migration.reporter.note(note);
    }
    Ok(verdict)
}

pub async fn verify_configs(
    migration: &Migration<'_>,
    history: &History,
) -> Result<(Verdict, Account)> {
    let account = look(migration, history, Aspects { configs: true, ..Aspects::NONE }).await?;
    Ok((Verdict::of(&account, &[Kind::Config], account.configs_claim(None)), account))
}

pub async fn verify_acls(
    migration: &Migration<'_>,
    history: &History,
) -> Result<(Verdict, Account)> {
    let account = look(migration, history, Aspects { access: true, ..Aspects::NONE }).await?;
    Ok((Verdict::of(&account, &[Kind::Acl], account.acls_claim()), account))
}
