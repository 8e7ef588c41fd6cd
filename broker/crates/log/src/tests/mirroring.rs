use super::*;
use crate::{EpochEnd, LogError};

fn source_batch(base: i64, epoch: i32, records: usize) -> Vec<u8> {
    filled(
        BatchBuilder::new(NOW).base_offset(Offset(base)).leader_epoch(LeaderEpoch(epoch)),
        records,
    )
}

#[test]
fn a_first_batch_that_begins_before_the_start_is_kept_whole() {
    let mut f = Fixture::new(LogConfig::default());
    f.log.restart_at(Offset(105)).unwrap();
    let copied = [source_batch(100, 2, 10), source_batch(110, 2, 1)].concat();
    f.log.append_as_mirror(&copied, NOW).unwrap();
    for restart in [|_: &mut Fixture| (), Fixture::crash_and_reopen, Fixture::close_and_reopen] {
        restart(&mut f);
        let reader = f.log.reader();
        assert_eq!((reader.offsets().start, reader.offsets().end), (Offset(105), Offset(111)));
        assert_eq!(f.bytes(), copied);
        let below = reader.read(Offset(104), 1000, Isolation::LogEnd, true);
        assert!(matches!(below, Err(LogError::OffsetOutOfRange { .. })));
        let first = reader.offset_for_timestamp(Timestamp(0), Isolation::LogEnd).unwrap().unwrap();
        assert_eq!((first.offset, first.leader_epoch), (Offset(105), LeaderEpoch(2)));
    }
}

#[test]
fn a_refused_batch_stores_none_of_a_short_fetch() {
    let mut f = Fixture::new(LogConfig::default());
    f.log.append_as_mirror(&source_batch(0, 0, 5), NOW).unwrap();
    let mut damaged = source_batch(6, 0, 1);
    damaged[70] ^= 1;
    for bad in
        [damaged, source_batch(5, 0, 3), source_batch(i64::MAX, 0, 1), source_batch(-9, 0, 1)]
    {
        f.log.append_as_mirror(&[source_batch(5, 0, 1), bad].concat(), NOW).unwrap_err();
        assert_eq!(f.bytes(), source_batch(0, 0, 5));
    }
}

#[test]
fn a_long_fetch_is_stored_whole_or_up_to_some_batch_before_the_one_that_is_refused() {
    let mut f = Fixture::new(LogConfig::default());
    let batches = Vec::from_iter((0..3000).map(|number| source_batch(number * 20, 0, 20)));
    let mut damaged = batches.concat();
    *damaged.last_mut().unwrap() ^= 1;
    f.log.append_as_mirror(&damaged, NOW).unwrap_err();
    let stored = (f.log.offsets().end.0 / 20) as usize;
    assert!((1..3000).contains(&stored) && f.bytes() == batches[..stored].concat());
    f.log.append_as_mirror(&batches[stored..].concat(), NOW).unwrap();
    assert!(f.bytes() == batches.concat());
}

#[test]
fn a_fragment_at_the_end_is_dropped_and_size_is_no_limit() {
    let mut f = Fixture::with_tiny_segments(LogConfig::default());
    let large = source_batch(0, 0, 100);
    f.log.append_as_mirror(&large[..200], NOW).unwrap();
    assert!(f.bytes().is_empty());
    f.log.append_as_mirror(&[&large, &source_batch(100, 0, 1)[..65]].concat(), NOW).unwrap();
    assert_eq!(f.bytes(), large);
    assert!(matches!(f.produce(&large), Err(LogError::LargerThanSegment { .. })));
}

#[test]
fn a_gap_at_the_tail_survives_a_crash_and_leaves_no_pile_of_segments() {
    let mut f = Fixture::new(LogConfig::default());
    f.log.append_as_mirror(&source_batch(3, 0, 1), NOW).unwrap();
    (10..15).for_each(|offset| f.log.skip_to(Offset(offset)).unwrap());
    f.open_with(Recovery::default()).unwrap();
    assert_eq!((f.log.offsets().start, f.log.offsets().end), (Offset(0), Offset(14)));
    assert_eq!(f.files(".log"), [0, 14]);
}

#[test]
fn epochs_end_where_kafka_says_they_do() {
    let mut f = Fixture::new(LogConfig::default());
    let copied = [source_batch(0, -1, 5), source_batch(5, 2, 5), source_batch(20, 5, 5)].concat();
    f.log.append_as_mirror(&copied, NOW).unwrap();
    f.log.begin_epoch(LeaderEpoch(7));
    f.log.begin_epoch(LeaderEpoch(8));
    let answers = [-1, 1, 2, 4, 5, 7, 8, 9].map(|asked| {
        let end = f.log.end_of_epoch(LeaderEpoch(asked));
        end.map(|EpochEnd { epoch, end_offset }| (epoch.0, end_offset.0))
    });
    let known = [(1, 5), (2, 20), (2, 20), (5, 25), (5, 25), (8, 25)].map(Some);
    assert_eq!(answers[..], [&[None], &known[..], &[None]].concat());
}

#[test]
fn with_its_folder_synced_ahead_a_log_syncs_in_one_step() {
    let mut f = Fixture::new(LogConfig::default());
    f.log.append_as_mirror(&source_batch(0, 2, 1), NOW).unwrap();
    let synced = f.log.folder_sync().unwrap().run();
    f.log.finish_sync(synced).unwrap();
    assert!(f.log.folder_sync().is_none());
    assert_eq!(f.log.recovery_point(), Offset(0));

    faults::arm(faults::Fault::Crash, 1);
    f.log.sync().unwrap();
    assert!(!faults::clear());
    assert_eq!(f.log.recovery_point(), Offset(1));
}
