//! Finds the batches in a fetch reply. The broker has a parser of its own, and the proof must not
//! share a mistake with it.

use ferry_wire::Offset;

// Where each field of a batch starts.
const LENGTH: usize = 8;
const LEADER_EPOCH: usize = 12;
const MAGIC: usize = 16;
const CRC: usize = 17;
const ATTRIBUTES: usize = 21;
const LAST_OFFSET_DELTA: usize = 23;
const PRODUCER_ID: usize = 43;
const RECORD_COUNT: usize = 57;
const RECORDS: usize = 61;

// These are bits of the attributes' second byte.
const TRANSACTIONAL: u8 = 0x10;
const CONTROL: u8 = 0x20;
const DELETE_HORIZON: u8 = 0x40;

/// Why the bytes do not begin with a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NoFrame {
    CutShort,
    /// It is a message from before Kafka 0.11.
    OldFormat,
    Corrupt,
}

/// One whole batch. Its checksum has not been checked.
#[derive(Debug, Clone, Copy)]
pub struct Frame<'a> {
    pub bytes: &'a [u8],
    pub base_offset: Offset,
    /// The offset after its last. It is above `base_offset`.
    pub next_offset: Offset,
}

impl<'a> Frame<'a> {
    pub fn at_front_of(bytes: &'a [u8]) -> Result<Self, NoFrame> {
        match bytes.get(MAGIC).ok_or(NoFrame::CutShort)? {
            2 => {}
            0 | 1 => return Err(NoFrame::OldFormat),
            _ => return Err(NoFrame::Corrupt),
        }
        let length = usize::try_from(i32::from_be_bytes(field(bytes, LENGTH))).ok();
        let size = length.map(|length| LEADER_EPOCH + length).filter(|size| *size >= RECORDS);
        let bytes = bytes.get(..size.ok_or(NoFrame::Corrupt)?).ok_or(NoFrame::CutShort)?;
        let base = i64::from_be_bytes(field(bytes, 0));
        let delta = i32::from_be_bytes(field(bytes, LAST_OFFSET_DELTA));
        let next = base.checked_add(i64::from(delta) + 1).filter(|_| base >= 0 && delta >= 0);
        let next_offset = Offset(next.ok_or(NoFrame::Corrupt)?);
        Ok(Self { bytes, base_offset: Offset(base), next_offset })
    }

    pub fn crc(&self) -> u32 {
        u32::from_be_bytes(field(self.bytes, CRC))
    }

    pub fn is_sound(&self) -> bool {
        crc32c::crc32c(&self.bytes[ATTRIBUTES..]) == self.crc()
    }

    pub fn producer_id(&self) -> i64 {
        i64::from_be_bytes(field(self.bytes, PRODUCER_ID))
    }

    pub fn record_count(&self) -> i64 {
        i32::from_be_bytes(field(self.bytes, RECORD_COUNT)).max(0).into()
    }

    /// Whether each of its offsets has a record.
    pub fn is_dense(&self) -> bool {
        self.record_count() == self.next_offset - self.base_offset
    }

    pub fn is_transactional(&self) -> bool {
        self.has(TRANSACTIONAL)
    }

    pub fn is_control(&self) -> bool {
        self.has(CONTROL)
    }

    /// Whether compaction has left it as it was written.
    pub fn is_untouched(&self) -> bool {
        self.is_dense() && !self.has(DELETE_HORIZON)
    }

    pub fn is_abort_marker(&self) -> bool {
        const ABORT: [u8; 2] = [0, 0];
        // A record opens with its length, attributes, time, offset and key length. Each ends with
        // a byte below 128. A marker's key is a version, and then its type.
        let record = &self.bytes[RECORDS..];
        let mut ends = record.iter().enumerate().filter(|(_, byte)| **byte < 0x80);
        let kind = ends.nth(4).and_then(|(end, _)| record.get(end + 3..end + 5));
        self.is_control() && kind == Some(&ABORT)
    }

    /// Whether the two have the same records at the same offsets, whoever wrote them.
    pub fn has_records_of(&self, other: &Frame<'_>) -> bool {
        self.base_offset == other.base_offset
            && self.bytes[ATTRIBUTES..PRODUCER_ID] == other.bytes[ATTRIBUTES..PRODUCER_ID]
            && self.bytes[RECORD_COUNT..] == other.bytes[RECORD_COUNT..]
    }

    /// Names what differs between two batches whose records a consumer finds equal.
    pub fn differing_part(&self, other: &Frame<'_>) -> &'static str {
        let differ =
            |range: std::ops::Range<usize>| self.bytes[range.clone()] != other.bytes[range];
        if self.is_control() || other.is_control() {
            "a transaction marker"
        } else if self.base_offset != other.base_offset || self.next_offset != other.next_offset {
            "where a batch begins or ends"
        } else if differ(LEADER_EPOCH..MAGIC) {
            "a batch's leader epoch"
        } else if differ(PRODUCER_ID..RECORD_COUNT) {
            "a batch's producer"
        } else {
            "a batch's bytes"
        }
    }

    fn has(&self, attribute: u8) -> bool {
        self.bytes[ATTRIBUTES + 1] & attribute != 0
    }
}

fn field<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
    *bytes[start..].first_chunk().expect("the length has been checked")
}

/// How many bytes the whole batches take that hold offsets before `limit`. The first counts
/// wherever it lies, since it shows that there is nothing before it.
pub fn size_before(bytes: &[u8], limit: Offset) -> usize {
    let mut size = 0;
    loop {
        match Frame::at_front_of(&bytes[size..]) {
            Ok(frame) if frame.next_offset >= limit => return size + frame.bytes.len(),
            Ok(frame) => size += frame.bytes.len(),
            Err(NoFrame::CutShort) => return size,
            Err(NoFrame::OldFormat | NoFrame::Corrupt) => return bytes.len(),
        }
    }
}

/// The most records that one of the whole batches has.
pub fn most_records(mut bytes: &[u8]) -> i64 {
    let mut most = 0;
    while let Ok(frame) = Frame::at_front_of(bytes) {
        most = most.max(frame.record_count());
        bytes = &bytes[frame.bytes.len()..];
    }
    most
}
