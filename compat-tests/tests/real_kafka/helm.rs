//! The Helm chart. There is no Kubernetes here, so its nodes and its Job run as processes.

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Client, Ferry, Output, Port, Process, Scratch, binary, curl, eventually};
use ferry_wire::TopicPartition;
use regex::Regex;
use serde_json::Value;
use tokio::process::Command;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/helm/ferry");
const NODES: usize = 4;

async fn helm(arguments: &[&str]) -> Result<Output> {
    let mut command = Command::new("helm");
    command.args(arguments);
    Process::run(command).await
}

/// Each pod has an address of its own.
fn address_of(node: usize) -> String {
    format!("127.0.0.{}", node + 10)
}

fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> Result<&'a Value> {
    let is_it = |it: &&Value| {
        it["kind"] == kind && it["metadata"]["name"].as_str().is_some_and(|it| it.starts_with(name))
    };
    objects.iter().find(is_it).with_context(|| format!("there is no {kind} {name}"))
}

#[tokio::test]
async fn the_rendered_nodes_form_a_cluster_to_which_the_job_migrates() -> Result<()> {
    let (folder, source) = (Scratch::new()?, Ferry::start().await?);
    let orders = TopicPartition::new("orders", 0);
    source.client().create_topic("orders", 1, &[]).await?;
    source.client().writer(&[])?.write(&orders, ["one"]).await?;
    let ports = [Port::claim()?, Port::claim()?, Port::claim()?, Port::claim()?];
    let [clients, internal, controller, metrics] = ports.each_ref().map(Port::number);
    let bootstrap = format!("{}:{clients}", address_of(0));
    let playbook = format!(
        "name: move\nsource: {{bootstrap: '{}'}}\ndestination: {{bootstrap: '{bootstrap}'}}\n\
         steps: [create_mirror, discover_topics, wait_for_zero_lag, verify_data]\n",
        source.bootstrap()
    );
    let values = serde_json::json!({
        "clusterId": "charted",
        "replicas": NODES,
        "listeners": { "clients": { "port": clients }, "internal": { "port": internal }, "controller": { "port": controller } },
        "metricsPort": metrics,
        "config": { "log.retention.ms": 604_800_000_000_i64, "mirror.state.topic.num.partitions": 1 },
        "secrets": ["stores"],
        "secretVariables": ["passwords"],
        "migration": { "playbook": playbook, "secrets": ["source"] },
    });
    let values = folder.write("values.json", values.to_string())?;
    helm(&["lint", "--strict", CHART, "--values", &values]).await?.success()?;
    ensure!(helm(&["template", "shop", CHART]).await?.exited(1)?.text().contains("set clusterId"));
    let rendered = helm(&["template", "shop", CHART, "--values", &values]).await?.success()?.stdout;
    let objects =
        rendered.split("\n---\n").map(serde_yaml::from_str).collect::<Result<Vec<Value>, _>>()?;

    let (configs, host) = (
        &find(&objects, "ConfigMap", "shop-config")?["data"],
        Regex::new(r"shop-(\d)\.shop-nodes\.[a-z.]+")?,
    );
    let mut nodes = Vec::new();
    for node in 0..NODES {
        let config =
            configs[format!("shop-{node}.properties")].as_str().context("a pod has no config")?;
        let own = address_of(node);
        let config = host.replace_all(config, "127.0.0.1$1").replace("://:", &format!("://{own}:"));
        let config = config.replace("0.0.0.0", &own).replace("/var/lib/ferry", &folder.file(&own));
        let mut command = Command::new(binary("ferry-broker")?);
        command.args(["start", &folder.write(&format!("{node}.properties"), config)?]);
        nodes.push(Process::spawn(command)?);
    }
    let container =
        &find(&objects, "StatefulSet", "shop")?["spec"]["template"]["spec"]["containers"][0];
    for (node, process) in nodes.iter_mut().enumerate() {
        for probe in ["livenessProbe", "readinessProbe"] {
            let path =
                container[probe]["httpGet"]["path"].as_str().context("a probe has no path")?;
            let url = format!("http://{}:{metrics}{path}", address_of(node));
            process.until(probe, async || curl(&url, &[]).await).await?;
        }
    }
    let client = Client::new(bootstrap);
    eventually("a whole cluster", async || client.check_whole(NODES).await).await?;

    let playbook = &find(&objects, "ConfigMap", "shop-playbook")?["data"]["migration.yaml"];
    folder.write("migration.yaml", playbook.as_str().context("there is no playbook")?)?;
    let job = &find(&objects, "Job", "shop-migrate")?["spec"]["template"]["spec"]["containers"][0];
    let arguments = job["args"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let here = folder.path().display().to_string();
    let mut command =
        Command::new(binary(job["command"][0].as_str().context("it has no command")?)?);
    command.args(
        arguments.map(|it| it.replace("/etc/ferry/config", &here).replace("/var/lib/ferry", &here)),
    );
    Process::run(command).await?.success()?;
    ensure!(client.raw_log(&orders).await? == source.client().raw_log(&orders).await?);
    Ok(())
}

#[tokio::test]
async fn a_config_reaches_the_node_as_it_was_meant_or_is_refused() -> Result<()> {
    let folder = Scratch::new()?;
    let render = async |values: &str, set: &str| {
        let values = folder.write("values.yaml", format!("clusterId: a\n{values}"))?;
        helm(&[
            "template",
            "shop",
            CHART,
            "--show-only",
            "templates/config.yaml",
            "-f",
            &values,
            "--set",
            set,
        ])
        .await
    };
    let values = r#"config: {super.users: [User:a, User:b], log.cleanup.policy: [compact, delete],
        broker.rack: "z\u00fc\\\"rich", num.partitions: null, log.retention.ms: "9223372036854775807"}"#;
    let rendered = render(values, "config.log.retention.hours=-1").await?.success()?.stdout;
    let config = serde_yaml::from_str::<Value>(&rendered)?["data"]["shop-0.properties"].take();
    let file = folder.write("node.properties", config.as_str().context("a pod has no config")?)?;
    let read = ferry_client::read_properties(file)?;
    for (key, value) in [
        ("super.users", "User:a;User:b"),
        ("log.cleanup.policy", "compact,delete"),
        ("broker.rack", r#"zü\"rich"#),
        ("log.retention.ms", "9223372036854775807"),
        ("log.retention.hours", "-1"),
    ] {
        assert_eq!(read[key], value);
    }
    ensure!(!read.contains_key("num.partitions"));

    for (values, words) in [
        ("config: {log.retention.ms: 9223372036854775807}", "put it in quotes"),
        ("config: {log.dirs: /elsewhere}", "sets log.dirs itself"),
        ("config: {'#key': 1}", "no key"),
        ("replica: 5", "replica"),
        ("listeners: {external: {port: 1}}", "external"),
        ("listeners: {clients: {port: 9093}}", "a port of its own"),
    ] {
        let refusal = render(values, "controllers=3").await?.exited(1)?.text();
        ensure!(refusal.contains(words), "{refusal}");
    }
    Ok(())
}
