//! The programs with which Kafka's own system tests check a broker.

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Ferry, eventually};
use ferry_wire::TopicPartition;
use kafka_protocol::messages::DescribeAclsRequest;

use super::{printed, tool};

#[tokio::test]
async fn client_compatibility_test() -> Result<()> {
    let ferry = Ferry::start().await?;
    ferry.client().create_topic("compatibility", 1, &[]).await?;
    // The tool checks either answer: that the call works, or that the client refuses it cleanly.
    let acls = ferry.client().connect().await?.version_of::<DescribeAclsRequest>().is_ok();
    let expectations = format!(
        "--topic compatibility --num-cluster-nodes 1 --offsets-for-times-supported true \
         --cluster-id-supported true --expect-record-too-large-exception false \
         --create-topics-supported true --describe-configs-supported true \
         --idempotent-producer-supported true --describe-acls-supported {acls}"
    );
    assert_eq!(printed(&ferry, "ClientCompatibilityTest", &expectations).await?, "SUCCESS.\n");
    Ok(())
}

#[tokio::test]
async fn log_compaction_tester() -> Result<()> {
    const MESSAGES: i64 = 100_000;
    let ferry = Ferry::start_with(&[
        ("log.cleaner.backoff.ms", "100"),
        ("log.cleaner.min.cleanable.ratio", "0.01"),
        ("log.roll.ms", "100"),
    ])
    .await?;
    let arguments = format!(
        "--messages {MESSAGES} --duplicates 10 --percent-deletes 10 --compression-type lz4 --sleep 3"
    );
    let tester = tool(&ferry, "LogCompactionTester", &arguments).spawn().await?;
    let has_written = async || {
        ensure!(tester.stdout().contains("Sleeping"), "it is still writing");
        Ok(())
    };
    tester.until("the tester to write", has_written).await?;

    // The tester would also pass on a log that was never compacted, so it has to wait for that.
    tester.pause().await?;
    let client = ferry.client();
    let topics = client.metadata().await?.topics.into_iter().filter(|topic| !topic.is_internal);
    let topic = topics.filter_map(|topic| topic.name).next().context("there is no topic")?;
    eventually("the log to be compacted", async || {
        let log = client.raw_log(&TopicPartition::new(topic.as_str(), 0)).await?;
        let left: i64 = log.batches().map(|batch| i64::from(batch.record_count())).sum();
        ensure!(left < MESSAGES, "all {left} records are left");
        Ok(())
    })
    .await?;
    tester.resume().await?;

    let output = tester.wait().await?.success()?;
    for words in [" 0 mismatches", "Data verification is completed"] {
        assert!(output.stdout.contains(words), "{output}");
    }
    assert!(!output.stdout.contains(&format!(" {MESSAGES} rows of data consumed")), "{output}");
    Ok(())
}
