//! `migrate clients` against real brokers, real clients and the logs that the brokers write.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{
    Ferry, Java, KAFKA_2_1, KAFKA_3_9, Kafka, Output, Playbook, Version, eventually,
};
use ferry_wire::{Offset, TopicPartition};
use rdkafka::TopicPartitionList;
use rdkafka::consumer::Consumer;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::events;

const LOGGERS: &str = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx512m \
    -Dorg.slf4j.simpleLogger.log.kafka.request.logger=debug \
    -Dorg.slf4j.simpleLogger.log.kafka.authorizer.logger=debug";

fn find(output: &Output, kind: &str, name: &str) -> Result<Value> {
    let is_it = |it: &Value| it["cluster"] == "source" && it["kind"] == kind && it["name"] == name;
    events(output, "client")
        .into_iter()
        .find(is_it)
        .with_context(|| format!("no {kind} {name}: {}", output.stderr))
}

/// Sends ListOffsets v0, as a client from before Kafka 0.10.1 does.
async fn send_removed_version(address: &str) -> Result<()> {
    let mut request = ferry_wire::fields::Writer::new(false);
    request.put(&2i16).put(&0i16).put(&1i32).string("relic").put(&-1i32).put(&0i32);
    let (request, mut stream) = (request.take(), tokio::net::TcpStream::connect(address).await?);
    stream.write_i32(request.len().try_into()?).await?;
    stream.write_all(&request).await?;
    stream.read_i32().await?;
    Ok(())
}

async fn every_client_is_found(version: Version) -> Result<()> {
    let kafka = Kafka::builder(version).jvm_options(LOGGERS);
    let kafka = kafka.set("authorizer.class.name", version.authorizer());
    let kafka = kafka.set("allow.everyone.if.no.acl.found", "true");
    let open_to_all = [
        ("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer"),
        ("allow.everyone.if.no.acl.found", "true"),
    ];
    let (kafka, ferry) = tokio::try_join!(kafka.start(), Ferry::start_with(&open_to_all))?;
    let steps = ["create_mirror", "discover_topics", "wait_for_zero_lag: {timeout: 3s}"];
    let (old, playbook) =
        (kafka.client(), Playbook::new(&kafka.bootstrap(), &ferry.bootstrap(), &steps)?);
    let clients = async |more: &[&str]| {
        playbook
            .migrate(&[&["clients"], more, &["--interval", "1s", "--json"]].concat())
            .await?
            .success()
    };
    clients(&[]).await?;
    ensure!(old.metadata().await?.topics.is_empty(), "a look has created a topic");

    let [orders, payments, audit] =
        ["orders", "payments", "audit"].map(|it| TopicPartition::new(it, 0));
    for topic in ["orders", "payments", "audit"] {
        old.create_topic(topic, 1, &[]).await?;
    }
    let plain = old.writer(&[("client.id", "plain, (odd)"), ("enable.idempotence", "false")])?;
    plain.write(&audit, ["a", "b", "c"]).await?;
    old.commit("cron", &audit, Offset(1)).await?;
    let (done, open) = (old.transactor("done").await?, old.transactor("open").await?);
    for (transactor, partition) in [(&done, &audit), (&open, &payments)] {
        transactor.begin()?;
        transactor.write(partition, ["x"]).await?;
    }
    done.commit().await?;
    let silent =
        old.consumer("unused", &[("client.id", "silent"), ("fetch.wait.max.ms", "500")])?;
    let mut from = TopicPartitionList::new();
    from.add_partition_offset("audit", 0, rdkafka::Offset::Beginning)?;
    silent.assign(&from)?;
    send_removed_version(&kafka.bootstrap()).await?;
    let tool = if version == KAFKA_2_1 {
        "kafka.tools.ConsoleConsumer"
    } else {
        "org.apache.kafka.tools.consumer.ConsoleConsumer"
    };
    let java = Java::new(version, tool).args([
        "--bootstrap-server",
        &kafka.bootstrap(),
        "--topic",
        "orders",
    ]);
    let _java =
        java.args(["--group", "java", "--consumer-property", "client.id=java-1"]).spawn().await?;
    let sure = old.writer(&[("enable.idempotence", "true")])?;

    let traffic = async {
        loop {
            plain.write(&orders, ["p"]).await?;
            sure.write(&orders, ["s"]).await?;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let checks = async {
        eventually("every client to be at work", async || {
            let output = clients(&[]).await?;
            let member = &find(&output, "group", "java")?["members"][0];
            ensure!(
                member["client_id"] == "java-1"
                    && member["host"] == "127.0.0.1"
                    && member["lag"].is_i64()
            );
            let writers = find(&output, "writers", "orders")?;
            let producers = writers["producers"].as_array().context("no producers")?;
            ensure!(
                producers.len() == 2
                    && producers.iter().all(|it| it["per_second"].as_f64() > Some(0.0))
            );
            ensure!(producers.iter().any(|it| it["producer_id"].is_null()));
            Ok(())
        })
        .await?;
        let held = playbook.migrate(&["run"]).await?.exited(1)?.stderr;
        ensure!(held.contains("it belongs to transactional id open (producer "), "{held}");
        ensure!(held.contains("a producer with no id (") && held.contains("records/s"), "{held}");

        let log = playbook.folder().write("broker.log", kafka.broker(0)?.stderr())?;
        let output = clients(&["--source-log", &log]).await?;
        let cron = find(&output, "group", "cron")?;
        assert!(
            cron["active"] == false && cron["last_active"].is_string() && cron["lag"] == 4,
            "{cron}"
        );
        assert_eq!(find(&output, "transactional_id", "done")?["topics"], json!(["audit"]));
        assert_eq!(find(&output, "transactional_id", "open")?["open"], true);
        assert_eq!(find(&output, "logged", "silent")?["reads"], json!(["audit"]));
        assert_eq!(find(&output, "logged", "plain, (odd)")?["writes"], json!(["audit", "orders"]));
        assert_eq!(find(&output, "logged", "java-1")?["groups"], json!(["java"]));
        assert_eq!(find(&output, "logged", "relic")?["too_old"], json!(["ListOffsets v0"]));
        assert_eq!(find(&output, "logged", "")?["writes"], json!(["audit", "orders", "payments"]));
        let listed = events(&output, "client");
        let is_old = |it: &&Value| it["too_old"].as_array().is_some_and(|all| !all.is_empty());
        assert_eq!(listed.iter().filter(is_old).count(), 1, "{}", output.stderr);
        for own in [
            "ferry-migrate",
            "ferry-mirror",
            "broker-0",
            "client 0 ",
            "AddPartitions",
            "could not be read",
        ] {
            ensure!(!output.stderr.contains(own), "{own} in {}", output.stderr);
        }
        let has_arrived = |it: &Value| it["cluster"] == "destination" && it["selected"] == true;
        ensure!(!listed.iter().any(has_arrived), "{}", output.stderr);
        ensure!(output.stderr.contains("no API shows a consumer"));

        // A log that begins late lacks the fetch in which a Java consumer names its topics.
        assert_eq!(find(&output, "logged", "java-1")?["last_unnamed_read"], Value::Null);
        let lines = kafka.broker(0)?.stderr().lines().count();
        eventually("a fetch in the late log", async || {
            let whole = kafka.broker(0)?.stderr();
            let late = String::from_iter(whole.split_inclusive('\n').skip(lines));
            let output =
                clients(&["--source-log", &playbook.folder().write("late.log", late)?]).await?;
            ensure!(find(&output, "logged", "java-1")?["last_unnamed_read"].is_string());
            Ok(())
        })
        .await
    };
    tokio::select! {
        result = traffic => result,
        result = checks => result,
    }
}

#[tokio::test]
async fn every_client_of_kafka_2_1_is_found() -> Result<()> {
    every_client_is_found(KAFKA_2_1).await
}

#[tokio::test]
async fn every_client_of_kafka_3_9_is_found() -> Result<()> {
    every_client_is_found(KAFKA_3_9).await
}
