//! What clients and the operator must find once the faults have ended.

use ferry_mirror::OnTrim;
use ferry_wire::mirror::{DesiredState, MirrorState, SteerAction};
use ferry_wire::{LeaderEpoch, NodeId, Offset};

use crate::drivers::{MirrorSettings, Topic, millis};
use crate::machine::{Log, Mark};
use crate::operator::{describe, is_stopped, leader, produce, start, steer, stop};
use crate::source::Source;
use crate::world::World;

/// Does `attempt` until it returns true.
fn insist(world: &mut World, what: &str, mut attempt: impl FnMut(&mut World) -> bool) {
    let done = (0..200).any(|_| {
        attempt(world) || {
            world.run_for(millis(400));
            false
        }
    });
    assert!(done, "no progress: gave up waiting until {what}");
}

pub fn finish_replication(world: &mut World) {
    write_and_compare(world, Topic::Plain);
}

/// Does what the failure messages say until the copy is complete, and then takes the topic over.
pub fn finish_mirroring(world: &mut World) {
    let outside = world.outside();
    outside.mirror.set(MirrorSettings { on_trim: OnTrim::Fail, follow_unclean: true });
    outside.source.borrow_mut().write(&mut world.random);
    outside.source.borrow_mut().commit();
    let mut recoveries = 0;
    insist(world, "the copy is complete", |world| {
        let desired = Topic::Mirrored.tie(world.image()).map(|tie| tie.desired);
        match (desired, describe(world)) {
            (Some(DesiredState::Stopped), Some(partition)) if partition.needs_operator => {
                steer(world, SteerAction::Recover);
            }
            (None | Some(DesiredState::Stopped), _) => start(world, true),
            (Some(DesiredState::Paused), _) => steer(world, SteerAction::Resume),
            (_, Some(partition)) if partition.needs_operator => {
                recoveries += 1;
                if recoveries % 3 == 0 { stop(world) } else { steer(world, SteerAction::Recover) }
            }
            (_, Some(partition)) if partition.state == MirrorState::Mirroring => {
                let host = leader(world, Topic::Mirrored).unwrap();
                let (copy, source) = (&host.replica(Topic::Mirrored).log, outside.source.borrow());
                return copy.high_watermark == source.log.end && is_copy_of(copy, &source);
            }
            _ => {}
        }
        false
    });
    insist(world, "the mirror has stopped", |world| {
        stop(world);
        is_stopped(world.image())
    });
    let cut = Topic::Mirrored.tie(world.image()).unwrap().cuts[0];
    assert_eq!(cut.offset, outside.source.borrow().log.end, "the stop recorded another cut");
    write_and_compare(world, Topic::Mirrored);
    compare_replicas(world, Topic::MirrorStates);
}

/// The copy keeps what the source has compacted since.
fn is_copy_of(copy: &Log, source: &Source) -> bool {
    // Without topic ids, a copy that holds no batch has no way to tell that its source is another.
    let from = source.log.start.max(if source.was_recreated { copy.start } else { Offset(0) });
    let ours =
        copy.marks(from).filter(|it| source.log.holds(*it) || !source.compacted.contains(it));
    ours.eq(source.log.marks(from))
}

fn write_and_compare(world: &mut World, topic: Topic) {
    let outside = world.outside();
    let before = outside.checks.borrow().last_acknowledged(topic);
    insist(world, "a write is acknowledged", |world| {
        outside.checks.borrow().last_acknowledged(topic) != before || {
            produce(world, topic);
            false
        }
    });
    compare_replicas(world, topic);
}

fn compare_replicas(world: &mut World, topic: Topic) {
    insist(world, "every replica is in sync", |world| {
        let state = topic.partition(world.image()).unwrap();
        let log = |id: &NodeId| world.nodes[id.0 as usize].folder.replicas[topic as usize].borrow();
        let is_whole = |id| {
            state.isr.contains(id)
                && log(id).log.hole().is_none()
                && log(id).log.end == log(&state.leader).log.end
        };
        !state.is_reassigning()
            && state.leader != NodeId::NONE
            && state.replicas.iter().all(is_whole)
    });
    let state = topic.partition(world.image()).unwrap();
    let replica = |id: &NodeId| world.nodes[id.0 as usize].folder.replicas[topic as usize].borrow();
    let (leaders, outside) = (&replica(&state.leader).log, world.outside());
    // One leader may have copied a stretch before the source compacted it, and the next one after.
    let is_lasting = |mark: &Mark| {
        let overlaps = |gone: &Mark| gone.base < mark.next && mark.base < gone.next;
        topic != Topic::Mirrored || !outside.source.borrow().compacted.iter().any(overlaps)
    };
    for follower in state.replicas.iter().map(replica) {
        let from = follower.log.start.max(leaders.start);
        let [ours, theirs] =
            [&follower.log, leaders].map(|log| Vec::from_iter(log.marks(from).filter(is_lasting)));
        assert_eq!(ours, theirs, "replicas of {topic:?} differ");
        let (checks, source) = (outside.checks.borrow(), outside.source.borrow());
        checks.holds_committed(topic, LeaderEpoch(i32::MAX), &follower.log, &source);
    }
}
