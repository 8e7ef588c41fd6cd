//! The partition that the mirror copies, on a cluster that is only a log and a leader.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use ferry_log::EpochEnd;
use ferry_mirror::Reply;
use ferry_replication::{FetchPosition, LogOutline};
use ferry_wire::batch::{BatchBuilder, end_txn_marker};
use ferry_wire::mirror::MirrorCut;
use ferry_wire::{LeaderEpoch, Offset, ProducerEpoch, ProducerId, Timestamp};
use kafka_protocol::ResponseError;
use rand::Rng;

use crate::drivers::Answer;
use crate::machine::{Log, Mark};

/// Writes all of the source's own records.
pub const PRODUCER: ProducerId = ProducerId(7);

/// What a fetcher learns from the source's metadata.
#[derive(Clone, Copy)]
pub struct Route {
    pub epoch: LeaderEpoch,
    pub is_old: bool,
    leader: u32,
}

pub enum Fetched {
    Diverging(EpochEnd),
    Records(Reply),
}

#[derive(Default)]
pub struct Source {
    pub log: Log,
    pub epoch: LeaderEpoch,
    /// Like Kafka 2.1: it has no topic ids, and its fetches know nothing of epochs.
    pub is_old: bool,
    pub is_down: bool,
    pub was_recreated: bool,
    /// Where it stopped its own mirror of the destination.
    pub takeover: Option<MirrorCut>,
    /// Every batch that it ever committed, with the one before it.
    pub history: BTreeMap<Mark, Option<Mark>>,
    pub compacted: BTreeSet<Mark>,
    /// The greatest log start that it ever had.
    pub trimmed_to: Offset,
    /// A new leader's high watermark may trail this.
    committed: Offset,
    last_committed: Option<Mark>,
    /// Not even an unclean election loses what lies before it.
    everywhere: Offset,
    leader: u32,
}

/// What a client sees.
impl Source {
    pub fn route(&self) -> Route {
        Route { epoch: self.epoch, is_old: self.is_old, leader: self.leader }
    }

    pub fn fetch(
        &self,
        route: Route,
        offset: Offset,
        last_epoch: Option<LeaderEpoch>,
        max_batches: usize,
    ) -> Answer<Fetched> {
        if route.leader != self.leader {
            return Err(ResponseError::NotLeaderOrFollower);
        }
        let leader_epoch = Some(route.epoch);
        let position =
            FetchPosition { leader_epoch, offset, last_epoch, is_doubted: false, held_end: None };
        if !self.is_old
            && let Some(end) = position.divergence(&self.log, self.epoch)?
        {
            return Ok(Fetched::Diverging(end));
        }
        self.read(offset, max_batches).map(Fetched::Records)
    }

    pub fn read(&self, offset: Offset, max_batches: usize) -> Answer<Reply> {
        let Log { start, high_watermark, end, .. } = self.log;
        if !(start..=end).contains(&offset) {
            return Err(ResponseError::OffsetOutOfRange);
        }
        let visible = self.log.from(offset).iter().filter(|it| it.mark.next <= high_watermark);
        let records: Vec<_> = visible.take(max_batches).map(|entry| &entry.bytes[..]).collect();
        let is_gap = records.is_empty() && offset < high_watermark;
        let records = records.concat().into();
        Ok(Reply { records, log_start: start, high_watermark, first_in_line: true, is_gap })
    }

    pub fn bounds(&self) -> Answer<Range<Offset>> {
        match self.log.high_watermark < self.committed {
            true => Err(ResponseError::OffsetNotAvailable),
            false => Ok(self.log.start..self.committed),
        }
    }

    pub fn end_of(&self, epoch: LeaderEpoch) -> Option<EpochEnd> {
        self.log.end_of_epoch(epoch)
    }
}

/// What happens to it.
impl Source {
    pub fn new(random: &mut impl Rng) -> Self {
        let epoch = LeaderEpoch([0, 0, 25][random.random_range(0..3)]);
        let mut source = Self { epoch, is_old: random.random_bool(0.4), ..Self::default() };
        source.log.begin_epoch(epoch);
        source
    }

    pub fn write(&mut self, random: &mut impl Rng) {
        let mut batch = BatchBuilder::new(Timestamp(0)).producer(PRODUCER, ProducerEpoch(0), 0);
        for _ in 0..random.random_range(1..4) {
            batch.push(None, Some(&random.random::<[u8; 8]>()));
        }
        self.log.append_as_leader(batch.finish(), self.epoch);
    }

    pub fn commit(&mut self) {
        for mark in self.log.marks(self.committed) {
            self.history.insert(mark, self.last_committed.replace(mark));
        }
        self.committed = self.log.end;
        self.log.set_high_watermark(self.committed);
    }

    /// The new leader lacks some of what was not committed, and if `unclean` some of what was.
    pub fn elect(&mut self, unclean: bool, random: &mut impl Rng) {
        let safe = if unclean { self.everywhere.max(self.log.start) } else { self.committed };
        let lost: Vec<_> = self.log.marks(safe).filter(|mark| mark.base >= safe).collect();
        if let Some(first) = lost.get(random.random_range(0..=lost.len())) {
            if first.base < self.committed {
                (self.committed, self.last_committed) = (first.base, self.history[first]);
            }
            // A gap before the cut stays, with the epochs that began in it.
            self.log.entries.retain(|entry| entry.mark.base < first.base);
            self.log.epochs.forget_from(first.base);
            self.log.end = first.base;
        }
        let trailing = self.log.batch_before(self.committed).filter(|_| random.random());
        self.log.set_high_watermark(trailing.map_or(self.committed, |last| last.mark.base));
        // It has two brokers, so the lead can go and come back between two fetches.
        (self.epoch, self.leader) = (self.epoch + random.random_range(1..4), self.leader ^ 1);
        self.log.begin_epoch(self.epoch);
    }

    pub fn trim(&mut self, random: &mut impl Rng) {
        // That could remove the only batch by which the copy can tell.
        if self.was_recreated {
            return;
        }
        self.log.advance_start(Offset(random.random_range(0..=self.committed.0 + 2)));
        self.trimmed_to = self.trimmed_to.max(self.log.start);
    }

    /// Removes some batches, the last one too.
    pub fn compact(&mut self, random: &mut impl Rng) {
        self.write(random);
        self.commit();
        self.everywhere = self.committed;
        let end = self.log.end;
        let gone =
            self.log.entries.extract_if(.., |it| it.mark.next == end || random.random_bool(0.3));
        self.compacted.extend(gone.map(|entry| entry.mark));
    }

    /// Deletes the topic and creates it again, which only an old source can hide.
    pub fn recreate(&mut self) {
        self.was_recreated = true;
        (self.log, self.epoch, self.leader) = (Log::default(), LeaderEpoch(0), self.leader + 2);
        (self.committed, self.everywhere, self.last_committed) = (Offset(0), Offset(0), None);
        self.log.begin_epoch(self.epoch);
    }

    /// As if it had mirrored `theirs`, led in `epoch`, up to `cut`, and then stopped.
    pub fn take_over(&mut self, theirs: &Log, epoch: LeaderEpoch, cut: Offset) {
        self.log = theirs.clone();
        self.log.truncate_to(cut);
        let (offset, stop_epoch) = (self.log.end, epoch + 10);
        let epoch = self.log.epochs.at(offset + -1).unwrap_or(LeaderEpoch::NONE);
        (self.epoch, self.leader) = (stop_epoch.after_stop(), self.leader + 2);
        self.log.begin_epoch(self.epoch);
        if self.log.has_open_transaction() {
            let abort = end_txn_marker(PRODUCER, ProducerEpoch(0), false, 0, Timestamp(0));
            self.log.append_as_leader(abort, self.epoch);
        }
        (self.committed, self.last_committed) = (Offset(0), None);
        self.commit();
        self.everywhere = self.committed;
        let sealed_end = self.log.end;
        self.takeover = Some(MirrorCut { partition: 0, offset, epoch, sealed_end, stop_epoch });
    }
}
