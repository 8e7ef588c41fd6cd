//! One run of a node: the order in which its parts start and stop.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use ferry_wire::Offset;
use tokio_util::task::AbortOnDropHandle;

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
use crate::storage::{Folder, Storage};
use crate::{BrokerConfig, duties, replication};

const TASKS_PATIENCE: Duration = Duration::from_secs(10);

/// What outlasts each run of a node: its locked folders, and the server of its metrics.
pub(crate) async fn open(
    config: &BrokerConfig,
) -> anyhow::Result<(Arc<Storage>, Observed, Option<AbortOnDropHandle<()>>)> {
    for key in &config.ignored_keys {
        tracing::warn!("{key} has no effect in Ferry");
    }
    let own = config.clone();
    let open = move || {
        let storage = Storage::open(&own)?;
        if let Err(error) = own.note_origin() {
            tracing::warn!("a handover will not know which settings are not in the file: {error}");
        }
        storage.watch(own.node_id)?;
        anyhow::Ok(Arc::new(storage))
    };
    let storage = blocking(open).await?;
    let (observed, mut metrics) = (Observed::of(&storage), None);
    if let Some(address) = &config.metrics_listener {
        let socket = network::bind(address).await?;
        tracing::info!(metrics = %socket.local_addr()?, "serving /metrics, /health and /ready");
        metrics = Some(AbortOnDropHandle::new(tokio::spawn(ops::serve(socket, observed.clone()))));
    }
    Ok((storage, observed, metrics))
}

/// One run of a node, from its recovery to its stop. It can be stopped however far it has come.
#[derive(Default)]
pub(crate) struct Run {
    pub lifetime: Arc<Lifetime>,
    node: OnceLock<(Arc<Node>, Arc<Folder>)>,
    /// In the order of the config's listeners.
    ports: OnceLock<Vec<u16>>,
    /// Set once the node serves.
    pub bootstrap_servers: OnceLock<String>,
}

impl Run {
    pub fn node(&self) -> Option<&Arc<Node>> {
        self.node.get().map(|(node, _)| node)
    }

    /// Gives each listener that left its port to the system the one that it got.
    pub fn keep_ports(&self, config: &mut BrokerConfig) {
        let ports = self.ports.get().into_iter().flatten();
        config
            .listeners
            .iter_mut()
            .zip(ports)
            .for_each(|(listener, port)| listener.bind.port = *port);
    }

    pub async fn start(
        self: Arc<Self>,
        mut config: BrokerConfig,
        storage: Arc<Storage>,
        observed: Observed,
    ) -> anyhow::Result<Arc<Node>> {
        let mut listeners = Vec::new();
        for listener in &config.listeners {
            listeners.push(BoundListener::bind(listener).await?);
        }
        self.ports.get_or_init(|| listeners.iter().map(|listener| listener.port).collect());
        if config.quorum.voters.is_empty() {
            let own = listeners.iter().find(|listener| listener.kind == ListenerKind::Controller);
            config.quorum.voters.extend(own.map(|own| own.advertised.as_voter(config.node_id)));
        }

        let (lifetime, metadata_folder) = (self.lifetime.clone(), storage.metadata.clone());
        let node = blocking(move || assemble(config, &storage, lifetime)).await?;
        self.node.get_or_init(|| (node.clone(), metadata_folder));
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
        observed.show(&node);
        let address = self.bootstrap_servers.get_or_init(|| bootstrap_servers);
        tracing::info!(node = node.id().0, cluster = node.cluster_id, address, "ready");
        Ok(node)
    }

    /// Stops serving and syncs every log. With `hand_over`, others take over its work first.
    pub async fn stop(&self, hand_over: bool) -> anyhow::Result<()> {
        if let Some(node) =
            self.node().filter(|_| hand_over && self.bootstrap_servers.get().is_some())
        {
            if node.config.roles.broker {
                node.leave().await;
            }
            node.quorum.retire(&node.config).await;
        }
        let closed = self.close(true).await;
        match self.lifetime.failure() {
            Some(cause) => Err(anyhow::anyhow!("{cause}")),
            None => closed.inspect(|()| tracing::info!("stopped")),
        }
    }

    pub async fn close(&self, sync: bool) -> anyhow::Result<()> {
        self.lifetime.stop();
        // A task that is caught by a disk cannot end.
        let _either = tokio::time::timeout(TASKS_PATIENCE, self.lifetime.ended()).await;
        let Some((node, metadata_folder)) = self.node.get().cloned() else { return Ok(()) };
        blocking(move || {
            // The quorum's log is synced as it is written, so closing it hides nothing.
            let quorum = node.quorum.clone();
            let quorum = metadata_folder.close_with(move || quorum.close());
            let replicas = replicas::close(&node, sync);
            quorum.wait().and(replicas)
        })
        .await
    }
}

/// Joins the quorum. The node holds no partition yet. Blocks.
fn assemble(
    config: BrokerConfig,
    storage: &Storage,
    lifetime: Arc<Lifetime>,
) -> anyhow::Result<Arc<Node>> {
    let quorum = QuorumHandle::start(&config, storage, &lifetime)?;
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
            loading.replicas.load(&loaded);
        }
        loading.metadata.begin(loaded.image);
    })
    .await;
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
    // While it is fenced, none of its replicas can be elected.
    tokio::select! {
        () = replicas::health::report_losses(node) => {}
        () = node.lifetime.stopping() => anyhow::bail!("{}", node.lifetime.failure().unwrap_or("it was stopped")),
    }
    let vouching = node.clone();
    blocking(move || vouching.replicas.vouch(vouching.broker_epoch())).await;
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
    node.spawn_vital("reporting replicas' health", replicas::health::keep_reporting(node.clone()));
    node.spawn_vital("repairing replicas", replicas::repair::run(node.clone()));
    node.spawn_vital("the scrubber", replicas::scrubber::run(node.clone()));
    replicas::start_maintenance(node);
    replication::start(node);
}
