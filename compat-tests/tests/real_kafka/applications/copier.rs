//! Kafka's `TransactionalMessageCopier`, while it and the broker are killed.

use anyhow::{Result, ensure};
use ferry_compat_tests::{Client, Ferry, Isolation, Java, Jvm, eventually};
use ferry_wire::TopicPartition;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::progress;
use crate::equality::check_equal;

const SEED: u64 = 1;
const PARTITIONS: i32 = 3;
/// Records for each partition between two kills.
const STRETCH: i64 = 500;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Victim {
    Copier,
    Broker,
    Both,
}

#[tokio::test]
async fn each_record_is_copied_once_across_kills() -> Result<()> {
    let mut random = StdRng::seed_from_u64(SEED);
    let mut victims = [[Victim::Broker; 5].as_slice(), &[Victim::Copier, Victim::Both]].concat();
    victims.shuffle(&mut random);

    let mut ferry = Ferry::start().await?;
    let client = ferry.client();
    client.create_topic("input", PARTITIONS, &[]).await?;
    client.create_topic("output", PARTITIONS, &[]).await?;
    write_stretch(&client, 0).await?;
    let copier = Java::tool("TransactionalMessageCopier")
        .args(["--broker-list", &ferry.bootstrap(), "--transactional-id", "copier"])
        .args(["--input-topic", "input", "--input-partition", "0", "--output-topic", "output"])
        .args(["--consumer-group", "copier", "--group-mode", "--use-group-metadata"])
        .args(["--transaction-size", "20", "--transaction-timeout", "600000"])
        .args(["--enable-random-aborts"])
        .spawn()
        .await?;

    // There is always a whole stretch left to copy at the start of a wait, so each wait ends.
    for (stretch, victim) in (1..).zip(victims) {
        let within = random.random_range(1..STRETCH * i64::from(PARTITIONS) / 2);
        let point = progress(&client, "output").await? + within;
        write_stretch(&client, stretch).await?;
        let has_reached_point = async || {
            let now = progress(&client, "output").await?;
            ensure!(now >= point, "the output ends at {now}, short of {point}");
            Ok(())
        };
        keep_copying_until(&copier, has_reached_point).await?;

        if victim != Victim::Copier {
            ferry.kill().await?;
        }
        if victim != Victim::Broker {
            copier.kill().await?;
        }
        if victim != Victim::Copier {
            ferry.restart().await?;
        }
    }

    let input = client.values("input", Isolation::ReadCommitted).await?;
    let has_finished = async || {
        let copied = client.values("output", Isolation::ReadCommitted).await?;
        let ends = input.chunks(input.len() / PARTITIONS as usize).filter_map(<[_]>::last);
        ensure!(ends.into_iter().all(|end| copied.contains(end)), "{} are copied", copied.len());
        Ok(copied)
    };
    let copied = keep_copying_until(&copier, has_finished).await?;
    check_equal(&input, &copied)?;
    let attempted = client.values("output", Isolation::ReadUncommitted).await?;
    assert!(attempted.len() > copied.len(), "no transaction was aborted");
    Ok(())
}

/// In a transaction. The copier counts its marker as a record still to copy, and so keeps running.
async fn write_stretch(client: &Client, stretch: i64) -> Result<()> {
    let transactor = client.transactor("input").await?;
    transactor.begin()?;
    for number in 0..PARTITIONS {
        let values = (0..STRETCH).map(|n| format!("{number}-{stretch}-{n}"));
        transactor.write(&TopicPartition::new("input", number), values).await?;
    }
    transactor.commit().await
}

/// Starts the copier again whenever it was killed or ran out of input. It must never fail.
async fn keep_copying_until<T>(
    copier: &Jvm,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    eventually("the copier to advance", async || {
        if !copier.is_running().await? {
            assert!(!copier.stderr().contains("Shutting down after unexpected error"));
            copier.restart().await?;
        }
        attempt().await
    })
    .await
}
