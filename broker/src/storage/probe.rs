//! Finds out when a folder's disk fails, and when it works again.
//!
//! Each folder has a thread of its own for this, since a disk that hangs takes the thread with it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ferry_log::explain;

use super::folder::{Folder, Probing, is_full};
use super::meta::{META_FILE, Meta};
use super::{Owner, reserve};

const FILE: &str = ".ferry_probe";
const TICK: Duration = Duration::from_millis(250);
const INTERVAL: Duration = Duration::from_secs(2);
/// A folder that fails again soon stays out twice as long each time, from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LAST_PAUSE: Duration = Duration::from_secs(30);
const SOON: Duration = Duration::from_secs(60);

/// Runs until the folder is given up.
pub(super) fn watch(folder: Arc<Folder>, owner: Owner) {
    let (mut due, mut pause) = (Instant::now(), FIRST_PAUSE);
    let (mut is_failed, mut returned_at) = (false, None::<Instant>);
    loop {
        {
            let mut probing = folder.probing.lock();
            if matches!(*probing, Probing::Never) {
                return;
            }
            *probing = Probing::Since(Instant::now());
        }
        if let Some(error) = folder.disk.check().err().filter(|_| !is_failed) {
            tracing::error!("the folder {} is offline: {error}", folder.path.display());
            reserve::release(&folder.path);
            let is_soon = returned_at.is_some_and(|then| then.elapsed() < SOON);
            pause = if is_soon { (pause * 2).min(LAST_PAUSE) } else { FIRST_PAUSE };
            (is_failed, due) = (true, Instant::now() + pause);
        } else if Instant::now() >= due
            && !(folder.is_broken() && Arc::strong_count(&folder.users) > 1)
        {
            match check(&folder, &owner, is_failed) {
                Ok(()) if is_failed => {
                    tracing::info!("the folder {} works again", folder.path.display());
                    folder.disk.clear();
                    folder.is_broken.store(false, Ordering::Release);
                    (is_failed, returned_at) = (false, Some(Instant::now()));
                }
                Ok(()) => {}
                Err(error) => folder.disk.fail(&error),
            }
            due = Instant::now() + if is_failed { FIRST_PAUSE } else { INTERVAL };
        }
        {
            let mut probing = folder.probing.lock();
            if !matches!(*probing, Probing::Never) {
                *probing = Probing::Resting;
            }
        }
        std::thread::sleep(TICK);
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
        folder.lock.lock().take();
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
    let claimed = super::claim(folder.path.clone()).map_err(io::Error::other)?;
    let is_ours = |meta: &Meta| {
        (&meta.cluster_id, meta.node_id) == (&owner.0, owner.1)
            && *folder.id.get_or_init(|| meta.directory_id) == meta.directory_id
    };
    claimed.meta.filter(is_ours).ok_or_else(|| io::Error::other("it is another folder by now"))?;
    *folder.lock.lock() = Some(claimed.lock);
    Ok(())
}

pub(super) fn write_and_read(folder: &Path) -> io::Result<()> {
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

/// Whether a folder's disk has failed, which is not the same as a folder that is wrong.
pub(super) fn failure_at_start(folder: &Path, timeout: Duration) -> Option<io::Error> {
    use rustix::io::Errno;
    const OF_THE_DISK: [Errno; 6] =
        [Errno::IO, Errno::ROFS, Errno::NXIO, Errno::NODEV, Errno::NOTCONN, Errno::STALE];
    let (path, (sender, outcome)) = (folder.join(META_FILE), std::sync::mpsc::channel());
    std::thread::spawn(move || {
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
