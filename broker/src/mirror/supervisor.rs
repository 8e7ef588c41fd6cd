//! Runs the lifecycle of every mirrored partition that this broker leads.
//!
//! Each round asks every idle partition for its next step, and starts one job for each kind of
//! step in each mirror. So a thousand partitions cost about as many writes as one, and a job that
//! waits holds up only its own partitions.

use std::collections::HashMap;
use std::mem::discriminant;
use std::sync::Arc;
use std::time::Instant;

use ferry_metadata::config::Layers;
use ferry_metadata::records::TopicMirror;
use ferry_metadata::{ClusterImage, TopicChange};
use ferry_mirror::{Event, Facts, Lifecycle, OnTrim, RetryPolicy, Step};
use ferry_wire::mirror::{FailureKind, MirrorState, MirroredPartition};
use ferry_wire::{Offset, TopicPartition};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::copy::PartitionCopy;
use super::router::Assignment;
use super::source::Source;
use super::steps::{self, Outcome, Task};
use super::tenure::Tenure;
use crate::node::Node;

/// At most three come from each copy.
type Report = (Arc<PartitionCopy>, Event);

/// The supervisor's inbox.
#[derive(Clone, Default)]
pub(super) struct Reports(Arc<Inbox>);

#[derive(Default)]
struct Inbox {
    reports: Mutex<Vec<Report>>,
    arrived: Notify,
}

impl Reports {
    pub fn send(&self, copy: Arc<PartitionCopy>, event: Event) {
        self.0.reports.lock().push((copy, event));
        self.wake();
    }

    /// Brings about a round, for those who wait on one.
    pub fn wake(&self) {
        self.0.arrived.notify_one();
    }
}

pub(super) struct Supervisor {
    retry: RetryPolicy,
    partitions: Mutex<HashMap<TopicPartition, Supervised>>,
    pub reports: Reports,
    round_ended: Notify,
}

struct Supervised {
    tenure: Arc<Tenure>,
    lifecycle: Lifecycle,
    /// A step is under way.
    busy: bool,
    /// While it is fetched, and from where.
    copy: Option<(Arc<PartitionCopy>, Arc<Source>)>,
}

impl Drop for Supervised {
    fn drop(&mut self) {
        self.copy.iter().for_each(|(copy, _)| copy.close());
    }
}

impl Supervised {
    /// `None` if the partition has just been lost, which the next image will show.
    fn facts(&self, retry: RetryPolicy) -> Option<(Facts, Arc<TopicMirror>)> {
        let leadership = self.tenure.leadership().ok()?;
        let tie = leadership.topic.mirror.clone()?;
        let facts = Facts {
            run: tie.run,
            desired: tie.desired,
            held: tie.holds(self.tenure.name().partition),
            recoveries: tie.recoveries,
            leader_epoch: leadership.epoch,
            log_end: self.tenure.reader().offsets().end,
            is_compacted: leadership.rules.compacted,
            on_trim: OnTrim::Fail,
            follow_unclean: false,
            retry,
        };
        Some((facts, tie))
    }

    /// Names the replicas outside the ISR that the partition waits for, which may never come.
    fn absence(&self, facts: &Facts) -> Option<String> {
        let awaited = self.tenure.awaited(self.lifecycle.awaited_replicas(facts)?).ok()?;
        let isr = self.tenure.partition.with_followers(|leader, _| leader.partition().isr.clone());
        let isr = isr.ok()?;
        let absent = awaited.iter().filter(|id| !isr.contains(id)).map(ToString::to_string);
        let absent = Some(absent.collect::<Vec<_>>().join(", ")).filter(|ids| !ids.is_empty())?;
        Some(format!("Waiting for broker {absent}: start it, or reassign the partition."))
    }
}

impl Supervisor {
    pub fn new(settings: &Layers<'_>) -> Self {
        let retry = RetryPolicy {
            initial_backoff: settings.millis("mirror.failed.retry.initial.backoff.ms"),
            max_backoff: settings.millis("mirror.failed.retry.max.backoff.ms"),
            max_attempts: settings.get("mirror.failed.retry.max.attempts"),
        };
        let (partitions, reports, round_ended) = Default::default();
        Self { retry, partitions, reports, round_ended }
    }

    /// A partition as it is now, less its open transactions. `None` if it is not led here.
    pub fn describe(&self, name: &TopicPartition) -> Option<MirroredPartition> {
        let partitions = self.partitions.lock();
        let entry = partitions.get(name)?;
        let facts = entry.facts(self.retry)?.0;
        let mut described = entry.lifecycle.describe(name.partition, &facts);
        // A lag of zero says that the copy equals the source, which an audit has yet to show.
        let awaits_audit =
            |copy: &PartitionCopy| described.may_miss_tombstones && copy.has_caught_up();
        let copy = entry.copy.as_ref().map(|(copy, _)| copy);
        let source_end = copy.and_then(|copy| copy.source_end().filter(|_| !awaits_audit(copy)));
        // Nor does a copy with a hole equal it, and after a stop the source could not fill that.
        let is_damaged = entry.tenure.reader().has_lost_records();
        let source_end = source_end.filter(|_| !is_damaged);
        if is_damaged && described.error_message.is_none() {
            described.failure = FailureKind::Destination;
            described.error_message = Some("The copy is damaged, and is being repaired.".into());
        }
        described.leader_epoch = facts.leader_epoch;
        described.source_offset = source_end.unwrap_or(Offset::NONE);
        described.destination_offset = match described.cut_offset.known() {
            Some(cut) => cut,
            None => entry.tenure.reader().offsets().high_watermark,
        };
        entry.tenure.tally.describe(&mut described);
        if let Some(absence) = entry.absence(&facts) {
            (described.failure, described.error_message) =
                (FailureKind::Destination, Some(absence));
        }
        Some(described)
    }

    /// Whether the source has lately shown that its log continues the copy.
    pub fn is_confirmed(&self, name: &TopicPartition) -> bool {
        let partitions = self.partitions.lock();
        let copy = partitions.get(name).and_then(|entry| entry.copy.as_ref());
        copy.is_some_and(|(copy, _)| copy.is_confirmed())
    }

    /// Whether the log holds only what the source had.
    pub fn is_aligned(&self, name: &TopicPartition) -> bool {
        let is_aligned = |entry: &Supervised| {
            entry.facts(self.retry).is_some_and(|(facts, _)| entry.lifecycle.is_aligned(&facts))
        };
        self.partitions.lock().get(name).is_some_and(is_aligned)
    }

    /// Completes when any state may have changed. It counts from its creation.
    pub fn round_ended(&self) -> Notified<'_> {
        self.round_ended.notified()
    }
}

pub(super) async fn run(node: Arc<Node>) {
    let supervisor = &node.mirrors().supervisor;
    let inbox = &*supervisor.reports.0;
    let mut images = node.metadata.subscribe();
    let mut seen = Arc::new(ClusterImage::default());
    let mut jobs = FuturesUnordered::new();
    node.spawn(super::states::forget_obsolete(node.clone()));
    loop {
        let image = images.borrow_and_update().clone();
        if !Arc::ptr_eq(&image, &seen) {
            follow_image(&node, &seen, &image);
            seen = image;
        }
        let reports = std::mem::take(&mut *inbox.reports.lock());
        take_reports(supervisor, reports);
        let (batches, wake_at) = plan(&node, supervisor.retry);
        for (source, tasks) in batches {
            jobs.push(steps::perform(node.clone(), source, tasks));
        }
        supervisor.round_ended.notify_waiters();
        tokio::select! {
            Some(mut outcomes) = jobs.next() => {
                while let Some(Some(more)) = jobs.next().now_or_never() {
                    outcomes.extend(more);
                }
                finish(&node, outcomes);
            }
            Ok(()) = images.changed() => {}
            () = inbox.arrived.notified() => {}
            () = tokio::time::sleep_until(wake_at.unwrap_or_else(Instant::now).into()), if wake_at.is_some() => {}
        }
    }
}

/// Takes up the mirrored partitions that this broker has come to lead, and drops the others.
fn follow_image(node: &Arc<Node>, old: &ClusterImage, new: &ClusterImage) {
    super::update_sources(node, new);
    let mut partitions = node.mirrors().supervisor.partitions.lock();
    partitions.retain(|_, entry| entry.tenure.leadership().is_ok());
    // All of them, since a log that the disk refused at first comes with no change of its topic.
    for topic in new.topics() {
        for index in 0..topic.mirror.as_ref().map_or(0, |tie| tie.partition_count) {
            let name = TopicPartition::new(topic.name.clone(), index);
            if !partitions.contains_key(&name)
                && let Some(tenure) = node.replicas.get(&name).and_then(Tenure::begin)
            {
                let (tenure, lifecycle) = (Arc::new(tenure), Lifecycle::default());
                partitions.insert(name, Supervised { tenure, lifecycle, busy: false, copy: None });
            }
        }
    }
    let a_run_ended = new.topic_changes_since(old).any(|change| {
        let (TopicChange::Updated(topic) | TopicChange::Removed(topic)) = change;
        let run_in = |image: &ClusterImage| Some(image.topic_by_id(topic.id)?.mirror.as_ref()?.run);
        run_in(old).is_some() && run_in(old) != run_in(new)
    });
    if a_run_ended {
        node.spawn(super::states::forget_obsolete(node.clone()));
    }
}

fn take_reports(supervisor: &Supervisor, reports: Vec<Report>) {
    let (mut partitions, now) = (supervisor.partitions.lock(), Instant::now());
    for (copy, event) in reports {
        let is_current = |entry: &&mut Supervised| {
            entry.copy.as_ref().is_some_and(|(current, _)| Arc::ptr_eq(current, &copy))
        };
        if let Some(entry) = partitions.get_mut(&copy.name).filter(is_current) {
            entry.lifecycle.on(event, now);
        }
    }
}

type Batch = (Arc<Source>, Vec<Task>);

/// The steps that are due, in batches, and when the next one is.
fn plan(node: &Arc<Node>, retry: RetryPolicy) -> (Vec<Batch>, Option<Instant>) {
    let (sources, image) = (node.mirrors().sources.lock().clone(), node.metadata.image());
    // One draw for the round, so that partitions that failed together are retried in one batch.
    let (now, chance) = (Instant::now(), rand::random());
    let mut batches = HashMap::<_, Batch>::new();
    let mut wake_at = None;
    for entry in
        node.mirrors().supervisor.partitions.lock().values_mut().filter(|entry| !entry.busy)
    {
        let Some((mut facts, tie)) = entry.facts(retry) else { continue };
        let Some(source) = sources.get(&tie.mirror) else { continue };
        facts.on_trim = source.config.on_trim;
        let topic = image.topic_by_id(tie.topic_id);
        let unclean = topic.and_then(|it| it.configs.get("mirror.unclean.leader.election.enable"));
        facts.follow_unclean = unclean
            .map_or(source.config.follow_unclean, |value| value.eq_ignore_ascii_case("true"));
        if entry.copy.as_ref().is_some_and(|(_, from)| !Arc::ptr_eq(from, source)) {
            entry.lifecycle.on(Event::Interrupted, now);
        }
        let Some(step) = entry.lifecycle.next(&facts, now, chance) else {
            wake_at = wake_at.into_iter().chain(entry.lifecycle.wake_at()).min();
            continue;
        };
        if step == Step::StopFetching {
            entry.copy.take().iter().for_each(|(copy, _)| copy.close());
        }
        entry.busy = true;
        let key = (source.mirror.as_str(), discriminant(&step));
        let task = Task { tenure: entry.tenure.clone(), tie, epoch: facts.leader_epoch, step };
        batches.entry(key).or_insert_with(|| (source.clone(), Vec::new())).1.push(task);
    }
    (batches.into_values().collect(), wake_at)
}

fn finish(node: &Arc<Node>, outcomes: Vec<(Task, Outcome)>) {
    let supervisor = &node.mirrors().supervisor;
    let (mut partitions, now) = (supervisor.partitions.lock(), Instant::now());
    let mut to_fetch = HashMap::<_, (Arc<Source>, Vec<_>)>::new();
    let mut news = HashMap::<_, (TopicPartition, usize)>::new();
    for (Task { tenure, tie, .. }, outcome) in outcomes {
        let name = tenure.name();
        let entry = partitions.get_mut(name);
        let Some(entry) = entry.filter(|entry| Arc::ptr_eq(&entry.tenure, &tenure)) else {
            continue;
        };
        let event = match outcome {
            Outcome::Event(event) => event,
            Outcome::Fetch(source, cursor) => {
                let reports = supervisor.reports.clone();
                let keys_in_doubt = entry.lifecycle.has_keys_in_doubt();
                let copy = Arc::new(PartitionCopy::new(tenure.clone(), keys_in_doubt, reports));
                if keys_in_doubt {
                    let audit = super::audit::run(node.clone(), source.clone(), copy.clone());
                    node.spawn_vital("an audit of a mirror's keys", Box::pin(audit));
                }
                entry.copy = Some((copy.clone(), source.clone()));
                let (_, assignments) =
                    to_fetch.entry(Arc::as_ptr(&source)).or_insert((source, Vec::new()));
                assignments.push(Assignment::new(copy, cursor, tie.source_topic_id.known()));
                Event::FetchingStarted
            }
        };
        if let Event::Stored(stored) = &event {
            let error = stored.error.clone().filter(|_| stored.state == MirrorState::Failed);
            news.entry((tie.mirror.clone(), stored.state, error)).or_insert((name.clone(), 0)).1 +=
                1;
        }
        entry.busy = false;
        entry.lifecycle.on(event, now);
    }
    for (source, mut assignments) in to_fetch.into_values() {
        assignments.sort_by(|a, b| a.copy.name.cmp(&b.copy.name));
        source.fetch(assignments);
    }
    for ((mirror, state, error), (first, count)) in news {
        match error {
            Some(error) => tracing::warn!(mirror, %first, count, "partitions are {state}: {error}"),
            None => tracing::info!(mirror, %first, count, "partitions are {state}"),
        }
    }
}
