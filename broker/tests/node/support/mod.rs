//! An embedded node, and the requests that most tests need.

mod cluster;

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use bytes::Bytes;
pub use cluster::{BOTH, TestCluster, reserve_port};
use ferry_broker::{Broker, BrokerConfig};
use ferry_client::{ClientConfig, Cluster, Connection, NewTopic};
use ferry_wire::batch::{BatchBuilder, DECOMPRESSION_CEILING, batches};
use ferry_wire::{Now, text, topic_name};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{
    ApiVersionsRequest, BrokerRegistrationRequest, FetchRequest, ProduceRequest,
    broker_registration_request,
};
use kafka_protocol::protocol::Request;
use tempfile::TempDir;

/// Only a broken test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A client of one broker, embedded or not.
pub struct Client {
    pub address: String,
    pub cluster: Cluster,
    pub connection: Connection,
}

impl Client {
    pub async fn connect(address: &str) -> Self {
        let config = ClientConfig::new(address).unwrap();
        let connection = Connection::connect(address, &config).await.unwrap();
        Self { address: address.into(), cluster: Cluster::new(config), connection }
    }

    pub async fn send<R: Request>(&self, request: &R, version: i16) -> R::Response {
        let response = self.connection.send_at(request, version).await;
        response.unwrap_or_else(|error| panic!("API {} v{version}: {error}", R::KEY))
    }

    /// The versions that the broker advertises, so that a test covers new ones by itself.
    pub async fn versions<R: Request>(&self) -> RangeInclusive<i16> {
        let apis = self.send(&ApiVersionsRequest::default(), 0).await.api_keys;
        let api = apis.iter().find(|api| api.api_key == R::KEY).unwrap();
        api.min_version.max(R::VERSIONS.min)..=api.max_version
    }

    pub async fn create_topic(&self, name: &str, partitions: i32, configs: &[(&str, &str)]) {
        let topic = NewTopic::new(name, partitions, 1);
        let topic =
            configs.iter().fold(topic, |topic, (key, value)| topic.with_config(*key, *value));
        self.cluster.create_topics(&[topic]).await.unwrap();
    }

    pub async fn topic_id(&self, name: &str) -> uuid::Uuid {
        let request = kafka_protocol::messages::MetadataRequest::default().with_topics(None);
        let topics = self.send(&request, 12).await.topics;
        topics.iter().find(|topic| topic.name == Some(topic_name(name))).unwrap().topic_id
    }

    pub async fn produce(
        &self,
        topic: &str,
        partition: i32,
        batch: Bytes,
    ) -> PartitionProduceResponse {
        let mut response = self.send(&produce_request(topic, partition, batch), 9).await;
        response.responses.remove(0).partition_responses.remove(0)
    }

    /// Writes one batch, and returns its offset.
    pub async fn write(&self, topic: &str, partition: i32, values: &[&str]) -> i64 {
        let answer = self.produce(topic, partition, batch(values)).await;
        assert_eq!(answer.error_code, 0, "{answer:?}");
        answer.base_offset
    }

    /// The values that one fetch from `offset` gives.
    pub async fn read(&self, topic: &str, partition: i32, offset: i64) -> Vec<String> {
        let response = self.send(&fetch_request(topic, &[(partition, offset)]), 12).await;
        let answer = &response.responses[0].partitions[0];
        assert_eq!(answer.error_code, 0);
        values(answer.records.as_ref().unwrap())
    }
}

/// An embedded node with a client; the client's methods work on it.
pub struct TestNode {
    broker: Broker,
    client: Client,
    settings: Vec<(String, String)>,
    pub data: TempDir,
}

impl TestNode {
    pub async fn start() -> Self {
        Self::with(&[]).await
    }

    pub async fn with(settings: &[(&str, &str)]) -> Self {
        let settings = settings.iter().map(|(key, value)| (key.to_string(), value.to_string()));
        Self::start_in(TempDir::new().unwrap(), settings.collect()).await
    }

    async fn start_in(data: TempDir, settings: Vec<(String, String)>) -> Self {
        let broker = Broker::start(BrokerConfig::standalone(&data, settings.clone()).unwrap())
            .await
            .unwrap();
        Self { client: Client::connect(broker.bootstrap_servers()).await, broker, settings, data }
    }

    pub async fn shut_down(self) {
        self.broker.shutdown().await.unwrap();
    }

    /// A clean stop, and a start on the same folder and a new port.
    pub async fn restart(self) -> Self {
        self.broker.shutdown().await.unwrap();
        Self::start_in(self.data, self.settings).await
    }
}

impl std::ops::Deref for TestNode {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// Asks until `probe` gives a value.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub fn finish(mut builder: BatchBuilder, values: &[&str]) -> Bytes {
    for value in values {
        builder.push(Some(b"key"), Some(value.as_bytes()));
    }
    builder.finish().into()
}

pub fn batch(values: &[&str]) -> Bytes {
    finish(BatchBuilder::new(Now::read().wall), values)
}

/// The values of the data records in some batches, up to a fragment at their end.
pub fn values(bytes: &[u8]) -> Vec<String> {
    let mut values = Vec::new();
    for batch in batches(bytes).map_while(Result::ok).filter(|batch| !batch.is_control()) {
        for record in &batch.records(DECOMPRESSION_CEILING).unwrap() {
            values.push(
                String::from_utf8_lossy(record.unwrap().value.unwrap_or_default()).into_owned(),
            );
        }
    }
    values
}

pub fn produce_request(topic: &str, partition: i32, batch: Bytes) -> ProduceRequest {
    let partition = PartitionProduceData::default().with_index(partition).with_records(Some(batch));
    let topic = TopicProduceData::default()
        .with_name(topic_name(topic))
        .with_partition_data(vec![partition]);
    ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(vec![topic])
}

/// Asks for each (partition, offset), without waiting.
pub fn fetch_request(topic: &str, positions: &[(i32, i64)]) -> FetchRequest {
    let partitions = positions.iter().map(|(partition, offset)| {
        FetchPartition::default()
            .with_partition(*partition)
            .with_fetch_offset(*offset)
            .with_partition_max_bytes(1 << 24)
    });
    let topic =
        FetchTopic::default().with_topic(topic_name(topic)).with_partitions(partitions.collect());
    FetchRequest::default().with_topics(vec![topic])
}

pub fn registration(broker: i32) -> BrokerRegistrationRequest {
    let features = ferry_metadata::features::SUPPORTED.iter().map(|feature| {
        broker_registration_request::Feature::default()
            .with_name(text(feature.name))
            .with_min_supported_version(feature.min)
            .with_max_supported_version(feature.max)
    });
    BrokerRegistrationRequest::default()
        .with_broker_id(broker.into())
        .with_features(features.collect())
}
