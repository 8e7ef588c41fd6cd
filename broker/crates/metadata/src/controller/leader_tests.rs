//! Who leads, as brokers fail, return and are reassigned.

use ferry_wire::{NodeId, TopicId};
use kafka_protocol::ResponseError;
use uuid::Uuid;

use super::tests::{Start, decide, start_broker, topic};
use super::*;
use crate::records::{Broker, Partition, ReplicaHealth};

const ID: TopicId = TopicId(Uuid::from_u128(100));

fn ids(numbers: &[i32]) -> Vec<NodeId> {
    numbers.iter().copied().map(NodeId).collect()
}

/// Four brokers, and one partition on the first three with `min.insync.replicas=2`.
struct Cluster(ClusterImage);

impl Cluster {
    fn new() -> Self {
        let mut image = ClusterImage::default();
        (1..=4).for_each(|id| start_broker(&mut image, NodeId(id), Start::Wiped));
        let configs = [(MIN_INSYNC_REPLICAS.into(), "2".into())].into();
        let new = NewTopic {
            placement: Placement::Manual(vec![ids(&[1, 2, 3])]),
            configs,
            ..topic("t", 100, 1)
        };
        decide(&mut image, |controller| controller.create_topic(&new)).unwrap();
        Self(image)
    }

    fn partition(&self) -> &Partition {
        &self.0.topic("t").unwrap().partitions[0]
    }

    fn fence(&mut self, numbers: &[i32]) {
        decide(&mut self.0, |controller| {
            ids(numbers).into_iter().for_each(|id| controller.fence_broker(id))
        });
    }

    /// Returns the leader afterwards.
    fn start(&mut self, id: i32, start: Start) -> i32 {
        start_broker(&mut self.0, NodeId(id), start);
        self.partition().leader.0
    }

    fn change(&self, isr: &[i32]) -> IsrChange {
        let Partition { leader_epoch, partition_epoch, .. } = *self.partition();
        IsrChange {
            topic_id: ID,
            index: 0,
            leader_epoch,
            partition_epoch,
            isr: isr.iter().map(|id| (NodeId(*id), None)).collect(),
        }
    }

    fn alter(&mut self, change: &IsrChange) -> Result<(), ResponseError> {
        let leader = self.partition().leader;
        decide(&mut self.0, |controller| controller.alter_partition(leader, change))
            .map(drop)
            .map_err(|error| error.kind)
    }
}

#[test]
fn a_crashed_or_wiped_leader_waits_for_a_whole_replica() {
    for start in [Start::AfterCrash, Start::Wiped] {
        let mut cluster = Cluster::new();
        cluster.fence(&[3, 2, 1]);
        assert_eq!(cluster.partition().eligible, ids(&[2, 1]));
        assert_eq!(cluster.start(1, start), -1);
        assert_eq!(cluster.start(3, Start::Clean), -1, "records committed after broker 3 left");
        assert_eq!(cluster.start(2, Start::Clean), 2);
    }
}

#[test]
fn when_all_have_crashed_the_last_leader_wins_unless_it_lost_its_disk() {
    for (start, leader) in [(Start::AfterCrash, 1), (Start::Wiped, 2)] {
        let mut cluster = Cluster::new();
        cluster.fence(&[3, 2, 1]);
        assert_eq!(cluster.start(2, Start::AfterCrash), -1);
        assert_eq!(cluster.start(1, start), leader);
    }
}

#[test]
fn only_an_unclean_election_revives_a_partition_whose_whole_replicas_are_gone() {
    let mut cluster = Cluster::new();
    cluster.fence(&[3, 2, 1]);
    cluster.start(3, Start::Clean);
    cluster.start(1, Start::Wiped);
    decide(&mut cluster.0, |controller| controller.elect_unclean_leaders(false));
    assert_eq!(cluster.partition().leader, NodeId::NONE);
    decide(&mut cluster.0, |controller| controller.elect_leader(ID, 0, Election::Unclean)).unwrap();
    assert_eq!((cluster.partition().leader.0, &cluster.partition().eligible), (3, &vec![]));
}

#[test]
fn a_lower_minimum_ends_eligibility() {
    let mut cluster = Cluster::new();
    cluster.alter(&cluster.change(&[1])).unwrap();
    assert_eq!(cluster.partition().eligible, ids(&[2, 3]));
    let lower = [(MIN_INSYNC_REPLICAS.into(), ConfigChange::Set("1".into()))];
    decide(&mut cluster.0, |controller| {
        controller.alter_configs(&Resource::Topic("t".into()), lower)
    })
    .unwrap();
    assert_eq!(cluster.partition().eligible, []);
}

#[test]
fn stale_and_unsound_isr_changes_are_refused() {
    let mut cluster = Cluster::new();
    let (stale, old_epoch) = (cluster.change(&[1, 2]), cluster.0.broker(NodeId(3)).unwrap().epoch);
    cluster.start(3, Start::Wiped);
    assert_eq!(cluster.alter(&stale), Err(ResponseError::InvalidUpdateVersion));
    for isr in [&[2][..], &[1, 1], &[1, 4]] {
        assert_eq!(cluster.alter(&cluster.change(isr)), Err(ResponseError::InvalidRequest));
    }
    let mut before_the_wipe = cluster.change(&[1, 2, 3]);
    before_the_wipe.isr[2].1 = Some(old_epoch);
    assert_eq!(cluster.alter(&before_the_wipe), Err(ResponseError::IneligibleReplica));
    cluster.fence(&[1]);
    assert_eq!(cluster.alter(&stale), Err(ResponseError::FencedLeaderEpoch));
}

#[test]
fn a_controlled_shutdown_hands_over_first_and_the_lead_comes_back() {
    let mut cluster = Cluster::new();
    let epoch = cluster.0.broker(NodeId(1)).unwrap().epoch;
    let beat = Heartbeat {
        broker: NodeId(1),
        epoch,
        metadata_offset: epoch,
        want_fence: false,
        want_shut_down: true,
    };
    for should_shut_down in [false, true] {
        assert_eq!(
            decide(&mut cluster.0, |controller| controller.heartbeat(&beat))
                .unwrap()
                .should_shut_down,
            should_shut_down
        );
        assert_eq!((cluster.partition().leader.0, &cluster.partition().isr), (2, &ids(&[2, 3])));
    }
    cluster.start(1, Start::Clean);
    cluster.alter(&cluster.change(&[2, 3, 1])).unwrap();
    decide(&mut cluster.0, Controller::elect_preferred_leaders);
    assert_eq!(cluster.partition().leader, NodeId(1));
}

#[test]
fn a_second_broker_with_the_same_id_is_refused_while_the_first_lives() {
    let mut cluster = Cluster::new();
    let twin = Broker {
        id: NodeId(1),
        incarnation: Uuid::new_v4(),
        log_dirs: vec![Uuid::new_v4()],
        ..Broker::default()
    };
    let refusal = decide(&mut cluster.0, |controller| controller.register_broker(twin, None, true))
        .unwrap_err();
    assert_eq!(refusal.kind, ResponseError::DuplicateBrokerRegistration);
}

#[test]
fn old_replicas_go_only_once_the_new_ones_are_in_sync() {
    let mut cluster = Cluster::new();
    let reassign = |cluster: &mut Cluster| {
        decide(&mut cluster.0, |controller| controller.reassign(ID, 0, &ids(&[4, 2, 3]), false))
            .unwrap()
    };
    reassign(&mut cluster);
    assert_eq!(
        (cluster.partition().leader.0, &cluster.partition().replicas),
        (1, &ids(&[4, 2, 3, 1]))
    );
    decide(&mut cluster.0, |controller| controller.cancel_reassignment(ID, 0)).unwrap();
    assert_eq!(cluster.partition().replicas, ids(&[2, 3, 1]));
    reassign(&mut cluster);
    cluster.alter(&cluster.change(&[1, 2, 3, 4])).unwrap();
    let partition = cluster.partition();
    assert_eq!(
        (partition.leader.0, &partition.replicas, partition.is_reassigning()),
        (4, &ids(&[4, 2, 3]), false)
    );
}

#[test]
fn a_reassignment_is_not_cancelled_while_a_new_replica_makes_up_the_minimum() {
    let mut cluster = Cluster::new();
    let cancel = |controller: &mut Controller| controller.cancel_reassignment(ID, 0);
    decide(&mut cluster.0, |controller| controller.reassign(ID, 0, &ids(&[4, 2, 3]), false))
        .unwrap();
    cluster.alter(&cluster.change(&[1, 4])).unwrap();
    let refusal = decide(&mut cluster.0, cancel).unwrap_err();
    assert_eq!(refusal.kind, ResponseError::InvalidReplicaAssignment);
}

#[test]
fn a_replica_that_only_crashed_outlasts_the_disk_of_the_one_elected_before_it() {
    let mut cluster = Cluster::new();
    cluster.fence(&[3, 2, 1]);
    cluster.start(2, Start::AfterCrash);
    assert_eq!(cluster.start(1, Start::AfterCrash), 1);
    assert_eq!(cluster.start(1, Start::Wiped), 2);
}

#[test]
fn a_partition_created_below_its_minimum_outlasts_its_first_leader() {
    let mut cluster = Cluster::new();
    cluster.fence(&[2, 3]);
    let new = NewTopic {
        placement: Placement::Manual(vec![ids(&[1, 2, 3])]),
        configs: [(MIN_INSYNC_REPLICAS.into(), "2".into())].into(),
        ..topic("new", 101, 1)
    };
    decide(&mut cluster.0, |controller| controller.create_topic(&new)).unwrap();
    cluster.start(1, Start::Wiped);
    cluster.start(3, Start::Clean);
    assert_eq!(cluster.0.topic("new").unwrap().partitions[0].leader, NodeId(3));
}

#[test]
fn a_deposed_controller_does_not_call_a_newer_registration_stale() {
    let mut cluster = Cluster::new();
    let (deposed, old) = (Controller::new(&cluster.0), cluster.0.broker(NodeId(1)).unwrap().epoch);
    cluster.start(1, Start::Clean);
    let new = cluster.0.broker(NodeId(1)).unwrap().epoch;
    let refusal = |by: &Controller, epoch| by.broker_in_epoch(NodeId(1), epoch).unwrap_err().kind;
    assert_eq!(refusal(&deposed, new), ResponseError::NotController);
    assert_eq!(refusal(&Controller::new(&cluster.0), old), ResponseError::StaleBrokerEpoch);
}

#[test]
fn replicas_spread_over_racks() {
    let mut image = ClusterImage::default();
    for (id, rack) in (1..).zip(["a", "a", "a", "b", "c"]) {
        let broker = Broker { id: NodeId(id), rack: Some(rack.into()), ..Broker::default() };
        image.replay(&Record::RegisterBroker(broker)).unwrap();
    }
    let new = NewTopic {
        placement: Placement::Spread { partitions: 20, replication_factor: 3 },
        ..topic("t", 100, 1)
    };
    decide(&mut image, |controller| controller.create_topic(&new)).unwrap();
    for partition in &image.topic("t").unwrap().partitions {
        assert!(
            partition.replicas.contains(&NodeId(4)) && partition.replicas.contains(&NodeId(5)),
            "{partition:?}"
        );
    }
}

impl Cluster {
    /// Returns the leader and the ISR afterwards.
    fn report(&mut self, id: i32, health: ReplicaHealth) -> (i32, Vec<NodeId>) {
        let directory = health.directory(Uuid::from_u128(500));
        decide(&mut self.0, |it| it.assign_replica(NodeId(id), (ID, 0), directory)).unwrap();
        (self.partition().leader.0, self.partition().isr.clone())
    }

    fn ask_for(&mut self, isr: &[i32]) -> Result<i32, ResponseError> {
        self.alter(&self.change(isr)).map(|()| self.partition().leader.0)
    }
}

#[test]
fn an_offline_replica_leads_only_while_no_online_one_can() {
    let mut cluster = Cluster::new();
    assert_eq!(cluster.report(1, ReplicaHealth::Offline), (2, ids(&[2, 3])));
    assert_eq!(cluster.ask_for(&[1, 2, 3]), Err(ResponseError::IneligibleReplica));
    assert_eq!(cluster.report(2, ReplicaHealth::Offline), (3, ids(&[3])));
    assert_eq!(cluster.report(3, ReplicaHealth::Offline), (3, ids(&[3])));
    // The first has missed writes, so it must catch up before it takes over.
    assert_eq!(cluster.report(1, ReplicaHealth::Online), (3, ids(&[3])));
    assert_eq!(cluster.ask_for(&[3, 1]), Ok(1));
    assert_eq!(cluster.partition().isr, ids(&[1]));
}

#[test]
fn a_replica_that_has_lost_records_never_leads_in_place_of_a_whole_one() {
    let mut cluster = Cluster::new();
    cluster.fence(&[3, 2]);
    assert_eq!(cluster.report(1, ReplicaHealth::Lost), (-1, ids(&[])));
    // Getting its records back makes it no more than a follower.
    assert_eq!(cluster.report(1, ReplicaHealth::Online), (-1, ids(&[])));
    assert_eq!(cluster.start(2, Start::Clean), 2);
}

#[test]
fn the_last_resort_may_name_a_successor_and_is_never_taken_for_whole() {
    let mut cluster = Cluster::new();
    assert_eq!(cluster.ask_for(&[2]), Err(ResponseError::InvalidRequest));
    [1, 2].into_iter().for_each(|id| _ = cluster.report(id, ReplicaHealth::Lost));
    assert_eq!(cluster.report(3, ReplicaHealth::Lost), (3, ids(&[3])));
    assert_eq!(cluster.ask_for(&[1]), Ok(1));
    cluster.fence(&[1]);
    assert_eq!((cluster.partition().leader.0, cluster.partition().eligible.len()), (-1, 0));
}

#[test]
fn a_reassignment_keeps_what_is_known_of_the_replicas_that_stay() {
    let mut cluster = Cluster::new();
    cluster.report(2, ReplicaHealth::Lost);
    decide(&mut cluster.0, |it| it.reassign(ID, 0, &ids(&[4, 3, 2]), false)).unwrap();
    assert_eq!(cluster.ask_for(&[1, 3, 4]), Ok(4));
    let healths = [4, 3, 2].map(|id| cluster.partition().health_of(NodeId(id)));
    assert_eq!(healths, [ReplicaHealth::Online, ReplicaHealth::Online, ReplicaHealth::Lost]);
}

#[test]
fn a_folder_that_a_heartbeat_names_takes_only_its_own_replicas_offline() {
    let mut cluster = Cluster::new();
    cluster.report(1, ReplicaHealth::Online);
    for (folder, leader) in [(501, 1), (500, 2)] {
        decide(&mut cluster.0, |it| it.fail_directories(NodeId(1), &[Uuid::from_u128(folder)]));
        assert_eq!(cluster.partition().leader.0, leader);
    }
}
