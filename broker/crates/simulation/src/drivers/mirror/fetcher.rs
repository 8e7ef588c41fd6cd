//! Copies from the source, like `broker/src/mirror/{router,fetcher,copy}.rs`.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use ferry_mirror::{Advance, Cursor, Event, Halt, Write};
use ferry_wire::LeaderEpoch;
use ferry_wire::batch::batches;
use ferry_wire::mirror::FailureKind;
use kafka_protocol::ResponseError;
use rand::Rng;

use super::Tenure;
use crate::checks::Sight;
use crate::drivers::{Answer, Host, Topic, millis};
use crate::machine::{Entry, Log};
use crate::source::{Fetched, Route, Source};

const FETCH_WAIT: Duration = millis(250);

pub fn unavailable(error: ResponseError) -> Halt {
    Halt::failed(FailureKind::SourceUnavailable, error.to_string())
}

/// The answer takes a while to come back.
pub async fn ask_source<T>(host: &Host, ask: impl FnOnce(&Source) -> Answer<T>) -> Answer<T> {
    let answer = match &*host.outside.source.borrow() {
        source if source.is_down => Err(ResponseError::NetworkException),
        source => ask(source),
    };
    let way_back = host.random.borrow_mut().random_range(1..30);
    host.tasks.sleep(millis(way_back)).await;
    host.hand_off().await;
    answer
}

struct Fetcher {
    host: Rc<Host>,
    tenure: Rc<Tenure>,
    open: Rc<Cell<bool>>,
    cursor: Cursor,
    has_fetched: bool,
}

pub fn start(host: &Rc<Host>, tenure: &Rc<Tenure>, cursor: Cursor) {
    let open = Rc::new(Cell::new(true));
    tenure.copy.replace(open.clone());
    let mut fetcher =
        Fetcher { host: host.clone(), tenure: tenure.clone(), open, cursor, has_fetched: false };
    host.tasks.spawn(async move {
        if let (Err(halt), true) = (fetcher.run().await, fetcher.open.take()) {
            fetcher.tenure.report(&fetcher.host, Event::Halted(halt));
        }
    });
}

impl Fetcher {
    async fn run(&mut self) -> Result<(), Halt> {
        let host = &self.host.clone();
        while self.open.get() {
            let route = ask_source(host, |source| Ok(source.route())).await.map_err(unavailable)?;
            self.cursor.reconnect(route.epoch)?;
            if let Some(epoch) = self.cursor.last_epoch().filter(|_| route.is_old)
                && let Ok(Some(end)) = ask_source(host, |source| Ok(source.end_of(epoch))).await
            {
                self.cursor.check_epoch_end(end.epoch, end.end_offset)?;
            }
            while self.open.get() && self.fetch(route).await? {}
            host.tasks.sleep(millis(50)).await;
        }
        Ok(())
    }

    /// Returns false if the source's leader must be looked up again.
    async fn fetch(&mut self, route: Route) -> Result<bool, Halt> {
        let host = &self.host.clone();
        let offset = self.cursor.fetch_offset(host.now(), FETCH_WAIT);
        let (last_epoch, count) =
            (self.cursor.last_epoch(), host.random.borrow_mut().random_range(1..5));
        match ask_source(host, |source| source.fetch(route, offset, last_epoch, count)).await {
            Ok(Fetched::Diverging(end)) => Err(self.cursor.diverged(end.epoch, end.end_offset)),
            Ok(Fetched::Records(mut reply)) => {
                // A slow remote store gives no records and no error.
                if host.happens(host.outside.upsets.get()) {
                    reply.records.clear();
                    reply.is_gap = false;
                }
                trace!("{}: mirror fetched {} bytes at {offset}", host.id, reply.records.len());
                let advance = self.cursor.advance(&reply);
                self.apply(advance)?;
                if reply.records.is_empty() {
                    host.tasks.sleep(FETCH_WAIT).await;
                }
                Ok(true)
            }
            Err(ResponseError::OffsetOutOfRange) => match ask_source(host, Source::bounds).await {
                Ok(bounds) => self.cursor.out_of_range(bounds.start, bounds.end).map(|()| true),
                Err(_) => Ok(false),
            },
            Err(_) => Ok(false),
        }
    }

    fn apply(&mut self, Advance { write, source_end, halt, .. }: Advance) -> Result<(), Halt> {
        let (host, tenure) = (&self.host, &self.tenure);
        if !self.open.get() {
            return Ok(());
        }
        let held = tenure.facts(host).is_none_or(|(facts, _)| facts.held);
        assert!(held, "the partition is writable and fetching at once");
        let deposed = |_| Halt::failed(FailureKind::Destination, "deposed");
        tenure.with_log(host, |log, epoch| self.write(log, epoch, &write)).map_err(deposed)??;
        let start = self.cursor.log_start();
        tenure.with_log(host, |log, _| log.advance_start(start)).map_err(deposed)?;
        let is_at_end = source_end == Some(host.replica(Topic::Mirrored).log.end);
        let went_well = is_at_end || (source_end.is_some() && !write.batches.is_empty());
        if went_well && !std::mem::replace(&mut self.has_fetched, true) {
            tenure.report(host, Event::Fetched);
        }
        halt.map_or(Ok(()), Err)
    }

    fn write(&self, log: &mut Log, epoch: LeaderEpoch, write: &Write) -> Result<(), Halt> {
        let outside = &self.host.outside;
        for batch in batches(&write.batches) {
            let entry = Entry::new(write.batches.slice_ref(batch.unwrap().bytes()));
            trace!("{}: mirror copies {:?}", self.host.id, entry.mark);
            crate::checks::copying(entry.mark, log, epoch, &outside.source.borrow());
            if !log.append(entry) {
                return Err(Cursor::misfit(log.end));
            }
        }
        if let Some(offset) = write.skip_to {
            outside.sights.note(Sight::SkippedGap);
            log.skip_to(offset);
        }
        Ok(())
    }
}
