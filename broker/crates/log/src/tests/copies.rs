//! What a mirrored log keeps, until its stop and after it.

use std::time::Duration;

use super::*;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const MIRRORED: PartitionState =
    PartitionState { leader_epoch: LeaderEpoch(11), is_mirrored: true };

fn stopped() -> PartitionState {
    PartitionState { leader_epoch: MIRRORED.leader_epoch.after_stop(), is_mirrored: false }
}

fn day(number: u32) -> Timestamp {
    NOW + DAY * number
}

impl Fixture {
    /// Returns where the log starts once retention has run.
    fn start_on(&mut self, now: Timestamp) -> i64 {
        self.commit_all();
        self.log.enforce_retention(now).unwrap();
        self.log.offsets().start.0
    }

    fn write_locally(&mut self, now: Timestamp) {
        let batch = filled(BatchBuilder::new(now), 1);
        self.log.append_as_leader(&batch, stopped().leader_epoch, Origin::Client, now).unwrap();
    }

    /// Runs a pass beside a source that has only these offsets, and returns those that are left.
    fn follow(&mut self, source: &[i64]) -> Vec<i64> {
        self.commit_all();
        self.log.sync().unwrap();
        let mut pass = self.log.plan_compaction(1 << 16, day(99)).unwrap();
        let (stop, mut holds) = (AtomicBool::new(false), |at: Offset| source.contains(&at.0));
        while let Some(mut cleaned) = pass.run_following(&stop, &mut holds).unwrap() {
            assert!(self.log.install(&mut cleaned).unwrap());
        }
        self.record_offsets()
    }
}

/// A copy with a record of day 0, of day 5 and of day 10.
fn copy_of_ten_days(config: LogConfig) -> Fixture {
    let mut f = Fixture::new(config);
    f.log.set_partition_state(MIRRORED).unwrap();
    for number in [0, 5, 10] {
        f.write(&filled(BatchBuilder::new(day(number)), 1)).unwrap();
    }
    f
}

#[test]
fn a_copy_drops_what_its_source_has_dropped_and_no_more() {
    let config = LogConfig { segment_bytes: 120, retention_bytes: Some(1), ..LogConfig::default() };
    let mut f = copy_of_ten_days(config);
    assert_eq!(f.start_on(day(99)), 0);
    f.log.advance_log_start(Offset(1)).unwrap();
    assert_eq!((f.start_on(day(99)), f.files(".log")), (1, vec![1, 2]));
}

#[test]
fn after_the_stop_copied_records_expire_no_sooner_than_in_one_segment() {
    for writes_at_once in [false, true] {
        let mut f = copy_of_ten_days(LogConfig { segment_bytes: 120, ..LogConfig::default() });
        if writes_at_once {
            f.write_locally(day(11));
            f.write_locally(day(15));
        }
        f.crash_and_reopen();
        f.log.set_partition_state(stopped()).unwrap();
        assert_eq!([f.start_on(day(17)), f.start_on(day(18))], [0, 3]);
        if writes_at_once {
            assert_eq!(f.start_on(day(19)), 4, "later records expire as ever");
        }
    }

    let by_size = LogConfig { retention_bytes: Some(100), ..LogConfig::default() };
    let mut f = copy_of_ten_days(LogConfig { segment_bytes: 120, ..by_size });
    f.log.set_partition_state(stopped()).unwrap();
    let starts = [(); 2].map(|()| {
        f.write_locally(day(10));
        f.start_on(day(10))
    });
    assert_eq!(starts, [0, 3]);
}

#[test]
fn a_copy_rolls_by_age_only_once_that_can_free_something() {
    let mut f = copy_of_ten_days(LogConfig::default());
    assert_eq!(f.files(".log"), [0]);
    f.commit_all();
    f.log.advance_log_start(Offset(1)).unwrap();
    f.write(&filled(BatchBuilder::new(day(11)), 1)).unwrap();
    assert_eq!(f.files(".log"), [0, 3]);
}

#[test]
fn a_copy_is_compacted_only_as_far_as_its_source() {
    let config =
        LogConfig { compact: true, min_cleanable_dirty_ratio: 0.0, ..LogConfig::default() };
    let mut f = Fixture::with_tiny_segments(config);
    f.log.set_partition_state(MIRRORED).unwrap();
    let put = |f: &mut Fixture, key: &str, value: Option<&str>| {
        let mut batch = BatchBuilder::new(NOW);
        f.write(&batch.push(Some(key.as_bytes()), value.map(str::as_bytes)).finish()).unwrap();
    };
    for (key, value) in [("a", Some("1")), ("b", Some("1")), ("a", Some("2")), ("b", None)] {
        put(&mut f, key, value);
    }
    f.write(&filled(from_producer(7, 0, 0).transactional(), 1)).unwrap();
    f.write(&marker(7, 0, false)).unwrap();
    put(&mut f, "c", Some("1"));

    let whole = f.bytes();
    f.follow(&[0, 1, 2, 3, 4, 5, 6]);
    assert_eq!(f.bytes(), whole);
    assert_eq!(f.follow(&[1, 2, 4, 5, 6]), [1, 2, 3, 4, 5, 6], "a tombstone outlasts its value");
    let read = f.log.reader().read(Offset(4), 1000, Isolation::Committed, true).unwrap();
    assert_eq!(read.aborted.len(), 1);
    assert_eq!(f.follow(&[2, 3, 5, 6]), [2, 3, 5, 6]);
    put(&mut f, "d", Some("1"));
    assert_eq!(f.follow(&[]), [2, 5, 6, 7], "the last value of each key always stays");
}

#[test]
fn what_a_truncation_would_remove_can_be_saved() {
    let mut f = copy_of_ten_days(LogConfig { segment_bytes: 120, ..LogConfig::default() });
    f.write(&marker(7, 0, false)).unwrap();
    assert_eq!(f.log.save_from(Offset(3)).unwrap(), None, "a marker is no loss");
    let (before, path) = (f.bytes(), f.log.save_from(Offset(1)).unwrap().unwrap());
    f.log.truncate_to(Offset(1)).unwrap();
    f.crash_and_reopen();
    assert!(path.ends_with("truncated/00000000000000000001.3.11.log"), "{path:?}");
    assert_eq!([f.bytes(), fs::read(path).unwrap()].concat(), before);
}
