//! How a replica that has lost records gets them from the others, whichever of them leads.

use bytes::Bytes;
use ferry_wire::mirror::Status;
use ferry_wire::{LeaderEpoch, NodeId, Offset, TopicId, wire_api, wire_struct};

wire_api!(12891, ReadReplicaRequest => ReadReplicaResponse);

wire_struct! {
    /// To any replica of the partition.
    #[derive(Debug)]
    pub struct ReadReplicaRequest {
        pub topic_id: TopicId,
        pub partition: i32,
        /// Unknown if only the log's end is wanted.
        pub offset: Offset,
        /// An offset of the asker's log, at the end of what it lacks, and the leader epoch that it
        /// has there. Two logs that share one are the same up to it.
        pub witness: Offset,
        pub witness_epoch: LeaderEpoch,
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

/// Of two logs, the one with the greater end has all that was committed in the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogEnd {
    pub last_epoch: LeaderEpoch,
    pub offset: Offset,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// A replica that has not answered may have more.
    Wait,
    HandOverTo(NodeId),
    Lead,
}

/// What a replica does that was elected for want of a whole one, and may have lost the end of its
/// log. `others` has `None` for each that has not answered. This is KIP-966's unclean recovery, run
/// by the elected replica.
pub fn judge_ends(own: LogEnd, others: &[(NodeId, Option<LogEnd>)], is_patient: bool) -> Verdict {
    if is_patient && others.iter().any(|(_, end)| end.is_none()) {
        return Verdict::Wait;
    }
    let further = others.iter().filter(|(_, end)| *end > Some(own));
    further.max_by_key(|(_, end)| *end).map_or(Verdict::Lead, |(id, _)| Verdict::HandOverTo(*id))
}
