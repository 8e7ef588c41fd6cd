//! Tells a killed process from a machine that went down. Only the second can lose unsynced writes.
//!
//! Each log folder names the kernel's boot and the broker epoch in which it was opened. If the next
//! process finds the same boot, the page cache has lasted, and the logs are as whole as after a
//! clean stop. Without this, a replica that lost power could be elected over one that was killed.
//! A log that fails removes the mark, since a failed sync may have dropped writes too.

use std::{fs, io};

use ferry_storage::Folder;

/// Returns `None` on systems other than Linux, where every crash counts as a loss.
fn this_boot() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().into())
}

/// A mark that a crash tears or loses only counts as another boot, so it needs no sync.
pub(crate) fn write(folder: &Folder, broker_epoch: i64) -> io::Result<()> {
    let Some(boot) = this_boot() else { return Ok(()) };
    fs::write(folder.disk.mark(), format!("{broker_epoch} {boot}"))
}

/// The broker epoch of the last process, if it ran in this boot.
pub(crate) fn read(folder: &Folder) -> Option<i64> {
    let (boot, mark) = (this_boot()?, fs::read_to_string(folder.disk.mark()).ok()?);
    mark.split_once(' ').filter(|(_, written)| *written == boot)?.0.parse().ok()
}
