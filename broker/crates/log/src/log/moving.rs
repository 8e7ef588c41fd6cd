//! The owner's part in a move to another of `log.dirs`.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Log;
use crate::cache::CachedFile;
use crate::error::{LogError, Result};
use crate::future::{Contents, FutureLog};
use crate::{disk, layout};

impl Log {
    pub fn contents(&self) -> Result<Contents> {
        self.check_writable()?;
        Ok(Contents::new(self.dir.clone(), &self.segments))
    }

    /// Copies what `future` still lacks, and lives there from now on. Returns the folder that it has
    /// left, for the caller to remove. No compaction may be under way.
    ///
    /// The old folder gives up its name first, so no crash leaves the partition with two logs. One
    /// that leaves it with none is undone by [`settle_moves`](crate::settle_moves).
    pub fn move_to(&mut self, future: &mut FutureLog) -> Result<PathBuf> {
        let contents = self.contents()?;
        future.copy(&contents, u64::MAX)?;
        future.copy_others(&contents)?;
        assert_eq!(future.lag(&contents), 0, "only the owner changes a log's files");
        let segments = self.segments.clone();
        let files = Vec::from_iter(segments.iter().flat_map(|segment| segment.files()));
        // After a failed sync, what was just read may not be what was written.
        self.or_fail(|_| Ok(files.iter().try_for_each(|file| file.check_syncs())?))?;

        let new: Arc<Path> = future.dir().with_file_name(name_of(&self.dir)).into();
        if new.exists() {
            return Err(disk::explain("create", &new, io::ErrorKind::AlreadyExists.into()).into());
        }
        let id = name_of(future.dir()).trim_end_matches(layout::FUTURE);
        let left = self.dir.with_file_name([id, layout::MOVED].concat());
        let mut has_left = false;
        let switched = CachedFile::move_all(&files, &new, || {
            disk::rename(&self.dir, &left)?;
            has_left = true;
            disk::sync_parent(&left)?;
            disk::rename(future.dir(), &new)?;
            disk::sync_parent(&new)
        });
        switched.map_err(LogError::from).inspect_err(|error| {
            if has_left {
                self.fail(error);
            }
        })?;
        self.generation += 1;
        self.snapshots.dir = new.clone();
        self.inventory.dir = new.clone();
        self.holes.dir = new.clone();
        self.dir = new;
        self.folder_synced = true;
        Ok(left)
    }
}

fn name_of(dir: &Path) -> &str {
    dir.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
