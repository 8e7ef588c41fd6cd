//! One binary's worth of tests. They are inside the crate so that they can make its disk fail.

mod compaction;
mod copies;
mod damage;
pub mod faults;
mod files;
mod mirroring;
mod model;
mod moving;
mod producers;
mod recovery;
mod retention;
mod simulation;

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use ferry_wire::batch::{BatchBuilder, DECOMPRESSION_CEILING, batches};
use ferry_wire::{LeaderEpoch, Offset, ProducerEpoch, ProducerId, Timestamp, TopicId};
use tempfile::TempDir;

use crate::error::Result;
use crate::{
    Appended, FileCache, FutureLog, Isolation, Log, LogConfig, LogReader, Origin, PartitionState,
    Recovery, layout,
};

const NOW: Timestamp = Timestamp(1_700_000_000_000);
const EPOCH: LeaderEpoch = LeaderEpoch(1);

/// A log in a temporary folder.
struct Fixture {
    log: Log,
    cache: FileCache,
    /// It holds the two log folders `a` and `b`.
    root: TempDir,
}

impl Fixture {
    fn new(config: LogConfig) -> Self {
        let (root, cache) = (TempDir::new().unwrap(), FileCache::new(5));
        fs::create_dir(root.path().join("b")).unwrap();
        let dir = root.path().join("a/topic-0");
        let log = Log::open(dir, TopicId::NONE, config, &cache, Recovery::default(), NOW).unwrap();
        Self { log, cache, root }
    }

    /// Every append gets a segment of its own.
    fn with_tiny_segments(config: LogConfig) -> Self {
        Self::new(LogConfig { segment_bytes: 120, ..config })
    }

    fn open_with(&mut self, recovery: Recovery) -> Result<()> {
        let config = self.log.config().clone();
        let log_dirs = self.log_dirs();
        crate::settle_moves(&log_dirs.each_ref().map(PathBuf::as_path))?;
        let mut found = log_dirs.iter().map(|it| it.join("topic-0")).filter(|it| it.exists());
        let dir = found.next().unwrap_or(self.log.dir().into());
        assert_eq!(found.next(), None, "the partition has two logs");
        self.log = Log::open(dir, TopicId::NONE, config, &self.cache, recovery, NOW)?;
        Ok(())
    }

    fn log_dirs(&self) -> [PathBuf; 2] {
        ["a", "b"].map(|name| self.root.path().join(name))
    }

    /// In the log folder that does not hold the log.
    fn future(&self) -> Result<FutureLog> {
        let other = self.log_dirs().into_iter().find(|it| !self.log.dir().starts_with(it));
        Ok(FutureLog::create(&other.unwrap(), &ferry_wire::TopicPartition::new("topic", 0))?)
    }

    fn crash_and_reopen(&mut self) {
        let recovery =
            Recovery { recovery_point: self.log.recovery_point(), ..Recovery::default() };
        self.open_with(recovery).unwrap();
    }

    fn reopen_as_clean(&mut self) -> Result<()> {
        self.open_with(Recovery { clean_shutdown: true, ..Recovery::default() })
    }

    fn close_and_reopen(&mut self) {
        self.log.close().unwrap();
        self.reopen_as_clean().unwrap();
    }

    fn produce(&mut self, batch: &[u8]) -> Result<Appended> {
        self.log.append_as_leader(batch, EPOCH, Origin::Client, NOW)
    }

    fn write(&mut self, batch: &[u8]) -> Result<Appended> {
        self.log.append_as_leader(batch, EPOCH, Origin::Coordinator, NOW)
    }

    /// Appends batches of one record each.
    fn fill(&mut self, count: usize) {
        for _ in 0..count {
            self.produce(&filled(BatchBuilder::new(NOW), 1)).unwrap();
        }
    }

    fn commit_all(&mut self) {
        self.log.set_high_watermark(self.log.offsets().end);
    }

    /// Runs a whole pass, and returns whether one was due.
    fn compact(&mut self, key_map_bytes: usize, now: Timestamp) -> Result<bool> {
        self.log.sync()?;
        let Some(mut pass) = self.log.plan_compaction(key_map_bytes, now) else { return Ok(false) };
        while let Some(mut cleaned) = pass.run(&AtomicBool::new(false))? {
            assert!(self.log.install(&mut cleaned)?);
        }
        Ok(true)
    }

    fn bytes(&self) -> Vec<u8> {
        read_all(&self.log.reader())
    }

    fn record_offsets(&self) -> Vec<i64> {
        rows(&self.bytes()).iter().map(|row| row.offset.0).collect()
    }

    fn path(&self, offset: i64, suffix: &str) -> PathBuf {
        layout::path(self.log.dir(), Offset(offset), suffix)
    }

    /// The offsets in the names of the files of one kind.
    fn files(&self, suffix: &str) -> Vec<i64> {
        let files = layout::list(self.log.dir()).unwrap().into_iter();
        files.filter(|(_, name)| name.ends_with(suffix)).map(|(offset, _)| offset.0).collect()
    }

    fn edit(&self, offset: i64, suffix: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(self.path(offset, suffix)).unwrap();
        edit(&mut bytes);
        fs::write(self.path(offset, suffix), bytes).unwrap();
    }
}

fn filled(mut builder: BatchBuilder, records: usize) -> Vec<u8> {
    for _ in 0..records {
        builder.push(Some(b"key"), Some(b"value"));
    }
    builder.finish()
}

fn from_producer(id: i64, epoch: i16, sequence: i32) -> BatchBuilder {
    BatchBuilder::new(NOW).producer(ProducerId(id), ProducerEpoch(epoch), sequence)
}

fn marker(id: i64, epoch: i16, commit: bool) -> Vec<u8> {
    ferry_wire::batch::end_txn_marker(ProducerId(id), ProducerEpoch(epoch), commit, 0, NOW)
}

fn read_all(reader: &LogReader) -> Vec<u8> {
    let (mut offset, mut bytes) = (reader.offsets().start, Vec::new());
    while offset < reader.offsets().end {
        let read = reader.read(offset, 1 << 20, Isolation::LogEnd, true).unwrap();
        bytes.extend(read.slice.iter().flat_map(|slice| slice.read().unwrap()));
        assert!(read.next_offset > offset);
        offset = read.next_offset;
    }
    bytes
}

/// An owned record.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Row {
    offset: Offset,
    timestamp: Timestamp,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
}

fn rows(bytes: &[u8]) -> Vec<Row> {
    let mut rows = Vec::new();
    for batch in batches(bytes).map(Result::unwrap) {
        batch.verify_crc().unwrap();
        let records = batch.records(DECOMPRESSION_CEILING).unwrap();
        rows.extend(records.iter().map(Result::unwrap).map(|record| Row {
            offset: record.offset,
            timestamp: record.timestamp,
            key: record.key.map(<[u8]>::to_vec),
            value: record.value.map(<[u8]>::to_vec),
        }));
    }
    rows
}
