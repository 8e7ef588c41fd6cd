//! The source is lost, and the destination takes over with what it has.

use anyhow::{Result, ensure};
use ferry_compat_tests::{Client, Ferry, Isolation, KAFKA_2_1, Kafka, Playbook, eventually};
use ferry_wire::batch::Control;
use ferry_wire::{Offset, TopicPartition};

const SOURCE_LOST: &str = "source-lost";

#[tokio::test]
async fn a_forced_stop_with_the_source_down_aborts_the_open_transaction() -> Result<()> {
    let (kafka, ferry) = (Kafka::start(KAFKA_2_1).await?, Ferry::start().await?);
    let (source, destination) = (kafka.client(), ferry.client());
    let payments = TopicPartition::new("payments", 0);
    source.create_topic("payments", 1, &[]).await?;
    let till = source.transactor("till").await?;
    till.begin()?;
    till.write(&payments, ["committed"]).await?;
    till.commit().await?;
    till.begin()?;
    till.write(&payments, ["never finished"]).await?;
    source.writer(&[])?.write(&payments, ["behind the open transaction"]).await?;
    source.commit("billing", &payments, Offset(1)).await?;
    let original = source.raw_log(&payments).await?;

    let synced = "run: touch synced";
    let wait = Playbook::wait_for_file(SOURCE_LOST);
    let steps = [
        "create_mirror",
        "discover_topics",
        "wait_for_lag: { below: 1 }",
        "sync_groups",
        synced,
        &wait,
        "stop_mirror: { force: true }",
    ];
    let playbook = Playbook::new(&kafka.bootstrap(), &ferry.bootstrap(), &steps)?;
    let mut migrate = playbook.spawn_migrate(&["run"])?;
    let synced = playbook.folder().path().join("synced");
    migrate.until("the copy", async || Ok(std::fs::metadata(&synced)?)).await?;
    // As on the source, the open transaction holds back all that follows it.
    assert_eq!(committed_values(&destination).await?, ["committed"]);

    kafka.kill().await?;
    playbook.folder().write(SOURCE_LOST, "")?;
    migrate.wait().await?.success()?;

    let copy = destination.raw_log(&payments).await?;
    assert!(copy.bytes().starts_with(original.bytes()));
    let added: Vec<_> = copy.batches().skip(original.batches().count()).collect();
    let kinds: Vec<_> = added.iter().map(|batch| batch.control()).collect();
    assert_eq!(kinds, [Some(Control::Abort)]);
    assert_eq!(destination.committed("billing", &payments).await?, Some(Offset(1)));

    destination.writer(&[("enable.idempotence", "true")])?.write(&payments, ["new"]).await?;
    let expected = ["committed", "behind the open transaction", "new"];
    assert_eq!(committed_values(&destination).await?, expected);
    Ok(())
}

#[tokio::test]
async fn a_plain_stop_refuses_while_a_transaction_is_open() -> Result<()> {
    let (kafka, ferry) = (Kafka::start(KAFKA_2_1).await?, Ferry::start().await?);
    let payments = TopicPartition::new("payments", 0);
    kafka.client().create_topic("payments", 1, &[]).await?;
    let till = kafka.client().transactor("till").await?;
    till.begin()?;
    till.write(&payments, ["slow to commit"]).await?;

    let steps = [
        "create_mirror",
        "discover_topics",
        "wait_for_lag: { below: 1 }",
        "stop_mirror: { timeout: 10s }",
    ];
    let playbook = Playbook::new(&kafka.bootstrap(), &ferry.bootstrap(), &steps)?;
    let refusal = playbook.migrate(&["run"]).await?.exited(3)?;
    let finding = "topic payments, partition 0, offset 0: producer 0 has a transaction open";
    assert!(refusal.stderr.contains(finding), "{refusal}");

    till.commit().await?;
    eventually("the commit marker", async || {
        ensure!(ferry.client().offsets(&payments).await?.end == Offset(2));
        Ok(())
    })
    .await?;
    playbook.migrate(&["run"]).await?.success()?;
    assert_eq!(committed_values(&ferry.client()).await?, ["slow to commit"]);
    Ok(())
}

async fn committed_values(client: &Client) -> Result<Vec<String>> {
    client.values("payments", Isolation::ReadCommitted).await
}
