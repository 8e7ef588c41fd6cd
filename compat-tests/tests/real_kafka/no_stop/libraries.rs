//! Each client library moves by a rolling restart, and then works on through the switch and the
//! death of the source. A driver ends at any error of a producer.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{
    Client, Ferry, Isolation, KAFKA_2_1, KAFKA_3_9, KAFKA_4_4, Kafka, Version, eventually,
};
use ferry_wire::{Offset, TopicPartition};
use futures::future::try_join_all;
use tokio::time::sleep;

use super::Cutover;
use crate::clients::driver::{Driver, Library};
use crate::equality::check_equal;

const LIBRARIES: [Library; 6] = [
    Library::Java(KAFKA_2_1),
    Library::Java(KAFKA_4_4),
    Library::Librdkafka,
    Library::FranzGo,
    Library::Sarama,
    Library::KafkaPython,
];
const KINDS: [&str; 4] = ["acks0", "idempotent", "acks1", "default"];
/// Leaves the clusters some of the machine.
const PAUSE: Duration = Duration::from_millis(50);

#[tokio::test(flavor = "multi_thread")]
async fn from_kafka_2_1() -> Result<()> {
    move_all(KAFKA_2_1).await
}

#[tokio::test(flavor = "multi_thread")]
async fn from_kafka_3_9() -> Result<()> {
    move_all(KAFKA_3_9).await
}

async fn move_all(version: Version) -> Result<()> {
    let kafka = Kafka::builder(version).set("group.max.session.timeout.ms", "600000");
    let (kafka, ferry) = tokio::try_join!(kafka.start(), Ferry::start())?;
    let (old, new) = (kafka.client(), ferry.client());
    let started = LIBRARIES.into_iter().zip(0..).map(|(it, n)| Application::start(it, n, &old));
    let mut applications = try_join_all(started).await?;
    let cutover = Cutover::forward(old.bootstrap(), new.bootstrap()).await?;
    try_join_all(applications.iter_mut().map(|it| it.restart_against(&new))).await?;

    let is_over = Cell::new(false);
    let work = applications.iter_mut().map(async |application| {
        while !is_over.get() {
            application.work().await?;
        }
        application.work().await
    });
    let switch = async {
        cutover.switch().await?;
        kafka.kill().await?;
        is_over.set(true);
        Ok(())
    };
    tokio::try_join!(try_join_all(work), switch)?;
    for application in &applications {
        application.check(&new).await.with_context(|| format!("{:?}", application.library))?;
    }
    Ok(())
}

/// It writes to its topic, reads that in a group, and copies another topic in transactions.
struct Application {
    library: Library,
    topic: String,
    driver: Driver,
    /// What was written, in order, with the offset if the producer was told one.
    written: Vec<(i32, Option<Offset>, String)>,
    copied: usize,
    /// What the direct instance has read.
    read_before: Vec<String>,
    /// The moved instance's rebalances and failed commits, once it was alone.
    upsets: (usize, usize),
}

impl Application {
    async fn start(library: Library, number: usize, source: &Client) -> Result<Self> {
        let topic = format!("app-{number}");
        source.create_topic(&topic, 2, &[]).await?;
        for end in ["input", "copy"] {
            source.create_topic(&format!("{topic}-{end}"), 1, &[]).await?;
        }
        let mut driver = Driver::start(library, source.bootstrap()).await?;
        driver.command(&format!("join m {topic} {topic} eager -")).await?;
        holds(&driver, 2).await?;
        let (written, read_before) = Default::default();
        Ok(Self { library, topic, driver, written, copied: 0, read_before, upsets: (0, 0) })
    }

    /// For a while both instances share the group, and write to the same partitions.
    async fn restart_against(&mut self, destination: &Client) -> Result<()> {
        let topic = self.topic.clone();
        let mut other = Driver::start(self.library, destination.bootstrap()).await?;
        other.command(&format!("join m {topic} {topic} eager -")).await?;
        let shares = [holds(&other, 1).await?, holds(&self.driver, 1).await?];
        ensure!(shares[0] != shares[1], "both members have partition {:?}", shares[0]);
        for _ in 0..3 {
            self.write("idempotent").await?;
            std::mem::swap(&mut self.driver, &mut other);
        }
        let mut direct = other;
        let all_is_read = async || {
            let read = reads(&direct).len() + reads(&self.driver).len();
            ensure!(read >= self.written.len(), "{topic} has had {read} records read");
            Ok(())
        };
        direct.until("both members to read", all_is_read).await?;
        direct.command("leave m").await?;
        self.read_before = reads(&direct);
        holds(&self.driver, 2).await?;
        self.driver
            .command(&format!("start-copier {topic}-copier {topic}-input {topic}-copy eager"))
            .await?;
        self.work().await?;
        self.upsets = self.count_upsets();
        Ok(())
    }

    fn input(&self) -> TopicPartition {
        TopicPartition::new(format!("{}-input", self.topic), 0)
    }

    fn count_upsets(&self) -> (usize, usize) {
        (self.driver.events().matches("assigned").count(), self.driver.failed_commits())
    }

    async fn write(&mut self, kind: &str) -> Result<()> {
        self.driver.command(&format!("producer {kind}")).await?;
        for index in [0, 1] {
            let first = self.written.len();
            let values = Vec::from_iter((first..first + 2).map(|it| format!("{kind}-{it:08}")));
            let offsets =
                self.driver.send(&TopicPartition::new(&*self.topic, index), &values).await?;
            let offsets = offsets.into_iter().map(|it| (kind != "acks0").then_some(it));
            self.written.extend(offsets.zip(values).map(|(offset, value)| (index, offset, value)));
        }
        Ok(())
    }

    async fn work(&mut self) -> Result<()> {
        for kind in KINDS {
            self.write(kind).await?;
        }
        let values =
            Vec::from_iter((self.copied..self.copied + 3).map(|it| format!("input-{it:08}")));
        self.driver.send(&self.input(), &values).await?;
        self.driver.command("copy 2 abort").await?;
        self.driver.command("copy 3 commit").await?;
        self.copied += 3;
        sleep(PAUSE).await;
        Ok(())
    }

    async fn check(&self, client: &Client) -> Result<()> {
        let all_is_read = async || {
            let read = [self.read_before.clone(), reads(&self.driver)].concat();
            ensure!(read.len() >= self.written.len(), "{} records are read", read.len());
            Ok(read)
        };
        let mut read = self.driver.until("the group to read it all", all_is_read).await?;
        let mut values = Vec::from_iter(self.written.iter().map(|it| it.2.clone()));
        read.sort();
        values.sort();
        check_equal(&values, &read)?;
        ensure!(self.count_upsets() == self.upsets, "a rebalance or a failed commit");

        let stored = client.read(&[&self.topic], Isolation::ReadCommitted).await?;
        for kind in KINDS {
            let mut written =
                Vec::from_iter(self.written.iter().filter(|it| it.2.starts_with(kind)).cloned());
            written.sort_by_key(|it| it.0);
            let stored = stored.iter().filter_map(|it| {
                let value = it.value.clone().filter(|value| value.starts_with(kind))?;
                Some((it.partition.partition, (kind != "acks0").then_some(it.offset), value))
            });
            check_equal(&written, &Vec::from_iter(stored))?;
        }
        let originals = client.values(&self.input().topic, Isolation::ReadCommitted).await?;
        let copies = eventually("the last commit", async || {
            let copies =
                client.values(&format!("{}-copy", self.topic), Isolation::ReadCommitted).await?;
            ensure!(copies.len() >= self.copied, "there are {} copies", copies.len());
            Ok(copies)
        });
        check_equal(&originals, &copies.await?)?;
        let (group, input) = (format!("{}-copier", self.topic), self.input());
        ensure!(client.committed(&group, &input).await? == Some(Offset(self.copied as i64)));
        Ok(())
    }
}

fn reads(driver: &Driver) -> Vec<String> {
    let events = driver.events();
    let reads = events.lines().filter(|line| line.starts_with("m read "));
    reads.filter_map(|line| Some(line.rsplit_once(' ')?.1.to_owned())).collect()
}

/// Waits until the driver's member has this many partitions, and returns them.
async fn holds(driver: &Driver, count: usize) -> Result<BTreeSet<String>> {
    let has_them = async || {
        let events = driver.events();
        let last = events.lines().rfind(|line| !line.starts_with("m read "));
        let held = last.and_then(|it| it.strip_prefix("m assigned")).context("it has none")?;
        let held = BTreeSet::from_iter(held.split_whitespace().map(String::from));
        ensure!(held.len() == count, "it has {held:?}");
        Ok(held)
    };
    driver.until("the member's partitions", has_them).await
}
