//! What goes wrong, and when.

use std::rc::Rc;
use std::time::Duration;

use ferry_wire::NodeId;
use ferry_wire::mirror::{MirrorState, SteerAction};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use uuid::Uuid;

use crate::checks::Sight;
use crate::drivers::{Host, MIN_ISR, Phase, Topic, millis};
use crate::machine::{Node, Stimulus};
use crate::network::Weather;
use crate::source::Source;
use crate::world::World;
use crate::{Workload, operator};

pub const DURATION: Duration = Duration::from_secs(25);

/// Each is given a victim, which it may ignore. Those that weigh less than 8 may be left out.
type Event = fn(&mut World, NodeId);

const ANYWHERE: &[(u32, Event)] = &[
    (15, |world, _| boot_one(world)),
    (3, wipe),
    (4, |world, id| world.isolate(&[id])),
    (2, split),
    (3, cut_one_way),
    (12, |world, _| world.network.cut.clear()),
    (2, |world, id| {
        world.node(id).frozen_until = world.time + millis(world.random.random_range(0..4000));
    }),
    (4, |world, id| {
        let keep_previous = world.random.random();
        world.node(id).take_snapshot(keep_previous);
    }),
];

const ON_THE_QUORUM: &[(u32, Event)] = &[
    (30, |world, _| world.write()),
    (4, |world, id| world.crash(id)),
    (6, |world, id| {
        world.crash(id);
        world.boot(id);
    }),
    (3, |world, id| world.node(id).disk.fuse = Some(world.random.random_range(0..4))),
    (2, retire),
];

const ON_BROKERS: &[(u32, Event)] = &[
    (3, |world, id| {
        crash_broker(world, id);
    }),
    (5, |world, id| {
        crash_broker(world, id);
        world.boot(id);
    }),
    (3, shut_down),
    (3, |world, _| operator::reassign(world)),
    (3, |world, id| {
        operator::ask(world, move |controller| {
            controller.fence_broker(id);
            Ok(())
        });
    }),
    (3, |world, _| {
        operator::ask(world, |controller| {
            controller.elect_preferred_leaders();
            Ok(())
        });
    }),
];

const ON_A_PLAIN_TOPIC: &[(u32, Event)] = &[
    (70, |world, _| operator::produce(world, Topic::Plain)),
    (3, |world, _| operator::delete_records(world)),
    (3, |world, id| world.node(id).folder.is_full.set(true)),
    (8, |world, id| world.node(id).folder.is_full.set(false)),
    (4, damage_a_batch),
    (4, damage_the_end),
];

const ON_A_MIRROR: &[(u32, Event)] = &[
    (60, |world, _| {
        on_source(world, |source, random| {
            source.write(random);
            source.is_down = false;
            if random.random_bool(0.7) {
                source.commit();
            }
        });
    }),
    (6, |world, _| on_source(world, |source, random| source.elect(false, random))),
    (10, |world, _| on_source(world, |source, random| source.elect(true, random))),
    (4, |world, _| on_source(world, Source::trim)),
    (4, |world, _| on_source(world, |source, _| source.is_down = true)),
    (3, |world, _| rewrite_source(world)),
    (30, |world, _| operator::produce(world, Topic::Mirrored)),
    (3, |world, _| operator::stop(world)),
    (6, |world, _| operator::steer(world, SteerAction::Pause)),
    (7, |world, _| operator::fail_back(world)),
    (30, |world, _| carry_on(world)),
];

/// One run's mix. Each run leaves some faults out, so that the others get to go deep.
pub struct Faults(Vec<(u32, Event)>);

impl Faults {
    pub fn choose(world: &mut World, workload: Workload) -> Self {
        let mut chance = |most: f64| [0.0, most / 5.0, most][world.random.random_range(0..3)];
        // A mirror's step takes many messages, and would get nowhere in the worst weather.
        let (tables, most): (&[_], _) = match workload {
            Workload::QuorumAlone => (&[ANYWHERE, ON_THE_QUORUM], 0.15),
            Workload::Replication => (&[ANYWHERE, ON_BROKERS, ON_A_PLAIN_TOPIC], 0.08),
            Workload::Mirroring => (&[ANYWHERE, ON_BROKERS, ON_A_MIRROR], 0.02),
        };
        world.network.weather = Weather {
            loss: chance(most),
            repetition: chance(0.15),
            long_delay: chance(most / 1.5),
        };
        if let Some(outside) = &world.outside {
            outside.stalls.set(chance(0.1));
            outside.upsets.set(0.1 + chance(0.4));
        }
        // Half of the mirrors are upset only at their own steps, and so live through more of them.
        let is_calm = workload == Workload::Mirroring && world.random.random();
        let weigh = |(place, table): (usize, &&[(u32, Event)])| -> Vec<_> {
            let most = if is_calm && place < 2 { 0 } else { 3 };
            let weigh = |&(weight, event): &(u32, Event)| {
                let least = u32::from(weight >= 8);
                (weight * world.random.random_range(least..=most.max(least)), event)
            };
            table.iter().map(weigh).collect()
        };
        Self(tables.iter().enumerate().flat_map(weigh).collect())
    }

    pub fn disturb(&self, world: &mut World) {
        let (_, event) = self.0.choose_weighted(&mut world.random, |(weight, _)| *weight).unwrap();
        let (leaders, all) = (all_leaders(world), world.ids());
        let victims =
            if !leaders.is_empty() && world.random.random_bool(0.4) { &leaders } else { &all };
        let victim = *victims.choose(&mut world.random).unwrap();
        event(world, victim);

        // The moments just after a change of the quorum's leader are the delicate ones.
        let longest = if world.outside.is_some() { 200 } else { 300 };
        let (leaders, pause) = (world.leaders(), world.random.random_range(0..longest));
        let is_same =
            |world: &World| world.nodes.iter().all(|it| it.leads() == leaders.contains(&it.id()));
        world.run_while(millis(pause), is_same);
        if !is_same(world) {
            let pause = world.random.random_range(0..60);
            world.run_for(millis(pause));
        }
    }
}

/// Of the quorum, and of partitions.
fn all_leaders(world: &World) -> Vec<NodeId> {
    let topics = world.outside.iter().flat_map(|outside| outside.topics);
    let hosts = topics.flat_map(|topic| operator::leaders(world, *topic));
    hosts.map(|host| host.id).chain(world.leaders()).collect()
}

pub fn end(world: &mut World) {
    trace!("{:?}: the faults end", world.time);
    world.network.weather = Weather::default();
    world.network.cut.clear();
    if let Some(outside) = &world.outside {
        outside.stalls.set(0.0);
        outside.upsets.set(0.0);
        outside.source.borrow_mut().is_down = false;
    }
    for id in world.ids() {
        world.node(id).disk.fuse = None;
        world.node(id).folder.is_full.set(false);
        if world
            .node(id)
            .host()
            .is_some_and(|it| matches!(it.phase.get(), Phase::Leaving | Phase::Left))
        {
            close(world, id);
        }
        world.boot(id);
    }
}

fn boot_one(world: &mut World) {
    let down: Vec<_> = world.nodes.iter().filter(|n| n.process.is_none()).map(Node::id).collect();
    if let Some(id) = down.choose(&mut world.random) {
        world.boot(*id);
    }
}

/// A broker's unclean stops since it was last in every ISR.
#[derive(Debug, Clone, Copy)]
pub struct Doubt {
    worst: Harm,
    /// The last to have been registered.
    incarnation: Uuid,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Harm {
    Killed,
    Damaged,
    Wiped,
    PowerCut,
}

/// Takes the harm into account, unless Ferry would promise nothing after it: fewer brokers than
/// `min.insync.replicas` may have lost data. A kill during a start or a shutdown may look like a
/// power cut, so beside one it counts too.
fn allows(world: &mut World, id: NodeId, harm: Harm) -> bool {
    let Some(outside) = &world.outside else { return true };
    let (image, nodes) = (&world.checks.image, &world.nodes);
    world.doubts.retain(|id, doubt| {
        let user = nodes[id.0 as usize].folder.user.get();
        let is_back = user != doubt.incarnation && image.broker(*id).unwrap().incarnation == user;
        let mut states = outside.topics.iter().filter_map(|topic| topic.partition(image));
        let log = &nodes[id.0 as usize].folder.replicas[Topic::Plain as usize].borrow().log;
        !is_back
            || log.hole().is_some()
            || log.is_end_in_doubt
            || states.any(|it| {
                it.isr.len() < MIN_ISR || (it.replicas.contains(id) && !it.isr.contains(id))
            })
    });
    let mut doubts = world.doubts.clone();
    let worst = doubts.get(&id).map_or(harm, |doubt| doubt.worst.max(harm));
    doubts.insert(id, Doubt { worst, incarnation: nodes[id.0 as usize].folder.user.get() });
    let count = |least| doubts.values().filter(|doubt| doubt.worst >= least).count();
    let allowed =
        count(if count(Harm::PowerCut) > 0 { Harm::Killed } else { Harm::Damaged }) < MIN_ISR;
    if allowed {
        trace!("{:?}: {id} is {harm:?}", world.time);
        world.doubts = doubts;
    }
    allowed
}

/// Returns whether it was allowed.
fn crash_broker(world: &mut World, id: NodeId) -> bool {
    let harm = if world.random.random() { Harm::PowerCut } else { Harm::Killed };
    let has_marked_its_boot = |host: &Rc<Host>| {
        host.phase.get() == Phase::Serving
            && host.folder.boot_epoch.get() == Some(host.broker_epoch.get())
    };
    let is_harmless =
        harm == Harm::Killed && world.node(id).host().is_some_and(has_marked_its_boot);
    if world.node(id).process.is_none() || !(is_harmless || allows(world, id, harm)) {
        return false;
    }
    world.crash(id);
    world.node(id).folder.boot_epoch.update(|epoch| epoch.filter(|_| harm == Harm::Killed));
    for replica in &world.node(id).folder.clone().replicas {
        let log = &mut replica.borrow_mut().log;
        log.forget_high_watermark(&mut world.random);
        if harm == Harm::PowerCut && log.lose_power(&mut world.random) {
            world.outside().sights.note(Sight::BatchLost);
        }
    }
    true
}

/// As when a read or the scrubber finds a flipped bit.
fn damage_a_batch(world: &mut World, id: NodeId) {
    if world.node(id).process.is_some() && allows(world, id, Harm::Damaged) {
        let folder = world.node(id).folder.clone();
        folder.replicas[Topic::Plain as usize].borrow_mut().log.lose_a_batch(&mut world.random);
        // The broker goes on, so no new start will show that it is back.
        if world.node(id).host().is_some_and(|host| host.phase.get() == Phase::Serving) {
            world.doubts.entry(id).and_modify(|doubt| doubt.incarnation = Uuid::nil());
        }
    }
}

/// The broker is killed, and its marks still say that it is whole.
fn damage_the_end(world: &mut World, id: NodeId) {
    if world.node(id).process.is_some() && allows(world, id, Harm::Damaged) {
        world.crash(id);
        let folder = world.node(id).folder.clone();
        folder.replicas[Topic::Plain as usize].borrow_mut().log.lose_its_end(&mut world.random);
        world.outside().sights.note(Sight::EndLost);
    }
}

pub fn crash_at_step(world: &mut World, id: NodeId, sight: Option<Sight>) {
    if crash_broker(world, id) {
        sight.into_iter().for_each(|sight| world.outside().sights.note(sight));
        world.boot(id);
    }
}

/// The quorum promises nothing unless a majority keeps its votes and some of the log.
fn wipe(world: &mut World, id: NodeId) {
    let is_whole = |node: &&Node| {
        node.id() != id && node.disk.may_vote() && world.checks.has_committed(&node.disk)
    };
    let whole = world.nodes[..world.voters].iter().filter(is_whole).count();
    if whole > world.voters / 2 && allows(world, id, Harm::Wiped) {
        world.wipe(id);
        world.boot(id);
    }
}

/// As after SIGTERM.
fn retire(world: &mut World, id: NodeId) {
    world.wake(id, Stimulus::Retire);
    let lingering = millis(world.random.random_range(0..200));
    world.run_for(lingering);
    world.crash(id);
}

/// A broker after SIGTERM, which waits only so long for its partitions to be handed over.
fn shut_down(world: &mut World, id: NodeId) {
    let Some(host) = world.node(id).host().cloned() else { return };
    if host.phase.get() == Phase::Serving {
        world.spawn(id, |host| async move { host.phase.set(Phase::Leaving) });
        let patience = millis(world.random.random_range(0..800));
        world.run_while(patience, |_| host.phase.get() != Phase::Left);
        if world.node(id).host().is_some_and(|now| now.incarnation == host.incarnation) {
            close(world, id);
        }
    }
}

fn close(world: &mut World, id: NodeId) {
    let host = world.node(id).host().cloned().unwrap();
    world.wake(id, Stimulus::Retire);
    world.crash(id);
    host.folder.replicas.iter().for_each(|replica| replica.borrow_mut().log.sync());
    host.folder.clean_epoch.set(Some(host.broker_epoch.get()));
    host.outside.sights.note(Sight::CleanShutdown);
}

fn split(world: &mut World, _: NodeId) {
    let mut side = world.ids();
    side.retain(|_| world.random.random());
    world.network.cut.clear();
    world.isolate(&side);
}

fn cut_one_way(world: &mut World, id: NodeId) {
    let other = *world.ids().choose(&mut world.random).unwrap();
    world.network.cut.insert(if world.random.random() { (id, other) } else { (other, id) });
}

fn on_source(world: &mut World, event: impl FnOnce(&mut Source, &mut SmallRng)) {
    let outside = world.outside();
    let source = &mut *outside.source.borrow_mut();
    event(source, &mut world.random);
    let crate::machine::Log { start, high_watermark, end, .. } = source.log;
    trace!("{:?}: source in epoch {}: {start}..{high_watermark}..{end}", world.time, source.epoch);
    outside.checks.borrow_mut().allow_trim(Topic::Mirrored, source.trimmed_to);
}

/// A source without topic ids is re-created only while the copy has a committed batch to tell it by.
fn rewrite_source(world: &mut World) {
    let last_copied = world.outside().checks.borrow().last_committed(Topic::Mirrored);
    on_source(world, |source, random| {
        if !source.is_old {
            source.compact(random);
        } else if last_copied.is_some_and(|mark| source.log.holds(mark)) && random.random() {
            source.recreate();
        }
    });
}

/// What gets a mirror going again from where it stands.
fn carry_on(world: &mut World) {
    let force = world.random.random_bool(0.3);
    match operator::describe(world).map(|partition| partition.state) {
        Some(MirrorState::Paused) => operator::steer(world, SteerAction::Resume),
        Some(MirrorState::Failed) if world.random.random_bool(0.3) => operator::stop(world),
        Some(MirrorState::Failed) if !force => operator::steer(world, SteerAction::Recover),
        Some(MirrorState::Failed | MirrorState::Stopped) => operator::start(world, force),
        _ if Topic::Mirrored.tie(world.image()).is_none() => operator::start(world, false),
        _ => {}
    }
}
