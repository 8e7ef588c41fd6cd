//! The release archive, the image made from it, and the monitoring files.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use ferry_client::Cluster;
use ferry_compat_tests::stores::{PASSWORD, PLAIN_MODULE, Stores};
use ferry_compat_tests::{
    Client, Ferry, Output, Playbook, Port, Process, Scratch, binary, curl, eventually,
};
use ferry_wire::TopicPartition;
use regex::Regex;
use tokio::process::Command;

use crate::security::client_config;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

async fn run(program: impl AsRef<Path>, arguments: &[&str]) -> Result<Output> {
    let built = binary("ferry-broker")?;
    let mut command = Command::new(program.as_ref());
    command.args(arguments).env("FERRY_BINARIES", built.parent().context("it is in no folder")?);
    Process::run(command).await?.success()
}

/// Removes the image and its container, whatever the test's outcome.
struct Built(String);

impl Drop for Built {
    fn drop(&mut self) {
        for removal in [&["rm", "--force", "--volumes"][..], &["rmi", "--force"]] {
            let _ = std::process::Command::new("docker").args(removal).arg(&self.0).output();
        }
    }
}

#[tokio::test]
async fn the_archive_runs_the_demo_and_its_image_serves_and_stops_cleanly() -> Result<()> {
    let folder = Scratch::new()?;
    let archive = run(format!("{ROOT}/packaging/release"), &[&folder.file("dist")]).await?.stdout;
    run("tar", &["-C", &folder.file(""), "--strip-components", "1", "-xf", archive.trim()]).await?;
    run(folder.file("bin/migrate"), &["demo"]).await?;
    run(folder.file("bin/kafka-cluster-mirrors.sh"), &["--version"]).await?;
    for file in
        ["completions/migrate.zsh", "playbooks/minimal.yaml", "systemd/ferry-broker.service"]
    {
        assert!(std::fs::metadata(folder.file(file))?.len() > 0, "{file}");
    }

    let (port, metrics) = (Port::claim()?, Port::claim()?);
    let built = Built(format!("ferry-test-image-{}", port.number()));
    let name = built.0.as_str();
    run(format!("{ROOT}/docker/build"), &[archive.trim(), name]).await?;
    let start = format!(
        "run --detach --name {name} --network host --env KAFKA_LISTENERS=PLAINTEXT://{} \
         --env KAFKA_METRICS_LISTENER={} --env KAFKA_NUM_PARTITIONS=2 {name}",
        port.address(),
        metrics.address()
    );
    let docker = async |line: &str| run("docker", &Vec::from_iter(line.split(' '))).await;
    docker(&start).await?;
    let state = async |field: &str| {
        docker(&format!("inspect --format {{{{.State.{field}}}}} {name}")).await
    };
    eventually("the health check", async || {
        let health = state("Health.Status").await?.stdout;
        ensure!(health == "healthy\n", "it is {health}");
        Ok(())
    })
    .await?;
    Client::new(port.address())
        .writer(&[])?
        .write(&TopicPartition::new("made", 1), ["one"])
        .await?;
    assert_eq!(docker(&format!("exec {name} id -u")).await?.stdout, "10001\n");
    docker(&format!(
        "exec {name} kafka-cluster-mirrors.sh --bootstrap-server {} --list",
        port.address()
    ))
    .await?;
    docker(&format!("stop --time 200 {name}")).await?;
    assert_eq!(state("ExitCode").await?.stdout, "0\n");
    docker(&format!("rm --volumes {name}")).await?;
    takes_what_kafkas_image_takes(name, &port, &metrics).await
}

/// A mounted file, the cluster's id, stores and their passwords as files, and users in a JAAS file.
async fn takes_what_kafkas_image_takes(name: &str, port: &Port, metrics: &Port) -> Result<()> {
    let stores = Stores::make().await?;
    let server = format!(
        "listeners=SASL_SSL://{}\nlog.dirs=/var/lib/kafka/data\nmetrics.listener={}\n",
        port.address(),
        metrics.address()
    );
    let users =
        format!("KafkaServer {{\n  {PLAIN_MODULE} required\n  user_ann=\"{PASSWORD}\";\n}};\n");
    for (file, text) in
        [("server.properties", server), ("jaas.conf", users), ("creds", format!("{PASSWORD}\n"))]
    {
        std::fs::write(stores.file(file), text)?;
    }
    let secrets = stores.file("");
    run("chmod", &["-R", "a+rX", &secrets]).await?;
    run("chmod", &["o-x", &secrets]).await?;
    let mut locked_out = Command::new("docker");
    locked_out.args(
        format!("run --rm --network none --volume {secrets}:/mnt/shared/config {name}").split(' '),
    );
    ensure!(Process::run(locked_out).await?.exited(2)?.text().contains("cannot look for"));
    run("chmod", &["o+x", &secrets]).await?;
    let variables = [
        "CLUSTER_ID=4L6g3nShT-eMCtK--X86sw",
        "KAFKA_OPTS=-Djava.security.auth.login.config=/etc/kafka/secrets/jaas.conf",
        "KAFKA_SASL_ENABLED_MECHANISMS=PLAIN",
        "KAFKA_SSL_KEYSTORE_FILENAME=broker.jks",
        "KAFKA_SSL_KEYSTORE_CREDENTIALS=creds",
        "KAFKA_SSL_KEY_CREDENTIALS=creds",
    ];
    let start = format!(
        "run --detach --name {name} --network host --user 1000 --volume {secrets}:/etc/kafka/secrets \
         --volume {secrets}:/mnt/shared/config --env {} {name}",
        variables.join(" --env ")
    );
    run("docker", &Vec::from_iter(start.split(' '))).await?;
    let ann = Cluster::new(client_config(&port.address(), stores.login("PLAIN", "ann"))?);
    let metadata = eventually("a login", async || Ok(ann.metadata_for(&[]).await?)).await?;
    assert_eq!(metadata.cluster_id, "4L6g3nShT-eMCtK--X86sw");
    eventually("the health check", async || run("docker", &["exec", name, "ferry-ready"]).await)
        .await?;
    run("docker", &["exec", name, "test", "-f", "/var/lib/kafka/data/meta.properties"])
        .await
        .map(drop)
}

#[tokio::test]
async fn alerts_fire_when_they_should() -> Result<()> {
    let cases = format!("{ROOT}/packaging/monitoring/alerts.test.yaml");
    run("promtool", &["test", "rules", &cases]).await.map(drop)
}

#[tokio::test]
async fn alerts_and_the_dashboard_name_only_metrics_that_exist() -> Result<()> {
    let port = Port::claim()?;
    let (source, ferry) =
        (Ferry::start().await?, Ferry::start_with(&[("metrics.listener", &port.address())]).await?);
    source.client().create_topic("orders", 1, &[]).await?;
    ferry.create_mirror("m", &source.bootstrap(), &[("topics.include", "orders")]).await?;
    ferry.mirrors(&["--start", "--mirror", "m", "--topics", "orders"]).await?.success()?;
    ferry.caught_up(&source.client(), "orders").await?;
    let refused =
        ferry.client().writer(&[])?.write(&TopicPartition::new("orders", 0), ["no"]).await;
    assert!(refused.is_err());
    source.client().create_topic("moved", 1, &[]).await?;
    let playbook = Playbook::from_yaml(&format!(
        "name: back\nsource: {{bootstrap: '{}'}}\ndestination: {{bootstrap: '{}'}}\ntopics: {{include: moved}}\n\
         steps: [create_mirror, discover_topics, stop_mirror, mirror_back]\n",
        source.bootstrap(),
        ferry.bootstrap()
    ))?;
    playbook.migrate(&["run"]).await?.success()?;

    let dashboard = include_str!("../../../packaging/monitoring/dashboard.json");
    serde_json::from_str::<serde_json::Value>(dashboard)?;
    let used = [dashboard, include_str!("../../../packaging/monitoring/alerts.yaml")].concat();
    let url = format!("http://{}/metrics", port.address());
    eventually("every metric", async || {
        let served = curl(&url, &[]).await?;
        let names = Vec::from_iter(served.lines().filter_map(|line| line.split([' ', '{']).next()));
        for name in Regex::new(r"ferry_\w+")?.find_iter(&used) {
            ensure!(names.contains(&name.as_str()), "there is no {}", name.as_str());
        }
        Ok(())
    })
    .await
}
