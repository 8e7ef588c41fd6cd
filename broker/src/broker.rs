//! A node inside another program, and the commands that work on a stopped node's folders.

use std::sync::Arc;

use ferry_env::Lifetime;
use ferry_storage::Storage;
use futures::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;

use crate::config::BrokerConfig;
use crate::handover::{HandoverReport, KafkaVersion};
use crate::server::{BrokerError, Server, open};

/// Makes sure that Apache Kafka can start on a stopped node's folders. It changes no data.
pub fn handover(config: &BrokerConfig) -> Result<(), BrokerError> {
    handover_to(config, None).map(drop)
}

/// Like [`handover`], for one release of Kafka or for all. The report has only notes.
pub fn handover_to(
    config: &BrokerConfig,
    version: Option<KafkaVersion>,
) -> Result<HandoverReport, BrokerError> {
    crate::handover::prepare(config, version).map_err(BrokerError)
}

/// Finds what keeps Apache Kafka from taking a node's place. It only reads, so the node may run.
pub fn check_handover(
    config: &BrokerConfig,
    version: Option<KafkaVersion>,
) -> Result<HandoverReport, BrokerError> {
    crate::handover::check(config, version).map_err(BrokerError)
}

/// A running node. Dropping it stops it without a clean shutdown.
///
/// It repairs damage, and takes a full folder out of service and back. What needs a new start is
/// left to its owner; [`serve`](crate::serve) does that too.
pub struct Broker {
    server: Arc<Server>,
    _running: StopOnDrop,
    _metrics: Option<AbortOnDropHandle<()>>,
    _storage: Arc<Storage>,
}

struct StopOnDrop(Arc<Lifetime>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Broker {
    /// Recovers the node's data, and returns once it serves.
    ///
    /// The future is boxed, since an `async fn` would compile the whole node again in each caller.
    pub fn start(config: BrokerConfig) -> BoxFuture<'static, Result<Self, BrokerError>> {
        Box::pin(async move {
            let (storage, observed, metrics) = open(&config).await.map_err(BrokerError)?;
            let server = Arc::new(Server::default());
            let running = StopOnDrop(server.lifetime.clone());
            server.clone().start(config, storage.clone(), observed).await.map_err(BrokerError)?;
            Ok(Self { server, _running: running, _metrics: metrics, _storage: storage })
        })
    }

    /// The advertised address of the first listener for clients, or on a node that is only a
    /// controller, of its first.
    pub fn bootstrap_servers(&self) -> &str {
        self.server.bootstrap_servers.get().map_or("", String::as_str)
    }

    /// Returns if the node stops by itself. [`Self::shutdown`] then tells why.
    pub async fn failed(&self) {
        self.server.lifetime.ended().await;
    }

    /// Stops as dropping it does, with no handover, and returns once its folders are free.
    #[doc(hidden)]
    pub async fn abort(self) {
        let _nothing_to_fail = self.server.close(false).await;
    }

    /// Stops serving and syncs every log, so that the next start needs no recovery.
    pub fn shutdown(self) -> BoxFuture<'static, Result<(), BrokerError>> {
        Box::pin(async move {
            // The block would otherwise take only `server`, and the rest would be dropped early.
            let whole = self;
            whole.server.stop(true).await.map_err(BrokerError)
        })
    }
}
