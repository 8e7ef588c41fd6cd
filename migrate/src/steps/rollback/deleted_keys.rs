//! Finds the keys that the destination has deleted, and whose tombstones can no longer go back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_wire::TopicPartition;

use super::look::Look;
use crate::clusters::Migration;
use crate::clusters::records::{self, Method};
use crate::code::Code;
use crate::failure::Result;
use crate::finding::Finding;
use crate::journal::{Bounds, ByPartition, Compared, History};
use crate::judge::Pair;

const TIMEOUT: Duration = Duration::from_hours(24);

/// A dropped tombstone leaves an empty offset, so it reads only the compacted partitions that have
/// one which the source has missed. `with_gaps` has those of the backlog.
pub async fn find(
    migration: &Migration<'_>,
    look: &Look,
    history: &History,
    with_gaps: &BTreeSet<TopicPartition>,
) -> Result<Vec<Finding>> {
    let (mut pairs, mut progress) = (BTreeMap::new(), ByPartition::default());
    for (partition, back, old, destination) in look.partitions() {
        let has_gaps = with_gaps.contains(partition)
            || history.mirrored_back.compacted.contains_key(partition);
        if !has_gaps || back.next >= destination.end || !look.limits(&partition.topic).is_compacted
        {
            continue;
        }
        let is_level = !back.has_shifted() && history.may_be_mirrored_back(&partition.topic);
        let end = if is_level { old.stable } else { old.stable.min(back.cut) };
        let end = end.min(destination.stable);
        let source = Bounds { start: old.start.min(end), stable: end, end, written: end };
        pairs.insert(partition.clone(), Pair { source, destination, cut: None });
        let only_keys =
            Compared { next: end, committed_next: end, keys_in_doubt: true, ..Compared::default() };
        progress.0.insert(partition.clone(), only_keys);
    }
    if pairs.is_empty() {
        return Ok(Vec::new());
    }
    let found =
        records::compare_records(migration, &pairs, &mut progress, Method::WHOLE, TIMEOUT, |_| {
            Ok(())
        });
    Ok(found.await?.into_iter().map(|it| it.coded(Code::KeyNotDeleted)).collect())
}
