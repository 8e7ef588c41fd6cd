//! Reads a stretch of one partition, as it is stored. It passes an offset only on proof.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{Hash, Hasher};
use std::time::Duration;

use bytes::{Buf, Bytes};
use ferry_client::{AbortedTransaction, Isolation};
use ferry_mirror::replay::is_aborted_by_replay;
use ferry_mirror::{convert_old_formats, has_old_format};
use ferry_wire::batch::{Batch, BatchBuilder, BatchError, DECOMPRESSION_CEILING, Record, Records};
use ferry_wire::{Offset, ProducerId, Timestamp, TopicPartition};
use tokio::time::{Instant, sleep};
use twox_hash::XxHash3_64;

use super::cluster::Cluster;
use crate::failure::{Failure, Result};
use crate::finding::Finding;

/// How many offsets are compared to see whether two logs are the same one.
pub const SAMPLE: i64 = 32;
const FETCH_BYTES: i32 = 1 << 20;
const PAUSE: Duration = Duration::from_millis(20);

/// Some records, with their offsets, as one uncompressed batch.
pub struct Chunk(Vec<u8>);

impl Chunk {
    pub fn records(&self) -> Records<'_> {
        let records = Batch::parse(&self.0).and_then(|batch| batch.records(usize::MAX));
        records.expect("a batch that was built here can be read")
    }
}

/// Enough of a record to know it again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecordDigest {
    pub offset: Offset,
    pub time: Timestamp,
    pub content: u64,
}

impl RecordDigest {
    pub fn of(record: &Record<'_>) -> Self {
        let mut hasher = XxHash3_64::new();
        (record.key, record.value).hash(&mut hasher);
        record.headers.for_each(|header| header.hash(&mut hasher));
        Self { offset: record.offset, time: record.timestamp, content: hasher.finish() }
    }
}

/// The records of a short stretch, committed or not, by offset.
pub async fn sample(
    cluster: &Cluster,
    partition: &TopicPartition,
    from: Offset,
    to: Offset,
) -> Result<BTreeMap<Offset, RecordDigest>> {
    let mut log = LogReader::new(cluster, partition, Isolation::ReadUncommitted, from, to);
    let mut digests = BTreeMap::new();
    while let Some(digest) = log.next_digest().await? {
        digests.insert(digest.offset, digest);
    }
    Ok(digests)
}

pub struct LogReader<'a> {
    cluster: &'a Cluster,
    partition: &'a TopicPartition,
    isolation: Isolation,
    /// Every earlier offset has been handed out, or holds no record.
    next: Offset,
    to: Offset,
    fetched: Bytes,
    /// These aborted transactions have not begun yet. The earliest is last.
    aborted: Vec<AbortedTransaction>,
    aborting: BTreeSet<ProducerId>,
    digests: VecDeque<RecordDigest>,
}

impl<'a> LogReader<'a> {
    /// The records from `from` up to, but without, `to`.
    pub fn new(
        cluster: &'a Cluster,
        partition: &'a TopicPartition,
        isolation: Isolation,
        from: Offset,
        to: Offset,
    ) -> Self {
        Self {
            cluster,
            partition,
            isolation,
            next: from,
            to,
            fetched: Bytes::new(),
            aborted: Vec::new(),
            aborting: BTreeSet::new(),
            digests: VecDeque::new(),
        }
    }

    pub fn extend_to(&mut self, to: Offset) {
        self.to = self.to.max(to);
    }

    pub fn end(&self) -> Offset {
        self.to
    }

    pub async fn next_digest(&mut self) -> Result<Option<RecordDigest>> {
        if self.digests.is_empty()
            && let Some(chunk) = self.chunk().await?
        {
            self.digests.extend(chunk.records().iter().flatten().map(|it| RecordDigest::of(&it)));
        }
        Ok(self.digests.pop_front())
    }

    /// Returns `None` once the stretch is read.
    pub async fn chunk(&mut self) -> Result<Option<Chunk>> {
        while self.next < self.to {
            if matches!(Batch::parse(&self.fetched), Err(BatchError::Truncated)) {
                self.fetch().await?;
            }
            let chunk = self.unpack().map_err(|error| self.failure(error))?;
            if chunk.is_some() {
                return Ok(chunk);
            }
        }
        Ok(None)
    }

    async fn fetch(&mut self) -> Result<()> {
        let cluster = self.cluster;
        let began = Instant::now();
        loop {
            let fetched =
                cluster.client.fetch(self.partition, self.next, FETCH_BYTES, self.isolation);
            let mut fetched = fetched.await.map_err(|error| {
                // Retention may have moved the log's start, which the next attempt asks for anew.
                let is_trimmed =
                    error.kind() == Some(kafka_protocol::ResponseError::OffsetOutOfRange);
                let failure = cluster.failure(error);
                Failure { is_passing: failure.is_passing || is_trimmed, ..failure }
            })?;
            // The client gives an empty reply only where the log has no record.
            let end = fetched.end(self.isolation);
            if fetched.records.is_empty() && self.next < end {
                self.next = end.min(self.to);
                self.fetched.clear();
                return Ok(());
            }
            if has_old_format(&fetched.records) {
                let converted = convert_old_formats(&fetched.records);
                fetched.records =
                    converted.map_err(|_| self.failure("an old message is corrupt"))?.0;
            }
            let mut batches = ferry_wire::batch::batches(&fetched.records);
            let is_progress = batches.any(|batch| match batch {
                Ok(batch) => batch.next_offset() > self.next,
                Err(error) => error != BatchError::Truncated,
            });
            if is_progress {
                fetched.aborted.sort_by_key(|it| std::cmp::Reverse(it.first_offset));
                self.fetched = fetched.records;
                self.aborted = fetched.aborted;
                self.aborting.clear();
                return Ok(());
            }
            if began.elapsed() > cluster.client.config().api_timeout {
                let what =
                    format!("it gives nothing from here, though its log reaches {}", self.to);
                return Err(self.failure(what).passing(true));
            }
            sleep(PAUSE).await;
        }
    }

    /// Takes whole batches from what was fetched, until there is about a fetch's worth of records.
    fn unpack(&mut self) -> std::result::Result<Option<Chunk>, BatchError> {
        let first = self.next;
        let mut chunk = BatchBuilder::new(Timestamp::NONE).base_offset(first);
        while self.next < self.to && chunk.size() < FETCH_BYTES as usize {
            let batch = match Batch::parse(&self.fetched) {
                Err(BatchError::Truncated) => break,
                parsed => parsed?,
            };
            batch.verify_crc()?;
            // A chunk's offsets must lie close together.
            if batch.last_offset() - first > i64::from(i32::MAX) && self.next < batch.base_offset()
            {
                self.next = batch.base_offset().min(self.to);
                break;
            }
            let has_begun = |it: &mut AbortedTransaction| it.first_offset <= batch.last_offset();
            while let Some(begun) = self.aborted.pop_if(has_begun) {
                self.aborting.insert(begun.producer_id);
            }
            if batch.is_control() {
                self.aborting.remove(&batch.producer_id());
            } else if !self.is_aborted(&batch) {
                for record in &batch.records(DECOMPRESSION_CEILING)? {
                    let record = record?;
                    if (self.next..self.to).contains(&record.offset) {
                        chunk.push_record(&record);
                    }
                }
            }
            // What reaches past the end is kept, since the end may move.
            self.next = self.next.max(batch.next_offset()).min(self.to);
            if batch.next_offset() <= self.to {
                self.fetched.advance(batch.size());
            }
        }
        Ok((!chunk.is_empty()).then(|| Chunk(chunk.finish())))
    }

    /// A replay's aborted records are known by their producer, at any level of isolation.
    fn is_aborted(&self, batch: &Batch<'_>) -> bool {
        let id = batch.producer_id();
        batch.is_transactional() && (self.aborting.contains(&id) || is_aborted_by_replay(id))
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Failure {
        let what = format!("cannot read the {}: {cause}", self.cluster.side);
        Failure::unfinished(Finding::at(self.partition, self.next, what).message)
    }
}
