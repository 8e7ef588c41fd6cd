//! Setting a damaged segment aside, and keeping its sound batches.
//!
//! Each sound stretch becomes a segment of its own, so a hole always lies between two segments,
//! and filling it rewrites nothing.

use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferry_wire::{Offset, Timestamp};

use super::Log;
use crate::epochs::Epochs;
use crate::error::Result;
use crate::reader::Shared;
use crate::scanner::LONG_READS;
use crate::segment::{self, Segment};
use crate::staged::Staged;
use crate::survey::{Run, survey};
use crate::{disk, layout};

/// The slow part of a salvage, which runs without the log's owner.
#[derive(Debug)]
#[must_use]
pub struct Salvage {
    dir: Arc<Path>,
    shared: Arc<Shared>,
    generation: u64,
    segment: Arc<Segment>,
    size: u64,
    floor: Offset,
    pub(super) epochs: Arc<Epochs>,
    /// Where the next segment begins.
    limit: Option<Offset>,
    pub(super) runs: Vec<Run>,
    pieces: Staged,
    lost: Vec<Range<Offset>>,
    /// Whether the pieces hold all of the segment's bytes, as when only an index was damaged.
    is_complete: bool,
    has_lost_aborts: bool,
}

impl Salvage {
    /// Reads the whole segment. Returns how many of its bytes are sound.
    pub fn survey(&mut self) -> Result<u64> {
        self.survey_before(self.limit.unwrap_or(Offset(i64::MAX)))
    }

    pub(super) fn survey_before(&mut self, limit: Offset) -> Result<u64> {
        let runs = survey(&self.segment, self.size, self.floor..limit, &self.epochs)?;
        // A disk that reads nothing at all may come back, and says nothing about this file.
        disk::read(&self.dir.join(layout::PARTITION_METADATA))?;
        let (mut position, mut offset) = (0, self.segment.base);
        for run in &runs {
            self.lost.extend((run.bytes.start > position).then_some(offset..run.offsets.start));
            position = run.bytes.end;
            offset = run.offsets.end;
        }
        self.lost.extend(self.limit.filter(|_| position < self.size).map(|limit| offset..limit));
        self.is_complete = self.lost.is_empty() && position == self.size;
        self.shared.is_damaged.fetch_or(!self.is_complete, Ordering::Relaxed);
        self.runs = runs;
        Ok(self.runs.iter().map(|run| run.bytes.end - run.bytes.start).sum())
    }

    /// Copies what the survey found to be sound.
    pub fn copy(&mut self) -> Result<()> {
        self.pieces.begin_segment(self.segment.base)?;
        for run in &self.runs {
            // The first piece keeps the segment's name, which may be the log's start.
            if run.bytes.start > 0 && run.offsets.start > self.segment.base {
                self.pieces.begin_segment(run.offsets.start)?;
            }
            let mut scanner = self.segment.scan(run.bytes.clone(), LONG_READS);
            while let Some(batch) = scanner.next_batch()? {
                self.pieces.push(&batch)?;
            }
        }
        let aborts = match self.segment.aborts.all() {
            Err(error) if disk::is_damage(&error) => {
                self.has_lost_aborts = true;
                Vec::new()
            }
            aborts => aborts?,
        };
        Ok(self.pieces.finish(aborts)?)
    }
}

impl Log {
    /// Plans the work on a segment in which a read has failed, if there is one.
    pub fn plan_salvage(&mut self, now: Timestamp) -> Result<Option<Salvage>> {
        let Some(index) = self.segments.iter().position(|it| it.is_suspect()) else {
            self.shared.is_damaged.store(false, Ordering::Relaxed);
            return Ok(None);
        };
        self.check_writable()?;
        if index + 1 == self.segments.len() {
            // Appends must go elsewhere, and a segment with nothing in it has nothing to lose.
            self.roll(now).inspect_err(|error| self.note_failed_write(error))?;
            self.publish();
        }
        let (segment, is_rolled) = (&self.segments[index], index + 1 < self.segments.len());
        if !is_rolled {
            segment.clear_suspicion();
        }
        Ok(is_rolled.then(|| self.salvage_of(index, segment.size())))
    }

    pub(super) fn salvage_of(&self, index: usize, size: u64) -> Salvage {
        let (dir, interval) = (self.dir.clone(), self.config.index_interval_bytes);
        Salvage {
            pieces: Staged::new(dir.clone(), self.cache.clone(), interval),
            dir,
            shared: self.shared.clone(),
            generation: self.generation,
            segment: self.segments[index].clone(),
            size,
            floor: segment::floor(&self.segments, &self.segments[index]),
            epochs: self.epochs.clone(),
            limit: self.segments.get(index + 1).map(|next| next.base),
            runs: Vec::new(),
            lost: Vec::new(),
            is_complete: false,
            has_lost_aborts: false,
        }
    }

    /// Puts the pieces in the segment's place, unless the log has changed meanwhile.
    pub fn install_salvage(&mut self, salvage: &mut Salvage) -> Result<()> {
        let is_present = self.segments.iter().any(|it| Arc::ptr_eq(it, &salvage.segment));
        if salvage.generation == self.generation && is_present {
            let base = salvage.segment.base;
            let claim = self.inventory.get(base);
            let fits = claim.is_none_or(|it| it.fits_aborts_of(&salvage.segment).unwrap_or(false));
            self.rewrite(|log| {
                log.swap_in(salvage)?;
                log.holes.fit_between(&log.segments)?;
                if salvage.has_lost_aborts || !fits {
                    log.forget_derived_after(base)?;
                    log.derive_again_from(base)?;
                }
                Ok(())
            })?;
            self.shared.is_damaged.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    pub(super) fn swap_in(&mut self, salvage: &mut Salvage) -> Result<()> {
        let (old, path) = (&salvage.segment, salvage.segment.data.path());
        // Until the swap is complete, any of the segment's offsets may be absent.
        let last = salvage.pieces.segments().last().map_or(old.base, |it| it.extent().end);
        let end = salvage.lost.last().map_or(last, |lost| lost.end.max(last));
        self.holes.add(old.base..end)?;
        self.inventory.withdraw(|base, _| base == old.base)?;
        let aside = unused_name(&path, 0);
        let pieces = salvage.pieces.put_in_place(|| {
            if salvage.is_complete {
                return old.discard();
            }
            disk::if_present(old.data.rename(aside.clone()))?;
            old.files().into_iter().take(3).try_for_each(|index| index.discard())
        })?;
        if salvage.is_complete {
            tracing::warn!("rebuilt {} and its indexes; no record was lost", path.display());
        } else {
            tracing::error!("{} is damaged; it is kept as {}", path.display(), aside.display());
        }
        let index = self.segments.partition_point(|it| it.base < old.base);
        Arc::make_mut(&mut self.segments).splice(index..=index, pieces);
        Ok(())
    }
}

fn unused_name(path: &Path, position: u64) -> PathBuf {
    let repeats = (2..).map(|count| format!(".{position}.{count}.damaged"));
    let suffixes = [format!(".{position}.damaged")].into_iter().chain(repeats);
    let mut names = suffixes.map(|suffix| disk::with_suffix(path, &suffix));
    names.find(|name| !name.exists()).expect("the names never end")
}

/// Copies a file, from `position` on, to a name that nothing reads or deletes.
pub(super) fn set_aside(path: &Path, position: u64) -> io::Result<()> {
    let mut source = disk::open(path)?;
    if source.seek(SeekFrom::End(0))? <= position {
        return Ok(());
    }
    let copy = unused_name(path, position);
    source.seek(SeekFrom::Start(position))?;
    io::copy(&mut source, &mut disk::create(&copy)?)
        .map_err(|error| disk::explain("write", &copy, error))?;
    tracing::error!("the bytes that recovery removed are kept in {}", copy.display());
    disk::sync_path(&copy)
}
