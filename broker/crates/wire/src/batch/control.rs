//! Control records: what brokers write among the data, and consumers skip.

use super::{Batch, BatchBuilder};
use crate::fields::{Reader, Writer};
use crate::{ProducerEpoch, ProducerId, Timestamp};

/// The largest control records list a quorum's voters.
const CONTROL_CEILING: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Control {
    Abort,
    Commit,
    /// Ends a mirrored stretch of log: the producers before it belong to another cluster. Stored
    /// logs may hold it, but a stop now says that by [`crate::LeaderEpoch::after_stop`].
    MirrorPidReset,
    /// The quorum's records, and types that are newer than this code.
    Other(i16),
}

impl Control {
    /// The type that a control record's key names.
    pub fn from_key(key: &[u8]) -> Option<Self> {
        let mut key = Reader::new(key, false);
        let _version: i16 = key.get().ok()?;
        Some(match key.get().ok()? {
            0 => Self::Abort,
            1 => Self::Commit,
            7 => Self::MirrorPidReset,
            other => Self::Other(other),
        })
    }

    /// The key of a control record of this type.
    pub fn key(self) -> [u8; 4] {
        let id: i16 = match self {
            Self::Abort => 0,
            Self::Commit => 1,
            Self::MirrorPidReset => 7,
            Self::Other(id) => id,
        };
        let [high, low] = id.to_be_bytes();
        [0, 0, high, low]
    }
}

/// The end of a transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EndTxnMarker {
    pub commit: bool,
    pub coordinator_epoch: i32,
}

impl Batch<'_> {
    /// The type of a control batch's first record. `None` for data, and for a control batch that
    /// is unreadable or that compaction has emptied.
    pub fn control(&self) -> Option<Control> {
        self.read_control(|control, _| Some(control))
    }

    pub fn marker(&self) -> Option<EndTxnMarker> {
        self.read_control(|control, value| {
            let commit = match control {
                Control::Commit => true,
                Control::Abort => false,
                Control::MirrorPidReset | Control::Other(_) => return None,
            };
            let mut value = Reader::new(value, false);
            let _version: i16 = value.get().ok()?;
            Some(EndTxnMarker { commit, coordinator_epoch: value.get().ok()? })
        })
    }

    fn read_control<T>(&self, read: impl FnOnce(Control, &[u8]) -> Option<T>) -> Option<T> {
        if !self.is_control() {
            return None;
        }
        let records = self.records(CONTROL_CEILING).ok()?;
        let record = records.iter().next()?.ok()?;
        read(Control::from_key(record.key?)?, record.value.unwrap_or_default())
    }
}

/// The batch that commits or aborts a producer's open transaction.
pub fn end_txn_marker(
    producer: ProducerId,
    epoch: ProducerEpoch,
    commit: bool,
    coordinator_epoch: i32,
    timestamp: Timestamp,
) -> Vec<u8> {
    let control = if commit { Control::Commit } else { Control::Abort };
    let value = Writer::new(false).put(&0i16).put(&coordinator_epoch).take();
    let batch = BatchBuilder::new(timestamp).producer(producer, epoch, -1).transactional();
    batch.control().push(Some(&control.key()), Some(&value)).finish()
}

/// The batch that makes a log forget every producer before it.
pub fn mirror_pid_reset(timestamp: Timestamp) -> Vec<u8> {
    let value = Writer::new(true).put(&0i16).no_tags().take();
    let key = Control::MirrorPidReset.key();
    BatchBuilder::new(timestamp).control().push(Some(&key), Some(&value)).finish()
}
