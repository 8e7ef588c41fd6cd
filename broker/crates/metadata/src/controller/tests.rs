use ferry_wire::{LeaderEpoch, NodeId, ProducerId, TopicId};
use kafka_protocol::ResponseError;
use uuid::Uuid;

use super::*;
use crate::TopicChange;
use crate::config::{Overrides, Resource};
use crate::records::Broker;

pub(super) const NODE: NodeId = NodeId(1);

/// Commits a decision as the driver does: through the records' bytes.
pub(super) fn decide<T>(
    image: &mut ClusterImage,
    decision: impl FnOnce(&mut Controller) -> T,
) -> T {
    let mut controller = Controller::new(image);
    let reply = decision(&mut controller);
    for record in controller.into_records() {
        image.replay(&Record::decode(&record.encode()).unwrap()).unwrap();
    }
    let mut from_snapshot = ClusterImage::default();
    for record in image.to_records() {
        from_snapshot.replay(&Record::decode(&record.encode()).unwrap()).unwrap();
    }
    from_snapshot.skip_to(image.end_offset());
    assert_eq!(from_snapshot, *image, "a snapshot builds the same image");
    reply
}

pub(super) enum Start {
    Clean,
    AfterCrash,
    Wiped,
}

pub(super) fn start_broker(image: &mut ClusterImage, id: NodeId, start: Start) {
    let old = image.broker(id).cloned().unwrap_or(Broker { id, ..Broker::default() });
    let log_dirs = match start {
        Start::Wiped => vec![Uuid::new_v4()],
        _ => old.log_dirs.clone(),
    };
    let clean_epoch = matches!(start, Start::Clean).then_some(old.epoch);
    let broker = Broker { incarnation: Uuid::new_v4(), log_dirs, ..old };
    let epoch =
        decide(image, |controller| controller.register_broker(broker, clean_epoch, false)).unwrap();
    let beat = Heartbeat {
        broker: id,
        epoch,
        metadata_offset: epoch,
        want_fence: false,
        want_shut_down: false,
    };
    assert!(!decide(image, |controller| controller.heartbeat(&beat)).unwrap().is_fenced);
}

pub(super) fn cluster() -> ClusterImage {
    let mut image = ClusterImage::default();
    start_broker(&mut image, NODE, Start::Wiped);
    image
}

pub(super) fn topic(name: &str, id: u128, partitions: i32) -> NewTopic {
    NewTopic {
        name: name.into(),
        id: TopicId(Uuid::from_u128(id)),
        placement: Placement::Spread { partitions, replication_factor: 1 },
        configs: Overrides::new(),
    }
}

#[test]
fn a_refused_topic_leaves_no_record() {
    let mut image = cluster();
    decide(&mut image, |controller| controller.create_topic(&topic("a.b", 100, 1))).unwrap();
    let placed = |placement| NewTopic { placement, ..topic("t", 101, 1) };
    let configured = |name: &str, value: &str| NewTopic {
        configs: [(name.into(), value.into())].into(),
        ..topic("t", 101, 1)
    };
    let cases = [
        (topic("a.b", 101, 1), ResponseError::TopicAlreadyExists),
        (topic("a_b", 101, 1), ResponseError::InvalidTopicException),
        (topic("../up", 101, 1), ResponseError::InvalidTopicException),
        (topic("t", 100, 1), ResponseError::InvalidRequest),
        (topic("t", 101, 0), ResponseError::InvalidPartitions),
        (topic("t", 101, i32::MAX), ResponseError::InvalidPartitions),
        (
            placed(Placement::Spread { partitions: 1, replication_factor: 2 }),
            ResponseError::InvalidReplicationFactor,
        ),
        (placed(Placement::Manual(vec![])), ResponseError::InvalidPartitions),
        (placed(Placement::Manual(vec![vec![]])), ResponseError::InvalidReplicaAssignment),
        (placed(Placement::Manual(vec![vec![NodeId(9)]])), ResponseError::InvalidReplicaAssignment),
        (configured("retention.ms", "soon"), ResponseError::InvalidConfig),
        (configured("retention.sm", "1"), ResponseError::InvalidConfig),
        (configured("remote.storage.enable", "true"), ResponseError::InvalidConfig),
    ];
    for (topic, expected) in cases {
        let mut controller = Controller::new(&image);
        assert_eq!(controller.create_topic(&topic).unwrap_err().kind, expected, "{topic:?}");
        assert_eq!(controller.into_records(), []);
    }
}

#[test]
fn leaders_are_spread_evenly() {
    let mut image = cluster();
    start_broker(&mut image, NodeId(2), Start::Wiped);
    start_broker(&mut image, NodeId(3), Start::Wiped);
    decide(&mut image, |controller| controller.create_topic(&topic("t", 100, 9))).unwrap();
    for id in 1..=3 {
        let partitions = &image.topic("t").unwrap().partitions;
        assert_eq!(partitions.iter().filter(|p| p.leader == NodeId(id)).count(), 3);
    }
}

#[test]
fn leader_epochs_only_rise() {
    let mut image = cluster();
    let new = topic("t", 100, 1);
    decide(&mut image, |controller| controller.create_topic(&new)).unwrap();
    let mut raise = |to| decide(&mut image, |c| c.raise_leader_epoch(new.id, 0, LeaderEpoch(to)));
    assert_eq!((raise(35), raise(20)), (Ok(LeaderEpoch(35)), Ok(LeaderEpoch(35))));
    start_broker(&mut image, NODE, Start::Wiped);
    assert_eq!(image.topic("t").unwrap().partitions[0].leader_epoch, LeaderEpoch(37));
}

#[test]
fn blocks_from_before_a_move_past_mirrored_ids_are_void() {
    let mut image = cluster();
    let before = decide(&mut image, |controller| controller.allocate_producer_ids(NODE)).unwrap();
    assert_eq!((before, image.producer_id_floor()), (0..1000, ProducerId(0)));
    decide(&mut image, |controller| controller.move_producer_ids_past(NODE, ProducerId(7)))
        .unwrap();
    let after = decide(&mut image, |controller| controller.allocate_producer_ids(NODE)).unwrap();
    assert_eq!((after.start, image.producer_id_floor()), (1_001_000, ProducerId(1_001_000)));
}

#[test]
fn list_configs_grow_and_shrink_from_their_default() {
    let mut image = cluster();
    decide(&mut image, |controller| controller.create_topic(&topic("t", 100, 1))).unwrap();
    let resource = Resource::Topic("t".into());
    let mut alter = |change| {
        decide(&mut image, |c| c.alter_configs(&resource, [("cleanup.policy".into(), change)]))
            .unwrap();
        image.configs(&resource).get("cleanup.policy").cloned()
    };
    assert_eq!(alter(ConfigChange::Append("compact".into())).as_deref(), Some("delete,compact"));
    assert_eq!(alter(ConfigChange::Subtract("delete".into())).as_deref(), Some("compact"));
    assert_eq!(alter(ConfigChange::Delete), None);
}

#[test]
fn a_recreated_topic_is_a_removal_and_an_update() {
    let mut image = cluster();
    decide(&mut image, |controller| controller.create_topic(&topic("same", 99, 1))).unwrap();
    decide(&mut image, |controller| controller.create_topic(&topic("t", 100, 1))).unwrap();
    let old = image.clone();
    decide(&mut image, |controller| {
        controller.delete_topic(TopicId(Uuid::from_u128(100))).unwrap();
        controller.create_topic(&topic("t", 101, 1)).unwrap();
    });
    let changes: Vec<_> = image.topic_changes_since(&old).collect();
    assert!(
        matches!(changes[..], [TopicChange::Removed(_), TopicChange::Updated(_)]),
        "{changes:?}"
    );
}

/// Unchanged topics share memory between images, and a comparison skips them. It must skip no other.
#[test]
fn no_changed_topic_is_missed_among_many() {
    let mut controller = Controller::new(&cluster());
    let ids = 100..400;
    for id in ids.clone() {
        controller.create_topic(&topic(&format!("t{id}"), id, 1)).unwrap();
    }
    let old = controller.image().clone();
    for changed in ids.flat_map(|id| [vec![id], vec![100, id]]) {
        let mut controller = Controller::new(&old);
        let changed = std::collections::BTreeSet::from_iter(changed);
        for id in &changed {
            controller.create_partitions(TopicId(Uuid::from_u128(*id)), 2, None).unwrap();
        }
        assert_eq!(
            controller.image().topic_changes_since(&old).count(),
            changed.len(),
            "{changed:?}"
        );
    }
}
