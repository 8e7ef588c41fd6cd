//! The KRaft quorum as a state machine. It elects and commits by majority, but has no messages
//! between voters yet, so only a quorum of one makes progress.

mod election;
mod quorum;

pub use election::{ElectionState, ElectionStateError};
pub use quorum::{LeaderChange, Quorum, Ready};
