//! The messages of a mirror with `mode=sync`, for which its source waits.
//!
//! A *term* is one unbroken time in which the source waits for the mirror. It is named by the offset
//! in the mirror's metadata log at which it began, so a later term has a greater name, and none has
//! the name 0. All that either side knows of being synchronous holds only within one term.

use crate::message::coded;
use crate::status::Status;
use crate::{LeaderEpoch, Offset, Timestamp, TopicId, wire_api, wire_struct};

wire_api!(12809, AttachMirrorRequest => AttachMirrorResponse);
wire_api!(12810, ConfirmMirrorRequest => ConfirmMirrorResponse);
wire_api!(12899, DetachMirrorRequest => DetachMirrorResponse);

/// An empty tagged field of a Fetch request. It asks for all that the source's own in-sync replicas
/// have, which the response then gives as the high watermark.
pub const SYNC_FETCH_TAG: i32 = 12790;
/// A tagged field of a partition in the response to such a fetch: the term in which the partition
/// waits for a mirror. It is absent if the partition waits for none.
pub const SYNC_TERM_TAG: u32 = 12791;

coded! {
    unknown = 0;

    /// What has become of a term on the source. It is `Unknown` if the source has none of that name.
    Attachment {
        Attached = 1 "ATTACHED",
        /// An operator has let the source go on alone.
        Detached = 2 "DETACHED",
    }

    /// How a partition of the source stands to the mirror's copy. It is `Unknown` if the broker that
    /// was asked does not lead it.
    Confirmation {
        /// The partition does not wait for the mirror in this term.
        NotAwaited = 1 "NOT_AWAITED",
        /// It waits, but it may have acknowledged more than was confirmed.
        Behind = 2 "BEHIND",
        CaughtUp = 3 "CAUGHT_UP",
    }
}

wire_struct! {
    #[derive(Debug, Copy, Eq, PartialOrd, Ord)]
    pub struct PartitionId {
        pub topic_id: TopicId,
        pub partition: i32,
    }

    /// A mirror sends this to any broker of its source. It begins the term there, unless it has
    /// begun, and makes the partitions wait for the mirror. Repeating a call is harmless.
    #[derive(Debug)]
    pub struct AttachMirrorRequest {
        pub mirror: String,
        /// The id of the cluster that runs the mirror.
        pub cluster_id: String,
        /// Any other source refuses the call.
        pub source_cluster_id: String,
        pub term: Offset,
        pub partitions: Vec<PartitionId>,
        /// If it is not 0, the call instead ends every term up to this one.
        pub withdraws_through: Offset,
        /// The call only checks that the source would wait for this mirror.
        pub validate_only: bool,
    }

    #[derive(Debug)]
    pub struct AttachMirrorResponse {
        pub status: Status,
        /// What had become of `term` when the call arrived.
        pub attachment: Attachment,
    }

    /// A mirror tells the leaders on its source how much its in-sync replicas have.
    #[derive(Debug)]
    pub struct ConfirmMirrorRequest {
        pub cluster_id: String,
        pub term: Offset,
        pub partitions: Vec<ConfirmedLog>,
    }

    #[derive(Debug, Copy)]
    pub struct ConfirmedLog {
        pub id: PartitionId,
        pub end: Offset,
        /// The epoch of the last batch before `end`, by which the leader knows that it is its own.
        pub last_epoch: LeaderEpoch,
    }

    #[derive(Debug)]
    pub struct ConfirmMirrorResponse {
        pub status: Status,
        /// There is one for each partition of the request, in its order.
        pub partitions: Vec<ConfirmResult>,
    }

    #[derive(Debug, Copy)]
    pub struct ConfirmResult {
        pub confirmation: Confirmation,
        pub high_watermark: Offset,
    }

    /// An operator sends this to any broker of a source, which then goes on without the mirror.
    #[derive(Debug)]
    pub struct DetachMirrorRequest {
        pub mirror: String,
        /// The topics go on waiting, as they should until a failback has made them copies.
        pub only_coordinators: bool,
    }

    #[derive(Debug)]
    pub struct DetachMirrorResponse {
        pub status: Status,
        /// How many partitions waited for the mirror until this call.
        pub partition_count: i32,
    }

    /// What a source says of the synchronous mirror that it has, or last had.
    #[derive(Debug)]
    pub struct SyncMirrorListing {
        pub mirror: String,
        pub cluster_id: String,
        /// How many partitions wait for it, those of the coordinators included.
        pub partition_count: i32,
        /// It is unknown unless an operator has ended the last term.
        pub detached_at: Timestamp,
    }

    /// How a topic of a mirror stands to `mode=sync`. Of two brokers' words, the greater counts.
    #[derive(Debug, Eq, PartialOrd, Ord)]
    pub struct SyncStatus {
        /// The stop has decided the topic's transactions and stored its groups' offsets.
        pub is_concluded: bool,
        /// The topic has `mode=sync`, or had it when it was stopped.
        pub is_on: bool,
        /// Since when transactions and group commits are synchronous. It is 0 if they are not.
        pub commits_since: Timestamp,
        /// Some of the groups that the stop could not give the source's last offsets.
        pub skipped_groups: Vec<String>,
    }

    /// What a stop has done about a source that may wait for the mirror.
    #[derive(Debug)]
    pub struct Withdrawal {
        /// The source waits for the mirror no more.
        pub is_done: bool,
        /// What the source said of the term that the stop has ended.
        pub attachment: Attachment,
    }
}

impl Timestamp {
    /// Reads a tagged field, which is 0 if it was never set.
    pub fn if_set(self) -> Option<Self> {
        (self.0 > 0).then_some(self)
    }
}
