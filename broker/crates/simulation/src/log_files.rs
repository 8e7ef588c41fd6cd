//! Reads a replica's segments, with none of the log's own code.

use std::fs;
use std::path::PathBuf;

use bytes::Bytes;
use ferry_wire::batch::{Batch, DECOMPRESSION_CEILING, batches};
use ferry_wire::{LeaderEpoch, Offset};

use crate::machine::disk;
use crate::machine::process::Host;

/// Tells a batch from every other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId {
    pub base: Offset,
    pub next: Offset,
    pub epoch: LeaderEpoch,
    crc: u32,
}

#[derive(Clone)]
pub struct StoredBatch {
    pub id: BatchId,
    pub bytes: Bytes,
}

impl StoredBatch {
    pub fn new(bytes: Bytes) -> Self {
        let batch = Batch::parse(&bytes).unwrap();
        let (base, next) = (batch.base_offset(), batch.next_offset());
        Self { id: BatchId { base, next, epoch: batch.leader_epoch(), crc: batch.crc() }, bytes }
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch::parse(&self.bytes).unwrap()
    }

    /// Each record's offset and value. A marker has none.
    pub fn values(&self) -> Vec<(Offset, String)> {
        if self.batch().is_control() {
            return Vec::new();
        }
        let records = self.batch().records(DECOMPRESSION_CEILING).unwrap();
        let records = records.iter().map(Result::unwrap);
        records.map(|it| (it.offset, String::from_utf8_lossy(it.value.unwrap()).into())).collect()
    }
}

/// The batches up to the first that is damaged or cut short.
pub fn sound_batches(bytes: &Bytes) -> Vec<StoredBatch> {
    let sound = batches(bytes).map_while(|batch| batch.ok().filter(|it| it.verify_crc().is_ok()));
    sound.map(|batch| StoredBatch::new(bytes.slice_ref(batch.bytes()))).collect()
}

/// The files of a partition's folder that have this extension, in the order of their names.
pub fn files(host: Host, partition: &str, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(disk::folder(host).join(partition)).into_iter().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|it| it == extension));
    paths.sort();
    paths
}

/// Of a damaged segment it gives only what lies before the damage.
pub fn read(host: Host, partition: &str) -> Vec<StoredBatch> {
    let segments = files(host, partition, "log").into_iter();
    segments.flat_map(|path| sound_batches(&fs::read(path).unwrap().into())).collect()
}
