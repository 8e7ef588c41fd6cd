//! Reads the promoted log, with the outcome of each batch.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;
use ferry_client::{ClientError, Cluster, Fetched, Isolation, OffsetSpec};
use ferry_wire::batch::{Batch, BatchError, batches};
use ferry_wire::{Offset, TopicPartition};
use kafka_protocol::ResponseError;

use super::ReplayError;

pub(crate) const READ_BYTES: i32 = 2 << 20;

/// The log that is replayed.
pub trait Destination: Sync {
    /// Reads as a `read_committed` consumer does, from `offset` or else from the log's start. No
    /// records means that there are none up to the last stable offset.
    fn read(&self, offset: Offset) -> impl Future<Output = Result<Fetched, ClientError>> + Send;

    /// Fails if someone else may have taken the replay over. A broker cannot tell that a marker is
    /// a repeat, so this is asked before each.
    fn confirm(&self) -> impl Future<Output = Result<(), ClientError>> + Send {
        async { Ok(()) }
    }

    /// Is told of empty offsets before they are filled, since nothing shows afterwards that the
    /// source has missed what they held.
    fn note_gap(&self, _: Range<Offset>) -> impl Future<Output = Result<(), ClientError>> + Send {
        async { Ok(()) }
    }
}

/// A partition that is read through a client.
pub struct RemoteLog<'a>(pub &'a Cluster, pub &'a TopicPartition);

impl Destination for RemoteLog<'_> {
    async fn read(&self, offset: Offset) -> Result<Fetched, ClientError> {
        let Self(cluster, partition) = *self;
        let fetch = |offset| cluster.fetch(partition, offset, READ_BYTES, Isolation::ReadCommitted);
        match fetch(offset).await {
            Err(error) if error.kind() == Some(ResponseError::OffsetOutOfRange) => {
                let names = std::slice::from_ref(partition);
                let start =
                    cluster.list_offsets(names, OffsetSpec::Earliest).await.all()?[partition];
                if start > offset {
                    return fetch(start).await;
                }
                let (records, aborted) = Default::default();
                Ok(Fetched {
                    records,
                    aborted,
                    log_start: start,
                    last_stable: start,
                    high_watermark: start,
                })
            }
            fetched => fetched,
        }
    }
}

/// A batch that has records, or a marker.
#[derive(Clone)]
pub struct StoredBatch {
    pub(super) bytes: Bytes,
    pub is_aborted: bool,
}

impl StoredBatch {
    pub fn batch(&self) -> Batch<'_> {
        Batch::parse(&self.bytes).expect("it was parsed when it was read")
    }
}

/// All that the log has from some offset up to `end`. The first batch may begin earlier.
pub struct Stretch {
    pub batches: Vec<StoredBatch>,
    /// It is the offset that was asked for if the log has nothing stable from there on.
    pub end: Offset,
}

impl Stretch {
    pub async fn read(log: &impl Destination, from: Offset) -> Result<Self, ReplayError> {
        let fetched = log.read(from).await.map_err(ReplayError::Destination)?;
        Self::of(fetched, from).map_err(|error| ReplayError::Destination(unreadable(from, &error)))
    }

    pub(super) fn of(mut fetched: Fetched, from: Offset) -> Result<Self, BatchError> {
        let end = if fetched.records.is_empty() { from.max(fetched.last_stable) } else { from };
        let (mut stretch, mut aborting) = (Self { batches: Vec::new(), end }, BTreeSet::new());
        fetched.aborted.sort_by_key(|it| Reverse(it.first_offset));
        for batch in batches(&fetched.records) {
            let batch = match batch {
                Err(BatchError::Truncated) => break,
                batch => batch?,
            };
            batch.verify_crc()?;
            while let Some(begun) =
                fetched.aborted.pop_if(|it| it.first_offset <= batch.last_offset())
            {
                aborting.insert(begun.producer_id);
            }
            if batch.is_control() {
                aborting.remove(&batch.producer_id());
            }
            let counts = if batch.is_control() {
                batch.marker().is_some()
            } else {
                batch.record_count() > 0
            };
            if counts && batch.next_offset() > from {
                let is_aborted =
                    batch.is_transactional() && aborting.contains(&batch.producer_id());
                stretch.batches.push(StoredBatch {
                    bytes: fetched.records.slice_ref(batch.bytes()),
                    is_aborted,
                });
            }
            stretch.end = stretch.end.max(batch.next_offset());
        }
        Ok(stretch)
    }
}

pub(super) fn unreadable(offset: Offset, error: &BatchError) -> ClientError {
    let subject = format!("offset {offset}");
    ClientError::refused_with(subject, ResponseError::InvalidRecord, &error.to_string())
}
