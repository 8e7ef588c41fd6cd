//! Finds each partition's leader on the source, and hands the partition to a fetcher of that leader.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{ClientError, Metadata};
use ferry_mirror::{Cursor, Halt, Link, cannot_follow};
use ferry_wire::mirror::FailureKind;
use ferry_wire::{LeaderEpoch, Offset, TopicId, TopicPartition};
use kafka_protocol::ResponseError;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::copy::PartitionCopy;
use super::fetcher::Fetcher;
use super::lane::Lane;
use super::pacing::Lead;
use super::source::{Source, unavailable};
use crate::node::Node;

/// A source's election is no failure, unless the partition has no working leader for this long.
const MAX_TROUBLE: Duration = Duration::from_secs(10);
/// A broker can miss a topic while it starts. One that stays missing for this long was deleted.
const MISSING_MEANS_DELETED: Duration = Duration::from_secs(3);

/// A partition is in at most one such queue, so their length is bounded by the partition count.
pub(super) type Queue = mpsc::UnboundedSender<Vec<Assignment>>;

/// A partition to fetch. The router or one fetcher owns it.
pub(super) struct Assignment {
    pub copy: Arc<PartitionCopy>,
    pub cursor: Cursor,
    /// The topic's id on the source, once it is known to have one.
    pub source_id: Option<TopicId>,
    /// Whether the source's leader knows the topic by that id now.
    pub fetch_by_id: bool,
    /// Where it was last sent.
    pub route: Option<Route>,
    /// The source has denied having the topic, and has not shown since that it is the same one.
    pub was_missing: bool,
    /// The last reply had no records, though the source has some for it.
    pub is_withheld: bool,
    /// For the source to fence our fetches with, or none.
    pub source_epoch: LeaderEpoch,
    /// Whether that leader has been asked if its epochs fit the copy's.
    pub epochs_checked: bool,
    /// The source's high watermark, if its last word on the partition left nothing to do.
    pub caught_up_at: Option<Offset>,
    /// Since the last request, so that a session must be told where it stands now.
    pub was_answered: bool,
    pub lead: Lead,
    pub troubled_since: Option<Instant>,
    missing_since: Option<Instant>,
    not_before: Instant,
}

pub(super) struct Route {
    address: String,
    /// The leader epoch in the source's metadata.
    pub epoch: LeaderEpoch,
}

impl Assignment {
    pub fn new(copy: Arc<PartitionCopy>, cursor: Cursor, source_id: Option<TopicId>) -> Self {
        Self {
            copy,
            cursor,
            source_id,
            fetch_by_id: false,
            route: None,
            was_missing: false,
            is_withheld: false,
            source_epoch: LeaderEpoch::NONE,
            epochs_checked: false,
            caught_up_at: None,
            was_answered: false,
            lead: Lead::default(),
            troubled_since: None,
            missing_since: None,
            not_before: Instant::now(),
        }
    }

    /// Readies the partition for another search after `backoff`, unless it has failed by now.
    pub fn troubled(mut self, cause: &ClientError, backoff: Duration) -> Option<Self> {
        let now = Instant::now();
        self.copy.lose_sight_of_source();
        if !cause.is_retriable() || now > *self.troubled_since.get_or_insert(now) + MAX_TROUBLE {
            self.copy.halt(Halt::Failed(unavailable(cause)));
            return None;
        }
        self.not_before = now + backoff;
        Some(self)
    }
}

pub(super) struct Router {
    node: Arc<Node>,
    source: Arc<Source>,
    waiting: Vec<Assignment>,
    /// By the leader's address and the fetcher's number.
    fetchers: HashMap<(String, i32), Queue>,
    /// How many partitions each leader's fetchers have been given. They take turns.
    turns: HashMap<String, i32>,
    /// To the source, once it has been measured.
    round_trip: Option<Duration>,
    /// Dropping the router ends them.
    tasks: JoinSet<()>,
}

impl Router {
    pub async fn run(
        node: Arc<Node>,
        source: Arc<Source>,
        mut queue: mpsc::UnboundedReceiver<Vec<Assignment>>,
    ) {
        let mut router = Self {
            node,
            source,
            waiting: Vec::new(),
            fetchers: HashMap::new(),
            turns: HashMap::new(),
            round_trip: None,
            tasks: JoinSet::new(),
        };
        loop {
            let due = router.waiting.iter().map(|waiting| waiting.not_before).min();
            tokio::select! {
                biased;
                Some(assignments) = queue.recv() => router.waiting.extend(assignments),
                Some(ended) = router.tasks.join_next() => {
                    // Its partitions would pass for mirroring, and stand still.
                    if let Err(Ok(panic)) = ended.map_err(|error| error.try_into_panic()) {
                        std::panic::resume_unwind(panic);
                    }
                }
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    router.route().await;
                }
                else => return,
            }
        }
    }

    async fn route(&mut self) {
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
        if let Err(failure) = self.source.check_identity(&self.node, &metadata.cluster_id).await {
            return halt_all(due, &Halt::Failed(failure));
        }
        let link = self.link(metadata.brokers.len()).await;
        let mut routed = HashMap::<_, Vec<_>>::new();
        for mut assignment in due {
            let topic_error = errors.get(&*assignment.copy.name.topic);
            match locate(&mut assignment, &metadata, topic_error) {
                Ok(Ok(address)) => {
                    let turn = self.turns.entry(address.to_owned()).or_default();
                    *turn = (*turn + 1) % link.fetchers;
                    routed.entry((address.to_owned(), *turn)).or_default().push(assignment);
                }
                Ok(Err(cause)) => self.waiting.extend(assignment.troubled(&cause, backoff)),
                Err(halt) => assignment.copy.halt(halt),
            }
        }
        for (key, assignments) in routed {
            self.hand_over(key, link, assignments);
        }
        // Let go of the fetchers of brokers that have left; each ends once it holds nothing.
        let addresses: BTreeSet<_> = metadata.brokers.values().map(|b| &b.address).collect();
        self.fetchers.retain(|(address, _), _| addresses.contains(address));
        self.turns.retain(|address, _| addresses.contains(address));
    }

    async fn link(&mut self, brokers: usize) -> Link {
        if self.round_trip.is_none() {
            self.round_trip = self.source.round_trip().await;
        }
        let settings = self.node.config.settings();
        let allowed =
            (settings.get("mirror.num.replica.fetchers"), settings.get("mirror.auto.fetchers.max"));
        Link::new(self.round_trip.unwrap_or_default(), brokers, allowed)
    }

    fn hand_over(&mut self, key: (String, i32), link: Link, assignments: Vec<Assignment>) {
        let queue = match self.fetchers.entry(key.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let lane = match Lane::open() {
                    Ok(lane) => lane,
                    Err(error) => {
                        let message = format!("Cannot start a fetcher: {error}.");
                        return halt_all(
                            assignments,
                            &Halt::failed(FailureKind::Destination, message),
                        );
                    }
                };
                let (node, source, address) =
                    (self.node.clone(), self.source.clone(), key.0.clone());
                let (queue, inbox) = mpsc::unbounded_channel();
                lane.spawn(&mut self.tasks, |lane| {
                    Fetcher::run(node, source, address, link, lane, inbox)
                });
                new.insert(queue)
            }
        };
        if let Err(returned) = queue.send(assignments) {
            self.fetchers.remove(&key);
            self.waiting.extend(returned.0);
        }
    }
}

fn halt_all(assignments: Vec<Assignment>, halt: &Halt) {
    assignments.iter().for_each(|assignment| assignment.copy.halt(halt.clone()));
}

/// Refuses a topic that has the name of the one we copied, but another id.
pub(super) fn check_topic_id(
    ours: Option<TopicId>,
    metadata: &Metadata,
    name: &TopicPartition,
) -> Result<(), Halt> {
    match ours.zip(metadata.topics.get(&*name.topic).and_then(|topic| topic.id)) {
        Some((ours, theirs)) if ours != theirs => Err(cannot_follow(
            FailureKind::SourceTopicRecreated,
            format!("The source's topic was re-created: its id is {theirs}, not {ours}"),
        )),
        _ => Ok(()),
    }
}

/// The address of the partition's leader, or why there is none just now, or why to give up.
fn locate<'a>(
    assignment: &mut Assignment,
    metadata: &'a Metadata,
    topic_error: Option<&ClientError>,
) -> Result<Result<&'a str, ClientError>, Halt> {
    let name = &assignment.copy.name;
    let refused = |kind: ResponseError| ClientError::refused(name, kind);
    let missing = ResponseError::UnknownTopicOrPartition;
    if let Some(error) = topic_error.filter(|error| error.kind() != Some(missing)) {
        return Ok(Err(error.clone()));
    }
    let topic = metadata.topics.get(&*name.topic);
    let found_id = topic.and_then(|topic| topic.id);
    check_topic_id(assignment.source_id, metadata, name)?;
    let Some(partition) = metadata.partition(name) else {
        assignment.was_missing = true;
        assignment.route = None;
        let since = *assignment.missing_since.get_or_insert_with(Instant::now);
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
    assignment.missing_since = None;
    let Some(leader) = partition.leader.and_then(|id| metadata.brokers.get(&id)) else {
        return Ok(Err(refused(ResponseError::LeaderNotAvailable)));
    };
    let epoch = partition.leader_epoch.unwrap_or(LeaderEpoch::NONE);
    // Only a broker that has missed an election answered. A fetch there would seem to have caught up.
    if assignment.route.as_ref().is_some_and(|it| epoch < it.epoch && it.address != leader.address)
    {
        return Ok(Err(refused(ResponseError::LeaderNotAvailable)));
    }
    assignment.route = Some(Route { address: leader.address.clone(), epoch });
    assignment.cursor.reconnect(epoch)?;
    (assignment.epochs_checked, assignment.caught_up_at) = (false, None);
    assignment.source_epoch = if metadata.reliable_epochs { epoch } else { LeaderEpoch::NONE };
    assignment.source_id = assignment.source_id.or(found_id);
    assignment.fetch_by_id = found_id.is_some();
    Ok(Ok(&leader.address))
}
