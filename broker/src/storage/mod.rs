//! The node's folders: whose they are, and that nobody else is using them.

mod bootstrap;
mod folder;
mod meta;
mod probe;
pub(crate) mod reserve;
mod secrets;

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
pub(crate) use bootstrap::read_first_users;
use ferry_wire::security::ScramCredential;
use ferry_wire::{NodeId, format_uuid, random_uuid};
use folder::Probing;
pub(crate) use folder::{Condition, Folder, Occupancy, is_full};
pub(crate) use meta::META_FILE;
use meta::Meta;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
pub(crate) use secrets::make_folder_private;

use crate::BrokerConfig;

const LOCK_FILE: &str = ".lock";

/// The cluster and the node that a folder belongs to.
type Owner = (String, NodeId);

/// Holds the folders' locks until it is dropped.
#[derive(Debug)]
pub(crate) struct Storage {
    pub cluster_id: String,
    pub log_dirs: Vec<Arc<Folder>>,
    /// It may be one of `log_dirs`.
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
            folder.lock.lock().take();
        }
    }
}

/// A folder that this process has locked.
struct Claimed {
    path: PathBuf,
    lock: File,
    meta: Option<Meta>,
}

impl Storage {
    pub fn open_formatted(config: &BrokerConfig) -> anyhow::Result<Self> {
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

    /// Starts to probe the disks. Blocks.
    pub fn watch(&self, node_id: NodeId) -> io::Result<()> {
        for folder in self.folders() {
            // A start on a full disk needs the reserve at once.
            if folder.is_online() && folder.room() == 0 {
                let _unless_full = probe::write_and_read(&folder.path).inspect_err(|error| {
                    folder.disk.fail(error);
                    reserve::release(&folder.path);
                });
            }
            let (folder, owner) = (folder.clone(), (self.cluster_id.clone(), node_id));
            std::thread::Builder::new()
                .name("probe".into())
                .spawn(|| probe::watch(folder, owner))?;
        }
        Ok(())
    }

    /// Formats the folders if all are empty. One empty folder among others may be a disk that
    /// did not mount, so that takes an explicit `format`. A log folder whose disk has failed is
    /// claimed once it works again.
    pub fn open(config: &BrokerConfig) -> anyhow::Result<Self> {
        let timeout = config.settings().millis("log.dir.failure.timeout.ms");
        let apart = config.log_dirs.iter().filter(|path| **path != config.metadata_dir);
        let failure = |path| Some((path, probe::failure_at_start(path, timeout)?));
        let failed = Vec::from_iter(apart.map(PathBuf::as_path).filter_map(failure));
        let mut folders = claim_all(config, |path| failed.iter().all(|it| it.0 != path))?;
        let stored =
            folders.iter().find_map(|folder| Some(folder.meta.as_ref()?.cluster_id.clone()));
        let fresh = || format_uuid(random_uuid());
        let cluster_id = (config.cluster_id.clone().or(stored.clone()))
            .or_else(|| config.quorum.is_sole_voter(config.node_id).then(fresh))
            .with_context(|| {
                format!(
                    "this node's folders are empty, and it does not know its cluster. Give every node \
                     the same cluster.id: the one that the others have, or for a new cluster one like {}",
                    fresh()
                )
            })?;
        check_owner(&folders, config, &cluster_id)?;
        if stored.is_none() {
            if let Some((_, error)) = failed.first() {
                bail!("{error}; a new node needs all of its folders");
            }
            format_empty(&mut folders, config, &cluster_id)?;
        }
        let mut working = Vec::new();
        for Claimed { path, lock, meta } in folders {
            let meta = meta.with_context(|| {
                format!(
                    "{} is empty, but the node's other folders are not. If it is a disk, mount it. If it is new, \
                     run: ferry-broker format --config FILE --cluster-id {cluster_id}",
                    path.display(),
                )
            })?;
            let folder = Folder::new(path, timeout);
            folder.id.get_or_init(|| meta.directory_id);
            *folder.lock.lock() = Some(lock);
            working.push(Arc::new(folder));
        }
        let metadata_dir = config.metadata_dir.canonicalize()?;
        let metadata = working.iter().find(|folder| folder.path == metadata_dir).cloned();
        let metadata = metadata.context("metadata.log.dir has moved meanwhile")?;
        working.truncate(config.log_dirs.len() - failed.len());
        working.extend(failed.iter().map(|(path, error)| {
            let folder = Folder::new(path.to_path_buf(), timeout);
            folder.fail(error);
            Arc::new(folder)
        }));
        Ok(Self { cluster_id, log_dirs: working, metadata })
    }
}

/// Gives a partition's folder the name that Kafka gives one that it does not know, and returns it.
pub(crate) fn move_aside(path: &Path) -> io::Result<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let (topic, index) = name.rsplit_once('-').unwrap_or((&name, "0"));
    let topic = &topic[..topic.floor_char_boundary(200)];
    let aside = path.with_file_name(format!("{topic}-{index}.{}-stray", random_uuid().simple()));
    fs::rename(path, &aside).map_err(|error| ferry_log::explain("rename", path, error))?;
    Ok(aside)
}

pub(crate) fn format(
    config: &BrokerConfig,
    cluster_id: &str,
    users: Vec<ScramCredential>,
) -> anyhow::Result<usize> {
    let mut folders = claim_all(config, |_| true)?;
    check_owner(&folders, config, cluster_id)?;
    ensure!(
        users.is_empty() || !config.metadata_log_dir().exists(),
        "this node has run already, so --add-scram would do nothing; add users with kafka-configs.sh"
    );
    let formatted = format_empty(&mut folders, config, cluster_id)?;
    if !users.is_empty() {
        bootstrap::write_first_users(&config.metadata_dir, users)?;
    }
    Ok(formatted)
}

/// The log folders, and then the metadata folder if it is not one of them.
fn claim_all(
    config: &BrokerConfig,
    chosen: impl Fn(&Path) -> bool,
) -> anyhow::Result<Vec<Claimed>> {
    let mut folders: Vec<Claimed> = Vec::new();
    for (index, path) in config.log_dirs.iter().chain([&config.metadata_dir]).enumerate() {
        if !chosen(path) {
            continue;
        }
        let context = || format!("cannot use the folder {}", path.display());
        let path =
            fs::create_dir_all(path).and_then(|()| path.canonicalize()).with_context(context)?;
        if folders.iter().all(|folder| folder.path != path) {
            folders.push(claim(path).with_context(context)?);
        } else if index < config.log_dirs.len() {
            bail!("log.dirs names {} twice: remove one", path.display());
        }
    }
    Ok(folders)
}

fn claim(path: PathBuf) -> anyhow::Result<Claimed> {
    let meta = Meta::read(&path)?;
    if meta.is_none() {
        check_is_empty(&path)?;
    }
    let lock = File::options().create(true).append(true).open(path.join(LOCK_FILE))?;
    const IN_USE: &str = "another process is using it; stop that one, or change log.dirs";
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!(IN_USE),
        locked => locked?,
    }
    // Apache Kafka takes this other kind of lock, which on Linux does not see the first.
    if cfg!(target_os = "linux") {
        match fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => bail!(IN_USE),
            locked => locked?,
        }
    }
    // Another process may have formatted it before the lock was ours.
    Ok(Claimed { meta: Meta::read(&path)?, path, lock })
}

fn check_is_empty(path: &Path) -> anyhow::Result<()> {
    for entry in fs::read_dir(path)? {
        let name = entry?.file_name();
        let name = name.to_string_lossy();
        let harmless = name.starts_with('.') || name.starts_with(META_FILE) || name == "lost+found";
        ensure!(
            harmless,
            "it holds {name} but no {META_FILE}; restore that file, or choose an empty folder"
        );
    }
    Ok(())
}

fn check_owner(folders: &[Claimed], config: &BrokerConfig, cluster_id: &str) -> anyhow::Result<()> {
    for (path, meta) in
        folders.iter().filter_map(|folder| Some((folder.path.display(), folder.meta.as_ref()?)))
    {
        ensure!(
            meta.cluster_id == cluster_id,
            "{path} belongs to cluster {}, not {cluster_id}; correct the cluster id or log.dirs",
            meta.cluster_id
        );
        ensure!(
            meta.node_id == config.node_id,
            "{path} belongs to node {}, not {}; correct node.id or log.dirs",
            meta.node_id,
            config.node_id
        );
    }
    Ok(())
}

fn format_empty(
    folders: &mut [Claimed],
    config: &BrokerConfig,
    cluster_id: &str,
) -> anyhow::Result<usize> {
    let legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    ensure!(
        (1..=255).contains(&cluster_id.len()) && cluster_id.chars().all(legal),
        "a cluster id has 1 to 255 letters, digits, '-', '_' or '.', as in {}",
        format_uuid(random_uuid())
    );
    let mut formatted = 0;
    for folder in folders.iter_mut().filter(|folder| folder.meta.is_none()) {
        let meta = Meta {
            cluster_id: cluster_id.into(),
            node_id: config.node_id,
            directory_id: random_uuid(),
        };
        meta.write(&folder.path)
            .with_context(|| format!("cannot format {}", folder.path.display()))?;
        tracing::info!(folder = %folder.path.display(), cluster = cluster_id, "formatted");
        folder.meta = Some(meta);
        formatted += 1;
    }
    Ok(formatted)
}
