//! Real client libraries produce, consume in groups and use transactions, all in the same scenarios.

pub mod driver;
mod history;
mod old_readers;
mod rebalances;
mod transactions;

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Client, Ferry, KAFKA_2_1, KAFKA_3_9, KAFKA_4_4};
use ferry_wire::TopicPartition;

use driver::Protocol::{Consumer, Cooperative, Eager};
use driver::{Driver, Protocol};
pub use driver::{Library, python};
use rebalances::Membership::{self, Dynamic, Static};

#[tokio::test]
async fn java_2_1() -> Result<()> {
    check(Library::Java(KAFKA_2_1), &[Eager], &[Dynamic]).await
}

#[tokio::test]
async fn java_3_9() -> Result<()> {
    check(Library::Java(KAFKA_3_9), &[Eager, Cooperative], &[Dynamic, Static]).await
}

#[tokio::test]
async fn java_4_4() -> Result<()> {
    check(Library::Java(KAFKA_4_4), &[Eager, Cooperative, Consumer], &[Dynamic, Static]).await
}

#[tokio::test]
async fn librdkafka() -> Result<()> {
    check(Library::Librdkafka, &[Eager, Cooperative, Consumer], &[Dynamic, Static]).await
}

#[tokio::test]
async fn franz_go() -> Result<()> {
    check(Library::FranzGo, &[Eager, Cooperative, Consumer], &[Dynamic, Static]).await
}

#[tokio::test]
async fn kafka_python() -> Result<()> {
    check(Library::KafkaPython, &[Eager, Cooperative], &[Dynamic, Static]).await
}

async fn check(library: Library, protocols: &[Protocol], memberships: &[Membership]) -> Result<()> {
    // No session ends within a test's patience, so only a member's own word moves its partitions.
    let ferry = Ferry::start_with(&[
        ("group.consumer.heartbeat.interval.ms", "200"),
        ("group.consumer.session.timeout.ms", "600000"),
    ])
    .await?;
    let (client, mut driver) = (ferry.client(), Driver::start(library, &ferry.bootstrap()).await?);
    for &protocol in protocols {
        for &membership in memberships {
            rebalances::check(&client, &mut driver, protocol, membership)
                .await
                .with_context(|| format!("{membership:?} members under the {protocol} protocol"))?;
        }
        transactions::check(&client, &mut driver, protocol)
            .await
            .with_context(|| format!("transactions under the {protocol} protocol"))?;
    }
    Ok(())
}

/// The values that a member reads until it has committed the end of a topic of one partition.
pub async fn read_in_group(
    library: Library,
    client: &Client,
    group: &str,
    protocol: &str,
    partition: &TopicPartition,
) -> Result<Vec<String>> {
    let log = client.raw_log(partition).await?;
    let end = log.batches().filter(|batch| !batch.is_control()).last().map(|it| it.next_offset());
    let mut driver = Driver::start(library, client.bootstrap()).await?;
    driver.command(&format!("join {group}/one {group} {} {protocol} -", partition.topic)).await?;
    let has_finished = async || {
        let committed = client.committed(group, partition).await?;
        ensure!(committed >= end, "{library:?} is at {committed:?}");
        Ok(())
    };
    driver.until("the group to reach the end", has_finished).await?;
    driver.command(&format!("leave {group}/one")).await?;
    Ok(history::History::replay(group, &driver.events()).read.into_values().flatten().collect())
}
