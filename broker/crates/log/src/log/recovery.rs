//! Opening a log, whatever state a crash or a bad disk left it in.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferry_wire::{Offset, Timestamp, TopicId};

use super::check::{Bounds, NO_LIMIT};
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
use crate::segment::{self, Segment};
use crate::snapshots::{Snapshots, Stage};
use crate::tidy::tidy;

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

    /// Makes a log that knows only its files' names.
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
            claimed_size: 0,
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
        self.start = first;
        self.high_watermark = first;
        self.compacted_to = first;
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
        self.shared.is_damaged.store(false, Ordering::Relaxed);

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

    pub(super) fn index_of(&self, segment: &Segment) -> usize {
        self.segments.partition_point(|other| other.base < segment.base)
    }

    pub(super) fn next_base(&self, segment: &Segment) -> Option<Offset> {
        self.segments.get(self.index_of(segment) + 1).map(|next| next.base)
    }
}
