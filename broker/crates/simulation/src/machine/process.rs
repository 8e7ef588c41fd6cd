//! A process is a set of tasks that freeze and die together.

use std::cell::RefCell;
use std::fmt;
use std::future::poll_fn;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_util::sync::CancellationToken;

/// A machine. A node's number is also its `node.id`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host(pub u8);

impl Host {
    pub const SOURCE: Self = Self(100);
    /// The workloads run here. No fault cuts it off, so it reaches both sides of a split.
    pub const CLIENTS: Self = Self(200);

    pub fn ip(self) -> IpAddr {
        Ipv4Addr::new(127, 0, 1, self.0).into()
    }

    pub fn at(ip: IpAddr) -> Self {
        let IpAddr::V4(ip) = ip else { panic!("no machine has the address {ip}") };
        Self(ip.octets()[3])
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::SOURCE => f.write_str("source"),
            Self::CLIENTS => f.write_str("------"),
            Self(id) => write!(f, "node-{id}"),
        }
    }
}

pub struct Process {
    pub host: Host,
    /// It is a node that has finished starting, and has not begun to stop.
    pub is_serving: AtomicBool,
    is_dead: AtomicBool,
    death: CancellationToken,
    frozen_until: Mutex<Option<Instant>>,
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<Process>>> = const { RefCell::new(None) };
}

/// The process whose task is running. The simulator's own tasks have none.
pub fn current() -> Option<Arc<Process>> {
    CURRENT.with_borrow(Clone::clone)
}

pub fn current_host() -> Host {
    current().map_or(Host::CLIENTS, |process| process.host)
}

impl Process {
    /// Starts a process, which ends when `main` does.
    pub fn start<F>(host: Host, main: impl FnOnce(Arc<Self>) -> F) -> Arc<Self>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (is_serving, is_dead, death, frozen_until) = Default::default();
        let process = Arc::new(Self { host, is_serving, is_dead, death, frozen_until });
        let (main, own) = (main(process.clone()), process.clone());
        tokio::spawn(process.clone().run(Box::pin(async move {
            main.await;
            own.kill();
        })));
        process
    }

    /// From this moment, nothing that it does reaches the network or the disk.
    pub fn kill(&self) {
        self.is_serving.store(false, Ordering::Relaxed);
        self.is_dead.store(true, Ordering::Relaxed);
        self.death.cancel();
    }

    pub fn is_dead(&self) -> bool {
        self.is_dead.load(Ordering::Relaxed)
    }

    pub fn is_serving(&self) -> bool {
        self.is_serving.load(Ordering::Relaxed)
    }

    /// Its clock runs on meanwhile, as after SIGSTOP.
    pub fn freeze_for(&self, duration: Duration) {
        *self.frozen_until.lock() = Some(Instant::now() + duration);
    }

    pub(super) async fn run(self: Arc<Self>, mut task: BoxFuture<'static, ()>) {
        let mut death = pin!(self.death.cancelled());
        let mut thaw = None::<Pin<Box<Sleep>>>;
        poll_fn(|context| {
            if death.as_mut().poll(context).is_ready() {
                return Poll::Ready(());
            }
            if let Some(until) = self.frozen_until.lock().filter(|until| *until > Instant::now())
                && thaw.insert(Box::pin(sleep_until(until))).as_mut().poll(context).is_pending()
            {
                return Poll::Pending;
            }
            CURRENT.set(Some(self.clone()));
            let polled = task.as_mut().poll(context);
            CURRENT.set(None);
            polled
        })
        .await;
    }
}
