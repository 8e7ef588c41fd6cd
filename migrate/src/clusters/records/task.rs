//! One partition to compare, and how far its comparison has come.

use std::time::SystemTime;

use ferry_wire::{Offset, Timestamp, TopicPartition};

use super::reader::Halt;
use crate::finding::Finding;
use crate::journal::Compared;
use crate::judge::{Cleanup, Pair};
use crate::playbook::Side;

/// A copy that is no further behind than this gets its tombstones within moments.
const SMALL_LAG: i64 = 1_000;

pub const SIDES: [Side; 2] = [Side::Source, Side::Destination];

pub struct Task {
    pub partition: TopicPartition,
    pub pair: Pair,
    pub cleanup: Cleanup,
    pub progress: Compared,
}

impl Task {
    /// Where the comparison ends: at the end of the copy, as far as both logs reach.
    pub fn end(&self) -> Offset {
        let Pair { source, destination, cut } = self.pair;
        source.end.min(destination.end).min(cut.map_or(source.end, |cut| cut.copied))
    }

    /// From here on, both sides have their records.
    pub fn common_start(&self) -> Offset {
        self.pair.source.start.max(self.pair.destination.start).min(self.end())
    }

    /// Up to here, every transaction has ended on both sides.
    pub fn stable_end(&self) -> Offset {
        self.end().min(self.pair.source.stable).min(self.pair.destination.stable)
    }

    pub fn is_done(&self) -> bool {
        let Compared { next, committed_next, keys_in_doubt, .. } = self.progress;
        next >= self.end() && committed_next >= self.stable_end() && !keys_in_doubt
    }

    /// Whether a log has been cut back to before what an earlier comparison reached.
    pub fn was_truncated(&self) -> bool {
        let Pair { source, destination, cut } = self.pair;
        let reach = source.written.min(cut.map_or(destination.written, |cut| cut.copied));
        self.progress.next > reach
    }

    /// Starts the time in which no tombstone can have been missed.
    pub fn note_keys_agree(&mut self) {
        let keeps_up = self.pair.source.end - self.end() <= SMALL_LAG;
        self.progress.keys_agreed_at = keeps_up.then(|| Timestamp::from(SystemTime::now()).0);
        self.progress.keys_in_doubt = false;
    }

    pub fn differs(&self, offset: Offset, what: impl std::fmt::Display) -> Halt {
        Halt::Differs(Finding::at(&self.partition, offset, what))
    }
}
