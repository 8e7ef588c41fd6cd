//! Fitting a group's committed offset to the copy.

use ferry_wire::mirror::OffsetOutcome;
use ferry_wire::{LeaderEpoch, Offset};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct SourceCommit {
    pub offset: Offset,
    pub leader_epoch: LeaderEpoch,
    pub metadata: String,
}

impl SourceCommit {
    /// Returns the commit to store for a local log that runs from `start` to `end`, led at `epoch`.
    pub fn clamp(self, start: Offset, end: Offset, epoch: LeaderEpoch) -> (Self, OffsetOutcome) {
        let offset = self.offset.min(end).max(start);
        if offset == self.offset {
            // A consumer ignores a leader whose epoch is older than the one it committed.
            let known = self.leader_epoch <= epoch;
            let leader_epoch = if known { self.leader_epoch } else { LeaderEpoch::NONE };
            return (Self { leader_epoch, ..self }, OffsetOutcome::Synced);
        }
        let outcome = if offset < self.offset {
            OffsetOutcome::ClampedToEnd
        } else {
            OffsetOutcome::ClampedToStart
        };
        (Self { offset, leader_epoch: LeaderEpoch::NONE, metadata: String::new() }, outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commit(offset: i64, epoch: i32, metadata: &str) -> SourceCommit {
        SourceCommit {
            offset: Offset(offset),
            leader_epoch: LeaderEpoch(epoch),
            metadata: metadata.into(),
        }
    }

    #[test]
    fn epoch_and_metadata_survive_only_with_their_offset() {
        let cases = [
            (commit(10, 3, "m"), commit(10, 3, "m"), OffsetOutcome::Synced),
            (commit(20, 3, "m"), commit(20, 3, "m"), OffsetOutcome::Synced),
            (commit(15, 14, "m"), commit(15, -1, "m"), OffsetOutcome::Synced),
            (commit(21, 3, "m"), commit(20, -1, ""), OffsetOutcome::ClampedToEnd),
            (commit(9, 3, "m"), commit(10, -1, ""), OffsetOutcome::ClampedToStart),
        ];
        for (source, stored, outcome) in cases {
            assert_eq!(source.clamp(Offset(10), Offset(20), LeaderEpoch(13)), (stored, outcome));
        }
    }
}
