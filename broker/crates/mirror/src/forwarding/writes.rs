//! Passes writes on to the source's leaders, and holds them during a switch.
//!
//! A write is acknowledged only once the copy's high watermark has passed it. So every acknowledged
//! write lies below any cut, even one that a broker passes on after it has been cut off.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferry_client::{ClientError, Connection};
use ferry_metadata::ClusterImage;
use ferry_replica::Partition;
use ferry_wire::batch::BatchHeader;
use ferry_wire::clients::UseKind;
use ferry_wire::forwarding::SwitchPhase;
use ferry_wire::mirror::ForwardingState;
use ferry_wire::security::{Operation, ResourceType};
use ferry_wire::{ApiError, Offset, ProducerId, TopicPartition, text, topic_name};
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};

use super::Forwarder;
use super::direct_writes::AwaitedWrite;
use super::forgotten::ForgottenProducers;
use super::in_flight::Call;
use super::session::MovedClient;
use crate::channel::RETRY_PAUSE;
use crate::source::SourceCluster;

/// In later versions a transactional write adds its partition to the transaction by itself.
const LAST_VERSION_WITH_EXPLICIT_ADD: i16 = 11;
/// A write waits this long for its copy to run and for a way to the source's leader. The client's
/// later requests wait behind it.
const SENDING_PATIENCE: Duration = Duration::from_secs(10);

#[derive(PartialEq)]
enum WriteRoute {
    Local,
    Forward,
    Hold,
}

fn route(image: &ClusterImage, name: &TopicPartition) -> WriteRoute {
    let Some(topic) = image.topic(&name.topic) else { return WriteRoute::Local };
    let switch = image.forwarding_mirror().map(|mirror| &mirror.forwarding.switch);
    let is_held = switch.is_some_and(|switch| {
        matches!(switch.phase, SwitchPhase::Holding | SwitchPhase::Lifting)
            && switch.has_topic(&name.topic)
    });
    match topic.forwarding() {
        ForwardingState::Forwarded if is_held => WriteRoute::Hold,
        ForwardingState::Forwarded => WriteRoute::Forward,
        ForwardingState::Switched if topic.is_mirrored(name.partition) => WriteRoute::Hold,
        _ => WriteRoute::Local,
    }
}

/// Says which of a request's writes go to the source. No switch is decided while it lives.
pub struct WritePermit {
    image: Arc<ClusterImage>,
    calls: Vec<Call>,
}

impl WritePermit {
    pub fn forwards(&self, topic: &str) -> bool {
        !self.calls.is_empty() && self.image.is_forwarded(topic)
    }
}

/// One batch that has passed this cluster's checks, as the client sent it.
pub struct ForwardedWrite {
    pub partition: Arc<Partition>,
    pub records: Bytes,
}

#[derive(Clone, Copy)]
pub struct WriteOptions<'a> {
    pub acks: i16,
    pub transactional_id: Option<&'a str>,
    /// The client's version of Produce.
    pub version: i16,
    pub deadline: Instant,
}

pub struct SentWrite(oneshot::Receiver<(PartitionProduceResponse, i32)>);

impl SentWrite {
    /// Returns what to tell the client, and for how many milliseconds the source throttles it.
    pub async fn answer(self) -> (PartitionProduceResponse, i32) {
        self.0.await.unwrap_or_else(|_| (unknown_fate("This broker is stopping."), 0))
    }
}

/// A write between its checks and its answer.
struct Underway {
    partition: Arc<Partition>,
    records: Bytes,
    /// How many offsets it takes.
    count: i64,
    producer: ProducerId,
    answer: oneshot::Sender<(PartitionProduceResponse, i32)>,
}

impl Underway {
    fn refuse(self, kind: ResponseError, message: &str) {
        _ = self.answer.send((refusal(kind, message), 0));
    }
}

impl Forwarder {
    /// Waits while a switch holds any of the partitions. Returns `None` if that lasts past the
    /// deadline. The connection must then be closed, or its next write would overtake this one.
    pub async fn permit_writes(
        &self,
        partitions: &[TopicPartition],
        deadline: Instant,
    ) -> Option<WritePermit> {
        let mut image = self.image();
        loop {
            if partitions.iter().any(|name| route(&image, name) == WriteRoute::Hold) {
                self.hold(&image, deadline).await.then_some(())?;
                image = self.image();
                continue;
            }
            let topics = partitions.chunk_by(|a, b| a.topic == b.topic).map(|run| &run[0]);
            let forwarded = topics.filter(|name| route(&image, name) == WriteRoute::Forward);
            let calls = forwarded.map(|name| self.topic_calls.enter(name.topic.clone())).collect();
            let now = self.image();
            if Arc::ptr_eq(&image, &now) {
                return Some(WritePermit { image, calls });
            }
            image = now;
        }
    }

    /// Returns once the writes have left, so that the client's next ones follow them. Each gets an
    /// answer, in their order.
    pub async fn forward_writes(
        &self,
        permit: WritePermit,
        client: MovedClient<'_>,
        writes: Vec<ForwardedWrite>,
        options: WriteOptions<'_>,
    ) -> Vec<SentWrite> {
        let (mut sent, mut waiting) = (Vec::new(), Vec::new());
        let source = self.source_in(&permit.image).ok().flatten();
        for ForwardedWrite { partition, records } in writes {
            let (answer, receiver) = oneshot::channel();
            sent.push(SentWrite(receiver));
            let producer =
                BatchHeader::parse(&records).map_or(ProducerId::NONE, |it| it.producer_id());
            let mut write = Underway { partition, records, count: 0, producer, answer };
            match self.check_write(source.as_deref(), client, &write, options).await {
                Ok(count) => {
                    write.count = count;
                    waiting.push(write);
                }
                Err(error) if error.kind == ResponseError::NetworkException => {
                    write.refuse(NOT_STORED, &error.message);
                }
                Err(error) => write.refuse(error.kind, &error.message),
            }
        }
        let Some(source) = source else { return sent };
        let (permit, mut fresh) = (Arc::new(permit), false);
        let give_up = options.deadline.min(Instant::now() + SENDING_PATIENCE);
        while !waiting.is_empty() {
            let attempt = Attempt { source: &source, client, options, permit: &permit, give_up };
            let unsent = self.try_to_send(attempt, std::mem::take(&mut waiting), fresh).await;
            let is_late = Instant::now() + RETRY_PAUSE >= give_up;
            for (write, cause) in unsent {
                if let Err(error) = write.partition.leadership() {
                    write.refuse(error.kind, &error.message);
                } else if is_late || !self.image().is_forwarded(&write.partition.name().topic) {
                    write.refuse(NOT_STORED, &cause);
                } else {
                    waiting.push(write);
                }
            }
            if std::mem::replace(&mut fresh, true) && !waiting.is_empty() {
                sleep(RETRY_PAUSE).await;
            }
        }
        sent
    }

    /// Returns how many offsets the write takes.
    async fn check_write(
        &self,
        source: Option<&SourceCluster>,
        client: MovedClient<'_>,
        write: &Underway,
        options: WriteOptions<'_>,
    ) -> Result<i64, ApiError> {
        let refused = |kind, message: &str| ApiError::new(kind, message);
        let source = source.ok_or_else(|| refused(NOT_STORED, "The mirror cannot run."))?;
        let batch = BatchHeader::parse(&write.records)
            .map_err(|error| refused(ResponseError::CorruptMessage, &error.to_string()))?;
        let topic = &*write.partition.name().topic;
        self.rights.check(source, client, (Operation::Write, ResourceType::Topic, topic)).await?;
        // Each cluster tells retries by the producer id, which the source may have given another.
        let is_too_old = match options.transactional_id.filter(|_| batch.is_transactional()) {
            Some(id) => {
                let right = (Operation::Write, ResourceType::TransactionalId, id);
                self.rights.check(source, client, right).await?;
                options.version > LAST_VERSION_WITH_EXPLICIT_ADD
            }
            None => batch.producer_id().known().is_some_and(|id| id.range().is_none()),
        };
        if is_too_old {
            let message = format!(
                "Topic '{topic}' is forwarded to the mirror's source, and this producer started \
                 too early for that. Restart it."
            );
            return Err(refused(ResponseError::PolicyViolation, &message));
        }
        self.sessions.note_use(client, UseKind::Produce, topic);
        Ok(i64::from(batch.last_offset_delta()) + 1)
    }

    /// Returns the writes that have not been sent, each with the reason.
    async fn try_to_send(
        &self,
        attempt: Attempt<'_>,
        writes: Vec<Underway>,
        fresh: bool,
    ) -> Vec<(Underway, String)> {
        let Attempt { source, client, give_up, .. } = attempt;
        let names = Vec::from_iter(writes.iter().map(|write| write.partition.name().clone()));
        let located = timeout_at(give_up, source.cluster.leader_addresses(&names, fresh)).await;
        let located = match located {
            Ok(Ok(addresses)) => addresses,
            Ok(Err(error)) => return unsent(writes, &error),
            Err(_) => return unsent(writes, &"it does not answer"),
        };
        let (mut by_leader, mut left) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (write, address) in writes.into_iter().zip(located) {
            match address {
                // A write that could not be acknowledged would be stored again with each retry.
                Ok(_) if !self.leader.is_confirmed(write.partition.name()) => {
                    let cause = "The copy is not running; see kafka-cluster-mirrors --describe.";
                    left.push((write, cause.to_owned()));
                }
                Ok(address) => by_leader.entry(address).or_default().push(write),
                Err(error) => left.extend(unsent(vec![write], &error)),
            }
        }
        for (address, writes) in by_leader {
            match timeout_at(give_up, self.sessions.connection(source, client, &address)).await {
                Ok(Ok(connection)) => left.extend(self.send(attempt, &connection, writes).await),
                Ok(Err(error)) => left.extend(unsent(writes, &error)),
                Err(_) => left.extend(unsent(writes, &format!("{address} does not answer"))),
            }
        }
        left
    }

    async fn send(
        &self,
        Attempt { source, options, permit, .. }: Attempt<'_>,
        connection: &Connection,
        mut writes: Vec<Underway>,
    ) -> Vec<(Underway, String)> {
        let begin = |write: &Underway| {
            let copied = write.partition.reader().offsets().high_watermark;
            self.direct_writes.begin_write(write.partition.name(), copied)
        };
        let awaited = Vec::from_iter(writes.iter().map(begin));
        let left = options.deadline.saturating_duration_since(Instant::now());
        let request = request(&writes, options, left);
        let dispatched = async {
            let newest = LAST_VERSION_WITH_EXPLICIT_ADD;
            let version = connection.version_up_to::<ProduceRequest>(newest)?;
            connection.dispatch(&request, version, left).await
        };
        let reply = match dispatched.await {
            Ok(reply) => reply,
            Err(error) => return unsent(writes, &error),
        };
        writes.iter_mut().for_each(|write| write.records = Bytes::new());
        // It is a task of its own, so that a client that is slow to read cannot hold up a switch.
        let writes = writes.into_iter().zip(awaited).collect();
        let (source, forgotten) = (source.clone(), self.forgotten.clone());
        let answering = answer(source, forgotten, permit.clone(), writes, reply, options.deadline);
        self.lifetime.spawn(answering);
        Vec::new()
    }
}

#[derive(Clone, Copy)]
struct Attempt<'a> {
    source: &'a Arc<SourceCluster>,
    client: MovedClient<'a>,
    options: WriteOptions<'a>,
    permit: &'a Arc<WritePermit>,
    give_up: Instant,
}

fn unsent(writes: Vec<Underway>, cause: &dyn std::fmt::Display) -> Vec<(Underway, String)> {
    let cause = format!("The mirror's source cannot be reached: {cause}.");
    writes.into_iter().map(|write| (write, cause.clone())).collect()
}

fn request(writes: &[Underway], options: WriteOptions<'_>, timeout: Duration) -> ProduceRequest {
    let topics = writes.chunk_by(|a, b| a.partition.name().topic == b.partition.name().topic);
    let topics = topics.map(|writes| {
        let partitions = writes.iter().map(|write| {
            let data = PartitionProduceData::default().with_records(Some(write.records.clone()));
            data.with_index(write.partition.name().partition)
        });
        TopicProduceData::default()
            .with_name(topic_name(&writes[0].partition.name().topic))
            .with_partition_data(partitions.collect())
    });
    ProduceRequest::default()
        // A switch must know when a write has landed, even if its client does not care.
        .with_acks(if options.acks == 0 { 1 } else { options.acks })
        .with_transactional_id(options.transactional_id.map(|id| text(id).into()))
        .with_timeout_ms(i32::try_from(timeout.as_millis()).unwrap_or(i32::MAX))
        .with_topic_data(topics.collect())
}

async fn answer(
    source: Arc<SourceCluster>,
    forgotten: Arc<ForgottenProducers>,
    permit: Arc<WritePermit>,
    writes: Vec<(Underway, AwaitedWrite)>,
    reply: BoxFuture<'static, Result<ProduceResponse, ClientError>>,
    deadline: Instant,
) {
    let (reply, cause) = match timeout_at(deadline, reply).await {
        Ok(Ok(reply)) => (reply, "The source has not answered for this partition.".to_owned()),
        Ok(Err(error)) => (ProduceResponse::default(), format!("The source failed: {error}.")),
        Err(_) => (ProduceResponse::default(), "The source has not answered in time.".to_owned()),
    };
    let mut answers = BTreeMap::new();
    for topic in &reply.responses {
        for answer in &topic.partition_responses {
            answers.insert(TopicPartition::new(topic.name.as_str(), answer.index), answer);
        }
    }
    for (write, mut awaited) in writes {
        let name = write.partition.name();
        let theirs = answers.remove(name);
        let refused = theirs.and_then(|it| ResponseError::try_from_code(it.error_code));
        if theirs.is_some() {
            forgotten.note(name, write.producer, refused);
        }
        let answer = match (theirs, refused) {
            (Some(theirs), None) => {
                let offsets = Offset(theirs.base_offset)..Offset(theirs.base_offset) + write.count;
                awaited.offsets = Some(offsets.clone());
                drop(awaited);
                let copy = copied(&permit.image, &write.partition, offsets.end);
                match timeout_at(deadline, copy).await {
                    Ok(true) => passed_on(theirs),
                    _ => unknown_fate("The source has the write, and the copy has not got it."),
                }
            }
            (Some(_), Some(kind)) if may_be_fence(&source, name, kind, deadline).await => {
                refusal(NOT_STORED, "The source may be fenced for a switch.")
            }
            (Some(theirs), Some(kind)) if !is_about_the_way(kind) => passed_on(theirs),
            (_, refused) => {
                source.cluster.forget_leaders([name]);
                let said = refused.map(|kind| format!("The source answered {kind}."));
                unknown_fate(said.as_deref().unwrap_or(&cause))
            }
        };
        _ = write.answer.send((answer, reply.throttle_time_ms));
    }
}

/// A broker that is cut off from the controller forwards through a switch that it has not heard of.
/// Clients would not retry what the fence answers.
async fn may_be_fence(
    source: &SourceCluster,
    name: &TopicPartition,
    refusal: ResponseError,
    deadline: Instant,
) -> bool {
    use ResponseError::{MessageTooLarge, TopicAuthorizationFailed};
    if !matches!(refusal, MessageTooLarge | TopicAuthorizationFailed) {
        return false;
    }
    let is_current = timeout_at(deadline, source.channel.controller.catch_up()).await == Ok(true);
    if !is_current || route(&source.channel.metadata.image(), name) != WriteRoute::Forward {
        return true;
    }
    // The write's permit keeps the next switch from raising its fence meanwhile.
    timeout_at(deadline, source.lift_late_fence(Some(&name.topic))).await != Ok(Ok(false))
}

/// Such an error would make the client doubt its way to this broker. It can follow an append.
fn is_about_the_way(kind: ResponseError) -> bool {
    use ResponseError::*;
    matches!(
        kind,
        NotLeaderOrFollower | LeaderNotAvailable | KafkaStorageError | UnknownTopicOrPartition
    )
}

/// Waits for the copy to reach `end`. Returns false if this broker can no longer tell.
async fn copied(sent_under: &ClusterImage, partition: &Partition, end: Offset) -> bool {
    let topic = sent_under.topic(&partition.name().topic);
    let run = topic.and_then(|topic| topic.mirror.as_ref()).map(|mirror| mirror.run);
    loop {
        let changed = partition.changed();
        // It is read first, since after a stop other records come to lie at these offsets.
        let high_watermark = partition.reader().offsets().high_watermark;
        let Ok(leadership) = partition.leadership() else { return false };
        let now = leadership.topic.mirror.as_ref();
        if !now.is_some_and(|it| Some(it.run) == run && it.forwarding == ForwardingState::Forwarded)
        {
            return false;
        }
        if high_watermark >= end {
            return true;
        }
        changed.await;
    }
}

/// Every client retries this error, and none takes it for a lost leader.
const NOT_STORED: ResponseError = ResponseError::NotEnoughReplicas;

/// Leaves out the hint at a leader, which is one of the source's brokers.
fn passed_on(theirs: &PartitionProduceResponse) -> PartitionProduceResponse {
    theirs.clone().with_current_leader(Default::default())
}

fn unknown_fate(message: &str) -> PartitionProduceResponse {
    refusal(ResponseError::RequestTimedOut, message)
}

fn refusal(kind: ResponseError, message: &str) -> PartitionProduceResponse {
    PartitionProduceResponse::default()
        .with_error_code(kind.code())
        .with_error_message(Some(text(message)))
        .with_base_offset(Offset::NONE.0)
}
