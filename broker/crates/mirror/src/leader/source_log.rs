//! Reading a partition's source beside its copy: for compaction, which must know what the source
//! still has, and for a repair.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferry_client::Isolation;
use ferry_cluster::MetadataCache;
use ferry_env::{Lifetime, blocking};
use ferry_replica::{MirrorSource, Partition, SourceHoldings};
use ferry_wire::batch::{BatchError, DECOMPRESSION_CEILING, batches};
use ferry_wire::mirror::DesiredState;
use ferry_wire::{ApiError, Offset, TopicPartition};
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;

use super::manager::MirrorMetadataManager;
use crate::source::SourceCluster;
use crate::source::old_format::{convert_old_formats, has_old_format};

const FETCH_BYTES: i32 = 1 << 20;

impl MirrorSource for MirrorMetadataManager {
    fn read<'a>(
        &'a self,
        name: &'a TopicPartition,
        offset: Offset,
    ) -> BoxFuture<'a, Result<(Bytes, Offset), ApiError>> {
        Box::pin(async move {
            let failed = |cause: &str| ApiError::new(ResponseError::ReplicaNotAvailable, cause);
            let mirror =
                copying_mirror(&self.replicas.metadata, name).filter(|_| self.is_confirmed(name));
            let source =
                self.sources.get(&mirror.ok_or_else(|| failed("It is not being copied."))?)?;
            let fetched =
                source.cluster.fetch(name, offset, FETCH_BYTES, Isolation::ReadUncommitted).await;
            let fetched = fetched.map_err(|error| failed(&error.to_string()))?;
            if fetched.records.is_empty() {
                return Ok((fetched.records, fetched.high_watermark));
            }
            if !has_old_format(&fetched.records) {
                return Ok((fetched.records, offset));
            }
            let converted = blocking(move || convert_old_formats(&fetched.records)).await;
            Ok((converted.map_err(|_| failed("Its messages cannot be converted."))?.0, offset))
        })
    }

    fn holdings<'a>(&'a self, partition: &'a Partition) -> Option<SourceHoldings<'a>> {
        let source =
            self.sources.get(&copying_mirror(&self.replicas.metadata, partition.name())?).ok()?;
        let (lifetime, asked) = (&*self.lifetime, source.clone());
        block_on(lifetime, async move { asked.survey(Some(&[])).await.ok() })?;
        let mut log = SourceLog {
            lifetime,
            source,
            partition,
            offsets: Some(Vec::new()),
            known_to: Offset(0),
        };
        Some(Box::new(move |offset| log.may_hold(offset)))
    }
}

/// A partition's log on the source. Every call blocks.
struct SourceLog<'a> {
    lifetime: &'a Lifetime,
    source: Arc<SourceCluster>,
    partition: &'a Partition,
    /// The offsets of the records in the last reply, which ends at `known_to`. It is `None` once
    /// the source has failed to answer.
    offsets: Option<Vec<Offset>>,
    known_to: Offset,
}

impl SourceLog<'_> {
    /// Returns false only if the source has answered with batches past the offset, and no record at
    /// it.
    pub fn may_hold(&mut self, offset: Offset) -> bool {
        if offset < self.partition.reader().offsets().start {
            return false;
        }
        if offset >= self.known_to && self.offsets.is_some() {
            self.offsets = self.read_from(offset).filter(|_| offset < self.known_to);
        }
        self.offsets.as_ref().is_none_or(|offsets| offsets.binary_search(&offset).is_ok())
    }

    fn read_from(&mut self, offset: Offset) -> Option<Vec<Offset>> {
        let source = self.source.clone();
        let name = self.partition.name().clone();
        copying_mirror(&source.channel.metadata, &name)?;
        let mut bytes = block_on(self.lifetime, async move {
            let throttle = source.throttle(1).filter(|it| it.applies_to(&name));
            tokio::time::sleep(throttle.as_ref().map_or(Duration::ZERO, |it| it.delay)).await;
            let fetch =
                source.cluster.fetch(&name, offset, FETCH_BYTES, Isolation::ReadUncommitted);
            let records = fetch.await.ok()?.records;
            if throttle.is_some() {
                source.limits.spend(records.len());
            }
            Some(records)
        })?;
        if has_old_format(&bytes) {
            bytes = convert_old_formats(&bytes).ok()?.0;
        }
        let mut offsets = Vec::new();
        for batch in batches(&bytes).take_while(|it| !matches!(it, Err(BatchError::Truncated))) {
            let batch = batch.ok().filter(|batch| batch.verify_crc().is_ok())?;
            for record in &batch.records(DECOMPRESSION_CEILING).ok()? {
                offsets.push(record.ok()?.offset);
            }
            self.known_to = batch.next_offset();
        }
        Some(offsets).filter(|offsets| offsets.is_sorted())
    }
}

/// A paused or stopping topic asks nothing of its source.
fn copying_mirror(metadata: &MetadataCache, name: &TopicPartition) -> Option<String> {
    let image = metadata.image();
    let topic_mirror = image.topic(&name.topic)?.mirror.as_ref()?;
    (topic_mirror.desired == DesiredState::Mirroring).then(|| topic_mirror.mirror.clone())
}

/// Runs a future from a blocking thread. Returns `None` as soon as the node stops.
fn block_on<T: Send + 'static>(
    lifetime: &Lifetime,
    work: impl Future<Output = Option<T>> + Send + 'static,
) -> Option<T> {
    let (sender, outcome) = std::sync::mpsc::channel();
    lifetime.spawn(async move { _ = sender.send(work.await) });
    outcome.recv().ok()?
}
