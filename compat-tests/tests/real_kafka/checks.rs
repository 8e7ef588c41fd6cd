//! `migrate verify` can fail: each kind of difference gives exit code 3 and says where it is.

use std::fs;

use anyhow::{Context, Result};
use ferry_compat_tests::{Ferry, KAFKA_2_1, Kafka, Playbook, eventually, files_ending};
use ferry_wire::batch::batches;
use ferry_wire::{Offset, TopicPartition};
use serde_json::Value;

const GROUP: &str = "billing";
const RECORDS: i64 = 140;
const COMMITTED: Offset = Offset(61);

/// A finished migration in which `verify` finds nothing.
struct Migrated {
    kafka: Kafka,
    ferry: Ferry,
    playbook: Playbook,
    /// One partition of three, which the test will change.
    partition: TopicPartition,
}

impl Migrated {
    async fn start() -> Result<Self> {
        let (kafka, ferry) = (Kafka::start(KAFKA_2_1).await?, Ferry::start().await?);
        let source = kafka.client();
        source.create_topic("orders", 3, &[]).await?;
        let writer = source.writer(&[("batch.num.messages", "20")])?;
        for partition in source.partitions(&["orders"]).await? {
            writer.write(&partition, (0..RECORDS).map(|n| format!("order-{n:03}"))).await?;
            source.commit(GROUP, &partition, COMMITTED).await?;
        }
        let steps = [
            "create_mirror",
            "discover_topics",
            "wait_for_zero_lag",
            "stop_mirror",
            "verify_offsets",
            "verify_groups",
        ];
        let playbook = Playbook::new(&kafka.bootstrap(), &ferry.bootstrap(), &steps)?;
        playbook.migrate(&["run"]).await?.success()?;
        playbook.migrate(&["verify"]).await?.success()?;
        Ok(Self { kafka, ferry, playbook, partition: TopicPartition::new("orders", 2) })
    }

    /// Programs and people are both told of this partition at `offset`, and of no other.
    async fn expect_difference_at(&self, offset: Offset) -> Result<()> {
        let output = self.playbook.migrate(&["verify", "--json"]).await?.exited(3)?;
        let events = output.stdout.lines().map(serde_json::from_str::<Value>);
        let mut differences = events.collect::<Result<Vec<_>, _>>()?;
        differences.retain(|event| event["event"] == "finding");
        assert!(!differences.is_empty(), "{output}");
        for difference in &differences {
            assert_eq!(difference["topic"], *self.partition.topic, "{difference}");
            assert_eq!(difference["partition"], self.partition.partition, "{difference}");
            assert_eq!(difference["offset"], offset.0, "{difference}");
        }

        let output = self.playbook.migrate(&["verify"]).await?.exited(3)?;
        let TopicPartition { topic, partition } = &self.partition;
        let place = format!("topic {topic}, partition {partition}, offset {offset}:");
        assert!(output.stderr.contains(&place), "{output}");
        Ok(())
    }
}

#[tokio::test]
async fn a_write_to_the_source_after_the_cut_is_found() -> Result<()> {
    let migrated = Migrated::start().await?;
    migrated.kafka.client().writer(&[])?.write(&migrated.partition, ["straggler"]).await?;
    migrated.expect_difference_at(Offset(RECORDS)).await
}

#[tokio::test]
async fn a_group_offset_changed_on_either_side_is_found() -> Result<()> {
    let migrated = Migrated::start().await?;
    let (source, destination) = (migrated.kafka.client(), migrated.ferry.client());

    // A consumer that was overlooked goes on at the source.
    source.commit(GROUP, &migrated.partition, Offset(93)).await?;
    migrated.expect_difference_at(Offset(93)).await?;
    source.commit(GROUP, &migrated.partition, COMMITTED).await?;
    migrated.playbook.migrate(&["verify"]).await?.success()?;

    // The destination would deliver records again.
    destination.commit(GROUP, &migrated.partition, Offset(17)).await?;
    migrated.expect_difference_at(COMMITTED).await
}

#[tokio::test]
async fn a_changed_record_is_found_although_its_checksum_is_right() -> Result<()> {
    let mut migrated = Migrated::start().await?;
    migrated.ferry.stop().await?;
    let folder = migrated.ferry.data_dir().join(migrated.partition.to_string());
    let segment = files_ending(&folder, ".log")?.remove(0);
    fs::write(&segment, replace_in_log(&fs::read(&segment)?, b"order-087", b"order-780")?)?;
    migrated.ferry.restart().await?;
    let destination = migrated.ferry.client();
    eventually("the topic", async || destination.offsets(&migrated.partition).await).await?;

    migrated.expect_difference_at(Offset(87)).await
}

/// Changes bytes in an uncompressed batch, and mends its checksum.
fn replace_in_log(log: &[u8], old: &[u8], new: &[u8]) -> Result<Vec<u8>> {
    const CHECKSUM: std::ops::Range<usize> = 17..21;
    let mut changed = Vec::new();
    for batch in batches(log) {
        let mut bytes = batch?.bytes().to_vec();
        if let Some(at) = bytes.windows(old.len()).position(|window| window == old) {
            bytes[at..at + old.len()].copy_from_slice(new);
            let checksum = crc32c::crc32c(&bytes[CHECKSUM.end..]);
            bytes[CHECKSUM].copy_from_slice(&checksum.to_be_bytes());
        }
        changed.extend(bytes);
    }
    (changed != log).then_some(changed).context("the log does not hold that record")
}
