//! Turns a stretch of the log into the writes that give the source the same offsets.

use bytes::Bytes;
use ferry_wire::batch::{
    Batch, BatchBuilder, BatchError, Compression, DECOMPRESSION_CEILING, Record, TimestampType,
};
use ferry_wire::{Offset, Timestamp};

use super::destination::{StoredBatch, Stretch};

/// Each write takes a round trip, so smaller batches are joined. It fits Kafka's default limit.
pub(super) const JOINED_BYTES: usize = 900_000;
/// Larger ones go as they are.
const SMALL_BYTES: usize = 256 << 10;
/// To join compressed batches, they must be compressed again.
const SMALL_COMPRESSED_BYTES: usize = 4 << 10;
/// These are tried in turn for a record that the source does not take as it is.
const CODECS: [Compression; 4] =
    [Compression::Gzip, Compression::Lz4, Compression::None, Compression::Zstd];

pub(super) enum Write {
    /// It has a record at each of its offsets.
    Batch {
        stored: StoredBatch,
        codecs_tried: usize,
    },
    Markers {
        count: i64,
        kind: MarkerKind,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MarkerKind {
    Commit,
    Abort,
    /// It is an abort marker, at an offset that holds nothing.
    Gap,
}

struct Planner {
    writes: Vec<Write>,
    next: Offset,
    joined: Option<Joined>,
    joined_bytes: usize,
}

struct Joined {
    builder: BatchBuilder,
    codec: Compression,
    is_aborted: bool,
}

/// Covers each offset from `from` to the stretch's end once. It joins records up to `joined_bytes`.
pub(super) fn plan(
    stretch: Stretch,
    from: Offset,
    joined_bytes: usize,
) -> Result<Vec<Write>, BatchError> {
    let mut planner = Planner { writes: Vec::new(), next: from, joined: None, joined_bytes };
    for stored in stretch.batches {
        let batch = stored.batch();
        if let Some(marker) = batch.marker() {
            planner.fill_to(batch.base_offset());
            planner
                .add_markers(1, if marker.commit { MarkerKind::Commit } else { MarkerKind::Abort });
        } else if batch.base_offset() >= planner.next && goes_as_it_is(&batch) {
            planner.fill_to(batch.base_offset());
            planner.close_batch();
            planner.next = batch.next_offset();
            planner.writes.push(Write::Batch { stored, codecs_tried: 0 });
        } else {
            for record in &batch.records(DECOMPRESSION_CEILING)? {
                planner.add_record(&record?, batch.compression(), stored.is_aborted);
            }
        }
    }
    planner.fill_to(stretch.end);
    planner.close_batch();
    Ok(planner.writes)
}

/// A broker refuses a producer's batch that has gaps, or bears a broker's stamps.
fn goes_as_it_is(batch: &Batch<'_>) -> bool {
    let small =
        if batch.compression() == Compression::None { SMALL_BYTES } else { SMALL_COMPRESSED_BYTES };
    batch.size() >= small
        && batch.record_count() - 1 == batch.last_offset_delta()
        && batch.timestamp_type() == TimestampType::CreateTime
        && batch.delete_horizon().is_none()
}

impl Planner {
    fn fill_to(&mut self, offset: Offset) {
        if offset > self.next {
            self.add_markers(offset - self.next, MarkerKind::Gap);
        }
    }

    fn add_markers(&mut self, more: i64, kind: MarkerKind) {
        self.close_batch();
        self.next = self.next + more;
        match self.writes.last_mut() {
            Some(Write::Markers { count, kind: last }) if *last == kind => *count += more,
            _ => self.writes.push(Write::Markers { count: more, kind }),
        }
    }

    fn add_record(&mut self, record: &Record<'_>, codec: Compression, is_aborted: bool) {
        if record.offset < self.next {
            return;
        }
        self.fill_to(record.offset);
        let size = [record.key, record.value].into_iter().flatten().map(<[u8]>::len).sum::<usize>();
        let fits = |it: &Joined| {
            (it.codec, it.is_aborted) == (codec, is_aborted)
                && it.builder.size() + size <= self.joined_bytes
        };
        if !self.joined.as_ref().is_some_and(fits) {
            self.close_batch();
        }
        let begin = || Joined { builder: empty(record.offset, codec), codec, is_aborted };
        self.joined.get_or_insert_with(begin).builder.push_record(record);
        self.next = record.offset + 1;
    }

    fn close_batch(&mut self) {
        if let Some(Joined { builder, is_aborted, .. }) = self.joined.take() {
            let stored = StoredBatch { bytes: builder.finish().into(), is_aborted };
            self.writes.push(Write::Batch { stored, codecs_tried: 0 });
        }
    }
}

fn empty(base_offset: Offset, codec: Compression) -> BatchBuilder {
    BatchBuilder::new(Timestamp::NONE).base_offset(base_offset).compression(codec)
}

/// The same records in two halves, or a lone one in another codec. It gives nothing once all are tried.
pub(super) fn repack(stored: &StoredBatch, codecs_tried: usize) -> Result<Vec<Write>, BatchError> {
    let batch = stored.batch();
    let records = batch.records(DECOMPRESSION_CEILING)?;
    let records = records.iter().collect::<Result<Vec<_>, _>>()?;
    let pack = |records: &[Record<'_>], codec, codecs_tried| {
        let mut builder = empty(records[0].offset, codec);
        records.iter().for_each(|record| _ = builder.push_record(record));
        let stored =
            StoredBatch { bytes: Bytes::from(builder.finish()), is_aborted: stored.is_aborted };
        Write::Batch { stored, codecs_tried }
    };
    if records.len() == 1 {
        return Ok(Vec::from_iter(
            CODECS.get(codecs_tried).map(|it| pack(&records, *it, codecs_tried + 1)),
        ));
    }
    // A source may be too old for zstd.
    let codec = if batch.compression() == Compression::Zstd {
        Compression::Lz4
    } else {
        batch.compression()
    };
    Ok(records.chunks(records.len().div_ceil(2)).map(|half| pack(half, codec, 0)).collect())
}

#[cfg(test)]
mod tests {
    use ferry_client::{AbortedTransaction, Fetched};
    use ferry_wire::batch::{Headers, end_txn_marker};
    use ferry_wire::{LeaderEpoch, ProducerEpoch, ProducerId};

    use super::*;

    fn records(offsets: &[i64], producer: Option<i64>) -> Vec<u8> {
        let mut batch = empty(Offset(offsets[0]), Compression::None);
        if let Some(id) = producer {
            batch = batch.producer(ProducerId(id), ProducerEpoch(0), 0).transactional();
        }
        for offset in offsets {
            let (offset, timestamp, headers) =
                (Offset(*offset), Timestamp(*offset), Headers::default());
            batch.push_record(&Record { offset, timestamp, key: None, value: Some(b"v"), headers });
        }
        batch.finish()
    }

    fn marker(offset: i64, id: i64, commit: bool) -> Vec<u8> {
        let mut bytes = end_txn_marker(ProducerId(id), ProducerEpoch(0), commit, 0, Timestamp(0));
        let header = Batch::parse(&bytes).unwrap().placed_at(Offset(offset), LeaderEpoch(0));
        bytes[..header.len()].copy_from_slice(&header);
        bytes
    }

    /// A letter for each offset, and a space between writes.
    fn shape(writes: &[Write]) -> String {
        let each = writes.iter().map(|write| match write {
            Write::Markers { count, kind } => {
                ["C", "A", "-"][*kind as usize].repeat(*count as usize)
            }
            Write::Batch { stored, .. } => if stored.is_aborted { "x" } else { "r" }
                .repeat(stored.batch().record_count() as usize),
        });
        Vec::from_iter(each).join(" ")
    }

    #[test]
    fn every_offset_is_written_once_with_its_outcome() {
        let log = [
            records(&[0, 1], None),
            records(&[2], Some(1)),
            records(&[3, 4], Some(2)),
            marker(5, 1, true),
            marker(6, 2, false),
            records(&[9, 11], Some(2)),
            marker(12, 2, true),
        ];
        let planned = |from, joined_bytes| {
            let fetched = Fetched {
                records: log.concat().into(),
                log_start: Offset(0),
                last_stable: Offset(13),
                high_watermark: Offset(13),
                aborted: vec![AbortedTransaction {
                    producer_id: ProducerId(2),
                    first_offset: Offset(3),
                }],
            };
            plan(Stretch::of(fetched, Offset(from)).unwrap(), Offset(from), joined_bytes).unwrap()
        };
        assert_eq!(shape(&planned(0, JOINED_BYTES)), "rrr xx C A -- r - r C");
        assert_eq!(shape(&planned(4, JOINED_BYTES)), "x C A -- r - r C");
        assert_eq!(shape(&planned(0, 0)), "r r r x x C A -- r - r C");
    }

    #[test]
    fn a_refused_batch_is_halved_and_a_lone_record_tries_each_codec() {
        let stored =
            |offsets| StoredBatch { bytes: records(offsets, None).into(), is_aborted: true };
        assert_eq!(shape(&repack(&stored(&[5, 6, 7]), 0).unwrap()), "xx x");
        let tries = (0..6).map(|tried| repack(&stored(&[5]), tried).unwrap().len());
        assert_eq!(Vec::from_iter(tries), [1, 1, 1, 1, 0, 0]);
    }
}
