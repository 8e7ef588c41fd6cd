//! Record batches of format 2 (Kafka 0.11 and later): borrowed views, a builder and validation.

mod builder;
mod compression;
mod control;
mod header;
mod record;
#[cfg(test)]
mod tests;
mod validate;

use std::ops::Deref;

pub use builder::BatchBuilder;
pub use compression::{Compression, DECOMPRESSION_CEILING};
pub use control::{Control, EndTxnMarker, end_txn_marker, mirror_pid_reset};
pub use header::{BatchHeader, HEADER_SIZE, TimestampType, add_to_sequence};
pub use record::{Headers, Record, RecordIter, Records};
pub use validate::{ProduceRules, RecordError, Rejected, Validated, validate_produced};

use crate::{Offset, ProducerEpoch, ProducerId};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("the data ends in the middle of a record batch")]
    Truncated,
    #[error("offset {offset} is in message format {magic}, from before Kafka 0.11")]
    OldFormat { magic: i8, offset: Offset },
    #[error("corrupt record batch: {0}")]
    Corrupt(String),
    #[error(
        "the batch at offset {offset} has checksum {stored:#010x}, \
         but its bytes give {computed:#010x}"
    )]
    Checksum { offset: Offset, stored: u32, computed: u32 },
    #[error("the batch's records take more than {ceiling} bytes once decompressed")]
    TooLarge { ceiling: usize },
}

impl BatchError {
    fn corrupt(what: impl Into<String>) -> Self {
        Self::Corrupt(what.into())
    }
}

/// One whole batch. Its header is well formed; its checksum and records are checked on request.
/// The header's fields come through [`BatchHeader`].
#[derive(Debug, Clone, Copy)]
pub struct Batch<'a> {
    header: BatchHeader<'a>,
    bytes: &'a [u8],
}

impl<'a> Batch<'a> {
    /// The batch at the front of `bytes`.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BatchError> {
        let header = BatchHeader::parse(bytes)?;
        Ok(Self { header, bytes: bytes.get(..header.size()).ok_or(BatchError::Truncated)? })
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The checksum covers neither the base offset nor the leader epoch.
    #[inline]
    pub fn verify_crc(&self) -> Result<(), BatchError> {
        let (stored, computed) = (self.crc(), header::checksum(self.bytes));
        if stored == computed {
            return Ok(());
        }
        Err(BatchError::Checksum { offset: self.base_offset(), stored, computed })
    }

    /// The same records, still compressed, as another producer would send them.
    pub fn produced_by(
        &self,
        id: ProducerId,
        epoch: ProducerEpoch,
        sequence: i32,
        is_transactional: bool,
    ) -> Vec<u8> {
        let mut bytes = self.bytes.to_vec();
        header::set_producer(&mut bytes, id, epoch, sequence, is_transactional);
        bytes
    }

    /// The records, decompressed into at most `ceiling` bytes. See [`DECOMPRESSION_CEILING`].
    pub fn records(&self, ceiling: usize) -> Result<Records<'a>, BatchError> {
        // An emptied batch has no body, whatever codec its header names.
        let codec = if self.record_count() == 0 { Compression::None } else { self.compression() };
        Ok(Records::new(self.header, codec.decompress(&self.bytes[HEADER_SIZE..], ceiling)?))
    }
}

impl<'a> Deref for Batch<'a> {
    type Target = BatchHeader<'a>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.header
    }
}

/// The batches in `bytes`, up to and including the first error.
pub fn batches(bytes: &[u8]) -> Batches<'_> {
    Batches { rest: bytes }
}

#[derive(Debug, Clone)]
pub struct Batches<'a> {
    rest: &'a [u8],
}

impl<'a> Iterator for Batches<'a> {
    type Item = Result<Batch<'a>, BatchError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        let batch = Batch::parse(self.rest);
        self.rest = batch.as_ref().map_or(&[], |batch| &self.rest[batch.size()..]);
        Some(batch)
    }
}
