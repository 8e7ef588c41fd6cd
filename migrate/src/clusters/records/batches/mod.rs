//! Compares what both sides have sent of one partition, batch by batch, as bytes.
//!
//! Equal bytes with a right checksum are equal records, so nothing is decompressed. Markers are
//! batches too. With them and each side's list of aborted transactions, a consumer decides which
//! records are committed, and so does this.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use bytes::Bytes;
use ferry_client::AbortedTransaction;
use ferry_wire::Offset;
use ferry_wire::batch::{Batch, DECOMPRESSION_CEILING};

use super::digest::{add_to_digest, hash_batch, hash_record};
use super::frames::{Frame, NoFrame};
use super::task::{Decoding, Read, SIDES, Task, differing_status};
use crate::finding::Finding;

/// One side's answer for one partition.
#[derive(Debug, Clone, Default)]
pub struct Reply {
    pub records: Bytes,
    pub aborted: Vec<AbortedTransaction>,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// The task has come further, or has something for librdkafka.
    Advanced,
    /// One side has sent no whole batch that is new.
    Starved,
    Differs(Finding),
}

/// `replies` are in the order of `SIDES`.
pub fn compare(task: &mut Task, read: Read, replies: &[Reply; 2]) -> Outcome {
    if let Some(anchor) = task.unchecked_anchor() {
        return check_anchor(task, anchor, read, replies);
    }
    let mut rest = replies.each_ref().map(|reply| &reply.records[..]);
    let mut outcome = Outcome::Starved;
    let mut aborts = replies.each_ref().map(|reply| Aborts::new(&reply.aborted));
    let limit = task.limit(read);
    while task.reached(read) < limit {
        let before = task.reached(read);
        let frames = match rest.map(Frame::at_front_of) {
            [Ok(source), Ok(copy)] => [source, copy],
            [Err(NoFrame::Corrupt), _] => return corrupt(task, before, 0),
            [_, Err(NoFrame::Corrupt)] => return corrupt(task, before, 1),
            [Err(NoFrame::OldFormat), _] | [_, Err(NoFrame::OldFormat)] => {
                task.decode_past(read, before);
                return Outcome::Advanced;
            }
            _ => break,
        };
        if let Some(end) = compare_pair(task, read, frames, &mut aborts) {
            return end;
        }
        if task.reached(read) > before {
            outcome = Outcome::Advanced;
        }
        rest = [0, 1].map(|side| &rest[side][frames[side].bytes.len()..]);
    }
    outcome
}

fn reach(task: &mut Task, read: Read, offset: Offset) {
    let progress = &mut task.progress;
    progress.next = progress.next.max(offset);
    if read.is_committed {
        progress.committed_next = progress.committed_next.max(offset);
    }
}

/// Returns `None` if the comparison of bytes goes on past these two.
fn compare_pair(
    task: &mut Task,
    read: Read,
    frames: [Frame<'_>; 2],
    aborts: &mut [Aborts; 2],
) -> Option<Outcome> {
    let [source, copy] = frames;
    let limit = task.limit(read);
    if source.base_offset.min(copy.base_offset) >= limit {
        if task.progress.next < limit {
            task.note_gap();
        }
        reach(task, read, limit);
        return None;
    }
    let is_identical = source.bytes == copy.bytes;
    // Two identical batches have one checksum.
    let sides = if is_identical { 0..1 } else { 0..2 };
    if let Some(side) = sides.into_iter().find(|side| !frames[*side].is_sound()) {
        let offset = frames[side].base_offset.max(task.common_start()).min(task.reached(read));
        return Some(corrupt(task, offset, side));
    }
    let is_replay =
        || task.method.is_replayed && !source.is_transactional() && source.has_records_of(&copy);
    if !is_identical && !is_replay() {
        hand_over(task, read, frames);
        return Some(Outcome::Advanced);
    }
    if read.is_committed && source.is_transactional() {
        let verdicts = [aborts[0].is_aborted(&source), aborts[1].is_aborted(&copy)];
        if verdicts[0] != verdicts[1] && source.next_offset > task.reached(read) {
            // The cleaner may have been between the batch and the list, so they are read again.
            if task.cleanup.is_compacted {
                task.decode_past(read, source.next_offset);
                return Some(Outcome::Advanced);
            }
            let offset = source.base_offset.max(task.reached(read));
            let what = differing_status(SIDES[usize::from(verdicts[1])]);
            return Some(Outcome::Differs(Finding::at(&task.partition, offset, what)));
        }
    }
    let to = source.next_offset.min(limit);
    if to > task.progress.next && !count(task, source, to) {
        task.decode_past(read, to);
        return Some(Outcome::Advanced);
    }
    reach(task, read, to);
    None
}

/// Adds an equal batch's records before `to`. Returns false if only they can tell how many they are.
fn count(task: &mut Task, batch: Frame<'_>, to: Offset) -> bool {
    let from = batch.base_offset.max(task.progress.next);
    let records = match (from, to) {
        _ if batch.is_control() => 0,
        whole if whole == (batch.base_offset, batch.next_offset) => batch.record_count(),
        _ if batch.is_dense() => to - from,
        _ => return false,
    };
    if from > task.progress.next || !batch.is_dense() {
        task.note_gap();
    }
    let progress = &mut task.progress;
    progress.has_gaps |= batch.is_transactional() || batch.is_control();
    progress.equal += records.unsigned_abs();
    progress.identical += records.unsigned_abs();
    progress.bytes += batch.bytes.len() as u64;
    progress.digest = add_to_digest(progress.digest, hash_batch(batch.base_offset, batch.crc()));
    progress.last_batch = Some((to.0 - 1, batch.crc()));
    progress.anchor = None;
    true
}

/// Has librdkafka explain or name a difference between two sound batches.
fn hand_over(task: &mut Task, read: Read, [source, copy]: [Frame<'_>; 2]) {
    let until = source.next_offset.max(copy.next_offset).min(task.limit(read));
    // Compaction removes records, and marks a batch that it changes in any other way.
    let shape = |it: Frame<'_>| (it.base_offset, it.next_offset, it.is_control());
    let is_untouched = source.is_untouched() && copy.is_untouched() && shape(source) == shape(copy);
    if (task.cleanup.is_compacted && !is_untouched) || task.method.is_replayed {
        return task.decode_past(read, until);
    }
    let offset = source.base_offset.min(copy.base_offset).max(task.reached(read));
    let what = format!("the two logs differ in {}", source.differing_part(&copy));
    let finding = Box::new(Finding::at(&task.partition, offset, what));
    task.handed_over = Some(Decoding::Difference { until, finding });
}

fn corrupt(task: &Task, offset: Offset, side: usize) -> Outcome {
    let why = "it fails its checksum or cannot be parsed";
    let what = format!("the {}'s next batch from here is corrupt: {why}", SIDES[side]);
    Outcome::Differs(Finding::at(&task.partition, offset, what))
}

/// Looks for what the last comparison ended with, and goes on from there if both sides have it.
fn check_anchor(task: &mut Task, anchor: Offset, read: Read, replies: &[Reply; 2]) -> Outcome {
    let frames = match replies.each_ref().map(|reply| Frame::at_front_of(&reply.records)) {
        [Ok(source), Ok(copy)] => [source, copy],
        [Err(NoFrame::CutShort), _] | [_, Err(NoFrame::CutShort)] => return Outcome::Starved,
        _ => {
            task.handed_over = Some(Decoding::Anchor);
            return Outcome::Advanced;
        }
    };
    let holds_anchor = |frame: &Frame<'_>| frame.base_offset <= anchor;
    let is_as_it_was = |frame: &Frame<'_>| match (task.progress.last_batch, task.progress.anchor) {
        (Some((_, crc)), _) => holds_anchor(frame) && frame.crc() == crc,
        (None, record) => record.is_some_and(|(_, hash)| hash_at(frame, anchor) == Some(hash)),
    };
    let may_be_compacted = |frame: &Frame<'_>| {
        task.cleanup.is_compacted && !(holds_anchor(frame) && frame.is_untouched())
    };
    if frames.iter().all(is_as_it_was) {
        task.is_anchored = true;
        // The same replies serve to go on, unless the task now needs something else.
        if task.goes_on_with(read)
            && let differs @ Outcome::Differs(_) = compare(task, read, replies)
        {
            return differs;
        }
    } else if frames.iter().all(|frame| is_as_it_was(frame) || may_be_compacted(frame)) {
        task.is_anchored = true;
    } else {
        task.start_afresh();
    }
    Outcome::Advanced
}

fn hash_at(frame: &Frame<'_>, offset: Offset) -> Option<u64> {
    let records = Batch::parse(frame.bytes).ok()?.records(DECOMPRESSION_CEILING).ok()?;
    let record = records.iter().flatten().find(|record| record.offset == offset)?;
    Some(hash_record(offset, record.timestamp.0, [record.key, record.value], record.headers))
}

/// What a `read_committed` consumer makes of one side's list of aborted transactions.
struct Aborts {
    /// These have not begun yet. The earliest is last.
    coming: Vec<AbortedTransaction>,
    /// The producers whose batches are aborted from here to their next abort marker.
    producers: BTreeSet<i64>,
}

impl Aborts {
    fn new(listed: &[AbortedTransaction]) -> Self {
        let mut coming = listed.to_vec();
        coming.sort_by_key(|it| std::cmp::Reverse(it.first_offset));
        Self { coming, producers: BTreeSet::new() }
    }

    /// It must be given every transactional batch of the reply, in order.
    fn is_aborted(&mut self, batch: &Frame<'_>) -> bool {
        while let Some(begun) = self.coming.pop_if(|it| it.first_offset < batch.next_offset) {
            self.producers.insert(begun.producer_id.0);
        }
        if batch.is_control() && batch.is_abort_marker() {
            self.producers.remove(&batch.producer_id());
        }
        let has_records = !batch.is_control() && batch.record_count() > 0;
        has_records && self.producers.contains(&batch.producer_id())
    }
}
