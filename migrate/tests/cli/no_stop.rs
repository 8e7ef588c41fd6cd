//! `forward_clients`, `wait_for_clients`, `switch_over`, and the ways back from them.

use std::time::Duration;

use ferry_client::NewTopic;
use ferry_wire::forwarding::PromoteMirrorRequest;
use rdkafka::ClientConfig;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::producer::BaseProducer;

use crate::cluster::{AUTHORIZER, TestCluster, wait_until};
use crate::workspace::{START, Workspace, shop, shop_with, teams};

const SWITCH: &str = "wait_for_clients: {quiet_for: 0s, timeout: 3s}, switch_over, \
                      verify_offsets, verify_groups, verify_data, verify_configs, verify_acls";

/// Runs up to the point at which teams move their applications. The next run goes on from there.
fn forward(work: &Workspace) {
    let gate = "run: 'test -e moved || ! touch moved'";
    work.playbook(&format!("{START}, forward_clients, {gate}, {SWITCH}"));
    work.run().exits(1).says("the source is still the truth");
}

/// As `kafka-cluster-mirrors --promote` does.
fn promote(cluster: &TestCluster) {
    let request = PromoteMirrorRequest { mirror: "m".into(), ..Default::default() };
    wait_until("the brokers have switched", || {
        cluster.wait(cluster.client.promote_mirror(&request)).unwrap().obstacles.is_empty()
    });
}

/// Forwards `a` and `b`, each in a wave of that name.
fn forward_two_waves(work: &Workspace) {
    let wave = |name| {
        let gate = format!("run: 'test -e {name} || ! touch {name}'");
        format!(
            "wave: {{name: {name}, topics: [{name}], steps: [forward_clients, {gate}, {SWITCH}]}}"
        )
    };
    work.playbook_with(
        "topics: {include: [a, b]}",
        &format!("{START}, {}, {}", wave("a"), wave("b")),
    );
    for name in ["a", "b"] {
        work.in_wave("run", name).exits(1);
    }
}

fn producer(cluster: &TestCluster) -> BaseProducer {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &cluster.address).set("client.id", "till").create().unwrap()
}

#[test]
fn a_direct_client_is_named_and_holds_the_switch_up() {
    let (work, old, new) = shop_with(AUTHORIZER);
    forward(&work);
    let moved = producer(&new);
    new.write_with(&moved, "orders", 1, 5);
    let direct = old.consume("billing", "orders", 1);
    work.run().exits(1).says("is a member of group \"billing\" on the source");

    let clients = work.migrate(&["clients", "p.yaml", "--interval", "200ms"]).exits(0);
    let listed = clients.events("wave_clients")[0]["clients"].as_array().unwrap();
    let routes = listed.iter().map(|it| ["name", "route", "state"].map(|key| it[key].as_str()));
    let routes = Vec::from_iter(routes.map(|it| it.map(Option::unwrap_or_default).join(" ")));
    assert_eq!(routes, ["billing direct not_moved", "orders moved moved"], "{}", clients.text);
    clients.says("[direct]").says("[moved]");

    drop(direct);
    let member = new.consume("billing", "orders", 1);
    let mut run = work.spawn(&["run", "p.yaml"]);
    wait_until("the run ends", || {
        new.write_raw("orders", "a record of some length");
        if let Some(Ok(_)) = member.poll(Duration::from_millis(20)) {
            member.commit_consumer_state(CommitMode::Sync).unwrap();
        }
        run.child.try_wait().unwrap().is_some()
    });
    run.finish().exits(0).says("the source denies writes").sums_up("proven", "equal up to the cut");
    assert!(!old.takes_writes("orders"));
    let on_source = || old.wait(old.client.describe_groups(&["billing".into()])).all().unwrap();
    wait_until("the source has let the member go", || on_source()["billing"].members.is_empty());
    work.verify().exits(0);
}

#[test]
fn a_rollback_before_the_switch_waits_until_no_client_depends_on_the_forwarding() {
    let (work, old, new) = shop();
    forward(&work);
    let moved = producer(&new);
    new.write_with(&moved, "orders", 0, 5);
    work.migrate(&["rollback", "p.yaml"]).exits(3).says("\"till\" at 127.0.0.1 writes to");
    new.write_with(&moved, "orders", 0, 5);
    drop(moved);

    work.migrate(&["rollback", "p.yaml"]).exits(0).says("turned the forwarding off for orders");
    assert_eq!(old.end("orders", 0), 110);
    assert!(!new.takes_writes("orders") && old.takes_writes("orders"));
    work.run().exits(0).says("can now use either cluster").says("switched 2 partitions");
}

#[test]
fn a_rollback_after_the_switch_copies_back_and_the_next_run_switches_again() {
    let (work, old, new) = shop();
    forward(&work);
    new.write("orders", 0, 5);
    work.run().exits(0);
    new.write("orders", 0, 3);
    new.commit("billing", "orders", 0, 107);

    work.migrate(&["rollback", "p.yaml", "--yes"]).exits(0);
    assert_eq!((old.end("orders", 0), old.committed("billing", "orders", 0)), (108, Some(107)));
    old.write("orders", 0, 2);
    work.run().exits(0).sums_up("proven", "150 records in 2 partitions equal up to the cut");
}

#[test]
fn a_switch_that_the_journal_has_missed_is_taken_up() {
    for command in ["run", "rollback"] {
        let (work, old, new) = shop();
        forward(&work);
        promote(&new);
        new.write("orders", 0, 3);
        work.migrate(&[command, "p.yaml", "--yes"]).exits(0);
        assert_eq!(old.takes_writes("orders"), command == "rollback");
        assert_eq!(old.end("orders", 0), if command == "run" { 100 } else { 104 });
    }
}

#[test]
fn forwarding_is_refused_where_it_would_open_a_door() {
    let (_, old, _) = shop_with(AUTHORIZER);
    let new = TestCluster::start();
    let work = Workspace::new(&old.address, &new.address);
    let accept = "accept: [{code: authorizer, subject: destination}]";
    work.playbook_with(accept, &format!("{START}, forward_clients"));
    work.run().exits(3).says("Set authorizer.class.name");
    assert!(!new.takes_writes("orders"));
}

#[test]
fn init_writes_waves_that_switch_one_at_a_time() {
    let (work, old, new) = teams(&[]);
    let sides = ["--source", &old.address, "--destination", &new.address];
    work.migrate(&[&["init", "--no-stop", "-o", "whole.yaml"], &sides[..]].concat()).exits(0);
    work.migrate(&["plan", "whole.yaml"]).exits(0).says("switch_over").never_says("pause begins");
    work.write("teams.csv", "topic,team\na,first\nb,second\nc,second\n");
    let init = ["init", "--no-stop", "--waves", "teams.csv", "-o", "p.yaml"];
    work.migrate(&[&init, &sides[..]].concat()).exits(0);
    work.write("p.yaml", work.read("p.yaml").replace("quiet_for: 30s", "quiet_for: 0s"));

    work.in_wave("run", "second").exits(0).says("switched 2 partitions");
    assert!(!old.takes_writes("b") && new.takes_writes("b"));
    assert!(old.takes_writes("a") && !new.takes_writes("a"));
    work.migrate(&["run", "p.yaml", "--yes"]).exits(0).says("switched 1 partition");
}

#[test]
fn a_group_that_reads_two_waves_moves_with_the_first_and_reads_on_in_both() {
    let (work, old, new) = teams(&[]);
    forward_two_waves(&work);
    let member = new.consumer("both");
    member.subscribe(&["a", "b"]).unwrap();
    let read = |records| {
        for _ in 0..records {
            wait_until("a record comes", || {
                matches!(member.poll(Duration::from_millis(100)), Some(Ok(_)))
            });
        }
        member.commit_consumer_state(CommitMode::Sync).unwrap();
    };
    read(20);
    work.in_wave("run", "a").exits(0);
    new.write("b", 0, 3);
    read(3);
    assert_eq!(
        [old.committed("both", "b", 0), new.committed("both", "b", 0)],
        [Some(10), Some(13)]
    );
    work.in_wave("run", "b").exits(0);
    work.verify().exits(0);
}

#[test]
fn a_topic_that_a_moved_client_makes_lives_on_the_source_and_goes_with_its_wave() {
    let (work, old, new) = teams(&[]);
    let steps =
        format!("steps: [forward_clients, run: 'test -e moved || ! touch moved', {SWITCH}]");
    let waves = format!("wave: {{name: a, topics: [a.*], {steps}}}, wave: {{name: rest, {steps}}}");
    work.playbook(&format!("{START}, {waves}")).in_wave("run", "a").exits(1);
    new.create(NewTopic::new("a-new", 1, 1));
    new.write("a-new", 0, 2);
    assert_eq!(old.end("a-new", 0), 2);
    work.in_wave("run", "a").exits(0).says("switched 2 partitions");

    std::fs::remove_file(work.path("moved")).unwrap();
    work.in_wave("run", "rest").exits(1);
    ["a-late", "other"].into_iter().for_each(|topic| new.create(NewTopic::new(topic, 1, 1)));
    let on_source = old.wait(old.client.metadata()).unwrap().topics;
    assert!(on_source.contains_key("other") && !on_source.contains_key("a-late"));
    work.run().exits(0).says("switched 3 partitions");
}

#[test]
fn a_later_waves_first_topic_does_not_fail_a_switch_of_all_that_the_mirror_has() {
    let (work, old, _new) = teams(&[]);
    let gate = "run: 'test -e moved || ! touch moved'";
    let first = format!(
        "wave: {{name: first, topics: [a, b, c], steps: [forward_clients, {gate}, switch_over]}}"
    );
    work.playbook(&format!("{START}, {first}, wave: {{name: rest, steps: [forward_clients]}}"));
    work.in_wave("run", "first").exits(1);
    old.create(NewTopic::new("d", 1, 1));
    work.in_wave("run", "first").exits(0).says("switched 3 partitions");
    assert!(old.takes_writes("d"));
}

#[test]
fn a_group_that_has_begun_on_the_destination_holds_the_forwarding_up() {
    let (work, _old, new) = shop();
    work.playbook(START).run().exits(0);
    let early = new.consume("early", "orders", 1);
    work.playbook(&format!("{START}, forward_clients: {{timeout: 1s}}"));
    work.run().exits(1).says("Group \"early\" has begun to read here");
    drop(early);
    work.run().exits(1).says("Group \"early\" has begun to read here");
    new.delete_group("early");
    work.run().exits(0);
}

#[test]
fn waves_that_share_a_transactional_id_switch_together() {
    let (work, _old, new) = teams(&[]);
    forward_two_waves(&work);
    let till = new.begin_transaction("a", 1);
    new.write_with(&till, "b", 0, 1);
    new.end_transaction("a", till, true);
    work.in_wave("run", "a").exits(3).says("--promote").says("the source is still the truth");

    promote(&new);
    work.in_wave("run", "a").exits(0);
    work.run().exits(0);
}

#[test]
fn steps_that_would_cut_moved_clients_off_are_refused() {
    let work = Workspace::new("a:1", "b:1");
    for (steps, problem) in [
        ("switch_over", "needs `forward_clients` first"),
        ("forward_clients, fence_source", "would cut off"),
        ("forward_clients, stop_mirror", "would cut off"),
        ("fence_source, forward_clients", "through the fence"),
        ("forward_clients, switch_over, sync_groups", "cannot come after `switch_over`"),
    ] {
        work.playbook(&format!("{START}, {steps}"))
            .migrate(&["check", "p.yaml"])
            .exits(2)
            .says(problem);
    }
}
