//! Reading a partition's source beside its copy: for compaction, which must know what the source
//! still has, and for a repair.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferry_client::Isolation;
use ferry_mirror::{convert_old_formats, has_old_format};
use ferry_wire::batch::{BatchError, DECOMPRESSION_CEILING, batches};
use ferry_wire::mirror::DesiredState;
use ferry_wire::{ApiError, Offset, TopicPartition};
use kafka_protocol::ResponseError;

use super::pacing::Throttle;
use super::source::Source;
use crate::node::Node;
use crate::replicas::Partition;

const FETCH_BYTES: i32 = 1 << 20;

/// Every call blocks.
pub(crate) struct SourceLog<'a> {
    node: &'a Arc<Node>,
    source: Arc<Source>,
    partition: &'a Partition,
    /// The offsets of the records in the last reply, which ends at `known_to`. `None` once the
    /// source has failed to answer.
    offsets: Option<Vec<Offset>>,
    known_to: Offset,
}

impl<'a> SourceLog<'a> {
    /// `None` if the partition is not being copied, or its source does not answer.
    pub fn reach(node: &'a Arc<Node>, partition: &'a Partition) -> Option<Self> {
        let source = super::source(node, &copying_mirror(node, partition.name())?).ok()?;
        let (asker, asked) = (node.clone(), source.clone());
        block_on(node, async move { asked.survey(&asker, Some(&[])).await.ok() })?;
        Some(Self { node, source, partition, offsets: Some(Vec::new()), known_to: Offset(0) })
    }

    /// False only if the source has answered with batches past the offset, and no record at it.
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
        let (node, source) = (self.node.clone(), self.source.clone());
        let name = self.partition.name().clone();
        copying_mirror(&node, &name)?;
        let mut bytes = block_on(self.node, async move {
            let throttle = Throttle::read(&node, 1).filter(|it| it.applies_to(&name));
            tokio::time::sleep(throttle.as_ref().map_or(Duration::ZERO, |it| it.delay)).await;
            let fetch =
                source.cluster.fetch(&name, offset, FETCH_BYTES, Isolation::ReadUncommitted);
            let records = fetch.await.ok()?.records;
            if throttle.is_some() {
                node.mirrors().limits.spend(records.len());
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

/// The source's batches from `offset` on, and the offset before which it has no others. Only for the
/// partition's leader, and only while the source shows that its log continues the copy.
pub(crate) async fn read_source(
    node: &Arc<Node>,
    name: &TopicPartition,
    offset: Offset,
) -> Result<(Bytes, Offset), ApiError> {
    let failed = |cause: &str| ApiError::new(ResponseError::ReplicaNotAvailable, cause);
    let mirror =
        copying_mirror(node, name).filter(|_| node.mirrors().supervisor.is_confirmed(name));
    let source = super::source(node, &mirror.ok_or_else(|| failed("It is not being copied."))?)?;
    let fetched = source.cluster.fetch(name, offset, FETCH_BYTES, Isolation::ReadUncommitted).await;
    let fetched = fetched.map_err(|error| failed(&error.to_string()))?;
    if fetched.records.is_empty() {
        return Ok((fetched.records, fetched.high_watermark));
    }
    if !has_old_format(&fetched.records) {
        return Ok((fetched.records, offset));
    }
    let converted = crate::node::blocking(move || convert_old_formats(&fetched.records)).await;
    Ok((converted.map_err(|_| failed("Its messages cannot be converted."))?.0, offset))
}

/// A paused or stopping topic asks nothing of its source.
fn copying_mirror(node: &Node, name: &TopicPartition) -> Option<String> {
    let image = node.metadata.image();
    let tie = image.topic(&name.topic)?.mirror.as_ref()?;
    (tie.desired == DesiredState::Mirroring).then(|| tie.mirror.clone())
}

/// Gives `None` as soon as the node stops.
fn block_on<T: Send + 'static>(
    node: &Node,
    work: impl Future<Output = Option<T>> + Send + 'static,
) -> Option<T> {
    let (sender, outcome) = std::sync::mpsc::channel();
    node.spawn(async move { _ = sender.send(work.await) });
    outcome.recv().ok()?
}
