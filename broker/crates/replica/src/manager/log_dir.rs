//! One of `log.dirs`, as one run of the node uses it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferry_log::LogError;
use ferry_storage::{Condition, Folder, Occupancy, is_full};
use parking_lot::{Mutex, RwLock};

pub struct LogDir {
    pub folder: Arc<Folder>,
    /// It is false if its disk did not work at the start, or has broken down since. Nothing in it
    /// is touched until the next start.
    is_in_use: AtomicBool,
    pub(crate) occupancy: Mutex<Option<Occupancy>>,
    /// It is read-locked while logs are opened or deleted, and checkpoints written.
    pub(crate) closed: RwLock<bool>,
    pub(crate) checkpointing: Mutex<()>,
    /// The checkpoints may speak of a deleted log, and would mislead a new one of the same name.
    pub(crate) checkpoints_outdated: AtomicBool,
}

impl LogDir {
    pub(crate) fn new(folder: &Arc<Folder>) -> Self {
        let occupancy = Some(folder.occupy()).filter(|_| folder.is_usable());
        Self {
            is_in_use: occupancy.is_some().into(),
            occupancy: Mutex::new(occupancy),
            folder: folder.clone(),
            closed: RwLock::new(false),
            checkpointing: Mutex::new(()),
            checkpoints_outdated: true.into(),
        }
    }

    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Ordering::Relaxed)
    }

    pub fn is_online(&self) -> bool {
        self.is_in_use() && self.folder.is_online()
    }

    /// Returns whether its checkpoints are worth a try.
    pub(crate) fn takes_small_writes(&self) -> bool {
        self.is_in_use() && matches!(self.folder.condition(), Condition::Online | Condition::Full)
    }

    /// Takes the folder out of use, and returns whether it was in use.
    pub(crate) fn leave_out(&self) -> bool {
        self.is_in_use.swap(false, Ordering::Relaxed)
    }

    /// Runs work on the folder unless it is closed, and tells it if the disk is full. Any other
    /// error may be one partition's alone, and is left to the probe. It blocks the thread.
    pub(crate) fn change<T>(
        &self,
        work: impl FnOnce() -> Result<T, LogError>,
    ) -> Result<T, LogError> {
        let closed = self.closed.read_recursive();
        if *closed {
            return Err(LogError::Closed);
        }
        work().inspect_err(|error| {
            if let LogError::Io(cause) = error
                && is_full(cause)
            {
                self.folder.disk.fail(cause);
            }
        })
    }
}
