//! Moving a log to another folder.

use std::collections::BTreeMap;
use std::path::Path;

use super::faults::{self, Fault};
use super::*;

fn files_in(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for name in layout::names(dir).unwrap() {
        let path = dir.join(&name);
        if path.is_dir() {
            let inner = files_in(&path).into_iter();
            files.extend(inner.map(|(file, bytes)| (Path::new(&name).join(file), bytes)));
        } else {
            files.insert(name.into(), fs::read(path).unwrap());
        }
    }
    files
}

#[test]
fn the_new_folder_has_the_same_files_whatever_changed_during_the_copy() {
    let mut fixture = Fixture::new(LogConfig { segment_bytes: 300, ..LogConfig::default() });
    fixture.fill(10);
    fixture.log.sync().unwrap();
    let (mut future, before) = (fixture.future().unwrap(), fixture.log.contents().unwrap());
    assert_eq!(future.copy(&before, 100).unwrap(), 100);
    assert!((1..=100).contains(&future.progress().size));
    future.copy(&before, u64::MAX).unwrap();
    future.copy_others(&before).unwrap();
    assert_eq!((future.lag(&before), future.progress().end), (0, Offset(10)));
    drop(before);

    // The last segment that stays gets other records, and is as long as it was.
    fixture.log.save_from(Offset(4)).unwrap().unwrap();
    fixture.log.truncate_to(Offset(4)).unwrap();
    for _ in 0..3 {
        fixture.produce(&filled(BatchBuilder::new(Timestamp(NOW.0 + 1)), 1)).unwrap();
    }
    fixture.commit_all();
    fixture.log.advance_log_start(Offset(3)).unwrap();
    fixture.log.enforce_retention(NOW).unwrap();

    let (expected, modified) = (fixture.bytes(), |path: PathBuf| path.metadata()?.modified());
    let written = modified(fixture.path(3, ".log")).unwrap();
    let left = fixture.log.move_to(&mut future).unwrap();
    assert_eq!(fixture.log.dir(), fixture.root.path().join("b/topic-0"));
    assert_eq!(files_in(fixture.log.dir()), files_in(&left));
    assert_eq!(modified(fixture.path(3, ".log")).unwrap(), written);
    fs::remove_dir_all(left).unwrap();
    assert_eq!(fixture.bytes(), expected);
}

#[test]
fn a_read_and_a_sync_that_began_before_the_move_end_well_after_it() {
    let mut fixture = Fixture::with_tiny_segments(LogConfig::default());
    fixture.fill(8);
    let read = fixture.log.reader().read(Offset(0), 1 << 20, Isolation::LogEnd, true).unwrap();
    let sync = fixture.log.full_sync();
    let left = fixture.log.move_to(&mut fixture.future().unwrap()).unwrap();
    fs::remove_dir_all(left).unwrap();

    assert_eq!(rows(&read.slice.unwrap().read().unwrap()).len(), 1);
    fixture.log.finish_sync(sync.run()).unwrap();
    fixture.fill(1);
    fixture.close_and_reopen();
    assert_eq!(fixture.record_offsets(), Vec::from_iter(0..9));
}

#[test]
fn a_crash_at_each_step_of_the_switch_leaves_one_whole_log() {
    let mut ends_in = Vec::new();
    for steps in 0.. {
        let mut fixture = Fixture::with_tiny_segments(LogConfig::default());
        fixture.fill(2);
        let mut future = fixture.future().unwrap();
        faults::arm(Fault::Crash, steps);
        let moved = fixture.log.move_to(&mut future);
        let has_crashed = faults::clear();
        fixture.crash_and_reopen();
        assert_eq!(fixture.record_offsets(), [0, 1]);
        let names = layout::names(&fixture.log_dirs()[0]).unwrap();
        assert!(names.iter().all(|name| name == "topic-0"), "{names:?}");
        ends_in.push(names.is_empty());
        if !has_crashed {
            moved.unwrap();
            break;
        }
    }
    assert!(ends_in.is_sorted() && ends_in.ends_with(&[false, true, true]), "{ends_in:?}");
}

#[test]
fn an_old_folder_stays_unused_while_the_new_one_cannot_be_read() {
    let mut fixture = Fixture::with_tiny_segments(LogConfig::default());
    fixture.fill(2);
    let left = fixture.log.move_to(&mut fixture.future().unwrap()).unwrap();
    let [old, _] = fixture.log_dirs();
    crate::settle_moves(&[&old]).unwrap();
    assert!(left.exists() && !old.join("topic-0").exists());
}
