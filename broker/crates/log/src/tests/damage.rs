//! Whatever happens to a log's files, it serves nothing wrong, skips nothing in silence, and is made
//! equal to a sound copy again.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;
use crate::{AbortedTransaction, LogError};

fn config() -> LogConfig {
    LogConfig { segment_bytes: 900, index_interval_bytes: 100, ..LogConfig::default() }
}

/// Several segments and epochs, with transactions that span them.
fn lived_in(seed: u64) -> Fixture {
    let (mut f, mut random) = (Fixture::new(config()), SmallRng::seed_from_u64(seed));
    let (mut sequences, mut open) = ([0; 3], [false; 3]);
    for round in 0..50 {
        let (id, records) = (random.random_range(0..3), random.random_range(1..4));
        let (batch, origin) = if open[id] && random.random_bool(0.4) {
            open[id] = false;
            (marker(id as i64, 0, random.random()), Origin::Coordinator)
        } else {
            let batch = filled(from_producer(id as i64, 0, sequences[id]).transactional(), records);
            sequences[id] += records as i32;
            open[id] = true;
            (batch, Origin::Client)
        };
        f.log.append_as_leader(&batch, LeaderEpoch(round / 17), origin, NOW).unwrap();
    }
    f.log.sync().unwrap();
    f.commit_all();
    f
}

/// A recovery after a crash takes the epochs from the batches, and cannot always tell a wrong one.
fn harm(f: &Fixture, spares_epochs: bool, random: &mut SmallRng) -> String {
    let mut files = layout::list(f.log.dir()).unwrap();
    files.retain(|(base, suffix)| f.path(base.0, suffix).metadata().unwrap().len() > 0);
    let logs = Vec::from_iter(files.iter().filter(|(_, suffix)| suffix == ".log").cloned());
    let (base, suffix) = if random.random() { &logs } else { &files }.choose(random).unwrap();
    let path = f.path(base.0, suffix);
    let mut bytes = fs::read(&path).unwrap();
    let place = random.random_range(0..bytes.len());
    match random.random_range(0..6) {
        0 => fs::remove_file(&path).unwrap(),
        1 => {
            let same_base = files.iter().filter(|(other, _)| other == base);
            same_base.for_each(|(_, suffix)| fs::remove_file(f.path(base.0, suffix)).unwrap());
        }
        2 => fs::write(&path, &bytes[..place]).unwrap(),
        _ => {
            let mut end = 0;
            let in_epoch = batches(&bytes).map_while(Result::ok).any(|batch| {
                end += batch.size();
                (12..16).contains(&(place + batch.size()).wrapping_sub(end))
            });
            bytes[if in_epoch && spares_epochs { place + 4 } else { place }] ^=
                1 << random.random_range(0..8);
            fs::write(&path, bytes).unwrap();
        }
    }
    format!("{} at {place}", path.display())
}

fn scrub_and_salvage(log: &mut Log) {
    let mut next = Some(Offset(0));
    while let Some(mut pass) = next.and_then(|from| log.plan_scrub(from)) {
        next = pass.next_segment();
        while pass.advance(300).is_ok_and(|bytes| bytes > 0) {}
    }
    for round in 0.. {
        let Some(mut salvage) = log.plan_salvage(NOW).unwrap() else { return };
        assert!(round < 20, "the salvage does not end");
        salvage.survey().unwrap();
        salvage.copy().unwrap();
        log.install_salvage(&mut salvage).unwrap();
    }
}

fn read_from(reader: &LogReader, offset: Offset, most: usize) -> Result<(Vec<u8>, Offset)> {
    let read = reader.read(offset, most, Isolation::LogEnd, true)?;
    Ok((
        read.slice.map(|slice| slice.read()).transpose()?.unwrap_or_default().into(),
        read.next_offset,
    ))
}

/// Fills the holes a few batches at a time, and fetches the rest as a follower would.
fn mend(log: &mut Log, donor: &LogReader) {
    log.trust_end().unwrap();
    while let Some(hole) = log.reader().holes().first() {
        let mut patch = log.plan_patch(hole, false).unwrap().unwrap();
        let (bytes, next) = read_from(donor, patch.wanted().start, 250).unwrap();
        patch.add(&bytes, next).unwrap();
        assert!(patch.finish().unwrap() && log.install_patch(&mut patch).unwrap());
        assert_ne!(log.reader().holes().first(), Some(hole));
    }
    while log.offsets().end < donor.offsets().end {
        log.append_as_follower(&read_from(donor, log.offsets().end, 1000).unwrap().0, NOW).unwrap();
    }
    log.set_high_watermark(log.offsets().end);
}

/// Each read gives what the sound copy gives, or an error.
fn assert_never_wrong(reader: &LogReader, sound: &LogReader, what: &str) {
    // Only the scrubber looks at a batch's epoch.
    let read_from = |reader, offset, most| {
        read_from(reader, offset, most).map(|(mut bytes, next)| {
            bytes.iter_mut().take(16).skip(12).for_each(|byte| *byte = 0);
            (bytes, next)
        })
    };
    for offset in (0..reader.offsets().end.0).map(Offset) {
        if let Ok((bytes, _)) = read_from(reader, offset, 0) {
            assert_eq!(
                bytes,
                read_from(sound, offset, 0).unwrap().0,
                "offset {offset} after {what}"
            );
        }
    }
}

fn aborts(reader: &LogReader) -> Vec<Vec<AbortedTransaction>> {
    let at = |offset| reader.read(Offset(offset), 0, Isolation::Committed, true).unwrap().aborted;
    (0..reader.offsets().end.0).map(at).collect()
}

fn assert_equal(f: &Fixture, sound: &Fixture, what: &str) {
    assert!(f.bytes() == sound.bytes(), "the batches differ after {what}");
    assert_eq!(aborts(&f.log.reader()), aborts(&sound.log.reader()), "after {what}");
    assert_eq!(f.log.producers(), sound.log.producers(), "after {what}");
    let epochs = |f: &Fixture| [0, 1, 2].map(|epoch| f.log.end_of_epoch(LeaderEpoch(epoch)));
    assert_eq!(epochs(f), epochs(sound), "after {what}");
    assert!(!f.log.reader().has_lost_records(), "after {what}");
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("FERRY_LOG_SEEDS").map_or(8, |count| count.parse().unwrap()) * 8
}

#[test]
fn any_harm_to_a_file_is_found_and_mended() {
    for seed in seeds() {
        let (mut f, sound) = (lived_in(seed), lived_in(seed));
        let (mut random, end) = (SmallRng::seed_from_u64(!seed), sound.log.offsets().end);
        let (clean_shutdown, is_running) = (seed % 3 == 0, seed % 3 == 1);
        if clean_shutdown {
            f.log.close().unwrap();
        }
        let what =
            format!("seed {seed}: {}", harm(&f, !clean_shutdown && !is_running, &mut random));
        let recovery = Recovery {
            clean_shutdown,
            kept_unsynced: true,
            recovery_point: Offset(random.random_range(0..=end.0)),
            high_watermark: end,
            ..Recovery::default()
        };
        if is_running {
            f.log.due_sync(NOW).unwrap().into_iter().for_each(|job| _ = job.run());
        } else {
            f.open_with(recovery).unwrap();
        }
        assert_never_wrong(&f.log.reader(), &sound.log.reader(), &what);
        scrub_and_salvage(&mut f.log);
        let reader = f.log.reader();
        assert_never_wrong(&reader, &sound.log.reader(), &what);
        let is_whole = reader.offsets().end == end
            && (0..end.0).all(|offset| read_from(&reader, Offset(offset), 0).is_ok());
        assert!(is_whole || reader.has_lost_records(), "a loss goes unreported after {what}");

        if random.random() {
            let holes = reader.holes();
            f.open_with(Recovery { clean_shutdown: false, ..recovery }).unwrap();
            assert_eq!(f.log.reader().holes(), holes, "after {what}");
        }
        mend(&mut f.log, &sound.log.reader());
        assert_equal(&f, &sound, &what);
        f.close_and_reopen();
        f.commit_all();
        assert_equal(&f, &sound, &what);
    }
}

#[test]
fn a_crash_at_any_step_of_a_repair_hides_no_loss() {
    let sound = lived_in(1);
    let second = sound.files(".log")[1];
    for steps in 0.. {
        let mut f = lived_in(1);
        f.edit(second, ".log", |bytes| bytes[300] ^= 1);
        f.log.plan_scrub(Offset(second)).unwrap().advance(1000).unwrap_err();
        faults::arm(faults::Fault::Crash, steps);
        let mut repair = || -> Result<()> {
            let mut salvage = f.log.plan_salvage(NOW)?.unwrap();
            salvage.survey()?;
            salvage.copy()?;
            f.log.install_salvage(&mut salvage)?;
            let mut patch = f.log.plan_patch(&f.log.reader().holes()[0], false)?.unwrap();
            let (bytes, next) = read_from(&sound.log.reader(), patch.wanted().start, 1000)?;
            patch.add(&bytes, next)?;
            patch.finish()?;
            f.log.install_patch(&mut patch).map(drop)
        };
        let _either = repair();
        let has_crashed = faults::clear();
        f.crash_and_reopen();
        let what = format!("{steps} steps");
        assert_never_wrong(&f.log.reader(), &sound.log.reader(), &what);
        scrub_and_salvage(&mut f.log);
        mend(&mut f.log, &sound.log.reader());
        assert_equal(&f, &sound, &what);
        if !has_crashed {
            return;
        }
    }
}

/// Offsets 0 to 8, three to a segment, with the batch at offset 4 damaged and set aside.
fn with_a_hole(config: LogConfig) -> Fixture {
    let mut f = Fixture::new(LogConfig { segment_bytes: 240, ..config });
    f.fill(9);
    f.commit_all();
    f.edit(3, ".log", |bytes| bytes[150] ^= 1);
    scrub_and_salvage(&mut f.log);
    assert_eq!(f.log.reader().holes(), [Offset(4)..Offset(5)]);
    f
}

#[test]
fn a_hole_is_an_error_until_it_is_given_up() {
    let mut f = with_a_hole(LogConfig::default());
    f.close_and_reopen();
    let reader = f.log.reader();
    let read = read_from(&reader, Offset(4), 1000);
    assert!(matches!(read, Err(LogError::Missing { start: Offset(4), end: Offset(5) })));
    assert_eq!(read_from(&reader, Offset(3), 1000).unwrap().1, Offset(4));
    assert_eq!(read_from(&reader, Offset(5), 1000).unwrap().1, Offset(6));
    // A follower that ends there holds what this log lacks, and must keep it.
    assert_eq!(reader.end_of_batches_before(Offset(5)).unwrap(), Offset(5));
    f.log.accept_loss().unwrap();
    f.close_and_reopen();
    assert_eq!(f.record_offsets(), [0, 1, 2, 3, 5, 6, 7, 8]);
}

#[test]
fn a_segment_from_a_backup_fills_its_hole() {
    let mut f = with_a_hole(LogConfig::default());
    f.log.close().unwrap();
    let mut backup = fs::read(f.path(3, ".log.0.damaged")).unwrap();
    backup[150] ^= 1;
    fs::write(f.path(3, ".log"), backup).unwrap();
    f.reopen_as_clean().unwrap();
    assert_eq!(f.record_offsets(), Vec::from_iter(0..9));
    assert!(!f.log.reader().has_lost_records());
}

#[test]
fn retention_keeps_a_hole_for_as_long_as_the_records_after_it() {
    let mut f = Fixture::with_tiny_segments(LogConfig::default());
    f.fill(3);
    f.log.close().unwrap();
    fs::remove_file(f.path(0, ".log")).unwrap();
    f.reopen_as_clean().unwrap();
    f.commit_all();
    assert_eq!(f.log.enforce_retention(NOW).unwrap().count(), 0);
    assert_eq!(f.log.reader().holes(), [Offset(0)..Offset(1)]);
    f.log.enforce_retention(NOW + f.log.config().retention_time.unwrap() * 2).unwrap();
    assert!(!f.log.reader().has_lost_records());
}

#[test]
fn a_lost_end_keeps_its_offsets_if_no_replica_has_it() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(5);
    f.edit(0, ".log", |bytes| bytes.truncate(76 * 2));
    let recovery =
        Recovery { kept_unsynced: true, high_watermark: Offset(4), ..Recovery::default() };
    f.open_with(recovery).unwrap();
    assert!(f.log.reader().is_end_in_doubt());
    f.commit_all();
    f.log.close_off_end().unwrap();
    assert_eq!(f.log.offsets().high_watermark, Offset(4));
    assert_eq!(
        (f.log.reader().holes(), f.log.offsets().end),
        (vec![Offset(2)..Offset(4)], Offset(4))
    );
    assert_eq!(f.log.reader().past_trailing_gap(Offset(2)), Offset(2));
}

#[test]
fn a_power_cut_makes_no_hole_but_keeps_what_it_cuts_below_the_high_watermark() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(5);
    f.edit(0, ".log", |bytes| bytes[76..152].fill(0));
    f.open_with(Recovery { high_watermark: Offset(4), ..Recovery::default() }).unwrap();
    assert!(f.log.reader().is_end_in_doubt());
    f.log.close_off_end().unwrap();
    assert_eq!((f.record_offsets(), f.log.offsets().end), (vec![0], Offset(1)));
    assert_eq!(fs::read(f.path(0, ".log.76.damaged")).unwrap().len(), 76 * 4);
}

#[test]
fn a_batch_inside_a_records_value_is_never_taken_for_one_of_the_log() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(1);
    let mut inner = filled(BatchBuilder::new(NOW), 1);
    inner[7] = 1;
    f.produce(&BatchBuilder::new(NOW).push(None, Some(&inner)).finish()).unwrap();
    f.fill(2);
    f.edit(0, ".log", |bytes| bytes[76 + 9] ^= 1);
    scrub_and_salvage(&mut f.log);
    assert_eq!(f.log.reader().holes(), [Offset(1)..Offset(2)]);
}

#[test]
fn a_wrong_leader_epoch_is_damage() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(6);
    f.edit(0, ".log", |bytes| bytes[76 * 2 + 15] ^= 4);
    scrub_and_salvage(&mut f.log);
    assert_eq!(f.log.reader().holes(), [Offset(2)..Offset(4)]);
}

#[test]
fn a_donor_that_has_compacted_further_brings_back_no_deleted_key() {
    let config = LogConfig {
        compact: true,
        segment_bytes: 120,
        min_cleanable_dirty_ratio: 0.0,
        delete_retention: std::time::Duration::ZERO,
        ..LogConfig::default()
    };
    let [mut f, mut donor] = [(); 2].map(|()| {
        let mut f = Fixture::new(config.clone());
        for (key, value) in
            [("gone", Some("x")), ("gone", None), ("a", Some("x")), ("b", Some("x"))]
        {
            let value = value.map(str::as_bytes);
            f.produce(&BatchBuilder::new(NOW).push(Some(key.as_bytes()), value).finish()).unwrap();
        }
        f.commit_all();
        f
    });
    assert!(donor.compact(1 << 16, NOW).unwrap());
    donor.fill(1);
    donor.commit_all();
    assert!(donor.compact(1 << 16, NOW + std::time::Duration::from_secs(1)).unwrap());
    assert_eq!(donor.record_offsets(), [2, 3, 4]);

    f.edit(1, ".log", |bytes| bytes[65] ^= 1);
    scrub_and_salvage(&mut f.log);
    assert!(!f.compact(1 << 16, NOW).unwrap(), "a log with a hole is not compacted");
    for wide in [false, true] {
        let mut patch = f.log.plan_patch(&(Offset(1)..Offset(2)), wide).unwrap().unwrap();
        while !patch.wanted().is_empty() {
            let (bytes, next) = read_from(&donor.log.reader(), patch.wanted().start, 1000).unwrap();
            patch.add(&bytes, next).unwrap();
        }
        assert_eq!((patch.is_too_narrow(), patch.finish().unwrap()), (!wide, wide));
        assert!(!wide || f.log.install_patch(&mut patch).unwrap());
    }
    assert_eq!(f.record_offsets(), [2, 3]);
}

#[test]
fn a_flip_in_the_offset_or_the_epoch_of_the_last_batch_is_found() {
    for (byte, clean_shutdown) in [(7, false), (5, true), (15, true)] {
        let mut f = Fixture::new(LogConfig::default());
        f.fill(3);
        if clean_shutdown {
            f.log.close().unwrap();
        }
        f.edit(0, ".log", |bytes| bytes[76 * 2 + byte] ^= 4);
        let high_watermark = Offset(3);
        f.open_with(Recovery {
            clean_shutdown,
            kept_unsynced: true,
            high_watermark,
            ..Recovery::default()
        })
        .unwrap();
        scrub_and_salvage(&mut f.log);
        f.log.close_off_end().unwrap();
        assert_eq!(f.log.reader().holes(), [Offset(2)..Offset(3)], "byte {byte}");
    }
}

#[test]
fn a_wrong_digit_in_the_epochs_has_them_read_from_the_batches() {
    let (mut f, sound) = (lived_in(1), lived_in(1));
    f.log.close().unwrap();
    let path = f.log.dir().join("leader-epoch-checkpoint");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("\n2 ", "\n3 ")).unwrap();
    f.reopen_as_clean().unwrap();
    f.commit_all();
    assert_equal(&f, &sound, "a wrong epoch");
}

#[test]
fn a_segment_that_is_cut_between_batches_is_missed_before_any_checkpoint() {
    for (batches, kept) in [(1, 0), (1000, 0), (1000, 500), (1000, 850)] {
        let mut f = Fixture::new(LogConfig::default());
        f.fill(batches);
        f.edit(0, ".log", |bytes| bytes.truncate(76 * kept));
        f.open_with(Recovery { kept_unsynced: true, ..Recovery::default() }).unwrap();
        assert!(f.log.reader().is_end_in_doubt(), "{kept} of {batches}");
    }
}

#[test]
fn a_hole_that_may_hide_a_marker_is_known_and_no_committed_read_nears_it() {
    assert_eq!(with_a_hole(LogConfig::default()).log.hole_in_a_transaction().unwrap(), None);
    let mut f = Fixture::new(LogConfig::default());
    for (sequence, commit) in [(0, false), (1, true)] {
        f.produce(&filled(from_producer(1, 0, sequence).transactional(), 1)).unwrap();
        f.write(&marker(1, 0, commit)).unwrap();
    }
    f.edit(0, ".log", |bytes| bytes[140] ^= 1);
    f.open_with(Recovery { kept_unsynced: true, ..Recovery::default() }).unwrap();
    f.commit_all();
    assert_eq!(f.log.hole_in_a_transaction().unwrap(), Some(Offset(1)..Offset(2)));
    let read = f.log.reader().read(Offset(0), 1000, Isolation::Committed, true);
    assert!(matches!(read, Err(LogError::Missing { .. })));
}

#[test]
fn a_check_ahead_vouches_only_for_its_own_bytes_until_a_truncation() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(4);
    f.log.due_sync(NOW).unwrap();
    let (reader, size) = (f.log.reader(), f.bytes().len() / 4);
    let ahead = reader.read(Offset(1), 2 * size, Isolation::LogEnd, true).unwrap();
    let checked = ahead.slice.unwrap().checked();
    let passes = |offset, batches| {
        reader
            .read_trusting(Some(&checked), Offset(offset), batches * size, Isolation::LogEnd, true)
            .is_ok()
    };
    let flip_all = |f: &Fixture| {
        f.edit(0, ".log", |bytes| bytes.chunks_mut(size).for_each(|batch| batch[size - 2] ^= 1))
    };
    flip_all(&f);
    assert!(passes(1, 2) && passes(2, 1));
    assert!(!passes(0, 1) && !passes(1, 3) && !passes(3, 1));

    flip_all(&f);
    f.log.truncate_to(Offset(3)).unwrap();
    flip_all(&f);
    assert!(!passes(1, 1));
}
