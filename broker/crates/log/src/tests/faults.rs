//! Makes the disk fail at a chosen step, for the calling thread only.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The process dies: nothing more reaches the disk.
    Crash,
    /// Writes and creations fail; everything else works.
    Full,
}

thread_local! {
    static PLAN: Cell<Option<(Fault, u32)>> = const { Cell::new(None) };
    static STRUCK: Cell<bool> = const { Cell::new(false) };
}

/// The fault strikes after `steps` more changes to the disk, and lasts until [`clear`].
pub fn arm(fault: Fault, steps: u32) {
    PLAN.set(Some((fault, steps)));
    STRUCK.set(false);
}

/// Returns whether the fault struck.
pub fn clear() -> bool {
    PLAN.set(None);
    STRUCK.replace(false)
}

pub fn before(action: &str) -> io::Result<()> {
    match PLAN.get() {
        Some((Fault::Full, _)) if !matches!(action, "create" | "write") => Ok(()),
        Some((_, 0)) => {
            STRUCK.set(true);
            Err(io::ErrorKind::StorageFull.into())
        }
        plan => {
            PLAN.set(plan.map(|(fault, steps)| (fault, steps - 1)));
            Ok(())
        }
    }
}

/// The write that the fault strikes gets some arbitrary part of its bytes through.
pub fn tear(file: &File, position: u64, bytes: &[u8]) -> io::Result<()> {
    let first = !STRUCK.get();
    let outcome = before("write");
    if outcome.is_err() && first {
        let length = crc32c::crc32c(bytes) as usize % bytes.len().max(1);
        file.write_all_at(&bytes[..length], position)?;
    }
    outcome
}
