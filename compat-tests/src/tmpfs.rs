//! A real file system that is small enough to fill.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::scratch::mount_point;

const BALLAST: &str = "ballast";

/// Mounting it takes root. Dropping it unmounts it.
#[derive(Debug)]
pub struct Tmpfs(TempDir);

impl Tmpfs {
    pub fn mount() -> Result<Self> {
        let mount_point = mount_point()?;
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", "size=64m", "ferry-test-disk"]).arg(mount_point.path());
        let output = mount.output()?;
        let cause = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "cannot mount a tmpfs, which needs root: {cause}");
        Ok(Self(mount_point))
    }

    /// A folder on it, for a broker to create.
    pub fn folder(&self) -> PathBuf {
        self.0.path().join("data")
    }

    /// Takes all the room that is left.
    pub fn fill(&self) -> Result<()> {
        let mut ballast = File::options().create(true).append(true).open(self.ballast())?;
        match io::copy(&mut io::repeat(0), &mut ballast) {
            Err(error) if error.kind() != ErrorKind::StorageFull => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn make_room(&self) -> Result<()> {
        Ok(fs::remove_file(self.ballast())?)
    }

    fn ballast(&self) -> PathBuf {
        self.0.path().join(BALLAST)
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        // Lazily, since a broker that was just killed may still have files open.
        _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
    }
}
