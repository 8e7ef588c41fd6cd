//! The files in which each log folder remembers its partitions' offsets, and a clean shutdown.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferry_env::{Lifetime, blocking};
use ferry_log::checkpoint::OffsetCheckpoint::{
    self, Cleaner, HighWatermark, LogStart, RecoveryPoint,
};
use ferry_log::{LogError, Recovery};
use ferry_metadata::config::keys;
use ferry_storage::{Folder, META_FILE};
use ferry_wire::{Offset, TopicPartition};

use super::missing::{Missing, StoredLog};
use super::{ReplicaManager, boot_mark};
use crate::partition::Partition;

const CLEAN_SHUTDOWN: &str = ".kafka_cleanshutdown";
pub(crate) const ALL: [OffsetCheckpoint; 4] = [LogStart, RecoveryPoint, HighWatermark, Cleaner];

/// What the last process left in one folder.
#[derive(Default)]
pub(crate) struct StoredOffsets {
    clean_shutdown: bool,
    kept_unsynced: bool,
    /// The offsets of each checkpoint file, in the order of [`ALL`].
    offsets: [HashMap<TopicPartition, Offset>; 4],
}

impl StoredOffsets {
    /// Reads the checkpoints. It also removes the mark of a clean shutdown, which the first write
    /// would make untrue.
    pub fn take(folder: &Folder) -> io::Result<Self> {
        let mark = folder.path.join(CLEAN_SHUTDOWN);
        let mut stored = Self {
            clean_shutdown: mark.try_exists()?,
            kept_unsynced: boot_mark::read(folder).is_some(),
            ..Self::default()
        };
        for (file, offsets) in ALL.into_iter().zip(&mut stored.offsets) {
            match file.read(&folder.path) {
                Ok(read) => *offsets = read,
                Err(LogError::Io(error)) => return Err(error),
                Err(error) => tracing::error!("going on without a checkpoint: {error}"),
            }
        }
        if stored.clean_shutdown {
            std::fs::remove_file(&mark).map_err(|it| ferry_log::explain("remove", &mark, it))?;
            ferry_log::sync_dir(&folder.path)?;
        }
        Ok(stored)
    }

    pub fn of(&self, name: &TopicPartition, folder: usize) -> StoredLog {
        let [log_start, recovery_point, high_watermark, compacted_to] =
            self.offsets.each_ref().map(|offsets| offsets.get(name).copied().unwrap_or_default());
        let Self { clean_shutdown, kept_unsynced, .. } = *self;
        let recovery =
            Recovery { clean_shutdown, kept_unsynced, recovery_point, log_start, high_watermark };
        StoredLog { folder, recovery, compacted_to, ..StoredLog::default() }
    }
}

/// The broker epoch in which the folder was last closed cleanly, if it was. It blocks the thread.
pub fn clean_shutdown_epoch(folder: &Path) -> Option<i64> {
    let mark = std::fs::read(folder.join(CLEAN_SHUTDOWN)).ok()?;
    serde_json::from_slice::<serde_json::Value>(&mark).ok()?["brokerEpoch"].as_i64()
}

pub(crate) fn mark_clean_shutdown(folder: &Folder, broker_epoch: i64) -> io::Result<()> {
    let mark = format!(r#"{{"version":0,"brokerEpoch":{broker_epoch}}}"#);
    ferry_log::write_atomically(&folder.path.join(CLEAN_SHUTDOWN), mark.as_bytes())?;
    folder.disk.remove_mark()
}

impl ReplicaManager {
    /// Makes the start offsets of these logs survive a crash, and their high watermarks: one from
    /// before a truncation would pass for a loss. It blocks the thread.
    pub fn checkpoint_log_starts<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a Partition>,
    ) -> Result<(), LogError> {
        let folders =
            BTreeSet::from_iter(partitions.into_iter().flat_map(|it| it.place().folders()));
        folders
            .into_iter()
            .try_for_each(|folder| self.checkpoint(folder, &[LogStart, HighWatermark]))
    }

    /// Writes the given checkpoint files. To write all four, the caller must hold `state_change`.
    pub(crate) fn checkpoint(
        &self,
        folder: usize,
        files: &[OffsetCheckpoint],
    ) -> Result<(), LogError> {
        let log_dir = &self.log_dirs[folder];
        let write =
            || self.write_checkpoints(folder, files).inspect_err(|it| log_dir.folder.disk.fail(it));
        log_dir.change(|| Ok(write()?))
    }

    pub(crate) fn write_checkpoints(
        &self,
        folder: usize,
        files: &[OffsetCheckpoint],
    ) -> io::Result<()> {
        let log_dir = &self.log_dirs[folder];
        let _one_writer = log_dir.checkpointing.lock();
        // A folder that was emptied or unmounted must stay empty, or it could not be formatted.
        let meta = log_dir.folder.path.join(META_FILE);
        meta.metadata().map_err(|error| ferry_log::explain("examine", &meta, error))?;
        // A log that would not open keeps what the last process knew of it.
        let stored_here = |(name, missing): (&TopicPartition, &Missing)| match missing {
            Missing::Stored(stored) if stored.folder == folder => Some((name.clone(), *stored)),
            _ => None,
        };
        let mut unopened =
            HashMap::<_, _>::from_iter(self.missing.lock().iter().filter_map(stored_here));
        let mut open = self.all();
        open.retain(|partition| partition.place().folders().any(|it| it == folder));
        open.iter().for_each(|partition| _ = unopened.remove(partition.name()));
        for &file in files {
            let offset_of = |partition: &Partition| match file {
                LogStart => partition.reader().offsets().start,
                HighWatermark => partition.reader().offsets().high_watermark,
                RecoveryPoint => partition.with_log(|log| log.recovery_point()),
                Cleaner => partition.with_log(|log| log.compacted_to()),
            };
            let of_open = open.iter().map(|partition| (partition.name(), offset_of(partition)));
            let of_unopened = unopened.iter().map(|(name, stored)| (name, stored.offset(file)));
            file.write(&log_dir.folder.path, of_open.chain(of_unopened))?;
        }
        if files == ALL {
            log_dir.checkpoints_outdated.store(false, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// Bounds how much of each log the next start must check after a crash, and how far a replica's
/// high watermark then falls back.
pub(crate) async fn write_checkpoints(replicas: Arc<ReplicaManager>, lifetime: Arc<Lifetime>) {
    let repeat = async |key, files: &'static [OffsetCheckpoint]| {
        loop {
            tokio::time::sleep(replicas.settings.get(key)).await;
            let (replicas, lifetime) = (replicas.clone(), lifetime.clone());
            blocking(move || {
                let _state_change = replicas.state_change.lock();
                for (folder, log_dir) in replicas.log_dirs.iter().enumerate() {
                    // A failure is the folder's, and is logged as that.
                    if log_dir.takes_small_writes() && !lifetime.is_stopping() {
                        let _failed = replicas.checkpoint(folder, files);
                    }
                }
            })
            .await;
        }
    };
    tokio::join!(
        repeat(keys::LOG_FLUSH_OFFSET_CHECKPOINT_INTERVAL_MS, &ALL),
        repeat(keys::REPLICA_HIGH_WATERMARK_CHECKPOINT_INTERVAL_MS, &[HighWatermark]),
    );
}
