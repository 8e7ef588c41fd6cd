//! Which process does what in a state folder. The system frees a lock when its process ends,
//! however that happens.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::cannot_use;
use crate::failure::{Failure, Result};

const FOLDER: &str = "locks";
const WAVE_PREFIX: &str = "wave-";
/// `status` takes a lock for an instant to see whether it is free.
const PATIENCE: Duration = Duration::from_millis(500);
/// No turn lasts this long, unless its process has been suspended.
const TURN_PATIENCE: Duration = Duration::from_secs(5 * 60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, Copy)]
pub enum LockScope<'a> {
    /// A command without `--wave` is at work.
    Whole,
    /// The steps outside all waves.
    Shared,
    Wave(&'a str),
    Turn(Turn),
}

/// What all waves share on the clusters, and so change one at a time.
#[derive(Debug, Clone, Copy)]
pub enum Turn {
    /// The mirror's settings, and which topics it copies.
    Mirror,
    /// The users and the quotas are changed in one turn.
    Identity,
}

impl LockScope<'_> {
    fn path(self, folder: &Path) -> PathBuf {
        let name = match self {
            Self::Whole => return folder.join("lock"),
            Self::Shared => "shared",
            Self::Wave(name) => &format!("{WAVE_PREFIX}{name}"),
            Self::Turn(Turn::Mirror) => "mirror",
            Self::Turn(Turn::Identity) => "identity",
        };
        folder.join(FOLDER).join(name)
    }
}

#[derive(Debug)]
pub struct Lock {
    _file: File,
}

impl Lock {
    /// Fails if another process has it.
    pub async fn take(folder: &Path, scope: LockScope<'_>) -> Result<Self> {
        let patience = if matches!(scope, LockScope::Turn(_)) { TURN_PATIENCE } else { PATIENCE };
        match Self::wait(folder, scope, patience).await? {
            Some(lock) => Ok(lock),
            None => Err(Self::refusal(folder, scope)),
        }
    }

    /// Returns `None` if another process still has it after `patience`.
    pub async fn wait(
        folder: &Path,
        scope: LockScope<'_>,
        patience: Duration,
    ) -> Result<Option<Self>> {
        let path = scope.path(folder);
        let began = Instant::now();
        let cannot_write = |error| cannot_use(folder, error);
        fs::create_dir_all(folder.join(FOLDER)).map_err(cannot_write)?;
        let mut file =
            OpenOptions::new().create(true).append(true).open(&path).map_err(cannot_write)?;
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(cannot_write(error)),
                Err(TryLockError::WouldBlock) if began.elapsed() >= patience => return Ok(None),
                Err(TryLockError::WouldBlock) => sleep(POLL_INTERVAL).await,
            }
        }
        file.set_len(0)
            .and_then(|()| write!(file, "process {}", std::process::id()))
            .map_err(cannot_write)?;
        Ok(Some(Self { _file: file }))
    }

    pub fn refusal(folder: &Path, scope: LockScope<'_>) -> Failure {
        let holder = fs::read_to_string(scope.path(folder)).unwrap_or_default();
        let message = match scope {
            LockScope::Wave(name) => format!("another run of wave {name} is under way ({holder})"),
            LockScope::Turn(_) => {
                format!("another run of this migration does not go on ({holder})")
            }
            _ => format!("another run of this migration is under way ({holder})"),
        };
        Failure::unfinished(message)
            .remedy("Follow it with `migrate status`, or end it and run this again.")
    }

    fn is_held(path: &Path) -> bool {
        File::open(path)
            .is_ok_and(|it| matches!(it.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}

/// What processes are at work on now, this one included.
#[derive(Debug, Clone, Default)]
pub struct Running {
    /// A command without `--wave` is at work.
    pub whole: bool,
    pub shared: bool,
    pub waves: BTreeSet<String>,
}

impl Running {
    pub fn look(folder: &Path) -> Self {
        let files = fs::read_dir(folder.join(FOLDER)).into_iter().flatten().flatten();
        let waves = files.filter_map(|file| {
            let name = file.file_name().to_str()?.strip_prefix(WAVE_PREFIX)?.to_owned();
            Lock::is_held(&file.path()).then_some(name)
        });
        Self {
            whole: Lock::is_held(&LockScope::Whole.path(folder)),
            shared: Lock::is_held(&LockScope::Shared.path(folder)),
            waves: waves.collect(),
        }
    }

    pub fn any(&self) -> bool {
        self.whole || self.shared || !self.waves.is_empty()
    }

    /// Whether a process is at this wave, or at the steps outside all.
    pub fn has(&self, wave: Option<&String>) -> bool {
        wave.map_or(self.shared, |wave| self.waves.contains(wave))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_wave_has_one_run_at_a_time() {
        let folder = tempfile::tempdir().unwrap();
        let take = |wave| Lock::take(folder.path(), LockScope::Wave(wave));
        let first = take("a").await.unwrap();
        let _second = take("b").await.unwrap();
        assert_eq!(Vec::from_iter(Running::look(folder.path()).waves), ["a", "b"]);
        assert!(take("a").await.unwrap_err().message.contains("another run of wave a"));
        drop(first);
        assert_eq!(Vec::from_iter(Running::look(folder.path()).waves), ["b"]);
    }
}
