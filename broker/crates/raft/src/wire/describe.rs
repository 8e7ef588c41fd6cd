//! DescribeQuorum.

use ferry_wire::Offset;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_quorum_response::{
    self as response, Listener, Node, PartitionData, TopicData,
};
use kafka_protocol::messages::{DescribeQuorumRequest, DescribeQuorumResponse};

use super::{check_partition, only, topic};
use crate::{Description, ReplicaState, Voter, VoterSet};

/// `description` is `None` on a node that does not lead.
pub fn describe_quorum(
    request: &DescribeQuorumRequest,
    version: i16,
    description: Option<Description>,
    voters: &VoterSet,
) -> DescribeQuorumResponse {
    let asked = only(&request.topics).and_then(|topic| {
        check_partition(&topic.topic_name, only(&topic.partitions)?.partition_index)
    });
    if let Err(error) = asked {
        return DescribeQuorumResponse::default().with_error_code(error.code());
    }
    let replica = |state: &ReplicaState| replica(state, version);
    let partition = description.map_or_else(
        || PartitionData::default().with_error_code(ResponseError::NotLeaderOrFollower.code()),
        |quorum| {
            PartitionData::default()
                .with_leader_id(quorum.leader.0.into())
                .with_leader_epoch(quorum.epoch.0)
                .with_high_watermark(quorum.high_watermark.unwrap_or(Offset::NONE).0)
                .with_current_voters(quorum.voters.iter().map(replica).collect())
                .with_observers(quorum.observers.iter().map(replica).collect())
        },
    );
    let node = |voter: &Voter| {
        Node::default()
            .with_node_id(voter.key.id.0.into())
            .with_listeners(to_listeners!(voter.endpoints, Listener))
    };
    let topic = TopicData::default().with_topic_name(topic()).with_partitions(vec![partition]);
    DescribeQuorumResponse::default()
        .with_topics(vec![topic])
        .with_nodes(voters.iter().filter(|_| version >= 2).map(node).collect())
}

fn replica(state: &ReplicaState, version: i16) -> response::ReplicaState {
    response::ReplicaState::default()
        .with_replica_id(state.key.id.0.into())
        .with_replica_directory_id(if version >= 2 {
            state.key.directory
        } else {
            Default::default()
        })
        .with_log_end_offset(state.log_end.0)
        .with_last_fetch_timestamp(state.last_fetch.0)
        .with_last_caught_up_timestamp(state.last_caught_up.0)
}
