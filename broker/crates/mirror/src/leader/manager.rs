//! Runs the lifecycle of every mirrored partition that this broker leads.
//!
//! Each round asks every idle partition for its next step, and starts one job for each kind of
//! step in each mirror. So a thousand partitions cost about as many writes as one, and a job that
//! waits holds up only its own partitions.

use std::collections::HashMap;
use std::mem::discriminant;
use std::sync::Arc;
use std::time::Instant;

use ferry_env::{Lifetime, clock};
use ferry_metadata::ClusterImage;
use ferry_metadata::config::{keys, topic_keys};
use ferry_metadata::records::TopicMirror;
use ferry_replica::ReplicaManager;
use ferry_wire::mirror::{FailureKind, ForwardingState, MirrorState, MirroredPartition};
use ferry_wire::{Offset, TopicPartition};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::lifecycle::Lifecycle;
use super::lifecycle::steps::{Event, Facts, Step};
use super::steps;
use super::steps::StepOutcome;
use super::task::StepTask;
use crate::copy::MirrorLeader;
use crate::fetcher::append::{PartitionCopy, Report, Reports};
use crate::fetcher::audit;
use crate::fetcher::manager::MirrorFetcherManager;
use crate::fetcher::state::{FetchQueue, MirrorFetchState};
use crate::fetcher::synchrony::Synchrony;
use crate::protocol::config::OnTrim;
use crate::protocol::failure::RetryPolicy;
use crate::source::SourceCluster;
use crate::source::registry::{PerSource, Sources};

pub struct MirrorMetadataManager {
    pub(super) replicas: Arc<ReplicaManager>,
    pub(super) sources: Arc<Sources>,
    pub(super) lifetime: Arc<Lifetime>,
    retry: RetryPolicy,
    partitions: Mutex<HashMap<TopicPartition, LedPartition>>,
    fetchers: PerSource<FetchQueue>,
    reports: Arc<Reports>,
    round_ended: Notify,
}

struct LedPartition {
    leader: Arc<MirrorLeader>,
    lifecycle: Lifecycle,
    /// A step is under way.
    busy: bool,
    /// The open copy and its source, while the partition is fetched.
    copy: Option<(Arc<PartitionCopy>, Arc<SourceCluster>)>,
}

impl Drop for LedPartition {
    fn drop(&mut self) {
        self.copy.iter().for_each(|(copy, _)| copy.close());
    }
}

impl LedPartition {
    /// Returns `None` if the partition has just been lost, which the next image will show.
    fn facts(&self, retry: RetryPolicy) -> Option<(Facts, Arc<TopicMirror>)> {
        let leadership = self.leader.leadership().ok()?;
        let topic_mirror = leadership.topic.mirror.clone()?;
        let do_writes_wait = topic_mirror.sync_term().is_some()
            || topic_mirror.forwarding == ForwardingState::Forwarded;
        let facts = Facts {
            run: topic_mirror.run,
            desired: topic_mirror.desired,
            held: topic_mirror.holds(self.leader.name().partition),
            is_switched: topic_mirror.forwarding == ForwardingState::Switched,
            sync_term: topic_mirror.sync_term(),
            awaits_conclusion: topic_mirror.awaits_conclusion(),
            recoveries: topic_mirror.recoveries,
            leader_epoch: leadership.epoch,
            log_end: self.leader.reader().offsets().end,
            is_compacted: leadership.rules.compacted,
            on_trim: OnTrim::Fail,
            follow_unclean: false,
            retry: if do_writes_wait { retry.for_waiting_writes() } else { retry },
        };
        Some((facts, topic_mirror))
    }

    /// Names the replicas outside the ISR that the partition waits for, which may never come.
    fn absence(&self, facts: &Facts) -> Option<String> {
        let awaited = self.leader.awaited(self.lifecycle.awaited_replicas(facts)?).ok()?;
        let isr = self.leader.partition.with_followers(|leader, _| leader.partition().isr.clone());
        let isr = isr.ok()?;
        let absent = awaited.iter().filter(|id| !isr.contains(id)).map(ToString::to_string);
        let absent = Some(absent.collect::<Vec<_>>().join(", ")).filter(|ids| !ids.is_empty())?;
        Some(format!("Waiting for broker {absent}: start it, or reassign the partition."))
    }
}

impl MirrorMetadataManager {
    pub(crate) fn new(
        replicas: Arc<ReplicaManager>,
        sources: Arc<Sources>,
        lifetime: Arc<Lifetime>,
    ) -> Self {
        let settings = &replicas.settings;
        let retry = RetryPolicy {
            initial_backoff: settings.get(keys::MIRROR_FAILED_RETRY_INITIAL_BACKOFF_MS),
            max_backoff: settings.get(keys::MIRROR_FAILED_RETRY_MAX_BACKOFF_MS),
            max_attempts: settings.get(keys::MIRROR_FAILED_RETRY_MAX_ATTEMPTS),
        };
        let (partitions, fetchers, reports, round_ended) = Default::default();
        Self { replicas, sources, lifetime, retry, partitions, fetchers, reports, round_ended }
    }

    /// Describes a partition as it is now, less its open transactions. Returns `None` if it is not
    /// led here.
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
        let is_damaged = entry.leader.reader().has_lost_records();
        let source_end = source_end.filter(|_| !is_damaged);
        if is_damaged {
            described.synchronous_since = Default::default();
        }
        if is_damaged && described.error_message.is_none() {
            described.failure = FailureKind::Destination;
            described.error_message = Some("The copy is damaged, and is being repaired.".into());
        }
        described.leader_epoch = facts.leader_epoch;
        described.source_offset = source_end.unwrap_or(Offset::NONE);
        described.destination_offset = match described.cut_offset.known() {
            Some(cut) => cut,
            None => entry.leader.reader().offsets().high_watermark,
        };
        entry.leader.stats.describe(&mut described);
        if let Some(absence) = entry.absence(&facts) {
            described.failure = FailureKind::Destination;
            described.error_message = Some(absence);
        }
        Some(described)
    }

    /// Returns whether the source has lately shown that its log continues the copy.
    pub fn is_confirmed(&self, name: &TopicPartition) -> bool {
        let partitions = self.partitions.lock();
        let copy = partitions.get(name).and_then(|entry| entry.copy.as_ref());
        copy.is_some_and(|(copy, _)| copy.is_confirmed())
    }

    /// Returns whether the log holds only what the source had.
    pub fn is_aligned(&self, name: &TopicPartition) -> bool {
        let is_aligned = |entry: &LedPartition| {
            entry.facts(self.retry).is_some_and(|(facts, _)| entry.lifecycle.is_aligned(&facts))
        };
        self.partitions.lock().get(name).is_some_and(is_aligned)
    }

    /// Completes when any state may have changed. It counts from its creation.
    pub fn round_ended(&self) -> Notified<'_> {
        self.round_ended.notified()
    }
}

type StepBatch = (Arc<SourceCluster>, Vec<StepTask>);

impl MirrorMetadataManager {
    pub(crate) async fn run(self: Arc<Self>) {
        let mut images = self.replicas.metadata.subscribe();
        let mut seen = Arc::new(ClusterImage::default());
        let mut jobs = FuturesUnordered::new();
        loop {
            let image = images.borrow_and_update().clone();
            if !Arc::ptr_eq(&image, &seen) {
                self.follow_image(&image);
                seen = image;
            }
            self.take_reports();
            let (batches, wake_at) = self.plan();
            for (source, tasks) in batches {
                jobs.push(steps::perform(self.replicas.clone(), source, tasks));
            }
            self.round_ended.notify_waiters();
            tokio::select! {
                Some(mut outcomes) = jobs.next() => {
                    while let Some(Some(more)) = jobs.next().now_or_never() {
                        outcomes.extend(more);
                    }
                    self.finish( outcomes);
                }
                Ok(()) = images.changed() => {}
                () = self.reports.arrived.notified() => {}
                () = tokio::time::sleep_until(wake_at.unwrap_or_else(clock::instant).into()), if wake_at.is_some() => {}
            }
        }
    }

    /// Takes up the mirrored partitions that this broker has come to lead, and drops the others.
    fn follow_image(&self, new: &ClusterImage) {
        self.sources.update();
        self.fetchers.forget_retired();
        let mut partitions = self.partitions.lock();
        partitions.retain(|_, entry| entry.leader.leadership().is_ok());
        // All topics are looked at, since a log that the disk refused at first comes with no change
        // of its topic.
        for topic in new.topics() {
            for index in
                0..topic.mirror.as_ref().map_or(0, |topic_mirror| topic_mirror.partition_count)
            {
                let name = TopicPartition::new(topic.name.clone(), index);
                if !partitions.contains_key(&name)
                    && let Some(leader) = self.replicas.get(&name).and_then(MirrorLeader::begin)
                {
                    let (leader, lifecycle) = (Arc::new(leader), Lifecycle::default());
                    partitions
                        .insert(name, LedPartition { leader, lifecycle, busy: false, copy: None });
                }
            }
        }
    }

    fn take_reports(&self) {
        let (mut partitions, now) = (self.partitions.lock(), clock::instant());
        for (copy, report) in self.reports.take() {
            let event = match report {
                Report::Fetched => Event::Fetched,
                Report::Audited => Event::Audited,
                Report::Synchronous(term, since) => Event::Synchronous(term, since),
                Report::Halted(halt) => Event::Halted(halt),
            };
            let is_current = |entry: &&mut LedPartition| {
                entry.copy.as_ref().is_some_and(|(current, _)| Arc::ptr_eq(current, &copy))
            };
            if let Some(entry) = partitions.get_mut(&copy.name).filter(is_current) {
                entry.lifecycle.on(event, now);
            }
        }
    }

    /// The steps that are due, in batches, and when the next one is.
    fn plan(&self) -> (Vec<StepBatch>, Option<Instant>) {
        let (sources, image) = (self.sources.all(), self.replicas.metadata.image());
        // The round draws only once, so that partitions that failed together are retried in one
        // batch.
        let (now, chance) = (clock::instant(), rand::random());
        let mut batches = HashMap::<_, StepBatch>::new();
        let mut wake_at = None;
        for entry in self.partitions.lock().values_mut().filter(|entry| !entry.busy) {
            let Some((mut facts, topic_mirror)) = entry.facts(self.retry) else { continue };
            let Some(source) = sources.get(&topic_mirror.mirror) else { continue };
            facts.on_trim = source.config.on_trim;
            let topic = image.topic_by_id(topic_mirror.topic_id);
            let unclean = topic.and_then(|it| {
                it.configs.get(topic_keys::MIRROR_UNCLEAN_LEADER_ELECTION_ENABLE.name())
            });
            facts.follow_unclean = unclean
                .map_or(source.config.follow_unclean, |value| value.eq_ignore_ascii_case("true"));
            let is_outdated = |(copy, from): &(Arc<PartitionCopy>, _)| {
                !Arc::ptr_eq(from, source) || copy.sync_term() != facts.sync_term
            };
            if entry.copy.as_ref().is_some_and(is_outdated) {
                entry.lifecycle.on(Event::Interrupted, now);
            }
            let Some(step) = entry.lifecycle.next(&facts, now, chance) else {
                wake_at = wake_at.into_iter().chain(entry.lifecycle.wake_at()).min();
                continue;
            };
            if step == Step::StopFetching {
                entry.copy.take().iter().for_each(|(copy, _)| copy.close());
            }
            let changes_log = matches!(
                step,
                Step::Truncate { .. }
                    | Step::MeasureCut { .. }
                    | Step::Seal { .. }
                    | Step::Release { .. }
            );
            assert!(!changes_log || entry.copy.is_none(), "{step:?} would race with a fetcher");
            entry.busy = true;
            let key = (source.mirror.as_str(), discriminant(&step));
            let task = StepTask {
                leader: entry.leader.clone(),
                topic_mirror,
                epoch: facts.leader_epoch,
                step,
            };
            batches.entry(key).or_insert_with(|| (source.clone(), Vec::new())).1.push(task);
        }
        (batches.into_values().collect(), wake_at)
    }

    fn finish(&self, outcomes: Vec<(StepTask, StepOutcome)>) {
        let (mut partitions, now) = (self.partitions.lock(), clock::instant());
        let mut to_fetch = Vec::<(Arc<SourceCluster>, Vec<_>)>::new();
        let mut news = HashMap::<_, (TopicPartition, usize)>::new();
        for (StepTask { leader, topic_mirror, .. }, outcome) in outcomes {
            let name = leader.name();
            let entry = partitions.get_mut(name);
            let Some(entry) = entry.filter(|entry| Arc::ptr_eq(&entry.leader, &leader)) else {
                continue;
            };
            let event = match outcome {
                StepOutcome::Event(event) => event,
                StepOutcome::Fetch(source, cursor) => {
                    let reports = self.reports.clone();
                    let keys_in_doubt = entry.lifecycle.has_keys_in_doubt();
                    let synchrony = entry.facts(self.retry).and_then(|(facts, _)| {
                        let since = entry.lifecycle.synchronous_since(&facts);
                        Some(Synchrony::new(facts.sync_term?, since.is_some()))
                    });
                    let copy =
                        PartitionCopy::new(leader.clone(), keys_in_doubt, synchrony, reports);
                    let copy = Arc::new(copy);
                    if keys_in_doubt {
                        let audit = audit::run(source.clone(), copy.clone());
                        self.lifetime.spawn_vital("an audit of a mirror's keys", audit);
                    }
                    entry.copy = Some((copy.clone(), source.clone()));
                    let state =
                        MirrorFetchState::new(copy, cursor, topic_mirror.source_topic_id.known());
                    match to_fetch.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &source)) {
                        Some((_, states)) => states.push(state),
                        None => to_fetch.push((source, vec![state])),
                    }
                    Event::FetchingStarted
                }
            };
            if let Event::Stored(stored) = &event {
                let error = stored.error.clone().filter(|_| stored.state == MirrorState::Failed);
                news.entry((topic_mirror.mirror.clone(), stored.state, error))
                    .or_insert((name.clone(), 0))
                    .1 += 1;
            }
            entry.busy = false;
            entry.lifecycle.on(event, now);
        }
        for (source, mut states) in to_fetch {
            states.sort_by(|a, b| a.copy.name.cmp(&b.copy.name));
            let start = || MirrorFetcherManager::start(&source, &self.replicas, &self.lifetime);
            // The queue of a retired source is closed, and the next round gives its partitions to another.
            let _ = self.fetchers.get_or_start(&source, start).send(states);
        }
        for ((mirror, state, error), (first, count)) in news {
            match error {
                Some(error) => {
                    tracing::warn!(mirror, %first, count, "partitions are {state}: {error}")
                }
                None => tracing::info!(mirror, %first, count, "partitions are {state}"),
            }
        }
    }
}
