//! Removes records from the end of the log.

use std::sync::Arc;

use ferry_wire::Offset;

use super::Log;
use crate::error::{LogError, Result};
use crate::producers::Producers;
use crate::segment::Segment;
use crate::{disk, epochs};

impl Log {
    /// Durably removes every batch that reaches `offset`. The log then ends after the last batch
    /// that is left, which may be well before `offset`.
    pub fn truncate_to(&mut self, offset: Offset) -> Result<()> {
        self.check_writable()?;
        if offset >= self.end() {
            Arc::make_mut(&mut self.epochs).forget_from(offset);
            self.publish();
            return Ok(());
        }
        if offset <= self.segments[0].base {
            return self.restart_at(offset);
        }
        self.rewrite(|log| {
            log.inventory.withdraw(|_, end| end > offset)?;
            while log.active().base > offset {
                log.active().discard()?;
                Arc::make_mut(&mut log.segments).pop();
            }
            // A snapshot from the removed part would pass for one of what is written there next.
            log.snapshots.retain(|at, _| at <= offset)?;
            disk::sync_dir(&log.dir)?;
            log.active().truncate(offset)?;
            let end = log.end();
            log.holes.remove(end..Offset(i64::MAX))?;
            log.inventory.withdraw(|_, claimed| claimed > end)?;
            log.snapshots.retain(|at, _| at <= end)?;
            Arc::make_mut(&mut log.epochs).forget_from(end);
            log.start = log.start.min(end);
            let max_id = log.producers.max_id;
            log.replay(end.min(log.high_watermark.max(log.segments[0].base)))?;
            log.producers.max_id = log.producers.max_id.max(max_id);
            log.store_epochs()?;
            Ok(disk::sync_dir(&log.dir)?)
        })
    }

    /// Durably empties the log, and makes `offset` both its start and its end.
    pub fn restart_at(&mut self, offset: Offset) -> Result<()> {
        if offset < Offset(0) {
            return Err(LogError::OffsetOutOfRange { offset, start: self.start, end: self.end() });
        }
        self.rewrite(|log| {
            log.inventory.withdraw(|_, _| true)?;
            // The newest go first, so that a crash leaves a prefix.
            log.segments.iter().rev().try_for_each(|segment| segment.discard())?;
            log.holes.remove(Offset(0)..Offset(i64::MAX))?;
            log.snapshots.retain(|_, _| false)?;
            disk::remove(&log.dir.join(epochs::FILE_NAME))?;
            disk::sync_dir(&log.dir)?;
            let segment = Segment::create(&log.dir, offset, "", &log.cache)?;
            log.segments = Arc::new(vec![Arc::new(segment)]);
            let max_id = std::mem::take::<Producers>(&mut log.producers).max_id;
            log.producers.max_id = max_id;
            log.epochs = Arc::default();
            log.stored_epochs = None;
            log.start = offset;
            log.high_watermark = offset;
            log.recovery_point = offset;
            log.replayed_from = offset;
            log.folder_synced = false;
            log.sync()
        })
    }

    /// Runs a change that gives offsets a new meaning, while readers wait.
    pub(super) fn rewrite(&mut self, change: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.or_fail(|log| {
            let shared = log.shared.clone();
            let mut closed = shared.closed.write();
            log.generation += 1;
            log.at_rest = false;
            // Half a truncation is nothing to read from.
            change(log).inspect_err(|_| *closed = true)?;
            log.recovery_point = log.recovery_point.min(log.end());
            log.compacted_to = log.compacted_to.min(log.end());
            if log.holes.ranges().is_empty() {
                log.replayed_over = None;
                log.uncertain_from = None;
            }
            log.inventory.update(&log.segments);
            log.publish();
            Ok(())
        })
    }
}
