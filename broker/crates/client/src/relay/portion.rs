//! Keeps a fetch reply to what librdkafka can afford. It decompresses a whole reply at once, and a
//! few kilobytes can hold gigabytes.

use bytes::Bytes;
use ferry_wire::batch::{Batch, BatchError};
use kafka_protocol::messages::{FetchRequest, FetchResponse};

/// What one reply may take in librdkafka, unless its first batch alone takes more.
const BUDGET: usize = 4 << 20;
/// librdkafka keeps about this much beside each record.
const BYTES_PER_RECORD: usize = 256;
/// It is assumed for a compressed message from before Kafka 0.11, and is a producer's usual limit.
const OLD_WRAPPER_BYTES: usize = 1 << 20;

/// How much to ask for on one connection, so that little has to be cut off.
pub(super) struct Portion(i32);

impl Default for Portion {
    fn default() -> Self {
        Self(i32::MAX)
    }
}

impl Portion {
    pub fn limit(&self, request: &mut FetchRequest) {
        for partition in request.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
            partition.partition_max_bytes = partition.partition_max_bytes.min(self.0);
        }
    }

    /// Drops whole batches from the end, as a broker with less room would. Returns whether it has.
    pub fn cut(&mut self, response: &mut FetchResponse) -> bool {
        let mut is_cut = false;
        self.0 = self.0.saturating_mul(2);
        let partitions = response.responses.iter_mut().flat_map(|topic| &mut topic.partitions);
        for records in partitions.filter_map(|partition| partition.records.as_mut()) {
            let size = affordable(records);
            if size < records.len() {
                *records = Bytes::copy_from_slice(&records[..size]);
                self.0 = i32::try_from(size).unwrap_or(i32::MAX);
                is_cut = true;
            }
        }
        is_cut
    }
}

/// How many bytes from the front of `records` fit the budget. What cannot be read stays, for
/// librdkafka to judge.
fn affordable(records: &[u8]) -> usize {
    let (mut size, mut cost) = (0, 0);
    while let Some((length, more)) = measure(&records[size..]) {
        cost += more;
        if cost > BUDGET && size > 0 {
            return size;
        }
        size += length;
    }
    records.len()
}

/// The size of the first batch or old message, and what it takes in librdkafka.
fn measure(bytes: &[u8]) -> Option<(usize, usize)> {
    match Batch::parse(bytes) {
        Ok(batch) => {
            let records = usize::try_from(batch.record_count()).unwrap_or(0) * BYTES_PER_RECORD;
            let body = batch.records(BUDGET).map_or(BUDGET, |records| records.size());
            Some((batch.size(), body + records))
        }
        Err(BatchError::OldFormat { .. }) => {
            // Its length follows its offset, and its codec is in the byte after its magic.
            let length = 12 + u32::from_be_bytes(*bytes[8..].first_chunk()?) as usize;
            let is_compressed = bytes.get(..length)?[17] & 7 != 0;
            Some((
                length,
                if is_compressed { OLD_WRAPPER_BYTES } else { length + BYTES_PER_RECORD },
            ))
        }
        Err(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use ferry_wire::Timestamp;
    use ferry_wire::batch::{BatchBuilder, Compression};

    use super::*;

    fn batch(records: usize, bytes_each: usize) -> Vec<u8> {
        let mut batch = BatchBuilder::new(Timestamp(0)).compression(Compression::Zstd);
        (0..records).for_each(|_| _ = batch.push(None, Some(&vec![0; bytes_each])));
        batch.finish()
    }

    #[test]
    fn a_reply_is_cut_by_what_it_decompresses_to_wherever_that_lies() {
        let [small, large, huge, many] =
            [(1, 100), (1, 900_000), (8, 900_000), (10_000, 0)].map(|(n, size)| batch(n, size));
        let kept = |batches: &[&[u8]]| affordable(&batches.concat());
        assert_eq!(kept(&[&small[..]; 1000]), small.len() * 1000);
        assert_eq!(kept(&[&small, &large.repeat(500)]), small.len() + 4 * large.len());
        assert_eq!(kept(&[&huge, &small]), huge.len());
        assert_eq!(kept(&[&small, &huge]), small.len());
        assert_eq!(kept(&[&many, &many]), many.len());
        assert_eq!(kept(&[&small, &large[..70]]), small.len() + 70);
    }
}
