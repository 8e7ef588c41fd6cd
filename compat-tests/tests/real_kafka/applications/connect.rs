//! A distributed Kafka Connect worker, whose whole state lives in the broker.

use std::fs;

use anyhow::{Result, ensure};
use ferry_compat_tests::{Ferry, Isolation, Java, Jvm, KAFKA_4_4, Port, Scratch, curl};
use serde_json::{Value, json};

const STRINGS: &str = "org.apache.kafka.connect.storage.StringConverter";

#[tokio::test]
async fn a_worker_keeps_its_connector_and_offsets_across_a_restart() -> Result<()> {
    let mut ferry = Ferry::start().await?;
    ferry.client().create_topic("lines", 1, &[]).await?;
    let worker = Worker::start(&ferry).await?;
    let config = json!({
        "name": "lines",
        "connector.class": "ConnectWorker$Lines",
        "file": worker.folder.write("lines", "")?,
        "topic": "lines",
    });
    let configure = async || worker.rest("config", &["-X", "PUT", "-d", &config.to_string()]).await;
    worker.jvm.until("the worker to take a connector", configure).await?;
    worker.check_copies(&ferry, &["one", "two", "three"]).await?;

    worker.jvm.stop().await?;
    ferry.kill().await?;
    ferry.restart().await?;
    worker.jvm.restart().await?;

    worker.check_copies(&ferry, &["one", "two", "three", "four", "five"]).await?;
    assert_eq!(worker.rest("config", &[]).await?, config);
    Ok(())
}

struct Worker {
    jvm: Jvm,
    folder: Scratch,
    port: Port,
}

impl Worker {
    async fn start(ferry: &Ferry) -> Result<Self> {
        let (folder, port) = (Scratch::new()?, Port::claim()?);
        let settings = [
            ("bootstrap.servers", &*ferry.bootstrap()),
            ("listeners", &format!("http://{}", port.address())),
            ("group.id", "connect"),
            ("session.timeout.ms", "60000"),
            ("scheduled.rebalance.max.delay.ms", "0"),
            ("exactly.once.source.support", "enabled"),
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
        Ok(Self { jvm, folder, port })
    }

    /// Makes `lines` the connector's file, and checks that the topic comes to hold each just once.
    async fn check_copies(&self, ferry: &Ferry, lines: &[&str]) -> Result<()> {
        fs::rename(self.folder.write("next", lines.join("\n"))?, self.folder.file("lines"))?;
        let has_copied = async || {
            let offsets = self.rest("offsets", &[]).await?;
            ensure!(offsets["offsets"][0]["offset"]["lines"] == lines.len(), "{offsets}");
            let status = self.rest("status", &[]).await?;
            ensure!(status["tasks"][0]["state"] == "RUNNING", "{status}");
            let copied = ferry.client().values("lines", Isolation::ReadCommitted).await?;
            ensure!(copied.last().map(String::as_str) == lines.last().copied(), "{copied:?}");
            Ok(copied)
        };
        assert_eq!(self.jvm.until("the lines to be copied", has_copied).await?, lines);
        Ok(())
    }

    async fn rest(&self, resource: &str, arguments: &[&str]) -> Result<Value> {
        let url = format!("http://{}/connectors/lines/{resource}", self.port.address());
        let arguments = [&["--header", "Content-Type: application/json"], arguments].concat();
        Ok(serde_json::from_str(&curl(&url, &arguments).await?)?)
    }
}
