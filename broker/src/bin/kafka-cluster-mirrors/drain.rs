//! What `--stop` does first: waits until the healthy partitions have all that the source has.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use ferry_client::Cluster;
use ferry_mirror::Choice;
use ferry_wire::mirror::{MirrorState, MirroredPartition, Whose};
use ferry_wire::{Offset, TopicPartition};
use tokio::time::{Instant, sleep};

use crate::describe::partitions;
use crate::warn;

/// The source counts as still once no end has moved between two looks this far apart.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// How long producers that are shutting down are waited for.
const WRITE_PATIENCE: Duration = Duration::from_secs(10);
/// How long the copy may stand still behind its source.
const STALL_PATIENCE: Duration = Duration::from_secs(60);
/// This is longer than a broker spends on a source that is down.
const ASK_TIMEOUT: Duration = Duration::from_secs(10);
const REMEDY: &str = "or pass --force to leave records behind. Nothing was stopped.";

/// Each chosen partition that has not stopped. Its `source_offset` is of this moment, if known.
pub(crate) type Look = BTreeMap<TopicPartition, MirroredPartition>;

pub(crate) async fn look(cluster: &Cluster, mirror: &str, choice: &Choice) -> Result<Look> {
    let described = cluster.describe_mirrors(Some(mirror)).await?;
    let chosen = partitions(&described)
        .filter(|(_, topic, each)| choice.takes(topic) && each.state != MirrorState::Stopped);
    let mut look: Look = chosen
        .map(|(_, topic, each)| (TopicPartition::new(topic, each.partition), each.clone()))
        .collect();
    let ends = source_ends(cluster, look.keys()).await;
    for (name, each) in &mut look {
        each.source_offset = ends.get(name).copied().unwrap_or(each.source_offset);
    }
    Ok(look)
}

/// Has the partitions' leaders ask the source. Those that get no answer are left out.
pub(crate) async fn source_ends(
    cluster: &Cluster,
    names: impl Iterator<Item = &TopicPartition>,
) -> BTreeMap<TopicPartition, Offset> {
    let names: Vec<_> = names.cloned().collect();
    let ends = cluster.with_timeout(ASK_TIMEOUT).ends_of(&names, Whose::Source).await;
    ends.into_iter().filter_map(|(name, end)| Some((name, end.ok()??))).collect()
}

/// Returns whether waiting brings the partition what the source has.
pub(crate) fn can_drain(partition: &MirroredPartition) -> bool {
    use MirrorState::{Failed, Paused, Pausing, Stopping};
    partition.source_offset.known().is_some()
        && !matches!(partition.state, Failed | Paused | Pausing | Stopping)
}

/// A log that is still to be aligned may be long enough, and hold other records.
fn is_drained(partition: &MirroredPartition) -> bool {
    partition.state == MirrorState::Mirroring && partition.lag() == Some(0)
}

/// Returns the last look, in which every partition that can drain has.
pub(crate) async fn drain(
    cluster: &Cluster,
    mirror: &str,
    choice: &Choice,
    is_all: bool,
) -> Result<Look> {
    let mut before = look(cluster, mirror, choice).await?;
    if !before.values().any(can_drain) {
        return Ok(before);
    }
    // What the source has made since the last refresh would otherwise be left behind unseen.
    if let Err(error) = cluster.refresh_mirror(mirror, is_all).await {
        warn(&[format!("the source's newest topics and partitions may be missing: {error}")]);
    }
    let (mut first_write, mut last_progress, mut has_told) = (None, Instant::now(), false);
    loop {
        sleep(LOOK_INTERVAL).await;
        let now = look(cluster, mirror, choice).await?;
        let draining = || now.iter().filter(|(_, each)| can_drain(each));
        let moved = |offset: fn(&MirroredPartition) -> Offset| {
            draining().find(|(name, each)| before.get(name).map(offset) != Some(offset(each)))
        };
        if moved(|each| each.destination_offset).is_some() {
            last_progress = Instant::now();
        }
        let behind = draining().find(|(_, each)| !is_drained(each));
        match (moved(|each| each.source_offset), behind) {
            (None, None) => return Ok(now),
            (Some((name, _)), _) => {
                if first_write.get_or_insert_with(Instant::now).elapsed() >= WRITE_PATIENCE {
                    bail!(
                        "the source is still taking records for {name}. Stop its producers, {REMEDY}"
                    );
                }
            }
            (None, Some((name, each))) if last_progress.elapsed() >= STALL_PATIENCE => bail!(
                "{name} is {} and does not get past offset {}, but the source has reached {}. See \
                 --describe and mend the cause, {REMEDY}",
                each.state,
                each.destination_offset,
                each.source_offset
            ),
            (None, Some(_)) => {
                if !std::mem::replace(&mut has_told, true) {
                    let lag: i64 = draining().filter_map(|(_, each)| each.lag()).sum();
                    eprintln!("Copying the last {lag} offset(s) first; --force would leave them.");
                }
            }
        }
        before = now;
    }
}
