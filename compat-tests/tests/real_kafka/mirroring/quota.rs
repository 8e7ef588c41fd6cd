//! A source, or a link to it, that limits how fast the mirror and the proof may read.

use std::time::Duration;

use anyhow::Result;
use ferry_compat_tests::{Ferry, KAFKA_2_1, Kafka, LongLink, Playbook};
use ferry_wire::TopicPartition;

use super::mirror;

/// Kafka 2.1 never sends a reply that is larger than a window of its quota: here, 400 kB.
#[tokio::test]
async fn a_quota_smaller_than_a_full_reply_stalls_neither_the_copy_nor_the_proof() -> Result<()> {
    let kafka = Kafka::builder(KAFKA_2_1)
        .set("quota.consumer.default", "200000")
        .set("quota.window.num", "3");
    let (kafka, ferry) = tokio::try_join!(kafka.start(), Ferry::start())?;
    let (old, partition) = (kafka.client(), TopicPartition::new("orders", 0));
    old.create_topic("orders", 1, &[]).await?;
    let values = (0..1500).map(|number| format!("{number:01000}"));
    old.writer(&[("batch.size", "16384")])?.write(&partition, values).await?;

    let steps = [
        "create_mirror",
        "discover_topics",
        "wait_for_lag: { below: 1 }",
        "verify_data: { deep: true }",
    ];
    let playbook = Playbook::new(&kafka.bootstrap(), &ferry.bootstrap(), &steps)?;
    let output = playbook.migrate(&["run"]).await?.success()?;
    let proof = "compared as bytes; librdkafka also read all of them";
    assert!(output.text().contains("1,500 records") && output.text().contains(proof), "{output}");
    Ok(())
}

#[tokio::test]
async fn a_narrow_window_is_filled_with_several_ranges_of_one_partition() -> Result<()> {
    let (kafka, ferry) = tokio::try_join!(Kafka::start(KAFKA_2_1), Ferry::start())?;
    let (old, partition) = (kafka.client(), TopicPartition::new("orders", 0));
    old.create_topic("orders", 1, &[("segment.bytes", "9000000")]).await?;
    // The sizes change by turns, so that some guesses at a range's end go wrong.
    let values =
        (0..20_000_usize).map(|it| format!("{it:0width$}", width = 200 + it / 2500 % 3 * 900));
    old.writer(&[("batch.size", "16384")])?.write(&partition, values).await?;

    kafka.valve().lengthen(LongLink { round_trip: Duration::from_millis(30), window: 100 << 10 });
    mirror(&ferry, &kafka.valve().bootstrap(), "orders", &[]).await?;
    ferry.caught_up(&old, "orders").await?;
    assert!(
        old.raw_log(&partition).await?.bytes() == ferry.client().raw_log(&partition).await?.bytes()
    );
    assert!(kafka.valve().connections() >= 8, "{} connections", kafka.valve().connections());
    Ok(())
}

#[tokio::test]
async fn a_batch_that_no_window_of_the_quota_holds_ends_the_proof_with_its_cause() -> Result<()> {
    let kafka = Kafka::builder(KAFKA_2_1).set("quota.window.num", "3");
    let (kafka, ferry) = tokio::try_join!(kafka.start(), Ferry::start())?;
    let (old, partition) = (kafka.client(), TopicPartition::new("orders", 0));
    old.create_topic("orders", 1, &[]).await?;
    old.writer(&[])?.write(&partition, ["x".repeat(900_000)]).await?;
    kafka.configure("clients", "slow", "consumer_byte_rate=100000").await?;
    ferry.create_mirror(Playbook::NAME, &kafka.bootstrap(), &[]).await?;
    ferry.mirrors(&["--start", "--mirror", Playbook::NAME, "--topics", ".*"]).await?.success()?;
    ferry.caught_up(&old, "orders").await?;

    let source = format!("{}\n  config: slow.properties\npatience: 1s", kafka.bootstrap());
    let playbook = Playbook::new(&source, &ferry.bootstrap(), &["verify_data"])?;
    playbook.folder().write("slow.properties", "client.id=slow")?;
    let output = playbook.migrate(&["run"]).await?.exited(1)?;
    let cause =
        "topic orders, partition 0, offset 0: a quota of the source lets not even one batch";
    assert!(output.text().contains(cause), "{output}");
    Ok(())
}
