//! Produces one partition's new committed records to the source, where no replay can write them.
//!
//! A record counts as copied only once it has been read from the source. So a pass first finds
//! there what an earlier one wrote before it crashed, and repeats nothing.

use std::cell::Cell;
use std::time::SystemTime;

use ferry_client::Isolation;
use ferry_wire::batch::Record;
use ferry_wire::{Offset, TopicPartition};

use super::replay::shift_found;
use crate::clusters::Migration;
use crate::clusters::log::{LogReader, RecordDigest};
use crate::clusters::writer::Writer;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Bounds, Return, Span};
use crate::judge::is_accepted;
use crate::judge::rollback::TopicLimits;

pub struct Pass<'a> {
    pub migration: &'a Migration<'a>,
    pub partition: &'a TopicPartition,
    pub limits: &'a TopicLimits,
    pub writer: Writer<'a>,
    pub source: Bounds,
    pub destination: Bounds,
    /// The source's end before any attempt at this pass wrote to it.
    pub base: Offset,
    /// The playbook accepts that records get other offsets.
    pub may_shift: bool,
    /// Counts offsets, over all partitions.
    pub done: &'a Cell<i64>,
}

impl Pass<'_> {
    pub async fn run(mut self, mut back: Return) -> Result<Return> {
        let Migration { source, destination, .. } = self.migration;
        let partition = self.partition;
        let read_source = |from: Offset, to| {
            LogReader::new(
                source,
                partition,
                Isolation::ReadUncommitted,
                from.max(self.source.start),
                to,
            )
        };
        // Markers alone may lie here, from transactions that were open at the cut.
        if let Some(first) = read_source(back.scanned, self.base).next_digest().await? {
            back.push_foreign(Span { from: first.offset, to: self.base });
        }
        let Bounds { start, end, .. } = self.destination;
        if back.next < start {
            back.lost.push(Span { from: back.next, to: start });
            back.next = start;
        }
        let mut old = read_source(self.base, self.source.written);
        let mut new =
            LogReader::new(destination, partition, Isolation::ReadCommitted, back.next, end);
        while let Some(chunk) = new.chunk().await? {
            let records = chunk.records();
            let mut wanted = Vec::new();
            let before = back.next;
            for record in records.iter().flatten() {
                wanted.extend(self.admit(record, &mut back)?);
                back.next = record.offset + 1;
            }
            self.copy(&wanted, &mut old, &mut back).await?;
            self.done.set(self.done.get() + (back.next - before));
        }
        while let Some(found) = old.next_digest().await? {
            back.push_foreign(Span { from: found.offset, to: found.offset + 1 });
        }
        Ok(Return { next: back.next.max(end), scanned: old.end(), ..back })
    }

    /// The record as it goes back, unless the playbook accepts that it cannot.
    fn admit<'r>(&self, record: Record<'r>, back: &mut Return) -> Result<Option<Record<'r>>> {
        let now = SystemTime::now();
        let Some((code, what)) = self.limits.objection(&record, now, now) else {
            return Ok(Some(record));
        };
        let finding = Finding::at(self.partition, record.offset, format!("this record {what}"));
        let finding = finding.coded(code).acceptable();
        if !is_accepted(&self.migration.whole.accept, &finding) {
            return Err(Failure::open("not every record could be copied back", vec![finding]));
        }
        *back.given_up.entry(code.name().to_owned()).or_default() += 1;
        Ok((code == Code::HeadersLost).then(|| self.limits.adapt(record)))
    }

    async fn copy(
        &mut self,
        wanted: &[Record<'_>],
        old: &mut LogReader<'_>,
        back: &mut Return,
    ) -> Result<()> {
        let mut found = 0;
        let mut sent = 0;
        while let Some(record) = wanted.get(found) {
            match old.next_digest().await? {
                Some(written) if self.is_copy(record, written) => {
                    self.refuse_shift(record.offset, written.offset)?;
                    back.push(record.offset, written.offset, 1);
                    found += 1;
                }
                Some(other) => back.push_foreign(Span { from: other.offset, to: other.offset + 1 }),
                None if found < sent => {
                    let what = "the source took this record, but does not show it as it was sent";
                    let finding = Finding::at(self.partition, record.offset, what);
                    let findings = vec![finding.coded(Code::RecordsDiffer)];
                    return Err(Failure::open("not every record could be copied back", findings));
                }
                None => {
                    self.refuse_shift(record.offset, old.end())?;
                    let (count, end) = self.writer.write(&wanted[found..]).await?;
                    sent = found + count;
                    old.extend_to(end);
                }
            }
        }
        Ok(())
    }

    fn refuse_shift(&self, offset: Offset, on_source: Offset) -> Result<()> {
        if self.may_shift || offset == on_source {
            return Ok(());
        }
        let what = format!("this record would have offset {on_source} on the source");
        Err(shift_found(self.migration, Finding::at(self.partition, offset, what)))
    }

    fn is_copy(&self, wanted: &Record<'_>, written: RecordDigest) -> bool {
        let has_time = self.limits.keeps_times && wanted.timestamp.0 > 0;
        RecordDigest::of(wanted).content == written.content
            && (!has_time || wanted.timestamp == written.time)
    }
}
