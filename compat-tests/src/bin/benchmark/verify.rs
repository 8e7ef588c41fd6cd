//! `migrate verify`, beside a bare fetch of both sides.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferry_compat_tests::{Ferry, Playbook};
use tokio::time::sleep;

use crate::Options;
use crate::backlog::{Backlog, Batching, PARTITIONS, old_kafka};
use crate::contestants::{BARE_FETCH_BYTES, fetch_all, wait_for_records, way_to};
use crate::score::{Figure, Score, Target};

const MEMORY_BUDGET: u64 = 256 << 20;

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let backlog = Backlog::write(old_kafka(), Batching::ZSTD, options.bytes()).await?;
    let ferry = Ferry::start().await?;
    let steps = ["create_mirror", "discover_topics"];
    let playbook = Playbook::new(&backlog.kafka.bootstrap(), &ferry.bootstrap(), &steps)?;
    playbook.migrate(&["run"]).await?.success()?;
    wait_for_records(&ferry.bootstrap(), &backlog.names(), backlog.records()).await?;

    let ways = [backlog.kafka.bootstrap(), ferry.bootstrap()].map(|it| way_to(&it));
    let proof = format!("{} records in {PARTITIONS} partitions equal", backlog.records());
    // Kafka takes a while to compile its way of serving either reader.
    verify(&playbook, &["verify"], &proof).await?;
    let (mut ours, mut theirs, mut memory) = (Duration::MAX, Duration::MAX, 0);
    for round in 1..=options.rounds {
        for max_bytes in BARE_FETCH_BYTES {
            let start = Instant::now();
            let fetch = |way| fetch_all(&backlog, way, max_bytes, |_| Ok(std::io::sink()));
            tokio::try_join!(fetch(&ways[0]), fetch(&ways[1]))?;
            theirs = theirs.min(start.elapsed());
        }
        let (time, peak) = verify(&playbook, &["verify"], &proof).await?;
        eprintln!("Round {round}: verified in {time:.2?}; the best bare fetch took {theirs:.2?}");
        (ours, memory) = (ours.min(time), memory.max(peak));
    }
    let (deep, deep_memory) = verify(&playbook, &["verify", "--deep"], &proof).await?;

    let [ours, deep, theirs] = [ours, deep, theirs].map(|it| Figure::speed(backlog.bytes(), it));
    let bare = ("a bare fetch of both sides", theirs);
    Ok(vec![
        Score::new("`migrate verify`", ours, bare, Target::AtLeast(0.8)),
        Score::new("`migrate verify --deep`", deep, bare, Target::None),
        within_budget("`migrate verify`: memory", memory),
        within_budget("`migrate verify --deep`: memory", deep_memory),
    ])
}

pub fn within_budget(work: &str, memory: u64) -> Score {
    let budget = ("the budget", Figure::memory(MEMORY_BUDGET));
    Score::new(work, Figure::memory(memory), budget, Target::AtMost(1.0))
}

/// Returns the time of the whole command, and its peak of memory. It must say `proof`.
pub async fn verify(
    playbook: &Playbook,
    arguments: &[&str],
    proof: &str,
) -> Result<(Duration, u64)> {
    let start = Instant::now();
    let mut migrate = playbook.spawn_migrate(arguments)?;
    let mut peak = 0;
    while migrate.is_running()? {
        peak = migrate.usage().map_or(peak, |usage| usage.peak_memory);
        sleep(Duration::from_millis(5)).await;
    }
    let time = start.elapsed();
    let output = migrate.wait().await?.success()?;
    ensure!(output.text().replace(',', "").contains(proof), "{output}");
    Ok((time, peak))
}
