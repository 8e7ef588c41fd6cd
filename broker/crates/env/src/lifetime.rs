//! The tasks of one run of a node.

use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::task::spawn;

/// Whether a new run may get past a failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Restart {
    Never,
    /// If it comes again, it is no accident.
    Once,
    Always,
}

/// The node's tasks, and the signal that ends them.
#[derive(Debug, Default)]
pub struct Lifetime {
    stop: CancellationToken,
    tasks: TaskTracker,
    failure: OnceLock<(String, Restart)>,
}

impl Lifetime {
    /// Runs a task until it ends or the node stops, which drops it at an `await`.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_boxed(task.boxed());
    }

    fn spawn_boxed(&self, task: BoxFuture<'static, ()>) {
        spawn(self.tasks.track_future(self.stop.clone().run_until_cancelled_owned(task)));
    }

    /// Like [`Self::spawn`], for a task that the node cannot do without: its panic stops the node.
    pub fn spawn_vital(
        self: &Arc<Self>,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        let (lifetime, task) = (self.clone(), task.boxed());
        self.spawn(async move {
            if std::panic::AssertUnwindSafe(task).catch_unwind().await.is_err() {
                lifetime.fail(format!("{name} crashed; this is a bug in Ferry"));
            }
        });
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Returns once the node has begun to stop.
    pub async fn stopping(&self) {
        self.stop.cancelled().await;
    }

    /// Stops the node because it cannot go on safely.
    pub fn fail(&self, cause: String) {
        self.fail_and(Restart::Never, cause);
    }

    /// Like [`Self::fail`], for a cause that a new start may get past.
    pub fn fail_and(&self, restart: Restart, cause: String) {
        tracing::error!("stopping: {cause}");
        self.failure.get_or_init(|| (cause, restart));
        self.stop();
    }

    pub fn restart(&self) -> Restart {
        self.failure.get().map_or(Restart::Never, |(_, restart)| *restart)
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(|(cause, _)| cause.as_str())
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
