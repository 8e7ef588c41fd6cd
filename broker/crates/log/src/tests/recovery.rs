use super::faults::Fault;
use super::*;
use crate::LogError;

#[test]
fn a_tail_torn_at_any_byte_costs_only_its_own_batch() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(2);
    let whole = f.bytes();
    for length in whole.len() / 2..whole.len() {
        fs::write(f.path(0, ".log"), &whole[..length]).unwrap();
        f.crash_and_reopen();
        f.fill(1);
        assert_eq!(fs::read(f.path(0, ".log")).unwrap(), whole);
    }
    assert_eq!(f.files(".damaged"), [0; 0]);
}

#[test]
fn a_clean_shutdown_is_not_believed_against_the_files() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(3);
    f.log.close().unwrap();
    f.edit(0, ".log", |bytes| bytes.truncate(bytes.len() - 1));
    f.reopen_as_clean().unwrap();
    assert_eq!(f.record_offsets(), [0, 1]);
}

#[test]
fn a_lost_tail_is_not_taken_for_a_gap() {
    let mut f = Fixture::with_tiny_segments(LogConfig::default());
    f.fill(4);
    f.edit(1, ".log", Vec::clear);
    f.crash_and_reopen();
    assert_eq!((f.record_offsets(), f.log.offsets().end), (vec![0], Offset(1)));
}

#[test]
fn damage_after_a_kill_costs_only_its_batch_and_the_file_is_kept() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(3);
    f.edit(0, ".log", |bytes| bytes[150] ^= 1);
    let damaged = fs::read(f.path(0, ".log")).unwrap();
    f.open_with(Recovery { kept_unsynced: true, ..Recovery::default() }).unwrap();
    assert_eq!(
        (f.log.reader().holes(), f.log.offsets().end),
        (vec![Offset(1)..Offset(2)], Offset(3))
    );
    assert_eq!(fs::read(f.path(0, ".log.0.damaged")).unwrap(), damaged);
}

#[test]
fn an_old_segment_that_is_damaged_or_moved_away_leaves_a_hole() {
    let mut f = Fixture::with_tiny_segments(LogConfig::default());
    f.fill(4);
    f.log.close().unwrap();
    f.edit(1, ".log", |bytes| bytes.truncate(70));
    fs::remove_file(f.path(2, ".log")).unwrap();
    f.reopen_as_clean().unwrap();
    assert_eq!(f.log.reader().holes(), [Offset(1)..Offset(2), Offset(2)..Offset(3)]);
}

#[test]
fn everything_is_rebuilt_from_the_log_files_alone() {
    let config = LogConfig { segment_bytes: 400, index_interval_bytes: 1, ..LogConfig::default() };
    let mut f = Fixture::new(config);
    for round in 0..10 {
        f.produce(&filled(from_producer(1, 0, round).transactional(), 1)).unwrap();
        f.write(&marker(1, 0, round % 2 == 0)).unwrap();
    }
    f.log.close().unwrap();
    let contents = |f: &Fixture| {
        let mut paths: Vec<_> =
            fs::read_dir(f.log.dir()).unwrap().map(|e| e.unwrap().path()).collect();
        paths.sort();
        // Of the snapshots, only the last is written again.
        paths.retain(|path| {
            path.extension() != Some("snapshot".as_ref()) || *path == f.path(20, ".snapshot")
        });
        paths.into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect::<Vec<_>>()
    };
    let original = contents(&f);
    for clean_shutdown in [true, false] {
        for entry in fs::read_dir(f.log.dir()).unwrap().map(|entry| entry.unwrap().path()) {
            if entry.extension() != Some("log".as_ref()) {
                fs::remove_file(entry).unwrap();
            }
        }
        f.open_with(Recovery { clean_shutdown, recovery_point: Offset(20), ..Recovery::default() })
            .unwrap();
        f.log.close().unwrap();
        assert_eq!(contents(&f), original);
    }
}

#[test]
fn aborts_that_a_stale_checkpoint_had_rebuilt_survive_the_next_crash() {
    let mut f = Fixture::new(LogConfig::default());
    f.produce(&filled(from_producer(1, 0, 0).transactional(), 1)).unwrap();
    f.write(&marker(1, 0, false)).unwrap();
    f.log.close().unwrap();
    f.open_with(Recovery::default()).unwrap();
    f.log.sync().unwrap();
    f.crash_and_reopen();
    f.commit_all();
    let read = f.log.reader().read(Offset(0), 1000, Isolation::Committed, true).unwrap();
    assert_eq!(read.aborted.len(), 1);
}

#[test]
fn a_gap_that_a_full_disk_refuses_may_be_retried() {
    for steps in 0.. {
        let mut f = Fixture::new(LogConfig::default());
        f.fill(1);
        faults::arm(Fault::Full, steps);
        let refused = f.log.skip_to(Offset(5)).is_err();
        faults::clear();
        if !refused {
            break;
        }
        assert_eq!((f.log.offsets().end, f.path(5, ".snapshot").exists()), (Offset(1), false));
        f.log.skip_to(Offset(5)).unwrap();
    }
}

#[test]
fn indexes_that_kafka_left_padded_with_zeros_are_rebuilt() {
    let config = LogConfig { segment_bytes: 400, index_interval_bytes: 1, ..LogConfig::default() };
    for (suffix, padding) in [(".index", 80), (".timeindex", 120), (".index", 3)] {
        let mut f = Fixture::new(config.clone());
        f.fill(8);
        f.log.close().unwrap();
        let sound = fs::read(f.path(0, suffix)).unwrap();
        f.edit(0, suffix, |bytes| bytes.resize(bytes.len() + padding, 0));
        f.reopen_as_clean().unwrap();
        assert_eq!(fs::read(f.path(0, suffix)).unwrap(), sound);
    }
}

#[test]
fn deleted_offsets_are_not_reused_when_a_power_cut_takes_the_records() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(2);
    f.open_with(Recovery { log_start: Offset(9), ..Recovery::default() }).unwrap();
    assert_eq!((f.log.offsets().start, f.log.offsets().end), (Offset(9), Offset(9)));
}

#[test]
fn a_write_to_a_full_disk_is_undone_and_may_be_retried() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(1);
    let batch = filled(from_producer(1, 0, 0), 9);
    faults::arm(Fault::Full, 0);
    assert!(matches!(f.produce(&batch), Err(LogError::Io(_))));
    faults::clear();
    assert_eq!(fs::read(f.path(0, ".log")).unwrap(), f.bytes());
    let stored = Appended { base_offset: Offset(1), last_offset: Offset(9), first_stored: None };
    assert_eq!(f.produce(&batch).unwrap(), stored);
}

#[test]
fn a_failed_sync_ends_writing_but_not_reading() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(1);
    faults::arm(Fault::Crash, 0);
    f.log.sync().unwrap_err();
    faults::clear();
    assert!(matches!(f.log.sync(), Err(LogError::Failed(_))));
    assert!(matches!(f.produce(&f.bytes()), Err(LogError::Failed(_))));
    assert_eq!((f.record_offsets(), f.log.recovery_point()), (vec![0], Offset(0)));
}

#[test]
fn a_failed_sync_is_not_hidden_by_one_that_finishes_first() {
    for overtake in [Log::sync, Log::close] {
        let mut f = Fixture::new(LogConfig::default());
        f.fill(1);
        faults::arm(Fault::Crash, 0);
        let _unreported = f.log.full_sync().run();
        faults::clear();
        let error = overtake(&mut f.log).unwrap_err().to_string();
        assert!(error.contains("an earlier sync of it failed"), "{error}");
        assert_eq!(f.log.recovery_point(), Offset(0));
    }
}

#[test]
fn a_crash_while_restarting_leaves_a_prefix_or_nothing() {
    for steps in 0.. {
        let mut f = Fixture::with_tiny_segments(LogConfig::default());
        f.fill(3);
        f.log.sync().unwrap();
        faults::arm(Fault::Crash, steps);
        let finished = f.log.restart_at(Offset(50)).is_ok();
        faults::clear();
        f.crash_and_reopen();
        let (records, offsets) = (f.record_offsets(), f.log.offsets());
        assert!([0, 1, 2].starts_with(&records));
        assert_eq!(offsets.end - offsets.start, records.len() as i64);
        if finished {
            return assert_eq!(offsets.start, Offset(50));
        }
    }
}
