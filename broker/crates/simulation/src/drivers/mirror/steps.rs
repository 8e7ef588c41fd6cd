//! Does one step of the lifecycle, like `broker/src/mirror/steps.rs` and `tenure.rs`.

use std::rc::Rc;
use std::sync::Arc;

use ferry_metadata::records::TopicMirror;
use ferry_mirror::calls::{Change, EpochRaise, Release, ReleasedTopic};
use ferry_mirror::{BatchMark, Cursor, Event, Halt, Step};
use ferry_replication::{Leader, LogOutline};
use ferry_wire::batch::{Control, end_txn_marker};
use ferry_wire::mirror::{FailureKind, MirrorCut};
use ferry_wire::{LeaderEpoch, Offset, ProducerEpoch, ProducerId};

use super::{MIRROR, Tenure, fetcher, states};
use crate::drivers::{Answer, Host, REQUEST_TIMEOUT, Topic, decide, millis};
use crate::machine::Log;
use crate::source::PRODUCER;

pub struct Task<'a> {
    pub host: &'a Rc<Host>,
    pub tenure: &'a Rc<Tenure>,
    pub tie: Arc<TopicMirror>,
    /// The leader epoch under which the step was chosen.
    pub epoch: LeaderEpoch,
}

impl Task<'_> {
    pub async fn perform(&self, step: Step) -> Event {
        let host = self.host;
        let failed = |why| Ok(Event::Halted(Halt::failed(FailureKind::Destination, why)));
        let outcome = match step {
            Step::Load => states::read(host).await.map(Event::Loaded),
            Step::Store(state) => (states::write(host, state.clone()).await)
                .map(|taken| if taken { Event::Stored(state) } else { Event::Interrupted }),
            Step::Align { first } => Ok(self.align(first).await.unwrap_or_else(Event::Halted)),
            Step::Locate => Ok(Event::Located(self.locate().await)),
            Step::RaiseEpoch(to) => {
                let (topic_id, from) = (self.tie.topic_id, self.epoch);
                let raise = EpochRaise { topic_id, partition: 0, from, to };
                self.change(Change::RaiseEpochs(vec![raise])).await
            }
            Step::AwaitReplicas { all } => Ok(self.await_replicas(all).await),
            Step::StopFetching => Ok(Event::FetchingStopped),
            Step::Release { cut } => self.release(cut).await,
            Step::Truncate { .. } if host.happens(host.outside.upsets.get()) => failed("bad disk"),
            _ if host.happens(host.outside.upsets.get() / 4.0) => failed("bad disk"),
            Step::StartFetching { .. }
            | Step::Truncate { .. }
            | Step::MeasureCut { .. }
            | Step::Seal => {
                if matches!(step, Step::Truncate { .. }) && self.tenure.facts(host).is_some() {
                    host.replica(Topic::Mirrored)
                        .leader
                        .iter_mut()
                        .for_each(Leader::about_to_truncate);
                }
                let changed =
                    self.tenure.with_log(host, |log, epoch| self.on_log(step, log, epoch));
                changed.or_else(|_| failed("deposed"))
            }
        };
        outcome.unwrap_or(Event::Interrupted)
    }

    fn on_log(&self, step: Step, log: &mut Log, epoch: LeaderEpoch) -> Event {
        let (outside, now) = (&self.host.outside, self.host.tasks.now().wall);
        match step {
            Step::StartFetching { origin } => {
                if log.end < origin {
                    log.restart_at(origin);
                }
                let last = log.batch_before(log.end_of_batches_before(log.end));
                let last = last.map(|last| BatchMark::from(&*last.batch()));
                let cursor = Cursor::new(log.start, log.end, last, epoch);
                fetcher::start(self.host, self.tenure, cursor);
                Event::FetchingStarted
            }
            Step::Truncate { to, .. } => {
                let source = &outside.source.borrow();
                outside.checks.borrow_mut().cutting(epoch, to, &self.tie, source);
                log.truncate_to(to);
                Event::Truncated(epoch)
            }
            Step::MeasureCut { stop_epoch, origin } => {
                if log.start >= log.end && log.end < origin {
                    log.restart_at(origin);
                }
                let offset = log.end_of_epoch(stop_epoch).map_or(log.end, |end| end.end_offset);
                let epoch = log.epochs.at(offset + -1).unwrap_or(LeaderEpoch::NONE);
                Event::CutMeasured { offset, epoch }
            }
            Step::Seal => {
                if log.has_open_transaction() {
                    let abort = end_txn_marker(PRODUCER, ProducerEpoch(0), false, 0, now);
                    log.append_as_leader(abort, epoch);
                }
                log.sync();
                Event::Sealed
            }
            _ => unreachable!("{step:?} does not change the log"),
        }
    }

    async fn await_replicas(&self, all: bool) -> Event {
        let have_come = || {
            let mut replica = self.host.replica(Topic::Mirrored);
            let (leader, log) = replica.leading().ok()?;
            leader.has_replicated(log.high_watermark, log.end, all).then_some(Event::Replicated)
        };
        self.host.tasks.within(millis(300), have_come).await.unwrap_or(Event::Waiting)
    }

    async fn release(&self, cut: Option<MirrorCut>) -> Answer<Event> {
        let cuts = Vec::from_iter(cut.map(|cut| MirrorCut { partition: 0, ..cut }));
        let (topic_id, run) = (self.tie.topic_id, self.tie.run);
        let topics = vec![ReleasedTopic { topic_id, run, partitions: vec![0], cuts }];
        let highest_producer_id = ProducerId::NONE;
        self.change(Change::Release(Release { broker: self.host.id, highest_producer_id, topics }))
            .await
    }

    /// Has the controller decide, and returns once this broker shows the result.
    pub async fn change(&self, change: Change) -> Answer<Event> {
        let host = self.host;
        let decided = host.call_controller(move |peer| {
            let change = change.clone();
            async move { Ok(decide(&peer, |it| change.decide(it, MIRROR)).await?.1) }
        });
        let end = decided.await?;
        let shown = || (host.applied.borrow().end_offset() >= end).then_some(Event::Decided);
        let event = host.tasks.within(REQUEST_TIMEOUT, shown).await;
        Ok(event.unwrap_or(Event::Interrupted))
    }
}

pub fn marker_before(log: &Log, end: Offset) -> Option<Control> {
    log.batch_before(end).filter(|entry| entry.mark.next == end)?.batch().control()
}
