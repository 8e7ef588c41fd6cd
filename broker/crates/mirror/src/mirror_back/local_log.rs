//! A partition that this broker leads, as a replay reads it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{AbortedTransaction, ClientError, Fetched};
use ferry_env::blocking;
use ferry_log::{Isolation, LogError};
use ferry_replica::{Partition, ReplicaManager};
use ferry_wire::mirror::{GapBack, OffsetRange};
use ferry_wire::{ApiError, LeaderEpoch, Offset, TopicId, TopicPartition};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::protocol::calls::MirrorChange;
use crate::replay::{Destination, READ_BYTES, SETTLING_TIME};
use crate::source::SourceCluster;

/// The controller's word that this broker leads holds this long. A new leader waits for longer.
const LEASE: Duration = Duration::from_millis(SETTLING_TIME.as_millis() as u64 / 2);

pub(super) struct LocalLog {
    replicas: Arc<ReplicaManager>,
    source: Arc<SourceCluster>,
    pub name: TopicPartition,
    pub topic_id: TopicId,
    pub epoch: LeaderEpoch,
    confirmed_at: Mutex<Option<Instant>>,
}

impl LocalLog {
    pub fn new(
        replicas: Arc<ReplicaManager>,
        source: Arc<SourceCluster>,
        name: TopicPartition,
        topic_id: TopicId,
        epoch: LeaderEpoch,
    ) -> Self {
        Self { replicas, source, name, topic_id, epoch, confirmed_at: Mutex::default() }
    }

    /// Fails once another leadership has begun.
    pub fn partition(&self) -> Result<Arc<Partition>, ClientError> {
        let led =
            self.replicas.leader_by_id(self.topic_id, self.name.partition).and_then(|partition| {
                partition.leadership()?.check_epoch(Some(self.epoch)).map(|()| partition)
            });
        led.map_err(|error| self.refusal(&error))
    }

    fn refusal(&self, error: &ApiError) -> ClientError {
        ClientError::refused_with(&self.name, error.kind, &error.message)
    }
}

impl Destination for LocalLog {
    async fn read(&self, offset: Offset) -> Result<Fetched, ClientError> {
        let partition = self.partition()?;
        let fetched = blocking(move || read(&partition, offset)).await;
        fetched.map_err(|error| self.refusal(&error.into()))
    }

    async fn confirm(&self) -> Result<(), ClientError> {
        if self.confirmed_at.lock().is_none_or(|at| at.elapsed() > LEASE) {
            let asked = Instant::now();
            if !self.source.channel.controller.catch_up().await {
                let why = "the controller has not confirmed that this broker leads";
                return Err(ClientError::refused_with(
                    &self.name,
                    ResponseError::NotController,
                    why,
                ));
            }
            *self.confirmed_at.lock() = Some(asked);
        }
        self.partition().map(drop)
    }

    async fn note_gap(&self, Range { start, end }: Range<Offset>) -> Result<(), ClientError> {
        let log_start = self.partition()?.reader().offsets().start.clamp(start, end);
        for (start, end, is_trimmed) in [(start, log_start, true), (log_start, end, false)] {
            let gap = GapBack {
                topic: self.name.topic.to_string(),
                topic_id: self.topic_id,
                partition: self.name.partition,
                offsets: OffsetRange { start, end },
                is_trimmed,
            };
            let SourceCluster { channel, mirror, .. } = &*self.source;
            // A compacted log has countless gaps, and the first says all that matters.
            let is_known = |it: &GapBack| {
                (it.topic_id, it.partition, it.is_trimmed)
                    == (gap.topic_id, gap.partition, is_trimmed)
                    && (!is_trimmed || it.offsets.end >= end)
            };
            let image = channel.metadata.image();
            if start < end
                && !image.mirror(mirror).is_ok_and(|it| it.gaps_back.iter().any(is_known))
            {
                let noted = channel.change(mirror, MirrorChange::NoteGapBack(gap)).await;
                noted.map_err(|error| self.refusal(&error))?;
            }
        }
        Ok(())
    }
}

/// It blocks the thread.
fn read(partition: &Partition, offset: Offset) -> Result<Fetched, LogError> {
    let reader = partition.reader();
    let mut offsets = reader.offsets();
    let mut next = offset.max(offsets.start);
    let (mut records, mut aborted) = Default::default();
    while next < offsets.last_stable {
        let read = reader.read(next, READ_BYTES as usize, Isolation::Committed, true)?;
        offsets = read.offsets;
        if let Some(slice) = read.slice {
            records = slice.read()?;
            let each = read.aborted.iter().map(|it| AbortedTransaction {
                producer_id: it.producer_id,
                first_offset: it.first_offset,
            });
            aborted = each.collect();
            break;
        }
        // Only what the read has passed over is known to be empty.
        if read.next_offset <= next {
            offsets.last_stable = next;
        }
        next = read.next_offset.max(next);
    }
    let (log_start, last_stable, high_watermark) =
        (offsets.start, offsets.last_stable, offsets.high_watermark);
    Ok(Fetched { records, aborted, log_start, last_stable, high_watermark })
}
