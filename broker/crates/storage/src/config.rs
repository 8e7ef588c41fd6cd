//! The part of a node's config that is about its folders.

use std::path::PathBuf;
use std::time::Duration;

use ferry_metadata::names::METADATA_TOPIC;
use ferry_wire::NodeId;

#[derive(Debug, Clone)]
pub struct StorageConfig {
    pub node_id: NodeId,
    pub cluster_id: Option<String>,
    /// This node is the quorum's only voter. Only such a node may make up a cluster id.
    pub is_sole_voter: bool,
    pub log_dirs: Vec<PathBuf>,
    pub metadata_dir: PathBuf,
    /// `log.dir.failure.timeout.ms`
    pub failure_timeout: Duration,
}

impl StorageConfig {
    pub fn metadata_log_dir(&self) -> PathBuf {
        self.metadata_dir.join(format!("{METADATA_TOPIC}-0"))
    }
}
