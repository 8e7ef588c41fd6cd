//! A file that only holds space, and is removed when the disk is full. The metadata log and the
//! checkpoints then go on, so that the node can give up its partitions and retention can make room.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

const FILE: &str = ".ferry_reserve";
const SMALLEST: u64 = 64 << 10;
const LARGEST: u64 = 4 << 20;
/// A full folder takes batches again once it has room for this many reserves.
const HEADROOM: u64 = 4;

fn size_for(folder: &Path) -> u64 {
    let disk = rustix::fs::statvfs(folder);
    let total = disk.map_or(u64::MAX, |disk| disk.f_blocks.saturating_mul(disk.f_frsize));
    (total / 32).clamp(SMALLEST, LARGEST)
}

pub(crate) fn headroom(folder: &Path) -> u64 {
    size_for(folder) * HEADROOM
}

/// Removes the reserve, and returns whether there was one.
pub fn release(folder: &Path) -> bool {
    fs::remove_file(folder.join(FILE)).is_ok()
}

/// Makes the reserve. With `headroom`, it fails unless there is room to spare.
pub(crate) fn hold(folder: &Path, headroom: bool) -> io::Result<()> {
    let (path, size) = (folder.join(FILE), size_for(folder));
    if !headroom && path.metadata().is_ok_and(|file| file.len() == size) {
        return Ok(());
    }
    let filled = File::create(&path).and_then(|mut file| {
        let wanted = if headroom { size * HEADROOM } else { size };
        let block = vec![0; SMALLEST as usize];
        (0..wanted.div_ceil(SMALLEST)).try_for_each(|_| file.write_all(&block))?;
        file.set_len(size)
    });
    if filled.is_err() {
        release(folder);
    }
    match filled {
        // A limit on the size of files says nothing about the disk.
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Ok(()),
        other => other.map_err(|error| ferry_log::explain("write", &path, error)),
    }
}
