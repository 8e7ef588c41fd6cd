//! The source cluster with its backlog, and the checks that a copy of it is complete.

use anyhow::{Result, ensure};
use bytes::Bytes;
use ferry_compat_tests::{KAFKA_2_1, Kafka, KafkaBuilder};
use ferry_wire::batch::{BatchBuilder, Compression, DECOMPRESSION_CEILING, batches};
use ferry_wire::{Now, Offset, ProducerEpoch, ProducerId, TopicPartition};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use twox_hash::XxHash3_128;

use crate::brokers::BROKER_JVM;
use crate::produce::{event, produce};

pub const TOPIC: &str = "events";
pub const PARTITIONS: i32 = 12;
/// Many more than a batch holds, so that no codec sees one twice.
const DISTINCT_EVENTS: usize = 20_000;

#[derive(Clone, Copy)]
pub struct Batching {
    compression: Compression,
    /// A batch ends once it has this many bytes, before compression.
    bytes: usize,
}

impl Batching {
    pub const ZSTD: Self = Self { compression: Compression::Zstd, bytes: 64 << 10 };
    pub const UNCOMPRESSED: Self = Self { compression: Compression::None, ..Self::ZSTD };
    pub const ONE_RECORD: Self = Self { bytes: 0, ..Self::UNCOMPRESSED };
}

pub struct Backlog {
    pub kafka: Kafka,
    pub partitions: Vec<Partition>,
    batching: Batching,
}

pub struct Partition {
    pub name: TopicPartition,
    pub end: Offset,
    size: usize,
    bytes_hash: u128,
    records_hash: XxHash3_128,
}

/// The cluster that every benchmark copies from.
pub fn old_kafka() -> KafkaBuilder {
    Kafka::builder(KAFKA_2_1).jvm_options(BROKER_JVM)
}

impl Backlog {
    pub async fn write(source: KafkaBuilder, batching: Batching, bytes: u64) -> Result<Self> {
        let kafka = source.start().await?;
        kafka.client().create_topic(TOPIC, PARTITIONS, &[]).await?;
        let names = kafka.client().partitions(&[TOPIC]).await?;
        let empty = |name| Partition {
            name,
            end: Offset(0),
            size: 0,
            bytes_hash: 0,
            records_hash: XxHash3_128::new(),
        };
        let mut backlog =
            Self { kafka, partitions: names.into_iter().map(empty).collect(), batching };
        backlog.grow_to(bytes).await?;
        Ok(backlog)
    }

    /// Writes, as an idempotent producer, until the source holds at least `bytes`.
    pub async fn grow_to(&mut self, bytes: u64) -> Result<()> {
        eprintln!("Writing {} MB to Kafka 2.1", bytes / 1_000_000);
        let mut random = SmallRng::seed_from_u64(0);
        let events = Vec::from_iter((0..DISTINCT_EVENTS).map(|_| event(&mut random)));
        let (client, mut events) = (self.kafka.client(), events.iter().cycle());
        let leader = client.connect().await?;
        while (self.bytes() as u64) < bytes {
            let batches =
                self.partitions.iter_mut().map(|it| it.next_batch(self.batching, &mut events));
            produce(&leader, &batches.collect::<Result<Vec<_>>>()?).await?;
        }
        for partition in &mut self.partitions {
            let log = client.raw_log(&partition.name).await?;
            ensure!(log.bytes().len() == partition.size, "the source rewrote {}", partition.name);
            partition.bytes_hash = XxHash3_128::oneshot(log.bytes());
        }
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.partitions.iter().map(|partition| partition.size).sum()
    }

    pub fn records(&self) -> i64 {
        self.partitions.iter().map(|partition| partition.end.0).sum()
    }

    pub fn names(&self) -> Vec<TopicPartition> {
        self.partitions.iter().map(|partition| partition.name.clone()).collect()
    }
}

impl Partition {
    fn next_batch<'a>(
        &mut self,
        batching: Batching,
        events: &mut impl Iterator<Item = &'a String>,
    ) -> Result<(&TopicPartition, Bytes)> {
        let mut batch = BatchBuilder::new(Now::read().wall)
            .compression(batching.compression)
            .producer(ProducerId(1), ProducerEpoch(0), self.end.0.try_into()?);
        for event in events {
            batch.push(None, Some(event.as_bytes()));
            hash_record(&mut self.records_hash, self.end, event.as_bytes());
            self.end = self.end + 1;
            if batch.size() >= batching.bytes {
                break;
            }
        }
        let batch = batch.finish();
        self.size += batch.len();
        Ok((&self.name, batch.into()))
    }

    pub fn check_same_bytes(&self, copy: &[u8]) -> Result<()> {
        ensure!(
            XxHash3_128::oneshot(copy) == self.bytes_hash,
            "the copy of {} has other bytes",
            self.name
        );
        Ok(())
    }

    /// For a copier that makes zstd batches of its own.
    pub fn check_same_records(&self, copy: &[u8]) -> Result<()> {
        let mut hash = XxHash3_128::new();
        for batch in batches(copy) {
            let batch = batch?;
            ensure!(batch.compression() == Compression::Zstd, "a batch is not in zstd");
            for record in batch.records(DECOMPRESSION_CEILING)?.iter() {
                let record = record?;
                hash_record(&mut hash, record.offset, record.value.unwrap_or_default());
            }
        }
        let same = hash.finish_128() == self.records_hash.finish_128();
        ensure!(same, "the copy of {} has other records", self.name);
        Ok(())
    }
}

fn hash_record(hash: &mut XxHash3_128, offset: Offset, value: &[u8]) {
    hash.write(&offset.0.to_be_bytes());
    hash.write(value);
}
