//! Reads every log in the background, slowly, so that damage is repaired while a sound copy exists.

use std::sync::Arc;
use std::time::Duration;

use ferry_env::blocking;
use ferry_metadata::config::keys;
use ferry_wire::Offset;
use rand::seq::SliceRandom;
use tokio::time::{Instant, sleep};

use crate::manager::ReplicaManager;
use crate::partition::Partition;

const LARGEST_STEP: u64 = 1 << 20;
/// What opening a segment costs the disk, counted as bytes, so that small ones are throttled too.
const COST_OF_SEGMENT: u64 = 16 << 10;
/// The settings can change while the node runs.
const RECHECK_SETTINGS: Duration = Duration::from_secs(1);

pub(crate) async fn run(replicas: Arc<ReplicaManager>) {
    sleep(replicas.settings.get(keys::LOG_INITIAL_TASK_DELAY_MS)).await;
    loop {
        let mut partitions = replicas.all();
        // A node that restarts often would otherwise never reach the last ones.
        partitions.shuffle(&mut rand::rng());
        for partition in partitions {
            scrub(&replicas, partition).await;
        }
        let ended = Instant::now();
        loop {
            let interval = replicas.settings.get(keys::LOG_SCRUBBER_INTERVAL_MS);
            let left = interval.saturating_sub(ended.elapsed());
            if left.is_zero() {
                break;
            }
            sleep(left.min(RECHECK_SETTINGS)).await;
        }
    }
}

/// Waits while the scrubber is off, and returns its rate in bytes per second.
async fn rate(replicas: &ReplicaManager) -> u64 {
    loop {
        if replicas.settings.get(keys::LOG_SCRUBBER_ENABLE) {
            return replicas.settings.get(keys::LOG_SCRUBBER_IO_MAX_BYTES_PER_SECOND);
        }
        sleep(RECHECK_SETTINGS).await;
    }
}

/// The log itself takes note of what is found, and the repair goes on from there.
async fn scrub(replicas: &ReplicaManager, partition: Arc<Partition>) {
    let (mut next, last) = (Some(Offset(0)), partition.reader().offsets().end);
    while let Some(from) = next.filter(|from| *from <= last && partition.reader().size() > 0) {
        let owner = partition.clone();
        let planned = blocking(move || owner.with_log(|log| log.plan_scrub(from)));
        let Some(mut pass) = planned.await else { return };
        next = pass.next_segment();
        let mut is_done = false;
        while !is_done && replicas.log_dirs[partition.folder()].is_online() {
            let rate = rate(replicas).await;
            let checked;
            (checked, pass) = blocking(move || (pass.advance(rate.min(LARGEST_STEP)), pass)).await;
            let bytes = checked.unwrap_or_else(|error| {
                if partition.reader().has_suspect() {
                    tracing::error!(partition = %partition.name(), "the scrubber found damage: {error}");
                }
                0
            });
            replicas.metrics.scrubbed_bytes.inc_by(bytes);
            is_done = bytes == 0;
            let cost = if is_done { COST_OF_SEGMENT } else { bytes };
            sleep(Duration::from_secs_f64(cost as f64 / rate as f64)).await;
        }
    }
}
