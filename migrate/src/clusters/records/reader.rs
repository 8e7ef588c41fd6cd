//! Reads a partition through librdkafka, so that the proof shares no code with the copy.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::{Duration, Instant};

use ferry_client::{ClientError, Cluster as ClusterClient, Isolation, OffsetSpec};
use ferry_wire::{Offset, TopicPartition};
use kafka_protocol::ResponseError;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, TopicPartitionList};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::headers::{parts, unless_malformed};
use super::raw::{self, RecordHeader, Rest};
use crate::clusters::cluster::Cluster;
use crate::clusters::librdkafka::{self, LastError};
use crate::failure::Failure;
use crate::finding::Finding;
use crate::playbook::Side;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// After this long without a record, the log is asked whether one is still to come.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// How long that answer is waited for, before librdkafka gets its turn again.
const LOOK_TIMEOUT: Duration = Duration::from_secs(5);
/// It is long enough for a `read_committed` reader to pass gigabytes of aborted records in silence.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const CANCELLED: &str = "the check was cancelled";

/// A reader holds at most its queue and one fetch, which the relay keeps small once decompressed.
const SETTINGS: [(&str, &str); 8] = [
    // librdkafka assigns nothing without one. It is never joined, and never committed to.
    ("group.id", "ferry-migrate-verify"),
    ("auto.offset.reset", "error"),
    ("check.crcs", "true"),
    ("enable.partition.eof", "true"),
    ("queued.min.messages", "10000"),
    ("queued.max.messages.kbytes", "2048"),
    ("receive.message.max.bytes", "1073741824"),
    ("fetch.queue.backoff.ms", "2"),
];

/// The sizes that a fetch may have. One of 1 brings a single batch.
const FETCH_SIZES: [usize; 4] = [512 << 10, 64 << 10, 8 << 10, 1];
/// A stretch of no more offsets than this does without the largest size.
const BRIEF_OFFSETS: i64 = 1000;
/// Requests shrink after this long without a record, if the log does have one to give.
const REFUSED_TIME: Duration = Duration::from_secs(5);

/// How librdkafka fetches.
#[derive(Clone, Copy)]
struct Pace {
    /// It is an index into `FETCH_SIZES`.
    size: usize,
    /// The records to be read are all there, and a fetch that waits holds up the next partition.
    /// But before Kafka 3.8, a read from tiered storage gets only as long as the fetch waits.
    is_patient: bool,
}

/// Why a comparison ended early.
pub enum Halt {
    Differs(Finding),
    /// Retention took the offset that was being read. The log now starts here.
    Trimmed(Offset),
    Failed(Failure),
}

pub struct RecordReader {
    side: Side,
    client: ClusterClient,
    isolation: Isolation,
    /// How long errors may go on, as for any other call to this cluster.
    patience: Duration,
    cancel: CancellationToken,
    /// There is one for each pace. It is made when first needed, since it costs threads and
    /// connections.
    consumers: [[OnceCell<BaseConsumer<LastError>>; 2]; FETCH_SIZES.len()],
    /// The largest size that a quota lets through. Kafka 2.1 never sends a reply that is larger
    /// than a window of its quota.
    size_for_quota: Cell<usize>,
}

impl Drop for RecordReader {
    fn drop(&mut self) {
        // librdkafka's close has no time-out, and no result depends on it.
        let consumers = std::mem::take(&mut self.consumers);
        std::thread::spawn(move || drop(consumers));
    }
}

impl RecordReader {
    pub fn new(cluster: &Cluster, committed_only: bool, cancel: &CancellationToken) -> Self {
        Self {
            side: cluster.side,
            client: cluster.client.clone(),
            isolation: if committed_only {
                Isolation::ReadCommitted
            } else {
                Isolation::ReadUncommitted
            },
            patience: cluster.client.config().api_timeout,
            cancel: cancel.clone(),
            consumers: Default::default(),
            size_for_quota: Cell::new(0),
        }
    }

    /// The records from `from` up to, but without, `to`. The log must reach `to` already. Call it
    /// on one of tokio's blocking threads.
    pub fn read<'a>(
        &'a self,
        partition: &'a TopicPartition,
        from: Offset,
        to: Offset,
    ) -> Result<Cursor<'a>, Halt> {
        let size = self.size_for_quota.get();
        let pace =
            Pace { size: size.max(usize::from(to - from <= BRIEF_OFFSETS)), is_patient: false };
        let consumer = self.consumer(pace).map_err(|why| self.failure(partition, from, why))?;
        let mut cursor = Cursor {
            reader: self,
            consumer,
            pace,
            partition,
            next: from,
            to,
            current: None,
            raw_headers: RefCell::default(),
        };
        if from < to {
            cursor.assign()?;
            cursor.advance()?;
        }
        Ok(cursor)
    }

    fn consumer(&self, pace: Pace) -> Result<&BaseConsumer<LastError>, String> {
        let slot = &self.consumers[pace.size][usize::from(pace.is_patient)];
        if let Some(consumer) = slot.get() {
            return Ok(consumer);
        }
        let isolation = match self.isolation {
            Isolation::ReadCommitted => "read_committed",
            Isolation::ReadUncommitted => "read_uncommitted",
        };
        let wait = if pace.is_patient { "2000" } else { "10" };
        let bytes = FETCH_SIZES[pace.size].to_string();
        let own = [
            ("isolation.level", isolation),
            ("fetch.wait.max.ms", wait),
            ("max.partition.fetch.bytes", &bytes),
        ];
        let settings = [&SETTINGS[..], &own].concat();
        let made = librdkafka::consumer(&self.client, &settings)?;
        Ok(slot.get_or_init(|| made))
    }

    fn failure(&self, partition: &TopicPartition, offset: Offset, cause: impl Display) -> Halt {
        let servers = self.client.config().bootstrap_servers.join(",");
        let what = format!("cannot read the {} ({servers}): {cause}", self.side);
        Halt::Failed(Failure::unfinished(Finding::at(partition, offset, what).message))
    }
}

pub struct Cursor<'a> {
    reader: &'a RecordReader,
    consumer: &'a BaseConsumer<LastError>,
    pace: Pace,
    partition: &'a TopicPartition,
    /// The offset after the latest record.
    next: Offset,
    to: Offset,
    current: Option<BorrowedMessage<'a>>,
    /// These are the headers of the records around the last one whose headers rdkafka could not
    /// give.
    raw_headers: RefCell<BTreeMap<Offset, Vec<RecordHeader>>>,
}

impl<'a> Cursor<'a> {
    /// Returns `None` once the range is read.
    pub fn current(&self) -> Option<&BorrowedMessage<'a>> {
        self.current.as_ref()
    }

    /// The current record's offset, or the end of the range.
    pub fn offset(&self) -> Offset {
        self.current.as_ref().map_or(self.to, |record| Offset(record.offset()))
    }

    /// The current record's headers, whatever bytes their names have.
    pub fn headers(&self) -> Result<Vec<RecordHeader>, Halt> {
        let headers = self.current.as_ref().and_then(Message::headers);
        let owned = |(name, value): (&[u8], Option<&[u8]>)| (name.into(), value.map(Vec::from));
        if let Some(headers) = unless_malformed(|| parts(headers).map(owned).collect()) {
            return Ok(headers);
        }
        let offset = self.offset();
        let mut known = self.raw_headers.borrow_mut();
        if !known.contains_key(&offset) {
            let read =
                self.wait_for(raw::headers_from(&self.reader.client, self.partition, offset))?;
            *known = read.map_err(|error| self.passing(error))?;
        }
        known.get(&offset).cloned().ok_or_else(|| self.passing("a record went while it was read"))
    }

    /// How far this reader could read now.
    pub fn log_end(&self) -> Result<Offset, Halt> {
        self.bound(match self.reader.isolation {
            Isolation::ReadCommitted => OffsetSpec::LastStable,
            Isolation::ReadUncommitted => OffsetSpec::Latest,
        })
    }

    fn bound(&self, spec: OffsetSpec) -> Result<Offset, Halt> {
        let asked = self.reader.client.list_offsets(std::slice::from_ref(self.partition), spec);
        Ok(self.wait_for(asked)?.all().map_err(|error| self.passing(error))?[self.partition])
    }

    fn wait_for<T>(&self, call: impl Future<Output = T>) -> Result<T, Halt> {
        let answer = Handle::current().block_on(self.reader.cancel.run_until_cancelled(call));
        answer.ok_or_else(|| self.failed(CANCELLED))
    }

    fn assign(&self) -> Result<(), Halt> {
        let TopicPartition { topic, partition: index } = self.partition;
        let from = self.next.0;
        // librdkafka looks for an unknown topic's leaders only once a second. If this fails, it
        // still does so, and reports why.
        drop(self.consumer.fetch_metadata(Some(topic), QUIET_TIME));
        let mut assignment = TopicPartitionList::new();
        assignment
            .add_partition_offset(topic, *index, rdkafka::Offset::Offset(from))
            .and_then(|()| self.consumer.assign(&assignment))
            .map_err(|error| self.failed(error))
    }

    /// Moves past the offsets that are proven to have no record for this reader. A range that ends
    /// in markers or gaps has no last record to wait for. librdkafka's end of partition proves
    /// nothing: a new leader shows less of the log for a moment, and a replaced one for ever.
    fn pass_empty_offsets(&mut self) -> Result<Result<(), ClientError>, Halt> {
        let client = self.reader.client.with_timeout(LOOK_TIMEOUT.min(self.reader.patience));
        while self.next < self.to {
            let range = self.next..self.to;
            let isolation = self.reader.isolation;
            match self.wait_for(raw::rest_of(&client, self.partition, range, isolation))? {
                Ok(Rest::Nothing) => self.next = self.to,
                Ok(Rest::From(offset)) if offset > self.next => self.next = offset,
                Ok(Rest::From(_)) => break,
                Ok(Rest::CutShort) => match self.log_end()? {
                    end if end < self.to => {
                        return Err(self.passing(format!("its log now ends at {end}")));
                    }
                    _ => break,
                },
                Err(error) => return Ok(Err(error)),
            }
        }
        Ok(Ok(()))
    }

    fn slow_down(&mut self) -> Result<(), Halt> {
        drop(self.consumer.unassign());
        if self.pace.is_patient {
            self.pace.size += 1;
            self.reader.size_for_quota.set(self.pace.size);
        }
        self.pace.is_patient = true;
        self.consumer = self.reader.consumer(self.pace).map_err(|why| self.failed(why))?;
        self.assign()
    }

    pub fn advance(&mut self) -> Result<(), Halt> {
        self.current = None;
        // Most records are there at once, and must cost no look at the clock.
        let mut began = None;
        let mut looked_at = None;
        let mut slowed_at: Option<Instant> = None;
        let mut trouble: Option<(Instant, KafkaError)> = None;
        let mut silence = "no record came for five minutes".to_owned();
        let first = self.next;
        while self.next < self.to {
            if self.reader.cancel.is_cancelled() {
                return Err(self.failed(CANCELLED));
            }
            let mut is_at_end = false;
            match self.consumer.poll(POLL_INTERVAL) {
                Some(Ok(record)) if record.offset() < first.0 => {
                    return Err(self.corrupt("its offsets go backwards"));
                }
                Some(Ok(record)) if record.offset() < self.to.0 => {
                    self.next = Offset(record.offset()) + 1;
                    self.current = Some(record);
                    break;
                }
                Some(Ok(_)) => self.next = self.to,
                Some(Err(KafkaError::PartitionEOF(_))) => is_at_end = true,
                // The group is never used, so it needs no permission.
                Some(Err(KafkaError::MessageConsumption(Code::GroupAuthorizationFailed))) => {}
                Some(Err(error)) => {
                    self.refuse_if_final(&error)?;
                    trouble = Some((trouble.map_or_else(Instant::now, |(since, _)| since), error));
                }
                None => {}
            }
            if let Some((_, error)) =
                trouble.as_ref().filter(|t| t.0.elapsed() > self.reader.patience)
            {
                let words = self.consumer.context().0.lock().clone();
                return Err(self.passing(if words.is_empty() { error.to_string() } else { words }));
            }
            let began = *began.get_or_insert_with(Instant::now);
            if is_at_end || looked_at.unwrap_or(began).elapsed() > QUIET_TIME {
                let outcome = self.pass_empty_offsets()?;
                let is_over_quota = |error: &ClientError| {
                    error.kind() == Some(ResponseError::ThrottlingQuotaExceeded)
                };
                let is_refused = outcome.as_ref().err().is_none_or(is_over_quota)
                    && slowed_at.unwrap_or(began).elapsed() > REFUSED_TIME;
                if let Err(error) = outcome {
                    silence = format!("no record came for five minutes: {error}");
                }
                let is_second_look = looked_at.replace(Instant::now()).is_some();
                let may_shrink = is_refused && self.pace.size + 1 < FETCH_SIZES.len();
                let may_help = !self.pace.is_patient || may_shrink;
                if is_second_look && may_help && trouble.is_none() && self.next < self.to {
                    self.slow_down()?;
                    slowed_at = Some(Instant::now());
                }
            }
            if self.next < self.to && began.elapsed() > SILENCE_TIMEOUT {
                return Err(self.failed(silence));
            }
        }
        Ok(())
    }

    fn refuse_if_final(&self, error: &KafkaError) -> Result<(), Halt> {
        match error.rdkafka_error_code() {
            Some(Code::BadMessage | Code::InvalidMessage) => {
                Err(self.corrupt("it fails its checksum or cannot be parsed"))
            }
            Some(Code::BadCompression | Code::NotImplemented | Code::UnsupportedFeature) => {
                Err(self.corrupt("it cannot be decompressed or decoded"))
            }
            Some(Code::AutoOffsetReset | Code::OffsetOutOfRange) => {
                let start = self.bound(OffsetSpec::Earliest)?;
                if start > self.next {
                    return Err(Halt::Trimmed(start));
                }
                Err(self.passing(format!("its log now ends at {}", self.log_end()?)))
            }
            Some(Code::TopicAuthorizationFailed) => {
                Err(self.failed("access is denied; grant Read"))
            }
            _ => Ok(()),
        }
    }

    fn corrupt(&self, why: &str) -> Halt {
        let what = format!("the {}'s next batch from here is corrupt: {why}", self.reader.side);
        Halt::Differs(Finding::at(self.partition, self.next, what))
    }

    fn passing(&self, cause: impl Display) -> Halt {
        match self.failed(cause) {
            Halt::Failed(failure) => Halt::Failed(failure.passing(true)),
            other => other,
        }
    }

    fn failed(&self, cause: impl Display) -> Halt {
        self.reader.failure(self.partition, self.next, cause)
    }
}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        // This only ends the reading ahead; if it fails, the next assignment does so.
        drop(self.consumer.unassign());
    }
}

pub fn open<'a>(
    [source, destination]: &'a [RecordReader; 2],
    partition: &'a TopicPartition,
    from: Offset,
    to: Offset,
) -> Result<[Cursor<'a>; 2], Halt> {
    Ok([source.read(partition, from, to)?, destination.read(partition, from, to)?])
}

pub fn advance_past(cursors: &mut [Cursor<'_>; 2], offset: Offset) -> Result<(), Halt> {
    cursors.iter_mut().filter(|cursor| cursor.offset() == offset).try_for_each(Cursor::advance)
}
