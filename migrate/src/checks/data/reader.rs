//! Reads a partition through librdkafka, so that the proof shares no code with the copy.

use std::cell::OnceCell;
use std::fmt::Display;
use std::time::{Duration, Instant};

use ferry_client::Cluster;
use ferry_wire::{Offset, TopicPartition};
use parking_lot::Mutex;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientConfig, ClientContext, Message, TopicPartitionList};
use tokio_util::sync::CancellationToken;

use crate::failure::{Failure, Finding};
use crate::playbook::Side;
use crate::site::Site;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Long enough for a `read_committed` reader to pass gigabytes of aborted records in silence.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// A reader holds at most its queue and one fetch, once decompressed.
const SETTINGS: [(&str, &str); 14] = [
    // librdkafka assigns nothing without one. It is never joined, and never committed to.
    ("group.id", "ferry-migrate-verify"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("allow.auto.create.topics", "false"),
    ("auto.offset.reset", "error"),
    ("check.crcs", "true"),
    ("enable.partition.eof", "true"),
    ("enable.metrics.push", "false"),
    ("queued.min.messages", "10000"),
    ("queued.max.messages.kbytes", "4096"),
    // No more, since librdkafka decompresses a whole fetch at once, and ratios of 100 do occur.
    ("max.partition.fetch.bytes", "524288"),
    ("receive.message.max.bytes", "1073741824"),
    // Both are waits with nothing to wait for: the records to be read are all there.
    ("fetch.queue.backoff.ms", "2"),
    ("fetch.wait.max.ms", "10"),
];

/// Why a comparison ended early.
pub enum Halt {
    Differs(Finding),
    /// Retention took the offset that was being read. The log now starts here.
    Trimmed(Offset),
    Failed(Failure),
}

/// Keeps librdkafka's own account of its latest trouble, which names the address.
#[derive(Default)]
struct LastWords(Mutex<String>);

impl ClientContext for LastWords {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, _: KafkaError, reason: &str) {
        reason.clone_into(&mut self.0.lock());
    }
}

impl ConsumerContext for LastWords {}

/// Makes a consumer or a producer that reaches the cluster as `migrate` itself does.
pub fn librdkafka_client<C: ClientContext, T: FromClientConfigAndContext<C>>(
    cluster: &Cluster,
    settings: &[(&str, &str)],
    context: C,
) -> Result<T, String> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", cluster.config().bootstrap_servers.join(","));
    config.set("client.id", &cluster.config().client_id);
    config.extend(settings.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())));
    for (key, value) in cluster.librdkafka_settings().map_err(|error| error.to_string())? {
        config.set(key, value);
    }
    config.create_with_context(context).map_err(|error| match error {
        // Its own words would quote the value, which may be a secret.
        KafkaError::ClientConfig(_, _, key, _) => format!("librdkafka refuses its {key}"),
        error => error.to_string(),
    })
}

pub struct Reader {
    side: Side,
    cluster: Cluster,
    isolation: &'static str,
    /// How long errors may go on, as for any other call to this cluster.
    patience: Duration,
    cancel: CancellationToken,
    /// Made when first needed, since it costs threads and connections.
    consumer: OnceCell<BaseConsumer<LastWords>>,
}

impl Reader {
    pub fn new(site: &Site, committed_only: bool, cancel: &CancellationToken) -> Self {
        Self {
            side: site.side,
            cluster: site.cluster.clone(),
            isolation: if committed_only { "read_committed" } else { "read_uncommitted" },
            patience: site.cluster.config().api_timeout,
            cancel: cancel.clone(),
            consumer: OnceCell::new(),
        }
    }

    /// The records from `from` up to, but without, `to`. The log must reach `to` already.
    pub fn read<'a>(
        &'a self,
        place: &'a TopicPartition,
        from: Offset,
        to: Offset,
    ) -> Result<Cursor<'a>, Halt> {
        let consumer = match self.consumer.get() {
            Some(consumer) => consumer,
            None => {
                let settings = [&SETTINGS[..], &[("isolation.level", self.isolation)]].concat();
                let made = librdkafka_client(&self.cluster, &settings, LastWords::default());
                let made = made.map_err(|cause| self.failure(place, from, cause))?;
                self.consumer.get_or_init(|| made)
            }
        };
        let mut cursor = Cursor { reader: self, consumer, place, next: from, to, current: None };
        if from < to {
            cursor.assign()?;
            cursor.advance()?;
        }
        Ok(cursor)
    }

    fn failure(&self, place: &TopicPartition, offset: Offset, cause: impl Display) -> Halt {
        let servers = self.cluster.config().bootstrap_servers.join(",");
        let what = format!("cannot read the {} ({servers}): {cause}", self.side);
        Halt::Failed(Failure::unfinished(Finding::at(place, offset, what).message))
    }
}

pub struct Cursor<'a> {
    reader: &'a Reader,
    consumer: &'a BaseConsumer<LastWords>,
    place: &'a TopicPartition,
    /// The offset after the latest record.
    next: Offset,
    to: Offset,
    current: Option<BorrowedMessage<'a>>,
}

impl<'a> Cursor<'a> {
    /// `None` once the range is read.
    pub fn current(&self) -> Option<&BorrowedMessage<'a>> {
        self.current.as_ref()
    }

    /// The current record's offset, or the end of the range.
    pub fn offset(&self) -> Offset {
        self.current.as_ref().map_or(self.to, |record| Offset(record.offset()))
    }

    /// How far this reader could read now.
    pub fn log_end(&self) -> Result<Offset, Halt> {
        Ok(self.watermarks()?.1)
    }

    fn watermarks(&self) -> Result<(Offset, Offset), Halt> {
        let TopicPartition { topic, partition } = self.place;
        let marks = self.consumer.fetch_watermarks(topic, *partition, self.reader.patience);
        marks.map(|(start, end)| (Offset(start), Offset(end))).map_err(|error| self.passing(error))
    }

    fn assign(&self) -> Result<(), Halt> {
        let (TopicPartition { topic, partition }, from) = (self.place, self.next.0);
        let mut assignment = TopicPartitionList::new();
        assignment
            .add_partition_offset(topic, *partition, rdkafka::Offset::Offset(from))
            .and_then(|()| self.consumer.assign(&assignment))
            .map_err(|error| self.failed(error))
    }

    /// A new leader shows less of the log for a moment, so an early end is believed only when it
    /// comes again from a leader that is known to reach the end of the range.
    fn read_the_rest_again(&self) -> Result<(), Halt> {
        match self.log_end()? {
            end if end < self.to => Err(self.passing(format!("its log now ends at {end}"))),
            _ => self.assign(),
        }
    }

    pub fn advance(&mut self) -> Result<(), Halt> {
        self.current = None;
        // Most records are there at once, and must cost no look at the clock.
        let mut began = None;
        let mut trouble: Option<(Instant, KafkaError)> = None;
        let mut has_seen_end = false;
        while self.next < self.to {
            if self.reader.cancel.is_cancelled() {
                return Err(self.failed("the check was cancelled"));
            }
            match self.consumer.poll(POLL_INTERVAL) {
                Some(Ok(record)) if record.offset() < self.next.0 => {
                    return Err(self.corrupt("its offsets go backwards"));
                }
                Some(Ok(record)) if record.offset() < self.to.0 => {
                    self.next = Offset(record.offset()) + 1;
                    self.current = Some(record);
                    break;
                }
                Some(Err(KafkaError::PartitionEOF(_))) if !has_seen_end => {
                    has_seen_end = true;
                    self.read_the_rest_again()?;
                }
                // The group is never used, so it needs no permission.
                Some(Err(KafkaError::MessageConsumption(Code::GroupAuthorizationFailed))) => {}
                // A range that ends in markers or gaps has no last record to wait for.
                Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => self.next = self.to,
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
            if began.get_or_insert_with(Instant::now).elapsed() > SILENCE_TIMEOUT {
                return Err(self.failed("no record came for five minutes"));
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
            Some(Code::AutoOffsetReset | Code::OffsetOutOfRange) => match self.watermarks()? {
                (start, _) if start > self.next => Err(Halt::Trimmed(start)),
                (_, end) => Err(self.passing(format!("its log now ends at {end}"))),
            },
            Some(Code::TopicAuthorizationFailed) => {
                Err(self.failed("access is denied; grant Read"))
            }
            _ => Ok(()),
        }
    }

    fn corrupt(&self, why: &str) -> Halt {
        let what = format!("the {}'s next batch from here is corrupt: {why}", self.reader.side);
        Halt::Differs(Finding::at(self.place, self.next, what))
    }

    fn passing(&self, cause: impl Display) -> Halt {
        match self.failed(cause) {
            Halt::Failed(failure) => Halt::Failed(failure.passing(true)),
            other => other,
        }
    }

    fn failed(&self, cause: impl Display) -> Halt {
        self.reader.failure(self.place, self.next, cause)
    }
}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        // This only ends the reading ahead; if it fails, the next assignment does so.
        drop(self.consumer.unassign());
    }
}
