//! Measures Ferry beside its peers, in one run. `docs/performance.md` gives the methods.

mod backlog;
mod contestants;
mod copy;
mod failover;
mod throttle;

use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::backlog::Backlog;

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// A zstd backlog from Kafka 2.1, with Ferry, with MirrorMaker 2 and with a bare fetch.
    Copy,
    /// How long writes pause when a leader dies, on Ferry and on Kafka 4.4.
    Failover,
    /// How closely a copy keeps to a throttle, and to a quota of the source.
    Throttle,
}

#[derive(Parser)]
#[command(bin_name = "compat-tests/benchmark")]
struct Options {
    #[arg(default_value = "copy")]
    benchmark: Benchmark,
    /// The backlog's compressed size, in millions of bytes.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    megabytes: u32,
    /// How often each contestant is measured.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each rate of the throttle benchmark is measured.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// Show the end of each server's log when it stops.
    #[arg(long)]
    logs: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if !options.logs {
        ferry_compat_tests::hide_logs();
    }
    let backlog = async || {
        eprintln!("Writing {} MB to Kafka 2.1", options.megabytes);
        Backlog::write(u64::from(options.megabytes) * 1_000_000).await
    };
    match options.benchmark {
        Benchmark::Copy => copy::run(&backlog().await?, options.rounds).await,
        Benchmark::Failover => failover::run(options.rounds).await,
        Benchmark::Throttle => {
            throttle::run(&backlog().await?, Duration::from_secs(options.seconds)).await
        }
    }
}
