//! The admin calls that keep a source up to date after the promotion, at the same offsets.

use crate::forwarding::TopicFence;
use crate::status::Status;
use crate::{wire_api, wire_struct};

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
}
