//! Apache Kafka takes over Ferry's folders: all at once, or one node at a time under traffic.

mod configs;
mod secured;

use anyhow::{Result, ensure};
use ferry_compat_tests::{
    Client, Ferry, FerryCluster, Isolation, Jvm, KAFKA_2_1, KAFKA_4_1, KAFKA_4_4, Kafka, Playbook,
    Version, eventually,
};
use ferry_wire::security::{Acl, AclFilter, Operation, ResourceType, ScramMechanism};
use ferry_wire::{Offset, TopicPartition};

use crate::cluster::traffic::{TOPICS, Traffic};
use crate::equality::{check_equal, check_same_bytes};

/// For both brokers. Ferry ignores the last, which keeps Kafka small.
const SETTINGS: [(&str, &str); 6] = [
    ("authorizer.class.name", KAFKA_4_4.authorizer()),
    ("super.users", "User:ANONYMOUS"),
    ("offsets.topic.num.partitions", "4"),
    ("broker.session.timeout.ms", "30000"),
    ("transaction.state.log.num.partitions", "4"),
    ("log.cleaner.dedupe.buffer.size", "8388608"),
];

async fn three_nodes() -> Result<FerryCluster> {
    FerryCluster::builder().set_all(&SETTINGS).start().await
}

#[tokio::test]
async fn from_kafka_2_1_through_one_node_to_kafka_4_1() -> Result<()> {
    let alone =
        [("transaction.state.log.replication.factor", "1"), ("transaction.state.log.min.isr", "1")];
    let mut ferry = Ferry::start_with(&[&SETTINGS[..], &alone].concat()).await?;
    offline(std::slice::from_mut(&mut ferry), KAFKA_4_1).await
}

#[tokio::test]
async fn from_kafka_2_1_through_three_nodes_to_kafka_4_4() -> Result<()> {
    offline(&mut three_nodes().await?.nodes, KAFKA_4_4).await
}

async fn offline(nodes: &mut [Ferry], version: Version) -> Result<()> {
    let source = Kafka::start(KAFKA_2_1).await?;
    let bootstrap = Vec::from_iter(nodes.iter().map(Ferry::bootstrap)).join(",");
    let (old, new, orders) =
        (source.client(), Client::new(bootstrap), TopicPartition::new("orders", 0));
    old.create_topic("orders", 3, &[("retention.ms", "864000000")]).await?;
    produce(&old, "old").await?;
    old.delete_records(&orders, Offset(1)).await?;
    old.commit("billing", &orders, Offset(2)).await?;
    let create =
        format!("create_mirror: {{ config: {{ replication.factor: '{}' }} }}", nodes.len());
    let steps = [&create, "discover_topics", "wait_for_zero_lag", "stop_mirror"];
    let playbook = Playbook::new(old.bootstrap(), new.bootstrap(), &steps)?;
    playbook.migrate(&["run"]).await?.success()?;
    let (admin, acl) =
        (new.cluster()?, Acl::allow("User:till", Operation::Write, ResourceType::Topic, "orders"));
    admin.create_acls(std::slice::from_ref(&acl)).await?;
    admin.set_scram_password("till", ScramMechanism::Sha256, "a password").await?;
    let (users, id) =
        (admin.describe_scram_users().await?, admin.metadata().await?.topics["orders"].id);

    assert!(nodes[0].handover().await?.exited(1)?.stderr.contains("another process"));
    nodes[0].stop().await?;
    assert!(nodes[0].handover().await?.exited(1)?.stderr.contains("mirror 'move' exists"));
    nodes[0].restart().await?;
    nodes[0].mirrors(&["--delete", "--mirror", Playbook::NAME]).await?.success()?;
    for node in nodes.iter_mut() {
        // A call about mirrors waits for the node's metadata to catch up.
        node.mirrors(&["--list"]).await?.success()?;
    }
    for node in nodes.iter_mut() {
        node.stop().await?;
        node.handover().await?.success()?;
    }
    let mut brokers = Vec::new();
    for node in nodes.iter_mut() {
        brokers.push(node.hand_over_to(version).await?);
    }
    wait_until_whole(&brokers[0], &new, nodes.len()).await?;
    assert!(nodes[0].handover().await?.exited(1)?.stderr.contains("another process"));

    check_same_bytes(&old, &new, &["orders"]).await?;
    let admin = new.cluster()?;
    assert_eq!(admin.metadata().await?.topics["orders"].id, id);
    assert_eq!(admin.describe_acls(&AclFilter::ALL).await?, [acl].into());
    assert!(!users.is_empty() && admin.describe_scram_users().await? == users);
    assert_eq!(new.topic_configs("orders").await?["retention.ms"], "864000000");
    assert_eq!(new.committed("billing", &orders).await?, Some(Offset(2)));
    produce(&new, "new").await?;
    let values = new.values("orders", Isolation::ReadCommitted).await?;
    let each =
        ["old idempotent", "old committed", "new idempotent", "new committed"].map(String::from);
    check_equal(&[&each[1..], &each, &each].concat(), &values)?;
    playbook.migrate(&["verify"]).await?.success().map(drop)
}

/// Five offsets in each partition, from the cluster's first producers.
async fn produce(client: &Client, who: &str) -> Result<()> {
    let partitions = client.partitions(&["orders"]).await?;
    let (writer, till) =
        (client.writer(&[("enable.idempotence", "true")])?, client.transactor("till").await?);
    for partition in &partitions {
        let first = writer.write(partition, [format!("{who} idempotent")]).await?[0];
        till.begin()?;
        till.write(partition, [format!("{who} committed")]).await?;
        till.commit().await?;
        till.begin()?;
        till.write(partition, [format!("{who} aborted")]).await?;
        till.abort().await?;
        eventually("the markers", async || {
            ensure!(client.offsets(partition).await?.end == first + 5);
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn wait_until_whole(kafka: &Jvm, client: &Client, brokers: usize) -> Result<()> {
    kafka.until("a whole cluster", async || client.check_whole(brokers).await).await
}

/// Restarts the active controller, which may be of either kind, until one of these leads.
async fn make_lead(cluster: &mut FerryCluster, kafkas: &[Jvm], wanted: &[usize]) -> Result<()> {
    let client = cluster.client();
    for _ in 0..20 {
        let leader = eventually("a controller", async || client.active_controller().await).await?;
        if wanted.contains(&leader) {
            return Ok(());
        }
        if let Some(kafka) = kafkas.get(leader) {
            kafka.stop().await?;
            kafka.restart().await?;
        } else {
            cluster.nodes[leader].stop().await?;
            cluster.nodes[leader].restart().await?;
        }
        wait_until_whole(&kafkas[0], &client, FerryCluster::SIZE).await?;
    }
    anyhow::bail!("none of {wanted:?} is ever elected")
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_are_replaced_one_at_a_time_under_traffic() -> Result<()> {
    let mut cluster = three_nodes().await?;
    let client = cluster.client();
    let mut traffic = Traffic::start(client.clone()).await?;
    traffic.goes_on().await?;
    let mut kafkas = Vec::new();
    for id in 0..FerryCluster::SIZE {
        kafkas.push(cluster.nodes[id].hand_over_to(KAFKA_4_4).await?);
        wait_until_whole(&kafkas[id], &client, FerryCluster::SIZE).await?;
        // Ferry leads a quorum with a Kafka voter, and then Kafka one with a Ferry voter.
        if let Some(leaders) = [&[1, 2], &[0, 1]].get(id) {
            make_lead(&mut cluster, &kafkas, *leaders).await?;
            client.create_replicated_topic(&format!("made-at-step-{id}"), 3, 3, &[]).await?;
        }
        traffic.goes_on().await?;
    }
    traffic.stop_and_check().await?;
    let partitions = client.partitions(TOPICS).await?;
    cluster.wait_until_equal(&partitions).await
}
