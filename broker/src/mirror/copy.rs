//! All that a mirror does to a local log. Everything here that touches one blocks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use ferry_log::{Isolation, Log, LogError, Origin};
use ferry_mirror::{Advance, BatchMark, Cursor, Event, Halt, Write};
use ferry_wire::batch::{Batch, Control, end_txn_marker, mirror_pid_reset};
use ferry_wire::mirror::FailureKind;
use ferry_wire::{ApiError, Now, Offset, TopicPartition};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::supervisor::{Report, Reports};
use crate::replicas::{Leadership, Partition};

/// A source offset is stale this long after a reply was due.
const STALE_AFTER: Duration = Duration::from_secs(10);

/// A fetcher's permission to write to one partition. The supervisor closes it.
pub(super) struct PartitionCopy {
    pub name: TopicPartition,
    partition: Arc<Partition>,
    /// Read under the log's lock, so that no write can follow a close and one pass of that lock.
    open: AtomicBool,
    has_fetched: AtomicBool,
    /// The source's high watermark, and until when it may be believed.
    source_end: Mutex<Option<(Offset, Instant)>>,
    bytes_copied: Arc<AtomicI64>,
    reports: Reports,
}

impl PartitionCopy {
    pub fn new(partition: Arc<Partition>, bytes_copied: Arc<AtomicI64>, reports: Reports) -> Self {
        Self {
            name: partition.name().clone(),
            partition,
            open: true.into(),
            has_fetched: false.into(),
            source_end: Mutex::new(None),
            bytes_copied,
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
        self.reports.send(Report::Copy(self.clone(), event));
    }

    pub fn source_end(&self) -> Option<Offset> {
        let (end, fresh_until) = (*self.source_end.lock())?;
        (self.is_open() && Instant::now() < fresh_until).then_some(end)
    }

    pub fn lose_sight_of_source(&self) {
        *self.source_end.lock() = None;
    }

    /// Acts on a reply that was due by `due`. Blocks only if there is something to write.
    pub fn apply(self: &Arc<Self>, advance: Advance, due: Instant) {
        let Advance { write, source_end, halt } = advance;
        if !write.is_empty()
            && let Err(halt) = self.write(&write)
        {
            return self.halt(halt);
        }
        // Only now, so that a lag of zero also means that the log start is the source's.
        if let Some(end) = source_end {
            if self.source_end.lock().replace((end, due + STALE_AFTER)).is_none() {
                self.reports.wake();
            }
            let went_well =
                !write.batches.is_empty() || end == self.partition.reader().offsets().end;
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
        let written = as_mirror(&self.partition, |log, _| {
            Ok(if self.is_open() { append(log, write) } else { Ok(()) })
        });
        written.map_err(|error| local(&error))?.map_err(|error| match error {
            LogError::Batch(_) => Halt::failed(
                FailureKind::CorruptData,
                format!("The source sent bad data: {error}."),
            ),
            LogError::UnexpectedOffset { end, .. } => Cursor::misfit(end),
            _ => local(&error),
        })?;
        self.bytes_copied.fetch_add(write.batches.len() as i64, Ordering::Relaxed);
        // A separate turn of the lock, since the start may not pass the high watermark.
        let Some(start) = write.log_start else { return Ok(()) };
        let followed = as_mirror(&self.partition, |log, _| match self.is_open() {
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

/// Runs work on the log only while this broker leads it and a mirror holds it.
fn as_mirror<T>(
    partition: &Partition,
    work: impl FnOnce(&mut Log, &Leadership) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    partition.lead(|log, leadership| {
        if !leadership.topic.is_mirrored(partition.name().partition) {
            return Err(ApiError::new(ResponseError::PolicyViolation, "No mirror holds the log."));
        }
        work(log, leadership)
    })
}

/// Readies the log to be fetched into from `origin` or its end, whichever is later.
pub(super) fn open_cursor(partition: &Partition, origin: Offset) -> Result<Cursor, ApiError> {
    as_mirror(partition, |log, leadership| {
        if log.offsets().end < origin {
            log.restart_at(origin)?;
        }
        let last = with_last_batch(log, |batch| BatchMark::from(&*batch))?;
        Ok(Cursor::new(log.offsets().start, log.offsets().end, last, leadership.epoch))
    })
}

/// Ends the copied transactions and producers, and returns the new log end. Safe to repeat.
pub(super) fn seal(partition: &Partition, cut: Offset) -> Result<Offset, ApiError> {
    as_mirror(partition, |log, leadership| {
        let is_reset = |batch: Batch<'_>| batch.control() == Some(Control::MirrorPidReset);
        // A reset below the cut is an upstream mirror's.
        if log.offsets().end <= cut || with_last_batch(log, is_reset)? != Some(true) {
            let now = Now::read().wall;
            let aborts = log.open_transactions().into_iter().map(|open| {
                end_txn_marker(open.id, open.epoch, false, open.coordinator_epoch.max(0), now)
            });
            for batch in aborts.chain([mirror_pid_reset(now)]) {
                log.append_as_leader(&batch, leadership.epoch, Origin::Coordinator, now)?;
            }
        }
        Ok(log.offsets().end)
    })
}

/// `None` if the log is empty, or ends in a gap.
fn with_last_batch<T>(log: &Log, look: impl FnOnce(Batch<'_>) -> T) -> Result<Option<T>, LogError> {
    let offsets = log.offsets();
    if offsets.end <= offsets.start {
        return Ok(None);
    }
    let read = log.reader().read(offsets.end + -1, 0, Isolation::LogEnd, true)?;
    let Some(slice) = read.slice else { return Ok(None) };
    Ok(Some(look(Batch::parse(&slice.read()?)?)))
}
