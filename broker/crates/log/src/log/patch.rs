//! Filling a hole with batches from another copy of the log.

use std::ops::Range;
use std::sync::Arc;

use ferry_wire::Offset;
use ferry_wire::batch::{BatchError, batches};

use super::Log;
use crate::error::{LogError, Result};
use crate::segment::{self, Segment};
use crate::staged::Staged;

/// The batches for a range of offsets, gathered without the log's owner.
#[derive(Debug)]
#[must_use]
pub struct Patch {
    generation: u64,
    offsets: Range<Offset>,
    /// Everything before it has been given.
    next: Offset,
    /// The segments within `offsets`, which the patch replaces.
    replaces: Vec<Arc<Segment>>,
    /// The segment before the hole, which keeps the aborted transactions that ended in it.
    keeper: Arc<Segment>,
    segment_bytes: u64,
    staged: Staged,
    /// A log's very first batch may begin before the log does.
    may_straddle: bool,
    is_wide: bool,
    /// The log is compacted, and the hole lies where it has not been yet.
    must_be_dense: bool,
    is_dense: bool,
}

impl Patch {
    /// The offsets that are still wanted.
    pub fn wanted(&self) -> Range<Offset> {
        self.next..self.offsets.end
    }

    /// Takes batches that the other copy holds from [`wanted`](Self::wanted)'s start on. It has no
    /// others before `known_to`. It ignores a fragment at the end, and batches past the range.
    pub fn add(&mut self, bytes: &[u8], known_to: Offset) -> Result<()> {
        for batch in batches(bytes).take_while(|it| !matches!(it, Err(BatchError::Truncated))) {
            let batch = batch?;
            batch.verify_crc()?;
            let (base, last, end) = (batch.base_offset(), batch.last_offset(), self.offsets.end);
            if base >= end {
                self.skip_to(end);
                break;
            }
            let lowest = if std::mem::take(&mut self.may_straddle) { Offset(0) } else { self.next };
            if base < lowest || last < base.max(self.next) || last >= end {
                return Err(LogError::UnexpectedOffset { base, last, end: self.next });
            }
            let size = batch.size() as u64;
            let has_room = |it: &Arc<Segment>| {
                it.can_index(last) && (it.size() == 0 || it.size() + size <= self.segment_bytes)
            };
            if !self.staged.segments().last().is_some_and(has_room) {
                self.staged.begin_segment(base)?;
            }
            self.staged.push(&batch)?;
            self.is_dense &= base <= self.next && batch.record_count() > batch.last_offset_delta();
            self.next = batch.next_offset();
        }
        self.skip_to(known_to);
        Ok(())
    }

    fn skip_to(&mut self, offset: Offset) {
        let next = offset.clamp(self.next, self.offsets.end);
        self.is_dense &= next == self.next;
        self.next = next;
    }

    /// Returns whether the other copy has compacted the range, so that only a wide patch is safe.
    pub fn is_too_narrow(&self) -> bool {
        self.must_be_dense && !self.is_dense
    }

    /// Gets the batches onto the disk. Returns whether there is anything to install.
    pub fn finish(&mut self) -> Result<bool> {
        let has_progress = self.staged.segments().iter().any(|segment| segment.size() > 0);
        if self.is_too_narrow() || !(self.wanted().is_empty() || (has_progress && !self.is_wide)) {
            return Ok(false);
        }
        let mut aborts = if self.is_wide { Vec::new() } else { self.keeper.aborts.all()? };
        aborts.retain(|aborted| aborted.last_offset >= self.offsets.start);
        self.staged.finish(aborts)?;
        Ok(true)
    }
}

impl Log {
    /// Begins to fill one of the reader's [`holes`](crate::LogReader::holes).
    ///
    /// Two replicas compact at different times. Batches from one among those of the other could
    /// bring back a deleted key, so there the patch is `wide`: it replaces all that comes before the
    /// hole too, and all that this log has compacted.
    pub fn plan_patch(&self, hole: &Range<Offset>, wide: bool) -> Result<Option<Patch>> {
        self.check_writable()?;
        if !self.holes.ranges().contains(hole) || hole.end > self.end() {
            return Ok(None);
        }
        let is_wide =
            wide || (self.config.compact && hole.start.max(self.start) < self.compacted_to);
        let (first, mut offsets) = (self.segments[0].base, hole.clone());
        if is_wide {
            let mut bases = self.segments.iter().map(|segment| segment.base);
            let end = bases.find(|base| *base >= hole.end.max(self.compacted_to));
            offsets = first..end.unwrap_or(self.active().base);
        }
        let (dir, interval) = (self.dir.clone(), self.config.index_interval_bytes);
        let mut staged = Staged::new(dir, self.cache.clone(), interval);
        staged.begin_segment(offsets.start)?;
        Ok(Some(Patch {
            generation: self.generation,
            next: offsets.start.max(self.start),
            replaces: self.segments_within(&offsets),
            keeper: segment::from_offset(&self.segments, hole.start)[0].clone(),
            segment_bytes: self.config.segment_bytes.min(segment::MAX_SIZE),
            staged,
            may_straddle: offsets.start <= self.start,
            is_wide,
            must_be_dense: self.config.compact && !is_wide,
            is_dense: true,
            offsets,
        }))
    }

    fn segments_within(&self, offsets: &Range<Offset>) -> Vec<Arc<Segment>> {
        self.segments.iter().filter(|it| offsets.contains(&it.base)).cloned().collect()
    }

    /// Takes in a patch that has [finished](Patch::finish). Returns false if the log has changed
    /// meanwhile.
    pub fn install_patch(&mut self, patch: &mut Patch) -> Result<bool> {
        let (offsets, start) = (patch.offsets.clone(), patch.offsets.start);
        let present = self.segments_within(&offsets);
        let is_same = present.iter().map(Arc::as_ptr).eq(patch.replaces.iter().map(Arc::as_ptr));
        if patch.generation != self.generation || !is_same || start < self.segments[0].base {
            return Ok(false);
        }
        let outdated_from =
            self.replayed_over.into_iter().chain(patch.is_wide.then_some(start)).min();
        self.rewrite(|log| {
            log.holes.add(offsets.clone())?;
            log.inventory.withdraw(|base, _| offsets.contains(&base))?;
            outdated_from.iter().try_for_each(|from| log.forget_derived_after(*from))?;
            patch.replaces.iter().skip(1).rev().try_for_each(|old| old.discard())?;
            let first = patch.replaces.first();
            let new = patch.staged.put_in_place(|| first.map_or(Ok(()), |old| old.discard()))?;
            let place = log.segments.partition_point(|it| it.base < start);
            Arc::make_mut(&mut log.segments).splice(place..place + patch.replaces.len(), new);
            if patch.replaces.is_empty() {
                patch.keeper.aborts.keep_while(|aborted| aborted.last_offset < start)?;
                patch.keeper.aborts.sync()?;
            }
            if patch.is_wide {
                log.compacted_to = start;
            }
            log.holes.remove(start..patch.next)?;
            log.holes.fit_between(&log.segments)?;
            outdated_from.map_or(Ok(()), |from| log.derive_again_from(from))
        })?;
        Ok(true)
    }
}
