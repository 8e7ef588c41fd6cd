//! Names the clients that hold a step up. It looks for them beside the step, over connections of
//! its own, and only once the step has been held for a while.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use ferry_client::{Cluster as ClusterClient, Isolation};
use ferry_metadata::names::OFFSETS_TOPIC;
use ferry_wire::batch::BatchHeader;
use ferry_wire::clients::UseKind;
use ferry_wire::{Offset, ProducerId};
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::observe::{Depth, Observer, Selection};
use crate::clusters::cluster::Cluster;
use crate::code::Code;
use crate::finding::Finding;
use crate::judge::clients::describe::{self, name};
use crate::judge::clients::{Extents, Observation, producers, transactional_ids_by_producer};
use crate::words::some_of;

/// An unhindered step ends sooner.
const HELD_AFTER: Duration = Duration::from_secs(3);
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(30);
/// Applications may be waiting, so a failure is put off for no longer than this to name them.
const NAMING_TIMEOUT: Duration = Duration::from_secs(4);
/// A producer that wrote this lately may be what a step waits for.
const LATELY: Duration = Duration::from_secs(60);
const MAX_TRANSACTIONS_READ: usize = 20;
const DEPTH: Depth = Depth { has_shares: true, has_groups: false, ..Depth::BRIEF };

pub struct BlockingClients {
    cluster: Cluster,
    began: Instant,
    /// The topics of all findings so far.
    topics: watch::Sender<BTreeSet<String>>,
    search: Option<Search>,
}

struct Search {
    /// The latest look, and for how many of the topics it has rates.
    seen: watch::Receiver<Option<(Observation, usize)>>,
    _task: AbortOnDropHandle<()>,
}

impl BlockingClients {
    pub fn new(cluster: &Cluster) -> Self {
        let mut cluster = cluster.clone();
        cluster.client = ClusterClient::new(cluster.client.config().clone());
        Self { cluster, began: Instant::now(), topics: watch::Sender::default(), search: None }
    }

    /// Takes note of what holds the step up now. It never waits.
    pub fn note(&mut self, findings: &[Finding]) {
        if self.began.elapsed() >= HELD_AFTER && findings.iter().any(may_be_blocked) {
            self.watch(topics_of(findings));
        }
    }

    /// Starts to look at these topics at once.
    pub fn watch<'a>(&mut self, topics: impl IntoIterator<Item = &'a str>) {
        self.topics.send_if_modified(|watched| {
            let before = watched.len();
            watched.extend(topics.into_iter().map(str::to_owned));
            watched.len() > before
        });
        self.search.get_or_insert_with(|| {
            let (sender, seen) = watch::channel(None);
            let task = tokio::spawn(search(self.cluster.clone(), self.topics.subscribe(), sender));
            Search { seen, _task: AbortOnDropHandle::new(task) }
        });
    }

    /// The finding's message, with as much as is known so far.
    pub fn message(&self, finding: &Finding) -> String {
        self.explain(finding, None)
    }

    /// Adds the clients' names to the findings of a step that gives up. It waits a moment for what
    /// is still unknown.
    pub async fn named(&mut self, findings: Vec<Finding>) -> Vec<Finding> {
        self.named_within(findings, NAMING_TIMEOUT).await
    }

    pub async fn named_within(
        &mut self,
        mut findings: Vec<Finding>,
        limit: Duration,
    ) -> Vec<Finding> {
        if !findings.iter().any(may_be_blocked) {
            return findings;
        }
        self.watch(topics_of(&findings));
        let open = findings.iter().enumerate().filter(|(_, it)| is_transaction(it));
        let cluster = self.cluster.impatient(limit);
        let asked: Vec<_> = open
            .take(MAX_TRANSACTIONS_READ)
            .map(|(index, it)| producer_at(&cluster, index, it))
            .collect();
        let (owners, ()) = tokio::join!(join_all(asked), self.await_rates(limit));
        let owners: HashMap<_, _> = owners.into_iter().flatten().collect();
        for (index, finding) in findings.iter_mut().enumerate() {
            finding.message = self.explain(finding, owners.get(&index).copied());
        }
        findings
    }

    /// The topics that were written lately, for when a step's own looks fell between the writes.
    pub async fn recent_writes(&mut self, limit: Duration) -> Vec<Finding> {
        self.await_rates(limit).await;
        let Some(search) = &self.search else { return Vec::new() };
        let Some((seen, _)) = &*search.seen.borrow() else { return Vec::new() };
        let named = seen.writes.keys().filter_map(|topic| Some((topic, writers(seen, topic)?)));
        named.map(|(topic, who)| Finding::of_topic(topic, who)).collect()
    }

    async fn await_rates(&mut self, limit: Duration) {
        let wanted = self.topics.borrow().len();
        if let Some(search) = &mut self.search {
            let rated = search.seen.wait_for(|it| it.as_ref().is_some_and(|it| it.1 >= wanted));
            drop(timeout(limit, rated).await);
        }
    }

    fn explain(&self, finding: &Finding, producer: Option<ProducerId>) -> String {
        let latest = self.search.as_ref().map(|search| search.seen.borrow());
        let seen = latest.as_ref().and_then(|it| it.as_ref()).map(|it| &it.0);
        let seen = seen.zip(finding.topic.as_deref()).filter(|_| may_be_blocked(finding));
        let who = seen.and_then(|(seen, topic)| match &finding.group {
            _ if is_transaction(finding) => transaction(seen, finding, topic, producer),
            Some(group) => {
                callers(seen, UseKind::Group, group).map(|it| format!("the group is used by {it}"))
            }
            None => writers(seen, topic),
        });
        match who {
            Some(who) => format!("{}; {who}", finding.message),
            None => finding.message.clone(),
        }
    }
}

fn is_transaction(finding: &Finding) -> bool {
    finding.code == Some(Code::OpenTransaction)
}

/// A finding with no offset is about the mirror, or names its clients itself.
fn may_be_blocked(finding: &Finding) -> bool {
    finding.offset.is_some() || is_transaction(finding)
}

fn topics_of(findings: &[Finding]) -> impl Iterator<Item = &str> {
    findings.iter().filter(|it| may_be_blocked(it)).filter_map(|it| it.topic.as_deref())
}

async fn search(
    cluster: Cluster,
    mut topics: watch::Receiver<BTreeSet<String>>,
    latest: watch::Sender<Option<(Observation, usize)>>,
) {
    let mut observer = Observer::new(cluster, DEPTH);
    let began = Instant::now();
    let mut rated = 0;
    loop {
        let wanted = topics.borrow_and_update().clone();
        let scope =
            Selection { is_wanted: &|topic| wanted.contains(topic), copied: Extents::new() };
        latest.send_replace(Some((observer.look(&scope).await, rated)));
        sleep(MIN_INTERVAL).await;
        // A long wait asks less and less often, unless another topic turns up.
        if rated == wanted.len() {
            drop(timeout((began.elapsed() / 10).min(MAX_INTERVAL), topics.changed()).await);
        }
        rated = wanted.len();
    }
}

/// An open transaction's first batch names its producer, on any version of Kafka.
async fn producer_at(
    cluster: &Cluster,
    index: usize,
    finding: &Finding,
) -> Option<(usize, ProducerId)> {
    let partition = finding.topic_partition()?;
    let offset = Offset(finding.offset?);
    let fetched =
        cluster.client.fetch(&partition, offset, 1, Isolation::ReadUncommitted).await.ok()?;
    let header =
        BatchHeader::parse(&fetched.records).ok().filter(|it| it.base_offset() == offset)?;
    Some((index, header.producer_id().known()?))
}

fn transaction(
    seen: &Observation,
    finding: &Finding,
    topic: &str,
    producer: Option<ProducerId>,
) -> Option<String> {
    let holds_offsets = finding.group.is_some() || topic == OFFSETS_TOPIC;
    let ids = seen.transactional_ids.iter().filter(|(_, it)| match producer {
        Some(producer) => it.producer_id == producer,
        None => {
            it.is_open && (holds_offsets || it.topics.get(topic).is_some_and(|it| it.is_current))
        }
    });
    let ids = ids.map(|(id, it)| {
        let writes =
            seen.writes.get(topic).and_then(|all| all.producers.get(&Some(it.producer_id)));
        let rate =
            writes.and_then(|it| it.per_second).map(|it| format!(", {}", describe::rate(it)));
        let from = callers(seen, UseKind::Transaction, id).map(|it| format!(", {it}"));
        let more = rate.unwrap_or_default() + &from.unwrap_or_default();
        format!("transactional id {} (producer {}{more})", name(id), it.producer_id)
    });
    let ids = some_of(ids);
    match producer {
        Some(producer) if ids.is_empty() => {
            Some(format!("it belongs to producer {producer}, whose transactional id is unknown"))
        }
        Some(_) => Some(format!("it belongs to {ids}")),
        None => (!ids.is_empty()).then(|| format!("open now: {ids}")),
    }
}

fn writers(seen: &Observation, topic: &str) -> Option<String> {
    let writes = seen.writes.get(topic)?;
    let mut all = producers(writes, &transactional_ids_by_producer(seen));
    let is_any_active = all.iter().any(|it| it.active);
    all.retain(|it| {
        it.active
            || (!is_any_active && it.last_active.is_some_and(|at| seen.time.since(at) < LATELY))
    });
    let from = callers(seen, UseKind::Produce, topic).map(|it| format!(", from {it}"));
    let from = from.unwrap_or_default();
    if all.is_empty() {
        let rate = describe::rate(writes.per_second.filter(|_| writes.last.is_current)?);
        return Some(format!("it takes {rate}{from}"));
    }
    Some(format!("written by {}{from}", some_of(all.iter().map(|it| it.describe(seen.time)))))
}

/// Names the clients that use a topic, a group or a transactional id. Only Ferry shows them.
fn callers(seen: &Observation, kind: UseKind, used: &str) -> Option<String> {
    let key = (kind, used.to_owned());
    let using = seen.connections.iter().filter(|(_, it)| {
        let is_late = |at| seen.time.since(at) < LATELY && it.open > 0;
        let is_held = kind == UseKind::Transaction && it.open > 0;
        it.uses
            .get(&key)
            .is_some_and(|last| last.is_current || is_held || last.time.is_some_and(is_late))
    });
    let names =
        some_of(using.map(|(it, _)| format!("client {} at {}", name(&it.client_id), it.host)));
    (!names.is_empty()).then_some(names)
}
