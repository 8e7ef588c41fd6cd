//! Ferry's production state machines in a simulated world, where a seed decides everything.
//!
//! `FERRY_SEEDS=17` replays one run, and `FERRY_SEEDS=0..100000` tries many.
//!
//! | Part | Job |
//! |---|---|
//! | [`world`], [`network`], [`machine`] | Time, packets, clocks, disks and processes |
//! | [`drivers`] | What `broker/src` does around the state machines |
//! | [`source`] | The cluster that a mirror copies |
//! | [`faults`], [`operator`] | What goes wrong, and what people and clients do meanwhile |
//! | [`checks`], [`calm`] | What must hold at every moment, and once the faults have ended |
//! | [`scenarios`] | Scripted faults, for single promises of the quorum |
#![cfg(test)]
#![allow(clippy::unwrap_used)]

/// Says what happens, if `FERRY_TRACE` is set.
macro_rules! trace {
    ($($text:tt)*) => {
        if *$crate::TRACING {
            println!($($text)*);
        }
    };
}

mod calm;
mod checks;
mod drivers;
mod faults;
mod machine;
mod network;
mod operator;
mod scenarios;
mod source;
mod world;

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Mutex};
use std::thread;
use std::time::Duration;

use checks::Sight;
use faults::Faults;
use world::World;

static TRACING: LazyLock<bool> = LazyLock::new(|| std::env::var_os("FERRY_TRACE").is_some());

const USUAL_SEEDS: Range<u64> = 0..400;
const SPARE_SEEDS: Range<u64> = 400..2000;

/// What a run has above the quorum. Fewer layers let the faults go deeper in the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Workload {
    QuorumAlone,
    Replication,
    Mirroring,
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("FERRY_SEEDS").ok()?;
    let number = |text: &str| text.trim().parse().expect("FERRY_SEEDS is N, or FROM..TO");
    Some(match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    })
}

/// Shares the seeds among the cores, and gives up after a few failures.
fn for_seeds(seeds: Range<u64>, run: impl Fn(u64) + Sync) {
    let (left, failed) = (Mutex::new(seeds), Mutex::new(BTreeSet::new()));
    let next = || left.lock().unwrap().next().filter(|_| failed.lock().unwrap().len() < 5);
    let work = || {
        while let Some(seed) = next() {
            if catch_unwind(AssertUnwindSafe(|| run(seed))).is_err() {
                eprintln!("seed {seed} failed; FERRY_SEEDS={seed} replays it");
                failed.lock().unwrap().insert(seed);
            } else if (seed + 1) % 10_000 == 0 {
                println!("seed {seed} is done");
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

fn run_with_faults(seed: u64) -> World {
    use Workload::{Mirroring, QuorumAlone, Replication};
    let workload = [QuorumAlone, Replication, Mirroring, Mirroring][seed as usize % 4];
    let mut world = match workload {
        QuorumAlone => World::new(seed, [3, 5, 3, 3, 5, 3, 4, 3, 2, 1][seed as usize / 4 % 10], 1),
        Replication | Mirroring => operator::found_cluster(seed, workload),
    };
    let (faults, end) = (Faults::choose(&mut world, workload), world.time + faults::DURATION);
    while world.time < end {
        faults.disturb(&mut world);
    }
    faults::end(&mut world);
    match workload {
        QuorumAlone => drop(world.settle()),
        Replication => calm::finish_replication(&mut world),
        Mirroring => calm::finish_mirroring(&mut world),
    }
    world
}

#[test]
fn ferry_is_safe_under_faults_and_goes_on_once_they_end() {
    let (chosen, totals) = (chosen_seeds(), Mutex::new((BTreeSet::new(), Duration::ZERO)));
    let try_seeds = |seeds: Range<u64>| {
        for_seeds(seeds.clone(), |seed| {
            let world = run_with_faults(seed);
            let (seen, time) = &mut *totals.lock().unwrap();
            *time += world.time;
            seen.extend(world.sights());
        });
        let (seen, time) = &*totals.lock().unwrap();
        println!("seeds {seeds:?} passed; {} s were simulated in all", time.as_secs());
        Vec::from_iter(Sight::all().filter(|sight| !seen.contains(sight)))
    };
    let mut missed = try_seeds(chosen.clone().unwrap_or(USUAL_SEEDS));
    // Or they could pass because nothing happens in them. Any change to Ferry gives each seed another
    // run, so the rarest sights may take a few more.
    for from in SPARE_SEEDS.step_by(20) {
        if chosen.is_some() || missed.is_empty() {
            return;
        }
        missed = try_seeds(from..from + 20);
    }
    assert!(missed.is_empty(), "no run came to {missed:?}");
}

#[test]
fn a_seed_decides_the_whole_run() {
    for seed in 0..4 {
        let outcome = |world: World| (world.time, world.checks.committed_end(), world.sights());
        let [first, second] = [seed; 2].map(run_with_faults).map(outcome);
        assert_eq!(first, second);
    }
}
