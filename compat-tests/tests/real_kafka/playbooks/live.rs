//! `init` and then `run` move a cluster that is in use, and `rollback` returns to it.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::stores::SCRAM_MODULE;
use ferry_compat_tests::{
    Client, Ferry, Isolation, Java, KAFKA_2_1, KAFKA_4_4, Kafka, PATIENCE, Process, Scratch,
};
use ferry_wire::TopicPartition;
use ferry_wire::security::{Acl, AclFilter, Operation, QuotaEntity, ResourceType};
use rdkafka::Message;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use tokio::task::spawn_blocking;

use super::{add_sasl_listener, assert_proven, migrate, spawn};

const TOPICS: [&str; 2] = ["clicks", "payments"];
/// ZooKeeper spells this name with escapes.
const USER: &str = "ann@shop";
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const FENCING: &str = "] fence_source";

#[tokio::test]
async fn init_and_run_move_a_live_cluster_and_rollback_returns() -> Result<()> {
    let kafka = Kafka::builder(KAFKA_2_1)
        .set("authorizer.class.name", KAFKA_2_1.authorizer())
        .set("allow.everyone.if.no.acl.found", "true");
    let settings = [
        ("authorizer.class.name", KAFKA_4_4.authorizer()),
        ("allow.everyone.if.no.acl.found", "true"),
    ];
    let (kafka, mut ferry) = tokio::try_join!(kafka.start(), Ferry::start_with(&settings))?;
    let (old, new, folder) = (kafka.client(), ferry.client(), Scratch::new()?);
    let configs = "SCRAM-SHA-512=[password=old-secret],consumer_byte_rate=9000000";
    kafka.configure("users", USER, configs).await?;
    let acl = Acl::allow("User:ann", Operation::Read, ResourceType::Group, "hers");
    old.cluster()?.create_acls(std::slice::from_ref(&acl)).await?;
    for topic in TOPICS {
        old.create_topic(topic, 1, &[]).await?;
    }

    let (source, zookeeper, destination) =
        (kafka.bootstrap(), kafka.metadata_address(), ferry.bootstrap());
    let init =
        ["init", "--source", &source, "--destination", &destination, "--zookeeper", &zookeeper];
    migrate(&folder, &init).await?.success()?;
    migrate(&folder, &["plan", "migration.yaml"]).await?.success()?;
    let mut run = spawn(&folder, &["run", "migration.yaml", "--yes"], &[])?;
    let (mut acknowledged, mut consumed) = keep_busy(&old, &mut run).await?;
    let output = run.wait().await?.success()?;
    assert_proven(&output, "equal up to the cut");
    assert!(!output.text().contains("old-secret") && output.stderr.contains("The pause took"));

    let report = fs::read_to_string(folder.file(".migrate/old-to-new/report.json"))?;
    let report: serde_json::Value = serde_json::from_str(&report)?;
    let account = report["account"].as_array().context("the report has no account")?;
    let moved = account.iter().filter(|item| item["status"] == "moved");
    let kinds = BTreeSet::from_iter(moved.filter_map(|item| item["kind"].as_str()));
    assert_eq!(kinds, ["acl", "config", "group", "partition", "quota", "topic", "user"].into());
    assert_eq!(report["summary"]["account"]["open"], 0);

    acknowledged.sort();
    assert_eq!(committed_values(&new).await?, acknowledged);
    consumed.extend(consume(&new).await?);
    consumed.sort();
    assert_eq!(consumed, acknowledged);
    assert_eq!(new.cluster()?.describe_acls(&AclFilter::ALL).await?, [acl.clone()].into());
    assert_eq!(
        new.cluster()?.describe_quotas().await?[&QuotaEntity::user(USER)]["consumer_byte_rate"],
        9e6
    );
    acknowledged.push(write_with_the_old_password(&mut ferry).await?);

    // The group reads that record on the destination, and a later one only after the rollback.
    assert_eq!(consume(&new).await?.len(), 1);
    new.writer(&[])?.write(&TopicPartition::new("clicks", 0), ["unread"]).await?;
    let output = migrate(&folder, &["rollback", "migration.yaml", "--yes"]).await?.success()?;
    assert_proven(&output, "2 records copied back");
    acknowledged.push("unread".to_owned());
    acknowledged.sort();
    assert_eq!(committed_values(&old).await?, acknowledged);
    assert_eq!(consume(&old).await?, ["unread"]);
    assert_eq!(old.cluster()?.describe_acls(&AclFilter::ALL).await?, [acl].into());
    Ok(())
}

/// Returns what was acknowledged, and what the group read. Only the fence stops the producers.
async fn keep_busy(old: &Client, run: &mut Process) -> Result<(Vec<String>, Vec<String>)> {
    let is_fencing = Arc::new(AtomicBool::new(false));
    let watch = async {
        while !run.stderr().contains(FENCING) && run.is_running()? {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        is_fencing.store(true, Ordering::Relaxed);
        ensure!(run.stderr().contains(FENCING), "migrate ended early:\n{}", run.stderr());
        Ok(())
    };
    let clicks = async {
        let (writer, mut done) = (old.writer(&[("enable.idempotence", "true")])?, Vec::new());
        for value in (0..).map(|n| format!("click-{n}")) {
            if let Err(error) = writer.write(&TopicPartition::new("clicks", 0), [&value]).await {
                ensure!(format!("{error}").contains("TopicAuthorizationFailed"), error);
                break;
            }
            done.push(value);
        }
        Ok(done)
    };
    let payments = async {
        let (transactor, mut done) = (old.transactor("payments").await?, Vec::new());
        for n in 0.. {
            let values = [format!("debit-{n}"), format!("credit-{n}")];
            transactor.begin()?;
            let written = transactor.write(&TopicPartition::new("payments", 0), &values).await;
            if written.is_ok() && n % 3 != 2 {
                transactor.commit().await?;
                done.extend(values);
                continue;
            }
            // If the fence refused its first record, the broker has no transaction to abort.
            let aborted = transactor.abort().await;
            if written.is_err() {
                break;
            }
            aborted?;
        }
        Ok(done)
    };
    let consumer = old.consumer(
        "billing",
        &[("auto.offset.reset", "earliest"), ("enable.partition.eof", "false")],
    )?;
    let must_stop = Arc::clone(&is_fencing);
    let group = async { spawn_blocking(move || read_until(&consumer, &must_stop)).await? };
    let ((), clicks, payments, read) = tokio::try_join!(watch, clicks, payments, group)?;
    ensure!(!clicks.is_empty() && !payments.is_empty(), "nothing was written before the fence");
    Ok(([clicks, payments].concat(), read))
}

/// Commits each record. It stops before the producers do, so the group moves with some unread.
fn read_until(consumer: &BaseConsumer, must_stop: &AtomicBool) -> Result<Vec<String>> {
    consumer.subscribe(&TOPICS)?;
    let (mut read, mut topics, deadline) = (Vec::new(), BTreeSet::new(), Instant::now() + PATIENCE);
    while topics.len() < TOPICS.len() || !must_stop.load(Ordering::Relaxed) {
        ensure!(Instant::now() < deadline, "the group has read only {topics:?}");
        if let Some(record) = consumer.poll(POLL_INTERVAL).transpose()? {
            topics.insert(record.topic().to_owned());
            read.push(String::from_utf8_lossy(record.payload().unwrap_or_default()).into());
            consumer.commit_message(&record, CommitMode::Sync)?;
        }
    }
    Ok(read)
}

async fn committed_values(client: &Client) -> Result<Vec<String>> {
    let records = client.read(&TOPICS, Isolation::ReadCommitted).await?;
    let mut values: Vec<_> = records.into_iter().filter_map(|record| record.value).collect();
    values.sort();
    Ok(values)
}

async fn consume(client: &Client) -> Result<Vec<String>> {
    let records = client.read_as_group("billing", &TOPICS, "error", usize::MAX).await?;
    Ok(records.into_iter().filter_map(|record| record.value).collect())
}

/// Returns the value that it wrote.
async fn write_with_the_old_password(ferry: &mut Ferry) -> Result<String> {
    let port = add_sasl_listener(ferry).await?;
    let jaas = format!(r#"{SCRAM_MODULE} required username="{USER}" password="old-secret";"#);
    let settings = [
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", "SCRAM-SHA-512"),
        ("sasl.jaas.config", &jaas),
    ];
    let (folder, value) = (Scratch::new()?, "with the old password");
    let producer = Java::new(KAFKA_2_1, "kafka.tools.ConsoleProducer")
        .args(["--broker-list", &port.address(), "--topic", "clicks", "--sync"])
        .args(["--request-required-acks", "all", "--request-timeout-ms", "60000"])
        .args(["--producer.config", &folder.write_properties("client.properties", &settings)?]);
    producer.stdin(format!("{value}\n")).run().await?.success()?;
    Ok(value.to_owned())
}
