//! What all connections share: their places, and the memory for their requests and replies.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_wire::{ApiError, NodeId};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::Descriptors;
use super::clients::Clients;
use super::memory::Memory;
use super::slots::Slots;
use crate::BrokerConfig;

#[derive(Debug)]
pub(crate) struct NetworkLimits {
    pub(super) max_request_bytes: usize,
    pub(super) max_idle: Duration,
    pub(super) max_login_bytes: usize,
    pub(super) login_timeout: Duration,
    pub memory: Memory,
    pub slots: Arc<Slots>,
    pub clients: Clients,
    /// Connections that were closed because they sent or read too slowly.
    pub stalled: Counter,
    request_timeout: Duration,
    max_calls: usize,
    /// By broker. `None` stands for the active controller.
    calls: Mutex<HashMap<Option<NodeId>, Arc<Semaphore>>>,
}

impl NetworkLimits {
    pub fn new(config: &BrokerConfig) -> Arc<Self> {
        let (settings, descriptors) = (config.settings(), Descriptors::of_this_process());
        let budget = settings.limit("queued.max.request.bytes").filter(|bytes| *bytes > 0);
        Arc::new(Self {
            max_request_bytes: settings.get("socket.request.max.bytes"),
            max_idle: settings
                .limit("connections.max.idle.ms")
                .map_or(Duration::MAX, Duration::from_millis),
            max_login_bytes: settings.get("sasl.server.max.receive.size"),
            login_timeout: settings.millis("connection.login.timeout.ms"),
            memory: Memory::new(budget.and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX)),
            slots: Slots::new(descriptors, config.listeners.len()),
            clients: Clients::default(),
            stalled: Counter::default(),
            request_timeout: settings.millis("request.timeout.ms"),
            max_calls: descriptors.calls,
            calls: Mutex::default(),
        })
    }

    /// Waits for leave to call a broker, or the controller, on a client's behalf. Each call takes
    /// a connection, so without this clients could use up the node's own descriptors.
    pub async fn turn_to_call(
        &self,
        broker: Option<NodeId>,
    ) -> Result<OwnedSemaphorePermit, ApiError> {
        let new = || Arc::new(Semaphore::new(self.max_calls));
        let turns = self.calls.lock().entry(broker).or_insert_with(new).clone();
        let turn = timeout(self.request_timeout, turns.acquire_owned()).await;
        turn.ok().and_then(Result::ok).ok_or_else(|| {
            let message = "Earlier calls to that node have not ended within request.timeout.ms.";
            ApiError::new(ResponseError::NetworkException, message)
        })
    }
}
