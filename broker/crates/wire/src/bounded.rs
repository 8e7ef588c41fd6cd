//! Decoding that a hostile length cannot turn into a huge allocation.
//!
//! `kafka-protocol` reserves room for as many elements as an array declares, and a failed
//! allocation aborts the process. Its decoders read through a buffer that we supply, but the buffer
//! is not told whether a number is a count. So the buffer shrinks every large number to one that is
//! cheap to reserve yet still too large to be satisfied: a count then fails, the length of a byte
//! string is restored on its use, and plain values are read again once the message is known sound.

use std::ops::Range;

use bytes::{Buf, Bytes, TryGetError};
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};

use crate::WireError;

/// This bounds the memory of one decoded message. Metadata for 100,000 partitions has 1.4 million
/// fields.
pub const MAX_FIELDS_PER_MESSAGE: usize = 2_000_000;

/// Tags are varints too, and may well exceed the bytes left.
const MAX_TAG: usize = 1 << 16;

/// Decodes one message from the front of `bytes` and advances past it.
pub fn decode<M: Decodable>(bytes: &mut Bytes, version: i16) -> Result<M, WireError> {
    let run = |buffer: &mut Guarded| {
        M::decode(buffer, version).map_err(|error| match buffer.fields_left {
            0 => WireError::malformed(format!("more than {MAX_FIELDS_PER_MESSAGE} fields")),
            _ => WireError::malformed(error.to_string()),
        })
    };
    let mut buffer = Guarded::new(bytes.clone(), true);
    let mut message = run(&mut buffer)?;
    if buffer.shrunk_values > 0 {
        drop(message);
        buffer = Guarded::new(bytes.clone(), false);
        message = run(&mut buffer)?;
    }
    *bytes = buffer.bytes;
    Ok(message)
}

struct Guarded {
    bytes: Bytes,
    shrink_int32: bool,
    /// How many int32s were shrunk and not restored.
    shrunk_values: usize,
    /// What the number just read was shrunk by.
    shrunk_by: Option<Shrunk>,
    fields_left: usize,
    /// The value and byte count of an unfinished varint.
    varint: (usize, u32),
}

enum Shrunk {
    Int32(usize),
    Varint(usize),
}

impl Guarded {
    fn new(bytes: Bytes, shrink_int32: bool) -> Self {
        Self {
            bytes,
            shrink_int32,
            shrunk_values: 0,
            shrunk_by: None,
            fields_left: MAX_FIELDS_PER_MESSAGE,
            varint: (0, 0),
        }
    }

    fn refusal(&self, requested: usize) -> TryGetError {
        TryGetError { requested, available: self.bytes.len() }
    }

    fn start_field(&mut self) -> Result<(), TryGetError> {
        self.shrunk_by = None;
        self.varint = (0, 0);
        self.fields_left = self.fields_left.checked_sub(1).ok_or_else(|| self.refusal(1))?;
        Ok(())
    }
}

macro_rules! counted {
    ($($method:ident -> $type:ty),*) => {$(
        fn $method(&mut self) -> Result<$type, TryGetError> {
            self.start_field()?;
            self.bytes.$method()
        }
    )*};
}

impl Buf for Guarded {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }

    counted!(
        try_get_i8 -> i8, try_get_i16 -> i16, try_get_u16 -> u16,
        try_get_u32 -> u32, try_get_i64 -> i64, try_get_f64 -> f64
    );

    fn try_copy_to_slice(&mut self, into: &mut [u8]) -> Result<(), TryGetError> {
        self.start_field()?;
        self.bytes.try_copy_to_slice(into)
    }

    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        self.start_field()?;
        let value = self.bytes.try_get_i32()?;
        let too_many = self.bytes.len().min(MAX_FIELDS_PER_MESSAGE) as i32 + 1;
        if !self.shrink_int32 || value <= too_many {
            return Ok(value);
        }
        self.shrunk_values += 1;
        self.shrunk_by = Some(Shrunk::Int32((value - too_many) as usize));
        Ok(too_many)
    }

    /// Varints arrive here a byte at a time, and are always lengths, counts or tags.
    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        let (low_bits, index) = self.varint;
        self.start_field()?;
        let mut byte = self.bytes.try_get_u8()?;
        let mut value = low_bits | usize::from(byte & 0x7f) << (7 * index);
        if index == 3 && byte > 1 {
            if byte >= 0x80 {
                value |= usize::from(self.bytes.try_get_u8()? & 0x0f) << 28;
            }
            // Ending on 1 gives at least 2^21, which is more than the fields allowed.
            byte = 1;
            let shown = low_bits | 1 << 21;
            let shrunk_by = value.checked_sub(shown).ok_or_else(|| self.refusal(value))?;
            self.shrunk_by = Some(Shrunk::Varint(shrunk_by));
        }
        if byte >= 0x80 {
            self.varint = (value, index + 1);
        } else if value > MAX_TAG.max(self.bytes.len() + 1) {
            return Err(self.refusal(value));
        }
        Ok(byte)
    }
}

impl ByteBuf for Guarded {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.bytes.slice(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.bytes.split_to(size)
    }

    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        let shrunk_by = match self.shrunk_by.take() {
            Some(Shrunk::Int32(by)) => {
                self.shrunk_values -= 1;
                by
            }
            Some(Shrunk::Varint(by)) => by,
            None => 0,
        };
        self.bytes.try_get_bytes(size + shrunk_by)
    }
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;
    use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
    use kafka_protocol::messages::{FetchRequest, MetadataRequest, ProduceRequest};
    use kafka_protocol::protocol::Encodable;

    use super::*;

    fn round_trip<M: Encodable + Decodable>(message: &M, version: i16) -> M {
        let mut bytes = BytesMut::new();
        message.encode(&mut bytes, version).unwrap();
        decode(&mut bytes.freeze(), version).unwrap()
    }

    #[test]
    fn a_huge_count_in_a_tiny_body_is_refused() {
        let classic = decode::<MetadataRequest>(&mut Bytes::from_static(b"\x7f\xff\xff\xff"), 1);
        let compact =
            decode::<MetadataRequest>(&mut Bytes::from_static(b"\xff\xff\xff\xff\x0f"), 9);
        assert!(classic.is_err() && compact.is_err());
    }

    #[test]
    fn a_huge_count_with_the_bytes_to_match_is_refused() {
        let mut body = 5_000_000i32.to_be_bytes().to_vec();
        body.resize(10_000_004, 0);
        let error = decode::<MetadataRequest>(&mut body.into(), 1).unwrap_err();
        assert_eq!(error, WireError::malformed("more than 2000000 fields"));
    }

    #[test]
    fn large_plain_values_survive() {
        let request = FetchRequest::default().with_max_bytes(i32::MAX).with_max_wait_ms(500);
        for version in [4, 12] {
            assert_eq!(round_trip(&request, version), request);
        }
    }

    #[test]
    fn large_byte_strings_survive() {
        let records = Bytes::from(vec![7; 9_000_001]);
        let partition = PartitionProduceData::default().with_records(Some(records));
        let topic = TopicProduceData::default().with_partition_data(vec![partition]);
        let request =
            ProduceRequest::default().with_timeout_ms(i32::MAX).with_topic_data(vec![topic]);
        for version in [3, 9] {
            assert!(round_trip(&request, version) == request);
        }
    }
}
