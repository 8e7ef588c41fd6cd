//! `ferry-broker` and `kafka-cluster-mirrors`, run as a user runs them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ferry_wire::TopicPartition;
use ferry_wire::mirror::MirroredPartition;
use rustix::process::Signal;
use serde_json::Value;
use tokio::process::Command;

use crate::{
    Client, Java, Jvm, Output, Port, Process, Scratch, Usage, Valve, Version, binary, curl,
    eventually,
};

/// A `ferry-broker` process on ports and a data folder of its own.
#[derive(Debug)]
pub struct Ferry {
    process: Process,
    folder: Scratch,
    log_dirs: Vec<PathBuf>,
    metrics_address: Option<String>,
    port: Port,
    _other_ports: Vec<Port>,
}

impl Ferry {
    pub async fn start() -> Result<Self> {
        Self::start_with(&[]).await
    }

    pub async fn start_with(overrides: &[(&str, &str)]) -> Result<Self> {
        Self::start_with_listeners(&[], overrides).await
    }

    /// Each of `more` is a further listener, as `NAME://host:port`.
    pub async fn start_with_listeners(more: &[String], overrides: &[(&str, &str)]) -> Result<Self> {
        Self::start_advertising(more, more, overrides).await
    }

    /// A client that starts at the valve stays behind it. Others reach the node directly.
    pub async fn start_with_valve() -> Result<(Self, Valve)> {
        let (port, mut valve) = (Port::claim()?, Valve::new());
        let [bound, advertised] = [port.address(), valve.stand_before(port.address()).await?]
            .map(|it| [format!("FAR://{it}")]);
        let protocols = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,FAR:PLAINTEXT";
        let settings = [("listener.security.protocol.map", protocols)];
        let mut ferry = Self::start_advertising(&bound, &advertised, &settings).await?;
        ferry._other_ports.push(port);
        Ok((ferry, valve))
    }

    async fn start_advertising(
        bound: &[String],
        advertised: &[String],
        overrides: &[(&str, &str)],
    ) -> Result<Self> {
        let (folder, port, controller_port) = (Scratch::new()?, Port::claim()?, Port::claim()?);
        let (address, controller) = (port.address(), controller_port.address());
        let [bound, advertised] = [bound, advertised]
            .map(|more| [&[format!("PLAINTEXT://{address}")], more].concat().join(","));
        let listeners = format!("{bound},CONTROLLER://{controller}");
        let voters = format!("1@{controller}");

        let settings = [
            ("node.id", "1"),
            ("process.roles", "broker,controller"),
            ("listeners", &listeners),
            ("advertised.listeners", &advertised),
            ("controller.listener.names", "CONTROLLER"),
            ("controller.quorum.voters", &voters),
            ("group.initial.rebalance.delay.ms", "0"),
        ];
        let settings = [&settings, overrides].concat();
        let mut ferry = Self::spawn(folder, port, vec![controller_port], &settings)?;
        ferry.wait_until_it_knows(1).await?;
        Ok(ferry)
    }

    /// Does not wait. `port` is the one for clients.
    pub(crate) fn spawn(
        folder: Scratch,
        port: Port,
        other_ports: Vec<Port>,
        settings: &[(&str, &str)],
    ) -> Result<Self> {
        let data = folder.file("data");
        let settings = [&[("log.dirs", &*data)], settings].concat();
        let config = folder.write_properties("server.properties", &settings)?;
        let mut command = Command::new(binary("ferry-broker")?);
        command.args(["start", &config]).current_dir(folder.path());
        let setting = |key| settings.iter().rfind(|it| it.0 == key).map(|it| it.1);
        Ok(Self {
            process: Process::spawn(command)?,
            folder,
            log_dirs: setting("log.dirs").unwrap_or(&data).split(',').map(Into::into).collect(),
            metrics_address: setting("metrics.listener").map(Into::into),
            port,
            _other_ports: other_ports,
        })
    }

    pub fn bootstrap(&self) -> String {
        self.port.address()
    }

    pub fn client(&self) -> Client {
        Client::new(self.bootstrap())
    }

    /// The first of its `log.dirs`.
    pub fn data_dir(&self) -> PathBuf {
        self.log_dirs[0].clone()
    }

    /// The one of its `log.dirs` that holds a replica.
    pub fn log_dir_of(&self, partition: &TopicPartition) -> Result<&Path> {
        let found = self.log_dirs.iter().find(|dir| dir.join(partition.to_string()).is_dir());
        Ok(found.with_context(|| format!("{} has no folder for {partition}", self.bootstrap()))?)
    }

    /// The sum of a metric's series. It must have been started with a `metrics.listener`.
    pub async fn metric(&self, name: &str) -> Result<f64> {
        let address = self.metrics_address.as_ref().context("it has no metrics.listener")?;
        let page = curl(&format!("http://{address}/metrics"), &[]).await?;
        let series = page.lines().filter(|line| line.split([' ', '{']).next() == Some(name));
        let values = series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        values.reduce(|sum, value| sum + value).with_context(|| format!("it has no metric {name}"))
    }

    /// All that it has logged, across restarts.
    pub fn log(&self) -> String {
        self.process.stdout() + &self.process.stderr()
    }

    pub fn usage(&self) -> Result<Usage> {
        self.process.usage()
    }

    pub fn command_lines(&self) -> Result<String> {
        self.process.command_lines()
    }

    /// `kill -9`.
    pub async fn kill(&mut self) -> Result<()> {
        self.process.kill().await
    }

    /// SIGTERM, after which it must exit 0.
    pub async fn stop(&mut self) -> Result<()> {
        let code = self.process.stop().await?;
        ensure!(code == 0, "ferry-broker exited with {code} on SIGTERM");
        Ok(())
    }

    /// Starts it on the same ports and folder, after [`Self::kill`] or [`Self::stop`].
    pub async fn restart(&mut self) -> Result<()> {
        self.restart_in_background()?;
        self.wait_until_it_knows(1).await
    }

    /// For nodes that cannot serve until others have started too.
    pub fn restart_in_background(&mut self) -> Result<()> {
        self.process.restart()
    }

    /// SIGSTOP, until [`Self::resume`].
    pub async fn pause(&self) -> Result<()> {
        self.process.freeze().await
    }

    pub fn resume(&self) -> Result<()> {
        self.process.signal(Signal::CONT)
    }

    /// Runs `ferry-broker handover`, whatever its exit code.
    pub async fn handover(&self) -> Result<Output> {
        self.handover_with(&[]).await
    }

    pub async fn handover_with(&self, arguments: &[&str]) -> Result<Output> {
        let mut command = Command::new(binary("ferry-broker")?);
        command.args(["handover", "--config", &self.config_file()]).args(arguments);
        Process::run(command).await
    }

    pub fn config_file(&self) -> String {
        self.folder.file("server.properties")
    }

    /// Stops it, and starts Apache Kafka with the same config and folders. Does not wait.
    pub async fn hand_over_to(&mut self, version: Version) -> Result<Jvm> {
        if self.process.is_running()? {
            self.stop().await?;
        }
        self.handover().await?.success()?;
        Java::new(version, "kafka.Kafka")
            .args([self.folder.file("server.properties")])
            .spawn()
            .await
    }

    /// Runs `kafka-cluster-mirrors` against this broker, whatever its exit code.
    pub async fn mirrors(&self, arguments: &[&str]) -> Result<Output> {
        let mut command = Command::new(binary("kafka-cluster-mirrors")?);
        command.args(["--bootstrap-server", &self.bootstrap()]).args(arguments);
        Process::run(command).await
    }

    /// Creates a mirror of the cluster at `source`, with no topic yet.
    pub async fn create_mirror(
        &self,
        name: &str,
        source: &str,
        settings: &[(&str, &str)],
    ) -> Result<()> {
        let settings = [&[("bootstrap.servers", source)], settings].concat();
        let config = self.folder.write_properties("mirror.properties", &settings)?;
        self.mirrors(&["--create", "--mirror", name, "--mirror-config", &config])
            .await?
            .success()?;
        Ok(())
    }

    /// The rows of `kafka-cluster-mirrors --describe --json`.
    pub async fn describe_mirrors(&self) -> Result<Vec<Value>> {
        let output = self.mirrors(&["--describe", "--json"]).await?.success()?;
        serde_json::from_str(&output.stdout).with_context(|| format!("no JSON array: {output}"))
    }

    /// Waits until each partition of a mirrored topic passes, and returns the first.
    pub async fn mirrored(
        &self,
        topic: &str,
        passes: impl Fn(&MirroredPartition) -> bool,
    ) -> Result<MirroredPartition> {
        let cluster = self.client().cluster()?;
        eventually(&format!("the mirror of {topic}"), async || {
            let mirrors = cluster.describe_mirrors(None).await?;
            let mut topics = mirrors.into_iter().flat_map(|mirror| mirror.topics);
            let mut found =
                topics.find(|found| found.name == topic).context("it is not mirrored")?;
            ensure!(found.partitions.iter().all(&passes), "{:?}", found.partitions);
            Ok(found.partitions.remove(0))
        })
        .await
    }

    /// Waits until a topic of one partition is copied as far as `source` has it now.
    pub async fn caught_up(&self, source: &Client, topic: &str) -> Result<MirroredPartition> {
        let partition = TopicPartition::new(topic, 0);
        let end = eventually("the source", async || source.offsets(&partition).await).await?.end;
        self.mirrored(topic, |it| it.destination_offset >= end && it.lag() == Some(0)).await
    }

    /// Waits until all partitions of every mirror are synchronous, and so are its commits.
    pub async fn synchronous(&self) -> Result<()> {
        let cluster = self.client().cluster()?;
        eventually("the mirror to be synchronous", async || {
            for topic in cluster.describe_mirrors(None).await?.iter().flat_map(|it| &it.topics) {
                let times = topic.partitions.iter().map(|it| it.synchronous_since);
                let mut times = times.chain([topic.sync.commits_since]);
                ensure!(times.all(|since| since.if_set().is_some()), "{topic:?}");
            }
            Ok(())
        })
        .await
    }

    pub(crate) async fn wait_until_it_knows(&mut self, brokers: usize) -> Result<()> {
        let client = self.client();
        let serving = async || {
            let known = client.metadata().await?.brokers.len();
            ensure!(known >= brokers, "it lists {known} brokers");
            Ok(())
        };
        self.process.until("Ferry to serve", serving).await
    }
}
