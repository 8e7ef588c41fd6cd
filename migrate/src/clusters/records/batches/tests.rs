use std::collections::BTreeMap;

use ferry_wire::batch::{BatchBuilder, Compression, end_txn_marker};
use ferry_wire::{ProducerEpoch, ProducerId, Timestamp, TopicPartition};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::super::task::{Method, Need};
use super::*;
use crate::journal::{Bounds, Compared};
use crate::judge::{Cleanup, Pair};

const PRODUCER: ProducerId = ProducerId(7);

/// One side's log.
#[derive(Clone, Default)]
struct Log {
    batches: Vec<Vec<u8>>,
    aborted: Vec<AbortedTransaction>,
    start: i64,
    end: i64,
    open_since: Option<i64>,
}

impl Log {
    fn append(&mut self, mut batch: Vec<u8>, offsets: i64) -> &mut Self {
        batch[..8].copy_from_slice(&self.end.to_be_bytes());
        self.batches.push(batch);
        self.end += offsets;
        self
    }

    fn write_with(&mut self, mut batch: BatchBuilder, records: i64) -> &mut Self {
        for number in self.end..self.end + records {
            batch.push(None, Some(format!("value-{number}").as_bytes()));
        }
        self.append(batch.finish(), records)
    }

    fn write(&mut self, records: i64) -> &mut Self {
        self.write_with(BatchBuilder::new(Timestamp(5)).compression(Compression::Zstd), records)
    }

    fn begin(&mut self, records: i64) -> &mut Self {
        self.open_since.get_or_insert(self.end);
        let batch = BatchBuilder::new(Timestamp(5)).producer(PRODUCER, ProducerEpoch(0), 0);
        self.write_with(batch.transactional(), records)
    }

    fn end(&mut self, commit: bool) -> &mut Self {
        let first_offset = Offset(self.open_since.take().unwrap());
        self.aborted.extend(
            (!commit).then_some(AbortedTransaction { producer_id: PRODUCER, first_offset }),
        );
        self.append(end_txn_marker(PRODUCER, ProducerEpoch(0), commit, 0, Timestamp(5)), 1)
    }

    fn bounds(&self) -> Bounds {
        let [start, stable, end] =
            [self.start, self.open_since.unwrap_or(self.end), self.end].map(Offset);
        Bounds { start, stable, end, written: end }
    }

    /// As a broker does, it gives a whole first batch and may cut a later one short.
    fn fetch(&self, read: Read, max_bytes: usize) -> Reply {
        let ends = |batch: &Vec<u8>| {
            Frame::at_front_of(batch).map_or(Offset(i64::MAX), |it| it.next_offset)
        };
        let is_abort =
            |batch: &&Vec<u8>| Frame::at_front_of(batch).is_ok_and(|it| it.is_abort_marker());
        let first = self.batches.iter().position(|it| ends(it) > read.from);
        let batches = &self.batches[first.unwrap_or(self.batches.len())..];
        let mut records = batches.concat();
        records.truncate(max_bytes.max(batches.first().map_or(0, Vec::len)));
        let is_over = |it: &&AbortedTransaction| {
            let mut markers = self.batches.iter().filter(is_abort).map(ends);
            markers.any(|end| it.first_offset < end && end <= read.from)
        };
        let aborted = self.aborted.iter().filter(|it| read.is_committed && !is_over(it));
        Reply { records: records.into(), aborted: aborted.copied().collect() }
    }
}

/// How the comparison of bytes ends.
#[derive(Debug, PartialEq)]
enum End {
    Equal,
    Differs(i64, String),
    Decodes(Decoding),
}

fn run(logs: [&Log; 2], progress: &mut Compared, max_bytes: usize) -> End {
    let pair = Pair { source: logs[0].bounds(), destination: logs[1].bounds(), cut: None };
    let cleanup = Cleanup::new("t", &BTreeMap::new(), &BTreeMap::new());
    let mut task = Task::new(TopicPartition::new("t", 0), pair, cleanup, *progress, Method::WHOLE);
    let differs = |it: Finding| End::Differs(it.offset.unwrap(), it.message);
    let end = loop {
        match task.need() {
            Need::Nothing => break End::Equal,
            Need::Decoder(Decoding::Difference { finding, .. }) => break differs(*finding),
            Need::Decoder(work) => break End::Decodes(work),
            Need::Bytes(read) => {
                match compare(&mut task, read, &logs.map(|log| log.fetch(read, max_bytes))) {
                    Outcome::Advanced => {}
                    Outcome::Starved => task.decode_past(read, read.from),
                    Outcome::Differs(finding) => break differs(finding),
                }
            }
        }
    };
    *progress = task.progress;
    end
}

#[track_caller]
fn assert_differs(logs: [&Log; 2], offset: i64, words: &str) {
    match run(logs, &mut Compared::default(), usize::MAX) {
        End::Differs(at, message) => assert!(at == offset && message.contains(words), "{message}"),
        other => panic!("{other:?}"),
    }
}

fn mixed() -> Log {
    let mut log = Log::default();
    log.write(10).begin(3).end(true).write(1).begin(4).begin(2).end(false).begin(5).end(true);
    log
}

fn reseal(batch: &mut [u8]) {
    let crc = crc32c::crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
}

#[test]
fn the_result_does_not_depend_on_how_the_logs_are_fetched_or_when() {
    let whole = mixed();
    let mut expected = Compared::default();
    assert_eq!(run([&whole; 2], &mut expected, usize::MAX), End::Equal);
    let Compared { next, committed_next, equal, identical, .. } = expected;
    assert_eq!((next.0, committed_next.0, equal, identical), (28, 28, 25, 25));

    for max_bytes in (0..600).step_by(13) {
        let (mut growing, mut progress) = (Log::default(), Compared::default());
        let steps: [fn(&mut Log) -> &mut Log; 4] = [
            |log| log.write(10).begin(3),
            |log| log.end(true).write(1).begin(4),
            |log| log.begin(2),
            |log| log.end(false).begin(5).end(true),
        ];
        for step in steps {
            step(&mut growing);
            assert_eq!(run([&whole, &growing], &mut progress, max_bytes), End::Equal);
            assert_eq!(progress.committed_next, growing.bounds().stable);
        }
        assert_eq!(Compared { keys_agreed_at: expected.keys_agreed_at, ..progress }, expected);
    }
}

#[test]
fn no_changed_bit_passes_for_equal_whatever_becomes_of_the_checksum() {
    let source = mixed();
    for (index, batch) in source.batches.iter().enumerate() {
        for (position, is_resealed) in (0..batch.len()).flat_map(|it| [(it, false), (it, true)]) {
            let mut copy = source.clone();
            copy.batches[index][position] ^= 1 << (position % 8);
            if is_resealed {
                reseal(&mut copy.batches[index]);
            }
            for logs in [[&source, &copy], [&copy, &source]] {
                let is_equal = run(logs, &mut Compared::default(), 300) == End::Equal;
                assert_eq!(is_equal, copy.batches == source.batches, "{index}, byte {position}");
            }
        }
    }
}

#[test]
fn the_same_damage_on_both_sides_fails_the_checksum() {
    let mut log = mixed();
    log.batches[3][65] ^= 1;
    assert_differs([&log; 2], 14, "the source's next batch from here is corrupt");
}

#[test]
fn a_difference_that_no_record_shows_is_named() {
    let source = mixed();
    for (batch, position, offset, words) in
        [(0, 15, 0, "leader epoch"), (1, 50, 10, "producer"), (2, 69, 13, "marker")]
    {
        let mut copy = source.clone();
        copy.batches[batch][position] ^= 1;
        reseal(&mut copy.batches[batch]);
        assert_differs([&source, &copy], offset, words);
    }
}

#[test]
fn equal_markers_with_other_aborted_transactions_are_a_difference() {
    let source = mixed();
    let forgetful = Log { aborted: Vec::new(), ..source.clone() };
    assert_differs([&source, &forgetful], 15, "committed on the destination, but aborted");
    let mut late = source.clone();
    late.aborted[0].first_offset = Offset(19);
    assert_differs([&late, &source], 15, "committed on the source, but aborted");
    let mut eager = source.clone();
    eager.aborted.push(AbortedTransaction { producer_id: PRODUCER, first_offset: Offset(22) });
    assert_differs([&source, &eager], 22, "committed on the source, but aborted");
}

#[test]
fn a_log_that_starts_inside_a_batch_counts_from_there() {
    let (source, mut progress) = (Log { start: 4, ..mixed() }, Compared::default());
    assert_eq!(run([&source, &mixed()], &mut progress, usize::MAX), End::Equal);
    assert_eq!((progress.equal, progress.expired), (21, 4));
}

#[test]
fn logs_that_were_written_again_are_compared_afresh() {
    let (mut log, mut progress) = (Log::default(), Compared::default());
    log.write(10).write(5);
    assert_eq!(run([&log; 2], &mut progress, usize::MAX), End::Equal);
    let mut other = Log::default();
    other.write(12).write(8);
    let mut expected = Compared::default();
    for progress in [&mut progress, &mut expected] {
        assert_eq!(run([&other; 2], progress, usize::MAX), End::Equal);
    }
    assert_eq!((progress.equal, progress.digest), (20, expected.digest));
}

#[test]
fn a_comparison_of_the_first_release_goes_on_from_its_last_record() {
    let mut log = Log::default();
    log.write(10).write(5);
    let hash = hash_record(Offset(9), 5, [None, Some(b"value-9")], std::iter::empty());
    for (hash, identical) in [(hash, 5), (!hash, 15)] {
        let (next, anchor) = (Offset(10), Some((9, hash)));
        let mut progress =
            Compared { next, committed_next: next, equal: 10, anchor, ..Compared::default() };
        assert_eq!(run([&log; 2], &mut progress, usize::MAX), End::Equal);
        assert_eq!((progress.equal, progress.identical), (15, identical));
    }
}

#[test]
fn no_reply_makes_the_comparison_panic_or_go_round() {
    let sound = mixed();
    for seed in 0..3000 {
        let mut random = SmallRng::seed_from_u64(seed);
        let mut log = sound.clone();
        for _ in 0..random.random_range(1..6) {
            let batch = &mut log.batches[random.random_range(0..sound.batches.len())];
            let position = random.random_range(0..70.min(batch.len()));
            batch[position] = [0, 1, 0x7f, 0x80, 0xff, random.random()][random.random_range(0..6)];
            if random.random() {
                reseal(batch);
            }
        }
        let mut progress = Compared::default();
        run([&log; 2], &mut progress, random.random_range(0..800));
        assert!(progress.committed_next <= progress.next && progress.next.0 <= log.end, "{seed}");
    }
}
