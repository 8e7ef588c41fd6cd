//! Lets a simulator watch, and refuse, every change that a log makes to its disk.

use std::io;
use std::path::Path;
use std::sync::OnceLock;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileChange<'a> {
    CreateFolder,
    /// The file is empty afterwards, even if it existed.
    Create,
    Write {
        position: u64,
        bytes: &'a [u8],
    },
    Truncate {
        size: u64,
    },
    /// The path may be a folder's.
    Sync,
    Rename {
        to: &'a Path,
    },
    Remove,
}

impl FileChange<'_> {
    pub(crate) fn verb(self) -> &'static str {
        match self {
            Self::CreateFolder | Self::Create => "create",
            Self::Write { .. } => "write",
            Self::Truncate { .. } => "truncate",
            Self::Sync => "sync",
            Self::Rename { .. } => "rename",
            Self::Remove => "remove",
        }
    }
}

pub trait Device: Sync {
    /// The change is made only if this succeeds.
    fn before(&self, path: &Path, change: FileChange<'_>) -> io::Result<()>;
}

static INSTALLED: OnceLock<&dyn Device> = OnceLock::new();

/// From now on, every log in this process tells `device` of its changes.
pub fn install_device(device: &'static dyn Device) {
    assert!(INSTALLED.set(device).is_ok(), "a process has only one device");
}

pub(crate) fn before(path: &Path, change: FileChange<'_>) -> io::Result<()> {
    INSTALLED.get().map_or(Ok(()), |device| device.before(path, change))
}
