//! Calls to the other brokers of this cluster, to its controllers, and to this node itself.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use ferry_client::{ClientConfig, ClientError, Connection};
use ferry_env::net::host_and_port;
use ferry_security::ClientSecurity;
use ferry_wire::frame::{decode_response, encode_request};
use ferry_wire::{ApiError, NodeId};
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::Request;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::metadata_cache::MetadataCache;

/// This many idle connections are kept for each address.
const MAX_IDLE: usize = 8;
const LENGTH_PREFIX: usize = 4;

/// Gives the settings in force. A node that is alone may lack them, and the error then says so.
pub type PeerSecurity = Box<dyn Fn() -> Result<ClientSecurity, String> + Send + Sync>;

pub struct PeersConfig {
    pub id: NodeId,
    /// The listener on which the other brokers are reached.
    pub inter_broker_listener: String,
    pub to_brokers: PeerSecurity,
    pub to_controllers: PeerSecurity,
    pub request_timeout: Duration,
    /// The most calls that may be under way to one node on behalf of clients.
    pub max_client_calls: usize,
}

/// This node's own handlers. Frames here have no length prefix.
pub trait LocalApis: Send + Sync {
    fn newest_version(&self, api_key: i16) -> Option<i16>;

    /// Answers a request of this node's own, which needs no rights.
    fn answer(self: Arc<Self>, frame: Bytes) -> BoxFuture<'static, Result<Bytes, ApiError>>;
}

/// A broker answers a connection's requests one by one, so each call has a connection to itself:
/// one that waits for replication must not hold up another.
#[derive(Clone)]
pub struct Peers(Arc<Shared>);

struct Shared {
    config: PeersConfig,
    metadata: MetadataCache,
    idle: Mutex<HashMap<String, Vec<Connection>>>,
    /// The key `None` stands for the active controller.
    client_calls: Mutex<HashMap<Option<NodeId>, Arc<Semaphore>>>,
    /// The reference is weak because the handlers hold the parts that hold this.
    local: OnceLock<Weak<dyn LocalApis>>,
}

pub fn unreachable(error: ClientError) -> ApiError {
    failed(error)
}

fn failed(cause: impl ToString) -> ApiError {
    ApiError::new(ResponseError::NetworkException, cause.to_string())
}

impl Peers {
    pub fn new(config: PeersConfig, metadata: MetadataCache) -> Self {
        let (idle, client_calls, local) = Default::default();
        Self(Arc::new(Shared { config, metadata, idle, client_calls, local }))
    }

    /// Calls to this node itself fail until this is done.
    pub fn answer_locally_with(&self, apis: Weak<dyn LocalApis>) {
        assert!(self.0.local.set(apis).is_ok(), "a node has one set of handlers");
    }

    pub fn own_id(&self) -> NodeId {
        self.0.config.id
    }

    /// Opens a connection for a caller that keeps it busy.
    pub async fn connect(&self, broker: NodeId) -> Result<Connection, ApiError> {
        self.open(&self.address_of(broker)?, &self.0.config.to_brokers).await
    }

    /// Makes one attempt, which ends early if the controller fences the broker.
    /// `NetworkException` means that the request may or may not have run.
    pub async fn send_to_broker<R: Request>(
        &self,
        broker: NodeId,
        request: &R,
    ) -> Result<R::Response, ApiError> {
        if broker == self.own_id() {
            return self.send_to_self(request).await;
        }
        let (address, mut images) = (self.address_of(broker)?, self.0.metadata.subscribe());
        let fenced = images.wait_for(|image| image.broker(broker).is_none_or(|it| it.fenced));
        tokio::select! {
            response = self.send(&address, &self.0.config.to_brokers, request) => response,
            _ = fenced => Err(failed(format!("Broker {broker} is down."))),
        }
    }

    pub(crate) async fn send_to_controller<R: Request>(
        &self,
        address: &str,
        request: &R,
    ) -> Result<R::Response, ApiError> {
        self.send(address, &self.0.config.to_controllers, request).await
    }

    pub(crate) async fn send_to_self<R: Request>(
        &self,
        request: &R,
    ) -> Result<R::Response, ApiError> {
        let apis = self.0.local.get().and_then(Weak::upgrade);
        let apis = apis.ok_or_else(|| failed("This node is starting or stopping."))?;
        let version = apis.newest_version(R::KEY).expect("a node serves what it asks of itself");
        let frame = encode_request(request, version, 0, "").map_err(failed)?;
        let answer = apis.answer(frame.slice(LENGTH_PREFIX..)).await?;
        Ok(decode_response::<R>(answer, version).map_err(failed)?.1)
    }

    /// Waits for leave to call a broker, or the controller, on a client's behalf. Each call takes
    /// a connection, so without this clients could use up the node's own descriptors.
    pub async fn permit_to_call(
        &self,
        broker: Option<NodeId>,
    ) -> Result<OwnedSemaphorePermit, ApiError> {
        let new = || Arc::new(Semaphore::new(self.0.config.max_client_calls));
        let permits = self.0.client_calls.lock().entry(broker).or_insert_with(new).clone();
        let permit = timeout(self.0.config.request_timeout, permits.acquire_owned()).await;
        permit.ok().and_then(Result::ok).ok_or_else(|| {
            failed("Earlier calls to that node have not ended within request.timeout.ms.")
        })
    }

    fn address_of(&self, broker: NodeId) -> Result<String, ApiError> {
        let (image, listener) = (self.0.metadata.image(), &self.0.config.inter_broker_listener);
        let endpoint = image.broker(broker).and_then(|broker| broker.endpoint(listener));
        let endpoint = endpoint.ok_or_else(|| {
            let message = format!("Broker {broker} has no listener named {listener}.");
            ApiError::new(ResponseError::BrokerNotAvailable, message)
        })?;
        Ok(host_and_port(&endpoint.host, endpoint.port))
    }

    async fn open(&self, address: &str, security: &PeerSecurity) -> Result<Connection, ApiError> {
        let mut config = ClientConfig::new(address).map_err(failed)?;
        config.security = security().map_err(failed)?;
        config.client_id = format!("broker-{}", self.own_id());
        config.request_timeout = self.0.config.request_timeout;
        Connection::connect(address, &config).await.map_err(failed)
    }

    /// Sends at the newest version that both sides have.
    async fn send<R: Request>(
        &self,
        address: &str,
        security: &PeerSecurity,
        request: &R,
    ) -> Result<R::Response, ApiError> {
        let pooled = self.0.idle.lock().get_mut(address).and_then(|idle| {
            idle.retain(|connection| !connection.is_closed());
            idle.pop()
        });
        let connection = match pooled {
            Some(connection) => connection,
            None => self.open(address, security).await?,
        };
        let response = connection.send(request).await.map_err(failed)?;
        let mut idle = self.0.idle.lock();
        let idle = idle.entry(address.into()).or_default();
        if idle.len() < MAX_IDLE {
            idle.push(connection);
        }
        Ok(response)
    }
}
