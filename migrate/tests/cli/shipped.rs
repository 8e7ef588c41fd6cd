//! Every playbook in `playbooks/`, and the demo.

use std::fs;

use ferry_client::NewTopic;

use crate::workspace::{Output, Workspace, shop};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../playbooks");

fn run(work: &Workspace, name: &str) -> Output {
    work.migrate(&["run", &format!("{FOLDER}/{name}.yaml"), "--yes", "--state-dir", name])
}

#[test]
fn every_shipped_playbook_has_a_test() {
    let with_kafka = include_str!("../../../compat-tests/tests/real_kafka/playbooks/shipped.rs");
    let tests = include_str!("shipped.rs").to_owned() + with_kafka;
    let files = fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().file_name());
    let names: Vec<_> =
        files.filter_map(|file| Some(file.to_str()?.strip_suffix(".yaml")?.to_owned())).collect();
    assert!(!names.is_empty());
    // `secured` needs real stores and a KDC, so compat-tests runs it.
    for name in names.into_iter().filter(|name| name != "secured") {
        assert!(tests.contains(&format!(", \"{name}\")")), "{name}.yaml is not run");
    }
}

#[test]
fn every_shipped_playbook_that_copies_runs_preflight_and_proves_its_data() {
    let files = fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().path());
    let texts: Vec<_> = files.map(|file| fs::read_to_string(file).unwrap()).collect();
    let copying: Vec<_> = texts.iter().filter(|text| text.contains("- discover_topics")).collect();
    assert!(copying.len() >= 8);
    for text in copying {
        assert!(text.contains("steps:\n  - preflight\n"), "{text}");
        let last_wait = text.rfind("- wait_for_").unwrap();
        assert!(text[last_wait..].contains("- verify_data"), "{text}");
    }
}

#[test]
fn minimal_migrates_and_proves_every_record() {
    let (work, _old, new) = shop();
    let output = run(&work, "minimal")
        .exits(0)
        .sums_up("proven", "2 partitions copied up to the cut")
        .sums_up("proven", "2 positions of 1 group equal at the cut")
        .sums_up("proven", "140 records in 2 partitions equal up to the cut");
    let cuts: Vec<_> = output.events("cut").iter().map(|cut| cut["offset"].as_i64()).collect();
    assert_eq!(cuts, [Some(100), Some(40)]);
    assert_eq!(new.committed("billing", "orders", 0), Some(50));
    new.write("orders", 0, 1);
}

#[test]
fn live_cutover_proves_every_record_and_keeps_the_source_warm() {
    let (work, old, new) = shop();
    old.create(NewTopic::new("tmp-1", 1, 1));
    old.create(NewTopic::new("empty", 1, 1));
    run(&work, "live-cutover")
        .exits(0)
        .says("orders (2 partitions) is included by `.*`")
        .says("tmp-1 is excluded by `tmp-.*`")
        .sums_up("proven", "140 records in 3 partitions equal up to the cut")
        .sums_up("not_checked", "topics outside the filter");
    new.write("orders", 0, 1);
    crate::cluster::wait_until("it is mirrored back", || old.end("orders", 0) == 101);

    let playbook = format!("{FOLDER}/live-cutover.yaml");
    let verified = work.migrate(&["verify", &playbook, "--state-dir", "live-cutover"]);
    verified.exits(0).sums_up("proven", "140 records");
}

#[test]
fn no_stop_switches_and_proves_every_record() {
    let (work, old, new) = shop();
    run(&work, "no-stop")
        .exits(0)
        .says("switched 2 partitions")
        .sums_up("warnings", "not mirrored back, since that would lift the source's size limit")
        .sums_up("proven", "2 positions of 1 group equal at the cut")
        .sums_up("proven", "140 records in 2 partitions equal up to the cut");
    assert!(new.takes_writes("orders") && !old.takes_writes("orders"));
}

#[test]
fn failover_takes_up_the_standby_when_the_source_is_gone_and_failback_returns() {
    let (mut work, mut old, new) = shop();
    run(&work, "standby").exits(0).says("has not stopped the mirror");
    crate::cluster::wait_until("all is copied", || new.end("orders", 0) == 100);
    old.shut_down();
    let output = run(&work, "failover").exits(0).sums_up("warnings", "the source was not measured");
    assert_eq!(output.events("summary")[0]["proven"], serde_json::json!([]));
    assert_eq!(new.committed("billing", "orders", 0), Some(50));
    new.write("orders", 0, 1);
    new.commit("billing", "orders", 0, 101);

    old.start_again();
    old.write("orders", 0, 3);
    std::mem::swap(&mut work.source, &mut work.destination);
    run(&work, "failback")
        .exits(0)
        .advises("warning", "name_clash", "an earlier copy of orders")
        .sums_up("warnings", "3 offsets (100 to 102) cut from the destination")
        .sums_up("proven", "141 records in 2 partitions equal up to the cut");
    assert_eq!(old.committed("billing", "orders", 0), Some(101));
    old.write("orders", 0, 1);
}

#[test]
fn failback_returns_to_a_primary_that_still_waits_for_its_synchronous_standby() {
    let (mut work, mut old, new) = shop();
    let standby = "create_mirror: {config: {mode: sync}}, discover_topics";
    for forbidden in ["pause_mirror", "forward_clients", "wave: {name: a, steps: [stop_mirror]}"] {
        let refused =
            work.playbook(&format!("{standby}, {forbidden}")).migrate(&["check", "p.yaml"]);
        refused.exits(2).says("a mirror with `mode: sync`");
    }
    work.playbook(standby).run().exits(0);
    crate::cluster::wait_until("the primary's coordinators wait", || {
        let mirror = new.wait(new.client.describe_mirrors(Some("m"))).unwrap().remove(0);
        mirror.topics[0].sync.commits_since.if_set().is_some() && new.end("orders", 0) == 100
    });
    old.shut_down();
    work.playbook(&format!("{standby}, stop_mirror: {{force: true}}")).run().exits(0);
    new.write("orders", 0, 1);
    new.commit("billing", "orders", 0, 101);

    old.start_again();
    std::mem::swap(&mut work.source, &mut work.destination);
    run(&work, "failback").exits(0).sums_up("proven", "141 records");
    assert_eq!(old.committed("billing", "orders", 0), Some(101));
    old.write("orders", 0, 1);
}

#[test]
fn the_demo_reads_each_order_once_across_both_clusters() {
    let output = Workspace::new("", "").migrate(&["demo"]).exits(0);
    let count = |name: &str| output.events("demo")[0][name].as_u64().unwrap();
    assert_eq!((count("lost"), count("repeated")), (0, 0));
    assert!(count("on_source") > 0 && count("on_destination") > 0);
    assert_eq!(count("on_source") + count("on_destination"), count("written"));
    output.sums_up("proven", "equal up to the cut");
}

#[test]
fn to_apache_kafka_ends_ready_for_the_handover_unless_another_mirror_is_left() {
    let (work, _old, new) = shop();
    work.playbook("create_mirror, verify_handover").run().exits(3).says("mirror m exists");
    new.wait(new.client.delete_mirror("m")).unwrap();
    run(&work, "to-apache-kafka").exits(0).says("ferry-broker handover").says("one replica");
}
