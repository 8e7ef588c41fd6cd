//! Copies from one leader the partitions that this broker follows there.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::Connection;
use ferry_log::{Log, LogError};
use ferry_replication::{Repair, repair_divergence, repair_out_of_range, repair_overlap};
use ferry_wire::batch::BatchHeader;
use ferry_wire::mirror::GAP_END_TAG;
use ferry_wire::{ApiError, LeaderEpoch, NodeId, Now, Offset, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::fetch_request::{FetchPartition, ReplicaState};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{FetchRequest, FetchResponse, ListOffsetsRequest};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use super::Side;
use super::session::Session;
use crate::node::{Node, blocking};
use crate::peers::unreachable;
use crate::replicas::{Following, Partition};

/// The newest that needs nothing but the fields of a data partition.
const FETCH_VERSION: i16 = 17;
/// Most errors mean only that the leader has not seen the same metadata yet, so retries start soon.
const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const THROTTLED_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct Followed {
    pub partition: Arc<Partition>,
    pub following: Following,
}

type Key = (Uuid, i32);

struct Entry {
    followed: Followed,
    /// Left out of fetches until then.
    resting_until: Option<Instant>,
    backoff: Duration,
    /// When it last got records, so that without a session the others come first.
    served_at: Instant,
    /// The leader has found its log to be a prefix of its own.
    is_matched: bool,
}

struct Fetcher {
    node: Arc<Node>,
    leader: NodeId,
    entries: HashMap<Key, Entry>,
    connection: Option<Connection>,
    session: Session,
    max_backoff: Duration,
}

/// Returns when `assigned` is dropped.
pub(super) async fn run(
    node: Arc<Node>,
    leader: NodeId,
    mut assigned: watch::Receiver<Vec<Followed>>,
) {
    let max_backoff = node.config.settings().millis("replica.fetch.backoff.ms");
    let mut fetcher = Fetcher {
        node,
        leader,
        entries: HashMap::new(),
        connection: None,
        session: Session::default(),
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
                (busy, backoff) = (fetcher.store(response).await, FIRST_BACKOFF);
            }
            Err(error) => {
                if backoff == FIRST_BACKOFF {
                    tracing::warn!(
                        "cannot fetch from broker {leader}, and will keep trying: {}",
                        error.message
                    );
                }
                (fetcher.connection, busy) = (None, false);
                sleep(backoff).await;
                backoff = (backoff * 2).min(max_backoff.max(FIRST_BACKOFF * 2));
            }
        }
    }
}

fn key_of(followed: &Followed) -> Key {
    (followed.partition.topic_id().0, followed.partition.name().partition)
}

impl Fetcher {
    fn assign(&mut self, assigned: &[Followed]) {
        let mut before = std::mem::take(&mut self.entries);
        for followed in assigned {
            let same = |old: &Entry| {
                old.followed.following == followed.following
                    && Arc::ptr_eq(&old.followed.partition, &followed.partition)
            };
            let fresh = || Entry {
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

    /// What to fetch now, and when the first of the others is due.
    fn due(&mut self) -> (Vec<(Uuid, FetchPartition)>, Option<Instant>) {
        let (node, now) = (&self.node, Instant::now());
        let (max_bytes, over_rate) = (
            node.config.settings().get("replica.fetch.max.bytes"),
            !node.replication.throttles.allow(Side::Follower),
        );
        for entry in self.entries.values_mut() {
            entry.resting_until.take_if(|until| *until <= now);
            if over_rate
                && node
                    .throttled_rate(Side::Follower, entry.followed.partition.name(), node.id())
                    .is_some()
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
        let connection = self.node.connect(&self.node.address_of(self.leader)?).await?;
        Ok(self.connection.insert(connection).clone())
    }

    async fn fetch(
        &mut self,
        wanted: Vec<(Uuid, FetchPartition)>,
        busy: bool,
    ) -> Result<FetchResponse, ApiError> {
        let connection = self.connection().await?;
        let settings = self.node.config.settings();
        let wait = settings.millis("replica.fetch.wait.max.ms");
        // While records flow, a poll is not given up, so it must be short.
        let wait = if busy { wait.min(FIRST_BACKOFF) } else { wait };
        let me = ReplicaState::default()
            .with_replica_id(self.node.id().0.into())
            .with_replica_epoch(self.node.broker_epoch());
        let request: FetchRequest = (self.session.request(wanted))
            .with_replica_state(me)
            .with_max_wait_ms(wait.as_millis() as i32)
            .with_min_bytes(settings.get("replica.fetch.min.bytes"))
            .with_max_bytes(settings.get("replica.fetch.response.max.bytes"));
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
    async fn note_matches(&mut self, mut asked: Vec<Key>, response: &FetchResponse) {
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
                    (entry.served_at, any_records) = (Instant::now(), true);
                    if let Some(rate) = self.node.throttled_rate(
                        Side::Follower,
                        entry.followed.partition.name(),
                        self.node.id(),
                    ) {
                        self.node.replication.throttles.record(Side::Follower, size, rate);
                    }
                }
                answers.push((entry.followed.clone(), data));
            }
        }
        if answers.is_empty() {
            return false;
        }
        let node = self.node.clone();
        let outcomes = blocking(move || {
            let store = |(followed, data): (Followed, PartitionData)| {
                (store_one(&node, &followed, &data), followed)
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
        let node = self.node.clone();
        blocking(move || {
            let repair = repair_out_of_range(leader, followed.partition.reader().offsets().end);
            let repair = repair.ok_or_else(|| {
                ApiError::new(ResponseError::OffsetOutOfRange, "its log does not match ours")
            })?;
            carry_out(&node, &followed, |_| repair)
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
            .with_replica_id(self.node.id().0.into())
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

fn store_one(node: &Node, followed: &Followed, data: &PartitionData) -> Result<(), ApiError> {
    if let Some(error) = data.error_code.err() {
        return Err(ApiError::new(error, "it refused the fetch"));
    }
    if let Some(leader_end) = Offset(data.diverging_epoch.end_offset).known() {
        return carry_out(node, followed, |log| {
            let own = log.end_of_epoch(LeaderEpoch(data.diverging_epoch.epoch));
            repair_divergence(leader_end, own.map(|own| own.end_offset), log.offsets().end)
        });
    }
    let (records, own_end) =
        (data.records.as_deref().unwrap_or_default(), followed.partition.reader().offsets().end);
    if let Ok(first) = BatchHeader::parse(records)
        && let Some(repair) =
            repair_overlap(first.base_offset(), Offset(data.log_start_offset), own_end)
    {
        carry_out(node, followed, |_| repair)?;
    }
    let stored = followed.partition.follow(followed.following, |log| -> Result<(), LogError> {
        log.append_as_follower(records, Now::read().wall)?;
        let gap_end = data.unknown_tagged_fields.get(&(GAP_END_TAG as i32));
        if let Some(end) = gap_end.and_then(|bytes| bytes.first_chunk()) {
            log.skip_to(Offset(i64::from_be_bytes(*end)))?;
        }
        log.set_high_watermark(Offset(data.high_watermark));
        log.advance_log_start(Offset(data.log_start_offset).min(log.offsets().high_watermark))
    });
    stored.unwrap_or(Ok(()))?;
    if followed.following.mirrored {
        node.replicas.write_behind.wrote(&followed.partition, records.len());
    }
    Ok(())
}

fn carry_out(
    node: &Node,
    followed: &Followed,
    decide: impl FnOnce(&Log) -> Repair,
) -> Result<(), ApiError> {
    let went_back = followed.partition.follow(followed.following, |log| {
        let (before, repair) = (log.offsets(), decide(log));
        // After an unclean election these may be the last copy. A mirror's leader keeps its own.
        if let Repair::TruncateTo(offset) = repair
            && offset < before.high_watermark
            && !followed.following.mirrored
            && let Some(path) = log.save_from(offset)?
        {
            let partition = followed.partition.name();
            tracing::error!(%partition, "the leader lacks committed records; they are kept in {}", path.display());
        }
        match repair {
            Repair::TruncateTo(offset) => log.truncate_to(offset),
            Repair::RestartAt(offset) => log.restart_at(offset),
        }?;
        if log.offsets().end != before.end {
            let (partition, lost_committed) = (followed.partition.name(), log.offsets().end < before.high_watermark);
            tracing::info!(%partition, end = before.end.0, lost_committed, "matching the leader's log: {repair:?}");
        }
        Ok::<_, LogError>(log.offsets().start < before.start || log.offsets().end < before.high_watermark)
    });
    // After a crash, a stale checkpoint would hide the records that come next, or pass for a loss.
    if went_back.transpose()? == Some(true) {
        node.replicas.checkpoint_log_starts([&*followed.partition])?;
    }
    Ok(())
}
