//! Finds the records that reached the source without passing through this broker: those at the
//! offsets that it has not been given.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use ferry_log::{Isolation, LogReader};
use ferry_wire::batch::batches;
use ferry_wire::forwarding::DirectWrite;
use ferry_wire::{Offset, ProducerId, TopicPartition};
use parking_lot::Mutex;

/// Past this many ranges that nobody has asked about, the oldest counts as written directly.
const MAX_RANGES: usize = 1024;
const READ_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct DirectWrites(Mutex<HashMap<TopicPartition, Ledger>>);

struct Ledger {
    /// Nothing more is to be found out below this offset.
    examined: Offset,
    /// The ranges that forwarded writes were given, by their starts. No two touch.
    forwarded: BTreeMap<Offset, Offset>,
    /// For each write that awaits its offsets, the least that it can get.
    awaited: Vec<Offset>,
    direct_end: Offset,
    direct_producer: ProducerId,
}

impl Ledger {
    fn starting_at(end: Offset) -> Self {
        Self {
            examined: end,
            forwarded: BTreeMap::new(),
            awaited: Vec::new(),
            direct_end: end,
            direct_producer: ProducerId::NONE,
        }
    }

    fn add(&mut self, Range { mut start, mut end }: Range<Offset>) {
        if let Some((&before, &until)) = self.forwarded.range(..=start).next_back()
            && until >= start
        {
            start = before;
            end = end.max(until);
        }
        let end = self.forwarded.remove(&end).unwrap_or(end);
        self.forwarded.insert(start, end);
        if self.forwarded.len() > MAX_RANGES
            && let Some((_, end)) = self.forwarded.pop_first()
        {
            self.examined = self.examined.max(end);
            self.direct_end = self.examined;
        }
    }

    /// Returns the ranges below `end` that no forwarded write has got or may yet get, once each.
    fn take_gaps(&mut self, end: Offset) -> Vec<Range<Offset>> {
        let end = self.awaited.iter().copied().fold(end, Offset::min);
        let mut gaps = Vec::new();
        while let Some(range) = self.forwarded.first_entry().filter(|it| *it.key() < end) {
            let (start, until) = range.remove_entry();
            gaps.push(self.examined..start);
            self.examined = self.examined.max(until);
        }
        gaps.push(self.examined..end);
        self.examined = self.examined.max(end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }
}

/// A write that awaits its offsets while this lives.
pub(super) struct AwaitedWrite {
    ledgers: Arc<DirectWrites>,
    name: TopicPartition,
    least: Offset,
    pub offsets: Option<Range<Offset>>,
}

impl Drop for AwaitedWrite {
    fn drop(&mut self) {
        let mut ledgers = self.ledgers.0.lock();
        let Some(ledger) = ledgers.get_mut(&self.name) else { return };
        if let Some(place) = ledger.awaited.iter().position(|least| *least == self.least) {
            ledger.awaited.swap_remove(place);
        }
        if let Some(offsets) = self.offsets.take().filter(|it| it.end > ledger.examined) {
            ledger.add(offsets);
        }
    }
}

impl DirectWrites {
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// `copied` is the copy's high watermark.
    pub fn begin_write(self: &Arc<Self>, name: &TopicPartition, copied: Offset) -> AwaitedWrite {
        let mut ledgers = self.0.lock();
        let ledger = ledgers.entry(name.clone()).or_insert_with(|| Ledger::starting_at(copied));
        ledger.awaited.push(copied);
        AwaitedWrite { ledgers: self.clone(), name: name.clone(), least: copied, offsets: None }
    }

    /// Examines what has been copied since the last call. It blocks the thread.
    pub fn newest(&self, name: &TopicPartition, log: &LogReader) -> DirectWrite {
        let copied = log.offsets().high_watermark;
        let new = || Ledger::starting_at(copied);
        let gaps = self.0.lock().entry(name.clone()).or_insert_with(new).take_gaps(copied);
        let found = gaps.iter().rev().find_map(|gap| Some((gap.end, producer_in(log, gap)?)));
        let mut ledgers = self.0.lock();
        let ledger = ledgers.entry(name.clone()).or_insert_with(new);
        if let Some((end, producer)) = found.filter(|(end, _)| *end > ledger.direct_end) {
            ledger.direct_end = end;
            ledger.direct_producer = producer;
        }
        DirectWrite {
            topic: name.topic.to_string(),
            partition: name.partition,
            end: ledger.direct_end,
            producer_id: ledger.direct_producer,
        }
    }
}

/// Returns the producer of a batch of records in `gap`, unless it holds only markers. What cannot
/// be read may have been anyone's.
fn producer_in(log: &LogReader, gap: &Range<Offset>) -> Option<ProducerId> {
    let mut next = gap.start;
    while next < gap.end {
        let Ok(read) = log.read(next, READ_BYTES, Isolation::LogEnd, true) else { break };
        let Ok(bytes) = read.slice?.read() else { break };
        let mut batches = batches(&bytes).map_while(Result::ok);
        if let Some(batch) = batches.find(|it| !it.is_control()) {
            return (batch.base_offset() < gap.end).then(|| batch.producer_id());
        }
        next = read.next_offset;
    }
    (next < gap.end).then_some(ProducerId::NONE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_is_told_once_and_not_before_every_earlier_write_has_its_offsets() {
        let range = |start, end| Offset(start)..Offset(end);
        let mut ledger = Ledger::starting_at(Offset(10));
        [range(14, 16), range(10, 12), range(12, 14), range(18, 20)]
            .into_iter()
            .for_each(|it| ledger.add(it));
        assert_eq!(ledger.forwarded.len(), 2);
        ledger.awaited.push(Offset(16));
        assert_eq!(ledger.take_gaps(Offset(22)), []);
        ledger.awaited.clear();
        assert_eq!(ledger.take_gaps(Offset(22)), [range(16, 18), range(20, 22)]);
        assert_eq!(ledger.take_gaps(Offset(22)), []);
    }
}
