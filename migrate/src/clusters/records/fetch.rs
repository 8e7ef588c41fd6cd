//! The proof's own fetches. One exchange asks a leader on each side for the same offsets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{AbortedTransaction, ClientConfig, ClientError, Connection, ReplyBuffers};
use ferry_wire::{Offset, ProducerId, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use parking_lot::Mutex;

use super::batches::{self, Outcome, Reply};
use super::frames::{Frame, most_records, size_before};
use super::task::{Read, Task};
use crate::clusters::migration::Migration;
use crate::playbook::Side;

/// In later versions a leader may name another replica to read from, in place of any records.
const NEWEST_VERSION: i16 = 10;
/// The records are there already. But Kafka before 3.8 gives a read from its remote store only as
/// long as the fetch waits.
const WAIT: Duration = Duration::from_millis(500);

/// The connections of a comparison, which the next one can use again. Clones share them.
#[derive(Clone)]
pub struct Fetchers([Arc<Pool>; 2]);

struct Pool {
    side: Side,
    config: ClientConfig,
    idle: Mutex<HashMap<String, Vec<Connection>>>,
}

/// Partitions that have the same two leaders, and are read at the same level of isolation.
pub struct Exchange {
    /// They are in the order of `SIDES`.
    pub leaders: [String; 2],
    pub tasks: Vec<(Task, Read)>,
    /// The most that either side may send, unless a single batch is larger.
    pub size: usize,
}

/// What became of one partition in an exchange.
pub enum Fate {
    Compared(Outcome),
    /// A quota of this side let nothing through.
    Throttled(Side),
    /// The leader could not be asked, or does not lead any more.
    Troubled(Side, ClientError),
}

#[derive(Default)]
pub struct Exchanged {
    pub fates: Vec<(Task, Fate)>,
    pub largest_batch: usize,
    /// The most records that one batch had.
    pub fullest_batch: i64,
}

/// Why a partition has no reply.
#[derive(Clone)]
enum Refusal {
    Throttled(Side),
    Troubled(Side, ClientError),
    /// librdkafka gets the same answer, and its reader knows what each one means.
    Other,
}

/// A partition in a request, and how many bytes it may get.
type Wanted<'a> = (&'a (Task, Read), usize);

impl Fetchers {
    pub fn new(migration: &Migration<'_>) -> Self {
        Self([&migration.source, &migration.destination].map(|cluster| {
            let mut config = cluster.client.config().clone();
            config.reply_buffers = Some(ReplyBuffers::default());
            Arc::new(Pool { side: cluster.side, config, idle: Mutex::default() })
        }))
    }

    /// A comparison ends with a few large replies. If their memory were kept from one comparison to
    /// the next, every buffer would come to be that large.
    pub fn release_buffers(&self) {
        let buffers = self.0.iter().flat_map(|pool| &pool.config.reply_buffers);
        buffers.for_each(ReplyBuffers::release);
    }

    /// The destination is asked first. The source then sends just as many bytes, so that no byte
    /// crosses its link, or counts against its quota, in vain.
    pub async fn exchange(self, Exchange { leaders, tasks, size }: Exchange) -> Exchanged {
        let [source, destination] = &self.0;
        let wanted = Vec::from_iter(tasks.iter().map(|task| (task, size)));
        let copies = destination.fetch(&leaders[1], &wanted, size).await;
        let sizes = tasks.iter().zip(&copies).map(|((task, read), copy)| {
            copy.as_ref().map_or(0, |copy| size_before(&copy.records, task.limit(*read)))
        });
        let sizes = Vec::from_iter(sizes);
        let wanted = tasks.iter().zip(sizes.iter().copied()).filter(|(_, size)| *size > 0);
        let originals =
            source.fetch(&leaders[0], &Vec::from_iter(wanted), sizes.iter().sum()).await;
        let mut originals = originals.into_iter();

        let mut exchanged = Exchanged::default();
        for (((mut task, read), copy), size) in tasks.into_iter().zip(copies).zip(sizes) {
            let original = if size > 0 { originals.next() } else { None };
            let is_first = exchanged.fates.is_empty();
            let fullest = copy.as_ref().map_or(0, |copy| most_records(&copy.records));
            exchanged.fullest_batch = exchanged.fullest_batch.max(fullest);
            let first = copy.iter().flat_map(|copy| Frame::at_front_of(&copy.records));
            let first = first.map(|batch| batch.bytes.len());
            exchanged.largest_batch = first.fold(exchanged.largest_batch, usize::max);
            let fate = match (original.unwrap_or_else(|| Ok(Reply::default())), copy) {
                (Ok(original), Ok(copy)) => {
                    match batches::compare(&mut task, read, &[original, copy]) {
                        // A leader always has room for a batch of the first partition.
                        Outcome::Starved if is_first => leave_to_librdkafka(&mut task, read),
                        outcome => Fate::Compared(outcome),
                    }
                }
                (Err(refusal), _) | (_, Err(refusal)) => match refusal {
                    Refusal::Throttled(side) => Fate::Throttled(side),
                    Refusal::Troubled(side, error) => Fate::Troubled(side, error),
                    Refusal::Other => leave_to_librdkafka(&mut task, read),
                },
            };
            exchanged.fates.push((task, fate));
        }
        exchanged
    }
}

fn leave_to_librdkafka(task: &mut Task, read: Read) -> Fate {
    task.decode_past(read, read.from);
    Fate::Compared(Outcome::Advanced)
}

impl Pool {
    /// Answers for each of `wanted`, in their order.
    async fn fetch(
        &self,
        address: &str,
        wanted: &[Wanted<'_>],
        size: usize,
    ) -> Vec<Result<Reply, Refusal>> {
        if wanted.is_empty() {
            return Vec::new();
        }
        let answers = self.send(address, wanted, size).await;
        answers.unwrap_or_else(|error| vec![Err(Refusal::Troubled(self.side, error)); wanted.len()])
    }

    async fn send(
        &self,
        address: &str,
        wanted: &[Wanted<'_>],
        size: usize,
    ) -> Result<Vec<Result<Reply, Refusal>>, ClientError> {
        let connection = match self.take_idle(address) {
            Some(connection) => connection,
            None => Connection::connect(address, &self.config).await?,
        };
        let version = connection.version_up_to::<FetchRequest>(NEWEST_VERSION)?;
        let response = connection.send_waiting(&request(wanted, size), version, WAIT).await?;
        self.idle.lock().entry(address.to_owned()).or_default().push(connection);
        ClientError::check(address, response.error_code, None)?;

        let is_throttled = response.throttle_time_ms > 0;
        let mut found = HashMap::new();
        for topic in &response.responses {
            let name = topic.topic.as_str();
            found.extend(topic.partitions.iter().map(|data| ((name, data.partition_index), data)));
        }
        let answer = |((task, _), _): &Wanted<'_>| {
            let data = found.get(&(&*task.partition.topic, task.partition.partition));
            let has_records = |data: &&&PartitionData| data.records.iter().any(|it| !it.is_empty());
            if is_throttled && data.filter(has_records).is_none() {
                return Err(Refusal::Throttled(self.side));
            }
            self.reply(task, data.ok_or(Refusal::Other)?)
        };
        Ok(wanted.iter().map(answer).collect())
    }

    fn take_idle(&self, address: &str) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let connections = idle.get_mut(address)?;
        connections.retain(|connection| !connection.is_closed());
        connections.pop()
    }

    fn reply(&self, task: &Task, data: &PartitionData) -> Result<Reply, Refusal> {
        use ResponseError::{
            LeaderNotAvailable, NotLeaderOrFollower, OffsetNotAvailable, ReplicaNotAvailable,
            UnknownTopicOrPartition,
        };
        match ResponseError::try_from_code(data.error_code) {
            None => {}
            Some(
                kind @ (LeaderNotAvailable
                | NotLeaderOrFollower
                | OffsetNotAvailable
                | ReplicaNotAvailable
                | UnknownTopicOrPartition),
            ) => {
                let error = ClientError::refused(&task.partition, kind);
                return Err(Refusal::Troubled(self.side, error));
            }
            Some(_) => return Err(Refusal::Other),
        }
        let aborted = data.aborted_transactions.iter().flatten().map(|it| AbortedTransaction {
            producer_id: ProducerId(it.producer_id.0),
            first_offset: Offset(it.first_offset),
        });
        Ok(Reply { records: data.records.clone().unwrap_or_default(), aborted: aborted.collect() })
    }
}

/// Keeps the order of `wanted`, which is the one in which a leader fills its reply.
fn request(wanted: &[Wanted<'_>], size: usize) -> FetchRequest {
    let bytes = |size: usize| i32::try_from(size).unwrap_or(i32::MAX);
    let runs = wanted.chunk_by(|((a, _), _), ((b, _), _)| a.partition.topic == b.partition.topic);
    let topics = runs.map(|run| {
        let partitions = run.iter().map(|((task, read), size)| {
            FetchPartition::default()
                .with_partition(task.partition.partition)
                .with_fetch_offset(read.from.0)
                .with_partition_max_bytes(bytes(*size))
        });
        let ((first, _), _) = run[0];
        let topic = FetchTopic::default().with_topic(topic_name(&first.partition.topic));
        topic.with_partitions(partitions.collect())
    });
    let is_committed = wanted.iter().any(|((_, read), _)| read.is_committed);
    FetchRequest::default()
        .with_max_bytes(bytes(size))
        .with_min_bytes(1)
        .with_max_wait_ms(WAIT.as_millis() as i32)
        .with_isolation_level(is_committed.into())
        .with_topics(topics.collect())
}
