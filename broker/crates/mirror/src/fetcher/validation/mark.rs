//! What identifies a batch, so that the source's can be compared with ours.

use ferry_wire::batch::BatchHeader;
use ferry_wire::mirror::FailureKind;
use ferry_wire::{LeaderEpoch, Offset, ProducerId, Timestamp};

use crate::protocol::failure::{Halt, cannot_follow};

/// Equal marks prove that two batches are the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct BatchMark {
    pub(super) base: Offset,
    pub(super) last: Offset,
    pub(super) epoch: LeaderEpoch,
    pub(super) newest: Timestamp,
    producer: ProducerId,
    crc: u32,
    /// Compaction has rewritten it, so its checksum proves nothing.
    compacted: bool,
}

impl From<&BatchHeader<'_>> for BatchMark {
    fn from(batch: &BatchHeader<'_>) -> Self {
        Self {
            base: batch.base_offset(),
            last: batch.last_offset(),
            epoch: batch.leader_epoch(),
            newest: batch.max_timestamp(),
            producer: batch.producer_id(),
            crc: batch.crc(),
            compacted: batch.record_count() <= batch.last_offset_delta()
                || batch.delete_horizon().is_some(),
        }
    }
}

impl BatchMark {
    /// Returns whether the source has this batch, given its reply to a fetch at the batch's last
    /// offset. Returns `None` if that is no evidence either way.
    pub fn is_in(&self, records: &[u8]) -> Option<bool> {
        let first = BatchHeader::parse(records).ok()?;
        (first.base_offset() <= self.last).then(|| self.compare(&(&first).into()).is_ok())
    }

    pub fn last_offset(&self) -> Offset {
        self.last
    }

    /// Fails unless the two are the same batch, or compaction could have made them of one.
    pub fn compare(&self, source: &Self) -> Result<(), Halt> {
        // Only converted batches have no epoch, and compaction can move where one of them begins.
        let is_converted = |mark: &Self| mark.epoch.known().is_none();
        if is_converted(self)
            && is_converted(source)
            && self.last == source.last
            && self.base < source.base
        {
            return Ok(());
        }
        let place = |mark: &Self| (mark.base, mark.last, mark.epoch, mark.producer);
        if place(self) == place(source)
            && (self.crc == source.crc || self.compacted || source.compacted)
        {
            return Ok(());
        }
        let found = format!("The source has other records at offset {} than the copy", self.last);
        if source.epoch > self.epoch {
            let cause = "it truncated its log, as after an unclean election";
            return Err(cannot_follow(FailureKind::Diverged, format!("{found}: {cause}")));
        }
        Err(recreated(&found))
    }
}

/// What was `found` shows that the source's topic is not the one that was copied.
pub(crate) fn recreated(found: &str) -> Halt {
    let found = format!("{found}: the topic was deleted and re-created");
    cannot_follow(FailureKind::SourceTopicRecreated, found)
}
