//! What goes wrong, and when.

use std::time::Duration;

use ferry_wire::NodeId;
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::network::Weather;
use crate::world::{Node, Stimulus, World};

const DURATION: Duration = Duration::from_secs(25);

/// Each is given a victim, which it may ignore.
pub type Fault = fn(&mut World, NodeId);

/// Those that weigh less than 8 may be left out of a run, so that the others get to go deep.
const FAULTS: &[(u32, Fault)] = &[
    (30, |world, _| world.write()),
    (15, |world, _| boot_one(world)),
    (12, |world, _| world.network.cut.clear()),
    (6, |world, id| {
        world.crash(id);
        world.boot(id);
    }),
    (4, |world, id| world.crash(id)),
    (4, |world, id| world.isolate(&[id])),
    (4, take_snapshot),
    (3, |world, id| world.node(id).disk.fuse = Some(world.random.random_range(0..4))),
    (3, cut_one_way),
    (2, split),
    (2, retire),
    (2, |world, id| world.node(id).frozen_until = world.time + up_to(world, 4000)),
];

fn up_to(world: &mut World, millis: u64) -> Duration {
    Duration::from_millis(world.random.random_range(0..millis))
}

/// `more` are the faults that only one kind of quorum can have.
pub fn run(world: &mut World, more: &[(u32, Fault)]) {
    let mut chance = |most: f64| [0.0, most / 5.0, most][world.random.random_range(0..3)];
    world.network.weather =
        Weather { loss: chance(0.15), repetition: chance(0.15), long_delay: chance(0.1) };
    let weigh = |&(weight, fault): &(u32, Fault)| {
        (weight * world.random.random_range(u32::from(weight >= 8)..=3), fault)
    };
    let faults = Vec::from_iter(FAULTS.iter().chain(more).map(weigh));
    while world.time < DURATION {
        let (_, fault) = faults.choose_weighted(&mut world.random, |(weight, _)| *weight).unwrap();
        let leader = world.leaders().pop().filter(|_| world.random.random_bool(0.4));
        let victim = leader.unwrap_or_else(|| *world.ids().choose(&mut world.random).unwrap());
        fault(world, victim);
        // The moments just after a change of leader are the delicate ones.
        let (leaders, pause) = (world.leaders(), up_to(world, 300));
        world.run_while(pause, |world| world.leaders() == leaders);
        if world.leaders() != leaders {
            let pause = up_to(world, 60);
            world.run_for(pause);
        }
    }
}

pub fn end(world: &mut World) {
    world.network.weather = Weather::default();
    world.network.cut.clear();
    for id in world.ids() {
        world.node(id).disk.fuse = None;
        world.boot(id);
    }
}

fn take_snapshot(world: &mut World, id: NodeId) {
    let keep_previous = world.random.random();
    let Node { process, disk, .. } = world.node(id);
    if let Some(process) = process {
        process.take_snapshot(disk, keep_previous);
    }
}

fn boot_one(world: &mut World) {
    let down: Vec<_> = world.nodes.iter().filter(|n| n.process.is_none()).map(Node::id).collect();
    if let Some(id) = down.choose(&mut world.random) {
        world.boot(*id);
    }
}

/// The quorum promises nothing unless a majority keeps its votes and some of the log.
pub fn wipe(world: &mut World, id: NodeId) {
    let is_whole = |node: &&Node| {
        node.id() != id && node.disk.may_vote() && world.checks.has_committed(&node.disk)
    };
    let whole = world.nodes[..world.voters].iter().filter(is_whole).count();
    if whole > world.voters / 2 {
        world.wipe(id);
        world.boot(id);
    }
}

/// As after SIGTERM.
fn retire(world: &mut World, id: NodeId) {
    world.wake(id, Stimulus::Retire);
    let lingering = up_to(world, 200);
    world.run_for(lingering);
    world.crash(id);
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
