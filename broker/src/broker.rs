//! Starting and stopping a node.

use std::sync::Arc;

use anyhow::Context;
use ferry_wire::Offset;

use crate::api::Quotas;
use crate::config::ListenerKind;
use crate::controller::{self, ControllerHandle};
use crate::coordinators::groups::Groups;
use crate::coordinators::transactions::Transactions;
use crate::metadata::{self, MetadataCache};
use crate::network::{self, BoundListener, NetworkLimits};
use crate::node::{Lifetime, Node, blocking};
use crate::ops::{self, Observed};
use crate::quorum::QuorumHandle;
use crate::replicas::{self, Replicas};
use crate::storage::{self, Storage};
use crate::{BrokerConfig, duties, replication};

/// Why a node could not start, go on or stop cleanly. The message has the whole chain of causes.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct BrokerError(anyhow::Error);

/// Gives the configured folders a cluster id. Returns how many were not formatted before.
///
/// A new cluster starts with `scram_users`, each as `SCRAM-SHA-256=[name=a,password=b]`.
pub fn format(
    config: &BrokerConfig,
    cluster_id: &str,
    scram_users: &[String],
) -> Result<usize, BrokerError> {
    let users = scram_users.iter().map(|user| {
        let user = config.security.providers.resolve_text(user);
        let user = user.and_then(|user| Ok(ferry_security::SaltedPassword::parse_argument(&user)?));
        user.map_err(|problem| anyhow::anyhow!("--add-scram: {problem}"))
    });
    let users = users.collect::<Result<_, _>>();
    users.and_then(|users| storage::format(config, cluster_id, users)).map_err(BrokerError)
}

/// Makes sure that Apache Kafka can start on a stopped node's folders. It changes no data.
pub fn handover(config: &BrokerConfig) -> Result<(), BrokerError> {
    crate::handover::prepare(config).map_err(BrokerError)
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

    async fn try_start(mut config: BrokerConfig) -> anyhow::Result<Self> {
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
        if config.quorum.voters.is_empty() {
            let own = listeners.iter().find(|listener| listener.kind == ListenerKind::Controller);
            config.quorum.voters.extend(own.map(|own| own.advertised.as_voter(config.node_id)));
        }
        let observed = Observed::default();
        if let Some(address) = &config.metrics_listener {
            let socket = network::bind(address).await?;
            tracing::info!(metrics = %socket.local_addr()?, "serving /metrics, /health and /ready");
            running.0.spawn(ops::serve(socket, observed.clone()));
        }

        let lifetime = running.0.clone();
        let (node, storage) =
            blocking(move || assemble(config, &storage, lifetime).map(|node| (node, storage)))
                .await?;
        let (for_controllers, for_clients): (Vec<_>, Vec<_>) =
            listeners.into_iter().partition(|listener| listener.kind == ListenerKind::Controller);
        let first = for_clients.first().or(for_controllers.first());
        let bootstrap_servers = first.map(|first| first.advertised.to_string()).unwrap_or_default();

        // The quorum needs these before it can tell the broker anything.
        serve(&node, for_controllers);
        if node.config.roles.controller {
            node.spawn_vital("the controller", controller::bootstrap(node.clone()));
            node.spawn_vital("watching the brokers", duties::run(node.clone()));
            node.spawn_vital("finding dead brokers", crate::dead_brokers::watch(node.clone()));
        }
        if node.config.roles.broker {
            start_broker(&node, for_clients).await?;
        } else {
            // A controller is ready without a quorum, which may need the others to start first.
            let following = node.clone();
            node.spawn(async move { drop(follow_metadata(&following).await) });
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

    /// The advertised address of the first listener for clients, or on a node that is only a
    /// controller, of its first.
    pub fn bootstrap_servers(&self) -> &str {
        &self.bootstrap_servers
    }

    /// Returns if the node stops by itself. [`Self::shutdown`] then tells why.
    pub async fn failed(&self) {
        self.node.lifetime.ended().await;
    }

    /// Stops as dropping it does, with no handover, and returns once its folders are free.
    #[doc(hidden)]
    pub async fn abort(self) {
        self.node.lifetime.stop();
        self.node.lifetime.ended().await;
        let node = self.node.clone();
        blocking(move || {
            node.replicas.abandon();
            // The quorum's log is synced as it is written, so closing it hides nothing.
            let _ = node.quorum.close();
        })
        .await;
    }

    /// Stops serving and syncs every log, so that the next start needs no recovery.
    pub async fn shutdown(self) -> Result<(), BrokerError> {
        if self.node.config.roles.broker {
            self.node.leave().await;
        }
        self.node.quorum.retire(&self.node.config).await;
        self.node.lifetime.stop();
        self.node.lifetime.ended().await;
        let node = self.node.clone();
        let closed = blocking(move || {
            let replicas =
                node.config.roles.broker.then(|| node.replicas.close(node.broker_epoch()));
            node.quorum.close().and(replicas.unwrap_or(Ok(())))
        });
        let closed = closed.await;
        match self.node.lifetime.failure() {
            Some(cause) => Err(anyhow::anyhow!("{cause}")),
            None => closed.inspect(|()| tracing::info!("stopped")),
        }
        .map_err(BrokerError)
    }
}

/// Joins the quorum. The node holds no partition yet. Blocks.
fn assemble(
    config: BrokerConfig,
    storage: &Storage,
    lifetime: Arc<Lifetime>,
) -> anyhow::Result<Arc<Node>> {
    let quorum = QuorumHandle::start(&config, &storage.cluster_id, &lifetime)?;
    let replicas = Replicas::new(&config, storage);
    let metadata = MetadataCache::default();
    let controller =
        ControllerHandle::new(&config, quorum.clone(), metadata.subscribe(), lifetime.clone())?;
    let node = Arc::new(Node {
        cluster_id: storage.cluster_id.clone(),
        lifetime,
        metadata,
        quorum,
        controller,
        replicas,
        replication: Default::default(),
        sessions: Default::default(),
        membership: Default::default(),
        peers: Default::default(),
        network: NetworkLimits::new(&config),
        quotas: Quotas::new(&config.settings()),
        metrics: Default::default(),
        fetch_sessions: Default::default(),
        producer_ids: Default::default(),
        groups: Default::default(),
        transactions: Default::default(),
        mirrors: Default::default(),
        config,
    });
    Ok(node)
}

fn serve(node: &Arc<Node>, listeners: Vec<BoundListener>) {
    for listener in listeners {
        node.spawn_vital("a listener", listener.serve(node.clone()));
    }
}

/// Waits until the node has caught up with the quorum, opens its partitions' logs, and keeps them
/// in step from then on.
async fn follow_metadata(node: &Arc<Node>) -> anyhow::Result<()> {
    let stopped = || node.lifetime.failure().unwrap_or("the node was stopped").to_owned();
    let (loaded, committed) = node.quorum.follow().await.with_context(stopped)?;
    let loading = node.clone();
    blocking(move || {
        if loading.config.roles.broker {
            loading.replicas.load(&loaded, loading.broker_epoch())?;
        }
        loading.metadata.begin(loaded.image);
        anyhow::Ok(())
    })
    .await?;
    node.spawn_vital("applying metadata", metadata::follow(node.clone(), committed));
    Ok(())
}

async fn start_broker(node: &Arc<Node>, listeners: Vec<BoundListener>) -> anyhow::Result<()> {
    node.register(listeners.iter().map(BoundListener::endpoint).collect()).await?;
    // Older metadata could still show this broker as a leader, of a log that a crash has cut.
    tokio::select! {
        () = node.quorum.replayed(Offset(node.broker_epoch() + 1)) => {}
        () = node.lifetime.stopping() => {}
    }
    follow_metadata(node).await?;
    start_drivers(node);
    node.unfence().await?;
    serve(node, listeners);
    Ok(())
}

fn start_drivers(node: &Arc<Node>) {
    node.groups.get_or_init(|| Groups::start(node));
    node.transactions.get_or_init(|| Transactions::start(node));
    crate::mirror::start(node);
    node.spawn_vital("writing checkpoints", replicas::write_checkpoints(node.clone()));
    replicas::start_maintenance(node);
    replication::start(node);
}
