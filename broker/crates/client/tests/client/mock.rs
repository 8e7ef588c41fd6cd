//! A broker that negotiates versions and leaves every other answer to the test.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferry_client::{ClientConfig, Cluster, Connection};
use ferry_wire::frame::{RequestPrefix, decode_request, encode_response};
use ferry_wire::{text, topic_name};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse, MetadataResponse};
use kafka_protocol::protocol::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, mpsc};

/// The newest version of each API key.
pub type Release = &'static [(i16, i16)];

pub const KAFKA_2_1: Release = &[
    (1, 10),
    (2, 4),
    (3, 7),
    (8, 6),
    (9, 5),
    (10, 2),
    (15, 2),
    (16, 2),
    (18, 2),
    (32, 2),
    (33, 1),
];
pub const KAFKA_4: Release = &[
    (1, 18),
    (2, 11),
    (3, 13),
    (8, 10),
    (9, 10),
    (10, 6),
    (15, 6),
    (16, 5),
    (17, 1),
    (18, 4),
    (30, 3),
    (32, 4),
    (36, 2),
    (44, 1),
    (51, 0),
    (69, 1),
    (12790, 0),
];

pub struct Broker {
    pub address: String,
    port: u16,
    calls: Mutex<mpsc::Receiver<Incoming>>,
}

struct Incoming {
    frame: Bytes,
    output: Output,
}

type Output = Arc<Mutex<tokio::net::tcp::OwnedWriteHalf>>;

/// A request that waits for the test to answer it.
pub struct Call<R> {
    pub request: R,
    pub version: i16,
    pub correlation_id: i32,
    output: Output,
}

impl Broker {
    pub async fn start(release: Release) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (incoming, calls) = mpsc::channel(1000);
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket, release, incoming.clone()));
            }
        });
        Self { address: address.to_string(), port: address.port(), calls: Mutex::new(calls) }
    }

    pub fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new(&self.address).unwrap();
        config.retry_backoff = Duration::from_millis(1);
        config.connect_timeout = Duration::from_secs(60);
        config
    }

    pub fn cluster(&self) -> Cluster {
        Cluster::new(self.config())
    }

    pub async fn connect(&self) -> Connection {
        Connection::connect(&self.address, &self.config()).await.unwrap()
    }

    /// The next request, which must be an `R`.
    pub async fn expect<R: Request>(&self) -> Call<R> {
        let next = async { self.calls.lock().await.recv().await.unwrap() };
        let Incoming { frame, output } =
            tokio::time::timeout(Duration::from_secs(60), next).await.unwrap();
        let RequestPrefix { api_key, version, correlation_id } =
            RequestPrefix::peek(&frame).unwrap();
        assert_eq!(api_key, R::KEY, "another kind of request came");
        Call { request: decode_request(frame, version).unwrap().1, version, correlation_id, output }
    }

    /// Answers the next request, and returns it.
    pub async fn answer<R: Request>(&self, response: &R::Response) -> R {
        self.expect::<R>().await.reply(response).await
    }
}

impl<R: Request> Call<R> {
    pub async fn reply(self, response: &R::Response) -> R {
        self.write(&encode_response(response, self.version, self.correlation_id).unwrap()).await;
        self.request
    }

    pub async fn write(&self, bytes: &[u8]) {
        self.output.lock().await.write_all(bytes).await.unwrap();
    }

    pub async fn hang_up(self) {
        self.output.lock().await.shutdown().await.unwrap();
    }
}

async fn serve(socket: TcpStream, release: Release, incoming: mpsc::Sender<Incoming>) {
    let (mut input, output) = socket.into_split();
    let output = Arc::new(Mutex::new(output));
    while let Ok(length) = input.read_u32().await {
        let mut frame = vec![0; length as usize];
        input.read_exact(&mut frame).await.unwrap();
        let prefix = RequestPrefix::peek(&frame).unwrap();
        if prefix.api_key == ApiKey::ApiVersions as i16 {
            output.lock().await.write_all(&api_versions(release, prefix)).await.unwrap();
        } else if incoming
            .send(Incoming { frame: frame.into(), output: output.clone() })
            .await
            .is_err()
        {
            return;
        }
    }
}

fn api_versions(release: Release, asked: RequestPrefix) -> Bytes {
    let reply = ApiVersionsResponse::default();
    if release.iter().any(|&(key, newest)| key == asked.api_key && newest < asked.version) {
        return encode_response(&reply.with_error_code(35), 0, asked.correlation_id).unwrap();
    }
    let keys = release
        .iter()
        .map(|&(key, newest)| ApiVersion::default().with_api_key(key).with_max_version(newest));
    encode_response(&reply.with_api_keys(keys.collect()), asked.version, asked.correlation_id)
        .unwrap()
}

/// Brokers are numbered by their place. A topic is its name and its partitions' leaders.
pub fn metadata(brokers: &[&Broker], topics: &[(&str, &[i32])]) -> MetadataResponse {
    let brokers = (0..).zip(brokers).map(|(id, broker)| {
        MetadataResponseBroker::default()
            .with_node_id(id.into())
            .with_host(text("127.0.0.1"))
            .with_port(broker.port.into())
    });
    let topics = topics.iter().map(|(name, leaders)| {
        let partitions = (0..).zip(*leaders).map(|(index, &leader)| {
            MetadataResponsePartition::default()
                .with_partition_index(index)
                .with_leader_id(leader.into())
        });
        MetadataResponseTopic::default()
            .with_name(Some(topic_name(name)))
            .with_partitions(partitions.collect())
    });
    MetadataResponse::default()
        .with_cluster_id(Some(text("cluster")))
        .with_brokers(brokers.collect())
        .with_topics(topics.collect())
}
