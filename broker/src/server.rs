//! One run of a node. It builds the parts in order, gives each only what it uses, and starts and
//! stops them.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use ferry_cluster::{
    AutoTopicCreator, ControllerChannel, MetadataCache, NodeIdentity, PeerSecurity, Peers,
    PeersConfig, Settings,
};
use ferry_coordinator_runtime::{GroupCoordinator, ProducerIdAllocator, TransactionCoordinator};
use ferry_env::{Lifetime, blocking};
use ferry_metadata::config::keys;
use ferry_mirror::{MirrorChannel, Mirroring, MirroringSetup};
use ferry_replica::{HealthReporter, ReplicaManager};
use ferry_storage::{Folder, Storage};
use ferry_wire::Offset;
use tokio_util::task::AbortOnDropHandle;

use crate::api::{BrokerServices, Quotas, Services};
use crate::config::{BrokerConfig, ListenerKind};
use crate::controller::ControllerHandle;
use crate::descriptors::Descriptors;
use crate::lifecycle::BrokerLifecycleManager;
use crate::metadata_publisher;
use crate::network::{self, BoundListener, ClientListeners, NetworkLimits, SocketServer};
use crate::ops::{self, Monitored, Observed};
use crate::quorum::QuorumHandle;
use crate::reconfiguration::Reconfiguration;
use crate::routing::Router;

const TASKS_PATIENCE: Duration = Duration::from_secs(10);

/// Why a node could not start, go on or stop cleanly. The message has the whole chain of causes.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct BrokerError(pub(crate) anyhow::Error);

/// Opens what outlasts each run of a node: its locked folders, and the server of its metrics.
pub(crate) async fn open(
    config: &BrokerConfig,
) -> anyhow::Result<(Arc<Storage>, Observed, Option<AbortOnDropHandle<()>>)> {
    for key in &config.ignored_keys {
        tracing::warn!("{key} has no effect in Ferry");
    }
    let own = config.clone();
    let open = move || {
        let storage = Storage::open(&own.storage)?;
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
        metrics =
            Some(AbortOnDropHandle::new(ferry_env::spawn(ops::serve(socket, observed.clone()))));
    }
    Ok((storage, observed, metrics))
}

/// One run of a node, from its recovery to its stop. It can be stopped however far it has come.
#[derive(Default)]
pub(crate) struct Server {
    pub lifetime: Arc<Lifetime>,
    parts: OnceLock<Parts>,
    /// The ports that were bound, in the order of the config's listeners.
    ports: OnceLock<Vec<u16>>,
    /// It is set once the node serves.
    pub bootstrap_servers: OnceLock<String>,
}

struct Parts {
    services: Arc<Services>,
    peers: Peers,
    lifecycle: Arc<BrokerLifecycleManager>,
    sockets: Arc<SocketServer>,
    metadata_folder: Arc<Folder>,
}

impl Server {
    pub fn replicas(&self) -> Option<&ReplicaManager> {
        Some(&self.parts.get()?.services.broker.replicas)
    }

    /// Gives each listener that left its port to the system the one that it got.
    pub fn keep_ports(&self, config: &mut BrokerConfig) {
        for (listener, port) in
            config.listeners.iter_mut().zip(self.ports.get().into_iter().flatten())
        {
            listener.bind.port = *port;
        }
    }

    pub async fn start(
        self: Arc<Self>,
        mut config: BrokerConfig,
        storage: Arc<Storage>,
        observed: Observed,
    ) -> anyhow::Result<()> {
        let mut listeners = Vec::new();
        for listener in &config.listeners {
            listeners.push(BoundListener::bind(listener).await?);
        }
        self.ports.get_or_init(|| listeners.iter().map(|listener| listener.port).collect());
        for (listener, bound) in config.listeners.iter().zip(&listeners) {
            config.quorum.note_port(&listener.name, bound.port);
        }
        let (roles, id, cluster) = (config.roles, config.node_id, storage.cluster_id.clone());
        let lifetime = self.lifetime.clone();
        let parts = blocking(move || assemble(Arc::new(config), &storage, lifetime)).await?;
        let parts = self.parts.get_or_init(|| parts);

        let (for_controllers, for_clients): (Vec<_>, Vec<_>) =
            listeners.into_iter().partition(|listener| listener.kind == ListenerKind::Controller);
        let first = for_clients.first().or(for_controllers.first());
        let bootstrap_servers = first.map(|first| first.advertised.to_string()).unwrap_or_default();
        // The quorum needs these before it can tell the broker anything.
        parts.sockets.serve(for_controllers);
        if roles.controller {
            parts.services.controller.start(&parts.services.settings);
        }
        if roles.broker {
            self.start_broker(parts, for_clients).await?;
        } else {
            // A controller is ready without a quorum, which may need the others to start first.
            let (services, lifetime) = (parts.services.clone(), self.lifetime.clone());
            self.lifetime.spawn(async move {
                let followed = follow_metadata(&services, &lifetime).await;
                if let Some(error) = followed.err().filter(|_| !lifetime.is_stopping()) {
                    lifetime.fail(format!("{error:#}"));
                }
            });
        }
        let Services { quorum, broker, metrics, .. } = &*parts.services;
        observed.show(Monitored {
            lifetime: self.lifetime.clone(),
            quorum_leader: quorum.leader(),
            replicas: broker.replicas.clone(),
            requests: metrics.clone(),
            network: parts.sockets.limits.clone(),
            mirrors: roles.broker.then(|| broker.mirroring.admin.clone()),
        });
        let address = self.bootstrap_servers.get_or_init(|| bootstrap_servers);
        tracing::info!(node = id.0, cluster, address, "ready");
        Ok(())
    }

    async fn start_broker(
        &self,
        parts: &Parts,
        listeners: Vec<BoundListener>,
    ) -> anyhow::Result<()> {
        let (lifetime, Services { quorum, controller_channel, broker, .. }) =
            (&self.lifetime, &*parts.services);
        parts.lifecycle.register(listeners.iter().map(BoundListener::endpoint).collect()).await?;
        let broker_epoch = broker.replicas.identity.broker_epoch();
        // Older metadata could still show this broker as a leader, of a log that a crash has cut.
        tokio::select! {
            () = quorum.replayed(Offset(broker_epoch + 1)) => {}
            () = lifetime.stopping() => {}
        }
        follow_metadata(&parts.services, lifetime).await?;

        let health = HealthReporter {
            replicas: broker.replicas.clone(),
            controller: controller_channel.clone(),
            committed: quorum.subscribe(),
        };
        // While it is fenced, none of its replicas can be elected.
        tokio::select! {
            () = health.report_losses() => {}
            () = lifetime.stopping() => anyhow::bail!("{}", lifetime.failure().unwrap_or("it was stopped")),
        }
        let replicas = broker.replicas.clone();
        blocking(move || replicas.vouch(broker_epoch)).await;

        broker.groups.start(lifetime);
        broker.transactions.start();
        broker.mirroring.start(lifetime);
        lifetime.spawn_vital("reporting replicas' health", health.keep_reporting());
        lifetime.spawn_vital("syncing copies", broker.replicas.write_behind.clone().trickle());
        let mirror_source = broker.mirroring.leader.clone();
        ferry_replica::start(
            lifetime,
            &broker.replicas,
            &parts.peers,
            controller_channel,
            mirror_source,
        );
        parts.lifecycle.unfence().await?;
        ClientListeners::start(parts.sockets.clone(), listeners).await;
        Ok(())
    }

    /// Stops serving and syncs every log. With `hand_over`, others take over its work first.
    pub async fn stop(&self, hand_over: bool) -> anyhow::Result<()> {
        let has_served = self.bootstrap_servers.get().is_some();
        if let Some(parts) = self.parts.get().filter(|_| hand_over && has_served) {
            let Services { config, quorum, .. } = &*parts.services;
            if config.roles.broker {
                parts.lifecycle.leave().await;
            }
            quorum.retire(config).await;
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
        let Some(Parts { services, metadata_folder, .. }) = self.parts.get() else { return Ok(()) };
        let (quorum, replicas) = (services.quorum.clone(), services.broker.replicas.clone());
        let metadata_folder = metadata_folder.clone();
        blocking(move || {
            // The quorum's log is synced as it is written, so closing it hides nothing.
            let quorum = metadata_folder.close_with(move || quorum.close());
            let replicas = replicas.close(sync);
            quorum.wait().and(replicas)
        })
        .await
    }
}

/// Joins the quorum, and builds the other parts without starting them. It blocks the thread.
fn assemble(
    config: Arc<BrokerConfig>,
    storage: &Storage,
    lifetime: Arc<Lifetime>,
) -> anyhow::Result<Parts> {
    let quorum = QuorumHandle::start(&config, storage, &lifetime)?;
    let metadata = MetadataCache::default();
    let settings = Settings::new(config.node_id, config.file.clone(), metadata.clone());
    let controller =
        ControllerHandle::new(&config, quorum.clone(), metadata.subscribe(), lifetime.clone())?;
    let peers = Peers::new(peers_config(&config), metadata.clone());
    let request_timeout = settings.get(keys::REQUEST_TIMEOUT_MS);
    let controller_channel =
        ControllerChannel::new(quorum.leader(), peers.clone(), metadata.clone(), request_timeout);
    let identity = NodeIdentity::new(config.node_id, &storage.cluster_id);
    let open_files = Descriptors::of_this_process().log_files;
    let replicas = Arc::new(ReplicaManager::new(
        identity,
        settings.clone(),
        metadata.clone(),
        storage,
        open_files,
    ));
    let lifecycle = Arc::new(BrokerLifecycleManager::new(
        quorum.clone(),
        controller_channel.clone(),
        replicas.clone(),
        lifetime.clone(),
    ));
    let services = Arc::new(Services {
        broker: assemble_broker(&config, replicas, &controller_channel, &peers, &lifetime),
        quotas: Quotas::new(&config.settings()),
        config: config.clone(),
        settings: settings.clone(),
        metadata,
        quorum,
        controller: Arc::new(controller),
        controller_channel,
        clients: Arc::default(),
        metrics: Arc::default(),
    });
    let router = Arc::new(Router { services: services.clone(), lifecycle: lifecycle.clone() });
    peers.answer_locally_with(Arc::<Router>::downgrade(&router));
    let sockets = Arc::new(SocketServer {
        limits: NetworkLimits::new(&config),
        config,
        settings,
        clients: services.clients.clone(),
        metrics: services.metrics.clone(),
        router,
        lifetime,
    });
    Ok(Parts { services, peers, lifecycle, sockets, metadata_folder: storage.metadata.clone() })
}

fn peers_config(config: &BrokerConfig) -> PeersConfig {
    let security = |kind| -> PeerSecurity {
        let security = config.security.clone();
        Box::new(move || security.toward(kind).map_err(|error| error.to_string()))
    };
    PeersConfig {
        id: config.node_id,
        inter_broker_listener: config.inter_broker_listener.clone(),
        to_brokers: security(ListenerKind::Broker),
        to_controllers: security(ListenerKind::Controller),
        request_timeout: config.settings().get(keys::REQUEST_TIMEOUT_MS),
        max_client_calls: Descriptors::of_this_process().calls,
    }
}

fn assemble_broker(
    config: &BrokerConfig,
    replicas: Arc<ReplicaManager>,
    controller: &ControllerChannel,
    peers: &Peers,
    lifetime: &Arc<Lifetime>,
) -> BrokerServices {
    let ReplicaManager { identity, settings, metadata, .. } = &*replicas;
    let auto_topics = AutoTopicCreator {
        controller: controller.clone(),
        metadata: metadata.clone(),
        settings: settings.clone(),
        is_sole_voter: config.quorum.is_alone,
    };
    let groups = GroupCoordinator::new(replicas.clone(), lifetime.clone());
    let producer_ids =
        ProducerIdAllocator::new(identity.clone(), controller.clone(), metadata.clone());
    let transactions = TransactionCoordinator::new(
        replicas.clone(),
        groups.clone(),
        peers.clone(),
        producer_ids,
        lifetime.clone(),
    );
    let security = config.security.clone();
    let mirroring = Mirroring::new(MirroringSetup {
        channel: MirrorChannel {
            identity: identity.clone(),
            metadata: metadata.clone(),
            settings: settings.clone(),
            controller: controller.clone(),
            peers: peers.clone(),
        },
        replicas: replicas.clone(),
        groups: groups.clone(),
        transactions: transactions.clone(),
        auto_topics: auto_topics.clone(),
        lifetime: lifetime.clone(),
        resolve_settings: Box::new(move |settings| security.resolve_for_mirror(settings)),
        has_authorizer: config.authorizer.is_some(),
        max_forwarded_connections: Descriptors::of_this_process().forwarded,
    });
    let fetch_sessions = Default::default();
    BrokerServices { replicas, auto_topics, groups, transactions, mirroring, fetch_sessions }
}

/// Waits until the node has caught up with the quorum, opens its partitions' logs, and keeps them
/// in step from then on.
async fn follow_metadata(services: &Services, lifetime: &Arc<Lifetime>) -> anyhow::Result<()> {
    let stopped = || lifetime.failure().unwrap_or("the node was stopped").to_owned();
    let (loaded, committed) = services.quorum.follow().await.with_context(stopped)?;
    let replicas = services.config.roles.broker.then(|| services.broker.replicas.clone());
    let loading = replicas.clone();
    let image = blocking(move || {
        loading.inspect(|replicas| replicas.load(&loaded));
        loaded.image
    });
    services.metadata.publish(Arc::new(image.await));
    let publishing = metadata_publisher::run(committed, services.metadata.clone(), replicas);
    lifetime.spawn_vital("applying metadata", publishing);
    let rules = Reconfiguration::start(services.config.clone(), services.metadata.clone()).await?;
    lifetime.spawn_vital("following dynamic configs", rules.follow());
    Ok(())
}
