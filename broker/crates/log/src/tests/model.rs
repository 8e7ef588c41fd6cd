//! A log as a plain list of batches, against which the simulation checks the real one.

use std::collections::{BTreeMap, HashSet};

use ferry_wire::batch::{Batch, Control, batches};
use ferry_wire::{LeaderEpoch, Offset, ProducerId, Timestamp};
use rand::Rng;
use rand::rngs::StdRng;

use super::{Row, read_all, rows};
use crate::{Isolation, Log, LogReader};

#[derive(Debug, Default)]
pub struct Model {
    /// Every batch that was not truncated away, those before the log start included.
    pub history: Vec<Vec<u8>>,
    pub start: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
}

struct Transaction {
    producer: ProducerId,
    first: Offset,
    /// Its marker's offset, and whether it aborted.
    end: Option<(Offset, bool)>,
}

impl Model {
    pub fn batches(&self) -> impl DoubleEndedIterator<Item = Batch<'_>> {
        self.history.iter().map(|bytes| Batch::parse(bytes).unwrap())
    }

    /// Keeps the batches before `end`.
    pub(crate) fn end_at(&mut self, end: Offset) {
        self.history.retain(|bytes| Batch::parse(bytes).unwrap().last_offset() < end);
        self.start = self.start.min(end);
        self.high_watermark = self.high_watermark.min(end);
        self.end = end;
    }

    fn transactions(&self) -> Vec<Transaction> {
        let mut all: Vec<Transaction> = Vec::new();
        for batch in self.batches() {
            let (producer, offset) = (batch.producer_id(), batch.base_offset());
            let mut open = all.iter_mut().filter(|t| t.end.is_none());
            match batch.control() {
                Some(Control::MirrorPidReset) => open.for_each(|t| t.end = Some((offset, false))),
                Some(control) => {
                    let end = Some((offset, control == Control::Abort));
                    open.filter(|t| t.producer == producer).for_each(|t| t.end = end);
                }
                None if batch.is_transactional() && open.all(|t| t.producer != producer) => {
                    all.push(Transaction { producer, first: offset, end: None });
                }
                None => {}
            }
        }
        all
    }

    pub fn open_transactions(&self) -> BTreeMap<ProducerId, Offset> {
        self.transactions()
            .iter()
            .filter(|t| t.end.is_none())
            .map(|t| (t.producer, t.first))
            .collect()
    }

    /// The lowest that the last stable offset may be.
    fn last_stable(&self) -> Offset {
        let unstable = |t: &Transaction| t.end.is_none_or(|(end, _)| end >= self.high_watermark);
        let first = self.transactions().into_iter().find(unstable).map(|t| t.first);
        first.unwrap_or(self.end).clamp(self.start, self.high_watermark)
    }

    fn committed(&self, limit: Offset) -> Vec<Row> {
        let transactions = self.transactions();
        let aborted = |batch: &Batch<'_>| {
            let offset = batch.base_offset();
            transactions.iter().any(|t| {
                t.producer == batch.producer_id()
                    && t.first <= offset
                    && t.end.is_some_and(|(end, aborted)| aborted && offset < end)
            })
        };
        let visible =
            self.batches().filter(|b| !b.is_control() && !aborted(b) && b.last_offset() < limit);
        visible.flat_map(|b| rows(b.bytes())).filter(|row| row.offset >= self.start).collect()
    }

    /// `restarted` matters because a restart forgets which markers were still above the high
    /// watermark.
    pub fn check(&self, log: &Log, restarted: bool, rng: &mut StdRng) {
        let reader = log.reader();
        let offsets = reader.offsets();
        assert_eq!(
            (offsets.start, offsets.high_watermark, offsets.end),
            (self.start, self.high_watermark, self.end)
        );
        let open =
            log.open_transactions().into_iter().map(|p| (p.id, p.transaction_start.unwrap()));
        let open: BTreeMap<_, _> = open.collect();
        let committed = consume_committed(&reader, rng);
        let expected = self.committed(offsets.last_stable);
        if log.config().compact {
            assert!(open.keys().eq(self.open_transactions().keys()));
            assert!(committed.iter().all(|row| expected.contains(row)));
            let (found, expected) = (table(&committed), table(&expected));
            let differing =
                found.keys().chain(expected.keys()).find(|&k| found.get(k) != expected.get(k));
            return assert_eq!(differing.map(|key| (found.get(key), expected.get(key))), None);
        }
        assert_eq!(open, self.open_transactions());
        assert_eq!(committed, expected);
        if restarted {
            let first_open = open.values().min().map_or(self.end, |&first| first.max(self.start));
            assert!((self.last_stable()..=first_open).contains(&offsets.last_stable));
        } else {
            assert_eq!(offsets.last_stable, self.last_stable());
        }
        let live: Vec<_> =
            self.batches().filter(|batch| batch.last_offset() >= self.start).collect();
        assert!(
            read_all(&reader) == live.iter().flat_map(Batch::bytes).copied().collect::<Vec<_>>()
        );
        self.check_read(&reader, &live, rng);
        self.check_times(&reader, &live, rng);
        check_epochs(&reader, &live, self.start);
    }

    fn check_read(&self, reader: &LogReader, live: &[Batch<'_>], rng: &mut StdRng) {
        let near = live.get(rng.random_range(0..=live.len())).map_or(self.end, |b| b.last_offset());
        let from = (near + rng.random_range(-2..=0)).max(self.start);
        let max_bytes = rng.random_range(0..600);
        let read = reader.read(from, max_bytes, Isolation::HighWatermark, false).unwrap();
        let bytes = read.slice.map(|slice| slice.read().unwrap()).unwrap_or_default();
        let visible =
            live.iter().filter(|b| (from..self.high_watermark).contains(&b.last_offset()));
        let first_fits = visible.clone().next().is_some_and(|batch| batch.size() <= max_bytes);
        let taken = visible.filter(|batch| batch.last_offset() < read.next_offset);
        assert!(bytes == taken.flat_map(Batch::bytes).copied().collect::<Vec<_>>());
        assert!(bytes.len() <= max_bytes && bytes.is_empty() != first_fits);
    }

    fn check_times(&self, reader: &LogReader, live: &[Batch<'_>], rng: &mut StdRng) {
        let mut all: Vec<_> = live.iter().flat_map(|batch| rows(batch.bytes())).collect();
        all.retain(|row| (self.start..self.high_watermark).contains(&row.offset));
        let first_at = |time| all.iter().find(|row| row.timestamp >= time).map(|row| row.offset);
        let some = all.get(rng.random_range(0..=all.len())).map_or(Timestamp(0), |r| r.timestamp);
        let wanted = Timestamp(some.0 + rng.random_range(0..2));
        let found = reader.offset_for_timestamp(wanted, Isolation::HighWatermark).unwrap();
        assert_eq!(found.map(|found| found.offset), first_at(wanted));
        let newest = reader.max_timestamp(Isolation::HighWatermark).unwrap();
        let expected = all.iter().map(|row| row.timestamp).max().and_then(first_at);
        assert_eq!(newest.map(|found| found.offset), expected);
    }
}

fn check_epochs(reader: &LogReader, live: &[Batch<'_>], start: Offset) {
    for batch in live {
        assert_eq!(reader.epoch_at(batch.base_offset().max(start)), Some(batch.leader_epoch()));
    }
    for pair in live.windows(2).filter(|pair| pair[0].leader_epoch() != pair[1].leader_epoch()) {
        let end = reader.end_of_epoch(LeaderEpoch(pair[1].leader_epoch().0 - 1)).unwrap();
        assert_eq!((end.epoch, end.end_offset), (pair[0].leader_epoch(), pair[1].base_offset()));
    }
}

/// Reads as a `read_committed` consumer does, in fetches of arbitrary size.
pub fn consume_committed(reader: &LogReader, rng: &mut StdRng) -> Vec<Row> {
    let (mut offset, mut consumed) = (reader.offsets().start, Vec::new());
    loop {
        let read =
            reader.read(offset, rng.random_range(0..2000), Isolation::Committed, true).unwrap();
        let Some(slice) = read.slice else { return consumed };
        let (mut upcoming, mut aborting) = (read.aborted, HashSet::new());
        for batch in batches(&slice.read().unwrap()).map(Result::unwrap) {
            let begun = upcoming.extract_if(.., |a| a.first_offset <= batch.last_offset());
            aborting.extend(begun.map(|aborted| aborted.producer_id));
            if batch.control() == Some(Control::Abort) {
                aborting.remove(&batch.producer_id());
            }
            let skipped = batch.is_transactional() && aborting.contains(&batch.producer_id());
            if !batch.is_control() && !skipped {
                consumed.extend(rows(batch.bytes()).into_iter().filter(|row| row.offset >= offset));
            }
        }
        offset = read.next_offset;
    }
}

/// The state that a consumer of a compacted topic ends up with.
fn table(rows: &[Row]) -> BTreeMap<&Option<Vec<u8>>, &Row> {
    let mut table: BTreeMap<_, _> = rows.iter().map(|row| (&row.key, row)).collect();
    table.retain(|_, row| row.value.is_some());
    table
}
