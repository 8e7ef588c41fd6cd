//! Rolling, syncing and retention.

use std::time::Duration;

use super::faults::Fault;
use super::*;
use crate::LogError;

const MINUTE: Duration = Duration::from_secs(60);

fn at_minute(minute: u32) -> Vec<u8> {
    filled(BatchBuilder::new(NOW + MINUTE * minute), 1)
}

#[test]
fn segments_roll_by_size_by_time_and_by_index_size() {
    let bases = |config: LogConfig| {
        let mut f = Fixture::new(config);
        (0..7).for_each(|minute| assert!(f.produce(&at_minute(minute)).is_ok()));
        f.files(".log")
    };
    let usual = LogConfig::default;
    assert_eq!(bases(usual()), [0]);
    assert_eq!(bases(LogConfig { segment_bytes: 3 * 76, ..usual() }), [0, 3, 6]);
    assert_eq!(bases(LogConfig { segment_time: MINUTE * 3, ..usual() }), [0, 4]);
    assert_eq!(
        bases(LogConfig { compact: true, max_compaction_lag: MINUTE * 4, ..usual() }),
        [0, 5]
    );
    let small_index = LogConfig { index_interval_bytes: 0, segment_index_bytes: 24, ..usual() };
    assert_eq!(bases(small_index), [0, 3, 6]);
}

#[test]
fn the_flush_settings_move_the_recovery_point() {
    let mut f = Fixture::new(LogConfig {
        flush_messages: 3,
        flush_interval: MINUTE,
        ..LogConfig::default()
    });
    f.fill(4);
    assert_eq!(f.log.recovery_point(), Offset(3));
    assert!(f.log.due_sync(NOW + MINUTE / 2).unwrap().is_none());
    let job = f.log.due_sync(NOW + MINUTE).unwrap().unwrap();
    f.fill(1);
    f.log.finish_sync(job.run()).unwrap();
    assert_eq!(f.log.recovery_point(), Offset(4));
}

#[test]
fn a_sync_that_a_truncation_overtook_counts_for_nothing() {
    let mut f = Fixture::with_tiny_segments(LogConfig::default());
    f.fill(4);
    let synced = f.log.due_sync(NOW).unwrap().unwrap().run();
    f.log.truncate_to(Offset(1)).unwrap();
    f.fill(3);
    f.log.finish_sync(synced).unwrap();
    assert_eq!((f.log.recovery_point(), f.files(".snapshot")), (Offset(0), vec![]));
}

#[test]
fn old_segments_go_but_never_uncommitted_ones() {
    let config = LogConfig { retention_time: Some(MINUTE * 10), ..LogConfig::default() };
    let mut f = Fixture::with_tiny_segments(config);
    (0..4).for_each(|minute| assert!(f.produce(&at_minute(minute)).is_ok()));
    f.log.set_high_watermark(Offset(3));
    assert_eq!(f.log.enforce_retention(NOW + MINUTE * 12).unwrap().count(), 2);
    assert_eq!(f.log.enforce_retention(NOW + MINUTE * 99).unwrap().count(), 1);
    f.commit_all();
    assert_eq!(f.log.enforce_retention(NOW + MINUTE * 99).unwrap().count(), 1);
    assert_eq!(f.log.enforce_retention(NOW + MINUTE * 99).unwrap().count(), 0);
    f.crash_and_reopen();
    assert_eq!((f.log.offsets().start, f.log.offsets().end), (Offset(4), Offset(4)));
    assert_eq!(f.files(".log"), [4]);
}

#[test]
fn retention_by_size_keeps_at_least_the_limit_and_works_on_a_full_disk() {
    let mut f = Fixture::with_tiny_segments(LogConfig {
        retention_bytes: Some(160),
        ..LogConfig::default()
    });
    f.fill(6);
    f.commit_all();
    faults::arm(Fault::Full, 0);
    f.log.enforce_retention(NOW).unwrap();
    faults::clear();
    assert_eq!((f.files(".log"), f.log.reader().size()), (vec![3, 4, 5], 3 * 76));
}

#[test]
fn a_compacted_log_loses_only_what_is_before_its_start() {
    let config = LogConfig { delete: false, retention_bytes: Some(0), ..LogConfig::default() };
    let mut f = Fixture::with_tiny_segments(config);
    f.fill(4);
    f.log.set_high_watermark(Offset(3));
    assert!(matches!(f.log.advance_log_start(Offset(4)), Err(LogError::OffsetOutOfRange { .. })));
    f.log.advance_log_start(Offset(2)).unwrap();
    f.log.enforce_retention(NOW + MINUTE * 1_000_000).unwrap();
    assert_eq!(f.files(".log"), [2, 3]);
}

#[test]
fn a_slice_outlives_retention_but_not_truncation() {
    let mut f = Fixture::with_tiny_segments(LogConfig {
        retention_bytes: Some(100),
        ..LogConfig::default()
    });
    f.fill(3);
    f.log.set_high_watermark(Offset(1));
    let slice =
        |offset| f.log.reader().read(Offset(offset), 0, Isolation::LogEnd, true).unwrap().slice;
    let (oldest, newest) = (slice(0).unwrap(), slice(2).unwrap());
    f.log.enforce_retention(NOW).unwrap();
    f.log.truncate_to(Offset(2)).unwrap();
    f.fill(1);
    assert_eq!(rows(&oldest.read().unwrap())[0].offset, Offset(0));
    assert!(newest.read().is_err() && newest.open().is_err());
    drop(oldest);
    assert_eq!((f.files(".log"), f.files(".deleted")), (vec![1, 2], vec![]));
}
