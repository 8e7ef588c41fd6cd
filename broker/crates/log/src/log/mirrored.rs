//! What a mirror, and the end of one, mean to a log.

use std::path::PathBuf;
use std::sync::Arc;

use ferry_wire::batch::batches;
use ferry_wire::{LeaderEpoch, Offset};

use super::Log;
use crate::error::{LogError, Result};
use crate::reader::Isolation;
use crate::scanner::LONG_READS;
use crate::segment::{self, Segment};
use crate::{disk, layout};

/// What the cluster's metadata says of a log's partition.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PartitionState {
    pub leader_epoch: LeaderEpoch,
    /// A mirror holds the partition. Its leader epoch then runs ahead of its batches', and it
    /// drops only what the source has dropped.
    pub is_mirrored: bool,
}

impl Log {
    /// Every replica must be told, since a stop may have written no batch to learn of it from.
    pub fn set_partition_state(&mut self, state: PartitionState) -> Result<()> {
        // A compaction that is under way was planned by other rules.
        self.generation += u64::from(state.is_mirrored && !self.partition.is_mirrored);
        self.partition = state;
        if state.is_mirrored {
            // A log that was opened empty has no epoch, but its snapshot may have producers.
            self.producers.leader_epoch.get_or_insert(LeaderEpoch(0));
        } else if self.reset_producers_if_stopped(state.leader_epoch) && self.start >= self.end() {
            // No batch is left by which a recovery could tell that the snapshot is outdated.
            self.come_to_rest()?;
        }
        Ok(())
    }

    pub fn is_mirrored(&self) -> bool {
        self.partition.is_mirrored
    }

    /// Durably copies the batches that [`truncate_to`](Self::truncate_to) would remove to a file
    /// that nothing reads or deletes. Returns its path, unless they hold no data.
    pub fn save_from(&self, offset: Offset) -> Result<Option<PathBuf>> {
        let (mut next, end) = (offset.max(self.start), self.end());
        let (reader, folder) = (self.reader(), self.dir.join(layout::TRUNCATED));
        // A truncation that is repeated after a crash must not replace the whole with a part.
        let suffix = format!(".{}.{}{}", end + -1, self.partition.leader_epoch, layout::LOG);
        let path = layout::path(&folder, next, &suffix);
        let (mut file, mut size) = (None, 0);
        while next < end {
            let read = match reader.read(next, LONG_READS, Isolation::LogEnd, true) {
                Err(LogError::Missing { end, .. }) => {
                    next = end;
                    continue;
                }
                read => read?,
            };
            let Some(slice) = read.slice else { break };
            let bytes = slice.read()?;
            if file.is_none() && batches(&bytes).flatten().any(|batch| !batch.is_control()) {
                disk::create_dir(&folder)?;
                file = Some(disk::create(&path)?);
            }
            if let Some(file) = &file {
                disk::write_at(file, &path, size, &bytes)?;
                size += bytes.len() as u64;
            }
            next = read.next_offset;
        }
        let Some(file) = file else { return Ok(None) };
        disk::sync_data(&file, &path)?;
        disk::sync_dir(&folder)?;
        disk::sync_dir(&self.dir)?;
        Ok(Some(path))
    }

    /// A segment, and those after it that must be as old before retention may delete it.
    ///
    /// Kafka deletes whole segments, and does not tell where they end. So a copied record stays
    /// for as long as any other would that may have shared a segment with it on the source.
    pub(super) fn expiring_with(&self, index: usize) -> &[Arc<Segment>] {
        let stop = self.epochs.last_stop(self.partition.leader_epoch, self.end());
        let mut distance = 0;
        let later = self.segments[index + 1..].iter().take_while(|later| {
            let is_near = distance < segment::MAX_SIZE;
            distance += later.size();
            is_near && Some(later.base) < stop
        });
        &self.segments[index..=index + later.count()]
    }

    /// A copy is not split by age while the source keeps all of its active segment. That would
    /// free nothing, and after a handover Apache Kafka would delete the older part too soon.
    pub(super) fn rolls_by_age(&self) -> bool {
        !self.partition.is_mirrored || self.config.compact || self.start > self.active().base
    }

    /// Returns whether any producer was forgotten.
    pub(super) fn reset_producers_if_stopped(&mut self, epoch: LeaderEpoch) -> bool {
        let forgot = self.producers.reset_if_stopped(epoch);
        self.at_rest &= !forgot;
        forgot
    }
}
