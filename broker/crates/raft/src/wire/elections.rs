//! Vote, BeginQuorumEpoch and EndQuorumEpoch.

use ferry_wire::{LeaderEpoch, NodeId, Offset, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;

use super::{Identity, QuorumApi, check_code, check_partition, only, require, topic};
use crate::{Body, Endpoint, Position, ReplicaKey, Request, Response, Vote};

/// The three responses have one shape, in types of their own. `$granted` is the field that only
/// Vote's has.
macro_rules! responses {
    ($module:ident $(, $granted:ident)?) => {
        fn write_response(response: Result<Response, ResponseError>, listener: &str) -> Self::Response {
            let response = match response {
                Ok(response) => response,
                Err(error) => return Self::Response::default().with_error_code(error.code()),
            };
            let mut partition = $module::PartitionData::default();
            partition.error_code = response.error_code();
            partition.leader_id = response.leader_id();
            partition.leader_epoch = response.epoch.0;
            $(partition.$granted = response.body == Body::Vote { granted: true };)?
            let topic = $module::TopicData::default().with_topic_name(topic());
            let leader = Endpoint::find(&response.endpoints, listener).map(|leader| {
                $module::NodeEndpoint::default()
                    .with_node_id(response.leader_id())
                    .with_host(text(&leader.host))
                    .with_port(leader.port)
            });
            Self::Response::default()
                .with_topics(vec![topic.with_partitions(vec![partition])])
                .with_node_endpoints(leader.into_iter().collect())
        }

        fn read_response(response: Self::Response, listener: &str) -> Result<Response, ResponseError> {
            check_code(response.error_code)?;
            let partition = only(&only(&response.topics)?.partitions)?;
            let body = None$(.or(Some(Body::Vote { granted: partition.$granted })))?;
            let nodes = response.node_endpoints.iter().map(|it| (it.node_id, &it.host, it.port.into()));
            Ok(Response::from_wire(
                partition.leader_epoch,
                partition.leader_id,
                partition.error_code,
                body.unwrap_or(Body::Acknowledged),
            )
            .reached_at(listener, nodes))
        }
    };
}

pub fn vote_request(vote: Vote, me: &Identity) -> VoteRequest {
    let partition = vote_request::PartitionData::default()
        .with_replica_id(vote.candidate.id.0.into())
        .with_replica_directory_id(vote.candidate.directory)
        .with_voter_directory_id(vote.voter.directory)
        .with_replica_epoch(vote.epoch.0)
        .with_last_offset_epoch(vote.log_end.epoch.0)
        .with_last_offset(vote.log_end.offset.0)
        .with_pre_vote(vote.pre_vote);
    let topic = vote_request::TopicData::default().with_topic_name(topic());
    VoteRequest::default()
        .with_cluster_id(me.cluster())
        .with_voter_id(vote.voter.id.0.into())
        .with_topics(vec![topic.with_partitions(vec![partition])])
}

impl QuorumApi for VoteRequest {
    fn read(&self, me: &Identity) -> Result<Request, ResponseError> {
        me.check_cluster(self.cluster_id.as_ref())?;
        let topic = only(&self.topics)?;
        let partition = only(&topic.partitions)?;
        check_partition(&topic.topic_name, partition.partition_index)?;
        let (epoch, pre_vote) = (LeaderEpoch(partition.replica_epoch), partition.pre_vote);
        let log_end = Position {
            epoch: LeaderEpoch(partition.last_offset_epoch),
            offset: Offset(partition.last_offset),
        };
        let possible = log_end.epoch < epoch || (pre_vote && log_end.epoch == epoch);
        let known = log_end.epoch.known().is_some() && log_end.offset.known().is_some();
        require(possible && known, ResponseError::InvalidRequest)?;
        let candidate = ReplicaKey {
            id: NodeId(partition.replica_id.0),
            directory: partition.replica_directory_id,
        };
        let voter = me.addressee(self.voter_id, partition.voter_directory_id);
        Ok(Request::Vote(Vote { candidate, voter, epoch, log_end, pre_vote }))
    }

    responses!(vote_response, vote_granted);
}

pub fn begin_epoch_request(
    epoch: LeaderEpoch,
    endpoints: &[Endpoint],
    to: ReplicaKey,
    me: &Identity,
) -> BeginQuorumEpochRequest {
    let partition = begin_quorum_epoch_request::PartitionData::default()
        .with_voter_directory_id(to.directory)
        .with_leader_id(me.id.0.into())
        .with_leader_epoch(epoch.0);
    let topic = begin_quorum_epoch_request::TopicData::default().with_topic_name(topic());
    BeginQuorumEpochRequest::default()
        .with_cluster_id(me.cluster())
        .with_voter_id(to.id.0.into())
        .with_topics(vec![topic.with_partitions(vec![partition])])
        .with_leader_endpoints(to_listeners!(endpoints, begin_quorum_epoch_request::LeaderEndpoint))
}

impl QuorumApi for BeginQuorumEpochRequest {
    fn read(&self, me: &Identity) -> Result<Request, ResponseError> {
        me.check_cluster(self.cluster_id.as_ref())?;
        let topic = only(&self.topics)?;
        let partition = only(&topic.partitions)?;
        check_partition(&topic.topic_name, partition.partition_index)?;
        let (leader, epoch) = (NodeId(partition.leader_id.0), LeaderEpoch(partition.leader_epoch));
        let voter = me.addressee(self.voter_id, partition.voter_directory_id);
        Ok(Request::BeginEpoch {
            leader,
            epoch,
            endpoints: to_endpoints!(self.leader_endpoints),
            voter,
        })
    }

    responses!(begin_quorum_epoch_response);
}

pub fn end_epoch_request(
    epoch: LeaderEpoch,
    endpoints: &[Endpoint],
    successors: &[NodeId],
    me: &Identity,
) -> EndQuorumEpochRequest {
    let candidate = |id: &NodeId| {
        end_quorum_epoch_request::ReplicaInfo::default().with_candidate_id(id.0.into())
    };
    let partition = end_quorum_epoch_request::PartitionData::default()
        .with_leader_id(me.id.0.into())
        .with_leader_epoch(epoch.0)
        .with_preferred_successors(successors.iter().map(|id| id.0).collect())
        .with_preferred_candidates(successors.iter().map(candidate).collect());
    let topic = end_quorum_epoch_request::TopicData::default().with_topic_name(topic());
    EndQuorumEpochRequest::default()
        .with_cluster_id(me.cluster())
        .with_topics(vec![topic.with_partitions(vec![partition])])
        .with_leader_endpoints(to_listeners!(endpoints, end_quorum_epoch_request::LeaderEndpoint))
}

impl QuorumApi for EndQuorumEpochRequest {
    fn read(&self, me: &Identity) -> Result<Request, ResponseError> {
        me.check_cluster(self.cluster_id.as_ref())?;
        let topic = only(&self.topics)?;
        let partition = only(&topic.partitions)?;
        check_partition(&topic.topic_name, partition.partition_index)?;
        // Each version has one of the two lists.
        let candidates = partition.preferred_candidates.iter().map(|one| one.candidate_id.0);
        let successors = candidates.chain(partition.preferred_successors.iter().copied());
        Ok(Request::EndEpoch {
            leader: NodeId(partition.leader_id.0),
            epoch: LeaderEpoch(partition.leader_epoch),
            endpoints: to_endpoints!(self.leader_endpoints),
            successors: successors.map(NodeId).collect(),
        })
    }

    responses!(end_quorum_epoch_response);
}
