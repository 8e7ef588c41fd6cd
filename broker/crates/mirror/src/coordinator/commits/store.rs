//! The writes to one mirror's copy of its source's commits. Each is answered once it has committed.

use std::sync::Arc;

use ferry_coordinator::{Decision, Record};
use ferry_coordinator_runtime::CoordinatorRuntime;
use ferry_wire::{ApiError, Offset, Timestamp, TopicPartition};

use crate::coordinator::commit_copy::{CommitCopy, Fetched, Header, Position};
use crate::coordinator::shard::StateShard;
use crate::protocol::choice::try_again;

const TOMBSTONES_PER_BATCH: usize = 2_000;

pub(super) struct CommitStore {
    states: CoordinatorRuntime<StateShard>,
    mirror: Arc<str>,
    pub term: Offset,
    generation: i64,
}

impl CommitStore {
    pub fn new(states: &CoordinatorRuntime<StateShard>, mirror: &str, term: Offset) -> Self {
        Self { states: states.clone(), mirror: mirror.into(), term, generation: 0 }
    }

    /// Takes the copy over, and returns since when it is synchronous. One that is not, or is not to
    /// be kept, is emptied: the source may have compacted away a tombstone or a marker that it needs.
    pub async fn open(&mut self, may_keep: bool) -> Result<Option<Timestamp>, ApiError> {
        let term = self.term;
        let opened = self.decide(move |mirror, CommitCopy { header: old, .. }| {
            if old.term > term || (old.term == term && old.is_frozen) {
                return Err(try_again("The term is over."));
            }
            let since = old.synchronous_since.if_set().filter(|_| may_keep && old.term == term);
            let synchronous_since = since.unwrap_or_default();
            let generation = old.generation + 1;
            let header = Header { term, generation, synchronous_since, is_frozen: false };
            Ok(((generation, since), vec![header.record(mirror)]))
        });
        let since;
        (self.generation, since) = opened.await?;
        let empty = |mirror: &str, copy: &CommitCopy| {
            let records = Vec::from_iter(copy.tombstones(mirror).take(TOMBSTONES_PER_BATCH));
            (records.is_empty(), records)
        };
        while since.is_none() && !self.write(empty).await? {}
        Ok(since)
    }

    /// Stores what was fetched, and returns where the copies of `logs` then end. After a `lapse`
    /// the copy is no longer synchronous.
    pub async fn absorb(
        &self,
        logs: Vec<TopicPartition>,
        fetched: Vec<Fetched>,
        lapse: bool,
    ) -> Result<Vec<Option<Position>>, ApiError> {
        self.write(move |mirror, copy| {
            let end_of = |log: &TopicPartition| {
                let new = fetched.iter().find(|it| it.log == *log).map(|it| it.end);
                new.into_iter().chain(copy.position(log)).max_by_key(|position| position.next)
            };
            let positions = logs.iter().map(end_of).collect();
            let mut records = Vec::new();
            if lapse && copy.header.synchronous_since.if_set().is_some() {
                records
                    .push(Header { synchronous_since: Timestamp(0), ..copy.header }.record(mirror));
            }
            records.extend(fetched.into_iter().flat_map(|it| copy.absorb(mirror, it)));
            (positions, records)
        })
        .await
    }

    /// Notes that the copy is synchronous, if `is_so` at the moment of the write.
    pub async fn catch_up(
        &self,
        since: Timestamp,
        is_so: impl FnOnce() -> bool + Send + 'static,
    ) -> Result<Option<Timestamp>, ApiError> {
        self.write(move |mirror, CommitCopy { header, .. }| {
            if header.synchronous_since.if_set().is_some() || !is_so() {
                return (header.synchronous_since.if_set(), Vec::new());
            }
            (Some(since), vec![Header { synchronous_since: since, ..*header }.record(mirror)])
        })
        .await
    }

    /// Ends the term's writes, so that every conclusion is the same. `read` gets the copy if it is
    /// synchronous.
    pub async fn freeze<T: Send + 'static>(
        &self,
        read: impl FnOnce(Option<&CommitCopy>) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let term = self.term;
        self.decide(move |mirror, copy @ CommitCopy { header: old, .. }| {
            if old.term > term {
                return Err(try_again("A later term has begun."));
            }
            let since = old.synchronous_since.if_set().filter(|_| old.term == term);
            let synchronous_since = since.unwrap_or_default();
            let header = Header { term, synchronous_since, is_frozen: true, ..*old };
            let records = Vec::from_iter((header != *old).then(|| header.record(mirror)));
            Ok((read(since.map(|_| copy))?, records))
        })
        .await
    }

    async fn write<T: Send + 'static>(
        &self,
        write: impl FnOnce(&str, &CommitCopy) -> (T, Vec<Record>) + Send + 'static,
    ) -> Result<T, ApiError> {
        let own = (self.term, self.generation);
        self.decide(move |mirror, copy @ CommitCopy { header, .. }| {
            if (header.term, header.generation) != own || header.is_frozen {
                return Err(try_again("Another broker has taken the mirror's commits over."));
            }
            Ok(write(mirror, copy))
        })
        .await
    }

    async fn decide<T: Send + 'static>(
        &self,
        decide: impl FnOnce(&str, &CommitCopy) -> Result<(T, Vec<Record>), ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let mirror = self.mirror.clone();
        let decide = move |shard: &mut StateShard, _| {
            let decided =
                decide(&mirror, shard.commits.get(&mirror).unwrap_or(&Default::default()));
            decided.map(|(answer, records)| Decision::new(answer).with_records(records)).into()
        };
        self.states.decide(self.states.partition_for(&self.mirror)?, decide).await?
    }
}
