//! Promises of the quorum that random faults would not single out.

use std::time::Duration;

use ferry_raft::{LogView, Position};
use ferry_wire::{LeaderEpoch, NodeId};

use crate::world::{Stimulus, TIMEOUTS, World};
use crate::{faults, for_seeds};

const A_WHILE: Duration = Duration::from_secs(10);
const OBSERVER: NodeId = NodeId(3);

/// Three voters at rest and an observer, with the leader and its two followers.
fn settled(seed: u64) -> (World, NodeId, [NodeId; 2]) {
    let mut world = World::new(seed, 3, 1);
    faults::end(&mut world);
    let leader = world.settle();
    (world, leader, [1, 2].map(|step| NodeId((leader.0 + step) % 3)))
}

fn epoch(world: &mut World, id: NodeId) -> LeaderEpoch {
    world.node(id).running().unwrap().quorum.epoch()
}

#[test]
fn a_new_quorum_elects_with_a_bare_majority() {
    for_seeds(0..20, |seed| {
        let mut world = World::new(seed, 3, 0);
        world.boot(NodeId(0));
        world.boot(NodeId(2));
        world.settle();
    });
}

#[test]
fn a_follower_that_is_cut_off_does_not_unseat_the_leader() {
    for_seeds(0..20, |seed| {
        let (mut world, leader, [follower, _]) = settled(seed);
        let before = epoch(&mut world, leader);
        world.network.cut.insert((leader, follower));
        world.run_for(A_WHILE);
        world.network.cut.clear();
        assert_eq!((world.settle(), epoch(&mut world, follower)), (leader, before));
    });
}

#[test]
fn a_leader_that_is_cut_off_steps_down_and_its_observer_finds_the_next() {
    for_seeds(0..20, |seed| {
        let (mut world, leader, _) = settled(seed);
        world.isolate(&[leader]);
        world.network.cut.retain(|link| ![link.0, link.1].contains(&OBSERVER));
        world.run_for(A_WHILE);
        let [next] = world.leaders()[..] else { panic!("there should be one leader") };
        assert_ne!(next, leader);
        assert_eq!(world.node(OBSERVER).running().unwrap().quorum.leader(), Some(next));
    });
}

#[test]
fn a_leader_that_retires_is_replaced_before_any_time_out() {
    for_seeds(0..20, |seed| {
        let (mut world, leader, _) = settled(seed);
        world.wake(leader, Stimulus::Retire);
        let took = world.run_until("another leads", |world| !world.leaders().is_empty());
        assert!(took < TIMEOUTS.election / 2, "it took {took:?} of simulated time");
    });
}

/// Figure 8 of the Raft paper: a majority has the old record, and a rival could still replace it.
#[test]
fn a_record_of_an_earlier_epoch_does_not_commit_by_itself() {
    for_seeds(0..20, |seed| {
        let (mut world, first, followers) = settled(seed);
        followers.into_iter().for_each(|id| world.node(id).fetch_bytes = 1);
        world.isolate(&[first]);
        world.write();
        world.crash(first);
        world.run_until("a rival leads", |world| !world.leaders().is_empty());
        let rival = world.leaders()[0];
        world.crash(rival);
        world.network.cut.clear();
        world.boot(first);
        assert_eq!(world.settle(), first);
        world.boot(rival);
        world.settle();
    });
}

pub fn assert_wiped_voter_elects_nobody(
    world: &mut World,
    leader: NodeId,
    [wiped, behind]: [NodeId; 2],
) {
    world.crash(behind);
    world.settle();
    world.crash(leader);
    world.wipe(wiped);
    world.boot(wiped);
    world.boot(behind);
    world.run_for(A_WHILE);
    assert_eq!(world.leaders(), []);
    world.boot(leader);
    assert_eq!(world.settle(), leader);
}

#[test]
fn a_wiped_voter_does_not_elect_one_that_lacks_committed_records() {
    for_seeds(0..20, |seed| {
        let (mut world, leader, followers) = settled(seed);
        assert_wiped_voter_elects_nobody(&mut world, leader, followers);
    });
}

#[test]
fn a_wiped_voter_does_not_help_a_deposed_leader_to_commit() {
    for_seeds(0..20, |seed| {
        let (mut world, old, [wiped, other]) = settled(seed);
        // As on a suspended machine, the old leader notices nothing.
        let paused = world.node(old).process.take();
        world.node(old).clock.stop_for(A_WHILE);
        world.run_for(A_WHILE);
        world.node(old).process = paused;
        world.isolate(&[other, OBSERVER]);
        world.wipe(wiped);
        world.boot(wiped);
        let committed = world.checks.committed_end();
        world.write();
        world.run_for(A_WHILE);
        assert_eq!(world.checks.committed_end(), committed);
        faults::end(&mut world);
        world.settle();
    });
}

#[test]
fn two_wiped_voters_do_not_start_afresh_beside_one_that_has_the_log() {
    for_seeds(0..20, |seed| {
        let (mut world, survivor, wiped) = settled(seed);
        wiped.into_iter().for_each(|id| world.wipe(id));
        world.run_for(A_WHILE);
        faults::end(&mut world);
        world.run_for(A_WHILE);
        assert_eq!(world.leaders(), []);
        assert_eq!(world.node(survivor).disk.end(), world.checks.committed_end());
        assert_eq!(world.node(wiped[0]).disk.end(), Position::default());
    });
}
