//! Tells a killed process from a machine that went down. Only the second can lose unsynced writes.
//!
//! Each log folder names the kernel's boot and the broker epoch in which it was opened. If the next
//! process finds the same boot, the page cache has lasted, and the logs are as whole as after a
//! clean stop. Without this, a replica that lost power could be elected over one that was killed.

use std::{fs, io};

use crate::storage::Folder;

const MARK: &str = ".ferry_boot";

/// `None` on systems other than Linux, where every crash counts as a loss.
fn this_boot() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().into())
}

/// A mark that a crash tears or loses only counts as another boot, so it needs no sync.
pub(super) fn write(folders: &[Folder], broker_epoch: i64) -> io::Result<()> {
    let Some(boot) = this_boot() else { return Ok(()) };
    folders
        .iter()
        .try_for_each(|it| fs::write(it.path.join(MARK), format!("{broker_epoch} {boot}")))
}

pub(super) fn remove(folders: &[Folder]) {
    folders.iter().for_each(|folder| drop(fs::remove_file(folder.path.join(MARK))));
}

/// The broker epoch of the last process, if it ran in this boot.
pub(super) fn read(folders: &[Folder]) -> Option<i64> {
    let boot = this_boot()?;
    let mut epochs = folders.iter().map(|folder| {
        let mark = fs::read_to_string(folder.path.join(MARK)).ok()?;
        mark.split_once(' ').filter(|(_, written)| *written == boot)?.0.parse().ok()
    });
    epochs.next()?.filter(|first| epochs.all(|other| other == Some(*first)))
}
