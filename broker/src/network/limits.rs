//! What all connections share: their places, and the memory for their requests and replies.

use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::config::keys;
use prometheus_client::metrics::counter::Counter;

use super::memory::Memory;
use super::slots::Slots;
use crate::config::BrokerConfig;
use crate::descriptors::Descriptors;

#[derive(Debug)]
pub(crate) struct NetworkLimits {
    pub(super) max_request_bytes: usize,
    pub(super) max_idle: Duration,
    pub(super) max_login_bytes: usize,
    pub(super) login_timeout: Duration,
    pub memory: Memory,
    pub slots: Arc<Slots>,

    /// Connections that were closed because they sent or read too slowly.
    pub stalled: Counter,
}

impl NetworkLimits {
    pub fn new(config: &BrokerConfig) -> Arc<Self> {
        let (settings, descriptors) = (config.settings(), Descriptors::of_this_process());
        let budget = settings.get(keys::QUEUED_MAX_REQUEST_BYTES).filter(|bytes| *bytes > 0);
        Arc::new(Self {
            max_request_bytes: settings.get(keys::SOCKET_REQUEST_MAX_BYTES),
            max_idle: settings
                .get(keys::CONNECTIONS_MAX_IDLE_MS)
                .map_or(Duration::MAX, Duration::from_millis),
            max_login_bytes: settings.get(keys::SASL_SERVER_MAX_RECEIVE_SIZE),
            login_timeout: settings.get(keys::CONNECTION_LOGIN_TIMEOUT_MS),
            memory: Memory::new(budget.and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX)),
            slots: Slots::new(descriptors, config.listeners.len()),

            stalled: Counter::default(),
        })
    }
}
