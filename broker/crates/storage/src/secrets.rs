//! Keeps the files that hold mirrors' passwords and users' verifiers from other users.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

const GROUP_AND_OTHERS: u32 = 0o077;

/// Creates the folder if need be, and closes it and its files. The log gives each file that it
/// creates there the same privacy.
pub fn make_folder_private(folder: &Path) -> io::Result<()> {
    if let Some(parent) = folder.parent() {
        fs::create_dir_all(parent)?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    make_private(folder);
    for entry in fs::read_dir(folder)? {
        make_private(&entry?.path());
    }
    Ok(())
}

/// Only a file's owner can do this, and some file systems have no modes. Neither is a reason for a
/// broker to stay down.
pub(crate) fn make_private(path: &Path) {
    let Ok(mode) = fs::metadata(path).map(|it| it.permissions().mode()) else { return };
    if mode & GROUP_AND_OTHERS != 0
        && let Err(error) =
            fs::set_permissions(path, Permissions::from_mode(mode & !GROUP_AND_OTHERS))
    {
        let path = path.display();
        tracing::warn!(
            "other users can read {path}, which may hold secrets: {error}; run chmod go= on it"
        );
    }
}
