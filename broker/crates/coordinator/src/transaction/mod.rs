//! The transaction coordinator: the state behind one partition of `__transaction_state`.
//!
//! A transaction ends in two steps. Its outcome is recorded first, and from then on cannot change.
//! Then the driver writes a marker to each of its partitions and reports back. A restart between
//! the two only repeats the markers.

mod end;
mod entry;
mod init;
mod partitions;
mod records;
mod relayed;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferry_wire::{ApiError, Now, ProducerId, TopicPartition, WireError};
use kafka_protocol::ResponseError;

pub use self::entry::{Outcome, Producer, Protocol, Relayed, State, TransactionMetadata};
pub use self::records::PreparedCommit;
pub use self::relayed::RelayedEnd;
use crate::{Deadlines, Decision, Record, Shard};

/// One tick stops adding records at this size, since they must fit in one batch.
const MAX_TICK_BYTES: usize = 256 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TransactionConfig {
    /// `transaction.max.timeout.ms`
    pub max_timeout: Duration,
    /// `transactional.id.expiration.ms`
    pub id_expiration: Duration,
}

/// Why a decision changed nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    /// Decide again, with an unused producer id.
    NeedsProducerId,
    Error(ApiError),
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self::Error(error)
    }
}

/// Markers to write. Once all have committed, call [`TransactionShard::markers_written`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Markers {
    pub transactional_id: Arc<str>,
    pub producer: Producer,
    pub outcome: Outcome,
    pub protocol: Protocol,
    pub partitions: Vec<TopicPartition>,
}

/// What every call that may change a transaction returns.
pub type Decided<T> = Result<Decision<TransactionShard, T>, Refusal>;

#[derive(Debug)]
pub struct TransactionShard {
    config: TransactionConfig,
    entries: BTreeMap<Arc<str>, TransactionMetadata>,
    /// Producers whose InitProducerId bumped their own epoch, and may be repeated. Kafka's record
    /// has no field for this, so after a restart such a repeat is fenced, as it is in Kafka.
    self_bumped: BTreeMap<Arc<str>, Producer>,
    /// The time-out of an open transaction, or the expiry of an idle id.
    deadlines: Deadlines<Arc<str>>,
}

impl TransactionShard {
    pub fn new(config: TransactionConfig) -> Self {
        Self {
            config,
            entries: BTreeMap::new(),
            self_bumped: BTreeMap::new(),
            deadlines: Deadlines::default(),
        }
    }

    pub fn get(&self, transactional_id: &str) -> Option<&TransactionMetadata> {
        self.entries.get(transactional_id)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, &TransactionMetadata)> {
        self.entries.iter().map(|(id, entry)| (&**id, entry))
    }

    /// The entry of an id that a producer claims to own.
    fn claimed(&self, id: &str) -> Result<&TransactionMetadata, ApiError> {
        check_id(id)?;
        self.get(id).ok_or_else(|| wrong_producer(id))
    }

    /// Decides that `entry` is the id's next state.
    fn write(&mut self, id: &str, entry: TransactionMetadata, now: Now) -> Decision<Self> {
        let last_topic = entry.last_topic.or_else(|| self.get(id)?.last_topic.clone());
        let entry = TransactionMetadata { updated: now.wall, last_topic, ..entry };
        let id = Arc::<str>::from(id);
        self.self_bumped.remove(&id);
        let still_open = entry.state == State::Ongoing
            && self.get(&id).is_some_and(|old| old.state == State::Ongoing);
        if !still_open {
            self.arm(&id, &entry, now);
        }
        let record = Record::new(records::key(&id), records::value(&entry));
        Decision::default().with_records([record]).with_actions(entry.markers(&id))
    }

    fn arm(&mut self, id: &Arc<str>, entry: &TransactionMetadata, now: Now) {
        let (since, allowed) = match entry.state {
            State::Ongoing => (entry.started, entry.timeout),
            State::Empty | State::Complete(_) => (entry.updated, self.config.id_expiration),
            State::Prepare(_) => return self.deadlines.cancel(id),
        };
        let left = allowed.saturating_sub(now.wall.since(since));
        self.deadlines.set(Arc::clone(id), now.instant + left);
    }

    fn on_deadline(&mut self, id: &str, now: Now) -> Decision<Self> {
        match self.get(id) {
            Some(entry) if entry.state == State::Ongoing => {
                let timeout = entry.timeout;
                tracing::info!(
                    transactional_id = id,
                    ?timeout,
                    "aborting a transaction that timed out"
                );
                self.write(id, entry.fenced(), now)
            }
            _ => Decision::default().with_records([Record::tombstone(records::key(id))]),
        }
    }
}

impl Shard for TransactionShard {
    type Reply = Infallible;
    type Action = Markers;

    fn replay(&mut self, record: &Record, _: Option<ProducerId>) -> Result<(), WireError> {
        let Some(id) = records::read_key(&record.key)? else { return Ok(()) };
        if let Some(value) = &record.value {
            self.entries.insert(id.into(), records::read_value(value)?);
        } else {
            self.entries.remove(id.as_str());
            self.self_bumped.remove(id.as_str());
        }
        Ok(())
    }

    fn subject(record: &Record) -> Option<String> {
        records::read_key(&record.key).ok()?
    }

    fn loaded(&mut self, now: Now) -> Decision<Self> {
        let entries = std::mem::take(&mut self.entries);
        let mut decision = Decision::default();
        for (id, entry) in &entries {
            self.arm(id, entry, now);
            decision.actions.extend(entry.markers(id));
        }
        self.entries = entries;
        decision
    }

    fn tick(&mut self, now: Now) -> Decision<Self> {
        let mut decision = Decision::default();
        let mut bytes = 0;
        while bytes < MAX_TICK_BYTES
            && let Some(id) = self.deadlines.pop_due(now.instant)
        {
            let Decision { records, actions, .. } = self.on_deadline(&id, now);
            let size =
                |record: &Record| record.key.len() + record.value.as_ref().map_or(0, |v| v.len());
            bytes += records.iter().map(size).sum::<usize>();
            decision = decision.with_records(records).with_actions(actions);
        }
        decision
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.earliest()
    }
}

/// Refuses an id that a record's key cannot hold.
pub fn check_id(transactional_id: &str) -> Result<(), ApiError> {
    if (1..=i16::MAX as usize).contains(&transactional_id.len()) {
        return Ok(());
    }
    Err(ApiError::new(ResponseError::InvalidRequest, "a transactional.id has 1 to 32767 bytes"))
}

fn wrong_producer(id: &str) -> ApiError {
    let message = format!(
        "transactional id {id} has expired or has another producer id; start a new producer"
    );
    ApiError::new(ResponseError::InvalidProducerIdMapping, message)
}

fn fenced(id: &str) -> ApiError {
    let message = format!(
        "the transaction timed out, or a newer producer has taken over transactional id {id}"
    );
    ApiError::new(ResponseError::ProducerFenced, message)
}

fn still_ending(id: &str) -> ApiError {
    let message = format!("the last transaction of {id} is still ending; try again");
    ApiError::new(ResponseError::ConcurrentTransactions, message)
}
