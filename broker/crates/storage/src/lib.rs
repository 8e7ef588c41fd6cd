//! A node's folders: whose they are, that nobody else is using them, and how their disks are.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod bootstrap;
mod claim;
mod config;
mod folder;
mod format;
mod meta;
mod metadata_log;
mod probe;
pub mod reserve;
mod secrets;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, bail, ensure};
use ferry_wire::{NodeId, format_uuid, random_uuid};

pub use crate::bootstrap::read_first_users;
pub use crate::config::StorageConfig;
pub use crate::folder::{Closing, Condition, Folder, Occupancy, is_full};
pub use crate::format::{FirstVoters, Formatting, Joining, format};
pub use crate::meta::META_FILE;
pub use crate::secrets::make_folder_private;

use crate::claim::{Claimed, check_owner, claim_all, format_empty};
use crate::folder::Probing;

/// Holds the folders' locks until it is dropped.
#[derive(Debug)]
pub struct Storage {
    pub cluster_id: String,
    pub log_dirs: Vec<Arc<Folder>>,
    /// The metadata log's folder. It may be one of `log_dirs`.
    pub metadata: Arc<Folder>,
}

impl Drop for Storage {
    fn drop(&mut self) {
        for folder in self.folders() {
            // Whoever gets the folder next must not meet a probe in it.
            loop {
                let is_hung = folder.is_hung();
                let mut probing = folder.probing.lock();
                if is_hung || matches!(*probing, Probing::Resting) {
                    *probing = Probing::Never;
                    break;
                }
                drop(probing);
                std::thread::sleep(Duration::from_millis(1));
            }
            folder.unlock();
        }
    }
}

impl Storage {
    pub fn open_formatted(config: &StorageConfig) -> anyhow::Result<Self> {
        for path in config.log_dirs.iter().chain([&config.metadata_dir]) {
            ensure!(
                path.join(META_FILE).exists(),
                "{} holds no node; check log.dirs",
                path.display()
            );
        }
        let storage = Self::open(config)?;
        storage.folders().try_for_each(|folder| folder.disk.check())?;
        Ok(storage)
    }

    pub fn folders(&self) -> impl Iterator<Item = &Arc<Folder>> {
        let is_apart = !self.log_dirs.iter().any(|folder| Arc::ptr_eq(folder, &self.metadata));
        self.log_dirs.iter().chain(is_apart.then_some(&self.metadata))
    }

    /// Starts to probe the disks. It blocks the thread.
    pub fn watch(&self, node_id: NodeId) -> io::Result<()> {
        for folder in self.folders() {
            // A start on a full disk needs the reserve at once.
            if folder.is_online() && folder.room() == 0 {
                let _unless_full = probe::write_and_read(&folder.path).inspect_err(|error| {
                    folder.disk.fail(error);
                    reserve::release(&folder.path);
                });
            }
            probe::watch(folder.clone(), (self.cluster_id.clone(), node_id))?;
        }
        Ok(())
    }

    /// Formats the folders if all are empty. One empty folder among others may be a disk that
    /// did not mount, so that takes an explicit `format`. A log folder whose disk has failed is
    /// claimed once it works again.
    pub fn open(config: &StorageConfig) -> anyhow::Result<Self> {
        let timeout = config.failure_timeout;
        let apart = config.log_dirs.iter().filter(|path| **path != config.metadata_dir);
        let failure = |path| Some((path, probe::failure_at_start(path, timeout)?));
        let failed = Vec::from_iter(apart.map(PathBuf::as_path).filter_map(failure));
        let mut folders = claim_all(config, |path| failed.iter().all(|it| it.0 != path))?;
        let stored =
            folders.iter().find_map(|folder| Some(folder.meta.as_ref()?.cluster_id.clone()));
        let fresh = || format_uuid(random_uuid());
        let cluster_id = (config.cluster_id.clone().or(stored.clone()))
            .or_else(|| config.is_sole_voter.then(fresh))
            .with_context(|| {
                format!(
                    "this node's folders are empty, and it does not know its cluster. Give every node \
                     the same cluster.id: the one that the others have, or for a new cluster one like {}",
                    fresh()
                )
            })?;
        check_owner(&folders, config, &cluster_id)?;
        metadata_log::check_place(config, folders.iter().map(|folder| &*folder.path))?;
        if stored.is_none() {
            if let Some((_, error)) = failed.first() {
                bail!("{error}; a new node needs all of its folders");
            }
            format_empty(&mut folders, config, &cluster_id, |_| random_uuid())?;
        }
        let mut working = Vec::new();
        for Claimed { path, given, lock, meta } in folders {
            let meta = meta.with_context(|| {
                format!(
                    "{} is empty, but the node's other folders are not. If it is a disk, mount it. If it is new, \
                     run: ferry-broker format --config FILE --cluster-id {cluster_id}",
                    path.display(),
                )
            })?;
            let folder = Folder::new(path, &given, timeout);
            folder.id.get_or_init(|| meta.directory_id);
            *folder.lock.lock() = Some(lock);
            working.push(Arc::new(folder));
        }
        let metadata_dir = config.metadata_dir.canonicalize()?;
        let metadata = working.iter().find(|folder| folder.path == metadata_dir).cloned();
        let metadata = metadata.context("metadata.log.dir has moved meanwhile")?;
        working.truncate(config.log_dirs.len() - failed.len());
        working.extend(failed.iter().map(|(path, error)| {
            let folder = Folder::new(path.to_path_buf(), path, timeout);
            folder.fail(error);
            Arc::new(folder)
        }));
        Ok(Self { cluster_id, log_dirs: working, metadata })
    }
}

/// Gives a partition's folder the name that Kafka gives one that it does not know, and returns it.
pub fn move_aside(path: &Path) -> io::Result<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let (topic, index) = name.rsplit_once('-').unwrap_or((&name, "0"));
    let topic = &topic[..topic.floor_char_boundary(200)];
    let aside = path.with_file_name(format!("{topic}-{index}.{}-stray", random_uuid().simple()));
    fs::rename(path, &aside).map_err(|error| ferry_log::explain("rename", path, error))?;
    Ok(aside)
}
