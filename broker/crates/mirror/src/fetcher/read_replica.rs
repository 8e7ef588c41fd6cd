//! Copies a backlog from a follower of the source in the mirror's `client.rack` (KIP-392).
//!
//! A follower may lag, and trims its log by itself. So it is asked only for records that are
//! plainly there, and every other answer comes from the leader: the newest records, where the log
//! starts, and whether the copy is whole.

use ferry_wire::batch::batches;
use ferry_wire::{NodeId, Offset};
use kafka_protocol::messages::fetch_response::PartitionData;

/// A partition only ever moves down this list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadFrom {
    /// The leader is told the rack, and may name a follower.
    Nearest,
    /// It holds the leader's last word on the log's bounds.
    Follower {
        id: NodeId,
        log_start: Offset,
        high_watermark: Offset,
    },
    Leader,
}

impl ReadFrom {
    pub fn names_rack(self) -> bool {
        self != Self::Leader
    }

    pub fn follower(self) -> Option<NodeId> {
        match self {
            Self::Follower { id, .. } => Some(id),
            Self::Nearest | Self::Leader => None,
        }
    }

    /// Returns whether to take this answer. If not, the partition is to be routed anew.
    pub fn admit(&mut self, data: &mut PartitionData) -> bool {
        match *self {
            Self::Nearest if data.preferred_read_replica.0 >= 0 => {
                *self = Self::Follower {
                    id: NodeId(data.preferred_read_replica.0),
                    log_start: Offset(data.log_start_offset),
                    high_watermark: Offset(data.high_watermark),
                };
                false
            }
            Self::Follower { log_start, high_watermark, .. } if leaves_backlog(data) => {
                data.log_start_offset = log_start.0;
                data.high_watermark = data.high_watermark.max(high_watermark.0);
                true
            }
            Self::Follower { .. } => {
                *self = Self::Leader;
                false
            }
            Self::Nearest | Self::Leader => true,
        }
    }
}

/// Returns whether the answer has whole batches, and the follower has more after them.
fn leaves_backlog(data: &PartitionData) -> bool {
    let last = batches(data.records.as_deref().unwrap_or_default()).map_while(Result::ok).last();
    data.error_code == 0
        && data.diverging_epoch.end_offset < 0
        && last.is_some_and(|last| last.next_offset() < Offset(data.high_watermark))
}

#[cfg(test)]
mod tests {
    use ferry_wire::Timestamp;
    use ferry_wire::batch::BatchBuilder;

    use super::*;

    fn answer(records: usize, log_start: i64, high_watermark: i64) -> PartitionData {
        let mut batch = BatchBuilder::new(Timestamp(0));
        (0..records).for_each(|_| _ = batch.push(None, None));
        PartitionData::default()
            .with_records((records > 0).then(|| batch.finish().into()))
            .with_log_start_offset(log_start)
            .with_high_watermark(high_watermark)
    }

    #[test]
    fn a_follower_gives_records_but_never_the_bounds_or_the_last_word() {
        let mut from = ReadFrom::Nearest;
        assert!(!from.admit(&mut answer(0, 0, 9).with_preferred_read_replica(7.into())));
        assert_eq!(from.follower(), Some(NodeId(7)));

        let mut lagging = answer(3, 2, 5);
        assert!(from.admit(&mut lagging));
        assert_eq!((lagging.log_start_offset, lagging.high_watermark), (0, 9));
        for mut last in [answer(3, 0, 3), answer(0, 0, 9), answer(3, 0, 9).with_error_code(1)] {
            let mut from = from;
            assert!(!from.admit(&mut last));
            assert_eq!(from, ReadFrom::Leader);
        }
    }
}
