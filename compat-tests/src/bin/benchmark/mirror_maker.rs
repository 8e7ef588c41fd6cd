//! MirrorMaker 2, copying into a new Kafka 4.4 broker.

use anyhow::Result;
use ferry_client::Properties;
use ferry_compat_tests::{Java, Jvm, KAFKA_3_9, KAFKA_4_4, Kafka, Scratch, Usage};

use crate::backlog::{PARTITIONS, TOPIC};
use crate::brokers::BROKER_JVM;

pub const NAME: &str = "MirrorMaker 2";

/// No work but the copy.
const SETTINGS: &[(&str, &str)] = &[
    ("clusters", "old,new"),
    ("old->new.enabled", "true"),
    ("old->new.topics", TOPIC),
    ("replication.policy.class", "org.apache.kafka.connect.mirror.IdentityReplicationPolicy"),
    ("old.consumer.max.poll.records", "5000"),
    ("old.consumer.max.partition.fetch.bytes", "4194304"),
    ("old.consumer.receive.buffer.bytes", "-1"),
    ("new.producer.send.buffer.bytes", "-1"),
    ("new.producer.enable.idempotence", "true"),
    ("new.producer.max.in.flight.requests.per.connection", "5"),
    ("emit.heartbeats.enabled", "false"),
    ("emit.checkpoints.enabled", "false"),
    ("emit.offset-syncs.enabled", "false"),
    ("sync.topic.acls.enabled", "false"),
    ("sync.topic.configs.enabled", "false"),
    ("replication.factor", "1"),
    ("checkpoints.topic.replication.factor", "1"),
    ("heartbeats.topic.replication.factor", "1"),
    ("config.storage.replication.factor", "1"),
    ("offset.storage.replication.factor", "1"),
    ("status.storage.replication.factor", "1"),
];

pub struct Tuning {
    jvm: &'static str,
    settings: &'static [(&'static str, &'static str)],
}

/// Large batches, and the collector with the best throughput.
pub const FOR_THROUGHPUT: Tuning = Tuning {
    jvm: "-Xms256m -Xmx2g -XX:+UseParallelGC",
    settings: &[
        ("new.producer.compression.type", "zstd"),
        ("new.producer.batch.size", "524288"),
        ("new.producer.linger.ms", "100"),
        ("new.producer.buffer.memory", "134217728"),
        ("new.producer.max.request.size", "8388608"),
    ],
};

/// No lingering, no codec, and short pauses.
pub const FOR_LATENCY: Tuning = Tuning {
    jvm: "-Xms1g -Xmx1g -XX:+UseG1GC -XX:MaxGCPauseMillis=20",
    settings: &[("new.producer.linger.ms", "0"), ("new.producer.batch.size", "65536")],
};

pub struct MirrorMaker {
    worker: Jvm,
    pub destination: Kafka,
    _folder: Scratch,
}

impl MirrorMaker {
    /// `source` holds the client settings that lead to the source.
    pub async fn start(source: &Properties, tuning: &Tuning, tasks: usize) -> Result<Self> {
        let destination = Kafka::builder(KAFKA_4_4).jvm_options(BROKER_JVM).start().await?;
        destination.client().create_topic(TOPIC, PARTITIONS, &[]).await?;
        let (address, tasks) = (destination.bootstrap(), tasks.to_string());
        let particulars = [("new.bootstrap.servers", &*address), ("tasks.max", &*tasks)];
        let mut settings = [SETTINGS, tuning.settings, &particulars].concat();
        let way = Vec::from_iter(source.iter().map(|(key, value)| (format!("old.{key}"), value)));
        settings.extend(way.iter().map(|(key, value)| (key.as_str(), value.as_str())));
        let folder = Scratch::new()?;
        let worker = Java::new(KAFKA_3_9, "org.apache.kafka.connect.mirror.MirrorMaker")
            .args([&*folder.write_properties("mm2.properties", &settings)?, "--clusters", "new"])
            .jvm_options(tuning.jvm);
        Ok(Self { worker: worker.spawn().await?, destination, _folder: folder })
    }

    /// The worker's and the destination broker's.
    pub async fn usage(&self) -> Result<Usage> {
        Ok(self.worker.usage().await? + self.destination.broker(0)?.usage().await?)
    }
}
