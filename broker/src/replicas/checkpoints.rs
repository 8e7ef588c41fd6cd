//! The files in which each log folder remembers its partitions' offsets, and a clean shutdown.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use ferry_log::checkpoint::OffsetCheckpoint;
use ferry_log::{Log, Recovery};
use ferry_wire::{Offset, TopicPartition};

use super::{Partition, Replicas, in_parallel};
use crate::node::{Node, blocking};

const CLEAN_SHUTDOWN: &str = ".kafka_cleanshutdown";

/// What the last process left in one folder.
pub(super) struct StoredOffsets {
    clean_shutdown: bool,
    recovery_points: HashMap<TopicPartition, Offset>,
    log_starts: HashMap<TopicPartition, Offset>,
    high_watermarks: HashMap<TopicPartition, Offset>,
    compacted: HashMap<TopicPartition, Offset>,
}

impl StoredOffsets {
    /// Also removes the mark of a clean shutdown, which the first write would make untrue.
    pub fn take(folder: &Path) -> anyhow::Result<Self> {
        let mark = folder.join(CLEAN_SHUTDOWN);
        let stored = Self {
            clean_shutdown: mark.exists(),
            recovery_points: OffsetCheckpoint::RecoveryPoint.read(folder)?,
            log_starts: OffsetCheckpoint::LogStart.read(folder)?,
            high_watermarks: OffsetCheckpoint::HighWatermark.read(folder)?,
            compacted: OffsetCheckpoint::Cleaner.read(folder)?,
        };
        if stored.clean_shutdown {
            let removed = std::fs::remove_file(&mark).and_then(|()| ferry_log::sync_dir(folder));
            removed.with_context(|| format!("cannot remove {}", mark.display()))?;
        }
        Ok(stored)
    }

    pub fn high_watermark(&self, name: &TopicPartition) -> Offset {
        self.high_watermarks.get(name).copied().unwrap_or_default()
    }

    pub fn compacted_to(&self, name: &TopicPartition) -> Offset {
        self.compacted.get(name).copied().unwrap_or_default()
    }

    pub fn recovery(&self, name: &TopicPartition) -> Recovery {
        Recovery {
            clean_shutdown: self.clean_shutdown,
            recovery_point: self.recovery_points.get(name).copied().unwrap_or_default(),
            log_start: self.log_starts.get(name).copied().unwrap_or_default(),
        }
    }
}

impl Replicas {
    /// The broker epoch in which every folder was last closed cleanly, if there is one. Blocks.
    pub fn clean_shutdown_epoch(&self) -> Option<i64> {
        let mut epochs = self.folders.iter().map(|folder| {
            let mark = std::fs::read(folder.path.join(CLEAN_SHUTDOWN)).ok()?;
            serde_json::from_slice::<serde_json::Value>(&mark).ok()?["brokerEpoch"].as_i64()
        });
        epochs.next()?.filter(|first| epochs.all(|other| other == Some(*first)))
    }

    fn checkpoint_high_watermarks(&self) -> io::Result<()> {
        self.checkpoint(OffsetCheckpoint::HighWatermark, |partition| {
            partition.reader().offsets().high_watermark
        })
    }

    /// Makes every log's start offset survive a crash. Blocks.
    pub fn checkpoint_log_starts(&self) -> io::Result<()> {
        self.checkpoint(OffsetCheckpoint::LogStart, |partition| partition.reader().offsets().start)
    }

    /// The caller holds `membership`.
    pub(super) fn checkpoint_all(&self) -> io::Result<()> {
        self.checkpoint_log_starts()?;
        self.checkpoint(OffsetCheckpoint::RecoveryPoint, |partition| {
            partition.with_log(|log| log.recovery_point())
        })?;
        self.checkpoint_high_watermarks()?;
        self.checkpoint(OffsetCheckpoint::Cleaner, |partition| {
            partition.with_log(|log| log.compacted_to())
        })?;
        self.checkpoints_outdated.store(false, Ordering::Relaxed);
        Ok(())
    }

    fn checkpoint(
        &self,
        file: OffsetCheckpoint,
        offset_of: impl Fn(&Partition) -> Offset,
    ) -> io::Result<()> {
        let _one_writer = self.checkpointing.lock();
        let partitions = self.all();
        self.folders.iter().enumerate().try_for_each(|(index, folder)| {
            let here = partitions.iter().filter(|partition| partition.folder() == index);
            file.write(&folder.path, here.map(|partition| (partition.name(), offset_of(partition))))
        })
    }

    /// Lets the writes that are under way end, and allows no more. Blocks.
    pub fn abandon(&self) {
        self.write_behind.close();
        let _no_maintenance = self.maintaining.write();
        *self.membership.lock() = true;
        for partition in self.all() {
            let _nothing_to_fail = partition.retire(|_| Ok(()));
        }
    }

    /// Syncs and closes every log. Blocks.
    pub fn close(&self, broker_epoch: i64) -> anyhow::Result<()> {
        self.write_behind.close();
        let _no_maintenance = self.maintaining.write();
        let mut closed = self.membership.lock();
        *closed = true;
        // If closing fails, the disk has, and the logs must not pass for whole.
        super::boot_mark::remove(&self.folders);
        let logs = in_parallel(&self.all(), |partition| {
            partition
                .retire(Log::close)
                .with_context(|| format!("cannot close {}", partition.name()))
        });
        self.checkpoint_all()?;
        logs?;
        let mark = format!(r#"{{"version":0,"brokerEpoch":{broker_epoch}}}"#);
        for folder in &self.folders {
            ferry_log::write_atomically(&folder.path.join(CLEAN_SHUTDOWN), mark.as_bytes())?;
        }
        Ok(())
    }
}

/// Bounds how much of each log the next start must check after a crash, and how far a replica's
/// high watermark then falls back.
pub(crate) async fn write_checkpoints(node: Arc<Node>) {
    let repeat = async |key, write: fn(&Replicas) -> io::Result<()>| {
        loop {
            tokio::time::sleep(node.config.settings().millis(key)).await;
            let node = node.clone();
            blocking(move || {
                let closed = node.replicas.membership.lock();
                if !*closed && let Err(error) = write(&node.replicas) {
                    tracing::error!("{error}");
                }
            })
            .await;
        }
    };
    tokio::join!(
        repeat("log.flush.offset.checkpoint.interval.ms", Replicas::checkpoint_all),
        repeat(
            "replica.high.watermark.checkpoint.interval.ms",
            Replicas::checkpoint_high_watermarks
        ),
    );
}
