//! Temporary folders that containers see under the same path as the tests.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ferry_wire::TopicPartition;
use tempfile::TempDir;

/// A folder that is deleted on drop, and that every [`crate::Java`] program can read and write.
#[derive(Debug)]
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Result<Self> {
        let root = root();
        fs::create_dir_all(&root).with_context(|| format!("cannot create {}", root.display()))?;
        Ok(Self(tempfile::Builder::new().prefix("t").tempdir_in(root)?))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The path of `name` in this folder, as text for a command line or a config file.
    pub fn file(&self, name: &str) -> String {
        self.path().join(name).display().to_string()
    }

    /// Writes a file and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<String> {
        let path = self.file(name);
        fs::write(&path, contents).with_context(|| format!("cannot write {path}"))?;
        Ok(path)
    }

    /// Writes a Java properties file and returns its path. A later key overrides an earlier one.
    pub fn write_properties(
        &self,
        name: &str,
        properties: &[(impl AsRef<str>, impl AsRef<str>)],
    ) -> Result<String> {
        let lines = properties
            .iter()
            .map(|(key, value)| ferry_client::property_line(key.as_ref(), value.as_ref()) + "\n");
        self.write(name, lines.collect::<String>())
    }
}

/// Holds every scratch folder, and is mounted into every container.
pub(crate) fn root() -> PathBuf {
    std::env::temp_dir().join(format!("ferry-compat-{}", rustix::process::getuid().as_raw()))
}

/// An empty folder outside of [`root`], since a container would keep a mount in there alive.
pub(crate) fn mount_point() -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix("ferry-disk-").tempdir()?)
}

/// A replica's segments, joined.
pub fn log_on_disk(data_dir: &Path, partition: &TopicPartition) -> Result<Vec<u8>> {
    let segments = files_ending(&data_dir.join(partition.to_string()), ".log")?;
    Ok(segments.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?.concat())
}

/// The files in `folder` whose names end in `suffix`, in order of name.
pub fn files_ending(folder: &Path, suffix: &str) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?
    {
        let path = entry?.path();
        if path.to_string_lossy().ends_with(suffix) {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
