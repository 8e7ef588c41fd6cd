//! Locking and formatting folders.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use ferry_wire::{format_uuid, random_uuid};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use uuid::Uuid;

use crate::config::StorageConfig;
use crate::meta::{META_FILE, Meta};

const LOCK_FILE: &str = ".lock";

/// A folder that this process has locked.
pub(crate) struct Claimed {
    pub path: PathBuf,
    /// Its name in the config.
    pub given: PathBuf,
    pub lock: File,
    pub meta: Option<Meta>,
}

/// The log folders, and then the metadata folder if it is not one of them.
pub(crate) fn claim_all(
    config: &StorageConfig,
    chosen: impl Fn(&Path) -> bool,
) -> anyhow::Result<Vec<Claimed>> {
    let mut folders: Vec<Claimed> = Vec::new();
    for (index, path) in config.log_dirs.iter().chain([&config.metadata_dir]).enumerate() {
        if !chosen(path) {
            continue;
        }
        let user = rustix::process::geteuid().as_raw();
        let context = || format!("user {user} cannot use the folder {}", path.display());
        let given = path.clone();
        let path =
            fs::create_dir_all(path).and_then(|()| path.canonicalize()).with_context(context)?;
        if folders.iter().all(|folder| folder.path != path) {
            folders.push(Claimed { given, ..claim(path).with_context(context)? });
        } else if index < config.log_dirs.len() {
            bail!("log.dirs names {} twice: remove one", path.display());
        }
    }
    Ok(folders)
}

pub(crate) fn claim(path: PathBuf) -> anyhow::Result<Claimed> {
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
    Ok(Claimed { meta: Meta::read(&path)?, given: path.clone(), path, lock })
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

pub(crate) fn check_owner(
    folders: &[Claimed],
    config: &StorageConfig,
    cluster_id: &str,
) -> anyhow::Result<()> {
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

pub(crate) fn format_empty(
    folders: &mut [Claimed],
    config: &StorageConfig,
    cluster_id: &str,
    directory_id: impl Fn(&Path) -> Uuid,
) -> anyhow::Result<usize> {
    let legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.' | '=');
    ensure!(
        (1..=255).contains(&cluster_id.len()) && cluster_id.chars().all(legal),
        "a cluster id has 1 to 255 letters, digits, '-', '_', '.' or '=', as in {}",
        format_uuid(random_uuid())
    );
    let mut formatted = 0;
    for folder in folders.iter_mut().filter(|folder| folder.meta.is_none()) {
        let meta = Meta {
            cluster_id: cluster_id.into(),
            node_id: config.node_id,
            directory_id: directory_id(&folder.path),
        };
        meta.write(&folder.path)
            .with_context(|| format!("cannot format {}", folder.path.display()))?;
        tracing::info!(folder = %folder.path.display(), cluster = cluster_id, "formatted");
        folder.meta = Some(meta);
        formatted += 1;
    }
    Ok(formatted)
}
