//! Finds each partition's leader on the source, and hands the partition to a fetcher of that leader.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{ClientError, Metadata};
use ferry_env::Lifetime;
use ferry_env::thread::DedicatedThread;
use ferry_metadata::config::keys;
use ferry_replica::ReplicaManager;
use ferry_wire::LeaderEpoch;
use ferry_wire::mirror::FailureKind;
use ferry_wire::synchronous::PartitionId;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kafka_protocol::ResponseError;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::confirmer::{Assignment, Confirmer};
use super::leaders;
use super::read_replica::ReadFrom;
use super::request_size::FetcherPlan;
use super::state::{FetchQueue, MirrorFetchState, SourceLeader};
use super::thread::{FetcherSetup, MirrorFetcher};
use crate::protocol::failure::{Halt, cannot_follow};
use crate::source::{SourceCluster, Survey, check_topic_id, unavailable};

/// A broker can miss a topic while it starts. One that stays missing for this long was deleted.
const MISSING_MEANS_DELETED: Duration = Duration::from_secs(3);

/// A broker's address, the fetcher's number, and whether it names the mirror's rack.
type FetcherKey = (String, i32, bool);

pub(crate) struct MirrorFetcherManager {
    replicas: Arc<ReplicaManager>,
    source: Arc<SourceCluster>,
    /// The fetchers give partitions back through this.
    queue: FetchQueue,
    /// The latest word of the source's brokers on the partitions that are fetched here.
    leaders: watch::Receiver<Arc<Survey>>,
    waiting: Vec<MirrorFetchState>,
    fetchers: HashMap<FetcherKey, FetchQueue>,
    /// With `mode=sync`, the confirmers, by the leader's address.
    confirmers: HashMap<String, mpsc::UnboundedSender<Assignment>>,
    /// How many partitions each leader's fetchers have been given. They take turns.
    turns: HashMap<String, i32>,
    /// The round trip to the source, once it has been measured.
    round_trip: Option<Duration>,
    /// The fetchers' tasks. Dropping the manager ends them.
    tasks: FuturesUnordered<AbortOnDropHandle<()>>,
}

impl MirrorFetcherManager {
    /// Returns the queue for the partitions to fetch. It closes when the source is retired.
    pub fn start(
        source: &Arc<SourceCluster>,
        replicas: &Arc<ReplicaManager>,
        lifetime: &Arc<Lifetime>,
    ) -> FetchQueue {
        let (queue, inbox) = mpsc::unbounded_channel();
        let leaders = watch::Sender::default();
        let manager = Self {
            replicas: replicas.clone(),
            source: source.clone(),
            queue: queue.clone(),
            leaders: leaders.subscribe(),
            waiting: Vec::new(),
            fetchers: HashMap::new(),
            confirmers: HashMap::new(),
            turns: HashMap::new(),
            round_trip: None,
            tasks: FuturesUnordered::new(),
        };
        source.spawn(
            lifetime,
            "watching a source's leaders",
            leaders::watch(source.clone(), leaders),
        );
        source.spawn(lifetime, "a mirror's fetchers", manager.run(inbox));
        queue
    }

    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Vec<MirrorFetchState>>) {
        loop {
            let due = self.waiting.iter().map(|waiting| waiting.not_before).min();
            tokio::select! {
                biased;
                Some(states) = inbox.recv() => self.waiting.extend(states),
                Some(ended) = self.tasks.next() => {
                    // Its partitions would pass for mirroring, and stand still.
                    if let Err(Ok(panic)) = ended.map_err(|error| error.try_into_panic()) {
                        std::panic::resume_unwind(panic);
                    }
                }
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    self.source_leader().await;
                }
            }
        }
    }

    async fn source_leader(&mut self) {
        self.waiting.retain(|waiting| waiting.copy.is_open());
        let now = Instant::now();
        let due: Vec<_> = self.waiting.extract_if(.., |each| each.not_before <= now).collect();
        let topics: BTreeSet<_> = due.iter().map(|each| each.copy.name.topic.to_string()).collect();
        if topics.is_empty() {
            return;
        }
        let backoff = self.source.config.fetch.backoff;
        let (metadata, errors) =
            match self.source.cluster.survey(Some(&Vec::from_iter(topics))).await {
                Ok(survey) => survey,
                // No broker at all answers, so this is no mere election.
                Err(error @ ClientError::Unreachable { .. }) => {
                    return halt_all(due, &Halt::Failed(unavailable(&error)));
                }
                Err(error) => {
                    return self
                        .waiting
                        .extend(due.into_iter().filter_map(|a| a.troubled(&error, backoff)));
                }
            };
        if let Err(failure) = self.source.check_identity(&metadata.cluster_id).await {
            return halt_all(due, &Halt::Failed(failure));
        }
        let plan = self.plan(metadata.brokers.len()).await;
        let mut routed = HashMap::<_, Vec<_>>::new();
        for mut state in due {
            let topic_error = errors.get(&*state.copy.name.topic);
            match locate(&mut state, &metadata, topic_error) {
                Ok(Ok(address)) => {
                    self.confirm_to(address, &mut state);
                    let (address, names_rack) =
                        self.replica_to_read(&mut state, &metadata, address);
                    let turn = self.turns.entry(address.to_owned()).or_default();
                    *turn = (*turn + 1) % plan.fetchers;
                    routed.entry((address.to_owned(), *turn, names_rack)).or_default().push(state);
                }
                Ok(Err(cause)) => self.waiting.extend(state.troubled(&cause, backoff)),
                Err(halt) => state.copy.halt(halt),
            }
        }
        for (key, states) in routed {
            self.hand_over(key, plan, states);
        }
        // Let go of the fetchers of brokers that have left; each ends once it holds nothing.
        let addresses: BTreeSet<_> = metadata.brokers.values().map(|b| &b.address).collect();
        self.fetchers.retain(|(address, ..), _| addresses.contains(address));
        self.turns.retain(|address, _| addresses.contains(address));
        self.confirmers.retain(|address, _| addresses.contains(address));
    }

    /// Returns the address to fetch from, and whether to name the rack there.
    fn replica_to_read<'a>(
        &self,
        state: &mut MirrorFetchState,
        metadata: &'a Metadata,
        leader: &'a str,
    ) -> (&'a str, bool) {
        let config = &self.source.config;
        let has_rack = config.client_rack().is_some() && !config.is_sync;
        let first = if has_rack { ReadFrom::Nearest } else { ReadFrom::Leader };
        let from = state.read_from.get_or_insert(first);
        match from.follower().map(|id| metadata.brokers.get(&id)) {
            Some(Some(follower)) => return (&follower.address, true),
            Some(None) => *from = ReadFrom::Leader,
            None => {}
        }
        (leader, from.names_rack())
    }

    fn confirm_to(&mut self, address: &str, state: &mut MirrorFetchState) {
        let copy = state.copy.clone();
        let Some((synchrony, topic_id)) = copy.synchrony.clone().zip(state.source_id) else {
            return;
        };
        let confirmer = self.confirmers.entry(address.into()).or_insert_with(|| {
            let (queue, inbox) = mpsc::unbounded_channel();
            let run = Confirmer::run(self.source.clone(), address.into(), inbox);
            self.tasks.push(AbortOnDropHandle::new(ferry_env::spawn(run)));
            queue
        });
        let id = PartitionId { topic_id, partition: copy.name.partition };
        let revoked = CancellationToken::new();
        state.confirming = Some(revoked.clone().drop_guard());
        // A confirmer ends only once its queue is closed.
        let _ = confirmer.send(Assignment { copy, synchrony, id, revoked });
    }

    async fn plan(&mut self, brokers: usize) -> FetcherPlan {
        if self.round_trip.is_none() {
            self.round_trip = self.source.round_trip().await;
        }
        let settings = &self.source.channel.settings;
        let allowed = (
            settings.get(keys::MIRROR_NUM_REPLICA_FETCHERS),
            settings.get(keys::MIRROR_AUTO_FETCHERS_MAX),
        );
        FetcherPlan::new(self.round_trip.unwrap_or_default(), brokers, allowed)
    }

    fn hand_over(&mut self, key: FetcherKey, plan: FetcherPlan, states: Vec<MirrorFetchState>) {
        let queue = match self.fetchers.entry(key.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let thread = match DedicatedThread::start("mirror-fetcher") {
                    Ok(thread) => thread,
                    Err(error) => {
                        let message = format!("Cannot start a fetcher: {error}.");
                        return halt_all(states, &Halt::failed(FailureKind::Destination, message));
                    }
                };
                let (queue, inbox) = mpsc::unbounded_channel();
                let setup = FetcherSetup {
                    replicas: self.replicas.clone(),
                    source: self.source.clone(),
                    manager: self.queue.clone(),
                    leaders: self.leaders.clone(),
                    address: key.0.clone(),
                    names_rack: key.2,
                    plan,
                };
                self.tasks.push(thread.spawn(|thread| MirrorFetcher::run(setup, thread, inbox)));
                new.insert(queue)
            }
        };
        if let Err(returned) = queue.send(states) {
            self.fetchers.remove(&key);
            self.waiting.extend(returned.0);
        }
    }
}

fn halt_all(states: Vec<MirrorFetchState>, halt: &Halt) {
    states.iter().for_each(|state| state.copy.halt(halt.clone()));
}

/// Returns the address of the partition's leader, or why there is none just now, or why to give up.
fn locate<'a>(
    state: &mut MirrorFetchState,
    metadata: &'a Metadata,
    topic_error: Option<&ClientError>,
) -> Result<Result<&'a str, ClientError>, Halt> {
    let name = &state.copy.name;
    let refused = |kind: ResponseError| ClientError::refused(name, kind);
    let missing = ResponseError::UnknownTopicOrPartition;
    if let Some(error) = topic_error.filter(|error| error.kind() != Some(missing)) {
        return Ok(Err(error.clone()));
    }
    let topic = metadata.topics.get(&*name.topic);
    let found_id = topic.and_then(|topic| topic.id);
    check_topic_id(state.source_id, metadata, name)?;
    let Some(partition) = metadata.partition(name) else {
        state.was_missing = true;
        state.source_leader = None;
        let since = *state.missing_since.get_or_insert_with(Instant::now);
        return match topic {
            _ if since.elapsed() < MISSING_MEANS_DELETED => Ok(Err(refused(missing))),
            None => Err(cannot_follow(
                FailureKind::SourceTopicDeleted,
                format!("Topic '{}' was deleted on the source", name.topic),
            )),
            Some(_) => Err(cannot_follow(
                FailureKind::SourceTopicRecreated,
                "The source's topic was re-created with fewer partitions".into(),
            )),
        };
    };
    state.missing_since = None;
    let Some(leader) = partition.leader.and_then(|id| metadata.brokers.get(&id)) else {
        return Ok(Err(refused(ResponseError::LeaderNotAvailable)));
    };
    let epoch = partition.leader_epoch.unwrap_or(LeaderEpoch::NONE);
    // Only a broker that has missed an election answered. A fetch there would seem to have caught up.
    if state
        .source_leader
        .as_ref()
        .is_some_and(|it| epoch < it.epoch && it.address != leader.address)
    {
        return Ok(Err(refused(ResponseError::LeaderNotAvailable)));
    }
    state.source_leader = Some(SourceLeader { address: leader.address.clone(), epoch });
    state.cursor.reconnect(epoch)?;
    state.epochs_checked = false;
    state.caught_up_at = None;
    state.source_epoch = if metadata.reliable_epochs { epoch } else { LeaderEpoch::NONE };
    state.source_id = state.source_id.or(found_id);
    state.fetch_by_id = found_id.is_some();
    Ok(Ok(&leader.address))
}
