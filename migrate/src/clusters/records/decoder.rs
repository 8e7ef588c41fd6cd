//! Compares a stretch of one partition record by record, as librdkafka reads it.

use std::ops::Range;
use std::time::SystemTime;

use ferry_wire::{Offset, Timestamp};
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use tokio_util::sync::CancellationToken;

use super::digest::{Header, add_to_digest, hash_record};
use super::headers::{parts, unless_malformed};
use super::keys;
use super::raw::RecordHeader;
use super::reader::{Cursor, Halt, RecordReader, advance_past, open};
use super::task::{Decoding, SIDES, Task, differing_status};
use crate::clusters::cluster::Cluster;
use crate::failure::Failure;
use crate::finding::Finding;
use crate::journal::{Bounds, Compared, Witnessed};

/// How many records go by between two reports of progress.
const REPORT_EVERY: u64 = 4096;
/// A sample of large records is cut to about this size.
const SAMPLE_BYTES: u64 = 256 << 10;

/// One thread's readers, in the order of `SIDES`.
pub struct Decoder {
    all: [RecordReader; 2],
    committed: [RecordReader; 2],
}

impl Decoder {
    pub fn new(clusters: [&Cluster; 2], cancel: &CancellationToken) -> Self {
        let readers =
            |committed| clusters.map(|cluster| RecordReader::new(cluster, committed, cancel));
        Self { all: readers(false), committed: readers(true) }
    }

    /// Returns the first difference. `report` is called whenever the progress is worth keeping.
    pub fn perform(
        &self,
        task: &mut Task,
        work: Decoding,
        report: &impl Fn(Compared),
    ) -> Result<Option<Finding>, Failure> {
        let result = match work {
            Decoding::Anchor => return self.check_anchor(task).map(|()| None),
            Decoding::MissingHead(head) => self.explain_missing_head(task, head),
            Decoding::Records { until } => self.compare(task, until, report),
            Decoding::Difference { until, finding } => {
                let mut scratch = task.clone();
                scratch.progress.has_gaps = true;
                self.compare(&mut scratch, until, &|_| {}).and(Err(Halt::Differs(*finding)))
            }
            Decoding::Sample(stretch) => self.witness_sample(task, stretch),
            Decoding::Deep => self.witness_all(task, report),
            Decoding::Keys => self.compare_keys(task),
        };
        match result {
            Ok(()) => {}
            Err(Halt::Trimmed(start)) => task.skip_to(start),
            Err(Halt::Differs(difference)) => return Ok(Some(difference)),
            Err(Halt::Failed(failure)) => return Err(failure),
        }
        Ok(None)
    }

    fn compare(
        &self,
        task: &mut Task,
        until: Offset,
        report: &impl Fn(Compared),
    ) -> Result<(), Halt> {
        self.compare_records(task, until, report)?;
        self.compare_verdicts(task, until.min(task.stable_end()), report)
    }

    /// Starts afresh unless both logs still have the record at which the last comparison ended.
    fn check_anchor(&self, task: &mut Task) -> Result<(), Failure> {
        let Some(offset) = task.unchecked_anchor() else { return Ok(()) };
        let mut scratch = task.scratch(offset);
        let is_anchored = match self.compare_records(&mut scratch, offset + 1, &|_| {}) {
            Err(Halt::Failed(failure)) => return Err(failure),
            Err(Halt::Trimmed(_)) => true,
            Err(Halt::Differs(_)) => false,
            Ok(()) => match (task.progress.anchor, scratch.progress.anchor) {
                (Some(then), Some(now)) => then == now,
                (Some(_), None) => task.cleanup.is_compacted,
                // librdkafka does not show a batch's checksum.
                (None, _) => true,
            },
        };
        if !is_anchored {
            task.start_afresh();
        }
        task.is_anchored = true;
        Ok(())
    }

    fn compare_keys(&self, task: &mut Task) -> Result<(), Halt> {
        let start = task.common_start();
        keys::compare(&self.committed, task, start, task.stable_end().max(start))?;
        task.note_keys_agree();
        Ok(())
    }

    /// Records before the destination's log start are no difference if its retention took them.
    fn explain_missing_head(&self, task: &mut Task, head: Range<Offset>) -> Result<(), Halt> {
        task.is_head_explained = true;
        let mut source = self.all[0].read(&task.partition, head.start, head.end)?;
        while let Some(record) = source.current() {
            if !task.cleanup.has_expired_by(
                SystemTime::now().into(),
                record.timestamp().to_millis().map(Timestamp),
            ) {
                let start = head.end;
                let what =
                    format!("the destination starts at {start}, but this record has not expired");
                return Err(task.differs(source.offset(), what));
            }
            source.advance()?;
        }
        Ok(())
    }

    fn witness_sample(&self, task: &mut Task, stretch: Range<Offset>) -> Result<(), Halt> {
        let from = stretch.start.max(task.common_start());
        let affordable = (SAMPLE_BYTES / task.bytes_in(1).max(1)).max(1) as i64;
        let mut scratch = task.scratch(from);
        self.compare(&mut scratch, stretch.end.min(from + affordable), &|_| {})?;
        task.progress.sampled += scratch.progress.equal;
        task.progress.sampled_next = task.end();
        Ok(())
    }

    fn witness_all(&self, task: &mut Task, report: &impl Fn(Compared)) -> Result<(), Halt> {
        let (start, stored) = (task.common_start(), task.progress);
        let mut scratch = task.scratch(stored.deep.next.max(start));
        scratch.progress.committed_next = stored.deep.committed_next.max(start);
        let witnessed = |Compared { next, committed_next, equal, .. }| {
            let deep = Witnessed { next, committed_next, equal: stored.deep.equal + equal };
            Compared { deep, ..stored }
        };
        let report = |it| report(witnessed(it));
        let records = self.compare_records(&mut scratch, stored.next, &report);
        let result = records
            .and_then(|()| self.compare_verdicts(&mut scratch, stored.committed_next, &report));
        task.progress = witnessed(scratch.progress);
        result
    }

    /// Every record before `end`, aborted ones too.
    fn compare_records(
        &self,
        task: &mut Task,
        end: Offset,
        report: &impl Fn(Compared),
    ) -> Result<(), Halt> {
        let partition = task.partition.clone();
        if task.progress.next >= end {
            return Ok(());
        }
        let mut cursors = open(&self.all, &partition, task.progress.next, end)?;
        for seen in 1_u64.. {
            let offset = cursors[0].offset().min(cursors[1].offset());
            assert!(offset >= task.progress.next, "a comparison never goes back");
            if offset > task.progress.next {
                task.note_gap();
            }
            match cursors.each_ref().map(|c| c.current().filter(|_| c.offset() == offset)) {
                [None, None] => break,
                [Some(source), Some(copy)] => {
                    let hash = hash_if_same(task, &cursors, source, copy)?;
                    let progress = &mut task.progress;
                    progress.equal += 1;
                    progress.digest = add_to_digest(progress.digest, hash);
                    progress.anchor = Some((offset.0, hash));
                    progress.last_batch = None;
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
                report(task.progress);
            }
        }
        task.progress.next = end;
        Ok(())
    }

    /// Whether a `read_committed` consumer is given the same records by both sides.
    fn compare_verdicts(
        &self,
        task: &mut Task,
        end: Offset,
        report: &impl Fn(Compared),
    ) -> Result<(), Halt> {
        let partition = task.partition.clone();
        // Every transaction that has ended has a marker, and a marker is a gap between records.
        // A batch that was compared as bytes also says whether it belongs to one.
        let is_known = task.progress.next >= task.pair.source.end || task.is_witness;
        let has_no_transaction = !task.progress.has_gaps && is_known;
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
                    return Err(task.differs(offset, differing_status(SIDES[lacking])));
                }
            }
            task.progress.committed_next = offset + 1;
            advance_past(&mut cursors, offset)?;
            if seen % REPORT_EVERY == 0 {
                report(task.progress);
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
        self.compare_verdicts(task, task.stable_end(), &|_| {}).map(|()| true)
    }
}

fn hash_of<'a>(record: &impl Message, headers: impl Iterator<Item = Header<'a>>) -> u64 {
    let timestamp = record.timestamp().to_millis().unwrap_or(-1);
    hash_record(Offset(record.offset()), timestamp, [record.key(), record.payload()], headers)
}

fn borrowed(headers: &[RecordHeader]) -> impl Iterator<Item = Header<'_>> {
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
