//! A source with tiered storage, which often answers a fetch with no records and no error.

use anyhow::{Result, ensure};
use ferry_compat_tests::{Ferry, Isolation, KAFKA_3_9, Kafka, Playbook, Scratch, eventually};
use ferry_wire::TopicPartition;

const RECORDS: usize = 3000;
const SETTINGS: [(&str, &str); 11] = [
    ("remote.log.storage.system.enable", "true"),
    (
        "remote.log.storage.manager.class.name",
        "org.apache.kafka.server.log.remote.storage.LocalTieredStorage",
    ),
    ("remote.log.metadata.manager.listener.name", "PLAINTEXT"),
    ("rlmm.config.remote.log.metadata.topic.replication.factor", "1"),
    ("rlmm.config.remote.log.metadata.topic.num.partitions", "1"),
    ("remote.log.manager.task.interval.ms", "500"),
    ("log.retention.check.interval.ms", "500"),
    ("log.initial.task.delay.ms", "500"),
    // Each read of a segment is followed by seconds of empty replies.
    ("remote.log.manager.fetch.max.bytes.per.second", "300000"),
    ("remote.log.manager.fetch.quota.window.num", "2"),
    ("remote.log.manager.fetch.quota.window.size.seconds", "1"),
];
const TOPIC_CONFIGS: [(&str, &str); 3] = [
    ("remote.storage.enable", "true"),
    ("local.retention.ms", "500"),
    ("segment.bytes", "1048576"),
];

#[tokio::test]
async fn every_record_behind_a_remote_fetch_quota_is_copied_and_compared() -> Result<()> {
    let store = Scratch::new()?;
    let kafka = Kafka::builder(KAFKA_3_9).set_all(&SETTINGS);
    let kafka = kafka.set("rsm.config.dir", &store.file("remote"));
    let (kafka, ferry) = tokio::try_join!(kafka.start(), Ferry::start())?;
    let (old, partition) = (kafka.client(), TopicPartition::new("orders", 0));
    old.create_topic("orders", 1, &TOPIC_CONFIGS).await?;
    let values = Vec::from_iter((0..RECORDS).map(|number| format!("{number:01000}")));
    old.writer(&[("batch.size", "16384")])?.write(&partition, values.clone()).await?;
    eventually("the records to leave the broker's disk", async || {
        let first = kafka.data_dir(0).join("orders-0/00000000000000000000.log");
        ensure!(!first.exists(), "the first segment is still there");
        Ok(())
    })
    .await?;

    let steps =
        ["create_mirror", "discover_topics", "wait_for_zero_lag", "stop_mirror", "verify_data"];
    let playbook = Playbook::new(&kafka.bootstrap(), &ferry.bootstrap(), &steps)?;
    let run = playbook.migrate(&["run"]).await?.success()?;
    assert!(run.to_string().contains("3,000 records in 1 partition equal"), "{run}");
    assert!(ferry.client().values("orders", Isolation::ReadCommitted).await? == values);
    Ok(())
}
