//! `kafka-protocol`'s record codec is the oracle.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::records::{self as oracle, RecordBatchDecoder, RecordBatchEncoder};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::{LeaderEpoch, ProducerEpoch, ProducerId, Timestamp, text};

const NOW: Timestamp = Timestamp(1_700_000_000_000);

fn random_records(rng: &mut StdRng) -> Vec<oracle::Record> {
    let bytes = |rng: &mut StdRng| {
        let length = if rng.random_ratio(1, 20) { 70_000 } else { rng.random_range(0..200) };
        rng.random_ratio(4, 5).then(|| Bytes::from(vec![rng.random::<u8>(); length]))
    };
    let record = |index: i32| oracle::Record {
        transactional: true,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: 3,
        producer_id: 42,
        producer_epoch: 7,
        timestamp_type: oracle::TimestampType::Creation,
        offset: 1000 + i64::from(index),
        sequence: 10 + index,
        timestamp: NOW.0 + rng.random_range(-100_000..100_000),
        key: bytes(rng),
        value: bytes(rng),
        headers: (0..index % 3).map(|name| (text(name.to_string()), bytes(rng))).collect(),
    };
    (0..20).map(record).collect()
}

#[test]
fn every_codec_agrees_with_the_oracle_in_both_directions() {
    use oracle::Compression::{Gzip, Lz4, None, Snappy, Zstd};
    let mut rng = StdRng::seed_from_u64(1);
    for (ours, theirs) in Compression::ALL.into_iter().zip([None, Gzip, Snappy, Lz4, Zstd]) {
        let expected = random_records(&mut rng);
        let mut encoded = BytesMut::new();
        let options = oracle::RecordEncodeOptions { version: 2, compression: theirs };
        RecordBatchEncoder::encode(&mut encoded, &expected, &options).unwrap();

        let batch = Batch::parse(&encoded).unwrap();
        batch.verify_crc().unwrap();
        assert_eq!((batch.size(), batch.compression()), (encoded.len(), ours));
        assert_eq!((batch.base_offset(), batch.next_offset()), (Offset(1000), Offset(1020)));
        assert_eq!((batch.base_sequence(), batch.last_sequence()), (10, 29));
        assert_eq!((batch.producer_id(), batch.leader_epoch()), (ProducerId(42), LeaderEpoch(3)));

        let mut builder = BatchBuilder::replacing(&batch);
        let records = batch.records(DECOMPRESSION_CEILING).unwrap();
        for (record, expected) in records.iter().map(Result::unwrap).zip(&expected) {
            assert_eq!(
                (record.offset.0, record.timestamp.0),
                (expected.offset, expected.timestamp)
            );
            assert_eq!(record.key, expected.key.as_deref());
            assert_eq!(record.value, expected.value.as_deref());
            let headers = expected.headers.iter();
            assert!(record.headers.eq(headers.map(|(k, v)| (k.as_bytes(), v.as_deref()))));
            builder.push_record(&record);
        }
        let decoded = RecordBatchDecoder::decode(&mut Bytes::from(builder.finish())).unwrap();
        assert_eq!((decoded.compression, decoded.records), (theirs, expected));
    }
}

fn keyed(count: usize) -> BatchBuilder {
    let mut builder = BatchBuilder::new(NOW);
    for _ in 0..count {
        builder.push(Some(b"key"), Some(&[7; 1000]));
    }
    builder
}

fn edited(mut batch: Vec<u8>, edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    edit(&mut batch);
    header::seal(&mut batch);
    batch
}

#[test]
fn snappy_is_read_without_its_java_framing_too() {
    let plain = vec![9; 100_000];
    let bare = snap::raw::Encoder::new().compress_vec(&plain).unwrap();
    assert_eq!(Compression::Snappy.decompress(&bare, plain.len()).unwrap(), plain);
}

#[test]
fn decompression_stops_at_the_ceiling_and_notices_a_missing_end() {
    let size = keyed(100).size() - HEADER_SIZE;
    for &codec in &Compression::ALL[1..] {
        let bytes = keyed(100).compression(codec).finish();
        let batch = Batch::parse(&bytes).unwrap();
        assert_eq!(batch.records(size).unwrap().iter().flatten().count(), 100);
        let error = batch.records(size - 1).unwrap_err();
        assert_eq!(error, BatchError::TooLarge { ceiling: size - 1 }, "{codec:?}");
        let cut = codec.decompress(&bytes[HEADER_SIZE..bytes.len() - 4], size);
        assert!(matches!(cut, Err(BatchError::Corrupt(_))), "{codec:?}");
    }
}

#[test]
fn iteration_ends_at_a_fragment_or_an_old_format() {
    let batch = keyed(1).finish();
    let outcomes = |tail: &[u8]| -> Vec<_> {
        batches(&[&batch, tail].concat()).map(|batch| batch.map(|batch| batch.size())).collect()
    };
    for length in 1..batch.len() {
        assert_eq!(outcomes(&batch[..length]), [Ok(batch.len()), Err(BatchError::Truncated)]);
    }
    let old = [&9i64.to_be_bytes()[..], &22i32.to_be_bytes(), &[0, 0, 0, 0, 1], &[0; 17]].concat();
    assert_eq!(outcomes(&old)[1], Err(BatchError::OldFormat { magic: 1, offset: Offset(9) }));
    assert!(matches!(outcomes(&[0; 100])[1], Err(BatchError::Corrupt(_))));
}

#[test]
fn control_records_have_kafkas_bytes() {
    let reset = mirror_pid_reset(NOW);
    let batch = Batch::parse(&reset).unwrap();
    assert_eq!((batch.control(), batch.marker()), (Some(Control::MirrorPidReset), None));
    assert_eq!((batch.producer_id(), batch.is_transactional()), (ProducerId::NONE, false));
    assert!(reset.ends_with(&[8, 0, 0, 0, 7, 6, 0, 0, 0, 0]));

    let commit = end_txn_marker(ProducerId(5), ProducerEpoch(1), true, 9, NOW);
    let batch = Batch::parse(&commit).unwrap();
    assert_eq!(batch.marker(), Some(EndTxnMarker { commit: true, coordinator_epoch: 9 }));
    assert_eq!((commit.len(), batch.is_transactional()), (78, true));
    assert!(commit.ends_with(&[8, 0, 0, 0, 1, 12, 0, 0, 0, 0, 0, 9, 0]));
}

#[test]
fn an_emptied_batch_keeps_its_offsets_and_sequences() {
    let full = keyed(5).producer(ProducerId(1), ProducerEpoch(0), i32::MAX - 1);
    let full = full.compression(Compression::Zstd).finish();
    let empty = BatchBuilder::replacing(&Batch::parse(&full).unwrap()).finish();
    let batch = Batch::parse(&empty).unwrap();
    assert_eq!((batch.size(), batch.last_offset(), batch.last_sequence()), (61, Offset(4), 2));
    assert_eq!((batch.max_timestamp(), batch.records(0).unwrap().iter().count()), (NOW, 0));
}

fn validate(batch: Vec<u8>, rules: &ProduceRules) -> Result<Validated, Rejected> {
    validate_produced(batch.into(), rules, NOW)
}

#[test]
fn a_sound_batch_passes_without_a_copy() {
    for codec in Compression::ALL {
        let bytes = Bytes::from(keyed(3).compression(codec).finish());
        let passed = validate_produced(bytes.clone(), &ProduceRules::default(), NOW).unwrap();
        assert_eq!((passed.bytes.as_ptr(), passed.log_append_time), (bytes.as_ptr(), None));
    }
}

#[test]
fn unsound_batches_get_kafkas_error_codes() {
    use ResponseError::*;
    let sound = keyed(2).finish();
    let mut flipped = sound.clone();
    flipped[100] ^= 1;
    let cases = [
        (Vec::new(), InvalidRecord),
        (sound[..100].to_vec(), InvalidRecord),
        (sound.repeat(2), InvalidRecord),
        (flipped, CorruptMessage),
        (keyed(0).finish(), InvalidRecord),
        (edited(sound.clone(), |batch| batch[7] = 1), InvalidRecord),
        (edited(sound.clone(), |batch| batch[16] = 1), InvalidRecord),
        (edited(sound.clone(), |batch| batch[22] = 1), InvalidRecord),
        (edited(sound.clone(), |batch| batch[60] = 3), InvalidRecord),
        (edited(sound.clone(), |batch| (batch[26], batch[60]) = (2, 3)), InvalidRecord),
        (edited(sound.clone(), |batch| batch.push(0)), InvalidRecord),
        (mirror_pid_reset(NOW), InvalidRecord),
        (keyed(1).transactional().finish(), InvalidRecord),
        (keyed(1).producer(ProducerId(1), ProducerEpoch(0), -1).finish(), InvalidRecord),
        (keyed(1).compression(Compression::Zstd).finish(), UnsupportedCompressionType),
        (keyed(5).finish(), MessageTooLarge),
        (keyed(20).compression(Compression::Gzip).finish(), MessageTooLarge),
    ];
    let rules = ProduceRules {
        max_batch_bytes: 5000,
        decompression_ceiling: 10_000,
        zstd_allowed: false,
        ..ProduceRules::default()
    };
    for (case, (batch, expected)) in cases.into_iter().enumerate() {
        assert_eq!(validate(batch, &rules).unwrap_err().error.kind, expected, "case {case}");
    }
}

fn batch_of(records: &[(i64, Option<&[u8]>, i64)]) -> Vec<u8> {
    let mut builder = BatchBuilder::new(NOW);
    for &(offset, key, timestamp) in records {
        let (offset, timestamp) = (Offset(offset), Timestamp(timestamp));
        builder.push_record(&Record {
            offset,
            timestamp,
            key,
            value: None,
            headers: Headers::default(),
        });
    }
    builder.finish()
}

#[test]
fn each_bad_record_is_named() {
    let rules = ProduceRules {
        compacted: true,
        timestamp_before_max: Duration::from_millis(10),
        timestamp_after_max: Duration::from_millis(20),
        ..ProduceRules::default()
    };
    let refusal = |records: &[_]| {
        let rejected = validate(batch_of(records), &rules).unwrap_err();
        (rejected.error.kind, rejected.records.iter().map(|error| error.index).collect::<Vec<_>>())
    };
    let key = Some(&b"k"[..]);
    let no_key = [(0, key, NOW.0 - 10), (1, None, NOW.0), (2, key, NOW.0 + 20), (3, key, -1)];
    assert_eq!(refusal(&no_key), (ResponseError::InvalidRecord, vec![1]));
    let bad_times = [(0, key, NOW.0 - 11), (1, None, NOW.0), (2, key, NOW.0 + 21)];
    assert_eq!(refusal(&bad_times), (ResponseError::InvalidTimestamp, vec![0, 1, 2]));
}

#[test]
fn the_topics_codec_and_clock_are_applied_and_wrong_numbers_repaired() {
    let stored = |batch: Vec<u8>, rules: &ProduceRules| {
        let bytes = validate(batch, rules).unwrap().bytes;
        let batch = Batch::parse(&bytes).unwrap();
        batch.verify_crc().unwrap();
        let records = batch.records(1000).unwrap();
        let records = records.iter().flatten().map(|record| (record.offset.0, record.timestamp.0));
        (batch.compression(), batch.max_timestamp().0, records.collect::<Vec<_>>())
    };
    let sent = batch_of(&[(0, None, 9), (1, None, 5)]);
    let unchanged = (Compression::None, 9, vec![(0, 9), (1, 5)]);
    let rules = ProduceRules::default();
    assert_eq!(stored(batch_of(&[(1, None, 9), (1, None, 5)]), &rules), unchanged);
    assert_eq!(stored(edited(sent.clone(), |batch| batch[42] = 1), &rules), unchanged);
    let flagged = edited(sent.clone(), |batch| (batch[22], batch[42]) = (0x08, 1));
    assert_eq!(stored(flagged, &rules), (Compression::None, 1, vec![(0, 1), (1, 1)]));
    for compression in [None, Some(Compression::Lz4)] {
        let timestamp_type = TimestampType::LogAppendTime;
        let rules = ProduceRules { compression, timestamp_type, ..ProduceRules::default() };
        let stamped = (compression.unwrap_or_default(), NOW.0, vec![(0, NOW.0), (1, NOW.0)]);
        assert_eq!(stored(sent.clone(), &rules), stamped);
    }
}
