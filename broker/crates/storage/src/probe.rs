//! Finds out when a folder's disk fails, and when it works again.
//!
//! Each folder has a thread of its own for this, since a disk that hangs takes the thread with it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ferry_env::clock;
use ferry_log::explain;
use ferry_wire::NodeId;

use crate::claim::claim;
use crate::folder::{Folder, Probing, is_full};
use crate::meta::{META_FILE, Meta};
use crate::reserve;

const FILE: &str = ".ferry_probe";
const TICK: Duration = Duration::from_millis(250);
const INTERVAL: Duration = Duration::from_secs(2);
/// A folder that fails again soon stays out twice as long each time, from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LAST_PAUSE: Duration = Duration::from_secs(30);
const SOON: Duration = Duration::from_secs(60);

/// The cluster and the node that a folder belongs to.
type Owner = (String, NodeId);

struct Probe {
    folder: Arc<Folder>,
    owner: Owner,
    /// When the disk is tried next.
    due: Instant,
    /// How long the folder stayed out after its last failure.
    pause: Duration,
    is_failed: bool,
    returned_at: Option<Instant>,
}

/// Probes a folder until it is given up.
pub(crate) fn watch(folder: Arc<Folder>, owner: Owner) -> io::Result<()> {
    let due = clock::instant();
    let mut probe =
        Probe { folder, owner, due, pause: FIRST_PAUSE, is_failed: false, returned_at: None };
    ferry_env::thread::repeat("probe", TICK, move || {
        probe.enter(Probing::Since(clock::instant()))?;
        probe.step();
        probe.enter(Probing::Resting)
    })
}

impl Probe {
    fn enter(&self, next: Probing) -> ControlFlow<()> {
        let mut probing = self.folder.probing.lock();
        if matches!(*probing, Probing::Never) {
            return ControlFlow::Break(());
        }
        *probing = next;
        ControlFlow::Continue(())
    }

    fn step(&mut self) {
        let folder = &self.folder;
        if let Some(error) = folder.disk.check().err().filter(|_| !self.is_failed) {
            tracing::error!("the folder {} is offline: {error}", folder.path.display());
            reserve::release(&folder.path);
            let is_soon = self.returned_at.is_some_and(|then| clock::since(then) < SOON);
            self.pause = if is_soon { (self.pause * 2).min(LAST_PAUSE) } else { FIRST_PAUSE };
            self.is_failed = true;
            self.due = clock::instant() + self.pause;
            return;
        }
        let is_still_held = folder.is_broken() && Arc::strong_count(&folder.users) > 1;
        if clock::instant() < self.due || is_still_held {
            return;
        }
        match check(folder, &self.owner, self.is_failed) {
            Ok(()) if self.is_failed => {
                tracing::info!("the folder {} works again", folder.path.display());
                folder.disk.clear();
                folder.is_broken.store(false, Ordering::Release);
                self.is_failed = false;
                self.returned_at = Some(clock::instant());
            }
            Ok(()) => {}
            Err(error) => folder.disk.fail(&error),
        }
        self.due = clock::instant() + if self.is_failed { FIRST_PAUSE } else { INTERVAL };
    }
}

fn check(folder: &Folder, owner: &Owner, has_failed: bool) -> io::Result<()> {
    let probed = identify(folder, owner).and_then(|()| write_and_read(&folder.path));
    folder.takes_writes.store(probed.is_ok(), Ordering::Relaxed);
    // Running out of descriptors has this kind, and says nothing about the disk.
    let is_breakdown =
        |error: &io::Error| !is_full(error) && error.kind() != ErrorKind::ResourceBusy;
    if probed.as_ref().is_err_and(is_breakdown) {
        folder.is_broken.store(true, Ordering::Release);
        folder.unlock();
    }
    probed?;
    if folder.is_broken() {
        // What was not synced may be gone, although the machine has kept running.
        folder.disk.remove_mark()?;
    }
    // Trying would take the room that the metadata log is living on.
    if has_failed && folder.room() < reserve::headroom(&folder.path) {
        return Err(ErrorKind::StorageFull.into());
    }
    reserve::hold(&folder.path, has_failed)
}

/// A disk that is unmounted leaves an empty folder, which takes writes all the same.
fn identify(folder: &Folder, owner: &Owner) -> io::Result<()> {
    let path = folder.path.join(META_FILE);
    fs::read(&path).map_err(|error| explain("read", &path, error))?;
    if folder.lock.lock().is_some() {
        return Ok(());
    }
    let claimed = claim(folder.path.clone()).map_err(io::Error::other)?;
    let is_ours = |meta: &Meta| {
        (&meta.cluster_id, meta.node_id) == (&owner.0, owner.1)
            && *folder.id.get_or_init(|| meta.directory_id) == meta.directory_id
    };
    claimed.meta.filter(is_ours).ok_or_else(|| io::Error::other("it is another folder by now"))?;
    *folder.lock.lock() = Some(claimed.lock);
    Ok(())
}

pub(crate) fn write_and_read(folder: &Path) -> io::Result<()> {
    let path = folder.join(FILE);
    let attempt = || {
        let file =
            File::options().read(true).write(true).create(true).truncate(true).open(&path)?;
        let (written, mut read) = ([0xA5; 4096], [0; 4096]);
        file.write_all_at(&written, 0)?;
        file.sync_data()?;
        ferry_log::evict(&file, 0..written.len() as u64);
        file.read_exact_at(&mut read, 0)?;
        if read == written { Ok(()) } else { Err(io::Error::other("it returned other bytes")) }
    };
    let outcome = attempt().and(fs::remove_file(&path));
    outcome.map_err(|error| explain("write and read", &path, error))
}

/// Returns whether a folder's disk has failed, which is not the same as a folder that is wrong.
pub(crate) fn failure_at_start(folder: &Path, timeout: Duration) -> Option<io::Error> {
    use rustix::io::Errno;
    const OF_THE_DISK: [Errno; 6] =
        [Errno::IO, Errno::ROFS, Errno::NXIO, Errno::NODEV, Errno::NOTCONN, Errno::STALE];
    let (path, (sender, outcome)) = (folder.join(META_FILE), std::sync::mpsc::channel());
    ferry_env::thread::detach(move || {
        let opened = fs::read(&path).and_then(|_| File::options().append(true).open(&path));
        let _too_late = sender.send(opened.err());
    });
    let is_of_disk =
        |error: &io::Error| Errno::from_io_error(error).is_some_and(|it| OF_THE_DISK.contains(&it));
    let error = outcome
        .recv_timeout(timeout)
        .map_or(Some(ErrorKind::TimedOut.into()), |it| it.filter(is_of_disk));
    error.map(|error| explain("open", folder, error))
}
