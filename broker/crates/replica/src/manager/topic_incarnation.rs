//! Tells a topic's log from that of an earlier topic with the same id, which a mirror can bring back.
//!
//! Each partition's folder names where the metadata log ended when the folder was first opened.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use ferry_wire::Offset;

const MARK: &str = ".ferry_since";

/// Writes the mark, unless there is one already. A folder that loses its mark is only kept, so it
/// needs no sync.
pub(crate) fn write(folder: &Path, metadata_end: Offset) {
    let line = format!("{metadata_end}\n");
    match File::create_new(folder.join(MARK)).and_then(|mut it| it.write_all(line.as_bytes())) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            tracing::warn!("cannot write {MARK} in {}: {error}", folder.display());
        }
        _ => {}
    }
}

/// Returns whether the folder is known to be older than the metadata record at `offset`.
pub(crate) fn predates(folder: &Path, offset: Offset) -> bool {
    let line = fs::read_to_string(folder.join(MARK)).unwrap_or_default();
    let metadata_end = line.strip_suffix('\n').and_then(|number| number.parse().ok());
    metadata_end.is_some_and(|end| Offset(end) <= offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_first_mark_makes_a_folder_old() {
        let folder = tempfile::tempdir().unwrap();
        let is_older = || [119, 120].map(|offset| predates(folder.path(), Offset(offset)));
        assert_eq!(is_older(), [false, false]);
        write(folder.path(), Offset(120));
        write(folder.path(), Offset(500));
        assert_eq!(is_older(), [false, true]);
        fs::write(folder.path().join(MARK), "12").unwrap();
        assert_eq!(is_older(), [false, false]);
    }
}
