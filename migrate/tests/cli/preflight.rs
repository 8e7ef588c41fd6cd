//! `plan`, `preflight`, `init` and `rehearse`. What only an old Kafka shows is in `compat-tests`.

use std::io::Read;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::{fs, io, thread};

use ferry_client::NewTopic;
use ferry_wire::security::{ANY_USER, Acl, CLUSTER_NAME, Operation, ResourceType};
use rustix::process::{Pid, Signal, kill_process};

use crate::cluster::{AUTHORIZER, TestCluster};
use crate::workspace::{Output, START, Workspace, shop, shop_with};

fn plan(work: &Workspace) -> Output {
    work.migrate(&["plan", "p.yaml"])
}

#[test]
fn a_plan_says_what_would_happen_and_changes_nothing() {
    let (work, _old, new) = shop();
    work.playbook(&format!("{START}, fence_source, stop_mirror"));
    plan(&work)
        .exits(0)
        .says("orders (2 partitions) is included")
        .says("[the pause begins]")
        .says("not seen: other users of ZooKeeper")
        .advises("note", "disk", "the destination has")
        .advises("note", "version", "Kafka 4.0 or later")
        .advises("warning", "fence", "only watch")
        .says("for 1 topic (2 partitions, ");
    assert!(new.wait(new.client.metadata()).unwrap().topics.is_empty());
    assert!(!work.path(".migrate").exists());
}

#[test]
fn what_would_go_wrong_is_found_before_anything_changes() {
    let (mut work, old, _) = shop_with(AUTHORIZER);
    let lower = [("transaction.max.timeout.ms", "1000"), ("offsets.retention.minutes", "5")];
    let new =
        TestCluster::start_with(&[lower[0], lower[1], ("auto.create.topics.enable", "false")]);
    work.destination = new.address.clone();
    new.create(NewTopic::new("orders", 1, 1));
    old.create(NewTopic::new("brief", 1, 1).with_config("retention.ms", "60000"));
    let _readers = [old.consume("billing", "orders", 1), old.consume("audit", "orders", 1)];
    let _open = old.begin_transaction("brief", 1);
    let steps = "throttle: 1, create_mirror: {config: {replication.factor: 3}}, run: ./absent.sh";
    let filters = "topics: {include: ['.*', typo]}\ngroups: {exclude: audit}";
    work.playbook_with(filters, &format!("preflight, {steps}"))
        .run()
        .exits(3)
        .advises("blocker", "name_clash", "orders")
        .advises("blocker", "authorizer", "lets anyone do anything")
        .advises("blocker", "selection", "typo")
        .advises("blocker", "hook", "./absent.sh")
        .advises("warning", "replication_factor", "1 broker")
        .advises("warning", "retention", "tombstones last in brief")
        .advises("warning", "broker_setting", "transaction.max.timeout.ms")
        .advises("blocker", "broker_setting", "offsets.retention.minutes")
        .advises("warning", "broker_setting", "auto.create.topics.enable")
        .advises("warning", "active_groups", "audit")
        .advises("note", "active_groups", "billing")
        .advises("note", "transactions", "open now in brief-0");
    assert_eq!(new.wait(new.client.list_mirrors()).unwrap(), []);

    let waived = work
        .playbook("preflight: {ignore: [name_clash, authorizer, broker_setting]}")
        .run()
        .exits(0);
    waived.sums_up("warnings", "a blocker was ignored");
}

#[test]
fn a_wave_that_takes_an_unselected_topic_is_a_blocker() {
    let (work, old, _new) = shop();
    old.create(NewTopic::new("other", 1, 1));
    let steps = format!("{START}, wave: {{name: all, topics: ['o.*'], steps: [stop_mirror]}}");
    let output = plan(work.playbook_with("topics: {include: orders}", &steps)).exits(3);
    output.advises("blocker", "selection", "a wave takes other");
}

#[test]
fn missing_permissions_are_found_the_silent_ones_too() {
    let (work, old, new) = shop_with(AUTHORIZER);
    old.create(NewTopic::new("secret", 1, 1));
    old.grant(Acl::allow("User:other", Operation::Read, ResourceType::Topic, "secret"));
    old.grant(Acl::allow(ANY_USER, Operation::Describe, ResourceType::Topic, "orders"));
    old.grant(Acl::allow("User:other", Operation::Read, ResourceType::Group, "billing"));
    new.grant(Acl::deny(ANY_USER, Operation::Write, ResourceType::Topic, "orders"));
    plan(work.playbook(START))
        .exits(3)
        .advises("blocker", "hidden", "topic secret: the source stores it, but hides it")
        .advises("blocker", "permission", "lacks Read on the source's topics orders")
        .advises("blocker", "permission", "lacks DescribeConfigs")
        .advises("blocker", "permission", "groups billing")
        .advises("blocker", "destination_fenced", "orders");

    old.grant(Acl::allow(ANY_USER, Operation::ClusterAction, ResourceType::Cluster, CLUSTER_NAME));
    plan(&work).exits(3).advises("blocker", "hidden", "may be hidden");
}

/// A way to `target` that only `migrate` itself may take, as through an operator's tunnel.
fn tunnel(target: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let carry = move |mut near: TcpStream| {
        let mut start = [0; 27];
        near.read_exact(&mut start)?;
        if start.ends_with(b"ferry-migrate") {
            let mut far = TcpStream::connect(&target)?;
            let (mut back, mut out) = (far.try_clone()?, near.try_clone()?);
            thread::spawn(move || io::copy(&mut back, &mut out));
            io::copy(&mut start.chain(near), &mut far)?;
            far.shutdown(Shutdown::Both)?;
        }
        io::Result::Ok(())
    };
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let carry = carry.clone();
            thread::spawn(move || carry(near));
        }
    });
    address
}

#[test]
fn an_address_that_only_this_machine_reaches_is_a_blocker() {
    let (mut work, old, _new) = shop();
    work.source = tunnel(old.address.clone());
    let output = plan(work.playbook(START)).exits(3);
    output.advises("blocker", "unreachable", &format!("cannot use {}", work.source));
}

#[test]
fn init_writes_a_playbook_whose_waves_run_too() {
    let (work, old, new) = shop();
    old.create(NewTopic::new("__connect-offsets", 1, 1));
    old.commit("a\n- run: ${X}, \"é\"\u{85}", "orders", 0, 7);
    let init = ["init", "--source", &work.source, "--destination", &work.destination];
    let output = work.migrate(&init).exits(0).says("next:  migrate plan migration.yaml");
    assert_eq!(output.events("wave")[1]["topics"], serde_json::json!(["orders"]));
    work.migrate(&init).exits(2).says("exists already");
    work.migrate(&["plan", "migration.yaml"]).exits(0);

    let text = work.read("migration.yaml");
    let (head, tail) = text.split_once("  # The pause.").unwrap();
    let waves = tail[tail.find("#  - wave").unwrap()..].replace('#', "");
    let quick = "fence_source: {quiet_for: 0s}, wait_for_zero_lag: {quiet_for: 0s}";
    work.write(
        "migration.yaml",
        head.to_owned() + &waves.replace("fence_source, wait_for_zero_lag", quick),
    );
    let output = work.migrate(&["run", "migration.yaml", "--yes"]).exits(0);
    output.sums_up("proven", "wave wave-2: 3 positions of 2 groups equal");
    assert!(new.takes_writes("__connect-offsets") && new.takes_writes("orders"));
}

#[test]
fn a_rehearsal_proves_a_sample_and_touches_neither_cluster() {
    let (work, old, new) = shop_with(AUTHORIZER);
    (0..30).for_each(|_| old.write("orders", 0, 100));
    work.playbook(&format!("throttle: 10kB, {START}, run: touch ran, fence_source, stop_mirror"));
    let output = work.migrate(&["rehearse", "p.yaml", "--sample", "1kB"]).exits(0);
    let estimate = |field: &str| output.events("estimate")[0][field].as_f64().unwrap();
    assert!(estimate("sample_bytes") < estimate("total_bytes"));
    assert!(estimate("copy_seconds") >= estimate("total_bytes") / 10_000.0);
    output.sums_up("proven", "still to be copied");

    work.playbook(&format!("{START}, run: touch ran, fence_source, stop_mirror"));
    work.migrate(&["rehearse", "p.yaml", "--sample", "all"])
        .exits(0)
        .sums_up("proven", "3,140 records");
    assert!(!work.path("ran").exists() && old.acls().is_empty());
    assert!(new.wait(new.client.metadata()).unwrap().topics.is_empty());
    assert_eq!(fs::read_dir(work.path(".migrate/m")).unwrap().count(), 0);
}

#[test]
fn a_rehearsal_is_private_and_leaves_nothing_however_it_ends() {
    let (work, old, _new) = shop_with(&[]);
    (0..30).for_each(|_| old.write("orders", 0, 100));
    work.playbook(&format!("throttle: 1kB, {START}"));
    let folders = || Vec::from_iter(fs::read_dir(work.path(".migrate/m")).unwrap().flatten());
    for signal in [Signal::HUP, Signal::TERM, Signal::INT, Signal::KILL] {
        let rehearsal = work.spawn(&["rehearse", "p.yaml", "--sample", "all"]);
        rehearsal.wait_for("a scratch broker");
        work.migrate(&["check", "p.yaml"]).exits(0);
        assert_eq!(folders()[0].metadata().unwrap().permissions().mode() & 0o777, 0o700);
        kill_process(Pid::from_child(&rehearsal.child), signal).unwrap();
        let output = rehearsal.finish();
        if signal == Signal::KILL {
            assert_eq!(folders().len(), 1);
            work.migrate(&["check", "p.yaml"]).exits(0);
        } else {
            output.exits(1).says("interrupted");
        }
        assert_eq!(folders().len(), 0);
    }
}
