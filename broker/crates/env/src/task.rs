//! Starting tasks and blocking work.
#![allow(clippy::disallowed_methods, reason = "this is the one place that calls them")]

use tokio::sync::oneshot;
use tokio::task::{JoinError, JoinHandle};

use crate::simulation::installed;

pub fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    let Some(simulation) = installed() else { return tokio::spawn(task) };
    let (sender, outcome) = oneshot::channel();
    let task = Box::pin(task);
    let adopted = simulation.adopt(Box::pin(async move { _ = sender.send(task.await) }));
    tokio::spawn(async move {
        adopted.await;
        match outcome.await {
            Ok(value) => value,
            // Its process has died, and so has whoever waited for it.
            Err(_) => std::future::pending().await,
        }
    })
}

/// Runs disk work, or a long computation, off the async workers. Dropping the future does not
/// stop the work.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, outcome) = oneshot::channel();
    // The work is boxed so that the compiler makes one kind of task for all callers.
    run_blocking(Box::new(move || _ = sender.send(work()))).await;
    outcome.await.expect("the work has ended without a panic")
}

async fn run_blocking(work: Box<dyn FnOnce() + Send>) {
    let running = match installed() {
        None => tokio::task::spawn_blocking(work),
        Some(simulation) => {
            let stall = simulation.stall();
            spawn(async move {
                if !stall.is_zero() {
                    tokio::time::sleep(stall).await;
                }
                work();
            })
        }
    };
    match running.await.map_err(JoinError::try_into_panic) {
        Ok(()) => {}
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_cancelled)) => std::future::pending().await,
    }
}
