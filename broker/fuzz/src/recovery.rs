//! Opening a folder in which one file holds anything at all. An input is a byte for the file, a
//! byte of options, and that file's content.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;

use ferry_log::{FileCache, Isolation, Log, LogConfig, LogError, Origin, Recovery};
use ferry_wire::batch::{BatchBuilder, batches};
use ferry_wire::{LeaderEpoch, Offset, TopicId};

use super::batches::{NOW, repair_checksums};

const CLEAN_SHUTDOWN: u8 = 1;
const ALL_SYNCED: u8 = 2;
const REPAIR_CHECKSUMS: u8 = 4;
const KEPT_UNSYNCED: u8 = 0x80;

/// The files of a small log that was closed properly.
static SOUND: LazyLock<BTreeMap<OsString, Vec<u8>>> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    let mut log = open(dir.path(), Recovery::default()).unwrap();
    let samples = super::batches::seeds();
    for (epoch, sample) in (0..).zip([0, 6, 2, 5, 7, 0, 6, 3]) {
        log.append_as_leader(&samples[sample], LeaderEpoch(epoch / 3), Origin::Coordinator, NOW)
            .unwrap();
    }
    log.close().unwrap();
    let files = fs::read_dir(&dir).unwrap().map(Result::unwrap);
    files.map(|file| (file.file_name(), fs::read(file.path()).unwrap())).collect()
});

fn open(dir: &Path, recovery: Recovery) -> Result<Log, LogError> {
    let config = LogConfig {
        segment_bytes: 500,
        index_interval_bytes: 1,
        compact: true,
        decompression_ceiling: 1 << 20,
        ..LogConfig::default()
    };
    Log::open(dir, TopicId::NONE, config, &FileCache::new(16), recovery, NOW)
}

pub fn run(data: &[u8]) {
    let [file, options, content @ ..] = data else { return };
    let dir = tempfile::tempdir().unwrap();
    SOUND.iter().for_each(|(name, bytes)| fs::write(dir.path().join(name), bytes).unwrap());
    let path = dir.path().join(SOUND.keys().nth(usize::from(*file) % SOUND.len()).unwrap());
    let mut content = content.to_vec();
    if options & REPAIR_CHECKSUMS != 0 {
        repair_checksums(&mut content);
        if path.extension() == Some("snapshot".as_ref()) && content.len() >= 6 {
            let crc = crc32c::crc32c(&content[6..]);
            content[2..6].copy_from_slice(&crc.to_be_bytes());
        }
    }
    fs::write(path, content).unwrap();

    let recovery = Recovery {
        kept_unsynced: options & KEPT_UNSYNCED != 0,
        high_watermark: Offset(0),
        clean_shutdown: options & CLEAN_SHUTDOWN != 0,
        recovery_point: Offset(if options & ALL_SYNCED != 0 { i64::MAX } else { 0 }),
        log_start: Offset(0),
    };
    let Ok(mut log) = open(dir.path(), recovery) else { return };
    log.set_high_watermark(log.offsets().end);
    let served = read_all(&log);
    if options & (CLEAN_SHUTDOWN | ALL_SYNCED) == 0 {
        // Every segment was scanned, so all that is left is sound, and a second start agrees.
        let served = served.unwrap();
        batches(&served).for_each(|batch| batch.unwrap().verify_crc().unwrap());
        drop(log);
        log = open(dir.path(), recovery).unwrap();
        assert!(read_all(&log).unwrap() == served);
    }
    // Damage that recovery did not look for may give errors here, but no panic and no hang.
    let _ = exercise(&mut log, Offset(i64::from(options >> 3)));
}

fn read_all(log: &Log) -> Result<Vec<u8>, LogError> {
    let (mut offset, mut bytes) = (log.offsets().start, Vec::new());
    loop {
        let read = match log.reader().read(offset, 200, Isolation::LogEnd, true) {
            Err(LogError::Missing { end, .. }) => {
                offset = end;
                continue;
            }
            read => read?,
        };
        let Some(slice) = read.slice else { return Ok(bytes) };
        assert!(read.next_offset > offset);
        bytes.extend(slice.read()?);
        offset = read.next_offset;
    }
}

fn exercise(log: &mut Log, offset: Offset) -> Result<(), LogError> {
    log.set_high_watermark(log.offsets().end);
    let reader = log.reader();
    let _ = reader.read(offset, 1000, Isolation::Committed, false);
    let _ = reader.offset_for_timestamp(NOW, Isolation::LogEnd);
    let _ = reader.max_timestamp(Isolation::Committed);
    let batch = BatchBuilder::new(NOW).push(Some(b"a"), None).finish();
    log.append_as_leader(&batch, LeaderEpoch(9), Origin::Client, NOW)?;
    log.sync()?;
    if let Some(mut pass) = log.plan_compaction(1000, NOW) {
        while let Some(mut cleaned) = pass.run(&AtomicBool::new(false))? {
            log.install(&mut cleaned)?;
        }
    }
    log.truncate_to(offset)?;
    log.enforce_retention(NOW)?;
    log.close()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let options = [0, KEPT_UNSYNCED, REPAIR_CHECKSUMS, REPAIR_CHECKSUMS | CLEAN_SHUTDOWN | 5 << 3];
    let seeds = |(file, bytes): (u8, &Vec<u8>)| {
        options.map(|options| [&[file, options], &bytes[..]].concat())
    };
    (0..).zip(SOUND.values()).flat_map(seeds).collect()
}
