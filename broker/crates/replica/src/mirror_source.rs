//! What a mirrored partition's repair and compaction ask of the cluster that it is copied from.

use bytes::Bytes;
use ferry_wire::{ApiError, Offset, TopicPartition};
use futures::future::BoxFuture;

use crate::partition::Partition;

/// Answers false only if the source has proven to have no record at the offset. It blocks.
pub type SourceHoldings<'a> = Box<dyn FnMut(Offset) -> bool + 'a>;

pub trait MirrorSource: Send + Sync {
    /// Returns the source's batches from `offset` on, and the offset before which it has no others.
    /// It works only for the partition's leader, while the source shows that it continues the copy.
    fn read<'a>(
        &'a self,
        name: &'a TopicPartition,
        offset: Offset,
    ) -> BoxFuture<'a, Result<(Bytes, Offset), ApiError>>;

    /// Returns `None` if the partition is not being copied, or its source does not answer. It
    /// blocks the thread.
    fn holdings<'a>(&'a self, partition: &'a Partition) -> Option<SourceHoldings<'a>>;
}
