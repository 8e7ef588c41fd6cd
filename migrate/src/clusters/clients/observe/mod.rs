//! Asks one cluster who uses it. It changes nothing there, and judges nothing.

mod commits;
mod connections;
mod follower;
mod groups;
mod reader;
#[cfg(test)]
mod tests;
mod transactions;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;
use std::time::{Duration, Instant};

use ferry_client::{ClientError, Metadata, OffsetSpec};
use ferry_metadata::names::is_internal;
use ferry_wire::mirror::DesiredState;
use ferry_wire::{Now, Offset, Timestamp, TopicPartition};
use futures::future::join_all;
use kafka_protocol::protocol::Request;

use crate::clusters::cluster::{Cluster, is_denied};
use crate::failure::Failure;
use crate::judge::clients::{Cause, Extents, Gap, LastUse, Observation};
use crate::playbook::Side;
use crate::words::some_of;
use groups::GroupTracker;
use transactions::TransactionTracker;
use writes::WriteTracker;

/// A cluster that was down at the last look holds the next one up for only this long.
const RETURN_TIMEOUT: Duration = Duration::from_secs(3);

/// How much a look may cost.
#[derive(Debug, Clone, Copy)]
pub struct Depth {
    /// About how many bytes it reads of the topics, and as many of each coordinator's log. Older
    /// parts of those logs are left for later looks.
    pub bytes: usize,
    /// It reads enough of a busy topic to tell its producers' shares.
    pub has_shares: bool,
    pub has_groups: bool,
    /// It also asks for what takes a request for every few hundred partitions, and what never
    /// changes.
    pub is_thorough: bool,
}

impl Depth {
    pub const BRIEF: Self =
        Self { bytes: 16 << 20, has_shares: false, has_groups: true, is_thorough: false };
    pub const FULL: Self =
        Self { bytes: 256 << 20, has_shares: true, has_groups: true, is_thorough: true };
}

/// What a look is about.
pub struct Selection<'a> {
    pub is_wanted: &'a (dyn Fn(&str) -> bool + Sync),
    /// The offsets that `migrate` or a mirror has written, by the journal.
    pub copied: Extents,
}

/// Keeps what it has read, so that a later look reads only what is new.
pub struct Observer {
    cluster: Cluster,
    depth: Depth,
    /// When the last look that reached the cluster began.
    last_look: Option<Instant>,
    is_down: bool,
    writes: WriteTracker,
    groups: GroupTracker,
    transactions: TransactionTracker,
    /// These were found at the first look, and each later look repeats them.
    lasting_gaps: Vec<Gap>,
}

/// What the parts of one look share.
struct Round<'a> {
    cluster: &'a Cluster,
    depth: Depth,
    metadata: Metadata,
    now: Timestamp,
    previous: Option<Instant>,
    gaps: parking_lot::Mutex<Vec<Gap>>,
}

impl Observer {
    pub fn new(cluster: Cluster, depth: Depth) -> Self {
        Self {
            cluster,
            depth,
            last_look: None,
            is_down: false,
            writes: WriteTracker::default(),
            groups: GroupTracker::default(),
            transactions: TransactionTracker::default(),
            lasting_gaps: Vec::new(),
        }
    }

    /// What cannot be seen becomes a gap, so it never fails.
    pub async fn look(&mut self, scope: &Selection<'_>) -> Observation {
        let now = Now::read();
        let side = self.cluster.side;
        let mut seen = Observation {
            side,
            time: now.wall,
            watched: self.last_look.map(|then| now.instant - then),
            is_reached: false,
            extents: Extents::new(),
            unseen_topics: BTreeSet::new(),
            writes: BTreeMap::new(),
            groups: BTreeMap::new(),
            transactional_ids: BTreeMap::new(),
            connections: BTreeMap::new(),
            gaps: Vec::new(),
        };
        let surveyed = self.metadata_with_errors().await;
        self.is_down = surveyed.is_err();
        let (metadata, errors) = match surveyed {
            Ok(surveyed) => surveyed,
            Err(failure) => {
                seen.gaps.push(unreached(side, &failure));
                return seen;
            }
        };
        let previous = self.last_look.replace(now.instant);
        let cluster = &self.cluster;
        let depth = self.depth;
        let gaps = Default::default();
        let round = Round { cluster, depth, metadata, now: now.wall, previous, gaps };
        if previous.is_none() && depth.is_thorough {
            round.note_what_acls_hide().await;
            self.lasting_gaps = std::mem::take(&mut round.gaps.lock());
        }
        let errors = errors.into_iter().filter(|(topic, _)| (scope.is_wanted)(topic));
        round.failed("writers", errors.collect());

        let copied = round.copied(scope).await;
        let (extents, unseen_topics) = round.wanted_extents(scope.is_wanted).await;
        seen.unseen_topics = unseen_topics;
        let (writes, groups, (), connections) = tokio::join!(
            self.writes.look(&round, &extents, &copied),
            self.groups.look(&round, &copied),
            self.transactions.look(&round),
            connections::look(&round),
        );
        seen.transactional_ids = self.transactions.with_topics(&round, &writes);
        let gaps = round.gaps.into_inner().into_iter().chain(self.lasting_gaps.clone()).collect();
        Observation { is_reached: true, extents, writes, groups, connections, gaps, ..seen }
    }

    async fn metadata_with_errors(
        &self,
    ) -> Result<(Metadata, BTreeMap<String, ClientError>), Failure> {
        if self.is_down {
            self.cluster.impatient(RETURN_TIMEOUT).cluster_id().await?;
        }
        self.cluster.metadata_with_errors().await
    }

    /// The topics are read only if there is a transactional id to look for.
    pub async fn transactional_topics(mut self) -> (BTreeMap<String, BTreeSet<String>>, Vec<Gap>) {
        let cluster = &self.cluster;
        let depth = self.depth;
        let metadata = match cluster.metadata_with_errors().await {
            Ok((metadata, _)) => metadata,
            Err(failure) => return (BTreeMap::new(), vec![unreached(cluster.side, &failure)]),
        };
        let now = Now::read().wall;
        let gaps = Default::default();
        let round = Round { cluster, depth, metadata, now, previous: None, gaps };
        self.transactions.look(&round).await;
        let mut writes = BTreeMap::new();
        if !self.transactions.is_empty() {
            let (extents, _) = round.wanted_extents(&|_| true).await;
            writes = self.writes.look(&round, &extents, &Extents::new()).await;
        }
        let ids = self.transactions.with_topics(&round, &writes).into_iter();
        let topics = ids.map(|(name, id)| (name, id.topics.into_keys().collect()));
        (topics.collect(), round.gaps.into_inner())
    }
}

fn unreached(side: Side, failure: &Failure) -> Gap {
    let message = format!("no client can be seen on the {failure}");
    Gap { cluster: side, cause: Cause::Failed, message }
}

/// Stands for the end of a copy that is still growing.
const ENDLESS: Offset = Offset(i64::MAX);

fn is_mirrored(copied: &Extents, topic: &str) -> bool {
    copied.get(&TopicPartition::new(topic, 0)).is_some_and(|range| range.end == ENDLESS)
}

impl Round<'_> {
    fn gap(&self, cause: Cause, message: impl Display) {
        let side = self.cluster.side;
        let message = format!("on the {side}, {message}");
        self.gaps.lock().push(Gap { cluster: side, cause, message });
    }

    /// One gap for all the topics or groups whose clients an error hides.
    fn failed(&self, what: &str, errors: BTreeMap<String, ClientError>) {
        if let Some(error) = errors.values().next() {
            let names = some_of(errors.keys());
            self.gap(Cause::Failed, format!("the {what} of {names} cannot be seen: {error}"));
        }
    }

    /// Gives a time to what was done since the last look. If the cut lies in that time, it is taken
    /// to be before it on the source, and after it on the destination.
    fn lately(&self) -> LastUse {
        let watched =
            self.watched().filter(|_| self.cluster.side == Side::Source).unwrap_or_default();
        LastUse::current(Timestamp(self.now.0 - watched.as_millis() as i64))
    }

    fn watched(&self) -> Option<Duration> {
        self.previous.map(|then| then.elapsed())
    }

    async fn ask<R: Request>(
        &self,
        address: &str,
        request: &R,
    ) -> Result<R::Response, ClientError> {
        let client = &self.cluster.client;
        client.retrying(|| async { client.connection(address).await?.send(request).await }).await
    }

    async fn ask_all<R: Request>(
        &self,
        request: &R,
    ) -> Vec<(&str, Result<R::Response, ClientError>)> {
        let mut asked = Vec::new();
        for broker in self.metadata.brokers.values() {
            asked.push(async { (&*broker.address, self.ask(&broker.address, request).await) });
        }
        join_all(asked).await
    }

    /// Also returns the topics that did not answer in full.
    async fn wanted_extents(
        &self,
        is_wanted: &(dyn Fn(&str) -> bool + Sync),
    ) -> (Extents, BTreeSet<String>) {
        let topics = self.metadata.topics.iter();
        let topics =
            topics.filter(|(name, it)| !it.internal && !is_internal(name) && is_wanted(name));
        let topics = topics.map(|(name, _)| name.as_str()).collect();
        let (extents, errors) = self.extents(topics).await;
        let unseen = errors.keys().cloned().collect();
        self.failed("writers", errors);
        (extents, unseen)
    }

    /// A topic that the metadata lacks is never named to the cluster, since Kafka creates an
    /// internal topic for anyone who asks about it. The errors are by topic.
    async fn extents(&self, topics: Vec<&str>) -> (Extents, BTreeMap<String, ClientError>) {
        let mut led = Vec::new();
        let mut errors = BTreeMap::new();
        for partition in topics.into_iter().flat_map(|topic| self.metadata.partitions_of(topic)) {
            if self.metadata.partition(&partition).is_some_and(|it| it.leader.is_some()) {
                led.push(partition);
            } else {
                let kind = kafka_protocol::ResponseError::LeaderNotAvailable;
                errors.insert(partition.topic.to_string(), ClientError::refused(&partition, kind));
            }
        }
        let client = &self.cluster.client;
        let (starts, ends) = tokio::join!(
            client.list_offsets(&led, OffsetSpec::Earliest),
            client.list_offsets(&led, OffsetSpec::Latest)
        );
        let mut extents = Extents::new();
        for ((partition, start), (_, end)) in starts.into_iter().zip(ends) {
            match start.and_then(|start| end.map(|end| start.min(end)..end)) {
                Ok(extent) => drop(extents.insert(partition, extent)),
                Err(error) => drop(errors.insert(partition.topic.to_string(), error)),
            }
        }
        (extents, errors)
    }

    /// The offsets that no client wrote. The destination knows better than the journal what it
    /// mirrors now, and knows it before any run.
    async fn copied(&self, scope: &Selection<'_>) -> Extents {
        let mut copied = scope.copied.clone();
        if self.cluster.side == Side::Source {
            return copied;
        }
        let all = |topic: &str| -> Vec<(_, Range<Offset>)> {
            let partitions = self.metadata.partitions_of(topic).into_iter();
            partitions.map(|partition| (partition, Offset(0)..ENDLESS)).collect()
        };
        match self.cluster.client.describe_mirrors(None).await {
            Ok(mirrors) => {
                for topic in mirrors.iter().flat_map(|mirror| &mirror.topics) {
                    // A broker that is down tells no cut, but the journal has it.
                    if topic.desired_state == DesiredState::Stopped
                        && scope.copied.contains_key(&TopicPartition::new(topic.name.as_str(), 0))
                        && topic.partitions.iter().any(|it| it.cut_offset.known().is_none())
                    {
                        continue;
                    }
                    for it in &topic.partitions {
                        let partition = TopicPartition::new(topic.name.as_str(), it.partition);
                        copied
                            .insert(partition, Offset(0)..it.cut_offset.known().unwrap_or(ENDLESS));
                    }
                    if topic.partitions.iter().all(|it| it.cut_offset.known().is_none()) {
                        copied.extend(all(&topic.name));
                    }
                }
            }
            Err(ClientError::Unsupported { .. }) => {}
            Err(error) => {
                let cut: BTreeSet<_> =
                    scope.copied.keys().map(|partition| &*partition.topic).collect();
                let others = self.metadata.topics.keys().filter(|it| !cut.contains(it.as_str()));
                copied.extend(others.flat_map(|topic| all(topic)));
                let message = "writers cannot be told from the mirror in topics that have no cut";
                self.gap(Cause::Failed, format!("{message}: {error}"));
            }
        }
        copied
    }

    async fn note_what_acls_hide(&self) {
        match self.cluster.client.acls_if_any().await {
            Ok(None) => {}
            Err(error) if is_denied(&error) => self.gap(
                Cause::Denied,
                "this client lacks Describe on the cluster, so topics, groups and transactional \
                 ids that it may not describe are missing",
            ),
            _ => self.gap(
                Cause::Limit,
                "ACLs hide any topic or transactional id that this client may not describe",
            ),
        }
    }
}
