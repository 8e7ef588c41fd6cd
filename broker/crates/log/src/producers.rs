//! What a log knows of its idempotent and transactional producers. No I/O happens here.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use ferry_wire::batch::{Batch, BatchHeader, Control, add_to_sequence};
use ferry_wire::fields::{Reader, Writer};
use ferry_wire::{LeaderEpoch, Offset, ProducerEpoch, ProducerId, Timestamp, WireError};

use crate::error::{LogError, Result};
use crate::index::AbortedTransaction;

/// An idempotent producer has at most this many batches in flight, so only these can be retried.
const BATCHES_REMEMBERED: usize = 5;
const SNAPSHOT_VERSION: i16 = 1;
/// The coordinator epoch of a mirrored producer that is remembered only until the stop's marker
/// has aborted its transaction. A snapshot has no other place to say so.
const ORPHANED: i32 = -2;

/// Who wrote a batch that a leader appends. Kafka calls this AppendOrigin.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// One batch that has passed `validate_produced`. Its sequence numbers are checked.
    Client,
    /// The broker's own batches: coordinators' records, markers and the metadata log.
    Coordinator,
    /// A marker with a higher epoch than the transaction that it ends (KIP-1228). A transaction
    /// that is open in the marker's own epoch is the next one, so the marker is a late repeat.
    BumpingMarker,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Producer {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
    pub last_timestamp: Timestamp,
    /// The coordinator epoch of its last marker. It is −1 before the first.
    pub coordinator_epoch: i32,
    /// The first offset of its open transaction.
    pub transaction_start: Option<Offset>,
    /// Its last batches in this epoch, oldest first.
    recent: Vec<StoredBatch>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct StoredBatch {
    last_sequence: i32,
    pub last_offset: Offset,
    pub offset_delta: i32,
    pub timestamp: Timestamp,
}

impl StoredBatch {
    const NONE: Self = Self {
        last_sequence: -1,
        last_offset: Offset::NONE,
        offset_delta: 0,
        timestamp: Timestamp::NONE,
    };
}

impl Producer {
    fn new(id: ProducerId) -> Self {
        Self {
            id,
            epoch: ProducerEpoch::NONE,
            last_timestamp: Timestamp::NONE,
            coordinator_epoch: -1,
            transaction_start: None,
            recent: Vec::new(),
        }
    }

    /// Returns its last sequence number, or −1 if it has written no data in this epoch.
    pub fn last_sequence(&self) -> i32 {
        self.recent.last().map_or(-1, |batch| batch.last_sequence)
    }

    pub(crate) fn last_data_offset(&self) -> Option<Offset> {
        self.recent.last().map(|batch| batch.last_offset)
    }

    fn note(&mut self, epoch: ProducerEpoch, timestamp: Timestamp, batch: Option<StoredBatch>) {
        if epoch != self.epoch {
            self.recent.clear();
        }
        self.epoch = epoch;
        self.last_timestamp = timestamp;
        self.recent.extend(batch);
        if self.recent.len() > BATCHES_REMEMBERED {
            self.recent.remove(0);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Producers {
    by_id: BTreeMap<ProducerId, Producer>,
    /// The first offsets of the open transactions.
    open: BTreeSet<Offset>,
    /// The first and last offsets of transactions whose end is not yet replicated. Both rise: one
    /// that lies within a later one is dropped, since it cannot hold the last stable offset back.
    ending: VecDeque<(Offset, Offset)>,
    pub max_id: Option<ProducerId>,
    /// The leader epoch in which these producers last wrote. Snapshots do not hold it.
    pub leader_epoch: Option<LeaderEpoch>,
}

impl Producers {
    pub fn get(&self, id: ProducerId) -> Option<&Producer> {
        self.by_id.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Producer> {
        self.by_id.values()
    }

    pub fn first_unstable_offset(&self) -> Option<Offset> {
        self.open
            .first()
            .into_iter()
            .chain(self.ending.front().map(|(first, _)| first))
            .min()
            .copied()
    }

    pub fn replicated_to(&mut self, high_watermark: Offset) {
        let replicated = self.ending.partition_point(|&(_, last)| last < high_watermark);
        self.ending.drain(..replicated);
    }

    pub fn expire(&mut self, now: Timestamp, after: Duration) {
        self.by_id.retain(|_, producer| {
            producer.transaction_start.is_some() || now.since(producer.last_timestamp) < after
        });
    }

    /// Forgets the producers if a mirror has stopped between their writes and `epoch`. After a
    /// switch it forgets only their coordinators' epochs, which are another cluster's. Returns
    /// whether there were any producers.
    pub fn reset_if_stopped(&mut self, epoch: LeaderEpoch) -> bool {
        let Some(last) = self.leader_epoch.filter(|last| epoch >= last.after_switch()) else {
            return false;
        };
        let had_producers = !self.by_id.is_empty();
        if epoch < last.after_stop() {
            self.by_id.values_mut().for_each(|producer| producer.coordinator_epoch = -1);
        } else {
            self.by_id.retain(|_, producer| {
                producer.coordinator_epoch = ORPHANED;
                producer.transaction_start.is_some()
            });
        }
        self.leader_epoch = Some(epoch);
        had_producers
    }

    fn enter_epoch(&mut self, epoch: LeaderEpoch) {
        self.reset_if_stopped(epoch);
        self.leader_epoch = epoch.known().or(self.leader_epoch);
    }

    /// Returns where this very batch was stored before, if it is a retry.
    pub fn duplicate_of(&self, batch: &BatchHeader<'_>) -> Option<StoredBatch> {
        let producer = self.get(batch.producer_id())?;
        let same = |stored: &&StoredBatch| {
            (stored.last_sequence, stored.offset_delta)
                == (batch.last_sequence(), batch.last_offset_delta())
        };
        producer
            .recent
            .iter()
            .find(same)
            .copied()
            .filter(|_| producer.epoch == batch.producer_epoch())
    }

    /// Returns whether a leader may append this batch. An unknown producer may start at any
    /// sequence number, since its earlier batches may have expired.
    pub fn check(&self, batch: &Batch<'_>, origin: Origin) -> Result<()> {
        let Some(known) = self.get(batch.producer_id()) else { return Ok(()) };
        let (producer, epoch) = (known.id, batch.producer_epoch());
        if epoch < known.epoch {
            return Err(LogError::StaleProducerEpoch {
                producer,
                found: epoch,
                current: known.epoch,
            });
        }
        if batch.is_control() {
            if origin == Origin::BumpingMarker
                && epoch == known.epoch
                && known.transaction_start.is_some()
            {
                return Err(LogError::LateMarker(producer));
            }
            let current = known.coordinator_epoch;
            return match batch.marker().map(|marker| marker.coordinator_epoch) {
                Some(found) if found < current => {
                    Err(LogError::StaleCoordinatorEpoch { producer, found, current })
                }
                _ => Ok(()),
            };
        }
        let continues = epoch == known.epoch;
        let expected = if continues { add_to_sequence(known.last_sequence(), 1).max(0) } else { 0 };
        let found = batch.base_sequence();
        if origin == Origin::Client && found != expected {
            return Err(LogError::OutOfOrderSequence { producer, found, expected });
        }
        if known.transaction_start.is_some() && !batch.is_transactional() {
            return Err(LogError::TransactionOpen(producer));
        }
        Ok(())
    }

    /// Takes note of any stored batch, and returns the transaction that it aborts.
    pub fn apply(&mut self, batch: &Batch<'_>) -> Option<AbortedTransaction> {
        if !batch.is_control() {
            self.apply_data(batch);
            return None;
        }
        self.enter_epoch(batch.leader_epoch());
        let last_offset = batch.last_offset();
        if batch.control() == Some(Control::MirrorPidReset) {
            if let Some(&first) = self.open.first() {
                self.end_transaction(first, last_offset);
            }
            self.by_id.clear();
            self.open.clear();
            return None;
        }
        let marker = batch.marker()?;
        let producer = self.entry(batch.producer_id())?;
        producer.note(batch.producer_epoch(), batch.max_timestamp(), None);
        let is_orphaned = producer.coordinator_epoch == ORPHANED;
        producer.coordinator_epoch = marker.coordinator_epoch;
        // A marker whose data was trimmed or compacted away ends nothing.
        let first_offset = producer.transaction_start.take()?;
        self.end_transaction(first_offset, last_offset);
        if is_orphaned {
            self.by_id.remove(&batch.producer_id());
        }
        (!marker.commit).then(|| AbortedTransaction {
            producer_id: batch.producer_id(),
            first_offset,
            last_offset,
            last_stable_offset: self.open.first().copied().unwrap_or(last_offset + 1),
        })
    }

    pub fn apply_data(&mut self, batch: &BatchHeader<'_>) {
        self.enter_epoch(batch.leader_epoch());
        let Some(producer) = self.entry(batch.producer_id()) else { return };
        // Before Kafka 2.5 a source forgets a producer with its records, and it then begins again in
        // the same epoch. Its new batches must not pass for repeats of the old ones.
        if batch.base_sequence() == 0 && producer.last_sequence() != i32::MAX {
            producer.recent.clear();
        }
        let stored = StoredBatch {
            last_sequence: batch.last_sequence(),
            last_offset: batch.last_offset(),
            offset_delta: batch.last_offset_delta(),
            timestamp: batch.max_timestamp(),
        };
        producer.note(batch.producer_epoch(), batch.max_timestamp(), Some(stored));
        if batch.is_transactional() && producer.transaction_start.is_none() {
            producer.transaction_start = Some(batch.base_offset());
            self.open.insert(batch.base_offset());
        }
    }

    fn entry(&mut self, id: ProducerId) -> Option<&mut Producer> {
        self.max_id = self.max_id.max(id.known());
        Some(self.by_id.entry(id.known()?).or_insert_with(|| Producer::new(id)))
    }

    fn end_transaction(&mut self, first: Offset, last: Offset) {
        self.open.remove(&first);
        self.ending.truncate(self.ending.partition_point(|&(earlier, _)| earlier < first));
        self.ending.push_back((first, last));
    }

    /// Kafka's snapshot format has one batch to an entry. We write an entry for each remembered
    /// batch, of which Kafka keeps the last, so that any retry is recognised after a restart. An
    /// entry with no epoch, which Kafka takes for expired, keeps the greatest id ever seen.
    pub fn to_snapshot(&self) -> Vec<u8> {
        let forgotten = self.max_id.filter(|&id| self.get(id).is_none()).map(Producer::new);
        let mut entries = Vec::new();
        for producer in self.iter().chain(&forgotten) {
            let none = producer.recent.is_empty().then_some(&StoredBatch::NONE);
            entries.extend(producer.recent.iter().chain(none).map(|batch| (producer, batch)));
        }
        let mut body = Writer::new(false);
        body.array(entries, |out, (producer, batch)| {
            out.put(&producer.id).put(&producer.epoch);
            out.put(&batch.last_sequence).put(&batch.last_offset).put(&batch.offset_delta);
            out.put(&producer.last_timestamp).put(&producer.coordinator_epoch);
            out.put(&producer.transaction_start.unwrap_or(Offset::NONE));
        });
        let body = body.take();
        [&SNAPSHOT_VERSION.to_be_bytes()[..], &crc32c::crc32c(&body).to_be_bytes(), &body].concat()
    }

    pub fn from_snapshot(bytes: &[u8]) -> Result<Self, WireError> {
        let mut input = Reader::new(bytes, false);
        let (version, crc): (i16, u32) = (input.get()?, input.get()?);
        if version != SNAPSHOT_VERSION || crc != crc32c::crc32c(input.rest()) {
            return Err(WireError::malformed("its version or checksum is wrong"));
        }
        let mut producers = Self::default();
        for _ in 0..input.get::<i32>()? {
            let (id, epoch) = (input.get()?, input.get()?);
            let batch = StoredBatch {
                last_sequence: input.get()?,
                last_offset: input.get()?,
                offset_delta: input.get()?,
                timestamp: input.get()?,
            };
            let producer = producers.entry(id).ok_or(WireError::malformed("an id is negative"))?;
            producer.note(epoch, batch.timestamp, batch.last_offset.known().map(|_| batch));
            producer.coordinator_epoch = input.get()?;
            producer.transaction_start = input.get::<Offset>()?.known();
        }
        producers.by_id.retain(|&id, producer| *producer != Producer::new(id));
        producers.open =
            producers.iter().filter_map(|producer| producer.transaction_start).collect();
        Ok(producers)
    }
}
