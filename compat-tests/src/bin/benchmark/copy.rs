//! Copies one zstd backlog from Kafka 2.1 in three ways, and compares them.

use anyhow::{Context, Result};

use crate::backlog::Backlog;
use crate::contestants::{Contestant, Run};

pub async fn run(backlog: &Backlog, rounds: u32) -> Result<()> {
    let mut runs = Vec::new();
    for round in 1..=rounds {
        for contestant in Contestant::ALL {
            let run = contestant.copy(backlog).await.with_context(|| contestant.name())?;
            let seconds = run.time.as_secs_f64();
            eprintln!(
                "Round {round}: {} made a complete copy in {seconds:.2} s",
                contestant.name()
            );
            runs.push((contestant, run));
        }
    }
    report(backlog, &runs)
}

fn report(backlog: &Backlog, runs: &[(Contestant, Run)]) -> Result<()> {
    let runs_of = |wanted| runs.iter().filter(move |(who, _)| *who == wanted).map(|(_, run)| run);
    let best = |who| runs_of(who).min_by_key(|run| run.time).context("nothing was measured");
    let megabytes = backlog.bytes() as f64 / 1e6;

    let build = if cfg!(debug_assertions) { "DEBUG build" } else { "release build" };
    let cores = std::thread::available_parallelism()?;
    println!("{megabytes:.0} MB of zstd, {} records; {cores} cores; {build}\n", backlog.records());
    println!("| Copier | Best time | MB/s | CPU time | Peak memory | All times |");
    println!("|---|--:|--:|--:|--:|---|");
    for contestant in Contestant::ALL {
        let run = best(contestant)?;
        let seconds = run.time.as_secs_f64();
        let peak = runs_of(contestant).filter_map(|run| run.peak_memory).max();
        let times = runs_of(contestant).map(|run| format!("{:.2}", run.time.as_secs_f64()));
        println!(
            "| {} | {seconds:.2} s | {:.0} | {:.2} s | {} | {} |",
            contestant.name(),
            megabytes / seconds,
            run.cpu.as_secs_f64(),
            peak.map_or("-".into(), |bytes| format!("{} MiB", bytes >> 20)),
            times.collect::<Vec<_>>().join(", "),
        );
    }

    let (ferry, rival) = (best(Contestant::Ferry)?, best(Contestant::MirrorMaker)?);
    println!(
        "\nFerry's speed is {:.2} times MirrorMaker 2's and {:.2} times the bare fetch's.",
        rival.time.div_duration_f64(ferry.time),
        best(Contestant::BareFetch)?.time.div_duration_f64(ferry.time),
    );
    println!("MirrorMaker 2 uses {:.1} times Ferry's CPU.", rival.cpu.div_duration_f64(ferry.cpu));
    Ok(())
}
