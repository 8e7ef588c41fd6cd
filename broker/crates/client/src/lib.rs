//! An async client for Kafka 2.1 and later.
//!
//! [`Connection`] speaks to one broker in raw messages. [`Cluster`] adds routing, retries and typed
//! calls that hide the differences between versions.

mod buffers;
mod cluster;
mod config;
mod connection;
mod error;
mod forwarding;
mod mirror;
mod properties;
mod providers;
mod relay;

pub use buffers::ReplyBuffers;
pub use cluster::{
    AbortedTransaction, ActiveProducer, Answers, BrokerMetadata, Cluster, CommittedOffset,
    ConfigChanges, ConfigEntry, ConfigResource, ConfigSource, Configs, CoordinatorKind, EmptyReply,
    EpochEnd, Fetched, GroupDescription, GroupListing, GroupMember, GroupOffsets, GroupType,
    Isolation, Metadata, NewTopic, OffsetSpec, PartitionMetadata, ScramUsers, TopicMetadata,
};
pub use config::ClientConfig;
pub use connection::Connection;
pub use error::ClientError;
pub use ferry_security::{SecurityProtocol, SettingError as ConfigError, embed_files};
pub use properties::{
    Properties, PropertiesError, escape_property_key, property_line, read_properties,
    read_properties_as_java, unescape_property,
};
pub use providers::{AllowedPaths, Providers};
