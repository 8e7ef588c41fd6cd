//! The three ways to copy the backlog. Each starts afresh, is checked, and deletes its copy.

use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferry_client::{ClientConfig, Cluster, Isolation, OffsetSpec};
use ferry_compat_tests::{Ferry, Java, KAFKA_3_9, KAFKA_4_4, Kafka, PATIENCE, Scratch, Usage};
use ferry_wire::batch::batches;
use ferry_wire::{Offset, TopicPartition};
use tokio::task::JoinSet;

use crate::backlog::{BROKER_JVM, Backlog, PARTITIONS, TOPIC};

const BARE_FETCH_BYTES: i32 = 1 << 20;
const SHORTEST_POLL: Duration = Duration::from_millis(10);

/// The collector with the best throughput, and the heap of Kafka's start script.
const MIRROR_MAKER_JVM: &str = "-Xms256m -Xmx2g -XX:+UseParallelGC";
/// Large fetches and batches, and no work but the copy.
const MIRROR_MAKER_SETTINGS: &[(&str, &str)] = &[
    ("clusters", "old,new"),
    ("old->new.enabled", "true"),
    ("old->new.topics", TOPIC),
    ("replication.policy.class", "org.apache.kafka.connect.mirror.IdentityReplicationPolicy"),
    ("old.consumer.max.poll.records", "5000"),
    ("old.consumer.max.partition.fetch.bytes", "4194304"),
    ("old.consumer.receive.buffer.bytes", "-1"),
    ("new.producer.compression.type", "zstd"),
    ("new.producer.batch.size", "524288"),
    ("new.producer.linger.ms", "100"),
    ("new.producer.buffer.memory", "134217728"),
    ("new.producer.max.request.size", "8388608"),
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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Contestant {
    BareFetch,
    Ferry,
    MirrorMaker,
}

/// What one copy cost, leaving out the source's share.
pub struct Run {
    pub time: Duration,
    pub cpu: Duration,
    pub peak_memory: Option<u64>,
}

impl Contestant {
    pub const ALL: [Self; 3] = [Self::BareFetch, Self::Ferry, Self::MirrorMaker];

    pub fn name(self) -> &'static str {
        match self {
            Self::BareFetch => "Bare fetch to files",
            Self::Ferry => "Ferry",
            Self::MirrorMaker => "MirrorMaker 2 into Kafka 4.4",
        }
    }

    pub async fn copy(self, backlog: &Backlog) -> Result<Run> {
        match self {
            Self::BareFetch => bare_fetch(backlog).await,
            Self::Ferry => ferry(backlog).await,
            Self::MirrorMaker => mirror_maker(backlog).await,
        }
    }
}

/// The floor: no checksum, no index, no broker.
async fn bare_fetch(backlog: &Backlog) -> Result<Run> {
    let folder = Scratch::new()?;
    let (before, start) = (Usage::of_process(std::process::id())?, Instant::now());
    let mut fetches = JoinSet::new();
    for partition in &backlog.partitions {
        let source = Cluster::new(ClientConfig::new(&backlog.kafka.bootstrap())?);
        let file = File::create(folder.file(&partition.name.to_string()))?;
        fetches.spawn(fetch_to_file(source, partition.name.clone(), partition.end, file));
    }
    fetches.join_all().await.into_iter().collect::<Result<()>>()?;
    let (time, usage) = (start.elapsed(), Usage::of_process(std::process::id())?);

    for partition in &backlog.partitions {
        partition.check_same_bytes(&fs::read(folder.file(&partition.name.to_string()))?)?;
    }
    // This process's peak comes from the checks.
    Ok(Run { time, cpu: usage.since(before).cpu, peak_memory: None })
}

async fn fetch_to_file(
    source: Cluster,
    partition: TopicPartition,
    end: Offset,
    mut file: File,
) -> Result<()> {
    let mut next = Offset(0);
    while next < end {
        let fetch = source.fetch(&partition, next, BARE_FETCH_BYTES, Isolation::ReadUncommitted);
        let records = fetch.await?.records;
        let mut whole = 0;
        for batch in batches(&records).map_while(Result::ok) {
            (whole, next) = (whole + batch.size(), batch.next_offset());
        }
        ensure!(whole > 0, "{partition} gave nothing at offset {next}");
        file.write_all(&records[..whole])?;
    }
    Ok(())
}

/// Default settings. The clock runs from the command that starts the mirror.
async fn ferry(backlog: &Backlog) -> Result<Run> {
    let ferry = Ferry::start().await?;
    ferry.create_mirror("benchmark", &backlog.kafka.bootstrap(), &[]).await?;
    let (before, start) = (ferry.usage()?, Instant::now());
    ferry.mirrors(&["--start", "--mirror", "benchmark", "--topics", TOPIC]).await?.success()?;
    wait_for_records(&ferry.bootstrap(), backlog, backlog.records()).await?;
    let (time, usage) = (start.elapsed(), ferry.usage()?.since(before));

    for partition in &backlog.partitions {
        partition.check_same_bytes(ferry.client().raw_log(&partition.name).await?.bytes())?;
    }
    Ok(Run { time, cpu: usage.cpu, peak_memory: Some(usage.peak_memory) })
}

/// The clock runs from the first record's arrival, so that its slow start does not count.
async fn mirror_maker(backlog: &Backlog) -> Result<Run> {
    let kafka = Kafka::builder(KAFKA_4_4).jvm_options(BROKER_JVM).start().await?;
    kafka.client().create_topic(TOPIC, PARTITIONS, &[]).await?;
    let (source, destination) = (backlog.kafka.bootstrap(), kafka.bootstrap());
    let tasks = std::thread::available_parallelism()?.to_string();
    let particulars = [
        ("old.bootstrap.servers", &*source),
        ("new.bootstrap.servers", &*destination),
        ("tasks.max", &*tasks),
    ];
    let folder = Scratch::new()?;
    let settings = [MIRROR_MAKER_SETTINGS, &particulars].concat();
    let copier = Java::new(KAFKA_3_9, "org.apache.kafka.connect.mirror.MirrorMaker")
        .args([&*folder.write_properties("mm2.properties", &settings)?, "--clusters", "new"])
        .jvm_options(MIRROR_MAKER_JVM)
        .spawn()
        .await?;
    let usage = async || anyhow::Ok(copier.usage().await? + kafka.broker(0)?.usage().await?);

    wait_for_records(&destination, backlog, 1).await?;
    let (start, before) = (Instant::now(), usage().await?);
    wait_for_records(&destination, backlog, backlog.records()).await?;
    let (time, usage) = (start.elapsed(), usage().await?.since(before));

    for partition in &backlog.partitions {
        partition.check_same_records(kafka.client().raw_log(&partition.name).await?.bytes())?;
    }
    Ok(Run { time, cpu: usage.cpu, peak_memory: Some(usage.peak_memory) })
}

/// Returns once consumers of `destination` could read `wanted` records.
async fn wait_for_records(destination: &str, backlog: &Backlog, wanted: i64) -> Result<()> {
    let mut config = ClientConfig::new(destination)?;
    (config.retry_backoff, config.max_retry_backoff) = (SHORTEST_POLL, SHORTEST_POLL);
    let cluster = Cluster::new(config);
    let partitions: Vec<_> = backlog.partitions.iter().map(|p| p.name.clone()).collect();
    let start = Instant::now();
    let (mut copied, mut advanced) = (0, start);
    loop {
        let ends = cluster.list_offsets(&partitions, OffsetSpec::Latest).await.all()?;
        let now: i64 = ends.values().map(|end| end.0).sum();
        if now >= wanted {
            return Ok(());
        }
        if now > copied {
            (copied, advanced) = (now, Instant::now());
        }
        ensure!(advanced.elapsed() < PATIENCE, "the copy stalled at {copied} of {wanted} records");
        // Often enough for an error of 1 %, and seldom enough to cost the copy nothing.
        tokio::time::sleep(SHORTEST_POLL.max(start.elapsed() / 100)).await;
    }
}
