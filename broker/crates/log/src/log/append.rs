//! Appending, and rolling to a new segment.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use ferry_wire::batch::{Batch, BatchError, batches};
use ferry_wire::{LeaderEpoch, Offset, Timestamp};
use twox_hash::XxHash3_64;

use super::Log;
use crate::disk;
use crate::disk_state::DiskState;
use crate::error::{LogError, Result};
use crate::producers::Origin;
use crate::segment::{self, Segment};
use crate::snapshots::Stage;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Appended {
    pub base_offset: Offset,
    pub last_offset: Offset,
    /// For a retry, this is the first try's timestamp. Nothing was written then, and the offsets
    /// are the first try's too.
    pub first_stored: Option<Timestamp>,
}

impl Log {
    /// Gives the batches the next offsets and this epoch, and stores them.
    pub fn append_as_leader(
        &mut self,
        bytes: &[u8],
        epoch: LeaderEpoch,
        origin: Origin,
        now: Timestamp,
    ) -> Result<Appended> {
        self.check_writable()?;
        let (size, limit) = (bytes.len() as u64, self.config.segment_bytes);
        if size > limit {
            return Err(LogError::LargerThanSegment { size, limit });
        }
        self.reset_producers_if_stopped(epoch);
        let mut placed = Vec::with_capacity(bytes.len());
        let mut next = self.end();
        for batch in batches(bytes) {
            let batch = batch?;
            if origin == Origin::Client
                && let Some(stored) = self.producers.duplicate_of(&batch)
            {
                let base_offset = stored.last_offset + -i64::from(stored.offset_delta);
                return Ok(Appended {
                    base_offset,
                    last_offset: stored.last_offset,
                    first_stored: Some(stored.timestamp),
                });
            }
            self.producers.check(&batch, origin)?;
            let header = batch.placed_at(next, epoch);
            placed.extend_from_slice(&header);
            placed.extend_from_slice(&batch.bytes()[header.len()..]);
            next = next + i64::from(batch.last_offset_delta()) + 1;
        }
        let parsed = batches(&placed).collect::<Result<Vec<_>, _>>()?;
        self.append(&placed, &parsed, now)?.ok_or(BatchError::Truncated.into())
    }

    /// Stores a leader's batches untouched, with one write. They may have gaps and be of any size;
    /// their checksums are checked, but not their producers' sequences. A log that holds no batch
    /// takes one that begins before its start.
    ///
    /// A fragment at the end is dropped, and `None` means that there was nothing else. If any
    /// batch is refused, none is stored.
    pub fn append_as_follower(&mut self, bytes: &[u8], now: Timestamp) -> Result<Option<Appended>> {
        self.check_writable()?;
        let parsed = whole_and_checked(bytes).collect::<Result<Vec<_>, _>>()?;
        self.append(bytes, &parsed, now)
    }

    /// A mirror's leader is a follower of its source: see [`Self::append_as_follower`]. But batches
    /// before one that is refused may have been stored.
    pub fn append_as_mirror(&mut self, mut bytes: &[u8], now: Timestamp) -> Result<()> {
        // So much is checked, written and indexed while it is still in the core's cache.
        const PIECE_BYTES: usize = 256 << 10;
        self.check_writable()?;
        let mut parsed = Vec::new();
        loop {
            let mut size = 0;
            for batch in whole_and_checked(bytes) {
                let batch = batch?;
                size += batch.size();
                parsed.push(batch);
                if size >= PIECE_BYTES {
                    break;
                }
            }
            if self.append(bytes, &parsed, now)?.is_none() {
                return Ok(());
            }
            bytes = &bytes[size..];
            parsed.clear();
            if size >= PIECE_BYTES {
                // A client's request would otherwise wait until this thread's time slice ends.
                std::thread::yield_now();
            }
        }
    }

    /// Moves the log end forward over offsets that hold nothing, durably.
    pub fn skip_to(&mut self, offset: Offset) -> Result<()> {
        self.check_writable()?;
        if offset <= self.end() {
            return Ok(());
        }
        // Recovery can tell this gap from a lost tail only if all before it is on disk.
        self.come_to_rest()?;
        let created = (self.snapshots.write(offset, Stage::Durable, &self.producers))
            .and_then(|()| Segment::create(&self.dir, offset, "", &self.cache));
        let segment = match created {
            Ok(segment) => segment,
            Err(error) => {
                self.or_fail(|log| {
                    log.snapshots.retain(|at, _| at != offset)?;
                    Ok(disk::sync_dir(&log.dir)?)
                })?;
                return Err(error.into());
            }
        };
        self.or_fail(|log| {
            // The first segment stays even if empty, because its name is the log start.
            let (last, has_hole) = (log.active().base, !log.holes.ranges().is_empty());
            if log.segments.len() > 1 && log.active().size() == 0 && !has_hole {
                log.inventory.withdraw(|base, _| base == last)?;
                disk::sync_dir(&log.dir)?;
                log.active().discard()?;
                Arc::make_mut(&mut log.segments).pop();
            }
            Arc::make_mut(&mut log.segments).push(Arc::new(segment));
            disk::sync_dir(&log.dir)?;
            log.inventory.update(&log.segments);
            log.recovery_point = offset;
            log.publish();
            log.prune_snapshots()
        })
    }

    /// `parsed` are the batches at the front of `bytes`.
    fn append(
        &mut self,
        bytes: &[u8],
        parsed: &[Batch<'_>],
        now: Timestamp,
    ) -> Result<Option<Appended>> {
        let (Some(first), Some(last)) = (parsed.first(), parsed.last()) else { return Ok(None) };
        let (base_offset, last_offset) = (first.base_offset(), last.last_offset());
        self.check_offsets(parsed)?;
        self.disk.iter().try_for_each(DiskState::check)?;
        let stored =
            self.store(bytes, parsed, now).inspect_err(|error| self.note_failed_write(error));
        self.publish();
        stored.map(|()| Some(Appended { base_offset, last_offset, first_stored: None }))
    }

    fn store(&mut self, mut bytes: &[u8], mut parsed: &[Batch<'_>], now: Timestamp) -> Result<()> {
        // This takes one round, unless the offsets leap further than one segment can index.
        while let Some(first) = parsed.first() {
            let together = |batch: &Batch| segment::fits(first.base_offset(), batch.last_offset());
            let (run, rest) = parsed.split_at(parsed.partition_point(together));
            let (run_bytes, rest_bytes) =
                bytes.split_at(run.iter().map(|batch| batch.size()).sum());
            self.make_room(run, run_bytes.len() as u64, now)?;
            self.write(run_bytes, run)?;
            bytes = rest_bytes;
            parsed = rest;
        }
        self.claim_growth();
        if (self.end() - self.recovery_point).unsigned_abs() >= self.config.flush_messages {
            self.sync()?;
        }
        Ok(())
    }

    /// The high watermark is stored only every few seconds, and shows no loss of newer records. A
    /// claim costs a rename, so it is made only when the segment has grown by an eighth. A copy
    /// needs none, since it would fetch a lost end from its source.
    fn claim_growth(&mut self) {
        const LEAST_GROWTH: u64 = 4 << 10;
        let (size, claimed) = (self.active().size(), self.claimed_size);
        let is_recent =
            claimed > 0 && (claimed..claimed + LEAST_GROWTH.max(claimed / 8)).contains(&size);
        if !is_recent && !self.partition.is_mirrored {
            self.claimed_size = size;
            self.inventory.update(&self.segments[self.segments.len() - 1..]);
        }
    }

    fn check_offsets(&self, parsed: &[Batch<'_>]) -> Result<()> {
        let mut end = self.end();
        let mut may_straddle = self.segments.len() == 1 && self.active().size() == 0;
        for batch in parsed {
            let (base, last) = (batch.base_offset(), batch.last_offset());
            let lowest = if may_straddle { Offset(0) } else { end };
            if base < lowest || last < base.max(end) || last == Offset(i64::MAX) {
                return Err(LogError::UnexpectedOffset { base, last, end });
            }
            end = batch.next_offset();
            may_straddle = false;
        }
        Ok(())
    }

    fn make_room(&mut self, run: &[Batch<'_>], size: u64, now: Timestamp) -> Result<()> {
        let (Some(first), Some(last)) = (run.first(), run.last()) else { return Ok(()) };
        if size > segment::MAX_SIZE {
            return Err(LogError::LargerThanSegment { size, limit: segment::MAX_SIZE });
        }
        let (active, config) = (self.active(), &self.config);
        let extent = active.extent();
        let age = match extent.first_timestamp {
            Timestamp(..0) => now.since(self.active_since),
            oldest => {
                run.iter().map(|b| b.max_timestamp().since(oldest)).fold(Duration::ZERO, Ord::max)
            }
        };
        if extent.size + size > config.segment_bytes.min(segment::MAX_SIZE)
            || (age > self.longest_segment_time() && self.rolls_by_age())
            || active.offsets.size().max(active.times.size()) >= config.segment_index_bytes
            || !active.can_index(last.last_offset())
        {
            self.roll(now)?;
        }
        if !self.active().can_index(last.last_offset()) {
            self.skip_to(first.base_offset())?;
        }
        Ok(())
    }

    fn longest_segment_time(&self) -> Duration {
        let config = &self.config;
        let lag = if config.compact { config.max_compaction_lag } else { Duration::MAX };
        let longest = config.segment_time.min(lag);
        if config.segment_jitter.is_zero() {
            return longest;
        }
        // Partitions that were created together should not all roll together.
        let seed = self.active().base.0.unsigned_abs();
        let hash = XxHash3_64::oneshot_with_seed(seed, self.dir.as_os_str().as_bytes());
        longest - config.segment_jitter.min(longest) / 1000 * (hash % 1000) as u32
    }

    /// Starts a new segment, unless the active one is empty. Syncing the old one is left for later.
    pub(super) fn roll(&mut self, now: Timestamp) -> Result<()> {
        if self.active().size() == 0 {
            return Ok(());
        }
        let base = self.end();
        self.at_rest = false;
        self.active().seal()?;
        self.snapshots.write(base, Stage::Pending, &self.producers)?;
        let segment = Segment::create(&self.dir, base, "", &self.cache)?;
        Arc::make_mut(&mut self.segments).push(Arc::new(segment));
        self.inventory.update(&self.segments);
        self.active_since = now;
        Ok(())
    }

    /// Nothing can fail once the bytes are in the file, so a failure leaves the log as it was.
    fn write(&mut self, bytes: &[u8], run: &[Batch<'_>]) -> Result<()> {
        let end = self.end();
        assert!(run.iter().all(|it| it.last_offset() >= end), "a log's offsets only rise");
        let active = self.active().clone();
        self.at_rest = false;
        active.write_indexes_if_due()?;
        // Opened first: running out of descriptors is no reason to give up on the log.
        let (file, path, size) = (active.data.open()?, active.data.path(), active.size());
        if let Err(error) = disk::write_at(&file, &path, size, bytes) {
            self.or_fail(|_| Ok(disk::truncate(&file, &path, size)?))?;
            return Err(error.into());
        }
        for batch in run {
            active.track(batch, self.config.index_interval_bytes);
            self.note_epoch(batch.leader_epoch(), batch.base_offset());
            if let Some(aborted) = self.producers.apply(batch) {
                active.aborts.push(aborted);
            }
        }
        Ok(())
    }
}

fn whole_and_checked(bytes: &[u8]) -> impl Iterator<Item = Result<Batch<'_>, BatchError>> {
    let whole = batches(bytes).take_while(|batch| !matches!(batch, Err(BatchError::Truncated)));
    whole.map(|batch| batch.and_then(|it| it.verify_crc().map(|()| it)))
}
