//! What a node knows of its cluster, and how it reaches the other nodes.
//!
//! The parts above this crate each hold those of these handles that they use. All are cheap to clone.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod auto_topics;
mod controller_channel;
pub mod fetch_session;
mod identity;
mod metadata_cache;
mod peers;
mod settings;

pub use auto_topics::{AutoTopicCreator, MAX_NEW_PARTITIONS};
pub use controller_channel::{ControllerChannel, QuorumLeader, not_controller};
pub use identity::NodeIdentity;
pub use metadata_cache::{LoadedMetadata, MetadataCache};
pub use peers::{LocalApis, PeerSecurity, Peers, PeersConfig, unreachable};
pub use settings::Settings;
