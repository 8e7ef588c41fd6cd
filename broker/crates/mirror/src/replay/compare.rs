//! Holds what the source has after the cut against the promoted log, and names a stray write.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use ferry_client::{Cluster, Isolation};
use ferry_wire::batch::{
    Batch, BatchError, DECOMPRESSION_CEILING, HEADER_SIZE, Record, TimestampType, batches,
};
use ferry_wire::{Offset, TopicPartition};

use super::destination::{Destination, READ_BYTES, StoredBatch, Stretch, unreadable};
use super::producer::{Producer, is_aborted_by_replay, is_of_replay, meant_offset};
use super::{ReplayError, diverged};

/// A replay ends at its first write that lands in the wrong place, so a stray write shows within
/// the batches of this many last offsets.
const TAIL: i64 = 8;

/// One partition on both clusters.
pub struct Logs<'a, D> {
    pub source: &'a Cluster,
    pub partition: &'a TopicPartition,
    pub destination: &'a D,
    /// Only a replay may have written the source from here on.
    pub cut: Offset,
}

/// What a comparison has seen, up to where it ended.
#[derive(Debug, Default)]
pub struct Agreement {
    /// The end of the last batch that is as it should be, if there is one.
    pub end: Option<Offset>,
    /// How many committed records the source has that were found equal.
    pub records: i64,
    /// The producer of that batch, if it is in no transaction.
    pub(super) last: Option<Producer>,
    /// The producer of the transaction that is open.
    pub(super) open: Option<Producer>,
    /// Where the batch belongs at which the comparison failed, if it landed elsewhere.
    meant: Option<Offset>,
}

impl<D: Destination> Logs<'_, D> {
    /// Checks the last batches of the source's `offsets`, and any from its last stable offset on.
    pub async fn compare_tail(
        &self,
        offsets: Range<Offset>,
        stable: Offset,
    ) -> Result<Agreement, ReplayError> {
        let first = offsets.start.max(self.cut);
        let from = stable.min(offsets.end + -TAIL).max(first);
        let mut agreement = Agreement::default();
        let compared = self.compare(from..offsets.end, &mut agreement).await;
        // What has taken that batch's place is the better thing to name.
        if let Some(meant) = agreement.meant.filter(|it| (first..from).contains(it)) {
            self.compare(meant..offsets.end, &mut Agreement::default()).await?;
        }
        compared.map(|()| agreement)
    }

    /// Compares the source's batches at these offsets. Either side may have compacted its own.
    pub async fn compare(
        &self,
        offsets: Range<Offset>,
        agreement: &mut Agreement,
    ) -> Result<(), ReplayError> {
        let mut next = offsets.start;
        let mut window = Window { batches: VecDeque::new(), end: Offset(0) };
        while next < offsets.end {
            let fetch =
                self.source.fetch(self.partition, next, READ_BYTES, Isolation::ReadUncommitted);
            let fetched = fetch.await.map_err(ReplayError::Source)?;
            let before = next;
            if fetched.records.is_empty() {
                next = next.max(fetched.high_watermark);
            }
            for batch in batches(&fetched.records) {
                let batch = match batch.and_then(|it| it.verify_crc().map(|()| it)) {
                    Err(BatchError::Truncated) => break,
                    Err(BatchError::OldFormat { offset, .. }) => {
                        return Err(diverged(
                            offset.max(next),
                            "the source has a record in an old format",
                        ));
                    }
                    batch => {
                        batch.map_err(|error| ReplayError::Source(unreadable(next, &error)))?
                    }
                };
                if batch.base_offset() >= offsets.end {
                    return Ok(());
                }
                if batch.next_offset() > next && batch.record_count() > 0 {
                    self.compare_batch(&batch, &mut window, agreement).await?;
                }
                next = next.max(batch.next_offset());
            }
            if next == before {
                return Err(ReplayError::Unsettled(format!(
                    "the source has yet to replicate offset {next}"
                )));
            }
        }
        Ok(())
    }

    async fn compare_batch(
        &self,
        batch: &Batch<'_>,
        window: &mut Window,
        agreement: &mut Agreement,
    ) -> Result<(), ReplayError> {
        let (offset, id) = (batch.base_offset(), batch.producer_id());
        let is_aborted = is_aborted_by_replay(id);
        if !batch.is_control() && !is_of_replay(id) {
            return Err(diverged(offset, stray_write(batch)));
        }
        if !batch.is_control() && !is_aborted && meant_offset(batch) != offset {
            let meant = *agreement.meant.insert(meant_offset(batch));
            return Err(diverged(
                offset,
                format!("the source has put the records of offset {meant} here"),
            ));
        }
        window.move_to(self.destination, offset..batch.next_offset()).await?;
        if window.end < batch.next_offset() && is_of_replay(id) {
            let what = format!(
                "the source has offset {offset} from a replay, but the destination does not show it"
            );
            return Err(ReplayError::Unsettled(what));
        }
        let ours = Vec::from_iter(
            window.batches.iter().take_while(|it| it.batch().base_offset() < batch.next_offset()),
        );
        let difference = if batch.is_control() {
            compare_marker(batch, &ours)
        } else {
            compare_records(batch, is_aborted, &ours)
        };
        if let Some((offset, what)) =
            difference.map_err(|error| ReplayError::Source(unreadable(offset, &error)))?
        {
            return Err(diverged(offset, what));
        }
        agreement.end = Some(batch.next_offset());
        agreement.last = None;
        if batch.is_control() {
            agreement.open.take_if(|open| open.id == id);
        } else if is_aborted {
            agreement.open = Some(Producer::after(batch));
        } else {
            agreement.last = Some(Producer::after(batch));
            agreement.records += i64::from(batch.record_count());
        }
        Ok(())
    }
}

/// The destination's batches from some offset up to `end`.
struct Window {
    batches: VecDeque<StoredBatch>,
    end: Offset,
}

impl Window {
    async fn move_to(
        &mut self,
        log: &impl Destination,
        offsets: Range<Offset>,
    ) -> Result<(), ReplayError> {
        while self.batches.front().is_some_and(|it| it.batch().next_offset() <= offsets.start) {
            self.batches.pop_front();
        }
        while self.end < offsets.end {
            let from = self.end.max(offsets.start);
            let stretch = Stretch::read(log, from).await?;
            if stretch.end == from {
                break;
            }
            self.batches.extend(stretch.batches);
            self.end = stretch.end;
        }
        Ok(())
    }
}

type Difference = Result<Option<(Offset, String)>, BatchError>;

fn stray_write(batch: &Batch<'_>) -> String {
    let who = match batch.producer_id().known() {
        Some(id) => format!("producer {id}"),
        None => "a producer with no id".to_owned(),
    };
    let (count, time) = (batch.record_count(), batch.max_timestamp().0);
    let records = if count == 1 { "1 record".to_owned() } else { format!("{count} records") };
    format!("{who} has written {records} to the source after the cut, with the timestamp {time}")
}

/// A coordinator may end a transaction that was open at the cut, as the stop has done.
fn compare_marker(marker: &Batch<'_>, ours: &[&StoredBatch]) -> Difference {
    let (offset, id) = (marker.base_offset(), marker.producer_id());
    let ours = ours.first().map(|it| it.batch());
    let outcome = |batch: &Batch<'_>| batch.marker().map(|it| it.commit);
    if !is_of_replay(id) {
        let what = format!("a transaction of producer {id} has ended on the source after the cut");
        return Ok((ours.as_ref().and_then(outcome) != outcome(marker)).then_some((offset, what)));
    }
    let Some(ours) = ours.filter(|it| !it.is_control()) else { return Ok(None) };
    let has_record =
        ours.records(DECOMPRESSION_CEILING)?.iter().flatten().any(|it| it.offset == offset);
    Ok(has_record
        .then(|| (offset, "the source has a marker where the destination has a record".into())))
}

fn compare_records(batch: &Batch<'_>, is_aborted: bool, ours: &[&StoredBatch]) -> Difference {
    let keeps_times = batch.timestamp_type() == TimestampType::CreateTime;
    if let [only] = ours
        && only.is_aborted == is_aborted
        && is_same_batch(&only.batch(), batch)
    {
        return Ok(None);
    }
    let records = batch.records(DECOMPRESSION_CEILING)?;
    let records = records.iter().map(|record| record.map(|it| (it.offset, it)));
    let records = records.collect::<Result<BTreeMap<_, _>, _>>()?;
    for stored in ours {
        for wanted in &stored.batch().records(DECOMPRESSION_CEILING)? {
            let wanted = wanted?;
            let Some(found) = records.get(&wanted.offset) else { continue };
            let timestamp = if keeps_times { found.timestamp } else { wanted.timestamp };
            let is_same_kind = stored.is_aborted == is_aborted && !stored.batch().is_control();
            if !is_same_kind || (Record { timestamp, ..*found }) != wanted {
                return Ok(Some((
                    wanted.offset,
                    "the source's record is not the destination's".into(),
                )));
            }
        }
    }
    Ok(None)
}

fn is_same_batch(ours: &Batch<'_>, theirs: &Batch<'_>) -> bool {
    let traits = |it: &Batch<'_>| {
        (
            it.base_offset(),
            it.base_timestamp(),
            it.timestamp_type(),
            it.compression(),
            it.is_control(),
        )
    };
    traits(ours) == traits(theirs) && ours.bytes()[HEADER_SIZE..] == theirs.bytes()[HEADER_SIZE..]
}
