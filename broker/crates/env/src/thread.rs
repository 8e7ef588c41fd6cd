//! Threads of their own, for work that a disk may hold up for a long time.
//!
//! A simulation has one thread, and runs all of these on it.
#![allow(clippy::disallowed_methods, reason = "this is the one place that calls them")]

use std::ops::ControlFlow;
use std::time::Duration;
use std::{io, thread};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio_util::context::TokioContext;
use tokio_util::task::AbortOnDropHandle;

use crate::simulation::installed;
use crate::task::spawn;

/// Starts work, and does not wait for it.
pub fn detach(work: impl FnOnce() + Send + 'static) {
    if installed().is_some() {
        work();
    } else {
        thread::spawn(work);
    }
}

/// Runs `work` on `count` threads at once, and waits for all of them.
pub fn side_by_side(count: usize, work: impl Fn() + Sync) {
    if installed().is_some() {
        return work();
    }
    thread::scope(|scope| (0..count).for_each(|_| drop(scope.spawn(&work))));
}

/// Runs `step` again and again, with a pause after each, until it breaks.
pub fn repeat(
    name: &str,
    pause: Duration,
    mut step: impl FnMut() -> ControlFlow<()> + Send + 'static,
) -> io::Result<()> {
    if installed().is_some() {
        spawn(async move {
            while step().is_continue() {
                tokio::time::sleep(pause).await;
            }
        });
        return Ok(());
    }
    let steps = move || {
        while step().is_continue() {
            thread::sleep(pause);
        }
    };
    thread::Builder::new().name(name.into()).spawn(steps).map(drop)
}

/// A thread for one task and its socket, so that a reply is read, checked and written by the same
/// core, while it is still in that core's cache. The task may block this thread on the disk.
///
/// The thread ends when this is dropped.
pub struct DedicatedThread {
    runtime: Handle,
    _alive: oneshot::Sender<()>,
}

impl DedicatedThread {
    pub fn start(name: &str) -> io::Result<Self> {
        let (alive, dropped) = oneshot::channel();
        if installed().is_some() {
            return Ok(Self { runtime: Handle::current(), _alive: alive });
        }
        let (opened, handle) = std::sync::mpsc::channel();
        thread::Builder::new().name(name.into()).spawn(
            move || match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = opened.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(dropped);
                }
                Err(error) => drop(opened.send(Err(error))),
            },
        )?;
        Ok(Self { runtime: handle.recv().map_err(io::Error::other)??, _alive: alive })
    }

    /// Runs a task on the thread. What the task starts, such as a connection that others share, still
    /// belongs to the node's runtime, and so neither waits for this thread nor ends with it.
    pub fn spawn<F>(self, task: impl FnOnce(Self) -> F) -> AbortOnDropHandle<()>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let runtime = self.runtime.clone();
        let task = TokioContext::new(task(self), Handle::current());
        let _on_the_thread = runtime.enter();
        AbortOnDropHandle::new(spawn(task))
    }

    /// The sockets and tasks that `work` starts belong to the thread.
    pub async fn adopt<T>(&self, work: impl Future<Output = T>) -> T {
        TokioContext::new(work, self.runtime.clone()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn thread_of_a_new_task() -> Option<String> {
        spawn(async { thread::current().name().map(str::to_owned) }).await.unwrap()
    }

    #[tokio::test]
    async fn a_dedicated_thread_keeps_only_what_it_adopts_and_ends_with_its_task() {
        let dedicated = DedicatedThread::start("dedicated").unwrap();
        let endless = dedicated.runtime.spawn(std::future::pending::<()>());
        let shared = thread_of_a_new_task().await;
        let task = dedicated.spawn(|dedicated| async move {
            assert_eq!(thread::current().name(), Some("dedicated"));
            assert_eq!(thread_of_a_new_task().await, shared);
            assert_eq!(dedicated.adopt(thread_of_a_new_task()).await.unwrap(), "dedicated");
        });
        task.await.unwrap();
        assert!(endless.await.unwrap_err().is_cancelled());
    }
}
