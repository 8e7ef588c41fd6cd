//! The traits by which a simulator takes the machine's place.

use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use ferry_wire::Timestamp;
use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;

/// Instants and sleeps need no trait, because they follow tokio's clock, which a simulator pauses.
pub trait Clock {
    fn wall(&self) -> Timestamp;
}

pub trait Scheduler {
    /// Makes a task part of the calling process, so that it freezes and dies with that process.
    fn adopt(&self, task: BoxFuture<'static, ()>) -> BoxFuture<'static, ()>;

    /// Returns how long the next piece of blocking work waits for its thread.
    fn stall(&self) -> Duration;
}

pub trait Network {
    fn connect(&self, address: &str) -> BoxFuture<'static, io::Result<ByteStream>>;

    /// Opens a port of the calling process. Dropping the receiver closes it.
    fn listen(&self, port: u16) -> mpsc::UnboundedReceiver<(ByteStream, SocketAddr)>;
}

pub trait Simulation: Clock + Scheduler + Network + Sync {}

/// The two directions of a connection.
pub struct ByteStream {
    pub input: Box<dyn AsyncRead + Send + Unpin>,
    pub output: Box<dyn AsyncWrite + Send + Unpin>,
}

impl ByteStream {
    pub fn split(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (input, output) = tokio::io::split(Box::pin(stream));
        Self { input: Box::new(input), output: Box::new(output) }
    }
}

static INSTALLED: OnceLock<&dyn Simulation> = OnceLock::new();

/// From now on, every node in this process runs in the simulation.
pub fn install(simulation: &'static dyn Simulation) {
    assert!(INSTALLED.set(simulation).is_ok(), "a process has only one simulation");
}

pub(crate) fn installed() -> Option<&'static dyn Simulation> {
    INSTALLED.get().copied()
}
