//! The decide-then-replay pattern that every coordinator follows.
//!
//! A shard is the state kept in one partition of an internal topic. Its driver runs decisions
//! one at a time. For each it replays the records at once, so that the next decision sees them,
//! and appends them as one batch. Nothing else of a decision leaves the broker until those records,
//! and all before them, are committed. If they cannot be appended, the driver throws the shard away
//! and loads a new one from the log, so a shard never has to undo anything.
//!
//! The driver also keeps a second shard that only replays, and only what is committed. Reads go to
//! that one while commits are held up.

use std::time::Instant;

use bytes::Bytes;
use ferry_wire::{Now, ProducerEpoch, ProducerId, WireError};

/// One record of a compacted internal topic.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    pub key: Bytes,
    /// The value, or `None` for a tombstone.
    pub value: Option<Bytes>,
}

impl Record {
    pub fn new(key: Bytes, value: Bytes) -> Self {
        Self { key, value: Some(value) }
    }

    pub fn tombstone(key: Bytes) -> Self {
        Self { key, value: None }
    }
}

/// The producer whose open transaction some records belong to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Transaction {
    pub producer: ProducerId,
    pub epoch: ProducerEpoch,
}

/// Names a request that waits for a later decision. The driver never reuses one within a shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// The state behind one partition of an internal topic.
///
/// Decisions are the shard's own methods. They may change what a restart is allowed to forget, such
/// as timers and parked requests. All else changes only in [`replay`](Self::replay) and
/// [`replay_marker`](Self::replay_marker), the same way live and while loading.
pub trait Shard: Sized + Send + 'static {
    /// What a parked request is answered with. It is `Infallible` if none is ever parked.
    type Reply: Send + 'static;
    /// Work for the driver's owner. It is `Infallible` if there is none.
    type Action: Send + 'static;

    /// Applies one record. `transaction` is set if it counts only once that producer commits.
    ///
    /// Skip a record of an unknown type; an error keeps the whole shard from serving.
    fn replay(&mut self, record: &Record, transaction: Option<ProducerId>)
    -> Result<(), WireError>;

    /// Applies the marker that ends `producer`'s transaction.
    fn replay_marker(&mut self, _producer: ProducerId, _committed: bool) {}

    /// Names what a record changes, so that requests about other things need not wait for it.
    fn subject(_record: &Record) -> Option<String> {
        None
    }

    /// Takes from the shard that decides what reads need and no record holds.
    fn follow(&mut self, _latest: &Self) {}

    /// Runs once, after the whole log was replayed and before any other decision.
    fn loaded(&mut self, now: Now) -> Decision<Self>;

    /// Runs when [`next_deadline`](Self::next_deadline) has come. It need not do all that is due:
    /// the driver replays its records and calls again for as long as the deadline lies in the past.
    fn tick(&mut self, now: Now) -> Decision<Self>;

    /// This is asked after every decision, so it must be cheap. With `None` the shard costs no CPU.
    fn next_deadline(&self) -> Option<Instant>;
}

/// What a shard decided.
#[must_use]
pub struct Decision<S: Shard, T = ()> {
    /// The answer for the caller.
    pub answer: T,
    /// The records are appended as one batch, so they all survive or none does.
    pub records: Vec<Record>,
    /// It makes the batch part of a transaction. The log may refuse such a batch, as from a fenced
    /// producer, and the shard lives on; so this decision must change nothing except by its
    /// records.
    pub transaction: Option<Transaction>,
    /// The replies to requests that were parked, by this decision or an earlier one.
    pub replies: Vec<(Ticket, S::Reply)>,
    pub actions: Vec<S::Action>,
}

impl<S: Shard> Default for Decision<S> {
    fn default() -> Self {
        Self::new(())
    }
}

impl<S: Shard, T> Decision<S, T> {
    /// A decision that only answers.
    pub fn new(answer: T) -> Self {
        Self {
            answer,
            records: Vec::new(),
            transaction: None,
            replies: Vec::new(),
            actions: Vec::new(),
        }
    }

    pub fn with_records(mut self, records: impl IntoIterator<Item = Record>) -> Self {
        self.records.extend(records);
        self
    }

    pub(crate) fn with_actions(mut self, actions: impl IntoIterator<Item = S::Action>) -> Self {
        self.actions.extend(actions);
        self
    }

    /// The same effects with another answer.
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Decision<S, U> {
        let Self { answer, records, transaction, replies, actions } = self;
        Decision { answer: change(answer), records, transaction, replies, actions }
    }

    /// Replays this decision's records into the shard that made it.
    pub fn replay_into(&self, shard: &mut S) -> Result<(), WireError> {
        let producer = self.transaction.map(|transaction| transaction.producer);
        self.records.iter().try_for_each(|record| shard.replay(record, producer))
    }
}

/// Lets a decision refuse with `?` and still answer with a `Result`.
impl<S: Shard, T, E> From<Result<Decision<S, T>, E>> for Decision<S, Result<T, E>> {
    fn from(result: Result<Decision<S, T>, E>) -> Self {
        match result {
            Ok(decision) => decision.map(Ok),
            Err(error) => Self::new(Err(error)),
        }
    }
}
