use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use ferry_wire::batch::mirror_pid_reset;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);
const PLENTY: usize = 1 << 20;

fn compacted() -> LogConfig {
    LogConfig {
        compact: true,
        delete: false,
        delete_retention: HOUR,
        min_cleanable_dirty_ratio: 0.0,
        ..LogConfig::default()
    }
}

impl Fixture {
    fn put(&mut self, builder: BatchBuilder, key: &str, value: Option<&str>) {
        self.write(&{ builder }.push(Some(key.as_bytes()), value.map(str::as_bytes)).finish())
            .unwrap();
    }

    fn set(&mut self, key: &str, value: Option<&str>) {
        self.put(BatchBuilder::new(NOW), key, value);
    }

    /// Ends the active segment, at the cost of one offset.
    fn seal(&mut self) {
        self.log.skip_to(self.log.offsets().end + 1).unwrap();
        self.commit_all();
    }

    /// Adds a record, so that a pass is due, and returns what the pass leaves before `limit`.
    fn left_at(&mut self, now: Timestamp, limit: i64) -> Vec<i64> {
        self.set("filler", Some(""));
        self.seal();
        assert!(self.compact(PLENTY, now).unwrap());
        self.record_offsets().into_iter().filter(|&offset| offset < limit).collect()
    }
}

#[test]
fn a_tombstone_stays_for_the_delete_retention_after_its_first_pass() {
    let mut f = Fixture::new(compacted());
    for (key, value) in [("a", Some("1")), ("b", Some("1")), ("a", None), ("b", Some("2"))] {
        f.set(key, value);
    }
    assert_eq!(f.left_at(NOW + HOUR * 5, 4), [2, 3]);
    assert_eq!(rows(&f.bytes())[0].timestamp, NOW);
    f.close_and_reopen();
    assert_eq!(f.left_at(NOW + HOUR * 5 + HOUR / 2, 4), [2, 3]);
    assert_eq!(f.left_at(NOW + HOUR * 6, 4), [3]);
}

#[test]
fn aborted_data_goes_at_once_and_markers_outlast_their_data() {
    let mut f = Fixture::new(compacted());
    f.put(from_producer(1, 0, 0).transactional(), "a", Some("committed"));
    f.write(&marker(1, 0, true)).unwrap();
    f.put(from_producer(1, 0, 1).transactional(), "a", Some("aborted"));
    f.write(&marker(1, 0, false)).unwrap();
    f.write(&mirror_pid_reset(NOW)).unwrap();
    assert_eq!(f.left_at(NOW, 5), [0, 1, 3, 4]);
    assert_eq!(f.left_at(NOW + HOUR, 5), [0, 1, 3, 4]);
    assert_eq!(f.left_at(NOW + HOUR * 2, 5), [0, 1, 4]);
    assert_eq!(fs::read(f.path(0, ".txnindex")).unwrap(), []);
}

#[test]
fn a_segment_that_was_replaced_takes_no_file_of_its_successor_with_it() {
    let mut f = Fixture::new(compacted());
    f.set("a", Some("1"));
    f.seal();
    f.put(from_producer(1, 0, 0).transactional(), "a", Some("aborted"));
    f.write(&marker(1, 0, false)).unwrap();
    f.left_at(NOW, 0);
    assert_eq!(fs::read(f.path(0, ".txnindex")).unwrap().len(), 34);
}

#[test]
fn a_replica_of_a_compacted_log_knows_each_producers_sequence() {
    let mut f = Fixture::new(compacted());
    f.put(from_producer(1, 3, 8), "a", Some("replaced"));
    f.set("a", Some("latest"));
    assert_eq!(f.left_at(NOW, 2), [1]);
    let mut replica = Fixture::new(compacted());
    replica.log.append_as_follower(&f.bytes(), NOW).unwrap();
    assert_eq!(replica.log.producers(), f.log.producers());
    assert_eq!(replica.log.producers()[0].last_sequence(), 8);
}

#[test]
fn nothing_from_an_open_transaction_on_is_compacted() {
    let mut f = Fixture::with_tiny_segments(compacted());
    f.set("a", Some("1"));
    f.set("a", Some("2"));
    f.put(from_producer(1, 0, 0).transactional(), "a", Some("undecided"));
    f.set("a", Some("3"));
    assert_eq!(f.left_at(NOW, 4), [1, 2, 3]);
}

#[test]
fn the_lags_and_the_dirty_ratio_decide_when_a_pass_is_due() {
    let mut f = Fixture::new(LogConfig {
        min_cleanable_dirty_ratio: 0.5,
        min_compaction_lag: HOUR,
        max_compaction_lag: HOUR * 9,
        ..compacted()
    });
    ["a", "b", "c"].into_iter().for_each(|key| f.set(key, Some("1")));
    f.seal();
    assert_eq!(f.log.compaction_due(NOW + HOUR / 2), None);
    assert_eq!(f.log.compaction_due(NOW + HOUR), Some(1.0));
    f.compact(PLENTY, NOW + HOUR).unwrap();

    // This is too little to be worth a pass, and in a segment that nothing else would roll.
    f.set("a", Some("2"));
    f.commit_all();
    for (hours, left) in [(9, &[0, 1, 2, 4][..]), (10, &[1, 2, 4])] {
        f.log.enforce_retention(NOW + HOUR * hours).unwrap();
        f.compact(PLENTY, NOW + HOUR * hours).unwrap();
        assert_eq!(f.record_offsets(), left);
    }
    assert_eq!(f.log.compaction_due(NOW + HOUR * 99), None);
}

#[test]
fn more_keys_than_memory_take_more_passes() {
    let mut f = Fixture::new(compacted());
    let mut batch = BatchBuilder::new(NOW);
    (0..200).for_each(|number| _ = batch.push(Some(&[number % 100]), Some(b"value")));
    f.write(&batch.finish()).unwrap();
    f.seal();
    let passes = (0..99).take_while(|_| f.compact(1000, NOW).unwrap()).count();
    assert_eq!((passes, f.record_offsets()), (6, (100..200).collect()));
}

#[test]
fn a_pass_that_is_stopped_or_overtaken_changes_nothing() {
    let mut f = Fixture::with_tiny_segments(compacted());
    f.fill(5);
    f.commit_all();
    f.log.sync().unwrap();
    let plan = |f: &Fixture| f.log.plan_compaction(PLENTY, NOW).unwrap();
    assert!(plan(&f).run(&AtomicBool::new(true)).unwrap().is_none());
    let mut cleaned = plan(&f).run(&AtomicBool::new(false)).unwrap().unwrap();
    f.log.truncate_to(Offset(2)).unwrap();
    assert!(!f.log.install(&mut cleaned).unwrap());
    drop(cleaned);
    assert_eq!(
        (f.record_offsets(), f.files(".cleaned"), f.files(".deleted")),
        (vec![0, 1], vec![], vec![])
    );
}

#[test]
fn readers_see_whole_batches_while_the_owner_rewrites_the_log() {
    let mut f =
        Fixture::new(LogConfig { segment_bytes: 500, index_interval_bytes: 1, ..compacted() });
    f.set("constant", Some("1"));
    let (reader, done) = (f.log.reader(), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            loop {
                let seen = rows(&read_all(&reader));
                assert_eq!(seen[0].offset, Offset(0));
                assert!(seen.is_sorted_by(|a, b| a.offset < b.offset));
                if done.load(Ordering::Relaxed) {
                    break;
                }
            }
        });
        let owner = scope.spawn(|| {
            for _ in 0..20 {
                f.fill(10);
                f.commit_all();
                assert!(f.compact(PLENTY, NOW).unwrap());
            }
        });
        let outcome = owner.join();
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}
