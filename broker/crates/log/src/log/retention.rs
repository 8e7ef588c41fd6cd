//! Removes records from the start of the log.

use std::sync::Arc;

use ferry_wire::{Offset, Timestamp};

use super::Log;
use crate::disk;
use crate::error::{LogError, Result};
use crate::segment::Segment;

/// Segments that have left the log. Dropping them frees their space, which can be slow, so it is
/// best done without the log's owner.
#[derive(Debug)]
pub struct Expired(Vec<Arc<Segment>>);

impl Expired {
    pub fn count(&self) -> usize {
        self.0.len()
    }
}

impl Log {
    /// Hides the records before `offset`, which may not pass the high watermark. Their segments
    /// go at the next [`enforce_retention`](Self::enforce_retention). Until then, only the
    /// caller's checkpoint carries the new start across a restart.
    pub fn advance_log_start(&mut self, offset: Offset) -> Result<()> {
        self.check_writable()?;
        let (start, end) = (self.start, self.high_watermark);
        if offset > end {
            return Err(LogError::OffsetOutOfRange { offset, start, end });
        }
        if offset > start {
            self.start = offset;
            Arc::make_mut(&mut self.epochs).forget_before(offset);
            self.publish();
        }
        Ok(())
    }

    /// Deletes the oldest segments while they are before the log start, too old, or more than
    /// `retention.bytes` needs. Also rolls an idle segment that `max.compaction.lag.ms` wants
    /// compacted. A mirrored log loses only the segments before its start.
    pub fn enforce_retention(&mut self, now: Timestamp) -> Result<Expired> {
        self.check_writable()?;
        let expired = self.count_expired(now)?;
        // The active segment goes last, because rolling fails on a full disk.
        let rolled = expired.min(self.segments.len() - 1);
        let mut deleted = self.delete_oldest(rolled)?;
        if expired > rolled {
            self.roll(now)?;
            deleted.extend(self.delete_oldest(1)?);
        } else if self.is_overdue(self.active(), now) {
            self.roll(now)?;
            self.publish();
        }
        Ok(Expired(deleted))
    }

    fn count_expired(&self, now: Timestamp) -> Result<usize> {
        let config = &self.config;
        let deletes = config.delete && !self.partition.is_mirrored;
        let max_age = config.retention_time.filter(|_| deletes);
        let max_size = config.retention_bytes.filter(|_| deletes);
        let size_of = |segments: &[Arc<Segment>]| segments.iter().map(|s| s.size()).sum::<u64>();
        let mut size = size_of(&self.segments);
        for (index, segment) in self.segments.iter().enumerate() {
            let next = self.segments.get(index + 1);
            let end = next.map_or(self.end(), |next| next.base);
            let removable = end <= self.high_watermark && (next.is_some() || segment.size() > 0);
            let has_expired = || -> Result<bool> {
                let together = self.expiring_with(index);
                if max_size.is_some_and(|max| size - size_of(together) >= max) {
                    return Ok(true);
                }
                let Some(max_age) = max_age else { return Ok(false) };
                // Nothing says how old a hole is, but the records after it are no older.
                let after_hole = self
                    .holes
                    .overlaps(&(segment.base..end))
                    .then(|| self.segments[index + 1..].iter().find(|later| later.size() > 0));
                if after_hole.is_some_and(|later| later.is_none()) {
                    return Ok(false);
                }
                for segment in
                    together.iter().filter(|it| it.size() > 0).chain(after_hole.flatten())
                {
                    if now.since(segment.age_timestamp()?) <= max_age {
                        return Ok(false);
                    }
                }
                Ok(true)
            };
            if !(removable && (end <= self.start || has_expired()?)) {
                return Ok(index);
            }
            size -= segment.size();
        }
        Ok(self.segments.len())
    }

    fn delete_oldest(&mut self, count: usize) -> Result<Vec<Arc<Segment>>> {
        if count == 0 {
            return Ok(Vec::new());
        }
        self.or_fail(|log| {
            let start = log.segments[count].base;
            log.inventory.withdraw(|base, _| base < start)?;
            log.segments[..count].iter().try_for_each(|segment| segment.discard())?;
            let deleted = Arc::make_mut(&mut log.segments).drain(..count).collect();
            log.holes.remove(Offset(0)..start)?;
            log.start = log.start.max(start);
            Arc::make_mut(&mut log.epochs).forget_before(log.start);
            log.publish();
            log.prune_snapshots()?;
            disk::sync_dir(&log.dir)?;
            Ok(deleted)
        })
    }
}
