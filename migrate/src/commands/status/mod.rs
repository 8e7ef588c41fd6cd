//! `migrate status`: the steps from the journal, and the partitions from the destination.

mod frame;
mod serve;
mod snapshot;

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::sleep;

use super::{Job, interruption, until_interrupted};
use crate::failure::Result;
use crate::migration::Migration;
use crate::report::{Event, Report};
use snapshot::{Snapshot, Trend};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// While watching, a destination that is down is news, and no reason to end.
const WATCH_TIMEOUT: Duration = Duration::from_secs(5);
const SOURCE_TIMEOUT: Duration = Duration::from_secs(2);
const WORST_IN_JSON: usize = 20;

pub async fn status(job: &Job, report: &Report) -> Result<()> {
    let mut snapshot = Snapshot::of_journal(job)?;
    let migration = Migration::new(&job.playbook, report);
    refuse_other_source(job, &migration).await?;
    // First what needs no destination, so that it is there to read even if the destination is down.
    snapshot.steps.iter().for_each(|step| report.emit(Event::Step(step)));
    until_interrupted(snapshot.add_mirror(&migration)).await?;
    snapshot.partitions.iter().for_each(|row| report.emit(Event::Partition(row)));
    snapshot.warnings.iter().for_each(|warning| report.warn(warning));
    report.emit(snapshot.event(&snapshot.message()));
    Ok(())
}

/// Until Ctrl-C; without a page to serve, only until there is nothing left to watch.
pub async fn follow(
    job: &Job,
    watch: bool,
    address: Option<SocketAddr>,
    report: &Report,
) -> Result<()> {
    let server = match address {
        Some(address) => Some(serve::Server::start(address, report).await?),
        None => None,
    };
    let mut migration = Migration::new(&job.playbook, report);
    migration.destination = migration.destination.impatient(WATCH_TIMEOUT);
    let looks = async {
        refuse_other_source(job, &migration).await?;
        let (mut trend, mut last_message) = (Trend::default(), String::new());
        loop {
            let mut snapshot = Snapshot::of_journal(job)?;
            let trouble = snapshot.add_mirror(&migration).await.err();
            let is_over = trouble.is_none() && snapshot.is_over();
            snapshot.warnings.extend(trouble.map(|failure| failure.message));
            trend.add(&mut snapshot);
            server.as_ref().inspect(|server| server.show(&job.playbook, &snapshot, &trend));
            if watch {
                show(&snapshot, &mut last_message, report);
            }
            if is_over && server.is_none() {
                return Ok(());
            }
            sleep(WATCH_INTERVAL).await;
        }
    };
    tokio::select! {
        result = looks => result,
        result = interruption() => result,
    }
}

/// The journal says nothing of another source. One that is down is no reason to show nothing.
async fn refuse_other_source(job: &Job, migration: &Migration<'_>) -> Result<()> {
    match migration.source.impatient(SOURCE_TIMEOUT).pinned_id(&job.history()?).await {
        Err(failure) if failure.is_stranger => Err(failure),
        _ => Ok(()),
    }
}

fn show(snapshot: &Snapshot, last_message: &mut String, report: &Report) {
    let message = snapshot.message();
    snapshot.steps.iter().for_each(|step| report.write_json(&Event::Step(step)));
    let worst = snapshot.partitions.iter().take(WORST_IN_JSON);
    worst.for_each(|row| report.write_json(&Event::Partition(row)));
    report.write_json(&snapshot.event(&message));
    match report.terminal_size() {
        Some((rows, columns)) => report.redraw(&frame::lines(snapshot, rows, columns)),
        None if *last_message == message => {}
        None => {
            let worst = snapshot.partitions.first().filter(|it| it.lag != Some(0));
            let worst = worst.map(|it| format!(" The worst is {}-{}.", it.topic, it.partition));
            report.log(&format!("{message}{}", worst.unwrap_or_default()));
        }
    }
    *last_message = message;
}
