//! A disk that fails as a test tells it to: a FUSE file system whose files are kept in memory.

mod fuse;
mod tree;

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use fuser::{BackgroundSession, Config, MountOption};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use tempfile::TempDir;

use self::fuse::{Device, Server};
use crate::scratch::mount_point;

/// The file in which a broker notes the kernel's boot id.
const BOOT_MARK: &str = ".ferry_boot";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// A slow sync must not hold up every read.
const THREADS: usize = 4;

/// What is wrong with a [`Disk`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskFault {
    /// No file grows and no folder is made (`ENOSPC`). Deleting works, but makes no room.
    Full,
    /// Every read of a file gets `EIO`.
    Reads,
    /// Every change gets `EIO`.
    Writes,
    /// Every sync gets `EIO`. As Linux may, the disk drops what the file had unsynced.
    Syncs,
    /// Every change gets `EROFS`.
    ReadOnly,
    /// No call returns. A process that is in one cannot even be killed.
    Hang,
    /// Reads and writes take milliseconds, and syncs tenths of a second.
    Slow,
}

/// Mounting it takes root, or `fusermount3`. Dropping it mends and unmounts it.
#[derive(Debug)]
pub struct Disk {
    device: Arc<Device>,
    session: Option<BackgroundSession>,
    mount_point: TempDir,
}

impl Disk {
    pub fn mount() -> Result<Self> {
        let mut disk = Self { device: Arc::default(), session: None, mount_point: mount_point()? };
        disk.serve()?;
        Ok(disk)
    }

    /// A folder on the disk, for a broker to create.
    pub fn folder(&self) -> PathBuf {
        self.mount_point.path().join("data")
    }

    /// Lasts until [`Self::mend`].
    pub fn fail(&self, fault: DiskFault) {
        self.device.state.lock().fault = Some(fault);
    }

    /// Reads that touch these bytes get `EIO`, until they are overwritten or the disk is mended.
    pub fn fail_reads_of(&self, file: &Path, bytes: Range<u64>) -> Result<()> {
        let inode = std::fs::metadata(file)?.ino();
        self.device.state.lock().unreadable = Some((inode, bytes));
        Ok(())
    }

    /// How many calls have failed, hung or been slowed since the disk was last mended.
    pub fn struck_calls(&self) -> usize {
        self.device.state.lock().struck_calls
    }

    pub fn mend(&self) {
        let mut state = self.device.state.lock();
        state.fault = None;
        state.unreadable = None;
        state.struck_calls = 0;
        self.device.mended.notify_all();
    }

    /// Leaves what a machine may find after a power cut. Kill the disk's user first.
    ///
    /// The seed decides which unsynced changes are kept, dropped or torn.
    pub fn cut_power(&mut self, seed: u64) -> Result<()> {
        // A new mount starts with nothing in the kernel's caches.
        self.session = None;
        let boot = std::fs::read_to_string(BOOT_ID)?;
        let earlier_boot = boot.replace(|digit: char| digit.is_ascii_hexdigit(), "0");
        {
            let tree = &mut self.device.state.lock().tree;
            // The kernel's boot id cannot change, so the marks must.
            tree.replace_in(BOOT_MARK, boot.trim(), earlier_boot.trim());
            tree.cut_power(&mut SmallRng::seed_from_u64(seed));
        }
        self.serve()
    }

    fn serve(&mut self) -> Result<()> {
        let mut config = Config::default();
        config.mount_options = vec![MountOption::FSName("ferry-test-disk".into())];
        config.n_threads = Some(THREADS);
        let session = fuser::spawn_mount(Server(self.device.clone()), &self.mount_point, &config);
        self.session = Some(session.context(
            "cannot mount a test's disk; that needs /dev/fuse, and root or fusermount3",
        )?);
        Ok(())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.mend();
    }
}
