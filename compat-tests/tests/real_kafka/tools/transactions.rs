//! `kafka-transactions`.

use anyhow::{Context, Result};
use ferry_compat_tests::{Ferry, Isolation};
use ferry_wire::TopicPartition;

use super::{columns, printed};

const TRANSACTIONS: &str = "TransactionsCommand";

#[tokio::test]
async fn open_transactions_are_shown_and_ended() -> Result<()> {
    let ferry = Ferry::start().await?;
    let client = ferry.client();
    client.create_topic("orders", 1, &[]).await?;
    let orders = TopicPartition::new("orders", 0);
    let (mut transactors, mut ids) = (Vec::new(), Vec::new());
    for name in ["first", "second"] {
        let transactor = client.transactor(name).await?;
        transactor.begin()?;
        transactor.write(&orders, [name]).await?;
        transactors.push(transactor);
        let log = client.raw_log(&orders).await?;
        ids.push(log.batches().last().context("the log is empty")?.producer_id());
    }
    client.writer(&[])?.write(&orders, ["held back"]).await?;
    let (first, second) = (ids[0], ids[1]);

    let listed = printed(&ferry, TRANSACTIONS, "list").await?;
    assert_eq!(
        columns(&listed, &["TransactionalId", "Coordinator", "ProducerId", "TransactionState"]),
        [format!("first 1 {first} Ongoing"), format!("second 1 {second} Ongoing")]
    );
    let described = printed(&ferry, TRANSACTIONS, "describe --transactional-id first").await?;
    assert_eq!(
        columns(&described, &["ProducerId", "TransactionTimeoutMs", "TopicPartitions"]),
        [format!("{first} 900000 orders-0")]
    );
    let producers = "describe-producers --topic orders --partition 0";
    let producers = printed(&ferry, TRANSACTIONS, producers).await?;
    assert_eq!(
        columns(&producers, &["CurrentTransactionStartOffset", "ProducerId", "LastSequence"]),
        [format!("0 {first} 0"), format!("1 {second} 0")]
    );
    // Both are older than this time-out, but their coordinator knows them.
    let hanging = "find-hanging --broker-id 1 --max-transaction-timeout 0";
    let hanging = printed(&ferry, TRANSACTIONS, hanging).await?;
    assert!(hanging.starts_with("Topic") && hanging.lines().count() == 1, "{hanging}");
    assert_eq!(client.values("orders", Isolation::ReadCommitted).await?, [""; 0]);

    printed(&ferry, TRANSACTIONS, "forceTerminateTransaction --transactionalId first").await?;
    printed(&ferry, TRANSACTIONS, "abort --topic orders --partition 0 --start-offset 1").await?;
    assert_eq!(client.values("orders", Isolation::ReadCommitted).await?, ["held back"]);
    assert!(transactors[0].commit().await.is_err(), "a terminated transaction was committed");
    Ok(())
}
