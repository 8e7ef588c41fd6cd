//! Compares the records of the two clusters, on several threads.

mod compare;
mod headers;
mod keys;
mod raw;
mod reader;
mod task;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ferry_wire::{Offset, TopicPartition};
use parking_lot::Mutex;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::migration::Migration;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Bounds, ByPartition, Compared};
use crate::judge::{Cleanup, Pair};
use crate::words;
use compare::Comparer;
use reader::Halt;
use task::Task;

/// Each worker has up to four readers, each with its threads, connections and queue.
const MAX_WORKERS: usize = 8;
/// Small partitions are all round trips, so even one core keeps this many busy.
const MIN_WORKERS: usize = 4;
const TICK: Duration = Duration::from_millis(100);
const KEEP_INTERVAL: Duration = Duration::from_secs(10);

/// What the workers share.
#[derive(Default)]
struct WorkQueue {
    /// The largest is last and goes first, so that no worker is left alone with it at the end.
    waiting: Vec<Task>,
    /// Progress that the caller has not yet taken.
    fresh: BTreeMap<TopicPartition, Compared>,
    differences: Vec<Finding>,
}

/// Goes on from `progress`, and hands `keep` each partition's new progress every few seconds.
/// It returns the first difference in each partition that has one.
pub async fn compare_records(
    migration: &Migration<'_>,
    pairs: &BTreeMap<TopicPartition, Pair>,
    progress: &mut ByPartition<Compared>,
    limit: Duration,
    mut keep: impl FnMut(ByPartition<Compared>) -> Result<()>,
) -> Result<Vec<Finding>> {
    let tasks = plan(migration, pairs, progress).await?;
    let starts: Vec<_> =
        tasks.iter().map(|task| (task.partition.clone(), first_offset(task))).collect();
    let total = tasks.iter().map(size).fold(0, i64::saturating_add);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let worker_count = cores.clamp(MIN_WORKERS, MAX_WORKERS).min(tasks.len());

    let queue = Arc::new(Mutex::new(WorkQueue { waiting: tasks, ..WorkQueue::default() }));
    let cancel = CancellationToken::new();
    let _cancel_on_return = cancel.clone().drop_guard();
    let mut workers = JoinSet::new();
    for _ in 0..worker_count {
        let queue = Arc::clone(&queue);
        let comparer = comparer(migration, &cancel);
        workers.spawn_blocking(move || work(&queue, &comparer));
    }

    let mut meter = migration.reporter.meter();
    let began = Instant::now();
    let mut kept_at = Instant::now();
    let mut unkept = ByPartition::default();
    loop {
        let ended = match timeout(TICK, workers.join_next()).await {
            Ok(None) => Some(Ok(())),
            Ok(Some(Ok(result))) => result.err().map(Err),
            Ok(Some(Err(crash))) => Some(Err(Failure::unfinished(crash))),
            Err(_) => (began.elapsed() > limit).then(|| Err(timed_out(limit))),
        };
        let fresh = std::mem::take(&mut queue.lock().fresh);
        progress.0.extend(fresh.clone());
        unkept.0.extend(fresh);
        if !unkept.is_empty() && (ended.is_some() || kept_at.elapsed() > KEEP_INTERVAL) {
            keep(std::mem::take(&mut unkept))?;
            kept_at = Instant::now();
        }
        match ended {
            Some(Ok(())) => break,
            Some(Err(failure)) => return Err(failure.findings(queue.lock().differences.clone())),
            None => {}
        }
        let done =
            starts.iter().filter_map(|(at, start)| Some((progress.get(at)?.next - *start).max(0)));
        let done = done.fold(0, i64::saturating_add);
        meter.update(done, total, (done >= total).then(|| "comparing commit status".to_owned()));
    }

    Ok(std::mem::take(&mut queue.lock().differences))
}

/// Whether the source has only aborted, since `at_cut`, what the stop aborted on the destination.
pub async fn only_aborts_follow(
    migration: &Migration<'_>,
    partition: &TopicPartition,
    pair: Pair,
    at_cut: Bounds,
) -> Result<bool> {
    let cleanup = cleanups(migration, [&*partition.topic]).await?[&*partition.topic];
    let mut task =
        Task { partition: partition.clone(), pair, cleanup, progress: Compared::default() };
    let cancel = CancellationToken::new();
    let comparer = comparer(migration, &cancel);
    let _cancel_on_return = cancel.drop_guard();
    match spawn_blocking(move || comparer.only_aborts_follow(&mut task, at_cut)).await {
        Ok(Err(Halt::Failed(failure))) => Err(failure),
        Ok(answer) => Ok(answer.unwrap_or(false)),
        Err(crash) => Err(Failure::unfinished(crash)),
    }
}

async fn plan(
    migration: &Migration<'_>,
    pairs: &BTreeMap<TopicPartition, Pair>,
    progress: &ByPartition<Compared>,
) -> Result<Vec<Task>> {
    let cleanups = cleanups(
        migration,
        pairs.keys().map(|partition| &*partition.topic).collect::<BTreeSet<_>>(),
    )
    .await?;
    let tasks = pairs.iter().map(|(partition, pair)| Task {
        partition: partition.clone(),
        pair: *pair,
        cleanup: cleanups[&*partition.topic],
        progress: progress.get(partition).copied().unwrap_or_default(),
    });
    let afresh = |task: Task| {
        if task.was_truncated() { Task { progress: Compared::default(), ..task } } else { task }
    };
    let mut tasks: Vec<_> = tasks.map(afresh).collect();
    // A partition that starts afresh is kept even if empty, so that its old progress is replaced.
    tasks.retain(|task| {
        !task.is_done() || progress.get(&task.partition).is_some_and(|it| *it != task.progress)
    });
    tasks.sort_by_key(size);
    Ok(tasks)
}

fn first_offset(task: &Task) -> Offset {
    task.common_start().max(task.progress.next)
}

fn size(task: &Task) -> i64 {
    (task.end() - first_offset(task)).max(0)
}

fn comparer(migration: &Migration<'_>, cancel: &CancellationToken) -> Comparer {
    Comparer::new([&migration.source, &migration.destination], cancel)
}

fn work(queue: &Mutex<WorkQueue>, comparer: &Comparer) -> Result<()> {
    let on_progress =
        |task: &Task| _ = queue.lock().fresh.insert(task.partition.clone(), task.progress);
    let take = || queue.lock().waiting.pop();
    while let Some(mut task) = take() {
        let difference = comparer.compare(&mut task, &on_progress)?;
        queue.lock().differences.extend(difference);
    }
    Ok(())
}

fn timed_out(limit: Duration) -> Failure {
    Failure::unfinished(format!("the comparison did not end within {}", words::duration(limit)))
        .remedy("A run goes on from where this one got to; `timeout` allows more time.")
}

async fn cleanups<'a>(
    migration: &Migration<'_>,
    topics: impl IntoIterator<Item = &'a str>,
) -> Result<BTreeMap<&'a str, Cleanup>> {
    let topics: Vec<_> = topics.into_iter().collect();
    let (source, destination) = tokio::try_join!(
        migration.source.topic_configs(topics.clone()),
        migration.destination.topic_configs(topics.clone())
    )?;
    let of = |name: &'a str| (name, Cleanup::new(name, &source[name], &destination[name]));
    Ok(topics.into_iter().map(of).collect())
}
