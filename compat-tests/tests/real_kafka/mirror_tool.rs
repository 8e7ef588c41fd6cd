//! Mirroring real Kafka with `kafka-cluster-mirrors` alone.

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{
    Ferry, Isolation, KAFKA_2_1, KAFKA_3_9, KAFKA_4_4, Kafka, Playbook, Version, eventually,
    files_ending,
};
use ferry_wire::batch::{Batch, BatchError};
use ferry_wire::{Offset, TopicPartition, topic_name};
use serde_json::Value;

use crate::migration::check_same_bytes;

#[tokio::test]
async fn a_mirror_of_kafka_2_1_from_creation_to_deletion() -> Result<()> {
    from_creation_to_deletion(KAFKA_2_1).await
}

#[tokio::test]
async fn a_mirror_of_kafka_3_9_from_creation_to_deletion() -> Result<()> {
    from_creation_to_deletion(KAFKA_3_9).await
}

#[tokio::test]
async fn a_mirror_of_kafka_4_4_from_creation_to_deletion() -> Result<()> {
    from_creation_to_deletion(KAFKA_4_4).await
}

async fn from_creation_to_deletion(version: Version) -> Result<()> {
    let kafka = Kafka::start(version).await?;
    let ferry = Ferry::start_with(&[("mirror.metadata.refresh.interval.ms", "500")]).await?;
    let (source, destination) = (kafka.client(), ferry.client());
    let writer = source.writer(&[("compression.type", "zstd")])?;
    let fill = async |topic: &str| {
        source.create_topic(topic, 1, &[]).await?;
        writer.write(&TopicPartition::new(topic, 0), (0..100).map(|n| format!("order-{n}"))).await
    };
    for topic in ["orders-eu", "orders-tmp", "other"] {
        fill(topic).await?;
    }
    let orders = TopicPartition::new("orders-eu", 0);

    ferry.create_mirror("m", &kafka.bootstrap(), &[]).await?;
    let start = ["--start", "--mirror", "m", "--topics", "orders-.*", "--exclude", ".*-tmp"];
    ferry.mirrors(&start).await?.success()?;
    wait_for_row(&ferry, "orders-eu", |row| row["destinationOffset"] == 100 && row["lag"] == 0)
        .await?;

    // A new topic, a new log start and a group's offset all follow by themselves.
    fill("orders-us").await?;
    source.delete_records(&orders, Offset(30)).await?;
    source.commit("billing", &orders, Offset(55)).await?;
    wait_for_row(&ferry, "orders-us", |row| row["destinationOffset"] == 100).await?;
    eventually("the log start and the group to follow", async || {
        let start = destination.offsets(&orders).await?.start;
        let committed = destination.committed("billing", &orders).await?;
        ensure!((start, committed) == (Offset(30), Some(Offset(55))), "{start}, {committed:?}");
        Ok(())
    })
    .await?;
    assert_eq!(ferry.describe_mirrors().await?.len(), 2, "only the chosen topics are mirrored");

    // Kafka 2.1 has no topic ids.
    if version != KAFKA_2_1 {
        let mut ids = Vec::new();
        for client in [&source, &destination] {
            let mut topics = client.metadata().await?.topics;
            topics.retain(|topic| topic.name == Some(topic_name("orders-eu")));
            ids.push(topics[0].topic_id);
        }
        assert!(!ids[0].is_nil() && ids[0] == ids[1], "{ids:?}");
    }

    let refusal =
        destination.writer(&[])?.write(&orders, ["too soon"]).await.expect_err("it is read-only");
    assert!(refusal.to_string().contains("PolicyViolation"), "{refusal}");
    let refusal = ferry.mirrors(&["--delete", "--mirror", "m"]).await?;
    assert_ne!(refusal.code, 0, "{refusal}");

    ferry.mirrors(&["--stop", "--mirror", "m"]).await?.success()?;
    check_same_bytes(&source, &destination, &["orders-eu", "orders-us"]).await?;
    assert_eq!(destination.writer(&[])?.write(&orders, ["now"]).await?, [Offset(101)]);

    let is_listed = async || {
        let list = ferry.mirrors(&["--list"]).await?.success()?;
        anyhow::Ok(list.stdout.split_whitespace().any(|word| word == "m"))
    };
    assert!(is_listed().await?);
    ferry.mirrors(&["--delete", "--mirror", "m"]).await?.success()?;
    assert!(!is_listed().await?);
    assert_eq!(destination.read(&["orders-eu"], Isolation::ReadCommitted).await?.len(), 71);
    Ok(())
}

#[tokio::test]
async fn an_old_format_topic_fails_with_a_message_and_is_not_copied() -> Result<()> {
    let (kafka, ferry) = (Kafka::start(KAFKA_2_1).await?, Ferry::start().await?);
    let source = kafka.client();
    let topics = [("format-0", "0.9.0"), ("format-1", "0.10.2"), ("modern", "2.1")];
    for (topic, format) in topics {
        source.create_topic(topic, 1, &[("message.format.version", format)]).await?;
        source.writer(&[])?.write(&TopicPartition::new(topic, 0), ["one", "two"]).await?;
    }
    let steps = ["create_mirror", "discover_topics", "wait_for_zero_lag", "stop_mirror"];
    let playbook = Playbook::new(&kafka.bootstrap(), &ferry.bootstrap(), &steps)?;

    let output = playbook.migrate(&["run"]).await?;
    assert!(output.code != 0 && output.stderr.contains("message format"), "{output}");

    for (magic, (topic, _)) in (0..2).zip(topics) {
        let segments = files_ending(&kafka.data_dir(0).join(format!("{topic}-0")), ".log")?;
        let on_disk = Batch::parse(&std::fs::read(&segments[0])?).err();
        assert!(matches!(on_disk, Some(BatchError::OldFormat { magic: m, .. }) if m == magic));

        let row = wait_for_row(&ferry, topic, |row| row["state"] == "FAILED").await?;
        let message = row["errorMessage"].as_str().unwrap_or_default();
        assert!(message.contains(&format!("message format {magic}")), "{row}");
        let copy = ferry.client().offsets(&TopicPartition::new(topic, 0)).await?;
        assert_eq!(copy, Offset(0)..Offset(0));
    }
    wait_for_row(&ferry, "modern", |row| row["state"] == "MIRRORING" && row["lag"] == 0).await?;
    Ok(())
}

async fn wait_for_row(
    ferry: &Ferry,
    topic: &str,
    wanted: impl Fn(&Value) -> bool,
) -> Result<Value> {
    eventually(&format!("the state of {topic}"), async || {
        let rows = ferry.describe_mirrors().await?;
        let row = rows.iter().find(|row| row["topic"] == topic && wanted(row));
        row.cloned().with_context(|| format!("{rows:?}"))
    })
    .await
}
