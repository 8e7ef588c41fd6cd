//! Compares the records of the two clusters.
//!
//! | Part | Job |
//! |---|---|
//! | [`task`], [`sample`] | Say what one partition needs next |
//! | [`comparison`], [`queue`] | Do that for all partitions, within a bound on memory |
//! | [`fetch`], [`frames`], [`batches`] | Fetch both logs, and compare their batches as bytes |
//! | [`decoder`], [`keys`] | Compare record by record, where bytes cannot tell and as a witness |
//! | [`reader`], [`headers`], [`raw`] | Read for the decoder, through librdkafka |
//! | [`digest`] | Hashes what was found equal |

mod batches;
mod comparison;
mod decoder;
mod digest;
mod fetch;
mod frames;
mod headers;
mod keys;
mod queue;
mod raw;
mod reader;
mod sample;
mod task;

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_wire::TopicPartition;
use tokio::task::spawn_blocking;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::migration::Migration;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Bounds, ByPartition, Compared};
use crate::judge::Pair;
use crate::words;
use decoder::Decoder;
use reader::Halt;
use task::Task;

pub use comparison::Comparison;
pub use fetch::Fetchers;
pub use task::{Method, Witness};

const KEEP_INTERVAL: Duration = Duration::from_secs(10);

/// Goes on from `progress`, and hands `keep` each partition's new progress every few seconds.
/// It returns the first difference in each partition that has one.
pub async fn compare_records(
    migration: &Migration<'_>,
    pairs: &BTreeMap<TopicPartition, Pair>,
    progress: &mut ByPartition<Compared>,
    method: Method,
    limit: Duration,
    mut keep: impl FnMut(ByPartition<Compared>) -> Result<()>,
) -> Result<Vec<Finding>> {
    let fetchers = Fetchers::new(migration);
    let mut comparison = Comparison::plan(migration, &fetchers, pairs, progress, method).await?;
    let mut meter = migration.reporter.meter();
    let began = Instant::now();
    let mut kept_at = Instant::now();
    let mut unkept = ByPartition::default();
    loop {
        let ended = match comparison.advance().await {
            Ok(false) if began.elapsed() > limit => Err(timed_out(limit)),
            ended => ended,
        };
        let fresh = comparison.take_progress();
        progress.0.extend(fresh.0.clone());
        unkept.0.extend(fresh.0);
        let goes_on = matches!(ended, Ok(false));
        if !unkept.is_empty() && (!goes_on || kept_at.elapsed() > KEEP_INTERVAL) {
            keep(std::mem::take(&mut unkept))?;
            kept_at = Instant::now();
        }
        match ended {
            Ok(true) => return Ok(comparison.differences),
            Ok(false) => {}
            Err(failure) => return Err(failure.findings(comparison.differences)),
        }
        let (done, total) = comparison.extent(progress);
        let quota =
            comparison.throttled.map(|(side, _)| format!("a quota of the {side} holds it up"));
        let witness = || (done >= total).then(|| "reading with librdkafka".to_owned());
        meter.update(done, total, quota.or_else(witness));
    }
}

/// How long to wait before the next comparison that trails the copy, if it took so long to find out
/// what the last one had to read. That keeps such requests a small part of the clusters' work.
pub fn pause_after_look(look: Duration) -> Duration {
    (look * 10).min(Duration::from_secs(20))
}

/// Whether the source has only aborted, since `at_cut`, what the stop aborted on the destination.
pub async fn only_aborts_follow(
    migration: &Migration<'_>,
    partition: &TopicPartition,
    pair: Pair,
    at_cut: Bounds,
) -> Result<bool> {
    let cleanup = comparison::cleanups(migration, [&*partition.topic]).await?[&*partition.topic];
    let mut task = Task::new(partition.clone(), pair, cleanup, Compared::default(), Method::WHOLE);
    let cancel = CancellationToken::new();
    let decoder = Decoder::new([&migration.source, &migration.destination], &cancel);
    let _cancel_on_return = cancel.drop_guard();
    match spawn_blocking(move || decoder.only_aborts_follow(&mut task, at_cut)).await {
        Ok(Err(Halt::Failed(failure))) => Err(failure),
        Ok(answer) => Ok(answer.unwrap_or(false)),
        Err(crash) => Err(Failure::unfinished(crash)),
    }
}

fn timed_out(limit: Duration) -> Failure {
    Failure::unfinished(format!("the comparison did not end within {}", words::duration(limit)))
        .remedy("A run goes on from where this one got to; `timeout` allows more time.")
}
