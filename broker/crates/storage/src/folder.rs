//! One of the node's folders, and the condition of its disk.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use ferry_env::clock;
use ferry_log::DiskState;
use parking_lot::Mutex;
use uuid::Uuid;

/// This names the kernel's boot in which the folder's logs were opened.
const BOOT_MARK: &str = ".ferry_boot";
/// A process that was frozen finds its probe overdue, though the disk has had no time to answer.
const GRACE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Online,
    /// Reads, retention and small files still work.
    Full,
    Failed,
    /// A probe has taken more than `log.dir.failure.timeout.ms`. Whoever touches it may never return.
    Hung,
}

#[derive(Debug)]
pub struct Folder {
    pub path: PathBuf,
    /// Its name in the config. `path` has no link in it, and is absolute.
    given: PathBuf,
    pub disk: DiskState,
    /// The folder's id. It is unknown if the disk has not worked since the process started.
    pub(crate) id: OnceLock<Uuid>,
    pub(crate) lock: Mutex<Option<File>>,
    pub(crate) probing: Mutex<Probing>,
    /// Whether a probe has passed since the last failure.
    pub(crate) takes_writes: AtomicBool,
    /// A probe has failed, and not for want of room. Nothing that is in memory of its files can be
    /// trusted again: the disk may be unmounted and mended.
    pub(crate) is_broken: AtomicBool,
    /// It counts those who have logs open in it. A broken folder comes back only once they have let
    /// go.
    pub(crate) users: Arc<()>,
    /// Threads that are still closing logs in it.
    closers: AtomicUsize,
    timeout: Duration,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Probing {
    Resting,
    Since(Instant),
    FoundOverdueAt(Instant),
    /// The folder has been given up, and must not be touched again.
    Never,
}

impl Folder {
    pub(crate) fn new(path: PathBuf, given: &Path, timeout: Duration) -> Self {
        Self {
            disk: DiskState::new(path.join(BOOT_MARK)),
            path,
            given: given.into(),
            id: OnceLock::new(),
            lock: Mutex::new(None),
            probing: Mutex::new(Probing::Resting),
            takes_writes: AtomicBool::new(true),
            is_broken: AtomicBool::new(false),
            users: Arc::default(),
            closers: AtomicUsize::new(0),
            timeout,
        }
    }

    pub fn id(&self) -> Option<Uuid> {
        self.id.get().copied()
    }

    pub fn is_named(&self, name: &Path) -> bool {
        name == self.path || name == self.given
    }

    pub fn condition(&self) -> Condition {
        if self.is_hung() {
            return Condition::Hung;
        }
        match self.disk.check() {
            _ if self.is_broken() => Condition::Failed,
            Ok(()) => Condition::Online,
            Err(error) if is_full(&error) => Condition::Full,
            Err(_) => Condition::Failed,
        }
    }

    pub fn is_online(&self) -> bool {
        self.condition() == Condition::Online
    }

    /// Returns whether a node that starts now can open its logs there.
    pub fn is_usable(&self) -> bool {
        let is_free = self.id().is_some() && self.closers.load(Ordering::Acquire) == 0;
        is_free && matches!(self.condition(), Condition::Online | Condition::Full)
    }

    /// Closing the file would not be enough, since a child that is being started shares it for a moment.
    pub(crate) fn unlock(&self) {
        if let Some(file) = self.lock.lock().take() {
            _ = file.unlock();
        }
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken.load(Ordering::Acquire)
    }

    /// Returns a guard that must be kept for as long as logs are open in the folder.
    pub fn occupy(&self) -> Occupancy {
        Occupancy { _counted: self.users.clone() }
    }

    pub fn takes_writes(&self) -> bool {
        self.takes_writes.load(Ordering::Relaxed)
    }

    pub fn fail(&self, error: &io::Error) {
        self.takes_writes.store(false, Ordering::Relaxed);
        self.disk.fail(error);
    }

    pub(crate) fn is_hung(&self) -> bool {
        let mut probing = self.probing.lock();
        match *probing {
            Probing::Since(start) if clock::since(start) > self.timeout => {
                *probing = Probing::FoundOverdueAt(clock::instant());
                false
            }
            Probing::FoundOverdueAt(then) => clock::since(then) > GRACE,
            _ => false,
        }
    }

    /// Closes files of this folder on a thread of their own. The folder is not
    /// [usable](Self::is_usable) until that has ended.
    pub fn close_with(
        self: &Arc<Self>,
        close: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
    ) -> Closing {
        let (sender, outcome) = mpsc::channel();
        let folder = self.clone();
        folder.closers.fetch_add(1, Ordering::AcqRel);
        ferry_env::thread::detach(move || {
            let closed = close();
            folder.closers.fetch_sub(1, Ordering::AcqRel);
            let _nobody_waits = sender.send(closed);
        });
        Closing { folder: self.clone(), outcome }
    }

    /// The bytes that are free, as far as the system tells.
    pub fn room(&self) -> u64 {
        let disk = rustix::fs::statvfs(&self.path).ok().filter(|disk| disk.f_blocks > 0);
        disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}

#[derive(Debug)]
pub struct Occupancy {
    _counted: Arc<()>,
}

#[must_use]
pub struct Closing {
    folder: Arc<Folder>,
    outcome: mpsc::Receiver<anyhow::Result<()>>,
}

impl Closing {
    /// Waits for the closing to end. It blocks the thread, but gives up if the disk hangs.
    pub fn wait(self) -> anyhow::Result<()> {
        loop {
            match self.outcome.recv_timeout(POLL) {
                Err(mpsc::RecvTimeoutError::Timeout) if !self.folder.is_hung() => {}
                Ok(closed) => return closed,
                Err(_) => anyhow::bail!("{} does not answer", self.folder.path.display()),
            }
        }
    }
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
