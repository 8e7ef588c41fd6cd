//! What `__mirror_state` keeps of each partition.

use ferry_wire::mirror::{FailureKind, MirrorState, OffsetRange};
use ferry_wire::{LeaderEpoch, Offset, Timestamp, TopicId, wire_struct};

wire_struct! {
    #[derive(Debug, Eq, Hash)]
    pub struct StateKey {
        pub mirror: String,
        pub topic_id: TopicId,
        pub partition: i32,
    }

    #[derive(Debug, Eq)]
    pub struct StoredState {
        /// The start of the topic that this state belongs to. A state of an earlier run counts for
        /// nothing.
        pub run: Offset,
        /// The leader epoch of the leader that wrote it. The coordinator refuses a write with a
        /// lower one.
        pub leader_epoch: LeaderEpoch,
        /// The number of writes in this run. It lets the coordinator refuse a leader that has
        /// missed one.
        pub state_epoch: i32,
        pub state: MirrorState,
        /// The state that a FAILED partition goes back to.
        pub previous: MirrorState,
        pub failure: FailureKind,
        pub error: Option<String>,
        /// The number of failures since the last good fetch.
        pub failures: i32,
        /// The topic's count of recovery requests when the partition last failed.
        pub recoveries: i32,
        /// The copy has nothing to fetch below this. It is unknown before the first alignment.
        pub origin: Offset,
        pub lost: Vec<OffsetRange>,
        /// The log holds nothing but what the source had.
        pub aligned: bool,
        /// Where the log is to be cut. It is known from the decision to truncate until the
        /// followers have done so too.
        pub truncate_to: Offset,
        /// That truncation waits for the replicas outside the ISR as well.
        pub await_all: bool,
        pub truncated: Vec<OffsetRange>,
        /// The leader epoch at which the stop began. Only its markers have a later one.
        pub stop_epoch: LeaderEpoch,
        pub cut_offset: Offset,
        pub cut_epoch: LeaderEpoch;
        /// The copy may have missed a tombstone, and no audit has cleared it since.
        0 => pub keys_in_doubt: bool,
        /// The operator allows the copy to be made anew from the first stale key that is found.
        1 => pub may_recopy: bool,
        /// The term in which the copy has become synchronous, or 0. The log then holds all that the
        /// source has acknowledged in that term, and nothing that the source served after it.
        2 => pub sync_term: Offset,
        3 => pub synchronous_since: Timestamp,
    }
}
