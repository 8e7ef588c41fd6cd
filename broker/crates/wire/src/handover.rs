//! The call that asks a node whether Apache Kafka could take its place.

use crate::message::coded;
use crate::mirror::Status;
use crate::{NodeId, wire_api, wire_struct};

wire_api!(12894, CheckHandoverRequest => CheckHandoverResponse);

coded! {
    unknown = -1;

    /// What Apache Kafka would do with a node's config.
    Consequence {
        /// It would not start, or could not join the cluster.
        Fails = 0 "would fail",
        /// Clients would notice, or data would be kept otherwise.
        Differs = 1 "would differ",
        /// It is worth knowing, and no obstacle.
        Note = 2 "note",
    }
}

wire_struct! {
    /// It goes to every broker. Each reads its own config file again, and changes nothing.
    #[derive(Debug)]
    pub struct CheckHandoverRequest {
        /// It names a release such as "4.1". Without one, every release that Ferry knows is judged.
        pub kafka_version: Option<String>,
    }

    #[derive(Debug)]
    pub struct CheckHandoverResponse {
        pub status: Status,
        /// It is false for a node that is embedded in a program, which has no file to judge.
        pub is_checked: bool,
        pub voters: Vec<NodeId>,
        pub findings: Vec<HandoverFinding>,
    }

    /// It holds no secret.
    #[derive(Debug, Eq)]
    pub struct HandoverFinding {
        pub consequence: Consequence,
        /// It depends on the release of Kafka, or on the Java options that it is started with.
        pub is_conditional: bool,
        /// It is about what the cluster stores, and so the same on every node.
        pub is_of_cluster: bool,
        pub message: String,
        /// These lines belong at the end of the config file.
        pub add: Vec<String>,
        /// These keys must be taken out of the config file.
        pub remove: Vec<String>,
    }
}

impl HandoverFinding {
    pub fn is_obstacle(&self) -> bool {
        self.consequence != Consequence::Note
    }
}
