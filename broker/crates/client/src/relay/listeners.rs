//! The relay's ports, and the life of each connection to one.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use ferry_security::{Mechanism, Settings, Verifier};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;

use super::portion::Portion;
use super::{Failure, requests};
use crate::{ClientConfig, ClientError, Connection};

pub(crate) const USER: &str = "librdkafka";

pub(super) struct Listeners {
    config: ClientConfig,
    password: String,
    /// The loopback address that stands for each broker's address.
    addresses: Mutex<HashMap<String, SocketAddr>>,
    /// Its sender is dropped with the relay, which ends every task.
    closed: watch::Receiver<()>,
}

/// The broker behind one port.
struct Upstream {
    address: String,
    /// A client asks for the broker's API versions before it gives the password. All such clients
    /// share this connection, so that a stranger cannot make the relay log in again and again.
    spare: tokio::sync::Mutex<Option<Connection>>,
}

impl Listeners {
    pub fn new(config: ClientConfig, password: String, closed: watch::Receiver<()>) -> Self {
        Self { config, password, addresses: Mutex::default(), closed }
    }

    pub fn password(&self) -> &str {
        &self.password
    }

    /// Opens a port for `broker`, unless it has one.
    pub fn address_for(self: &Arc<Self>, broker: &str) -> Result<SocketAddr, Failure> {
        let mut addresses = self.addresses.lock();
        if let Some(address) = addresses.get(broker) {
            return Ok(*address);
        }
        tokio::runtime::Handle::try_current()?;
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let upstream = Arc::new(Upstream { address: broker.into(), spare: Default::default() });
        self.spawn(self.clone().accept(TcpListener::from_std(listener)?, upstream));
        addresses.insert(broker.into(), address);
        Ok(address)
    }

    fn spawn(&self, task: impl Future<Output = Result<(), Failure>> + Send + 'static) {
        let mut closed = self.closed.clone();
        tokio::spawn(async move {
            tokio::select! {
                outcome = task => tracing::debug!(?outcome, "a relayed connection ended"),
                _ = closed.changed() => {}
            }
        });
    }

    async fn accept(
        self: Arc<Self>,
        listener: TcpListener,
        upstream: Arc<Upstream>,
    ) -> Result<(), Failure> {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => self.spawn(self.clone().serve(socket, upstream.clone())),
                Err(_) => tokio::time::sleep(self.config.retry_backoff).await,
            }
        }
    }

    async fn serve(
        self: Arc<Self>,
        mut socket: TcpStream,
        upstream: Arc<Upstream>,
    ) -> Result<(), Failure> {
        socket.set_nodelay(true)?;
        let line = format!("relay required user_{USER}=\"{}\";", self.password);
        let settings = Settings::from([("sasl.jaas.config".into(), line)]);
        let verifier = Verifier::new(Mechanism::Plain, &settings)?;

        let shared = upstream.share(&self.config).await;
        let login = requests::authenticate(&mut socket, &verifier, shared);
        timeout(self.config.connect_timeout, login).await??;

        let connection = upstream.take(&self.config).await?;
        let mut portion = Portion::default();
        loop {
            let address_for = |broker: &str| self.address_for(broker);
            requests::forward(&mut socket, &connection, &mut portion, address_for).await?;
        }
    }
}

impl Upstream {
    async fn share(&self, config: &ClientConfig) -> Result<Connection, ClientError> {
        let mut spare = self.spare.lock().await;
        let connection = self.reuse(spare.take(), config).await?;
        Ok(spare.insert(connection).clone())
    }

    /// A connection for one client alone, since its fetches would hold up any other.
    async fn take(&self, config: &ClientConfig) -> Result<Connection, ClientError> {
        let spare = self.spare.lock().await.take();
        self.reuse(spare, config).await
    }

    async fn reuse(
        &self,
        spare: Option<Connection>,
        config: &ClientConfig,
    ) -> Result<Connection, ClientError> {
        match spare.filter(|connection| !connection.is_closed()) {
            Some(connection) => Ok(connection),
            None => Connection::connect(&self.address, config).await,
        }
    }
}
