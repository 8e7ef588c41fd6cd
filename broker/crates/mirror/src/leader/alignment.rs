//! The steps that hold local logs against the source's.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{ClientError, Cluster, Isolation, Metadata, OffsetSpec};
use ferry_cluster::NodeIdentity;
use ferry_env::blocking;
use ferry_wire::{ApiError, LeaderEpoch, Offset, TopicPartition};
use futures::{StreamExt, stream};
use kafka_protocol::ResponseError;

use super::lifecycle::steps::{Event, Step};
use super::rewind::{Basis, Comparison, LocalLog, Rewind, Search};
use super::task::{LOGS_AT_ONCE, StepTask};
use crate::copy::MirrorLeader;
use crate::fetcher::validation::mark::BatchMark;
use crate::protocol::calls::TopicHistory;
use crate::protocol::failure::{Halt, failed_here};
use crate::source::history::{ask_history, their_cuts};
use crate::source::old_format::{convert_old_formats, has_old_format};
use crate::source::{SourceCluster, check_topic_id, unavailable};

/// A partition whose leader does not answer fails alone after this, and is retried.
const TIMEOUT: Duration = Duration::from_secs(10);

fn topics_of<'a>(tasks: impl IntoIterator<Item = &'a StepTask>) -> Vec<String> {
    let names = tasks.into_iter().map(|task| task.leader.name().topic.to_string());
    Vec::from_iter(BTreeSet::from_iter(names))
}

fn source_epoch(metadata: &Metadata, name: &TopicPartition) -> Option<LeaderEpoch> {
    metadata.partition(name)?.leader_epoch
}

fn failed_there(error: &ClientError) -> Halt {
    Halt::Failed(unavailable(error))
}

pub(crate) async fn align(source: &SourceCluster, tasks: &[StepTask]) -> Vec<Event> {
    let (metadata, errors) = match source.survey(Some(&topics_of(tasks))).await {
        Ok(survey) => survey,
        Err(failure) => return vec![Event::Halted(Halt::Failed(failure)); tasks.len()],
    };
    let has_leader = |name: &&_| metadata.partition(name).is_some_and(|it| it.leader.is_some());
    let names = tasks.iter().map(|task| task.leader.name());
    let led: Vec<_> = names.filter(has_leader).cloned().collect();
    let cluster = source.cluster.with_timeout(TIMEOUT);
    let mut starts =
        HashMap::<_, _>::from_iter(cluster.list_offsets(&led, OffsetSpec::Earliest).await);
    let was_here =
        |task: &&StepTask| task.topic_mirror.reused && task.step == Step::Align { first: true };
    let mut rewinds =
        rewinds(&source.channel.identity, &cluster, tasks.iter().filter(was_here).collect()).await;
    let mut aligned = |task: &StepTask| {
        let name = task.leader.name();
        check_topic_id(task.topic_mirror.source_topic_id.known(), &metadata, name)?;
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

/// Returns how much can stay of each log that was here before its start.
async fn rewinds(
    own: &NodeIdentity,
    cluster: &Cluster,
    tasks: Vec<&StepTask>,
) -> HashMap<TopicPartition, Result<Rewind, Halt>> {
    let history = ask_history(own, cluster, topics_of(tasks.iter().copied())).await;
    let (mut bases, mut searches) = (Vec::new(), Vec::new());
    for task in &tasks {
        let basis = match &history {
            Ok(history) => basis_of(task, history.get(&*task.leader.name().topic)).await,
            Err(error) => Err(failed_there(error)),
        };
        if let Some(vouched) = task.vouched_log() {
            if vouched.cut > Offset(0) {
                searches.push((&task.leader, vouched.cut));
            }
        } else if let Some(cut) = basis.as_ref().ok().and_then(Basis::cut) {
            let own_end = task.leader.reader().end_of_epoch(cut.epoch);
            let limit = own_end.map_or(cut.offset, |own| own.end_offset.min(cut.offset));
            searches.push((&task.leader, limit));
        }
        bases.push(basis);
    }
    let mut compared = compare(cluster, searches).await;
    let rewind = |(task, basis): (&StepTask, Result<Basis, Halt>)| {
        let (name, offsets, force) =
            (task.leader.name(), task.leader.reader().offsets(), task.topic_mirror.force);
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

/// Returns where each log parts from the source's, at its limit or before, and what the source has
/// there.
async fn compare(
    cluster: &Cluster,
    logs: Vec<(&Arc<MirrorLeader>, Offset)>,
) -> HashMap<TopicPartition, Result<Comparison, Halt>> {
    let names: Vec<_> = logs.iter().map(|(leader, _)| leader.name().clone()).collect();
    let found =
        search(cluster, logs.iter().map(|(leader, limit)| (&***leader, *limit)).collect()).await;
    let bounds = async |spec| HashMap::<_, _>::from_iter(cluster.list_offsets(&names, spec).await);
    let (starts, ends) = (bounds(OffsetSpec::Earliest).await, bounds(OffsetSpec::Latest).await);
    let mut comparisons = Vec::new();
    for (leader, _) in logs {
        let (name, leader) = (leader.name().clone(), leader.clone());
        let (found, start, end) = (&found[&name], &starts[&name], &ends[&name]);
        let comparison = async move {
            let common_end = found.as_ref().map_err(failed_there)?.limit;
            let source =
                *start.as_ref().map_err(failed_there)?..*end.as_ref().map_err(failed_there)?;
            let differs = differs_before(cluster, leader, common_end).await?;
            Ok(Comparison { common_end, source, differs })
        };
        comparisons.push(async move { (name, comparison.await) });
    }
    stream::iter(comparisons).buffered(LOGS_AT_ONCE).collect().await
}

async fn basis_of(task: &StepTask, history: Option<&TopicHistory>) -> Result<Basis, Halt> {
    let theirs = their_cuts(history, task.topic_mirror.topic_id).map_err(Halt::Failed)?;
    let basis = Basis::choose(task.leader.name().partition, &task.topic_mirror.cuts, theirs);
    let Some(cut) = basis.cut() else { return Ok(basis) };
    let (leader, log_start) = (task.leader.clone(), task.leader.reader().offsets().start);
    let marker = blocking(move || leader.marker_before(cut.sealed_end)).await;
    // The leader's epoch would not do, since a refresh may have raised it past the source's by now.
    let reader = task.leader.reader();
    let epoch = reader.epoch_at(reader.offsets().end + -1).unwrap_or(LeaderEpoch::NONE);
    Ok(basis.unless_spent(log_start, epoch, marker.map_err(|error| failed_here(&error))?))
}

/// Returns up to where each copy still fits the source, for copies that have diverged.
pub(crate) async fn locate(source: &SourceCluster, tasks: &[StepTask]) -> Vec<Event> {
    let Ok((metadata, _)) = source.survey(Some(&topics_of(tasks))).await else {
        return vec![Event::Located(None); tasks.len()];
    };
    // A log loses records only in an election. Anything else is another topic of the same name.
    let had_election = |task: &&StepTask| {
        let name = task.leader.name();
        check_topic_id(task.topic_mirror.source_topic_id.known(), &metadata, name).is_ok()
            && source_epoch(&metadata, name) > task.leader.reader().latest_epoch()
    };
    let whole = |task| (leader_of(task), leader_of(task).reader().offsets().end);
    let cluster = &source.cluster.with_timeout(TIMEOUT);
    let found = search(cluster, tasks.iter().filter(had_election).map(whole).collect()).await;
    let located = tasks.iter().map(|task| {
        let found = found.get(task.leader.name()).and_then(|found| found.as_ref().ok());
        let end = found.filter(|found| found.by_epochs).map(|found| found.limit);
        confirmed(cluster, task.leader.clone(), end)
    });
    let located: Vec<_> = located.collect();
    stream::iter(located).buffered(LOGS_AT_ONCE).map(Event::Located).collect().await
}

fn leader_of(task: &StepTask) -> &MirrorLeader {
    &task.leader
}

/// Returns `end`, unless the source has another batch before it than the copy.
async fn confirmed(
    cluster: &Cluster,
    leader: Arc<MirrorLeader>,
    end: Option<Offset>,
) -> Option<Offset> {
    let differs = differs_before(cluster, leader, end?).await.ok()?;
    end.filter(|_| !differs)
}

/// Returns whether the source has another batch before `end` than the copy. It returns false if
/// either side has no batch there to compare.
async fn differs_before(
    cluster: &Cluster,
    leader: Arc<MirrorLeader>,
    end: Offset,
) -> Result<bool, Halt> {
    let name = leader.name().clone();
    let ours = blocking(move || leader.batch_before(end, |batch| BatchMark::from(&*batch)));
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

struct CommonEnd {
    limit: Offset,
    /// It is false if either side has no epochs to go by, or the source does not let us ask.
    by_epochs: bool,
}

/// Returns where each log parts from the source's, at its limit or before.
async fn search(
    cluster: &Cluster,
    logs: Vec<(&MirrorLeader, Offset)>,
) -> HashMap<TopicPartition, Result<CommonEnd, ClientError>> {
    let (mut found, mut open) = (HashMap::new(), HashMap::new());
    for (leader, limit) in logs {
        let (name, limit) = (leader.name().clone(), limit.min(leader.reader().offsets().end));
        match leader.reader().epoch_at(limit + -1) {
            Some(epoch) => drop(open.insert(name, (leader, Search { limit, epoch }))),
            None => drop(found.insert(name, Ok(CommonEnd { limit, by_epochs: false }))),
        }
    }
    // Each round asks about an earlier epoch of the local log, so there are only so many.
    while !open.is_empty() {
        let asked: BTreeMap<_, _> =
            open.iter().map(|(name, (_, search))| (name.clone(), search.epoch)).collect();
        for (name, answer) in cluster.offsets_for_leader_epochs(&asked).await {
            let Some((leader, mut search)) = open.remove(&name) else { continue };
            let ours = |epoch| match leader.reader().end_of_epoch(epoch) {
                Some(end) => (end.epoch, end.end_offset),
                None => (epoch, Offset(0)),
            };
            let outcome = match answer {
                Ok(Some(theirs)) if search.narrow((theirs.epoch, theirs.end_offset), ours) => {
                    open.insert(name, (leader, search));
                    continue;
                }
                Err(error) if error.is_retriable() => Err(error),
                answer => {
                    Ok(CommonEnd { limit: search.limit, by_epochs: matches!(answer, Ok(Some(_))) })
                }
            };
            found.insert(name, outcome);
        }
    }
    found
}

/// Saves the records first, unless the whole log was given up, or the caller of a restart has
/// said that the source has them. Returns the leader epoch under which it happened.
pub(crate) fn truncate(
    leader: &MirrorLeader,
    to: Offset,
    first: bool,
) -> Result<LeaderEpoch, ApiError> {
    leader.with_log(|log, leadership| {
        let topic_mirror = leadership.topic.mirror.as_ref();
        let is_copied_anew =
            topic_mirror.is_some_and(|topic_mirror| topic_mirror.force) && to == Offset(0);
        let vouched =
            topic_mirror.and_then(|topic_mirror| topic_mirror.vouched_log(leader.name().partition));
        let is_on_source = vouched.is_some_and(|it| {
            first
                && it.is_on_source
                && log.offsets().end <= it.end
                && (to >= it.cut || to == Offset(0))
        });
        if !is_copied_anew
            && !is_on_source
            && let Some(path) = log.save_from(to)?
        {
            tracing::warn!("the records cut from {} are in {}", leader.name(), path.display());
        }
        leader.partition.with_followers(|leader, _| leader.about_to_truncate())?;
        Ok(log.truncate_to(to).map(|()| leadership.epoch)?)
    })
}
