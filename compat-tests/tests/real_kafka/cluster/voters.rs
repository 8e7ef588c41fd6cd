//! Kafka's tool changes the voters of a quorum that has both kinds of node (KIP-853).

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{
    Client, Java, Jvm, KAFKA_4_4, Output, Port, Process, Scratch, binary, eventually,
};
use ferry_wire::{format_uuid, random_uuid};
use tokio::process::Command;

/// A broker and controller, whose config either program takes.
struct Node {
    id: i32,
    config: String,
    folder: Scratch,
    client: Client,
    cluster_id: String,
}

impl Node {
    fn new(id: usize, ports: &[[Port; 2]], cluster_id: &str) -> Result<Self> {
        let (folder, [clients, controller]) =
            (Scratch::new()?, ports[id].each_ref().map(Port::address));
        let servers = Vec::from_iter(ports.iter().map(|it| it[1].address())).join(",");
        let settings = [
            ("node.id", &*id.to_string()),
            ("process.roles", "broker,controller"),
            ("controller.quorum.bootstrap.servers", &servers),
            ("controller.listener.names", "CONTROLLER"),
            ("listeners", &format!("PLAINTEXT://{clients},CONTROLLER://{controller}")),
            ("log.dirs", &folder.file("data")),
            ("broker.heartbeat.interval.ms", "500"),
            ("broker.session.timeout.ms", "6000"),
            ("initial.broker.registration.timeout.ms", "300000"),
            ("metadata.log.max.record.bytes.between.snapshots", "1000"),
            ("log.cleaner.dedupe.buffer.size", "8388608"),
        ];
        let config = folder.write_properties("server.properties", &settings)?;
        Ok(Self {
            id: id.try_into()?,
            config,
            folder,
            client: Client::new(clients),
            cluster_id: cluster_id.into(),
        })
    }

    fn format_arguments<'a>(&'a self, flag: &'a str) -> [&'a str; 7] {
        [
            "format",
            "--config",
            &self.config,
            "--cluster-id",
            &self.cluster_id,
            flag,
            "--ignore-formatted",
        ]
    }

    async fn start_ferry(&self, flag: &str) -> Result<Process> {
        Process::run(ferry(&self.format_arguments(flag))?).await?.success()?;
        let mut process = Process::spawn(ferry(&["start", &self.config])?)?;
        process.until("Ferry to serve", async || self.client.metadata().await).await?;
        Ok(process)
    }

    async fn start_kafka(&self) -> Result<Jvm> {
        let kafka = Java::new(KAFKA_4_4, "kafka.Kafka").args([&self.config]).spawn().await?;
        kafka.until("Kafka to serve", async || self.client.metadata().await).await?;
        Ok(kafka)
    }

    fn directory_id(&self) -> Result<String> {
        let mut meta = ferry_client::read_properties(self.folder.file("data/meta.properties"))?;
        meta.remove("directory.id").context("it has no directory id")
    }

    async fn quorum_tool(&self, arguments: &[&str]) -> Result<Output> {
        let tool = Java::tool("MetadataQuorumCommand")
            .args(["--bootstrap-server", self.client.bootstrap()]);
        tool.args(arguments).run().await
    }

    /// On a busy machine a try may time out, and yet take effect.
    async fn change(&self, arguments: &[&str], already: &str) -> Result<()> {
        eventually("the change of voters", async || {
            let output = self.quorum_tool(arguments).await?;
            if output.text().contains(already) { Ok(()) } else { output.success().map(drop) }
        })
        .await
    }

    async fn add(&self, voter: &Self) -> Result<()> {
        self.change(
            &["--command-config", &voter.config, "add-controller"],
            "DuplicateVoterException",
        )
        .await
    }

    async fn remove(&self, id: &str, directory_id: &str) -> Result<()> {
        let arguments =
            ["remove-controller", "--controller-id", id, "--controller-directory-id", directory_id];
        self.change(&arguments, "VoterNotFoundException").await
    }

    async fn assert_voters(&self, voters: &[Self]) -> Result<()> {
        let status = self.quorum_tool(&["describe", "--status"]).await?.success()?.stdout;
        let listed =
            status.lines().find(|line| line.starts_with("CurrentVoters")).context("no voters")?;
        for voter in voters {
            ensure!(listed.contains(&voter.directory_id()?), "{status}");
        }
        ensure!(listed.matches("directoryId").count() == voters.len(), "{status}");
        Ok(())
    }

    async fn create(&self, topic: &str) -> Result<()> {
        eventually("a new topic", async || {
            let created = self.client.create_topic_on(topic, &[&[self.id]], &[]).await;
            self.client.partitions(&[topic]).await.map(drop).or(created)
        })
        .await
    }
}

fn ferry(arguments: &[&str]) -> Result<Command> {
    let mut command = Command::new(binary("ferry-broker")?);
    command.args(arguments);
    Ok(command)
}

#[tokio::test]
async fn voters_change_under_either_kind_of_leader_and_across_a_handover() -> Result<()> {
    let ports = (0..3).map(|_| Ok([Port::claim()?, Port::claim()?])).collect::<Result<Vec<_>>>()?;
    let cluster_id = format_uuid(random_uuid());
    let nodes = (0..3).map(|id| Node::new(id, &ports, &cluster_id)).collect::<Result<Vec<_>>>()?;
    let joining = "--no-initial-controllers";

    // Ferry leads, and adds one of each kind.
    let mut first = nodes[0].start_ferry("--standalone").await?;
    let mut second = nodes[1].start_ferry(joining).await?;
    let format =
        Java::new(KAFKA_4_4, "kafka.tools.StorageTool").args(nodes[2].format_arguments(joining));
    format.run().await?.success()?;
    let third = nodes[2].start_kafka().await?;
    nodes[0].create("under-ferry").await?;
    nodes[0].add(&nodes[1]).await?;
    nodes[0].add(&nodes[2]).await?;
    nodes[2].assert_voters(&nodes).await?;

    // Kafka reads the voters from Ferry's snapshot and log.
    ensure!(second.stop().await? == 0);
    Process::run(ferry(&["handover", "--config", &nodes[1].config])?).await?.success()?;
    let second = nodes[1].start_kafka().await?;

    // Only Kafka is left to lead, and it takes in Ferry's new disk.
    first.kill().await?;
    nodes[1].create("under-kafka").await?;
    let lost = nodes[0].directory_id()?;
    std::fs::remove_dir_all(nodes[0].folder.file("data"))?;
    let _first = nodes[0].start_ferry(joining).await?;
    nodes[1].remove("0", &lost).await?;
    nodes[1].add(&nodes[0]).await?;
    nodes[0].assert_voters(&nodes).await?;

    // The new voter is now needed for a majority.
    second.stop().await?;
    nodes[0].create("with-the-new-disk").await?;
    nodes[0].client.partitions(&["under-ferry", "under-kafka"]).await?;
    for log in [second.stderr(), third.stderr()] {
        ensure!(!["FATAL", "fatal fault"].iter().any(|it| log.contains(it)), "{log}");
    }
    Ok(())
}
