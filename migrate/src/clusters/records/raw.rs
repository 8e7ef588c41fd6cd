//! Reads without librdkafka, for the two things that it cannot tell: that a range has no further
//! record, and the name of a header that is not UTF-8.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use ferry_client::{ClientError, Cluster as ClusterClient, Fetched, Isolation};
use ferry_mirror::{convert_old_formats, has_old_format};
use ferry_wire::batch::{Batch, BatchError, Control, DECOMPRESSION_CEILING, batches};
use ferry_wire::{Offset, TopicPartition};

const READ_BYTES: i32 = 256 << 10;

/// A header's name and value.
pub type RecordHeader = (Vec<u8>, Option<Vec<u8>>);

/// What a range of a log still holds for a consumer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rest {
    /// It has only markers, gaps, and aborted records that the consumer is not given.
    Nothing,
    /// There is nothing before this offset. What follows is not read, or cannot be.
    From(Offset),
    /// The log ends before the range does.
    CutShort,
}

/// Looks at as much of `range` as one fetch brings.
pub async fn rest_of(
    client: &ClusterClient,
    partition: &TopicPartition,
    range: Range<Offset>,
    isolation: Isolation,
) -> Result<Rest, ClientError> {
    // The client gives an empty reply only on proof that the log has nothing there.
    let mut fetched = client.fetch(partition, range.start, READ_BYTES, isolation).await?;
    if fetched.records.is_empty() {
        return Ok(if fetched.end(isolation) < range.end { Rest::CutShort } else { Rest::Nothing });
    }
    if has_old_format(&fetched.records) {
        let Ok((converted, _)) = convert_old_formats(&fetched.records) else {
            return Ok(Rest::From(range.start));
        };
        fetched.records = converted;
    }
    let next = pass_over(fetched, &range);
    Ok(if next >= range.end { Rest::Nothing } else { Rest::From(next) })
}

/// The first offset of `range` that the reply does not show to be without a record.
fn pass_over(mut fetched: Fetched, range: &Range<Offset>) -> Offset {
    let mut next = range.start;
    let mut aborting = HashSet::new();
    for batch in batches(&fetched.records).map_while(Result::ok) {
        if batch.verify_crc().is_err() {
            break;
        }
        let begun = fetched.aborted.extract_if(.., |it| it.first_offset <= batch.last_offset());
        aborting.extend(begun.map(|aborted| aborted.producer_id));
        if batch.control() == Some(Control::Abort) {
            aborting.remove(&batch.producer_id());
        }
        let is_aborted = batch.is_transactional() && aborting.contains(&batch.producer_id());
        if !batch.is_control() && !is_aborted {
            match first_record(&batch, range.start) {
                Ok(Some(offset)) => return offset,
                Ok(None) => {}
                Err(_) => break,
            }
        }
        next = next.max(batch.next_offset());
    }
    next
}

fn first_record(batch: &Batch<'_>, from: Offset) -> Result<Option<Offset>, BatchError> {
    let records = batch.records(DECOMPRESSION_CEILING)?;
    let mut offsets = records.iter().map(|record| record.map(|record| record.offset));
    offsets.find(|offset| !matches!(offset, Ok(offset) if *offset < from)).transpose()
}

/// The headers of the record at `offset` and of some that follow, by offset. A record that cannot
/// be read is left out.
pub async fn headers_from(
    client: &ClusterClient,
    partition: &TopicPartition,
    offset: Offset,
) -> Result<BTreeMap<Offset, Vec<RecordHeader>>, ClientError> {
    let fetched = client.fetch(partition, offset, READ_BYTES, Isolation::ReadUncommitted).await?;
    let sound = batches(&fetched.records).flatten().filter(|batch| batch.verify_crc().is_ok());
    let mut found = BTreeMap::new();
    for records in sound.filter_map(|batch| batch.records(DECOMPRESSION_CEILING).ok()) {
        for record in records.iter().flatten() {
            let owned = record.headers.map(|(name, value)| (name.into(), value.map(Vec::from)));
            found.insert(record.offset, owned.collect());
        }
    }
    Ok(found)
}
