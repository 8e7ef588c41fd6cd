//! Asks one broker, and notes its answers without the parts that cannot be equal.

use std::fmt::Debug;

use anyhow::{Result, ensure};
use bytes::Bytes;
use ferry_client::Connection;
use ferry_compat_tests::{Client, eventually};
use ferry_wire::batch::BatchBuilder;
use ferry_wire::{Timestamp, text, topic_name};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use regex::Regex;

/// Ids, addresses, clocks and the wording of messages.
const VOLATILE: [(&str, &str); 7] = [
    (r#"\w*error_message: (None|Some\("(\\.|[^"\\])*"\))(, )?"#, ""),
    (r"(, )?unknown_tagged_fields: \{\}", ""),
    (r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}", "ID"),
    (r#"cluster_id: (Some\()?"[\w-]+"\)?"#, "CLUSTER"),
    (
        r"\b(port|session_id|log_append_time_ms|last_timestamp|transaction_start_time_ms): [1-9]\d*",
        "$1: N",
    ),
    (r"\bproducer_id: \d+", "producer_id: N"),
    (r#"(client_host: )"[^"]+""#, "${1}HOST"),
];

pub struct Probe {
    pub connection: Connection,
    pub broker: BrokerId,
    pub transcript: Vec<(String, String)>,
    volatile: Vec<(Regex, &'static str)>,
}

impl Probe {
    pub async fn new(client: &Client) -> Result<Self> {
        let volatile =
            VOLATILE.iter().map(|(pattern, instead)| Ok((Regex::new(pattern)?, *instead)));
        Ok(Self {
            connection: client.connect().await?,
            broker: client.metadata().await?.brokers[0].node_id,
            transcript: Vec::new(),
            volatile: volatile.collect::<Result<_>>()?,
        })
    }

    pub fn note(&mut self, label: &str, answer: &impl Debug) {
        let mut answer = format!("{answer:?}");
        for (pattern, instead) in &self.volatile {
            answer = pattern.replace_all(&answer, *instead).into_owned();
        }
        self.transcript.push((label.into(), answer));
    }

    pub async fn ask<R: Request<Response: Debug>>(
        &mut self,
        label: &str,
        request: &R,
        version: i16,
    ) -> Result<R::Response> {
        let response = self.connection.send_at(request, version).await?;
        self.note(label, &response);
        Ok(response)
    }

    /// Kafka answers some calls before their effect shows, and loads coordinators on first use.
    pub async fn ask_until<R: Request<Response: Debug>>(
        &mut self,
        label: &str,
        (request, version): (&R, i16),
        settled: impl Fn(&R::Response) -> bool,
    ) -> Result<R::Response> {
        let response = self.wait_until(label, (request, version), settled).await?;
        self.note(label, &response);
        Ok(response)
    }

    pub async fn wait_until<R: Request<Response: Debug>>(
        &self,
        label: &str,
        (request, version): (&R, i16),
        settled: impl Fn(&R::Response) -> bool,
    ) -> Result<R::Response> {
        let attempt = async || {
            let response = self.connection.send_at(request, version).await?;
            ensure!(settled(&response), "{response:?}");
            Ok(response)
        };
        eventually(label, attempt).await
    }

    /// Creates a topic of one partition, and waits until it is served.
    pub async fn topic(&self, name: &str, configs: &[(&str, &str)]) -> Result<uuid::Uuid> {
        let request = CreateTopicsRequest::default().with_topics(vec![creatable(name, 1, configs)]);
        let id = self.connection.send_at(&request, 7).await?.topics[0].topic_id;
        self.served(name, 0).await.map(|()| id)
    }

    pub async fn served(&self, name: &str, partition: i32) -> Result<()> {
        let request = list_offsets(name, partition, -1);
        self.wait_until(name, (&request, 7), |answer| {
            answer.topics[0].partitions[0].error_code == 0
        })
        .await
        .map(drop)
    }

    /// Waits until the coordinator of a group (0) or of a transaction (1) exists.
    pub async fn coordinator(&mut self, key_type: i8, key: &str) -> Result<()> {
        let request = FindCoordinatorRequest::default().with_key_type(key_type).with_key(text(key));
        self.ask_until("find a coordinator", (&request, 3), |answer| answer.error_code == 0)
            .await
            .map(drop)
    }
}

pub fn creatable(name: &str, partitions: i32, configs: &[(&str, &str)]) -> CreatableTopic {
    let configs = configs.iter().map(|(key, value)| {
        CreatableTopicConfig::default().with_name(text(*key)).with_value(Some(text(*value)))
    });
    CreatableTopic::default()
        .with_name(topic_name(name))
        .with_num_partitions(partitions)
        .with_replication_factor(1)
        .with_configs(configs.collect())
}

pub fn list_offsets(topic: &str, partition: i32, timestamp: i64) -> ListOffsetsRequest {
    let partition =
        ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(timestamp);
    let topic =
        ListOffsetsTopic::default().with_name(topic_name(topic)).with_partitions(vec![partition]);
    ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic])
}

pub fn produce(topic: &str, batch: impl Into<Bytes>) -> ProduceRequest {
    let partition = PartitionProduceData::default().with_records(Some(batch.into()));
    let topic = TopicProduceData::default()
        .with_name(topic_name(topic))
        .with_partition_data(vec![partition]);
    ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(vec![topic])
}

/// A batch of one record.
pub fn one(mut batch: BatchBuilder) -> Vec<u8> {
    batch.push(Some(b"k"), Some(b"v")).finish()
}

pub fn at(time: i64) -> BatchBuilder {
    BatchBuilder::new(Timestamp(time))
}
