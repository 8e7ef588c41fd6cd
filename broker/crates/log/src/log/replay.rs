//! Reading a log's batches for what follows from them.

use ferry_wire::Offset;

use super::Log;
use crate::error::Result;
use crate::producers::Producers;
use crate::scanner::SHORT_READS;
use crate::segment;

impl Log {
    /// Works out the producers afresh, from a snapshot no later than `from` and the batches after
    /// it. Adds the epochs and aborted transactions that are missing on the way.
    pub(super) fn replay(&mut self, from: Offset) -> Result<()> {
        let snapshot = self.snapshots.load(from)?;
        let (from, producers) = snapshot.unwrap_or((self.segments[0].base, Producers::default()));
        self.replayed_from = from;
        self.producers = producers;
        self.producers.leader_epoch = self.epochs.at(from + -1);
        for segment in segment::from_offset(&self.segments.clone(), from) {
            let mut scanner = segment.scan_from(from, SHORT_READS)?;
            while let Some(header) = scanner.peek()? {
                self.note_epoch(header.leader_epoch(), header.base_offset());
                if !header.is_control() {
                    self.producers.apply_data(&header);
                    scanner.next_header()?;
                } else if let Some(batch) = scanner.next_batch()?
                    && let Some(aborted) = self.producers.apply(&batch)
                    && segment
                        .aborts
                        .last()
                        .is_none_or(|last| last.last_offset < aborted.last_offset)
                {
                    segment.aborts.push(aborted);
                }
            }
            let end = segment.extent().end;
            if self.holes.overlaps(&(end..end + 1)) && end < self.end() {
                self.replayed_over = self.replayed_over.into_iter().chain([end]).min();
                let first_open = self.producers.iter().filter_map(|it| it.transaction_start);
                self.uncertain_from = first_open.chain(self.uncertain_from).min();
            }
        }
        Ok(())
    }
}
