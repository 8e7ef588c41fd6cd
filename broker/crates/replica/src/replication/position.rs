//! Whether a reader's log is a prefix of the leader's.

use std::cmp::Ordering;

use ferry_log::{EpochEnd, LogOffsets, LogReader};
use ferry_wire::{LeaderEpoch, Offset};
use kafka_protocol::ResponseError;

/// What is known of a log without reading it.
pub trait LogOutline {
    fn offsets(&self) -> LogOffsets;

    fn latest_epoch(&self) -> Option<LeaderEpoch>;

    fn first_offset_with_epoch(&self) -> Option<Offset>;

    fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch>;

    /// Returns where an epoch ends, or `None` for one that is newer than the latest.
    fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<EpochEnd>;
}

impl LogOutline for LogReader {
    fn offsets(&self) -> LogOffsets {
        LogReader::offsets(self)
    }

    fn latest_epoch(&self) -> Option<LeaderEpoch> {
        LogReader::latest_epoch(self)
    }

    fn first_offset_with_epoch(&self) -> Option<Offset> {
        LogReader::first_offset_with_epoch(self)
    }

    fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        LogReader::epoch_at(self, offset)
    }

    fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<EpochEnd> {
        LogReader::end_of_epoch(self, epoch)
    }
}

/// Where a fetch wants to go on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FetchPosition {
    /// The epoch in which the reader takes this broker to lead.
    pub leader_epoch: Option<LeaderEpoch>,
    pub offset: Offset,
    /// The epoch of the reader's last batch before `offset`.
    pub last_epoch: Option<LeaderEpoch>,
    /// A follower that names no last epoch has none; a consumer just does not say. See
    /// [`Leader::doubts`](super::Leader::doubts).
    pub is_doubted: bool,
    /// Where the leader's last batch before `offset` ends, if the follower may hold nothing later.
    /// See [`Leader::checks_gaps_of`](super::Leader::checks_gaps_of).
    pub held_end: Option<Offset>,
}

impl FetchPosition {
    /// Returns whether it lies past the log's end, where the log may yet grow to without a
    /// truncation.
    pub fn is_ahead_of(&self, log: &impl LogOutline) -> bool {
        self.offset > log.offsets().end
            && self.last_epoch.is_none_or(|epoch| Some(epoch) >= log.latest_epoch())
    }

    /// Returns `None` if the leader of `current` may serve it, and otherwise how far the logs agree
    /// at most.
    pub fn divergence(
        &self,
        log: &impl LogOutline,
        current: LeaderEpoch,
    ) -> Result<Option<EpochEnd>, ResponseError> {
        check_epoch(self.leader_epoch, current)?;
        let offsets = log.offsets();
        if self.offset < offsets.start {
            return Err(ResponseError::OffsetOutOfRange);
        }
        if let Some(last_epoch) = self.last_epoch {
            let end =
                end_of_epoch(log, last_epoch, current).ok_or(ResponseError::OffsetOutOfRange)?;
            if end.epoch < last_epoch || end.end_offset < self.offset {
                return Ok(Some(end));
            }
            if let Some(end_offset) = self.held_end.filter(|end| *end < self.offset) {
                return Ok(Some(EpochEnd { epoch: last_epoch, end_offset }));
            }
        } else if let Some(first) = log.first_offset_with_epoch()
            && self.is_doubted
            && first < self.offset
        {
            return Ok(Some(EpochEnd { epoch: LeaderEpoch::NONE, end_offset: first }));
        }
        if self.offset > offsets.end {
            return Err(ResponseError::OffsetOutOfRange);
        }
        Ok(None)
    }
}

/// Refuses a request that was meant for another epoch. `None` stands for any epoch.
pub fn check_epoch(
    expected: Option<LeaderEpoch>,
    current: LeaderEpoch,
) -> Result<(), ResponseError> {
    match expected.map_or(Ordering::Equal, |expected| expected.cmp(&current)) {
        Ordering::Equal => Ok(()),
        Ordering::Less => Err(ResponseError::FencedLeaderEpoch),
        Ordering::Greater => Err(ResponseError::UnknownLeaderEpoch),
    }
}

/// A mirrored partition's epoch runs ahead of its batches'. Asking about one in between must not
/// give "unknown", which would reset a migrated consumer.
pub fn end_of_epoch(
    log: &impl LogOutline,
    asked: LeaderEpoch,
    current: LeaderEpoch,
) -> Option<EpochEnd> {
    asked.known().filter(|asked| *asked <= current)?;
    log.end_of_epoch(asked).or_else(|| {
        let epoch = log.latest_epoch().map_or(asked, |latest| latest.min(asked));
        Some(EpochEnd { epoch, end_offset: log.offsets().end })
    })
}
