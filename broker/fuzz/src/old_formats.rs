//! The conversion of old message sets. An input is read as a reply, and also as the makings of
//! messages with right checksums: a magic byte, attributes, an offset, and their contents.

use std::io::Write;

use ferry_mirror::convert_old_formats;
use ferry_wire::batch::{DECOMPRESSION_CEILING, batches};

const GZIP: u8 = 1;

pub fn run(data: &[u8]) {
    let _ = convert_old_formats(data);
    let Some(([magic, attributes, offset @ ..], rest)) = data.split_first_chunk::<10>() else {
        return;
    };
    let (magic, offset) = (magic % 2, i64::from_be_bytes(*offset));
    check(&message(magic, *attributes, offset, rest));

    let mut wrapped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    for (offset, value) in rest.chunks(12).filter_map(<[u8]>::split_first_chunk) {
        let inner = message(magic, 0, i64::from_be_bytes(*offset), value);
        wrapped.write_all(&inner).expect("memory takes any write");
    }
    let wrapped = wrapped.finish().expect("memory takes any write");
    check(&message(magic, attributes & !7 | GZIP, offset, &wrapped));
}

/// What is not refused must be a valid batch, whose offsets rise.
fn check(message: &[u8]) {
    let Ok((converted, count)) = convert_old_formats(message) else { return };
    for batch in batches(&converted).take(count) {
        let batch = batch.expect("a converted batch is whole");
        batch.verify_crc().expect("a converted batch has its checksum");
        let records = batch.records(DECOMPRESSION_CEILING).expect("it can be decompressed");
        let offsets = records.iter().map(|record| record.expect("it can be read").offset);
        assert!(offsets.is_sorted_by(|a, b| a < b));
    }
}

fn message(magic: u8, attributes: u8, offset: i64, value: &[u8]) -> Vec<u8> {
    let time = &offset.to_le_bytes()[..8 * usize::from(magic)];
    let (no_key, size) = ((-1i32).to_be_bytes(), (value.len() as i32).to_be_bytes());
    let body = [&[magic, attributes], time, &no_key, &size, value].concat();
    let mut crc = flate2::Crc::new();
    crc.update(&body);
    let size = (body.len() as i32 + 4).to_be_bytes();
    [&offset.to_be_bytes()[..], &size, &crc.sum().to_be_bytes(), &body].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let inner = [3i64, 7].map(|offset| [&offset.to_be_bytes()[..], b"text"].concat()).concat();
    let makings = |magic| [&[magic, 0][..], &7i64.to_be_bytes(), &inner].concat();
    vec![makings(0), makings(1), message(0, 0, 1, b"a"), message(1, 0, 1, b"b")]
}
