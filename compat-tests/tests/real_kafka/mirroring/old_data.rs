//! Logs in the message formats from before Kafka 0.11.

use std::collections::BTreeSet;

use anyhow::Result;
use ferry_client::ConfigResource;
use ferry_compat_tests::{
    Client, Ferry, Isolation, KAFKA_2_1, KAFKA_4_4, Kafka, Playbook, eventually, log_on_disk,
};
use ferry_wire::TopicPartition;
use ferry_wire::batch::Compression;

use crate::clients::{Library, read_in_group};
use crate::equality::check_equal;

const CODECS: [&str; 4] = ["none", "gzip", "snappy", "lz4"];
/// The formats that each topic goes through.
const TOPICS: [(&str, &[(&str, u8)]); 3] = [
    ("format-0", &[("0.9.0", 0)]),
    ("format-1", &[("0.10.2", 1)]),
    ("mixed", &[("0.9.0", 0), ("0.10.2", 1), ("2.1", 2)]),
];

/// The magic byte and the codec of each entry of a log.
fn formats(mut log: &[u8]) -> Vec<(u8, u8)> {
    let mut found = Vec::new();
    while let Some(&[.., a, b, c, d]) = log.get(..12) {
        let magic = log[16];
        found.push((magic, log[if magic < 2 { 17 } else { 22 }] & 7));
        log = &log[12 + u32::from_be_bytes([a, b, c, d]) as usize..];
    }
    found
}

async fn write_in(kafka: &Kafka, topic: &str, (format, magic): (&str, u8)) -> Result<()> {
    let (source, partition) = (kafka.client(), TopicPartition::new(topic, 0));
    let change = [("message.format.version".into(), Some(format.into()))].into();
    let changes = [(ConfigResource::Topic(topic.into()), change)].into();
    source.cluster()?.alter_configs(&changes).await.all()?;
    let on_disk = || anyhow::Ok(formats(&log_on_disk(&kafka.data_dir(0), &partition)?));
    eventually("the broker to use the format", async || {
        anyhow::ensure!(
            source.topic_configs(topic).await?["message.format.version"].starts_with(format)
        );
        Ok(())
    })
    .await?;
    for (id, codec) in (0..).zip(CODECS) {
        let writer = source.writer(&[("compression.type", codec), ("linger.ms", "50")])?;
        let record = |n: u32| {
            (n.is_multiple_of(2).then(|| format!("key-{n}")), Some(format!("{codec}-{n:0100}")))
        };
        writer.write_keyed(&partition, (0..10).map(record).collect()).await?;
        assert!(on_disk()?.contains(&(magic, id)), "{topic} has no {codec} in format {magic}");
    }
    Ok(())
}

#[tokio::test]
async fn old_formats_read_the_same_in_every_client() -> Result<()> {
    let (kafka, ferry) = (Kafka::start(KAFKA_2_1).await?, Ferry::start().await?);
    let (old, new) = (kafka.client(), ferry.client());
    for (topic, formats) in TOPICS {
        old.create_topic(topic, 1, &[("message.format.version", formats[0].0)]).await?;
        for format in formats {
            write_in(&kafka, topic, *format).await?;
        }
    }
    let steps =
        ["create_mirror", "discover_topics", "wait_for_zero_lag", "stop_mirror", "verify_data"];
    let playbook = Playbook::new(&kafka.bootstrap(), &ferry.bootstrap(), &steps)?;
    playbook.migrate(&["run"]).await?.success()?;
    let report = ferry.mirrors(&["--describe"]).await?.success()?;
    assert_eq!(report.stderr.matches("were converted").count(), 3, "{report}");

    let names = TOPICS.map(|(topic, _)| topic);
    let expected = old.read(&names, Isolation::ReadUncommitted).await?;
    assert_eq!(expected.len(), 200);
    check_equal(&expected, &new.read(&names, Isolation::ReadUncommitted).await?)?;
    for partition in new.partitions(&names).await? {
        let log = new.raw_log(&partition).await?;
        let codecs = BTreeSet::from_iter(log.batches().map(|batch| batch.compression() as u8));
        assert_eq!(codecs.len(), Compression::ALL.len() - 1, "{partition}");
    }
    let mixed = expected.into_iter().filter(|record| &*record.partition.topic == "mixed");
    check_other_clients(&new, &Vec::from_iter(mixed.filter_map(|record| record.value))).await
}

async fn check_other_clients(client: &Client, expected: &[String]) -> Result<()> {
    use Library::{FranzGo, Java, KafkaPython, Librdkafka};
    let mixed = TopicPartition::new("mixed", 0);
    for (group, library) in
        (0..).zip([Java(KAFKA_2_1), Java(KAFKA_4_4), Librdkafka, FranzGo, KafkaPython])
    {
        let read = read_in_group(library, client, &format!("g{group}"), "eager", &mixed).await?;
        check_equal(expected, &read)?;
    }
    Ok(())
}
