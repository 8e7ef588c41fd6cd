//! `verify_data`: both sides hold the same records, and agree on which are committed.

use std::time::Duration;

use super::Verdict;
use super::scope::ComparedPartitions;
use crate::clusters::Migration;
use crate::clusters::records::{self, Method, Witness};
use crate::code::Code;
use crate::failure::Result;
use crate::journal::{ByPartition, Difference, Entry, History};
use crate::judge::{Pair, is_accepted, records_claim};

/// Compares records, going on from `history`. It hands `keep` its progress and what it found, so
/// that no later account can forget a difference.
pub async fn verify_data(
    migration: &Migration<'_>,
    history: &History,
    deep: bool,
    limit: Duration,
    mut keep: impl FnMut(Entry) -> Result<()>,
) -> Result<Verdict> {
    let mut afresh = history.clone();
    afresh.differences = ByPartition::default();
    let scope = ComparedPartitions::take(migration, &afresh).await?;
    // A partition that differed is read again from its start, to see whether it still does.
    afresh.compared.0.retain(|partition, _| !history.differences.contains_key(partition));
    let progress = |compared| keep(Entry::DataCompared(compared));
    let witness = if deep { Witness::All } else { Witness::Sample };
    let method = Method { witness, ..Method::WHOLE };
    let mut differences = scope.findings.clone();
    differences.extend(
        records::compare_records(
            migration,
            &scope.pairs,
            &mut afresh.compared,
            method,
            limit,
            progress,
        )
        .await?,
    );
    differences.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
    let goal = |pair: &Pair| pair.cut.map_or(pair.source.end, |cut| cut.offset());
    let goals = scope.pairs.iter().map(|(partition, pair)| (partition, goal(pair)));
    let mut outcome = records_claim(&afresh.compared, goals, scope.is_at_cut());
    outcome.warnings.extend_from_slice(&scope.warnings);
    let mut verdict = Verdict { differences, outcome };

    let earlier =
        history.differences.keys().filter(|partition| scope.pairs.contains_key(partition));
    let mut found: ByPartition<_> = earlier.map(|partition| (partition.clone(), None)).collect();
    for finding in verdict.differences.iter_mut().filter(|finding| finding.code.is_none()) {
        *finding = finding.clone().coded(Code::RecordsDiffer).acceptable();
        let difference = Difference { offset: finding.offset, message: finding.message.clone() };
        found.0.extend(finding.topic_partition().map(|partition| (partition, Some(difference))));
    }
    if !found.is_empty() {
        keep(Entry::RecordsDiffer(found))?;
    }
    let accepted =
        verdict.differences.extract_if(.., |it| is_accepted(&migration.playbook.accept, it));
    verdict.outcome.warnings.extend(accepted.map(|it| format!("accepted: {}", it.message)));
    Ok(verdict)
}
