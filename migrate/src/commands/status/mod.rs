//! `migrate status`: where a migration and each of its waves stand, as text, pages and metrics.

mod clients;
mod frame;
mod health;
mod metrics;
mod moved;
mod pages;
mod records;
mod serve;
mod sightings;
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

use super::{Job, interruption, until_interrupted};

use crate::failure::{Failure, Result};
use crate::journal::Running;
use crate::migration::Migration;
use crate::report::Report;
use pages::Pages;
use records::{Follower, Records};
use sightings::Observer;
use snapshot::{Facts, Snapshot};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// A cluster that is down is news, and must not keep the rest from being shown.
const TIMEOUT: Duration = Duration::from_secs(5);
const STRANGER_TIMEOUT: Duration = Duration::from_secs(2);

/// With `html`, it also writes the page to that file.
pub async fn status(job: Job, html: Option<&Path>, report: &Report) -> Result<()> {
    let running = Running::look(&job.state_dir);
    let follower = Follower::new(job)?;
    let (records, observer) = (&follower.records, Observer::new(follower.records.clone()));
    let mut migration = Migration::new(&records.job.playbook, report);
    migration.source = migration.source.impatient(TIMEOUT);
    refuse_other_source(records, &migration).await?;
    // A wave's line needs the clusters. Steps do not, so they can be read while one is waited for.
    let has_waves = !records.job.playbook.waves.is_empty();
    if !has_waves {
        text::waves_and_steps(&snapshot(&follower, running.clone(), &observer), report);
    }
    let clients = async {
        if has_waves || html.is_some() {
            observer.look_at_teams_once(&migration).await;
        }
    };
    let looked =
        until_interrupted(async { Ok(tokio::join!(observer.look(&migration), clients)) }).await;
    let snapshot = snapshot(&follower, running, &observer);
    if has_waves {
        text::waves_and_steps(&snapshot, report);
    }
    looked?;
    if let Some(path) = html {
        std::fs::write(path, Pages::file(&snapshot).front("")).map_err(|error| {
            Failure::unfinished(format!("cannot write {}: {error}", path.display()))
                .remedy("Give --html a file in a folder that exists, and that you may write to.")
        })?;
        report.note(format!("Wrote {}.", path.display()));
    }
    if let Some(failure) = &snapshot.facts.sightings.mirror.failure {
        return Err(failure.clone());
    }
    text::rest(&snapshot, report);
    Ok(())
}

/// Until Ctrl-C; without a page to serve, only until there is nothing left to watch.
pub async fn follow(
    job: Job,
    watch: bool,
    address: Option<SocketAddr>,
    report: &Report,
) -> Result<()> {
    let server = match address {
        Some(address) => Some(serve::Server::start(address, report).await?),
        None => None,
    };
    let mut watch = watch.then(text::Watch::default);
    let show = |snapshot: Arc<Snapshot>| {
        server.iter().for_each(|server| server.show(&snapshot));
        watch.iter_mut().for_each(|watch| watch.show(&snapshot, report));
        server.is_some() || !snapshot.is_over()
    };
    tokio::select! {
        result = take_snapshots(job, show, report) => result,
        result = interruption() => result,
    }
}

/// Gives `show` one each second, for as long as it returns true.
async fn take_snapshots(
    job: Job,
    mut show: impl FnMut(Arc<Snapshot>) -> bool,
    report: &Report,
) -> Result<()> {
    let mut follower = Follower::new(job)?;
    let observer = Observer::new(follower.records.clone());
    refuse_other_source(&follower.records, &Migration::new(&follower.records.job.playbook, report))
        .await?;
    // Each round is for one version of the playbook, which may name other clusters or logins.
    loop {
        let job = follower.records.job.clone();
        let mut migration = Migration::new(&job.playbook, report);
        migration.source = migration.source.impatient(TIMEOUT);
        migration.destination = migration.destination.impatient(TIMEOUT);
        observer.look(&migration).await;
        let until_edited = async {
            loop {
                let running = Running::look(&job.state_dir);
                follower.refresh();
                observer.go_by(&follower.records);
                if !Arc::ptr_eq(&job, &follower.records.job) {
                    return true;
                }
                observer.expire();
                if !show(Arc::new(snapshot(&follower, running, &observer))) {
                    return false;
                }
                sleep(WATCH_INTERVAL).await;
            }
        };
        let goes_on = tokio::select! {
            goes_on = until_edited => goes_on,
            never = observer.keep_looking(&migration) => match never {},
        };
        if !goes_on {
            return Ok(());
        }
    }
}

/// `running` must be from before the journal was read, or a run that has just ended looks cut off.
fn snapshot(follower: &Follower, running: Running, observer: &Observer) -> Snapshot {
    let (records, trend) = (follower.records.clone(), observer.trend.lock());
    let facts = Facts::new(records, follower.problem(), running, observer.sightings(), &trend);
    Snapshot::new(facts, &trend)
}

/// The journal says nothing of another source. One that is down is no reason to show nothing.
async fn refuse_other_source(records: &Records, migration: &Migration<'_>) -> Result<()> {
    match migration.source.impatient(STRANGER_TIMEOUT).pinned_id(&records.history).await {
        Err(failure) if failure.is_stranger => Err(failure),
        _ => Ok(()),
    }
}
