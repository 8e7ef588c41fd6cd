//! Exit 0 means that nothing was lost, and a run that meets only harmless changes exits 0.
//!
//! Each seed runs the `migrate` binary between two embedded clusters, and changes both between its
//! steps. Nothing here uses the code of `migrate`.

// Helpers outside `#[test]` functions may fail by panicking too.
#![allow(clippy::unwrap_used)]

mod change;
mod chooser;
mod cluster;
mod contents;
mod model;
mod oracle;
mod plan;
mod process;
mod rights;
mod scenario;

use std::ops::Range;
use std::thread;

use parking_lot::Mutex;

const USUAL_SEEDS: Range<u64> = 0..18;
/// A run mostly waits, so more of them than cores go side by side.
const RUNS_AT_ONCE: usize = 6;

/// `FERRY_SEEDS` holds seeds and ranges, as in `17,100..200`.
fn seeds() -> Vec<u64> {
    let Ok(list) = std::env::var("FERRY_SEEDS") else { return USUAL_SEEDS.collect() };
    let number = |text: &str| text.parse::<u64>().expect("FERRY_SEEDS is like 17,100..200");
    let ranges = list.split(',').map(|item| match item.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(item)..number(item) + 1,
    });
    ranges.flatten().collect()
}

#[test]
fn exit_0_means_that_nothing_was_lost() {
    let (seeds, failed) = (Mutex::new(seeds().into_iter()), Mutex::new(Vec::new()));
    let next = || seeds.lock().next();
    thread::scope(|scope| {
        for _ in 0..RUNS_AT_ONCE {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    match scenario::play(seed) {
                        Ok(summary) => println!("seed {seed} holds: {summary}"),
                        Err(story) => {
                            println!("seed {seed} FAILS: {story}\n");
                            failed.lock().push(seed.to_string());
                        }
                    }
                }
            });
        }
    });
    let failed = failed.into_inner();
    assert!(failed.is_empty(), "to run these again, set FERRY_SEEDS={}", failed.join(","));
}
