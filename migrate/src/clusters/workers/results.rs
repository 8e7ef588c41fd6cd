//! The topic in which workers keep how far they have come in each partition.

use std::collections::BTreeMap;
use std::time::SystemTime;

use ferry_client::{ClientError, Isolation, NewTopic};
use ferry_mirror::fence::LAST_PRODUCE_BY_NAME;
use ferry_wire::batch::BatchBuilder;
use ferry_wire::{Offset, TopicPartition, topic_name};
use futures::future::try_join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use serde::{Deserialize, Serialize};

use super::{SHARES, results_topic, share_of};
use crate::clusters::cluster::{Cluster, is_denied};
use crate::clusters::log::LogReader;
use crate::failure::{Failure, Result};
use crate::journal::Compared;

const FORMAT: u32 = 1;
const REPLICAS: usize = 3;
const REPLICATION_TIMEOUT_MS: i32 = 10_000;
/// So many results stay well below a topic's usual limit on a batch.
const RESULTS_PER_BATCH: usize = 500;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WorkerResult {
    /// The copy's mark before it was read. The result says nothing of a copy with another mark.
    pub mark: String,
    pub compared: Compared,
    /// The worker has found a difference from here on, and leaves the partition to `run`.
    pub differs: bool,
}

/// A record's value, as JSON.
#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    topic: String,
    partition: i32,
    result: WorkerResult,
}

pub struct Results {
    destination: Cluster,
    topic: String,
    /// How far each of the topic's partitions has been read.
    read_to: BTreeMap<TopicPartition, Offset>,
    latest: BTreeMap<TopicPartition, WorkerResult>,
}

impl Results {
    /// Returns `None` if no worker has ever run, or this client may not see that.
    pub async fn open(destination: &Cluster, migration: &str) -> Result<Option<Self>> {
        let topic = results_topic(migration);
        let Some(partitions) = destination.topics().await?.get(&topic).copied() else {
            return Ok(None);
        };
        if partitions != SHARES as usize {
            let message = format!("topic {topic} has {partitions} partitions, not {SHARES}");
            return Err(Failure::unfinished(message).remedy("Delete it; a worker makes it anew."));
        }
        Ok(Some(Self::of(destination, topic)))
    }

    /// Makes the topic if there is none.
    pub async fn create(destination: &Cluster, migration: &str) -> Result<Self> {
        if let Some(results) = Self::open(destination, migration).await? {
            return Ok(results);
        }
        let name = results_topic(migration);
        let replicas = destination.metadata().await?.brokers.len().min(REPLICAS);
        // Only a closed segment is compacted, and a new reader reads all that is left.
        let topic = NewTopic::new(&name, SHARES, replicas as i16)
            .with_config("cleanup.policy", "compact")
            .with_config("segment.bytes", (1 << 20).to_string());
        match destination.client.create_topics(&[topic]).await {
            Err(error) if error.kind() != Some(ResponseError::TopicAlreadyExists) => {
                Err(explain(destination, error))
            }
            _ => Ok(Self::of(destination, name)),
        }
    }

    fn of(destination: &Cluster, topic: String) -> Self {
        let start = |share| (TopicPartition::new(topic.as_str(), share), Offset(0));
        let read_to = (0..SHARES).map(start).collect();
        Self { destination: destination.clone(), topic, read_to, latest: BTreeMap::new() }
    }

    /// The latest result for the copy that has this mark.
    pub fn get(&self, partition: &TopicPartition, mark: &str) -> Option<&WorkerResult> {
        self.latest.get(partition).filter(|result| result.mark == mark)
    }

    /// Takes in what has been written since the last call. A record of another format is no result.
    pub async fn refresh(&mut self) -> Result<()> {
        let shares = Vec::from_iter(self.read_to.keys().cloned());
        let bounds = self.destination.bounds(&shares).await?;
        let read = async |share: &TopicPartition| {
            let (from, to) = (self.read_to[share].max(bounds[share].start), bounds[share].end);
            let mut log =
                LogReader::new(&self.destination, share, Isolation::ReadUncommitted, from, to);
            // Most records have been overtaken, so only each key's last is parsed.
            let mut last = BTreeMap::new();
            while let Some(chunk) = log.chunk().await? {
                let records = chunk.records();
                let entries = records.iter().flatten().filter_map(|it| it.key.zip(it.value));
                let entries = BTreeMap::from_iter(entries).into_iter();
                last.extend(entries.map(|(key, value)| (key.to_vec(), value.to_vec())));
            }
            Result::Ok(last.into_values())
        };
        let values = try_join_all(shares.iter().map(read)).await?.into_iter().flatten();
        let stored = values.filter_map(|value| serde_json::from_slice::<Stored>(&value).ok());
        for Stored { topic, partition, result, .. } in stored.filter(|it| it.format == FORMAT) {
            self.latest.insert(TopicPartition::new(topic, partition), result);
        }
        self.read_to.extend(bounds.0.into_iter().map(|(share, bounds)| (share, bounds.end)));
        Ok(())
    }

    pub async fn publish(&self, results: BTreeMap<TopicPartition, WorkerResult>) -> Result<()> {
        let mut by_share = BTreeMap::<_, Vec<_>>::new();
        for (TopicPartition { topic, partition }, result) in results {
            let share = share_of(&TopicPartition::new(topic.clone(), partition));
            let stored = Stored { format: FORMAT, topic: topic.to_string(), partition, result };
            by_share.entry(share).or_default().push(stored);
        }
        let batches = by_share.iter().flat_map(|(share, all)| {
            all.chunks(RESULTS_PER_BATCH).map(|results| self.append(*share, results))
        });
        let written = try_join_all(batches).await;
        written.map(drop).map_err(|error| explain(&self.destination, error))
    }

    /// A result that is written twice does no harm.
    async fn append(&self, share: i32, results: &[Stored]) -> std::result::Result<(), ClientError> {
        let mut batch = BatchBuilder::new(SystemTime::now().into());
        for stored in results {
            let key = format!("{}-{}", stored.topic, stored.partition);
            let value = serde_json::to_vec(stored).expect("a result has only string keys");
            batch.push(Some(key.as_bytes()), Some(&value));
        }
        let data = PartitionProduceData::default().with_index(share);
        let topic = TopicProduceData::default()
            .with_name(topic_name(&self.topic))
            .with_partition_data(vec![data.with_records(Some(batch.finish().into()))]);
        let request = ProduceRequest::default()
            .with_acks(-1)
            .with_timeout_ms(REPLICATION_TIMEOUT_MS)
            .with_topic_data(vec![topic]);
        let client = &self.destination.client;
        let partition = [TopicPartition::new(self.topic.as_str(), share)];
        let send = async || {
            let leader = client.leader_addresses(&partition, false).await?.remove(0)?;
            let connection = client.connection(&leader).await?;
            let version = connection.version_up_to::<ProduceRequest>(LAST_PRODUCE_BY_NAME)?;
            let reply = connection.send_at(&request, version).await?;
            let mut answers = reply.responses.iter().flat_map(|it| &it.partition_responses);
            answers.try_for_each(|it| ClientError::check(&partition[0], it.error_code, None))
        };
        let attempt = || async { send().await.inspect_err(|_| client.forget_leaders(&partition)) };
        client.retrying(attempt).await
    }
}

fn explain(destination: &Cluster, error: ClientError) -> Failure {
    if !is_denied(&error) {
        return destination.failure(error);
    }
    destination.failure(error).remedy("A worker needs Create, Read and Write on that topic.")
}
