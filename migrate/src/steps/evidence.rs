//! Records what an account has seen, where a later one could no longer see it.

use std::collections::BTreeMap;

use ferry_wire::{Offset, TopicPartition};

use crate::code::Code;
use crate::failure::Result;
use crate::finding::Finding;
use crate::journal::{ByPartition, Difference, Entry, Journal, Position, Positions};
use crate::judge::Account;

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
    let new = marks
        .iter()
        .filter(|(partition, mark)| journal.history().copies.get(partition) != Some(mark));
    let new: ByPartition<_> =
        new.map(|(partition, mark)| (partition.clone(), mark.clone())).collect();
    if new.is_empty() { Ok(()) } else { journal.record(Entry::CopiesSeen(new)) }
}

/// A later account must know of these, since the source may delete the evidence.
pub fn remember_losses(findings: &[Finding], journal: &mut Journal) -> Result<()> {
    let mut writes = ByPartition::default();
    let mut commits = Positions::new();
    for (finding, partition) in findings.iter().filter_map(|it| Some((it, it.topic_partition()?))) {
        let Finding { offset, message, .. } = finding.clone();
        match (finding.code, &finding.group, offset) {
            (Some(Code::WrittenAfterCut), ..)
                if !journal.history().late_writes.contains_key(&partition) =>
            {
                writes.0.insert(partition, Difference { offset, message });
            }
            (Some(Code::CommittedAfterCut), Some(group), Some(offset)) => {
                commits
                    .entry(group.clone())
                    .or_default()
                    .0
                    .insert(partition, Position(Offset(offset)));
            }
            _ => {}
        }
    }
    if writes.is_empty() && commits.is_empty() {
        return Ok(());
    }
    journal.record(Entry::TakenLate { writes, commits })
}
