//! Writes what a fetcher brings, and keeps count of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferry_env::clock;
use ferry_log::{Log, LogError, LogOffsets};
use ferry_wire::mirror::FailureKind;
use ferry_wire::{Offset, Timestamp, TopicPartition};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::gaps::GapWatch;
use super::synchrony::Synchrony;
use super::validation::{Advance, Cursor, LogWrite};
use crate::copy::MirrorLeader;
use crate::protocol::failure::Halt;

/// A source offset is stale this long after a reply was due.
const STALE_AFTER: Duration = Duration::from_secs(10);

/// What a copy tells its partition's lifecycle. Each copy sends at most one of each.
pub(crate) enum Report {
    /// A fetch went well, and what it brought is in the log.
    Fetched,
    /// An audit has found the copy's keys to be the source's.
    Audited,
    /// The source has waited for the copy in this term since then, and the copy has caught up.
    Synchronous(Offset, Timestamp),
    Halted(Halt),
}

/// The reports of all copies on a broker.
#[derive(Default)]
pub(crate) struct Reports {
    waiting: Mutex<Vec<(Arc<PartitionCopy>, Report)>>,
    /// It is also notified when a copy's description has changed.
    pub arrived: Notify,
}

impl Reports {
    pub fn take(&self) -> Vec<(Arc<PartitionCopy>, Report)> {
        std::mem::take(&mut *self.waiting.lock())
    }
}

/// What is known of the fetch that a reply answers.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    pub asked_at: Instant,
    /// When the reply was due.
    pub due: Instant,
    /// The source times a tombstone's life as Kafka does from 3.1 on (KIP-534).
    pub has_delete_horizons: bool,
}

/// A fetcher's permission to write to one partition. The partition's lifecycle closes it.
pub(crate) struct PartitionCopy {
    pub name: TopicPartition,
    pub leader: Arc<MirrorLeader>,
    /// It is present with `mode=sync`.
    pub synchrony: Option<Arc<Synchrony>>,
    /// It is read under the log's lock, so that no write can follow a close and one pass of that
    /// lock.
    open: AtomicBool,
    closed: CancellationToken,
    has_fetched: AtomicBool,
    is_confirmed: AtomicBool,
    gaps: watch::Sender<GapWatch>,
    /// The source's high watermark, and until when it may be believed.
    source_end: Mutex<Option<(Offset, Instant)>>,
    reports: Arc<Reports>,
}

impl PartitionCopy {
    pub fn new(
        leader: Arc<MirrorLeader>,
        keys_in_doubt: bool,
        synchrony: Option<Synchrony>,
        reports: Arc<Reports>,
    ) -> Self {
        Self {
            name: leader.name().clone(),
            leader,
            synchrony: synchrony.map(Arc::new),
            open: true.into(),
            closed: CancellationToken::new(),
            has_fetched: false.into(),
            is_confirmed: false.into(),
            gaps: watch::Sender::new(GapWatch::new(keys_in_doubt)),
            source_end: Mutex::new(None),
            reports,
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.load(Ordering::Acquire)
    }

    pub fn close(&self) {
        self.open.store(false, Ordering::Release);
        self.closed.cancel();
    }

    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    /// Closes the copy, and tells the partition's lifecycle why.
    pub fn halt(self: &Arc<Self>, halt: Halt) {
        if self.open.swap(false, Ordering::AcqRel) {
            self.closed.cancel();
            self.report(Report::Halted(halt));
        }
    }

    fn report(self: &Arc<Self>, report: Report) {
        self.reports.waiting.lock().push((self.clone(), report));
        self.reports.arrived.notify_one();
    }

    pub fn sync_term(&self) -> Option<Offset> {
        self.synchrony.as_ref().map(|synchrony| synchrony.term)
    }

    pub fn report_synchronous(self: &Arc<Self>, term: Offset, since: Timestamp) {
        self.report(Report::Synchronous(term, since));
    }

    pub fn source_end(&self) -> Option<Offset> {
        let (end, fresh_until) = (*self.source_end.lock())?;
        (self.is_open() && Instant::now() < fresh_until).then_some(end)
    }

    /// Returns whether the source has lately shown that its log continues the copy.
    pub fn is_confirmed(&self) -> bool {
        self.source_end().is_some() && self.is_confirmed.load(Ordering::Relaxed)
    }

    pub fn lose_sight_of_source(&self) {
        *self.source_end.lock() = None;
    }

    pub fn count_converted(&self, batches: usize) {
        if self.leader.stats.add_converted(batches) {
            tracing::info!(name = %self.name, "converting messages from before Kafka 0.11");
        }
    }

    /// Acts on a reply. It blocks only if there is something to write.
    pub fn apply(self: &Arc<Self>, advance: Advance, receipt: Receipt) {
        let Advance { write, source_end, is_unconfirmed, passes_gap, halt, .. } = advance;
        if !write.is_empty()
            && let Err(halt) = self.write(&write, passes_gap, receipt)
        {
            return self.halt(halt);
        }
        // A lag of zero also means that the log start is the source's.
        let offsets = self.leader.reader().offsets();
        let source_end = source_end.filter(|_| write.log_start <= Some(offsets.start));
        if let Some(end) = source_end {
            let was_confirmed = self.is_confirmed.swap(!is_unconfirmed, Ordering::Relaxed);
            if end <= offsets.end {
                self.gaps.send_modify(|gaps| gaps.caught_up(end, receipt.asked_at.into_std()));
            }
            self.leader.stats.observe(end, offsets.high_watermark);
            let before = self.source_end.lock().replace((end, receipt.due + STALE_AFTER));
            if before.is_none() || (!was_confirmed && !is_unconfirmed) {
                self.reports.arrived.notify_one();
            }
            let went_well = !write.batches.is_empty() || end == offsets.end;
            if went_well && !self.has_fetched.swap(true, Ordering::Relaxed) {
                self.report(Report::Fetched);
            }
        }
        if let Some(halt) = halt {
            self.halt(halt);
        }
    }

    fn write(&self, write: &LogWrite, passes_gap: bool, receipt: Receipt) -> Result<(), Halt> {
        let local = |error: &dyn std::fmt::Display| {
            Halt::failed(FailureKind::Destination, format!("Cannot write the copy: {error}."))
        };
        let refused = |error| match error {
            LogError::Batch(_) => Halt::failed(
                FailureKind::CorruptData,
                format!("The source sent bad data: {error}."),
            ),
            LogError::UnexpectedOffset { end, .. } => Cursor::misfit(end),
            _ => local(&error),
        };
        let attempt = |log: &mut Log| {
            assert!(log.is_mirrored(), "{} is writable and fetching at once", self.name);
            let holds_records = log.offsets().start < log.offsets().end;
            if holds_records && passes_gap {
                let life = log.config().delete_retention;
                self.with_gaps(|gaps| gaps.pass_gap(life, clock::instant()))?;
            } else if !holds_records && receipt.has_delete_horizons {
                self.with_gaps(|gaps| gaps.starts_empty(receipt.asked_at.into_std()));
            }
            append(log, write).map_err(refused)
        };
        let written =
            self.leader.with_log(|log, _| Ok(if self.is_open() { attempt(log) } else { Ok(()) }));
        written.map_err(|error| local(&error))??;
        self.leader.stats.add_bytes(write.batches.len());
        // The lock is taken a second time, since the start may not pass the high watermark.
        let Some(start) = write.log_start else { return Ok(()) };
        let followed = self.leader.with_log(|log, _| {
            if self.is_open() {
                Ok(log.advance_log_start(start.min(log.offsets().high_watermark))?)
            } else {
                Ok(())
            }
        });
        followed.map_err(|error| local(&error))
    }
}

/// The copy's side of an audit.
impl PartitionCopy {
    fn with_gaps<T>(&self, work: impl FnOnce(&mut GapWatch) -> T) -> T {
        let mut answer = None;
        self.gaps.send_modify(|gaps| answer = Some(work(gaps)));
        answer.expect("the work has run")
    }

    pub fn doubt_keys(&self) -> Result<(), Halt> {
        self.with_gaps(GapWatch::doubt)
    }

    /// Returns whether the copy has reached the source's end since it was opened.
    pub fn has_caught_up(&self) -> bool {
        self.gaps.borrow().reached().is_some()
    }

    /// Returns once the copy has caught up with a source that ended at `end` or later.
    pub async fn has_reached(&self, end: Offset) {
        // The sender is ours, so the wait cannot fail.
        drop(self.gaps.subscribe().wait_for(|gaps| gaps.reached() >= Some(end)).await);
    }

    /// The log's offsets, once the followers have all that it holds now.
    pub async fn committed(&self) -> LogOffsets {
        let (partition, end) = (&self.leader.partition, self.leader.reader().offsets().end);
        loop {
            let changed = partition.changed();
            let offsets = partition.reader().offsets();
            if offsets.high_watermark >= end {
                return offsets;
            }
            changed.await;
        }
    }

    pub fn begin_audit(&self) {
        self.with_gaps(GapWatch::begin_audit);
    }

    /// Returns whether the doubt has ended. A later one cannot be reported before this is.
    pub fn end_audit(self: &Arc<Self>) -> bool {
        self.with_gaps(|gaps| gaps.end_audit().then(|| self.report(Report::Audited)).is_some())
    }
}

fn append(log: &mut Log, write: &LogWrite) -> Result<(), LogError> {
    log.append_as_mirror(&write.batches, clock::wall())?;
    write.skip_to.map_or(Ok(()), |offset| log.skip_to(offset))
}
