//! The admin calls that keep a source up to date after the promotion, at the same offsets.

use crate::forwarding::TopicFence;
use crate::mirror::Status;
use crate::{Offset, wire_api, wire_struct};

wire_api!(12902, StartMirrorBackRequest => StartMirrorBackResponse);
wire_api!(12903, StopMirrorBackRequest => StopMirrorBackResponse);

wire_struct! {
    /// Any broker takes it. It adds to what is mirrored back. Repeating a call is harmless.
    #[derive(Debug)]
    pub struct StartMirrorBackRequest {
        pub mirror: String,
        /// These are the names of stopped topics.
        pub topics: Vec<String>,
        /// A topic's part of it is lifted when that topic first has something to write.
        pub fence: Vec<TopicFence>,
        /// A topic that no mirror has filled goes back too if these patterns take it.
        pub later_include: String,
        pub later_exclude: String,
        /// These are the names of topics that never do.
        pub passed_over: Vec<String>,
    }

    #[derive(Debug)]
    pub struct StartMirrorBackResponse {
        pub status: Status,
    }

    /// Any broker takes it. It is over once DescribeMirrors lists none of these topics' partitions
    /// as mirrored back. Repeating a call is harmless.
    #[derive(Debug)]
    pub struct StopMirrorBackRequest {
        pub mirror: String,
        /// These are names. Without them every topic is meant.
        pub topics: Option<Vec<String>>,
    }

    #[derive(Debug)]
    pub struct StopMirrorBackResponse {
        pub status: Status,
    }

    /// One partition that is mirrored back. Only its leader knows more than its name.
    #[derive(Debug)]
    pub struct PartitionMirroredBack {
        pub topic: String,
        pub partition: i32,
        /// The source has every earlier offset.
        pub source_offset: Offset,
        /// The last stable offset here, which is as far as the source can get.
        pub destination_offset: Offset,
        pub error_message: Option<String>,
        /// The source has something else at this offset, so the partition has stopped for good.
        pub diverged_at: Offset,
    }
}

impl PartitionMirroredBack {
    pub fn unknown(topic: &str, partition: i32) -> Self {
        Self {
            topic: topic.into(),
            partition,
            source_offset: Offset::NONE,
            destination_offset: Offset::NONE,
            error_message: None,
            diverged_at: Offset::NONE,
        }
    }

    pub fn lag(&self) -> Option<i64> {
        Some((self.destination_offset.known()? - self.source_offset.known()?).max(0))
    }
}
