//! What every handler and driver of one running node shares.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ferry_metadata::ClusterImage;
use ferry_metadata::config::Layers;
use ferry_wire::NodeId;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::BrokerConfig;
use crate::api::{FetchSessions, ProducerIdAllocator, Quotas};
use crate::controller::ControllerHandle;
use crate::coordinators::groups::Groups;
use crate::coordinators::transactions::Transactions;
use crate::duties::SessionsOfEpoch;
use crate::membership::Membership;
use crate::metadata::MetadataCache;
use crate::mirror::Mirrors;
use crate::network::NetworkLimits;
use crate::ops::Metrics;
use crate::peers::Peers;
use crate::quorum::QuorumHandle;
use crate::replicas::Replicas;
use crate::replication::Replication;

pub(crate) struct Node {
    pub config: BrokerConfig,
    pub cluster_id: String,
    pub lifetime: Arc<Lifetime>,
    pub metadata: MetadataCache,
    pub quorum: QuorumHandle,
    pub controller: ControllerHandle,
    pub sessions: SessionsOfEpoch,
    pub membership: Membership,
    pub peers: Peers,
    pub replicas: Replicas,
    pub replication: Replication,
    pub network: Arc<NetworkLimits>,
    pub quotas: Quotas,
    pub metrics: Metrics,
    pub fetch_sessions: FetchSessions,
    pub producer_ids: ProducerIdAllocator,
    pub groups: OnceLock<Groups>,
    pub transactions: OnceLock<Transactions>,
    pub mirrors: OnceLock<Mirrors>,
}

impl Node {
    pub fn id(&self) -> NodeId {
        self.config.node_id
    }

    /// The broker configs in force, with those that were changed while running.
    pub fn settings<'a>(&'a self, image: &'a ClusterImage) -> Layers<'a> {
        Layers::of_broker(&self.config.file, image, self.id())
    }

    /// Runs a task until it ends or the node stops, which drops it at an `await`.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.lifetime.spawn(task);
    }

    /// Like [`Self::spawn`], for a task that the node cannot do without: its panic stops the node.
    pub fn spawn_vital(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.lifetime.spawn_vital(name, task);
    }

    pub fn is_stopping(&self) -> bool {
        self.lifetime.stop.is_cancelled()
    }
}

/// The node's tasks, and the signal that ends them.
#[derive(Debug, Default)]
pub(crate) struct Lifetime {
    stop: CancellationToken,
    tasks: TaskTracker,
    failure: OnceLock<String>,
    is_disk_to_blame: AtomicBool,
}

impl Lifetime {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    pub fn spawn_vital(
        self: &Arc<Self>,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        use futures::FutureExt;
        let lifetime = self.clone();
        self.spawn(async move {
            if std::panic::AssertUnwindSafe(task).catch_unwind().await.is_err() {
                lifetime.fail(format!("{name} crashed; this is a bug in Ferry"));
            }
        });
    }

    /// Returns once the node has begun to stop.
    pub async fn stopping(&self) {
        self.stop.cancelled().await;
    }

    /// Stops the node because it cannot go on safely.
    pub fn fail(&self, cause: String) {
        tracing::error!("stopping: {cause}");
        self.failure.get_or_init(|| cause);
        self.stop();
    }

    /// Like [`Self::fail`], for a cause that a new start may get past.
    pub fn fail_by_disk(&self, cause: String) {
        self.is_disk_to_blame.store(true, Ordering::Release);
        self.fail(cause);
    }

    pub fn is_disk_to_blame(&self) -> bool {
        self.is_disk_to_blame.load(Ordering::Acquire)
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    pub fn stop(&self) {
        self.stop.cancel();
        self.tasks.close();
    }

    /// Returns once the node was stopped and its tasks have ended.
    pub async fn ended(&self) {
        self.tasks.wait().await;
    }
}

/// Runs disk work, or a long computation, off the async workers. Dropping the future does not
/// stop the work.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_cancelled)) => std::future::pending().await,
    }
}
