//! What goes wrong, and when.

use std::time::Duration;

use ferry_raft::Input;
use ferry_wire::NodeId;
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::network::Weather;
use crate::node::{Node, Stimulus};
use crate::world::World;

/// Each is given a victim, which it may ignore.
type Event = fn(&mut World, NodeId);

const EVENTS: &[(u32, Event)] = &[
    (30, |world, _| world.write()),
    (15, |world, _| boot_one(world)),
    (4, |world, id| world.crash(id)),
    (6, |world, id| {
        world.crash(id);
        world.boot(id);
    }),
    (3, |world, id| world.node(id).disk.fuse = Some(world.random.random_range(0..4))),
    (3, wipe),
    (2, retire),
    (4, |world, id| world.isolate(&[id])),
    (3, split),
    (3, cut_one_way),
    (8, |world, _| world.network.cut.clear()),
    (4, |world, id| {
        let keep_previous = world.random.random();
        world.node(id).take_snapshot(keep_previous);
    }),
];

/// One run's mix. Each run leaves some faults out, so that the others get to go deep.
pub struct Faults(Vec<(u32, Event)>);

impl Faults {
    pub fn choose(world: &mut World) -> Self {
        let mut chance = |most: f64| [0.0, most / 5.0, most][world.random.random_range(0..3)];
        world.network.weather =
            Weather { loss: chance(0.15), repetition: chance(0.15), long_delay: chance(0.1) };
        let weigh = |&(weight, event): &(u32, Event)| {
            let least = u32::from(weight >= 8);
            (weight * world.random.random_range(least..4), event)
        };
        Self(EVENTS.iter().map(weigh).collect())
    }

    pub fn disturb(&self, world: &mut World) {
        let (_, event) = self.0.choose_weighted(&mut world.random, |(weight, _)| *weight).unwrap();
        let (leaders, all) = (world.leaders(), world.ids());
        let victims =
            if !leaders.is_empty() && world.random.random_bool(0.4) { &leaders } else { &all };
        let victim = *victims.choose(&mut world.random).unwrap();
        event(world, victim);

        // The moments just after a change of leader are the delicate ones.
        let (leaders, pause) = (world.leaders(), world.random.random_range(0..300));
        world.run_while(Duration::from_millis(pause), |world| world.leaders() == leaders);
        if world.leaders() != leaders {
            let pause = world.random.random_range(0..60);
            world.run_for(Duration::from_millis(pause));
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

fn boot_one(world: &mut World) {
    let down: Vec<_> = world.nodes.iter().filter(|n| n.process.is_none()).map(Node::id).collect();
    if let Some(id) = down.choose(&mut world.random) {
        world.boot(*id);
    }
}

/// The quorum promises nothing unless a majority keeps its votes and some of the log.
fn wipe(world: &mut World, id: NodeId) {
    let is_whole = |node: &&Node| {
        node.id() != id && node.disk.may_vote() && world.checks.has_committed(&node.disk)
    };
    if world.nodes[..world.voters].iter().filter(is_whole).count() > world.voters / 2 {
        world.wipe(id);
        world.boot(id);
    }
}

/// As after SIGTERM.
fn retire(world: &mut World, id: NodeId) {
    world.wake(id, Stimulus::Input(Input::Retire));
    let lingering = Duration::from_millis(world.random.random_range(0..200));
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
