//! What only an old cluster shows: preflight's findings there, and a fence with no authorizer.

use anyhow::Result;
use ferry_compat_tests::{Ferry, Java, KAFKA_2_1, Kafka, Output, Scratch, eventually};
use ferry_wire::TopicPartition;

use super::{events, migrate};

#[track_caller]
fn assert_advises(output: &Output, severity: &str, code: &str, text: &str) {
    let is_it = |it: &serde_json::Value| {
        it["severity"] == severity && it["code"] == code && it["message"].to_string().contains(text)
    };
    assert!(events(output, "advice").iter().any(is_it), "no {text:?} in\n{}", output.stderr);
}

#[tokio::test]
async fn an_old_cluster_is_examined_and_fenced_by_size() -> Result<()> {
    // The groups' topic must survive the broker that is stopped.
    let kafka = Kafka::builder(KAFKA_2_1).brokers(2).set("offsets.topic.replication.factor", "2");
    let (kafka, ferry) = tokio::try_join!(kafka.start(), Ferry::start())?;
    let (old, folder, orders) = (kafka.client(), Scratch::new()?, TopicPartition::new("orders", 0));
    old.create_replicated_topic("orders", 1, 2, &[("retention.ms", "987654321")]).await?;
    old.create_topic("ancient", 2, &[("message.format.version", "0.10.2")]).await?;
    let writer = old.writer(&[("enable.idempotence", "false")])?;
    for partition in [&orders, &TopicPartition::new("ancient", 0)] {
        writer.write(partition, ["a record of some length"]).await?;
    }
    let nodes = ["zk-group", "zk-group/offsets", "zk-group/offsets/orders"];
    let commands = nodes.map(|node| format!("create /consumers/{node} x\n")).concat() + "quit\n";
    let shell = Java::new(KAFKA_2_1, "org.apache.zookeeper.ZooKeeperMain");
    shell.args(["-server", &kafka.metadata_address()]).stdin(commands).run().await?.success()?;

    let write = |name: &str, zookeeper: &str, steps: &str| {
        let (source, destination) = (kafka.bootstrap(), ferry.bootstrap());
        let sides = format!(
            "source: {{bootstrap: '{source}', {zookeeper}}}\ndestination: {{bootstrap: '{destination}'}}"
        );
        folder.write(name, format!("name: m\n{sides}\nsteps: [{steps}]"))
    };
    let plan = async |zookeeper: &str| {
        write("plan.yaml", zookeeper, "copy_users, create_mirror")?;
        migrate(&folder, &["plan", "plan.yaml", "--state-dir", "none"]).await
    };
    let zookeeper = format!("zookeeper: '{}'", kafka.metadata_address());
    let output = plan(&zookeeper).await?.success()?;
    assert_advises(&output, "note", "version", "Kafka 2.1 or later");
    assert_advises(&output, "warning", "old_format", "ancient");
    assert_advises(&output, "warning", "dropped_config", "message.format.version");
    assert_advises(&output, "warning", "replication_factor", "orders");
    assert_advises(&output, "warning", "zookeeper_groups", "zk-group");
    assert_advises(&plan("").await?.exited(3)?, "blocker", "identity", "only through ZooKeeper");
    let elsewhere =
        plan(&format!("zookeeper: '{}/other'", kafka.metadata_address())).await?.exited(3)?;
    assert_advises(&elsewhere, "blocker", "zookeeper", "no Kafka cluster");

    let before = old.topic_configs("orders").await?;
    let steps = "create_mirror, discover_topics, wait_for_zero_lag: {quiet_for: 0s}, verify_data, \
                 fence_source: {method: size_limit, quiet_for: 0s}, verify_configs";
    write("p.yaml", "", steps)?;
    let output = migrate(&folder, &["run", "p.yaml"]).await?.success()?;
    assert!(output.stderr.contains("were converted (ancient)"), "{}", output.stderr);
    assert!(writer.write(&orders, ["a record of some length"]).await.is_err());
    assert_eq!(old.topic_configs("orders").await?["retention.ms"], "987654321");
    migrate(&folder, &["rollback", "p.yaml"]).await?.success()?;
    assert_eq!(old.topic_configs("orders").await?, before);
    writer.write(&orders, ["a record of some length"]).await?;

    kafka.broker(1)?.stop().await?;
    eventually("the broker to be missed", async || {
        anyhow::ensure!(old.metadata().await?.brokers.len() == 1, "it is still listed");
        Ok(())
    })
    .await?;
    let output = migrate(&folder, &["run", "p.yaml"]).await?.exited(3)?;
    assert!(output.stderr.contains("only 1 of 2 replicas are in sync"), "{}", output.stderr);
    assert_advises(&plan(&zookeeper).await?.exited(3)?, "blocker", "no_leader", "ancient-");
    Ok(())
}
