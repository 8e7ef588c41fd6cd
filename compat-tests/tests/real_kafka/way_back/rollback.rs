//! `migrate rollback` gives every record its offset, on each kind of old cluster.

use std::time::Duration;

use anyhow::{Result, ensure};
use ferry_compat_tests::{
    Client, Ferry, Isolation, KAFKA_2_1, KAFKA_2_8, KAFKA_3_9, Kafka, LongLink, Playbook, Version,
    eventually,
};
use ferry_wire::{Offset, TopicPartition};
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::util::Timeout;

use super::{CUTOVER, await_verification, check_same_records, verification, write_transactions};

const TOPICS: [&str; 5] = ["ledger", "state", "large", "grown", "later"];
const LIMIT: usize = 20_000;
/// Gives the test time to kill a rollback between two writes.
const LINK: LongLink = LongLink { round_trip: Duration::from_millis(6), window: 1 << 20 };

#[tokio::test(flavor = "multi_thread")]
async fn to_kafka_2_1() -> Result<()> {
    there_and_back(KAFKA_2_1).await
}

#[tokio::test(flavor = "multi_thread")]
async fn to_kafka_2_8() -> Result<()> {
    there_and_back(KAFKA_2_8).await
}

#[tokio::test(flavor = "multi_thread")]
async fn to_kafka_3_9() -> Result<()> {
    there_and_back(KAFKA_3_9).await
}

async fn there_and_back(version: Version) -> Result<()> {
    // Only the destination compacts, so the source must have exactly what is left.
    let kafka = Kafka::builder(version).set("log.cleaner.enable", "false").start();
    let (kafka, ferry) =
        tokio::try_join!(kafka, Ferry::start_with(&[("log.cleaner.backoff.ms", "50")]))?;
    let (old, new) = (kafka.client(), ferry.client());
    let [ledger, state, ..] = TOPICS.map(|topic| TopicPartition::new(topic, 0));
    let eager =
        [("cleanup.policy", "compact"), ("segment.ms", "1"), ("min.cleanable.dirty.ratio", "0")];
    old.create_topic("state", 1, &eager).await?;
    old.create_topic("large", 1, &[("max.message.bytes", &LIMIT.to_string())]).await?;
    for topic in ["ledger", "grown"] {
        old.create_topic(topic, 1, &[]).await?;
    }
    write_transactions(&old, &ledger, 2).await?;
    let setting = verification(&old).await?;
    assert_eq!(setting.is_some(), version == KAFKA_3_9);
    let playbook = Playbook::new(&kafka.valve().bootstrap(), &ferry.bootstrap(), &CUTOVER)?;
    playbook.migrate(&["run"]).await?.success()?;

    write_transactions(&new, &ledger, 12).await?;
    leave_gaps(&new, &state).await?;
    write_to_the_limit(&new).await?;
    new.cluster()?.add_partitions("grown", 2).await?;
    new.create_topic("later", 1, &[]).await?;
    let zstd = new.writer(&[("compression.type", "zstd"), ("enable.idempotence", "true")])?;
    for partition in [TopicPartition::new("grown", 1), TopicPartition::new("later", 0)] {
        zstd.write(&partition, (0..20_000).map(|n| format!("record {n}"))).await?;
    }
    let end = new.offsets(&ledger).await?.end;
    new.commit("billing", &ledger, end + -7).await?;

    kafka.valve().lengthen(LINK);
    let mut kills = 0;
    while kills < 4 && old.offsets(&ledger).await?.end < end {
        let before = old.offsets(&ledger).await?.end;
        let mut migrate = playbook.spawn_migrate(&["rollback", "--yes"])?;
        let has_written = async || {
            ensure!(old.offsets(&ledger).await?.end > before);
            Ok(())
        };
        migrate.until("a write", has_written).await?;
        migrate.kill().await?;
        kills += 1;
    }
    let output = playbook.migrate(&["rollback", "--yes"]).await?.success()?;
    ensure!(output.text().contains("copied back at the same offsets"), "{output}");
    check_same_records(&old, &new, &TOPICS).await?;
    assert_eq!(old.committed("billing", &ledger).await?, Some(end + -7));
    await_verification(&old, setting).await?;

    // The applications' own producer ids have not been touched.
    write_transactions(&old, &ledger, 1).await?;
    let read = old.read(&["ledger"], Isolation::ReadCommitted).await?;
    assert_eq!(read.iter().filter(|it| it.offset >= end).count(), 8);
    Ok(())
}

/// Compaction takes records from within batches, and whole batches too.
async fn leave_gaps(client: &Client, partition: &TopicPartition) -> Result<()> {
    let writer = client.writer(&[("enable.idempotence", "true")])?;
    let record = |key: String| (Some(key), Some("value".to_owned()));
    writer.write_keyed(partition, (0..1500).map(|_| record("often".into())).collect()).await?;
    writer
        .write_keyed(
            partition,
            (0..60)
                .map(|n| record(if n % 3 == 0 { n.to_string() } else { "often".into() }))
                .collect(),
        )
        .await?;
    // Two more segments, so that the cleaner gets to all of those.
    for key in ["next", "last"] {
        writer.write_keyed(partition, vec![record(key.into())]).await?;
    }
    eventually("the compaction", async || {
        let left = client.read(&[&partition.topic], Isolation::ReadUncommitted).await?;
        ensure!(left.len() == 23, "{} records are left", left.len());
        Ok(())
    })
    .await
}

/// Batches of one record and of many, up to the very size that the topic takes.
async fn write_to_the_limit(client: &Client) -> Result<()> {
    let producer: FutureProducer =
        client.librdkafka(&[("batch.size", &LIMIT.to_string())]).create()?;
    let (mut random, mut size) = (SmallRng::seed_from_u64(0), LIMIT - 60);
    loop {
        let value = Alphanumeric.sample_string(&mut random, size);
        let headers = OwnedHeaders::new().insert(Header { key: "trace", value: Some("1") });
        let record = FutureRecord::to("large").key("k").payload(&value).headers(headers);
        match producer.send(record, Timeout::Never).await {
            Ok(_) => break,
            Err(_) => size -= 1,
        }
    }
    let partition = TopicPartition::new("large", 0);
    assert_eq!(client.raw_log(&partition).await?.bytes().len(), LIMIT);
    let values = Vec::from_iter((0..500).map(|_| Alphanumeric.sample_string(&mut random, 300)));
    let offsets =
        client.writer(&[("batch.size", &LIMIT.to_string())])?.write(&partition, values).await?;
    assert_eq!(offsets.last(), Some(&Offset(500)));
    Ok(())
}
