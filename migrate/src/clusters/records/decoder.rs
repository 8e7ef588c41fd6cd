//! Compares one partition, record by record.

use std::time::SystemTime;

use ferry_wire::{Offset, Timestamp};
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use tokio_util::sync::CancellationToken;
use twox_hash::XxHash3_64;

use super::headers::{parts, unless_malformed};
use super::keys;
use super::raw::RecordHeader;
use super::reader::{Cursor, Halt, RecordReader, advance_past, open};
use super::task::{SIDES, Task};
use crate::clusters::cluster::Cluster;
use crate::failure::Failure;
use crate::finding::Finding;
use crate::journal::{Bounds, Compared};

/// How many records go by between two reports of progress.
const REPORT_EVERY: u64 = 4096;

/// One worker's readers, in the order of `SIDES`.
pub struct Comparer {
    all: [RecordReader; 2],
    committed: [RecordReader; 2],
}

impl Comparer {
    pub fn new(clusters: [&Cluster; 2], cancel: &CancellationToken) -> Self {
        let readers =
            |committed| clusters.map(|cluster| RecordReader::new(cluster, committed, cancel));
        Self { all: readers(false), committed: readers(true) }
    }

    /// Returns the first difference. `report` is called whenever `task.progress` is worth keeping.
    pub fn compare(
        &self,
        task: &mut Task,
        on_progress: &impl Fn(&Task),
    ) -> Result<Option<Finding>, Failure> {
        if !self.is_anchored(task)? {
            task.progress = Compared::default();
        }
        let mut start = task.common_start();
        let mut result = self.explain_missing_head(task);
        loop {
            match result {
                Ok(()) => {}
                Err(Halt::Trimmed(new_start)) => start = start.max(new_start).min(task.end()),
                Err(Halt::Differs(difference)) => return Ok(Some(difference)),
                Err(Halt::Failed(failure)) => return Err(failure),
            }
            let oldest = task.pair.source.start.min(task.pair.destination.start);
            let progress = &mut task.progress;
            progress.expired += (start - progress.next.max(oldest)).max(0).unsigned_abs();
            progress.next = progress.next.max(start);
            progress.committed_next = progress.committed_next.max(start);

            result = self
                .compare_records(task, on_progress)
                .and_then(|()| self.compare_verdicts(task, on_progress))
                .and_then(|()| self.compare_keys(task, start));
            on_progress(task);
            if result.is_ok() {
                return Ok(None);
            }
        }
    }

    /// Whether both logs still have the record at which the last comparison ended. If one was
    /// truncated and written again, what that comparison found no longer holds.
    fn is_anchored(&self, task: &Task) -> Result<bool, Failure> {
        let Some((offset, hash)) = task.progress.anchor else { return Ok(true) };
        let offset = Offset(offset);
        if offset < task.common_start() || offset >= task.end() {
            return Ok(true);
        }
        let has_it = |cursor: &Cursor<'_>| match cursor.current() {
            Some(record) => Ok(hash_of(record, borrowed(&cursor.headers()?)) == hash),
            None => Ok(task.cleanup.is_compacted),
        };
        let cursors = open(&self.all, &task.partition, offset, offset + 1);
        match cursors.and_then(|[source, copy]| Ok(has_it(&source)? && has_it(&copy)?)) {
            Ok(is_anchored) => Ok(is_anchored),
            Err(Halt::Failed(failure)) => Err(failure),
            Err(Halt::Trimmed(_)) => Ok(true),
            Err(Halt::Differs(_)) => Ok(false),
        }
    }

    fn compare_keys(&self, task: &mut Task, start: Offset) -> Result<(), Halt> {
        if task.progress.keys_in_doubt {
            keys::compare(&self.committed, task, start, task.stable_end().max(start))?;
            task.note_keys_agree();
        }
        Ok(())
    }

    /// Records before the destination's log start are no difference if its retention took them.
    fn explain_missing_head(&self, task: &Task) -> Result<(), Halt> {
        let from = task.progress.next.max(task.pair.source.start);
        let to = task.pair.destination.start.min(task.end());
        if from >= to || task.cleanup.may_drop_anything {
            return Ok(());
        }
        let mut source = self.all[0].read(&task.partition, from, to)?;
        while let Some(record) = source.current() {
            if !task.cleanup.has_expired_by(
                SystemTime::now().into(),
                record.timestamp().to_millis().map(Timestamp),
            ) {
                let what =
                    format!("the destination starts at {to}, but this record has not expired");
                return Err(task.differs(source.offset(), what));
            }
            source.advance()?;
        }
        Ok(())
    }

    /// Every record, aborted ones too.
    fn compare_records(&self, task: &mut Task, on_progress: &impl Fn(&Task)) -> Result<(), Halt> {
        let partition = task.partition.clone();
        let end = task.end();
        if task.progress.next >= end {
            return Ok(());
        }
        let is_first = task.progress.equal == 0 && task.progress.compacted == 0;
        if is_first {
            task.note_keys_agree();
        }
        let gaps_hide_tombstones = task.cleanup.is_compacted
            && !is_first
            && task
                .cleanup
                .may_have_lost_tombstones(SystemTime::now().into(), task.progress.keys_agreed_at);
        let mut cursors = open(&self.all, &partition, task.progress.next, end)?;
        for seen in 1_u64.. {
            let offset = cursors[0].offset().min(cursors[1].offset());
            assert!(offset >= task.progress.next, "a comparison never goes back");
            let is_gap = offset > task.progress.next;
            task.progress.has_gaps |= is_gap;
            task.progress.keys_in_doubt |= is_gap && gaps_hide_tombstones;
            match cursors.each_ref().map(|c| c.current().filter(|_| c.offset() == offset)) {
                [None, None] => break,
                [Some(source), Some(copy)] => {
                    let hash = hash_if_same(task, &cursors, source, copy)?;
                    let progress = &mut task.progress;
                    progress.equal += 1;
                    progress.digest = add_to_digest(progress.digest, hash);
                    progress.anchor = Some((offset.0, hash));
                }
                _ if task.cleanup.is_compacted => {
                    task.progress.compacted += 1;
                    task.progress.has_gaps = true;
                    task.progress.keys_in_doubt = true;
                }
                [Some(_), None] => {
                    return Err(task.differs(offset, "the destination lacks this record"));
                }
                [None, Some(_)] => {
                    return Err(task.differs(offset, "only the destination has this record"));
                }
            }
            task.progress.next = offset + 1;
            advance_past(&mut cursors, offset)?;
            if seen % REPORT_EVERY == 0 {
                on_progress(task);
            }
        }
        task.progress.next = end;
        Ok(())
    }

    /// Whether a `read_committed` consumer is given the same records by both sides.
    fn compare_verdicts(&self, task: &mut Task, on_progress: &impl Fn(&Task)) -> Result<(), Halt> {
        let partition = task.partition.clone();
        let end = task.stable_end();
        // Every transaction that has ended has a marker, and a marker is a gap between records.
        let has_no_transaction = !task.progress.has_gaps && end == task.pair.source.end;
        if task.progress.committed_next >= end || has_no_transaction {
            task.progress.committed_next = task.progress.committed_next.max(end);
            return Ok(());
        }
        let mut cursors = open(&self.committed, &partition, task.progress.committed_next, end)?;
        let mut unfiltered = [None, None];
        for seen in 1_u64.. {
            let offset = cursors[0].offset().min(cursors[1].offset());
            if offset >= end {
                break;
            }
            if let Some(lacking) = cursors.iter().position(|cursor| cursor.offset() != offset) {
                // On a compacted topic the record may be gone altogether, rather than aborted.
                let is_there = !task.cleanup.is_compacted || {
                    let cursor = match &mut unfiltered[lacking] {
                        Some(cursor) => cursor,
                        none => none.insert(self.all[lacking].read(&partition, offset, end)?),
                    };
                    while cursor.offset() < offset {
                        cursor.advance()?;
                    }
                    cursor.offset() == offset
                };
                if is_there {
                    let aborted = SIDES[lacking];
                    let committed = SIDES[lacking].other();
                    let what =
                        format!("committed on the {committed}, but aborted on the {aborted}");
                    return Err(task.differs(offset, what));
                }
            }
            task.progress.committed_next = offset + 1;
            advance_past(&mut cursors, offset)?;
            if seen % REPORT_EVERY == 0 {
                on_progress(task);
            }
        }
        task.progress.committed_next = end;
        Ok(())
    }

    /// Whether all that the source has added since `at_cut` is markers, with the same verdicts
    /// as the stop gave those transactions on the destination.
    pub fn only_aborts_follow(&self, task: &mut Task, at_cut: Bounds) -> Result<bool, Halt> {
        let source = task.pair.source;
        if source.start > at_cut.stable
            || self.all[0].read(&task.partition, at_cut.end, source.end)?.current().is_some()
        {
            return Ok(false);
        }
        task.progress = Compared { committed_next: at_cut.stable, has_gaps: true, ..task.progress };
        self.compare_verdicts(task, &|_| {}).map(|()| true)
    }
}

/// Hashes a record's offset, timestamp, key, value and headers.
fn hash_of<'a>(
    record: &impl Message,
    headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
) -> u64 {
    let add = |hash: u64, part: Option<&[u8]>| match part {
        Some(bytes) => XxHash3_64::oneshot_with_seed(hash, bytes),
        None => !hash,
    };
    let timestamp = record.timestamp().to_millis().unwrap_or(-1);
    let mut hash =
        XxHash3_64::oneshot_with_seed(record.offset().unsigned_abs(), &timestamp.to_be_bytes());
    hash = add(add(hash, record.key()), record.payload());
    headers.fold(hash, |hash, (name, value)| add(add(hash, Some(name)), value))
}

fn add_to_digest(digest: u64, hash: u64) -> u64 {
    XxHash3_64::oneshot_with_seed(digest, &hash.to_be_bytes())
}

fn borrowed(headers: &[RecordHeader]) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
    headers.iter().map(|(name, value)| (&name[..], value.as_deref()))
}

/// `source` and `copy` are the cursors' current records. Names the part that differs, but never
/// shows it: records may hold secrets.
fn hash_if_same(
    task: &Task,
    cursors: &[Cursor<'_>; 2],
    source: &BorrowedMessage<'_>,
    copy: &BorrowedMessage<'_>,
) -> Result<u64, Halt> {
    // librdkafka parses a record that has no headers anew each time that it is asked for them.
    let offset = Offset(source.offset());
    let headers = copy.headers();
    let in_place = || (parts(source.headers()).eq(parts(headers)), hash_of(copy, parts(headers)));
    let (same_headers, hash) = match unless_malformed(in_place) {
        Some(found) => found,
        None => {
            let headers = cursors[1].headers()?;
            (cursors[0].headers()? == headers, hash_of(copy, borrowed(&headers)))
        }
    };
    let parts = [
        ("key", source.key() == copy.key()),
        ("value", source.payload() == copy.payload()),
        ("headers", same_headers),
        ("timestamp", source.timestamp() == copy.timestamp()),
    ];
    let differing: Vec<_> = parts.iter().filter(|(_, same)| !same).map(|(part, _)| *part).collect();
    if differing.is_empty() {
        return Ok(hash);
    }
    Err(task.differs(offset, format!("the two records differ in {}", differing.join(" and "))))
}

#[cfg(test)]
mod tests {
    use rdkafka::message::OwnedMessage;

    use super::*;

    /// Journals and reports hold digests, and a later run goes on from them.
    #[test]
    fn a_digest_is_what_the_first_release_gave() {
        let values = [Some(vec![1; 9]), Some(vec![2; 5000]), None];
        let hashes = values.into_iter().zip(7..).map(|(value, offset)| {
            let time = rdkafka::Timestamp::CreateTime(1000);
            let record =
                OwnedMessage::new(value, Some(b"k".into()), "t".into(), time, 0, offset, None);
            hash_of(&record, [(&b"h"[..], Some(&b"v"[..]))].into_iter())
        });
        assert_eq!(hashes.fold(0, add_to_digest), 0xb83f_1afe_b4da_1521);
    }
}
