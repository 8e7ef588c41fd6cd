//! What must hold of the partitions, judged from what their leaders commit, copy and cut.

use std::collections::BTreeMap;

use ferry_metadata::records::TopicMirror;
use ferry_wire::{LeaderEpoch, NodeId, Offset};

use crate::drivers::Topic;
use crate::machine::{Log, Mark};
use crate::source::Source;

#[derive(Default)]
pub struct PartitionChecks([History; 3]);

#[derive(Default)]
struct History {
    leaders: BTreeMap<LeaderEpoch, NodeId>,
    /// By base offset, each with the epoch in which it was first seen to be committed.
    committed: BTreeMap<Offset, (Mark, LeaderEpoch)>,
    /// The epoch in which a mirror last cut the log. Earlier leaders speak of what went.
    cut_in: LeaderEpoch,
    /// What lies before it may be deleted.
    trimmed_to: Offset,
    last_acknowledged: Option<Mark>,
}

impl PartitionChecks {
    pub fn allow_trim(&mut self, topic: Topic, start: Offset) {
        let history = &mut self.0[topic as usize];
        history.trimmed_to = history.trimmed_to.max(start);
    }

    pub fn last_acknowledged(&self, topic: Topic) -> Option<Mark> {
        self.0[topic as usize].last_acknowledged
    }

    pub fn last_committed(&self, topic: Topic) -> Option<Mark> {
        self.0[topic as usize].committed.values().next_back().map(|(mark, _)| *mark)
    }

    pub fn elected(&mut self, topic: Topic, id: NodeId, epoch: LeaderEpoch) {
        let history = &mut self.0[topic as usize];
        let first = *history.leaders.entry(epoch).or_insert(id);
        assert_eq!(first, id, "epoch {epoch} of {topic:?} has two leaders");
    }

    /// All that was committed before `epoch`, which includes all that was acknowledged.
    pub fn holds_committed(&self, topic: Topic, epoch: LeaderEpoch, log: &Log, source: &Source) {
        let history = &self.0[topic as usize];
        let deleted_to = log.start.min(history.trimmed_to);
        for (mark, seen_in) in history.committed.values() {
            let is_due =
                *seen_in < epoch && mark.next > deleted_to && !source.compacted.contains(mark);
            // A hole is served to nobody, and must be filled before the run may end.
            let is_due = is_due && log.hole() != Some(mark.base..mark.next);
            assert!(!is_due || log.holds(*mark), "{topic:?} lost the committed {mark:?}");
        }
    }

    /// The high watermark has moved on from `before`.
    pub fn committed(&mut self, topic: Topic, epoch: LeaderEpoch, log: &Log, before: Offset) {
        let history = &mut self.0[topic as usize];
        if epoch < history.cut_in {
            return;
        }
        for mark in log.marks(before).take_while(|mark| mark.next <= log.high_watermark) {
            match history.committed.range(..mark.next).next_back() {
                Some((_, (known, _))) if known.next > mark.base.max(log.start) => {
                    assert_eq!(*known, mark, "a committed prefix of {topic:?} changed");
                }
                _ => drop(history.committed.insert(mark.base, (mark, epoch))),
            }
        }
    }

    pub fn acknowledged(&mut self, topic: Topic, mark: Mark) {
        let history = &mut self.0[topic as usize];
        let is_committed = history.committed.get(&mark.base).is_some_and(|(it, _)| *it == mark);
        assert!(is_committed, "{mark:?} of {topic:?} is acknowledged, but not committed");
        history.last_acknowledged = Some(mark);
    }

    /// A mirror's leader is about to truncate.
    pub fn cutting(&mut self, epoch: LeaderEpoch, to: Offset, tie: &TopicMirror, source: &Source) {
        let history = &mut self.0[Topic::Mirrored as usize];
        // What a deposed leader does to its own log changes nothing.
        if history.committed.values().any(|(_, seen_in)| *seen_in > epoch) {
            return;
        }
        let marks = || history.committed.values().map(|(mark, _)| *mark);
        let is_failback = source.takeover.is_some_and(|cut| {
            !marks().any(|mark| mark.epoch > cut.stop_epoch && source.history.contains_key(&mark))
        });
        for mark in marks().filter(|mark| mark.next > to && !tie.force) {
            assert!(!source.log.holds(mark), "the mirror cuts {mark:?}, which the source has");
            let may_go = is_failback || mark.is_marker || source.history.contains_key(&mark);
            assert!(may_go, "the mirror destroys the local write {mark:?} unasked");
        }
        history.committed.retain(|_, (mark, _)| mark.next <= to);
        history.cut_in = history.cut_in.max(epoch);
    }
}

/// A mirror's leader of `epoch` is about to append the source's batch to `log`.
pub fn copying(mark: Mark, log: &Log, epoch: LeaderEpoch, source: &Source) {
    assert!(source.history.contains_key(&mark), "the source never committed {mark:?}");
    assert!(mark.epoch < epoch, "the copy's epoch {epoch} is not ahead of {mark:?}");
    let last = log.entries.last().map(|entry| entry.mark);
    let end = last.map_or(log.start, |last| last.next);
    let mut before = source.history[&mark];
    while let Some(gone) = before.filter(|it| it.next > end && source.compacted.contains(it)) {
        before = source.history[&gone];
    }
    // Once the source has deleted its side of the joint, the copy's is about to go too.
    let fits = before == last
        || before.is_none_or(|before| before.next <= source.log.start.max(log.start));
    assert!(fits, "the copy has {last:?} before {mark:?}, but the source had {before:?}");
}

/// A topic that was mirrored is about to take a client's write.
pub fn taking_a_write(log: &Log, epoch: LeaderEpoch, is_fetching: bool) {
    assert!(!is_fetching, "the partition is writable and fetching at once");
    let last = log.entries.last().filter(|last| !last.mark.is_marker);
    let copied = last.filter(|last| last.batch().producer_id().known().is_some());
    let is_reset = copied.is_none_or(|copied| epoch >= copied.mark.epoch.after_stop());
    assert!(is_reset, "the partition is writable and still knows the source's producers");
    let is_sealed = !log.has_open_transaction();
    assert!(is_sealed, "the partition is writable without the markers of its stop");
}
