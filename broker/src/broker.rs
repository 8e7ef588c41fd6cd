//! Starting and stopping a node.

use std::sync::Arc;

use anyhow::Context;
use ferry_metadata::features;
use ferry_metadata::records::{self, BrokerFeature};
use ferry_wire::random_uuid;

use crate::BrokerConfig;
use crate::controller::ControllerHandle;
use crate::coordinators::groups::Groups;
use crate::coordinators::transactions::Transactions;
use crate::metadata::{self, MetadataCache};
use crate::network::{self, BoundListener, NetworkLimits};
use crate::node::{Lifetime, Node, blocking};
use crate::ops::{self, Observed};
use crate::quorum::MetadataLog;
use crate::replicas::{self, Replicas};
use crate::storage::{self, Storage};

/// Why a node could not start, go on or stop cleanly. The message has the whole chain of causes.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct BrokerError(anyhow::Error);

/// Gives the configured folders a cluster id. Returns how many were not formatted before.
pub fn format(config: &BrokerConfig, cluster_id: &str) -> Result<usize, BrokerError> {
    storage::format(config, cluster_id).map_err(BrokerError)
}

/// A running node. Dropping it stops it without a clean shutdown.
pub struct Broker {
    node: Arc<Node>,
    bootstrap_servers: String,
    _running: StopOnDrop,
    /// Holds the folders' locks.
    _storage: Storage,
}

struct StopOnDrop(Arc<Lifetime>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Broker {
    /// Recovers the node's data, and returns once it serves.
    pub async fn start(config: BrokerConfig) -> Result<Self, BrokerError> {
        Self::try_start(config).await.map_err(BrokerError)
    }

    async fn try_start(config: BrokerConfig) -> anyhow::Result<Self> {
        for key in &config.ignored_keys {
            tracing::warn!("{key} has no effect in Ferry");
        }
        let running = StopOnDrop(Arc::default());
        let storage = blocking({
            let config = config.clone();
            move || Storage::open(&config)
        });
        let storage = storage.await?;
        let mut listeners = Vec::new();
        for listener in &config.listeners {
            listeners.push(BoundListener::bind(listener).await?);
        }
        let observed = Observed::default();
        if let Some(address) = &config.metrics_listener {
            let socket = network::bind(address).await?;
            tracing::info!(metrics = %socket.local_addr()?, "serving /metrics, /health and /ready");
            running.0.spawn(ops::serve(socket, observed.clone()));
        }

        let lifetime = running.0.clone();
        let (node, storage) =
            blocking(move || recover(config, &storage, lifetime).map(|node| (node, storage)))
                .await?;
        register(&node, &storage, &listeners).await.context("cannot write to the metadata log")?;
        start_drivers(&node);

        let bootstrap_servers =
            listeners.first().map(|first| first.advertised.to_string()).unwrap_or_default();
        for listener in listeners {
            node.spawn_vital("a listener", listener.serve(node.clone()));
        }
        observed.get_or_init(|| node.clone());
        tracing::info!(
            node = node.id().0,
            cluster = node.cluster_id,
            address = bootstrap_servers,
            "ready"
        );
        Ok(Self { node, bootstrap_servers, _running: running, _storage: storage })
    }

    /// The advertised address of the first listener.
    pub fn bootstrap_servers(&self) -> &str {
        &self.bootstrap_servers
    }

    /// Returns if the node stops by itself. [`Self::shutdown`] then tells why.
    pub async fn failed(&self) {
        self.node.lifetime.ended().await;
    }

    /// Stops serving and syncs every log, so that the next start needs no recovery.
    pub async fn shutdown(self) -> Result<(), BrokerError> {
        self.node.lifetime.stop();
        self.node.lifetime.ended().await;
        let node = self.node.clone();
        let closed = blocking(move || {
            let broker_epoch =
                node.metadata.image().broker(node.id()).map_or(-1, |broker| broker.epoch);
            node.controller.close().and(node.replicas.close(broker_epoch))
        });
        let closed = closed.await;
        match self.node.lifetime.failure() {
            Some(cause) => Err(anyhow::anyhow!("{cause}")),
            None => closed.inspect(|()| tracing::info!("stopped")),
        }
        .map_err(BrokerError)
    }
}

/// Replays the metadata log and opens every partition's log.
fn recover(
    config: BrokerConfig,
    storage: &Storage,
    lifetime: Arc<Lifetime>,
) -> anyhow::Result<Arc<Node>> {
    let (log, loaded) = MetadataLog::open(&config)?;
    let replicas = Replicas::open(&config, storage, &loaded)?;
    let metadata = MetadataCache::new(loaded.image.clone());
    let (controller, committed) =
        ControllerHandle::new(log, loaded.image, metadata.subscribe(), lifetime.clone());
    let node = Arc::new(Node {
        cluster_id: storage.cluster_id.clone(),
        lifetime,
        metadata,
        controller,
        replicas,
        network: NetworkLimits::new(&config.settings()),
        metrics: Default::default(),
        fetch_sessions: Default::default(),
        producer_ids: Default::default(),
        groups: Default::default(),
        transactions: Default::default(),
        mirrors: Default::default(),
        config,
    });
    node.spawn_vital("applying metadata", metadata::follow(node.clone(), committed));
    Ok(node)
}

async fn register(
    node: &Node,
    storage: &Storage,
    listeners: &[BoundListener],
) -> anyhow::Result<()> {
    let feature = |feature: &features::Feature| BrokerFeature {
        name: feature.name.into(),
        min: feature.min,
        max: feature.max,
    };
    let broker = records::Broker {
        id: node.id(),
        incarnation: random_uuid(),
        endpoints: listeners.iter().map(BoundListener::endpoint).collect(),
        features: features::SUPPORTED.iter().map(feature).collect(),
        rack: node.config.settings().text("broker.rack").map(String::from),
        log_dirs: storage.log_dirs.iter().map(|dir| dir.id).collect(),
        ..Default::default()
    };
    let registered = node.controller.decide(move |controller| {
        let id = broker.id;
        controller.bootstrap();
        controller.register_broker(broker);
        controller.unfence_broker(id);
        Ok(())
    });
    Ok(registered.await?)
}

fn start_drivers(node: &Arc<Node>) {
    node.groups.get_or_init(|| Groups::start(node));
    node.transactions.get_or_init(|| Transactions::start(node));
    crate::mirror::start(node);
    node.spawn_vital("writing checkpoints", replicas::write_checkpoints(node.clone()));
    replicas::start_maintenance(node);
}
