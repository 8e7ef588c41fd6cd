//! The simulated machines. One paused tokio runtime runs every node, and its clock jumps to the next
//! timer whenever all tasks wait.

pub mod disk;
pub mod network;
pub mod process;
mod random;

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use ferry_env::simulation::{ByteStream, Clock, Network, Scheduler, Simulation};
use ferry_wire::Timestamp;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

pub use self::random::seed;

const WALL_CLOCK_AT_START: Timestamp = Timestamp(1_700_000_000_000);

static STARTED: OnceLock<Instant> = OnceLock::new();
static WEATHER: Mutex<Weather> = Mutex::new(Weather { long_delay: 0.0, stall: 0.0 });

#[derive(Debug, Clone, Copy, Default)]
pub struct Weather {
    /// The chance that a write takes seconds to cross the network.
    pub long_delay: f64,
    /// The chance that a piece of blocking work waits long for its thread.
    pub stall: f64,
}

pub fn set_weather(weather: Weather) {
    *WEATHER.lock() = weather;
}

/// The nodes keep their folders under `root`.
pub fn install(root: &Path) {
    STARTED.get_or_init(Instant::now);
    ferry_env::simulation::install(&Machines);
    disk::install(root);
}

pub fn elapsed() -> Duration {
    STARTED.get().map_or(Duration::ZERO, Instant::elapsed)
}

pub fn up_to_millis(most: u64) -> Duration {
    Duration::from_millis(rand::random_range(1..=most))
}

fn latency() -> Duration {
    up_to_millis(if rand::random_bool(WEATHER.lock().long_delay) { 3000 } else { 10 })
}

struct Machines;

impl Simulation for Machines {}

impl Clock for Machines {
    fn wall(&self) -> Timestamp {
        WALL_CLOCK_AT_START + elapsed()
    }
}

impl Scheduler for Machines {
    fn adopt(&self, task: BoxFuture<'static, ()>) -> BoxFuture<'static, ()> {
        match process::current() {
            Some(process) => Box::pin(process.run(task)),
            None => task,
        }
    }

    fn stall(&self) -> Duration {
        if !rand::random_bool(WEATHER.lock().stall) {
            return Duration::ZERO;
        }
        Duration::from_millis(rand::random_range(1..40u64).pow(2))
    }
}

impl Network for Machines {
    fn connect(&self, address: &str) -> BoxFuture<'static, io::Result<ByteStream>> {
        Box::pin(network::connect(process::current(), address.parse().unwrap()))
    }

    fn listen(&self, port: u16) -> mpsc::UnboundedReceiver<(ByteStream, SocketAddr)> {
        network::listen(process::current().expect("only a process listens"), port)
    }
}
