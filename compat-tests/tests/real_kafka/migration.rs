//! A playbook moves a lived-in Kafka 2.1 cluster onto Ferry, and its applications carry on there.

use std::fs;

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Client, Ferry, Isolation, Playbook, Process, files_ending};
use ferry_wire::TopicPartition;

use crate::equality::{check_equal, check_same_bytes};
use crate::lived_in::{
    BULK, CONSUMED, EVENTS, LIVE, LivedIn, OVERRIDES, RETENTION_MS, TOPICS, line,
};

/// The playbook waits for this file, as it would for a script that stops the applications.
const WRITERS_STOPPED: &str = "writers-stopped";

#[tokio::test]
async fn a_playbook_moves_a_lived_in_cluster() -> Result<()> {
    let source = LivedIn::start().await?;
    let ferry = Ferry::start().await?;
    let playbook = playbook(&source.kafka.bootstrap(), &ferry, "create_mirror")?;

    let migrate = playbook.spawn_migrate(&["run"])?;
    cut_over(&source, &ferry, &playbook, migrate).await?;

    check_migrated(&source, &ferry, &playbook).await
}

#[tokio::test]
async fn killing_the_broker_in_mid_copy_changes_nothing() -> Result<()> {
    const STRETCH: usize = 1 << 20;
    let source = LivedIn::start().await?;
    // The valve limits each connection.
    let mut ferry = Ferry::start_with(&[("mirror.auto.fetchers.max", "1")]).await?;
    let valve = source.kafka.valve();
    let small_fetches = "create_mirror: { config: \
                         { fetch.max.bytes: '65536', fetch.response.max.bytes: '131072' } }";
    let playbook = playbook(&valve.bootstrap(), &ferry, small_fetches)?;
    let mut whole = 0;
    for partition in source.kafka.client().partitions(&[BULK]).await? {
        whole += source.kafka.client().raw_log(&partition).await?.bytes().len();
    }

    // Each life of the broker gets new connections, and so one more stretch of the topic.
    valve.limit_each_connection(STRETCH);
    let mut migrate = playbook.spawn_migrate(&["run"])?;
    let mut copied = 0;
    for kill in 1..=3 {
        let has_advanced = async || {
            let now = bulk_on_disk(&ferry)?;
            ensure!(now > copied + STRETCH / 4, "{now} bytes are copied");
            Ok(())
        };
        migrate.until("the copy to advance", has_advanced).await?;
        ferry.kill().await?;
        copied = bulk_on_disk(&ferry)?;
        assert!(copied < whole, "kill {kill} came after the end of the copy");
        ferry.restart().await?;
    }
    valve.open();
    cut_over(&source, &ferry, &playbook, migrate).await?;

    // The stop is as durable as the copy.
    ferry.kill().await?;
    ferry.restart().await?;
    check_migrated(&source, &ferry, &playbook).await
}

fn playbook(source: &str, ferry: &Ferry, create_mirror: &str) -> Result<Playbook> {
    let stop_writers = Playbook::wait_for_file(WRITERS_STOPPED);
    let steps = [
        create_mirror,
        "discover_topics",
        "wait_for_lag: { below: 100 }",
        &stop_writers,
        "wait_for_zero_lag",
        "sync_groups",
        "verify_data",
        "stop_mirror",
        "verify_offsets",
        "verify_groups",
    ];
    Playbook::new(source, &ferry.bootstrap(), &steps)
}

fn bulk_on_disk(ferry: &Ferry) -> Result<usize> {
    let mut bytes = 0;
    for partition in 0..2 {
        let folder = ferry.data_dir().join(format!("{BULK}-{partition}"));
        for segment in files_ending(&folder, ".log")? {
            bytes += usize::try_from(fs::metadata(segment)?.len())?;
        }
    }
    Ok(bytes)
}

/// Writes to the source while it is being copied, then lets the playbook finish.
async fn cut_over(
    source: &LivedIn,
    ferry: &Ferry,
    playbook: &Playbook,
    mut migrate: Process,
) -> Result<()> {
    let writer = source.kafka.client().writer(&[("enable.idempotence", "true")])?;
    let (live, destination) = (TopicPartition::new(LIVE, 0), ferry.client());
    // Every round but the first is written after the mirror was seen to copy the one before.
    for round in 0..5 {
        let written = writer.write(&live, (0..10).map(|n| format!("live-{round}-{n}"))).await?;
        let is_copied = async || {
            let copied = destination.offsets(&live).await?;
            ensure!(written.iter().all(|offset| copied.contains(offset)), "only {copied:?}");
            Ok(())
        };
        migrate.until("a live write to be copied", is_copied).await?;
    }
    // These the playbook has to wait for.
    writer.write(&live, (0..10).map(|n| format!("last-{n}"))).await?;
    playbook.folder().write(WRITERS_STOPPED, "")?;
    migrate.wait().await?.success()?;
    Ok(())
}

async fn check_migrated(source: &LivedIn, ferry: &Ferry, playbook: &Playbook) -> Result<()> {
    let (old, new) = (source.kafka.client(), ferry.client());
    check_same_bytes(&old, &new, TOPICS).await?;
    for isolation in [Isolation::ReadCommitted, Isolation::ReadUncommitted] {
        let (expected, found) = (old.read(TOPICS, isolation), new.read(TOPICS, isolation));
        check_equal(&expected.await?, &found.await?).with_context(|| format!("{isolation:?}"))?;
    }
    check_configs(&new).await?;
    check_groups_resume(source, &new).await?;
    check_new_producer(&new).await?;

    // Life on the new cluster is no difference from the old one, and a finished run stays so.
    playbook.migrate(&["verify"]).await?.success()?;
    playbook.migrate(&["run"]).await?.success()?;
    Ok(())
}

async fn check_configs(new: &Client) -> Result<()> {
    for &(topic, key, value) in OVERRIDES.iter().chain([&(BULK, "retention.ms", RETENTION_MS)]) {
        let configs = new.topic_configs(topic).await?;
        assert_eq!(configs.get(key).map(String::as_str), Some(value), "{key} of {topic}");
    }
    Ok(())
}

async fn check_groups_resume(source: &LivedIn, new: &Client) -> Result<()> {
    let everything = source.kafka.client().read(CONSUMED, Isolation::ReadCommitted).await?;
    let everything: Vec<_> = everything.iter().map(line).collect();
    for (group, before) in &source.consumed {
        let after = group.resume(new).await.with_context(|| group.id())?;
        assert!(!before.is_empty() && !after.is_empty(), "{group:?} did not stop halfway");
        // A stable sort by partition alone, so that the order within each is checked too.
        let mut seen = [before.clone(), after].concat();
        seen.sort_by_key(|line| line.split(' ').next().map(String::from));
        check_equal(&everything, &seen).with_context(|| group.id())?;
    }
    Ok(())
}

/// The source's first producers wrote to this topic, so a reused id would collide there.
async fn check_new_producer(new: &Client) -> Result<()> {
    let mut newest_mirrored = None;
    for partition in new.partitions(TOPICS).await? {
        let log = new.raw_log(&partition).await?;
        newest_mirrored = newest_mirrored.max(log.batches().map(|b| b.producer_id()).max());
    }
    let writer = new.writer(&[("enable.idempotence", "true")])?;
    for partition in new.partitions(&[EVENTS]).await? {
        let end = new.offsets(&partition).await?.end;
        assert_eq!(writer.write(&partition, ["after the stop"]).await?, [end]);

        let log = new.raw_log(&partition).await?;
        let written = log.batches().last().context("the log is empty")?;
        assert!(Some(written.producer_id()) > newest_mirrored, "{written:?}");
        let mut mirrored = log.batches().filter(|batch| batch.next_offset() <= end);
        assert!(mirrored.all(|batch| batch.leader_epoch() < written.leader_epoch()));
    }
    let records = new.read(&[EVENTS], Isolation::ReadCommitted).await?;
    let is_new = |value: &Option<String>| value.as_deref() == Some("after the stop");
    assert_eq!(records.iter().filter(|record| is_new(&record.value)).count(), 2);
    Ok(())
}
