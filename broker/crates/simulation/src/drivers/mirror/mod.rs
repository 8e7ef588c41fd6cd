//! Runs the mirrored partition's lifecycle, like `broker/src/mirror/supervisor.rs`.

mod align;
mod fetcher;
mod states;
mod steps;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::records::TopicMirror;
use ferry_mirror::calls::Change;
use ferry_mirror::{Event, Facts, Lifecycle, OnTrim, RetryPolicy, StateShard, Step};
use ferry_wire::mirror::{MirrorState, MirroredPartition};
use ferry_wire::{LeaderEpoch, Offset};
use kafka_protocol::ResponseError;
use rand::Rng;

use super::{Answer, Host, Topic, decide, millis};
use crate::checks::{Sight, Transition};
use crate::machine::Log;

pub const MIRROR: &str = "m";
const RETRY: RetryPolicy =
    RetryPolicy { initial_backoff: millis(100), max_backoff: millis(800), max_attempts: 4 };

#[derive(Debug, Clone, Copy)]
pub struct MirrorSettings {
    pub on_trim: OnTrim,
    pub follow_unclean: bool,
}

#[derive(Default)]
pub struct Mirrors {
    tenure: RefCell<Option<Rc<Tenure>>>,
    /// With the epoch of `__mirror_state` in which it was loaded.
    shard: RefCell<Option<(LeaderEpoch, StateShard)>>,
}

/// One broker's time as the leader, within one run.
struct Tenure {
    since: LeaderEpoch,
    run: Offset,
    lifecycle: RefCell<Lifecycle>,
    /// The fetcher's permission to write.
    copy: RefCell<Rc<Cell<bool>>>,
    has_news: Cell<bool>,
}

impl Mirrors {
    pub fn fetches_for(&self, run: Offset) -> bool {
        self.tenure.borrow().as_ref().is_some_and(|it| it.run == run && it.copy.borrow().get())
    }

    /// `None` unless `host` leads the partition.
    pub fn describe(&self, host: &Host) -> Option<MirroredPartition> {
        let tenure = self.tenure.borrow().clone()?;
        let (facts, _) = tenure.facts(host)?;
        Some(tenure.lifecycle.borrow().describe(0, &facts))
    }
}

impl Tenure {
    /// `None` once the tenure is over.
    fn facts(&self, host: &Host) -> Option<(Facts, Arc<TopicMirror>)> {
        let replica = host.replica(Topic::Mirrored);
        let leader = replica.leader.as_ref().filter(|leader| leader.has_led_since(self.since))?;
        let tie = replica.tie.clone().filter(|tie| tie.run == self.run)?;
        let MirrorSettings { on_trim, follow_unclean } = host.outside.mirror.get();
        let facts = Facts {
            run: tie.run,
            desired: tie.desired,
            held: tie.holds(0),
            recoveries: tie.recoveries,
            leader_epoch: leader.partition().leader_epoch,
            log_end: replica.log.end,
            is_compacted: false,
            on_trim,
            follow_unclean,
            retry: RETRY,
        };
        Some((facts, tie))
    }

    /// Runs work on the log only while the tenure lasts and the mirror holds the log.
    fn with_log<T>(&self, host: &Host, work: impl FnOnce(&mut Log, LeaderEpoch) -> T) -> Answer<T> {
        let facts = self.facts(host).filter(|(facts, _)| facts.held);
        let epoch = facts.ok_or(ResponseError::NotLeaderOrFollower)?.0.leader_epoch;
        let done = work(&mut host.replica(Topic::Mirrored).log, epoch);
        host.commit(Topic::Mirrored);
        Ok(done)
    }

    fn report(&self, host: &Host, event: Event) {
        trace!("{}: mirror hears {event:?}", host.id);
        self.lifecycle.borrow_mut().on(event, host.now());
        self.has_news.set(true);
    }
}

pub fn follow_image(host: &Rc<Host>) {
    let slot = &mut *host.mirrors.tenure.borrow_mut();
    if let Some(ended) = slot.take_if(|tenure| tenure.facts(host).is_none()) {
        ended.copy.borrow().set(false);
        ended.has_news.set(true);
    }
    let replica = host.replica(Topic::Mirrored);
    if let Some(tenure) = slot {
        tenure.has_news.set(true);
    } else if let (Some(leader), Some(tie)) = (&replica.leader, &replica.tie) {
        let (since, run) = (leader.partition().leader_epoch, tie.run);
        let (lifecycle, copy, has_news) = Default::default();
        let tenure = slot.insert(Rc::new(Tenure { since, run, lifecycle, copy, has_news }));
        host.tasks.spawn(supervise(host.clone(), tenure.clone()));
    }
}

async fn supervise(host: Rc<Host>, tenure: Rc<Tenure>) {
    let mut state = MirrorState::Unknown;
    while let Some((facts, tie)) = tenure.facts(&host) {
        tenure.has_news.set(false);
        let chance = host.random.borrow_mut().random();
        let next = tenure.lifecycle.borrow_mut().next(&facts, host.now(), chance);
        let Some(step) = next else {
            let wake_at = tenure.lifecycle.borrow().wake_at();
            let pause = wake_at.map_or(Duration::from_secs(1000), |at| at - host.now());
            host.tasks.within(pause, || tenure.has_news.get().then_some(())).await;
            continue;
        };
        trace!("{}: mirror in epoch {} does {step:?}", host.id, facts.leader_epoch);
        if step == Step::StopFetching {
            tenure.copy.borrow().set(false);
        }
        host.hand_off().await;
        let task = steps::Task { host: &host, tenure: &tenure, tie, epoch: facts.leader_epoch };
        let event = task.perform(step).await;
        let transition = match &event {
            Event::Stored(stored) if stored.state != state => Some((state, stored.state)),
            _ => None,
        };
        match &event {
            Event::Stored(stored) => state = stored.state,
            Event::Loaded(stored) => {
                let ours = stored.as_ref().filter(|stored| stored.run == facts.run);
                state = ours.map_or(MirrorState::Unknown, |stored| stored.state);
            }
            _ => {}
        }
        let is_telling = !matches!(event, Event::Waiting | Event::Interrupted);
        tenure.report(&host, event);
        let upsets = host.outside.upsets.get();
        if host.happens(upsets * odds_of_a_stop(transition)) {
            let _may_not_arrive = task.change(Change::Stop(None)).await;
        }
        if is_telling && host.happens(upsets * odds_of_an_upset(transition)) {
            upset(&host, transition).await;
        }
    }
}

/// The operator's own timing would rarely catch the states that pass in a moment.
fn odds_of_a_stop(transition: Option<Transition>) -> f64 {
    match transition {
        Some((_, MirrorState::UleRecovery)) => 1.0,
        Some((_, MirrorState::Pausing | MirrorState::Paused | MirrorState::EpochFencing)) => 0.5,
        _ => 0.0,
    }
}

/// Higher for the transitions that are rare.
fn odds_of_an_upset(transition: Option<Transition>) -> f64 {
    match transition {
        Some(
            (MirrorState::UleRecovery, _) | (_, MirrorState::UleRecovery | MirrorState::Stopping),
        ) => 2.0,
        Some(_) => 1.0,
        None => 0.15,
    }
}

/// A crash or a change of leader, just after a step. A deposed leader goes on until it finds out.
async fn upset(host: &Host, transition: Option<Transition>) {
    if host.happens(0.5) {
        host.crash_point.set(Some(transition.map(Sight::CrashAt)));
        host.tasks.sleep(millis(1)).await;
        return;
    }
    let id = host.id;
    let deposed = host.call_controller(move |peer| async move {
        let decided = decide(&peer, |controller| {
            let leader = |image: &_| Topic::Mirrored.partition(image).unwrap().leader;
            let led = leader(controller.image()) == id;
            controller.fence_broker(id);
            Ok(led && leader(controller.image()).known().is_some())
        });
        Ok(decided.await?.0)
    });
    if let (Ok(true), Some(transition)) = (deposed.await, transition) {
        host.outside.sights.note(Sight::NewLeaderAt(transition));
    }
}
