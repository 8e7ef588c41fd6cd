//! The quorum's production logic in a simulated world, where a seed decides everything.
//!
//! `FERRY_SEEDS=17` replays one run, and `FERRY_SEEDS=0..100000` tries many.
//!
//! [`network`], [`clock`] and [`disk`] know nothing of what runs on them. A [`node`] is what the
//! broker's drivers are in production, [`faults`] disturbs the [`world`], and [`checks`] watches it.
#![allow(clippy::unwrap_used)]

mod checks;
mod clock;
mod disk;
mod faults;
mod network;
mod node;
mod scenarios;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Duration;

use faults::Faults;
use world::World;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("FERRY_SEEDS") else { return 0..300 };
    let number = |text: &str| text.trim().parse().expect("FERRY_SEEDS is N, or FROM..TO");
    match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    }
}

fn for_seeds(seeds: Range<u64>, run: fn(u64)) {
    for seed in seeds {
        assert!(
            catch_unwind(|| run(seed)).is_ok(),
            "seed {seed} failed; FERRY_SEEDS={seed} replays it"
        );
    }
}

fn run_with_faults(seed: u64) -> World {
    let voters = [3, 5, 3, 3, 5, 3, 4, 3, 2, 1][seed as usize % 10];
    let mut world = World::new(seed, voters, 1);
    let faults = Faults::choose(&mut world);
    while world.time < Duration::from_secs(30) {
        faults.disturb(&mut world);
    }
    faults::end(&mut world);
    world.settle();
    world
}

#[test]
fn the_quorum_is_safe_under_faults_and_goes_on_once_they_end() {
    for_seeds(seeds(), |seed| drop(run_with_faults(seed)));
}

#[test]
fn a_seed_decides_the_whole_run() {
    let [first, second] = [1, 1].map(run_with_faults).map(|world| (world.time, world.checks));
    assert_eq!(first, second);
}

/// Or the other tests could pass because nothing happens in them.
#[test]
fn the_faults_lead_to_every_kind_of_repair() {
    let worlds: Vec<_> = (0..30).map(run_with_faults).collect();
    let disks = || worlds.iter().flat_map(|world| &world.nodes).map(|node| &node.disk);
    assert!(disks().any(|disk| disk.counts.truncations > 0));
    assert!(disks().any(|disk| disk.counts.installed_snapshots > 0));
    assert!(disks().any(|disk| disk.counts.lost_batches > 0));
    assert!(disks().any(|disk| disk.counts.wipes > 0));
}
