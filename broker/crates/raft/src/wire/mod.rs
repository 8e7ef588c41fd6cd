//! The quorum's messages in Kafka's protocol.

/// Turns endpoints into the listeners of a message. Each API has a type of its own for those.
macro_rules! to_listeners {
    ($endpoints:expr, $listener:ty) => {
        Vec::from_iter($endpoints.iter().map(|it| {
            <$listener>::default()
                .with_name(ferry_wire::text(&it.listener))
                .with_host(ferry_wire::text(&it.host))
                .with_port(it.port)
        }))
    };
}

macro_rules! to_endpoints {
    ($listeners:expr) => {
        Vec::from_iter($listeners.iter().map(|it| $crate::Endpoint {
            listener: it.name.to_uppercase(),
            host: it.host.to_string(),
            port: it.port,
        }))
    };
}

mod describe;
mod elections;
mod fetches;
#[cfg(test)]
mod tests;
mod update_voter;

use std::collections::BTreeMap;

use bytes::Bytes;
use ferry_wire::{LeaderEpoch, NodeId, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{BrokerId, TopicName};
use kafka_protocol::protocol::{self, StrBytes};
use uuid::Uuid;

pub use describe::describe_quorum;
pub use elections::{begin_epoch_request, end_epoch_request, vote_request};
pub use fetches::{fetch_request, fetch_snapshot_request};
pub use update_voter::{added_voter, update_voter_request};

use crate::{Body, Endpoint, ReplicaKey, Request, Response};

pub const METADATA_TOPIC_ID: TopicId = TopicId(Uuid::from_u128(1));
const METADATA_TOPIC: &str = "__cluster_metadata";

/// What messages say of their sender and its quorum.
#[derive(Debug, Clone)]
pub struct Identity {
    pub cluster_id: String,
    pub id: NodeId,
    /// The listener on which this node reaches the voters.
    pub listener: String,
}

/// One of the six APIs between the quorum's nodes. An `Err` is an error of the whole message.
/// `listener` is the one that the request has used.
pub trait QuorumApi: protocol::Request + Tagged {
    fn read(&self, me: &Identity) -> Result<Request, ResponseError>;

    fn write_response(response: Result<Response, ResponseError>, listener: &str) -> Self::Response;

    fn read_response(response: Self::Response, listener: &str) -> Result<Response, ResponseError>;
}

/// A request whose tagged fields can name a [`QuorumId`](crate::QuorumId).
pub trait Tagged {
    fn tagged_fields(&mut self) -> &mut BTreeMap<i32, Bytes>;
}

macro_rules! tagged {
    ($($request:ident),*) => {$(
        impl Tagged for kafka_protocol::messages::$request {
            fn tagged_fields(&mut self) -> &mut BTreeMap<i32, Bytes> {
                &mut self.unknown_tagged_fields
            }
        }
    )*};
}

tagged!(
    VoteRequest,
    BeginQuorumEpochRequest,
    EndQuorumEpochRequest,
    FetchRequest,
    FetchSnapshotRequest,
    UpdateRaftVoterRequest
);

impl Identity {
    fn cluster(&self) -> Option<StrBytes> {
        Some(ferry_wire::text(&self.cluster_id))
    }

    pub fn check_cluster(&self, claimed: Option<&StrBytes>) -> Result<(), ResponseError> {
        let agrees = claimed.is_none_or(|id| id.as_str() == self.cluster_id);
        require(agrees, ResponseError::InconsistentClusterId)
    }

    /// Version 0 of a request does not say whom it is for.
    fn addressee(&self, id: BrokerId, directory: Uuid) -> ReplicaKey {
        ReplicaKey { id: NodeId(id.0).known().unwrap_or(self.id), directory }
    }
}

impl Response {
    fn from_wire(epoch: i32, leader: BrokerId, error_code: i16, body: Body) -> Self {
        Self {
            epoch: LeaderEpoch(epoch),
            leader: NodeId(leader.0).known(),
            endpoints: Vec::new(),
            body: ResponseError::try_from_code(error_code).map_or(body, Body::Refused),
        }
    }

    /// Takes the leader's address from the nodes that a message lists, each with its host and port.
    fn reached_at<'a>(
        mut self,
        listener: &str,
        nodes: impl IntoIterator<Item = (BrokerId, &'a StrBytes, i32)>,
    ) -> Self {
        let leader = self.leader;
        let of_leader = nodes
            .into_iter()
            .filter(|(id, host, _)| Some(NodeId(id.0)) == leader && !host.is_empty());
        self.endpoints.extend(of_leader.filter_map(|(_, host, port)| {
            Some(Endpoint {
                listener: listener.into(),
                host: host.to_string(),
                port: port.try_into().ok()?,
            })
        }));
        self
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

fn replica(id: i32, directory: Uuid) -> Option<ReplicaKey> {
    NodeId(id).known().map(|id| ReplicaKey { id, directory })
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
