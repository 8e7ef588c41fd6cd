//! What the quorum needs from a disk.

use bytes::Bytes;
use ferry_wire::{LeaderEpoch, Offset};

use crate::{ElectionState, VoterHistory};

/// The end of a stretch of log, which is also the id of a snapshot of that stretch. Of two logs,
/// the one with the greater end is the more up to date.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// The epoch of the last record before `offset`. It is 0 if there is none.
    pub epoch: LeaderEpoch,
    pub offset: Offset,
}

/// The outline of a log that is wholly on disk. None of these does I/O.
pub trait LogView {
    /// Returns zero, or the id of the oldest snapshot.
    fn start(&self) -> Position;

    fn end(&self) -> Position;

    /// Returns the end of the last batch whose epoch is at most `epoch`, or the start if there is
    /// none.
    fn end_of_epoch(&self, epoch: LeaderEpoch) -> Position;

    fn latest_snapshot(&self) -> Option<Position>;

    fn snapshot_size(&self, id: Position) -> Option<u64>;

    fn voters(&self) -> &VoterHistory;
}

/// Every change but [`append`](Self::append) is durable when it returns.
pub trait Storage: LogView {
    type Error;

    fn store_election(&mut self, state: &ElectionState) -> Result<(), Self::Error>;

    /// Appends whole batches that continue the log.
    fn append(&mut self, batches: &[u8]) -> Result<(), Self::Error>;

    fn sync(&mut self) -> Result<(), Self::Error>;

    fn truncate(&mut self, end: Offset) -> Result<(), Self::Error>;

    /// Replaces the whole log.
    fn install_snapshot(&mut self, id: Position, bytes: &[u8]) -> Result<(), Self::Error>;

    /// Returns whole batches, and at least one unless `from` is the end.
    fn read(&self, from: Offset, max_bytes: usize) -> Result<Bytes, Self::Error>;

    fn read_snapshot(&self, id: Position, from: u64, length: usize) -> Result<Bytes, Self::Error>;
}
