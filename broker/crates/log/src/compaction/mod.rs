//! The long work of compaction, which runs without the log's owner.
//!
//! A pass first maps the keys of the *dirty* offsets, as many as fit in its memory. It then copies
//! the log from its start, a few segments at a time, without the records that those keys replace.
//! A mirrored log loses only those of them that its source has lost too.

mod filter;
mod key_map;
mod transactions;

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferry_wire::batch::Batch;
use ferry_wire::{Offset, Timestamp};

use self::filter::{Filter, Spared};
use self::key_map::KeyMap;
use self::transactions::Transactions;
use crate::cache::FileCache;
use crate::config::LogConfig;
use crate::error::{LogError, Result};
use crate::index::AbortedTransaction;
use crate::producers::Producers;
use crate::scanner::LONG_READS;
use crate::segment::{self, Segment};
use crate::{disk, layout};

/// Whether a mirror's source may still serve a record at an offset. It is asked in rising order.
pub type SourceHolds<'a> = &'a mut dyn FnMut(Offset) -> bool;

/// One pass over one log. Alternate [`run`](Self::run) with [`Log::install`](crate::Log::install).
/// A log may have only one pass at a time.
#[derive(Debug)]
pub struct Compaction {
    dir: Arc<Path>,
    cache: FileCache,
    config: LogConfig,
    generation: u64,
    /// The segments from the next to be copied up to the active one, whose index may name an
    /// earlier abort.
    segments: VecDeque<Arc<Segment>>,
    /// The offsets that were not compacted before. They end where a segment begins.
    dirty: Range<Offset>,
    filter: Filter,
    keys_mapped: bool,
}

/// A compacted segment that is on disk, ready to replace others. Dropping it removes their files
/// if it was installed and its own if not, which can be slow, so it is best done without the owner.
#[derive(Debug)]
#[must_use]
pub struct Cleaned {
    pub(crate) generation: u64,
    pub(crate) replaces: Vec<Arc<Segment>>,
    pub(crate) segment: Arc<Segment>,
    /// It is set on the last segment of a pass.
    pub(crate) compacted_to: Option<Offset>,
    pub(crate) installed: bool,
}

impl Cleaned {
    pub fn bytes_freed(&self) -> u64 {
        self.replaces.iter().map(|old| old.size()).sum::<u64>().saturating_sub(self.segment.size())
    }
}

impl Drop for Cleaned {
    fn drop(&mut self) {
        if !self.installed
            && let Err(error) = self.segment.discard()
        {
            tracing::warn!("{error}; the next start will try again");
        }
    }
}

/// The state of a log that a pass begins from.
pub(crate) struct CompactionPlan<'a> {
    pub dir: &'a Arc<Path>,
    pub cache: &'a FileCache,
    pub config: &'a LogConfig,
    pub generation: u64,
    pub segments: &'a [Arc<Segment>],
    pub producers: &'a Producers,
    pub is_mirrored: bool,
    pub dirty: Range<Offset>,
}

impl Compaction {
    pub(crate) fn new(plan: CompactionPlan<'_>, key_map_bytes: usize, now: Timestamp) -> Self {
        let producers = plan.producers.iter().map(|p| (p.id, (p.epoch, p.last_data_offset())));
        let most_keys = usize::try_from(plan.dirty.end - plan.dirty.start).unwrap_or(usize::MAX);
        Self {
            dir: plan.dir.clone(),
            cache: plan.cache.clone(),
            config: plan.config.clone(),
            generation: plan.generation,
            segments: plan.segments.iter().cloned().collect(),
            filter: Filter {
                decompression_ceiling: plan.config.decompression_ceiling,
                now,
                horizon: now + plan.config.delete_retention,
                producers: producers.collect(),
                keys: KeyMap::new(key_map_bytes, most_keys),
                mapped: plan.dirty.clone(),
                transactions: Transactions::default(),
                spared: plan.is_mirrored.then(Spared::default),
            },
            dirty: plan.dirty,
            keys_mapped: false,
        }
    }

    /// Writes the next compacted segment. `None` ends the pass, as setting `stop` does promptly.
    /// After an error the log is unchanged, and the pass must be dropped.
    pub fn run(&mut self, stop: &AtomicBool) -> Result<Option<Cleaned>> {
        self.run_following(stop, &mut |_| true)
    }

    /// Like [`run`](Self::run), with the source to ask if the log is mirrored.
    pub fn run_following(
        &mut self,
        stop: &AtomicBool,
        source: SourceHolds<'_>,
    ) -> Result<Option<Cleaned>> {
        if !self.keys_mapped {
            self.filter.mapped.end = self.map_keys(stop)?;
            self.keys_mapped = true;
        }
        let count = self.next_group();
        if count == 0 || stop.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let base = self.segments[0].base;
        let finishes = self.segments[count].base >= self.filter.mapped.end;
        let mut cleaned = Cleaned {
            generation: self.generation,
            replaces: self.segments.range(..count).cloned().collect(),
            segment: Arc::new(Segment::create(&self.dir, base, layout::CLEANED, &self.cache)?),
            compacted_to: None,
            installed: false,
        };
        if !self.copy(&cleaned, stop, source)? {
            self.segments.clear();
            return Ok(None);
        }
        cleaned.compacted_to = finishes.then(|| self.filter.compacted_to());
        cleaned.segment.seal()?;
        // Even an empty index is written, to replace the old index whenever a crash interrupts the
        // swap.
        cleaned.segment.aborts.write()?;
        cleaned.segment.sync()?;
        self.segments.drain(..count);
        Ok(Some(cleaned))
    }

    /// Returns the first offset that was not mapped.
    fn map_keys(&mut self, stop: &AtomicBool) -> Result<Offset> {
        let mut transactions = Transactions::default();
        let segments = &*self.segments.make_contiguous();
        let dirty = segment::from_offset(segments, self.dirty.start);
        for segment in dirty.iter().take_while(|segment| segment.base < self.dirty.end) {
            transactions.enter_segment(aborted_during(segment, segments)?);
            let mut scanner = segment.scan_from(self.dirty.start, LONG_READS)?;
            while let Some(batch) = scanner.next_batch()? {
                if stop.load(Ordering::Relaxed) {
                    return Ok(self.dirty.start);
                }
                if batch.is_control() || transactions.aborted(&batch).is_some() {
                    continue;
                }
                for record in &batch.records(self.config.decompression_ceiling)? {
                    let (key, offset) = record.map(|record| (record.key, record.offset))?;
                    let key = key.filter(|_| offset >= self.dirty.start);
                    if key.is_some_and(|key| !self.filter.keys.insert(key, offset)) {
                        return Ok(offset);
                    }
                }
            }
        }
        Ok(self.dirty.end)
    }

    /// Returns how many of the next segments fit in one, even if nothing is removed from them.
    fn next_group(&self) -> usize {
        let Some(first) = self.segments.front() else { return 0 };
        let (mut size, mut index_size) = (0, 0);
        let mapped = self.segments.iter().take_while(|s| s.base < self.filter.mapped.end);
        let group = mapped.take_while(|segment| {
            size += segment.size();
            index_size += segment.offsets.size().max(segment.times.size());
            let fits = size <= self.config.segment_bytes.min(segment::MAX_SIZE)
                && index_size <= self.config.segment_index_bytes
                && (segment.size() == 0 || first.can_index(segment.extent().end + -1));
            fits || segment.base == first.base
        });
        group.count()
    }

    /// Copies what compaction leaves of a segment. Returns false if it was stopped.
    fn copy(
        &mut self,
        cleaned: &Cleaned,
        stop: &AtomicBool,
        source: SourceHolds<'_>,
    ) -> Result<bool> {
        let output = &cleaned.segment;
        // Recovery tells by the last batch which segments this one replaces, so that batch stays.
        let filled = cleaned.replaces.iter().map(|segment| segment.extent()).rfind(|e| e.size > 0);
        let end = filled.map(|extent| extent.end);
        let mut unwritten = Vec::new();
        let write = |unwritten: &mut Vec<u8>| {
            output.data.write_at(output.size() - unwritten.len() as u64, unwritten)?;
            unwritten.clear();
            output.write_indexes_if_due()
        };
        for segment in &cleaned.replaces {
            let aborted = aborted_during(segment, self.segments.make_contiguous())?;
            self.filter.transactions.enter_segment(aborted);
            let mut scanner = segment.scan(0..segment.size(), LONG_READS);
            while let Some(batch) = scanner.next_batch()? {
                if stop.load(Ordering::Relaxed) {
                    return Ok(false);
                }
                let remains =
                    self.filter.apply(&batch, Some(batch.next_offset()) == end, source)?;
                if let Some(bytes) = remains.batch {
                    output.track(&*Batch::parse(&bytes)?, self.config.index_interval_bytes);
                    unwritten.extend_from_slice(&bytes);
                }
                remains.aborted.into_iter().for_each(|aborted| output.aborts.push(aborted));
                if unwritten.len() >= LONG_READS {
                    write(&mut unwritten)?;
                }
            }
        }
        write(&mut unwritten)?;
        if output.size() > segment::MAX_SIZE {
            return Err(LogError::LargerThanSegment {
                size: output.size(),
                limit: segment::MAX_SIZE,
            });
        }
        // Retention goes by this time when records have none.
        if let Some(newest) = cleaned.replaces.last() {
            output.data.open()?.set_modified(disk::metadata(&newest.data.path())?.modified()?)?;
        }
        Ok(true)
    }
}

fn aborted_during(segment: &Segment, log: &[Arc<Segment>]) -> Result<Vec<AbortedTransaction>> {
    Ok(segment::aborted_in(log, segment.base..segment.extent().end)?)
}
