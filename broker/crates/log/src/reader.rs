//! Reading a log beside its owner.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use ferry_wire::{LeaderEpoch, Offset, Timestamp};
use parking_lot::{Mutex, RwLock};

use crate::disk;
use crate::epochs::{EpochEnd, Epochs};
use crate::error::{LogError, Result};
use crate::index::AbortedTransaction;
use crate::scanner::SHORT_READS;
use crate::segment::{self, Segment};

/// A log's offsets at one moment. They always satisfy `start ≤ last_stable ≤ high_watermark ≤ end`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LogOffsets {
    pub start: Offset,
    /// Every transaction before it has ended, and its marker is below the high watermark.
    pub last_stable: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
}

impl LogOffsets {
    /// The first offset that a reader at this level may not see.
    pub fn limit(&self, isolation: Isolation) -> Offset {
        match isolation {
            Isolation::LogEnd => self.end,
            Isolation::Replicated(end) => end.clamp(self.high_watermark, self.end),
            Isolation::HighWatermark => self.high_watermark,
            Isolation::Committed => self.last_stable,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    /// Replicas read up to the log's end.
    LogEnd,
    /// A synchronous mirror reads up to this offset, which every in-sync replica has reached.
    Replicated(Offset),
    /// `read_uncommitted` consumers read up to the high watermark.
    HighWatermark,
    /// `read_committed` consumers read up to the last stable offset.
    Committed,
}

#[derive(Debug, Clone)]
pub struct Read {
    pub slice: Option<FileSlice>,
    /// Where the next read should start. It moves on over a gap even when there is no slice.
    pub next_offset: Offset,
    /// The aborted transactions that overlap the slice, under [`Isolation::Committed`].
    pub aborted: Vec<AbortedTransaction>,
    pub offsets: LogOffsets,
}

/// Whole batches in a file. It holds no file open, and outlives retention and compaction.
#[derive(Debug, Clone)]
pub struct FileSlice {
    pub position: u64,
    pub length: usize,
    segment: Arc<Segment>,
    cuts: u64,
}

/// The place of a slice, whose batches were sound when it was read. It keeps no file on the disk.
#[derive(Debug, Clone)]
pub struct Checked {
    segment: Weak<Segment>,
    cuts: u64,
    bytes: Range<u64>,
}

impl Checked {
    fn covers(&self, segment: &Arc<Segment>, bytes: &Range<u64>) -> bool {
        let is_same = self.segment.as_ptr() == Arc::as_ptr(segment) && self.cuts == segment.cuts();
        is_same && self.bytes.start <= bytes.start && bytes.end <= self.bytes.end
    }
}

impl FileSlice {
    pub fn checked(&self) -> Checked {
        let bytes = self.position..self.position + self.length as u64;
        Checked { segment: Arc::downgrade(&self.segment), cuts: self.cuts, bytes }
    }

    /// Fails if the log has been truncated or closed since the slice was made.
    pub fn open(&self) -> io::Result<Arc<File>> {
        self.check()?;
        self.segment.data.open()
    }

    pub fn read(&self) -> io::Result<Bytes> {
        self.check()?;
        let mut bytes = vec![0; self.length];
        self.segment.data.read_at(self.position, &mut bytes)?;
        self.check()?;
        Ok(bytes.into())
    }

    fn check(&self) -> io::Result<()> {
        if self.segment.cuts() == self.cuts {
            return Ok(());
        }
        let cause = io::Error::other("it was truncated meanwhile");
        Err(disk::explain("read", &self.segment.data.path(), cause))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TimestampedOffset {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub leader_epoch: LeaderEpoch,
}

/// The log as its owner last published it.
#[derive(Debug, Clone, Default)]
pub(crate) struct View {
    pub segments: Arc<Vec<Arc<Segment>>>,
    pub epochs: Arc<Epochs>,
    pub decompression_ceiling: usize,
    pub offsets: LogOffsets,
    pub holes: Arc<Vec<Range<Offset>>>,
    pub is_end_in_doubt: bool,
    /// A transaction that began here may have ended in a hole, and nothing says how.
    pub uncertain_from: Option<Offset>,
    /// Batches from here on were checked on their way in, a moment ago.
    pub fresh_from: Offset,
}

#[derive(Debug, Default)]
pub(crate) struct Shared {
    /// Batches are known to be damaged, but not set aside yet.
    pub is_damaged: AtomicBool,
    pub has_failed: AtomicBool,
    pub view: Mutex<View>,
    /// Reads hold it, and so do truncation and closing, the only changes that they wait for.
    pub closed: RwLock<bool>,
}

/// A view of a log that never waits for the owner's appends or syncs. The methods that return no
/// `Result` do no I/O.
#[derive(Debug, Clone)]
pub struct LogReader(pub(crate) Arc<Shared>);

impl LogReader {
    pub fn offsets(&self) -> LogOffsets {
        self.0.view.lock().offsets
    }

    /// The bytes in all `.log` files.
    pub fn size(&self) -> u64 {
        self.view().segments.iter().map(|segment| segment.size()).sum()
    }

    /// The ranges of offsets that this replica has lost, in order.
    pub fn holes(&self) -> Vec<Range<Offset>> {
        self.0.view.lock().holes().cloned().collect()
    }

    /// Returns whether the log may have lost its end. See
    /// [`Log::doubt_end`](crate::Log::doubt_end).
    pub fn is_end_in_doubt(&self) -> bool {
        self.0.view.lock().is_end_in_doubt
    }

    /// Returns whether the files may differ from what was written, so that the log must be opened
    /// anew.
    pub fn has_failed(&self) -> bool {
        self.0.has_failed.load(Ordering::Relaxed)
    }

    /// Returns whether this replica may lack a record that it has acknowledged.
    pub fn has_lost_records(&self) -> bool {
        let view = self.0.view.lock();
        let has_holes = view.is_end_in_doubt || view.holes().next().is_some();
        has_holes || self.has_unsalvaged_damage() || self.has_failed()
    }

    pub fn has_unsalvaged_damage(&self) -> bool {
        self.0.is_damaged.load(Ordering::Relaxed)
    }

    /// Returns whether [`Log::plan_salvage`](crate::Log::plan_salvage) has work.
    pub fn has_suspect(&self) -> bool {
        self.view().segments.iter().any(|segment| segment.is_suspect())
    }

    /// Returns the log end if no batch lies between `offset` and it, and otherwise `offset`.
    pub fn past_trailing_gap(&self, offset: Offset) -> Offset {
        let view = self.0.view.lock();
        let last = view.segments.iter().rev().find(|segment| segment.size() > 0);
        let passes_hole = view.holes().any(|hole| hole.end > offset);
        if last.is_none_or(|last| last.extent().end <= offset) && !passes_hole {
            view.offsets.end.max(offset)
        } else {
            offset
        }
    }

    /// Returns where the last batch that begins before `offset` ends, or the log start if that is
    /// later.
    pub fn end_of_batches_before(&self, offset: Offset) -> Result<Offset> {
        self.with_view(|view| {
            // A follower must not give up its copy of what this replica has lost.
            let holes = view.holes().filter(|hole| hole.start < offset);
            let least =
                holes.map(|hole| hole.end.min(offset)).fold(view.offsets.start, Offset::max);
            for segment in view.segments.iter().rev().filter(|segment| segment.size() > 0) {
                if let Some(end) = end_of_batches_before(segment, offset)? {
                    return Ok(end.max(least));
                }
            }
            Ok(least)
        })
    }

    pub fn latest_epoch(&self) -> Option<LeaderEpoch> {
        self.0.view.lock().epochs.latest()
    }

    /// Returns the first offset that has a leader epoch. Only batches that were converted from an
    /// old format lie before it.
    pub fn first_offset_with_epoch(&self) -> Option<Offset> {
        self.0.view.lock().epochs.first_offset()
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.0.view.lock().epochs.at(offset)
    }

    /// Returns where an epoch ends, or `None` for one that is newer than
    /// [`latest_epoch`](Self::latest_epoch).
    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<EpochEnd> {
        let view = self.0.view.lock();
        view.epochs.end_of(epoch, view.offsets.end)
    }

    /// Finds up to `max_bytes` of whole batches in one segment, from the batch that holds or
    /// follows `offset`. With `min_one_batch`, the first may be larger.
    pub fn read(
        &self,
        offset: Offset,
        max_bytes: usize,
        isolation: Isolation,
        min_one_batch: bool,
    ) -> Result<Read> {
        self.read_trusting(None, offset, max_bytes, isolation, min_one_batch)
    }

    /// Like [`Self::read`], but it does not check again what the caller had checked a moment ago.
    pub fn read_trusting(
        &self,
        checked: Option<&Checked>,
        offset: Offset,
        max_bytes: usize,
        isolation: Isolation,
        min_one_batch: bool,
    ) -> Result<Read> {
        self.with_view(|view| {
            view.read(checked, offset, max_bytes as u64, isolation, min_one_batch)
        })
    }

    /// Returns whether a read from `offset` must check the batches, since they are not new.
    pub fn needs_check(&self, offset: Offset) -> bool {
        offset < self.0.view.lock().fresh_from
    }

    /// The first record whose timestamp is `timestamp` or later.
    pub fn offset_for_timestamp(
        &self,
        timestamp: Timestamp,
        isolation: Isolation,
    ) -> Result<Option<TimestampedOffset>> {
        self.with_view(|view| {
            let found = view.find_timestamp(timestamp, view.offsets.limit(isolation))?;
            // The true answer may lie in a hole just before the one that was found.
            let next = found.map_or(view.offsets.end, |found| found.offset);
            view.holes().find(|hole| hole.end == next).map_or(Ok(found), |hole| Err(missing(hole)))
        })
    }

    /// The first record that has the greatest timestamp.
    pub fn max_timestamp(&self, isolation: Isolation) -> Result<Option<TimestampedOffset>> {
        self.with_view(|view| {
            let limit = view.offsets.limit(isolation);
            match view.greatest_timestamp(limit)? {
                Timestamp(..0) => Ok(None),
                greatest => view.find_timestamp(greatest, limit),
            }
        })
    }

    fn view(&self) -> View {
        self.0.view.lock().clone()
    }

    pub(crate) fn with_view<T>(&self, read: impl FnOnce(&View) -> Result<T>) -> Result<T> {
        let closed = self.0.closed.read();
        if *closed { Err(LogError::Closed) } else { read(&self.view()) }
    }
}

fn end_of_batches_before(segment: &Segment, offset: Offset) -> Result<Option<Offset>> {
    let extent = segment.extent();
    if extent.end <= offset {
        return Ok(Some(extent.end));
    }
    if segment.base >= offset {
        return Ok(None);
    }
    let indexed = segment.offsets.last_where(|entry| entry.offset < offset)?;
    let from = indexed.map_or(0, |entry| entry.position);
    let mut end = None;
    segment.scan(from..extent.size, SHORT_READS).skip_while(|batch| {
        let is_before = batch.base_offset() < offset;
        if is_before {
            end = Some(batch.next_offset());
        }
        is_before
    })?;
    Ok(end)
}

fn missing(hole: &Range<Offset>) -> LogError {
    LogError::Missing { start: hole.start, end: hole.end }
}

impl View {
    fn holes(&self) -> impl Iterator<Item = &Range<Offset>> {
        let LogOffsets { start, end, .. } = self.offsets;
        self.holes.iter().filter(move |hole| start < hole.end && hole.end <= end)
    }

    fn read(
        &self,
        checked: Option<&Checked>,
        from: Offset,
        max_bytes: u64,
        isolation: Isolation,
        min_one: bool,
    ) -> Result<Read> {
        let offsets @ LogOffsets { start, end, .. } = self.offsets;
        if from < start || from > end {
            return Err(LogError::OffsetOutOfRange { offset: from, start, end });
        }
        let mut limit = offsets.limit(isolation);
        let next_hole = self.holes().find(|hole| hole.end > from);
        if let Some((hole, uncertain)) = next_hole.zip(self.uncertain_from)
            && isolation == Isolation::Committed
        {
            if from >= uncertain {
                return Err(missing(hole));
            }
            limit = limit.min(uncertain);
        }
        let mut read = Read { slice: None, next_offset: from, aborted: Vec::new(), offsets };
        if from >= limit {
            return Ok(read);
        }
        let mut segments = segment::from_offset(&self.segments, from).iter();
        let holder = segments.find(|segment| segment.size() > 0 && segment.extent().end > from);
        if let Some(hole) = next_hole.filter(|hole| holder.is_none_or(|it| it.base >= hole.end)) {
            return Err(missing(hole));
        }
        let Some(segment) = holder else { return Ok(Read { next_offset: limit, ..read }) };

        let mut scanner = segment.scan_from(from, SHORT_READS)?;
        let position = scanner.position();
        // Some clients check no checksum, and none could set off a repair.
        let verify = |stop| {
            let bytes = position..stop;
            if from >= self.fresh_from || checked.is_some_and(|it| it.covers(segment, &bytes)) {
                return Ok(());
            }
            segment.verify(bytes, segment::floor(&self.segments, segment))
        };
        let Some(first) = scanner.peek()? else { return verify(position).map(|()| read) };
        if first.last_offset() >= limit {
            verify(position + first.size() as u64)?;
            return Ok(Read { next_offset: first.base_offset().clamp(from, limit), ..read });
        }
        let allowed = if min_one { max_bytes.max(first.size() as u64) } else { max_bytes };
        let byte_limit = position.saturating_add(allowed);

        let extent = segment.extent();
        let mut stop = extent.size;
        if extent.end <= limit && extent.size <= byte_limit {
            read.next_offset = extent.end;
        } else {
            // Every batch before an index entry that is within both limits is within them too.
            let within =
                segment.offsets.last_where(|e| e.offset < limit && e.position < byte_limit);
            if let Some(entry) = within?.filter(|entry| entry.position > position) {
                // Should no further batch fit, the entry's own batch begins the next read.
                scanner = segment.scan(entry.position..extent.size, SHORT_READS);
                read.next_offset = scanner.peek()?.map_or(from, |batch| batch.base_offset());
            }
            stop = scanner.position();
            scanner.skip_while(|batch| {
                let taken = batch.last_offset() < limit && stop + batch.size() as u64 <= byte_limit;
                if taken {
                    stop += batch.size() as u64;
                    read.next_offset = batch.next_offset();
                }
                taken
            })?;
        }
        if stop > position {
            verify(stop)?;
            let (length, cuts) = ((stop - position) as usize, segment.cuts());
            read.slice = Some(FileSlice { position, length, segment: segment.clone(), cuts });
            if isolation == Isolation::Committed {
                read.aborted = segment::aborted_in(&self.segments, from..read.next_offset)?;
            }
        }
        Ok(read)
    }
}
