//! One broker's time as a mirrored partition's leader, and all that it does to the log.

use std::sync::Arc;

use ferry_log::{Isolation, Log, LogReader, Origin};
use ferry_mirror::{BatchMark, Cursor};
use ferry_wire::batch::{Batch, Control, end_txn_marker};
use ferry_wire::{ApiError, LeaderEpoch, NodeId, Now, Offset, TopicPartition};
use kafka_protocol::ResponseError;

use super::copy::Tally;
use crate::replicas::{Leadership, Partition};

/// It ends when the broker follows another, even for a moment, and when a new run begins. Work
/// that was decided before then must not reach the log.
pub(super) struct Tenure {
    pub partition: Arc<Partition>,
    since: LeaderEpoch,
    run: Offset,
    pub tally: Tally,
}

impl Tenure {
    pub fn begin(partition: Arc<Partition>) -> Option<Self> {
        let leadership = partition.leadership().ok()?;
        let (since, run) = (leadership.epoch, leadership.topic.mirror.as_ref()?.run);
        Some(Self { partition, since, run, tally: Tally::default() })
    }

    pub fn name(&self) -> &TopicPartition {
        self.partition.name()
    }

    pub fn reader(&self) -> &LogReader {
        self.partition.reader()
    }

    /// Fails once the tenure is over.
    pub fn leadership(&self) -> Result<Arc<Leadership>, ApiError> {
        let leadership = self.partition.leadership()?;
        let same_run = leadership.topic.mirror.as_ref().is_some_and(|tie| tie.run == self.run);
        match self.partition.with_followers(|leader, _| leader.has_led_since(self.since))? {
            true if same_run => Ok(leadership),
            _ => Err(ApiError::new(ResponseError::NotLeaderOrFollower, "The leader has changed.")),
        }
    }

    /// Runs work on the log only while the tenure lasts and the mirror holds the log. Blocks.
    pub fn with_log<T>(
        &self,
        work: impl FnOnce(&mut Log, &Leadership) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        self.partition.with_log(|log| {
            let leadership = self.leadership()?;
            if !leadership.topic.is_mirrored(self.name().partition) {
                let message = "No mirror holds the log.";
                return Err(ApiError::new(ResponseError::PolicyViolation, message));
            }
            work(log, &leadership)
        })
    }

    /// Readies the log to be fetched into from `origin` or its end, whichever is later.
    pub fn open_cursor(&self, origin: Offset) -> Result<Cursor, ApiError> {
        self.with_log(|log, leadership| {
            if log.offsets().end < origin {
                log.restart_at(origin)?;
            }
            let offsets = log.offsets();
            let held_end = self.reader().end_of_batches_before(offsets.end)?;
            let last = self.batch_before(held_end, |batch| BatchMark::from(&*batch))?;
            Ok(Cursor::new(offsets.start, offsets.end, last, leadership.epoch))
        })
    }

    /// Saves the records first, unless the whole log was given up, or the caller of a restart has
    /// said that the source has them. Returns the leader epoch under which it happened.
    pub fn truncate(&self, to: Offset, first: bool) -> Result<LeaderEpoch, ApiError> {
        self.with_log(|log, leadership| {
            let tie = leadership.topic.mirror.as_ref();
            let is_copied_anew = tie.is_some_and(|tie| tie.force) && to == Offset(0);
            let vouched = tie.and_then(|tie| tie.vouched_log(self.name().partition));
            let is_on_source = vouched.is_some_and(|it| {
                first
                    && it.is_on_source
                    && log.offsets().end <= it.end
                    && (to >= it.cut || to == Offset(0))
            });
            if !is_copied_anew
                && !is_on_source
                && let Some(path) = log.save_from(to)?
            {
                tracing::warn!("the records cut from {} are in {}", self.name(), path.display());
            }
            self.partition.with_followers(|leader, _| leader.about_to_truncate())?;
            Ok(log.truncate_to(to).map(|()| leadership.epoch)?)
        })
    }

    /// Where the mirrored batches end, and the epoch of the last. An earlier leader of this stop
    /// may have left its markers after them.
    pub fn measure_cut(
        &self,
        stop_epoch: LeaderEpoch,
        origin: Offset,
    ) -> Result<(Offset, LeaderEpoch), ApiError> {
        self.with_log(|log, _| {
            let offsets = log.offsets();
            if offsets.start >= offsets.end && offsets.end < origin {
                log.restart_at(origin)?;
            }
            let cut = log.end_of_epoch(stop_epoch).map_or(log.offsets().end, |end| end.end_offset);
            Ok((cut, self.reader().epoch_at(cut + -1).unwrap_or(LeaderEpoch::NONE)))
        })
    }

    /// Ends the copied transactions, durably. Safe to repeat.
    pub fn seal(&self) -> Result<(), ApiError> {
        self.with_log(|log, leadership| {
            let now = Now::read().wall;
            for open in log.open_transactions() {
                let coordinator_epoch = open.coordinator_epoch.max(0);
                let abort = end_txn_marker(open.id, open.epoch, false, coordinator_epoch, now);
                log.append_as_leader(&abort, leadership.epoch, Origin::Coordinator, now)?;
            }
            Ok(log.sync()?)
        })
    }

    pub fn is_replicated(&self, all: bool) -> bool {
        let asked = self.partition.with_followers(|leader, offsets| {
            leader.has_replicated(offsets.high_watermark, offsets.end, all)
        });
        asked == Ok(true)
    }

    /// The replicas that have yet to fetch at the log's end: of the ISR, or of `all`.
    pub fn awaited(&self, all: bool) -> Result<Vec<NodeId>, ApiError> {
        self.partition.with_followers(|leader, offsets| leader.lacking(offsets.end, all))
    }

    /// The type of the control batch that ends at `end`, if there is one. Blocks.
    pub fn marker_before(&self, end: Offset) -> Result<Option<Control>, ApiError> {
        let marker = |batch: Batch<'_>| batch.control().filter(|_| batch.next_offset() == end);
        Ok(self.batch_before(end, marker)?.flatten())
    }

    /// Looks at the batch that holds the offset before `end`, if there is one. Blocks.
    pub fn batch_before<T>(
        &self,
        end: Offset,
        look: impl FnOnce(Batch<'_>) -> T,
    ) -> Result<Option<T>, ApiError> {
        let read = || -> Result<_, ferry_log::LogError> {
            let offsets = self.reader().offsets();
            if end <= offsets.start || end > offsets.end {
                return Ok(None);
            }
            let read = match self.reader().read(end + -1, 0, Isolation::LogEnd, true) {
                // The copy must go on, since only the source may still have that batch.
                Err(ferry_log::LogError::Missing { .. }) => return Ok(None),
                read => read?,
            };
            let Some(slice) = read.slice else { return Ok(None) };
            let bytes = slice.read()?;
            let batch = Batch::parse(&bytes)?;
            Ok((batch.base_offset() < end).then(|| look(batch)))
        };
        Ok(read()?)
    }
}
