//! The nodes' disks. Their files are real, and this remembers how much of each has been synced.
//!
//! A power cut keeps any part of what was appended since. Creations, renames and removals are taken
//! to be durable at once; the log's own tests go into those.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ferry_log::{Device, FileChange};
use parking_lot::Mutex;

use super::network;
use super::process::{self, Host};
use crate::sights::Sight;

pub const METADATA_LOG: &str = "__cluster_metadata-0";

/// It is told of each write to a segment, with the name of the partition, before the write is made.
type Watcher = Box<dyn Fn(Host, &str, &[u8]) + Send + Sync>;

static ROOT: OnceLock<PathBuf> = OnceLock::new();
static DISKS: Mutex<BTreeMap<Host, Disk>> = Mutex::new(BTreeMap::new());
static WATCHER: OnceLock<Watcher> = OnceLock::new();

#[derive(Default)]
pub struct Disk {
    /// The files that have been written since their last sync, each with the size that is safe.
    unsynced: BTreeMap<PathBuf, u64>,
    pub fuse: Option<Fuse>,
    /// Partitions' segments take no more bytes. The metadata log has a reserve, and goes on.
    pub is_full: bool,
    has_lost_power: bool,
}

/// Ends the process in the middle of its work on the disk.
#[derive(Clone, Copy)]
pub struct Fuse {
    pub changes_left: u32,
    pub cuts_power: bool,
}

pub(super) fn install(root: &Path) {
    ROOT.get_or_init(|| root.into());
    ferry_log::install_device(&Disks);
}

pub fn watch(watcher: Watcher) {
    assert!(WATCHER.set(watcher).is_ok(), "a run has one watcher");
}

pub fn folder(host: Host) -> PathBuf {
    ROOT.get().unwrap().join(host.to_string())
}

pub fn with<T>(host: Host, work: impl FnOnce(&mut Disk) -> T) -> T {
    work(DISKS.lock().entry(host).or_default())
}

/// The part of a file that a power cut would leave.
pub fn read_synced(host: Host, path: &Path) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap_or_default();
    bytes
        .truncate(with(host, |disk| disk.unsynced.get(path).copied()).unwrap_or(u64::MAX) as usize);
    bytes
}

pub fn cut_power(host: Host) {
    with(host, |disk| disk.has_lost_power = true);
    network::unplug(host);
}

pub fn restore_power(host: Host) {
    network::plug_in(host);
    if !with(host, |disk| std::mem::take(&mut disk.has_lost_power)) {
        return;
    }
    // The kernel's boot is another one now, which the node tells by this file.
    let _never_written = fs::remove_file(folder(host).join(".ferry_boot"));
    for (path, safe) in with(host, |disk| std::mem::take(&mut disk.unsynced)) {
        let Ok(file) = File::options().write(true).open(path) else { continue };
        let size = file.metadata().unwrap().len();
        let kept = rand::random_range(safe.min(size)..=size);
        if kept < size {
            Sight::UnsyncedBytesLost.note();
        }
        file.set_len(kept).unwrap();
    }
}

pub fn wipe(host: Host) {
    fs::remove_dir_all(folder(host)).unwrap();
    with(host, |disk| *disk = Disk::default());
}

struct Disks;

impl Device for Disks {
    fn before(&self, path: &Path, change: FileChange<'_>) -> io::Result<()> {
        let ended = || io::Error::other("the process has ended");
        // What a dead process's destructors do must not reach the disk either.
        let process = process::current().filter(|it| !it.is_dead()).ok_or_else(ended)?;
        let host = process.host;
        let blown = with(host, |disk| disk.burn_fuse(process.is_serving()));
        if let Some(Fuse { cuts_power, .. }) = blown {
            Sight::CrashInTheMiddleOfATurn.note();
            process.kill();
            if cuts_power {
                cut_power(host);
            }
            return Err(ended());
        }
        if path.extension().is_some_and(|it| it == "log") {
            let partition = path.parent().and_then(Path::file_name).unwrap().to_str().unwrap();
            before_segment_change(host, partition, change)?;
        }
        with(host, |disk| disk.note(path, change));
        Ok(())
    }
}

fn before_segment_change(host: Host, partition: &str, change: FileChange<'_>) -> io::Result<()> {
    match (change, partition) {
        (FileChange::Truncate { .. }, METADATA_LOG) => Sight::MetadataLogTruncated.note(),
        (FileChange::Truncate { .. }, _) => Sight::ReplicaTruncated.note(),
        (_, METADATA_LOG) => {}
        (FileChange::Write { .. }, _) if with(host, |disk| disk.is_full) => {
            Sight::FullDisk.note();
            return Err(ErrorKind::StorageFull.into());
        }
        (FileChange::Write { bytes, .. }, _) => {
            WATCHER.get().iter().for_each(|it| it(host, partition, bytes))
        }
        _ => {}
    }
    Ok(())
}

impl Disk {
    fn burn_fuse(&mut self, is_serving: bool) -> Option<Fuse> {
        // A kill while a broker starts or stops counts as a loss of data, and needs the faults' leave.
        let fuse = self.fuse.as_mut().filter(|fuse| fuse.cuts_power || is_serving)?;
        match fuse.changes_left.checked_sub(1) {
            Some(left) => fuse.changes_left = left,
            None => return self.fuse.take(),
        }
        None
    }

    fn note(&mut self, path: &Path, change: FileChange<'_>) {
        match change {
            FileChange::Write { position, .. } => {
                let safe = self.unsynced.entry(path.into()).or_insert(position);
                *safe = position.min(*safe);
            }
            FileChange::Truncate { size } => {
                self.unsynced.entry(path.into()).and_modify(|safe| *safe = size.min(*safe));
            }
            FileChange::Rename { to } => {
                self.unsynced.remove(to);
                if let Some(safe) = self.unsynced.remove(path) {
                    self.unsynced.insert(to.into(), safe);
                }
                if to.extension().is_some_and(|it| it == "checkpoint") {
                    Sight::MetadataSnapshot.note();
                }
            }
            FileChange::Create | FileChange::Sync | FileChange::Remove => {
                _ = self.unsynced.remove(path)
            }
            FileChange::CreateFolder => {}
        }
    }
}
