//! A quorum whose voters change.

use std::collections::BTreeSet;
use std::time::Duration;

use ferry_raft::{LogView, Position, ReplicaKey, VoterChange, VoterHistory, VoterSet, snapshot};
use ferry_wire::{NodeId, Offset, Timestamp};
use rand::Rng;
use uuid::Uuid;

use crate::scenarios::assert_wiped_voter_elects_nobody;
use crate::world::{Stimulus, World};
use crate::{faults, for_seeds};

const NODES: usize = 5;
const A_WHILE: Duration = Duration::from_secs(10);

/// Every node knows every other as a bootstrap server.
fn upgradable(seed: u64, voters: usize) -> World {
    let mut world = World::new(seed, voters, NODES - voters);
    world.nodes.iter_mut().for_each(|node| node.config.bootstrap_servers = NODES);
    world
}

/// As after `format --initial-controllers` on the first nodes, and `--no-initial-controllers` on the rest.
fn dynamic(seed: u64, voters: usize) -> World {
    let mut world = upgradable(seed, voters);
    world.nodes.iter_mut().for_each(|node| node.config.static_voters = VoterSet::default());
    let first = Vec::from_iter(world.ids().into_iter().take(voters));
    first.iter().for_each(|id| format(&mut world, *id, &first));
    world
}

fn format(world: &mut World, id: NodeId, voters: &[NodeId]) {
    let voters = VoterSet::from_iter(voters.iter().map(|id| world.node(*id).config.local.clone()));
    let file =
        snapshot::encode(Position::default(), Timestamp(0), Some(&voters), None, [[0; 0]; 0]);
    world.node(id).disk.voters = VoterHistory::of_snapshot(Offset(0), &file).unwrap();
}

fn settled(seed: u64, voters: usize) -> (World, NodeId) {
    let mut world = dynamic(seed, voters);
    faults::end(&mut world);
    let leader = world.settle();
    (world, leader)
}

fn voters(world: &mut World, id: NodeId) -> VoterSet {
    world.node(id).running().unwrap().quorum.voters().clone()
}

fn change(world: &mut World, change: VoterChange) {
    for leader in world.leaders() {
        world.wake(leader, Stimulus::Change(change.clone()));
    }
}

fn add(world: &mut World, id: NodeId) {
    let voter = world.node(id).config.local.clone();
    change(world, VoterChange::Add(voter));
}

fn is_lost(world: &World, key: ReplicaKey) -> bool {
    !key.admits(world.nodes[key.id.0 as usize].config.local.key)
}

/// Like an operator, it removes a voter whose disk is gone before any other.
fn remove(world: &mut World, id: NodeId) {
    for leader in world.leaders() {
        let voters = voters(world, leader);
        let lost = voters.iter().find(|voter| is_lost(world, voter.key));
        if let Some(voter) = lost.or(voters.with_id(id)) {
            world.wake(leader, Stimulus::Change(VoterChange::Remove(voter.key)));
        }
    }
}

fn give_new_disk(world: &mut World, id: NodeId) {
    world.wipe(id);
    world.checks.replaced(id);
    world.node(id).config.local.key.directory = Uuid::from_u128(world.random.random());
}

/// The quorum promises nothing unless each set that may yet count keeps a majority.
fn replace_disk(world: &mut World, id: NodeId) {
    let committed = world.checks.committed_end();
    let survives = |voters: &VoterSet| {
        let is_whole = |key: &ReplicaKey| {
            key.id != id && !is_lost(world, *key) && world.nodes[key.id.0 as usize].disk.may_vote()
        };
        voters.iter().map(|voter| voter.key).filter(is_whole).count() > voters.len() / 2
    };
    let mut holders =
        world.nodes.iter().map(|node| &node.disk).filter(|disk| disk.holds(committed));
    let is_safe = holders.all(|disk| {
        let later =
            disk.voters.before(disk.end().offset).take_while(|(end, _)| *end > committed.offset);
        disk.voters.at(committed.offset.max(disk.start().offset)).is_some_and(survives)
            && later.map(|(_, voters)| voters).all(survives)
    });
    if is_safe && committed.offset > Offset(0) {
        give_new_disk(world, id);
        world.node(id).config.static_voters = VoterSet::default();
        world.boot(id);
    }
}

#[test]
fn the_quorum_is_safe_while_its_voters_change_under_faults() {
    let changes: [(u32, faults::Fault); 4] = [
        (20, add),
        (12, remove),
        (8, |world, _| change(world, VoterChange::Upgrade { validate_only: false })),
        (3, replace_disk),
    ];
    let (mut sizes, mut replaced) = (BTreeSet::new(), 0);
    for_seeds(0..100, |seed| {
        let first = [1, 3, 2][seed as usize % 3];
        let mut world = if seed % 4 == 0 { upgradable(seed, first) } else { dynamic(seed, first) };
        faults::end(&mut world);
        faults::run(&mut world, &changes);
        faults::end(&mut world);
        let leader = world.settle();
        sizes.insert(voters(&mut world, leader).len());
        replaced += world.nodes.iter().map(|node| node.disk.counts.wipes).sum::<usize>();
    });
    assert!(sizes.len() >= NODES - 1 && replaced > 0, "too little has happened: {sizes:?}");
}

#[test]
fn a_quorum_of_one_grows_to_three_and_outlives_the_first() {
    for_seeds(0..20, |seed| {
        let (mut world, first) = settled(seed, 1);
        for id in [1, 2].map(NodeId) {
            add(&mut world, id);
            world.settle();
        }
        world.crash(first);
        let leader = world.settle();
        assert_eq!(voters(&mut world, leader).ids(), [0, 1, 2].map(NodeId));
    });
}

#[test]
fn a_leader_that_removes_itself_hands_over_and_follows() {
    for_seeds(0..20, |seed| {
        let (mut world, first) = settled(seed, 2);
        remove(&mut world, first);
        let leader = world.settle();
        assert_eq!(voters(&mut world, first).ids(), [leader]);
        assert_ne!(leader, first);
    });
}

#[test]
fn a_removal_that_only_the_removed_leader_has_does_not_end_the_quorum() {
    for_seeds(0..20, |seed| {
        let (mut world, first) = settled(seed, 2);
        world.isolate(&[first]);
        remove(&mut world, first);
        world.crash(first);
        faults::end(&mut world);
        world.run_for(A_WHILE);
        assert_ne!(world.settle(), first);
    });
}

#[test]
fn no_change_is_made_that_would_leave_most_voters_down() {
    for_seeds(0..20, |seed| {
        let (mut world, leader) = settled(seed, 3);
        let [down, up] = [1, 2].map(|step| NodeId((leader.0 + step) % 3));
        world.crash(down);
        world.crash(NodeId(3));
        world.run_for(A_WHILE);
        remove(&mut world, up);
        add(&mut world, NodeId(3));
        assert_eq!(voters(&mut world, leader).len(), 3);
        remove(&mut world, down);
        assert_eq!(voters(&mut world, leader).len(), 2);
        world.settle();
    });
}

#[test]
fn a_voter_that_slept_through_every_change_finds_the_leader() {
    for_seeds(0..20, |seed| {
        let (mut world, _) = settled(seed, 3);
        world.crash(NodeId(0));
        for (step, id) in
            [(remove as faults::Fault, 0), (add, 3), (add, 4), (remove, 1), (remove, 2)]
        {
            world.settle();
            step(&mut world, NodeId(id));
        }
        world.settle();
        [1, 2].into_iter().for_each(|id| world.crash(NodeId(id)));
        world.boot(NodeId(0));
        world.settle();
        assert_eq!(voters(&mut world, NodeId(0)).ids(), [3, 4].map(NodeId));
    });
}

#[test]
fn a_new_disk_that_is_formatted_alone_joins_the_quorum_that_exists() {
    for_seeds(0..20, |seed| {
        let (mut world, _) = settled(seed, 3);
        give_new_disk(&mut world, NodeId(0));
        format(&mut world, NodeId(0), &[NodeId(0)]);
        world.boot(NodeId(0));
        assert_ne!(world.settle(), NodeId(0));
        assert_eq!(voters(&mut world, NodeId(0)).len(), 3);
    });
}

#[test]
fn a_voter_that_lost_its_log_but_not_its_directory_id_elects_nobody() {
    for_seeds(0..20, |seed| {
        let (mut world, leader) = settled(seed, 3);
        let followers = [1, 2].map(|step| NodeId((leader.0 + step) % 3));
        assert_wiped_voter_elects_nobody(&mut world, leader, followers);
    });
}

#[test]
fn a_voter_that_has_moved_is_listed_at_its_new_address() {
    let (mut world, leader) = settled(0, 3);
    let moved = NodeId((leader.0 + 1) % 3);
    world.crash(moved);
    world.node(moved).config.local.endpoints[0].port = 1;
    world.boot(moved);
    world.settle();
    change(&mut world, VoterChange::Refresh);
    world.settle();
    assert_eq!(voters(&mut world, NodeId(4)).with_id(moved).unwrap().endpoints[0].port, 1);
}
