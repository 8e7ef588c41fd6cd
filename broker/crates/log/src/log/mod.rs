//! The owner of a partition's folder.

mod append;
mod check;
mod compact;
mod loss;
mod mirrored;
mod moving;
mod patch;
mod recovery;
mod replay;
mod retention;
mod salvage;
mod sync;
mod truncation;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ferry_wire::{LeaderEpoch, Offset, ProducerId, Timestamp};

pub use append::Appended;
pub use mirrored::PartitionState;
pub use patch::Patch;
pub use recovery::Recovery;
pub use retention::Expired;
pub use salvage::Salvage;
pub use sync::{SyncJob, Synced};

use crate::cache::{CachedFile, FileCache};
use crate::config::LogConfig;
use crate::disk_state::DiskState;
use crate::epochs::{EpochEnd, Epochs};
use crate::error::{LogError, Result};
use crate::holes::Holes;
use crate::inventory::Inventory;
use crate::layout;
use crate::producers::{Producer, Producers};
use crate::reader::{LogOffsets, LogReader, Shared, View};
use crate::scrub::Scrub;
use crate::segment::Segment;
use crate::snapshots::{Snapshots, Stage};

/// A log goes from `Open` to `Closed`, directly or by way of `Failed`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Health {
    Open,
    /// The files may differ from what is in memory. Only recovery can tell, so writes are refused.
    Failed,
    Closed,
}

/// Dropping a log without [`close`](Log::close) is the same as a crash of the process.
#[derive(Debug)]
pub struct Log {
    dir: Arc<Path>,
    config: LogConfig,
    cache: FileCache,
    health: Health,
    disk: Option<DiskState>,
    shared: Arc<Shared>,

    /// The segments, in the order of their offsets. There is always one. The last one is the active
    /// segment, and ends where the log ends.
    segments: Arc<Vec<Arc<Segment>>>,
    /// The first offset that may be read. It lies between the first segment's base and the end.
    start: Offset,
    /// The end of what is committed. It lies between `start` and the log's end.
    high_watermark: Offset,
    producers: Producers,
    /// The snapshot that `producers` began from. It does not say which of the markers before it
    /// were replicated.
    replayed_from: Offset,
    snapshots: Snapshots,
    epochs: Arc<Epochs>,
    /// What `leader-epoch-checkpoint` holds, if there is one.
    stored_epochs: Option<Arc<Epochs>>,

    inventory: Inventory,
    /// The active segment's size when an append last claimed it.
    claimed_size: u64,
    holes: Holes,
    is_end_in_doubt: bool,
    /// The first hole that `producers` or an index of aborted transactions was worked out across.
    replayed_over: Option<Offset>,
    /// Where the first transaction began that was open at such a hole.
    uncertain_from: Option<Offset>,
    /// The log's end at the last [`due_sync`](Self::due_sync). Reads before it are checked.
    fresh_from: Offset,

    /// Everything before it is on disk. It never passes the log's end.
    recovery_point: Offset,
    /// Whether the folder itself is known to be on disk.
    folder_synced: bool,
    /// Whether the files are just as a clean shutdown leaves them.
    at_rest: bool,
    /// No key repeats before it.
    compacted_to: Offset,
    last_sync: Timestamp,
    active_since: Timestamp,
    /// It counts the changes that void work begun outside the owner.
    generation: u64,
    partition: PartitionState,
}

impl Log {
    pub fn reader(&self) -> LogReader {
        LogReader(self.shared.clone())
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn config(&self) -> &LogConfig {
        &self.config
    }

    pub fn set_config(&mut self, config: LogConfig) {
        self.config = config;
        self.publish();
    }

    /// From now on the log reports failed writes there, and takes no batches while it has an error.
    pub fn share_disk(&mut self, disk: DiskState) {
        self.disk = Some(disk);
    }

    /// Plans a pass over the first segment that begins at `offset` or later.
    pub fn plan_scrub(&self, offset: Offset) -> Option<Scrub> {
        let index = self.segments.partition_point(|segment| segment.base < offset);
        let (segment, next) = (self.segments.get(index)?.clone(), self.segments.get(index + 1));
        let claim = self.inventory.get(segment.base);
        Some(Scrub::new(self.reader(), segment, next.map(|next| next.base), claim))
    }

    pub fn offsets(&self) -> LogOffsets {
        let (start, high_watermark) = (self.start, self.high_watermark);
        let unstable = self.producers.first_unstable_offset();
        let last_stable =
            unstable.map_or(high_watermark, |first| first.clamp(start, high_watermark));
        LogOffsets { start, last_stable, high_watermark, end: self.end() }
    }

    /// Clamps the offset to the log's range. After [`open`](Self::open) it is the log start.
    pub fn set_high_watermark(&mut self, offset: Offset) {
        self.high_watermark = offset;
        self.publish();
    }

    /// Records that a leader's epoch begins at the log end, before it has written anything.
    /// On a mirrored partition only batches may add epochs, so its leader does not call this.
    pub fn begin_epoch(&mut self, epoch: LeaderEpoch) {
        self.note_epoch(epoch, self.end());
        self.publish();
    }

    pub fn latest_epoch(&self) -> Option<LeaderEpoch> {
        self.epochs.latest()
    }

    /// Returns where an epoch ends, or `None` for one that is newer than
    /// [`latest_epoch`](Self::latest_epoch).
    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<EpochEnd> {
        self.epochs.end_of(epoch, self.end())
    }

    pub fn producer(&self, id: ProducerId) -> Option<&Producer> {
        self.producers.get(id)
    }

    /// Returns the producers, in the order of their ids.
    pub fn producers(&self) -> Vec<Producer> {
        self.producers.iter().cloned().collect()
    }

    /// The producers whose transaction has no marker yet.
    pub fn open_transactions(&self) -> Vec<Producer> {
        self.producers.iter().filter(|p| p.transaction_start.is_some()).cloned().collect()
    }

    /// The greatest id that this log has held, even if that producer has since been forgotten.
    pub fn max_producer_id(&self) -> Option<ProducerId> {
        self.producers.max_id
    }

    /// Forgets the producers that have no open transaction, and no batch newer than `after`.
    pub fn expire_producers(&mut self, now: Timestamp, after: Duration) {
        self.producers.expire(now, after);
    }

    /// Closes the log as a crash would. It cannot fail.
    pub fn abandon(&mut self) -> Result<()> {
        self.shut();
        Ok(())
    }

    /// Closes the log and removes its folder.
    pub fn delete(&mut self) -> Result<()> {
        self.shut();
        Ok(layout::remove_partition_dir(&self.dir)?)
    }

    fn active(&self) -> &Arc<Segment> {
        self.segments.last().expect("a log has at least one segment")
    }

    fn end(&self) -> Offset {
        self.active().extent().end
    }

    fn note_epoch(&mut self, epoch: LeaderEpoch, offset: Offset) {
        let offset = offset.max(self.start);
        if self.epochs.lacks(epoch, offset) {
            Arc::make_mut(&mut self.epochs).assign(epoch, offset);
        }
    }

    /// Restores the order of the log's offsets, and shows readers the result.
    fn publish(&mut self) {
        self.start = self.start.clamp(self.segments[0].base, self.end());
        self.high_watermark = self.high_watermark.clamp(self.start, self.end());
        self.producers.replicated_to(self.high_watermark);
        let (segments, epochs) = (self.segments.clone(), self.epochs.clone());
        let decompression_ceiling = self.config.decompression_ceiling;
        self.fresh_from = self.fresh_from.min(self.end());
        let offsets = self.offsets();
        let in_order = [offsets.start, offsets.last_stable, offsets.high_watermark, offsets.end];
        assert!(in_order.is_sorted(), "readers of {:?} must not see {offsets:?}", self.dir);
        let view = View {
            segments,
            epochs,
            decompression_ceiling,
            offsets,
            holes: self.holes.ranges().clone(),
            is_end_in_doubt: self.is_end_in_doubt,
            uncertain_from: self.uncertain_from,
            fresh_from: self.fresh_from,
        };
        // Dropping the old view may delete files, which is no work to do under the lock.
        let old = std::mem::replace(&mut *self.shared.view.lock(), view);
        drop(old);
    }

    /// Keeps the snapshots that a truncation or a restart could start from.
    fn prune_snapshots(&mut self) -> Result<()> {
        let newest = self.snapshots.at_stage(Stage::Durable).next_back();
        let segments = &self.segments;
        self.snapshots.retain(|offset, _| {
            segments.binary_search_by_key(&offset, |segment| segment.base).is_ok()
                || (Some(offset) == newest && offset >= segments[0].base)
        })?;
        Ok(())
    }

    fn check_writable(&self) -> Result<()> {
        match self.health {
            Health::Open => Ok(()),
            Health::Failed => Err(LogError::Failed(self.dir.to_path_buf())),
            Health::Closed => Err(LogError::Closed),
        }
    }

    /// Runs a change that cannot be undone halfway.
    fn or_fail<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.check_writable()?;
        change(self).inspect_err(|error| self.fail(error))
    }

    fn shut(&mut self) {
        self.health = Health::Closed;
        *self.shared.closed.write() = true;
        self.segments.iter().flat_map(|segment| segment.files()).for_each(CachedFile::revoke);
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.shut();
    }
}
