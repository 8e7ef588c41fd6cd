//! `kafka-reassign-partitions` and `kafka-log-dirs`, on a move between two folders.

use anyhow::{Result, ensure};
use ferry_compat_tests::{Ferry, Scratch, eventually, log_on_disk};
use ferry_wire::TopicPartition;
use serde_json::json;

use super::{check_says, printed};

const REASSIGN: &str = "reassign.ReassignPartitionsCommand";

#[tokio::test]
async fn a_throttled_move_to_another_folder_shows_until_the_throttle_is_raised() -> Result<()> {
    let folder = Scratch::new()?;
    let [old, new] = ["old", "new"].map(|name| folder.file(name));
    let ferry = Ferry::start_with(&[("log.dirs", &format!("{old},{new}"))]).await?;
    let partition = TopicPartition::new("orders", 0);
    ferry.client().create_topic("orders", 1, &[]).await?;
    ferry.client().writer(&[])?.write(&partition, ["an order"; 1000]).await?;
    let stored = log_on_disk(old.as_ref(), &partition)?;

    let moves = [json!({ "topic": "orders", "partition": 0, "replicas": [1], "log_dirs": [new] })];
    let plan =
        folder.write("plan.json", json!({ "version": 1, "partitions": moves }).to_string())?;
    let execute = |rate| {
        format!(
            "--execute --additional --reassignment-json-file {plan} --replica-alter-log-dirs-throttle {rate}"
        )
    };
    let verify = format!("--verify --reassignment-json-file {plan}");
    check_says(&ferry, REASSIGN, &execute(1), "started moving log directory").await?;
    check_says(&ferry, REASSIGN, &verify, "orders-0-1 is still in progress").await?;
    check_says(&ferry, "LogDirsCommand", "--describe", r#""isFuture":true"#).await?;

    printed(&ferry, REASSIGN, &execute(1_000_000)).await?;
    eventually("the move", async || {
        let said = printed(&ferry, REASSIGN, &verify).await?;
        ensure!(said.contains("orders-0-1 completed successfully"), "{said}");
        Ok(())
    })
    .await?;
    assert_eq!(log_on_disk(new.as_ref(), &partition)?, stored);
    Ok(())
}
