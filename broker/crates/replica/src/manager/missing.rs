//! The partitions that are assigned here, and have no open log.

use ferry_log::Recovery;
use ferry_log::checkpoint::OffsetCheckpoint::{
    self, Cleaner, HighWatermark, LogStart, RecoveryPoint,
};
use ferry_wire::Offset;

/// Why a partition that is assigned here has no open log.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Missing {
    /// No folder would take it.
    New,
    Stored(StoredLog),
    /// It may be in a folder that cannot be read, so it must not be made anew in another.
    OutOfReach,
}

impl Missing {
    pub fn folder(&self) -> Option<usize> {
        match self {
            Self::Stored(stored) => Some(stored.folder),
            Self::New | Self::OutOfReach => None,
        }
    }
}

/// What the last process left of one log.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct StoredLog {
    pub folder: usize,
    pub recovery: Recovery,
    pub compacted_to: Offset,
    /// The log's own folder was there once, and is not now.
    pub has_vanished: bool,
    /// An attempt to open it has failed, and was logged.
    pub has_failed: bool,
}

impl StoredLog {
    pub fn offset(&self, file: OffsetCheckpoint) -> Offset {
        match file {
            LogStart => self.recovery.log_start,
            RecoveryPoint => self.recovery.recovery_point,
            HighWatermark => self.recovery.high_watermark,
            Cleaner => self.compacted_to,
        }
    }
}
