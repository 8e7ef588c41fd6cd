//! Who this node is.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use ferry_wire::NodeId;

#[derive(Debug, Clone)]
pub struct NodeIdentity {
    pub id: NodeId,
    pub cluster_id: Arc<str>,
    broker_epoch: Arc<AtomicI64>,
}

impl NodeIdentity {
    pub fn new(id: NodeId, cluster_id: &str) -> Self {
        Self { id, cluster_id: cluster_id.into(), broker_epoch: Arc::default() }
    }

    /// Tells this run of the broker from earlier ones. It is 0 until the broker has registered.
    pub fn broker_epoch(&self) -> i64 {
        self.broker_epoch.load(Ordering::Relaxed)
    }

    pub fn registered(&self, broker_epoch: i64) {
        let before = self.broker_epoch.swap(broker_epoch, Ordering::Relaxed);
        assert_eq!(before, 0, "a broker registers once in each run");
    }
}
