//! The hashes that journals and reports hold.

use ferry_wire::Offset;
use twox_hash::XxHash3_64;

pub type Header<'a> = (&'a [u8], Option<&'a [u8]>);

/// `timestamp` is −1 if the record has none.
pub fn hash_record<'a>(
    offset: Offset,
    timestamp: i64,
    [key, value]: [Option<&[u8]>; 2],
    headers: impl Iterator<Item = Header<'a>>,
) -> u64 {
    let add = |hash: u64, part: Option<&[u8]>| match part {
        Some(bytes) => XxHash3_64::oneshot_with_seed(hash, bytes),
        None => !hash,
    };
    let hash = XxHash3_64::oneshot_with_seed(offset.0.unsigned_abs(), &timestamp.to_be_bytes());
    let hash = add(add(hash, key), value);
    headers.fold(hash, |hash, (name, value)| add(add(hash, Some(name)), value))
}

/// A batch's checksum covers all of its records, but not their place in the log.
pub fn hash_batch(base_offset: Offset, crc: u32) -> u64 {
    base_offset.0.unsigned_abs().rotate_left(u32::BITS) ^ u64::from(crc)
}

pub fn add_to_digest(digest: u64, hash: u64) -> u64 {
    XxHash3_64::oneshot_with_seed(digest, &hash.to_be_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Journals hold the hash of a last record, and a later run looks for it.
    #[test]
    fn records_hash_as_in_the_first_release() {
        let values = [Some(vec![1; 9]), Some(vec![2; 5000]), None];
        let hashes = values.iter().zip(7..).map(|(value, offset)| {
            let headers = [(&b"h"[..], Some(&b"v"[..]))].into_iter();
            hash_record(Offset(offset), 1000, [Some(b"k"), value.as_deref()], headers)
        });
        assert_eq!(hashes.fold(0, add_to_digest), 0xb83f_1afe_b4da_1521);
    }
}
