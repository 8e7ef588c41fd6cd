//! A real Apache Kafka cluster: on ZooKeeper before 4.0, on KRaft from then on.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::{Client, Java, Jvm, KAFKA_2_1, Port, Scratch, Valve, Version};

/// Makes a cluster that starts quickly, is small, and outlasts the stalls of a busy machine.
const COMMON_SETTINGS: &[(&str, &str)] = &[
    ("listener.security.protocol.map", "PLAINTEXT:PLAINTEXT,VALVE:PLAINTEXT,CONTROLLER:PLAINTEXT"),
    ("inter.broker.listener.name", "PLAINTEXT"),
    ("offsets.topic.replication.factor", "1"),
    ("offsets.topic.num.partitions", "4"),
    ("transaction.state.log.replication.factor", "1"),
    ("transaction.state.log.min.isr", "1"),
    ("transaction.state.log.num.partitions", "4"),
    ("group.initial.rebalance.delay.ms", "0"),
    ("auto.leader.rebalance.enable", "false"),
    ("log.cleaner.dedupe.buffer.size", "8388608"),
    ("log.cleaner.backoff.ms", "200"),
    ("replica.lag.time.max.ms", "120000"),
];
const ZOOKEEPER_SETTINGS: &[(&str, &str)] =
    &[("zookeeper.session.timeout.ms", "120000"), ("zookeeper.connection.timeout.ms", "300000")];
const KRAFT_SETTINGS: &[(&str, &str)] = &[
    ("controller.listener.names", "CONTROLLER"),
    ("broker.session.timeout.ms", "60000"),
    ("initial.broker.registration.timeout.ms", "300000"),
    ("share.coordinator.state.topic.replication.factor", "1"),
    ("share.coordinator.state.topic.min.isr", "1"),
];

/// What kind of cluster to start.
#[derive(Debug, Clone)]
pub struct KafkaBuilder {
    version: Version,
    brokers: usize,
    has_racks: bool,
    controllers: usize,
    overrides: Vec<(String, String)>,
    jvm_options: Option<String>,
    more_listeners: String,
    zookeeper_settings: Vec<(String, String)>,
    zookeeper_jvm_options: Option<String>,
}

impl KafkaBuilder {
    /// Their ids count from 0. The default is one.
    pub fn brokers(mut self, count: usize) -> Self {
        self.brokers = count;
        self
    }

    /// On KRaft, how many of the brokers are controllers too. The default is one.
    pub fn controllers(mut self, count: usize) -> Self {
        self.controllers = count;
        self
    }

    /// Puts broker N in the rack `rN`.
    pub fn in_racks(self) -> Self {
        Self { has_racks: true, ..self }
    }

    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.overrides.push((key.into(), value.into()));
        self
    }

    pub fn set_all(self, settings: &[(&str, &str)]) -> Self {
        settings.iter().fold(self, |builder, (key, value)| builder.set(key, value))
    }

    /// For a cluster of one broker. The test maps the name to a protocol.
    pub fn listener(mut self, name: &str, address: &str) -> Self {
        self.more_listeners += &format!(",{name}://{address}");
        self
    }

    /// Adds settings to ZooKeeper's own config file, and gives it [`Java::jvm_options`].
    pub fn zookeeper(mut self, settings: &[(&str, &str)], jvm_options: &str) -> Self {
        self.zookeeper_jvm_options = Some(jvm_options.into());
        self.zookeeper_settings
            .extend(settings.iter().map(|&(key, value)| (key.into(), value.into())));
        self
    }

    /// See [`Java::jvm_options`].
    pub fn jvm_options(mut self, options: &str) -> Self {
        self.jvm_options = Some(options.into());
        self
    }

    /// Returns once every broker serves.
    pub async fn start(self) -> Result<Kafka> {
        let mut kafka = Kafka {
            brokers: Vec::new(),
            zookeeper: None,
            valve: Valve::new(),
            folder: Scratch::new()?,
            metadata_ports: (0..self.controllers).map(|_| Port::claim()).collect::<Result<_>>()?,
        };
        if !self.is_kraft() {
            kafka.zookeeper = Some(self.start_zookeeper(&kafka).await?);
        }
        let cluster_id = ferry_wire::format_uuid(ferry_wire::random_uuid());
        for id in 0..self.brokers {
            let broker = self.start_broker(id, &cluster_id, &mut kafka).await?;
            kafka.brokers.push(broker);
        }
        kafka.wait_until_serving().await?;
        Ok(kafka)
    }

    fn is_kraft(&self) -> bool {
        self.version >= Version(4, 0, 0)
    }

    async fn start_zookeeper(&self, kafka: &Kafka) -> Result<Jvm> {
        let data = kafka.folder.file("zookeeper");
        let port = kafka.metadata_ports[0].number().to_string();
        let mut settings = vec![
            ("dataDir", &*data),
            ("clientPortAddress", "127.0.0.1"),
            ("clientPort", &port),
            ("maxSessionTimeout", "120000"),
            ("forceSync", "no"),
            ("preAllocSize", "1024"),
            ("admin.enableServer", "false"),
        ];
        settings.extend(self.zookeeper_settings.iter().map(|(key, value)| (&**key, &**value)));
        let config = kafka.folder.write_properties("zookeeper.properties", &settings)?;
        let main = "org.apache.zookeeper.server.ZooKeeperServerMain";
        self.server(main, config, self.zookeeper_jvm_options.as_deref()).spawn().await
    }

    fn server(&self, main: &str, config: String, jvm_options: Option<&str>) -> Java {
        let java = Java::new(self.version, main).args([config]);
        match jvm_options {
            Some(options) => java.jvm_options(options),
            None => java,
        }
    }

    async fn start_broker(&self, id: usize, cluster_id: &str, kafka: &mut Kafka) -> Result<Broker> {
        let (port, valve_port) = (Port::claim()?, Port::claim()?);
        let (direct, metadata) = (port.address(), kafka.metadata_ports[0].address());
        let valve = kafka.valve.stand_before(valve_port.address()).await?;
        let mut listeners = format!("PLAINTEXT://{direct},VALVE://{}", valve_port.address());
        listeners += &self.more_listeners;
        let advertised = format!("PLAINTEXT://{direct},VALVE://{valve}{}", self.more_listeners);
        let voters = kafka.metadata_ports.iter().enumerate();
        let voters = Vec::from_iter(voters.map(|(id, port)| format!("{id}@{}", port.address())));
        let (id_text, voters) = (id.to_string(), voters.join(","));
        let data = kafka.data_dir(id).display().to_string();

        let mut settings = COMMON_SETTINGS.to_vec();
        if self.is_kraft() {
            let roles = if id < self.controllers { "broker,controller" } else { "broker" };
            if let Some(port) = kafka.metadata_ports.get(id) {
                listeners += &format!(",CONTROLLER://{}", port.address());
            }
            settings.extend(KRAFT_SETTINGS);
            settings.extend([("node.id", &*id_text), ("process.roles", roles)]);
            settings.push(("controller.quorum.voters", &voters));
        } else {
            settings.extend(ZOOKEEPER_SETTINGS);
            settings.extend([("broker.id", &*id_text), ("zookeeper.connect", &metadata)]);
        }
        settings.extend([("listeners", &*listeners), ("advertised.listeners", &advertised)]);
        settings.push(("log.dirs", &data));
        let rack = format!("r{id}");
        settings.extend(self.has_racks.then_some(("broker.rack", &*rack)));
        settings.extend(self.overrides.iter().map(|(key, value)| (&**key, &**value)));
        let config = kafka.folder.write_properties(&format!("{id}.properties"), &settings)?;

        if self.is_kraft() {
            let format = ["format", "--config", &config, "--cluster-id", cluster_id];
            Java::new(self.version, "kafka.tools.StorageTool")
                .args(format)
                .run()
                .await?
                .success()?;
        }
        let jvm = self.server("kafka.Kafka", config, self.jvm_options.as_deref()).spawn().await?;
        Ok(Broker { jvm, port, _valve_port: valve_port })
    }
}

#[derive(Debug)]
struct Broker {
    jvm: Jvm,
    port: Port,
    _valve_port: Port,
}

/// A running cluster. Dropping it removes its containers and its data.
#[derive(Debug)]
pub struct Kafka {
    brokers: Vec<Broker>,
    zookeeper: Option<Jvm>,
    valve: Valve,
    folder: Scratch,
    /// ZooKeeper's, or the KRaft controllers'.
    metadata_ports: Vec<Port>,
}

impl Kafka {
    /// One broker.
    pub async fn start(version: Version) -> Result<Self> {
        Self::builder(version).start().await
    }

    pub fn builder(version: Version) -> KafkaBuilder {
        KafkaBuilder {
            version,
            brokers: 1,
            has_racks: false,
            controllers: 1,
            overrides: Vec::new(),
            jvm_options: None,
            more_listeners: String::new(),
            zookeeper_settings: Vec::new(),
            zookeeper_jvm_options: None,
        }
    }

    pub fn bootstrap(&self) -> String {
        self.brokers.iter().map(|broker| broker.port.address()).collect::<Vec<_>>().join(",")
    }

    pub fn client(&self) -> Client {
        Client::new(self.bootstrap())
    }

    /// ZooKeeper's, or the first controller's.
    pub fn metadata_address(&self) -> String {
        self.metadata_ports[0].address()
    }

    /// Adds configs to one of the `users` or `clients` through ZooKeeper, as Kafka 2.1 needs.
    pub async fn configure(&self, kind: &str, name: &str, configs: &str) -> Result<()> {
        let tool = Java::new(KAFKA_2_1, "kafka.admin.ConfigCommand")
            .args(["--zookeeper", &self.metadata_address(), "--alter", "--add-config", configs])
            .args(["--entity-type", kind, "--entity-name", name]);
        tool.run().await?.success().map(drop)
    }

    /// A second way in, which a test can throttle.
    pub fn valve(&self) -> &Valve {
        &self.valve
    }

    pub fn data_dir(&self, broker: usize) -> PathBuf {
        self.folder.path().join(format!("data-{broker}"))
    }

    /// A broker's process, to stop, kill or measure.
    pub fn broker(&self, id: usize) -> Result<&Jvm> {
        Ok(&self.brokers.get(id).with_context(|| format!("there is no broker {id}"))?.jvm)
    }

    /// Shuts a broker down cleanly and starts it again.
    pub async fn bounce(&self, id: usize) -> Result<()> {
        let broker = self.broker(id)?;
        broker.stop().await?;
        broker.restart().await?;
        self.wait_until_serving().await
    }

    /// `kill -9` for every broker.
    pub async fn kill(&self) -> Result<()> {
        for broker in &self.brokers {
            broker.jvm.kill().await?;
        }
        Ok(())
    }

    /// Stops each broker, and starts another release on the same ports and folders.
    pub async fn upgrade(&mut self, version: Version) -> Result<()> {
        for (id, broker) in self.brokers.iter_mut().enumerate() {
            broker.jvm.stop().await?;
            let config = self.folder.file(&format!("{id}.properties"));
            broker.jvm = Java::new(version, "kafka.Kafka").args([config]).spawn().await?;
        }
        self.wait_until_serving().await
    }

    /// Puts a new, empty ZooKeeper cluster at the same addresses.
    pub async fn start_afresh(&self) -> Result<()> {
        let zookeeper = self.zookeeper.as_ref().context("the cluster has no ZooKeeper")?;
        self.kill().await?;
        zookeeper.kill().await?;
        std::fs::remove_dir_all(self.folder.file("zookeeper"))?;
        zookeeper.restart().await?;
        for (id, broker) in self.brokers.iter().enumerate() {
            std::fs::remove_dir_all(self.data_dir(id))?;
            broker.jvm.restart().await?;
        }
        self.wait_until_serving().await
    }

    pub async fn wait_until_serving(&self) -> Result<()> {
        for broker in &self.brokers {
            let client = Client::new(broker.port.address());
            let serving = async || {
                let metadata = client.metadata().await?;
                let known = metadata.brokers.len();
                ensure!(known == self.brokers.len(), "it knows {known} brokers");
                let mut partitions = metadata.topics.iter().flat_map(|topic| &topic.partitions);
                ensure!(partitions.all(|p| p.leader_id.0 >= 0), "a partition has no leader");
                Ok(())
            };
            broker.jvm.until("Kafka to serve", serving).await?;
        }
        Ok(())
    }
}
