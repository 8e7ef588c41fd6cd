//! Four workers against one, each on a link of the same speed to the source.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferry_compat_tests::{Ferry, NarrowLinks, Playbook, eventually};

use crate::Options;
use crate::backlog::{Backlog, Batching, old_kafka};
use crate::job::COPY_AND_PROOF;
use crate::score::{Figure, Score, Target};

/// It is low enough for four to leave the two cores room.
const BYTES_PER_SECOND: u64 = 25_000_000;
const SHARES: usize = 24;

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let backlog = Backlog::write(old_kafka(), Batching::UNCOMPRESSED, options.bytes()).await?;
    backlog.kafka.valve().narrow(NarrowLinks::new(BYTES_PER_SECOND));
    let [one, four] = [time_with(1, &backlog).await?, time_with(4, &backlog).await?];
    let [one, four] = [one, four].map(|time| Figure::speed(backlog.bytes(), time));
    Ok(vec![Score::new("Four workers", four, ("one worker", one), Target::AtLeast(3.5))])
}

/// The time of a run that copies and proves, once the workers wait for it.
async fn time_with(count: usize, backlog: &Backlog) -> Result<Duration> {
    let ferry = Ferry::start().await?;
    let mut workers = Vec::new();
    for number in 0..count {
        let far = format!("{}\n  config: link.properties", backlog.kafka.valve().bootstrap());
        let playbook = Playbook::new(&far, &ferry.bootstrap(), &COPY_AND_PROOF)?;
        playbook.folder().write("link.properties", format!("client.id=worker-{number}"))?;
        workers.push((playbook.spawn_migrate(&["worker"])?, playbook));
    }
    let share = format!("taking {} of", SHARES / count);
    for (worker, _) in &workers {
        let has_share = async || {
            ensure!(worker.stderr().contains(&share), "{}", worker.stderr());
            Ok(())
        };
        eventually("a worker's share", has_share).await?;
    }
    let playbook = Playbook::new(&backlog.kafka.bootstrap(), &ferry.bootstrap(), &COPY_AND_PROOF)?;
    let start = Instant::now();
    let output = playbook.migrate(&["run"]).await?.success()?;
    let time = start.elapsed();
    let text = output.text();
    let proof = format!("{} records in 12 partitions equal", backlog.records());
    ensure!(
        text.replace(',', "").contains(&proof) && !text.contains("without the workers"),
        "{output}"
    );
    let theirs = text.lines().find(|line| line.contains("workers have")).unwrap_or_default();
    eprintln!("{count} workers: proven in {time:.2?}; {theirs}");
    Ok(time)
}
