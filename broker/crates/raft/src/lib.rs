//! The KRaft quorum (KIP-595, with the pre-vote of KIP-996) as a state machine. Its voters are
//! static, or are kept in its log (KIP-853).
//!
//! A driver hands [`Quorum::step`] each [`Input`], and gets a [`Ready`], which gives up its
//! messages only once its writes are on disk. After every input, and at
//! [`Quorum::next_deadline`], the driver steps with [`Input::Tick`] until nothing is left to do.

mod election;
mod message;
mod quorum;
mod quorum_id;
mod ready;
pub mod snapshot;
mod storage;
mod voters;
pub mod wire;

pub use election::{ElectionState, ElectionStateError};
pub use message::{
    Body, Fetch, FetchSnapshot, Input, Message, ReplyTo, Request, RequestClass, RequestId,
    Response, Vote,
};
pub use quorum::{
    CommittedLogDiffers, Description, Quorum, QuorumConfig, ReplicaState, Timeouts, VoterChange,
};
pub use quorum_id::QuorumId;
pub use ready::Ready;
pub use storage::{LogView, Position, Storage};
pub use voters::{
    Endpoint, KRAFT_VERSION, KRAFT_VERSIONS, ReplicaKey, UnreadableVoters, Voter, VoterHistory,
    VoterSet,
};
