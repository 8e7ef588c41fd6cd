//! `pause_mirror`, `resume_mirror` and `throttle`.

use std::time::Duration;

use ferry_client::ConfigResource;
use ferry_wire::mirror::{MirrorState, SteerAction};
use tokio::time::{Instant, sleep};

use super::wait;
use crate::clusters::Migration;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::Outcome;
use crate::words::{self, count};

const STEER_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const RATE_CONFIG: &str = "mirror.replication.throttled.rate";

pub async fn pause_mirror(migration: &Migration<'_>) -> Result<Outcome> {
    steer(migration, SteerAction::Pause).await?;
    let deadline = Instant::now() + STEER_TIMEOUT;
    loop {
        let partitions = migration.mirror().await?.partitions;
        let running = partitions.iter().filter(|(_, copy)| copy.state != MirrorState::Paused);
        let running: Vec<_> = running
            .map(|(partition, copy)| Finding::of_partition(partition, format!("is {}", copy.state)))
            .collect();
        if running.is_empty() {
            let partitions = count(partitions.len(), "partition");
            return Ok(Outcome::new(format!("paused {partitions}; they stay read-only")));
        }
        if Instant::now() > deadline || partitions.values().any(|copy| copy.needs_operator) {
            return Err(Failure::unfinished("not every partition has paused").findings(running));
        }
        sleep(POLL_INTERVAL).await;
    }
}

pub async fn resume_mirror(migration: &Migration<'_>) -> Result<Outcome> {
    steer(migration, SteerAction::Resume).await?;
    let progress = wait::until_copying(migration, STEER_TIMEOUT).await?;
    Ok(Outcome::new(format!("mirroring {} again", count(progress.source.len(), "partition"))))
}

async fn steer(migration: &Migration<'_>, action: SteerAction) -> Result<()> {
    let mirror = migration.mirror().await?;
    mirror.refuse_stopped()?;
    let client = migration.destination.patient();
    let only = mirror.only_ours();
    let steered = client.steer_mirror(&migration.playbook.name, action, only.as_deref()).await;
    steered.map(drop).map_err(|error| migration.destination.failure(error))
}

pub async fn throttle(migration: &Migration<'_>, rate: Option<u64>) -> Result<Outcome> {
    let change = [(RATE_CONFIG.to_owned(), rate.map(|rate| rate.to_string()))].into();
    let changes = [(ConfigResource::BrokerDefaults, change)].into();
    let altered = migration.destination.client.alter_configs(&changes).await;
    altered.all().map_err(|error| migration.destination.failure(error))?;
    Ok(Outcome::new(match rate {
        Some(rate) => format!("each broker copies at most {} a second", words::bytes(rate)),
        None => "removed the throttle".to_owned(),
    }))
}
