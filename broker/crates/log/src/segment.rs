//! One `.log` file with its indexes.

use std::io;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ferry_wire::batch::{BatchError, BatchHeader, HEADER_SIZE};
use ferry_wire::{Offset, Timestamp};
use parking_lot::Mutex;

use crate::cache::{CachedFile, FileCache};
use crate::epoch_order::EpochOrder;
use crate::epochs::Epochs;
use crate::error::Result;
use crate::index::{AbortedTransaction, Index, OffsetEntry, TimeEntry};
use crate::scanner::{LONG_READS, SHORT_READS, Scanner, damaged};
use crate::{disk, layout};

/// Indexes hold positions, and offsets relative to the base, in 31 bits.
pub(crate) const MAX_SIZE: u64 = i32::MAX as u64;
const MAX_RELATIVE_OFFSET: i64 = i32::MAX as i64;

/// No batch ends before the base offset, but a log's very first batch may begin before it.
#[derive(Debug)]
pub(crate) struct Segment {
    pub base: Offset,
    pub data: CachedFile,
    pub offsets: Index<OffsetEntry>,
    pub times: Index<TimeEntry>,
    pub aborts: Index<AbortedTransaction>,
    extent: Mutex<Extent>,
    /// It counts truncations, after which a position means something else.
    cuts: AtomicU64,
}

/// What a segment holds so far.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Extent {
    pub size: u64,
    /// The offset after the last batch. It is the base offset if there is none.
    pub end: Offset,
    /// Where it would end if the last batch left no gap before it.
    pub end_without_gap: Offset,
    pub first_timestamp: Timestamp,
    pub newest: TimeEntry,
    last_indexed_position: u64,
}

impl Extent {
    fn empty(base: Offset) -> Self {
        Self {
            size: 0,
            end: base,
            end_without_gap: base,
            first_timestamp: Timestamp::NONE,
            newest: TimeEntry { timestamp: Timestamp::NONE, offset: base },
            last_indexed_position: 0,
        }
    }

    fn add(&mut self, batch: &BatchHeader<'_>) {
        if self.size == 0 {
            self.first_timestamp = batch.max_timestamp();
        }
        if batch.max_timestamp() > self.newest.timestamp {
            self.newest =
                TimeEntry { timestamp: batch.max_timestamp(), offset: batch.last_offset() };
        }
        self.size += batch.size() as u64;
        self.end_without_gap = self.end + (batch.next_offset() - batch.base_offset());
        self.end = batch.next_offset();
    }
}

impl Segment {
    /// This touches no file. `stage` ends every file's name.
    pub fn new(dir: &Path, base: Offset, stage: &str, cache: &FileCache) -> Self {
        let file = |kind: &str| cache.file(layout::path(dir, base, &[kind, stage].concat()));
        Self {
            base,
            data: file(layout::LOG),
            offsets: Index::new(file(layout::OFFSET_INDEX), base),
            times: Index::new(file(layout::TIME_INDEX), base),
            aborts: Index::new(file(layout::ABORT_INDEX), base),
            extent: Mutex::new(Extent::empty(base)),
            cuts: AtomicU64::new(0),
        }
    }

    pub fn create(dir: &Path, base: Offset, stage: &str, cache: &FileCache) -> io::Result<Self> {
        let segment = Self::new(dir, base, stage, cache);
        disk::create(&segment.data.path())?;
        Ok(segment)
    }

    /// Returns its files, in the order of [`layout::SEGMENT_FILES`].
    pub fn files(&self) -> [&CachedFile; 4] {
        [&self.offsets.file, &self.times.file, &self.aborts.file, &self.data]
    }

    /// The length of each of its [files](Self::files) that exists.
    pub fn stored_lengths(&self) -> [Option<u64>; 4] {
        let Self { offsets, times, aborts, .. } = self;
        [offsets.stored_length(), times.stored_length(), aborts.stored_length(), Some(self.size())]
    }

    pub fn extent(&self) -> Extent {
        *self.extent.lock()
    }

    pub fn size(&self) -> u64 {
        self.extent().size
    }

    pub fn cuts(&self) -> u64 {
        self.cuts.load(Ordering::SeqCst)
    }

    pub fn can_index(&self, offset: Offset) -> bool {
        fits(self.base, offset)
    }

    /// Returns whether the batch's offsets fit the segment, if the next one begins at `limit`.
    pub fn may_hold(&self, batch: &BatchHeader<'_>, limit: Offset) -> bool {
        let (base, last) = (batch.base_offset(), batch.last_offset());
        Offset(0) <= base && base <= last && last < limit && self.can_index(last)
    }

    pub fn is_suspect(&self) -> bool {
        self.files().iter().any(|file| file.is_suspect.load(Ordering::Relaxed))
    }

    pub fn clear_suspicion(&self) {
        self.files().iter().for_each(|file| file.is_suspect.store(false, Ordering::Relaxed));
    }

    /// The greatest timestamp, or the time of the last write if no record has one.
    pub fn age_timestamp(&self) -> io::Result<Timestamp> {
        match self.extent().newest.timestamp {
            Timestamp(..0) => Ok(disk::metadata(&self.data.path())?.modified()?.into()),
            timestamp => Ok(timestamp),
        }
    }

    /// Takes note of a batch that has been written at the end of the file.
    pub fn track(&self, batch: &BatchHeader<'_>, index_interval: u64) {
        let mut extent = self.extent.lock();
        let position = extent.size;
        extent.add(batch);
        if position - extent.last_indexed_position > index_interval {
            extent.last_indexed_position = position;
            self.offsets.push(OffsetEntry { offset: batch.last_offset(), position });
            self.index_time(extent.newest);
        }
    }

    fn index_time(&self, newest: TimeEntry) {
        if newest.timestamp > self.times.last().map_or(Timestamp::NONE, |last| last.timestamp) {
            self.times.push(newest);
        }
    }

    pub fn write_indexes_if_due(&self) -> io::Result<()> {
        self.offsets.write_if_due()?;
        self.times.write_if_due()?;
        self.aborts.write_if_due()
    }

    /// Completes the index files. More batches may still follow.
    pub fn seal(&self) -> io::Result<()> {
        self.index_time(self.extent().newest);
        self.offsets.write()?;
        self.times.write()?;
        if self.aborts.count() > 0 { self.aborts.write() } else { Ok(()) }
    }

    pub fn sync(&self) -> io::Result<()> {
        self.data.sync()?;
        self.offsets.sync()?;
        self.times.sync()?;
        self.aborts.sync()
    }

    /// The `.log` goes first, so that a crash never leaves one without its aborted transactions.
    pub fn discard(&self) -> io::Result<()> {
        self.files().into_iter().rev().try_for_each(CachedFile::discard)
    }

    pub fn scan(&self, bytes: Range<u64>, read_size: usize) -> Scanner<'_> {
        Scanner::new(&self.data, bytes, read_size)
    }

    /// Returns a scanner that stands before the first batch that ends at `offset` or later.
    pub fn scan_from(&self, offset: Offset, read_size: usize) -> Result<Scanner<'_>> {
        let Extent { size, end, .. } = self.extent();
        if offset >= end {
            return Ok(self.scan(size..size, read_size));
        }
        let indexed = self.offsets.last_where(|entry| entry.offset <= offset)?;
        let mut scanner = self.scan(indexed.map_or(0, |entry| entry.position)..size, read_size);
        // An index has no checksum, and a wrong entry would pass records over in silence.
        let first = scanner.peek()?.map(|batch| batch.base_offset());
        if indexed.is_some_and(|entry| first.is_none_or(|first| first > entry.offset)) {
            let cause = BatchError::Corrupt("an entry points past its batch".into());
            return Err(damaged(&self.offsets.file, 0, cause));
        }
        scanner.skip_while(|batch| batch.last_offset() < offset)?;
        Ok(scanner)
    }

    /// Reads what the segment holds from its indexes and its last few batches. Returns false if
    /// they disagree, and the segment needs a [`rebuild`](Self::rebuild).
    pub fn load(&self) -> Result<bool> {
        match self.load_from_indexes() {
            Err(error) if error.is_damage() => Ok(false),
            loaded => loaded,
        }
    }

    fn load_from_indexes(&self) -> Result<bool> {
        let size = disk::metadata(&self.data.path())?.len();
        let aborts_whole = self.aborts.load()? || !self.aborts.file.path().exists();
        let whole = [self.offsets.load()?, self.times.load()?];
        if (size > 0 && whole != [true; 2]) || !aborts_whole {
            return Ok(false);
        }
        self.measure(size)?;
        // Kafka pads the indexes of an open segment with zeros.
        let Extent { end, .. } = self.extent();
        let offsets_sound = self
            .offsets
            .last()
            .is_none_or(|last| last.offset < end && (1..size).contains(&last.position));
        let times_sound = self.times.last().is_none_or(|last| {
            last.offset < end && (last.timestamp.0 > 0 || self.times.count() == 1)
        });
        Ok(offsets_sound && times_sound)
    }

    fn measure(&self, size: u64) -> Result<()> {
        let mut extent = Extent::empty(self.base);
        extent.newest = self.times.last().unwrap_or(extent.newest);
        extent.size = self.offsets.last().map_or(0, |last| last.position);
        extent.last_indexed_position = extent.size;
        if let Some(first) = self.scan(0..size, HEADER_SIZE).peek()? {
            extent.first_timestamp = first.max_timestamp();
        }
        let mut scanner = self.scan(extent.size..size, SHORT_READS);
        while let Some(batch) = scanner.next_header()? {
            self.check_place(&batch, &extent, Offset(i64::MAX))?;
            extent.add(&batch);
        }
        *self.extent.lock() = extent;
        Ok(())
    }

    /// Checks every batch and indexes it afresh. At a [`LogError::Damaged`] the segment holds
    /// the batches before the damage, and the file is as it was.
    pub fn rebuild(&self, next_base: Offset, index_interval: u64) -> Result<()> {
        self.offsets.clear()?;
        self.times.clear()?;
        let mut epochs = EpochOrder::default();
        *self.extent.lock() = Extent::empty(self.base);
        let mut scanner = self.scan(0..disk::metadata(&self.data.path())?.len(), LONG_READS);
        while let Some(batch) = scanner.next_batch()? {
            self.check_place(&batch, &self.extent(), next_base)?;
            if epochs.refutes_last(&batch, &Epochs::default()) {
                let cause = BatchError::Corrupt("a leader epoch is out of place".into());
                return Err(damaged(&self.data, self.size(), cause));
            }
            self.track(&batch, index_interval);
            self.write_indexes_if_due()?;
        }
        Ok(())
    }

    /// No checksum covers a base offset, so its neighbours are the only check on it.
    fn check_place(&self, batch: &BatchHeader<'_>, before: &Extent, limit: Offset) -> Result<()> {
        let (base, last) = (batch.base_offset(), batch.last_offset());
        if (base >= before.end || before.size == 0) && self.may_hold(batch, limit) {
            return Ok(());
        }
        let cause = BatchError::Corrupt(format!("offsets {base} to {last} are out of place"));
        Err(damaged(&self.data, before.size, cause))
    }

    /// Checks the batches in `bytes`, and that their offsets are in order with their neighbours'.
    /// No batch may begin before `floor`.
    pub fn verify(&self, bytes: Range<u64>, floor: Offset) -> Result<()> {
        let Extent { size, end, .. } = self.extent();
        // The check starts two entries back, so that each batch that a look-up passes over has one
        // before it.
        let mut start = bytes.start;
        for _ in 0..2 {
            start = self.offsets.last_where(|it| it.position < start)?.map_or(0, |it| it.position);
        }
        let mut scanner = self.scan(start..bytes.start, SHORT_READS).not_before(floor);
        let mut before = floor;
        while let Some(batch) = scanner.next_header()? {
            before = batch.next_offset();
        }
        let read_size = LONG_READS.min((bytes.end - bytes.start) as usize + HEADER_SIZE);
        let mut scanner = self.scan(bytes.start..size, read_size).not_before(before);
        let mut reached = self.base;
        while scanner.position() < bytes.end
            && let Some(batch) = scanner.next_batch()?
        {
            reached = batch.next_offset();
        }
        // A next batch that cannot be read is not this reader's concern.
        let mut scanner = scanner.in_any_order();
        let next = scanner.peek().ok().flatten().map_or(end, |batch| batch.base_offset());
        if reached > next.min(end) {
            let cause = BatchError::Corrupt(format!("offset {} is out of place", reached + -1));
            return Err(damaged(&self.data, bytes.start, cause));
        }
        Ok(())
    }

    /// Removes the bytes at which a [`rebuild`](Self::rebuild) has stopped.
    pub fn cut_at_end(&self) -> Result<()> {
        let Extent { size, end, .. } = self.extent();
        self.data.truncate(size)?;
        self.data.sync()?;
        Ok(self.aborts.keep_while(|aborted| aborted.last_offset < end)?)
    }

    /// Removes the batches that end at `offset` or later.
    pub fn truncate(&self, offset: Offset) -> Result<()> {
        let size = self.scan_from(offset, SHORT_READS)?.position();
        self.cuts.fetch_add(1, Ordering::SeqCst);
        self.data.truncate(size)?;
        self.data.sync()?;
        self.offsets.keep_while(|entry| entry.position < size)?;
        self.times.keep_while(|entry| entry.offset < offset)?;
        self.aborts.keep_while(|entry| entry.last_offset < offset)?;
        self.measure(size)
    }
}

/// Returns whether a segment that starts at `base` can index `offset`.
pub(crate) fn fits(base: Offset, offset: Offset) -> bool {
    (0..=MAX_RELATIVE_OFFSET).contains(&(offset - base))
}

/// The lowest offset at which a batch of the segment may begin.
pub(crate) fn floor(segments: &[Arc<Segment>], segment: &Segment) -> Offset {
    if segments.first().is_some_and(|first| first.base < segment.base) {
        segment.base
    } else {
        Offset(0)
    }
}

/// The segment where `offset` belongs, and all later ones.
pub(crate) fn from_offset(segments: &[Arc<Segment>], offset: Offset) -> &[Arc<Segment>] {
    &segments[segments.partition_point(|segment| segment.base <= offset).saturating_sub(1)..]
}

/// The aborted transactions that overlap `offsets`, in the order of their markers.
pub(crate) fn aborted_in(
    segments: &[Arc<Segment>],
    offsets: Range<Offset>,
) -> io::Result<Vec<AbortedTransaction>> {
    let mut found = Vec::new();
    for segment in from_offset(segments, offsets.start) {
        let ended_before = |aborted: &AbortedTransaction| aborted.last_offset < offsets.start;
        let flow = segment.aborts.visit_after(ended_before, |aborted| {
            if aborted.first_offset < offsets.end {
                found.push(aborted);
            }
            if aborted.last_stable_offset >= offsets.end {
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        })?;
        if flow.is_break() {
            break;
        }
    }
    Ok(found)
}
