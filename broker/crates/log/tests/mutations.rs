//! Runs the fuzz targets on their seeds, and on a fixed series of mutations of them.
#![allow(clippy::unwrap_used)]

#[path = "../../../fuzz/src/batches.rs"]
mod batches;
#[path = "../../../fuzz/src/frames.rs"]
mod frames;
#[path = "../../../fuzz/src/old_formats.rs"]
mod old_formats;
#[path = "../../../fuzz/src/recovery.rs"]
mod recovery;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

fn mutate_and_run(run: fn(&[u8]), seeds: &[Vec<u8>], rounds: usize) {
    seeds.iter().for_each(|seed| run(seed));
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..rounds {
        let mut input = seeds.choose(&mut rng).unwrap().clone();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..input.len());
            match rng.random_range(0..8) {
                0 => input.truncate(at + 1),
                1 => input.insert(at, rng.random()),
                2 => input.iter_mut().skip(at).take(4).for_each(|byte| *byte = 0xff),
                3 => input[at] = 0x7f,
                _ => input[at] ^= 1 << rng.random_range(0..8),
            }
        }
        run(&input);
    }
}

#[test]
fn frames_survive_mutation() {
    mutate_and_run(frames::run, &frames::seeds(), 20_000);
}

#[test]
fn batches_survive_mutation() {
    mutate_and_run(batches::run, &batches::seeds(), 10_000);
}

#[test]
fn old_formats_survive_mutation() {
    mutate_and_run(old_formats::run, &old_formats::seeds(), 5_000);
}

#[test]
fn recovery_survives_mutation() {
    mutate_and_run(recovery::run, &recovery::seeds(), 200);
}
