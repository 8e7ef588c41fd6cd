use std::io;
use std::path::PathBuf;

use ferry_wire::batch::BatchError;
use ferry_wire::{ApiError, Offset, ProducerEpoch, ProducerId, TopicId};
use kafka_protocol::ResponseError;

pub(crate) type Result<T, E = LogError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{path} is damaged at byte {position} ({cause})")]
    Damaged { path: PathBuf, position: u64, cause: BatchError },
    #[error(
        "this replica has lost the offsets from {start} up to {end}, and not got them back yet"
    )]
    Missing { start: Offset, end: Offset },
    #[error("{path} is unreadable ({problem}); restore it or move it away")]
    BadFile { path: PathBuf, problem: String },
    #[error("{dir} holds topic id {found}, not {expected}; move that folder away")]
    WrongTopic { dir: PathBuf, found: TopicId, expected: TopicId },
    #[error("the log in {0} has met a disk error, and takes no writes until it is recovered")]
    Failed(PathBuf),
    #[error("the partition's log is closed")]
    Closed,
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("a batch with offsets {base} to {last} cannot follow a log that ends at {end}")]
    UnexpectedOffset { base: Offset, last: Offset, end: Offset },
    #[error("offset {offset} is outside the range {start} to {end}")]
    OffsetOutOfRange { offset: Offset, start: Offset, end: Offset },
    #[error("a write of {size} bytes is more than a segment's {limit}; raise segment.bytes")]
    LargerThanSegment { size: u64, limit: u64 },
    #[error("producer {producer} sent sequence number {found} where {expected} comes next")]
    OutOfOrderSequence { producer: ProducerId, found: i32, expected: i32 },
    #[error("producer {producer} wrote with epoch {found}, but has moved on to epoch {current}")]
    StaleProducerEpoch { producer: ProducerId, found: ProducerEpoch, current: ProducerEpoch },
    #[error(
        "the marker of producer {producer} has coordinator epoch {found}, older than {current}"
    )]
    StaleCoordinatorEpoch { producer: ProducerId, found: i32, current: i32 },
    #[error("producer {0} wrote outside its open transaction; commit or abort that first")]
    TransactionOpen(ProducerId),
    #[error("the marker is for an earlier transaction of producer {0} than the one that is open")]
    LateMarker(ProducerId),
}

impl LogError {
    /// Returns whether a read failed because of the bytes that it met.
    pub(crate) fn is_damage(&self) -> bool {
        match self {
            Self::Io(error) => crate::disk::is_damage(error),
            other => matches!(other, Self::Damaged { .. }),
        }
    }
}

impl From<LogError> for ApiError {
    fn from(error: LogError) -> Self {
        let kind = match &error {
            LogError::Io(_)
            | LogError::BadFile { .. }
            | LogError::Failed(_)
            | LogError::Missing { .. }
            | LogError::Damaged { .. } => ResponseError::KafkaStorageError,
            LogError::WrongTopic { .. } => ResponseError::InconsistentTopicId,
            LogError::Closed => ResponseError::NotLeaderOrFollower,
            LogError::Batch(_) => ResponseError::CorruptMessage,
            LogError::UnexpectedOffset { .. } => ResponseError::InvalidRecord,
            LogError::OffsetOutOfRange { .. } => ResponseError::OffsetOutOfRange,
            LogError::LargerThanSegment { .. } => ResponseError::RecordListTooLarge,
            LogError::OutOfOrderSequence { .. } => ResponseError::OutOfOrderSequenceNumber,
            LogError::StaleProducerEpoch { .. } | LogError::LateMarker(_) => {
                ResponseError::InvalidProducerEpoch
            }
            LogError::StaleCoordinatorEpoch { .. } => ResponseError::TransactionCoordinatorFenced,
            LogError::TransactionOpen(_) => ResponseError::InvalidTxnState,
        };
        Self::new(kind, error.to_string())
    }
}
