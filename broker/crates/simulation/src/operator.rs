//! What clients and the operator do.

use std::rc::Rc;

use ferry_metadata::records::{Mirror, TopicSelection};
use ferry_metadata::{ClusterImage, Controller, NewTopic, Placement};
use ferry_mirror::OnTrim;
use ferry_mirror::calls::{Change, FoundTopic, Start, Steer};
use ferry_wire::mirror::{MirrorSetting, MirroredPartition, SteerAction};
use ferry_wire::{ApiError, NodeId, Offset, Timestamp, TopicId};
use rand::Rng;
use rand::seq::SliceRandom;

use crate::Workload;
use crate::drivers::{self, Host, MIRROR, MirrorSettings, Outside, Topic};
use crate::source::Source;
use crate::world::World;

const REPLICAS: usize = 3;

/// Three voters and an observer, all brokers, with the workload's first topic.
pub fn found_cluster(seed: u64, workload: Workload) -> World {
    let mut world = World::new(seed, 3, 1);
    let topics: &[_] = match workload {
        Workload::Mirroring => &[Topic::MirrorStates, Topic::Mirrored],
        _ => &[Topic::Plain],
    };
    let on_trim = if world.random.random() { OnTrim::Follow } else { OnTrim::Fail };
    world.outside = Some(Rc::new(Outside {
        topics,
        source: Source::new(&mut world.random).into(),
        mirror: MirrorSettings { on_trim, follow_unclean: world.random.random_bool(0.7) }.into(),
        checks: Default::default(),
        sights: Default::default(),
        stalls: Default::default(),
        upsets: Default::default(),
    }));
    world.ids().into_iter().for_each(|id| world.boot(id));
    world.run_until("every broker serves", |world| world.image().live_brokers().count() == 4);
    let (topic, placement) = (topics[0], Placement::Manual(vec![pick_replicas(&mut world)]));
    let new = NewTopic { name: topic.name(), id: topic.id(), placement, configs: [].into() };
    let source = MirrorSetting { key: "bootstrap.servers".into(), value: "source:1".into() };
    let mirror = Mirror {
        name: MIRROR.into(),
        settings: vec![source],
        source_cluster_id: Some("source".into()),
        selections: Vec::new(),
    };
    ask(&mut world, move |controller| {
        controller.create_topic(&new)?;
        controller.create_mirror(mirror.clone()).map(drop)
    });
    world.run_until("the topic exists", |world| topic.partition(world.image()).is_some());
    if workload == Workload::Mirroring {
        start(&mut world, false);
    }
    world
}

fn pick_replicas(world: &mut World) -> Vec<NodeId> {
    let mut ids = world.ids();
    ids.shuffle(&mut world.random);
    ids.truncate(REPLICAS);
    ids
}

/// Offers a decision to each node that believes that it leads the quorum.
pub fn ask(
    world: &mut World,
    decision: impl Fn(&mut Controller) -> Result<(), ApiError> + 'static,
) {
    let decision = Rc::new(decision);
    for leader in world.leaders() {
        let decision = decision.clone();
        world.spawn(leader, |host| async move {
            let _may_be_deposed = drivers::decide(&host, &*decision).await;
        });
    }
}

/// The brokers that believe that they lead.
pub fn leaders(world: &World, topic: Topic) -> Vec<Rc<Host>> {
    let hosts = world.nodes.iter().filter_map(|node| node.host());
    hosts.filter(|host| host.replica(topic).leader.is_some()).cloned().collect()
}

/// The one that the controller has chosen, if it knows that.
pub fn leader(world: &World, topic: Topic) -> Option<Rc<Host>> {
    let state = topic.partition(world.image())?;
    let host = world.nodes.get(usize::try_from(state.leader.0).ok()?)?.host()?;
    let knows = host.replica(topic).leader.as_ref()?.partition().leader_epoch == state.leader_epoch;
    knows.then(|| host.clone())
}

pub fn produce(world: &mut World, topic: Topic) {
    for host in leaders(world, topic) {
        let values = (0..world.random.random_range(1..4)).map(|_| world.random.random()).collect();
        world.spawn(host.id, |host| async move {
            let _refusals_are_expected = drivers::produce(host, topic, values).await;
        });
    }
}

pub fn delete_records(world: &mut World) {
    if let Some(host) = leader(world, Topic::Plain) {
        let log = &mut host.replica(Topic::Plain).log;
        log.advance_start(Offset(world.random.random_range(0..=log.end.0)));
        host.outside.checks.borrow_mut().allow_trim(Topic::Plain, log.start);
    }
}

pub fn reassign(world: &mut World) {
    let topics = world.outside().topics;
    let topic = topics[world.random.random_range(0..topics.len())];
    let (target, cancel) = (pick_replicas(world), world.random.random_bool(0.3));
    ask(world, move |controller| match cancel {
        true => controller.cancel_reassignment(topic.id(), 0),
        false => controller.reassign(topic.id(), 0, &target, false),
    });
}

fn change(world: &mut World, change: Change) {
    ask(world, move |controller| change.clone().decide(controller, MIRROR).map(drop));
}

pub fn start(world: &mut World, force: bool) {
    let (topic, outside) = (Topic::Mirrored, world.outside());
    let source = outside.source.borrow();
    let found = FoundTopic {
        name: topic.name(),
        id: if source.is_old { TopicId::NONE } else { topic.id() },
        spare_id: topic.id(),
        leader_epochs: vec![source.epoch],
        replication_factor: REPLICAS as i16,
        ..FoundTopic::default()
    };
    drop(source);
    let selection = TopicSelection { include: topic.name(), exclude: String::new() };
    let (reused, topics) = (vec![topic.name()], vec![found]);
    change(world, Change::Start(Start { selection, force, reused, now: Timestamp(0), topics }));
}

pub fn stop(world: &mut World) {
    change(world, Change::Stop(None));
}

pub fn steer(world: &mut World, action: SteerAction) {
    change(world, Change::Steer(Steer { action, topics: None }));
}

pub fn is_stopped(image: &ClusterImage) -> bool {
    Topic::Mirrored.tie(image).is_some_and(|tie| tie.is_stopped())
}

/// The source mirrors some of the stopped topic and takes over, and the topic follows it again.
pub fn fail_back(world: &mut World) {
    let Some(host) = leader(world, Topic::Mirrored) else { return };
    {
        let (mut replica, mut source) =
            (host.replica(Topic::Mirrored), host.outside.source.borrow_mut());
        if source.is_old || replica.is_mirrored() || !is_stopped(world.image()) {
            return;
        }
        let (leader, log) = replica.leading().unwrap();
        let cut = (log.high_watermark + -world.random.random_range(0..6)).max(log.start);
        trace!("the source takes over at {cut}");
        source.take_over(log, leader.partition().leader_epoch, cut);
    }
    start(world, false);
}

pub fn describe(world: &World) -> Option<MirroredPartition> {
    leader(world, Topic::Mirrored).and_then(|host| host.mirrors.describe(&host))
}
