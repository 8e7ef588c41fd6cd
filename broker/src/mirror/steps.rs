//! Does one kind of lifecycle step for many partitions of one mirror at once.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;

use ferry_client::{ClientError, OffsetSpec};
use ferry_metadata::records::TopicMirror;
use ferry_mirror::{Cursor, Event, Halt, StateKey, Step};
use ferry_wire::mirror::FailureKind;
use ferry_wire::{ApiError, LeaderEpoch};
use futures::{StreamExt, stream};
use kafka_protocol::ResponseError;

use super::router::check_topic_id;
use super::source::{Source, unavailable};
use super::{copy, states};
use crate::node::{Node, blocking};
use crate::replicas::Partition;

/// Syncs mostly wait for the disk, which does better with several at once.
const LOGS_AT_ONCE: usize = 32;
/// A partition whose leader does not answer fails alone after this, and is retried.
const ALIGNMENT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Task {
    pub partition: Arc<Partition>,
    pub tie: Arc<TopicMirror>,
    pub step: Step,
    pub bytes_copied: Arc<AtomicI64>,
}

impl Task {
    fn key(&self) -> StateKey {
        let TopicMirror { mirror, topic_id, .. } = &*self.tie;
        let partition = self.partition.name().partition;
        StateKey { mirror: mirror.clone(), topic_id: *topic_id, partition }
    }
}

#[derive(Clone)]
pub(super) enum Outcome {
    Event(Event),
    /// The log is ready to be fetched into.
    Fetch(Arc<Source>, Cursor),
}

/// The tasks' steps are all of one kind.
pub(super) async fn perform(
    node: Arc<Node>,
    source: Arc<Source>,
    tasks: Vec<Task>,
) -> Vec<(Task, Outcome)> {
    let events = match tasks.first().map(|task| &task.step) {
        None => Ok(Vec::new()),
        Some(Step::Load) => load(&node, &source, &tasks).await,
        Some(Step::Store(_)) => store(&node, &source, &tasks).await,
        Some(Step::Align) => Ok(align(&node, &source, &tasks).await),
        Some(Step::RaiseEpoch(_)) => raise_epochs(&node, &tasks).await,
        Some(Step::StartFetching { .. }) => {
            let outcomes = start_fetching(&source, &tasks).await;
            return tasks.into_iter().zip(outcomes).collect();
        }
        Some(Step::StopFetching) => {
            Ok(on_each_log(&tasks, |log, _| log.with_log(|_| Event::FetchingStopped)).await)
        }
        Some(Step::MeasureCut) => Ok(measure_cuts(&node, &tasks).await),
        Some(Step::Seal { .. }) => Ok(seal(&node, &tasks).await),
        Some(Step::Release) => release(&node, &source, &tasks).await,
    };
    let events = events.unwrap_or_else(|error| {
        tracing::warn!(mirror = source.mirror, "will try again: {error}");
        vec![Event::Interrupted; tasks.len()]
    });
    tasks.into_iter().zip(events.into_iter().map(Outcome::Event)).collect()
}

async fn on_each_log<T: Send + 'static>(tasks: &[Task], work: fn(&Partition, Step) -> T) -> Vec<T> {
    let jobs: Vec<_> =
        tasks.iter().map(|task| (task.partition.clone(), task.step.clone())).collect();
    let run = |(partition, step): (Arc<Partition>, Step)| blocking(move || work(&partition, step));
    stream::iter(jobs).map(run).buffered(LOGS_AT_ONCE).collect().await
}

fn failed_here(error: &ApiError) -> Event {
    Event::Halted(Halt::failed(FailureKind::Destination, format!("The local log failed: {error}.")))
}

async fn load(node: &Node, source: &Source, tasks: &[Task]) -> Result<Vec<Event>, ApiError> {
    let states = states::read(node, &source.mirror, tasks.iter().map(Task::key).collect()).await?;
    Ok(states.into_iter().map(Event::Loaded).collect())
}

async fn store(node: &Node, source: &Source, tasks: &[Task]) -> Result<Vec<Event>, ApiError> {
    let write = |task: &Task| match &task.step {
        Step::Store(state) => Some((task.key(), state.clone())),
        _ => None,
    };
    let writes: Vec<_> = tasks.iter().filter_map(write).collect();
    let taken = states::write(node, &source.mirror, &writes).await?;
    let event = |((_, state), taken)| if taken { Event::Stored(state) } else { Event::Interrupted };
    Ok(writes.into_iter().zip(taken).map(event).collect())
}

async fn align(node: &Node, source: &Source, tasks: &[Task]) -> Vec<Event> {
    let names = || tasks.iter().map(|task| task.partition.name());
    let topics = Vec::from_iter(BTreeSet::from_iter(names().map(|name| name.topic.to_string())));
    let (metadata, errors) = match source.survey(node, Some(&topics)).await {
        Ok(survey) => survey,
        Err(failure) => return vec![Event::Halted(Halt::Failed(failure)); tasks.len()],
    };
    let has_leader = |name: &&_| metadata.partition(name).is_some_and(|it| it.leader.is_some());
    let led: Vec<_> = names().filter(has_leader).cloned().collect();
    let cluster = source.cluster.with_timeout(ALIGNMENT_TIMEOUT);
    let mut starts =
        HashMap::<_, _>::from_iter(cluster.list_offsets(&led, OffsetSpec::Earliest).await);
    let mut aligned = |task: &Task| {
        let name = task.partition.name();
        check_topic_id(task.tie.source_topic_id.known(), &metadata, name)?;
        let start = starts.remove(name).unwrap_or_else(|| {
            let leaderless = || ClientError::refused(name, ResponseError::LeaderNotAvailable);
            Err(errors.get(&*name.topic).cloned().unwrap_or_else(leaderless))
        });
        let source_start = start.map_err(|error| Halt::Failed(unavailable(&error)))?;
        let epoch = metadata.partition(name).and_then(|partition| partition.leader_epoch);
        Ok(Event::Aligned { source_start, source_epoch: epoch.unwrap_or(LeaderEpoch::NONE) })
    };
    tasks.iter().map(|task| aligned(task).unwrap_or_else(Event::Halted)).collect()
}

async fn raise_epochs(node: &Node, tasks: &[Task]) -> Result<Vec<Event>, ApiError> {
    let raise = |task: &Task| match task.step {
        Step::RaiseEpoch(epoch) => {
            Some((task.tie.topic_id, task.partition.name().partition, epoch))
        }
        _ => None,
    };
    let raises: Vec<_> = tasks.iter().filter_map(raise).collect();
    let decided = node.controller.decide(move |controller| {
        for (topic, index, epoch) in raises {
            controller.raise_leader_epoch(topic, index, epoch)?;
        }
        Ok(())
    });
    decided.await.map(|()| vec![Event::Decided; tasks.len()])
}

async fn start_fetching(source: &Arc<Source>, tasks: &[Task]) -> Vec<Outcome> {
    let opened = on_each_log(tasks, |partition, step| match step {
        Step::StartFetching { origin } => copy::open_cursor(partition, origin),
        _ => unreachable!("a batch has one kind of step"),
    });
    let outcome = |opened| match opened {
        Ok(cursor) => Outcome::Fetch(source.clone(), cursor),
        Err(error) => Outcome::Event(failed_here(&error)),
    };
    opened.await.into_iter().map(outcome).collect()
}

async fn measure_cuts(node: &Arc<Node>, tasks: &[Task]) -> Vec<Event> {
    // From here on no fetch could restore a log start that a crash takes. Sealing reports a failure.
    let _ = checkpoint_log_starts(node).await;
    let measure = |task: &Task| {
        let log = task.partition.reader();
        let epoch = log.latest_epoch().unwrap_or(LeaderEpoch::NONE);
        Event::CutMeasured { offset: log.offsets().end, epoch }
    };
    tasks.iter().map(measure).collect()
}

pub(super) async fn checkpoint_log_starts(node: &Arc<Node>) -> Result<(), ApiError> {
    let node = node.clone();
    let written = blocking(move || node.replicas.checkpoint_log_starts()).await;
    written.map_err(|error| ApiError::new(ResponseError::KafkaStorageError, error.to_string()))
}

async fn seal(node: &Arc<Node>, tasks: &[Task]) -> Vec<Event> {
    if let Err(error) = checkpoint_log_starts(node).await {
        return vec![failed_here(&error); tasks.len()];
    }
    let ends = on_each_log(tasks, |partition, step| match step {
        Step::Seal { cut } => {
            let epoch = partition.leadership()?.epoch;
            let end = copy::seal(partition, cut)?;
            partition.with_log(|log| log.sync())?;
            Ok::<_, ApiError>((epoch, end))
        }
        _ => unreachable!("a batch has one kind of step"),
    });
    let mut events = Vec::with_capacity(tasks.len());
    for (task, end) in tasks.iter().zip(ends.await) {
        let replicated = async {
            let (epoch, end) = end?;
            task.partition.wait_for_commit(epoch, end).await
        };
        events.push(replicated.await.map_or_else(|error| failed_here(&error), |()| Event::Sealed));
    }
    events
}

async fn release(node: &Node, source: &Source, tasks: &[Task]) -> Result<Vec<Event>, ApiError> {
    let ids = on_each_log(tasks, |partition, _| partition.with_log(|log| log.max_producer_id()));
    let highest = ids.await.into_iter().flatten().max();
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for name in tasks.iter().map(|task| task.partition.name()) {
        topics.entry(name.topic.clone()).or_default().push(name.partition);
    }
    let (broker, mirror) = (node.id(), source.mirror.clone());
    let decided = node.controller.decide(move |controller| {
        // The reset keeps Ferry right without this, so an absurd id must not hold up the stop.
        if let Some(Err(error)) = highest.map(|id| controller.move_producer_ids_past(broker, id)) {
            tracing::warn!(mirror, "new producer ids may repeat mirrored ones: {error}");
        }
        topics.iter().try_for_each(|(topic, partitions)| {
            controller.release_mirror_partitions(&mirror, topic, partitions)
        })
    });
    decided.await.map(|()| vec![Event::Decided; tasks.len()])
}
