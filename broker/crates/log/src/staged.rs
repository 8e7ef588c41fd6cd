//! Segments that are written beside a log, to be swapped in later.

use std::io;
use std::path::Path;
use std::sync::Arc;

use ferry_wire::Offset;
use ferry_wire::batch::Batch;

use crate::cache::FileCache;
use crate::index::AbortedTransaction;
use crate::layout;
use crate::scanner::LONG_READS;
use crate::segment::Segment;

/// This ends like compaction's files, so that a start removes them, and yet cannot take their
/// names.
const STAGE: &str = ".repair.cleaned";

/// Dropping it removes the files that were not put in place.
#[derive(Debug)]
pub(crate) struct Staged {
    dir: Arc<Path>,
    cache: FileCache,
    index_interval: u64,
    segments: Vec<Arc<Segment>>,
    /// The end of the last segment.
    unwritten: Vec<u8>,
}

impl Staged {
    pub fn new(dir: Arc<Path>, cache: FileCache, index_interval: u64) -> Self {
        Self { dir, cache, index_interval, segments: Vec::new(), unwritten: Vec::new() }
    }

    pub fn segments(&self) -> &[Arc<Segment>] {
        &self.segments
    }

    pub fn begin_segment(&mut self, base: Offset) -> io::Result<()> {
        self.write()?;
        self.segments.push(Arc::new(Segment::create(&self.dir, base, STAGE, &self.cache)?));
        Ok(())
    }

    pub fn push(&mut self, batch: &Batch<'_>) -> io::Result<()> {
        self.segments.last().expect("a segment was begun").track(batch, self.index_interval);
        self.unwritten.extend_from_slice(batch.bytes());
        if self.unwritten.len() >= LONG_READS { self.write() } else { Ok(()) }
    }

    fn write(&mut self) -> io::Result<()> {
        let Some(last) = self.segments.last() else { return Ok(()) };
        last.data.write_at(last.size() - self.unwritten.len() as u64, &self.unwritten)?;
        self.unwritten.clear();
        last.write_indexes_if_due()
    }

    /// Gets it all onto the disk. An aborted transaction whose marker is in a hole is kept by the
    /// segment before that hole.
    pub fn finish(&mut self, aborts: Vec<AbortedTransaction>) -> io::Result<()> {
        self.write()?;
        for aborted in aborts {
            let holder = self.segments.iter().rfind(|it| it.base <= aborted.last_offset);
            holder.iter().for_each(|segment| segment.aborts.push(aborted));
        }
        self.segments.iter().try_for_each(|segment| {
            segment.seal()?;
            segment.aborts.write()?;
            segment.sync()
        })
    }

    /// Gives the segments their own names, the last first. `make_way` runs before the first's turn.
    pub fn put_in_place(
        &mut self,
        make_way: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Vec<Arc<Segment>>> {
        let rename = |segment: &Arc<Segment>| {
            let mut files = segment.files().into_iter().zip(layout::SEGMENT_FILES);
            files.try_for_each(|(file, kind)| {
                file.rename(layout::path(&self.dir, segment.base, kind))
            })
        };
        let segments = std::mem::take(&mut self.segments);
        segments.iter().skip(1).rev().try_for_each(rename)?;
        crate::disk::sync_dir(&self.dir)?;
        make_way()?;
        segments.iter().take(1).try_for_each(rename)?;
        crate::disk::sync_dir(&self.dir)?;
        Ok(segments)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if let Err(error) = self.segments.iter().try_for_each(|segment| segment.discard()) {
            tracing::warn!("{error}; the next start will try again");
        }
    }
}
