//! What a shard has written that is not yet committed, and the shard as it is without that.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use ferry_coordinator::{Record, Shard};
use ferry_env::clock;
use ferry_wire::{Offset, ProducerId, WireError};

/// One batch of a shard's log.
pub enum ShardChange {
    /// Records, with the producer whose transaction they belong to.
    Records(Vec<Record>, Option<ProducerId>),
    Marker {
        producer: ProducerId,
        commit: bool,
    },
}

impl ShardChange {
    pub fn replay_into(&self, shard: &mut impl Shard) -> Result<(), WireError> {
        match self {
            Self::Records(records, transaction) => {
                records.iter().try_for_each(|record| shard.replay(record, *transaction))
            }
            Self::Marker { producer, commit } => {
                shard.replay_marker(*producer, *commit);
                Ok(())
            }
        }
    }
}

struct BacklogEntry {
    change: ShardChange,
    /// The offset after its last record.
    end: Offset,
    since: Instant,
}

pub(super) struct Backlog<S> {
    /// A shard that has replayed all that comes before `entries`, and never decides.
    committed: S,
    entries: VecDeque<BacklogEntry>,
    /// For each [subject](Shard::subject) in `entries`, the end of its last entry.
    subjects: HashMap<String, Offset>,
}

impl<S: Shard> Backlog<S> {
    pub fn new(committed: S) -> Self {
        Self { committed, entries: VecDeque::new(), subjects: HashMap::new() }
    }

    pub fn committed(&self) -> &S {
        &self.committed
    }

    pub fn push(&mut self, change: ShardChange, end: Offset) {
        if let ShardChange::Records(records, _) = &change {
            self.subjects.extend(records.iter().filter_map(S::subject).map(|name| (name, end)));
        }
        self.entries.push_back(BacklogEntry { change, end, since: clock::instant() });
    }

    /// Replays into the committed shard all that lies below the high watermark.
    pub fn commit(&mut self, high_watermark: Offset, latest: &S) -> Result<(), WireError> {
        self.committed.follow(latest);
        let count = self.first_above(high_watermark);
        for entry in self.entries.drain(..count) {
            entry.change.replay_into(&mut self.committed)?;
        }
        if count > 0 {
            self.subjects.retain(|_, end| *end > high_watermark);
        }
        Ok(())
    }

    /// Returns when the oldest change that the high watermark has not passed was written.
    pub fn waiting_since(&self, high_watermark: Offset) -> Option<Instant> {
        self.entries.get(self.first_above(high_watermark)).map(|entry| entry.since)
    }

    /// The high watermark at which all records of this subject are committed.
    pub fn end_of(&self, subject: &str) -> Offset {
        self.subjects.get(subject).copied().unwrap_or(Offset::NONE)
    }

    fn first_above(&self, high_watermark: Offset) -> usize {
        self.entries.partition_point(|entry| entry.end <= high_watermark)
    }
}
