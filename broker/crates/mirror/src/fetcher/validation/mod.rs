//! Where one partition's copy stands, and what each reply of the source means for it.
//!
//! Offsets alone cannot show that the source is still the log we were copying: it may have been
//! truncated and written again, or deleted and created again. So whenever that could have happened
//! unseen, the cursor fetches its own last batch once more and compares. This needs no more than
//! the right to read, and works on every version. Where that batch is gone, leader epochs still
//! show a truncation: see [`Cursor::last_epoch`].
//!
//! The cursor passes an offset only on proof that the source has nothing there. An empty reply is
//! none by itself. Nor is a batch that begins past our end, since no checksum covers its base
//! offset: the batches on both sides of the gap must be seen in their places.

pub(crate) mod mark;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferry_wire::batch::{BatchError, BatchHeader, batches};
use ferry_wire::mirror::FailureKind;
use ferry_wire::{LeaderEpoch, Offset, Timestamp};

use self::mark::{BatchMark, recreated};
use crate::protocol::failure::{Halt, cannot_follow, corrupt, fence_epoch};

/// A longer silence between two fetches, beyond their long poll, calls for a comparison.
const MAX_BLIND_TIME: Duration = Duration::from_secs(2);
/// The copy fails after this many replies in a row that have bytes but no usable batch. One can be
/// a race; this many cannot.
const MAX_STALLS: u8 = 5;

/// One partition's part of a fetch response without an error.
#[derive(Debug, Clone)]
pub(crate) struct FetchedPart {
    pub records: Bytes,
    pub log_start: Offset,
    pub high_watermark: Offset,
    /// No partition before it got any bytes, so the source had room for a whole batch.
    pub first_in_line: bool,
    /// It has no records, and the source has proven that it has none at [`Cursor::unread`].
    pub is_gap: bool,
}

/// What to do to the local log, in the order of the fields.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct LogWrite {
    pub batches: Bytes,
    /// The log's end moves here, because the source has no batch up to it.
    pub skip_to: Option<Offset>,
    pub log_start: Option<Offset>,
}

impl LogWrite {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Advance {
    pub write: LogWrite,
    /// The source's high watermark, unless it would claim a match with our log that is not proven.
    pub source_end: Option<Offset>,
    /// `source_end` is only that of a topic of the same name: it is not yet known to be our log.
    pub is_unconfirmed: bool,
    /// Compaction has removed some of the offsets that `write` passes.
    pub passes_gap: bool,
    /// The source was in doubt, and could not show the copy's last batch. Unless a topic id vouches
    /// for it, other evidence must be sought before `write` or any later one is applied.
    pub is_unproven: bool,
    /// Why the copy cannot go on after `write`.
    pub halt: Option<Halt>,
}

/// Whether the source is known to continue our log.
///
/// `Unchecked` goes to `JustChecked` or `Behind`; `JustChecked` to `Checked`; any to `Unchecked`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Trust {
    Unchecked,
    /// The source's high watermark is below our end. A new leader's is, for a moment; if its log
    /// is shorter too, a fetch at our end is out of range.
    Behind,
    /// The next reply is taken however late it comes, so that a slow source cannot keep us
    /// comparing for ever.
    JustChecked,
    Checked,
}

/// Where the copy of one partition stands. It runs ahead of the log: each [`LogWrite`] must be
/// applied, in order, or the cursor dropped.
#[derive(Debug, Clone)]
pub(crate) struct Cursor {
    /// Where the local log starts. It follows the source's start, and only rises.
    start: Offset,
    /// The first offset that is not copied yet. It only rises.
    next: Offset,
    last_batch: Option<BatchMark>,
    leader_epoch: LeaderEpoch,
    trust: Trust,
    /// The epoch that a reply went on with before the last comparison, which so vouches for it.
    next_epoch: Option<LeaderEpoch>,
    asked_at: Option<Instant>,
    /// A batch after a gap that no other followed. It is taken once a fetch at its own last offset
    /// has found it there.
    leap: Option<BatchMark>,
    /// The epoch of our last batch, if the source no longer has that batch. The next has no lower.
    lost_epoch: Option<LeaderEpoch>,
    /// The high watermark of the previous reply, if that was a proven gap.
    gap_until: Option<Offset>,
    stalls: u8,
    /// The last fetch was out of range, as one is that names an epoch newer than the source's.
    refused: bool,
}

impl Cursor {
    /// Makes the cursor for a local log from `start` to `end`, led at `leader_epoch`.
    pub fn new(
        start: Offset,
        end: Offset,
        last_batch: Option<BatchMark>,
        leader_epoch: LeaderEpoch,
    ) -> Self {
        let (trust, asked_at, gap_until) = (Trust::Unchecked, None, None);
        Self {
            start,
            next: end,
            last_batch,
            leader_epoch,
            trust,
            next_epoch: None,
            leap: None,
            lost_epoch: None,
            asked_at,
            gap_until,
            stalls: 0,
            refused: false,
        }
    }

    /// The partition has a new source leader or a new connection, at this epoch if that is known.
    pub fn reconnect(&mut self, source_epoch: LeaderEpoch) -> Result<(), Halt> {
        self.trust = Trust::Unchecked;
        self.gap_until = None;
        self.leap = None;
        self.check_epoch(source_epoch)
    }

    /// The offset for a fetch that is sent `now` and may wait for `max_wait`.
    pub fn fetch_offset(&mut self, now: Instant, max_wait: Duration) -> Offset {
        let blind =
            self.asked_at.replace(now).is_some_and(|at| now > at + max_wait + MAX_BLIND_TIME);
        if blind && self.trust == Trust::Checked {
            self.trust = Trust::Unchecked;
        }
        self.leap = self.leap.filter(|_| self.trust != Trust::Unchecked);
        self.position()
    }

    fn position(&self) -> Offset {
        self.to_compare().or(self.leap).map_or(self.next, |batch| batch.last)
    }

    /// Returns what the fetch in flight could have been given, if its reply has this high
    /// watermark.
    pub fn unread(&self, high_watermark: Offset) -> Range<Offset> {
        self.position()..high_watermark
    }

    /// The greatest timestamp in the copy's last batch.
    pub(crate) fn newest_timestamp(&self) -> Option<Timestamp> {
        self.last_batch.map(|batch| batch.newest)
    }

    /// Returns whether the next reply is the first since the source was last in doubt.
    pub(crate) fn is_unchecked(&self) -> bool {
        self.trust == Trust::Unchecked
    }

    /// Returns whether a further reply with this high watermark and no batch would change nothing.
    pub(crate) fn has_reached(&self, high_watermark: Offset) -> bool {
        self.trust == Trust::Checked && self.next == high_watermark && self.stalls == 0
    }

    /// Returns where the log should start.
    pub fn log_start(&self) -> Offset {
        self.start
    }

    /// The epoch at the end of the copy. On the source it must not end any sooner.
    pub fn last_epoch(&self) -> Option<LeaderEpoch> {
        // A fetch past our end would pass for a claim that the epoch lasts that long.
        let may_claim = !self.refused && self.leap.is_none();
        let at_the_end = |batch: &BatchMark| batch.last + 1 == self.next && may_claim;
        self.last_batch.filter(at_the_end)?.epoch.known()
    }

    /// Asked about [`Self::last_epoch`], the source says that its `epoch` lasts until `end`.
    pub(crate) fn check_epoch_end(&self, epoch: LeaderEpoch, end: Offset) -> Result<(), Halt> {
        if self.last_epoch().is_none_or(|ours| epoch >= ours && end >= self.next) {
            return Ok(());
        }
        Err(self.diverged(epoch, end))
    }

    /// The source has found that the copy does not fit its log, where `epoch` lasts until `end`.
    pub fn diverged(&self, epoch: LeaderEpoch, end: Offset) -> Halt {
        let found = format!(
            "The source's leader epoch {epoch} ends at offset {end}, which does not fit the copy \
             up to offset {}",
            self.next
        );
        cannot_follow(FailureKind::Diverged, format!("{found}: {TRUNCATED_OR_RECREATED}"))
    }

    fn to_compare(&self) -> Option<BatchMark> {
        self.last_batch.filter(|batch| self.trust == Trust::Unchecked && batch.last >= self.start)
    }

    pub fn advance(&mut self, reply: &FetchedPart) -> Advance {
        self.refused = false;
        let mut advance = Advance::default();
        let (start, next) = (self.start, self.next);
        advance.halt = self.try_advance(reply, &mut advance).err();
        assert!(self.start >= start && self.next >= next, "a cursor never moves back");
        advance
    }

    fn try_advance(&mut self, reply: &FetchedPart, advance: &mut Advance) -> Result<(), Halt> {
        let gap_until = self.gap_until.take();
        let is_at_next = self.position() == self.next;
        let Some(skipped) = self.establish_trust(reply, advance)? else {
            self.leap = None;
            advance.source_end = Some(reply.high_watermark).filter(|end| *end > self.next);
            advance.is_unconfirmed = advance.source_end.is_some();
            return Ok(());
        };
        let before = self.next;
        let taken = self.take_batches(reply, skipped, advance);
        if self.next > before || skipped > 0 || reply.records.is_empty() {
            self.stalls = 0;
        } else if reply.first_in_line {
            self.stalls += 1;
        }
        taken?;
        if self.stalls >= MAX_STALLS {
            return Err(corrupt(self.next, "its replies hold no whole, committed batch"));
        }
        if reply.is_gap && is_at_next && reply.high_watermark > self.next {
            // Compaction removed the tail. One reply could be a race with the watermark.
            match gap_until {
                Some(until) => {
                    self.next = until.min(reply.high_watermark);
                    advance.write.skip_to = Some(self.next);
                    advance.passes_gap = true;
                }
                None => self.gap_until = Some(reply.high_watermark),
            }
        }
        // A start past our end is a loss, which the next fetch reports with our log untouched.
        if reply.log_start > self.start && reply.log_start <= self.next {
            self.start = reply.log_start;
            advance.write.log_start = Some(self.start);
        }
        advance.source_end = Some(reply.high_watermark.max(self.next));
        Ok(())
    }

    /// Returns how many bytes of the reply repeat our last batch, or `None` if none of it may be
    /// used.
    fn establish_trust(
        &mut self,
        reply: &FetchedPart,
        advance: &mut Advance,
    ) -> Result<Option<usize>, Halt> {
        let first = BatchHeader::parse(&reply.records).ok();
        let has_nothing = reply.is_gap || self.unread(reply.high_watermark).is_empty();
        let had_its_turn = first.is_some() || (reply.first_in_line && has_nothing);
        let (mut skipped, mut is_gone, mut is_proven) = (0, false, false);
        if let Some(ours) = self.to_compare().filter(|_| first.is_some() || reply.is_gap) {
            // If compaction removed our last batch there, only its epoch can tell, and a fetch
            // from inside the batch has not asked whether that epoch reaches its end.
            let theirs = first.filter(|first| first.base_offset() <= ours.last);
            is_gone = theirs.is_none();
            self.lost_epoch = is_gone.then_some(ours.epoch);
            if let Some(theirs) = theirs {
                let mark = BatchMark::from(&theirs);
                ours.compare(&mark)?;
                is_proven = mark == ours;
                skipped = theirs.size().min(reply.records.len());
            }
        }
        // A source that truncated and wrote again did so under a new epoch.
        // A leap is taken only if it is the very batch that a trusted reply has shown.
        let unseen = first.filter(|_| self.leap.is_none());
        let epoch = unseen.map(|first| first.leader_epoch());
        let new_epoch = epoch.zip(self.last_batch).is_some_and(|(epoch, last)| epoch != last.epoch);
        let is_unvouched = new_epoch && std::mem::replace(&mut self.next_epoch, epoch) != epoch;
        // A fetch passes over a batch whose base offset is too low. One from our last batch does not.
        let opens_gap = unseen
            .is_some_and(|it| (self.next + 1..reply.high_watermark).contains(&it.base_offset()));
        let was_unchecked = self.trust == Trust::Unchecked;
        self.trust = match self.trust {
            _ if reply.high_watermark < self.next && first.is_none() => Trust::Behind,
            Trust::Behind => Trust::Unchecked,
            Trust::Unchecked if had_its_turn || self.to_compare().is_none() => Trust::JustChecked,
            Trust::JustChecked if is_unvouched => Trust::Unchecked,
            Trust::JustChecked if had_its_turn => Trust::Checked,
            Trust::Checked if new_epoch || opens_gap => Trust::Unchecked,
            unchanged => unchanged,
        };
        let is_trusted = matches!(self.trust, Trust::JustChecked | Trust::Checked);
        advance.is_unproven = was_unchecked && is_trusted && !is_proven && self.next > Offset(0);
        Ok((is_trusted && !is_gone).then_some(skipped))
    }

    /// Takes the reply's whole, committed batches from `from` on, up to the first that is at fault.
    fn take_batches(
        &mut self,
        reply: &FetchedPart,
        from: usize,
        advance: &mut Advance,
    ) -> Result<(), Halt> {
        if reply.records.is_empty() && !reply.is_gap {
            return Ok(());
        }
        let leap = self.leap.take();
        let first = BatchHeader::parse(&reply.records).ok().map(|first| BatchMark::from(&first));
        if let Some(leap) = leap.filter(|leap| Some(*leap) != first) {
            if leap.is_in(&reply.records) == Some(false) {
                return Err(corrupt(self.next, "two of its batches claim the same offsets"));
            }
            // This reply began past our end, so it shows nothing of the offsets before it.
            return Ok(());
        }
        let (mut end, mut has_leapt) = (from, false);
        let mut take = || {
            for batch in batches(&reply.records[from..]) {
                let batch = match batch {
                    Ok(batch) => batch,
                    Err(BatchError::Truncated) if end > 0 => {
                        let base = base_offset_at(&reply.records[end..]);
                        if base.is_some_and(|base| base < self.next) {
                            return Err(corrupt(self.next, OUT_OF_ORDER));
                        }
                        break;
                    }
                    Err(BatchError::Truncated) => break,
                    Err(error) => return Err(corrupt(self.next, error)),
                };
                let (base, mark) = (batch.base_offset(), BatchMark::from(&*batch));
                if base < Offset(0) || batch.last_offset_delta() < 0 {
                    return Err(corrupt(self.next, "a batch has negative offsets"));
                }
                // No checksum covers the base offset, so this also stops one that is far out.
                if batch.next_offset() > reply.high_watermark {
                    break;
                }
                self.check_epoch(mark.epoch)?;
                if mark.epoch.known().is_some() && Some(mark.epoch) < self.lost_epoch {
                    let found = format!("The source's leader epoch falls back at offset {base}");
                    return Err(recreated(&found));
                }
                // The source's log may start in the middle of the first batch that we copy.
                let is_empty = self.last_batch.is_none() && self.start >= self.next;
                if base < self.next && (!is_empty || batch.last_offset() < self.next) {
                    return Err(if end > from {
                        corrupt(self.next, OUT_OF_ORDER)
                    } else {
                        Self::misfit(self.next)
                    });
                }
                if base > self.next {
                    match base_offset_at(&reply.records[end + batch.size()..]) {
                        Some(following) if following < batch.next_offset() => {
                            return Err(corrupt(self.next, OUT_OF_ORDER));
                        }
                        None if leap != Some(mark) => {
                            self.leap = Some(mark);
                            break;
                        }
                        _ => has_leapt = true,
                    }
                }
                let has_lost = batch.record_count() <= batch.last_offset_delta();
                advance.passes_gap |= has_leapt || has_lost;
                self.next = batch.next_offset();
                self.last_batch = Some(mark);
                self.lost_epoch = None;
                end += batch.size();
            }
            Ok(())
        };
        let outcome = take();
        if end > from {
            advance.write.batches = reply.records.slice(from..end);
        }
        // The next reply is likely to open with a gap too, and would then be fetched twice.
        if has_leapt && self.leap.is_none() && self.next < reply.high_watermark {
            self.trust = Trust::Unchecked;
        }
        outcome
    }

    /// The source has a batch across the `end` of the copy.
    pub(crate) fn misfit(end: Offset) -> Halt {
        let found = format!("The source's batches do not meet the copy at offset {end}");
        cannot_follow(FailureKind::Diverged, format!("{found}: {TRUNCATED_OR_RECREATED}"))
    }

    fn check_epoch(&self, source: LeaderEpoch) -> Result<(), Halt> {
        fence_epoch(source, self.leader_epoch).map_or(Ok(()), |_| Err(Halt::SourceEpoch(source)))
    }

    /// A fetch was out of range, and the source's log now runs from `start` to `high_watermark`.
    pub(crate) fn out_of_range(
        &mut self,
        start: Offset,
        high_watermark: Offset,
    ) -> Result<(), Halt> {
        if start > self.next {
            return Err(Halt::Trimmed(start));
        }
        if high_watermark < self.next {
            let found = format!(
                "The source ends at offset {high_watermark}, but the copy reaches {}",
                self.next
            );
            let message = format!("{found}: {TRUNCATED_OR_RECREATED}");
            return Err(cannot_follow(FailureKind::Diverged, message));
        }
        self.stalls += 1;
        if self.stalls >= MAX_STALLS {
            return Err(corrupt(self.next, "it refuses an offset that it says it has"));
        }
        if let Some(expired) = self.last_batch.take_if(|batch| batch.last < start) {
            self.lost_epoch = Some(expired.epoch);
        }
        self.leap = None;
        self.refused = true;
        self.trust = Trust::Unchecked;
        Ok(())
    }
}

/// The base offset of the batch, or the fragment of one, at the front of `bytes`.
fn base_offset_at(bytes: &[u8]) -> Option<Offset> {
    Offset(i64::from_be_bytes(*bytes.first_chunk()?)).known()
}

const OUT_OF_ORDER: &str = "its batches are out of order";
const TRUNCATED_OR_RECREATED: &str = "it truncated its log, or the topic was re-created";
