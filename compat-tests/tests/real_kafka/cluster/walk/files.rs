//! The faults of a walk that strike single files.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{FerryCluster, eventually, files_ending};
use ferry_wire::batch::batches;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::Walk;
use crate::cluster::damage::{Damage, wait_for_repair};
use crate::cluster::traffic::TOPICS;

const SECTOR_BYTES: u64 = 512;
const LEADER_EPOCH_BYTES: Range<usize> = 12..16;

impl Walk {
    /// Damages one file in most of the folders of a node that was stopped or killed.
    pub async fn damage_files(
        &mut self,
        victim: usize,
        damage: Damage,
        random: &mut SmallRng,
    ) -> Result<()> {
        let partitions = self.client.all_partitions().await?;
        let node = &mut self.machines.cluster.nodes[victim];
        let is_killed = random.random();
        if is_killed {
            node.kill().await?;
        } else {
            println!("    after a clean stop");
            node.stop().await?;
        }
        let mut folders = Vec::from_iter(self.machines.disks[victim].iter().map(|it| it.folder()));
        folders.push(node.data_dir().join("__cluster_metadata-0"));
        for partition in &partitions {
            folders.push(node.log_dir_of(partition)?.join(partition.to_string()));
        }
        for folder in folders {
            let mut random = SmallRng::seed_from_u64(random.random());
            if random.random_ratio(2, 3)
                && let Some(file) = pick_file(&folder, &mut random)?
            {
                let at = random.random_range(0..fs::metadata(&file)?.len());
                if damage != Damage::FlipBit || flip_can_be_found(&file, at, is_killed)? {
                    println!("    {}", damage.strike(&file, at, &mut random)?);
                }
            }
        }
        self.restart(victim, random).await?;
        let nodes = &self.machines.cluster.nodes;
        wait_for_repair(&nodes[victim], &nodes[(victim + 1) % FerryCluster::SIZE], &partitions)
            .await
    }

    /// Makes a part of an older segment unreadable, while its node runs.
    pub async fn spoil_sector(&mut self, victim: usize, random: &mut SmallRng) -> Result<()> {
        let partitions = self.client.partitions(TOPICS).await?;
        let partition = partitions.choose(random).context("there is no partition")?;
        let nodes = &self.machines.cluster.nodes;
        let log_dir = nodes[victim].log_dir_of(partition)?;
        let segment = eventually("an older segment", async || {
            let segments = files_ending(&log_dir.join(partition.to_string()), ".log")?;
            ensure!(segments.len() > 1, "{partition} has not rolled");
            Ok(segments[random.random_range(0..segments.len() - 1)].clone())
        })
        .await?;
        let disk = self.machines.disks[victim].iter().find(|disk| disk.folder() == log_dir);
        let disk = disk.context("the replica is on no disk")?;
        let at = random.random_range(0..fs::metadata(&segment)?.len());
        println!("    at byte {at} of {}", segment.display());
        disk.fail_reads_of(&segment, at..at + SECTOR_BYTES)?;
        eventually("the scrubber to meet the sector", async || {
            ensure!(disk.struck_calls() > 0, "nothing has read it");
            Ok(())
        })
        .await?;
        self.traffic.goes_on().await?;
        // The sector stays bad, so this ends only once the segment is replaced.
        let sound = &nodes[(victim + 1) % FerryCluster::SIZE];
        wait_for_repair(&nodes[victim], sound, std::slice::from_ref(partition)).await?;
        disk.mend();
        Ok(())
    }
}

/// Kafka's formats have no checksum over `quorum-state`, nor over a batch's leader epoch. Ferry
/// checks the epochs against their own file, but after a kill that may lack the newest ones.
fn flip_can_be_found(file: &Path, at: u64, is_killed: bool) -> Result<bool> {
    let segments = files_ending(file.parent().context("it is in no folder")?, ".log")?;
    if !is_killed || segments.last().is_none_or(|newest| newest != file) {
        return Ok(!file.ends_with("quorum-state"));
    }
    let (bytes, mut in_batch) = (fs::read(file)?, at as usize);
    for batch in batches(&bytes).map_while(Result::ok) {
        let Some(in_later) = in_batch.checked_sub(batch.size()) else { break };
        in_batch = in_later;
    }
    Ok(!LEADER_EPOCH_BYTES.contains(&in_batch))
}

/// Half of the time a segment, and otherwise any file that holds something.
fn pick_file(folder: &Path, random: &mut SmallRng) -> Result<Option<PathBuf>> {
    let suffix = if random.random() { ".log" } else { "" };
    let mut files = files_ending(folder, suffix)?;
    files.retain(|file| fs::metadata(file).is_ok_and(|it| it.is_file() && it.len() > 0));
    // Without this file a node cannot know that the folder is its own, and rightly refuses it.
    files.retain(|file| !file.ends_with("meta.properties"));
    Ok(files.choose(random).cloned())
}
