//! The steps that hold local logs against the source's.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{ClientError, Cluster, Isolation, Metadata, OffsetSpec};
use ferry_mirror::calls::TopicHistory;
use ferry_mirror::{
    Basis, BatchMark, Comparison, Event, Halt, LocalLog, Rewind, Search, Step, convert_old_formats,
    has_old_format,
};
use ferry_wire::{LeaderEpoch, Offset, TopicPartition};
use futures::{StreamExt, stream};
use kafka_protocol::ResponseError;

use super::reuse;
use super::router::check_topic_id;
use super::source::{Source, unavailable};
use super::steps::{LOGS_AT_ONCE, Task, failed_here};
use super::tenure::Tenure;
use crate::node::{Node, blocking};

/// A partition whose leader does not answer fails alone after this, and is retried.
const TIMEOUT: Duration = Duration::from_secs(10);

fn topics_of<'a>(tasks: impl IntoIterator<Item = &'a Task>) -> Vec<String> {
    let names = tasks.into_iter().map(|task| task.tenure.name().topic.to_string());
    Vec::from_iter(BTreeSet::from_iter(names))
}

fn source_epoch(metadata: &Metadata, name: &TopicPartition) -> Option<LeaderEpoch> {
    metadata.partition(name)?.leader_epoch
}

fn failed_there(error: &ClientError) -> Halt {
    Halt::Failed(unavailable(error))
}

pub(super) async fn align(node: &Arc<Node>, source: &Source, tasks: &[Task]) -> Vec<Event> {
    let (metadata, errors) = match source.survey(node, Some(&topics_of(tasks))).await {
        Ok(survey) => survey,
        Err(failure) => return vec![Event::Halted(Halt::Failed(failure)); tasks.len()],
    };
    let has_leader = |name: &&_| metadata.partition(name).is_some_and(|it| it.leader.is_some());
    let names = tasks.iter().map(|task| task.tenure.name());
    let led: Vec<_> = names.filter(has_leader).cloned().collect();
    let cluster = source.cluster.with_timeout(TIMEOUT);
    let mut starts =
        HashMap::<_, _>::from_iter(cluster.list_offsets(&led, OffsetSpec::Earliest).await);
    let was_here = |task: &&Task| task.tie.reused && task.step == Step::Align { first: true };
    let mut rewinds = rewinds(node, &cluster, tasks.iter().filter(was_here).collect()).await;
    let mut aligned = |task: &Task| {
        let name = task.tenure.name();
        check_topic_id(task.tie.source_topic_id.known(), &metadata, name)?;
        let start = starts.remove(name).unwrap_or_else(|| {
            let leaderless = || ClientError::refused(name, ResponseError::LeaderNotAvailable);
            Err(errors.get(&*name.topic).cloned().unwrap_or_else(leaderless))
        });
        Ok(Event::Aligned {
            source_start: start.map_err(|error| failed_there(&error))?,
            source_epoch: source_epoch(&metadata, name).unwrap_or(LeaderEpoch::NONE),
            rewind: rewinds.remove(name).transpose()?,
        })
    };
    tasks.iter().map(|task| aligned(task).unwrap_or_else(Event::Halted)).collect()
}

/// How much can stay of each log that was here before its start.
async fn rewinds(
    node: &Node,
    cluster: &Cluster,
    tasks: Vec<&Task>,
) -> HashMap<TopicPartition, Result<Rewind, Halt>> {
    let history = reuse::ask_history(node, cluster, topics_of(tasks.iter().copied())).await;
    let (mut bases, mut searches) = (Vec::new(), Vec::new());
    for task in &tasks {
        let basis = match &history {
            Ok(history) => basis_of(task, history.get(&*task.tenure.name().topic)).await,
            Err(error) => Err(failed_there(error)),
        };
        if let Some(vouched) = task.vouched_log() {
            if vouched.cut > Offset(0) {
                searches.push((&task.tenure, vouched.cut));
            }
        } else if let Some(cut) = basis.as_ref().ok().and_then(Basis::cut) {
            let own_end = task.tenure.reader().end_of_epoch(cut.epoch);
            let limit = own_end.map_or(cut.offset, |own| own.end_offset.min(cut.offset));
            searches.push((&task.tenure, limit));
        }
        bases.push(basis);
    }
    let mut compared = compare(cluster, searches).await;
    let rewind = |(task, basis): (&Task, Result<Basis, Halt>)| {
        let (name, offsets, force) =
            (task.tenure.name(), task.tenure.reader().offsets(), task.tie.force);
        let log = LocalLog { start: offsets.start, end: offsets.end, leader_epoch: task.epoch };
        let rewind = basis.and_then(|basis| {
            match (task.vouched_log(), compared.remove(name).transpose()?) {
                (Some(vouched), seen) => Rewind::vouched(vouched, seen.as_ref(), log, force),
                (None, Some(seen)) => {
                    basis.held_against(&seen, log, force).rewind(seen.common_end, log, force)
                }
                (None, None) => basis.rewind(Offset(0), log, force),
            }
            .map_err(Halt::Failed)
        });
        (name.clone(), rewind)
    };
    tasks.iter().copied().zip(bases).map(rewind).collect()
}

/// Where each log parts from the source's, at its limit or before, and what the source has there.
async fn compare(
    cluster: &Cluster,
    logs: Vec<(&Arc<Tenure>, Offset)>,
) -> HashMap<TopicPartition, Result<Comparison, Halt>> {
    let names: Vec<_> = logs.iter().map(|(tenure, _)| tenure.name().clone()).collect();
    let found =
        search(cluster, logs.iter().map(|(tenure, limit)| (&***tenure, *limit)).collect()).await;
    let bounds = async |spec| HashMap::<_, _>::from_iter(cluster.list_offsets(&names, spec).await);
    let (starts, ends) = (bounds(OffsetSpec::Earliest).await, bounds(OffsetSpec::Latest).await);
    let mut comparisons = Vec::new();
    for (tenure, _) in logs {
        let (name, tenure) = (tenure.name().clone(), tenure.clone());
        let (found, start, end) = (&found[&name], &starts[&name], &ends[&name]);
        let comparison = async move {
            let common_end = found.as_ref().map_err(failed_there)?.limit;
            let source =
                *start.as_ref().map_err(failed_there)?..*end.as_ref().map_err(failed_there)?;
            let differs = differs_before(cluster, tenure, common_end).await?;
            Ok(Comparison { common_end, source, differs })
        };
        comparisons.push(async move { (name, comparison.await) });
    }
    stream::iter(comparisons).buffered(LOGS_AT_ONCE).collect().await
}

async fn basis_of(task: &Task, history: Option<&TopicHistory>) -> Result<Basis, Halt> {
    let theirs = reuse::their_cuts(history, task.tie.topic_id).map_err(Halt::Failed)?;
    let basis = Basis::choose(task.tenure.name().partition, &task.tie.cuts, theirs);
    let Some(cut) = basis.cut() else { return Ok(basis) };
    let (tenure, log_start) = (task.tenure.clone(), task.tenure.reader().offsets().start);
    let marker = blocking(move || tenure.marker_before(cut.sealed_end)).await;
    // Not the leader's epoch, which a refresh may have raised past the source's by now.
    let reader = task.tenure.reader();
    let epoch = reader.epoch_at(reader.offsets().end + -1).unwrap_or(LeaderEpoch::NONE);
    Ok(basis.unless_spent(log_start, epoch, marker.map_err(|error| failed_here(&error))?))
}

/// For copies that no longer fit the source: up to where each still does.
pub(super) async fn locate(node: &Arc<Node>, source: &Source, tasks: &[Task]) -> Vec<Event> {
    let Ok((metadata, _)) = source.survey(node, Some(&topics_of(tasks))).await else {
        return vec![Event::Located(None); tasks.len()];
    };
    // A log loses records only in an election. Anything else is another topic of the same name.
    let had_election = |task: &&Task| {
        let name = task.tenure.name();
        check_topic_id(task.tie.source_topic_id.known(), &metadata, name).is_ok()
            && source_epoch(&metadata, name) > task.tenure.reader().latest_epoch()
    };
    let whole = |task| (tenure_of(task), tenure_of(task).reader().offsets().end);
    let cluster = &source.cluster.with_timeout(TIMEOUT);
    let found = search(cluster, tasks.iter().filter(had_election).map(whole).collect()).await;
    let located = tasks.iter().map(|task| {
        let found = found.get(task.tenure.name()).and_then(|found| found.as_ref().ok());
        let end = found.filter(|found| found.by_epochs).map(|found| found.limit);
        confirmed(cluster, task.tenure.clone(), end)
    });
    let located: Vec<_> = located.collect();
    stream::iter(located).buffered(LOGS_AT_ONCE).map(Event::Located).collect().await
}

fn tenure_of(task: &Task) -> &Tenure {
    &task.tenure
}

/// `end`, unless the source has another batch before it than the copy.
async fn confirmed(cluster: &Cluster, tenure: Arc<Tenure>, end: Option<Offset>) -> Option<Offset> {
    let differs = differs_before(cluster, tenure, end?).await.ok()?;
    end.filter(|_| !differs)
}

/// False too if either side has no batch there to compare.
async fn differs_before(cluster: &Cluster, tenure: Arc<Tenure>, end: Offset) -> Result<bool, Halt> {
    let name = tenure.name().clone();
    let ours = blocking(move || tenure.batch_before(end, |batch| BatchMark::from(&*batch)));
    let Some(ours) = ours.await.map_err(|error| failed_here(&error))? else { return Ok(false) };
    // Two logs that share their history part between batches, never inside one.
    if ours.last_offset() >= end {
        return Ok(true);
    }
    match cluster.fetch(&name, ours.last_offset(), 1, Isolation::ReadUncommitted).await {
        Ok(theirs) if has_old_format(&theirs.records) => {
            let converted = blocking(move || convert_old_formats(&theirs.records)).await?.0;
            Ok(ours.is_in(&converted) == Some(false))
        }
        Ok(theirs) => Ok(ours.is_in(&theirs.records) == Some(false)),
        Err(error) if error.kind() == Some(ResponseError::OffsetOutOfRange) => Ok(false),
        Err(error) => Err(failed_there(&error)),
    }
}

struct Found {
    limit: Offset,
    /// False if either side has no epochs to go by, or the source does not let us ask.
    by_epochs: bool,
}

/// Where each log parts from the source's, at its limit or before.
async fn search(
    cluster: &Cluster,
    logs: Vec<(&Tenure, Offset)>,
) -> HashMap<TopicPartition, Result<Found, ClientError>> {
    let (mut found, mut open) = (HashMap::new(), HashMap::new());
    for (tenure, limit) in logs {
        let (name, limit) = (tenure.name().clone(), limit.min(tenure.reader().offsets().end));
        match tenure.reader().epoch_at(limit + -1) {
            Some(epoch) => drop(open.insert(name, (tenure, Search { limit, epoch }))),
            None => drop(found.insert(name, Ok(Found { limit, by_epochs: false }))),
        }
    }
    // Each round asks about an earlier epoch of the local log, so there are only so many.
    while !open.is_empty() {
        let asked: BTreeMap<_, _> =
            open.iter().map(|(name, (_, search))| (name.clone(), search.epoch)).collect();
        for (name, answer) in cluster.offsets_for_leader_epochs(&asked).await {
            let Some((tenure, mut search)) = open.remove(&name) else { continue };
            let ours = |epoch| match tenure.reader().end_of_epoch(epoch) {
                Some(end) => (end.epoch, end.end_offset),
                None => (epoch, Offset(0)),
            };
            let outcome = match answer {
                Ok(Some(theirs)) if search.narrow((theirs.epoch, theirs.end_offset), ours) => {
                    open.insert(name, (tenure, search));
                    continue;
                }
                Err(error) if error.is_retriable() => Err(error),
                answer => {
                    Ok(Found { limit: search.limit, by_epochs: matches!(answer, Ok(Some(_))) })
                }
            };
            found.insert(name, outcome);
        }
    }
    found
}
