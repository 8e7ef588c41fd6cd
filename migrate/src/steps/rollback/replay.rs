//! Brings one partition back at the same offsets, and reads on the source what it has written.

use std::cell::Cell;

use ferry_mirror::replay::{Agreement, Logs, RemoteLog, Replay, ReplayError};
use ferry_wire::Offset;
use tokio::time::Instant;

use crate::clusters::Migration;
use crate::clusters::replay::failure;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Bounds, Return, Span};
use crate::judge::is_accepted;

pub struct ReplayPass<'a> {
    pub migration: &'a Migration<'a>,
    pub logs: Logs<'a, RemoteLog<'a>>,
    pub source: Bounds,
    pub destination: Bounds,
    /// The source's end before any attempt at this pass wrote to it.
    pub base: Offset,
    /// An earlier attempt's marker may be on its way until then.
    pub unsettled_until: Instant,
    /// Counts offsets, over all partitions.
    pub done: &'a Cell<i64>,
}

/// If the playbook accepts it, the next attempt takes the other way.
pub fn shift_found(migration: &Migration<'_>, finding: Finding) -> Failure {
    let finding = finding.coded(Code::OffsetsShifted).acceptable();
    let is_accepted = is_accepted(&migration.whole.accept, &finding);
    Failure::open("the source cannot have the same offsets", vec![finding]).passing(is_accepted)
}

impl ReplayPass<'_> {
    pub async fn run(self, back: Return) -> Result<Return> {
        let partition = self.logs.partition;
        match self.replay(back).await {
            Err(ReplayError::Diverged(divergence)) => {
                Replay::abandon(&self.logs).await.map_err(|error| failure(partition, error))?;
                Err(shift_found(
                    self.migration,
                    Finding::at(partition, divergence.offset, divergence.what),
                ))
            }
            done => done.map_err(|error| {
                failure(partition, error).remedy("The next rollback goes on from here.")
            }),
        }
    }

    async fn replay(&self, mut back: Return) -> std::result::Result<Return, ReplayError> {
        let (logs, Bounds { start, end, .. }) = (&self.logs, self.destination);
        let Bounds { start: first, stable, written, .. } = self.source;
        // A partition may have waited long for its turn, and a write must not rest on an old look.
        let mut replay = if written == end {
            Replay::resume_at(logs, first..written, stable, self.unsettled_until).await?
        } else {
            Replay::resume(logs, self.unsettled_until).await?
        };
        let base = self.base.max(back.scanned).min(replay.next());
        let (written, mut agreement) = (Cell::new(replay.next()), Agreement::default());
        self.done.set(self.done.get() + (replay.next() - back.next.max(start)).max(0));
        let count = |next: Offset| {
            self.done.set(self.done.get() + (next.max(start) - written.replace(next).max(start)));
            true
        };
        replay.advance(logs, end, count).await?;
        if replay.next() < end {
            return Err(ReplayError::Unsettled("a transaction is open on the destination".into()));
        }
        logs.compare(base.max(self.source.start)..replay.next(), &mut agreement).await?;
        if base.max(back.next) < start {
            back.lost.push(Span { from: base.max(back.next), to: start });
        }
        back.push_replayed(base, replay.next(), agreement.records);
        Ok(back)
    }

    /// Ends what a replay has left on a partition that now takes the other way, and takes note of
    /// how far it had come. Returns the source's offset from which nothing is accounted for.
    pub async fn hand_over(&self, back: &mut Return, was_mirrored_back: bool) -> Result<Offset> {
        let (logs, mut agreement) = (&self.logs, Agreement::default());
        if back.has_shifted() || !back.foreign.is_empty() || back.scanned > back.next {
            return Ok(self.base);
        }
        let read_from = back.scanned.max(self.source.start).min(self.source.end);
        let ended = async {
            match logs.compare(read_from..self.source.end, &mut agreement).await {
                Ok(()) | Err(ReplayError::Diverged(_)) => Replay::abandon(logs).await,
                Err(error) => Err(error),
            }
        };
        ended.await.map_err(|error| failure(logs.partition, error))?;
        if let Some(end) = agreement.end {
            back.push_replayed(read_from, end, agreement.records);
        }
        Ok(if was_mirrored_back { back.scanned } else { self.base.max(back.scanned) })
    }
}
