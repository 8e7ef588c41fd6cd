//! Many partitions with little to copy, which a mirror fetches in a session.

use anyhow::{Result, ensure};
use ferry_compat_tests::{Client, Ferry, KAFKA_2_1, KAFKA_4_4, Kafka, Version, eventually};
use ferry_wire::{Offset, topic_name};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};

use super::mirror;

const ONE_SLOT: (&str, &str) = ("max.incremental.fetch.session.cache.slots", "1");
const FETCH_VERSION: i16 = 10;

/// The source has room for one session, so it refuses ours once the mirror has its own.
async fn wait_for_session(source: &Client) -> Result<()> {
    let topic = FetchTopic::default().with_topic(topic_name("wide"));
    let topics = vec![topic.with_partitions(vec![FetchPartition::default()])];
    let opening = FetchRequest::default().with_session_epoch(0).with_topics(topics);
    eventually("the mirror's session", async || {
        let connection = source.connect().await?;
        let ours = connection.send_at(&opening, FETCH_VERSION).await?.session_id;
        let closing = FetchRequest::default().with_session_id(ours).with_session_epoch(-1);
        connection.send_at(&closing, FETCH_VERSION).await?;
        ensure!(ours == 0, "the slot is free");
        Ok(())
    })
    .await
}

async fn writes_and_trims_arrive(source: &Client) -> Result<()> {
    let ferry = Ferry::start_with(&[("mirror.auto.fetchers.max", "1")]).await?;
    source.create_topic("wide", 20, &[]).await?;
    let (partitions, writer) = (source.partitions(&["wide"]).await?, source.writer(&[])?);
    mirror(&ferry, source.bootstrap(), "wide", &[("fetch.wait.max.ms", "20")]).await?;
    ferry.mirrored("wide", |it| it.lag() == Some(0)).await?;
    for (number, trims) in [(7, false), (7, false), (19, false), (0, false), (7, true)] {
        wait_for_session(source).await?;
        let partition = &partitions[number];
        if trims {
            source.delete_records(partition, Offset(2)).await?
        } else {
            drop(writer.write(partition, ["one", "two"]).await?)
        }
        eventually("an equal copy", async || {
            let (theirs, ours) =
                (source.raw_log(partition).await?, ferry.client().raw_log(partition).await?);
            ensure!(ours == theirs, "it has {:?} of {:?}", ours.offsets, theirs.offsets);
            Ok(())
        })
        .await?;
        ferry.mirrored("wide", |it| it.lag() == Some(0) && it.retry_attempt == 0).await?;
    }
    Ok(())
}

async fn from_kafka(version: Version) -> Result<()> {
    // Kafka 4 shares the slots out among eight caches, and a session is refused by the one it meets.
    let kafka =
        Kafka::builder(version).set(ONE_SLOT.0, if version < KAFKA_4_4 { "1" } else { "8" });
    writes_and_trims_arrive(&kafka.start().await?.client()).await
}

#[tokio::test]
async fn from_kafka_2_1() -> Result<()> {
    from_kafka(KAFKA_2_1).await
}

#[tokio::test]
async fn from_kafka_4_4() -> Result<()> {
    from_kafka(KAFKA_4_4).await
}

#[tokio::test]
async fn from_ferry() -> Result<()> {
    writes_and_trims_arrive(&Ferry::start_with(&[ONE_SLOT]).await?.client()).await
}
