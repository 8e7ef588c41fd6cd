//! The bytes of each file, and the handling of files.

use ferry_wire::{TopicPartition, parse_uuid};

use super::*;
use crate::checkpoint::OffsetCheckpoint;
use crate::{LogError, read_topic_id};

#[test]
fn the_files_have_kafkas_layouts() {
    let mut f = Fixture::new(LogConfig { index_interval_bytes: 0, ..LogConfig::default() });
    f.log.restart_at(Offset(100)).unwrap();
    f.produce(&filled(from_producer(7, 2, 30).transactional(), 1)).unwrap();
    f.write(&marker(7, 2, false)).unwrap();
    f.log.close().unwrap();
    let read = |offset, suffix| fs::read(f.path(offset, suffix)).unwrap();
    let (int, long) = (i32::to_be_bytes, i64::to_be_bytes);
    assert!(f.path(100, ".log").ends_with("00000000000000000100.log"));
    assert_eq!(read(100, ".index"), [int(1), int(76)].concat());
    assert_eq!(read(100, ".timeindex"), [&long(NOW.0)[..], &int(0)].concat());
    assert_eq!(
        read(100, ".txnindex"),
        [&[0, 0], &[7, 100, 101, 102].map(long).concat()[..]].concat()
    );
    let entries = [
        &int(1)[..],
        &long(7),
        &[0, 2],
        &int(30),
        &long(100),
        &int(0),
        &long(NOW.0),
        &int(0),
        &long(-1),
    ];
    let crc = crc32c::crc32c(&entries.concat()).to_be_bytes();
    assert_eq!(read(102, ".snapshot"), [&[0, 1], &crc[..], &entries.concat()].concat());
    let text = |name| fs::read_to_string(f.log.dir().join(name)).unwrap();
    assert_eq!(text("leader-epoch-checkpoint"), "0\n1\n1 100\n");
    assert_eq!(text("partition.metadata"), "version: 0\ntopic_id: AAAAAAAAAAAAAAAAAAAAAA");
}

#[test]
fn a_topic_id_that_a_power_cut_tore_counts_as_absent() {
    let (dir, whole) = (TempDir::new().unwrap(), "version: 0\ntopic_id: AAAAAAAAAAAAAAAAAAAAAQ");
    let read = |text: &str| {
        fs::write(dir.path().join("partition.metadata"), text).unwrap();
        read_topic_id(dir.path()).unwrap()
    };
    for length in 0..whole.len() {
        assert_eq!(read(&whole[..length]), None);
        assert_eq!(read(&format!("{:\0<1$}", &whole[..length], whole.len())), None);
    }
    assert!(read(whole).is_some());
}

#[test]
fn offset_checkpoints_round_trip_and_name_their_faults() {
    let (dir, kind) = (TempDir::new().unwrap(), OffsetCheckpoint::LogStart);
    let (path, id) =
        (dir.path().join("log-start-offset-checkpoint"), TopicPartition::new("a-b", 3));
    assert!(kind.read(dir.path()).unwrap().is_empty());
    kind.write(dir.path(), [(&id, Offset(42))]).unwrap();
    assert_eq!(
        fs::read_to_string(&path).unwrap(),
        format!("0\n2\na-b 3 42\n#crc32c 0 {}\n", crc32c::crc32c(b"a-b 3 42"))
    );
    assert_eq!(kind.read(dir.path()).unwrap(), [(id.clone(), Offset(42))].into());
    fs::write(&path, fs::read_to_string(&path).unwrap().replacen("3 42", "3 43", 1)).unwrap();
    assert!(matches!(kind.read(dir.path()), Err(LogError::BadFile { .. })));
    fs::write(&path, "\u{feff}0\r\n 1\r\na-b  3 42 \r\n\r\n").unwrap();
    assert_eq!(kind.read(dir.path()).unwrap(), [(id, Offset(42))].into());
    for bad in ["1\n0\n", "0\n2\na 0 1\n", "0\n1\na 0\n", "0\n"] {
        fs::write(&path, bad).unwrap();
        assert!(matches!(kind.read(dir.path()), Err(LogError::BadFile { .. })), "{bad:?}");
    }
}

#[test]
fn a_folder_serves_one_topic_id_until_it_is_deleted() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(1);
    let (dir, reader) = (f.log.dir().to_owned(), f.log.reader());
    let other = TopicId(parse_uuid("AAAAAAAAAAAAAAAAAAAAAg").unwrap());
    let stale = Recovery {
        clean_shutdown: true,
        recovery_point: Offset(9),
        log_start: Offset(9),
        ..Recovery::default()
    };
    let open = || Log::open(&dir, other, LogConfig::default(), &f.cache, stale, NOW);
    assert!(matches!(open(), Err(LogError::WrongTopic { .. })));
    f.log.delete().unwrap();
    assert_eq!(fs::read_dir(dir.parent().unwrap()).unwrap().count(), 0);
    assert_eq!(open().unwrap().offsets().end, Offset(0));
    assert_eq!(read_topic_id(&dir).unwrap(), Some(other));
    assert!(matches!(reader.read(Offset(0), 1, Isolation::LogEnd, true), Err(LogError::Closed)));
}

#[test]
fn long_indexes_find_every_offset_time_and_abort() {
    let mut f = Fixture::new(LogConfig { index_interval_bytes: 0, ..LogConfig::default() });
    for round in 0..700 {
        let batch = BatchBuilder::new(Timestamp(NOW.0 + round));
        f.write(&filled(batch.producer(ProducerId(1), ProducerEpoch(0), 0).transactional(), 1))
            .unwrap();
        f.write(&marker(1, 0, false)).unwrap();
    }
    f.commit_all();
    let reader = f.log.reader();
    for round in 0..700 {
        let found = reader.offset_for_timestamp(Timestamp(NOW.0 + round), Isolation::Committed);
        let offset = found.unwrap().unwrap().offset;
        let read = reader.read(offset, 0, Isolation::Committed, true).unwrap();
        assert_eq!((offset.0, read.slice.unwrap().position), (round * 2, round as u64 * (76 + 78)));
        assert_eq!(read.aborted.iter().map(|a| a.first_offset).collect::<Vec<_>>(), [offset]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn many_partitions_and_their_slices_keep_few_files_open() {
    let (root, cache) = (TempDir::new().unwrap(), FileCache::new(8));
    let partitions: Vec<_> = (0..200)
        .map(|partition| {
            let (dir, config) = (root.path().join(format!("t-{partition}")), LogConfig::default());
            let mut log =
                Log::open(dir, TopicId::NONE, config, &cache, Recovery::default(), NOW).unwrap();
            log.append_as_leader(&filled(BatchBuilder::new(NOW), 1), EPOCH, Origin::Client, NOW)
                .unwrap();
            (
                log.reader().read(Offset(0), 999, Isolation::LogEnd, true).unwrap().slice.unwrap(),
                log,
            )
        })
        .collect();
    assert!(partitions.iter().all(|(slice, _)| rows(&slice.read().unwrap()).len() == 1));
    let open =
        fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    assert_eq!(
        open.filter(|path| path.starts_with(root.path().canonicalize().unwrap())).count(),
        8
    );
}
