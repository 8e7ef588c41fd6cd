//! `mirror_back` keeps an old cluster equal while brokers die, and a rollback then has little to do.

use anyhow::{Result, ensure};
use ferry_compat_tests::{
    FerryCluster, KAFKA_2_1, KAFKA_3_9, Kafka, Playbook, Version, eventually,
};
use ferry_wire::TopicPartition;

use super::{CUTOVER, await_verification, check_same_records, verification, write_transactions};

#[tokio::test(flavor = "multi_thread")]
async fn to_kafka_2_1() -> Result<()> {
    keep_warm(KAFKA_2_1).await
}

#[tokio::test(flavor = "multi_thread")]
async fn to_kafka_3_9() -> Result<()> {
    keep_warm(KAFKA_3_9).await
}

async fn keep_warm(version: Version) -> Result<()> {
    let (kafka, mut ferry) = tokio::try_join!(Kafka::start(version), FerryCluster::start())?;
    let (old, new, ledger) = (kafka.client(), ferry.client(), TopicPartition::new("ledger", 0));
    old.create_topic("ledger", 1, &[]).await?;
    write_transactions(&old, &ledger, 2).await?;
    let setting = verification(&old).await?;
    let create = ["create_mirror: { config: { replication.factor: 3 } }"];
    let steps = [&create[..], &CUTOVER[1..], &["mirror_back"]].concat();
    let playbook = Playbook::new(&kafka.valve().bootstrap(), &ferry.bootstrap(), &steps)?;
    playbook.migrate(&["run"]).await?.success()?;

    let (topics, cut) = (["ledger", "later"], old.offsets(&ledger).await?.end);
    let faults = async {
        eventually("a write on the source", async || {
            ensure!(old.offsets(&ledger).await?.end > cut);
            Ok(())
        })
        .await?;
        kafka.valve().break_connections();
        let leader = new.leader(&ledger).await?;
        ferry.nodes[leader].kill().await?;
        ferry.nodes[leader].restart().await?;
        ferry.wait_until_whole().await
    };
    tokio::try_join!(write_transactions(&new, &ledger, 40), faults)?;
    new.create_topic("later", 2, &[]).await?;
    new.writer(&[])?.write(&TopicPartition::new("later", 1), ["made on Ferry"]).await?;
    eventually("the source to be equal", async || check_same_records(&old, &new, &topics).await)
        .await?;
    let output = playbook.migrate(&["verify"]).await?.success()?;
    ensure!(output.text().contains("records mirrored back equal"), "{output}");

    write_transactions(&new, &ledger, 4).await?;
    let output = playbook.migrate(&["rollback", "--yes"]).await?.success()?;
    ensure!(output.text().contains("that the brokers had mirrored back"), "{output}");
    check_same_records(&old, &new, &topics).await?;
    await_verification(&old, setting).await?;
    write_transactions(&old, &ledger, 1).await
}
