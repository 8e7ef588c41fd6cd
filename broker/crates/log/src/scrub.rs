//! Checking a log's files, a little at a time, for damage that no reader has met yet.
//!
//! Kafka has nothing like it: there, a flipped bit waits for the consumer that reads it.

use std::ops::Range;
use std::sync::Arc;

use ferry_wire::Offset;
use ferry_wire::batch::BatchError;

use crate::disk;
use crate::epoch_order::EpochOrder;
use crate::epochs::Epochs;
use crate::error::Result;
use crate::index::{OffsetEntry, TimeEntry};
use crate::inventory::Claim;
use crate::reader::LogReader;
use crate::scanner::{LONG_READS, damaged};
use crate::segment::{self, Segment};

/// One pass over one segment. What it finds makes the segment a suspect, as any failed read does.
#[derive(Debug)]
pub struct Scrub {
    reader: LogReader,
    segment: Arc<Segment>,
    cuts: u64,
    /// Where the next segment begins, unless this one is active.
    limit: Option<Offset>,
    claim: Option<Claim>,
    rest: Range<u64>,
    /// Where the batches so far end.
    end: Offset,
    epochs: EpochOrder,
}

impl Scrub {
    pub(crate) fn new(
        reader: LogReader,
        segment: Arc<Segment>,
        limit: Option<Offset>,
        claim: Option<Claim>,
    ) -> Self {
        let (rest, cuts) = (0..segment.size(), segment.cuts());
        let epochs = EpochOrder::default();
        Self { reader, segment, cuts, limit, claim, rest, end: Offset(0), epochs }
    }

    /// Returns where the next pass should begin, if a segment follows.
    pub fn next_segment(&self) -> Option<Offset> {
        self.limit
    }

    /// Checks about `bytes` more, and returns how many. Zero ends the pass.
    pub fn advance(&mut self, bytes: u64) -> Result<u64> {
        let reader = self.reader.clone();
        reader.with_view(|view| {
            let is_present = view.segments.iter().any(|it| Arc::ptr_eq(it, &self.segment));
            if !is_present || self.cuts != self.segment.cuts() || self.rest.is_empty() {
                return Ok(0);
            }
            let start = self.rest.start;
            if start == 0 {
                self.end = segment::floor(&view.segments, &self.segment);
                self.check_files()?;
            }
            self.check_batches(start.saturating_add(bytes).min(self.rest.end), &view.epochs)?;
            Ok(self.rest.start - start)
        })
    }

    /// A file that was removed stays readable for as long as it is open.
    fn check_files(&self) -> Result<()> {
        let segment = &self.segment;
        let size = disk::if_present(disk::metadata(&segment.data.path()))?.map(|it| it.len());
        if size.is_none_or(|size| size < self.rest.end) {
            return Err(damaged(&segment.data, size.unwrap_or(0), BatchError::Truncated));
        }
        if self.claim.map(|claim| claim.fits_aborts_of(segment)).transpose()? == Some(false) {
            let cause = BatchError::Corrupt("its checksum is wrong".into());
            return Err(damaged(&segment.aborts.file, 0, cause));
        }
        Ok(())
    }

    fn check_batches(&mut self, stop: u64, noted: &Epochs) -> Result<()> {
        let (segment, start) = (self.segment.clone(), self.rest.start);
        let wrong =
            |file, position, what: &str| damaged(file, position, BatchError::Corrupt(what.into()));
        let evict = |bytes| self.limit.map_or(Ok(()), |_| segment.data.evict(bytes));
        // The cache would hide a bad sector, and old segments must not crowd out the new.
        evict(start..stop)?;
        let mut scanner = segment.scan(self.rest.clone(), LONG_READS);
        let (mut batches, before) = (Vec::new(), self.end);
        while scanner.position() < stop {
            let position = scanner.position();
            let Some(batch) = scanner.next_batch()? else { break };
            let fits = segment.may_hold(&batch, self.limit.unwrap_or(segment.extent().end));
            if !fits || batch.base_offset() < self.end || self.epochs.refutes_last(&batch, noted) {
                return Err(wrong(
                    &segment.data,
                    position,
                    "its offsets or epochs are out of place",
                ));
            }
            self.end = batch.next_offset();
            batches.push((position, batch.base_offset(), self.end, batch.max_timestamp()));
        }
        self.rest.start = scanner.position();
        evict(start..self.rest.start)?;
        if self.rest.is_empty() && self.epochs.is_last_wrong(None) {
            return Err(wrong(&segment.data, start, "its last leader epoch is out of place"));
        }

        let is_here = |offset| (before..self.end).contains(&offset);
        let points_right = |entry: &OffsetEntry| {
            let found = batches.binary_search_by_key(&entry.position, |batch| batch.0);
            found.is_ok_and(|place| batches[place].1 <= entry.offset)
        };
        let mut positions = segment.offsets.between(|it| it.position, start..self.rest.start)?;
        positions.retain(|entry| !points_right(entry));
        let tells_time = |entry: &TimeEntry| {
            let holder = batches.get(batches.partition_point(|batch| batch.2 <= entry.offset));
            !is_here(entry.offset) || holder.is_none_or(|batch| batch.3 <= entry.timestamp)
        };
        let times = segment.times.between(|it| it.offset, before..self.end)?;
        if !positions.is_empty() || !times.iter().all(tells_time) {
            return Err(wrong(&segment.offsets.file, 0, "an index disagrees with the batches"));
        }
        Ok(())
    }
}
