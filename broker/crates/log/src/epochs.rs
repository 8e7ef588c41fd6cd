//! Where each leader epoch begins, which is how replicas and consumers find a divergence.

use std::io;
use std::path::Path;

use ferry_wire::{LeaderEpoch, Offset};

use crate::checkpoint::{checksum, read_lines, write_lines};
use crate::error::{LogError, Result};

pub(crate) const FILE_NAME: &str = "leader-epoch-checkpoint";

/// The answer to "where does this epoch end?".
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EpochEnd {
    /// The newest epoch of this log that is no newer than the one asked about.
    pub epoch: LeaderEpoch,
    pub end_offset: Offset,
}

/// Epochs with their first offsets. Both rise strictly.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Epochs(Vec<(LeaderEpoch, Offset)>);

impl Epochs {
    /// Returns `None` if the file is missing or damaged, so that the batches must be consulted.
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        let entries = read_lines(&dir.join(FILE_NAME), |fields| {
            let [epoch, start] = fields else { return None };
            Some((LeaderEpoch(epoch.parse().ok()?), Offset(start.parse().ok()?)))
        });
        let entries = match entries {
            Err(LogError::BadFile { path, problem }) => {
                tracing::warn!("rebuilding {}: {problem}", path.display());
                None
            }
            other => other?,
        };
        Ok(entries.map(|entries| {
            let mut epochs = Self::default();
            entries.into_iter().for_each(|(epoch, start)| epochs.assign(epoch, start));
            epochs
        }))
    }

    pub fn write(&self, dir: &Path) -> io::Result<()> {
        write_lines(&dir.join(FILE_NAME), self.lines())
    }

    pub(crate) fn checksum(&self) -> i64 {
        checksum(self.lines())
    }

    fn lines(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(epoch, start)| format!("{epoch} {start}"))
    }

    pub fn latest(&self) -> Option<LeaderEpoch> {
        self.0.last().map(|&(epoch, _)| epoch)
    }

    pub fn first_offset(&self) -> Option<Offset> {
        self.0.first().map(|&(_, start)| start)
    }

    pub fn at(&self, offset: Offset) -> Option<LeaderEpoch> {
        let started = self.0.partition_point(|&(_, start)| start <= offset);
        self.0[..started].last().map(|&(epoch, _)| epoch)
    }

    /// Returns where the last stop or switch of a mirror left the log, whose partition is now led
    /// in `current`.
    pub(crate) fn last_stop(&self, current: LeaderEpoch, log_end: Offset) -> Option<Offset> {
        let mut later = (current, log_end);
        for &earlier in self.0.iter().rev().chain([&(LeaderEpoch(0), Offset(0))]) {
            if later.0 >= earlier.0.after_switch() {
                return Some(later.1);
            }
            later = earlier;
        }
        None
    }

    /// Returns whether [`assign`](Self::assign) is needed for `offset` to lie in `epoch`.
    pub fn lacks(&self, epoch: LeaderEpoch, offset: Offset) -> bool {
        epoch.known().is_some() && self.at(offset) != Some(epoch)
    }

    /// Drops whatever the new entry contradicts.
    pub fn assign(&mut self, epoch: LeaderEpoch, start: Offset) {
        self.0.truncate(self.0.partition_point(|entry| entry.0 < epoch && entry.1 < start));
        self.0.push((epoch, start));
    }

    /// Returns where an epoch ends, or `None` for one that is newer than the latest.
    pub fn end_of(&self, epoch: LeaderEpoch, log_end: Offset) -> Option<EpochEnd> {
        if epoch.known()? == self.latest()? {
            return Some(EpochEnd { epoch, end_offset: log_end });
        }
        let (older, newer) = self.0.split_at(self.0.partition_point(|entry| entry.0 <= epoch));
        let epoch = older.last().map_or(epoch, |entry| entry.0);
        Some(EpochEnd { epoch, end_offset: newer.first()?.1 })
    }

    pub fn forget_from(&mut self, end: Offset) {
        self.0.retain(|&(_, start)| start < end);
    }

    pub fn forget_before(&mut self, log_start: Offset) {
        let started = self.0.partition_point(|&(_, start)| start <= log_start);
        if let Some(current) = started.checked_sub(1) {
            self.0.drain(..current);
            self.0[0].1 = log_start;
        }
    }
}
