//! The console producer and consumer, `kafka-get-offsets`, `kafka-delete-records` and
//! `kafka-log-dirs`.

use anyhow::{Context, Result};
use ferry_compat_tests::{Ferry, Isolation, Scratch};
use ferry_wire::{Offset, TopicPartition};
use serde_json::{Value, json};

use super::{check_says, printed, tool};

#[tokio::test]
async fn the_console_consumer_prints_what_the_console_producer_wrote() -> Result<()> {
    let ferry = Ferry::start().await?;
    // The topic does not exist yet.
    let produce = "--topic greetings --compression-codec zstd \
                   --reader-property parse.key=true --reader-property parse.headers=true";
    let lines = "from:ann\ten\thello\nfrom:eve\tel\tγειά\n";
    tool(&ferry, "ConsoleProducer", produce).stdin(lines).run().await?.success()?;

    let consume = "--topic greetings --group readers --from-beginning --max-messages 2 \
                   --formatter-property print.key=true --formatter-property print.headers=true";
    assert_eq!(printed(&ferry, "consumer.ConsoleConsumer", consume).await?, lines);
    let place = ferry.client().committed("readers", &TopicPartition::new("greetings", 0)).await?;
    assert_eq!(place, Some(Offset(2)));
    Ok(())
}

#[tokio::test]
async fn offsets_and_sizes_before_and_after_deleting_records() -> Result<()> {
    let ferry = Ferry::start().await?;
    let client = ferry.client();
    client.create_topic("orders", 2, &[]).await?;
    let (orders, writer) = (TopicPartition::new("orders", 0), client.writer(&[])?);
    for batch in 0..5 {
        writer.write(&orders, [format!("{batch}-a"), format!("{batch}-b")]).await?;
    }
    let offsets_at = async |time: &str| {
        printed(&ferry, "GetOffsetShell", &format!("--topic orders --time {time}")).await
    };
    assert_eq!(offsets_at("latest").await?, "orders:0:10\norders:1:0\n");

    let records = client.read(&["orders"], Isolation::ReadUncommitted).await?;
    let time = records[9].timestamp.context("a record has no time")?;
    let first =
        records.iter().find(|record| record.timestamp >= Some(time)).context("no record")?;
    assert_eq!(offsets_at(&time.to_string()).await?, format!("orders:0:{}\n", first.offset));

    let sizes = printed(&ferry, "LogDirsCommand", "--describe --topic-list orders").await?;
    let sizes: Value = serde_json::from_str(sizes.lines().last().unwrap_or_default())?;
    let folder = &sizes["brokers"][0]["logDirs"][0];
    assert_eq!(folder["logDir"], json!(ferry.data_dir()), "{sizes}");
    let partitions = folder["partitions"].as_array().context("no partitions")?;
    let size_of = |name| partitions.iter().find(|p| p["partition"] == name).map(|p| &p["size"]);
    assert_eq!(size_of("orders-0"), Some(&json!(client.raw_log(&orders).await?.bytes().len())));
    assert_eq!(size_of("orders-1"), Some(&json!(0)));

    let scratch = Scratch::new()?;
    let cuts = json!({ "version": 1, "partitions": [
        { "topic": "orders", "partition": 0, "offset": 3 },
        { "topic": "orders", "partition": 1, "offset": 1 },
    ]});
    let delete = format!("--offset-json-file {}", scratch.write("cuts.json", cuts.to_string())?);
    let output =
        check_says(&ferry, "DeleteRecordsCommand", &delete, "orders-0\tlow_watermark: 3").await?;
    let refusal = "orders-1\terror: org.apache.kafka.common.errors.OffsetOutOfRangeException";
    assert!(output.stdout.contains(refusal), "{output}");
    assert_eq!(offsets_at("earliest").await?, "orders:0:3\norders:1:0\n");
    Ok(())
}
