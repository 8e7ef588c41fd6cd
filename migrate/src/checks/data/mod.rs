//! `verify_data`: both sides hold the same records, and agree on which are committed.

mod cleanup;
mod compare;
mod headers;
mod keys;
mod raw;
mod reader;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_wire::{Offset, TopicPartition};
use parking_lot::Mutex;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::scope::Pair;
use super::{Scope, Verdict};
use crate::failure::{Failure, Finding, Result};
use crate::journal::{Bounds, ByPartition, Compared, Outcome};
use crate::migration::Migration;
use crate::report::words::{self, count, some_of};
pub use cleanup::Cleanup;
use compare::{Comparer, Task};
use reader::Halt;

/// Each worker has up to four readers, each with its threads, connections and queue.
const MAX_WORKERS: usize = 8;
/// Small partitions are all round trips, so even one core keeps this many busy.
const MIN_WORKERS: usize = 4;
const TICK: Duration = Duration::from_millis(100);
const KEEP_INTERVAL: Duration = Duration::from_secs(10);

/// What the workers share.
#[derive(Default)]
struct Board {
    /// The largest is last and goes first, so that no worker is left alone with it at the end.
    waiting: Vec<Task>,
    /// Progress that the caller has not yet taken.
    fresh: BTreeMap<TopicPartition, Compared>,
    differences: Vec<Finding>,
}

/// Goes on from `progress`, and hands `keep` each partition's new progress every few seconds.
pub async fn verify(
    migration: &Migration<'_>,
    scope: &Scope,
    mut progress: ByPartition<Compared>,
    limit: Duration,
    mut keep: impl FnMut(ByPartition<Compared>) -> Result<()>,
) -> Result<Verdict> {
    let tasks = plan(migration, scope, &progress).await?;
    let starts: Vec<_> =
        tasks.iter().map(|task| (task.place.clone(), first_offset(task))).collect();
    let total = tasks.iter().map(size).fold(0, i64::saturating_add);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let worker_count = cores.clamp(MIN_WORKERS, MAX_WORKERS).min(tasks.len());

    let board = Arc::new(Mutex::new(Board { waiting: tasks, ..Board::default() }));
    let cancel = CancellationToken::new();
    let _cancel_on_return = cancel.clone().drop_guard();
    let mut workers = JoinSet::new();
    for _ in 0..worker_count {
        let (board, comparer) = (Arc::clone(&board), comparer(migration, &cancel));
        workers.spawn_blocking(move || work(&board, &comparer));
    }

    let mut meter = migration.report.meter();
    let (began, mut kept_at) = (Instant::now(), Instant::now());
    let mut unkept = ByPartition::default();
    loop {
        let ended = match timeout(TICK, workers.join_next()).await {
            Ok(None) => Some(Ok(())),
            Ok(Some(Ok(result))) => result.err().map(Err),
            Ok(Some(Err(crash))) => Some(Err(Failure::unfinished(crash))),
            Err(_) => (began.elapsed() > limit).then(|| Err(timed_out(limit))),
        };
        let fresh = std::mem::take(&mut board.lock().fresh);
        progress.0.extend(fresh.clone());
        unkept.0.extend(fresh);
        if !unkept.is_empty() && (ended.is_some() || kept_at.elapsed() > KEEP_INTERVAL) {
            keep(std::mem::take(&mut unkept))?;
            kept_at = Instant::now();
        }
        match ended {
            Some(Ok(())) => break,
            Some(Err(failure)) => return Err(failure.findings(board.lock().differences.clone())),
            None => {}
        }
        let done =
            starts.iter().filter_map(|(at, start)| Some((progress.get(at)?.next - *start).max(0)));
        let done = done.fold(0, i64::saturating_add);
        meter.update(done, total, (done >= total).then(|| "comparing commit status".to_owned()));
    }

    let mut differences = scope.findings.clone();
    differences.append(&mut board.lock().differences);
    differences.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
    let goals = scope
        .pairs
        .iter()
        .map(|(at, pair)| (at, pair.cut.map_or(pair.source.end, |cut| cut.offset())));
    let mut outcome = conclusion(&progress, goals, scope.is_at_cut());
    outcome.warnings.extend_from_slice(&scope.warnings);
    Ok(Verdict { differences, outcome })
}

/// Says how much of each partition, up to its goal, `progress` covers.
pub fn conclusion<'a>(
    progress: &ByPartition<Compared>,
    goals: impl Iterator<Item = (&'a TopicPartition, Offset)>,
    at_cut: bool,
) -> Outcome {
    let (mut equal, mut partitions) = (0, 0);
    let [mut compacted, mut expired, mut unread, mut undecided] = [(); 4].map(|()| Part::default());
    for (place, goal) in goals {
        let compared = progress.get(place).copied().unwrap_or_default();
        (equal, partitions) = (equal + compared.equal, partitions + 1);
        compacted.add(place, compared.compacted);
        expired.add(place, compared.expired);
        unread.add(place, goal - compared.next);
        undecided.add(place, compared.next.min(goal) - compared.committed_next);
    }
    let mut warnings = Vec::new();
    warnings.extend(compacted.not_compared(
        "record",
        "compaction has taken them from one side; each key's latest value is the same",
    ));
    warnings.extend(expired.not_compared("offset", "one side's log starts after them"));
    let extent = match (at_cut, unread.amount) {
        (true, 0) => "up to the cut".to_owned(),
        (true, _) => "short of the cut".to_owned(),
        (false, 0) => "so far".to_owned(),
        (false, more) => format!("so far, with {} still to be copied", count(more, "offset")),
    };
    if at_cut {
        warnings.extend(unread.not_compared("offset", "they came after the last `verify_data`"));
        let open = undecided.not_compared("offset", "a transaction was open");
        warnings.extend(open.map(|warning| format!("commit status of {warning}")));
    }
    let partitions = count(partitions, "partition");
    let outcome = match equal {
        0 => Outcome::new(format!("no record was compared in {partitions}")),
        _ => Outcome::proof(format!(
            "{} in {partitions} equal {extent} (offset, key, value, headers, timestamp{})",
            count(equal, "record"),
            if undecided.amount == 0 { ", commit status" } else { "" },
        )),
    };
    outcome.warnings(warnings)
}

/// An amount that was not compared, and where.
#[derive(Default)]
struct Part<'a> {
    amount: u64,
    places: Vec<&'a TopicPartition>,
}

impl<'a> Part<'a> {
    fn add(&mut self, place: &'a TopicPartition, amount: impl TryInto<u64>) {
        if let Ok(amount @ 1..) = amount.try_into() {
            self.amount = self.amount.saturating_add(amount);
            self.places.push(place);
        }
    }

    fn not_compared(&self, unit: &str, why: &str) -> Option<String> {
        let (amount, places) = (count(self.amount, unit), some_of(&self.places));
        (self.amount > 0).then(|| format!("{amount} not compared: {why} ({places})"))
    }
}

/// Whether the source has only aborted, since `at_cut`, what the stop aborted on the destination.
pub async fn only_aborts_follow(
    migration: &Migration<'_>,
    place: &TopicPartition,
    pair: Pair,
    at_cut: Bounds,
) -> Result<bool> {
    let cleanup = Cleanup::of(migration, [&*place.topic]).await?[&*place.topic];
    let mut task = Task { place: place.clone(), pair, cleanup, progress: Compared::default() };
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
    scope: &Scope,
    progress: &ByPartition<Compared>,
) -> Result<Vec<Task>> {
    let cleanups = Cleanup::of(migration, scope.topics()).await?;
    let tasks = scope.pairs.iter().map(|(place, pair)| Task {
        place: place.clone(),
        pair: *pair,
        cleanup: cleanups[&*place.topic],
        progress: progress.get(place).copied().unwrap_or_default(),
    });
    let afresh = |task: Task| match task.was_truncated() {
        true => Task { progress: Compared::default(), ..task },
        false => task,
    };
    let mut tasks: Vec<_> = tasks.map(afresh).collect();
    // A partition that starts afresh is kept even if empty, so that its old progress is replaced.
    tasks.retain(|task| {
        !task.is_done() || progress.get(&task.place).is_some_and(|it| *it != task.progress)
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

fn work(board: &Mutex<Board>, comparer: &Comparer) -> Result<()> {
    let report = |task: &Task| _ = board.lock().fresh.insert(task.place.clone(), task.progress);
    let take = || board.lock().waiting.pop();
    while let Some(mut task) = take() {
        let difference = comparer.compare(&mut task, &report)?;
        board.lock().differences.extend(difference);
    }
    Ok(())
}

fn timed_out(limit: Duration) -> Failure {
    Failure::unfinished(format!("the comparison did not end within {}", words::duration(limit)))
        .remedy("A run goes on from where this one got to; `timeout` allows more time.")
}
