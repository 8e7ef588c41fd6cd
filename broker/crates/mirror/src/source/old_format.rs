//! Converts message sets of formats 0 and 1, from before Kafka 0.11, to record batches.
//!
//! Each message, or compressed wrapper, becomes one batch. Joining them would be more compact, but
//! the batches would then depend on where a fetch happened to end, and replicas that had copied
//! as leaders at different times would differ.

use std::borrow::Cow;

use bytes::{Buf, Bytes};
use ferry_wire::batch::{
    Batch, BatchBuilder, BatchError, Compression, Headers, Record, TimestampType, batches,
};
use ferry_wire::{Offset, Timestamp};

use crate::protocol::failure::{Halt, corrupt};

/// The messages of one wrapper may take this much memory.
const MAX_DECOMPRESSED_BYTES: usize = 64 << 20;
const CODEC_BITS: u8 = 0x07;
const LOG_APPEND_TIME_BIT: u8 = 0x08;

pub fn has_old_format(records: &[u8]) -> bool {
    batches(records).any(|batch| matches!(batch, Err(BatchError::OldFormat { .. })))
}

/// Returns the reply with its old messages converted, and how many batches those became. What
/// follows a fault is left for the next fetch, so that the fault is reported at its own offset.
pub fn convert_old_formats(mut records: &[u8]) -> Result<(Bytes, usize), Halt> {
    let (mut out, mut converted) = (Vec::with_capacity(records.len()), 0);
    while !records.is_empty() {
        match Batch::parse(records) {
            Ok(batch) => {
                out.extend_from_slice(batch.bytes());
                records = &records[batch.size()..];
            }
            Err(BatchError::OldFormat { offset, .. }) => {
                match take_message(&mut records).and_then(|message| to_batch(&message)) {
                    Ok(batch) => {
                        out.extend_from_slice(&batch);
                        converted += 1;
                    }
                    // The cursor must see a fragment, or it would take the reply for a gap.
                    Err(BatchError::Truncated) => records = &[0],
                    Err(error) if out.is_empty() => return Err(corrupt(offset, error)),
                    Err(_) => break,
                }
            }
            Err(_) => out.extend_from_slice(std::mem::take(&mut records)),
        }
    }
    Ok((out.into(), converted))
}

#[derive(Clone, Copy)]
struct LegacyMessage<'a> {
    offset: i64,
    magic: u8,
    attributes: u8,
    timestamp: Timestamp,
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
}

fn bad(what: &str) -> BatchError {
    BatchError::Corrupt(format!("an old-format message {what}"))
}

fn take_message<'a>(input: &mut &'a [u8]) -> Result<LegacyMessage<'a>, BatchError> {
    let offset = input.try_get_i64().map_err(|_| BatchError::Truncated)?;
    let size = input.try_get_i32().map_err(|_| BatchError::Truncated)?;
    let size = usize::try_from(size).map_err(|_| bad("has a negative size"))?;
    let mut body = input.split_off(..size).ok_or(BatchError::Truncated)?;
    let short = |_| bad("is too short");
    let stored = body.try_get_u32().map_err(short)?;
    let mut crc = flate2::Crc::new();
    crc.update(body);
    if crc.sum() != stored {
        return Err(BatchError::Checksum { offset: Offset(offset), stored, computed: crc.sum() });
    }
    let (magic, attributes) =
        (body.try_get_u8().map_err(short)?, body.try_get_u8().map_err(short)?);
    let timestamp = match magic {
        0 => Timestamp::NONE,
        1 => Timestamp(body.try_get_i64().map_err(short)?),
        _ => return Err(bad("holds one of another format")),
    };
    let mut field = || match usize::try_from(body.try_get_i32().map_err(short)?) {
        Ok(length) => body.split_off(..length).map(Some).ok_or_else(|| bad("is too short")),
        Err(_) => Ok(None),
    };
    Ok(LegacyMessage { offset, magic, attributes, timestamp, key: field()?, value: field()? })
}

fn to_batch(outer: &LegacyMessage<'_>) -> Result<Vec<u8>, BatchError> {
    let codec = Compression::from_id(outer.attributes & CODEC_BITS)
        .ok_or_else(|| bad("has an unknown codec"))?;
    if codec == Compression::None {
        return build(outer, codec, std::iter::once(Ok(*outer)), 0);
    }
    let mut compressed = Cow::Borrowed(outer.value.ok_or_else(|| bad("wraps nothing"))?);
    if codec == Compression::Lz4 && outer.magic == 0 {
        mend_lz4_header(compressed.to_mut());
    }
    let plain = codec.decompress(&compressed, MAX_DECOMPRESSED_BYTES)?;
    let inner = || {
        let mut rest = &plain[..];
        std::iter::from_fn(move || (!rest.is_empty()).then(|| take_inner(&mut rest)))
    };
    let last = inner().try_fold(None, |_, message| message.map(|it| Some(it.offset)))?;
    let last = last.ok_or_else(|| bad("wraps nothing"))?;
    // In format 1 the offsets inside are relative, and the wrapper has the last one's.
    let shift = match outer.magic {
        0 if last != outer.offset => return Err(bad("does not end at its own offset")),
        0 => 0,
        _ => outer.offset.checked_sub(last).ok_or_else(|| bad("has impossible offsets"))?,
    };
    build(outer, codec, inner(), shift)
}

fn take_inner<'a>(input: &mut &'a [u8]) -> Result<LegacyMessage<'a>, BatchError> {
    match take_message(input) {
        Err(BatchError::Truncated) => Err(bad("ends in the middle of one that it wraps")),
        Ok(message) if message.attributes & CODEC_BITS != 0 => Err(bad("is compressed twice")),
        taken => taken,
    }
}

fn build<'a>(
    outer: &LegacyMessage<'_>,
    codec: Compression,
    messages: impl Iterator<Item = Result<LegacyMessage<'a>, BatchError>>,
    shift: i64,
) -> Result<Vec<u8>, BatchError> {
    let append_time = outer.magic > 0 && outer.attributes & LOG_APPEND_TIME_BIT != 0;
    let kind = if append_time { TimestampType::LogAppendTime } else { TimestampType::CreateTime };
    let mut builder = BatchBuilder::new(outer.timestamp).compression(codec).timestamp_type(kind);
    let mut previous = -1;
    for message in messages {
        let LegacyMessage { offset, timestamp, key, value, .. } = message?;
        let fits = |offset: &i64| {
            (previous + 1..i64::MAX).contains(offset)
                && (0..=i64::from(i32::MAX)).contains(&outer.offset.saturating_sub(*offset))
        };
        previous =
            offset.checked_add(shift).filter(fits).ok_or_else(|| bad("has impossible offsets"))?;
        let offset = Offset(previous);
        if builder.is_empty() {
            builder = builder.base_offset(offset);
        }
        let timestamp = if append_time { outer.timestamp } else { timestamp };
        builder.push_record(&Record { offset, timestamp, key, value, headers: Headers::default() });
    }
    Ok(builder.finish())
}

/// Under format 0, Kafka let the checksum of a frame's descriptor cover the magic number too.
fn mend_lz4_header(frame: &mut [u8]) {
    const DESCRIPTOR: usize = 4;
    const HAS_CONTENT_SIZE: u8 = 0x08;
    let Some(flags) = frame.get(DESCRIPTOR) else { return };
    let checksum_at = DESCRIPTOR + if flags & HAS_CONTENT_SIZE == 0 { 2 } else { 10 };
    if checksum_at < frame.len() {
        let hash = twox_hash::XxHash32::oneshot(0, &frame[DESCRIPTOR..checksum_at]);
        frame[checksum_at] = (hash >> 8) as u8;
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use bytes::BufMut;
    use proptest::prelude::*;

    use super::*;

    fn message(magic: u8, attributes: u8, offset: i64, time: i64, value: &[u8]) -> Vec<u8> {
        let mut body = vec![magic, attributes];
        if magic == 1 {
            body.put_i64(time);
        }
        body.put_i32(-1);
        body.put_i32(value.len() as i32);
        body.put_slice(value);
        let mut crc = flate2::Crc::new();
        crc.update(&body);
        let mut out = Vec::new();
        out.put_i64(offset);
        out.put_i32(body.len() as i32 + 4);
        out.put_u32(crc.sum());
        [out, body].concat()
    }

    fn gzip(plain: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    }

    fn wrapper(magic: u8, attributes: u8, offset: i64, inner: [i64; 2]) -> Vec<u8> {
        let inner = inner.map(|at| message(magic, 0, at, 100 + at, b"inner"));
        message(magic, attributes | 1, offset, 500, &gzip(&inner.concat()))
    }

    /// Each record's offset, timestamp and codec.
    fn read(records: &[u8]) -> Vec<(i64, i64, Compression)> {
        let mut found = Vec::new();
        for batch in batches(records).map_while(Result::ok) {
            batch.verify_crc().unwrap();
            for record in &batch.records(MAX_DECOMPRESSED_BYTES).unwrap() {
                let record = record.unwrap();
                found.push((record.offset.0, record.timestamp.0, batch.compression()));
            }
        }
        found
    }

    #[test]
    fn offsets_times_and_codecs_are_kept_and_new_batches_pass_untouched() {
        let mut modern = BatchBuilder::new(Timestamp(7)).base_offset(Offset(30));
        let modern = modern.push(None, None).finish();
        let reply = [
            message(0, 0, 1, 0, b"plain"),
            wrapper(0, 0, 5, [3, 5]),
            message(1, 0, 6, 42, b"plain"),
            wrapper(1, 0, 14, [1, 4]),
            wrapper(1, LOG_APPEND_TIME_BIT, 21, [0, 1]),
            modern.clone(),
        ];
        assert!(has_old_format(&reply.concat()) && !has_old_format(&modern));
        let (records, converted) = convert_old_formats(&reply.concat()).unwrap();
        let (none, gzip) = (Compression::None, Compression::Gzip);
        let expected = [
            (1, -1, none),
            (3, -1, gzip),
            (5, -1, gzip),
            (6, 42, none),
            (11, 101, gzip),
            (14, 104, gzip),
            (20, 500, gzip),
            (21, 500, gzip),
            (30, 7, none),
        ];
        assert_eq!((read(&records), converted), (expected.to_vec(), 5));
        assert!(records.ends_with(&modern));
    }

    #[test]
    fn a_fragment_stays_one_and_a_damaged_message_is_refused() {
        let whole = message(1, 0, 3, 1, b"value");
        let (records, _) = convert_old_formats(&whole[..whole.len() - 1]).unwrap();
        assert!(!records.is_empty() && read(&records).is_empty());

        let mut damaged = whole.clone();
        *damaged.last_mut().unwrap() ^= 1;
        assert!(convert_old_formats(&damaged).is_err());
        assert_eq!(convert_old_formats(&[whole, damaged].concat()).unwrap().1, 1);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1279),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// The checksums are right, so that the damage reaches the code behind them.
        #[test]
        fn any_wrapper_is_refused_or_becomes_a_sound_batch(
            magic in 0..2u8,
            attributes in prop_oneof![Just(1u8), any::<u8>()],
            numbers in proptest::collection::vec(
                prop_oneof![0..4i64, Just(i64::MAX), Just(i64::MIN), any::<i64>()], 5),
            kept in 0..160usize,
        ) {
            let mut inner = message(magic, 0, numbers[0], numbers[1], b"a");
            inner.extend(message(magic, 0, numbers[2], numbers[3], b"b"));
            inner.truncate(kept);
            let outer = message(magic, attributes, numbers[4], 0, &gzip(&inner));
            if let Ok((records, _)) = convert_old_formats(&outer) {
                prop_assert_eq!(read(&records).last().map(|record| record.0), Some(numbers[4]));
            }
        }
    }
}
