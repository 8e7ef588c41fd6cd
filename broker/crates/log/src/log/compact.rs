//! The owner's part in compaction: choosing what to compact, and swapping the result in.

use std::sync::Arc;

use ferry_wire::{Offset, Timestamp};

use super::Log;
use crate::compaction::{Cleaned, Compaction, CompactionPlan};
use crate::error::Result;
use crate::segment::{self, Segment};
use crate::{disk, layout};

impl Log {
    /// Returns the offset before which no key repeats.
    pub fn compacted_to(&self) -> Offset {
        self.compacted_to
    }

    /// Takes up the [`compacted_to`](Self::compacted_to) of an earlier run, to save redoing its work.
    pub fn resume_compaction_at(&mut self, offset: Offset) {
        if offset <= self.active().base {
            self.compacted_to = offset;
        }
    }

    /// The share of the compactable bytes that is yet to be compacted, if a pass is due.
    pub fn compaction_due(&self, now: Timestamp) -> Option<f64> {
        let (clean, dirty) = self.clean_and_dirty(now);
        let size =
            |segments: &[Arc<Segment>]| segments.iter().map(|s| s.size()).sum::<u64>() as f64;
        // A pass over a hole would drop a tombstone whose key is yet to come back.
        let is_fit = self.check_writable().is_ok() && self.holes.ranges().is_empty();
        if !self.config.compact || !is_fit || size(dirty) == 0.0 {
            return None;
        }
        let ratio = size(dirty) / (size(clean) + size(dirty));
        let overdue = dirty.iter().any(|segment| self.is_overdue(segment, now));
        (overdue || ratio >= self.config.min_cleanable_dirty_ratio).then_some(ratio)
    }

    /// Begins a pass, if one is due. `key_map_bytes` bounds its memory, at 27 bytes to a key.
    pub fn plan_compaction(&self, key_map_bytes: usize, now: Timestamp) -> Option<Compaction> {
        self.compaction_due(now)?;
        let (clean, dirty) = self.clean_and_dirty(now);
        let plan = CompactionPlan {
            dir: &self.dir,
            cache: &self.cache,
            config: &self.config,
            generation: self.generation,
            segments: &self.segments,
            producers: &self.producers,
            is_mirrored: self.partition.is_mirrored,
            dirty: self.first_dirty_offset()..self.segments[clean.len() + dirty.len()].base,
        };
        Some(Compaction::new(plan, key_map_bytes, now))
    }

    /// Swaps a compacted segment in. Returns false, and ends the pass, if the log has been
    /// truncated or has lost those segments meanwhile.
    pub fn install(&mut self, cleaned: &mut Cleaned) -> Result<bool> {
        self.check_writable()?;
        let segment = cleaned.segment.clone();
        let first = self.segments.partition_point(|other| other.base < segment.base);
        let place = first..first + cleaned.replaces.len();
        let present = self.segments.get(place.clone()).is_some_and(|present| {
            present.iter().zip(&cleaned.replaces).all(|(a, b)| Arc::ptr_eq(a, b))
        });
        if cleaned.generation != self.generation || !present {
            // A later segment's tombstones must not expire while this one's values remain.
            self.generation += u64::from(cleaned.generation == self.generation);
            return Ok(false);
        }
        cleaned.installed = true;
        self.or_fail(|log| {
            let rename_all = |stage: &str| {
                for (file, kind) in segment.files().into_iter().zip(layout::SEGMENT_FILES) {
                    file.rename(layout::path(&log.dir, segment.base, &[kind, stage].concat()))?;
                }
                disk::sync_dir(&log.dir)
            };
            // They may know of open transactions whose markers are about to go.
            let next_base = log.segments[place.end].base;
            log.snapshots.retain(|offset, _| offset >= next_base)?;
            log.inventory.withdraw(|base, _| (segment.base..next_base).contains(&base))?;
            // From here on, recovery completes the swap.
            rename_all(layout::SWAP)?;
            cleaned.replaces.iter().try_for_each(|old| old.discard())?;
            disk::sync_dir(&log.dir)?;
            rename_all("")?;
            Arc::make_mut(&mut log.segments).splice(place, [segment]);
            log.inventory.update(&log.segments);
            log.compacted_to = cleaned.compacted_to.unwrap_or(log.compacted_to);
            log.publish();
            Ok(true)
        })
    }

    /// Returns whether the segment holds a record older than `max.compaction.lag.ms`.
    pub(super) fn is_overdue(&self, segment: &Segment, now: Timestamp) -> bool {
        let oldest = segment.extent().first_timestamp;
        self.config.compact && oldest.0 >= 0 && now.since(oldest) > self.config.max_compaction_lag
    }

    fn first_dirty_offset(&self) -> Offset {
        self.compacted_to.max(self.start)
    }

    /// The segments that are compacted, and those after them that may be: the rolled ones that
    /// are on disk, free of open transactions and older than `min.compaction.lag.ms`.
    fn clean_and_dirty(&self, now: Timestamp) -> (&[Arc<Segment>], &[Arc<Segment>]) {
        let rest = segment::from_offset(&self.segments, self.first_dirty_offset());
        let limit = self.offsets().last_stable.min(self.recovery_point);
        let ready = rest.windows(2).take_while(|pair| {
            pair[1].base <= limit
                // Otherwise a truncation could yet reopen a transaction that looks committed.
                && self.high_watermark >= self.replayed_from
                && !self.snapshots.is_pending(pair[1].base)
                && now.since(pair[0].extent().newest.timestamp) >= self.config.min_compaction_lag
        });
        (&self.segments[..self.segments.len() - rest.len()], &rest[..ready.count()])
    }
}
