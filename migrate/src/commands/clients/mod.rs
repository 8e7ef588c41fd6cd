//! `migrate clients`: who uses each cluster, by wave and topic.

mod view;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tokio::time::sleep;

use super::job::Job;
use super::signals::{interruption, until_interrupted};
use crate::clusters::Migration;
use crate::clusters::clients::{BrokerLogs, Depth, Watcher};
use crate::failure::{Failure, Result};
use crate::judge::clients::Placement;
use crate::playbook::Side;
use crate::report::Reporter;
use view::View;

/// A cluster that is down is news, and the other's clients should not wait long for it.
const TIMEOUT: Duration = Duration::from_secs(10);
const IDENTITY_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Args)]
pub struct ClientsOptions {
    /// Keep the list up to date until Ctrl-C
    #[arg(long)]
    watch: bool,
    /// The time between two looks, over which rates are measured
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_interval)]
    interval: Duration,
    /// Request logs or authorizer logs of the source's brokers, plain or .gz
    #[arg(long, value_name = "FILE", num_args = 1..)]
    source_log: Vec<PathBuf>,
}

fn parse_interval(text: &str) -> std::result::Result<Duration, &'static str> {
    let interval = humantime::parse_duration(text).ok();
    interval
        .filter(|it| (MIN_INTERVAL..=MAX_INTERVAL).contains(it))
        .ok_or("write a time from 100ms to 24h, like 5s")
}

pub async fn clients(job: &Job, options: &ClientsOptions, reporter: &Reporter) -> Result<()> {
    if !options.watch {
        return until_interrupted(look(job, options, reporter)).await;
    }
    tokio::select! {
        result = look(job, options, reporter) => result,
        result = interruption() => result,
    }
}

async fn look(job: &Job, options: &ClientsOptions, reporter: &Reporter) -> Result<()> {
    let mut history = job.history()?;
    let paths = options.source_log.clone();
    let logs = tokio::task::spawn_blocking(move || BrokerLogs::read(&paths)).await;
    let logs = logs.map_err(Failure::unfinished)??;
    let mut migration = Migration::new(&job.playbook, reporter);
    for cluster in [&mut migration.source, &mut migration.destination] {
        // The journal's cuts say nothing of another cluster.
        let pinned = cluster.impatient(IDENTITY_TIMEOUT).pinned_id(&history).await;
        if let Some(failure) = pinned.err().filter(|it| it.is_other_cluster) {
            return Err(failure);
        }
        *cluster = cluster.impatient(TIMEOUT);
    }
    let mut watcher = Watcher::new(&migration, Depth::FULL);
    let mut metadata = None;
    let mut at_work = None;
    for round in 0u64.. {
        let playbook = history.settle(&job.playbook);
        let placement = Placement { playbook: &playbook, history: &history };
        let mut census = watcher.census(placement, job.wave.as_deref()).await;
        let is_blind = census.unreached.len() == 2;
        if is_blind && !options.watch && options.source_log.is_empty() {
            census.gaps.iter().for_each(|gap| reporter.warn(&gap.message));
            return Err(Failure::unfinished("neither cluster answers"));
        }
        // The first look has no rates.
        if round > 0 || is_blind {
            let has_source = !census.unreached.contains(&Side::Source);
            if !options.source_log.is_empty() && metadata.is_none() && has_source {
                metadata = migration.source.metadata_with_errors().await.ok().map(|it| it.0);
            }
            let (logged, gaps) = logs.list(placement, &census.clients, metadata.as_ref());
            census
                .clients
                .extend(logged.into_iter().filter(|it| job.covers(it.place.wave.as_ref())));
            census.gaps.extend(gaps);
            let view = View::new(job, &playbook, &census);
            if !options.watch {
                view.print(reporter);
                break;
            }
            view.update(&mut at_work, reporter);
        }
        sleep(options.interval).await;
        history = job.history()?;
    }
    Ok(())
}
