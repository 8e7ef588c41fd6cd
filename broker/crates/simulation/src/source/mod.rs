//! The cluster that a mirror copies. It is a model of Apache Kafka with two brokers and one
//! partition, which speaks Kafka's protocol and remembers every batch that it ever committed.

mod server;

use std::collections::{BTreeMap, BTreeSet};

use ferry_env::clock;
use ferry_log::Epochs;
use ferry_wire::batch::{Batch, BatchBuilder, HEADER_SIZE, end_txn_marker};
use ferry_wire::mirror::MirrorCut;
use ferry_wire::{LeaderEpoch, Offset, ProducerEpoch, ProducerId};

pub use self::server::{ADDRESS, SourceServer};
use crate::log_files::{BatchId, StoredBatch};

pub const TOPIC: &str = "mirrored";
/// It writes the source's transactions.
const PRODUCER: ProducerId = ProducerId(7);

#[derive(Default)]
pub struct Source {
    /// It is like Kafka 2.1: it has no topic ids, and its fetches know nothing of epochs.
    pub is_old: bool,
    pub batches: Vec<StoredBatch>,
    pub start: Offset,
    pub end: Offset,
    /// A new leader's trails `committed` for a while.
    high_watermark: Offset,
    committed: Offset,
    epochs: Epochs,
    epoch: LeaderEpoch,
    /// The id of the broker that leads, which is 0 or 1.
    leader: i32,
    /// Where it stopped its own mirror of the destination.
    takeover: Option<MirrorCut>,
    /// Every batch that it ever committed, with the one before it.
    pub history: BTreeMap<BatchId, Option<BatchId>>,
    last_committed: Option<BatchId>,
    pub compacted: BTreeSet<BatchId>,
    /// The greatest log start that it ever had.
    pub trimmed_to: Offset,
    pub was_recreated: bool,
    /// Not even an unclean election loses what lies before it.
    on_every_replica: Offset,
}

/// Whether the batch leaves the transaction of the source's producer open. It is `None` for a batch
/// of no transaction.
pub fn opens_transaction(batch: &StoredBatch) -> Option<bool> {
    let batch = batch.batch();
    (batch.producer_id() == PRODUCER).then(|| !batch.is_control())
}

impl Source {
    pub fn new() -> Self {
        let mut source = Self { is_old: rand::random_bool(0.4), ..Self::default() };
        source.begin_epoch(LeaderEpoch(if rand::random_bool(0.3) { 25 } else { 0 }));
        source
    }

    pub fn holds(&self, id: BatchId) -> bool {
        self.batches.iter().any(|batch| batch.id == id)
    }

    fn begin_epoch(&mut self, epoch: LeaderEpoch) {
        self.epoch = epoch;
        self.epochs.assign(epoch, self.end);
    }

    fn append(&mut self, mut batch: Vec<u8>) {
        let header = Batch::parse(&batch).unwrap().placed_at(self.end, self.epoch);
        batch[..HEADER_SIZE].copy_from_slice(&header);
        let batch = StoredBatch::new(batch.into());
        self.end = batch.id.next;
        self.batches.push(batch);
    }

    fn has_open_transaction(&self) -> bool {
        self.batches.iter().rev().find_map(opens_transaction) == Some(true)
    }

    fn append_records(&mut self, is_transactional: bool) {
        let mut batch = BatchBuilder::new(clock::wall());
        if is_transactional {
            batch = batch.producer(PRODUCER, ProducerEpoch(0), 0).transactional();
        }
        for _ in 0..rand::random_range(1..4) {
            batch.push(Some(b"key"), Some(rand::random::<u32>().to_string().as_bytes()));
        }
        self.append(batch.finish());
    }

    fn end_transaction(&mut self, commit: bool) {
        self.append(end_txn_marker(PRODUCER, ProducerEpoch(0), commit, 0, clock::wall()));
    }

    pub fn write(&mut self) {
        if self.has_open_transaction() && rand::random_bool(0.4) {
            self.end_transaction(rand::random());
        } else {
            self.append_records(rand::random_bool(0.3));
        }
    }

    pub fn commit(&mut self) {
        for batch in self.batches.iter().filter(|batch| batch.id.next > self.committed) {
            self.history.insert(batch.id, self.last_committed.replace(batch.id));
        }
        self.committed = self.end;
        self.high_watermark = self.end;
    }

    /// The new leader lacks some of what was not committed, and if `unclean` some of what was.
    pub fn elect(&mut self, unclean: bool) {
        let safe = if unclean { self.on_every_replica.max(self.start) } else { self.committed };
        let at_risk =
            Vec::from_iter(self.batches.iter().map(|it| it.id).filter(|id| id.base >= safe));
        if let Some(first) = at_risk.get(rand::random_range(0..=at_risk.len())) {
            if first.base < self.committed {
                self.committed = first.base;
                self.last_committed = self.history[first];
            }
            // A gap before the cut stays, with the epochs that began in it.
            self.batches.retain(|batch| batch.id.base < first.base);
            self.epochs.forget_from(first.base);
            self.end = first.base;
        }
        let trailing =
            self.batches.iter().rfind(|it| it.id.next == self.committed).filter(|_| rand::random());
        self.high_watermark = trailing.map_or(self.committed, |last| last.id.base).max(self.start);
        // It has two brokers, so the lead can go and come back between two fetches.
        self.leader ^= 1;
        self.begin_epoch(self.epoch + rand::random_range(1..4));
    }

    pub fn trim(&mut self) {
        // That could remove the only batch by which the copy can tell the new topic from the old.
        if self.was_recreated {
            return;
        }
        self.start = self.start.max(Offset(rand::random_range(0..=self.high_watermark.0)));
        self.batches.retain(|batch| batch.id.next > self.start);
        self.epochs.forget_before(self.start);
        self.trimmed_to = self.trimmed_to.max(self.start);
    }

    /// Removes some batches whose key came again, and an aborted transaction at the log's end.
    pub fn compact(&mut self) {
        if self.has_open_transaction() {
            self.end_transaction(true);
        }
        let superseded_to = self.end;
        self.append_records(false);
        let aborted_from = self.end;
        self.append_records(true);
        self.end_transaction(false);
        self.commit();
        self.on_every_replica = self.committed;
        let gone = self.batches.extract_if(.., |it| {
            let is_superseded = it.id.next <= superseded_to && opens_transaction(it).is_none();
            it.id.base >= aborted_from || (is_superseded && rand::random_bool(0.3))
        });
        self.compacted.extend(gone.map(|batch| batch.id));
    }

    /// Deletes the topic and creates it again, which only an old source can hide.
    pub fn recreate(&mut self) {
        self.was_recreated = true;
        self.replace_log(Vec::new(), Offset(0));
        self.begin_epoch(LeaderEpoch(0));
    }

    /// Becomes what it would be had it mirrored these batches from a leader of `epoch`, and then
    /// been promoted.
    pub fn take_over(&mut self, batches: Vec<StoredBatch>, start: Offset, epoch: LeaderEpoch) {
        self.replace_log(batches, start);
        let (offset, stop_epoch) = (self.end, epoch + 10);
        let epoch = self.epochs.latest().unwrap_or(LeaderEpoch::NONE);
        self.begin_epoch(stop_epoch.after_stop());
        if self.has_open_transaction() {
            self.end_transaction(false);
        }
        self.commit();
        self.on_every_replica = self.committed;
        self.takeover =
            Some(MirrorCut { partition: 0, offset, epoch, sealed_end: self.end, stop_epoch });
    }

    fn replace_log(&mut self, batches: Vec<StoredBatch>, start: Offset) {
        self.epochs = Epochs::default();
        for BatchId { epoch, base, .. } in batches.iter().map(|batch| batch.id) {
            if self.epochs.lacks(epoch, base.max(start)) {
                self.epochs.assign(epoch, base.max(start));
            }
        }
        self.start = start;
        self.end = batches.last().map_or(start, |last| last.id.next);
        self.batches = batches;
        self.committed = start;
        self.high_watermark = start;
        self.on_every_replica = start;
        self.last_committed = None;
        self.leader ^= 1;
    }
}
