//! What nodes say to each other, without the wrapping that [`crate::wire`] adds.

use std::time::Duration;

use bytes::Bytes;
use ferry_wire::{LeaderEpoch, NodeId, Offset};
use kafka_protocol::ResponseError;

use crate::{Endpoint, Position, ReplicaKey, Voter};

/// The quorum's name for a request that it sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RequestId(pub(crate) u64);

/// The driver's name for a request that it received. Each gets exactly one response.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplyTo(pub u64);

#[derive(Debug, Clone)]
pub enum Input {
    Tick,
    Request(ReplyTo, Request),
    /// The outcome of a request. It has no response if the request failed on its way. The quorum
    /// keeps its own time-outs.
    Response(RequestId, Option<Response>),
    /// Hands leadership over, and stands in no further election.
    Retire,
}

#[derive(Debug, Clone)]
pub enum Message {
    Request { to: NodeId, id: RequestId, request: Request },
    Response(ReplyTo, Response),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    Vote(Vote),
    BeginEpoch {
        leader: NodeId,
        epoch: LeaderEpoch,
        endpoints: Vec<Endpoint>,
        voter: ReplicaKey,
    },
    EndEpoch {
        leader: NodeId,
        epoch: LeaderEpoch,
        endpoints: Vec<Endpoint>,
        successors: Vec<NodeId>,
    },
    /// A voter tells the leader its directory id and its addresses.
    UpdateVoter {
        epoch: LeaderEpoch,
        voter: Voter,
    },
    Fetch(Fetch),
    FetchSnapshot(FetchSnapshot),
}

/// A fetch may be held, so it needs a connection on which no election waits behind it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RequestClass {
    Election,
    Fetch,
}

impl Request {
    pub fn class(&self) -> RequestClass {
        match self {
            Self::Fetch(_) | Self::FetchSnapshot(_) => RequestClass::Fetch,
            Self::Vote(_)
            | Self::BeginEpoch { .. }
            | Self::EndEpoch { .. }
            | Self::UpdateVoter { .. } => RequestClass::Election,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Vote {
    pub candidate: ReplicaKey,
    /// Whom the candidate means to ask.
    pub voter: ReplicaKey,
    pub epoch: LeaderEpoch,
    pub log_end: Position,
    /// It asks only whether a vote would be granted in the next epoch.
    pub pre_vote: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fetch {
    /// The replica that fetches. With none, the fetch acknowledges nothing.
    pub replica: Option<ReplicaKey>,
    pub epoch: LeaderEpoch,
    pub log_end: Position,
    /// The high watermark that the replica knows. It is [`Offset::NONE`] for none, and the greatest
    /// offset if the replica does not say.
    pub high_watermark: Offset,
    pub max_wait: Duration,
    pub max_bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FetchSnapshot {
    pub replica: Option<ReplicaKey>,
    pub epoch: LeaderEpoch,
    pub snapshot: Position,
    pub position: u64,
    pub max_bytes: usize,
}

/// Every response tells what its sender knows of the leader.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Response {
    pub epoch: LeaderEpoch,
    pub leader: Option<NodeId>,
    /// Where that leader is reached.
    pub endpoints: Vec<Endpoint>,
    pub body: Body,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Body {
    Refused(ResponseError),
    Acknowledged,
    Vote {
        granted: bool,
    },
    Records {
        batches: Bytes,
        log_start: Offset,
        high_watermark: Option<Offset>,
    },
    /// The logs agree up to here at most.
    Diverging(Position),
    /// The leader's log no longer reaches back far enough.
    Snapshot(Position),
    Chunk {
        snapshot: Position,
        size: u64,
        position: u64,
        bytes: Bytes,
    },
}
