//! The offsets whose batches this replica has lost, and must fetch again.
//!
//! Each range is an empty file, `.ferry_missing.START.END`, so that it can be noted on a full disk.
//! Without one, a hole would look like a gap that compaction left.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferry_wire::Offset;

use crate::segment::Segment;
use crate::{disk, layout};

const PREFIX: &str = ".ferry_missing.";

#[derive(Debug)]
pub(crate) struct Holes {
    pub dir: Arc<Path>,
    /// The ranges are in order. Once a log is open, each lies between two segments, or begins at
    /// the log's end.
    ranges: Arc<Vec<Range<Offset>>>,
}

impl Holes {
    pub fn among(dir: Arc<Path>, names: &[String]) -> Self {
        let range = |name: &String| {
            let [start, end] = layout::numbers_in(name.strip_prefix(PREFIX)?)?;
            (start < end).then_some(Offset(start)..Offset(end))
        };
        let mut ranges = Vec::from_iter(names.iter().filter_map(range));
        ranges.sort_by_key(|range| range.start);
        Self { dir, ranges: Arc::new(ranges) }
    }

    pub fn ranges(&self) -> &Arc<Vec<Range<Offset>>> {
        &self.ranges
    }

    pub fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.ranges.iter().any(|hole| hole.start < offsets.end && offsets.start < hole.end)
    }

    /// Durably notes that any offset of the range that no segment spans is lost.
    pub fn add(&mut self, range: Range<Offset>) -> io::Result<()> {
        self.replace(self.ranges.iter().cloned().chain([range]).collect())
    }

    /// Durably notes that nothing in the range is lost any more.
    pub fn remove(&mut self, range: Range<Offset>) -> io::Result<()> {
        let rest = |hole: &Range<Offset>| {
            [hole.start..hole.end.min(range.start), hole.start.max(range.end)..hole.end]
        };
        self.replace(self.ranges.iter().flat_map(rest).collect())
    }

    /// Narrows the ranges to what the segments do not span.
    pub fn fit_between(&mut self, segments: &[Arc<Segment>]) -> io::Result<()> {
        if self.ranges.is_empty() {
            return Ok(());
        }
        let limits = segments.iter().skip(1).map(|next| next.base).chain([Offset(i64::MAX)]);
        let within_gap = |(segment, limit): (&Arc<Segment>, Offset)| {
            let gap = segment.extent().end..limit;
            let near = self.ranges.iter().filter(|it| it.start < gap.end && gap.start < it.end);
            let start = near.clone().map(|it| it.start).min()?;
            let end = near.map(|it| it.end).max()?;
            Some(start.max(gap.start)..end.min(gap.end))
        };
        self.replace(segments.iter().zip(limits).filter_map(within_gap).collect())
    }

    /// The new files come first, so that a crash leaves too much noted and never too little.
    fn replace(&mut self, mut ranges: Vec<Range<Offset>>) -> io::Result<()> {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_by_key(|range| (range.start, range.end));
        ranges.dedup();
        if ranges == *self.ranges {
            return Ok(());
        }
        for range in ranges.iter().filter(|range| !self.ranges.contains(range)) {
            disk::create(&self.path(range))?;
        }
        disk::sync_dir(&self.dir)?;
        for range in self.ranges.iter().filter(|range| !ranges.contains(range)) {
            disk::remove(&self.path(range))?;
        }
        self.ranges = Arc::new(ranges);
        disk::sync_dir(&self.dir)
    }

    fn path(&self, range: &Range<Offset>) -> PathBuf {
        self.dir.join(format!("{PREFIX}{}.{}", range.start, range.end))
    }
}

/// Returns whether a partition's folder lacks records that it once had.
pub fn has_holes(dir: &Path) -> io::Result<bool> {
    Ok(!Holes::among(dir.into(), &layout::names(dir)?).ranges.is_empty())
}
