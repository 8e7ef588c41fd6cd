//! Measures Ferry beside its peers, in one run. `docs/performance.md` gives the methods.

mod backlog;
mod brokers;
mod contestants;
mod copy;
mod cutover;
mod delay;
mod estate;
mod failover;
mod forwarded;
mod growth;
mod job;
mod load;
mod looking;
mod mirror_maker;
mod plot;
mod produce;
mod rollback;
mod score;
mod scrubber;
mod startup;
mod switch;
mod synchronous;
mod throttle;
mod verify;
mod workers;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::score::Score;

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Benchmark {
    /// A zstd backlog from Kafka 2.1, with Ferry, with MirrorMaker 2 and with a bare fetch.
    Copy,
    /// The same uncompressed, and in batches of one record.
    Batches,
    /// The same over TLS, and over long links.
    Links,
    /// From a write on the source to its read on the destination.
    Delay,
    /// The pause of a cutover.
    Cutover,
    /// Writes that are forwarded, beside direct ones.
    Forwarded,
    /// The slowest write across a switch, and the memory for the writes that it holds.
    Switch,
    /// A rollback's replay, beside a bare producer.
    Replay,
    /// A rollback's pause after `mirror_back`, beside a cutover's.
    Rollback,
    /// Writes with a synchronous mirror over a link of 10 ms, beside an asynchronous one.
    Synchronous,
    /// `migrate verify`, beside a bare fetch of both sides.
    Verify,
    /// The playbook that `init` writes, from start to end, beside MirrorMaker 2's copy.
    Job,
    /// Four workers beside one, each on a link of the same speed.
    Workers,
    /// The estimate of `rehearse`, beside the run.
    Rehearse,
    /// Kafka's producer and consumer load tools, on Ferry and on Kafka 4.4.
    Load,
    /// From a broker's start to its first served request.
    Startup,
    /// Ten times the partitions and the groups.
    Partitions,
    /// Ten times the backlog, and what the copy costs other clients.
    Backlog,
    /// Ten times the connections.
    Connections,
    /// `migrate status` and `migrate clients` on ten times the estate.
    Status,
    /// How long writes pause when a leader dies, on Ferry and on Kafka 4.4.
    Failover,
    /// How closely a copy keeps to a throttle, and to a quota of the source.
    Throttle,
    /// What the scrubber costs producers.
    Scrubber,
}

#[derive(Parser)]
#[command(bin_name = "compat-tests/benchmark")]
struct Options {
    /// Which to run [default: all]
    benchmarks: Vec<Benchmark>,
    /// A backlog's size on disk, in millions of bytes.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    megabytes: u32,
    /// The usual number of partitions, in topics of ten.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(10..))]
    partitions: u32,
    /// How often each contestant is measured.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each steady rate is measured.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// Leave out MirrorMaker 2 and Kafka 4.4, as when profiling.
    #[arg(long)]
    alone: bool,
    /// Draw the results in this SVG file.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Show the end of each server's log when it stops.
    #[arg(long)]
    logs: bool,
}

impl Options {
    fn bytes(&self) -> u64 {
        u64::from(self.megabytes) * 1_000_000
    }

    fn window(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }
}

impl Benchmark {
    async fn run(self, options: &Options) -> Result<Vec<Score>> {
        match self {
            Self::Copy => copy::compressed(options).await,
            Self::Batches => copy::other_batches(options).await,
            Self::Links => copy::other_links(options).await,
            Self::Delay => delay::run(options).await,
            Self::Cutover => cutover::run(options).await,
            Self::Forwarded => forwarded::run(options).await,
            Self::Switch => switch::run(options).await,
            Self::Replay => rollback::speed(options).await,
            Self::Rollback => rollback::pauses(options).await,
            Self::Synchronous => synchronous::run(options).await,
            Self::Verify => verify::run(options).await,
            Self::Job => job::run(options).await,
            Self::Workers => workers::run(options).await,
            Self::Rehearse => job::rehearsal(options).await,
            Self::Load => load::run(options).await,
            Self::Startup => startup::run(options).await,
            Self::Partitions => growth::partitions_and_groups(options).await,
            Self::Backlog => growth::backlog(options).await,
            Self::Connections => growth::connections(options).await,
            Self::Status => looking::run(options).await,
            Self::Failover => failover::run(options).await,
            Self::Throttle => throttle::run(options).await,
            Self::Scrubber => scrubber::run(options).await,
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if !options.logs {
        ferry_compat_tests::hide_logs();
    }
    let chosen = match &options.benchmarks[..] {
        [] => Benchmark::value_variants(),
        named => named,
    };
    let build = if cfg!(debug_assertions) { "DEBUG build" } else { "release build" };
    println!("{} cores; {build}\n\n{}", std::thread::available_parallelism()?, score::HEADING);
    let mut scores = Vec::new();
    for benchmark in chosen {
        for score in benchmark.run(&options).await.with_context(|| format!("{benchmark:?}"))? {
            println!("{score}");
            scores.push(score);
        }
    }
    if let Some(path) = &options.plot {
        let written = std::fs::write(path, plot::draw(&scores));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
