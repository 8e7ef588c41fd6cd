//! The quorum's messages in Kafka's protocol.

mod describe;
mod elections;
mod fetches;
#[cfg(test)]
mod tests;

use ferry_wire::{LeaderEpoch, NodeId, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{BrokerId, TopicName};
use kafka_protocol::protocol::{self, StrBytes};
use uuid::Uuid;

pub use describe::describe_quorum;
pub use elections::{begin_epoch_request, end_epoch_request, vote_request};
pub use fetches::{fetch_request, fetch_snapshot_request};

use crate::{Body, Request, Response};

pub const METADATA_TOPIC_ID: TopicId = TopicId(Uuid::from_u128(1));
const METADATA_TOPIC: &str = "__cluster_metadata";

/// What messages say of their sender and its quorum.
#[derive(Debug, Clone)]
pub struct Identity {
    pub cluster_id: String,
    pub id: NodeId,
    /// The listener on which voters are reached.
    pub listener: String,
    pub voters: Vec<Voter>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Voter {
    pub id: NodeId,
    pub host: String,
    pub port: u16,
}

/// One of the five APIs between the quorum's nodes. An `Err` is an error of the whole message.
pub trait QuorumApi: protocol::Request {
    fn read(&self, me: &Identity) -> Result<Request, ResponseError>;

    fn write_response(response: Result<Response, ResponseError>, me: &Identity) -> Self::Response;

    fn read_response(response: Self::Response) -> Result<Response, ResponseError>;
}

impl Identity {
    pub fn voter(&self, id: NodeId) -> Option<&Voter> {
        self.voters.iter().find(|voter| voter.id == id)
    }

    fn cluster(&self) -> Option<StrBytes> {
        Some(ferry_wire::text(&self.cluster_id))
    }

    fn check_cluster(&self, claimed: Option<&StrBytes>) -> Result<(), ResponseError> {
        let agrees = claimed.is_none_or(|id| id.as_str() == self.cluster_id);
        require(agrees, ResponseError::InconsistentClusterId)
    }

    /// Catches two voters' addresses that lead to one node, which would get two votes.
    fn check_addressee(&self, voter: BrokerId) -> Result<(), ResponseError> {
        require(voter.0 < 0 || voter.0 == self.id.0, ResponseError::InvalidVoterKey)
    }
}

impl Response {
    fn from_wire(epoch: i32, leader: BrokerId, error_code: i16, body: Body) -> Self {
        Self {
            epoch: LeaderEpoch(epoch),
            leader: NodeId(leader.0).known(),
            body: ResponseError::try_from_code(error_code).map_or(body, Body::Refused),
        }
    }

    fn error_code(&self) -> i16 {
        if let Body::Refused(error) = self.body { error.code() } else { 0 }
    }

    fn leader_id(&self) -> BrokerId {
        wire_id(self.leader)
    }
}

fn wire_id(id: Option<NodeId>) -> BrokerId {
    BrokerId(id.unwrap_or(NodeId::NONE).0)
}

fn topic() -> TopicName {
    TopicName(StrBytes::from_static_str(METADATA_TOPIC))
}

fn require(condition: bool, error: ResponseError) -> Result<(), ResponseError> {
    if condition { Ok(()) } else { Err(error) }
}

fn check_code(code: i16) -> Result<(), ResponseError> {
    ResponseError::try_from_code(code).map_or(Ok(()), Err)
}

/// Every message lists one topic with one partition.
fn only<T>(list: &[T]) -> Result<&T, ResponseError> {
    if let [item] = list { Ok(item) } else { Err(ResponseError::InvalidRequest) }
}

fn check_partition(name: &TopicName, index: i32) -> Result<(), ResponseError> {
    require(name.as_str() == METADATA_TOPIC && index == 0, ResponseError::UnknownTopicOrPartition)
}
