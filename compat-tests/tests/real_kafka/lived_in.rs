//! A Kafka 2.1 cluster with the marks of long use. Each mark is checked to be really there.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{
    Client, Isolation, Java, KAFKA_2_1, KAFKA_4_4, Kafka, Record, Version, eventually, files_ending,
};
use ferry_wire::batch::{Compression, Control, batches};
use ferry_wire::{Offset, TopicPartition};
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::StdRng;

/// Every codec, from Java and from librdkafka, whose framing of snappy and lz4 differs.
pub const EVENTS: &str = "events";
/// Compacted, with gaps and a tombstone.
pub const PROFILES: &str = "profiles";
/// Partition 0 starts in the middle of a batch. Partition 1 has lost all its records.
pub const TRIMMED: &str = "trimmed";
pub const EMPTY: &str = "empty";
/// Committed and aborted transactions, interleaved.
pub const PAYMENTS: &str = "payments";
/// Stamped with the broker's time, which a copy must keep. Written to during the copy.
pub const LIVE: &str = "live";
/// Several segments a partition, on both brokers.
pub const BULK: &str = "bulk";

pub const TOPICS: &[&str] = &[BULK, EMPTY, EVENTS, LIVE, PAYMENTS, PROFILES, TRIMMED];
/// What the consumer groups subscribe to.
pub const CONSUMED: &[&str] = &[EMPTY, EVENTS, LIVE, PAYMENTS, PROFILES, TRIMMED];

/// Overrides that a copy must have too.
pub const OVERRIDES: &[(&str, &str, &str)] = &[
    (BULK, "segment.bytes", "1048576"),
    (EVENTS, "max.message.bytes", "2000000"),
    (EVENTS, "retention.ms", "864000000"),
    (LIVE, "message.timestamp.type", "LogAppendTime"),
    (PROFILES, "cleanup.policy", "compact"),
    (PROFILES, "min.cleanable.dirty.ratio", "0.0"),
];
/// Overrides that Kafka 4 would refuse.
const OBSOLETE_OVERRIDES: &[(&str, &str, &str)] =
    &[(EVENTS, "message.format.version", "2.1"), (PROFILES, "segment.bytes", "4096")];
/// The brokers' default, which is not Ferry's.
pub const RETENTION_MS: &str = "2592000000";

/// A prime, so that the groups stop inside batches.
const READ_BEFORE_MOVING: usize = 37;

/// A consumer group, by the client that it runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Java(Version),
    Librdkafka,
}

impl Group {
    pub const ALL: [Self; 3] = [Self::Java(KAFKA_2_1), Self::Java(KAFKA_4_4), Self::Librdkafka];

    pub fn id(self) -> String {
        match self {
            Self::Java(version) => format!("java-{version}"),
            Self::Librdkafka => "librdkafka".into(),
        }
    }

    /// Reads on from the committed offsets. A missing or impossible one is an error.
    pub async fn resume(self, client: &Client) -> Result<Vec<String>> {
        let never = if self == Self::Librdkafka { "error" } else { "none" };
        self.read(client, never, 1_000_000).await
    }

    /// Gives a [`line`] for each record.
    async fn read(self, client: &Client, reset: &str, limit: usize) -> Result<Vec<String>> {
        let Self::Java(version) = self else {
            let records = client.read_as_group(&self.id(), CONSUMED, reset, limit).await?;
            return Ok(records.iter().map(line).collect());
        };
        let java = Java::new(version, "ReadGroup.java")
            .args([client.bootstrap(), &self.id(), reset, &limit.to_string()])
            .args(CONSUMED);
        Ok(java.run().await?.success()?.stdout.lines().map(String::from).collect())
    }
}

/// A record as `ReadGroup.java` prints it.
pub fn line(record: &Record) -> String {
    let value = record.value.as_deref().unwrap_or("null");
    format!("{} {} {value}", record.partition, record.offset)
}

pub struct LivedIn {
    pub kafka: Kafka,
    /// What each group consumed before it stopped.
    pub consumed: BTreeMap<Group, Vec<String>>,
}

impl LivedIn {
    pub async fn start() -> Result<Self> {
        let kafka = Kafka::builder(KAFKA_2_1)
            .brokers(2)
            .set("log.retention.ms", RETENTION_MS)
            .start()
            .await?;
        let client = kafka.client();
        create_topics(&client).await?;

        let java = Java::new(KAFKA_2_1, "WriteEveryCodec.java");
        java.args([client.bootstrap(), EVENTS, "20"]).run().await?.success()?;
        // The partitions of a broker that leaves and returns get a new leader epoch, provided
        // that the controller stays to see it.
        let controller = usize::try_from(client.metadata().await?.controller_id.0)?;
        kafka.bounce(1 - controller).await?;
        write_every_codec(&client).await?;
        check_codecs_and_epochs_on_disk(&kafka)?;

        write_and_compact(&client).await?;
        write_and_trim(&client).await?;
        write_transactions(&client).await?;
        write_bulk(&client).await?;

        let mut consumed = BTreeMap::new();
        for group in Group::ALL {
            consumed.insert(group, group.read(&client, "earliest", READ_BEFORE_MOVING).await?);
        }
        Ok(Self { kafka, consumed })
    }
}

async fn create_topics(client: &Client) -> Result<()> {
    for &topic in TOPICS {
        let configs: Vec<_> = (OVERRIDES.iter().chain(OBSOLETE_OVERRIDES))
            .filter_map(|&(owner, key, value)| (owner == topic).then_some((key, value)))
            .collect();
        let replicas = if topic == BULK { 2 } else { 1 };
        client.create_replicated_topic(topic, 2, replicas, &configs).await?;
    }
    Ok(())
}

async fn write_every_codec(client: &Client) -> Result<()> {
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        let writer = client.writer(&[("compression.type", codec)])?;
        for partition in client.partitions(&[EVENTS, LIVE]).await? {
            // librdkafka compresses only what shrinks.
            let padding = "x".repeat(200);
            writer.write(&partition, (0..20).map(|n| format!("c-{codec}-{n}-{padding}"))).await?;
        }
    }
    Ok(())
}

fn check_codecs_and_epochs_on_disk(kafka: &Kafka) -> Result<()> {
    let (mut codecs, mut epochs) = (HashSet::new(), HashSet::new());
    for broker in 0..2 {
        let folders =
            (0..2).map(|number| kafka.data_dir(broker).join(format!("{EVENTS}-{number}")));
        for folder in folders.filter(|folder| folder.exists()) {
            for segment in files_ending(&folder, ".log")? {
                for batch in batches(&std::fs::read(segment)?) {
                    let batch = batch?;
                    let from_java = batch.producer_id().known().is_some();
                    codecs.insert((batch.compression(), from_java));
                    epochs.insert(batch.leader_epoch());
                }
            }
        }
    }
    ensure!(codecs.len() == 2 * Compression::ALL.len(), "the source has only {codecs:?}");
    ensure!(epochs.len() > 1, "the source has only the leader epochs {epochs:?}");
    Ok(())
}

async fn write_and_compact(client: &Client) -> Result<()> {
    let writer = client.writer(&[("linger.ms", "50")])?;
    for partition in client.partitions(&[PROFILES]).await? {
        let entry = |key: String, value| (Some(key), value);
        // Later rounds overwrite all of the second, and parts of the others.
        for (round, step) in [1, 4, 2, 3, 5].into_iter().enumerate() {
            let keys = (0..60).step_by(step);
            let records = keys.map(|key| entry(format!("user-{key}"), Some(format!("v{round}"))));
            writer.write_keyed(&partition, records.collect()).await?;
        }
        writer.write_keyed(&partition, vec![entry("user-7".into(), None)]).await?;
        // This fills a segment of its own, which lets the cleaner at all the others.
        writer.write_keyed(&partition, vec![entry("last".into(), Some("x".repeat(4000)))]).await?;
    }
    let records = eventually("compaction", async || {
        let records = client.read(&[PROFILES], Isolation::ReadUncommitted).await?;
        let keys: HashSet<_> = records.iter().map(|r| (&r.partition, &r.key)).collect();
        ensure!(keys.len() == records.len(), "{} keys in {} records", keys.len(), records.len());
        Ok(records)
    })
    .await?;
    ensure!(records.iter().any(|record| record.value.is_none()), "the tombstone is gone");

    let log = client.raw_log(&TopicPartition::new(PROFILES, 0)).await?;
    let kept: Vec<_> = log.batches().collect();
    let gap_inside = kept.iter().any(|batch| batch.record_count() <= batch.last_offset_delta());
    let gap_between = kept.windows(2).any(|pair| pair[0].next_offset() < pair[1].base_offset());
    ensure!(gap_inside && gap_between, "gaps: {gap_inside} inside, {gap_between} between batches");
    Ok(())
}

async fn write_and_trim(client: &Client) -> Result<()> {
    // A batch leaves when it is full, and never sooner.
    let writer = client.writer(&[("batch.num.messages", "50"), ("linger.ms", "200000")])?;
    let [partly, wholly] = [0, 1].map(|number| TopicPartition::new(TRIMMED, number));
    for (partition, start) in [(&partly, 75), (&wholly, 200)] {
        writer.write(partition, (0..200).map(|n| format!("trimmed-{n}"))).await?;
        client.delete_records(partition, Offset(start)).await?;
    }
    let log = client.raw_log(&partly).await?;
    let first = log.batches().next().context("nothing is left")?.base_offset();
    ensure!((first, log.offsets.start) == (Offset(50), Offset(75)), "{first}, {:?}", log.offsets);
    ensure!(client.offsets(&wholly).await? == (Offset(200)..Offset(200)));
    Ok(())
}

async fn write_transactions(client: &Client) -> Result<()> {
    let partitions = client.partitions(&[PAYMENTS]).await?;
    let producers = [client.transactor("till-1").await?, client.transactor("till-2").await?];
    for round in 0..4 {
        let (commits, aborts) = (&producers[round % 2], &producers[1 - round % 2]);
        commits.begin()?;
        aborts.begin()?;
        for partition in partitions.iter().cycle().take(4) {
            commits.write(partition, (0..8).map(|n| format!("committed-{round}-{n}"))).await?;
            aborts.write(partition, (0..8).map(|n| format!("aborted-{round}-{n}"))).await?;
        }
        commits.commit().await?;
        aborts.abort().await?;
    }
    // A coordinator answers first, and writes the markers afterwards.
    for partition in &partitions {
        eventually("transaction markers", async || {
            let log = client.raw_log(partition).await?;
            let count = |kind| log.batches().filter(|batch| batch.control() == Some(kind)).count();
            ensure!((count(Control::Commit), count(Control::Abort)) == (4, 4));
            Ok(())
        })
        .await?;
    }
    let committed = client.read(&[PAYMENTS], Isolation::ReadCommitted).await?.len();
    let written = client.read(&[PAYMENTS], Isolation::ReadUncommitted).await?.len();
    ensure!((committed, written) == (128, 256), "{committed} of {written} records are committed");
    Ok(())
}

async fn write_bulk(client: &Client) -> Result<()> {
    let writer = client.writer(&[("batch.size", "16384"), ("enable.idempotence", "true")])?;
    let mut random = StdRng::seed_from_u64(1);
    for partition in client.partitions(&[BULK]).await? {
        let values = (0..5_000).map(|_| Alphanumeric.sample_string(&mut random, 1_000));
        writer.write(&partition, values).await?;
    }
    Ok(())
}
