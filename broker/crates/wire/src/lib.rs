//! Kafka's wire formats: frames, messages and record batches. No I/O happens here.

pub mod batch;
mod bounded;
pub mod clients;
mod error;
pub mod fields;
pub mod forwarding;
pub mod frame;
pub mod handover;
mod ids;
mod message;
pub mod mirror;
pub mod mirror_back;
pub mod old_markers;
pub mod security;
mod status;
pub mod synchronous;
mod time;

pub use bounded::{MAX_FIELDS_PER_MESSAGE, decode};
pub use error::{ApiError, WireError};
pub use ids::{
    LeaderEpoch, NodeId, Offset, ProducerEpoch, ProducerId, TopicId, TopicPartition, format_uuid,
    parse_uuid, random_uuid, text, topic_name,
};
pub use time::{Now, Timestamp};

/// What the macros need, so that their users need not depend on it.
#[doc(hidden)]
pub mod __macro_support {
    pub use {anyhow, bytes, kafka_protocol};
}
