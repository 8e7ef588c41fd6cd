//! Reads the coordinators' logs that one broker of the source leads. Each round confirms what is
//! stored and fetches more, in one round trip.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferry_client::{ClientError, Connection, OffsetSpec};
use ferry_coordinator::Record;
use ferry_coordinator::group::LoggedOffset;
use ferry_coordinator::transaction::PreparedCommit;
use ferry_coordinator_runtime::{ShardChange, change_in};
use ferry_env::{blocking, clock};
use ferry_metadata::names::OFFSETS_TOPIC;
use ferry_wire::batch::{BatchError, batches};
use ferry_wire::synchronous::{
    ConfirmMirrorRequest, ConfirmResult, Confirmation, ConfirmedLog, PartitionId, SYNC_FETCH_TAG,
};
use ferry_wire::{ApiError, LeaderEpoch, Offset, Timestamp, TopicPartition, WireError, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::CommitStatus;
use super::store::CommitStore;
use crate::coordinator::commit_copy::{Fetched, Position};
use crate::fetcher::synchrony::has_unawaited_records;
use crate::source::{SourceCluster, refusal, unavailable};

/// It is the only version that has tagged fields and names topics.
const FETCH_VERSION: i16 = 12;
const MAX_BYTES: i32 = 1 << 20;
/// While a log is not synchronous or has no leader, rounds follow each other at this pace.
const EAGER_WAIT: Duration = Duration::from_millis(50);

#[derive(Clone, PartialEq, Eq)]
pub(super) struct SourceLog {
    pub name: TopicPartition,
    pub id: PartitionId,
    pub epoch: LeaderEpoch,
}

/// What the readers of all brokers share.
pub(super) struct Shared<'a> {
    pub source: &'a SourceCluster,
    pub status: &'a CommitStatus,
    pub store: CommitStore,
    pub progress: Arc<Mutex<Progress>>,
    /// It is notified when a log may have another leader.
    pub trouble: Notify,
}

#[derive(Default)]
pub(super) struct Progress {
    pub log_count: usize,
    /// The logs that wait for the mirror, and have committed nothing that it lacks.
    caught_up: BTreeSet<TopicPartition>,
}

impl Progress {
    fn is_complete(&self) -> bool {
        self.caught_up.len() == self.log_count
    }
}

/// Why a reader cannot go on.
pub(super) enum Ending {
    Unstored(ApiError),
    /// The copy must be made anew, as when the source has lost some of it in an unclean election.
    Outdated,
}

enum Fault {
    Source(ApiError),
    Ends(Ending),
}

impl From<ClientError> for Fault {
    fn from(error: ClientError) -> Self {
        Self::Source(refusal(unavailable(&error)))
    }
}

fn unstored(error: ApiError) -> Fault {
    Fault::Ends(Ending::Unstored(error))
}

pub(super) struct LogReader<'a> {
    shared: &'a Shared<'a>,
    address: String,
    logs: Vec<SourceLog>,
    /// Where each log's copy ends. It is never more than is stored, unless nothing lies between.
    positions: HashMap<TopicPartition, Position>,
    /// The logs that the last round has read to their ends.
    drained: BTreeSet<TopicPartition>,
}

impl<'a> LogReader<'a> {
    pub const TASK: &'static str = "read commits from";

    pub async fn run(shared: &'a Shared<'a>, address: String, logs: Vec<SourceLog>) -> Ending {
        let task = format!("{} {address}", Self::TASK);
        let (positions, drained) = Default::default();
        let mut reader = Self { shared, address, logs, positions, drained };
        if let Err(error) = reader.store(Vec::new(), false).await {
            return Ending::Unstored(error);
        }
        let mut connection = None;
        loop {
            let outcome = match reader.round(&mut connection).await {
                Ok(()) => Ok(()),
                Err(Fault::Source(error)) => Err(error),
                Err(Fault::Ends(ending)) => return ending,
            };
            if shared.status.note(&task, outcome).is_none() {
                shared.trouble.notify_one();
                sleep(EAGER_WAIT).await;
            }
        }
    }

    async fn round(&mut self, connection: &mut Option<Connection>) -> Result<(), Fault> {
        let Shared { source, store, .. } = self.shared;
        // A failed call leaves the connection out, so that the next round makes a new one.
        let open = match connection.take() {
            Some(open) => open,
            None => Connection::connect(&self.address, &source.fetch_client).await?,
        };
        // The source fills its reply from the front.
        self.logs.rotate_left(1);
        // A broker that has missed an election would seem to have lost what came after it.
        let is_current = |log: &&SourceLog| log.epoch >= self.position(log).last_epoch;
        let logs = Vec::from_iter(self.logs.iter().filter(is_current).cloned());
        let (confirm, fetch, asked_at) = (self.confirm(&logs), self.fetch(&logs), clock::wall());
        if logs.is_empty() {
            return Err(
                ClientError::refused(&self.address, ResponseError::FencedLeaderEpoch).into()
            );
        }
        let version = open.version_of::<ConfirmMirrorRequest>()?;
        let confirmed = open.dispatch(&confirm, version, Duration::ZERO).await?;
        let fetched = open.dispatch(&fetch, FETCH_VERSION, source.config.fetch.max_wait).await?;

        let confirmed = confirmed.await?;
        confirmed.status.result().map_err(Fault::Source)?;
        let to_attach = self.note_confirmations(&logs, confirmed.partitions, asked_at).await?;

        let response = fetched.await?;
        *connection = Some(open);
        ClientError::check(&self.address, response.error_code, None)?;
        let (mut all, mut lapse, mut outcome) = (Vec::new(), false, Ok(()));
        for topic in response.responses {
            for data in topic.partitions {
                let name = TopicPartition::new(topic.topic.as_str(), data.partition_index);
                let Some(log) = logs.iter().find(|log| log.name == name) else { continue };
                let checked = ClientError::check(&name, data.error_code, None);
                let is_out_of_range = data.error_code == ResponseError::OffsetOutOfRange.code();
                if is_out_of_range && self.position(log).last_epoch.known().is_none() {
                    outcome = outcome.and(self.begin_at_start(name).await);
                    continue;
                }
                if is_out_of_range || data.diverging_epoch.end_offset >= 0 {
                    tracing::warn!(%name, "the source has lost commits; copying all of them anew");
                    return Err(Fault::Ends(Ending::Outdated));
                }
                if checked.is_err() {
                    outcome = outcome.and(checked);
                    continue;
                }
                if has_unawaited_records(&data, store.term) {
                    lapse = true;
                    self.lapse(&name);
                }
                let records = data.records.unwrap_or_default();
                let mut end = Offset(data.high_watermark);
                if !records.is_empty() {
                    let name = name.clone();
                    let fetched = blocking(move || parse(name, &records)).await?;
                    end = fetched.end.next;
                    all.push(fetched);
                }
                set_member(&mut self.drained, name, end.0 >= data.high_watermark);
            }
        }
        if !all.is_empty() {
            self.store(all, lapse).await.map_err(unstored)?;
        }
        if !to_attach.is_empty() {
            source.attach(store.term, to_attach).await.map_err(Fault::Source)?;
        }
        Ok(outcome?)
    }

    /// Returns the logs that have caught up, and do not wait for the mirror yet.
    async fn note_confirmations(
        &mut self,
        logs: &[SourceLog],
        results: Vec<ConfirmResult>,
        asked_at: Timestamp,
    ) -> Result<Vec<PartitionId>, Fault> {
        let Shared { status, store, progress, .. } = self.shared;
        let (mut to_attach, mut lapse) = (Vec::new(), false);
        for (log, ConfirmResult { confirmation, high_watermark }) in logs.iter().zip(results) {
            let is_awaited = confirmation != Confirmation::NotAwaited;
            let lacks_some =
                confirmation == Confirmation::Behind && self.position(log).next < high_watermark;
            if confirmation == Confirmation::CaughtUp {
                progress.lock().caught_up.insert(log.name.clone());
            } else if !is_awaited || lacks_some {
                lapse = true;
                self.lapse(&log.name);
            }
            to_attach.extend((!is_awaited && self.drained.contains(&log.name)).then_some(log.id));
        }
        if lapse {
            self.store(Vec::new(), true).await.map_err(unstored)?;
        } else if status.synchronous_since(store.term).is_none() && progress.lock().is_complete() {
            let own = progress.clone();
            let since = store.catch_up(asked_at, move || own.lock().is_complete()).await;
            let since = since.map_err(unstored)?.filter(|_| progress.lock().is_complete());
            *status.synchronous.lock() = since.map(|since| (store.term, since));
        }
        Ok(to_attach)
    }

    fn lapse(&self, log: &TopicPartition) {
        self.shared.progress.lock().caught_up.remove(log);
        *self.shared.status.synchronous.lock() = None;
    }

    async fn store(&mut self, fetched: Vec<Fetched>, lapse: bool) -> Result<(), ApiError> {
        let names = Vec::from_iter(self.logs.iter().map(|log| log.name.clone()));
        let stored = self.shared.store.absorb(names.clone(), fetched, lapse).await?;
        let stored = names.into_iter().zip(stored);
        self.positions.extend(stored.filter_map(|(name, position)| Some((name, position?))));
        Ok(())
    }

    async fn begin_at_start(&mut self, name: TopicPartition) -> Result<(), ClientError> {
        let (cluster, names) = (&self.shared.source.cluster, std::slice::from_ref(&name));
        let next = cluster.list_offsets(names, OffsetSpec::Earliest).await.all()?[&name];
        self.positions.insert(name, Position { next, last_epoch: LeaderEpoch::NONE });
        Ok(())
    }

    fn position(&self, log: &SourceLog) -> Position {
        let start = Position { next: Offset(0), last_epoch: LeaderEpoch::NONE };
        self.positions.get(&log.name).copied().unwrap_or(start)
    }

    fn confirm(&self, logs: &[SourceLog]) -> ConfirmMirrorRequest {
        let confirmed = |log: &SourceLog| {
            let Position { next: end, last_epoch } = self.position(log);
            ConfirmedLog { id: log.id, end, last_epoch }
        };
        ConfirmMirrorRequest {
            cluster_id: self.shared.source.channel.identity.cluster_id.to_string(),
            term: self.shared.store.term,
            partitions: logs.iter().map(confirmed).collect(),
        }
    }

    fn fetch(&self, logs: &[SourceLog]) -> FetchRequest {
        let partition = |log: &SourceLog| {
            let Position { next, last_epoch } = self.position(log);
            FetchPartition::default()
                .with_partition(log.name.partition)
                .with_current_leader_epoch(log.epoch.0)
                .with_fetch_offset(next.0)
                .with_last_fetched_epoch(last_epoch.0)
                .with_partition_max_bytes(MAX_BYTES)
        };
        let topics = logs.chunk_by(|a, b| a.name.topic == b.name.topic).map(|run| {
            let topic = FetchTopic::default().with_topic(topic_name(&run[0].name.topic));
            topic.with_partitions(run.iter().map(partition).collect())
        });
        let progress = self.shared.progress.lock();
        let mut wait = self.shared.source.config.fetch.max_wait;
        if logs.iter().any(|log| !progress.caught_up.contains(&log.name)) {
            wait = wait.min(EAGER_WAIT);
        }
        FetchRequest::default()
            .with_unknown_tagged_field(SYNC_FETCH_TAG, Bytes::new())
            .with_max_wait_ms(wait.as_millis() as i32)
            .with_min_bytes(1)
            .with_max_bytes(MAX_BYTES)
            .with_topics(topics.collect())
    }
}

fn set_member<T: Ord>(set: &mut BTreeSet<T>, item: T, is_member: bool) {
    if is_member {
        set.insert(item)
    } else {
        set.remove(&item)
    };
}

fn parse(log: TopicPartition, records: &[u8]) -> Result<Fetched, ClientError> {
    let bad =
        |cause: String| ClientError::refused_with(&log, ResponseError::CorruptMessage, &cause);
    let (mut changes, mut end) = (Vec::new(), None);
    for batch in batches(records).take_while(|it| !matches!(it, Err(BatchError::Truncated))) {
        let batch = batch.map_err(|error| bad(error.to_string()))?;
        end = Some(Position { next: batch.next_offset(), last_epoch: batch.leader_epoch() });
        let Some(mut change) = change_in(&batch).map_err(|error| bad(error.to_string()))? else {
            continue;
        };
        if let ShardChange::Records(records, _) = &mut change {
            for record in records {
                if !is_needed(&log, record).map_err(|error| bad(error.to_string()))? {
                    record.value = None;
                }
            }
        }
        changes.push((batch.base_offset(), change));
    }
    let end = end.ok_or_else(|| bad("the reply holds no whole batch".into()))?;
    Ok(Fetched { log, changes, end })
}

/// A failover needs no group's members, and aborts every transaction that was not to commit.
fn is_needed(log: &TopicPartition, Record { key, value }: &Record) -> Result<bool, WireError> {
    if &*log.topic == OFFSETS_TOPIC {
        Ok(LoggedOffset::read(key, value.as_deref())?.is_some())
    } else {
        Ok(PreparedCommit::read(key, value.as_deref())?.is_some())
    }
}
