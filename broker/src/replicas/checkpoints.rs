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
            compacted: OffsetCheckpoint::Cleaner.read(folder)?,
        };
        if stored.clean_shutdown {
            let removed = std::fs::remove_file(&mark).and_then(|()| ferry_log::sync_dir(folder));
            removed.with_context(|| format!("cannot remove {}", mark.display()))?;
        }
        Ok(stored)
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
        self.checkpoint(OffsetCheckpoint::HighWatermark, |partition| {
            partition.reader().offsets().high_watermark
        })?;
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

    /// Syncs and closes every log. Blocks.
    pub fn close(&self, broker_epoch: i64) -> anyhow::Result<()> {
        let _no_maintenance = self.maintaining.write();
        let mut closed = self.membership.lock();
        *closed = true;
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

/// Bounds how much of each log the next start must check after a crash.
pub(crate) async fn write_checkpoints(node: Arc<Node>) {
    let interval = node.config.settings().millis("log.flush.offset.checkpoint.interval.ms");
    loop {
        tokio::time::sleep(interval).await;
        let node = node.clone();
        blocking(move || {
            let closed = node.replicas.membership.lock();
            if !*closed && let Err(error) = node.replicas.checkpoint_all() {
                tracing::error!("{error}");
            }
        })
        .await;
    }
}
