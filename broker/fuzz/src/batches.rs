//! The batch and record parsers, the codecs, and the validation of a client's batch.

use ferry_wire::batch::{
    Batch, BatchBuilder, Compression, HEADER_SIZE, ProduceRules, TimestampType, batches,
    end_txn_marker, mirror_pid_reset, validate_produced,
};
use ferry_wire::{ProducerEpoch, ProducerId, Timestamp};

const CEILING: usize = 1 << 20;
pub const NOW: Timestamp = Timestamp(1_700_000_000_000);

pub fn run(data: &[u8]) {
    for batch in batches(data).flatten() {
        let _ = (batch.verify_crc(), batch.next_offset(), batch.last_sequence(), batch.marker());
        if let Ok(records) = batch.records(CEILING) {
            records.iter().flatten().for_each(|record| _ = record.headers.count());
        }
    }
    let Some((&choice, _)) = data.split_last().filter(|_| data.len() >= HEADER_SIZE) else {
        return;
    };
    let mut sent = data.to_vec();
    sent[8..12].copy_from_slice(&(data.len() as u32 - 12).to_be_bytes());
    repair_checksums(&mut sent);
    let rules = ProduceRules {
        compacted: choice & 0x10 != 0,
        compression: Compression::from_id(choice % 8),
        timestamp_type: match choice & 0x20 {
            0 => TimestampType::CreateTime,
            _ => TimestampType::LogAppendTime,
        },
        decompression_ceiling: CEILING,
        ..ProduceRules::default()
    };
    if let Ok(accepted) = validate_produced(sent.clone().into(), &rules, NOW) {
        check_stored(&Batch::parse(&sent).unwrap(), &Batch::parse(&accepted.bytes).unwrap());
    }
}

/// What is accepted must be sound, and hold what was sent.
fn check_stored(sent: &Batch<'_>, stored: &Batch<'_>) {
    stored.verify_crc().unwrap();
    let (before, after) = (sent.records(CEILING).unwrap(), stored.records(usize::MAX).unwrap());
    let after: Vec<_> = after.iter().map(Result::unwrap).collect();
    assert!(after.iter().map(|record| record.offset.0).eq(0..stored.next_offset().0));
    assert!(after.iter().all(|record| record.timestamp <= stored.max_timestamp()));
    let before = before.iter().map(Result::unwrap).map(|r| (r.key, r.value, r.headers));
    assert!(before.eq(after.iter().map(|r| (r.key, r.value, r.headers))));
}

/// Without this, next to no mutation would get past the checksum.
pub fn repair_checksums(mut bytes: &mut [u8]) {
    while let Ok(size) = Batch::parse(bytes).map(|batch| batch.size()) {
        let (batch, rest) = bytes.split_at_mut(size);
        let crc = crc32c::crc32c(&batch[21..]);
        batch[17..21].copy_from_slice(&crc.to_be_bytes());
        bytes = rest;
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (producer, epoch) = (ProducerId(1), ProducerEpoch(0));
    let data = |codec| {
        let batch = BatchBuilder::new(NOW).producer(producer, epoch, 0).transactional();
        let mut batch = batch.compression(codec);
        batch.push(Some(b"a"), Some(&[7; 40])).push(None, Some(b"")).push(Some(b"a"), None).finish()
    };
    let markers = [true, false].map(|commit| end_txn_marker(producer, epoch, commit, 0, NOW));
    Compression::ALL.map(data).into_iter().chain(markers).chain([mirror_pid_reset(NOW)]).collect()
}
