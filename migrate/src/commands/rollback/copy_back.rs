//! Writes the destination's committed records to the source, as an ordinary producer.
//!
//! The source's log is the only record of progress: each pass first finds there what an earlier
//! one wrote. So a crash repeats nothing, and a last pass that writes nothing is the proof.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use ferry_wire::{Offset, TopicPartition};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedHeaders, BorrowedMessage, Headers};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientContext, Message, Timestamp};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::offset_map::OffsetMap;
use crate::checks::{Halt, Reader, librdkafka_client};
use crate::failure::{Failure, Finding, Result};
use crate::migration::Migration;
use crate::site::Site;

const TICK: Duration = Duration::from_millis(100);
const SETTINGS: [(&str, &str); 7] = [
    ("enable.idempotence", "true"),
    // A record that fails must stop all that follow it.
    ("enable.gapless.guarantee", "true"),
    ("compression.type", "lz4"),
    ("batch.size", "131072"),
    ("message.max.bytes", "1000000000"),
    ("message.timeout.ms", "120000"),
    ("queue.buffering.max.kbytes", "131072"),
];

#[derive(Debug, Clone, Copy)]
pub struct Stretch {
    pub cut: Offset,
    /// What is new on the destination.
    pub from: Offset,
    pub to: Offset,
    /// The source's end before the first pass.
    pub base: Offset,
}

type Stretches = BTreeMap<TopicPartition, Stretch>;
type Maps = BTreeMap<TopicPartition, OffsetMap>;

pub async fn copy(migration: &Migration<'_>, stretches: Stretches) -> Result<Maps> {
    let places: Vec<_> = stretches.keys().cloned().collect();
    let size = stretches.values().map(|it| (it.to - it.from).max(0)).sum::<i64>();
    let (cancel, done) = (CancellationToken::new(), Arc::new(AtomicI64::new(0)));
    let _cancel_on_return = cancel.clone().drop_guard();
    let (mut meter, mut maps) = (migration.report.meter(), Maps::new());
    for may_write in [true, false] {
        let ends = migration.source.bounds(&places).await?;
        let pass = Pass {
            source: Reader::new(&migration.source, false, &cancel),
            destination: Reader::new(&migration.destination, true, &cancel),
            producer: may_write.then(|| producer(&migration.source)).transpose()?,
            cancel: cancel.clone(),
            done: Arc::clone(&done),
        };
        // Up to what is written, or copies that are yet to replicate would be sent again.
        let work: Vec<_> =
            stretches.iter().map(|(at, it)| (at.clone(), *it, ends[at].written)).collect();
        let mut worker = spawn_blocking(move || pass.over(work));
        maps = loop {
            match timeout(TICK, &mut worker).await {
                Ok(result) => break result.map_err(Failure::unfinished)??,
                Err(_) => meter.update(done.load(Ordering::Relaxed), 2 * size, None),
            }
        };
    }
    Ok(maps)
}

/// Keeps the first failure to deliver.
#[derive(Default)]
struct Receipts(Mutex<Option<String>>);

impl ClientContext for Receipts {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}
}

impl ProducerContext for Receipts {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, record)) = result {
            let place = TopicPartition::new(record.topic(), record.partition());
            self.0.lock().get_or_insert_with(|| Finding::of_partition(&place, error).message);
        }
    }
}

fn producer(source: &Site) -> Result<BaseProducer<Receipts>> {
    librdkafka_client(&source.cluster, &SETTINGS, Receipts::default()).map_err(cannot_write)
}

fn cannot_write(cause: impl std::fmt::Display) -> Failure {
    Failure::unfinished(format!("cannot write to the source: {cause}"))
        .remedy("This client needs Write on the topics, and IdempotentWrite before Kafka 2.8.")
}

struct Pass {
    source: Reader,
    destination: Reader,
    producer: Option<BaseProducer<Receipts>>,
    cancel: CancellationToken,
    done: Arc<AtomicI64>,
}

impl Pass {
    fn over(self, work: Vec<(TopicPartition, Stretch, Offset)>) -> Result<Maps> {
        let mut maps = Maps::new();
        for (place, stretch, source_end) in work {
            // rdkafka panics on a header name that is not UTF-8.
            let map =
                catch_unwind(AssertUnwindSafe(|| self.partition(&place, stretch, source_end)));
            let map = map.unwrap_or_else(|_| {
                Err(Halt::Differs(Finding::of_partition(&place, "a header's name is not UTF-8")))
            });
            let map = map.map_err(|halt| match halt {
                Halt::Failed(failure) => failure,
                Halt::Differs(finding) => {
                    Failure::found("not every record could be copied back").findings(vec![finding])
                }
                Halt::Trimmed(start) => {
                    let what = "retention deleted records while they were being copied back";
                    Failure::unfinished(Finding::at(&place, start, what).message)
                }
            })?;
            maps.insert(place, map);
        }
        while let Some(producer) = self.producer.as_ref().filter(|it| it.in_flight_count() > 0) {
            self.serve(producer, TICK / 10)?;
        }
        Ok(maps)
    }

    fn partition(
        &self,
        place: &TopicPartition,
        stretch: Stretch,
        source_end: Offset,
    ) -> std::result::Result<OffsetMap, Halt> {
        let mut map = OffsetMap::new(stretch.cut, stretch.base - stretch.cut);
        if stretch.from >= stretch.to {
            return Ok(map);
        }
        let mut new = self.destination.read(place, stretch.from, stretch.to)?;
        let mut old = self.source.read(place, stretch.base, source_end.max(stretch.base))?;
        while let Some(written) = old.current() {
            if new.current().is_some_and(|wanted| is_copy(wanted, written)) {
                map.push(new.offset(), old.offset());
                self.done.fetch_add(1, Ordering::Relaxed);
                new.advance()?;
            } else {
                map.strangers += 1;
            }
            old.advance()?;
        }
        while let Some(record) = new.current() {
            let Some(producer) = &self.producer else {
                return Err(Halt::Differs(Finding::at(
                    place,
                    new.offset(),
                    "the source does not show this record",
                )));
            };
            self.send(producer, record).map_err(Halt::Failed)?;
            self.done.fetch_add(1, Ordering::Relaxed);
            new.advance()?;
        }
        Ok(map)
    }

    fn send(
        &self,
        producer: &BaseProducer<Receipts>,
        original: &BorrowedMessage<'_>,
    ) -> Result<()> {
        let mut record = BaseRecord {
            key: original.key(),
            payload: original.payload(),
            timestamp: original.timestamp().to_millis(),
            headers: original.headers().map(BorrowedHeaders::detach),
            ..BaseRecord::to(original.topic()).partition(original.partition())
        };
        loop {
            match producer.send(record) {
                Ok(()) => return self.serve(producer, Duration::ZERO),
                Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), unsent)) => {
                    record = unsent
                }
                Err((error, _)) => return self.serve(producer, TICK).and(Err(cannot_write(error))),
            }
            self.serve(producer, TICK / 10)?;
        }
    }

    /// Takes in the source's answers.
    fn serve(&self, producer: &BaseProducer<Receipts>, wait: Duration) -> Result<()> {
        producer.poll(wait);
        let cancelled = self.cancel.is_cancelled().then(|| "interrupted".to_owned());
        producer.context().0.lock().take().or(cancelled).map_or(Ok(()), |it| Err(cannot_write(it)))
    }
}

fn is_copy(wanted: &BorrowedMessage<'_>, written: &BorrowedMessage<'_>) -> bool {
    // A topic with LogAppendTime stamps a record anew, and so does librdkafka one with no time.
    let same_time = match (wanted.timestamp(), written.timestamp()) {
        (Timestamp::CreateTime(wanted @ 1..), Timestamp::CreateTime(written)) => wanted == written,
        _ => true,
    };
    let [wanted_headers, written_headers] =
        [wanted.headers(), written.headers()].map(|it| it.into_iter().flat_map(Headers::iter));
    same_time
        && wanted.key() == written.key()
        && wanted.payload() == written.payload()
        && wanted_headers.eq(written_headers)
}
