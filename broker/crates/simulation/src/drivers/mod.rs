//! The doing around the production state machines. Each file names the one that it stands in for,
//! and must make the same calls in the same order.

mod controller;
mod membership;
mod mirror;
mod quorum;
mod repair;
mod replicas;
mod replication;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ferry_metadata::ClusterImage;
use ferry_wire::{NodeId, Now};
use kafka_protocol::ResponseError;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use uuid::Uuid;

pub use self::controller::{MIN_ISR, decide};
pub use self::membership::Phase;
pub use self::mirror::{MIRROR, MirrorSettings};
use self::quorum::{Append, Standing};
pub use self::quorum::{Member, State, Turn};
pub use self::replicas::{Folder, Topic, produce};
use crate::checks::{PartitionChecks, Sight, Sights};
use crate::machine::{Payload, Scheduler};
use crate::network::Packet;
use crate::source::Source;

pub type Answer<T> = Result<T, ResponseError>;

const REQUEST_TIMEOUT: Duration = millis(1000);

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// What belongs to no node of the cluster.
pub struct Outside {
    pub topics: &'static [Topic],
    pub source: RefCell<Source>,
    pub mirror: Cell<MirrorSettings>,
    pub checks: RefCell<PartitionChecks>,
    pub sights: Sights,
    /// The chance that a driver stalls between two steps.
    pub stalls: Cell<f64>,
    /// The chance of a crash or a change of leader at a step of the mirror.
    pub upsets: Cell<f64>,
}

/// What all the tasks of one process share, like `broker/src/node.rs`.
pub struct Host {
    pub id: NodeId,
    pub incarnation: Uuid,
    pub outside: Rc<Outside>,
    pub folder: Rc<Folder>,
    pub tasks: Scheduler,
    pub outbox: RefCell<Vec<Packet<Payload>>>,
    pub to_append: Cell<Option<Append>>,
    pub phase: Cell<Phase>,
    pub broker_epoch: Cell<i64>,
    /// It stands where a crash would be telling.
    pub crash_point: Cell<Option<Option<Sight>>>,
    random: RefCell<SmallRng>,
    quorum: Cell<Standing>,
    committed: RefCell<Rc<ClusterImage>>,
    /// What the partitions have been made to match.
    applied: RefCell<Rc<ClusterImage>>,
    controller: controller::Desk,
    joiner_waits: Cell<bool>,
    pub mirrors: mirror::Mirrors,
}

/// Like `broker/src/run.rs`. Every node is a broker, and the voters are controllers too.
pub fn start(
    id: NodeId,
    folder: &Rc<Folder>,
    outside: &Rc<Outside>,
    seed: u64,
    now: Now,
) -> Rc<Host> {
    let host = Rc::new(Host {
        id,
        incarnation: Uuid::from_u128(seed.into()),
        outside: outside.clone(),
        folder: folder.clone(),
        tasks: Scheduler::new(now),
        random: SmallRng::seed_from_u64(!seed).into(),
        outbox: Default::default(),
        to_append: Default::default(),
        phase: Default::default(),
        broker_epoch: Default::default(),
        crash_point: Default::default(),
        quorum: Default::default(),
        committed: Default::default(),
        applied: Default::default(),
        controller: Default::default(),
        joiner_waits: Default::default(),
        mirrors: Default::default(),
    });
    folder.user.set(host.incarnation);
    host.tasks.spawn(controller::do_duties(host.clone()));
    host.tasks.spawn(start_broker(host.clone()));
    host
}

async fn start_broker(host: Rc<Host>) {
    let epoch = membership::register(&host).await;
    host.tasks.until(|| (host.committed().end_offset().0 > epoch).then_some(())).await;
    host.folder.clean_epoch.take();
    repair::report_losses(&host).await;
    host.folder.boot_epoch.set(Some(epoch));
    replicas::apply(&host);
    repair::start(&host);
    host.tasks.spawn(replicas::follow_metadata(host.clone()));
    replication::start(&host);
    host.phase.set(Phase::Serving);
}

impl Host {
    /// Returns whether there was any news.
    pub fn learn_from(&self, member: &Member) -> bool {
        let has_grown = member.image.end_offset() > self.committed.borrow().end_offset();
        if has_grown {
            self.committed.replace(Rc::new(member.image.clone()));
        }
        self.quorum.replace(member.standing) != member.standing || has_grown
    }

    fn committed(&self) -> Rc<ClusterImage> {
        self.committed.borrow().clone()
    }

    fn image(&self) -> Rc<ClusterImage> {
        self.applied.borrow().clone()
    }

    fn now(&self) -> Instant {
        self.tasks.now().instant
    }

    fn happens(&self, chance: f64) -> bool {
        self.random.borrow_mut().random_bool(chance)
    }

    /// Stands for a turn on another thread, which is now and then slow to come.
    async fn hand_off(&self) {
        if self.happens(self.outside.stalls.get()) {
            let stall = self.random.borrow_mut().random_range(1..40u64).pow(2);
            self.tasks.sleep(millis(stall)).await;
        }
    }

    fn send(&self, to: NodeId, work: impl Fn(&Rc<Self>) + 'static) {
        let payload = Payload::Work(Rc::new(work));
        self.outbox.borrow_mut().push(Packet { from: self.id, to, payload });
    }

    /// One attempt. The handler may run any number of times, even after it has failed.
    async fn call<T: Clone + 'static, F: Future<Output = Answer<T>> + 'static>(
        &self,
        to: NodeId,
        handler: impl Fn(Rc<Self>) -> F + 'static,
    ) -> Answer<T> {
        self.call_unless(to, handler, || false).await
    }

    async fn call_unless<T: Clone + 'static, F: Future<Output = Answer<T>> + 'static>(
        &self,
        to: NodeId,
        handler: impl Fn(Rc<Self>) -> F + 'static,
        is_pointless: impl Fn() -> bool,
    ) -> Answer<T> {
        let (caller, inbox) = (self.id, Rc::new(Cell::new(None)));
        let address = inbox.clone();
        self.send(to, move |peer| {
            let (handling, sender, address) =
                (handler(peer.clone()), peer.clone(), address.clone());
            peer.tasks.spawn(async move {
                let answer = handling.await;
                sender.send(caller, move |_| address.set(Some(answer.clone())));
            });
        });
        let silence = || Err(ResponseError::NetworkException);
        let answered = || inbox.take().or_else(|| is_pointless().then(silence));
        self.tasks.within(REQUEST_TIMEOUT, answered).await.unwrap_or_else(silence)
    }

    async fn call_controller<T: Clone + 'static, F: Future<Output = Answer<T>> + 'static>(
        &self,
        handler: impl Fn(Rc<Self>) -> F + 'static,
    ) -> Answer<T> {
        let leader = self.tasks.within(REQUEST_TIMEOUT, || self.quorum.get().leader).await;
        self.call(leader.ok_or(ResponseError::NotController)?, handler).await
    }
}
