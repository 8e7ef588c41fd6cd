//! `plan` and `init` see what real transactions, Streams and Connect tie together.

use anyhow::{Result, ensure};
use ferry_compat_tests::{
    Ferry, Isolation, Java, Jvm, KAFKA_2_1, KAFKA_4_4, Kafka, Port, Scratch, Version, curl,
};
use ferry_wire::TopicPartition;
use serde_json::{Value, json};

use super::{events, migrate};

const STRINGS: &str = "org.apache.kafka.connect.storage.StringConverter";

#[tokio::test]
async fn applications_on_kafka_2_1_are_kept_whole() -> Result<()> {
    // Without transactions, nothing says that the application writes `counts`.
    applications_are_kept_whole(KAFKA_2_1, "at_least_once", &[]).await
}

#[tokio::test]
async fn applications_on_kafka_4_are_kept_whole() -> Result<()> {
    applications_are_kept_whole(KAFKA_4_4, "exactly_once_v2", &["counts"]).await
}

async fn applications_are_kept_whole(
    version: Version,
    guarantee: &str,
    outputs: &[&str],
) -> Result<()> {
    let (kafka, ferry) = (Kafka::start(version).await?, Ferry::start().await?);
    let (client, folder, port) = (kafka.client(), Scratch::new()?, Port::claim()?);
    for topic in ["words", "counts", "lines", "debits", "credits"] {
        client.create_topic(topic, 1, &[]).await?;
    }
    let first = |topic| TopicPartition::new(topic, 0);
    let transactor = client.transactor("ledger").await?;
    transactor.begin()?;
    transactor.write(&first("debits"), ["1"]).await?;
    transactor.write(&first("credits"), ["1"]).await?;
    transactor.commit().await?;
    client.writer(&[])?.write(&first("words"), ["keel"]).await?;

    let (source, state) = (kafka.bootstrap(), folder.file("state"));
    let streams = Java::new(KAFKA_4_4, "CountWords.java")
        .args([&*source, &state, "words", "counts", "replication.factor=1"])
        .args([format!("processing.guarantee={guarantee}")])
        .spawn()
        .await?;
    let worker = connect(&source, &folder, &port).await?;
    for (program, topic) in [(&streams, "counts"), (&worker, "lines")] {
        let has_written = async || {
            ensure!(
                !client.values(topic, Isolation::ReadCommitted).await?.is_empty(),
                "it is empty"
            );
            Ok(())
        };
        program.until(topic, has_written).await?;
    }
    worker.stop().await?;

    let destination = ferry.bootstrap();
    let init = ["init", "--source", &source, "--destination", &destination, "--waves"];
    folder.write("teams.csv", "words,a\ndebits,a\nlines,a\n*,b\n")?;
    migrate(&folder, &[&init[..], &["teams.csv"]].concat()).await?.success()?;
    let plan = migrate(&folder, &["plan", "migration.yaml", "--wave", "a"]).await?;
    let store = "count-words-KSTREAM-AGGREGATE-STATE-STORE-0000000002";
    let own = [format!("{store}-changelog"), format!("{store}-repartition")];
    let counting = Vec::from_iter(
        own.iter().map(String::as_str).chain(outputs.iter().copied()).chain(["words"]),
    );
    let expected = [
        json!(["connect", "one", ["lines", "one", "three", "two"]]),
        json!(["streams", "count-words", counting]),
        json!(["transactional_id", "ledger", ["credits", "debits"]]),
    ];
    let torn = |advice: Vec<Value>| {
        let torn = advice.into_iter().filter(|it| it["code"] == "torn");
        Vec::from_iter(torn.map(|it| json!([it["kind"], it["subject"], it["topics"]])))
    };
    assert_eq!(torn(events(&plan, "advice")), expected, "{}", plan.stderr);
    plan.success()?;

    migrate(&folder, &[&init[..], &["3", "-o", "even.yaml"]].concat()).await?.success()?;
    let plan = migrate(&folder, &["plan", "even.yaml"]).await?;
    assert_eq!((events(&plan, "wave").len(), torn(events(&plan, "advice"))), (3, Vec::new()));
    Ok(())
}

/// A worker whose topics' names give nothing away, with a connector that writes to `lines`.
async fn connect(bootstrap: &str, folder: &Scratch, port: &Port) -> Result<Jvm> {
    let settings = [
        ("bootstrap.servers", bootstrap),
        ("listeners", &format!("http://{}", port.address())),
        ("group.id", "workers"),
        ("session.timeout.ms", "60000"),
        ("plugin.discovery", "service_load"),
        ("key.converter", STRINGS),
        ("value.converter", STRINGS),
        ("config.storage.topic", "one"),
        ("config.storage.replication.factor", "1"),
        ("offset.storage.topic", "two"),
        ("offset.storage.partitions", "2"),
        ("offset.storage.replication.factor", "1"),
        ("status.storage.topic", "three"),
        ("status.storage.replication.factor", "1"),
    ];
    let config = folder.write_properties("worker.properties", &settings)?;
    let worker = Java::new(KAFKA_4_4, "ConnectWorker.java").args([config]).spawn().await?;
    let connector = json!({
        "connector.class": "ConnectWorker$Lines",
        "file": folder.write("lines", "one line")?,
        "topic": "lines",
    });
    let url = format!("http://{}/connectors/files/config", port.address());
    let put =
        ["--header", "Content-Type: application/json", "-X", "PUT", "-d", &connector.to_string()];
    worker.until("the worker to take a connector", async || curl(&url, &put).await).await?;
    Ok(worker)
}
