//! Sources that elect new leaders, cleanly and not.

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{
    Client, Ferry, FerryCluster, Java, KAFKA_2_1, KAFKA_3_9, KAFKA_4_4, Kafka, Scratch, Version,
    eventually,
};
use ferry_wire::mirror::{FailureKind, MirrorState, OffsetRange};
use ferry_wire::{Offset, TopicPartition, topic_name};
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::{AlterPartitionReassignmentsRequest, ElectLeadersRequest};

use super::{BRISK, comes_to_hold, failure, mirror, steer};
use crate::clients::{Library, read_in_group};

#[tokio::test]
async fn an_unclean_election_on_kafka_2_1() -> Result<()> {
    unclean_election(KAFKA_2_1).await
}

#[tokio::test]
async fn an_unclean_election_on_kafka_3_9() -> Result<()> {
    unclean_election(KAFKA_3_9).await
}

async fn unclean_election(version: Version) -> Result<()> {
    let kafka = Kafka::builder(version).brokers(2).set("controlled.shutdown.max.retries", "1");
    let ferry = FerryCluster::builder().set_all(&BRISK);
    let (kafka, mut ferry) = tokio::try_join!(kafka.start(), ferry.start())?;
    let (old, new, orders) = (kafka.client(), ferry.client(), TopicPartition::new("orders", 0));
    old.create_topic_on("orders", &[&[0, 1]], &[("unclean.leader.election.enable", "true")])
        .await?;
    old.writer(&[])?.write(&orders, ["both"; 2]).await?;
    mirror(&ferry.nodes[0], &kafka.bootstrap(), "orders", &[("replication.factor", "3")]).await?;
    kafka.broker(1)?.stop().await?;
    old.writer(&[])?.write(&orders, ["lost"; 3]).await?;
    ferry.nodes[0].caught_up(&old, "orders").await?;
    let before = new.raw_log(&orders).await?;

    // The mirror meets a source that has written past the copy again, so lengths tell nothing.
    steer(&ferry.nodes[0], "--pause").await?;
    kafka.broker(0)?.stop().await?;
    kafka.broker(1)?.restart().await?;
    eventually("the unclean leader", async || old.offsets(&orders).await).await?;
    old.writer(&[])?.write(&orders, ["instead"; 5]).await?;
    steer(&ferry.nodes[0], "--resume").await?;
    let message = failure(&ferry.nodes[0], "orders", FailureKind::Diverged).await?;
    assert!(message.contains("lost offsets 2 to 4"), "{message}");
    assert!(new.raw_log(&orders).await? == before);

    let leader = new.leader(&orders).await?;
    let absent = (leader + 1) % 3;
    ferry.nodes[absent].stop().await?;
    let (folder, node) = (Scratch::new()?, &ferry.nodes[leader]);
    let allowed = folder.write("m.properties", "mirror.unclean.leader.election.enable=true")?;
    node.mirrors(&["--alter", "--mirror", "m", "--mirror-config", &allowed]).await?.success()?;
    steer(node, "--recover").await?;
    let waits = format!("Waiting for broker {absent}");
    let waiting = node.mirrored("orders", |it| it.error_message.iter().any(|m| m.contains(&waits)));
    assert_eq!(waiting.await?.state, MirrorState::UleRecovery);

    ferry.nodes[absent].restart().await?;
    let matched = ferry.nodes[leader].caught_up(&old, "orders").await?;
    assert_eq!(matched.truncated_ranges, [OffsetRange { start: Offset(2), end: Offset(5) }]);
    comes_to_hold(&new, "orders", &[&["both"; 2][..], &["instead"; 5]].concat()).await?;
    assert!(new.raw_log(&orders).await? == old.raw_log(&orders).await?);
    ferry.wait_until_equal(&[orders]).await
}

async fn leader_epoch(client: &Client) -> Result<i32> {
    let topics = client.metadata().await?.topics;
    let topic = topics.iter().find(|topic| topic.name == Some(topic_name("orders")));
    Ok(topic.context("there is no such topic")?.partitions[0].leader_epoch)
}

/// Makes the other of two brokers lead.
async fn elect_another(source: &Client, partition: &TopicPartition) -> Result<()> {
    let next = 1 - source.leader(partition).await?;
    let replicas = [next, 1 - next].map(|id| (id as i32).into());
    let wanted = ReassignablePartition::default().with_replicas(Some(replicas.into()));
    let topic = ReassignableTopic::default().with_name(topic_name(&partition.topic));
    let reassign = AlterPartitionReassignmentsRequest::default()
        .with_topics(vec![topic.with_partitions(vec![wanted])]);
    let connection = source.connect().await?;
    eventually("an election", async || {
        connection.send(&reassign).await?;
        connection.send(&ElectLeadersRequest::default().with_topic_partitions(None)).await?;
        ensure!(source.leader(partition).await? == next, "the leader is the same");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn consumers_resume_exactly_after_many_elections() -> Result<()> {
    let kafka = Kafka::builder(KAFKA_4_4).brokers(2).start().await?;
    let ferry = Ferry::start_with(&BRISK).await?;
    let (old, new, orders) = (kafka.client(), ferry.client(), TopicPartition::new("orders", 0));
    old.create_topic_on("orders", &[&[0, 1]], &[]).await?;
    mirror(&ferry, &kafka.bootstrap(), "orders", &[]).await?;
    let writer = old.writer(&[("enable.idempotence", "true"), ("retry.backoff.ms", "10")])?;
    let mut early = Vec::new();
    while leader_epoch(&old).await? < 25 {
        elect_another(&old, &orders).await?;
        early.push(format!("early-{}", early.len()));
        writer.write(&orders, early.last()).await?;
        ferry.caught_up(&old, "orders").await?;
        let log = new.raw_log(&orders).await?;
        let newest = log.batches().last().context("nothing is copied")?.leader_epoch().0;
        assert!(leader_epoch(&new).await? > newest);
    }

    // Each commits the epoch of its last record, and checks it against the log when it resumes.
    let java = async |client: &Client, reset: &str| {
        let arguments = [client.bootstrap(), "java", reset, &early.len().to_string(), "orders"];
        let output =
            Java::new(KAFKA_4_4, "ReadGroup.java").args(arguments).run().await?.success()?;
        anyhow::Ok(Vec::from_iter(output.stdout.lines().map(String::from)))
    };
    assert_eq!(java(&old, "earliest").await?.len(), early.len());
    old.read_as_group("librdkafka", &["orders"], "earliest", usize::MAX).await?;
    assert_eq!(read_in_group(Library::FranzGo, &old, "go", "eager", &orders).await?, early);
    let at = writer.write(&orders, ["late"]).await?[0];
    ferry.caught_up(&old, "orders").await?;
    steer(&ferry, "--stop").await?;
    new.writer(&[])?.write(&orders, ["new"]).await?;

    assert_eq!(
        java(&new, "none").await?,
        [format!("{orders} {at} late"), format!("{orders} {} new", at + 1)]
    );
    let rest = new.read_as_group("librdkafka", &["orders"], "error", usize::MAX).await?;
    assert_eq!(Vec::from_iter(rest.iter().map(|record| record.offset)), [at, at + 1]);
    assert_eq!(
        read_in_group(Library::FranzGo, &new, "go", "resume", &orders).await?,
        ["late", "new"]
    );
    Ok(())
}
