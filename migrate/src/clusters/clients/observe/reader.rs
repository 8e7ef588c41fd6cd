//! Reads stretches of many partitions, with one request to each broker at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use ferry_client::ClientError;
use ferry_mirror::{convert_old_formats, has_old_format};
use ferry_wire::batch::{Batch, batches};
use ferry_wire::{Offset, TopicPartition};
use tokio::time::Instant;

use super::Round;

const MAX_REPLY_BYTES: usize = 16 << 20;
/// Small shares reach every partition. One whose batch does not fit is asked again with more.
const MIN_SHARE_BYTES: usize = 4 << 10;
const LARGE_BATCH_BYTES: usize = 2 << 20;

/// What is still to be read of each partition. The last range of each goes first.
pub type Unread = BTreeMap<TopicPartition, Vec<Range<Offset>>>;

/// Hands each batch to `visit`, until nothing is unread or the look's bytes or time are used up.
/// No partition gets a second turn before all have had their first.
pub async fn read(
    round: &Round<'_>,
    unread: &mut Unread,
    mut visit: impl FnMut(&TopicPartition, &Batch<'_>) + Send,
) -> BTreeMap<TopicPartition, ClientError> {
    let client = &round.cluster.client;
    let deadline = Instant::now() + client.config().api_timeout;
    let mut bytes_left = round.depth.bytes;
    let mut errors = BTreeMap::new();
    let mut passed_over = BTreeSet::new();
    let mut given_up = BTreeSet::new();
    let mut least_share = MIN_SHARE_BYTES;
    loop {
        unread.retain(|_, ranges| {
            ranges.retain(|range| !range.is_empty());
            !ranges.is_empty()
        });
        let is_due = |partition: &TopicPartition| {
            !given_up.contains(partition)
                && (passed_over.is_empty() || passed_over.contains(partition))
        };
        let due = unread.iter().filter(|(partition, _)| is_due(partition));
        let offsets: BTreeMap<_, _> =
            due.filter_map(|(partition, it)| Some((partition.clone(), it.last()?.start))).collect();
        if offsets.is_empty() || bytes_left == 0 || Instant::now() > deadline {
            return errors;
        }
        let reply_bytes =
            (bytes_left / round.metadata.brokers.len().max(1)).clamp(1, MAX_REPLY_BYTES);
        let is_retry = !std::mem::take(&mut passed_over).is_empty();
        let share = (reply_bytes / offsets.len()).clamp(least_share, LARGE_BATCH_BYTES);
        let bytes_before = bytes_left;
        for (partition, answer) in client.sample(&offsets, share as i32, reply_bytes as i32).await {
            let Some(range) = unread.get_mut(&partition).and_then(|it| it.last_mut()) else {
                continue;
            };
            let records = answer.unwrap_or_else(|error| {
                errors.insert(partition.clone(), error);
                given_up.insert(partition.clone());
                Bytes::new()
            });
            bytes_left = bytes_left.saturating_sub(records.len());
            take(records, range, |batch| visit(&partition, batch));
            if range.start == offsets[&partition] && !given_up.contains(&partition) {
                passed_over.insert(partition);
            }
        }
        if is_retry && passed_over.len() == offsets.len() {
            given_up.append(&mut passed_over);
        }
        // The reply had room, so what it passed over has larger batches.
        if !passed_over.is_empty() && bytes_before - bytes_left < reply_bytes / 2 {
            least_share = (share * 8).min(LARGE_BATCH_BYTES);
        }
    }
}

/// Moves the start of `range` past the whole batches in `records`.
fn take(mut records: Bytes, range: &mut Range<Offset>, mut visit: impl FnMut(&Batch<'_>)) {
    if has_old_format(&records) {
        records = convert_old_formats(&records).map(|it| it.0).unwrap_or_default();
    }
    for batch in batches(&records).map_while(Result::ok) {
        if batch.base_offset() < range.end && batch.next_offset() > range.start {
            visit(&batch);
        }
        range.start = range.start.max(batch.next_offset());
    }
}
