//! Whole Ferry nodes in a simulated world, where a seed decides everything.
//!
//! The nodes are the broker itself, with its drivers, handlers and files. This crate has no drivers.
//!
//! | Part | Job |
//! |---|---|
//! | [`machine`] | Implements `ferry-env`'s traits: processes, the network, the clock, and the disks |
//! | [`cluster`], [`faults`] | Start the nodes, and make things go wrong |
//! | [`source`] | Plays the Apache Kafka cluster that a mirror copies |
//! | [`workloads`] | Are clients and an operator, and check what they are told |
//! | [`run`], [`seeds`] | Run one seed, and many |

mod client;
mod cluster;
mod faults;
mod log_files;
mod machine;
mod run;
mod seeds;
mod sights;
mod source;
mod workloads;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs Ferry nodes through simulated faults.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Replays one seed. RUST_LOG=info shows what happens.
    One { seed: u64 },
    /// Runs the seeds from FIRST up to END, on every core.
    Many {
        first: u64,
        end: u64,
        /// Goes on past END until the runs have come to every sight, and fails if they never do.
        #[arg(long)]
        every_sight: bool,
    },
}

fn main() -> ExitCode {
    match Arguments::parse().command {
        Command::One { seed } => run::one(seed),
        Command::Many { first, end, every_sight } => seeds::many(first..end, every_sight),
    }
}
