//! A client reads committed records, and writes them and its offset in transactions.

use anyhow::{Result, ensure};
use ferry_compat_tests::{Client, Isolation, eventually};
use ferry_wire::{Offset, TopicPartition};

use super::driver::{Driver, Protocol};

pub async fn check(client: &Client, driver: &mut Driver, protocol: Protocol) -> Result<()> {
    let [group, from, to] = ["copier", "from", "to"].map(|role| format!("{protocol}-{role}"));
    client.create_topic(&from, 1, &[]).await?;
    client.create_topic(&to, 1, &[]).await?;
    let (input, output) = (TopicPartition::new(&*from, 0), TopicPartition::new(&*to, 0));

    // The record after the last that is copied keeps every library's position off the marker.
    let transactor = client.transactor(&from).await?;
    let plain = client.writer(&[])?;
    transactor.begin()?;
    transactor.write(&input, ["aborted"]).await?;
    let first = plain.write(&input, ["one", "two", "three"]).await?;
    transactor.abort().await?;
    transactor.begin()?;
    let second = transactor.write(&input, ["four", "five"]).await?;
    transactor.commit().await?;

    // A producer is told that its transaction has ended before the markers are written.
    let check_outcome = async |copied: &[&str], place: Option<Offset>, markers: usize| {
        eventually("the transaction's marker", async || {
            let log = client.raw_log(&output).await?;
            let found = log.batches().filter(|batch| batch.is_control()).count();
            ensure!(found == markers, "there are {found} markers");
            Ok(())
        })
        .await?;
        assert_eq!(client.values(&to, Isolation::ReadCommitted).await?, copied, "{group}");
        assert_eq!(client.committed(&group, &input).await?, place, "{group}");
        anyhow::Ok(())
    };

    driver.command(&format!("start-copier {group} {from} {to} {protocol}")).await?;
    driver.command("copy 2 commit").await?;
    check_outcome(&["one", "two"], Some(first[2]), 1).await?;
    driver.command("copy 2 abort").await?;
    check_outcome(&["one", "two"], Some(first[2]), 2).await?;
    driver.command("copy 2 commit").await?;
    check_outcome(&["one", "two", "three", "four"], Some(second[1]), 3).await?;

    let everything = client.values(&to, Isolation::ReadUncommitted).await?;
    assert_eq!(everything, ["one", "two", "three", "four", "three", "four"], "{group}");
    Ok(())
}
