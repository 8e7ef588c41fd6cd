//! The producer ids of a replay. They are a function of the offset, and no application's.
//!
//! Whoever writes an offset therefore uses the same id, epoch and sequence. The source takes only
//! one such batch, so a request that a dead process left on its way cannot be stored twice. Epochs
//! rise with the offset, which fences what comes later still. An application's own id would not
//! do: its epoch here may be above its coordinator's there, and would fence it for good.

use ferry_wire::batch::{BatchHeader, add_to_sequence};
use ferry_wire::{Offset, ProducerEpoch, ProducerId};

const EPOCH_BITS: u32 = 15;
/// Each block of offsets has one id for its aborted records, and one for all else.
const ID_BITS: u32 = 39;
/// A run of sequences ends before they wrap, so that a batch tells where it belongs.
const LONGEST_RUN: i32 = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Producer {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
    /// The sequence of its next record.
    pub sequence: i32,
}

impl Producer {
    pub fn starting_at(offset: Offset, is_aborted: bool) -> Self {
        let block = (offset.0 >> EPOCH_BITS) & ((1 << (ID_BITS - 1)) - 1);
        Self {
            id: ProducerId(ProducerId::FIRST_OF_REPLAYS.0 + 2 * block + i64::from(is_aborted)),
            epoch: ProducerEpoch((offset.0 & ((1 << EPOCH_BITS) - 1)) as i16),
            sequence: 0,
        }
    }

    /// The producer of a batch, as it is once that batch is stored.
    pub fn after(batch: &BatchHeader<'_>) -> Self {
        let sequence = add_to_sequence(batch.last_sequence(), 1);
        Self { id: batch.producer_id(), epoch: batch.producer_epoch(), sequence }
    }

    pub fn may_go_on(&self) -> bool {
        self.sequence < LONGEST_RUN
    }
}

pub fn is_of_replay(id: ProducerId) -> bool {
    id >= ProducerId::FIRST_OF_REPLAYS
}

pub fn is_aborted_by_replay(id: ProducerId) -> bool {
    is_of_replay(id) && id.0 % 2 == 1
}

/// Where a replay meant a batch to be that is not aborted.
pub(super) fn meant_offset(batch: &BatchHeader<'_>) -> Offset {
    let block = (batch.producer_id().0 - ProducerId::FIRST_OF_REPLAYS.0) / 2;
    Offset(block << EPOCH_BITS)
        + i64::from(batch.producer_epoch().0)
        + i64::from(batch.base_sequence())
}

#[cfg(test)]
mod tests {
    use ferry_wire::Timestamp;
    use ferry_wire::batch::BatchBuilder;

    use super::*;

    #[test]
    fn a_batch_tells_its_offset_and_later_offsets_fence_earlier_ones() {
        let offsets = [0, 1, 32_767, 32_768, 5_000_000_000_000].map(Offset);
        let producers = offsets.map(|offset| Producer::starting_at(offset, false));
        assert!(producers.is_sorted_by_key(|it| (it.id, it.epoch)));
        for (offset, Producer { id, epoch, .. }) in offsets.into_iter().zip(producers) {
            let batch =
                BatchBuilder::new(Timestamp(1)).producer(id, epoch, 7).push(None, None).finish();
            assert_eq!(meant_offset(&BatchHeader::parse(&batch).unwrap()), offset + 7);
            assert!(is_of_replay(id) && !is_aborted_by_replay(id));
            assert!(is_aborted_by_replay(Producer::starting_at(offset, true).id));
        }
        assert!(is_of_replay(Producer::starting_at(Offset(i64::MAX), true).id));
        assert!(!is_of_replay(ProducerId::range_of_cluster("any")));
    }
}
