//! One log's records, as an audit reads them.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use ferry_client::Isolation::{ReadCommitted, ReadUncommitted};
use ferry_client::{AbortedTransaction, OffsetSpec};
use ferry_env::blocking;
use ferry_log::{Isolation, LogError};
use ferry_wire::Offset;
use ferry_wire::batch::{Batch, BatchError, batches};

use super::Auditor;
use super::keys::AuditedRecord;
use crate::protocol::failure::{Halt, corrupt, failed_here};
use crate::source::unavailable;

const READ_BYTES: i32 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AuditedLog {
    /// Reads the copy as far as every transaction has ended.
    Committed,
    /// Reads the copy with its open transactions.
    All,
    /// Reads the source as far as every transaction has ended.
    SourceCommitted,
    /// Reads the source with its open transactions.
    Source,
}

pub(crate) struct AuditReader<'a> {
    auditor: &'a Auditor<'a>,
    side: AuditedLog,
    unread: Range<Offset>,
    ready: VecDeque<AuditedRecord>,
    /// What lies before it was deleted rather than compacted.
    pub log_start: Offset,
    /// The source's high watermark in its last reply.
    pub log_end: Offset,
}

/// Some batches, which begin at or before the offset that was asked for.
#[derive(Default)]
struct Chunk {
    records: Bytes,
    /// The aborted transactions whose markers do not lie before the first batch. It is `None` where
    /// they are not known.
    aborted: Option<Vec<AbortedTransaction>>,
}

impl<'a> AuditReader<'a> {
    pub fn new(auditor: &'a Auditor<'a>, side: AuditedLog, range: Range<Offset>) -> Self {
        let (log_start, log_end) = (range.start, Offset(0));
        Self { auditor, side, unread: range, ready: VecDeque::new(), log_start, log_end }
    }

    /// The offset of the next record.
    pub async fn peek(&mut self) -> Result<Option<Offset>, Halt> {
        while self.ready.is_empty() && !self.unread.is_empty() {
            let chunk = match self.side {
                AuditedLog::SourceCommitted => self.read_source(ReadCommitted).await?,
                AuditedLog::Source => self.read_source(ReadUncommitted).await?,
                AuditedLog::Committed => self.read_copy(Isolation::Committed).await?,
                AuditedLog::All => self.read_copy(Isolation::HighWatermark).await?,
            };
            if !chunk.records.is_empty() {
                let wanted = self.unread.clone();
                (self.ready, self.unread.start) = blocking(move || chunk.entries(wanted)).await?;
            }
        }
        Ok(self.ready.front().map(|entry| entry.offset))
    }

    pub fn take_at(&mut self, offset: Offset) -> Option<AuditedRecord> {
        self.ready.front().filter(|entry| entry.offset == offset)?;
        self.ready.pop_front()
    }

    fn start_at(&mut self, log_start: Offset) {
        self.log_start = log_start;
        self.unread.start = self.unread.start.max(log_start);
    }

    async fn read_copy(&mut self, isolation: Isolation) -> Result<Chunk, Halt> {
        let (reader, from) = (self.auditor.copy.leader.reader().clone(), self.unread.start);
        let read = blocking(move || {
            let read = reader.read(from, READ_BYTES as usize, isolation, true)?;
            let records = read.slice.map(|slice| slice.read()).transpose()?.unwrap_or_default();
            let aborted = read.aborted.iter().map(|it| AbortedTransaction {
                producer_id: it.producer_id,
                first_offset: it.first_offset,
            });
            Ok::<_, LogError>(Chunk { records, aborted: Some(aborted.collect()) })
        });
        match read.await {
            Ok(chunk) => {
                if chunk.records.is_empty() {
                    self.unread.start = self.unread.end;
                }
                Ok(chunk)
            }
            Err(LogError::OffsetOutOfRange { start, .. }) if start > from => {
                self.start_at(start);
                Ok(Chunk::default())
            }
            Err(error) => Err(failed_here(&error.into())),
        }
    }

    async fn read_source(&mut self, isolation: ferry_client::Isolation) -> Result<Chunk, Halt> {
        let Auditor { source, copy } = *self.auditor;
        let throttle = || source.throttle(1).filter(|it| it.applies_to(&copy.name));
        while let Some(throttle) = throttle().filter(|it| !it.delay.is_zero()) {
            tokio::time::sleep(throttle.delay).await;
        }
        let size = throttle().map_or(READ_BYTES, |it| it.portion_of_one().min(READ_BYTES));
        let from = self.unread.start;
        let Some(fetched) = source.read(&copy.name, from, size, isolation).await? else {
            let names = std::slice::from_ref(&copy.name);
            let starts = source.cluster.list_offsets(names, OffsetSpec::Earliest).await.all();
            let start = starts.map_err(|error| Halt::Failed(unavailable(&error)))?[&copy.name];
            if start <= from {
                return Err(corrupt(from, "it refuses an offset that was copied from it"));
            }
            self.start_at(start);
            return Ok(Chunk::default());
        };
        if throttle().is_some() {
            source.limits.spend(fetched.records.len());
        }
        self.log_end = fetched.high_watermark;
        if fetched.records.is_empty() {
            // A synchronous copy is ahead of the source's readers until it has been confirmed.
            if fetched.high_watermark < self.unread.end && source.config.is_sync {
                tokio::time::sleep(source.config.fetch.backoff).await;
                return Ok(Chunk::default());
            }
            if fetched.high_watermark < self.unread.end {
                return Err(corrupt(from, "it ends before records that were copied from it"));
            }
            // A new leader's last stable offset may trail for a moment, and that is no gap.
            if isolation == ReadCommitted && fetched.last_stable < self.unread.end {
                self.side = AuditedLog::Source;
                return Ok(Chunk::default());
            }
            self.unread.start = self.unread.end;
        }
        let aborted = (isolation == ReadCommitted).then_some(fetched.aborted);
        Ok(Chunk { records: fetched.records, aborted })
    }
}

impl Chunk {
    /// Returns its records within `wanted`, and where to read on. It blocks the thread.
    fn entries(mut self, wanted: Range<Offset>) -> Result<(VecDeque<AuditedRecord>, Offset), Halt> {
        let (mut entries, mut next) = (VecDeque::new(), wanted.start);
        for batch in batches(&self.records) {
            let batch = match batch {
                Err(BatchError::Truncated) => break,
                batch => batch.map_err(|error| corrupt(next, error))?,
            };
            let all = AuditedRecord::all_of(&batch, self.is_committed(&batch));
            let all = all.map_err(|error| corrupt(next, error))?;
            entries.extend(all.into_iter().filter(|entry| wanted.contains(&entry.offset)));
            next = next.max(batch.next_offset());
            if batch.is_control()
                && let Some(aborted) = &mut self.aborted
            {
                aborted.retain(|it| !has_begun(it, &batch));
            }
        }
        if next == wanted.start {
            return Err(corrupt(next, "its reply holds no whole batch"));
        }
        Ok((entries, next))
    }

    fn is_committed(&self, batch: &Batch<'_>) -> bool {
        let holds_it = |aborted| has_begun(aborted, batch);
        !batch.is_transactional()
            || self.aborted.as_ref().is_some_and(|it| !it.iter().any(holds_it))
    }
}

/// Returns whether the transaction is of the batch's producer, and began no later than the batch.
fn has_begun(transaction: &AbortedTransaction, batch: &Batch<'_>) -> bool {
    transaction.producer_id == batch.producer_id()
        && transaction.first_offset <= batch.last_offset()
}
