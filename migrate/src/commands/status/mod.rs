//! `migrate status`: where a migration and each of its waves stand, as text, pages and metrics.

mod clients;
mod facts;
mod files;
mod frame;
mod health;
mod metrics;
mod moved;
mod observations;
mod pages;
mod serve;
mod snapshot;
#[cfg(test)]
mod tests;
mod text;
mod trend;
mod waits;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::job::Job;
use super::signals::{interruption, until_interrupted};
use crate::clusters::Migration;
use crate::failure::{Failure, Result};
use crate::journal::Running;
use crate::report::Reporter;
use facts::StatusFacts;
use files::{FileFollower, Files};
use observations::Poller;
use pages::Pages;
use serve::Server;
use snapshot::Snapshot;
use text::WatchOutput;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// A cluster that is down is news, and must not keep the rest from being shown.
const TIMEOUT: Duration = Duration::from_secs(5);
const STRANGER_TIMEOUT: Duration = Duration::from_secs(2);

/// With `html`, it also writes the page to that file.
pub async fn status(job: Job, html: Option<&Path>, reporter: &Reporter) -> Result<()> {
    let running = Running::look(&job.state_dir);
    let follower = FileFollower::new(job)?;
    let files = &follower.files;
    let poller = Poller::new(follower.files.clone());
    let mut migration = Migration::new(&files.job.playbook, reporter);
    migration.source = migration.source.impatient(TIMEOUT);
    refuse_other_source(files, &migration).await?;
    // A wave's line needs the clusters. Steps do not, so they can be read while one is waited for.
    let has_waves = !files.job.playbook.waves.is_empty();
    if !has_waves {
        text::waves_and_steps(&snapshot(&follower, running.clone(), &poller), reporter);
    }
    let clients = async {
        if has_waves || html.is_some() {
            poller.look_at_teams_once(&migration).await;
        }
    };
    let looked =
        until_interrupted(async { Ok(tokio::join!(poller.look(&migration), clients)) }).await;
    let snapshot = snapshot(&follower, running, &poller);
    if has_waves {
        text::waves_and_steps(&snapshot, reporter);
    }
    looked?;
    if let Some(path) = html {
        std::fs::write(path, Pages::file(&snapshot).front("")).map_err(|error| {
            Failure::unfinished(format!("cannot write {}: {error}", path.display()))
                .remedy("Give --html a file in a folder that exists, and that you may write to.")
        })?;
        reporter.note(format!("Wrote {}.", path.display()));
    }
    if let Some(failure) = &snapshot.facts.observations.mirror.failure {
        return Err(failure.clone());
    }
    text::rest(&snapshot, reporter);
    Ok(())
}

/// Runs until Ctrl-C. Without a page to serve, it runs only until there is nothing left to watch.
pub async fn follow(
    job: Job,
    watch: bool,
    address: Option<SocketAddr>,
    reporter: &Reporter,
) -> Result<()> {
    let server = match address {
        Some(address) => Some(Server::start(address, reporter).await?),
        None => None,
    };
    let mut watch = watch.then(WatchOutput::default);
    let show = |snapshot: Arc<Snapshot>| {
        server.iter().for_each(|server| server.show(&snapshot));
        watch.iter_mut().for_each(|watch| watch.show(&snapshot, reporter));
        server.is_some() || !snapshot.is_over()
    };
    tokio::select! {
        result = take_snapshots(job, show, reporter) => result,
        result = interruption() => result,
    }
}

/// Gives `show` one each second, for as long as it returns true.
async fn take_snapshots(
    job: Job,
    mut show: impl FnMut(Arc<Snapshot>) -> bool,
    reporter: &Reporter,
) -> Result<()> {
    let mut follower = FileFollower::new(job)?;
    let poller = Poller::new(follower.files.clone());
    refuse_other_source(&follower.files, &Migration::new(&follower.files.job.playbook, reporter))
        .await?;
    // Each round is for one version of the playbook, which may name other clusters or logins.
    loop {
        let job = follower.files.job.clone();
        let mut migration = Migration::new(&job.playbook, reporter);
        migration.source = migration.source.impatient(TIMEOUT);
        migration.destination = migration.destination.impatient(TIMEOUT);
        poller.look(&migration).await;
        let until_edited = async {
            loop {
                let running = Running::look(&job.state_dir);
                follower.refresh();
                poller.go_by(&follower.files);
                if !Arc::ptr_eq(&job, &follower.files.job) {
                    return true;
                }
                poller.expire();
                if !show(Arc::new(snapshot(&follower, running, &poller))) {
                    return false;
                }
                sleep(WATCH_INTERVAL).await;
            }
        };
        let goes_on = tokio::select! {
            goes_on = until_edited => goes_on,
            never = poller.keep_looking(&migration) => match never {},
        };
        if !goes_on {
            return Ok(());
        }
    }
}

/// `running` must be from before the journal was read, or a run that has just ended looks cut off.
fn snapshot(follower: &FileFollower, running: Running, poller: &Poller) -> Snapshot {
    let files = follower.files.clone();
    let trend = poller.trend.lock();
    let facts = StatusFacts::new(files, follower.problem(), running, poller.observations(), &trend);
    Snapshot::new(facts, &trend)
}

/// The journal says nothing of another source. One that is down is no reason to show nothing.
async fn refuse_other_source(files: &Files, migration: &Migration<'_>) -> Result<()> {
    match migration.source.impatient(STRANGER_TIMEOUT).pinned_id(&files.history).await {
        Err(failure) if failure.is_other_cluster => Err(failure),
        _ => Ok(()),
    }
}
