//! A scripted source that speaks Kafka 2.1's versions. It has topics "t" and "other", each with one
//! partition, and a test may do anything to the log of "t".

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use ferry_wire::frame::{RequestPrefix, decode_request, encode_response};
use ferry_wire::{text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

#[derive(Clone, Default)]
pub struct Log {
    /// Each with its last offset, since the bytes may be anything.
    pub batches: Vec<(i64, Vec<u8>)>,
    pub start: i64,
    pub end: i64,
    pub epoch: i32,
}

#[derive(Default)]
pub struct Script {
    pub cluster_id: String,
    /// `None` once deleted.
    pub t: Option<Log>,
    pub other: Log,
    /// Of both topics.
    pub retention_ms: String,
    /// Hangs up on every request.
    pub down: bool,
    /// Ends every connection at its next request, as a restart would.
    pub restarts: u32,
    /// Sent in place of a fetch response.
    pub garbage: Option<Vec<u8>>,
    /// Of both topics. It is not told if empty.
    pub cleanup_policy: String,
    /// Answers a fetch with no records and no error, as a slow remote store makes a broker do.
    pub withholds: bool,
    /// Speaks Fetch version 11, and answers it by naming another replica.
    pub prefers_replica: bool,
    /// The brokers' ports by id, if there are others, and the id of the one that leads.
    pub brokers: Option<(Vec<u16>, i32)>,
    pub fetches: AtomicUsize,
}

pub struct OldSource {
    pub address: String,
    script: Arc<Mutex<Script>>,
    task: JoinHandle<()>,
}

impl Drop for OldSource {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Log {
    pub fn of(batches: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let mut log = Self::default();
        batches.into_iter().for_each(|batch| log.push(batch));
        log
    }

    pub fn push(&mut self, batch: Vec<u8>) {
        self.end = ferry_wire::batch::Batch::parse(&batch).unwrap().next_offset().0;
        self.batches.push((self.end - 1, batch));
    }
}

impl OldSource {
    pub async fn start(t: Log) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (cluster_id, retention_ms) = ("old".into(), "-1".into());
        let script = Script { cluster_id, retention_ms, t: Some(t), ..Script::default() };
        let script = Arc::new(Mutex::new(script));
        let shared = script.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                connections.spawn(serve(listener.accept().await.unwrap().0, shared.clone()));
            }
        });
        Self { address, script, task }
    }

    pub fn change(&self, change: impl FnOnce(&mut Script)) {
        change(&mut self.script.lock());
    }

    pub fn port(&self) -> u16 {
        self.address.rsplit_once(':').unwrap().1.parse().unwrap()
    }

    pub fn fetches(&self) -> usize {
        self.script.lock().fetches.load(Ordering::Relaxed)
    }

    /// Restarts with another log for "t".
    pub fn come_back_with(&self, t: Log) {
        self.change(|script| (script.t, script.restarts) = (Some(t), script.restarts + 1));
    }
}

async fn serve(mut stream: TcpStream, script: Arc<Mutex<Script>>) -> Option<()> {
    let (port, restarts) = (stream.local_addr().ok()?.port(), script.lock().restarts);
    loop {
        let mut frame = vec![0; stream.read_u32().await.ok()? as usize];
        stream.read_exact(&mut frame).await.ok()?;
        if RequestPrefix::peek(&frame).unwrap().api_key == FetchRequest::KEY {
            // Stands in for the long poll.
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let reply = {
            let script = script.lock();
            (!script.down && script.restarts == restarts)
                .then(|| script.answer(frame.into(), port))?
        };
        stream.write_all(&reply).await.ok()?;
    }
}

fn reply<R: Request>(frame: Bytes, answer: impl FnOnce(R) -> R::Response) -> Bytes {
    let RequestPrefix { version, correlation_id, .. } = RequestPrefix::peek(&frame).unwrap();
    encode_response(&answer(decode_request(frame, version).unwrap().1), version, correlation_id)
        .unwrap()
}

impl Script {
    fn log(&self, topic: &str) -> Option<&Log> {
        if topic == "t" { self.t.as_ref() } else { Some(&self.other) }
    }

    fn answer(&self, frame: Bytes, port: u16) -> Bytes {
        let prefix = RequestPrefix::peek(&frame).unwrap();
        match ApiKey::try_from(prefix.api_key).unwrap() {
            ApiKey::ApiVersions if prefix.version > 2 => {
                let refusal = ApiVersionsResponse::default().with_error_code(35);
                encode_response(&refusal, 0, prefix.correlation_id).unwrap()
            }
            ApiKey::ApiVersions => {
                reply(frame, |_: ApiVersionsRequest| versions(self.prefers_replica))
            }
            ApiKey::Metadata => reply(frame, |request| self.metadata(request, port)),
            ApiKey::ListGroups => reply(frame, |_: ListGroupsRequest| Default::default()),
            ApiKey::DescribeConfigs => reply(frame, |request| configs(request, self)),
            ApiKey::ListOffsets => reply(frame, |request| self.offsets(request)),
            _ => (self.garbage.clone().map(Bytes::from))
                .unwrap_or_else(|| reply(frame, |request| self.fetch(request, prefix.version))),
        }
    }

    fn metadata(&self, request: MetadataRequest, port: u16) -> MetadataResponse {
        use metadata_response::*;
        let (ports, leader) = self.brokers.clone().unwrap_or((vec![port], 0));
        let all = || vec![topic_name("t"), topic_name("other")];
        let names =
            request.topics.map_or_else(all, |t| t.into_iter().filter_map(|t| t.name).collect());
        let topics = names.into_iter().map(|name| {
            let topic = MetadataResponseTopic::default().with_name(Some(name.clone()));
            let Some(log) = self.log(&name) else {
                return topic.with_error_code(ResponseError::UnknownTopicOrPartition.code());
            };
            let partition = MetadataResponsePartition::default()
                .with_leader_epoch(log.epoch)
                .with_leader_id(BrokerId(leader));
            topic
                .with_partitions(vec![partition.with_replica_nodes([0, 1, 2].map(BrokerId).into())])
        });
        let brokers = (0..).zip(ports).map(|(id, port)| {
            let broker = MetadataResponseBroker::default().with_node_id(BrokerId(id));
            broker.with_host(text("127.0.0.1")).with_port(port.into())
        });
        MetadataResponse::default()
            .with_cluster_id(Some(text(&self.cluster_id)))
            .with_brokers(brokers.collect())
            .with_topics(topics.collect())
    }

    fn offsets(&self, request: ListOffsetsRequest) -> ListOffsetsResponse {
        use list_offsets_response::*;
        assert_eq!(request.replica_id.0, -1);
        let topics = request.topics.into_iter().map(|topic| {
            let log = self.log(&topic.name).cloned().unwrap_or_default();
            let offset = if topic.partitions[0].timestamp == -2 { log.start } else { log.end };
            let partition = ListOffsetsPartitionResponse::default().with_offset(offset);
            ListOffsetsTopicResponse::default()
                .with_name(topic.name)
                .with_partitions(vec![partition])
        });
        ListOffsetsResponse::default().with_topics(topics.collect())
    }

    fn fetch(&self, request: FetchRequest, version: i16) -> FetchResponse {
        use fetch_response::*;
        self.fetches.fetch_add(1, Ordering::Relaxed);
        let topics = request.topics.into_iter().map(|topic| {
            let (asked, data) = (&topic.partitions[0], PartitionData::default());
            assert_eq!(asked.current_leader_epoch, -1, "2.1's metadata may have stale epochs");
            let data = match self.log(&topic.topic) {
                None => data.with_error_code(ResponseError::UnknownTopicOrPartition.code()),
                Some(log) if !(log.start..=log.end).contains(&asked.fetch_offset) => {
                    data.with_error_code(ResponseError::OffsetOutOfRange.code())
                }
                Some(log) if version > 10 => {
                    data.with_high_watermark(log.end).with_preferred_read_replica(BrokerId(1))
                }
                Some(log) if self.withholds => data.with_high_watermark(log.end),
                Some(log) => {
                    let mut left =
                        log.batches.iter().filter(|(last, _)| *last >= asked.fetch_offset);
                    // One batch, and a fragment of the next.
                    let mut bytes = left.next().map(|(_, batch)| batch.clone()).unwrap_or_default();
                    bytes.extend(left.next().map_or(&[][..], |(_, batch)| &batch[..20]));
                    data.with_high_watermark(log.end)
                        .with_log_start_offset(log.start)
                        .with_records(Some(bytes.into()))
                }
            };
            FetchableTopicResponse::default().with_topic(topic.topic).with_partitions(vec![data])
        });
        FetchResponse::default().with_responses(topics.collect())
    }
}

fn versions(has_read_replicas: bool) -> ApiVersionsResponse {
    use ApiKey::*;
    let newest = [
        (ApiVersions, 2),
        (Metadata, 7),
        (Fetch, if has_read_replicas { 11 } else { 10 }),
        (ListOffsets, 4),
        (ListGroups, 2),
        (DescribeConfigs, 2),
    ];
    let api = |(key, max): (ApiKey, i16)| {
        api_versions_response::ApiVersion::default().with_api_key(key as i16).with_max_version(max)
    };
    ApiVersionsResponse::default().with_api_keys(newest.map(api).into())
}

fn configs(request: DescribeConfigsRequest, script: &Script) -> DescribeConfigsResponse {
    use describe_configs_response::*;
    let results = request.resources.into_iter().map(|resource| {
        let config = |(name, value): (&str, &str)| {
            DescribeConfigsResourceResult::default()
                .with_name(text(name))
                .with_value(Some(text(value)))
                .with_config_source(1)
        };
        let configs = [
            ("message.format.version", "2.0"),
            ("retention.ms", &script.retention_ms),
            ("cleanup.policy", &script.cleanup_policy),
        ];
        let configs = configs.into_iter().filter(|(_, value)| !value.is_empty());
        DescribeConfigsResult::default()
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name)
            .with_configs(configs.map(config).collect())
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}
