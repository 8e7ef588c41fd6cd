//! Writes a promoted partition back to its source, so that every record keeps its offset. A
//! rollback does that in `migrate`, and `mirror_back` in the brokers.
//!
//! A broker assigns offsets itself. It gives the same ones if each offset is written once, in
//! order, and nobody else writes. So the source's log end is all the state that a replay has.
//!
//! | The destination has | The source gets |
//! |---|---|
//! | Records that are committed, or in no transaction | The same records, in no transaction |
//! | Aborted records | The same records in a transaction, which the next abort marker ends |
//! | A marker | A marker of the same kind |
//! | An offset that compaction or retention has emptied | An abort marker, which no consumer shows |
//!
//! It goes only as far as the last stable offset, so the only transaction that is ever open on the
//! source is one that must be aborted.

mod compare;
mod destination;
mod plan;
mod producer;
mod requests;
mod rights;
mod writer;

use ferry_client::ClientError;
use ferry_wire::Offset;
use kafka_protocol::ResponseError;

pub use self::compare::{Agreement, Logs};
pub(crate) use self::destination::READ_BYTES;
pub use self::destination::{Destination, RemoteLog, StoredBatch, Stretch};
pub use self::producer::{is_aborted_by_replay, is_of_replay};
pub use self::rights::{Rights, TRANSACTIONAL_ID, VERIFICATION};
pub use self::writer::{MAX_GAP, Replay, SETTLING_TIME};

/// A broker serves one request of a connection at a time, so replays are spread over this many.
pub const CONNECTIONS: usize = 8;

#[derive(Debug, Clone, thiserror::Error)]
pub enum ReplayError {
    #[error("the source: {0}")]
    Source(ClientError),
    #[error("the destination: {0}")]
    Destination(ClientError),
    /// It passes by itself.
    #[error("{0}")]
    Unsettled(String),
    /// The source's last stable offset is still below the cut.
    #[error(
        "a transaction from before the cut is still open on the source, and its marker will take an offset there"
    )]
    OpenTransaction(Offset),
    #[error("offset {}: {}", .0.offset, .0.what)]
    Diverged(Divergence),
}

/// From here on, the two logs can never have the same offsets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Divergence {
    pub offset: Offset,
    pub what: String,
}

impl ReplayError {
    /// Whether a replay that is resumed may get past it, with nothing changed.
    pub fn is_passing(&self) -> bool {
        use ResponseError::*;
        match self {
            Self::Source(error) | Self::Destination(error) => {
                // A request of an earlier replay has landed first, or retention has moved on.
                let is_overtaken = matches!(
                    error.kind(),
                    Some(
                        OutOfOrderSequenceNumber
                            | DuplicateSequenceNumber
                            | InvalidProducerEpoch
                            | ProducerFenced
                            | OffsetOutOfRange
                    )
                );
                error.is_retriable() || is_overtaken
            }
            Self::Unsettled(_) | Self::OpenTransaction(_) => true,
            Self::Diverged(_) => false,
        }
    }
}

fn diverged(offset: Offset, what: impl Into<String>) -> ReplayError {
    ReplayError::Diverged(Divergence { offset, what: what.into() })
}
