//! The source cluster with its backlog, and the checks that a copy of it is complete.

use std::fs;

use anyhow::{Result, ensure};
use ferry_compat_tests::{KAFKA_2_1, Kafka, Writer, files_ending};
use ferry_wire::batch::{Compression, DECOMPRESSION_CEILING, batches};
use ferry_wire::{Offset, TopicPartition};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::task::JoinSet;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

pub const TOPIC: &str = "events";
pub const PARTITIONS: i32 = 12;
/// As Kafka's own start script has them.
pub const BROKER_JVM: &str = "-Xms1g -Xmx1g -XX:+UseG1GC -XX:MaxGCPauseMillis=20";
const RECORDS_PER_WRITE: usize = 2_000;

pub struct Backlog {
    pub kafka: Kafka,
    pub partitions: Vec<Partition>,
}

pub struct Partition {
    pub name: TopicPartition,
    pub end: Offset,
    size: usize,
    bytes_hash: u128,
    records_hash: u128,
}

impl Backlog {
    /// Writes until the source holds at least `bytes`.
    pub async fn write(bytes: u64) -> Result<Self> {
        let kafka = Kafka::builder(KAFKA_2_1).jvm_options(BROKER_JVM).start().await?;
        let client = kafka.client();
        client.create_topic(TOPIC, PARTITIONS, &[]).await?;
        let names = client.partitions(&[TOPIC]).await?;
        let writer = client.writer(&[
            ("compression.type", "zstd"),
            ("batch.size", "65536"),
            ("linger.ms", "50"),
            ("enable.idempotence", "true"),
        ])?;
        let mut writes = JoinSet::new();
        for name in &names {
            let folder = kafka.data_dir(0).join(name.to_string());
            let share = bytes.div_ceil(u64::try_from(PARTITIONS)?);
            writes.spawn(fill(writer.clone(), name.clone(), folder, share));
        }
        writes.join_all().await.into_iter().collect::<Result<()>>()?;

        let mut partitions = Vec::new();
        for name in names {
            let log = client.raw_log(&name).await?;
            partitions.push(Partition {
                name,
                end: log.offsets.end,
                size: log.bytes().len(),
                bytes_hash: xxh3_128(log.bytes()),
                records_hash: hash_records(log.bytes())?,
            });
        }
        Ok(Self { kafka, partitions })
    }

    pub fn bytes(&self) -> usize {
        self.partitions.iter().map(|partition| partition.size).sum()
    }

    pub fn records(&self) -> i64 {
        self.partitions.iter().map(|partition| partition.end.0).sum()
    }
}

impl Partition {
    pub fn check_same_bytes(&self, copy: &[u8]) -> Result<()> {
        ensure!(xxh3_128(copy) == self.bytes_hash, "the copy of {} has other bytes", self.name);
        Ok(())
    }

    /// For a copier that makes batches of its own.
    pub fn check_same_records(&self, copy: &[u8]) -> Result<()> {
        let same = hash_records(copy)? == self.records_hash;
        ensure!(same, "the copy of {} has other records", self.name);
        Ok(())
    }
}

/// Also makes sure that the log is compressed as the benchmark says.
fn hash_records(log: &[u8]) -> Result<u128> {
    let mut hash = Xxh3::new();
    for batch in batches(log) {
        let batch = batch?;
        ensure!(batch.compression() == Compression::Zstd, "a batch is not in zstd");
        for record in batch.records(DECOMPRESSION_CEILING)?.iter() {
            let record = record?;
            hash.update(&record.offset.0.to_be_bytes());
            hash.update(record.value.unwrap_or_default());
        }
    }
    Ok(hash.digest128())
}

async fn fill(
    writer: Writer,
    partition: TopicPartition,
    folder: std::path::PathBuf,
    bytes: u64,
) -> Result<()> {
    let mut random = SmallRng::seed_from_u64(u64::try_from(partition.partition)?);
    let mut written = 0;
    while written < bytes {
        let events: Vec<_> = (0..RECORDS_PER_WRITE).map(|_| event(&mut random)).collect();
        writer.write(&partition, events).await?;
        written = 0;
        for segment in files_ending(&folder, ".log")? {
            written += fs::metadata(segment)?.len();
        }
    }
    Ok(())
}

/// About 500 bytes of JSON, which zstd shrinks to about a third.
fn event(random: &mut SmallRng) -> String {
    const KINDS: [&str; 4] = ["page_view", "add_to_cart", "checkout", "search"];
    const COUNTRIES: [&str; 5] = ["DE", "US", "BR", "IN", "JP"];
    let [id, session, trace, device, token, signature] = random.random::<[u128; 6]>();
    format!(
        "{{\"id\":\"{id:032x}\",\"type\":\"{}\",\"time\":{},\"user\":{},\"country\":\"{}\",\
         \"session\":\"{session:032x}\",\"trace\":\"{trace:032x}\",\"device\":\"{device:032x}\",\
         \"path\":\"/catalog/items/{}?token={token:032x}\",\"price_cents\":{},\"quantity\":{},\
         \"agent\":\"Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/{}.0\",\
         \"signature\":\"{signature:032x}\"}}",
        KINDS[random.random_range(0..KINDS.len())],
        random.random_range(1_700_000_000_000_u64..1_700_100_000_000),
        random.random_range(0..10_000_000),
        COUNTRIES[random.random_range(0..COUNTRIES.len())],
        random.random_range(0..1_000_000),
        random.random_range(0..100_000),
        random.random_range(1..10),
        random.random_range(100..140),
    )
}
