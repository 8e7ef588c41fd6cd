//! Opening a log, whatever state a crash left it in.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use ferry_wire::batch::{BatchError, HEADER_SIZE};
use ferry_wire::{Offset, Timestamp, TopicId};

use super::{Health, Log, PartitionState};
use crate::cache::FileCache;
use crate::config::LogConfig;
use crate::disk;
use crate::epochs::Epochs;
use crate::error::{LogError, Result};
use crate::layout::{self, CLEANED, DELETED, LOG, SEGMENT_FILES, SWAP};
use crate::producers::Producers;
use crate::scanner::{SHORT_READS, Scanner};
use crate::segment::{self, Segment};
use crate::snapshots::{Snapshots, Stage};

/// What the data folder's checkpoints say about a log. The default is always safe.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Recovery {
    /// The last process [closed](Log::close) the log, and none has opened it since.
    pub clean_shutdown: bool,
    /// A past value of [`Log::recovery_point`].
    pub recovery_point: Offset,
    pub log_start: Offset,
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
        layout::claim(&dir, topic_id)?;
        let files = tidy(&dir, cache)?;
        let bases = files.iter().filter(|(_, suffix)| suffix == LOG).map(|&(base, _)| base);
        let mut segments: Vec<_> =
            bases.map(|base| Arc::new(Segment::new(&dir, base, "", cache))).collect();
        // Checkpoints that speak of a log with no segment are about an earlier one of its name.
        let recovery = if segments.is_empty() { Recovery::default() } else { recovery };
        if segments.is_empty() {
            segments.push(Arc::new(Segment::create(&dir, Offset(0), "", cache)?));
        }
        let stored_epochs = Epochs::read(&dir)?.map(Arc::new);
        let first = segments[0].base;
        let mut log = Self {
            config,
            cache: cache.clone(),
            health: Health::Open,
            shared: Arc::default(),
            segments: Arc::new(segments),
            start: first,
            high_watermark: first,
            producers: Producers::default(),
            replayed_from: first,
            snapshots: Snapshots::among(dir.clone(), &files),
            epochs: stored_epochs.clone().unwrap_or_default(),
            stored_epochs,
            recovery_point: first,
            folder_synced: false,
            at_rest: false,
            compacted_to: first,
            last_sync: now,
            active_since: now,
            generation: 0,
            partition: PartitionState::default(),
            dir,
        };
        log.recover(recovery)?;
        Ok(log)
    }

    fn recover(&mut self, recovery: Recovery) -> Result<()> {
        let first = self.start;
        let sound =
            self.segments.iter().map(|segment| segment.load()).collect::<Result<Vec<_>>>()?;
        let durable = self.snapshots.at_stage(Stage::Durable).next_back().unwrap_or(first);
        let clean = recovery.clean_shutdown && sound.last() == Some(&true) && durable == self.end();
        // The checkpoint may predate a truncation, and Kafka writes snapshots before it syncs.
        let trusted = if clean { durable } else { durable.min(recovery.recovery_point).max(first) };

        let mut repaired = Vec::new();
        for (index, segment) in self.segments.clone().iter().enumerate() {
            let next = self.segments.get(index + 1).map(|next| next.base);
            if clean || next.is_some_and(|next| next <= trusted) {
                if !sound[index] {
                    tracing::warn!("rebuilding the indexes of {}", segment.data.path().display());
                    self.rebuild(segment, next, trusted)?;
                    repaired.push(segment.clone());
                }
            } else if next.is_some_and(|next| next <= durable) {
                // No crash damages this segment, and cutting here would cost all the later ones.
                self.rebuild(segment, next, trusted)?;
            } else if !self.check(index, trusted, durable.max(recovery.recovery_point))? {
                break;
            }
        }

        let end = self.end();
        if self.snapshots.retain(|at, _| at <= end)? {
            disk::sync_dir(&self.dir)?;
        }
        self.recovery_point = trusted.min(end);
        Arc::make_mut(&mut self.epochs).forget_from(end);
        if self.stored_epochs.is_some() {
            self.store_epochs()?;
        }
        let known_to = if self.stored_epochs.is_some() { self.recovery_point } else { first };
        self.replay(repaired.first().map_or(known_to, |segment| segment.base.min(known_to)))?;
        for segment in &repaired {
            segment.seal()?;
            segment.sync()?;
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

        let untouched = end == Offset(0);
        self.at_rest = untouched || (clean && self.stored_epochs.is_some());
        self.folder_synced = clean && !untouched;
        // The records before the start were deleted on purpose, so their offsets are never reused.
        self.skip_to(recovery.log_start)?;
        self.start = first.max(recovery.log_start);
        Arc::make_mut(&mut self.epochs).forget_before(self.start);
        self.publish();
        Ok(())
    }

    fn rebuild(&self, segment: &Segment, next: Option<Offset>, trusted: Offset) -> Result<()> {
        segment.aborts.keep_while(|a| a.first_offset < a.last_offset && a.last_offset < trusted)?;
        segment.rebuild(next.unwrap_or(Offset(i64::MAX)), self.config.index_interval_bytes)
    }

    /// Checks a segment that may not have reached the disk. If it is incomplete, ends the log
    /// with its last good batch and returns false. `synced` is the most that was ever on disk.
    fn check(&mut self, index: usize, trusted: Offset, synced: Offset) -> Result<bool> {
        let segment = self.segments[index].clone();
        let next = self.segments.get(index + 1).map(|next| next.base);
        let outcome = self.rebuild(&segment, next, trusted);
        let (path, extent) = (segment.data.path(), segment.extent());
        let lost_tail =
            next.is_some_and(|next| extent.end < next && self.snapshots.is_pending(next));
        let cause = match outcome {
            Ok(()) if lost_tail => BatchError::Truncated,
            Ok(()) => return Ok(true),
            Err(LogError::Damaged { cause, .. }) => cause,
            Err(error) => return Err(error),
        };
        tracing::warn!(
            "recovery ends the log at offset {}, byte {} of {}: {cause}",
            extent.end,
            extent.size,
            path.display()
        );
        // No crash explains these, so someone may want what follows.
        let keep_copies = extent.end < synced || matches!(cause, BatchError::OldFormat { .. });
        while self.segments.len() > index + 1 {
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
        segment.data.truncate(extent.size)?;
        segment.data.sync()?;
        segment.aborts.keep_while(|aborted| aborted.last_offset < extent.end)?;
        Ok(false)
    }

    /// Works out the producers afresh, from a snapshot no later than `from` and the batches after
    /// it. Adds the epochs and aborted transactions that are missing on the way.
    pub(super) fn replay(&mut self, from: Offset) -> Result<()> {
        let snapshot = self.snapshots.load(from)?;
        let (from, producers) = snapshot.unwrap_or((self.segments[0].base, Producers::default()));
        (self.replayed_from, self.producers) = (from, producers);
        self.producers.leader_epoch = self.epochs.at(from + -1);
        for segment in segment::from_offset(&self.segments.clone(), from) {
            let mut scanner = segment.scan_from(from, SHORT_READS)?;
            while let Some(header) = scanner.peek()? {
                self.note_epoch(header.leader_epoch(), header.base_offset());
                if !header.is_control() {
                    self.producers.apply_data(&header);
                    scanner.next_header()?;
                } else if let Some(batch) = scanner.next_batch()?
                    && let Some(aborted) = self.producers.apply(&batch)
                    && segment
                        .aborts
                        .last()
                        .is_none_or(|last| last.last_offset < aborted.last_offset)
                {
                    segment.aborts.push(aborted);
                }
            }
        }
        Ok(())
    }
}

/// Copies a file, from `position` on, to a name that nothing reads or deletes.
fn set_aside(path: &Path, position: u64) -> io::Result<()> {
    let mut source = File::open(path).map_err(|error| disk::explain("open", path, error))?;
    let copy = disk::with_suffix(path, &format!(".{position}.damaged"));
    source.seek(SeekFrom::Start(position))?;
    io::copy(&mut source, &mut disk::create(&copy)?)
        .map_err(|error| disk::explain("write", &copy, error))?;
    tracing::error!("the bytes that recovery removed are kept in {}", copy.display());
    disk::sync_path(&copy)
}

/// Finishes or undoes whatever a crash interrupted, and lists the files that are left.
fn tidy(dir: &Path, cache: &FileCache) -> Result<Vec<(Offset, String)>> {
    let mut files = layout::list(dir)?;
    let swapped = [LOG, SWAP].concat();
    while let Some(&(base, _)) = files.iter().find(|(_, suffix)| *suffix == swapped) {
        finish_swap(dir, base, &files, cache)?;
        files = layout::list(dir)?;
    }
    let has_log = |base: Offset| files.binary_search(&(base, LOG.to_owned())).is_ok();
    let mut kept = Vec::new();
    for (offset, suffix) in &files {
        let temporary = [CLEANED, SWAP, DELETED, ".tmp"].iter().any(|end| suffix.ends_with(end));
        if temporary || (SEGMENT_FILES.contains(&suffix.as_str()) && !has_log(*offset)) {
            disk::remove(&layout::path(dir, *offset, suffix))?;
        } else {
            kept.push((*offset, suffix.clone()));
        }
    }
    Ok(kept)
}

/// Puts a compacted segment in the place of those that it covers.
fn finish_swap(
    dir: &Path,
    base: Offset,
    files: &[(Offset, String)],
    cache: &FileCache,
) -> Result<()> {
    let swap_path = |kind: &str| layout::path(dir, base, &[kind, SWAP].concat());
    let data = cache.file(swap_path(LOG));
    let mut scanner = Scanner::new(&data, 0..disk::metadata(&data.path())?.len(), HEADER_SIZE);
    let mut end = base;
    while let Some(batch) = scanner.next_header()? {
        end = batch.next_offset();
    }
    for (covered, suffix) in files {
        if suffix == LOG && base < *covered && *covered < end {
            disk::remove(&layout::path(dir, *covered, LOG))?;
        }
    }
    disk::sync_dir(dir)?;
    for kind in SEGMENT_FILES {
        disk::if_present(disk::rename(&swap_path(kind), &layout::path(dir, base, kind)))?;
    }
    Ok(disk::sync_dir(dir)?)
}
