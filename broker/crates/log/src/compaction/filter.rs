//! Decides what compaction leaves of each batch. No I/O happens here.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use ferry_wire::batch::{Batch, BatchBuilder, BatchError, Record};
use ferry_wire::{Offset, ProducerEpoch, ProducerId, Timestamp};

use super::SourceHolds;
use super::key_map::KeyMap;
use super::transactions::Transactions;
use crate::index::AbortedTransaction;

#[derive(Debug)]
pub(super) struct Filter {
    pub decompression_ceiling: usize,
    pub now: Timestamp,
    /// When the tombstones and spent markers that this pass is the first to see may go.
    pub horizon: Timestamp,
    /// Each producer's epoch, and the last offset of its data in that epoch.
    pub producers: HashMap<ProducerId, (ProducerEpoch, Option<Offset>)>,
    pub keys: KeyMap,
    /// The offsets whose keys are in `keys`.
    pub mapped: Range<Offset>,
    pub transactions: Transactions,
    /// It is set for a mirrored log. Its source decides what expires, so no horizon is set or
    /// obeyed.
    pub spared: Option<Spared>,
}

/// For each replaced record that stays because the source still has it, the latest offset of its
/// key. A tombstone there must stay too, and the next pass must map the key again.
pub(super) type Spared = HashSet<Offset>;

#[derive(Default)]
pub(super) struct Remains<'a> {
    pub batch: Option<Cow<'a, [u8]>>,
    /// The index entry that goes with a surviving abort marker.
    pub aborted: Option<AbortedTransaction>,
}

impl Filter {
    /// Batches must come in order. With `keep_header`, at least an empty batch is left.
    pub fn apply<'a>(
        &mut self,
        batch: &Batch<'a>,
        keep_header: bool,
        source: SourceHolds<'_>,
    ) -> Result<Remains<'a>, BatchError> {
        let mut remains = if batch.is_control() {
            self.control(batch, source)?
        } else if self.spared.is_some() {
            self.mirrored_data(batch, source)?
        } else {
            self.data(batch)?
        };
        if remains.batch.is_none() && (keep_header || self.is_last_of_producer(batch)) {
            remains.batch = Some(BatchBuilder::replacing(batch).finish().into());
        }
        Ok(remains)
    }

    /// Returns the offset before which no key repeats, once every batch has been applied.
    pub fn compacted_to(&self) -> Offset {
        self.spared.iter().flatten().copied().fold(self.mapped.end, Offset::min)
    }

    /// A replica that rebuilds its producers from the log needs each one's sequence and epoch.
    fn is_last_of_producer(&self, batch: &Batch<'_>) -> bool {
        match self.producers.get(&batch.producer_id()) {
            Some(&(_, Some(last_offset))) => batch.last_offset() == last_offset,
            Some(&(epoch, None)) => batch.is_control() && batch.producer_epoch() == epoch,
            None => false,
        }
    }

    fn is_past_horizon(&self, batch: &Batch<'_>) -> bool {
        batch.delete_horizon().is_some_and(|horizon| horizon <= self.now)
    }

    /// A marker outlasts its data by `delete.retention.ms`, for consumers that have read that data.
    fn control<'a>(
        &mut self,
        batch: &Batch<'a>,
        source: SourceHolds<'_>,
    ) -> Result<Remains<'a>, BatchError> {
        let mut kept = Remains { batch: Some(batch.bytes().into()), aborted: None };
        if batch.record_count() == 0 {
            return Ok(Remains::default());
        } else if batch.marker().is_none() {
            return Ok(kept);
        }
        if self.transactions.note_marker(batch) {
            kept.aborted = self.transactions.aborted(batch);
        } else if self.spared.is_some() {
            kept.batch = kept.batch.filter(|_| source(batch.base_offset()));
        } else if self.is_past_horizon(batch) {
            kept.batch = None;
        } else if batch.delete_horizon().is_none() {
            let records = batch.records(self.decompression_ceiling)?;
            kept.batch = Some(rebuild(batch, records.iter(), Some(self.horizon))?.into());
        }
        Ok(kept)
    }

    /// A record goes only if compaction could remove it and the source has. So a source that is
    /// no longer the log that was copied cannot take any key's last value with it.
    fn mirrored_data<'a>(
        &mut self,
        batch: &Batch<'a>,
        source: SourceHolds<'_>,
    ) -> Result<Remains<'a>, BatchError> {
        self.transactions.note_data(batch);
        let is_aborted = self.transactions.aborted(batch).is_some();
        let records = batch.records(self.decompression_ceiling)?;
        let spared = self.spared.get_or_insert_default();
        let mut survivors = Vec::new();
        for record in &records {
            let record = record?;
            let latest = record.key.and_then(|key| self.keys.get(key));
            let replaced_at = latest.filter(|latest| *latest > record.offset && !is_aborted);
            let is_spent_tombstone = record.value.is_none() && !spared.contains(&record.offset);
            let may_go = record.offset < self.mapped.end
                && (is_aborted || replaced_at.is_some() || is_spent_tombstone);
            if !may_go || source(record.offset) {
                spared.extend(replaced_at);
                survivors.push(record);
            }
        }
        let batch = match survivors.len() {
            0 => None,
            kept if kept == batch.record_count() as usize => Some(batch.bytes().into()),
            _ => {
                Some(rebuild(batch, survivors.into_iter().map(Ok), batch.delete_horizon())?.into())
            }
        };
        Ok(Remains { batch, aborted: None })
    }

    fn data<'a>(&mut self, batch: &Batch<'a>) -> Result<Remains<'a>, BatchError> {
        self.transactions.note_data(batch);
        if self.transactions.aborted(batch).is_some() {
            return Ok(Remains::default());
        }
        let records = batch.records(self.decompression_ceiling)?;
        let drop_tombstones = self.is_past_horizon(batch);
        let keep = |record: &Record<'_>| {
            let is_latest = |key| self.keys.get(key).is_none_or(|latest| record.offset >= latest);
            record.offset >= self.mapped.end
                || (record.key.is_some_and(is_latest)
                    && (record.value.is_some() || !drop_tombstones))
        };
        let (mut kept, mut has_tombstone) = (0, false);
        for record in &records {
            let record = record?;
            if keep(&record) {
                kept += 1;
                has_tombstone |= record.value.is_none();
            }
        }
        // A tombstone starts to expire only in a pass that removes the values before it.
        let starts_expiry = has_tombstone && self.mapped.contains(&batch.last_offset());
        let horizon = batch.delete_horizon().or(starts_expiry.then_some(self.horizon));
        let batch = match kept {
            0 => None,
            _ if kept == batch.record_count() && horizon == batch.delete_horizon() => {
                Some(batch.bytes().into())
            }
            _ => {
                let survivors = records.iter().filter(|record| record.as_ref().map_or(true, keep));
                Some(rebuild(batch, survivors, horizon)?.into())
            }
        };
        Ok(Remains { batch, aborted: None })
    }
}

fn rebuild<'a>(
    batch: &Batch<'_>,
    records: impl Iterator<Item = Result<Record<'a>, BatchError>>,
    horizon: Option<Timestamp>,
) -> Result<Vec<u8>, BatchError> {
    let mut builder = BatchBuilder::replacing(batch);
    if let Some(horizon) = horizon {
        builder = builder.delete_horizon(horizon);
    }
    for record in records {
        builder.push_record(&record?);
    }
    Ok(builder.finish())
}
