//! It is KRaft on the wire: Kafka 4.4's own broker and tools work with a Ferry cluster.

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{
    Client, FerryCluster, Java, Jvm, KAFKA_4_4, Port, RawLog, Scratch, Transactor, eventually,
    log_on_disk,
};
use ferry_wire::batch::Control;
use ferry_wire::{TopicPartition, text};
use kafka_protocol::messages::FindCoordinatorRequest;

const STOCK: usize = 3;

async fn start_stock_broker(
    cluster: &FerryCluster,
    folder: &Scratch,
    ports: &[Port; 2],
) -> Result<Jvm> {
    let listeners = format!("PLAINTEXT://{},INTERNAL://{}", ports[0].address(), ports[1].address());
    let protocols = "PLAINTEXT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT";
    let settings = [
        ("node.id", &*STOCK.to_string()),
        ("process.roles", "broker"),
        ("controller.quorum.voters", &cluster.voters),
        ("controller.listener.names", "CONTROLLER"),
        ("inter.broker.listener.name", "INTERNAL"),
        ("listener.security.protocol.map", protocols),
        ("listeners", &listeners),
        ("log.dirs", &folder.file("data")),
        // As on the Ferry nodes.
        ("offsets.topic.num.partitions", "4"),
        ("transaction.state.log.num.partitions", "4"),
        ("log.cleaner.dedupe.buffer.size", "8388608"),
    ];
    let config = folder.write_properties("server.properties", &settings)?;
    let format = ["format", "--config", &config, "--cluster-id", &cluster.id];
    Java::new(KAFKA_4_4, "kafka.tools.StorageTool").args(format).run().await?.success()?;
    let broker = Java::new(KAFKA_4_4, "kafka.Kafka").args([config]).spawn().await?;
    let client = Client::new(ports[0].address());
    let has_joined = async || {
        ensure!(client.metadata().await?.brokers.len() == 4, "it does not know all brokers");
        Ok(())
    };
    broker.until("the stock broker to join", has_joined).await?;
    Ok(broker)
}

async fn wait_for_leader(client: &Client, partition: &TopicPartition, id: usize) -> Result<()> {
    eventually(&format!("broker {id} to lead {partition}"), async || {
        let leader = client.leader(partition).await?;
        ensure!(leader == id, "broker {leader} does");
        Ok(())
    })
    .await
}

/// A transactional id whose coordinator is this broker. Each broker leads one of four partitions.
async fn id_coordinated_by(client: &Client, broker: usize) -> Result<String> {
    eventually(&format!("broker {broker} to coordinate transactions"), async || {
        let ids = (0..4).map(|number| text(format!("till-{number}")));
        let request = FindCoordinatorRequest::default().with_key_type(1);
        let request = request.with_coordinator_keys(ids.collect());
        let found = client.connect().await?.send(&request).await?.coordinators;
        let wanted = found.iter().find(|one| usize::try_from(one.node_id.0) == Ok(broker));
        Ok(wanted.with_context(|| format!("they are {found:?}"))?.key.to_string())
    })
    .await
}

/// What kind of marker each batch is, if any.
fn shape(log: &RawLog) -> Vec<Option<Control>> {
    log.batches().map(|batch| batch.control()).collect()
}

#[tokio::test]
async fn a_stock_broker_registers_follows_and_leads() -> Result<()> {
    let cluster = FerryCluster::builder().set("broker.session.timeout.ms", "60000").start().await?;
    let (folder, ports) = (Scratch::new()?, [Port::claim()?, Port::claim()?]);
    let stock = start_stock_broker(&cluster, &folder, &ports).await?;
    let client = cluster.client();
    client.create_topic_on("shared", &[&[0, 3], &[3, 0]], &[]).await?;
    let partitions = client.partitions(&["shared"]).await?;
    wait_for_leader(&client, &partitions[0], 0).await?;
    wait_for_leader(&client, &partitions[1], STOCK).await?;

    // The markers of each kind of coordinator reach a leader of each kind.
    let of_ferry = client.transactor(&id_coordinated_by(&client, 1).await?).await?;
    let of_kafka = client.transactor(&id_coordinated_by(&client, STOCK).await?).await?;
    let write = async |till: &Transactor, value: &str| {
        till.begin()?;
        for partition in &partitions {
            till.write(partition, [value]).await?;
        }
        till.commit().await
    };
    let wait_for_transactions = async |count: usize| {
        eventually("each transaction's marker", async || {
            for partition in &partitions {
                let shape = shape(&client.raw_log(partition).await?);
                // A coordinator that takes over an ending transaction sends its markers again.
                let mut once = shape.clone();
                once.dedup_by(|next, last| next == last && last.is_some());
                let expected = [None, Some(Control::Commit)].repeat(count);
                ensure!(once == expected, "{partition} has {shape:?}, where None is data");
            }
            Ok(())
        })
        .await
    };
    write(&of_ferry, "by Ferry").await?;
    wait_for_transactions(1).await?;
    write(&of_kafka, "by Kafka").await?;
    stock.stop().await?;
    wait_for_leader(&client, &partitions[1], 0).await?;
    write(&of_kafka, "without Kafka").await?;
    stock.restart().await?;
    cluster.wait_until_whole().await?;
    write(&of_kafka, "with Kafka again").await?;

    wait_for_transactions(4).await?;
    eventually("equal replicas", async || {
        for partition in &partitions {
            let theirs = log_on_disk(&folder.path().join("data"), partition)?;
            ensure!(theirs == log_on_disk(&cluster.nodes[0].data_dir(), partition)?, "{partition}");
        }
        Ok(())
    })
    .await?;
    let through_kafka = Client::new(ports[0].address());
    let read = through_kafka.values("shared", ferry_client::Isolation::ReadCommitted).await?;
    assert_eq!(read, ["by Ferry", "by Kafka", "without Kafka", "with Kafka again"].repeat(2));
    // Kafka passes this on to Ferry's controller.
    through_kafka.create_replicated_topic("forwarded", 4, 4, &[]).await?;
    let log = stock.stderr();
    let complaints = ["UnsupportedVersion", "FATAL", "fatal fault", "Error loading metadata"];
    assert!(!complaints.iter().any(|complaint| log.contains(complaint)), "{log}");
    Ok(())
}

#[tokio::test]
async fn kafkas_cluster_tools_work() -> Result<()> {
    let (cluster, folder) = (FerryCluster::start().await?, Scratch::new()?);
    let (client, orders) = (cluster.client(), TopicPartition::new("orders", 0));
    let says = async |tool: &str, arguments: &str, expected: &[&str]| {
        let arguments =
            arguments.replace("@@", &format!("--bootstrap-server {}", cluster.bootstrap()));
        let output = Java::tool(tool).args(arguments.split(' ')).run().await?.success()?;
        let words = Vec::from_iter(output.stdout.split_whitespace()).join(" ");
        ensure!(expected.iter().all(|part| words.contains(part)), "no {expected:?} in {output}");
        Ok(())
    };
    let id = format!("ClusterId: {}", cluster.id);
    says("MetadataQuorumCommand", "@@ describe --status", &[&id, r#"CurrentVoters: [{"id": 0"#])
        .await?;
    says("MetadataQuorumCommand", "@@ describe --replication", &["Leader", "Follower"]).await?;
    says("ClusterTool", "cluster-id @@", &[&cluster.id]).await?;
    says("ClusterTool", "list-endpoints @@", &["unfenced broker"]).await?;
    says("FeatureCommand", "@@ describe", &["FinalizedVersionLevel: 4.1-IV1"]).await?;

    client.create_topic_on("orders", &[&[0, 1]], &[]).await?;
    client.writer(&[])?.write(&orders, (0..100).map(|n| format!("order-{n}"))).await?;
    let before = client.raw_log(&orders).await?;
    let plan = r#"{"version":1,"partitions":[{"topic":"orders","partition":0,"replicas":[2,0]}]}"#;
    let plan = format!("@@ --reassignment-json-file {}", folder.write("plan.json", plan)?);
    let reassign = "reassign.ReassignPartitionsCommand";
    says(reassign, &format!("{plan} --execute --throttle 1000000"), &["Successfully started"])
        .await?;
    eventually("the old replica to go", async || {
        ensure!(!cluster.nodes[1].data_dir().join("orders-0").exists(), "it is still there");
        Ok(())
    })
    .await?;
    says(reassign, &format!("{plan} --verify"), &["is completed", "Clearing"]).await?;
    let election = "@@ --election-type preferred --topic orders --partition 0";
    says("LeaderElectionCommand", election, &["Successfully completed"]).await?;
    wait_for_leader(&client, &orders, 2).await?;
    let after = eventually("the new leader", async || client.raw_log(&orders).await).await?;
    assert!(after == before);
    Ok(())
}
