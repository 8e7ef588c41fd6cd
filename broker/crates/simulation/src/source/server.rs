//! The source's two brokers, which answer what a mirror asks.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferry_env::net::{ByteStream, Listener};
use ferry_mirror::calls::{MirrorHistoryRequest, MirrorHistoryResponse, TopicHistory};
use ferry_wire::frame::{RequestPrefix, decode_request, encode_response};
use ferry_wire::{LeaderEpoch, Offset, TopicId, random_uuid, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult,
};
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::{
    EpochEndOffset as DivergingEpoch, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use parking_lot::{Mutex, MutexGuard};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::{Source, TOPIC};
use crate::client::Answer;
use crate::machine::process::{Host, Process};

pub const ADDRESS: &str = "127.0.1.100:9000,127.0.1.100:9001";
const FIRST_PORT: u16 = 9000;
const BROKERS: [i32; 2] = [0, 1];
const EARLIEST: i64 = -2;
const LATEST: i64 = -1;

/// Each API with its newest version in Kafka 2.1, and in a source of today.
const APIS: [(i16, i16, i16); 8] = [
    (ApiVersionsRequest::KEY, 2, 3),
    (MetadataRequest::KEY, 7, 12),
    (FetchRequest::KEY, 10, 13),
    (ListOffsetsRequest::KEY, 4, 7),
    (OffsetForLeaderEpochRequest::KEY, 2, 4),
    (DescribeConfigsRequest::KEY, 2, 4),
    (ListGroupsRequest::KEY, 2, 4),
    (MirrorHistoryRequest::KEY, -1, 0),
];

pub struct SourceServer {
    source: Mutex<Source>,
    topic_id: TopicId,
    changed: Notify,
    process: Mutex<Option<Arc<Process>>>,
}

impl SourceServer {
    pub fn start() -> &'static Self {
        let (source, topic_id) = (Mutex::new(Source::new()), TopicId(random_uuid()));
        let server = &*Box::leak(Box::new(Self {
            source,
            topic_id,
            changed: Notify::new(),
            process: Mutex::new(None),
        }));
        server.boot();
        server
    }

    pub fn state(&self) -> MutexGuard<'_, Source> {
        self.source.lock()
    }

    pub fn change(&self, what: &str, change: impl FnOnce(&mut Source)) {
        let mut source = self.state();
        change(&mut source);
        let Source { start, high_watermark, end, epoch, .. } = *source;
        tracing::info!("source: {what}; it has {start}..{high_watermark}..{end} in epoch {epoch}");
        self.changed.notify_waiters();
    }

    pub fn boot(&'static self) {
        self.process.lock().get_or_insert_with(|| {
            Process::start(Host::SOURCE, |_| async {
                _ = tokio::join!(self.listen(0), self.listen(1))
            })
        });
    }

    pub fn kill(&self) {
        tracing::info!("source: it is down");
        self.process.lock().take().inspect(|process| process.kill());
    }

    async fn listen(&'static self, broker: i32) {
        let mut listener = Listener::bind("", FIRST_PORT + broker as u16).await.unwrap();
        while let Ok((socket, _)) = listener.accept().await {
            ferry_env::spawn(self.serve(broker, socket.into()));
        }
    }

    async fn serve(
        &self,
        broker: i32,
        ByteStream { mut input, mut output }: ByteStream,
    ) -> std::io::Result<()> {
        loop {
            let mut frame = vec![0; input.read_u32().await? as usize];
            input.read_exact(&mut frame).await?;
            output.write_all(&self.answer(broker, frame.into()).await).await?;
        }
    }

    async fn answer(&self, broker: i32, frame: Bytes) -> Bytes {
        let RequestPrefix { api_key, version, correlation_id } =
            RequestPrefix::peek(&frame).unwrap();
        macro_rules! answer {
            ($($type:ident($request:pat) => $response:expr,)*) => {
                match api_key {
                    $($type::KEY => {
                        let (_, $request) = decode_request::<$type>(frame, version).unwrap();
                        encode_response(&$response, version, correlation_id).unwrap()
                    })*
                    _ => panic!("the source was sent API {api_key}, which it does not advertise"),
                }
            };
        }
        answer! {
            ApiVersionsRequest(_) => self.versions(),
            MetadataRequest(request) => self.metadata(request),
            FetchRequest(request) => self.fetch(broker, request).await,
            ListOffsetsRequest(request) => self.list_offsets(broker, request),
            OffsetForLeaderEpochRequest(request) => self.end_of_epoch(broker, request),
            DescribeConfigsRequest(request) => self.configs(request),
            ListGroupsRequest(_) => ListGroupsResponse::default(),
            MirrorHistoryRequest(_) => self.history(),
        }
    }

    fn versions(&self) -> ApiVersionsResponse {
        let is_old = self.state().is_old;
        let apis = APIS.map(|(key, old, new)| {
            ApiVersion::default().with_api_key(key).with_max_version(if is_old { old } else { new })
        });
        ApiVersionsResponse::default()
            .with_api_keys(apis.into_iter().filter(|it| it.max_version >= 0).collect())
    }

    fn metadata(&self, request: MetadataRequest) -> MetadataResponse {
        let source = self.state();
        let replicas = Vec::from(BROKERS.map(BrokerId));
        let partition = MetadataResponsePartition::default()
            .with_leader_id(source.leader.into())
            .with_leader_epoch(source.epoch.0)
            .with_replica_nodes(replicas.clone())
            .with_isr_nodes(replicas);
        let asked =
            request.topics.map(|topics| topics.into_iter().filter_map(|it| it.name).collect());
        let topics = asked.unwrap_or(vec![topic_name(TOPIC)]).into_iter().map(|name| {
            let topic = MetadataResponseTopic::default().with_name(Some(name.clone()));
            if name.as_str() == TOPIC {
                topic.with_topic_id(self.topic_id.0).with_partitions(vec![partition.clone()])
            } else {
                topic.with_error_code(ResponseError::UnknownTopicOrPartition.code())
            }
        });
        let brokers = BROKERS.map(|id| {
            MetadataResponseBroker::default()
                .with_node_id(id.into())
                .with_host(text(Host::SOURCE.ip().to_string()))
                .with_port(i32::from(FIRST_PORT) + id)
        });
        MetadataResponse::default()
            .with_cluster_id(Some(text("source")))
            .with_brokers(brokers.into())
            .with_topics(topics.collect())
    }

    async fn fetch(&self, broker: i32, request: FetchRequest) -> FetchResponse {
        let (topic, asked) = (&request.topics[0], &request.topics[0].partitions[0]);
        let read = || self.state().read(broker, asked);
        let mut answer = read();
        if answer.as_ref().is_ok_and(|it| it.records.as_ref().is_some_and(Bytes::is_empty)) {
            let _either =
                timeout(Duration::from_millis(request.max_wait_ms as u64), self.changed.notified())
                    .await;
            answer = read();
        }
        let answer =
            answer.unwrap_or_else(|error| PartitionData::default().with_error_code(error.code()));
        let topic = FetchableTopicResponse::default()
            .with_topic(topic.topic.clone())
            .with_topic_id(topic.topic_id);
        FetchResponse::default().with_responses(vec![topic.with_partitions(vec![answer])])
    }

    fn list_offsets(&self, broker: i32, request: ListOffsetsRequest) -> ListOffsetsResponse {
        let (source, asked) = (self.state(), &request.topics[0].partitions[0]);
        let offset = source.check_leader(broker, asked.current_leader_epoch).and_then(|()| {
            match asked.timestamp {
                EARLIEST => Ok(source.start),
                _ if source.high_watermark < source.committed => {
                    Err(ResponseError::OffsetNotAvailable)
                }
                LATEST => Ok(source.high_watermark),
                time => {
                    let found = source.visible().find(|it| it.batch().max_timestamp().0 >= time);
                    Ok(found.map_or(Offset::NONE, |it| it.id.base.max(source.start)))
                }
            }
        });
        let answer = ListOffsetsPartitionResponse::default()
            .with_error_code(offset.err().map_or(0, |error| error.code()))
            .with_offset(offset.unwrap_or(Offset::NONE).0);
        let topic = ListOffsetsTopicResponse::default().with_name(topic_name(TOPIC));
        ListOffsetsResponse::default().with_topics(vec![topic.with_partitions(vec![answer])])
    }

    fn end_of_epoch(
        &self,
        broker: i32,
        request: OffsetForLeaderEpochRequest,
    ) -> OffsetForLeaderEpochResponse {
        let (source, asked) = (self.state(), &request.topics[0].partitions[0]);
        let end = source.epochs.end_of(LeaderEpoch(asked.leader_epoch), source.end);
        let answer = match (source.check_leader(broker, asked.current_leader_epoch), end) {
            (Err(error), _) => EpochEndOffset::default().with_error_code(error.code()),
            (_, None) => EpochEndOffset::default(),
            (_, Some(end)) => EpochEndOffset::default()
                .with_leader_epoch(end.epoch.0)
                .with_end_offset(end.end_offset.0),
        };
        let topic = OffsetForLeaderTopicResult::default().with_topic(topic_name(TOPIC));
        OffsetForLeaderEpochResponse::default()
            .with_topics(vec![topic.with_partitions(vec![answer])])
    }

    fn configs(&self, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
        let policy = if self.state().is_old { "delete" } else { "compact,delete" };
        let set_on_the_topic = 1;
        // A promoted topic takes the source's minimum, on which the budget of faults rests.
        let configs =
            [("cleanup.policy", policy), ("min.insync.replicas", "2")].map(|(key, value)| {
                DescribeConfigsResourceResult::default()
                    .with_name(text(key))
                    .with_value(Some(text(value)))
                    .with_config_source(set_on_the_topic)
            });
        let results = request.resources.into_iter().map(|resource| {
            DescribeConfigsResult::default()
                .with_resource_type(resource.resource_type)
                .with_resource_name(resource.resource_name)
                .with_configs(configs.to_vec())
        });
        DescribeConfigsResponse::default().with_results(results.collect())
    }

    fn history(&self) -> MirrorHistoryResponse {
        let topics = self.state().takeover.map(|cut| TopicHistory {
            name: TOPIC.into(),
            mirror: "back".into(),
            source_topic_id: self.topic_id,
            stopped: true,
            cuts: vec![cut],
        });
        MirrorHistoryResponse { topics: Vec::from_iter(topics), ..Default::default() }
    }
}

impl Source {
    fn visible(&self) -> impl Iterator<Item = &crate::log_files::StoredBatch> {
        self.batches.iter().filter(|batch| batch.id.next <= self.high_watermark)
    }

    fn check_leader(&self, broker: i32, expected_epoch: i32) -> Answer<()> {
        match LeaderEpoch(expected_epoch).known() {
            Some(epoch) if epoch < self.epoch => Err(ResponseError::FencedLeaderEpoch),
            Some(epoch) if epoch > self.epoch => Err(ResponseError::UnknownLeaderEpoch),
            _ if broker != self.leader => Err(ResponseError::NotLeaderOrFollower),
            _ => Ok(()),
        }
    }

    fn read(&self, broker: i32, asked: &FetchPartition) -> Answer<PartitionData> {
        self.check_leader(broker, asked.current_leader_epoch)?;
        let offset = Offset(asked.fetch_offset);
        let answer = PartitionData::default()
            .with_log_start_offset(self.start.0)
            .with_high_watermark(self.high_watermark.0)
            .with_last_stable_offset(self.high_watermark.0);
        if offset < self.start {
            return Err(ResponseError::OffsetOutOfRange);
        }
        if let Some(last_epoch) = LeaderEpoch(asked.last_fetched_epoch).known() {
            let end =
                self.epochs.end_of(last_epoch, self.end).ok_or(ResponseError::OffsetOutOfRange)?;
            if end.epoch < last_epoch || end.end_offset < offset {
                let diverging = DivergingEpoch::default()
                    .with_epoch(end.epoch.0)
                    .with_end_offset(end.end_offset.0);
                return Ok(answer.with_diverging_epoch(diverging).with_records(None));
            }
        }
        if offset > self.end {
            return Err(ResponseError::OffsetOutOfRange);
        }
        // Replies are short, so that a copy is often in the middle of the log.
        let wanted =
            self.visible().filter(|batch| batch.id.next > offset).take(rand::random_range(1..8));
        Ok(answer.with_records(Some(
            Vec::from_iter(wanted.map(|batch| &batch.bytes[..])).concat().into(),
        )))
    }
}
