//! Writes what a fetcher brings, and keeps count of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferry_log::{Log, LogConfig, LogError};
use ferry_mirror::{Advance, Cursor, Event, Halt, LagClock, Write};
use ferry_wire::mirror::{FailureKind, MirroredPartition};
use ferry_wire::{Now, Offset, TopicPartition};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::supervisor::Reports;
use super::tenure::Tenure;

/// A source offset is stale this long after a reply was due.
const STALE_AFTER: Duration = Duration::from_secs(10);

/// What one leader has seen of a partition's copy.
#[derive(Default)]
pub(super) struct Tally(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    bytes: i64,
    converted_batches: i64,
    clock: Option<LagClock>,
    /// How long the source keeps a tombstone, if the topic is compacted.
    tombstone_life: Option<Duration>,
    may_miss_tombstones: bool,
}

impl Tally {
    pub fn follow_config(&self, config: &LogConfig) {
        self.0.lock().tombstone_life = config.compact.then_some(config.delete_retention);
    }

    fn observe(&self, name: &TopicPartition, source_end: Offset, copied: Offset) {
        let (counts, now) = (&mut *self.0.lock(), std::time::Instant::now());
        let clock = counts.clock.get_or_insert_with(|| LagClock::new(now));
        clock.observe(source_end, copied, now);
        let too_long = counts.tombstone_life.is_some_and(|life| clock.lag(copied, now) > life);
        if too_long && !std::mem::replace(&mut counts.may_miss_tombstones, true) {
            tracing::warn!(%name, "behind for longer than delete.retention.ms: may miss tombstones");
        }
    }

    /// Adds the counts to a description that has its offsets.
    pub fn describe(&self, partition: &mut MirroredPartition) {
        let counts = self.0.lock();
        partition.bytes_copied = counts.bytes;
        partition.converted_batches = counts.converted_batches;
        partition.may_miss_tombstones = counts.may_miss_tombstones;
        if let Some(clock) = counts.clock.as_ref().filter(|_| partition.lag().is_some()) {
            let lag = clock.lag(partition.destination_offset, std::time::Instant::now());
            partition.lag_ms = lag.as_millis() as i64;
        }
    }
}

/// A fetcher's permission to write to one partition. The supervisor closes it.
pub(super) struct PartitionCopy {
    pub name: TopicPartition,
    pub tenure: Arc<Tenure>,
    /// Read under the log's lock, so that no write can follow a close and one pass of that lock.
    open: AtomicBool,
    has_fetched: AtomicBool,
    /// The source's high watermark, and until when it may be believed.
    source_end: Mutex<Option<(Offset, Instant)>>,
    reports: Reports,
}

impl PartitionCopy {
    pub fn new(tenure: Arc<Tenure>, reports: Reports) -> Self {
        Self {
            name: tenure.name().clone(),
            tenure,
            open: true.into(),
            has_fetched: false.into(),
            source_end: Mutex::new(None),
            reports,
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.load(Ordering::Acquire)
    }

    pub fn close(&self) {
        self.open.store(false, Ordering::Release);
    }

    /// Closes the copy, and tells the supervisor why.
    pub fn halt(self: &Arc<Self>, halt: Halt) {
        if self.open.swap(false, Ordering::AcqRel) {
            self.report(Event::Halted(halt));
        }
    }

    fn report(self: &Arc<Self>, event: Event) {
        self.reports.send(self.clone(), event);
    }

    pub fn source_end(&self) -> Option<Offset> {
        let (end, fresh_until) = (*self.source_end.lock())?;
        (self.is_open() && Instant::now() < fresh_until).then_some(end)
    }

    pub fn lose_sight_of_source(&self) {
        *self.source_end.lock() = None;
    }

    pub fn count_converted(&self, batches: usize) {
        let mut counts = self.tenure.tally.0.lock();
        if counts.converted_batches == 0 {
            tracing::info!(name = %self.name, "converting messages from before Kafka 0.11");
        }
        counts.converted_batches += batches as i64;
    }

    /// Acts on a reply that was due by `due`. Blocks only if there is something to write.
    pub fn apply(self: &Arc<Self>, advance: Advance, due: Instant) {
        let Advance { write, source_end, halt } = advance;
        if !write.is_empty()
            && let Err(halt) = self.write(&write)
        {
            return self.halt(halt);
        }
        // A lag of zero also means that the log start is the source's.
        let offsets = self.tenure.reader().offsets();
        let source_end = source_end.filter(|_| write.log_start <= Some(offsets.start));
        if let Some(end) = source_end {
            self.tenure.tally.observe(&self.name, end, offsets.high_watermark);
            if self.source_end.lock().replace((end, due + STALE_AFTER)).is_none() {
                self.reports.wake();
            }
            let went_well = !write.batches.is_empty() || end == offsets.end;
            if went_well && !self.has_fetched.swap(true, Ordering::Relaxed) {
                self.report(Event::Fetched);
            }
        }
        if let Some(halt) = halt {
            self.halt(halt);
        }
    }

    fn write(&self, write: &Write) -> Result<(), Halt> {
        let local = |error: &dyn std::fmt::Display| {
            Halt::failed(FailureKind::Destination, format!("Cannot write the copy: {error}."))
        };
        let written = self
            .tenure
            .with_log(|log, _| Ok(if self.is_open() { append(log, write) } else { Ok(()) }));
        written.map_err(|error| local(&error))?.map_err(|error| match error {
            LogError::Batch(_) => Halt::failed(
                FailureKind::CorruptData,
                format!("The source sent bad data: {error}."),
            ),
            LogError::UnexpectedOffset { end, .. } => Cursor::misfit(end),
            _ => local(&error),
        })?;
        self.tenure.tally.0.lock().bytes += write.batches.len() as i64;
        // A separate turn of the lock, since the start may not pass the high watermark.
        let Some(start) = write.log_start else { return Ok(()) };
        let followed = self.tenure.with_log(|log, _| match self.is_open() {
            true => Ok(log.advance_log_start(start.min(log.offsets().high_watermark))?),
            false => Ok(()),
        });
        followed.map_err(|error| local(&error))
    }
}

fn append(log: &mut Log, write: &Write) -> Result<(), LogError> {
    log.append_as_mirror(&write.batches, Now::read().wall)?;
    write.skip_to.map_or(Ok(()), |offset| log.skip_to(offset))
}
