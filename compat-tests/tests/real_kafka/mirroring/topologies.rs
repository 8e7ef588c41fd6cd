//! Fan-out and chains. Every cluster hands out producer ids from 0, so each hop has collisions.

use anyhow::Result;
use ferry_compat_tests::{Client, Ferry, FerryCluster, KAFKA_2_1, Kafka};
use ferry_wire::TopicPartition;

use super::{comes_to_hold, mirror, steer};

/// Writes with a new idempotent and a new transactional producer, before and after `between`.
async fn write(
    client: &Client,
    values: &mut Vec<String>,
    who: &str,
    between: impl AsyncFnOnce() -> Result<()>,
) -> Result<()> {
    let orders = TopicPartition::new("orders", 0);
    let writer = client.writer(&[("enable.idempotence", "true")])?;
    let till = client.transactor("till").await?;
    let mut round = async |when: &str| {
        let new = ["idempotent", "transactional"].map(|how| format!("{who}-{how}-{when}"));
        writer.write(&orders, [&new[0]]).await?;
        till.begin()?;
        till.write(&orders, [&new[1]]).await?;
        till.commit().await?;
        values.extend(new);
        comes_to_hold(client, "orders", values).await
    };
    round("before").await?;
    between().await?;
    round("after").await
}

async fn crash(ferry: &mut Ferry) -> Result<()> {
    ferry.kill().await?;
    ferry.restart().await
}

#[tokio::test(flavor = "multi_thread")]
async fn new_producers_lose_nothing_at_any_hop() -> Result<()> {
    let (a, mut b) = tokio::try_join!(Kafka::start(KAFKA_2_1), FerryCluster::start())?;
    let (mut beside_b, mut after_b) = (Ferry::start().await?, Ferry::start().await?);
    a.client().create_topic("orders", 1, &[]).await?;
    mirror(&b.nodes[0], &a.bootstrap(), "orders", &[("replication.factor", "3")]).await?;
    mirror(&beside_b, &a.bootstrap(), "orders", &[]).await?;
    mirror(&after_b, &b.bootstrap(), "orders", &[]).await?;
    let mut of_a = Vec::new();
    write(&a.client(), &mut of_a, "a", async || Ok(())).await?;
    for copy in [b.client(), beside_b.client(), after_b.client()] {
        comes_to_hold(&copy, "orders", &of_a).await?;
    }

    steer(&b.nodes[1], "--stop").await?;
    let (client, mut of_b) = (b.client(), of_a.clone());
    let leader = client.leader(&TopicPartition::new("orders", 0)).await?;
    write(&client, &mut of_b, "b", async || crash(&mut b.nodes[leader]).await).await?;
    comes_to_hold(&after_b.client(), "orders", &of_b).await?;

    for (ferry, mut values) in [(&mut after_b, of_b), (&mut beside_b, of_a)] {
        steer(ferry, "--stop").await?;
        crash(ferry).await?;
        write(&ferry.client(), &mut values, "c", async || crash(ferry).await).await?;
    }
    Ok(())
}
