//! Opening and creating logs, and trying again for those that the disk refuses.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferry_env::clock;
use ferry_log::{Log, LogConfig, LogError};
use ferry_metadata::{ClusterImage, Topic};
use ferry_wire::{Offset, TopicPartition};

use super::missing::{Missing, StoredLog};
use super::{ReplicaManager, checkpoints, topic_incarnation};
use crate::partition::{Partition, settle_end};

impl ReplicaManager {
    /// Leaves the partition among the missing if it fails. `load` counts each folder's partitions,
    /// and is filled in if it is empty. The caller holds `state_change`.
    pub(crate) fn open_missing(
        &self,
        image: &ClusterImage,
        name: &TopicPartition,
        topic: &Topic,
        config: &LogConfig,
        load: &mut Vec<usize>,
    ) -> Option<Arc<Partition>> {
        let before = self.missing.lock().get(name).copied();
        let stored = match before.unwrap_or(Missing::New) {
            Missing::OutOfReach => return None,
            Missing::Stored(stored) => Some(stored).filter(|it| self.may_retry(it.folder)),
            Missing::New => self
                .choose_folder(image, name, load)
                .map(|folder| StoredLog { folder, ..StoredLog::default() }),
        };
        let Some(stored) = stored else {
            if before.is_none() {
                tracing::error!("no folder can take the log of {name}; it is created once one can");
                self.missing.lock().insert(name.clone(), Missing::New);
            }
            return None;
        };
        let log_dir = &self.log_dirs[stored.folder];
        let opened = log_dir.change(|| {
            let partition = Arc::new(self.open(image, name, topic, config, stored)?);
            self.partitions.write().insert(name.clone(), partition.clone());
            self.missing.lock().remove(name);
            Ok(partition)
        });
        opened
            .inspect_err(|error| {
                if !stored.has_failed {
                    tracing::error!("cannot open the log of {name}, and will keep trying: {error}");
                }
                // The attempt may have left files there, and changed them.
                let recovery = ferry_log::Recovery { clean_shutdown: false, ..stored.recovery };
                let stored = Missing::Stored(StoredLog { recovery, has_failed: true, ..stored });
                self.missing.lock().insert(name.clone(), stored);
            })
            .ok()
    }

    /// At the start even a full folder gets a try, since its logs can then be read and trimmed.
    fn may_retry(&self, folder: usize) -> bool {
        let log_dir = &self.log_dirs[folder];
        log_dir.is_online() || (log_dir.takes_small_writes() && log_dir.folder.takes_writes())
    }

    fn open(
        &self,
        image: &ClusterImage,
        name: &TopicPartition,
        topic: &Topic,
        config: &LogConfig,
        StoredLog { folder, recovery, compacted_to, has_vanished, .. }: StoredLog,
    ) -> Result<Partition, LogError> {
        let disk_folder = &self.log_dirs[folder].folder;
        let dir = disk_folder.path.join(name.to_string());
        let mut log =
            Log::open(&dir, topic.id, config.clone(), &self.files, recovery, clock::wall())?;
        topic_incarnation::write(&dir, image.end_offset());
        log.share_disk(disk_folder.disk.clone());
        log.set_high_watermark(recovery.high_watermark);
        log.resume_compaction_at(compacted_to);
        let state = topic.partition(name.partition);
        if let Some(state) = state.filter(|it| it.replicas.len() > 1)
            && let Some(known) = log.end_of_epoch(state.leader_epoch)
            && known.end_offset < log.offsets().end
        {
            // No leader could tell such a log where it parts from its own.
            tracing::error!("{} ends in a leader epoch that has never been", dir.display());
            log.save_from(known.end_offset)?;
            log.truncate_to(known.end_offset)?;
            log.doubt_end(Offset(0))?;
        }
        if has_vanished {
            tracing::error!("the folder {} is missing", dir.display());
            let is_sure = recovery.clean_shutdown || recovery.kept_unsynced;
            log.doubt_end(if is_sure { recovery.high_watermark } else { Offset(0) })?;
        } else if state.is_some_and(|it| it.doubts(self.identity.id)) {
            log.doubt_end(Offset(0))?;
        }
        if state.is_some_and(|it| it.replicas.len() == 1) && log.reader().is_end_in_doubt() {
            settle_end(&mut log, topic, name.partition)?;
        }
        Ok(Partition::new(name.clone(), topic.id, folder, log))
    }

    /// The caller holds `state_change`. A failure is the folder's, and is logged as that.
    pub(crate) fn drop_deleted_from_checkpoints(&self) {
        for (folder, log_dir) in self.log_dirs.iter().enumerate() {
            if log_dir.checkpoints_outdated.load(Ordering::Relaxed) && log_dir.takes_small_writes()
            {
                let _failed = self.checkpoint(folder, &checkpoints::ALL);
            }
        }
    }
}
