//! Finishing or undoing the changes of files that a crash interrupted.

use std::path::Path;

use ferry_wire::Offset;
use ferry_wire::batch::HEADER_SIZE;

use crate::cache::FileCache;
use crate::disk;
use crate::error::Result;
use crate::layout::{self, LOG, SEGMENT_FILES, SWAP};
use crate::scanner::Scanner;

/// Lists the files that are left.
pub(crate) fn tidy(dir: &Path, cache: &FileCache) -> Result<Vec<(Offset, String)>> {
    let mut files = layout::list(dir)?;
    let swapped = [LOG, SWAP].concat();
    while let Some(&(base, _)) = files.iter().find(|(_, suffix)| *suffix == swapped) {
        finish_swap(dir, base, &files, cache)?;
        files = layout::list(dir)?;
    }
    let has_log = |base: Offset| files.binary_search(&(base, LOG.to_owned())).is_ok();
    let mut kept = Vec::new();
    for (offset, suffix) in &files {
        let temporary = layout::is_temporary(suffix);
        if temporary || (SEGMENT_FILES.contains(&suffix.as_str()) && !has_log(*offset)) {
            disk::remove(&layout::path(dir, *offset, suffix))?;
        } else {
            kept.push((*offset, suffix.clone()));
        }
    }
    Ok(kept)
}

/// Puts a compacted segment in the place of those that it covers.
fn finish_swap(
    dir: &Path,
    base: Offset,
    files: &[(Offset, String)],
    cache: &FileCache,
) -> Result<()> {
    let swap_path = |kind: &str| layout::path(dir, base, &[kind, SWAP].concat());
    let data = cache.file(swap_path(LOG));
    let mut scanner = Scanner::new(&data, 0..disk::metadata(&data.path())?.len(), HEADER_SIZE);
    let mut end = base;
    while let Some(batch) = scanner.next_header()? {
        end = batch.next_offset();
    }
    for (covered, suffix) in files {
        if suffix == LOG && base < *covered && *covered < end {
            disk::remove(&layout::path(dir, *covered, LOG))?;
        }
    }
    disk::sync_dir(dir)?;
    for kind in SEGMENT_FILES {
        disk::if_present(disk::rename(&swap_path(kind), &layout::path(dir, base, kind)))?;
    }
    Ok(disk::sync_dir(dir)?)
}
