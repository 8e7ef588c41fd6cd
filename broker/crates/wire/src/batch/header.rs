//! The fixed part that opens every batch.

use super::{BatchError, Compression};
use crate::{LeaderEpoch, Offset, ProducerEpoch, ProducerId, Timestamp};

pub const HEADER_SIZE: usize = 61;

// Where each field starts.
const LENGTH: usize = 8;
const LEADER_EPOCH: usize = 12;
const MAGIC: usize = 16;
const CRC: usize = 17;
const ATTRIBUTES: usize = 21;
const LAST_OFFSET_DELTA: usize = 23;
const BASE_TIMESTAMP: usize = 27;
const MAX_TIMESTAMP: usize = 35;
const PRODUCER_ID: usize = 43;
const PRODUCER_EPOCH: usize = 51;
const BASE_SEQUENCE: usize = 53;
const RECORD_COUNT: usize = 57;

// The bits of the attributes.
const CODEC: u16 = 0x07;
pub(super) const LOG_APPEND_TIME: u16 = 0x08;
pub(super) const TRANSACTIONAL: u16 = 0x10;
pub(super) const CONTROL: u16 = 0x20;
pub(super) const DELETE_HORIZON: u16 = 0x40;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum TimestampType {
    #[default]
    CreateTime,
    LogAppendTime,
}

/// A batch's header, which is all that walking a log needs.
#[derive(Debug, Clone, Copy)]
pub struct BatchHeader<'a> {
    bytes: &'a [u8; HEADER_SIZE],
    compression: Compression,
}

// A log walks millions of headers, and a call for each field would cost more than reading it.
impl<'a> BatchHeader<'a> {
    /// Needs only the first [`HEADER_SIZE`] bytes of the batch.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BatchError> {
        // Every format has its offset, length and magic byte in the same places.
        let prefix: &[u8; MAGIC + 1] = bytes.first_chunk().ok_or(BatchError::Truncated)?;
        let offset = Offset(i64::from_be_bytes(field(prefix, 0)));
        let length = i32::from_be_bytes(field(prefix, LENGTH));
        const SMALLEST_OLD_MESSAGE: i32 = 14;
        match prefix[MAGIC] as i8 {
            2 if length >= (HEADER_SIZE - LEADER_EPOCH) as i32 => {}
            magic @ (0 | 1) if length >= SMALLEST_OLD_MESSAGE => {
                return Err(BatchError::OldFormat { magic, offset });
            }
            0..=2 => return Err(BatchError::corrupt(format!("its length is {length}"))),
            magic => return Err(BatchError::corrupt(format!("unknown format {magic}"))),
        }
        let bytes = bytes.first_chunk().ok_or(BatchError::Truncated)?;
        let codec = u16::from_be_bytes(field(bytes, ATTRIBUTES)) & CODEC;
        let compression = Compression::from_id(codec as u8)
            .ok_or_else(|| BatchError::corrupt(format!("unknown compression codec {codec}")))?;
        Ok(Self { bytes, compression })
    }

    /// Returns the size of the whole batch, with its header.
    #[inline]
    pub fn size(&self) -> usize {
        LEADER_EPOCH + u32::from_be_bytes(field(self.bytes, LENGTH)) as usize
    }

    #[inline]
    pub fn base_offset(&self) -> Offset {
        Offset(i64::from_be_bytes(field(self.bytes, 0)))
    }

    #[inline]
    pub fn last_offset_delta(&self) -> i32 {
        i32::from_be_bytes(field(self.bytes, LAST_OFFSET_DELTA))
    }

    /// Compaction keeps this, even when it removes the record that had it.
    #[inline]
    pub fn last_offset(&self) -> Offset {
        self.base_offset() + i64::from(self.last_offset_delta())
    }

    #[inline]
    pub fn next_offset(&self) -> Offset {
        self.last_offset() + 1
    }

    #[inline]
    pub fn leader_epoch(&self) -> LeaderEpoch {
        LeaderEpoch(i32::from_be_bytes(field(self.bytes, LEADER_EPOCH)))
    }

    #[inline]
    pub fn crc(&self) -> u32 {
        u32::from_be_bytes(field(self.bytes, CRC))
    }

    #[inline]
    pub fn compression(&self) -> Compression {
        self.compression
    }

    #[inline]
    pub fn timestamp_type(&self) -> TimestampType {
        match self.flags() & LOG_APPEND_TIME {
            0 => TimestampType::CreateTime,
            _ => TimestampType::LogAppendTime,
        }
    }

    #[inline]
    pub fn is_transactional(&self) -> bool {
        self.flags() & TRANSACTIONAL != 0
    }

    #[inline]
    pub fn is_control(&self) -> bool {
        self.flags() & CONTROL != 0
    }

    /// When compaction may remove this batch's tombstones or marker, once it has decided that.
    #[inline]
    pub fn delete_horizon(&self) -> Option<Timestamp> {
        (self.flags() & DELETE_HORIZON != 0).then(|| self.base_timestamp())
    }

    #[inline]
    pub fn max_timestamp(&self) -> Timestamp {
        Timestamp(i64::from_be_bytes(field(self.bytes, MAX_TIMESTAMP)))
    }

    #[inline]
    pub fn producer_id(&self) -> ProducerId {
        ProducerId(i64::from_be_bytes(field(self.bytes, PRODUCER_ID)))
    }

    #[inline]
    pub fn producer_epoch(&self) -> ProducerEpoch {
        ProducerEpoch(i16::from_be_bytes(field(self.bytes, PRODUCER_EPOCH)))
    }

    /// It is −1 if there is none.
    #[inline]
    pub fn base_sequence(&self) -> i32 {
        i32::from_be_bytes(field(self.bytes, BASE_SEQUENCE))
    }

    /// It is −1 if there is none.
    #[inline]
    pub fn last_sequence(&self) -> i32 {
        add_to_sequence(self.base_sequence(), self.last_offset_delta())
    }

    #[inline]
    pub fn record_count(&self) -> i32 {
        i32::from_be_bytes(field(self.bytes, RECORD_COUNT))
    }

    /// The header as a leader stores it. Neither change touches the checksum.
    #[inline]
    pub fn placed_at(&self, base_offset: Offset, epoch: LeaderEpoch) -> [u8; HEADER_SIZE] {
        let mut bytes = *self.bytes;
        bytes[..LENGTH].copy_from_slice(&base_offset.0.to_be_bytes());
        bytes[LEADER_EPOCH..MAGIC].copy_from_slice(&epoch.0.to_be_bytes());
        bytes
    }

    #[inline]
    pub fn base_timestamp(&self) -> Timestamp {
        Timestamp(i64::from_be_bytes(field(self.bytes, BASE_TIMESTAMP)))
    }

    /// The attributes without the codec.
    #[inline]
    pub(super) fn flags(&self) -> u16 {
        u16::from_be_bytes(field(self.bytes, ATTRIBUTES)) & !CODEC
    }
}

/// Sequence numbers wrap from `i32::MAX` to 0, in both directions. "None" (−1) stays none.
#[inline]
pub fn add_to_sequence(sequence: i32, step: i32) -> i32 {
    if sequence < 0 { -1 } else { sequence.wrapping_add(step) & i32::MAX }
}

#[inline]
fn field<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
    *bytes[start..].first_chunk().expect("the field lies within the header")
}

#[inline]
pub(super) fn checksum(batch: &[u8]) -> u32 {
    crc32c::crc32c(&batch[ATTRIBUTES..])
}

/// Fills in the length and checksum of a batch whose other bytes are final.
pub(super) fn seal(batch: &mut [u8]) {
    let length = (batch.len() - LEADER_EPOCH) as u32;
    batch[LENGTH..LEADER_EPOCH].copy_from_slice(&length.to_be_bytes());
    let crc = checksum(batch);
    batch[CRC..ATTRIBUTES].copy_from_slice(&crc.to_be_bytes());
}

/// Makes a stored batch into one that this producer could have sent.
pub(super) fn set_producer(
    batch: &mut [u8],
    id: ProducerId,
    epoch: ProducerEpoch,
    sequence: i32,
    is_transactional: bool,
) {
    batch[..LENGTH].fill(0);
    batch[LEADER_EPOCH..MAGIC].copy_from_slice(&LeaderEpoch::NONE.0.to_be_bytes());
    batch[PRODUCER_ID..PRODUCER_EPOCH].copy_from_slice(&id.0.to_be_bytes());
    batch[PRODUCER_EPOCH..BASE_SEQUENCE].copy_from_slice(&epoch.0.to_be_bytes());
    batch[BASE_SEQUENCE..RECORD_COUNT].copy_from_slice(&sequence.to_be_bytes());
    batch[ATTRIBUTES + 1] &= !(TRANSACTIONAL as u8);
    if is_transactional {
        batch[ATTRIBUTES + 1] |= TRANSACTIONAL as u8;
    }
    seal(batch);
}

pub(super) fn set_max_timestamp(batch: &mut [u8], kind: TimestampType, timestamp: Timestamp) {
    let low_attributes = &mut batch[ATTRIBUTES + 1];
    match kind {
        TimestampType::CreateTime => *low_attributes &= !(LOG_APPEND_TIME as u8),
        TimestampType::LogAppendTime => *low_attributes |= LOG_APPEND_TIME as u8,
    }
    batch[MAX_TIMESTAMP..PRODUCER_ID].copy_from_slice(&timestamp.0.to_be_bytes());
    seal(batch);
}
