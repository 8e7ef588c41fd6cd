//! Runs many seeds. Each has a process of its own, so that no run leaves anything to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::process::{Command, ExitCode};
use std::thread;

use parking_lot::Mutex;

use crate::sights::Sight;

const MAX_FAILURES: usize = 10;
/// Any change to Ferry gives each seed another run, so the rarest sights may take some more seeds.
const SPARE_SEEDS: u64 = 1000;

#[derive(Default)]
struct Totals {
    passed: u64,
    failed: BTreeSet<u64>,
    /// The number of runs that came to each sight.
    sights: BTreeMap<String, u64>,
}

impl Totals {
    fn unseen(&self) -> Vec<String> {
        Sight::all().map(|it| it.to_string()).filter(|it| !self.sights.contains_key(it)).collect()
    }
}

pub fn many(seeds: Range<u64>, every_sight: bool) -> ExitCode {
    let (left, totals) =
        (Mutex::new(seeds.start..seeds.end + SPARE_SEEDS), Mutex::new(Totals::default()));
    let next = || {
        let (seed, totals) = (left.lock().next()?, totals.lock());
        let seeks_sights = every_sight && totals.failed.is_empty() && !totals.unseen().is_empty();
        (totals.failed.len() < MAX_FAILURES && (seed < seeds.end || seeks_sights)).then_some(seed)
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| std::iter::from_fn(next).for_each(|seed| run(seed, &totals)));
        }
    });
    let totals = totals.into_inner();
    for (sight, runs) in &totals.sights {
        println!("{runs:>7} {sight}");
    }
    println!("{} seeds passed, and these failed: {:?}", totals.passed, totals.failed);
    if every_sight && !totals.unseen().is_empty() {
        println!("no run came to {:?}", totals.unseen());
        return ExitCode::FAILURE;
    }
    if totals.failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(seed: u64, totals: &Mutex<Totals>) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["one", &seed.to_string()]).env_remove("RUST_LOG").output().unwrap();
    let mut totals = totals.lock();
    if !output.status.success() {
        println!("seed {seed} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        totals.failed.insert(seed);
        return;
    }
    // The first line is the run's digest.
    for sight in String::from_utf8_lossy(&output.stdout).lines().skip(1) {
        *totals.sights.entry(sight.into()).or_default() += 1;
    }
    totals.passed += 1;
    if totals.passed.is_multiple_of(5000) {
        println!("{} seeds have passed", totals.passed);
    }
}
