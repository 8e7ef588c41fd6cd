//! The local log of a mirrored partition, which only the leader of the present run may change.

mod lag;
pub(crate) mod stats;

use std::sync::Arc;

use ferry_log::{Isolation, Log, LogReader};
use ferry_replica::{Leadership, Partition};
use ferry_wire::batch::{Batch, Control};
use ferry_wire::{ApiError, LeaderEpoch, NodeId, Offset, TopicPartition};
use kafka_protocol::ResponseError;

use self::stats::CopyStats;

/// One broker's time as a mirrored partition's leader.
///
/// It ends when the broker follows another, even for a moment, and when a new run begins. Work
/// that was decided before then must not reach the log.
pub(crate) struct MirrorLeader {
    pub partition: Arc<Partition>,
    since: LeaderEpoch,
    run: Offset,
    pub stats: CopyStats,
}

impl MirrorLeader {
    pub fn begin(partition: Arc<Partition>) -> Option<Self> {
        let leadership = partition.leadership().ok()?;
        let (since, run) = (leadership.epoch, leadership.topic.mirror.as_ref()?.run);
        Some(Self { partition, since, run, stats: CopyStats::default() })
    }

    pub fn name(&self) -> &TopicPartition {
        self.partition.name()
    }

    pub fn reader(&self) -> &LogReader {
        self.partition.reader()
    }

    /// Fails once this leadership is over.
    pub fn leadership(&self) -> Result<Arc<Leadership>, ApiError> {
        let leadership = self.partition.leadership()?;
        let same_run = leadership
            .topic
            .mirror
            .as_ref()
            .is_some_and(|topic_mirror| topic_mirror.run == self.run);
        let has_led =
            self.partition.with_followers(|leader, _| leader.has_led_since(self.since))?;
        if has_led && same_run {
            Ok(leadership)
        } else {
            Err(ApiError::new(ResponseError::NotLeaderOrFollower, "The leader has changed."))
        }
    }

    /// Runs work on the log only while this leadership lasts and the mirror holds the log. It
    /// blocks the thread.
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

    pub fn is_replicated(&self, all: bool) -> bool {
        let asked = self.partition.with_followers(|leader, offsets| {
            leader.has_replicated(offsets.high_watermark, offsets.end, all)
        });
        asked == Ok(true)
    }

    /// Returns the replicas of the ISR that have yet to fetch at the log's end. With `all`, those
    /// outside the ISR count too.
    pub fn awaited(&self, all: bool) -> Result<Vec<NodeId>, ApiError> {
        self.partition.with_followers(|leader, offsets| leader.lacking(offsets.end, all))
    }

    /// The type of the control batch that ends at `end`, if there is one. It blocks the thread.
    pub fn marker_before(&self, end: Offset) -> Result<Option<Control>, ApiError> {
        let marker = |batch: Batch<'_>| batch.control().filter(|_| batch.next_offset() == end);
        Ok(self.batch_before(end, marker)?.flatten())
    }

    /// Looks at the batch that holds the offset before `end`, if there is one. It blocks the
    /// thread.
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
