//! Who this node is.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use ferry_wire::NodeId;
use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Debug, Clone)]
pub struct NodeIdentity {
    pub id: NodeId,
    pub cluster_id: Arc<str>,
    broker_epoch: Arc<AtomicI64>,
    lease_end: Arc<Mutex<Option<Instant>>>,
}

impl NodeIdentity {
    pub fn new(id: NodeId, cluster_id: &str) -> Self {
        let (broker_epoch, lease_end) = Default::default();
        Self { id, cluster_id: cluster_id.into(), broker_epoch, lease_end }
    }

    /// Tells this run of the broker from earlier ones. It is 0 until the broker has registered.
    pub fn broker_epoch(&self) -> i64 {
        self.broker_epoch.load(Ordering::Relaxed)
    }

    /// Whether this broker is sure that it has not been fenced since its metadata was last current.
    /// Otherwise the others may have decided things without it.
    pub fn has_lease(&self) -> bool {
        self.lease_end.lock().is_some_and(|end| Instant::now() < end)
    }

    pub fn extend_lease(&self, end: Instant) {
        *self.lease_end.lock() = Some(end);
    }

    pub fn registered(&self, broker_epoch: i64) {
        let before = self.broker_epoch.swap(broker_epoch, Ordering::Relaxed);
        assert_eq!(before, 0, "a broker registers once in each run");
    }
}
