//! Runs a node for as long as its process lives, and starts it afresh when a disk calls for that.
//!
//! A log that has failed, a metadata log that cannot be written and a disk that hangs all leave state
//! in memory that nothing short of recovery can trust. So the node stops, keeps its folders' locks and
//! its metrics port, and starts again with the folders that work. Each run has threads of its own,
//! since a disk that hangs keeps those that it has caught.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferry_env::Restart;
use ferry_replica::ReplicaManager;
use ferry_storage::{Condition, Storage};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, sleep};

use crate::config::BrokerConfig;
use crate::ops::Observed;
use crate::server::{self, BrokerError, Server};

/// This many threads do disk work. More would only cost memory: they share the same disks.
const MAX_BLOCKING_THREADS: usize = 64;
const TICK: Duration = Duration::from_millis(250);
/// A run that ends soon makes the wait before the next twice as long, from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LAST_PAUSE: Duration = Duration::from_secs(30);
const SOON: Duration = Duration::from_secs(120);

/// Why a run ends.
enum RunEnd {
    Stop,
    Fatal(anyhow::Error),
    /// The node works, and can hand its partitions over first.
    Recover(String),
    Broken(String),
}

/// Runs a node until `stop` completes. Unlike a [`Broker`](crate::Broker), it comes back by itself
/// after any failure of a disk.
pub async fn serve(
    config: BrokerConfig,
    stop: impl Future<Output = ()>,
) -> Result<(), BrokerError> {
    let mut stop = pin!(stop);
    let opened = tokio::select! {
        opened = server::open(&config) => opened,
        () = &mut stop => return Ok(()),
    };
    let (storage, observed, _metrics) = opened.map_err(BrokerError)?;
    let process = Process { config, storage, observed, has_restarted_once: false.into() };
    process.run(stop).await.map_err(BrokerError)
}

struct Process {
    config: BrokerConfig,
    storage: Arc<Storage>,
    observed: Observed,
    has_restarted_once: AtomicBool,
}

/// Dropping a runtime would wait for the threads that a disk has caught.
struct Threads(Option<Runtime>);

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Process {
    async fn run(mut self, mut stop: impl Future<Output = ()> + Unpin) -> anyhow::Result<()> {
        let (mut pause, mut has_served) = (FIRST_PAUSE, false);
        loop {
            let (server, began) = (Arc::new(Server::default()), Instant::now());
            let mut builder = Builder::new_multi_thread();
            let runtime =
                builder.enable_all().max_blocking_threads(MAX_BLOCKING_THREADS).build()?;
            let (config, storage, observed) =
                (self.config.clone(), self.storage.clone(), self.observed.clone());
            let starting = runtime.spawn(server.clone().start(config, storage, observed));
            let threads = Threads(Some(runtime));
            let end = tokio::select! {
                // A broker may wait long for its quorum. What it has done by then is safe to interrupt.
                () = &mut stop => RunEnd::Stop,
                end = self.until_a_disk_is_lost(&server) => end,
                end = async {
                    match starting.await.map_err(anyhow::Error::from).flatten() {
                        Ok(()) => {
                            has_served = true;
                            self.watch(&server, began + pause).await
                        }
                        Err(error) => self.judge_failure(&server, error, has_served),
                    }
                } => end,
            };
            if let RunEnd::Recover(cause) | RunEnd::Broken(cause) = &end {
                tracing::warn!("the node stops, and starts again by itself: {cause}");
            }
            let closed = server.stop(!matches!(end, RunEnd::Broken(_))).await;
            self.observed.forget_node();
            drop(threads);
            server.keep_ports(&mut self.config);
            let wait = match end {
                RunEnd::Stop => return closed,
                RunEnd::Fatal(error) => return Err(error),
                RunEnd::Recover(_) => Duration::ZERO,
                RunEnd::Broken(_) => pause,
            };
            pause = if began.elapsed() < SOON { (pause * 2).min(LAST_PAUSE) } else { FIRST_PAUSE };
            tokio::select! {
                () = &mut stop => return Ok(()),
                () = self.until_metadata_can_be_written(wait) => {}
            }
        }
    }

    async fn until_a_disk_is_lost(&self, server: &Server) -> RunEnd {
        loop {
            sleep(TICK).await;
            let Some(replicas) = server.replicas() else { continue };
            if self.storage.metadata.is_broken() {
                return RunEnd::Broken("the disk of its metadata log has failed".into());
            }
            let log_dirs = replicas.log_dirs().iter().filter(|it| it.is_in_use());
            let mut in_use = log_dirs.map(|it| &it.folder).chain([&self.storage.metadata]);
            if let Some(hung) = in_use.find(|folder| folder.condition() == Condition::Hung) {
                return RunEnd::Broken(format!(
                    "the folder {} does not answer",
                    hung.path.display()
                ));
            }
        }
    }

    /// Asks for no recovery before `not_before`, so that a disk that keeps failing does not keep the
    /// other folders from their work.
    async fn watch(&self, server: &Server, not_before: Instant) -> RunEnd {
        let recovery = async {
            tokio::time::sleep_until(not_before).await;
            loop {
                if let Some(cause) = server.replicas().and_then(ReplicaManager::awaits_restart) {
                    return cause;
                }
                sleep(TICK * 4).await;
            }
        };
        tokio::select! {
            cause = recovery => RunEnd::Recover(cause),
            () = server.lifetime.stopping() => {
                let cause = server.lifetime.failure().unwrap_or("it was stopped").to_owned();
                if self.may_restart(server) { RunEnd::Broken(cause) } else { RunEnd::Fatal(anyhow::anyhow!(cause)) }
            }
        }
    }

    fn may_restart(&self, server: &Server) -> bool {
        match server.lifetime.restart() {
            Restart::Never => false,
            Restart::Once => !self.has_restarted_once.swap(true, Ordering::Relaxed),
            Restart::Always => true,
        }
    }

    /// Once a node has served, its settings are right, and whatever stops a start may pass.
    fn judge_failure(&self, server: &Server, error: anyhow::Error, has_served: bool) -> RunEnd {
        let may_pass = has_served || !self.storage.metadata.is_online();
        if self.may_restart(server) || (may_pass && server.lifetime.restart() != Restart::Once) {
            return RunEnd::Broken(format!("{error:#}"));
        }
        RunEnd::Fatal(error)
    }

    async fn until_metadata_can_be_written(&self, at_least: Duration) {
        sleep(at_least).await;
        let folder = &self.storage.metadata;
        let is_ready = || folder.is_usable() && folder.takes_writes();
        if !is_ready() {
            tracing::error!(
                "the node waits for the disk of {}, which holds its metadata",
                folder.path.display()
            );
        }
        while !is_ready() {
            sleep(TICK).await;
        }
    }
}
