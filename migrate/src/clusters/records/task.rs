//! One partition to compare, how far its comparison has come, and what it needs next.

use std::ops::Range;
use std::time::SystemTime;

use ferry_wire::{Offset, Timestamp, TopicPartition};
use tokio::time::Instant;

use super::reader::Halt;
use crate::finding::Finding;
use crate::journal::Compared;
use crate::judge::{Cleanup, Pair};
use crate::playbook::Side;

/// A copy that is no further behind than this gets its tombstones within moments.
const SMALL_LAG: i64 = 1_000;
/// Each turn of librdkafka takes a while to begin, so each covers this many times the last.
const WINDOW_GROWTH: i64 = 8;
const FIRST_WINDOW: i64 = 512;
/// It is assumed until some of the partition has been read.
const USUAL_RECORD_BYTES: u64 = 256;

pub const SIDES: [Side; 2] = [Side::Source, Side::Destination];

/// How a comparison goes about it.
#[derive(Debug, Clone, Copy)]
pub struct Method {
    /// Otherwise a partition is left where it first needs librdkafka.
    pub decodes: bool,
    /// The comparison is one of many that trail the copy. It leaves a compacted partition's keys
    /// until the copy keeps up, since each look at them reads the whole log.
    pub trails: bool,
    /// The batches were written anew by a replay, and so have other producers and leader epochs.
    pub is_replayed: bool,
    pub witness: Witness,
}

impl Method {
    pub const WHOLE: Self =
        Self { decodes: true, trails: false, is_replayed: false, witness: Witness::None };
}

/// How much librdkafka reads of what has been found equal as bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Witness {
    None,
    Sample,
    All,
}

/// A fetch from both sides.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Read {
    pub from: Offset,
    /// Only such a fetch lists the aborted transactions.
    pub is_committed: bool,
}

/// Work for librdkafka.
#[derive(Debug, Clone, PartialEq)]
pub enum Decoding {
    Anchor,
    MissingHead(Range<Offset>),
    /// The bytes differ before `until`, for a reason, or a plain fetch does not get them.
    Records {
        until: Offset,
    },
    /// The bytes differ for no reason. `finding` stands if no record shows more.
    Difference {
        until: Offset,
        finding: Box<Finding>,
    },
    Sample(Range<Offset>),
    Deep,
    Keys,
}

#[derive(Debug, PartialEq)]
pub enum Need {
    Bytes(Read),
    Decoder(Decoding),
    Nothing,
}

#[derive(Clone)]
pub struct Task {
    pub partition: TopicPartition,
    pub pair: Pair,
    pub cleanup: Cleanup,
    pub progress: Compared,
    pub method: Method,
    /// The stretch that librdkafka is still to read as a sample.
    pub sample: Option<Range<Offset>>,
    /// What the comparison of bytes has asked of librdkafka.
    pub handed_over: Option<Decoding>,
    /// Both logs still have what the last comparison ended with.
    pub is_anchored: bool,
    pub is_head_explained: bool,
    /// It only reads again what has been compared.
    pub is_witness: bool,
    /// Since when its fetches have been failing.
    pub troubled_since: Option<Instant>,
    has_begun: bool,
    /// From here on, both sides have their records.
    start: Offset,
    /// A gap may be where the source has dropped a tombstone that the mirror never saw.
    gaps_hide_tombstones: bool,
    /// The least number of offsets that librdkafka reads in its next turn.
    window: i64,
}

impl Task {
    pub fn new(
        partition: TopicPartition,
        pair: Pair,
        cleanup: Cleanup,
        progress: Compared,
        method: Method,
    ) -> Self {
        let mut task = Self {
            partition,
            pair,
            cleanup,
            progress,
            method,
            sample: None,
            handed_over: None,
            is_anchored: false,
            is_head_explained: false,
            is_witness: false,
            troubled_since: None,
            has_begun: false,
            start: pair.source.start.max(pair.destination.start),
            gaps_hide_tombstones: false,
            window: FIRST_WINDOW,
        };
        if task.was_truncated() {
            task.progress = Compared::default();
        }
        task
    }

    /// A task that leaves no trace, for a second look at the offsets from `from` on.
    pub fn scratch(&self, from: Offset) -> Self {
        let has_gaps = self.progress.has_gaps;
        let progress =
            Compared { next: from, committed_next: from, has_gaps, ..Compared::default() };
        Self { progress, is_witness: true, ..self.clone() }
    }

    /// Where the comparison ends: at the end of the copy, as far as both logs reach.
    pub fn end(&self) -> Offset {
        let Pair { source, destination, cut } = self.pair;
        source.end.min(destination.end).min(cut.map_or(source.end, |cut| cut.copied))
    }

    /// From here on, both sides have their records.
    pub fn common_start(&self) -> Offset {
        self.start.min(self.end())
    }

    /// Up to here, every transaction has ended on both sides.
    pub fn stable_end(&self) -> Offset {
        self.end().min(self.pair.source.stable).min(self.pair.destination.stable)
    }

    pub fn unread(&self) -> Range<Offset> {
        self.common_start().max(self.progress.next)..self.end()
    }

    /// A guess at the size of so many offsets.
    pub fn bytes_in(&self, offsets: i64) -> u64 {
        let each = self.progress.bytes_per_record().unwrap_or(USUAL_RECORD_BYTES);
        offsets.max(0).unsigned_abs().saturating_mul(each)
    }

    pub fn need(&mut self) -> Need {
        if let Some(decoding) = self.handed_over.take() {
            return Need::Decoder(decoding);
        }
        if self.read().is_some() {
            if let Some(from) = self.unchecked_anchor() {
                let is_level = self.progress.committed_next >= self.progress.next;
                let is_committed = is_level && self.progress.next < self.stable_end();
                return Need::Bytes(Read { from, is_committed });
            }
            if !self.has_begun {
                if let Some(head) = self.missing_head() {
                    return Need::Decoder(Decoding::MissingHead(head));
                }
                self.begin();
            }
        }
        if let Some(sample) = self.sample.take_if(|it| it.end <= self.progress.next) {
            return Need::Decoder(Decoding::Sample(sample));
        }
        if let Some(read) = self.read() {
            return Need::Bytes(read);
        }
        if self.progress.keys_in_doubt && (!self.method.trails || self.keeps_up()) {
            return Need::Decoder(Decoding::Keys);
        }
        if self.method.witness == Witness::All && !self.progress.is_deep() {
            return Need::Decoder(Decoding::Deep);
        }
        Need::Nothing
    }

    /// What lies behind an open transaction is read once for its bytes, and again for its status.
    fn read(&self) -> Option<Read> {
        let Compared { next, committed_next, .. } = self.progress;
        if committed_next < self.stable_end() {
            return Some(Read { from: committed_next, is_committed: true });
        }
        (next < self.end()).then_some(Read { from: next, is_committed: false })
    }

    /// How far reads of this kind have come.
    pub fn reached(&self, read: Read) -> Offset {
        if read.is_committed { self.progress.committed_next } else { self.progress.next }
    }

    /// Where a read of this kind must stop.
    pub fn limit(&self, read: Read) -> Offset {
        if read.is_committed { self.stable_end() } else { self.end() }
    }

    /// The offset at which the last comparison ended, unless that is known to be as it was. If a
    /// log was truncated and written again, what that comparison found no longer holds.
    pub fn unchecked_anchor(&self) -> Option<Offset> {
        let of_batch = self.progress.last_batch.map(|(offset, _)| offset);
        let offset = Offset(of_batch.or(self.progress.anchor.map(|(offset, _)| offset))?);
        (!self.is_anchored && (self.common_start()..self.end()).contains(&offset)).then_some(offset)
    }

    /// Whether the replies that showed the anchor also serve for what follows it.
    pub fn goes_on_with(&mut self, read: Read) -> bool {
        if self.missing_head().is_some() {
            return false;
        }
        self.begin();
        self.read().is_some_and(|it| it.is_committed == read.is_committed && it.from >= read.from)
    }

    pub fn start_afresh(&mut self) {
        self.progress = Compared::default();
        self.is_anchored = true;
    }

    /// The offsets that the source has and the destination has dropped, if that needs a reason.
    fn missing_head(&self) -> Option<Range<Offset>> {
        let from = self.progress.next.max(self.pair.source.start);
        let to = self.pair.destination.start.min(self.end());
        let needs_reason = !self.is_head_explained && !self.cleanup.may_drop_anything;
        (needs_reason && from < to).then_some(from..to)
    }

    fn begin(&mut self) {
        self.has_begun = true;
        self.is_anchored = true;
        if self.progress.equal == 0
            && self.progress.compacted == 0
            && self.progress.next < self.end()
        {
            self.note_keys_agree();
        } else {
            let agreed_at = self.progress.keys_agreed_at;
            self.gaps_hide_tombstones = self.cleanup.is_compacted
                && self.cleanup.may_have_lost_tombstones(SystemTime::now().into(), agreed_at);
        }
        self.skip_to(self.common_start());
    }

    /// One of the logs starts here.
    pub fn skip_to(&mut self, start: Offset) {
        let start = start.max(self.common_start()).min(self.end());
        let oldest = self.pair.source.start.min(self.pair.destination.start);
        let progress = &mut self.progress;
        progress.expired += (start - progress.next.max(oldest)).max(0).unsigned_abs();
        progress.next = progress.next.max(start);
        progress.committed_next = progress.committed_next.max(start);
        self.start = start;
    }

    /// Has librdkafka compare up to `offset` at least.
    pub fn decode_past(&mut self, read: Read, offset: Offset) {
        if self.unchecked_anchor().is_some() {
            self.handed_over = Some(Decoding::Anchor);
            return;
        }
        let reached = self.reached(read);
        let until = offset.max(reached + self.window.min(self.end() - reached));
        self.window = self.window.saturating_mul(WINDOW_GROWTH);
        self.handed_over = Some(Decoding::Records { until: until.min(self.end()) });
    }

    /// Whether a log has been cut back to before what an earlier comparison reached.
    fn was_truncated(&self) -> bool {
        let Pair { source, destination, cut } = self.pair;
        let reach = source.written.min(cut.map_or(destination.written, |cut| cut.copied));
        self.progress.next > reach
    }

    pub fn keeps_up(&self) -> bool {
        self.pair.source.end - self.end() <= SMALL_LAG
    }

    /// Starts the time in which no tombstone can have been missed.
    pub fn note_keys_agree(&mut self) {
        self.progress.keys_agreed_at =
            self.keeps_up().then(|| Timestamp::from(SystemTime::now()).0);
        self.progress.keys_in_doubt = false;
    }

    /// Neither side has a record at some offset.
    pub fn note_gap(&mut self) {
        self.progress.has_gaps = true;
        self.progress.keys_in_doubt |= self.gaps_hide_tombstones;
    }

    pub fn differs(&self, offset: Offset, what: impl std::fmt::Display) -> Halt {
        Halt::Differs(Finding::at(&self.partition, offset, what))
    }
}

/// The words for a record that only the side `aborted` holds back from `read_committed` readers.
pub fn differing_status(aborted: Side) -> String {
    format!("committed on the {}, but aborted on the {aborted}", aborted.other())
}
