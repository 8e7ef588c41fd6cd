//! A source that is upgraded, loses topics and records, and is replaced.

use anyhow::Result;
use ferry_compat_tests::{Ferry, KAFKA_2_1, KAFKA_3_9, Kafka, eventually};
use ferry_wire::mirror::FailureKind::{
    SourceClusterChanged, SourceTopicDeleted, SourceTopicRecreated, SourceTrimmed,
};
use ferry_wire::mirror::MirrorState;
use ferry_wire::{Offset, TopicPartition};

use super::{BRISK, comes_to_hold, failure, mirror, steer};

#[tokio::test]
async fn an_upgrade_is_followed_and_each_loss_fails_by_name_and_alone() -> Result<()> {
    let kafka = Kafka::builder(KAFKA_2_1).set("auto.create.topics.enable", "false").start();
    let (mut kafka, ferry) = (kafka.await?, Ferry::start_with(&BRISK).await?);
    let (old, new) = (kafka.client(), ferry.client());
    let write = async |topic: &str, values: &[&str]| {
        old.writer(&[])?.write(&TopicPartition::new(topic, 0), values.iter().copied()).await
    };
    let recreate = async |topic: &str| {
        old.cluster()?.delete_topics(&[topic.into()]).await?;
        eventually("the name to be free", async || old.create_topic(topic, 1, &[]).await).await?;
        write(topic, &["x", "y", "z"]).await
    };
    let topics = ["steady", "deleted", "recreated", "recreated-later", "trimmed"];
    for topic in topics {
        old.create_topic(topic, 1, &[]).await?;
        write(topic, &["a", "b"]).await?;
    }
    mirror(&ferry, &kafka.bootstrap(), ".*", &[]).await?;
    let pause = async || {
        for topic in ["steady", "recreated-later"] {
            ferry.caught_up(&old, topic).await?;
        }
        steer(&ferry, "--pause").await?;
        ferry.mirrored("recreated-later", |it| it.state == MirrorState::Paused).await
    };
    for topic in topics {
        ferry.caught_up(&old, topic).await?;
    }

    pause().await?;
    old.cluster()?.delete_topics(&["deleted".into()]).await?;
    recreate("recreated").await?;
    write("trimmed", &["gone", "gone", "kept"]).await?;
    old.delete_records(&TopicPartition::new("trimmed", 0), Offset(4)).await?;
    steer(&ferry, "--resume").await?;
    failure(&ferry, "deleted", SourceTopicDeleted).await?;
    failure(&ferry, "recreated", SourceTopicRecreated).await?;
    assert!(failure(&ferry, "trimmed", SourceTrimmed).await?.contains("offsets 2 to 3"));

    write("steady", &["on 2.1"]).await?;
    kafka.upgrade(KAFKA_3_9).await?;
    write("steady", &["on 3.9"]).await?;
    let steady = ["a", "b", "on 2.1", "on 3.9"];
    comes_to_hold(&new, "steady", &steady).await?;

    // The topics have ids now, which tell even where the records would not.
    ferry.caught_up(&old, "recreated-later").await?;
    ferry.mirrors(&["--start", "--mirror", "m", "--topics", "recreated-later"]).await?.success()?;
    pause().await?;
    recreate("recreated-later").await?;
    steer(&ferry, "--resume").await?;
    assert!(failure(&ferry, "recreated-later", SourceTopicRecreated).await?.contains("its id is"));

    kafka.start_afresh().await?;
    failure(&ferry, "steady", SourceClusterChanged).await?;
    comes_to_hold(&new, "steady", &steady).await?;
    for topic in &topics[1..] {
        comes_to_hold(&new, topic, &["a", "b"]).await?;
    }
    Ok(())
}
