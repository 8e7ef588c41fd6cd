//! One partition's replay, from wherever the source's log ends.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use ferry_client::{ClientError, Isolation, OffsetSpec};
use ferry_env::blocking;
use ferry_wire::Offset;
use ferry_wire::batch::{BatchError, BatchHeader, add_to_sequence};
use futures::future::{join, try_join3};
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep_until};

use super::compare::{Agreement, Logs};
use super::destination::{Destination, StoredBatch, Stretch, unreadable};
use super::plan::{JOINED_BYTES, MarkerKind, Write, plan, repack};
use super::producer::{Producer, is_aborted_by_replay};
use super::rights::{TRANSACTIONAL_ID, VERIFICATION};
use super::{ReplayError, diverged, requests};

/// A marker that an earlier replay has sent is given this long to land.
pub const SETTLING_TIME: Duration = Duration::from_secs(2);
/// Each empty offset costs the source a marker, so a longer gap is refused.
pub const MAX_GAP: i64 = 10_000_000;
const MARKERS_PER_REQUEST: i64 = 1_000;

/// After an error it must be dropped, and another resumed.
pub struct Replay {
    next: Offset,
    /// The producer of the source's last batch, if that is a replay's and in no transaction.
    last: Option<Producer>,
    /// The producer of the transaction that is open on the source.
    open: Option<Producer>,
    /// Until this replay has written something, another's marker may still land before this time.
    unsettled_until: Option<Instant>,
    joined_bytes: usize,
}

impl Replay {
    /// Finds out where the source stands, and writes nothing. An earlier replay's marker may be on
    /// its way until `unsettled_until`.
    pub async fn resume(
        logs: &Logs<'_, impl Destination>,
        unsettled_until: Instant,
    ) -> Result<Self, ReplayError> {
        let [start, stable, end] =
            [OffsetSpec::Earliest, OffsetSpec::LastStable, OffsetSpec::LogEnd];
        let (start, stable, end) =
            try_join3(offset(logs, start), offset(logs, stable), offset(logs, end)).await?;
        Self::resume_at(logs, start..end, stable, unsettled_until).await
    }

    /// Does the same from the source's offsets, and its last stable one, as they were seen earlier.
    pub async fn resume_at(
        logs: &Logs<'_, impl Destination>,
        Range { start, end }: Range<Offset>,
        stable: Offset,
        unsettled_until: Instant,
    ) -> Result<Self, ReplayError> {
        if end < logs.cut {
            return Err(diverged(
                end,
                format!("the source ends here, though it once reached {}", logs.cut),
            ));
        }
        let Agreement { last, open, .. } = logs.compare_tail(start..end, stable).await?;
        if stable < logs.cut {
            return Err(ReplayError::OpenTransaction(stable));
        }
        Ok(Self {
            next: end,
            last,
            open,
            unsettled_until: Some(unsettled_until),
            joined_bytes: JOINED_BYTES,
        })
    }

    /// The source's log end.
    pub fn next(&self) -> Offset {
        self.next
    }

    /// The source's `read_committed` consumers wait while this is so.
    pub fn has_open_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// Writes until the source has all that is stable before `to`, or `goes_on` says no. That is
    /// called with the source's end, between two requests.
    pub async fn advance(
        &mut self,
        logs: &Logs<'_, impl Destination>,
        to: Offset,
        mut goes_on: impl FnMut(Offset) -> bool,
    ) -> Result<(), ReplayError> {
        let (mut writes, mut end) = prepare(logs, self.next, to, self.joined_bytes).await?;
        while !writes.is_empty() {
            let ahead = prepare(logs, end, to, self.joined_bytes);
            let (is_sent, ahead) = join(self.send(logs, writes, &mut goes_on), ahead).await;
            if !is_sent.inspect_err(|_| logs.source.forget_leaders([logs.partition]))? {
                break;
            }
            assert_eq!(self.next, end, "a plan covers each offset of its stretch once");
            (writes, end) = ahead?;
        }
        Ok(())
    }

    /// Returns false if it was told to stop.
    async fn send(
        &mut self,
        logs: &Logs<'_, impl Destination>,
        mut writes: VecDeque<Write>,
        goes_on: &mut impl FnMut(Offset) -> bool,
    ) -> Result<bool, ReplayError> {
        while let Some(write) = writes.pop_front() {
            match write {
                Write::Markers { count: count @ MAX_GAP.., .. } => {
                    let what = format!(
                        "the destination has {count} empty offsets from here, and at most {MAX_GAP} are filled"
                    );
                    return Err(diverged(self.next, what));
                }
                Write::Markers { count, kind } => {
                    if kind == MarkerKind::Gap {
                        let noted = logs.destination.note_gap(self.next..self.next + count).await;
                        noted.map_err(ReplayError::Destination)?;
                    }
                    let commit = kind == MarkerKind::Commit;
                    let sent =
                        self.send_markers(logs, count.min(MARKERS_PER_REQUEST), commit).await?;
                    if sent < count {
                        writes.push_front(Write::Markers { count: count - sent, kind });
                    }
                }
                Write::Batch { stored, codecs_tried } => match self.send_batch(logs, &stored).await
                {
                    Err(ReplayError::Source(refusal)) if is_about_packing(&refusal) => {
                        if stored.batch().record_count() > 1 {
                            self.joined_bytes = self.joined_bytes.min(stored.bytes.len() / 2);
                        }
                        let parts = blocking(move || repack(&stored, codecs_tried)).await;
                        let parts = parts.map_err(|error| corrupt(self.next, &error))?;
                        if parts.is_empty() {
                            return Err(ReplayError::Source(refusal));
                        }
                        parts.into_iter().rev().for_each(|part| writes.push_front(part));
                    }
                    sent => sent?,
                },
            }
            if !goes_on(self.next) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn send_batch(
        &mut self,
        logs: &Logs<'_, impl Destination>,
        stored: &StoredBatch,
    ) -> Result<(), ReplayError> {
        let (batch, is_aborted) = (stored.batch(), stored.is_aborted);
        assert_eq!(batch.base_offset(), self.next, "a replay leaves no offset out");
        let fresh = Producer::starting_at(self.next, is_aborted);
        let known = if is_aborted { self.open } else { self.last.filter(Producer::may_go_on) };
        let mut producer = known.unwrap_or(fresh);
        let leader =
            requests::leader(logs.source, logs.partition).await.map_err(ReplayError::Source)?;
        let placed = loop {
            let bytes =
                batch.produced_by(producer.id, producer.epoch, producer.sequence, is_aborted);
            let id = is_aborted.then_some(TRANSACTIONAL_ID);
            match requests::produce(&leader, logs.partition, bytes.into(), id).await {
                // An old broker forgets a producer that is idle, or whose records have expired.
                Err(error)
                    if error.kind() == Some(ResponseError::UnknownProducerId)
                        && producer != fresh =>
                {
                    producer = fresh;
                }
                Err(ClientError::Refused { kind, .. })
                    if is_aborted && is_about_verification(kind) =>
                {
                    let why =
                        format!("it takes no aborted records until it has {VERIFICATION}=false");
                    let refusal = ClientError::refused_with(logs.partition, kind, &why);
                    return Err(ReplayError::Source(refusal));
                }
                placed => break placed.map_err(ReplayError::Source)?,
            }
        };
        if placed != self.next {
            return Err(self.explain(logs, placed + i64::from(batch.record_count())).await);
        }
        producer.sequence = add_to_sequence(producer.sequence, batch.record_count());
        self.next = batch.next_offset();
        self.unsettled_until = None;
        self.last = Some(producer).filter(|_| !is_aborted);
        if is_aborted {
            self.open = Some(producer);
        }
        Ok(())
    }

    /// Returns how many it has written.
    async fn send_markers(
        &mut self,
        logs: &Logs<'_, impl Destination>,
        count: i64,
        commit: bool,
    ) -> Result<i64, ReplayError> {
        if let Some(time) = self.unsettled_until.take() {
            sleep_until(time).await;
            self.check_end(logs).await?;
        }
        logs.destination.confirm().await.map_err(ReplayError::Destination)?;
        let (producer, count) = match self.open.take_if(|_| !commit) {
            Some(open) => (open, 1),
            None => (Producer::starting_at(self.next, false), count),
        };
        let leader =
            requests::leader(logs.source, logs.partition).await.map_err(ReplayError::Source)?;
        let written =
            requests::write_markers(&leader, logs.partition, producer, commit, count as usize);
        written.await.map_err(ReplayError::Source)?;
        let after = self.next + count;
        let end = offset(logs, OffsetSpec::LogEnd).await?;
        if end != after {
            return Err(self.explain(logs, end).await);
        }
        self.next = after;
        self.last = None;
        Ok(count)
    }

    async fn check_end(&self, logs: &Logs<'_, impl Destination>) -> Result<(), ReplayError> {
        match offset(logs, OffsetSpec::LogEnd).await? {
            end if end == self.next => Ok(()),
            end => Err(self.explain(logs, end).await),
        }
    }

    /// Says why the source ends at `end`, where this replay did not expect it.
    async fn explain(&self, logs: &Logs<'_, impl Destination>, end: Offset) -> ReplayError {
        let from = self.next.min(end + -1).max(logs.cut);
        let compared = logs.compare(from..end, &mut Agreement::default()).await;
        let what =
            "another replay has written to the source, or the source has lost its last records";
        compared.err().unwrap_or(ReplayError::Unsettled(what.into()))
    }

    /// Aborts the transaction that a replay has left open, so that the source's readers get past it.
    /// That takes an offset, and so is only for a replay that has diverged.
    pub async fn abandon(logs: &Logs<'_, impl Destination>) -> Result<(), ReplayError> {
        let stable = offset(logs, OffsetSpec::LastStable).await?;
        let fetched = logs.source.fetch(logs.partition, stable, 1, Isolation::ReadUncommitted);
        let records = fetched.await.map_err(ReplayError::Source)?.records;
        let first = BatchHeader::parse(&records).ok().map(|it| Producer::after(&it));
        let Some(open) = first.filter(|it| is_aborted_by_replay(it.id)) else { return Ok(()) };
        let leader =
            requests::leader(logs.source, logs.partition).await.map_err(ReplayError::Source)?;
        requests::write_markers(&leader, logs.partition, open, false, 1)
            .await
            .map_err(ReplayError::Source)
    }
}

/// Reads the next stretch, and returns its writes and its end.
async fn prepare(
    logs: &Logs<'_, impl Destination>,
    from: Offset,
    to: Offset,
    joined_bytes: usize,
) -> Result<(VecDeque<Write>, Offset), ReplayError> {
    if from >= to {
        return Ok((VecDeque::new(), from));
    }
    let stretch = Stretch::read(logs.destination, from).await?;
    let end = stretch.end;
    let writes = blocking(move || plan(stretch, from, joined_bytes)).await;
    Ok((writes.map_err(|error| corrupt(from, &error))?.into(), end))
}

async fn offset(
    logs: &Logs<'_, impl Destination>,
    spec: OffsetSpec,
) -> Result<Offset, ReplayError> {
    let found = logs.source.list_offsets(std::slice::from_ref(logs.partition), spec).await;
    Ok(found.all().map_err(ReplayError::Source)?[logs.partition])
}

fn corrupt(offset: Offset, error: &BatchError) -> ReplayError {
    ReplayError::Destination(unreadable(offset, error))
}

fn is_about_packing(error: &ClientError) -> bool {
    use ResponseError::{MessageTooLarge, RecordListTooLarge, UnsupportedCompressionType};
    matches!(error.kind(), Some(MessageTooLarge | RecordListTooLarge | UnsupportedCompressionType))
}

fn is_about_verification(kind: ResponseError) -> bool {
    matches!(kind, ResponseError::InvalidProducerIdMapping | ResponseError::InvalidTxnState)
}
