//! Does one kind of lifecycle step for many partitions of one mirror at once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_env::blocking;
use ferry_replica::ReplicaManager;
use ferry_wire::{ApiError, Offset};
use futures::future::join_all;
use kafka_protocol::ResponseError;

use super::lifecycle::steps::{Event, Step};
use super::task::{StepTask, on_each_log};
use super::{alignment, promotion};
use crate::channel::MirrorChannel;
use crate::copy::MirrorLeader;
use crate::fetcher::validation::Cursor;
use crate::fetcher::validation::mark::BatchMark;
use crate::protocol::calls::{
    EpochRaise, KeyedState, MirrorChange, ReadMirrorStatesRequest, WriteMirrorStatesRequest,
};
use crate::protocol::failure::failed_here;
use crate::source::SourceCluster;

/// How long partitions whose replicas have come wait for the others of their batch.
const REPLICA_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) enum StepOutcome {
    Event(Event),
    /// The log is ready to be fetched into.
    Fetch(Arc<SourceCluster>, Cursor),
}

/// The tasks' steps are all of one kind.
pub(crate) async fn perform(
    replicas: Arc<ReplicaManager>,
    source: Arc<SourceCluster>,
    tasks: Vec<StepTask>,
) -> Vec<(StepTask, StepOutcome)> {
    let (channel, mirror) = (&source.channel, &source.mirror);
    let events = match tasks.first().map(|task| &task.step) {
        None => Ok(Vec::new()),
        Some(Step::Load) => load(channel, mirror, &tasks).await,
        Some(Step::Store(_)) => store(channel, mirror, &tasks).await,
        Some(Step::Align { .. }) => Ok(alignment::align(&source, &tasks).await),
        Some(Step::Locate) => Ok(alignment::locate(&source, &tasks).await),
        Some(Step::RaiseEpoch(_)) => raise_epochs(channel, mirror, &tasks).await,
        Some(Step::AwaitReplicas { .. }) => Ok(join_all(tasks.iter().map(await_replicas)).await),
        Some(Step::StartFetching { .. }) => {
            let outcomes = start_fetching(&source, &tasks).await;
            return tasks.into_iter().zip(outcomes).collect();
        }
        Some(Step::StopFetching) => {
            let pass =
                |leader: &MirrorLeader, _| leader.partition.with_log(|_| Event::FetchingStopped);
            Ok(on_each_log(&tasks, pass).await)
        }
        Some(Step::Truncate { .. } | Step::MeasureCut { .. } | Step::Seal { .. }) => {
            Ok(change_logs(&replicas, &tasks).await)
        }
        Some(Step::Release { .. }) => promotion::release(channel, mirror, &tasks).await,
    };
    let events = events.unwrap_or_else(|error| {
        tracing::warn!(mirror, "will try again: {error}");
        vec![Event::Interrupted; tasks.len()]
    });
    tasks.into_iter().zip(events.into_iter().map(StepOutcome::Event)).collect()
}

async fn load(
    channel: &MirrorChannel,
    mirror: &str,
    tasks: &[StepTask],
) -> Result<Vec<Event>, ApiError> {
    let keys = tasks.iter().map(StepTask::key).collect();
    let request = ReadMirrorStatesRequest { mirror: mirror.into(), keys };
    let reply = channel.ask_coordinator(mirror, request).await?;
    let mut states: HashMap<_, _> = reply.states.into_iter().map(|it| (it.key, it.state)).collect();
    Ok(tasks.iter().map(|task| Event::Loaded(states.remove(&task.key()))).collect())
}

async fn store(
    channel: &MirrorChannel,
    mirror: &str,
    tasks: &[StepTask],
) -> Result<Vec<Event>, ApiError> {
    let write = |task: &StepTask| match &task.step {
        Step::Store(state) => Some(KeyedState { key: task.key(), state: state.clone() }),
        _ => None,
    };
    let states: Vec<_> = tasks.iter().filter_map(write).collect();
    let request = WriteMirrorStatesRequest { mirror: mirror.into(), states: states.clone() };
    let reply = channel.ask_coordinator(mirror, request).await?;
    let event = |(place, written): (usize, KeyedState)| match reply.taken.get(place) {
        Some(true) => Event::Stored(written.state),
        _ => Event::Interrupted,
    };
    Ok(states.into_iter().enumerate().map(event).collect())
}

async fn raise_epochs(
    channel: &MirrorChannel,
    mirror: &str,
    tasks: &[StepTask],
) -> Result<Vec<Event>, ApiError> {
    let raise = |task: &StepTask| {
        let Step::RaiseEpoch(to) = task.step else { return None };
        let (topic_id, partition) = (task.topic_mirror.topic_id, task.leader.name().partition);
        Some(EpochRaise { topic_id, partition, from: task.epoch, to })
    };
    let raises = MirrorChange::RaiseEpochs(tasks.iter().filter_map(raise).collect());
    channel.change(mirror, raises).await.map(|_| vec![Event::Decided; tasks.len()])
}

async fn await_replicas(task: &StepTask) -> Event {
    let all = task.step == Step::AwaitReplicas { all: true };
    let have_come = || task.leader.is_replicated(all);
    let arrival = async {
        loop {
            let changed = task.leader.partition.changed();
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

async fn start_fetching(source: &Arc<SourceCluster>, tasks: &[StepTask]) -> Vec<StepOutcome> {
    let opened = on_each_log(tasks, |leader, step| match step {
        Step::StartFetching { origin } => open_cursor(leader, origin),
        _ => unreachable!("a batch has one kind of step"),
    });
    let outcome = |opened| match opened {
        Ok(cursor) => StepOutcome::Fetch(source.clone(), cursor),
        Err(error) => StepOutcome::Event(Event::Halted(failed_here(&error))),
    };
    opened.await.into_iter().map(outcome).collect()
}

async fn change_logs(replicas: &Arc<ReplicaManager>, tasks: &[StepTask]) -> Vec<Event> {
    let changed = on_each_log(tasks, |leader, step| match step {
        Step::Truncate { to, first } => {
            alignment::truncate(leader, to, first).map(Event::Truncated)
        }
        Step::MeasureCut { stop_epoch, origin } => {
            let (offset, epoch) = promotion::measure_cut(leader, stop_epoch, origin)?;
            Ok(Event::CutMeasured { offset, epoch })
        }
        Step::Seal { is_synchronous } => {
            promotion::seal(leader, is_synchronous).map(|()| Event::Sealed)
        }
        _ => unreachable!("a batch has one kind of step"),
    });
    let changed = changed.await;
    // After a stop no fetch could restore a log start that a crash takes, and after a truncation
    // an old start would hide the records that come next.
    let replicas = replicas.clone();
    let partitions = Vec::from_iter(tasks.iter().map(|task| task.leader.partition.clone()));
    let checkpoint = move || replicas.checkpoint_log_starts(partitions.iter().map(|it| &**it));
    let checkpointed = blocking(checkpoint).await;
    let checkpointed = checkpointed
        .map_err(|error| ApiError::new(ResponseError::KafkaStorageError, error.to_string()));
    let event = |event: Result<Event, ApiError>| {
        checkpointed.clone().and(event).unwrap_or_else(|error| Event::Halted(failed_here(&error)))
    };
    changed.into_iter().map(event).collect()
}

/// Readies the log to be fetched into from `origin` or its end, whichever is later.
fn open_cursor(leader: &MirrorLeader, origin: Offset) -> Result<Cursor, ApiError> {
    leader.with_log(|log, leadership| {
        if log.offsets().end < origin {
            log.restart_at(origin)?;
        }
        let offsets = log.offsets();
        let held_end = leader.reader().end_of_batches_before(offsets.end)?;
        let last = leader.batch_before(held_end, |batch| BatchMark::from(&*batch))?;
        Ok(Cursor::new(offsets.start, offsets.end, last, leadership.epoch))
    })
}
