//! Opening a log, whatever state a crash or a bad disk left it in.
//!
//! A power cut tears or drops what was not synced, and the log simply ends there. Anything else that
//! is wrong is damage: the sound batches stay, and the others become a hole.

use std::path::Path;
use std::sync::Arc;

use ferry_wire::batch::BatchError;
use ferry_wire::{Offset, Timestamp, TopicId};

use super::salvage::set_aside;
use super::{Health, Log, PartitionState};
use crate::cache::FileCache;
use crate::config::LogConfig;
use crate::disk;
use crate::epochs::Epochs;
use crate::error::{LogError, Result};
use crate::holes::Holes;
use crate::inventory::Inventory;
use crate::layout::{self, LOG};
use crate::producers::Producers;
use crate::segment::{self, Extent, Segment};
use crate::snapshots::{Snapshots, Stage};
use crate::tidy::tidy;

const NO_LIMIT: Offset = Offset(i64::MAX);

/// What the data folder's checkpoints say about a log. The default is always safe.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Recovery {
    /// The last process [closed](Log::close) the log, and none has opened it since.
    pub clean_shutdown: bool,
    /// The machine has kept running and no sync has failed, so no crash explains a loss.
    pub kept_unsynced: bool,
    /// A past value of [`Log::recovery_point`].
    pub recovery_point: Offset,
    pub log_start: Offset,
    pub high_watermark: Offset,
}

/// How far each kind of evidence reaches.
#[derive(Clone, Copy)]
struct Bounds {
    /// What lies before it needs no check.
    trusted: Offset,
    /// What is wrong before it is damage.
    intact: Offset,
    /// What is cut before it may be wanted, and is kept aside.
    valued: Offset,
    high_watermark: Offset,
}

impl Log {
    /// Opens the log in `dir`, or creates it. Creating one syncs nothing.
    pub fn open(
        dir: impl AsRef<Path>,
        topic_id: TopicId,
        config: LogConfig,
        cache: &FileCache,
        recovery: Recovery,
        now: Timestamp,
    ) -> Result<Self> {
        let dir: Arc<Path> = dir.as_ref().into();
        let is_new = layout::claim(&dir, topic_id)?;
        loop {
            let mut log = Self::list(dir.clone(), config.clone(), cache, now)?;
            // Checkpoints that speak of a new folder are about an earlier one of its name.
            match log.recover((!is_new).then_some(recovery)) {
                Err(LogError::Damaged { path, .. }) if log.check_at_next_start(&path)? => {}
                recovered => return recovered.map(|()| log),
            }
        }
    }

    /// A log that knows only its files' names.
    fn list(dir: Arc<Path>, config: LogConfig, cache: &FileCache, now: Timestamp) -> Result<Self> {
        let (files, names) = (tidy(&dir, cache)?, layout::names(&dir)?);
        let bases = files.iter().filter(|(_, suffix)| suffix == LOG).map(|&(base, _)| base);
        let segments = bases.map(|base| Arc::new(Segment::new(&dir, base, "", cache)));
        let inventory = Inventory::among(dir.clone(), &names)?;
        let stored_epochs = Epochs::read(&dir)?.filter(|it| inventory.admits(it)).map(Arc::new);
        Ok(Self {
            config,
            cache: cache.clone(),
            health: Health::Open,
            disk: None,
            shared: Arc::default(),
            segments: Arc::new(segments.collect()),
            start: Offset(0),
            high_watermark: Offset(0),
            producers: Producers::default(),
            replayed_from: Offset(0),
            snapshots: Snapshots::among(dir.clone(), &files),
            epochs: stored_epochs.clone().unwrap_or_default(),
            stored_epochs,
            inventory,
            holes: Holes::among(dir.clone(), &names),
            is_end_in_doubt: false,
            replayed_over: None,
            uncertain_from: None,
            fresh_from: NO_LIMIT,
            recovery_point: Offset(0),
            folder_synced: false,
            at_rest: false,
            compacted_to: Offset(0),
            last_sync: now,
            active_since: now,
            generation: 0,
            partition: PartitionState::default(),
            dir,
        })
    }

    fn recover(&mut self, recovery: Option<Recovery>) -> Result<()> {
        self.is_end_in_doubt = recovery.is_some() && self.segments.is_empty();
        let has_files = !self.segments.is_empty();
        let recovery = recovery.filter(|it| has_files || it.kept_unsynced || it.clean_shutdown);
        let recovery = recovery.unwrap_or_default();
        let durable = self.snapshots.at_stage(Stage::Durable).next_back().unwrap_or_default();
        let lost_nothing = recovery.clean_shutdown || recovery.kept_unsynced;
        // A checkpoint may predate a truncation, so only a snapshot proves what was synced.
        let intact = if lost_nothing { NO_LIMIT } else { durable };
        self.restore_absent_segments(intact, recovery.log_start)?;

        let first = self.segments[0].base;
        (self.start, self.high_watermark, self.compacted_to) = (first, first, first);
        let mut rebuilt_from = NO_LIMIT;
        let (durable, sound) = (durable.max(first), self.load_segments(&mut rebuilt_from)?);
        let clean = recovery.clean_shutdown && sound.last() == Some(&true) && durable == self.end();
        // The checkpoint may predate a truncation, and Kafka writes snapshots before it syncs.
        let trusted = if clean { durable } else { durable.min(recovery.recovery_point).max(first) };
        let valued = recovery.high_watermark.max(recovery.recovery_point);
        let bounds = Bounds { trusted, intact, valued, high_watermark: recovery.high_watermark };

        for (segment, is_sound) in self.segments.clone().iter().zip(sound) {
            let is_trusted = clean || self.next_base(segment).is_some_and(|next| next <= trusted);
            if is_trusted && is_sound {
                continue;
            }
            if is_trusted {
                tracing::warn!("rebuilding the indexes of {}", segment.data.path().display());
                rebuilt_from = rebuilt_from.min(segment.base);
            }
            if !self.check(segment, bounds)? {
                break;
            }
        }
        if lost_nothing {
            let closed_at = if recovery.clean_shutdown { durable } else { first };
            self.holes.add(self.end()..closed_at.max(recovery.high_watermark))?;
        }
        self.holes.fit_between(&self.segments)?;
        let end = self.end();
        self.is_end_in_doubt |=
            end < recovery.high_watermark || self.holes.overlaps(&(end..NO_LIMIT));
        self.inventory.withdraw(|_, claimed| claimed > end)?;

        if self.snapshots.retain(|at, _| at <= end)? {
            disk::sync_dir(&self.dir)?;
        }
        self.recovery_point = trusted.min(end);
        Arc::make_mut(&mut self.epochs).forget_from(end);
        if self.stored_epochs.is_some() {
            self.store_epochs()?;
        }
        let known_to = if self.stored_epochs.is_some() { self.recovery_point } else { first };
        let first_hole = self.holes.ranges().first().map_or(NO_LIMIT, |hole| hole.start + -1);
        let rebuilt_from = rebuilt_from.min(first_hole.max(first));
        self.replay(rebuilt_from.min(known_to))?;
        if rebuilt_from < NO_LIMIT {
            for segment in segment::from_offset(&self.segments, rebuilt_from) {
                segment.seal()?;
                segment.sync()?;
            }
        }
        if !clean {
            let unsynced = segment::from_offset(&self.segments, self.recovery_point);
            unsynced[..unsynced.len() - 1].iter().try_for_each(|segment| segment.seal())?;
        }
        // The next recovery may trust the snapshot, and with it the aborts that were just rebuilt.
        if trusted < durable && self.active().aborts.count() > 0 {
            self.active().aborts.write()?;
            self.active().aborts.sync()?;
        }
        self.prune_snapshots()?;
        // A rebuild knows no transaction from before the log's start, so it may differ from a claim.
        for segment in segment::from_offset(&self.segments, rebuilt_from.min(known_to)) {
            self.inventory.withdraw_unless_it_fits(segment)?;
        }
        self.inventory.update(&self.segments);
        self.segments.iter().for_each(|segment| segment.clear_suspicion());
        self.shared.is_damaged.store(false, std::sync::atomic::Ordering::Relaxed);

        let untouched = end == Offset(0);
        self.at_rest = untouched || (clean && self.stored_epochs.is_some());
        self.folder_synced = clean && !untouched;
        // The records before the start were deleted on purpose, so their offsets are never reused.
        self.skip_to(recovery.log_start)?;
        self.holes.fit_between(&self.segments)?;
        self.start = first.max(recovery.log_start);
        Arc::make_mut(&mut self.epochs).forget_before(self.start);
        self.publish();
        Ok(())
    }

    /// Puts an empty segment in the place of each that should be there and is not.
    fn restore_absent_segments(&mut self, intact: Offset, log_start: Offset) -> Result<()> {
        // A power cut may have kept a claim, and lost what it speaks of.
        self.inventory.withdraw(|base, end| end > intact || base >= intact)?;
        let first = self.segments.first().map_or(NO_LIMIT, |segment| segment.base);
        self.inventory.withdraw(|base, end| base < first && end < log_start)?;
        let first_hole =
            self.holes.ranges().first().map(|hole| hole.start).filter(|it| *it < first);
        let wanted = Vec::from_iter(self.inventory.iter().map(|(base, _)| base).chain(first_hole));
        for base in wanted {
            let Err(place) = self.segments.binary_search_by_key(&base, |it| it.base) else {
                continue;
            };
            let segment = Segment::create(&self.dir, base, "", &self.cache)?;
            tracing::error!("{} is missing", segment.data.path().display());
            self.is_end_in_doubt |= place == self.segments.len();
            Arc::make_mut(&mut self.segments).insert(place, Arc::new(segment));
        }
        if self.segments.is_empty() {
            let segment = Segment::create(&self.dir, Offset(0), "", &self.cache)?;
            self.segments = Arc::new(vec![Arc::new(segment)]);
        }
        Ok(())
    }

    /// Returns whether each segment agrees with its indexes, its neighbour and the inventory. Lowers
    /// `rebuilt_from` to the first whose aborted transactions must be worked out again.
    fn load_segments(&mut self, rebuilt_from: &mut Offset) -> Result<Vec<bool>> {
        let mut sound = Vec::new();
        for segment in self.segments.clone().iter() {
            let is_loaded = segment.load()?;
            let offsets = segment.base..segment.extent().end;
            let claim = self.inventory.get(segment.base);
            let has_its_aborts = match claim.map(|claim| claim.fits_aborts_of(segment)) {
                Some(Err(error)) if disk::is_damage(&error) => false,
                fits => fits.unwrap_or(Ok(true))?,
            };
            if !has_its_aborts {
                segment.aborts.clear()?;
                *rebuilt_from = segment.base.min(*rebuilt_from);
            }
            sound.push(
                is_loaded
                    && has_its_aborts
                    && claim.is_none_or(|claim| claim.end <= offsets.end)
                    && self.next_base(segment).is_none_or(|next| offsets.end <= next)
                    && !self.holes.overlaps(&offsets),
            );
        }
        Ok(sound)
    }

    fn index_of(&self, segment: &Segment) -> usize {
        self.segments.partition_point(|other| other.base < segment.base)
    }

    fn next_base(&self, segment: &Segment) -> Option<Offset> {
        self.segments.get(self.index_of(segment) + 1).map(|next| next.base)
    }

    /// Checks every batch of a segment. Returns false if the log ends with it.
    fn check(&mut self, segment: &Segment, bounds: Bounds) -> Result<bool> {
        let (next, trusted) = (self.next_base(segment), bounds.trusted);
        if bounds.intact < NO_LIMIT {
            // After a failed sync, the cache shows what the disk does not have.
            segment.data.evict(0..disk::metadata(&segment.data.path())?.len())?;
        }
        segment.aborts.keep_while(|a| a.first_offset < a.last_offset && a.last_offset < trusted)?;
        let rebuild = |limit| segment.rebuild(limit, self.config.index_interval_bytes);
        let mut limit = next.unwrap_or(NO_LIMIT);
        let mut rebuilt = rebuild(limit);
        // The log's last batch has no neighbour to show that its offset has moved, but a high
        // watermark does that lies just where the batch would end if it left no gap.
        let Extent { end, end_without_gap, .. } = segment.extent();
        if next.is_none() && end_without_gap < end && end_without_gap == bounds.high_watermark {
            limit = end_without_gap;
            rebuilt = rebuild(limit);
        }
        let end = segment.extent().end;
        // A pending snapshot says that the segment before it ends exactly there.
        let rolled_at = next.filter(|next| self.snapshots.is_pending(*next));
        let claimed = self.inventory.get(segment.base).map(|claim| claim.end).max(rolled_at);
        let lost = end..claimed.unwrap_or(end);
        let cause = match rebuilt {
            Err(error) if !error.is_damage() => return Err(error),
            Err(error) => Some(error),
            Ok(()) => None,
        };
        let is_unsynced = end >= bounds.intact && next.is_none_or(|next| next > bounds.intact);
        if is_unsynced && (cause.is_some() || !lost.is_empty()) {
            self.cut_after(segment, cause, bounds.valued)?;
            return Ok(false);
        }
        self.holes.add(lost)?;
        self.inventory.withdraw(|base, claimed| base == segment.base && claimed > end)?;
        if let Some(cause) = cause {
            tracing::error!("{cause}");
            self.salvage_now(segment, limit)?;
        }
        Ok(true)
    }

    fn salvage_now(&mut self, segment: &Segment, limit: Offset) -> Result<()> {
        let (index, path) = (self.index_of(segment), segment.data.path());
        let (size, extent) = (disk::metadata(&path)?.len(), segment.extent());
        let mut salvage = self.salvage_of(index, size);
        // The epochs are not up to date yet.
        salvage.epochs = Arc::default();
        salvage.survey_before(limit)?;
        let runs = &salvage.runs;
        let sound_to = runs.last().map_or(0, |run| run.bytes.end);
        if self.next_base(segment).is_none() && sound_to < size {
            self.is_end_in_doubt = true;
            // A killed process tears its last write short, so a whole batch was acknowledged.
            let end = runs.last().map_or(segment.base, |run| run.offsets.end);
            let mut rest = segment.scan(sound_to..size, 0).in_any_order();
            let lost = rest.peek().ok().flatten().filter(|batch| batch.base_offset() == end);
            self.holes.add(end..lost.map_or(end, |_| end + 1))?;
            if sound_to == extent.size && runs.len() <= 1 && set_aside(&path, sound_to).is_ok() {
                return segment.cut_at_end();
            }
        }
        salvage.copy()?;
        self.swap_in(&mut salvage)
    }

    /// Ends the log with the segment's last good batch, as after a power cut.
    fn cut_after(
        &mut self,
        segment: &Segment,
        cause: Option<LogError>,
        valued: Offset,
    ) -> Result<()> {
        let (path, extent) = (segment.data.path(), segment.extent());
        let is_foreign =
            matches!(cause, Some(LogError::Damaged { cause: BatchError::OldFormat { .. }, .. }));
        let cause =
            cause.map_or_else(|| format!("{} is incomplete", path.display()), |it| it.to_string());
        tracing::warn!("recovery ends the log at offset {}: {cause}", extent.end);
        let keep_copies = extent.end < valued || is_foreign;
        self.inventory.withdraw(|base, _| base >= segment.base)?;
        while self.active().base > segment.base {
            if keep_copies {
                set_aside(&self.active().data.path(), 0)?;
            }
            self.active().discard()?;
            Arc::make_mut(&mut self.segments).pop();
        }
        if keep_copies {
            set_aside(&path, extent.size)?;
        }
        disk::sync_dir(&self.dir)?;
        segment.cut_at_end()
    }
}
