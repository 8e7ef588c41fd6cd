//! Makes a damaged replica sound again: it sets the damage aside, finds out whether its log has lost
//! its end, and fetches what is missing.

mod donors;
mod ends;
mod fill;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
pub(crate) use donors::read_replica;
pub(super) use ends::settle_end;
use ferry_wire::Now;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::Partition;
use crate::node::{Node, blocking};

const TICK: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A salvage that fails has read a whole segment.
const PAUSE_AFTER_SALVAGE: Duration = Duration::from_secs(30);
/// Copies of segments that run at once.
const COPIES: usize = 2;
/// Partitions that ask the other replicas at once.
const COMPARISONS: usize = 8;

struct Turns {
    copies: Semaphore,
    comparisons: Semaphore,
}

pub(crate) async fn run(node: Arc<Node>) {
    let turns = Turns { copies: Semaphore::new(COPIES), comparisons: Semaphore::new(COMPARISONS) };
    let (mut jobs, mut busy) = (FuturesUnordered::new(), HashSet::new());
    let (mut images, mut ticks) = (node.metadata.subscribe(), tokio::time::interval(TICK));
    let mut seen = None;
    loop {
        tokio::select! {
            Some(partition) = jobs.next() => {
                busy.remove(&key_of(&partition));
                seen = None;
                continue;
            }
            _ = ticks.tick() => {}
        }
        // Damage comes to light in a read, or in a log that has just been opened.
        let suspicions = node.replicas.files.suspicions();
        let has_new_suspects = seen.replace(suspicions) != Some(suspicions);
        if !has_new_suspects && !images.has_changed().unwrap_or(false) {
            continue;
        }
        images.mark_unchanged();
        for partition in node.replicas.all() {
            let reader = partition.reader();
            let has_work = reader.has_lost_records() || (has_new_suspects && reader.has_suspect());
            if has_work && !reader.has_failed() && busy.insert(key_of(&partition)) {
                jobs.push(repair(&node, partition, &turns));
            }
        }
    }
}

fn key_of(partition: &Arc<Partition>) -> usize {
    Arc::as_ptr(partition).addr()
}

/// Returns once the replica is sound, deleted or failed.
async fn repair(node: &Arc<Node>, partition: Arc<Partition>, turns: &Turns) -> Arc<Partition> {
    let (name, reader) = (partition.name(), partition.reader());
    let (mut pause, mut last_obstacle, mut elected_at) = (TICK / 4, String::new(), None::<Instant>);
    let mut was_damaged = false;
    while node.replicas.get(name).is_some_and(|it| Arc::ptr_eq(&it, &partition))
        && !reader.has_failed()
    {
        let is_salvage = reader.has_suspect() || reader.has_unsalvaged_damage();
        was_damaged |= reader.has_lost_records();
        if !is_salvage && !reader.has_lost_records() {
            partition.set_beyond_repair(false);
            if was_damaged {
                let dir =
                    node.replicas.log_dirs[partition.folder()].folder.path.join(name.to_string());
                blocking(move || fill::withdraw_consent(&dir)).await;
                node.metrics.repaired_partitions.inc();
                tracing::info!(partition = %name, "the replica is sound again");
            }
            break;
        }
        let progress = if !node.replicas.log_dirs[partition.folder()].is_online() {
            Ok(false)
        } else if is_salvage {
            let _turn = turns.copies.acquire().await;
            salvage(node, &partition).await.map(|()| true)
        } else if reader.is_end_in_doubt() {
            let _turn = turns.comparisons.acquire().await;
            ends::compare(node, &partition, &mut elected_at).await
        } else {
            let _turn = turns.copies.acquire().await;
            fill::fill_holes(node, &partition).await
        };
        if let Err(error) = &progress
            && std::mem::replace(&mut last_obstacle, error.to_string()) != last_obstacle
        {
            tracing::error!(partition = %name, "the replica is damaged: {error}");
        }
        pause = match progress {
            Ok(true) => TICK / 4,
            Ok(false) => TICK,
            Err(_) if is_salvage => PAUSE_AFTER_SALVAGE,
            Err(_) => (pause * 2).min(LONGEST_PAUSE),
        };
        sleep(pause).await;
    }
    partition
}

async fn salvage(node: &Arc<Node>, partition: &Arc<Partition>) -> anyhow::Result<()> {
    let (node, partition) = (node.clone(), partition.clone());
    blocking(move || {
        let _running = node.replicas.maintaining.read();
        let planned = partition.with_log(|log| log.plan_salvage(Now::read().wall))?;
        let Some(mut salvage) = planned else { return Ok(()) };
        let needed = salvage.survey()?;
        let folder = &node.replicas.log_dirs[partition.folder()].folder;
        ensure!(
            needed < folder.room(),
            "its repair needs {needed} free bytes in {}",
            folder.path.display()
        );
        salvage.copy()?;
        Ok(partition.with_log(|log| log.install_salvage(&mut salvage))?)
    })
    .await
}
