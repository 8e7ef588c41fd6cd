//! `verify_data`, beside librdkafka reading both sides and doing nothing.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Client, Ferry, PATIENCE, Playbook};
use rdkafka::TopicPartitionList;
use rdkafka::consumer::Consumer;
use tokio::task::spawn_blocking;

use crate::Options;
use crate::backlog::{Backlog, Batching, PARTITIONS, TOPIC, old_kafka};
use crate::contestants::wait_for_records;
use crate::score::{Figure, Score, Target};

/// Without the second, librdkafka rests for a second whenever its queue is full.
const BARE_READER: [(&str, &str); 3] = [
    ("enable.partition.eof", "false"),
    ("fetch.queue.backoff.ms", "2"),
    ("isolation.level", "read_uncommitted"),
];

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let backlog = Backlog::write(old_kafka(), Batching::ZSTD, options.bytes()).await?;
    let ferry = Ferry::start().await?;
    let playbook = |steps| Playbook::new(&backlog.kafka.bootstrap(), &ferry.bootstrap(), steps);
    playbook(&["create_mirror", "discover_topics"])?.migrate(&["run"]).await?.success()?;
    wait_for_records(&ferry.bootstrap(), &backlog.names(), backlog.records()).await?;

    let (mut ours, mut theirs) = (Duration::MAX, Duration::MAX);
    for round in 1..=options.rounds {
        let (start, records) = (Instant::now(), backlog.records());
        let readers = [backlog.kafka.client(), ferry.client()]
            .map(|side| spawn_blocking(move || read_all(&side, records)));
        for reader in readers {
            reader.await??;
        }
        let (bare, start) = (start.elapsed(), Instant::now());
        let output = playbook(&["verify_data"])?.migrate(&["run"]).await?.success()?;
        let proof = format!("{records} records in {PARTITIONS} partitions equal");
        ensure!(output.text().replace(',', "").contains(&proof), "{output}");
        eprintln!("Round {round}: read in {bare:.2?}, verified in {:.2?}", start.elapsed());
        (ours, theirs) = (ours.min(start.elapsed()), theirs.min(bare));
    }
    let [ours, theirs] = [ours, theirs].map(|time| Figure::speed(backlog.bytes(), time));
    Ok(vec![Score::new("`verify_data`", ours, ("librdkafka", theirs), Target::AtLeast(0.8))])
}

fn read_all(side: &Client, records: i64) -> Result<()> {
    let (consumer, mut all) = (side.consumer("unused", &BARE_READER)?, TopicPartitionList::new());
    for partition in 0..PARTITIONS {
        all.add_partition_offset(TOPIC, partition, rdkafka::Offset::Offset(0))?;
    }
    consumer.assign(&all)?;
    for _ in 0..records {
        consumer.poll(PATIENCE).context("no more records came")??;
    }
    Ok(())
}
