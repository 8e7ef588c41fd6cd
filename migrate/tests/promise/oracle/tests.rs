//! The oracle notices each kind of difference, on clusters that were made equal by hand.

use ferry_wire::TopicPartition;
use ferry_wire::security::{ANY_USER, Acl, Operation, ResourceType};

use super::{Difference, of_destination, of_rollback, of_source};
use crate::change::{Change, Side};
use crate::cluster::{Cluster, Security};
use crate::model::Model;

fn place() -> TopicPartition {
    TopicPartition::new("orders", 0)
}

fn commit(offset: i64) -> Change {
    Change::Commit { group: "billing".into(), place: place(), offset }
}

fn alter(value: Option<&'static str>) -> Change {
    Change::Alter { topic: "orders".into(), key: "retention.ms", value }
}

fn acl(principal: &str) -> Acl {
    Acl::allow(principal, Operation::Read, ResourceType::Topic, "orders")
}

/// A model after its cut, and a cluster that equals both of its sides.
fn migrated() -> (Model, Cluster) {
    let (mut model, cluster) = (Model::default(), Cluster::start(Security::LeastRights, &[]));
    for change in [
        Change::Create { topic: "orders".into(), partitions: 1 },
        Change::Write { place: place(), serials: 0..10 },
        commit(4),
        alter(Some("999999999")),
        Change::Grant(acl("User:alice")),
    ] {
        cluster.apply(&change).unwrap();
        model.apply(Side::Source, &change);
    }
    model.cut(0, "");
    (model, cluster)
}

/// Each change, with the start of the key that it touches.
fn one_of_each_kind() -> [(Change, &'static str); 10] {
    [
        (Change::Create { topic: "refunds".into(), partitions: 1 }, "Topic"),
        (Change::Grow { topic: "orders".into(), partitions: 2 }, "Partition"),
        (Change::Write { place: place(), serials: 10..11 }, "Record"),
        (commit(5), "Position"),
        (alter(Some("888888888")), "Config"),
        (alter(None), "Config"),
        (Change::Grant(acl("User:bob")), "Acl"),
        (Change::Revoke(acl("User:alice")), "Acl"),
        (Change::Quota { user: "bob".into(), rate: Some(1_000_000) }, "Quota"),
        (Change::AddUser { user: "bob".into() }, "User"),
    ]
}

#[track_caller]
fn assert_names(differences: &[Difference], kind: &str) {
    let is_named = differences.iter().any(|it| it.to_string().starts_with(kind));
    assert!(is_named, "no {kind} in {differences:?}");
}

#[test]
fn it_notices_what_only_the_source_has_until_the_destination_has_it_too() {
    let (mut model, destination) = migrated();
    for (change, kind) in one_of_each_kind() {
        model.apply(Side::Source, &change);
        assert_names(&of_destination(&model, &destination.read()), kind);
        destination.apply(&change).unwrap();
        assert_eq!(of_destination(&model, &destination.read()), []);
    }
}

#[test]
fn it_notices_what_a_rollback_left_until_the_source_has_it_too() {
    let (mut model, source) = migrated();
    for (change, kind) in one_of_each_kind() {
        model.apply(Side::Destination, &change);
        assert_names(&of_rollback(&model, None, &source.read()), kind);
        source.apply(&change).unwrap();
        assert_eq!(of_rollback(&model, None, &source.read()), []);
    }
}

#[test]
fn it_notices_a_fence_in_the_wrong_place_and_records_that_are_gone_or_others() {
    let (model, cluster) = migrated();
    let fence = Acl::deny(ANY_USER, Operation::Write, ResourceType::Topic, "orders");
    cluster.apply(&Change::Grant(fence)).unwrap();
    assert_eq!(of_source(&model, &cluster.read()), []);
    assert_names(&of_destination(&model, &cluster.read()), "Acl");
    assert_names(&of_rollback(&model, Some(0), &cluster.read()), "Acl");

    cluster.apply(&Change::Trim { place: place(), before: 1 }).unwrap();
    assert_names(&of_destination(&model, &cluster.read()), "Record");
    for change in [
        Change::Delete { topic: "orders".into() },
        Change::Create { topic: "orders".into(), partitions: 1 },
        Change::Write { place: place(), serials: 10..20 },
    ] {
        cluster.apply(&change).unwrap();
    }
    assert_names(&of_destination(&model, &cluster.read()), "Record");
    assert_names(&of_source(&model, &cluster.read()), "Record");
}
