//! How the workloads reach the nodes. They ask any node, since one that wrongly believes that it
//! leads must not do harm either.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use ferry_client::{ClientConfig, Connection};
use ferry_wire::{Offset, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, MetadataRequest, ProduceRequest};
use kafka_protocol::protocol::Request;
use rand::seq::IndexedRandom;
use tokio::time::{Instant, sleep, timeout};

use crate::machine::process::Host;

pub const CLIENT_PORT: u16 = 9092;
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// Once the faults have ended, whatever takes longer than this counts as stuck.
const PATIENCE: Duration = Duration::from_secs(120);

pub type Answer<T> = Result<T, ResponseError>;

/// Repeats `attempt` until it gives something.
pub async fn insist<T>(what: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(outcome) = attempt().await {
            return outcome;
        }
        assert!(Instant::now() < deadline, "no progress: gave up waiting until {what}");
        sleep(Duration::from_millis(100)).await;
    }
}

pub struct Client {
    hosts: Vec<Host>,
    connections: BTreeMap<Host, Connection>,
    /// The node that last answered without an error.
    favourite: Option<Host>,
}

impl Client {
    pub fn new(hosts: &[Host]) -> Self {
        Self { hosts: hosts.into(), connections: BTreeMap::new(), favourite: None }
    }

    /// Makes one attempt. After `NetworkException` the request may have run, or may yet run.
    pub async fn call_at<R: Request>(
        &mut self,
        host: Host,
        request: &R,
        version: i16,
    ) -> Answer<R::Response> {
        self.call_within(CALL_TIMEOUT, host, request, version).await
    }

    /// Makes one attempt at any node, for a request that may wait for another cluster.
    pub async fn call_patiently<R: Request>(
        &mut self,
        request: &R,
        version: i16,
    ) -> Answer<R::Response> {
        let host = *self.hosts.choose(&mut rand::rng()).unwrap();
        self.call_within(PATIENCE / 4, host, request, version).await
    }

    async fn call_within<R: Request>(
        &mut self,
        limit: Duration,
        host: Host,
        request: &R,
        version: i16,
    ) -> Answer<R::Response> {
        let open = self.connections.remove(&host).filter(|connection| !connection.is_closed());
        let exchange = async {
            let address = format!("{}:{CLIENT_PORT}", host.ip());
            let connection = match open {
                Some(connection) => connection,
                None => Connection::connect(&address, &ClientConfig::new(&address).unwrap())
                    .await
                    .ok()?,
            };
            Some((connection.send_at(request, version).await.ok()?, connection))
        };
        let answered = timeout(limit, exchange).await.ok().flatten();
        let (response, connection) = answered.ok_or(ResponseError::NetworkException)?;
        self.connections.insert(host, connection);
        Ok(response)
    }

    /// Makes one attempt, mostly at the node that has served before.
    pub async fn call<R: Request>(
        &mut self,
        request: &R,
        version: i16,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Answer<R::Response> {
        let favourite = self.favourite.take().filter(|_| rand::random_bool(0.95));
        let host = favourite.unwrap_or_else(|| *self.hosts.choose(&mut rand::rng()).unwrap());
        let response = self.call_at(host, request, version).await?;
        error_code(&response).err().map_or(Ok(()), Err)?;
        self.favourite = Some(host);
        Ok(response)
    }

    /// Tries a few times, for a request that may be repeated.
    pub async fn call_again<R: Request>(
        &mut self,
        request: &R,
        version: i16,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Answer<R::Response> {
        for _ in 0..10 {
            match self.call(request, version, &error_code).await {
                Err(error)
                    if error.is_retriable() || error == ResponseError::ConcurrentTransactions => {}
                answer => return answer,
            }
        }
        Err(ResponseError::RequestTimedOut)
    }

    pub async fn topics_at(&mut self, host: Host) -> Answer<Vec<MetadataResponseTopic>> {
        Ok(self.call_at(host, &MetadataRequest::default().with_topics(None), 12).await?.topics)
    }

    /// Writes once with `acks=all`, and returns the batch's offset.
    pub async fn produce(&mut self, topic: &str, batch: Vec<u8>) -> Answer<Offset> {
        let response = self.call(&produce_request(topic, 0, batch), 9, produce_error).await?;
        Ok(Offset(response.responses[0].partition_responses[0].base_offset))
    }

    pub async fn fetch(
        &mut self,
        topic: &str,
        partition: i32,
        from: Offset,
    ) -> Answer<PartitionData> {
        let partition = FetchPartition::default()
            .with_partition(partition)
            .with_fetch_offset(from.0)
            .with_partition_max_bytes(1 << 20);
        let topic =
            FetchTopic::default().with_topic(topic_name(topic)).with_partitions(vec![partition]);
        let request = FetchRequest::default().with_topics(vec![topic]);
        let mut response =
            self.call(&request, 12, |it| it.responses[0].partitions[0].error_code).await?;
        Ok(response.responses.remove(0).partitions.remove(0))
    }
}

pub fn produce_request(topic: &str, partition: i32, batch: Vec<u8>) -> ProduceRequest {
    let data = PartitionProduceData::default()
        .with_index(partition)
        .with_records(Some(Bytes::from(batch)));
    let topic =
        TopicProduceData::default().with_name(topic_name(topic)).with_partition_data(vec![data]);
    ProduceRequest::default().with_acks(-1).with_timeout_ms(1500).with_topic_data(vec![topic])
}

pub fn produce_error(response: &kafka_protocol::messages::ProduceResponse) -> i16 {
    response.responses[0].partition_responses[0].error_code
}
