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
//! | [`checks`] | What must hold |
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
use std::sync::LazyLock;
use std::time::Duration;

use checks::Sight;
use faults::Faults;
use world::World;

static TRACING: LazyLock<bool> = LazyLock::new(|| std::env::var_os("FERRY_TRACE").is_some());

/// Enough to see everything in [`Sight::all`].
const USUAL_SEEDS: Range<u64> = 0..500;

/// What a run has above the quorum. Fewer layers let the faults go deeper in the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Workload {
    QuorumAlone,
    Replication,
    Mirroring,
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("FERRY_SEEDS") else { return USUAL_SEEDS };
    let number = |text: &str| text.trim().parse().expect("FERRY_SEEDS is N, or FROM..TO");
    match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    }
}

fn for_seeds(seeds: Range<u64>, mut run: impl FnMut(u64)) {
    let fails = |seed: &u64| catch_unwind(AssertUnwindSafe(|| run(*seed))).is_err();
    let announce = |seed: &u64| eprintln!("seed {seed} failed; FERRY_SEEDS={seed} replays it");
    let failed: Vec<_> = seeds.filter(fails).inspect(announce).take(5).collect();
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
        Replication => operator::finish_replication(&mut world),
        Mirroring => operator::finish_mirroring(&mut world),
    }
    world
}

#[test]
fn ferry_is_safe_under_faults_and_goes_on_once_they_end() {
    let (seeds, mut seen, mut time) = (seeds(), BTreeSet::new(), Duration::ZERO);
    for_seeds(seeds.clone(), |seed| {
        let world = run_with_faults(seed);
        time += world.time;
        seen.extend(world.sights());
    });
    println!("seeds {seeds:?} passed, in {} s of simulated time", time.as_secs());
    // Or they could pass because nothing happens in them.
    if seeds.start == USUAL_SEEDS.start && seeds.end >= USUAL_SEEDS.end {
        let missed: Vec<_> = Sight::all().filter(|sight| !seen.contains(sight)).collect();
        assert!(missed.is_empty(), "no run came to {missed:?}");
    }
}

#[test]
fn a_seed_decides_the_whole_run() {
    for seed in 0..4 {
        let outcome = |world: World| (world.time, world.checks.committed_end(), world.sights());
        let [first, second] = [seed; 2].map(run_with_faults).map(outcome);
        assert_eq!(first, second);
    }
}
