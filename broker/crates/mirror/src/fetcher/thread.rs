//! Copies some partitions from one broker of a source: whole batches, from the socket to the log.
//!
//! One reply is written while the next is fetched, so a fetcher holds at most two. Each takes its
//! room from the broker's budget before it is asked for.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{ClientError, Connection, EmptyReply, OffsetSpec};
use ferry_cluster::fetch_session::is_incremental;
use ferry_env::thread::DedicatedThread;
use ferry_replica::ReplicaManager;
use ferry_wire::batch::BatchHeader;
use ferry_wire::synchronous::SYNC_FETCH_TAG;
use ferry_wire::{Offset, TopicPartition, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_response::PartitionData;
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};
use tokio::time::Instant;

use super::append::{PartitionCopy, Receipt};
use super::leaders::is_outdated;
use super::messages;
use super::messages::{
    Answers, FIRST_VERSION_BY_ID, FIRST_VERSION_WITH_DIVERGENCE, FIRST_VERSION_WITH_READ_REPLICA,
};
use super::ranges::Ranges;
use super::read_replica::ReadFrom;
use super::reply::{ReplyContext, advance, checked};
use super::request_size::{FetchStats, FetcherPlan, RequestSize};
use super::session::MirrorFetchSession;
use super::state::{FetchQueue, MirrorFetchState};
use super::validation::Advance;
use crate::protocol::failure::Halt;
use crate::source::limits::MirrorThrottle;
use crate::source::{SourceCluster, Survey};

/// A partition that was let go comes back within moments. For that long, polls are kept short, so
/// that it need not wait behind one while the source trims it again.
const EAGER_TIME: Duration = Duration::from_secs(1);
const EAGER_WAIT: Duration = Duration::from_millis(25);
/// The broker has just answered a fetch, and its other partitions wait meanwhile.
const BOUNDS_TIMEOUT: Duration = Duration::from_secs(5);
/// This is well within the time for which a source offset is believed.
const CONFIRM_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct FetcherSetup {
    pub replicas: Arc<ReplicaManager>,
    pub source: Arc<SourceCluster>,
    pub manager: FetchQueue,
    pub leaders: watch::Receiver<Arc<Survey>>,
    pub address: String,
    pub names_rack: bool,
    pub plan: FetcherPlan,
}

pub(crate) struct MirrorFetcher {
    replicas: Arc<ReplicaManager>,
    source: Arc<SourceCluster>,
    /// Partitions that this broker of the source refuses go back there.
    manager: FetchQueue,
    address: String,
    names_rack: bool,
    plan: FetcherPlan,
    thread: DedicatedThread,
    connection: Option<Connection>,
    /// The newest version of Fetch to use with this broker.
    newest_version: i16,
    leaders: watch::Receiver<Arc<Survey>>,
    /// The partitions, in the order of the next request. The source fills a reply from the front,
    /// so a partition that was served goes to the back.
    states: Vec<MirrorFetchState>,
    request_size: RequestSize,
    ranges: Ranges,
    /// The bytes of the last reply that counted toward the throttle.
    throttled_bytes: usize,
    session: MirrorFetchSession,
    confirmed_at: Instant,
    eager_until: Instant,
    /// The last reply. It is written once the next request is on its way, or before any other wait.
    unwritten: Option<Unwritten>,
}

/// What a reply has brought.
struct Unwritten {
    advances: Vec<(Arc<PartitionCopy>, Advance)>,
    receipt: Receipt,
    _room: OwnedSemaphorePermit,
}

impl Unwritten {
    /// Appends the reply to the logs. It blocks the thread.
    fn write(self, replicas: &ReplicaManager) {
        for (copy, advance) in self.advances {
            let bytes = advance.write.batches.len();
            copy.apply(advance, self.receipt);
            replicas.write_behind.wrote(&copy.leader.partition, bytes);
        }
    }
}

impl MirrorFetcher {
    pub async fn run(
        FetcherSetup { replicas, source, manager, mut leaders, address, names_rack, plan }: FetcherSetup,
        thread: DedicatedThread,
        mut inbox: mpsc::UnboundedReceiver<Vec<MirrorFetchState>>,
    ) {
        leaders.mark_unchanged();
        let mut fetcher = Self {
            request_size: RequestSize::new(source.config.fetch.response_max_bytes, plan),
            ranges: Ranges::new(plan.round_trip),
            newest_version: i16::MAX,
            leaders,
            replicas,
            manager,
            source,
            address,
            names_rack,
            plan,
            thread,
            connection: None,
            states: Vec::new(),
            throttled_bytes: 0,
            session: MirrorFetchSession::default(),
            confirmed_at: Instant::now(),
            eager_until: Instant::now(),
            unwritten: None,
        };
        loop {
            while let Ok(states) = inbox.try_recv() {
                fetcher.states.extend(states);
            }
            fetcher.states.retain(|state| state.copy.is_open());
            fetcher.follow_leaders();
            if fetcher.states.is_empty() {
                fetcher.write();
                fetcher.connection = None;
                fetcher.ranges.close();
                fetcher.source.release_reply_buffers();
                match inbox.recv().await {
                    Some(states) => {
                        fetcher.states = states;
                        // The manager has just seen newer metadata.
                        fetcher.leaders.mark_unchanged();
                    }
                    None => return,
                }
            } else if let Err(error) = fetcher.fetch().await {
                fetcher.connection = None;
                let all = fetcher.states.drain(..).map(|each| (each, error.clone())).collect();
                fetcher.give_back(all);
            }
        }
    }

    /// Gives back the partitions that this broker no longer leads, though it may not know.
    fn follow_leaders(&mut self) {
        if !self.leaders.has_changed().unwrap_or(false) {
            return;
        }
        let survey = self.leaders.borrow_and_update().clone();
        let moved = self.states.extract_if(.., |it| is_outdated(it, &self.address, &survey));
        let with_cause = |each: MirrorFetchState| {
            let cause = ClientError::refused(&each.copy.name, ResponseError::NotLeaderOrFollower);
            (each, cause)
        };
        let moved = moved.map(with_cause).collect();
        self.give_back(moved);
    }

    async fn fetch(&mut self) -> Result<(), ClientError> {
        let Some(connection) = self.connect().await? else { return Ok(()) };
        let newest = if self.states.iter().all(|state| state.fetch_by_id) {
            i16::MAX
        } else {
            FIRST_VERSION_BY_ID - 1
        };
        let version = connection.version_up_to::<FetchRequest>(newest.min(self.newest_version))?;
        if version < FIRST_VERSION_WITH_DIVERGENCE {
            self.check_epochs().await;
        }
        let throttle = self.source.throttle(self.plan.fetchers);
        let is_throttled = |each: &MirrorFetchState| {
            throttle.as_ref().is_some_and(|it| it.applies_to(&each.copy.name))
        };
        let in_debt = throttle.as_ref().is_some_and(|throttle| !throttle.delay.is_zero());
        let mut held: Vec<_> = (self.states)
            .extract_if(.., |it| {
                it.lead.is_too_long(&it.copy.leader) || (in_debt && is_throttled(it))
            })
            .collect();
        held.iter_mut().for_each(|each| each.caught_up_at = None);
        let fetched = if self.states.is_empty() {
            self.write();
            tokio::time::sleep(EAGER_WAIT).await;
            Ok(())
        } else {
            self.exchange(&connection, version, throttle.as_ref(), !held.is_empty()).await
        };
        self.states.splice(..0, held);
        fetched
    }

    async fn exchange(
        &mut self,
        connection: &Connection,
        version: i16,
        throttle: Option<&MirrorThrottle>,
        eager: bool,
    ) -> Result<(), ClientError> {
        let (limits, size) = (self.source.limits.clone(), self.request_size.bytes());
        let room = match limits.try_reserve(size) {
            Some(room) => room,
            None => {
                self.write();
                limits.reserve(size).await
            }
        };
        let (asked_at, wait) = (Instant::now(), self.source.config.fetch.max_wait);
        // A partition's lag is unknown until it has had a reply, so that must not be held back.
        // But before Kafka 3.8, a read from a remote store gets only as long as the fetch waits.
        let is_new = |each: &MirrorFetchState| each.cursor.is_unchecked() && !each.is_withheld;
        let eager = eager || asked_at < self.eager_until || self.states.iter().any(is_new);
        let all_throttled =
            |it: &&MirrorThrottle| self.states.iter().all(|each| it.applies_to(&each.copy.name));
        let portion = throttle.filter(all_throttled).map_or(i32::MAX, |throttle| throttle.portion);
        let mut request = (self.request(version, asked_at, throttle))
            .with_max_wait_ms(if eager { wait.min(EAGER_WAIT) } else { wait }.as_millis() as i32)
            .with_max_bytes(portion.min(room.num_permits() as i32));
        // The throttle is paid ahead, or all fetchers would set off at once whenever the debt is
        // cleared.
        let _deposit = limits.deposit(throttle.map_or(0, |_| self.throttled_bytes));
        let backlog =
            self.states[0].backlog.filter(|_| throttle.is_none() && !is_incremental(&request));
        let further = self.ranges.split(&self.source, &mut request, backlog);
        let own = async {
            let response = connection.send_waiting(&request, version, wait).await;
            response.map(|response| (response, asked_at.elapsed()))
        };
        let further =
            self.ranges.fetch((&self.source, &self.thread, &self.address), &further, version);
        let unwritten = self.unwritten.take();
        let write_meanwhile = async {
            // This lets the connections' tasks send the requests.
            tokio::task::yield_now().await;
            unwritten.into_iter().for_each(|it| it.write(&self.replicas));
        };
        let (response, further, ()) = tokio::join!(own, further, write_meanwhile);
        let (mut response, time) = response?;
        self.ranges.join((&request, &mut response), time, further);
        if !self.session.answered(&request, &response) {
            return Ok(());
        }
        ClientError::check(&self.address, response.error_code, None)?;
        // A quota's answer is empty, and the connection waits the throttle out.
        if response.throttle_time_ms > 0 && response.responses.is_empty() {
            self.request_size.refused_by_quota();
        } else {
            let answers = Answers::new(&request, response, version);
            let has_delete_horizons = version >= FIRST_VERSION_BY_ID;
            let receipt = Receipt { asked_at, due: asked_at + wait, has_delete_horizons };
            self.absorb(connection, answers, receipt, room, throttle).await;
        }
        Ok(())
    }

    /// Does for an old source what a fetch does by itself for a newer one. Kafka 2.1 answers only
    /// those who may act as brokers, so a refusal is no failure: the last batch is still compared.
    async fn check_epochs(&mut self) {
        let mut asked = BTreeMap::new();
        for each in &mut self.states {
            if !std::mem::replace(&mut each.epochs_checked, true) {
                asked.extend(each.cursor.last_epoch().map(|epoch| (each.copy.name.clone(), epoch)));
            }
        }
        if asked.is_empty() {
            return;
        }
        self.write();
        let cluster = self.source.cluster.with_timeout(BOUNDS_TIMEOUT);
        let ends = HashMap::<_, _>::from_iter(cluster.offsets_for_leader_epochs(&asked).await);
        let passing = |each: &MirrorFetchState| {
            ends.get(&each.copy.name)?.as_ref().err().filter(|it| it.is_retriable()).cloned()
        };
        let unanswered = self.states.extract_if(.., |each| passing(each).is_some());
        let unanswered =
            unanswered.filter_map(|each| passing(&each).map(|it| (each, it))).collect();
        self.give_back(unanswered);
        self.states.retain(|MirrorFetchState { copy, cursor, .. }| {
            let Some(Ok(Some(end))) = ends.get(&copy.name) else { return true };
            cursor.check_epoch_end(end.epoch, end.end_offset).map_err(|it| copy.halt(it)).is_ok()
        });
    }

    /// Returns `None` if the address now belongs to another cluster, which ends every copy.
    async fn connect(&mut self) -> Result<Option<Connection>, ClientError> {
        if self.connection.is_none() {
            match self.source.connect_to_fetch(&self.thread, &self.address).await? {
                Ok(connection) => self.connection = Some(connection),
                Err(failure) => {
                    let halt = Halt::Failed(failure);
                    self.states.drain(..).for_each(|state| state.copy.halt(halt.clone()));
                }
            }
        }
        Ok(self.connection.clone())
    }

    fn request(
        &mut self,
        version: i16,
        now: Instant,
        throttle: Option<&MirrorThrottle>,
    ) -> FetchRequest {
        let config = &self.source.config.fetch;
        let offset =
            |each: &mut MirrorFetchState| each.cursor.fetch_offset(now.into_std(), config.max_wait);
        let offsets: Vec<_> = self.states.iter_mut().map(offset).collect();
        let is_caught_up =
            |each: &MirrorFetchState| each.caught_up_at.is_some() && !each.cursor.is_unchecked();
        // A throttle changes what each partition asks for.
        let steady = throttle.is_none() && self.states.iter().all(is_caught_up);
        let mut request = self.session.request(self.states.len(), steady);
        if self.source.config.is_sync && version >= FIRST_VERSION_WITH_DIVERGENCE {
            request.unknown_tagged_fields.insert(SYNC_FETCH_TAG, Default::default());
        }
        if self.names_rack && version >= FIRST_VERSION_WITH_READ_REPLICA {
            request.rack_id = text(self.source.config.client_rack().unwrap_or_default());
        }
        let is_listed = |each: &mut MirrorFetchState| {
            std::mem::take(&mut each.was_answered) || !is_incremental(&request)
        };
        let mut wanted = Vec::new();
        for (state, offset) in self.states.iter_mut().zip(offsets) {
            wanted.extend(is_listed(state).then_some((&*state, offset)));
        }
        let max_bytes = |name: &_| {
            let throttle = throttle.filter(|it| it.applies_to(name));
            config
                .partition_max_bytes
                .min(throttle.map_or(i32::MAX, MirrorThrottle::portion_of_one))
        };
        request
            .with_min_bytes(config.min_bytes)
            .with_topics(messages::topics(&wanted, version, max_bytes))
    }

    /// Renews, now and then, what is known of the partitions that a session's reply left out.
    fn confirm_unchanged(&mut self) -> Vec<(Arc<PartitionCopy>, Advance)> {
        if self.states.is_empty() || self.confirmed_at.elapsed() < CONFIRM_INTERVAL {
            return Vec::new();
        }
        self.confirmed_at = Instant::now();
        let confirm = |each: &MirrorFetchState| {
            (each.copy.clone(), Advance { source_end: each.caught_up_at, ..Advance::default() })
        };
        self.states.iter().map(confirm).collect()
    }

    async fn absorb(
        &mut self,
        connection: &Connection,
        mut answers: Answers,
        receipt: Receipt,
        room: OwnedSemaphorePermit,
        throttle: Option<&MirrorThrottle>,
    ) {
        let is_answered = |each: &mut MirrorFetchState| answers.covers(each);
        let answered: Vec<_> = self.states.extract_if(.., is_answered).collect();
        let (mut advances, mut served) = (self.confirm_unchanged(), Vec::new());
        let (mut out_of_range, mut refused, mut replies) = (Vec::new(), Vec::new(), Vec::new());
        let mut stats = FetchStats { partitions: answered.len(), ..FetchStats::default() };
        self.throttled_bytes = 0;
        let mut rerouted = Vec::new();
        for mut state in answered {
            state.caught_up_at = None;
            state.was_answered = true;
            let mut data = answers.take(&state);
            if let Some((from, data)) = state.read_from.as_mut().zip(data.as_mut())
                && !from.admit(data)
            {
                if *from == ReadFrom::Leader {
                    let (partition, end) =
                        (&state.copy.name, state.copy.leader.reader().offsets().end);
                    tracing::info!(%partition, end = end.0, "the rest comes from the source's leader");
                }
                stats.bytes += record_bytes(data);
                rerouted.push(state);
                continue;
            }
            match checked(&state.copy, data) {
                // A replica may lag, so the leader is asked in a version that leaves it no choice.
                Ok(data) if data.preferred_read_replica.0 >= 0 => {
                    self.newest_version = FIRST_VERSION_WITH_READ_REPLICA - 1;
                    self.states.push(state);
                }
                Ok(data) => {
                    let first_in_line = stats.bytes == 0 && answers.is_filled_in_order;
                    stats.bytes += record_bytes(&data);
                    replies.push((state, data, first_in_line));
                }
                Err(error) if error.kind() == Some(ResponseError::OffsetOutOfRange) => {
                    out_of_range.push(state);
                }
                Err(error) => refused.push((state, error)),
            }
        }
        let gaps = self.prove_gaps(connection, &replies).await;
        for (mut state, data, first_in_line) in replies {
            let size = record_bytes(&data);
            if size > 0 && throttle.is_some_and(|it| it.applies_to(&state.copy.name)) {
                self.source.limits.spend(size);
                self.throttled_bytes += size;
            }
            state.lead.add(size);
            if size > 0 {
                state.backlog = self.ranges.backlog_after(&data);
            }
            if let Some(Ok(first)) = data.records.as_deref().map(BatchHeader::parse) {
                stats.largest_batch = stats.largest_batch.max(first.size());
            }
            let context = ReplyContext { first_in_line, is_gap: gaps.contains(&state.copy.name) };
            let advance = advance(&self.source, &mut state, data, context).await;
            let advance =
                advance.unwrap_or_else(|halt| Advance { halt: Some(halt), ..Advance::default() });
            state.troubled_since = None;
            let halts = advance.halt.is_some();
            advances.push((state.copy.clone(), advance));
            if halts {
                self.eager_until = Instant::now() + EAGER_TIME;
            } else if size == 0 {
                self.states.push(state);
            } else {
                served.push(state);
            }
        }
        self.states.append(&mut served);
        let withheld = self.states.iter().position(|each| each.is_withheld);
        let withheld = withheld.filter(|_| stats.bytes == 0);
        if let Some(first) = withheld {
            // Kafka reads from its remote store only for the first partition that needs it.
            self.states[first..].rotate_left(1);
        }
        self.request_size.received(stats);
        if stats.bytes == 0 {
            self.source.release_reply_buffers();
        }
        let has_records = advances.iter().any(|(_, advance)| !advance.write.is_empty());
        self.unwritten = Some(Unwritten { advances, receipt, _room: room });
        if !has_records || !out_of_range.is_empty() {
            self.write();
        }
        self.look_up_bounds(out_of_range, &mut refused).await;
        self.give_back(refused);
        if !rerouted.is_empty() {
            self.write();
            // The queue closes only when the source is retired.
            let _ = self.manager.send(rerouted);
        }
        if withheld.is_some() {
            // Such a reply may come at once, again and again.
            tokio::time::sleep_until(receipt.asked_at + EAGER_WAIT).await;
        }
    }

    /// Returns which of the partitions that had their turn and got no records truly have none to
    /// get.
    async fn prove_gaps(
        &self,
        connection: &Connection,
        replies: &[(MirrorFetchState, PartitionData, bool)],
    ) -> BTreeSet<TopicPartition> {
        let mut empty = BTreeMap::new();
        for (MirrorFetchState { copy, cursor, .. }, data, first_in_line) in replies {
            let offsets = cursor.unread(Offset(data.high_watermark));
            if *first_in_line && record_bytes(data) == 0 && !offsets.is_empty() {
                let newest = cursor.newest_timestamp();
                empty.insert(copy.name.clone(), EmptyReply { offsets, newest });
            }
        }
        if empty.is_empty() {
            return BTreeSet::new();
        }
        // Without an answer nothing is proven. The next fetch shows whether the connection is lost.
        let cluster = self.source.cluster.with_timeout(BOUNDS_TIMEOUT);
        Box::pin(cluster.prove_gaps(connection, empty)).await.unwrap_or_default()
    }

    fn write(&mut self) {
        self.unwritten.take().into_iter().for_each(|it| it.write(&self.replicas));
    }

    async fn look_up_bounds(
        &mut self,
        states: Vec<MirrorFetchState>,
        refused: &mut Vec<(MirrorFetchState, ClientError)>,
    ) {
        if states.is_empty() {
            return;
        }
        let names: Vec<_> = states.iter().map(|each| each.copy.name.clone()).collect();
        let cluster = self.source.cluster.with_timeout(BOUNDS_TIMEOUT);
        let starts =
            HashMap::<_, _>::from_iter(cluster.list_offsets(&names, OffsetSpec::Earliest).await);
        let ends =
            HashMap::<_, _>::from_iter(cluster.list_offsets(&names, OffsetSpec::Latest).await);
        for (mut state, name) in states.into_iter().zip(&names) {
            state.copy.lose_sight_of_source();
            match (&starts[name], &ends[name]) {
                (Ok(start), Ok(end)) => match state.cursor.out_of_range(*start, *end) {
                    Ok(()) => self.states.push(state),
                    Err(halt) => state.copy.halt(halt),
                },
                (Err(error), _) | (_, Err(error)) => refused.push((state, error.clone())),
            }
        }
        self.eager_until = Instant::now() + EAGER_TIME;
    }

    /// Returns partitions to the manager, once nothing is left to write for them.
    fn give_back(&mut self, refused: Vec<(MirrorFetchState, ClientError)>) {
        if !refused.is_empty() {
            self.write();
            let backoff = self.source.config.fetch.backoff;
            let again =
                refused.into_iter().filter_map(|(each, cause)| each.troubled(&cause, backoff));
            // The queue closes only when the source is retired.
            let _ = self.manager.send(again.collect());
        }
    }
}

fn record_bytes(data: &PartitionData) -> usize {
    data.records.as_ref().map_or(0, |records| records.len())
}
