//! Writes the files that other programs read.

use std::fs;
use std::path::{Path, PathBuf};

use crate::failure::{Failure, Result};

/// A reader sees the old file or the new, never half of one.
pub fn write_whole(path: &Path, text: &str) -> Result<PathBuf> {
    let draft = path.with_extension("part");
    fs::write(&draft, text)
        .and_then(|()| fs::File::open(&draft)?.sync_all())
        .and_then(|()| fs::rename(&draft, path))
        .map_err(|error| {
            Failure::unfinished(format!("cannot write {}: {error}", path.display()))
        })?;
    Ok(path.to_owned())
}
