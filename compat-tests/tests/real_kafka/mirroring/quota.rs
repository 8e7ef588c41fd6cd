//! A source that limits how fast the mirror may read.

use anyhow::Result;
use ferry_compat_tests::{Ferry, KAFKA_2_1, Kafka};
use ferry_wire::TopicPartition;

use super::mirror;

/// Kafka 2.1 never sends a reply that is larger than a window of its quota: here, 400 kB.
#[tokio::test]
async fn a_quota_smaller_than_a_full_reply_does_not_stall_the_copy() -> Result<()> {
    let kafka = Kafka::builder(KAFKA_2_1)
        .set("quota.consumer.default", "200000")
        .set("quota.window.num", "3");
    let (kafka, ferry) = tokio::try_join!(kafka.start(), Ferry::start())?;
    let (old, partition) = (kafka.client(), TopicPartition::new("orders", 0));
    old.create_topic("orders", 1, &[]).await?;
    let values = (0..1000).map(|number| format!("{number:01000}"));
    old.writer(&[("batch.size", "16384")])?.write(&partition, values).await?;

    mirror(&ferry, &kafka.bootstrap(), "orders", &[]).await?;
    assert_eq!(ferry.caught_up(&old, "orders").await?.destination_offset.0, 1000);
    Ok(())
}
