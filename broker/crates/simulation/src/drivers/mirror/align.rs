//! Holds the local log against the source's, like `broker/src/mirror/align.rs`.

use std::cell::RefMut;

use ferry_mirror::{Basis, BatchMark, Comparison, Event, Halt, LocalLog, Rewind, Search};
use ferry_replication::LogOutline;
use ferry_wire::{LeaderEpoch, Offset};
use kafka_protocol::ResponseError;

use super::fetcher::{ask_source, unavailable};
use super::steps::{Task, marker_before};
use crate::checks::Sight;
use crate::drivers::{Answer, Topic};
use crate::machine::Log;
use crate::source::Source;

struct Found {
    limit: Offset,
    by_epochs: bool,
}

impl Task<'_> {
    fn log(&self) -> RefMut<'_, Log> {
        RefMut::map(self.host.replica(Topic::Mirrored), |replica| &mut replica.log)
    }

    pub async fn align(&self, first: bool) -> Result<Event, Halt> {
        let survey = ask_source(self.host, |source| Ok((source.epoch, source.log.start))).await;
        let (source_epoch, source_start) = survey.map_err(unavailable)?;
        let rewind = if first && self.tie.reused { Some(self.rewind().await?) } else { None };
        Ok(Event::Aligned { source_start, source_epoch, rewind })
    }

    async fn rewind(&self) -> Result<Rewind, Halt> {
        let theirs = ask_source(self.host, |source| Ok(Vec::from_iter(source.takeover))).await;
        let mut basis = Basis::choose(0, &self.tie.cuts, &theirs.map_err(unavailable)?);
        if let Some(cut) = basis.cut() {
            let log = self.log();
            let epoch = log.epochs.at(log.end + -1).unwrap_or(LeaderEpoch::NONE);
            basis = basis.unless_spent(log.start, epoch, marker_before(&log, cut.sealed_end));
        }
        let (offsets, mut common_end) = (self.log().offsets(), Offset(0));
        let log = LocalLog { start: offsets.start, end: offsets.end, leader_epoch: self.epoch };
        if let Some(cut) = basis.cut() {
            let own_end = self.log().end_of_epoch(cut.epoch);
            let limit = own_end.map_or(cut.offset, |own| own.end_offset.min(cut.offset));
            common_end = self.search(limit).await.map_err(unavailable)?.limit;
            let source = ask_source(self.host, Source::bounds).await.map_err(unavailable)?;
            let differs = self.differs_before(common_end).await.map_err(unavailable)?;
            basis = basis.held_against(
                &Comparison { common_end, source, differs },
                log,
                self.tie.force,
            );
        }
        self.host.outside.sights.note(match basis {
            Basis::Failback(_) => Sight::Failback,
            Basis::Restart(_) => Sight::Restart,
            Basis::Scratch => Sight::StartFromScratch,
        });

        basis.rewind(common_end, log, self.tie.force).map_err(Halt::Failed)
    }

    pub async fn locate(&self) -> Option<Offset> {
        let source_epoch = ask_source(self.host, |source| Ok(source.epoch)).await.ok()?;
        if Some(source_epoch) <= self.log().latest_epoch() {
            return None;
        }
        let end = self.log().end;
        let end = self.search(end).await.ok().filter(|found| found.by_epochs)?.limit;
        (!self.differs_before(end).await.ok()?).then_some(end)
    }

    /// Whether the source has another batch before `end` than the copy.
    async fn differs_before(&self, end: Offset) -> Answer<bool> {
        let ours = self.log().batch_before(end).map(|entry| BatchMark::from(&*entry.batch()));
        let Some(ours) = ours else { return Ok(false) };
        let read = |source: &Source| source.read(ours.last_offset(), 1);
        match ask_source(self.host, read).await {
            Ok(theirs) => Ok(ours.is_in(&theirs.records) == Some(false)),
            Err(ResponseError::OffsetOutOfRange) => Ok(false),
            Err(error) => Err(error),
        }
    }

    async fn search(&self, limit: Offset) -> Answer<Found> {
        let limit = limit.min(self.log().end);
        let epoch = self.log().epochs.at(limit + -1);
        let Some(epoch) = epoch else { return Ok(Found { limit, by_epochs: false }) };
        let mut search = Search { limit, epoch };
        loop {
            let theirs = ask_source(self.host, |source| Ok(source.end_of(search.epoch))).await?;
            let ours = |epoch| match self.log().end_of_epoch(epoch) {
                Some(end) => (end.epoch, end.end_offset),
                None => (epoch, Offset(0)),
            };
            if !theirs.is_some_and(|end| search.narrow((end.epoch, end.end_offset), ours)) {
                return Ok(Found { limit: search.limit, by_epochs: theirs.is_some() });
            }
        }
    }
}
