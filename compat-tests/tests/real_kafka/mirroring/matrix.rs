//! One mirror's life, from each release of Apache Kafka. The result is the table in the docs.

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{
    Client, Ferry, Isolation, KAFKA_2_1, KAFKA_2_4, KAFKA_2_8, KAFKA_3_9, KAFKA_4_1, KAFKA_4_4,
    Kafka, Version, eventually,
};
use ferry_wire::security::{Acl, AclFilter, Operation, ResourceType};
use ferry_wire::{Offset, TopicPartition, topic_name};
use kafka_protocol::messages::FetchRequest;

use super::{BRISK, steer};
use crate::equality::check_same_bytes;

const HEADER: &str = "| Source | Fetch version | Bytes and offsets | Topic ids | Configs | Groups | ACLs |\n\
                      |---|--:|---|---|---|---|---|\n";

#[tokio::test]
async fn every_release_is_mirrored_as_the_docs_say() -> Result<()> {
    let versions = [KAFKA_2_1, KAFKA_2_4, KAFKA_2_8, KAFKA_3_9, KAFKA_4_1, KAFKA_4_4];
    let mut rows = String::new();
    for pair in versions.chunks(2) {
        let (first, second) =
            tokio::join!(from_creation_to_deletion(pair[0]), from_creation_to_deletion(pair[1]));
        rows += &(first.context(pair[0])? + &second.context(pair[1])?);
    }
    let table = format!("{HEADER}{rows}");
    println!("{table}");
    let docs = include_str!("../../../../docs/compatibility.md");
    assert!(docs.contains(&table), "docs/compatibility.md should have this:\n{table}");
    Ok(())
}

/// Returns the release's row of the table.
async fn from_creation_to_deletion(version: Version) -> Result<String> {
    let secured = |version: Version| {
        [("authorizer.class.name", version.authorizer()), ("super.users", "User:ANONYMOUS")]
    };
    let kafka = Kafka::builder(version).set_all(&secured(version)).start().await?;
    let ferry = Ferry::start_with(&[&BRISK[..], &secured(KAFKA_4_4)].concat()).await?;
    let (source, destination) = (kafka.client(), ferry.client());
    let orders = TopicPartition::new("orders-eu", 0);
    source.create_topic("orders-eu", 1, &[("retention.ms", "864000000")]).await?;
    fill(&source, &orders).await?;
    for topic in ["orders-tmp", "other"] {
        source.create_topic(topic, 1, &[]).await?;
    }

    let acls = [
        Acl::allow("User:till", Operation::Write, ResourceType::Topic, "orders-").prefixed(),
        Acl::deny("User:till", Operation::Read, ResourceType::Group, "billing"),
        Acl::allow("User:leaver", Operation::Read, ResourceType::Topic, "orders-eu"),
    ];
    source.cluster()?.create_acls(&acls).await?;

    ferry.create_mirror("m", &kafka.bootstrap(), &[]).await?;
    let start = ["--start", "--mirror", "m", "--topics", "orders-.*", "--exclude", ".*-tmp"];
    ferry.mirrors(&start).await?.success()?;
    ferry.caught_up(&source, "orders-eu").await?;

    has_acls(&destination, &acls).await?;

    // A new topic, a new log start, a group's offset and a revocation all follow by themselves.
    source.cluster()?.delete_acls(&acls[2..]).await?;
    source.create_topic("orders-us", 1, &[]).await?;
    source.writer(&[])?.write(&TopicPartition::new("orders-us", 0), ["late"]).await?;
    source.delete_records(&orders, Offset(30)).await?;
    source.commit("billing", &orders, Offset(55)).await?;
    ferry.caught_up(&source, "orders-us").await?;
    eventually("the log start and the group to follow", async || {
        let start = destination.offsets(&orders).await?.start;
        let committed = destination.committed("billing", &orders).await?;
        ensure!((start, committed) == (Offset(30), Some(Offset(55))), "{start}, {committed:?}");
        Ok(())
    })
    .await?;
    has_acls(&destination, &acls[..2]).await?;
    assert_eq!(ferry.describe_mirrors().await?.len(), 2, "only the chosen topics are mirrored");
    assert_eq!(destination.topic_configs("orders-eu").await?["retention.ms"], "864000000");
    let ids = match (topic_id(&source).await?, topic_id(&destination).await?) {
        (theirs, ours) if theirs.is_nil() && !ours.is_nil() => "new",
        (theirs, ours) if theirs == ours => "equal",
        ids => panic!("the topic's ids are {ids:?}"),
    };

    let refusal =
        destination.writer(&[])?.write(&orders, ["too soon"]).await.expect_err("it is read-only");
    assert!(refusal.to_string().contains("PolicyViolation"), "{refusal}");
    ferry.mirrors(&["--delete", "--mirror", "m"]).await?.exited(1)?;

    steer(&ferry, "--stop").await?;
    check_same_bytes(&source, &destination, &["orders-eu", "orders-us"]).await?;
    assert_eq!(destination.writer(&[])?.write(&orders, ["now"]).await?, [Offset(104)]);
    steer(&ferry, "--delete").await?;
    assert_eq!(ferry.mirrors(&["--list"]).await?.success()?.stdout.lines().count(), 1);
    assert_eq!(destination.read(&["orders-eu"], Isolation::ReadCommitted).await?.len(), 72);

    let fetch = source.connect().await?.version_of::<FetchRequest>()?;
    Ok(format!("| {version} | {fetch} | equal | {ids} | equal | equal | equal |\n"))
}

async fn has_acls(client: &Client, expected: &[Acl]) -> Result<()> {
    eventually("the ACLs to follow", async || {
        let found = client.cluster()?.describe_acls(&AclFilter::ALL).await?;
        ensure!(found == expected.iter().cloned().collect(), "there are {found:?}");
        Ok(())
    })
    .await
}

/// 100 records in all codecs, and then a committed and an aborted transaction.
async fn fill(source: &Client, partition: &TopicPartition) -> Result<()> {
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        let writer = source.writer(&[("compression.type", codec)])?;
        writer.write(partition, (0..20).map(|n| format!("{codec}-{n:0100}"))).await?;
    }
    let till = source.transactor("till").await?;
    till.begin()?;
    till.write(partition, ["committed"]).await?;
    till.commit().await?;
    till.begin()?;
    till.write(partition, ["aborted"]).await?;
    till.abort().await?;
    eventually("the markers", async || {
        ensure!(source.offsets(partition).await?.end == Offset(104));
        Ok(())
    })
    .await
}

async fn topic_id(client: &Client) -> Result<uuid::Uuid> {
    let topics = client.metadata().await?.topics;
    let topic = topics.iter().find(|topic| topic.name == Some(topic_name("orders-eu")));
    Ok(topic.context("there is no such topic")?.topic_id)
}
