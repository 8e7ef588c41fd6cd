//! `mirror_back`, and what ends it.

use ferry_client::{Isolation, NewTopic};
use ferry_wire::{Offset, TopicPartition};

use crate::cluster::{AUTHORIZER, TestCluster, wait_until};
use crate::fence::FENCE;
use crate::rollback::{accept, is_fenced_by_size, leaves_open, roll_back, runs};
use crate::workspace::{START, Workspace, shop, shop_with, teams};

const SIZE_LIMIT: &str = "fence_source: {method: size_limit, quiet_for: 0s}";

fn await_end(cluster: &TestCluster, topic: &str, partition: i32, end: i64) {
    wait_until("the record is mirrored back", || {
        let metadata = cluster.wait(cluster.client.metadata()).unwrap();
        metadata.partitions_of(topic).len() > partition as usize
            && cluster.end(topic, partition) == end
    });
}

fn await_health(work: &Workspace, health: &str) {
    wait_until("the status shows it", || work.status().events("status")[0]["health"] == health);
}

#[test]
fn the_source_follows_and_a_rollback_writes_nothing_twice() {
    let (work, old, mut new) = shop();
    new.create(NewTopic::new("its-own", 1, 1));
    old.create(NewTopic::new("idle", 1, 1));
    work.playbook(&format!("{START}, {SIZE_LIMIT}, stop_mirror, mirror_back")).run().exits(0);
    new.write("orders", 0, 5);
    for (records, commit) in [(3, false), (2, true)] {
        new.end_transaction("orders", new.begin_transaction("orders", records), commit);
    }
    await_end(&old, "orders", 0, 112);
    new.shut_down();
    new.start_again();
    new.wait(new.client.add_partitions("orders", 3)).unwrap();
    new.create(NewTopic::new("refunds", 1, 1).with_config("cleanup.policy", "compact"));
    for (topic, partition, end) in [("orders", 2, 9), ("refunds", 0, 9), ("orders", 0, 121)] {
        new.write(topic, partition, 9);
        await_end(&old, topic, partition, end);
    }
    assert_eq!(old.configs("refunds")["cleanup.policy"].value.as_deref(), Some("compact"));
    assert!(!old.wait(old.client.metadata()).unwrap().topics.contains_key("its-own"));
    assert!(is_fenced_by_size(&old, "idle") && !is_fenced_by_size(&old, "orders"));

    work.verify().exits(0).sums_up("proven", "37 records mirrored back equal");
    work.run().exits(0);
    wait_until("the lag is zero", || work.status().events("status")[0]["lag_back"] == 0);
    assert_eq!(work.status().events("status")[0]["health"], "ok");

    new.commit("billing", "orders", 0, 120);
    roll_back(&work)
        .exits(0)
        .sums_up("proven", "after 39 offsets that the brokers had mirrored back");
    assert_eq!((old.end("orders", 0), old.committed("billing", "orders", 0)), (121, Some(120)));
    assert!(old.takes_writes("idle") && old.takes_writes("orders") && !new.takes_writes("orders"));
    roll_back(&work).exits(0).says("done earlier");

    // It moves again, and is mirrored back again.
    work.run().exits(0);
    new.write("orders", 0, 2);
    await_end(&old, "orders", 0, 124);
    work.verify().exits(0).sums_up("proven", "2 records mirrored back equal");
}

#[test]
fn a_stray_write_stops_its_partition_by_name_and_loses_no_record() {
    let (work, old, new) = shop();
    work.playbook(&format!("{START}, stop_mirror, mirror_back")).run().exits(0);
    new.write("orders", 0, 5);
    await_end(&old, "orders", 0, 105);
    old.write("orders", 0, 1);
    await_health(&work, "critical");
    new.write("orders", 0, 4);
    new.write("orders", 1, 2);
    await_end(&old, "orders", 1, 42);
    work.verify().exits(3).finds("orders", 0, 105).says("has written 1 record to the source");

    accept(&work, &leaves_open(&work, &["offsets_shifted orders:0"]));
    roll_back(&work).exits(0).sums_up("proven", "9 records copied back");
    assert_eq!(runs(&work), [[100, 100, 5], [105, 106, 4]]);
    assert_eq!(old.end("orders", 0), 110);
}

#[test]
fn verify_retired_ends_it_and_closes_the_source_again() {
    let (work, old, new) = shop();
    let steps = format!("{START}, {SIZE_LIMIT}, stop_mirror, mirror_back");
    work.playbook(&format!("{steps}, delete_mirror")).run().exits(2).says("would cut off");
    work.playbook(&steps).run().exits(0);
    new.write("orders", 0, 5);
    await_end(&old, "orders", 0, 105);
    let retire = "verify_retired: {quiet_for: 1s, idle_groups: billing}";
    work.playbook(&format!("{steps}, {retire}, delete_mirror"));
    // What is mirrored back meanwhile is no client of the source.
    let mut run = work.spawn(&["run", "p.yaml"]);
    while run.child.try_wait().unwrap().is_none() {
        new.write_raw("orders", "written on the destination");
    }
    run.finish().exits(0).says("no longer mirrored back");
    assert!(is_fenced_by_size(&old, "orders"));
    new.write("orders", 0, 1);
    assert!(old.end("orders", 0) < new.end("orders", 0));
    work.verify().exits(0).sums_up("proven", "the source lacks the last");
    roll_back(&work).exits(0);
    assert_eq!(old.end("orders", 0), new.end("orders", 0));
}

#[test]
fn a_fence_that_keeps_the_mirror_out_is_not_lifted() {
    let (work, old, _new) = shop_with(AUTHORIZER);
    work.playbook(&format!("{START}, {FENCE}, stop_mirror, mirror_back"))
        .run()
        .exits(3)
        .says("super user");
    assert!(!old.takes_writes("orders"));
}

#[test]
fn preflight_finds_out_whether_the_mirror_would_pass_the_fence() {
    let steps = |last| format!("preflight, {START}, {FENCE}, stop_mirror, {last}");
    let (work, old, new) = shop_with(AUTHORIZER);
    work.playbook(&steps("mirror_back"));
    work.migrate(&["plan", "p.yaml"])
        .exits(0)
        .says("not seen: whether this client is a super user");
    work.run().exits(3).advises("blocker", "way_back", "only a super user");
    assert!(old.acls().is_empty() && new.wait(new.client.list_mirrors()).unwrap().is_empty());
    work.playbook(&steps("mirror_back: {required: false}"))
        .run()
        .exits(0)
        .advises("warning", "way_back", "only a super user")
        .sums_up("warnings", "nothing is mirrored back");
    assert!(!old.takes_writes("orders"));
    work.verify().exits(0);

    let (work, old, new) = shop_with(&[AUTHORIZER, &[("super.users", "User:ANONYMOUS")]].concat());
    work.playbook(&steps("mirror_back")).run().exits(0);
    new.write("orders", 0, 1);
    await_end(&old, "orders", 0, 101);
}

#[test]
fn one_wave_goes_back_and_the_others_are_still_mirrored_back() {
    let (work, old, new) = teams(&[]);
    let waves = "wave: {name: a, topics: a, steps: [stop_mirror, mirror_back]}, wave: {name: b, steps: [stop_mirror, mirror_back]}";
    work.playbook(&format!("{START}, {waves}")).run().exits(0);
    new.write("a", 0, 3);
    work.migrate(&["rollback", "p.yaml", "--wave", "a", "--yes"]).exits(0);
    old.write("a", 0, 1);
    new.write("b", 0, 3);
    await_end(&old, "b", 0, 13);
    assert_eq!(old.end("a", 0), 14);
    work.verify().exits(0).sums_up("proven", "3 records mirrored back equal");
}

#[test]
fn what_the_destination_deletes_while_the_source_is_away_is_reported() {
    let (work, mut old, new) = shop();
    old.create(NewTopic::new("brief", 1, 1));
    work.playbook(&format!("{START}, stop_mirror, mirror_back")).run().exits(0);
    old.shut_down();
    new.write("brief", 0, 5);
    new.trim("brief", 0, 5);
    new.write("brief", 0, 1);
    old.start_again();
    await_end(&old, "brief", 0, 6);
    let status = work.status().says("deleted before they were mirrored back in brief-0");
    assert!(!status.events("status")[0].to_string().contains("Still on the source"));
    work.verify().exits(0).sums_up("warnings", "deleted records before they were mirrored back");
    leaves_open(&work, &["records_lost brief:0"]);
}

#[test]
fn a_raised_size_limit_goes_back_after_the_brokers_have_lifted_the_fence() {
    let (work, old, new) = shop();
    old.set_config("orders", "max.message.bytes", "500");
    work.playbook(&format!("{START}, {SIZE_LIMIT}, stop_mirror, mirror_back")).run().exits(0);
    new.write("orders", 0, 1);
    await_end(&old, "orders", 0, 101);
    new.set_config("orders", "max.message.bytes", "90000");
    let noise = Vec::from_iter((0..900_u32).map(|it| it.wrapping_mul(2_654_435_761).to_string()));
    new.write_raw("orders", &noise.concat());
    roll_back(&work).exits(0);
    assert_eq!(old.end("orders", 0), 102);
}

#[test]
fn a_key_whose_tombstone_is_gone_does_not_come_back_unasked() {
    for last in ["stop_mirror", "stop_mirror, mirror_back"] {
        let mut old = TestCluster::start();
        let new = TestCluster::start_with(&[("log.cleaner.backoff.ms", "20")]);
        let work = Workspace::new(&old.address, &new.address);
        old.create(NewTopic::new("table", 1, 1).with_config("cleanup.policy", "compact"));
        for key in ["kept", "erased", "changed"] {
            old.put("table", key, Some("old"));
        }
        work.playbook(&format!("{START}, {last}")).run().exits(0);
        old.shut_down();
        let eager =
            [("segment.ms", "1"), ("delete.retention.ms", "1"), ("min.cleanable.dirty.ratio", "0")];
        eager.iter().for_each(|(key, value)| new.set_config("table", key, value));
        new.put("table", "erased", None);
        wait_until("the tombstone is gone", || {
            new.put("table", "changed", Some("new"));
            let (name, level) = (TopicPartition::new("table", 0), Isolation::ReadUncommitted);
            let log = new.wait(new.client.fetch(&name, Offset(0), 1 << 20, level)).unwrap().records;
            let later =
                new.wait(new.client.fetch(&name, Offset(3), 1 << 20, level)).unwrap().records;
            ![log, later].concat().windows(6).any(|it| it == b"erased")
        });
        old.start_again();
        if last.ends_with("mirror_back") {
            await_end(&old, "table", 0, new.end("table", 0));
        }
        let refused = leaves_open(&work, &["key_not_deleted table:0"]).says("offset 1");
        accept(&work, &refused);
        roll_back(&work).exits(0);
    }
}
