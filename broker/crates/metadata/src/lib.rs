//! Metadata records, the cluster image they build, and the controller's decisions.
//!
//! The [`Controller`] turns a request into [`Record`]s. Once those are committed to
//! `__cluster_metadata`, [`ClusterImage::replay`] applies them, the same way live and at start-up.

pub mod config;
mod controller;
pub mod features;
mod image;
pub mod names;
pub mod records;
mod sessions;

pub use controller::{
    ConfigChange, Controller, Election, Heartbeat, HeartbeatReply, IsrChange, NewTopic, Placement,
    ReplicaAssignment, SourceTopic, Takeover,
};
pub use image::{ClusterImage, ReplayError, Topic, TopicChange};
pub use records::Record;
pub use sessions::Sessions;
