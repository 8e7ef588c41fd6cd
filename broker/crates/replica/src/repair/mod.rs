//! Makes a damaged replica sound again: it sets the damage aside, finds out whether its log has lost
//! its end, and fetches what is missing.

mod donors;
mod ends;
mod fill;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use ferry_cluster::{ControllerChannel, Peers};
use ferry_env::{blocking, clock};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Semaphore;
use tokio::time::sleep;

pub use donors::read_replica;

use crate::manager::ReplicaManager;
use crate::mirror_source::MirrorSource;
use crate::partition::Partition;

const TICK: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A salvage that fails has read a whole segment.
const PAUSE_AFTER_SALVAGE: Duration = Duration::from_secs(30);
/// This many segments are copied at once.
const COPIES: usize = 2;
/// This many partitions ask the other replicas at once.
const COMPARISONS: usize = 8;

pub(crate) struct Repairer {
    pub replicas: Arc<ReplicaManager>,
    pub peers: Peers,
    pub controller: ControllerChannel,
    pub mirror_source: Arc<dyn MirrorSource>,
}

struct Permits {
    copies: Semaphore,
    comparisons: Semaphore,
}

impl Repairer {
    pub async fn run(self) {
        let permits =
            Permits { copies: Semaphore::new(COPIES), comparisons: Semaphore::new(COMPARISONS) };
        let (mut jobs, mut busy) = (FuturesUnordered::new(), HashSet::new());
        let (mut images, mut ticks) =
            (self.replicas.metadata.subscribe(), tokio::time::interval(TICK));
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
            let suspicions = self.replicas.files.suspicions();
            let has_new_suspects = seen.replace(suspicions) != Some(suspicions);
            if !has_new_suspects && !images.has_changed().unwrap_or(false) {
                continue;
            }
            images.mark_unchanged();
            for partition in self.replicas.all() {
                let reader = partition.reader();
                let has_work =
                    reader.has_lost_records() || (has_new_suspects && reader.has_suspect());
                if has_work && !reader.has_failed() && busy.insert(key_of(&partition)) {
                    jobs.push(repair(&self, partition, &permits));
                }
            }
        }
    }
}

fn key_of(partition: &Arc<Partition>) -> usize {
    Arc::as_ptr(partition).addr()
}

/// Returns once the replica is sound, deleted or failed.
async fn repair(
    repairer: &Repairer,
    partition: Arc<Partition>,
    permits: &Permits,
) -> Arc<Partition> {
    let (name, reader) = (partition.name(), partition.reader());
    let (mut pause, mut last_obstacle, mut elected_at) = (TICK / 4, String::new(), None::<Instant>);
    let mut was_damaged = false;
    while repairer.replicas.get(name).is_some_and(|it| Arc::ptr_eq(&it, &partition))
        && !reader.has_failed()
    {
        let is_salvage = reader.has_suspect() || reader.has_unsalvaged_damage();
        was_damaged |= reader.has_lost_records();
        if !is_salvage && !reader.has_lost_records() {
            partition.set_beyond_repair(false);
            if was_damaged {
                let dir = repairer.replicas.log_dirs[partition.folder()]
                    .folder
                    .path
                    .join(name.to_string());
                blocking(move || fill::withdraw_consent(&dir)).await;
                repairer.replicas.metrics.repaired_partitions.inc();
                tracing::info!(partition = %name, "the replica is sound again");
            }
            break;
        }
        let progress = if !repairer.replicas.log_dirs[partition.folder()].is_online() {
            Ok(false)
        } else if is_salvage {
            let _permit = permits.copies.acquire().await;
            salvage(&repairer.replicas, &partition).await.map(|()| true)
        } else if reader.is_end_in_doubt() {
            let _permit = permits.comparisons.acquire().await;
            ends::compare(repairer, &partition, &mut elected_at).await
        } else {
            let _permit = permits.copies.acquire().await;
            fill::fill_holes(repairer, &partition).await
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

async fn salvage(replicas: &Arc<ReplicaManager>, partition: &Arc<Partition>) -> anyhow::Result<()> {
    let (replicas, partition) = (replicas.clone(), partition.clone());
    blocking(move || {
        let _running = replicas.maintaining.read();
        let planned = partition.with_log(|log| log.plan_salvage(clock::wall()))?;
        let Some(mut salvage) = planned else { return Ok(()) };
        let needed = salvage.survey()?;
        let folder = &replicas.log_dirs[partition.folder()].folder;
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
