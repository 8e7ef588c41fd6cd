//! What is known of one transactional id.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ferry_wire::{ProducerEpoch, ProducerId, Timestamp, TopicPartition};

use super::Markers;

/// The last epoch that a client is given. The one above it is kept for the marker that fences it.
pub(super) const LAST_EPOCH: ProducerEpoch = ProducerEpoch(i16::MAX - 1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Producer {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
}

impl Producer {
    pub fn new(id: i64, epoch: i16) -> Self {
        Self { id: ProducerId(id), epoch: ProducerEpoch(epoch) }
    }

    pub(super) fn first(id: ProducerId) -> Self {
        Self { id, epoch: ProducerEpoch(0) }
    }

    pub(super) fn bumped(self) -> Self {
        Self { epoch: self.epoch + 1, ..self }
    }

    /// Returns whether a client may be given this epoch.
    pub(super) fn is_usable(self) -> bool {
        self.epoch <= LAST_EPOCH
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Commit,
    Abort,
}

/// Kafka's `transaction.version`, as one request uses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// Versions 0 and 1: a producer keeps its epoch from one transaction to the next.
    Classic,
    /// Version 2 (KIP-890): each transaction's end bumps the epoch, which fences its late writes.
    EpochPerTransaction,
}

/// - `Empty` or `Complete` → `Empty` (a producer starts), `Ongoing` (a partition is added),
///   `Prepare(Abort)` (an abort with nothing open, under KIP-890), or gone (the id expires)
/// - `Ongoing` → `Ongoing` (a partition is added) or `Prepare` (it ends, times out or is fenced)
/// - `Prepare` → `Complete`, with the same outcome (its markers are written)
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Empty,
    Ongoing,
    Prepare(Outcome),
    Complete(Outcome),
}

impl State {
    /// Each state at the index of its code in a record.
    pub(super) const BY_CODE: [Self; 6] = [
        Self::Empty,
        Self::Ongoing,
        Self::Prepare(Outcome::Commit),
        Self::Prepare(Outcome::Abort),
        Self::Complete(Outcome::Commit),
        Self::Complete(Outcome::Abort),
    ];

    /// Returns the name as Kafka's admin calls spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::Ongoing => "Ongoing",
            Self::Prepare(Outcome::Commit) => "PrepareCommit",
            Self::Prepare(Outcome::Abort) => "PrepareAbort",
            Self::Complete(Outcome::Commit) => "CompleteCommit",
            Self::Complete(Outcome::Abort) => "CompleteAbort",
        }
    }

    /// Kafka has two more names, for states that it never stores and that we do without.
    pub fn is_name(name: &str) -> bool {
        Self::BY_CODE.iter().any(|state| state.name() == name)
            || ["Dead", "PrepareEpochFence"].contains(&name)
    }
}

ferry_wire::wire_struct! {
    /// What a producer has done on a mirror's source, through this cluster.
    #[derive(Debug, Eq)]
    pub struct Relayed {
        /// A transaction may be open there. It is stored before the source is asked to open one, so
        /// without it none is.
        pub is_open: bool,
        /// The topics that its transactions have written to.
        pub topics: Vec<String>,
        /// The groups that they have committed for.
        pub groups: Vec<String>,
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TransactionMetadata {
    pub producer: Producer,
    pub state: State,
    pub timeout: Duration,
    /// The partitions of the open or ending transaction.
    pub partitions: BTreeSet<TopicPartition>,
    /// When the latest transaction began. It is unknown in `Empty`.
    pub started: Timestamp,
    /// It is set while a mirror's source coordinates the id, and the state is then `Empty` or
    /// `Complete`. The id's first transaction here removes it.
    pub relayed: Option<Relayed>,
    /// A topic that its producer has lately wanted to write. Once that topic is forwarded, the id
    /// must go to the mirror's source too.
    pub last_topic: Option<String>,
    pub(super) updated: Timestamp,
    /// How the latest transaction ran.
    pub(super) protocol: Protocol,
    /// The id that ran out of epochs before this one.
    pub(super) previous_id: Option<ProducerId>,
    /// The id that takes over once the ending transaction, which used the last epoch, completes.
    pub(super) next_id: Option<ProducerId>,
}

impl TransactionMetadata {
    pub(super) fn empty(producer: Producer, timeout: Duration) -> Self {
        Self {
            producer,
            state: State::Empty,
            timeout,
            partitions: BTreeSet::new(),
            started: Timestamp::NONE,
            relayed: None,
            last_topic: None,
            updated: Timestamp::NONE,
            protocol: Protocol::Classic,
            previous_id: None,
            next_id: None,
        }
    }

    /// Aborts with a higher epoch, so that the markers shut the producer out of its partitions.
    pub(super) fn fenced(&self) -> Self {
        Self {
            producer: self.producer.bumped(),
            state: State::Prepare(Outcome::Abort),
            protocol: Protocol::EpochPerTransaction,
            ..self.clone()
        }
    }

    /// Moves to a new producer id.
    pub(super) fn rotated(&self, id: ProducerId) -> Self {
        let previous_id = Some(self.producer.id);
        Self { producer: Producer::first(id), previous_id, next_id: None, ..self.clone() }
    }

    /// The producer that ran the latest transaction, if its end bumped the epoch. That producer
    /// may not have heard of the bump yet.
    pub(super) fn before_bump(&self) -> Option<Producer> {
        let ended = matches!(self.state, State::Prepare(_) | State::Complete(_));
        if !ended || self.protocol == Protocol::Classic {
            return None;
        }
        match self.producer.epoch.0 {
            0 => self.previous_id.map(|id| Producer { id, epoch: LAST_EPOCH }),
            _ => Some(Producer { epoch: self.producer.epoch + -1, ..self.producer }),
        }
    }

    pub(super) fn markers(&self, transactional_id: &Arc<str>) -> Option<Markers> {
        let State::Prepare(outcome) = self.state else { return None };
        Some(Markers {
            transactional_id: Arc::clone(transactional_id),
            producer: self.producer,
            outcome,
            protocol: self.protocol,
            partitions: self.partitions.iter().cloned().collect(),
        })
    }
}
