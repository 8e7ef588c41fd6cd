//! What a mirror, and the end of one, mean to a log.

use ferry_wire::LeaderEpoch;

use super::Log;
use crate::error::Result;

/// What the cluster's metadata says of a log's partition.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PartitionState {
    pub leader_epoch: LeaderEpoch,
    /// A mirror holds the partition, so its leader epoch runs ahead of its batches'.
    pub is_mirrored: bool,
}

impl Log {
    /// Every replica must be told, since a stop may have written no batch to learn of it from.
    pub fn set_partition_state(&mut self, state: PartitionState) -> Result<()> {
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

    /// Returns whether any producer was forgotten.
    pub(super) fn reset_producers_if_stopped(&mut self, epoch: LeaderEpoch) -> bool {
        let forgot = self.producers.reset_if_stopped(epoch);
        self.at_rest &= !forgot;
        forgot
    }
}
