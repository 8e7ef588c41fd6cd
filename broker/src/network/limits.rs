//! What all connections share: their number, and the memory for their requests.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::config::Layers;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

#[derive(Debug)]
pub(crate) struct NetworkLimits {
    pub(super) max_request_bytes: usize,
    pub(super) max_idle: Duration,
    pub(super) max_login_bytes: usize,
    pub(super) login_timeout: Duration,
    budget_bytes: usize,
    budget: Semaphore,
    open: Mutex<Open>,
}

#[derive(Debug, Default)]
struct Open {
    total: usize,
    by_address: HashMap<IpAddr, usize>,
}

impl NetworkLimits {
    pub fn new(settings: &Layers<'_>) -> Arc<Self> {
        let budget = settings.limit("queued.max.request.bytes").filter(|bytes| *bytes > 0);
        let budget_bytes = budget.unwrap_or(u64::MAX).min(Semaphore::MAX_PERMITS as u64) as usize;
        Arc::new(Self {
            max_request_bytes: settings.get("socket.request.max.bytes"),
            max_idle: settings
                .limit("connections.max.idle.ms")
                .map_or(Duration::MAX, Duration::from_millis),
            max_login_bytes: settings.get("sasl.server.max.receive.size"),
            login_timeout: settings.millis("connection.login.timeout.ms"),
            budget_bytes,
            budget: Semaphore::new(budget_bytes),
            open: Mutex::default(),
        })
    }

    /// Waits until a request of this size fits. One larger than the whole budget runs alone.
    pub(super) async fn reserve(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        self.budget.acquire_many(bytes.min(self.budget_bytes) as u32).await.ok()
    }

    /// The error is the key of the limit that was reached.
    pub(super) fn admit(
        self: &Arc<Self>,
        peer: IpAddr,
        settings: &Layers<'_>,
    ) -> Result<Seat, &'static str> {
        let mut open = self.open.lock();
        let from_peer = open.by_address.get(&peer).copied().unwrap_or(0);
        for (key, count) in [("max.connections", open.total), ("max.connections.per.ip", from_peer)]
        {
            if count >= settings.get(key) {
                return Err(key);
            }
        }
        open.total += 1;
        open.by_address.insert(peer, from_peer + 1);
        Ok(Seat { limits: self.clone(), peer })
    }

    pub fn open_connections(&self) -> usize {
        self.open.lock().total
    }
}

/// Counts as an open connection until dropped.
pub(super) struct Seat {
    limits: Arc<NetworkLimits>,
    peer: IpAddr,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut open = self.limits.open.lock();
        open.total -= 1;
        if let Some(count @ 2..) = open.by_address.remove(&self.peer) {
            open.by_address.insert(self.peer, count - 1);
        }
    }
}
