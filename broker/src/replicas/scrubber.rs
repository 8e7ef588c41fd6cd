//! Reads every log in the background, slowly, so that damage is repaired while a sound copy exists.

use std::sync::Arc;
use std::time::Duration;

use ferry_wire::Offset;
use rand::seq::SliceRandom;
use tokio::time::{Instant, sleep};

use super::Partition;
use crate::node::{Node, blocking};

const LARGEST_STEP: u64 = 1 << 20;
/// What opening a segment costs the disk, counted as bytes, so that small ones are throttled too.
const COST_OF_SEGMENT: u64 = 16 << 10;
/// The settings can change while the node runs.
const RECHECK_SETTINGS: Duration = Duration::from_secs(1);

pub(crate) async fn run(node: Arc<Node>) {
    sleep(node.config.settings().millis("log.initial.task.delay.ms")).await;
    loop {
        let mut partitions = node.replicas.all();
        // A node that restarts often would otherwise never reach the last ones.
        partitions.shuffle(&mut rand::rng());
        for partition in partitions {
            scrub(&node, partition).await;
        }
        let ended = Instant::now();
        loop {
            let interval = node.settings(&node.metadata.image()).millis("log.scrubber.interval.ms");
            let Some(left) = interval.checked_sub(ended.elapsed()) else { break };
            sleep(left.min(RECHECK_SETTINGS)).await;
        }
    }
}

/// Waits while the scrubber is off, and returns its rate in bytes per second.
async fn rate(node: &Node) -> u64 {
    loop {
        let image = node.metadata.image();
        if node.settings(&image).flag("log.scrubber.enable") {
            return node.settings(&image).get("log.scrubber.io.max.bytes.per.second");
        }
        sleep(RECHECK_SETTINGS).await;
    }
}

/// The log itself takes note of what is found, and the repair goes on from there.
async fn scrub(node: &Node, partition: Arc<Partition>) {
    let (mut next, last) = (Some(Offset(0)), partition.reader().offsets().end);
    while let Some(from) = next.filter(|from| *from <= last && partition.reader().size() > 0) {
        let owner = partition.clone();
        let planned = blocking(move || owner.with_log(|log| log.plan_scrub(from)));
        let Some(mut pass) = planned.await else { return };
        next = pass.next_segment();
        let mut is_done = false;
        while !is_done && node.replicas.log_dirs[partition.folder()].is_online() {
            let rate = rate(node).await;
            let checked;
            (checked, pass) = blocking(move || (pass.advance(rate.min(LARGEST_STEP)), pass)).await;
            let bytes = checked.unwrap_or_else(|error| {
                if partition.reader().has_suspect() {
                    tracing::error!(partition = %partition.name(), "the scrubber found damage: {error}");
                }
                0
            });
            node.metrics.scrubbed_bytes.inc_by(bytes);
            is_done = bytes == 0;
            let cost = if is_done { COST_OF_SEGMENT } else { bytes };
            sleep(Duration::from_secs_f64(cost as f64 / rate as f64)).await;
        }
    }
}
