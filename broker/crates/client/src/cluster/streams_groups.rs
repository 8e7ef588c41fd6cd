//! Version 0 of KIP-1071's StreamsGroupDescribe, which the protocol crate lacks.

use std::collections::BTreeSet;

use ferry_wire::fields::{Field, Reader, Writer};
use ferry_wire::{WireError, wire_api, wire_struct};

wire_api!(89, StreamsGroupDescribeRequest => StreamsGroupDescribeResponse);

wire_struct! {
    pub struct StreamsGroupDescribeRequest {
        pub group_ids: Vec<String>,
        pub include_authorized_operations: bool,
    }

    pub struct StreamsGroupDescribeResponse {
        pub throttle_time_ms: i32,
        pub groups: Vec<DescribedGroup>,
    }

    pub struct DescribedGroup {
        pub error_code: i16,
        pub error_message: Option<String>,
        pub group_id: String,
        pub group_state: String,
        pub group_epoch: i32,
        pub assignment_epoch: i32,
        pub topology: Nullable<Topology>,
        pub members: Vec<Member>,
        pub authorized_operations: i32,
    }

    pub struct Topology {
        pub epoch: i32,
        pub subtopologies: Option<Vec<Subtopology>>,
    }

    pub struct Subtopology {
        pub subtopology_id: String,
        pub source_topics: Vec<String>,
        pub repartition_sink_topics: Vec<String>,
        pub state_changelog_topics: Vec<TopicInfo>,
        pub repartition_source_topics: Vec<TopicInfo>,
    }

    pub struct TopicInfo {
        pub name: String,
        pub partitions: i32,
        pub replication_factor: i16,
        pub topic_configs: Vec<KeyValue>,
    }

    pub struct KeyValue {
        pub key: String,
        pub value: String,
    }

    pub struct Member {
        pub member_id: String,
        pub member_epoch: i32,
        pub instance_id: Option<String>,
        pub rack_id: Option<String>,
        pub client_id: String,
        pub client_host: String,
        pub topology_epoch: i32,
        pub process_id: String,
        pub user_endpoint: Nullable<Endpoint>,
        pub client_tags: Vec<KeyValue>,
        pub task_offsets: Vec<TaskOffset>,
        pub task_end_offsets: Vec<TaskOffset>,
        pub assignment: Assignment,
        pub target_assignment: Assignment,
        pub is_classic: bool,
    }

    pub struct Endpoint {
        pub host: String,
        pub port: u16,
    }

    pub struct TaskOffset {
        pub subtopology_id: String,
        pub partition: i32,
        pub offset: i64,
    }

    pub struct Assignment {
        pub active_tasks: Vec<TaskIds>,
        pub standby_tasks: Vec<TaskIds>,
        pub warmup_tasks: Vec<TaskIds>,
    }

    pub struct TaskIds {
        pub subtopology_id: String,
        pub partitions: Vec<i32>,
    }
}

/// A struct that may be null: a byte in front of it says which.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Nullable<T>(Option<T>);

impl<T: Field> Field for Nullable<T> {
    fn write(&self, out: &mut Writer) {
        match &self.0 {
            Some(value) => out.put(&1i8).put(value),
            None => out.put(&-1i8),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let is_present = input.get::<i8>()? >= 0;
        is_present.then(|| input.get()).transpose().map(Self)
    }
}

impl DescribedGroup {
    /// What the application reads. `None` until the coordinator has its whole topology.
    pub fn topics(&self) -> Option<BTreeSet<String>> {
        let mut topics = BTreeSet::new();
        for part in self.topology.0.as_ref()?.subtopologies.as_ref()? {
            let internal =
                part.repartition_source_topics.iter().chain(&part.state_changelog_topics);
            topics.extend(part.source_topics.iter().chain(internal.map(|it| &it.name)).cloned());
        }
        Some(topics)
    }
}
