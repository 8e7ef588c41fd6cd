//! Damage to a replica's files, and the wait for its repair.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};
use ferry_compat_tests::{Ferry, eventually, log_on_disk};
use ferry_wire::TopicPartition;
use rand::Rng;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Damage {
    FlipBit,
    Shorten,
    Remove,
}

impl Damage {
    /// Strikes at a byte of the file, and returns what it did.
    pub fn strike(self, path: &Path, at: u64, random: &mut impl Rng) -> Result<String> {
        let size = fs::metadata(path)?.len();
        match self {
            Self::FlipBit => flip_bit(path, at, random.random_range(0..8))?,
            Self::Shorten => shorten(path, at)?,
            Self::Remove => fs::remove_file(path)?,
        }
        Ok(format!("{self:?} at byte {at} of {size} in {}", path.display()))
    }
}

/// It is synced, as damage on a disk is: no power cut undoes it.
pub fn flip_bit(path: &Path, at: u64, bit: u8) -> Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    let mut byte = [0];
    file.read_exact_at(&mut byte, at)?;
    file.write_all_at(&[byte[0] ^ (1 << bit)], at)?;
    Ok(file.sync_all()?)
}

pub fn shorten(path: &Path, size: u64) -> Result<()> {
    let file = File::options().write(true).open(path)?;
    file.set_len(size)?;
    Ok(file.sync_all()?)
}

pub fn replica_on(node: &Ferry, partition: &TopicPartition) -> Result<Vec<u8>> {
    log_on_disk(node.log_dir_of(partition)?, partition)
}

/// Waits until each of a node's replicas has all that a sound one had a moment before.
pub async fn wait_for_repair(
    damaged: &Ferry,
    sound: &Ferry,
    partitions: &[TopicPartition],
) -> Result<()> {
    let mut awaited = BTreeMap::from_iter(partitions.iter().map(|it| (it, None::<Vec<u8>>)));
    eventually("the repair", async || {
        for partition in Vec::from_iter(awaited.keys().copied()) {
            let earlier = awaited.insert(partition, Some(replica_on(sound, partition)?)).flatten();
            let now = replica_on(damaged, partition)?;
            if earlier.is_some_and(|earlier| now.starts_with(&earlier)) {
                awaited.remove(partition);
            }
        }
        ensure!(awaited.is_empty(), "these differ: {:?}", awaited.keys());
        Ok(())
    })
    .await
}
