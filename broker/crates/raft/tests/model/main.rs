//! The `Quorum` state machine alone, with packets that are lost, repeated and delayed, clocks that
//! drift, and power that fails between any two writes.
#![allow(clippy::unwrap_used)]

mod checks;
mod clock;
mod disk;
mod faults;
mod membership;
mod network;
mod process;
mod scenarios;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::disk::Counts;
use crate::world::World;

fn for_seeds(seeds: Range<u64>, mut run: impl FnMut(u64)) {
    for seed in seeds {
        assert!(catch_unwind(AssertUnwindSafe(|| run(seed))).is_ok(), "seed {seed} has failed");
    }
}

#[test]
fn the_quorum_is_safe_under_faults_and_goes_on_once_they_end() {
    let mut counts = Vec::new();
    for_seeds(0..100, |seed| {
        let voters = [3, 5, 3, 3, 5, 3, 4, 3, 2, 1][seed as usize % 10];
        let mut world = World::new(seed, voters, 1);
        faults::run(&mut world, &[(3, faults::wipe)]);
        faults::end(&mut world);
        world.settle();
        counts.extend(world.nodes.iter().map(|node| node.disk.counts));
    });
    // Otherwise the runs could pass because nothing happens in them.
    let happened = |count: fn(&Counts) -> usize| counts.iter().any(|counts| count(counts) > 0);
    assert!(happened(|it| it.truncations) && happened(|it| it.installed_snapshots));
    assert!(happened(|it| it.lost_batches) && happened(|it| it.wipes));
}
