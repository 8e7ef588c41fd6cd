//! Connections to the other brokers of this cluster, and to its controllers.

use std::collections::HashMap;

use ferry_client::{ClientConfig, ClientError, Connection};
use ferry_wire::{ApiError, NodeId};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::Request;
use parking_lot::Mutex;

use crate::config::{Address, ListenerKind};
use crate::node::Node;

/// Idle connections that are kept for each address.
const MAX_IDLE: usize = 8;

/// A broker answers a connection's requests one by one, so each call has a connection to itself:
/// one that waits for replication must not hold up another.
#[derive(Default)]
pub(crate) struct Peers {
    idle: Mutex<HashMap<String, Vec<Connection>>>,
}

pub(crate) fn unreachable(error: ClientError) -> ApiError {
    ApiError::new(ResponseError::NetworkException, error.to_string())
}

impl Node {
    /// A connection of its own, for a caller that keeps it busy.
    pub async fn connect(&self, address: &str) -> Result<Connection, ApiError> {
        self.connect_to(ListenerKind::Broker, address).await
    }

    async fn connect_to(&self, kind: ListenerKind, address: &str) -> Result<Connection, ApiError> {
        let failed = |cause: String| ApiError::new(ResponseError::NetworkException, cause);
        let mut config = ClientConfig::new(address).map_err(|error| failed(error.to_string()))?;
        config.security =
            self.config.security.toward(kind).map_err(|error| failed(error.to_string()))?;
        config.client_id = format!("broker-{}", self.id());
        config.request_timeout = self.config.settings().millis("request.timeout.ms");
        Connection::connect(address, &config).await.map_err(unreachable)
    }

    /// Where a broker listens for the other brokers.
    pub fn address_of(&self, broker: NodeId) -> Result<String, ApiError> {
        let (image, listener) = (self.metadata.image(), &self.config.inter_broker_listener);
        let endpoint =
            image.broker(broker).and_then(|broker| broker.endpoint(listener)).ok_or_else(|| {
                ApiError::new(
                    ResponseError::BrokerNotAvailable,
                    format!("Broker {broker} has no listener named {listener}."),
                )
            })?;
        Ok(Address { host: endpoint.host.clone(), port: endpoint.port }.to_string())
    }

    /// Like [`Self::send_to`], but does not wait out a broker that the controller has fenced.
    pub async fn send_to_broker<R: Request>(
        &self,
        broker: NodeId,
        request: &R,
    ) -> Result<R::Response, ApiError> {
        let (address, mut images) = (self.address_of(broker)?, self.metadata.subscribe());
        let fenced = images.wait_for(|image| image.broker(broker).is_none_or(|it| it.fenced));
        tokio::select! {
            response = self.send_to(ListenerKind::Broker, &address, request) => response,
            _ = fenced => Err(ApiError::new(ResponseError::NetworkException, format!("Broker {broker} is down."))),
        }
    }

    /// One attempt, at the newest version that both sides have. `NetworkException` means that the
    /// request may or may not have run.
    pub async fn send_to<R: Request>(
        &self,
        kind: ListenerKind,
        address: &str,
        request: &R,
    ) -> Result<R::Response, ApiError> {
        let pooled = self.peers.idle.lock().get_mut(address).and_then(|idle| {
            idle.retain(|connection| !connection.is_closed());
            idle.pop()
        });
        let connection = match pooled {
            Some(connection) => connection,
            None => self.connect_to(kind, address).await?,
        };
        let response = connection.send(request).await.map_err(unreachable)?;
        let mut idle = self.peers.idle.lock();
        let idle = idle.entry(address.into()).or_default();
        if idle.len() < MAX_IDLE {
            idle.push(connection);
        }
        Ok(response)
    }
}
