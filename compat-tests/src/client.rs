//! Raw requests to a cluster: what is really in its logs, with no client library in between.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use ferry_client::{ClientConfig, Cluster, Connection, OffsetSpec};
use ferry_wire::batch::{Batch, BatchError, batches};
use ferry_wire::{Offset, TopicPartition, topic_name};
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::describe_quorum_request::TopicData;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{
    BrokerId, DescribeQuorumRequest, FetchRequest, ListOffsetsRequest, MetadataRequest,
    MetadataResponse,
};

/// The newest that Kafka 2.1 speaks, and the oldest that carries zstd.
const FETCH_VERSION: i16 = 10;
const FETCH_BYTES: i32 = 8 << 20;
const EARLIEST: i64 = -2;
const LATEST: i64 = -1;

/// Talks to Kafka or Ferry alike. It holds no connection, so it outlives their restarts.
#[derive(Debug, Clone)]
pub struct Client {
    bootstrap: String,
}

impl Client {
    pub fn new(bootstrap: String) -> Self {
        Self { bootstrap }
    }

    pub fn bootstrap(&self) -> &str {
        &self.bootstrap
    }

    /// For typed admin calls, which find leaders and coordinators by themselves.
    pub fn cluster(&self) -> Result<Cluster> {
        Ok(Cluster::new(ClientConfig::new(&self.bootstrap)?))
    }

    /// A connection to the first bootstrap server that takes one.
    pub async fn connect(&self) -> Result<Connection> {
        let mut outcome = Err(anyhow!("there is no bootstrap server"));
        for address in self.bootstrap.split(',') {
            outcome = connect(address).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Of all topics.
    pub async fn metadata(&self) -> Result<MetadataResponse> {
        Ok(self.connect().await?.send(&MetadataRequest::default().with_topics(None)).await?)
    }

    /// Fails unless each bootstrap server knows this many brokers, and a leader and a whole ISR
    /// for every partition.
    pub async fn check_whole(&self, brokers: usize) -> Result<()> {
        for address in self.bootstrap.split(',') {
            let metadata = Self::new(address.into()).metadata().await?;
            ensure!(metadata.brokers.len() >= brokers, "a broker is missing");
            for topic in &metadata.topics {
                for one in &topic.partitions {
                    let is_whole = one.isr_nodes.len() == one.replica_nodes.len();
                    ensure!(is_whole && one.leader_id.0 >= 0, "{:?} has {one:?}", topic.name);
                }
            }
        }
        Ok(())
    }

    /// In order. Fails if a topic does not exist.
    pub async fn partitions(&self, topics: &[&str]) -> Result<Vec<TopicPartition>> {
        let metadata = self.metadata().await?;
        let mut partitions = Vec::new();
        for &name in topics {
            let topic = metadata.topics.iter().find(|topic| topic.name == Some(topic_name(name)));
            let topic = topic.with_context(|| format!("{} has no topic {name}", self.bootstrap))?;
            let numbers = topic.partitions.iter().map(|partition| partition.partition_index);
            partitions.extend(numbers.map(|number| TopicPartition::new(name, number)));
        }
        partitions.sort();
        Ok(partitions)
    }

    /// Of every topic, the internal ones included.
    pub async fn all_partitions(&self) -> Result<Vec<TopicPartition>> {
        let metadata = self.metadata().await?;
        let names = metadata.topics.iter().filter_map(|topic| Some(topic.name.as_ref()?.as_str()));
        self.partitions(&Vec::from_iter(names)).await
    }

    async fn connect_to_leader(&self, partition: &TopicPartition) -> Result<Connection> {
        connect(&self.find_leader(partition).await?.1).await
    }

    pub async fn leader(&self, partition: &TopicPartition) -> Result<usize> {
        Ok(self.find_leader(partition).await?.0)
    }

    /// Its id and address.
    async fn find_leader(&self, partition: &TopicPartition) -> Result<(usize, String)> {
        let metadata = self.metadata().await?;
        let name = Some(topic_name(&partition.topic));
        let leader = (metadata.topics.iter().filter(|topic| topic.name == name))
            .flat_map(|topic| &topic.partitions)
            .find(|found| found.partition_index == partition.partition)
            .and_then(|found| metadata.brokers.iter().find(|b| b.node_id == found.leader_id))
            .with_context(|| format!("{partition} has no leader on {}", self.bootstrap))?;
        Ok((leader.node_id.0.try_into()?, format!("{}:{}", leader.host, leader.port)))
    }

    /// The leader of a KRaft cluster's quorum.
    pub async fn active_controller(&self) -> Result<usize> {
        let topic = TopicData::default().with_topic_name(topic_name("__cluster_metadata"));
        let topic = topic.with_partitions(vec![Default::default()]);
        let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
        let response = self.connect().await?.send(&request).await?;
        let mut answers = response.topics.iter().flat_map(|topic| &topic.partitions);
        let answer = answers.find(|answer| answer.error_code == 0).context("it has no leader")?;
        Ok(answer.leader_id.0.try_into()?)
    }

    /// From the log start to the high watermark.
    pub async fn offsets(&self, partition: &TopicPartition) -> Result<Range<Offset>> {
        let leader = self.connect_to_leader(partition).await?;
        let start = list_offset(&leader, partition, EARLIEST).await?;
        Ok(start..list_offset(&leader, partition, LATEST).await?)
    }

    /// How far a mirror has copied. A consumer that asks for the end is made to wait for the source.
    pub async fn copied_end(&self, partition: &TopicPartition) -> Result<Offset> {
        let ends =
            self.cluster()?.list_offsets(std::slice::from_ref(partition), OffsetSpec::Latest).await;
        Ok(ends.all()?[partition])
    }

    /// Every batch that a consumer can fetch now, as the broker sends it.
    pub async fn raw_log(&self, partition: &TopicPartition) -> Result<RawLog> {
        let offsets = self.offsets(partition).await?;
        let leader = self.connect_to_leader(partition).await?;
        let (mut bytes, mut next) = (Vec::new(), offsets.start);
        while next < offsets.end {
            let (asked, fetched) = (next, fetch(&leader, partition, next).await?);
            for batch in batches(&fetched) {
                match batch {
                    Ok(batch) if batch.base_offset() < offsets.end => {
                        bytes.extend_from_slice(batch.bytes());
                        next = batch.next_offset();
                    }
                    Ok(_) | Err(BatchError::Truncated) => break,
                    Err(error) => bail!("{partition} after offset {next}: {error}"),
                }
            }
            ensure!(next > asked, "{partition} has nothing at {asked}, within {offsets:?}");
        }
        Ok(RawLog { offsets, bytes })
    }
}

/// A partition's whole batches. The first may begin before the log start.
#[derive(Clone, PartialEq, Eq)]
pub struct RawLog {
    pub offsets: Range<Offset>,
    bytes: Vec<u8>,
}

impl RawLog {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn batches(&self) -> impl Iterator<Item = Batch<'_>> {
        batches(&self.bytes).map(|batch| batch.expect("only whole batches were kept"))
    }
}

async fn connect(address: &str) -> Result<Connection> {
    Ok(Connection::connect(address, &ClientConfig::new(address)?).await?)
}

async fn list_offset(leader: &Connection, partition: &TopicPartition, at: i64) -> Result<Offset> {
    let wanted = ListOffsetsPartition::default()
        .with_partition_index(partition.partition)
        .with_timestamp(at);
    let topic = ListOffsetsTopic::default()
        .with_name(topic_name(&partition.topic))
        .with_partitions(vec![wanted]);
    let request = ListOffsetsRequest::default().with_replica_id(BrokerId(-1));
    let response = leader.send(&request.with_topics(vec![topic])).await?;
    let answer = response.topics.iter().flat_map(|topic| &topic.partitions).next();
    let answer = answer.with_context(|| format!("ListOffsets left {partition} out"))?;
    match answer.error_code.err() {
        Some(error) => bail!("ListOffsets for {partition}: {error}"),
        None => Ok(Offset(answer.offset)),
    }
}

async fn fetch(leader: &Connection, partition: &TopicPartition, from: Offset) -> Result<Bytes> {
    let wanted = FetchPartition::default()
        .with_partition(partition.partition)
        .with_fetch_offset(from.0)
        .with_partition_max_bytes(FETCH_BYTES);
    let topic = FetchTopic::default()
        .with_topic(topic_name(&partition.topic))
        .with_partitions(vec![wanted]);
    let request = FetchRequest::default().with_max_bytes(FETCH_BYTES).with_topics(vec![topic]);
    let response = leader.send_at(&request, FETCH_VERSION).await?;
    let answer = response.responses.into_iter().flat_map(|topic| topic.partitions).next();
    let answer = answer.with_context(|| format!("Fetch left {partition} out"))?;
    match answer.error_code.err() {
        Some(error) => bail!("Fetch of {partition} at {from}: {error}"),
        None => Ok(answer.records.unwrap_or_default()),
    }
}
