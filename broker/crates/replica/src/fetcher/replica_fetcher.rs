//! Copies from one leader the partitions that this broker follows there.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::Connection;
use ferry_cluster::{Peers, unreachable};
use ferry_env::{blocking, clock};
use ferry_log::{Log, LogError};
use ferry_metadata::config::keys;
use ferry_wire::batch::BatchHeader;
use ferry_wire::mirror::GAP_END_TAG;
use ferry_wire::{ApiError, LeaderEpoch, NodeId, Offset, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::fetch_request::{FetchPartition, ReplicaState};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{FetchRequest, FetchResponse, ListOffsetsRequest};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use super::session::ReplicaFetchSession;
use crate::manager::ReplicaManager;
use crate::partition::{Following, Partition};
use crate::replication::{Realignment, after_divergence, after_out_of_range, after_overlap};
use crate::throttles::ThrottleSide;

/// This is the newest version that needs nothing but the fields of a data partition.
const FETCH_VERSION: i16 = 17;
/// Most errors mean only that the leader has not seen the same metadata yet, so retries start soon.
const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const THROTTLED_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Followed {
    pub partition: Arc<Partition>,
    pub following: Following,
}

type TopicIdPartition = (Uuid, i32);

struct PartitionFetchState {
    followed: Followed,
    /// The partition is left out of fetches until then.
    resting_until: Option<Instant>,
    backoff: Duration,
    /// When it last got records, so that without a session the others come first.
    served_at: Instant,
    /// The leader has found its log to be a prefix of its own.
    is_matched: bool,
}

struct ReplicaFetcher {
    replicas: Arc<ReplicaManager>,
    peers: Peers,
    leader: NodeId,
    entries: HashMap<TopicIdPartition, PartitionFetchState>,
    connection: Option<Connection>,
    session: ReplicaFetchSession,
    max_backoff: Duration,
}

/// Returns when `assigned` is dropped.
pub(crate) async fn run(
    replicas: Arc<ReplicaManager>,
    peers: Peers,
    leader: NodeId,
    mut assigned: watch::Receiver<Vec<Followed>>,
) {
    let max_backoff = replicas.settings.get(keys::REPLICA_FETCH_BACKOFF_MS);
    let mut fetcher = ReplicaFetcher {
        replicas,
        peers,
        leader,
        entries: HashMap::new(),
        connection: None,
        session: ReplicaFetchSession::default(),
        max_backoff,
    };
    let (mut backoff, mut busy) = (FIRST_BACKOFF, false);
    while assigned.has_changed().is_ok() {
        fetcher.assign(&assigned.borrow_and_update());
        let (wanted, next_due) = fetcher.due();
        let known: HashMap<_, _> =
            fetcher.entries.iter().map(|(key, entry)| (*key, entry.followed.following)).collect();
        // An idle long poll is given up for a partition that is new or due, or it would delay a failover.
        let more_to_fetch = async {
            let has_new = |all: &Vec<Followed>| {
                all.iter().any(|one| known.get(&key_of(one)) != Some(&one.following))
            };
            tokio::select! {
                _ = assigned.wait_for(has_new) => {}
                () = sleep_until(next_due.unwrap_or_else(Instant::now)), if next_due.is_some() => {}
            }
        };
        let asked = Vec::from_iter(wanted.iter().map(|(id, it)| (*id, it.partition)));
        let (idle, has_any) = (!busy || wanted.is_empty(), !wanted.is_empty());
        let fetched = tokio::select! {
            fetched = fetcher.fetch(wanted, busy), if has_any => fetched,
            () = more_to_fetch, if idle => {
                fetcher.connection.take_if(|_| has_any);
                // The next fetch returns at once, so that constant changes cannot starve the others.
                busy = true;
                continue;
            }
        };
        match fetched {
            Ok(response) => {
                fetcher.note_matches(asked, &response).await;
                busy = fetcher.store(response).await;
                backoff = FIRST_BACKOFF;
            }
            Err(error) => {
                if backoff == FIRST_BACKOFF {
                    tracing::warn!(
                        "cannot fetch from broker {leader}, and will keep trying: {}",
                        error.message
                    );
                }
                fetcher.connection = None;
                busy = false;
                sleep(backoff).await;
                backoff = (backoff * 2).min(max_backoff.max(FIRST_BACKOFF * 2));
            }
        }
    }
}

fn key_of(followed: &Followed) -> TopicIdPartition {
    (followed.partition.topic_id().0, followed.partition.name().partition)
}

impl ReplicaFetcher {
    fn assign(&mut self, assigned: &[Followed]) {
        let mut before = std::mem::take(&mut self.entries);
        for followed in assigned {
            let same = |old: &PartitionFetchState| {
                old.followed.following == followed.following
                    && Arc::ptr_eq(&old.followed.partition, &followed.partition)
            };
            let fresh = || PartitionFetchState {
                followed: followed.clone(),
                resting_until: None,
                backoff: FIRST_BACKOFF,
                served_at: Instant::now(),
                is_matched: false,
            };
            self.entries.insert(
                key_of(followed),
                before.remove(&key_of(followed)).filter(same).unwrap_or_else(fresh),
            );
        }
    }

    /// Returns what to fetch now, and when the first of the others is due.
    fn due(&mut self) -> (Vec<(Uuid, FetchPartition)>, Option<Instant>) {
        let (replicas, now) = (&self.replicas, Instant::now());
        let (max_bytes, over_rate) = (
            replicas.settings.get(keys::REPLICA_FETCH_MAX_BYTES),
            replicas.throttles.is_exceeded(ThrottleSide::Follower),
        );
        for entry in self.entries.values_mut() {
            entry.resting_until.take_if(|until| *until <= now);
            if over_rate
                && replicas.throttles.applies(
                    ThrottleSide::Follower,
                    entry.followed.partition.name(),
                    replicas.identity.id,
                )
            {
                entry.resting_until.get_or_insert(now + THROTTLED_PAUSE);
            }
        }
        let mut awake: Vec<_> =
            self.entries.iter().filter(|(_, entry)| entry.resting_until.is_none()).collect();
        awake.sort_by_key(|(_, entry)| entry.served_at);
        let wanted = awake.into_iter().map(|((topic_id, index), entry)| {
            let reader = entry.followed.partition.reader();
            let partition = FetchPartition::default()
                .with_partition(*index)
                .with_current_leader_epoch(entry.followed.following.epoch.0)
                .with_fetch_offset(reader.offsets().end.0)
                .with_last_fetched_epoch(reader.latest_epoch().unwrap_or(LeaderEpoch::NONE).0)
                .with_log_start_offset(reader.offsets().start.0)
                .with_partition_max_bytes(max_bytes);
            (*topic_id, partition)
        });
        (wanted.collect(), self.entries.values().filter_map(|entry| entry.resting_until).min())
    }

    async fn connection(&mut self) -> Result<Connection, ApiError> {
        if let Some(connection) = &self.connection {
            return Ok(connection.clone());
        }
        let connection = self.peers.connect(self.leader).await?;
        Ok(self.connection.insert(connection).clone())
    }

    async fn fetch(
        &mut self,
        wanted: Vec<(Uuid, FetchPartition)>,
        busy: bool,
    ) -> Result<FetchResponse, ApiError> {
        let connection = self.connection().await?;
        let settings = &self.replicas.settings;
        let wait = settings.get(keys::REPLICA_FETCH_WAIT_MAX_MS);
        // While records flow, a poll is not given up, so it must be short.
        let wait = if busy { wait.min(FIRST_BACKOFF) } else { wait };
        let me = ReplicaState::default()
            .with_replica_id(self.replicas.identity.id.0.into())
            .with_replica_epoch(self.replicas.identity.broker_epoch());
        let request: FetchRequest = (self.session.request(wanted))
            .with_replica_state(me)
            .with_max_wait_ms(wait.as_millis() as i32)
            .with_min_bytes(settings.get(keys::REPLICA_FETCH_MIN_BYTES))
            .with_max_bytes(settings.get(keys::REPLICA_FETCH_RESPONSE_MAX_BYTES));
        let response =
            connection.send_waiting(&request, FETCH_VERSION, wait).await.map_err(unreachable)?;
        self.session.answered(&request, &response);
        match response.error_code.err() {
            None
            | Some(
                ResponseError::FetchSessionIdNotFound | ResponseError::InvalidFetchSessionEpoch,
            ) => Ok(response),
            Some(error) => Err(ApiError::new(error, format!("it answered {error}"))),
        }
    }

    /// Takes note of the logs in which the leader has found no divergence. It will send whatever
    /// they have lost from their end. In a session it says so by leaving a partition out.
    async fn note_matches(&mut self, mut asked: Vec<TopicIdPartition>, response: &FetchResponse) {
        asked.retain(|key| self.entries.get(key).is_some_and(|entry| !entry.is_matched));
        if asked.is_empty() || response.error_code != 0 {
            return;
        }
        let mut matching = HashSet::<_>::from_iter(asked);
        for topic in &response.responses {
            let differs =
                |it: &&PartitionData| it.error_code != 0 || it.diverging_epoch.end_offset >= 0;
            for data in topic.partitions.iter().filter(differs) {
                matching.remove(&(topic.topic_id, data.partition_index));
            }
        }
        for key in matching {
            let Some(entry) = self.entries.get_mut(&key) else { continue };
            let Followed { partition, following } = entry.followed.clone();
            partition.note_match(following);
            entry.is_matched = !partition.reader().is_end_in_doubt()
                || blocking(move || partition.follow(following, Log::trust_end))
                    .await
                    .is_some_and(|it| it.is_ok());
        }
    }

    /// Returns whether any records came.
    async fn store(&mut self, response: FetchResponse) -> bool {
        let (mut answers, mut any_records) = (Vec::new(), false);
        for topic in response.responses {
            for data in topic.partitions {
                let Some(entry) = self.entries.get_mut(&(topic.topic_id, data.partition_index))
                else {
                    continue;
                };
                let size = data.records.as_ref().map_or(0, |records| records.len());
                if size > 0 {
                    entry.served_at = Instant::now();
                    any_records = true;
                    let (throttles, me) = (&self.replicas.throttles, self.replicas.identity.id);
                    if throttles.applies(
                        ThrottleSide::Follower,
                        entry.followed.partition.name(),
                        me,
                    ) {
                        throttles.record(ThrottleSide::Follower, size);
                    }
                }
                answers.push((entry.followed.clone(), data));
            }
        }
        if answers.is_empty() {
            return false;
        }
        let replicas = self.replicas.clone();
        let outcomes = blocking(move || {
            let store = |(followed, data): (Followed, PartitionData)| {
                (store_one(&replicas, &followed, &data), followed)
            };
            answers.into_iter().map(store).collect::<Vec<_>>()
        });
        for (mut outcome, followed) in outcomes.await {
            if outcome.as_ref().is_err_and(|error| error.kind == ResponseError::OffsetOutOfRange) {
                outcome = self.get_into_range(followed.clone()).await;
            }
            self.note(&followed, outcome);
        }
        any_records
    }

    fn note(&mut self, followed: &Followed, outcome: Result<(), ApiError>) {
        let Some(entry) = self.entries.get_mut(&key_of(followed)) else { return };
        let Err(error) = outcome else {
            entry.backoff = FIRST_BACKOFF;
            return;
        };
        entry.resting_until = Some(Instant::now() + entry.backoff);
        let longer = (entry.backoff * 2).min(self.max_backoff);
        if entry.backoff < longer && longer == self.max_backoff {
            tracing::warn!(
                "cannot copy {} from broker {}, and will keep trying: {error}",
                followed.partition.name(),
                self.leader
            );
        }
        entry.backoff = longer;
    }

    async fn get_into_range(&mut self, followed: Followed) -> Result<(), ApiError> {
        let leader =
            self.list_offset(&followed, -2).await?..self.list_offset(&followed, -1).await?;
        let replicas = self.replicas.clone();
        blocking(move || {
            let realignment = after_out_of_range(leader, followed.partition.reader().offsets().end);
            let realignment = realignment.ok_or_else(|| {
                ApiError::new(ResponseError::OffsetOutOfRange, "its log does not match ours")
            })?;
            carry_out(&replicas, &followed, |_| realignment)
        })
        .await
    }

    async fn list_offset(
        &mut self,
        followed: &Followed,
        timestamp: i64,
    ) -> Result<Offset, ApiError> {
        let name = followed.partition.name();
        let partition = ListOffsetsPartition::default()
            .with_partition_index(name.partition)
            .with_current_leader_epoch(followed.following.epoch.0)
            .with_timestamp(timestamp);
        let topic = ListOffsetsTopic::default()
            .with_name(topic_name(&name.topic))
            .with_partitions(vec![partition]);
        let request = ListOffsetsRequest::default()
            .with_replica_id(self.replicas.identity.id.0.into())
            .with_topics(vec![topic]);
        let response = self.connection().await?.send(&request).await.map_err(unreachable)?;
        let answer = response.topics.first().and_then(|topic| topic.partitions.first());
        let offset = answer
            .filter(|answer| answer.error_code == 0)
            .and_then(|answer| Offset(answer.offset).known());
        offset.ok_or_else(|| {
            ApiError::new(ResponseError::OffsetNotAvailable, "it did not tell its offsets")
        })
    }
}

fn store_one(
    replicas: &ReplicaManager,
    followed: &Followed,
    data: &PartitionData,
) -> Result<(), ApiError> {
    if let Some(error) = data.error_code.err() {
        return Err(ApiError::new(error, "it refused the fetch"));
    }
    if let Some(leader_end) = Offset(data.diverging_epoch.end_offset).known() {
        return carry_out(replicas, followed, |log| {
            let own = log.end_of_epoch(LeaderEpoch(data.diverging_epoch.epoch));
            after_divergence(leader_end, own.map(|own| own.end_offset), log.offsets().end)
        });
    }
    let (records, own_end) =
        (data.records.as_deref().unwrap_or_default(), followed.partition.reader().offsets().end);
    if let Ok(first) = BatchHeader::parse(records)
        && let Some(realignment) =
            after_overlap(first.base_offset(), Offset(data.log_start_offset), own_end)
    {
        carry_out(replicas, followed, |_| realignment)?;
    }
    let stored = followed.partition.follow(followed.following, |log| -> Result<(), LogError> {
        log.append_as_follower(records, clock::wall())?;
        let gap_end = data.unknown_tagged_fields.get(&(GAP_END_TAG as i32));
        if let Some(end) = gap_end.and_then(|bytes| bytes.first_chunk()) {
            log.skip_to(Offset(i64::from_be_bytes(*end)))?;
        }
        log.set_high_watermark(Offset(data.high_watermark));
        log.advance_log_start(Offset(data.log_start_offset).min(log.offsets().high_watermark))
    });
    stored.unwrap_or(Ok(()))?;
    if followed.following.mirrored {
        replicas.write_behind.wrote(&followed.partition, records.len());
    }
    Ok(())
}

fn carry_out(
    replicas: &ReplicaManager,
    followed: &Followed,
    decide: impl FnOnce(&Log) -> Realignment,
) -> Result<(), ApiError> {
    let went_back = followed.partition.follow(followed.following, |log| {
        let (before, realignment) = (log.offsets(), decide(log));
        // After an unclean election these may be the last copy. A mirror's leader keeps its own.
        if let Realignment::TruncateTo(offset) = realignment
            && offset < before.high_watermark
            && !followed.following.mirrored
            && let Some(path) = log.save_from(offset)?
        {
            let partition = followed.partition.name();
            tracing::error!(%partition, "the leader lacks committed records; they are kept in {}", path.display());
        }
        match realignment {
            Realignment::TruncateTo(offset) => log.truncate_to(offset),
            Realignment::RestartAt(offset) => log.restart_at(offset),
        }?;
        if log.offsets().end != before.end {
            let (partition, lost_committed) = (followed.partition.name(), log.offsets().end < before.high_watermark);
            tracing::info!(%partition, end = before.end.0, lost_committed, "matching the leader's log: {realignment:?}");
        }
        Ok::<_, LogError>(log.offsets().start < before.start || log.offsets().end < before.high_watermark)
    });
    // After a crash, a stale checkpoint would hide the records that come next, or pass for a loss.
    if went_back.transpose()? == Some(true) {
        replicas.checkpoint_log_starts([&*followed.partition])?;
    }
    Ok(())
}
