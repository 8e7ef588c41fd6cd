//! A thread for one fetcher and its socket, so that a reply is read, checked and written by the same
//! core, while it is still in that core's cache. The fetcher may block this thread on the disk.

use std::io;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio_util::context::TokioContext;

/// The thread ends when this is dropped.
pub(super) struct Lane {
    runtime: Handle,
    _alive: oneshot::Sender<()>,
}

impl Lane {
    pub fn open() -> io::Result<Self> {
        let (opened, handle) = std::sync::mpsc::channel();
        let (alive, dropped) = oneshot::channel();
        std::thread::Builder::new().name("mirror-fetcher".into()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = opened.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(dropped);
                }
                Err(error) => drop(opened.send(Err(error))),
            }
        })?;
        Ok(Self { runtime: handle.recv().map_err(io::Error::other)??, _alive: alive })
    }

    /// Runs a task on the thread. What the task starts, such as a connection that others share, still
    /// belongs to the node's runtime, and so neither waits for this thread nor ends with it.
    pub fn spawn<F>(self, tasks: &mut JoinSet<()>, task: impl FnOnce(Self) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let runtime = self.runtime.clone();
        tasks.spawn_on(TokioContext::new(task(self), Handle::current()), &runtime);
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
        tokio::spawn(async { std::thread::current().name().map(str::to_owned) }).await.unwrap()
    }

    #[tokio::test]
    async fn a_lane_keeps_only_what_it_adopts_and_ends_with_its_task() {
        let (mut tasks, lane) = (JoinSet::new(), Lane::open().unwrap());
        let endless = lane.runtime.spawn(std::future::pending::<()>());
        let home = thread_of_a_new_task().await;
        lane.spawn(&mut tasks, |lane| async move {
            assert_eq!(std::thread::current().name(), Some("mirror-fetcher"));
            assert_eq!(thread_of_a_new_task().await, home);
            assert_eq!(lane.adopt(thread_of_a_new_task()).await.unwrap(), "mirror-fetcher");
        });
        tasks.join_all().await;
        assert!(endless.await.unwrap_err().is_cancelled());
    }
}
