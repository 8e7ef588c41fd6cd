//! A stateful Kafka Streams application that counts exactly once.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{
    Client, Ferry, Java, Jvm, KAFKA_2_1, KAFKA_3_9, KAFKA_4_4, Kafka, Playbook, Scratch, Version,
    eventually,
};
use ferry_wire::TopicPartition;
use ferry_wire::mirror::MirrorState;
use tokio::time::sleep;

use super::progress;
use super::text::Text;
use crate::no_stop::Cutover;

#[tokio::test]
async fn counts_are_right_across_broker_kills() -> Result<()> {
    let mut ferry = Ferry::start().await?;
    let client = ferry.client();
    let mut text = Text::create(&client).await?;
    let application = Application::start(&client).await?;
    text.write(&client, 100).await?;
    application.check_counts(&client, &text).await?;

    for _ in 0..3 {
        let before = progress(&client, "counts").await?;
        text.write(&client, 5_000).await?;
        let is_counting = async || {
            ensure!(progress(&client, "counts").await? > before + 100, "there are few new counts");
            Ok(())
        };
        application.jvm.until("new counts", is_counting).await?;
        ferry.kill().await?;
        ferry.restart().await?;
    }
    text.write(&client, 100).await?;
    application.check_counts(&client, &text).await
}

#[tokio::test]
async fn counting_carries_on_after_a_migration() -> Result<()> {
    let kafka = Kafka::builder(KAFKA_3_9)
        .set("log.initial.task.delay.ms", "0")
        .set("log.retention.check.interval.ms", "200");
    let (kafka, ferry) = (kafka.start().await?, Ferry::start().await?);
    let (old, new) = (kafka.client(), ferry.client());
    let mut text = Text::create(&old).await?;
    old.create_topic("fleeting", 1, &[("retention.ms", "500")]).await?;
    let application = Application::start(&old).await?;
    text.write(&old, 200).await?;
    application.check_counts(&old, &text).await?;

    let steps = [
        "create_mirror",
        "discover_topics",
        &Playbook::wait_for_file("stopped").replacen("for ", "touch began; for ", 1),
        "wait_for_zero_lag",
        "verify_data",
        "stop_mirror: { timeout: 4m }",
        "verify_offsets",
        "verify_groups",
    ];
    let playbook = Playbook::new(&kafka.bootstrap(), &ferry.bootstrap(), &steps)?;
    let mut migrate = playbook.spawn_migrate(&["run"])?;
    // The pause would not begin with the mirror paused.
    let began = playbook.folder().file("began");
    migrate.until("the pause", async || Ok(std::fs::metadata(&began)?)).await?;
    fall_behind(&ferry, &old, &mut text).await?;
    application.check_counts(&old, &text).await?;
    application.jvm.stop().await?;
    // These wait, uncounted, through the migration.
    text.write(&old, 100).await?;
    playbook.folder().write("stopped", "")?;
    migrate.wait().await?.success()?;
    drop(kafka);

    // Its state folder is new, so every count so far has to come from the mirrored changelog.
    let application = Application::start(&new).await?;
    text.write(&new, 100).await?;
    application.check_counts(&new, &text).await
}

#[tokio::test(flavor = "multi_thread")]
async fn counting_goes_on_through_a_switch_from_kafka_3_9() -> Result<()> {
    count_through_a_switch(KAFKA_3_9, KAFKA_4_4, "exactly_once_v2").await
}

/// Kafka 2.1 has only the first kind of exactly-once, with a transactional id for each task.
#[tokio::test(flavor = "multi_thread")]
async fn counting_goes_on_through_a_switch_from_kafka_2_1() -> Result<()> {
    count_through_a_switch(KAFKA_2_1, KAFKA_3_9, "exactly_once").await
}

async fn count_through_a_switch(source: Version, streams: Version, guarantee: &str) -> Result<()> {
    let (kafka, ferry) = tokio::try_join!(Kafka::start(source), Ferry::start())?;
    let (old, new) = (kafka.client(), ferry.client());
    let guarantee = format!("processing.guarantee={guarantee}");
    let settings = [&*guarantee, "replication.factor=1"];
    let mut text = Text::create(&old).await?;
    let direct = Application::start_with(streams, &old, &settings).await?;
    text.write(&old, 100).await?;
    direct.check_counts(&old, &text).await?;

    let cutover = Cutover::forward(old.bootstrap(), new.bootstrap()).await?;
    let moved = Application::start_with(streams, &new, &settings).await?;
    let both_are_members = async || {
        text.write(&old, 10).await?;
        let groups = old.cluster()?.describe_groups(&["count-words".into()]).await.all()?;
        let group = &groups["count-words"];
        ensure!(group.members.len() == 2 && group.state == "Stable", "it is {}", group.state);
        Ok(())
    };
    moved.jvm.until("one group on both clusters", both_are_members).await?;
    text.write(&new, 100).await?;
    moved.check_counts(&new, &text).await?;
    direct.jvm.stop().await?;

    let is_over = Cell::new(false);
    let write = async {
        while !is_over.get() {
            text.write(&new, 20).await?;
            sleep(Duration::from_millis(100)).await;
        }
        text.write(&new, 100).await
    };
    let switch = async {
        cutover.switch().await?;
        kafka.kill().await?;
        is_over.set(true);
        Ok(())
    };
    tokio::try_join!(write, switch)?;
    moved.check_counts(&new, &text).await
}

/// Has retention, and the application's purges, overtake the copy.
async fn fall_behind(ferry: &Ferry, source: &Client, text: &mut Text) -> Result<()> {
    ferry.caught_up(source, "fleeting").await?;
    ferry.mirrors(&["--pause", "--mirror", Playbook::NAME]).await?.success()?;
    ferry.mirrored("fleeting", |it| it.state == MirrorState::Paused).await?;
    let mut topics = source.cluster()?.metadata().await?.topics.into_keys();
    let purged = topics.find(|name| name.ends_with("-repartition")).context("no repartitioning")?;
    source.writer(&[])?.write(&TopicPartition::new("fleeting", 0), ["soon gone"]).await?;
    for topic in [&purged, "fleeting"] {
        let partition = TopicPartition::new(topic, 0);
        let copied = ferry.client().copied_end(&partition).await?;
        // The application purges when it commits, which it does when it has had work.
        eventually("the source's log to pass the copy", async || {
            text.write(source, 10).await?;
            ensure!(source.offsets(&partition).await?.start > copied, "{partition} has not");
            Ok(())
        })
        .await?;
    }
    ferry.mirrors(&["--resume", "--mirror", Playbook::NAME]).await?.success()?;
    ferry.mirrored("fleeting", |it| !it.lost_ranges.is_empty()).await.map(drop)
}

struct Application {
    jvm: Jvm,
    _state: Scratch,
}

impl Application {
    async fn start(client: &Client) -> Result<Self> {
        Self::start_with(KAFKA_4_4, client, &[]).await
    }

    async fn start_with(version: Version, client: &Client, settings: &[&str]) -> Result<Self> {
        let state = Scratch::new()?;
        let arguments = [client.bootstrap(), &state.file("state"), "words", "counts"];
        let jvm =
            Java::new(version, "CountWords.java").args(arguments).args(settings).spawn().await?;
        Ok(Self { jvm, _state: state })
    }

    async fn check_counts(&self, client: &Client, text: &Text) -> Result<()> {
        text.check_counts(&self.jvm, client).await
    }
}
