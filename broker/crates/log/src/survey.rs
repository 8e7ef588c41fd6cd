//! Finding the sound stretches of a damaged segment.

use std::ops::Range;

use ferry_wire::Offset;
use ferry_wire::batch::BatchHeader;

use crate::disk;
use crate::epoch_order::EpochOrder;
use crate::epochs::Epochs;
use crate::error::{LogError, Result};
use crate::scanner::{LONG_READS, SHORT_READS};
use crate::segment::Segment;

/// Where a batch has its format's number, which is 2.
const MAGIC: usize = 16;

/// Sound batches, one after another.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Run {
    pub bytes: Range<u64>,
    pub offsets: Range<Offset>,
}

/// The runs in the first `size` bytes of a segment whose offsets lie within `offsets`.
pub(crate) fn survey(
    segment: &Segment,
    size: u64,
    offsets: Range<Offset>,
    noted: &Epochs,
) -> Result<Vec<Run>> {
    let (mut runs, limit) = (Vec::<Run>::new(), offsets.end);
    // Whether a batch is known to begin at `position`.
    let (mut position, mut is_aligned) = (0, true);
    while position < size {
        let lowest = if position == 0 { offsets.start } else { segment.base };
        let floor = runs.last().map_or(lowest, |run| run.offsets.end);
        let (run, stop) = walk(segment, position..size, floor, limit, noted)?;
        // A record's value may hold batches too, but those never end where the file does.
        is_aligned &= run.is_some() || stop.next.is_some();
        runs.extend(run.filter(|run| is_aligned || run.bytes.end == size));
        position = match stop.next {
            _ if stop.at == size => break,
            Some(next) if next == size || begins_batch(segment, next..size)? => next,
            _ => {
                is_aligned = false;
                search(segment, stop.at + 1..size, limit)?
            }
        };
    }
    Ok(runs)
}

struct Stop {
    /// Where the batch begins that ended a run.
    at: u64,
    /// Where that batch says that it ends.
    next: Option<u64>,
}

/// Turns damage into `None`, and passes on the errors that say nothing about the bytes.
fn if_sound<T>(read: Result<Option<T>>) -> Result<Option<T>> {
    match read {
        Err(error) if error.is_damage() => Ok(None),
        other => other,
    }
}

fn walk(
    segment: &Segment,
    bytes: Range<u64>,
    floor: Offset,
    limit: Offset,
    noted: &Epochs,
) -> Result<(Option<Run>, Stop)> {
    let mut scanner = segment.scan(bytes.clone(), LONG_READS).in_any_order();
    let (mut run, mut before_last) = (None::<Run>, None);
    let mut epochs = EpochOrder::default();
    loop {
        let at = scanner.position();
        let next = if_sound(scanner.peek())?.map(|header| at + header.size() as u64);
        let stop = Stop { at, next };
        let Some(batch) = if_sound(scanner.next_batch())? else {
            if at == bytes.end && epochs.is_last_wrong(None) {
                let at = before_last.as_ref().map_or(bytes.start, |run: &Run| run.bytes.end);
                return Ok((before_last, Stop { at, next: Some(bytes.end) }));
            }
            return Ok((run, stop));
        };
        let (base, end) = (batch.base_offset(), batch.next_offset());
        if base < floor || !segment.may_hold(&batch, limit) {
            return Ok((run, stop));
        }
        // Of two neighbours that contradict each other, either may be the wrong one.
        if run.as_ref().is_some_and(|run| base < run.offsets.end)
            || epochs.refutes_last(&batch, noted)
        {
            return Ok((before_last, stop));
        }
        let start = run.as_ref().map_or(base, |run| run.offsets.start);
        let longer = Run { bytes: bytes.start..at + batch.size() as u64, offsets: start..end };
        before_last = run.replace(longer);
    }
}

fn begins_batch(segment: &Segment, bytes: Range<u64>) -> Result<bool> {
    Ok(if_sound(segment.scan(bytes, SHORT_READS).next_batch())?.is_some())
}

/// The first position at which a sound batch seems to begin, or the end of `bytes`.
fn search(segment: &Segment, bytes: Range<u64>, limit: Offset) -> Result<u64> {
    let header_size = ferry_wire::batch::HEADER_SIZE;
    let mut block = Vec::new();
    for start in bytes.clone().step_by(LONG_READS) {
        block.resize((bytes.end - start).min((LONG_READS + header_size) as u64) as usize, 0);
        match segment.data.read_at(start, &mut block) {
            Err(error) if disk::is_damage(&error) => continue,
            read => read.map_err(LogError::from)?,
        }
        for (skip, header) in block.windows(header_size).enumerate() {
            let may_fit = header[MAGIC] == 2
                && BatchHeader::parse(header).is_ok_and(|it| segment.may_hold(&it, limit));
            if may_fit && begins_batch(segment, start + skip as u64..bytes.end)? {
                return Ok(start + skip as u64);
            }
        }
    }
    Ok(bytes.end)
}
