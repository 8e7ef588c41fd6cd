//! The node's folders: whose they are, and that nobody else is using them.

mod bootstrap;
mod meta;
mod secrets;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
pub(crate) use bootstrap::read_first_users;
use ferry_wire::security::ScramCredential;
use ferry_wire::{format_uuid, random_uuid};
use meta::{META_FILE, Meta};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
pub(crate) use secrets::make_folder_private;
use uuid::Uuid;

use crate::BrokerConfig;

const LOCK_FILE: &str = ".lock";

#[derive(Debug, Clone)]
pub(crate) struct Folder {
    pub path: PathBuf,
    pub id: Uuid,
}

#[derive(Debug)]
pub(crate) struct Storage {
    pub cluster_id: String,
    pub log_dirs: Vec<Folder>,
    _locks: Vec<File>,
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
        Self::open(config)
    }

    /// Formats the folders if all are empty. One empty folder among others may be a disk that
    /// did not mount, so that takes an explicit `format`.
    pub fn open(config: &BrokerConfig) -> anyhow::Result<Self> {
        let mut folders = claim_all(config)?;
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
            format_empty(&mut folders, config, &cluster_id)?;
        }
        let mut storage = Self { cluster_id, log_dirs: Vec::new(), _locks: Vec::new() };
        for Claimed { path, lock, meta } in folders {
            let meta = meta.with_context(|| {
                format!(
                    "{} is empty, but the node's other folders are not. If it is a disk, mount it. If it is new, \
                     run: ferry-broker format --config FILE --cluster-id {}",
                    path.display(),
                    storage.cluster_id
                )
            })?;
            if storage.log_dirs.len() < config.log_dirs.len() {
                storage.log_dirs.push(Folder { path, id: meta.directory_id });
            }
            storage._locks.push(lock);
        }
        Ok(storage)
    }
}

pub(crate) fn format(
    config: &BrokerConfig,
    cluster_id: &str,
    users: Vec<ScramCredential>,
) -> anyhow::Result<usize> {
    let mut folders = claim_all(config)?;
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
fn claim_all(config: &BrokerConfig) -> anyhow::Result<Vec<Claimed>> {
    let mut folders: Vec<Claimed> = Vec::new();
    for (index, path) in config.log_dirs.iter().chain([&config.metadata_dir]).enumerate() {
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
