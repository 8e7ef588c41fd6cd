//! Every change to the disk passes through here, so errors name their file and tests can
//! interrupt any of them.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::device::{self, FileChange};
#[cfg(test)]
use crate::tests::faults;

/// Running out of file descriptors has no kind of its own, and says nothing about the disk.
const OUT_OF_DESCRIPTORS: io::ErrorKind = io::ErrorKind::ResourceBusy;

/// Adds the action and the path to an error.
pub fn explain(action: &str, path: &Path, error: io::Error) -> io::Error {
    let kind = match Errno::from_io_error(&error) {
        Some(Errno::MFILE | Errno::NFILE) => OUT_OF_DESCRIPTORS,
        _ => error.kind(),
    };
    io::Error::new(kind, format!("cannot {action} {}: {error}", path.display()))
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    error.kind() == OUT_OF_DESCRIPTORS
}

/// Returns whether a failed read means that the bytes are gone, and not that this process cannot
/// get at them.
pub(crate) fn is_damage(error: &io::Error) -> bool {
    use io::ErrorKind::{NotFound, UnexpectedEof};
    // The errors of a bad sector or a failed checksum have no kind of their own.
    let of_the_medium = io::Error::from(Errno::IO).kind();
    [NotFound, UnexpectedEof, of_the_medium].contains(&error.kind())
}

/// Drops the clean pages of a part of a file from the system's cache, where the system allows it.
pub fn evict(file: &File, bytes: Range<u64>) {
    #[cfg(target_os = "linux")]
    if let Some(length) = std::num::NonZeroU64::new(bytes.end - bytes.start) {
        let _only_advice =
            rustix::fs::fadvise(file, bytes.start, Some(length), rustix::fs::Advice::DontNeed);
    }
    #[cfg(not(target_os = "linux"))]
    let _unused = (file, bytes);
}

fn change<T>(
    change: FileChange<'_>,
    path: &Path,
    run: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    #[cfg(test)]
    if !matches!(change, FileChange::Write { .. }) {
        faults::before(change.verb())?;
    }
    let outcome = device::before(path, change).and_then(|()| run());
    outcome.map_err(|error| explain(change.verb(), path, error))
}

/// Turns "no such file" into `None`.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

pub(crate) fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    if_present(fs::read(path).map_err(|error| explain("read", path, error)))
}

pub(crate) fn metadata(path: &Path) -> io::Result<fs::Metadata> {
    fs::metadata(path).map_err(|error| explain("examine", path, error))
}

pub(crate) fn open(path: &Path) -> io::Result<File> {
    File::open(path).map_err(|error| explain("open", path, error))
}

pub(crate) fn open_to_write(path: &Path) -> io::Result<File> {
    File::options().write(true).open(path).map_err(|error| explain("open", path, error))
}

pub(crate) fn create_dir(path: &Path) -> io::Result<()> {
    change(FileChange::CreateFolder, path, || fs::create_dir_all(path))
}

/// Empties the file if it exists. A new file in a folder that is its owner's alone is so too.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    let folder = path.parent().and_then(|folder| fs::metadata(folder).ok());
    let is_private = folder.is_some_and(|folder| folder.mode() & 0o077 == 0);
    let mode = if is_private { 0o600 } else { 0o666 };
    change(FileChange::Create, path, || {
        File::options().write(true).create(true).truncate(true).mode(mode).open(path)
    })
}

pub(crate) fn write_at(file: &File, path: &Path, position: u64, bytes: &[u8]) -> io::Result<()> {
    #[cfg(test)]
    faults::tear(file, position, bytes)?;
    change(FileChange::Write { position, bytes }, path, || file.write_all_at(bytes, position))
}

pub(crate) fn write(path: &Path, bytes: &[u8]) -> io::Result<File> {
    let file = create(path)?;
    write_at(&file, path, 0, bytes)?;
    Ok(file)
}

pub(crate) fn truncate(file: &File, path: &Path, size: u64) -> io::Result<()> {
    change(FileChange::Truncate { size }, path, || file.set_len(size))
}

pub(crate) fn sync_data(file: &File, path: &Path) -> io::Result<()> {
    change(FileChange::Sync, path, || file.sync_data())
}

pub(crate) fn sync_path(path: &Path) -> io::Result<()> {
    change(FileChange::Sync, path, || File::open(path)?.sync_all())
}

pub(crate) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    change(FileChange::Rename { to }, from, || fs::rename(from, to))
}

/// A file that is already gone is no error.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    if_present(change(FileChange::Remove, path, || fs::remove_file(path))).map(drop)
}

/// Makes the creations, renames and removals in a folder durable.
pub fn sync_dir(dir: &Path) -> io::Result<()> {
    sync_path(if dir.as_os_str().is_empty() { Path::new(".") } else { dir })
}

pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), sync_dir)
}

/// Replaces a file durably: after a crash it has either its old content or `bytes`.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let temporary = with_suffix(path, ".tmp");
    sync_data(&write(&temporary, bytes)?, &temporary)?;
    rename(&temporary, path)?;
    sync_parent(path)
}
