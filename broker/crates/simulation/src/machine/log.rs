//! A partition's log in memory. It keeps the rules of `ferry_log::Log`, and uses its epoch cache.

use std::ops::Range;

use bytes::Bytes;
use ferry_log::{EpochEnd, Epochs, LogOffsets};
use ferry_replication::LogOutline;
use ferry_wire::batch::{Batch, HEADER_SIZE};
use ferry_wire::{LeaderEpoch, Offset};
use kafka_protocol::ResponseError;
use rand::Rng;

/// Tells a batch from every other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub base: Offset,
    pub next: Offset,
    pub epoch: LeaderEpoch,
    pub is_marker: bool,
    crc: u32,
}

#[derive(Clone)]
pub struct Entry {
    pub mark: Mark,
    pub bytes: Bytes,
}

impl Entry {
    pub fn new(bytes: Bytes) -> Self {
        let batch = Batch::parse(&bytes).unwrap();
        let (base, next) = (batch.base_offset(), batch.next_offset());
        let (epoch, is_marker, crc) = (batch.leader_epoch(), batch.is_control(), batch.crc());
        Self { mark: Mark { base, next, epoch, is_marker, crc }, bytes }
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch::parse(&self.bytes).unwrap()
    }
}

#[derive(Default, Clone)]
pub struct Log {
    pub start: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
    pub entries: Vec<Entry>,
    pub epochs: Epochs,
    pub is_end_in_doubt: bool,
    /// The offsets of one batch that was damaged.
    hole: Option<Range<Offset>>,
    synced: Offset,
}

impl Log {
    /// The batch that holds or follows `offset`, and all after it.
    pub fn from(&self, offset: Offset) -> &[Entry] {
        &self.entries[self.entries.partition_point(|entry| entry.mark.next <= offset)..]
    }

    pub fn hole(&self) -> Option<Range<Offset>> {
        self.hole.clone().filter(|hole| hole.end > self.start)
    }

    /// Like [`Self::from`], up to a hole.
    pub fn readable_from(&self, offset: Offset) -> Result<&[Entry], ResponseError> {
        let entries = self.from(offset);
        let Some(hole) = self.hole().filter(|hole| hole.end > offset) else { return Ok(entries) };
        let before = &entries[..entries.partition_point(|entry| entry.mark.base < hole.end)];
        if before.is_empty() { Err(ResponseError::KafkaStorageError) } else { Ok(before) }
    }

    /// Loses a committed batch that is not the last. Returns whether there was one.
    pub fn lose_a_batch(&mut self, random: &mut impl Rng) -> bool {
        let count = self.entries.partition_point(|entry| entry.mark.next < self.high_watermark);
        if count == 0 || self.hole().is_some() {
            return false;
        }
        let Mark { base, next, .. } = self.entries.remove(random.random_range(0..count)).mark;
        self.hole = Some(base..next);
        self.sync();
        true
    }

    pub fn fill_hole(&mut self, entry: Entry) {
        assert_eq!(
            self.hole.take(),
            Some(entry.mark.base..entry.mark.next),
            "a patch does not fit"
        );
        let place = self.entries.partition_point(|other| other.mark.base < entry.mark.base);
        self.entries.insert(place, entry);
    }

    /// Loses any amount of its end, synced or not, and knows that it may have.
    pub fn lose_its_end(&mut self, random: &mut impl Rng) {
        self.truncate_to(Offset(random.random_range(self.start.0..=self.end.0)));
        self.is_end_in_doubt = true;
    }

    pub fn marks(&self, from: Offset) -> impl Iterator<Item = Mark> {
        self.from(from).iter().map(|entry| entry.mark)
    }

    pub fn holds(&self, mark: Mark) -> bool {
        self.marks(mark.base).next() == Some(mark)
    }

    /// The batch that holds the offset before `end`.
    pub fn batch_before(&self, end: Offset) -> Option<&Entry> {
        self.from(end + -1).first().filter(|entry| entry.mark.base < end && end > self.start)
    }

    /// It stands in for real ones: a log has one if it ends in a producer's batch at an even offset.
    pub fn has_open_transaction(&self) -> bool {
        self.entries.last().is_some_and(|last| {
            let is_copied = last.batch().producer_id().known().is_some() && !last.mark.is_marker;
            is_copied && last.mark.base.0 % 2 == 0
        })
    }

    pub fn end_of_batches_before(&self, offset: Offset) -> Offset {
        let last = self.entries.iter().rfind(|entry| entry.mark.base < offset);
        let in_hole = self.hole().filter(|hole| hole.start < offset).map(|it| it.end.min(offset));
        last.map(|last| last.mark.next).max(in_hole).unwrap_or_default().max(self.start)
    }

    pub fn past_trailing_gap(&self, offset: Offset) -> Offset {
        if self.from(offset).is_empty() { self.end.max(offset) } else { offset }
    }

    pub fn begin_epoch(&mut self, epoch: LeaderEpoch) {
        self.note_epoch(epoch, self.end);
    }

    fn note_epoch(&mut self, epoch: LeaderEpoch, offset: Offset) {
        if self.epochs.lacks(epoch, offset.max(self.start)) {
            self.epochs.assign(epoch, offset.max(self.start));
        }
    }

    pub fn append_as_leader(&mut self, mut batch: Vec<u8>, epoch: LeaderEpoch) -> Mark {
        let header = Batch::parse(&batch).unwrap().placed_at(self.end, epoch);
        batch[..HEADER_SIZE].copy_from_slice(&header);
        let entry = Entry::new(batch.into());
        let mark = entry.mark;
        assert!(self.append(entry));
        mark
    }

    /// Returns false if the batch does not fit.
    pub fn append(&mut self, entry: Entry) -> bool {
        let Mark { base, next, epoch, .. } = entry.mark;
        let fits = next > self.end && (base >= self.end || self.entries.is_empty());
        if fits {
            self.note_epoch(epoch, base);
            self.end = next;
            self.entries.push(entry);
        }
        fits
    }

    pub fn set_high_watermark(&mut self, offset: Offset) {
        self.high_watermark = offset.clamp(self.start, self.end);
    }

    pub fn advance_start(&mut self, offset: Offset) {
        let offset = offset.min(self.high_watermark);
        if offset > self.start {
            self.start = offset;
            self.entries.retain(|entry| entry.mark.next > offset);
            self.epochs.forget_before(offset);
        }
    }

    pub fn skip_to(&mut self, offset: Offset) {
        self.end = self.end.max(offset);
        self.sync();
    }

    pub fn truncate_to(&mut self, offset: Offset) {
        if offset < self.end {
            let kept = self.entries.len() - self.from(offset).len();
            let first_cut = self.entries.drain(kept..).next().map_or(offset, |cut| cut.mark.base);
            let emptied = self.start.min(offset).min(first_cut);
            self.end = self.entries.last().map_or(emptied, |last| last.mark.next);
            self.hole.take_if(|hole| hole.end > self.end);
            self.start = self.start.min(self.end);
            self.synced = self.synced.min(self.end);
            self.set_high_watermark(self.high_watermark);
            self.epochs.forget_from(self.end);
        }
        self.epochs.forget_from(offset);
    }

    pub fn restart_at(&mut self, offset: Offset) {
        let (start, high_watermark, end, synced) = (offset, offset, offset, offset);
        *self = Self { start, high_watermark, end, synced, ..Self::default() };
    }

    pub fn sync(&mut self) {
        self.synced = self.end;
    }

    /// Keeps any prefix of what was not synced. Returns whether a batch was lost.
    pub fn lose_power(&mut self, random: &mut impl Rng) -> bool {
        let (count, safe) = (self.entries.len(), self.synced.max(self.start).min(self.end));
        self.truncate_to(Offset(random.random_range(safe.0..=self.end.0)));
        self.sync();
        self.entries.len() < count
    }

    /// Its checkpoint is written only now and then.
    pub fn forget_high_watermark(&mut self, random: &mut impl Rng) {
        self.set_high_watermark(Offset(random.random_range(0..=self.high_watermark.0)));
    }
}

impl LogOutline for Log {
    fn offsets(&self) -> LogOffsets {
        let Self { start, high_watermark, end, .. } = *self;
        LogOffsets { start, last_stable: high_watermark, high_watermark, end }
    }

    fn latest_epoch(&self) -> Option<LeaderEpoch> {
        self.epochs.latest()
    }

    fn first_offset_with_epoch(&self) -> Option<Offset> {
        self.epochs.first_offset()
    }

    fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.epochs.at(offset)
    }

    fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<EpochEnd> {
        self.epochs.end_of(epoch, self.end)
    }
}
