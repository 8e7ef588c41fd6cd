//! Several `ferry-broker` processes that form one cluster.

use anyhow::{Result, ensure};
use ferry_wire::{TopicPartition, format_uuid, random_uuid};

use crate::{Client, Ferry, Links, Port, Scratch, eventually, log_on_disk};

/// Makes a small cluster that notices failures soon. A stall of a busy machine may look like one.
const COMMON_SETTINGS: &[(&str, &str)] = &[
    ("process.roles", "broker,controller"),
    ("controller.listener.names", "CONTROLLER"),
    ("inter.broker.listener.name", "INTERNAL"),
    (
        "listener.security.protocol.map",
        "PLAINTEXT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
    ),
    ("broker.heartbeat.interval.ms", "500"),
    ("broker.session.timeout.ms", "4000"),
    ("offsets.topic.num.partitions", "4"),
    ("transaction.state.log.num.partitions", "4"),
    ("mirror.state.topic.num.partitions", "4"),
    ("group.initial.rebalance.delay.ms", "0"),
];

/// What kind of cluster to start.
#[derive(Debug, Clone, Default)]
pub struct FerryClusterBuilder {
    /// Each is for one node, or for all.
    overrides: Vec<(Option<usize>, String, String)>,
    cuttable: bool,
    monitored: bool,
}

impl FerryClusterBuilder {
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.overrides.push((None, key.into(), value.into()));
        self
    }

    pub fn set_on(mut self, node: usize, key: &str, value: &str) -> Self {
        self.overrides.push((Some(node), key.into(), value.into()));
        self
    }

    pub fn set_all(self, settings: &[(&str, &str)]) -> Self {
        settings.iter().fold(self, |builder, (key, value)| builder.set(key, value))
    }

    /// Leads the traffic between the nodes through [`FerryCluster::links`].
    pub fn cuttable(self) -> Self {
        Self { cuttable: true, ..self }
    }

    /// Gives each node a `metrics.listener`, for [`Ferry::metric`].
    pub fn monitored(self) -> Self {
        Self { monitored: true, ..self }
    }

    /// Returns once every node serves and knows the others.
    pub async fn start(self) -> Result<FerryCluster> {
        let mut cluster = self.spawn().await?;
        for node in &mut cluster.nodes {
            node.wait_until_it_knows(FerryCluster::SIZE).await?;
        }
        Ok(cluster)
    }

    /// Does not wait, and so needs no way in.
    pub async fn spawn(self) -> Result<FerryCluster> {
        let mut links = Links::default();
        let mut route = async |id, port: &Port| {
            if self.cuttable {
                links.stand_before(id, port.address()).await
            } else {
                Ok(port.address())
            }
        };
        let (mut ports, mut voters) = (Vec::new(), Vec::new());
        for id in 0..FerryCluster::SIZE {
            let (internal, controller) = (Port::claim()?, Port::claim()?);
            voters.push(format!("{id}@{}", route(id, &controller).await?));
            ports.push((route(id, &internal).await?, internal, controller));
        }
        let (id, voters) = (format_uuid(random_uuid()), voters.join(","));
        let mut nodes = Vec::new();
        for (node_id, (advertised, internal, controller)) in ports.into_iter().enumerate() {
            let (port, metrics) = (Port::claim()?, Port::claim()?);
            let metrics_address = metrics.address();
            let clients = format!("PLAINTEXT://{}", port.address());
            let listeners = format!(
                "{clients},INTERNAL://{},CONTROLLER://{}",
                internal.address(),
                controller.address()
            );
            let own = [
                ("node.id", &*node_id.to_string()),
                ("cluster.id", &id),
                ("controller.quorum.voters", &voters),
                ("listeners", &listeners),
                ("advertised.listeners", &format!("{clients},INTERNAL://{advertised}")),
            ];
            let mut settings = [COMMON_SETTINGS, &own].concat();
            if self.monitored {
                settings.push(("metrics.listener", &metrics_address));
            }
            let overrides = self.overrides.iter().filter(|it| it.0.is_none_or(|id| id == node_id));
            settings.extend(overrides.map(|(_, key, value)| (&**key, &**value)));
            let other_ports = vec![internal, controller, metrics];
            nodes.push(Ferry::spawn(Scratch::new()?, port, other_ports, &settings)?);
        }
        Ok(FerryCluster { nodes, links, id, voters })
    }
}

/// Three nodes, each a broker and a controller, with the listeners PLAINTEXT, INTERNAL and CONTROLLER.
#[derive(Debug)]
pub struct FerryCluster {
    /// A node's id is its index.
    pub nodes: Vec<Ferry>,
    pub links: Links,
    pub id: String,
    /// As `controller.quorum.voters` has them.
    pub voters: String,
}

impl FerryCluster {
    pub const SIZE: usize = 3;

    pub async fn start() -> Result<Self> {
        Self::builder().start().await
    }

    pub fn builder() -> FerryClusterBuilder {
        FerryClusterBuilder::default()
    }

    pub fn bootstrap(&self) -> String {
        Vec::from_iter(self.nodes.iter().map(Ferry::bootstrap)).join(",")
    }

    pub fn client(&self) -> Client {
        Client::new(self.bootstrap())
    }

    /// `kill -9` of all nodes at the same moment.
    pub async fn kill_all(&mut self) -> Result<()> {
        futures::future::try_join_all(self.nodes.iter_mut().map(Ferry::kill)).await.map(drop)
    }

    /// Starts all nodes again, and returns once each serves and knows the others.
    pub async fn restart_all(&mut self) -> Result<()> {
        self.nodes.iter_mut().try_for_each(Ferry::restart_in_background)?;
        for node in &mut self.nodes {
            node.wait_until_it_knows(Self::SIZE).await?;
        }
        Ok(())
    }

    /// Waits until all three nodes have the same bytes of each partition.
    pub async fn wait_until_equal(&self, partitions: &[TopicPartition]) -> Result<()> {
        eventually("equal replicas", async || {
            for partition in partitions {
                let logs = self
                    .nodes
                    .iter()
                    .map(|node| log_on_disk(node.log_dir_of(partition)?, partition));
                let logs = logs.collect::<Result<Vec<_>>>()?;
                let sizes = Vec::from_iter(logs.iter().map(Vec::len));
                ensure!(logs.iter().all(|log| *log == logs[0]), "{partition} has {sizes:?} bytes");
            }
            Ok(())
        })
        .await
    }

    /// Waits until, in each node's eyes, all nodes are live and every partition has its whole ISR.
    pub async fn wait_until_whole(&self) -> Result<()> {
        eventually("a whole cluster", async || self.client().check_whole(Self::SIZE).await).await
    }
}
