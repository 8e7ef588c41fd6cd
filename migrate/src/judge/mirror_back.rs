//! A source that is mirrored back has, after the cut, only what a replay has written.

use ferry_wire::TopicPartition;
use ferry_wire::mirror::GapBack;

use super::facts::Facts;
use super::{Draft, Kind};
use crate::code::Code;
use crate::finding::Finding;

/// Enters what is wrong with the partition's copy back. Returns false if it has none.
pub(super) fn judge(draft: &mut Draft<'_>, facts: &Facts, partition: &TopicPartition) -> bool {
    let Some(tail) = facts.replayed.get(partition) else { return false };
    let is_missed = |it: &GapBack| {
        it.is_trimmed && (&*it.topic, it.partition) == (&*partition.topic, partition.partition)
    };
    if draft.mirror.gaps_back.iter().any(is_missed) {
        draft
            .account
            .remark("the destination deleted records before they were mirrored back", partition);
    }
    let by_brokers = draft.mirror.back.get(partition);
    let error = by_brokers.and_then(|it| Some((it.diverged_at.known(), it.error_message.clone()?)));
    let divergence = match (tail, error) {
        (_, Some((Some(offset), what))) => Some((offset, what)),
        (Ok(Some(it)), _) => Some((it.offset, it.what.clone())),
        (Err(unseen), _) => {
            draft.unseen(Kind::Partition, unseen, |why| Finding::of_partition(partition, why));
            None
        }
        (Ok(None), Some((None, why))) => {
            draft.account.remark(format!("the copy back is held up: {why}"), partition);
            None
        }
        (Ok(None), None) => None,
    };
    if let Some((offset, what)) = divergence {
        let finding =
            Finding::at(partition, offset, format!("{what}, so it is no longer mirrored back"));
        draft.open(Kind::Partition, Code::WrittenAfterCut, finding);
    }
    true
}
