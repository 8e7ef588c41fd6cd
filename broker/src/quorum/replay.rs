//! Turning the committed log into an image, and the image into snapshots.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, ensure};
use ferry_env::clock;
use ferry_metadata::{ClusterImage, Record};
use ferry_raft::{LogView, Position, QuorumId, Storage, VoterSet, snapshot};
use ferry_wire::batch::{Batch, DECOMPRESSION_CEILING, batches};
use ferry_wire::{Offset, Timestamp, TopicId};

use super::log::MetadataLog;
use crate::config::QuorumSettings;

/// How much to replay before the quorum's messages get their turn again.
const READ_BYTES: usize = 256 << 10;
const RETRY_SNAPSHOT_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Replayer {
    pub image: ClusterImage,
    /// The topics that were removed since the driver last took them.
    pub deleted_topics: HashMap<TopicId, Offset>,
    end: Position,
    last_append: Timestamp,
    bytes_since_snapshot: u64,
    last_snapshot: Instant,
    snapshotting: Snapshotting,
}

/// A snapshot goes from `Idle` to `Writing`, and back or to `Failed`. After a failure it is written
/// again.
enum Snapshotting {
    Idle,
    Writing,
    Failed,
}

/// The slow part of taking a snapshot.
pub(super) struct SnapshotJob {
    id: Position,
    image: ClusterImage,
    last_append: Timestamp,
    voters: Option<VoterSet>,
    quorum_id: Option<QuorumId>,
    path: PathBuf,
}

impl SnapshotJob {
    /// Returns the snapshot's id and size.
    pub fn run(self) -> io::Result<(Position, u64)> {
        let records = self.image.to_records();
        let file = snapshot::encode(
            self.id,
            self.last_append,
            self.voters.as_ref(),
            self.quorum_id,
            records.iter().map(Record::encode),
        );
        ferry_log::write_atomically(&self.path, &file)?;
        Ok((self.id, file.len() as u64))
    }
}

impl Replayer {
    pub fn new() -> Self {
        Self {
            image: ClusterImage::default(),
            deleted_topics: HashMap::new(),
            end: Position::default(),
            last_append: Timestamp::NONE,
            bytes_since_snapshot: 0,
            last_snapshot: clock::instant(),
            snapshotting: Snapshotting::Idle,
        }
    }

    /// Replays a snapshot or some batches, on the way to `limit`. It stops after a topic's removal,
    /// since the next batch may bring it back under the same id.
    pub fn advance(&mut self, disk: &MetadataLog, limit: Offset) -> anyhow::Result<()> {
        if let Some(id) = disk.latest_snapshot().filter(|id| id.offset > self.end.offset) {
            let path = disk.snapshot_path(id);
            let loaded = fs::read(&path).map_err(Into::into).and_then(|file| self.load(id, &file));
            return loaded.with_context(|| format!("cannot read the snapshot {}", path.display()));
        }
        let bytes = disk.read(self.end.offset, READ_BYTES)?;
        let (expected, mut removes_topic) = (self.end.offset, false);
        for batch in batches(&bytes) {
            let batch = batch?;
            if batch.base_offset() != self.end.offset
                || batch.next_offset() > limit
                || removes_topic
            {
                break;
            }
            replay(&batch, &mut self.image, |record| {
                if let Record::RemoveTopic(removal) = record {
                    self.deleted_topics.insert(removal.id, batch.base_offset());
                    removes_topic = true;
                }
            })?;
            self.image.skip_to(batch.next_offset());
            self.end = Position { epoch: batch.leader_epoch(), offset: batch.next_offset() };
            self.last_append = batch.max_timestamp();
            self.bytes_since_snapshot += batch.size() as u64;
        }
        ensure!(self.end.offset > expected, "offset {expected} is missing");
        Ok(())
    }

    fn load(&mut self, id: Position, file: &[u8]) -> anyhow::Result<()> {
        let mut image = ClusterImage::default();
        for batch in snapshot::decode(file).context(super::Damage)? {
            replay(&batch, &mut image, |_| {})?;
        }
        image.skip_to(id.offset);
        self.image = image;
        self.end = id;
        self.bytes_since_snapshot = 0;
        self.last_snapshot = clock::instant();
        Ok(())
    }

    pub fn due_snapshot(
        &mut self,
        disk: &MetadataLog,
        settings: &QuorumSettings,
    ) -> Option<SnapshotJob> {
        let (bytes, age) = (self.bytes_since_snapshot, clock::since(self.last_snapshot));
        let is_old = settings.snapshot_interval.is_some_and(|interval| age >= interval);
        let due = match self.snapshotting {
            Snapshotting::Idle => bytes >= settings.snapshot_bytes || (bytes > 0 && is_old),
            Snapshotting::Writing => false,
            Snapshotting::Failed => age >= RETRY_SNAPSHOT_AFTER,
        };
        due.then(|| {
            self.snapshotting = Snapshotting::Writing;
            self.bytes_since_snapshot = 0;
            self.last_snapshot = clock::instant();
            let (id, image, last_append) = (self.end, self.image.clone(), self.last_append);
            let voters = disk.voters().at(id.offset).cloned();
            let quorum_id = disk.voters().quorum_id();
            SnapshotJob { id, image, last_append, voters, quorum_id, path: disk.snapshot_path(id) }
        })
    }

    pub fn snapshot_ended(&mut self, written: bool) {
        self.snapshotting = if written { Snapshotting::Idle } else { Snapshotting::Failed };
    }
}

pub(super) fn replay(
    batch: &Batch<'_>,
    image: &mut ClusterImage,
    mut seen: impl FnMut(&Record),
) -> anyhow::Result<()> {
    if batch.is_control() {
        return Ok(());
    }
    for entry in &batch.records(DECOMPRESSION_CEILING)? {
        let entry = entry?;
        let place = || format!("at offset {}", entry.offset);
        let record = Record::decode(entry.value.unwrap_or_default()).with_context(place)?;
        image.replay(&record).with_context(place)?;
        seen(&record);
    }
    Ok(())
}
