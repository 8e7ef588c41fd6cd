//! Distributed Kafka Connect workers, whose whole state lives in the broker. One connector copies a
//! file to a topic, and another copies that topic to a second file.

use std::fs;

use anyhow::{Result, ensure};
use ferry_compat_tests::{
    Client, Ferry, Java, Jvm, KAFKA_2_1, KAFKA_4_4, Kafka, Port, Scratch, curl,
};
use serde_json::{Value, json};

use super::migrate_at_rest;
use crate::no_stop::Cutover;

const STRINGS: &str = "org.apache.kafka.connect.storage.StringConverter";

#[tokio::test]
async fn a_worker_keeps_its_connectors_and_offsets_across_a_restart() -> Result<()> {
    let mut ferry = Ferry::start().await?;
    let worker = Worker::start(&ferry.client(), "enabled").await?;
    let mut files = Files::connect(&ferry.client(), &worker).await?;
    files.copy_more(&worker).await?;

    worker.jvm.stop().await?;
    ferry.kill().await?;
    ferry.restart().await?;
    worker.jvm.restart().await?;
    files.copy_more(&worker).await
}

#[tokio::test]
async fn connectors_go_on_where_they_stopped_on_kafka_2_1() -> Result<()> {
    let (kafka, ferry) = tokio::try_join!(Kafka::start(KAFKA_2_1), Ferry::start())?;
    let (old, new) = (kafka.client(), ferry.client());
    let worker = Worker::start(&old, "disabled").await?;
    let mut files = Files::connect(&old, &worker).await?;
    files.copy_more(&worker).await?;
    worker.jvm.stop().await?;

    migrate_at_rest(&old, &new).await?;
    drop(kafka);
    files.copy_more(&Worker::start(&new, "disabled").await?).await
}

#[tokio::test]
async fn workers_roll_over_from_kafka_2_1_and_go_on_through_a_switch() -> Result<()> {
    let (kafka, ferry) = tokio::try_join!(Kafka::start(KAFKA_2_1), Ferry::start())?;
    let (old, new) = (kafka.client(), ferry.client());
    let direct = Worker::start(&old, "disabled").await?;
    let mut files = Files::connect(&old, &direct).await?;
    files.copy_more(&direct).await?;

    let cutover = Cutover::forward(old.bootstrap(), new.bootstrap()).await?;
    let moved = Worker::start(&new, "disabled").await?;
    let both_are_members = async || {
        let groups = old.cluster()?.describe_groups(&["connect".into()]).await.all()?;
        let group = &groups["connect"];
        ensure!(group.members.len() == 2 && group.state == "Stable", "it is {}", group.state);
        Ok(())
    };
    moved.jvm.until("one group on both clusters", both_are_members).await?;
    files.copy_more(&moved).await?;
    direct.jvm.stop().await?;
    files.copy_more(&moved).await?;

    tokio::try_join!(cutover.switch(), files.copy_more(&moved))?;
    kafka.kill().await?;
    files.copy_more(&moved).await
}

struct Worker {
    jvm: Jvm,
    port: Port,
    _folder: Scratch,
}

impl Worker {
    async fn start(client: &Client, exactly_once: &str) -> Result<Self> {
        let (folder, port) = (Scratch::new()?, Port::claim()?);
        let settings = [
            ("bootstrap.servers", client.bootstrap()),
            ("listeners", &format!("http://{}", port.address())),
            ("group.id", "connect"),
            ("session.timeout.ms", "60000"),
            ("scheduled.rebalance.max.delay.ms", "0"),
            ("exactly.once.source.support", exactly_once),
            ("offset.flush.interval.ms", "500"),
            ("consumer.isolation.level", "read_committed"),
            ("plugin.discovery", "service_load"),
            ("key.converter", STRINGS),
            ("value.converter", STRINGS),
            ("config.storage.topic", "connect-configs"),
            ("config.storage.replication.factor", "1"),
            ("offset.storage.topic", "connect-offsets"),
            ("offset.storage.replication.factor", "1"),
            ("status.storage.topic", "connect-status"),
            ("status.storage.replication.factor", "1"),
        ];
        let config = folder.write_properties("worker.properties", &settings)?;
        let jvm = Java::new(KAFKA_4_4, "ConnectWorker.java").args([config]).spawn().await?;
        Ok(Self { jvm, port, _folder: folder })
    }

    async fn rest(&self, resource: &str, arguments: &[&str]) -> Result<Value> {
        let url = format!("http://{}/connectors/{resource}", self.port.address());
        let arguments = [&["--header", "Content-Type: application/json"], arguments].concat();
        Ok(serde_json::from_str(&curl(&url, &arguments).await?)?)
    }
}

/// The two ends of the copy.
struct Files {
    folder: Scratch,
    lines: usize,
}

impl Files {
    async fn connect(client: &Client, worker: &Worker) -> Result<Self> {
        client.create_topic("lines", 1, &[]).await?;
        let folder = Scratch::new()?;
        for (name, class, key) in [("in", "Lines", "topic"), ("out", "Append", "topics")] {
            let (class, file) = (format!("ConnectWorker${class}"), folder.write(name, "")?);
            let config =
                json!({ "connector.class": class, "file": file, key: "lines" }).to_string();
            let (resource, put) = (format!("{name}/config"), ["-X", "PUT", "-d", &config]);
            let configure = async || worker.rest(&resource, &put).await;
            worker.jvm.until("the worker to take a connector", configure).await?;
        }
        Ok(Self { folder, lines: 0 })
    }

    /// Adds lines to the first file, and checks that the second comes to have each line just once.
    /// It also waits for both connectors to store their offsets, since either may repeat what
    /// it has done after that.
    async fn copy_more(&mut self, worker: &Worker) -> Result<()> {
        self.lines += 100;
        let lines = String::from_iter((0..self.lines).map(|number| format!("{number}\n")));
        fs::rename(self.folder.write("next", &lines)?, self.folder.file("in"))?;
        let has_copied = async || {
            let read = worker.rest("in/offsets", &[]).await?;
            ensure!(read["offsets"][0]["offset"]["lines"] == self.lines, "{read}");
            let written = worker.rest("out/offsets", &[]).await?;
            let position = written["offsets"][0]["offset"]["kafka_offset"].as_u64();
            ensure!(position >= Some(self.lines as u64), "{written}");
            let copied = fs::read_to_string(self.folder.file("out"))?;
            ensure!(copied.len() >= lines.len(), "it has {} lines", copied.lines().count());
            Ok(copied)
        };
        assert_eq!(worker.jvm.until("the lines to be copied", has_copied).await?, lines);
        Ok(())
    }
}
