//! Looking records up by their time.

use ferry_wire::batch::Batch;
use ferry_wire::{Offset, Timestamp};

use crate::error::Result;
use crate::reader::{TimestampedOffset, View};
use crate::scanner::SHORT_READS;
use crate::segment;

impl View {
    pub(crate) fn find_timestamp(
        &self,
        wanted: Timestamp,
        limit: Offset,
    ) -> Result<Option<TimestampedOffset>> {
        let start = self.offsets.start;
        for segment in segment::from_offset(&self.segments, start) {
            if segment.extent().newest.timestamp < wanted {
                continue;
            }
            let indexed = segment.times.last_where(|entry| entry.timestamp <= wanted)?;
            let from = indexed.map_or(start, |entry| entry.offset.max(start));
            let mut scanner = segment.scan_from(from, SHORT_READS)?;
            loop {
                scanner.skip_while(|batch| batch.max_timestamp() < wanted)?;
                let Some(batch) = scanner.next_batch()? else { break };
                if let Some(found) =
                    self.times_in(&batch)?.into_iter().find(|r| r.timestamp >= wanted)
                {
                    return Ok(Some(found).filter(|found| found.offset < limit));
                }
            }
        }
        Ok(None)
    }

    pub(crate) fn greatest_timestamp(&self, limit: Offset) -> Result<Timestamp> {
        let start = self.offsets.start;
        let mut greatest = Timestamp::NONE;
        for segment in segment::from_offset(&self.segments, start) {
            let newest = segment.extent().newest;
            if newest.timestamp <= greatest || segment.base >= limit {
                continue;
            }
            // Only in the first segment can the newest record be a deleted one.
            let trimmed = segment.base <= start && start > Offset(0);
            if !trimmed && newest.offset < limit {
                greatest = newest.timestamp;
                continue;
            }
            let mut scanner = segment.scan_from(start, SHORT_READS)?;
            if let Some(first) = scanner.next_batch()?.filter(|first| first.last_offset() < limit) {
                let times = self.times_in(&first)?.into_iter().map(|record| record.timestamp);
                greatest = times.fold(greatest, Timestamp::max);
                let indexed = segment.times.last_where(|entry| entry.offset < limit)?;
                if let Some(entry) = indexed.filter(|entry| entry.offset > first.last_offset()) {
                    scanner = segment.scan_from(entry.offset, SHORT_READS)?;
                }
            }
            scanner.skip_while(|batch| {
                let visible = batch.last_offset() < limit;
                if visible {
                    greatest = greatest.max(batch.max_timestamp());
                }
                visible
            })?;
        }
        Ok(greatest)
    }

    /// Returns those of the batch's records, from the log start on, that are newer than all before
    /// them.
    fn times_in(&self, batch: &Batch<'_>) -> Result<Vec<TimestampedOffset>> {
        let mut rising: Vec<TimestampedOffset> = Vec::new();
        for record in &batch.records(self.decompression_ceiling)? {
            let (offset, timestamp) = record.map(|record| (record.offset, record.timestamp))?;
            if offset >= self.offsets.start && rising.last().is_none_or(|r| r.timestamp < timestamp)
            {
                rising.push(TimestampedOffset {
                    offset,
                    timestamp,
                    leader_epoch: batch.leader_epoch(),
                });
            }
        }
        Ok(rising)
    }
}
