//! How a replica that has lost records gets them from the others, whichever of them leads.

use bytes::Bytes;
use ferry_log::LogOffsets;
use ferry_wire::mirror::Status;
use ferry_wire::{LeaderEpoch, NodeId, Offset, TopicId, wire_api, wire_struct};

use super::LogOutline;

wire_api!(12891, ReadReplicaRequest => ReadReplicaResponse);

wire_struct! {
    /// Asks any replica of a partition for its log's end, and for batches.
    #[derive(Debug)]
    pub struct ReadReplicaRequest {
        pub topic_id: TopicId,
        pub partition: i32,
        /// The offset to read from. It is unknown if only the log's end is wanted.
        pub offset: Offset,
        /// The replica answers only if its log has this too. With an unknown offset, it must lead
        /// in that epoch instead.
        pub must_have: OffsetAndEpoch,
    }

    /// An offset of a log, and its leader epoch there. Two logs that share one are the same up to it.
    #[derive(Debug, Copy)]
    pub struct OffsetAndEpoch {
        pub offset: Offset,
        pub epoch: LeaderEpoch,
    }

    #[derive(Debug)]
    pub struct ReadReplicaResponse {
        pub status: Status,
        pub last_epoch: LeaderEpoch,
        pub log_end: Offset,
        pub records: Bytes,
        /// The log has no other batch between the offset that was asked for and this one.
        pub next_offset: Offset,
    }
}

impl OffsetAndEpoch {
    /// Chooses the offset for a hole that ends at `end`.
    pub fn of(log: &impl LogOutline, end: Offset) -> Self {
        let offset = end.min(log.offsets().end + -1);
        Self { offset, epoch: log.epoch_at(offset).unwrap_or(LeaderEpoch::NONE) }
    }

    pub fn is_in(self, log: &impl LogOutline) -> bool {
        let epoch = log.epoch_at(self.offset).unwrap_or(LeaderEpoch::NONE);
        self.offset < log.offsets().end && epoch == self.epoch
    }
}

/// Of two logs, the one with the greater end has all that was committed in the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogEnd {
    pub last_epoch: LeaderEpoch,
    pub offset: Offset,
}

impl LogEnd {
    pub fn of(log: &impl LogOutline) -> Self {
        let LogOffsets { start, end, .. } = log.offsets();
        // A log whose records have all been deleted knows only the epoch that it would go on in.
        let last_epoch = log.epoch_at((end + -1).max(start)).unwrap_or(LeaderEpoch::NONE);
        Self { last_epoch, offset: end }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogEndVerdict {
    /// A replica that has not answered may have more.
    Wait,
    HandOverTo(NodeId),
    Lead,
}

/// Decides what a replica does that was elected for want of a whole one, and may have lost the end
/// of its log. `others` has `None` for each that has not answered. This is KIP-966's unclean
/// recovery, run by the elected replica.
pub fn judge_ends(
    own: LogEnd,
    others: &[(NodeId, Option<LogEnd>)],
    is_patient: bool,
) -> LogEndVerdict {
    if is_patient && others.iter().any(|(_, end)| end.is_none()) {
        return LogEndVerdict::Wait;
    }
    let further = others.iter().filter(|(_, end)| *end > Some(own));
    further
        .max_by_key(|(_, end)| *end)
        .map_or(LogEndVerdict::Lead, |(id, _)| LogEndVerdict::HandOverTo(*id))
}
