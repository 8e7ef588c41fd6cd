//! The records inside a batch.

use std::borrow::Cow;

use super::{BatchError, BatchHeader, TimestampType};
use crate::{Offset, Timestamp};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Record<'a> {
    pub offset: Offset,
    /// This is the time that a consumer sees. Under `LogAppendTime` it is the batch's.
    pub timestamp: Timestamp,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Headers<'a>,
}

/// Iterates over a record's headers as names and values. A name may repeat.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Headers<'a> {
    count: usize,
    encoded: &'a [u8],
}

impl<'a> Iterator for Headers<'a> {
    type Item = (&'a [u8], Option<&'a [u8]>);

    fn next(&mut self) -> Option<Self::Item> {
        self.count = self.count.checked_sub(1)?;
        Some((take_bytes(&mut self.encoded)??, take_bytes(&mut self.encoded)?))
    }
}

/// A batch's decompressed records. Iterate over a reference to it.
#[derive(Debug)]
pub struct Records<'a> {
    header: BatchHeader<'a>,
    body: Cow<'a, [u8]>,
}

impl<'a> Records<'a> {
    pub(super) fn new(header: BatchHeader<'a>, body: Cow<'a, [u8]>) -> Self {
        Self { header, body }
    }

    /// The bytes that they take once decompressed.
    pub fn size(&self) -> usize {
        self.body.len()
    }

    /// The records, up to and including the first error.
    pub fn iter(&self) -> RecordIter<'_> {
        RecordIter { header: self.header, rest: &self.body, left: self.header.record_count() }
    }
}

impl<'a> IntoIterator for &'a Records<'_> {
    type Item = Result<Record<'a>, BatchError>;
    type IntoIter = RecordIter<'a>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

#[derive(Debug, Clone)]
pub struct RecordIter<'a> {
    header: BatchHeader<'a>,
    rest: &'a [u8],
    left: i32,
}

impl<'a> Iterator for RecordIter<'a> {
    type Item = Result<Record<'a>, BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        let count = self.header.record_count();
        let problem = match (self.left, self.rest) {
            (0, []) => return None,
            (..=0, _) | (_, []) => format!("it does not hold the {count} records that it declares"),
            _ => match self.take_record() {
                Some(record) => {
                    self.left -= 1;
                    return Some(Ok(record));
                }
                None => format!("record {} of {count} is malformed", count - self.left + 1),
            },
        };
        self.left = 0;
        self.rest = &[];
        Some(Err(BatchError::Corrupt(problem)))
    }
}

impl<'a> RecordIter<'a> {
    fn take_record(&mut self) -> Option<Record<'a>> {
        let (_attributes, mut input) = take_bytes(&mut self.rest)??.split_first()?;
        let timestamp_delta = take_varlong(&mut input)?;
        let offset = self.header.base_offset() + i64::from(take_varint(&mut input)?);
        let (key, value) = (take_bytes(&mut input)?, take_bytes(&mut input)?);
        let count = usize::try_from(take_varint(&mut input)?).ok()?;
        let headers = Headers { count, encoded: input };
        for _ in 0..count {
            take_bytes(&mut input)??;
            take_bytes(&mut input)?;
        }
        let timestamp = match self.header.timestamp_type() {
            TimestampType::LogAppendTime => self.header.max_timestamp(),
            TimestampType::CreateTime => {
                Timestamp(self.header.base_timestamp().0.wrapping_add(timestamp_delta))
            }
        };
        input.is_empty().then_some(Record { offset, timestamp, key, value, headers })
    }
}

impl Record<'_> {
    pub(super) fn write(&self, base_offset: Offset, base_timestamp: Timestamp, out: &mut Vec<u8>) {
        let timestamp_delta = self.timestamp.0.wrapping_sub(base_timestamp.0);
        let offset_delta = self.offset - base_offset;
        let length = |bytes: Option<&[u8]>| bytes.map_or(-1, |bytes| bytes.len() as i64);
        let (key, value) = (self.key.unwrap_or_default(), self.value.unwrap_or_default());
        let fields = [
            (timestamp_delta, &[][..]),
            (offset_delta, &[]),
            (length(self.key), key),
            (length(self.value), value),
            (self.headers.count as i64, self.headers.encoded),
        ];
        let size: usize = fields.iter().map(|(n, bytes)| varlong_size(*n) + bytes.len()).sum();
        put_varlong(size as i64 + 1, out);
        out.push(0); // The attributes, which have no use yet.
        for (number, bytes) in fields {
            put_varlong(number, out);
            out.extend_from_slice(bytes);
        }
    }
}

/// A zigzag-encoded number of at most `max_bytes` bytes.
fn take_zigzag(input: &mut &[u8], max_bytes: u32) -> Option<i64> {
    let mut bits = 0u64;
    for index in 0..max_bytes {
        let byte = *input.split_off_first()?;
        bits |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Some((bits >> 1) as i64 ^ -((bits & 1) as i64));
        }
    }
    None
}

fn take_varlong(input: &mut &[u8]) -> Option<i64> {
    take_zigzag(input, 10)
}

fn take_varint(input: &mut &[u8]) -> Option<i32> {
    take_zigzag(input, 5)?.try_into().ok()
}

/// Returns `None` if the field is malformed, and `Some(None)` if it is null.
fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(take_varint(input)?) {
        Ok(length) => input.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

fn varlong_size(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

fn put_varlong(value: i64, out: &mut Vec<u8>) {
    let mut bits = zigzag(value);
    while bits >= 0x80 {
        out.push(bits as u8 | 0x80);
        bits >>= 7;
    }
    out.push(bits as u8);
}
