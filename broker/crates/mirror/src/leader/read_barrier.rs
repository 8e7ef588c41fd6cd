//! The read barrier: what a reader may be told of the end of a mirrored partition.
//!
//! A position past the copy's end is normal, since its consumer may have just come from the source.
//! So an answer that depends on the end waits until the copy has what the source had when it was
//! asked for. Those who wait at the same time share one call to the source.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{EpochEnd, OffsetSpec};
use ferry_wire::mirror::{DesiredState, FailureKind, MirrorState, MirroredPartition, Whose};
use ferry_wire::{LeaderEpoch, Offset, TopicPartition};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::manager::MirrorMetadataManager;
use crate::source::SourceCluster;
use crate::source::registry::PerSource;

/// Each call to the source may take this long.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
/// A source is taken for lost once none of its brokers has answered for this long. Some clients
/// read nothing until they have the latest offset, and a standby must be readable in a disaster.
const LOST_AFTER: Duration = Duration::from_secs(20);
/// How long an end that the source told spares a fetch the question. The source may truncate.
const END_LIFE: Duration = Duration::from_secs(10);
/// Failures that are further apart are not known to be of one outage.
const OUTAGE_GAP: Duration = Duration::from_secs(60);

/// What there is of a partition beyond its copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Upstream {
    /// Nothing will come: the partition is stopping, or the source no longer has this log.
    Nothing,
    /// The source has this high watermark, as of some time after the question.
    EndsAt(Offset),
    Unknown,
    /// The source has been silent for [`LOST_AFTER`].
    Lost,
}

pub struct ReadBarrier {
    manager: Arc<MirrorMetadataManager>,
    rounds: PerSource<Arc<Rounds>>,
}

/// The calls that the barrier makes to one source.
#[derive(Default)]
struct Rounds {
    /// It is held through a round of calls.
    turn: tokio::sync::Mutex<()>,
    state: Mutex<RoundsState>,
}

#[derive(Default)]
struct RoundsState {
    /// What the next round must ask about.
    wanted: BTreeSet<TopicPartition>,
    /// Each partition's last answer, and when its round began.
    ends: HashMap<TopicPartition, (Instant, Option<Offset>)>,
    /// The first and the last of the rounds in a row that reached no broker.
    outage: Option<(Instant, Instant)>,
}

impl RoundsState {
    fn outage(&self) -> Option<(Instant, Instant)> {
        self.outage.filter(|(_, last)| last.elapsed() < OUTAGE_GAP)
    }

    fn end_since(&self, name: &TopicPartition, asked: Instant) -> Option<Option<Offset>> {
        self.ends.get(name).filter(|(began, _)| *began >= asked).map(|(_, end)| *end)
    }
}

/// A partition that is being copied, or may be again.
struct Mirrored {
    source: Arc<SourceCluster>,
    described: MirroredPartition,
}

struct Round {
    /// The last round, a moment ago, reached no broker.
    is_in_outage: bool,
    ended: tokio::sync::oneshot::Receiver<()>,
}

impl ReadBarrier {
    pub(crate) fn new(manager: Arc<MirrorMetadataManager>) -> Self {
        Self { manager, rounds: PerSource::default() }
    }

    fn rounds_of(&self, source: &Arc<SourceCluster>) -> Arc<Rounds> {
        self.rounds.get_or_start(source, Arc::default)
    }

    /// Asks the sources of the partitions, and waits for them until `deadline`.
    pub async fn upstreams(&self, names: &[TopicPartition], deadline: Instant) -> Vec<Upstream> {
        let asked = Instant::now();
        let copies: Vec<_> = names.iter().map(|name| self.mirrored(name)).collect();
        let sources = names.iter().zip(&copies).filter_map(|(name, copy)| {
            copy.as_ref().map(|copy| (copy.source.clone(), name.clone()))
        });
        let rounds = by_source(sources).map(|(source, names)| {
            let is_in_sight = copies.iter().flatten().any(|it| it.described.lag().is_some());
            let round = self.begin_round(source, names, asked);
            // Nobody waits for a source that was just found to be down.
            async move {
                if is_in_sight || !round.is_in_outage {
                    _ = timeout_at(deadline, round.ended).await;
                }
            }
        });
        join_all(rounds).await;
        let upstream = |(name, copy): (&TopicPartition, Option<Mirrored>)| {
            let Some(Mirrored { source, described }) = copy else { return Upstream::Nothing };
            let rounds = self.rounds_of(&source);
            let state = rounds.state.lock();
            let is_lost = state.outage().is_some_and(|(first, last)| last - first >= LOST_AFTER);
            match state.end_since(name, asked).flatten() {
                Some(end) => Upstream::EndsAt(end),
                None if is_lost && described.lag().is_none() => Upstream::Lost,
                None => Upstream::Unknown,
            }
        };
        names.iter().zip(copies).map(upstream).collect()
    }

    /// Waits until `deadline` for each copy to have what its source has now. Gives
    /// [`Upstream::Nothing`] for those that do.
    pub async fn pass(&self, names: &[TopicPartition], deadline: Instant) -> Vec<Upstream> {
        let mut upstreams = self.upstreams(names, deadline).await;
        for (name, upstream) in names.iter().zip(&mut upstreams) {
            if let Upstream::EndsAt(end) = *upstream
                && timeout_at(deadline, self.reaches(name, end)).await == Ok(true)
            {
                *upstream = Upstream::Nothing;
            }
        }
        upstreams
    }

    /// Returns whether each fetch past the end of a copy may yet find its records. It may, unless
    /// the source too says that its offset is out of range.
    pub async fn may_come(&self, fetches: &[(TopicPartition, Offset)]) -> Vec<bool> {
        let was_reached = |(name, offset): &(TopicPartition, Offset)| {
            self.mirrored(name).is_some_and(|Mirrored { source, described }| {
                let told = self.rounds_of(&source).state.lock().ends.get(name).copied();
                let told = told.filter(|(began, _)| began.elapsed() < END_LIFE).and_then(|it| it.1);
                told.max(described.source_offset.known()) >= Some(*offset)
            })
        };
        let doubted: Vec<_> = fetches.iter().filter(|fetch| !was_reached(fetch)).collect();
        let names: Vec<_> = doubted.iter().map(|(name, _)| name.clone()).collect();
        let upstreams = self.upstreams(&names, Instant::now() + CALL_TIMEOUT).await;
        let verdicts = doubted.iter().zip(upstreams).map(|(fetch, upstream)| async move {
            let is_out_of_range = match upstream {
                Upstream::Nothing => true,
                // A new leader's high watermark may trail what the last one has served.
                Upstream::EndsAt(end) if end < fetch.1 => {
                    self.source_log_end(&fetch.0).await.is_some_and(|end| end < fetch.1)
                }
                _ => false,
            };
            is_out_of_range.then_some(*fetch)
        });
        let refused: BTreeSet<_> = join_all(verdicts).await.into_iter().flatten().collect();
        fetches.iter().map(|fetch| !refused.contains(fetch)).collect()
    }

    /// Returns where these epochs end on the sources, as far as those will say.
    pub async fn source_epoch_ends(
        &self,
        epochs: Vec<(TopicPartition, LeaderEpoch)>,
    ) -> HashMap<TopicPartition, EpochEnd> {
        let sources = epochs.into_iter().filter_map(|it| Some((self.mirrored(&it.0)?.source, it)));
        let asked = by_source(sources).map(|(source, epochs)| async move {
            let cluster = source.cluster.with_timeout(CALL_TIMEOUT);
            cluster.ends_of_epochs(&epochs.into_iter().collect(), None).await
        });
        let answers = join_all(asked).await.into_iter().flatten();
        answers.filter_map(|(name, end)| Some((name, end.ok()??))).collect()
    }

    /// The high watermarks of the partitions' own sources, whatever state their mirrors are in.
    pub async fn source_ends(&self, names: &[TopicPartition]) -> HashMap<TopicPartition, Offset> {
        let image = self.manager.replicas.metadata.image();
        let sources = names.iter().filter_map(|name| {
            let topic_mirror = image.topic(&name.topic)?.mirror.as_ref()?;
            Some((self.manager.sources.get(&topic_mirror.mirror).ok()?, name.clone()))
        });
        let asked = by_source(sources)
            .map(|(source, names)| async move { ask(&source, &names, Whose::Copy).await });
        join_all(asked).await.into_iter().flatten().flatten().collect()
    }

    fn mirrored(&self, name: &TopicPartition) -> Option<Mirrored> {
        use FailureKind::{Diverged, SourceTopicDeleted, SourceTopicRecreated};
        let topic_mirror =
            self.manager.replicas.leader(name).ok()?.leadership().ok()?.topic.mirror.clone();
        let topic_mirror =
            topic_mirror.filter(|topic_mirror| topic_mirror.desired != DesiredState::Stopped)?;
        let described = self.manager.describe(name);
        let described = described.unwrap_or_else(|| MirroredPartition::unknown(name.partition));
        if matches!(described.failure, Diverged | SourceTopicDeleted | SourceTopicRecreated) {
            return None;
        }
        Some(Mirrored { source: self.manager.sources.get(&topic_mirror.mirror).ok()?, described })
    }

    /// The round is a task of its own, so that it outlasts a waiter who gives up.
    fn begin_round(
        &self,
        source: Arc<SourceCluster>,
        names: Vec<TopicPartition>,
        asked: Instant,
    ) -> Round {
        let outage = {
            let rounds = self.rounds_of(&source);
            let mut state = rounds.state.lock();
            state.wanted.extend(names.iter().cloned());
            state.outage()
        };
        let ((end, ended), barrier) = (tokio::sync::oneshot::channel(), self.rounds_of(&source));
        self.manager.lifetime.spawn(async move {
            let _end = end;
            let _turn = barrier.turn.lock().await;
            let began = Instant::now();
            let wanted = {
                let mut state = barrier.state.lock();
                if names.iter().all(|name| state.end_since(name, asked).is_some()) {
                    return;
                }
                Vec::from_iter(std::mem::take(&mut state.wanted))
            };
            let ends = ask(&source, &wanted, Whose::Origin).await;
            let (mut state, now) = (barrier.state.lock(), Instant::now());
            state.outage = ends.is_none().then(|| (state.outage().map_or(began, |it| it.0), now));
            for name in wanted {
                let end = ends.as_ref().and_then(|ends| ends.get(&name).copied());
                state.ends.insert(name, (began, end));
            }
        });
        Round { is_in_outage: outage.is_some_and(|(_, last)| last.elapsed() < CALL_TIMEOUT), ended }
    }

    /// Waits for the copy to reach `end`. Returns false as soon as it is clear that waiting will
    /// not help.
    async fn reaches(&self, name: &TopicPartition, end: Offset) -> bool {
        let Ok(partition) = self.manager.replicas.leader(name) else { return false };
        loop {
            let changed = partition.changed();
            let Some(Mirrored { described, .. }) = self.mirrored(name) else { return true };
            // Until a log that was here before is aligned, its offsets may hold other records.
            if partition.reader().offsets().high_watermark >= end {
                return self.manager.is_aligned(name);
            }
            if described.state == MirrorState::Paused || described.needs_operator {
                return false;
            }
            changed.await;
        }
    }

    async fn source_log_end(&self, name: &TopicPartition) -> Option<Offset> {
        let cluster = self.mirrored(name)?.source.cluster.with_timeout(CALL_TIMEOUT);
        let ends = cluster.list_offsets(std::slice::from_ref(name), OffsetSpec::LogEnd).await;
        ends.all().ok()?.remove(name)
    }
}

/// The ends that the source tells. Returns `None` if no broker of it answers.
async fn ask(
    source: &SourceCluster,
    names: &[TopicPartition],
    whose: Whose,
) -> Option<HashMap<TopicPartition, Offset>> {
    let cluster = source.cluster.with_timeout(CALL_TIMEOUT);
    let survey = || cluster.survey(Some(&[]));
    let (metadata, _) = cluster.retrying(survey).await.ok()?;
    source.check_identity(&metadata.cluster_id).await.ok()?;
    let ends = cluster.ends_of(names, whose).await.into_iter();
    Some(ends.filter_map(|(name, end)| Some((name, end.ok()??))).collect())
}

fn by_source<T>(
    items: impl Iterator<Item = (Arc<SourceCluster>, T)>,
) -> impl Iterator<Item = (Arc<SourceCluster>, Vec<T>)> {
    let mut grouped = BTreeMap::new();
    for (source, item) in items {
        grouped.entry(source.mirror.clone()).or_insert((source, Vec::new())).1.push(item);
    }
    grouped.into_values()
}
