//! Does one kind of lifecycle step for many partitions of one mirror at once.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::records::TopicMirror;
use ferry_mirror::calls::{
    Change, EpochRaise, KeyedState, ReadMirrorStatesRequest, Release, ReleasedTopic,
    WriteMirrorStatesRequest,
};
use ferry_mirror::{Cursor, Event, Halt, StateKey, Step};
use ferry_wire::mirror::{FailureKind, MirrorCut, VouchedLog};
use ferry_wire::{ApiError, LeaderEpoch, ProducerId};
use futures::future::join_all;
use futures::{StreamExt, stream};
use kafka_protocol::ResponseError;

use super::source::Source;
use super::tenure::Tenure;
use super::{align, calls};
use crate::node::{Node, blocking};

/// Syncs mostly wait for the disk, which does better with several at once.
pub(super) const LOGS_AT_ONCE: usize = 32;
/// How long partitions whose replicas have come wait for the others of their batch.
const REPLICA_PATIENCE: Duration = Duration::from_millis(100);

pub(super) struct Task {
    pub tenure: Arc<Tenure>,
    pub tie: Arc<TopicMirror>,
    /// The leader epoch under which the step was chosen.
    pub epoch: LeaderEpoch,
    pub step: Step,
}

impl Task {
    pub fn vouched_log(&self) -> Option<VouchedLog> {
        self.tie.vouched_log(self.tenure.name().partition)
    }

    fn key(&self) -> StateKey {
        let TopicMirror { mirror, topic_id, .. } = &*self.tie;
        let partition = self.tenure.name().partition;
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
    let mirror = &source.mirror;
    let events = match tasks.first().map(|task| &task.step) {
        None => Ok(Vec::new()),
        Some(Step::Load) => load(&node, mirror, &tasks).await,
        Some(Step::Store(_)) => store(&node, mirror, &tasks).await,
        Some(Step::Align { .. }) => Ok(align::align(&node, &source, &tasks).await),
        Some(Step::Locate) => Ok(align::locate(&node, &source, &tasks).await),
        Some(Step::RaiseEpoch(_)) => raise_epochs(&node, mirror, &tasks).await,
        Some(Step::AwaitReplicas { .. }) => Ok(join_all(tasks.iter().map(await_replicas)).await),
        Some(Step::StartFetching { .. }) => {
            let outcomes = start_fetching(&source, &tasks).await;
            return tasks.into_iter().zip(outcomes).collect();
        }
        Some(Step::StopFetching) => {
            let pass = |tenure: &Tenure, _| tenure.partition.with_log(|_| Event::FetchingStopped);
            Ok(on_each_log(&tasks, pass).await)
        }
        Some(Step::Truncate { .. } | Step::MeasureCut { .. } | Step::Seal) => {
            Ok(change_logs(&node, &tasks).await)
        }
        Some(Step::Release { .. }) => release(&node, mirror, &tasks).await,
    };
    let events = events.unwrap_or_else(|error| {
        tracing::warn!(mirror, "will try again: {error}");
        vec![Event::Interrupted; tasks.len()]
    });
    tasks.into_iter().zip(events.into_iter().map(Outcome::Event)).collect()
}

async fn on_each_log<T: Send + 'static>(tasks: &[Task], work: fn(&Tenure, Step) -> T) -> Vec<T> {
    let jobs: Vec<_> = tasks.iter().map(|task| (task.tenure.clone(), task.step.clone())).collect();
    let run = |(tenure, step): (Arc<Tenure>, Step)| blocking(move || work(&tenure, step));
    stream::iter(jobs).map(run).buffered(LOGS_AT_ONCE).collect().await
}

pub(super) fn failed_here(error: &ApiError) -> Halt {
    Halt::failed(FailureKind::Destination, format!("The local log failed: {error}."))
}

async fn load(node: &Arc<Node>, mirror: &str, tasks: &[Task]) -> Result<Vec<Event>, ApiError> {
    let keys = tasks.iter().map(Task::key).collect();
    let request = ReadMirrorStatesRequest { mirror: mirror.into(), keys };
    let reply = calls::ask(node, calls::home(&node.metadata.image(), mirror)?, request).await?;
    let mut states: HashMap<_, _> = reply.states.into_iter().map(|it| (it.key, it.state)).collect();
    Ok(tasks.iter().map(|task| Event::Loaded(states.remove(&task.key()))).collect())
}

async fn store(node: &Arc<Node>, mirror: &str, tasks: &[Task]) -> Result<Vec<Event>, ApiError> {
    let write = |task: &Task| match &task.step {
        Step::Store(state) => Some(KeyedState { key: task.key(), state: state.clone() }),
        _ => None,
    };
    let states: Vec<_> = tasks.iter().filter_map(write).collect();
    let request = WriteMirrorStatesRequest { mirror: mirror.into(), states: states.clone() };
    let reply = calls::ask(node, calls::home(&node.metadata.image(), mirror)?, request).await?;
    let event = |(place, written): (usize, KeyedState)| match reply.taken.get(place) {
        Some(true) => Event::Stored(written.state),
        _ => Event::Interrupted,
    };
    Ok(states.into_iter().enumerate().map(event).collect())
}

async fn raise_epochs(
    node: &Arc<Node>,
    mirror: &str,
    tasks: &[Task],
) -> Result<Vec<Event>, ApiError> {
    let raise = |task: &Task| {
        let Step::RaiseEpoch(to) = task.step else { return None };
        let (topic_id, partition) = (task.tie.topic_id, task.tenure.name().partition);
        Some(EpochRaise { topic_id, partition, from: task.epoch, to })
    };
    let raises = Change::RaiseEpochs(tasks.iter().filter_map(raise).collect());
    calls::change(node, mirror, raises).await.map(|_| vec![Event::Decided; tasks.len()])
}

async fn await_replicas(task: &Task) -> Event {
    let all = task.step == Step::AwaitReplicas { all: true };
    let have_come = || task.tenure.is_replicated(all);
    let arrival = async {
        loop {
            let changed = task.tenure.partition.changed();
            if have_come() {
                return;
            }
            changed.await;
        }
    };
    // A follower that only truncates moves no offset here, so it is noticed at the time-out.
    let _ = tokio::time::timeout(REPLICA_PATIENCE, arrival).await;
    if have_come() { Event::Replicated } else { Event::Waiting }
}

async fn start_fetching(source: &Arc<Source>, tasks: &[Task]) -> Vec<Outcome> {
    let opened = on_each_log(tasks, |tenure, step| match step {
        Step::StartFetching { origin } => tenure.open_cursor(origin),
        _ => unreachable!("a batch has one kind of step"),
    });
    let outcome = |opened| match opened {
        Ok(cursor) => Outcome::Fetch(source.clone(), cursor),
        Err(error) => Outcome::Event(Event::Halted(failed_here(&error))),
    };
    opened.await.into_iter().map(outcome).collect()
}

async fn change_logs(node: &Arc<Node>, tasks: &[Task]) -> Vec<Event> {
    let changed = on_each_log(tasks, |tenure, step| match step {
        Step::Truncate { to, first } => tenure.truncate(to, first).map(Event::Truncated),
        Step::MeasureCut { stop_epoch, origin } => {
            let (offset, epoch) = tenure.measure_cut(stop_epoch, origin)?;
            Ok(Event::CutMeasured { offset, epoch })
        }
        Step::Seal => tenure.seal().map(|()| Event::Sealed),
        _ => unreachable!("a batch has one kind of step"),
    });
    let changed = changed.await;
    // After a stop no fetch could restore a log start that a crash takes, and after a truncation
    // an old start would hide the records that come next.
    let node = node.clone();
    let partitions = Vec::from_iter(tasks.iter().map(|task| task.tenure.partition.clone()));
    let checkpoint = move || node.replicas.checkpoint_log_starts(partitions.iter().map(|it| &**it));
    let checkpointed = blocking(checkpoint).await;
    let checkpointed = checkpointed
        .map_err(|error| ApiError::new(ResponseError::KafkaStorageError, error.to_string()));
    let event = |event: Result<Event, ApiError>| {
        checkpointed.clone().and(event).unwrap_or_else(|error| Event::Halted(failed_here(&error)))
    };
    changed.into_iter().map(event).collect()
}

async fn release(node: &Arc<Node>, mirror: &str, tasks: &[Task]) -> Result<Vec<Event>, ApiError> {
    let ids = on_each_log(tasks, |tenure, _| tenure.partition.with_log(|it| it.max_producer_id()));
    let highest_producer_id = ids.await.into_iter().flatten().max().unwrap_or(ProducerId::NONE);
    let mut topics = BTreeMap::new();
    for Task { tenure, tie, step, .. } in tasks {
        let (topic_id, run, partition) = (tie.topic_id, tie.run, tenure.name().partition);
        let empty = || ReleasedTopic { topic_id, run, ..Default::default() };
        let topic = topics.entry((topic_id, run)).or_insert_with(empty);
        topic.partitions.push(partition);
        if let Step::Release { cut: Some(cut) } = step {
            topic.cuts.push(MirrorCut { partition, ..*cut });
        }
    }
    let topics = topics.into_values().collect();
    let release = Release { broker: node.id(), highest_producer_id, topics };
    for warning in calls::change(node, mirror, Change::Release(release)).await?.errors {
        tracing::warn!(mirror, "{warning}");
    }
    Ok(vec![Event::Decided; tasks.len()])
}
