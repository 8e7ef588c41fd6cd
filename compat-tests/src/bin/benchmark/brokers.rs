//! A cluster of Ferry or of Kafka 4.4, set up alike.

use anyhow::Result;
use ferry_compat_tests::{Client, Ferry, FerryCluster, KAFKA_4_4, Kafka, Usage};

use crate::Options;

/// As Kafka's own start script has them.
pub const BROKER_JVM: &str = "-Xms1g -Xmx1g -XX:+UseG1GC -XX:MaxGCPauseMillis=20";
pub const KAFKA: &str = "Kafka 4.4";

/// Apache Kafka's defaults, where the tests have others.
const TIMEOUTS: [(&str, &str); 4] = [
    ("broker.heartbeat.interval.ms", "2000"),
    ("broker.session.timeout.ms", "9000"),
    ("replica.lag.time.max.ms", "30000"),
    ("log.cleaner.backoff.ms", "15000"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Nodes {
    One = 1,
    Three = 3,
}

impl Nodes {
    pub fn name(self) -> &'static str {
        match self {
            Self::One => "one node",
            Self::Three => "three nodes",
        }
    }

    fn settings(self) -> Vec<(&'static str, &'static str)> {
        let min_isr = if self == Self::One { "1" } else { "2" };
        [&TIMEOUTS[..], &[("min.insync.replicas", min_isr)]].concat()
    }
}

pub enum Brokers {
    Ferry(Vec<Ferry>),
    Kafka(Box<Kafka>, Nodes),
}

impl Brokers {
    pub async fn ferry(nodes: Nodes, more: &[(&'static str, &'static str)]) -> Result<Self> {
        let settings = [&nodes.settings(), more].concat();
        Ok(Self::Ferry(match nodes {
            Nodes::One => vec![Ferry::start_with(&settings).await?],
            Nodes::Three => {
                let builder = FerryCluster::builder();
                settings
                    .iter()
                    .fold(builder, |it, (key, value)| it.set(key, value))
                    .start()
                    .await?
                    .nodes
            }
        }))
    }

    async fn kafka(nodes: Nodes) -> Result<Self> {
        let kafka = Kafka::builder(KAFKA_4_4).brokers(nodes as usize).controllers(nodes as usize);
        let kafka = nodes.settings().iter().fold(kafka, |it, (key, value)| it.set(key, value));
        Ok(Self::Kafka(Box::new(kafka.jvm_options(BROKER_JVM).start().await?), nodes))
    }

    /// Measures Ferry and then, unless Ferry runs alone, Kafka.
    pub async fn compare<T>(
        nodes: Nodes,
        options: &Options,
        measure: impl AsyncFn(Self) -> Result<T>,
    ) -> Result<Option<(T, T)>> {
        let ours = measure(Self::ferry(nodes, &[]).await?).await?;
        if options.alone {
            Ok(None)
        } else {
            Ok(Some((ours, measure(Self::kafka(nodes).await?).await?)))
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Ferry(_) => "Ferry",
            Self::Kafka(..) => KAFKA,
        }
    }

    pub fn client(&self) -> Client {
        match self {
            Self::Ferry(nodes) => {
                Client::new(Vec::from_iter(nodes.iter().map(Ferry::bootstrap)).join(","))
            }
            Self::Kafka(kafka, _) => kafka.client(),
        }
    }

    /// Of all nodes together.
    pub async fn usage(&self) -> Result<Usage> {
        let mut sum = Usage::default();
        match self {
            Self::Ferry(nodes) => {
                for node in nodes {
                    sum = sum + node.usage()?;
                }
            }
            Self::Kafka(kafka, nodes) => {
                for node in 0..*nodes as usize {
                    sum = sum + kafka.broker(node)?.usage().await?;
                }
            }
        }
        Ok(sum)
    }

    pub async fn end(&mut self, node: usize, kill: bool) -> Result<()> {
        match self {
            Self::Ferry(nodes) if kill => nodes[node].kill().await,
            Self::Ferry(nodes) => nodes[node].stop().await,
            Self::Kafka(kafka, _) if kill => kafka.broker(node)?.kill().await,
            Self::Kafka(kafka, _) => kafka.broker(node)?.stop().await,
        }
    }

    /// Returns as soon as the process exists.
    pub async fn restart(&mut self, node: usize) -> Result<()> {
        match self {
            Self::Ferry(nodes) => nodes[node].restart_in_background(),
            Self::Kafka(kafka, _) => kafka.broker(node)?.restart().await,
        }
    }
}
