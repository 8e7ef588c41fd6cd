//! The files that hold the producers' state as of an offset.
//!
//! They also record how much of the log is on disk. A roll writes a *pending* snapshot, which says
//! that the previous segment ends exactly there but may not have been synced. A sync then makes it
//! *durable*, which says that everything before it has been.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferry_wire::Offset;

use crate::producers::Producers;
use crate::{disk, layout};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Pending,
    Durable,
}

impl Stage {
    fn suffix(self) -> &'static str {
        match self {
            Self::Pending => ".snapshot.pending",
            Self::Durable => ".snapshot",
        }
    }
}

#[derive(Debug)]
pub(crate) struct Snapshots {
    pub dir: Arc<Path>,
    stages: BTreeMap<Offset, Stage>,
}

impl Snapshots {
    pub fn among(dir: Arc<Path>, files: &[(Offset, String)]) -> Self {
        let stage =
            |suffix| [Stage::Pending, Stage::Durable].into_iter().find(|s| s.suffix() == suffix);
        let stages = files.iter().filter_map(|(offset, suffix)| Some((*offset, stage(suffix)?)));
        Self { dir, stages: stages.collect() }
    }

    pub fn path(&self, offset: Offset, stage: Stage) -> PathBuf {
        layout::path(&self.dir, offset, stage.suffix())
    }

    pub fn is_pending(&self, offset: Offset) -> bool {
        self.stages.get(&offset) == Some(&Stage::Pending)
    }

    pub fn at_stage(&self, wanted: Stage) -> impl DoubleEndedIterator<Item = Offset> {
        self.stages.iter().filter(move |&(_, &stage)| stage == wanted).map(|(&offset, _)| offset)
    }

    pub fn write(&mut self, offset: Offset, stage: Stage, state: &Producers) -> io::Result<()> {
        self.retain(|other, other_stage| other != offset || other_stage == stage)?;
        let (path, bytes) = (self.path(offset, stage), state.to_snapshot());
        let written = match stage {
            Stage::Pending => disk::write(&path, &bytes).map(drop),
            Stage::Durable => disk::write_atomically(&path, &bytes),
        };
        // Whatever a failure leaves behind must be known, so that a truncation removes it.
        if written.is_ok() || path.exists() {
            self.stages.insert(offset, stage);
        }
        written
    }

    pub fn make_durable(&mut self, offset: Offset) -> io::Result<()> {
        if self.is_pending(offset) {
            disk::rename(&self.path(offset, Stage::Pending), &self.path(offset, Stage::Durable))?;
            self.stages.insert(offset, Stage::Durable);
        }
        Ok(())
    }

    /// Removes the snapshots that `keep` refuses, newest first. Returns whether there were any.
    pub fn retain(&mut self, keep: impl Fn(Offset, Stage) -> bool) -> io::Result<bool> {
        let all = self.stages.iter().rev().map(|(&offset, &stage)| (offset, stage));
        let doomed: Vec<_> = all.filter(|&(offset, stage)| !keep(offset, stage)).collect();
        for &(offset, stage) in &doomed {
            disk::remove(&self.path(offset, stage))?;
            self.stages.remove(&offset);
        }
        Ok(!doomed.is_empty())
    }

    /// The newest readable snapshot that is no later than `limit`.
    pub fn load(&self, limit: Offset) -> io::Result<Option<(Offset, Producers)>> {
        for (&offset, &stage) in self.stages.range(..=limit).rev() {
            let path = self.path(offset, stage);
            match Producers::from_snapshot(&disk::read(&path)?.unwrap_or_default()) {
                Ok(producers) => return Ok(Some((offset, producers))),
                Err(error) => {
                    tracing::warn!("reading the log instead of {}: {error}", path.display())
                }
            }
        }
        Ok(None)
    }
}
