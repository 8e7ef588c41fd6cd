//! A rollback to an old cluster, and a second move after it.

use anyhow::Result;
use ferry_compat_tests::{Ferry, Isolation, KAFKA_2_1, Kafka, Playbook, Scratch, eventually};
use ferry_wire::TopicPartition;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::util::Timeout;

use super::{assert_proven, events, migrate};

#[tokio::test]
async fn a_rollback_keeps_to_a_small_limit_and_an_old_format() -> Result<()> {
    let (kafka, ferry) = tokio::try_join!(Kafka::builder(KAFKA_2_1).start(), Ferry::start())?;
    let (old, new, folder) = (kafka.client(), ferry.client(), Scratch::new()?);
    let limit = ("max.message.bytes", "16384");
    old.create_topic("small", 1, &[limit]).await?;
    old.create_topic("ancient", 1, &[limit, ("message.format.version", "0.10.2")]).await?;
    let writer = old.writer(&[("enable.idempotence", "false")])?;
    for topic in ["small", "ancient"] {
        writer.write(&TopicPartition::new(topic, 0), ["before the cut"]).await?;
    }
    let (source, destination) = (kafka.bootstrap(), ferry.bootstrap());
    let playbook = format!(
        "name: m\nsource: {{bootstrap: '{source}'}}\ndestination: {{bootstrap: '{destination}'}}\n\
         steps: [create_mirror, discover_topics, fence_source: {{method: size_limit, quiet_for: 0s}}, \
         stop_mirror]\n"
    );
    folder.write("p.yaml", &playbook)?;
    migrate(&folder, &["run", "p.yaml"]).await?.success()?;

    new.create_topic("later", 1, &[("compression.type", "gzip")]).await?;
    let noise =
        |n: u64| (1..30).map(move |k| format!("{:x}", (n * k).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    let values: Vec<String> = (1..=300).map(|n| noise(n).collect()).collect();
    let writer = new.writer(&[("batch.size", "8000")])?;
    for topic in ["small", "ancient", "later"] {
        writer.write(&TopicPartition::new(topic, 0), &values).await?;
    }
    let producer: FutureProducer =
        rdkafka::ClientConfig::new().set("bootstrap.servers", &destination).create()?;
    let headers = OwnedHeaders::new().insert(Header { key: "trace", value: Some("1") });
    let record = FutureRecord::to("ancient").key("k").payload("traced").headers(headers);
    producer.send(record, Timeout::Never).await.map_err(|(error, _)| error)?;

    let roll_back = async || migrate(&folder, &["rollback", "p.yaml", "--yes"]).await;
    let findings = events(&roll_back().await?.exited(3)?, "finding");
    assert_eq!(Vec::from_iter(findings.iter().map(|it| &it["code"])), ["headers_lost"]);
    assert_eq!(new.topic_configs("small").await?["max.message.bytes"], "16384");
    let line = findings[0]["accept"].as_str().unwrap_or_default();
    folder.write("p.yaml", format!("{playbook}accept:\n  {line}\n"))?;
    assert_proven(&roll_back().await?.success()?, "901 records copied back at the same offsets");
    for topic in ["small", "ancient", "later"] {
        let read = async |client: &ferry_compat_tests::Client| {
            let records = client.read(&[topic], Isolation::ReadCommitted).await?;
            anyhow::Ok(Vec::from_iter(records.into_iter().map(|it| it.value)))
        };
        assert_eq!(read(&old).await?, read(&new).await?, "{topic}");
    }
    assert_eq!(old.topic_configs("small").await?["max.message.bytes"], "16384");
    Ok(())
}

#[tokio::test]
async fn a_second_move_copies_only_what_differs_after_the_mirror_was_deleted() -> Result<()> {
    let (kafka, ferry) = tokio::try_join!(Kafka::builder(KAFKA_2_1).start(), Ferry::start())?;
    let (old, new, folder) = (kafka.client(), ferry.client(), Scratch::new()?);
    let [orders, later] = ["orders", "later"].map(|topic| TopicPartition::new(topic, 0));
    old.create_topic("orders", 1, &[]).await?;
    old.writer(&[])?.write(&orders, (0..1000).map(|n| format!("before the cut {n}"))).await?;
    let (source, destination) = (kafka.bootstrap(), ferry.bootstrap());
    let playbook = |hook: &str| {
        format!(
            "name: m\nsource: {{bootstrap: '{source}'}}\ndestination: {{bootstrap: '{destination}'}}\n\
             steps: [create_mirror, discover_topics, wait_for_zero_lag: {{quiet_for: 0s}}, run: '{hook}', \
             fence_source: {{method: size_limit, quiet_for: 0s}}, verify_data, stop_mirror, delete_mirror]\n"
        )
    };
    folder.write("p.yaml", playbook("true"))?;
    migrate(&folder, &["run", "p.yaml"]).await?.success()?;
    let shared = new.raw_log(&orders).await?.bytes().len();
    new.create_topic("later", 1, &[]).await?;
    for place in [&orders, &later] {
        new.writer(&[])?.write(place, ["on Ferry"]).await?;
    }
    migrate(&folder, &["rollback", "p.yaml", "--yes"]).await?.success()?;
    old.writer(&[])?.write(&orders, ["on the source again"]).await?;

    // The failing hook leaves the mirror there to be looked at.
    folder.write("p.yaml", playbook("false"))?;
    migrate(&folder, &["run", "p.yaml"]).await?.exited(1)?;
    let mirrors = new.cluster()?.describe_mirrors(Some("m")).await?;
    let copies = mirrors[0].topics.iter().map(|topic| &topic.partitions[0]);
    let copied =
        Vec::from_iter(copies.map(|it| (it.bytes_copied as usize, it.truncated_ranges.len())));
    let size = async |place| anyhow::Ok(old.raw_log(place).await?.bytes().len());
    assert_eq!(copied, [(size(&later).await?, 0), (size(&orders).await? - shared, 0)]);

    folder.write("p.yaml", playbook("true"))?;
    migrate(&folder, &["run", "p.yaml"]).await?.success()?;
    migrate(&folder, &["verify", "p.yaml"]).await?.success()?;
    for place in [&orders, &later] {
        assert_eq!(new.raw_log(place).await?.bytes(), old.raw_log(place).await?.bytes());
    }
    new.writer(&[("enable.idempotence", "true")])?.write(&orders, ["moved for good"]).await?;
    assert_eq!(new.read(&["orders"], Isolation::ReadCommitted).await?.len(), 1003);
    Ok(())
}

/// Kafka 2.1 has no topic ids, so only the records can tell.
#[tokio::test]
async fn a_second_move_keeps_the_only_copy_of_a_topic_that_the_source_has_made_again() -> Result<()>
{
    let (kafka, ferry) = tokio::try_join!(Kafka::builder(KAFKA_2_1).start(), Ferry::start())?;
    let (old, new) = (kafka.client(), ferry.client());
    let steps =
        ["create_mirror", "discover_topics", "wait_for_zero_lag: {quiet_for: 0s}", "stop_mirror"];
    let playbook = Playbook::new(&kafka.bootstrap(), &ferry.bootstrap(), &steps)?;
    let [before, after, kept] = ["before", "after", "kept"].map(|it| TopicPartition::new(it, 0));
    for topic in ["before", "after", "kept"] {
        old.create_topic(topic, 1, &[]).await?;
    }
    for place in [&before, &kept] {
        old.writer(&[])?.write(place, ["first"]).await?;
    }
    playbook.migrate(&["run"]).await?.success()?;
    for place in [&after, &kept] {
        new.writer(&[])?.write(place, ["second"]).await?;
    }
    playbook.migrate(&["rollback", "--yes"]).await?.success()?;
    for place in [&before, &after] {
        old.cluster()?.delete_topics(&[place.topic.to_string()]).await?;
        eventually("the topic to be made again", async || {
            old.create_topic(&place.topic, 1, &[]).await
        })
        .await?;
        old.writer(&[])?.write(place, ["more", "than", "before"]).await?;
    }
    let findings = events(&playbook.migrate(&["run", "--json"]).await?.exited(3)?, "finding");
    let found = Vec::from_iter(findings.iter().map(|it| [&it["code"], &it["topic"]]));
    assert_eq!(found, [["only_on_destination", "after"], ["only_on_destination", "before"]]);
    assert_eq!(new.read(&["before", "after", "kept"], Isolation::ReadCommitted).await?.len(), 4);
    Ok(())
}
