//! What a node's folders show of its metadata log, before that is opened.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use ferry_metadata::names::METADATA_TOPIC;
use ferry_raft::{Position, snapshot};

use crate::{Storage, StorageConfig};

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The files in the metadata log's own folder, less the snapshot that `format` writes.
pub(crate) fn written_files(log_dir: &Path) -> impl Iterator<Item = PathBuf> {
    let first = snapshot::file_name(Position::default());
    let is_first = move |path: &PathBuf| {
        path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(&first))
    };
    entries(log_dir).filter(move |path| !is_first(path))
}

pub(crate) fn holds_records(log_dir: &Path) -> bool {
    written_files(log_dir).any(|file| {
        file.extension().is_some_and(|it| it == "log" || it == "checkpoint")
            && !file.metadata().is_ok_and(|it| it.len() == 0)
    })
}

/// The log lies in the first of `log.dirs` by default, so a change of their order loses sight of it.
pub(crate) fn check_place<'a>(
    config: &StorageConfig,
    folders: impl IntoIterator<Item = &'a Path>,
) -> anyhow::Result<()> {
    let own = config.metadata_log_dir();
    let holds_it =
        |folder: &&Path| holds_records(&folder.join(own.file_name().unwrap_or_default()));
    if let Some(folder) = folders.into_iter().find(holds_it) {
        let (found, expected) = (folder.display(), config.metadata_dir.display());
        ensure!(
            holds_records(&own),
            "the metadata log is in {found}, and not in {expected}; set metadata.log.dir={found}"
        );
    }
    Ok(())
}

impl Storage {
    /// Returns the folder of some partition's log, if the node has one.
    pub fn any_partition(&self) -> Option<PathBuf> {
        let is_log = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let is_named_so = name.rsplit_once('-').is_some_and(|(topic, index)| {
                topic != METADATA_TOPIC && index.parse::<u32>().is_ok()
            });
            is_named_so && path.is_dir()
        };
        let usable = self.log_dirs.iter().filter(|folder| folder.is_usable());
        usable.flat_map(|folder| entries(&folder.path)).find(is_log)
    }
}
