//! Which of `log.dirs` takes a log.

use std::path::Path;
use std::sync::atomic::Ordering;

use ferry_metadata::ClusterImage;
use ferry_metadata::config::{keys, list_items};
use ferry_wire::{ApiError, TopicPartition};
use kafka_protocol::ResponseError;

use super::ReplicaManager;

impl ReplicaManager {
    /// Finds a folder by its name in `log.dirs`, or by the one that DescribeLogDirs gives.
    pub fn folder_at(&self, path: &Path) -> Result<usize, ApiError> {
        let found = self.log_dirs.iter().position(|it| it.folder.is_named(path));
        found.ok_or_else(|| {
            let all = self.log_dirs.iter().map(|it| it.folder.path.display().to_string());
            let (all, path) = (Vec::from_iter(all).join(", "), path.display());
            let message = format!("{path} is not one of this broker's log.dirs: {all}.");
            ApiError::new(ResponseError::LogDirNotFound, message)
        })
    }

    pub(super) fn is_cordoned(&self, image: &ClusterImage, folder: usize) -> bool {
        let cordoned = self.settings.layers(image).get(keys::CORDONED_LOG_DIRS);
        let folder = &self.log_dirs[folder].folder;
        list_items(&cordoned).any(|item| item == "*" || folder.is_named(item.as_ref()))
    }

    /// Chooses the folder that was asked for, or else the one with the fewest partitions, as Kafka
    /// does. A cordoned one comes last. `load` counts each folder's partitions, and is filled in if
    /// it is empty.
    pub(super) fn choose_folder(
        &self,
        image: &ClusterImage,
        name: &TopicPartition,
        load: &mut Vec<usize>,
    ) -> Option<usize> {
        if load.is_empty() {
            load.resize(self.log_dirs.len(), 0);
            if load.len() > 1 {
                self.partitions.read().values().for_each(|partition| load[partition.folder()] += 1);
            }
        }
        let is_ready = |folder: &usize| {
            let log_dir = &self.log_dirs[*folder];
            log_dir.is_online() && !log_dir.checkpoints_outdated.load(Ordering::Relaxed)
        };
        let preferred = self.moves.preferred.lock().remove(name);
        let rank = |folder: &usize| {
            (self.is_cordoned(image, *folder), Some(*folder) != preferred, load[*folder])
        };
        let folder = (0..load.len()).filter(is_ready).min_by_key(rank)?;
        load[folder] += 1;
        Some(folder)
    }
}
