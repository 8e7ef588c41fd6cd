//! Reading from a follower in one's own rack, as a mirror and as a Java consumer.

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{
    Client, Ferry, FerryCluster, Java, KAFKA_2_4, KAFKA_4_4, Kafka, Version, eventually,
};
use ferry_wire::TopicPartition;

use super::mirror;

const SELECTOR: (&str, &str) =
    ("replica.selector.class", "org.apache.kafka.common.replica.RackAwareReplicaSelector");
const RECORDS: usize = 200;

/// Writes many small batches to a partition that is on every broker. Returns a follower's rack.
async fn fill(source: &Client, brokers: i32) -> Result<(TopicPartition, String)> {
    source.create_replicated_topic("t", 1, brokers, &[]).await?;
    let (partition, writer) = (TopicPartition::new("t", 0), source.writer(&[])?);
    for number in 0..RECORDS {
        writer.write(&partition, [format!("{number:01000}")]).await?;
    }
    let (leader, all) = (source.leader(&partition).await?, source.metadata().await?.brokers);
    let follower = all.iter().find(|it| it.node_id.0 as usize != leader).context("no follower")?;
    Ok((partition, follower.rack.as_deref().context("no rack")?.to_owned()))
}

async fn the_backlog_comes_from_a_follower(source: &Client, brokers: i32) -> Result<()> {
    let ((partition, rack), ferry) = (fill(source, brokers).await?, Ferry::start().await?);
    let settings = [("client.rack", &*rack), ("fetch.max.bytes", "10000")];
    mirror(&ferry, source.bootstrap(), "t", &settings).await?;
    ferry.caught_up(source, "t").await?;
    source.writer(&[])?.write(&partition, ["later"]).await?;
    ferry.caught_up(source, "t").await?;
    eventually("an equal copy", async || {
        ensure!(ferry.client().raw_log(&partition).await? == source.raw_log(&partition).await?);
        Ok(())
    })
    .await?;
    let log = ferry.log();
    let (_, told) =
        log.split_once("the rest comes from the source's leader").context("no follower")?;
    let end =
        told.split_once("end=").and_then(|(_, it)| it.split_whitespace().next()?.parse().ok());
    ensure!(end.is_some_and(|end| (RECORDS / 2..RECORDS).contains(&end)), "it gave {end:?}");
    Ok(())
}

async fn from_kafka(version: Version) -> Result<()> {
    let kafka = Kafka::builder(version).brokers(2).in_racks().set_all(&[SELECTOR]).start().await?;
    the_backlog_comes_from_a_follower(&kafka.client(), 2).await
}

#[tokio::test]
async fn from_kafka_2_4() -> Result<()> {
    from_kafka(KAFKA_2_4).await
}

#[tokio::test]
async fn from_kafka_4_4() -> Result<()> {
    from_kafka(KAFKA_4_4).await
}

#[tokio::test]
async fn from_ferry_whose_follower_also_serves_a_java_consumer() -> Result<()> {
    let in_rack = |it: ferry_compat_tests::FerryClusterBuilder, id| {
        it.set_on(id, "broker.rack", &format!("r{id}"))
    };
    let cluster =
        (0..3).fold(FerryCluster::builder().set_all(&[SELECTOR]), in_rack).start().await?;
    let client = cluster.client();
    the_backlog_comes_from_a_follower(&client, 3).await?;
    let leader = client.leader(&TopicPartition::new("t", 0)).await?;
    let all = client.metadata().await?.brokers;
    let follower = all.iter().find(|it| it.node_id.0 as usize != leader).context("no follower")?;
    let rack = format!("client.rack=r{}", follower.node_id.0);
    let read = Java::tool("consumer.ConsoleConsumer")
        .args(["--bootstrap-server", client.bootstrap(), "--topic", "t", "--from-beginning"])
        .args(["--command-property", &rack, "--max-messages", &RECORDS.to_string()]);
    assert_eq!(read.run().await?.success()?.stdout.lines().count(), RECORDS);
    Ok(())
}
