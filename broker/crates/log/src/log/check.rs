//! Recovery's check of one segment, batch by batch.
//!
//! A power cut tears or drops what was not synced, and the log simply ends there. Anything else that
//! is wrong is damage: the sound batches stay, and the others become a hole.

use std::sync::Arc;

use ferry_wire::Offset;
use ferry_wire::batch::BatchError;

use super::Log;
use super::salvage::set_aside;
use crate::disk;
use crate::error::{LogError, Result};
use crate::segment::{Extent, Segment};

pub(super) const NO_LIMIT: Offset = Offset(i64::MAX);

/// How far each kind of evidence reaches.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    /// What lies before it needs no check.
    pub trusted: Offset,
    /// What is wrong before it is damage.
    pub intact: Offset,
    /// What is cut before it may be wanted, and is kept aside.
    pub valued: Offset,
    pub high_watermark: Offset,
}

impl Log {
    /// Checks every batch of a segment. Returns false if the log ends with it.
    pub(super) fn check(&mut self, segment: &Segment, bounds: Bounds) -> Result<bool> {
        let (next, trusted) = (self.next_base(segment), bounds.trusted);
        if bounds.intact < NO_LIMIT {
            // After a failed sync, the cache shows what the disk does not have.
            segment.data.evict(0..disk::metadata(&segment.data.path())?.len())?;
        }
        segment.aborts.keep_while(|a| a.first_offset < a.last_offset && a.last_offset < trusted)?;
        let rebuild = |limit| segment.rebuild(limit, self.config.index_interval_bytes);
        let mut limit = next.unwrap_or(NO_LIMIT);
        let mut rebuilt = rebuild(limit);
        // The log's last batch has no neighbour to show that its offset has moved, but a high
        // watermark does that lies just where the batch would end if it left no gap.
        let Extent { end, end_without_gap, .. } = segment.extent();
        if next.is_none() && end_without_gap < end && end_without_gap == bounds.high_watermark {
            limit = end_without_gap;
            rebuilt = rebuild(limit);
        }
        let end = segment.extent().end;
        // A pending snapshot says that the segment before it ends exactly there.
        let rolled_at = next.filter(|next| self.snapshots.is_pending(*next));
        let claimed = self.inventory.get(segment.base).map(|claim| claim.end).max(rolled_at);
        let lost = end..claimed.unwrap_or(end);
        let cause = match rebuilt {
            Err(error) if !error.is_damage() => return Err(error),
            Err(error) => Some(error),
            Ok(()) => None,
        };
        let is_unsynced = end >= bounds.intact && next.is_none_or(|next| next > bounds.intact);
        if is_unsynced && (cause.is_some() || !lost.is_empty()) {
            self.cut_after(segment, cause, bounds.valued)?;
            return Ok(false);
        }
        self.holes.add(lost)?;
        self.inventory.withdraw(|base, claimed| base == segment.base && claimed > end)?;
        if let Some(cause) = cause {
            tracing::error!("{cause}");
            self.salvage_now(segment, limit)?;
        }
        Ok(true)
    }

    fn salvage_now(&mut self, segment: &Segment, limit: Offset) -> Result<()> {
        let (index, path) = (self.index_of(segment), segment.data.path());
        let (size, extent) = (disk::metadata(&path)?.len(), segment.extent());
        let mut salvage = self.salvage_of(index, size);
        // The epochs are not up to date yet.
        salvage.epochs = Arc::default();
        salvage.survey_before(limit)?;
        let runs = &salvage.runs;
        let sound_to = runs.last().map_or(0, |run| run.bytes.end);
        if self.next_base(segment).is_none() && sound_to < size {
            self.is_end_in_doubt = true;
            // A killed process tears its last write short, so a whole batch was acknowledged.
            let end = runs.last().map_or(segment.base, |run| run.offsets.end);
            let mut rest = segment.scan(sound_to..size, 0).in_any_order();
            let lost = rest.peek().ok().flatten().filter(|batch| batch.base_offset() == end);
            self.holes.add(end..lost.map_or(end, |_| end + 1))?;
            if sound_to == extent.size && runs.len() <= 1 && set_aside(&path, sound_to).is_ok() {
                return segment.cut_at_end();
            }
        }
        salvage.copy()?;
        self.swap_in(&mut salvage)
    }

    /// Ends the log with the segment's last good batch, as after a power cut.
    fn cut_after(
        &mut self,
        segment: &Segment,
        cause: Option<LogError>,
        valued: Offset,
    ) -> Result<()> {
        let (path, extent) = (segment.data.path(), segment.extent());
        let is_foreign =
            matches!(cause, Some(LogError::Damaged { cause: BatchError::OldFormat { .. }, .. }));
        let cause =
            cause.map_or_else(|| format!("{} is incomplete", path.display()), |it| it.to_string());
        tracing::warn!("recovery ends the log at offset {}: {cause}", extent.end);
        let keep_copies = extent.end < valued || is_foreign;
        self.inventory.withdraw(|base, _| base >= segment.base)?;
        while self.active().base > segment.base {
            if keep_copies {
                set_aside(&self.active().data.path(), 0)?;
            }
            self.active().discard()?;
            Arc::make_mut(&mut self.segments).pop();
        }
        if keep_copies {
            set_aside(&path, extent.size)?;
        }
        disk::sync_dir(&self.dir)?;
        segment.cut_at_end()
    }
}
