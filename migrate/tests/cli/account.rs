//! Exit 0 means that nothing was lost, whatever changes while a playbook runs.

use std::collections::BTreeMap;

use ferry_client::NewTopic;
use ferry_wire::mirror::{MirrorState, StartMirrorRequest};
use ferry_wire::security::{ANY_USER, Acl, Operation, QuotaEntity, ResourceType, ScramMechanism};
use rdkafka::TopicPartitionList;
use rdkafka::consumer::Consumer;
use rdkafka::producer::Producer;
use serde_json::Value;

use crate::cluster::{AUTHORIZER, PATIENCE, TestCluster, flip, wait_until};
use crate::fence::FENCE;
use crate::workspace::{START, Workspace, shop, shop_with};

/// Halts the run until [`go`].
const GATE: &str = "run: test -e go";

fn go(work: &Workspace) -> &Workspace {
    work.write("go", "");
    work
}

fn report(work: &Workspace) -> Value {
    serde_json::from_str(&work.read(".migrate/m/report.json")).unwrap()
}

#[test]
fn what_the_source_takes_after_the_last_check_is_open_until_it_is_accepted() {
    let (work, old, _new) = shop();
    let steps = format!("{START}, stop_mirror, verify_offsets, verify_groups, {GATE}");
    work.playbook(&steps).run().exits(1);
    let odd = "a\n${X} \"é\"";
    old.write("orders", 0, 50);
    old.commit("billing", "orders", 0, 70);
    old.commit(odd, "orders", 1, 7);
    old.create(NewTopic::new("late", 1, 1));
    old.set_config("orders", "retention.ms", "987654321");

    let output = go(&work).run().leaves_open(&[
        ("written_after_cut", "orders:0"),
        ("committed_after_cut", "billing on orders"),
        ("committed_after_cut", &format!("{odd} on orders")),
        ("not_moved", "late"),
        ("config_differs", "retention.ms of orders"),
    ]);
    let output = output.says("50 offsets were written").never_says("Proven");
    assert_eq!(report(&work)["result"], "unfinished");
    assert_eq!(report(&work)["account"][0]["status"], "open");
    assert_eq!(work.status().exits(0).events("status")[0]["state"], "unfinished");

    let accepted = work.playbook_with(output.lines_to_accept(), &steps).run().exits(0);
    assert_eq!(accepted.events("summary")[0]["account"]["accepted"], 5);
    accepted
        .sums_up("warnings", "accepted: topic orders, partition 0, offset 100")
        .sums_up("proven", "1 partition copied up to the cut")
        .never_says("took no commit");
    assert_eq!(work.status().exits(0).events("status")[0]["state"], "finished");
    work.verify().exits(0);

    // A finished playbook is judged anew each time, and an acceptance covers only what it names.
    old.write("orders", 1, 1);
    work.run().leaves_open(&[("written_after_cut", "orders:1")]);
}

#[test]
fn a_journal_speaks_only_for_its_own_clusters() {
    let (mut work, old, new) = shop();
    let init = |work: &Workspace, file| {
        let sides = ["--source", &work.source, "--destination", &work.destination];
        work.migrate(&[&["init", "-o", file], &sides[..]].concat()).exits(0);
        work.read(file).lines().find(|line| line.starts_with("name:")).unwrap().to_owned()
    };
    assert_eq!(init(&work, "staging.yaml"), "name: old-to-new");
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    let proof = work.read(".migrate/m/report.html");

    let other = TestCluster::start();
    other.create(NewTopic::new("orders", 1, 1));
    work.destination = other.address.clone();
    work.run().exits(3).says("the destination is now cluster").never_says("Proven");
    (work.source, work.destination) = (other.address.clone(), new.address.clone());
    work.run().exits(3).says("the source is now cluster").never_says("Proven");
    work.status().exits(3).never_says("has finished");
    assert_eq!(init(&work, "production.yaml"), "name: old-to-new-2");

    // What cannot be seen is open, but does not replace the proof.
    work.source = old.address.clone();
    work.write("old.properties", "default.api.timeout.ms=1000");
    let hurried = work.read("p.yaml").replace("source:\n", "source:\n  config: old.properties\n");
    work.write("p.yaml", hurried);
    drop(old);
    work.run().leaves_open(&[("unseen", "source")]);
    assert_eq!(work.read(".migrate/m/report.html"), proof);
}

#[test]
fn a_topic_that_comes_too_late_for_its_wave_goes_with_a_later_one_or_is_open() {
    let (work, old, new) = shop();
    old.create(NewTopic::new("logs", 1, 1));
    let first = "wave: {name: orders, topics: 'orders.*', steps: [stop_mirror]}";
    let output = work.playbook(&format!("{START}, {first}")).run();
    output.leaves_open(&[("not_moved", "logs")]);

    old.create(NewTopic::new("orders-refunds", 1, 1));
    old.write("orders-refunds", 0, 7);
    old.commit("billing", "orders-refunds", 0, 3);
    let rest = "wave: {name: rest, groups: nobody, steps: [stop_mirror, verify_data]}";
    work.playbook(&format!("{START}, {first}, {rest}, delete_mirror"));
    work.run().exits(0).sums_up("proven", "wave rest: 7 records in 2 partitions equal");
    assert_eq!(new.committed("billing", "orders-refunds", 0), Some(3));
    assert!(new.takes_writes("orders-refunds"));

    old.create(NewTopic::new("orders-later", 1, 1));
    work.run().leaves_open(&[("not_moved", "orders-later")]);
}

#[test]
fn a_topic_that_is_hidden_after_preflight_keeps_the_old_cluster() {
    let (work, old, _new) = shop_with(AUTHORIZER);
    let retire = "verify_retired: {quiet_for: 0s, idle_groups: billing}";
    work.playbook(&format!("preflight, {START}, stop_mirror, {GATE}, {retire}")).run().exits(1);
    old.create(NewTopic::new("secret", 1, 1));
    let acl = Acl::allow("User:other", Operation::Read, ResourceType::Topic, "secret");
    old.grant(acl);
    go(&work).run().leaves_open(&[("hidden", "secret")]).never_says("can go");
}

#[test]
fn a_consumer_that_was_tried_on_the_destination_stops_the_run_before_the_pause() {
    let (work, _old, new) = shop();
    let copy = format!("{START}, sync_groups");
    work.playbook(&copy).run().exits(0).says("synced 2 positions of 1 group");
    drop(new.consume("billing", "orders", 5));
    drop(new.consume("experiment", "orders", 5));

    let open = [("position_differs", "billing on orders")];
    work.playbook(&format!("{copy}, run: touch stopped, wait_for_zero_lag, stop_mirror"));
    work.run().leaves_open(&open).says("the cutover cannot begin");
    assert!(!work.path("stopped").exists());
    work.playbook(&format!("{copy}, stop_mirror: {{timeout: 1s}}")).run().leaves_open(&open);

    new.commit("billing", "orders", 0, 50);
    work.run().exits(0).sums_up("proven", "2 positions of 1 group equal at the cut");
}

#[test]
fn a_transaction_that_holds_a_position_blocks_the_promotion() {
    hold_a_position(false, "which holds a group's offsets");
    hold_a_position(true, "group billing, topic orders, partition 0: an open transaction holds");
}

fn hold_a_position(hides_offsets_topic: bool, finding: &str) {
    let (work, old, new) = shop_with(AUTHORIZER);
    if hides_offsets_topic {
        old.grant(Acl::deny(ANY_USER, Operation::All, ResourceType::Topic, "__consumer_offsets"));
    }
    old.create(NewTopic::new("elsewhere", 1, 1));
    let producer = old.begin_transaction("elsewhere", 1);
    let mut offsets = TopicPartitionList::new();
    offsets.add_partition_offset("orders", 0, rdkafka::Offset::Offset(90)).unwrap();
    let group = old.consumer("billing").group_metadata().unwrap();
    producer.send_offsets_to_transaction(&offsets, &group, PATIENCE).unwrap();

    work.playbook_with(
        "topics: {include: orders}",
        &format!("{START}, stop_mirror: {{timeout: 1s}}"),
    );
    work.run().exits(3).says(finding);
    old.end_transaction("elsewhere", producer, true);
    work.playbook_with("topics: {include: orders}", &format!("{START}, stop_mirror"))
        .run()
        .exits(0);
    assert_eq!(new.committed("billing", "orders", 0), Some(90));
}

#[test]
fn nothing_is_copied_to_where_more_is_allowed() {
    let (mut work, old, _new) = shop_with(AUTHORIZER);
    let open = TestCluster::start();
    work.destination = open.address.clone();
    work.playbook(START).run().leaves_open(&[("authorizer", "destination")]);
    assert!(
        open.wait(open.client.metadata()).unwrap().topics.keys().all(|it| it.starts_with("__"))
    );
    drop(old);

    let closed = [AUTHORIZER[0], ("super.users", "User:ANONYMOUS")];
    let (old, new) = (TestCluster::start_with(&closed), TestCluster::start_with(AUTHORIZER));
    old.create(NewTopic::new("orders", 1, 1));
    let work = Workspace::new(&old.address, &new.address);
    work.playbook(START).run().leaves_open(&[("authorizer", "allow.everyone.if.no.acl.found")]);

    // Nor does a fence grant anything there, whatever the playbook says.
    let steps = format!("{START}, fence_source: {{allow_everyone: true, quiet_for: 0s}}");
    let accept = "accept: [{code: authorizer, subject: allow.everyone.if.no.acl.found}]";
    work.playbook_with(accept, &steps).run().exits(0);
    assert_eq!(
        old.acls(),
        [Acl::deny(ANY_USER, Operation::Write, ResourceType::Topic, "orders")].into()
    );
}

#[test]
fn a_right_that_changes_on_the_source_after_the_cut_is_open() {
    let (work, old, new) = shop_with(AUTHORIZER);
    let on_group = |name| Acl::allow("User:a", Operation::Read, ResourceType::Group, name);
    old.grant(on_group("revoked"));
    old.grant(on_group("tidied"));
    work.playbook(&format!("{START}, {FENCE}, stop_mirror, {GATE}")).run().exits(1);
    old.wait(old.client.delete_acls(&[on_group("revoked")])).unwrap();
    old.grant(on_group("granted"));
    // What the new cluster's owner does there is no loss.
    new.wait(new.client.delete_acls(&[on_group("tidied")])).unwrap();
    new.set_config("orders", "retention.ms", "987654321");
    new.commit("billing", "orders", 0, 60);
    let [revoked, granted] = ["revoked", "granted"].map(|name| on_group(name).to_string());
    go(&work).run().leaves_open(&[("acl_revoked", &revoked), ("acl_missing", &granted)]);

    new.wait(new.client.delete_acls(&[on_group("revoked")])).unwrap();
    new.grant(on_group("granted"));
    let output = work.run().exits(0).says("The source is fenced");
    output.sums_up("warnings", "changed on the destination since the cut");

    let fence = Acl::deny(ANY_USER, Operation::Write, ResourceType::Topic, "orders");
    old.wait(old.client.delete_acls(&[fence])).unwrap();
    work.run()
        .exits(0)
        .never_says("is fenced")
        .sums_up("warnings", "its fence is not in place on orders");
    work.status().exits(0).never_says("is fenced");
}

#[test]
fn quotas_follow_the_source_until_the_cut() {
    let (work, old, new) = shop();
    let set = |cluster: &TestCluster, user, rate| {
        let change = [(QuotaEntity::user(user), [("producer_byte_rate".to_owned(), rate)].into())];
        cluster.wait(cluster.client.alter_quotas(&change.into())).unwrap();
    };
    let rates = || {
        let all = new.wait(new.client.describe_quotas()).unwrap();
        BTreeMap::from_iter(
            all.iter().map(|(who, it)| (who.to_string(), it["producer_byte_rate"] as u32)),
        )
    };
    set(&old, "changed", Some(1000.0));
    set(&old, "deleted", Some(1000.0));
    set(&new, "own", Some(5.0));
    work.playbook(&format!("copy_quotas, {START}, {GATE}, stop_mirror")).run().exits(1);
    set(&old, "changed", Some(2000.0));
    set(&old, "deleted", None);
    set(&old, "added", Some(3000.0));
    go(&work).run().exits(0).sums_up("proven", "2 quotas copied");
    let expected = [("user added", 3000), ("user changed", 2000), ("user own", 5)];
    assert_eq!(rates(), expected.map(|(who, rate)| (who.to_owned(), rate)).into());

    set(&old, "added", None);
    work.run().leaves_open(&[("quota_differs", "producer_byte_rate of user added")]);
    assert_eq!(rates().len(), 3);
}

#[test]
fn a_password_that_cannot_be_compared_is_open() {
    let (work, old, new) = shop();
    for (cluster, password) in [(&old, "one"), (&new, "two")] {
        cluster
            .wait(cluster.client.set_scram_password("a", ScramMechanism::Sha256, password))
            .unwrap();
    }
    work.playbook(&format!("copy_users, {START}, stop_mirror"));
    work.run().leaves_open(&[("password_unseen", "the SCRAM-SHA-256 password of user a")]);
}

#[test]
fn a_topic_that_was_made_again_is_open_even_at_the_same_length() {
    let (work, old, new) = shop();
    old.create(NewTopic::new("logs", 1, 1));
    old.write("logs", 0, 3);
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    for (cluster, topic, lengths) in [(&old, "logs", &[3][..]), (&new, "orders", &[100, 40])] {
        cluster.wait(cluster.client.delete_topics(&[topic.to_owned()])).unwrap();
        cluster.create(NewTopic::new(topic, lengths.len() as i32, 1));
        (0..).zip(lengths).for_each(|(partition, length)| cluster.write(topic, partition, *length));
    }
    work.run().leaves_open(&[("topic_replaced", "logs"), ("topic_replaced", "orders")]);
}

#[test]
fn unread_records_that_only_the_source_still_has_are_open() {
    let (work, _old, new) = shop();
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    new.trim("orders", 0, 50);
    work.run().leaves_open(&[("records_missing", "orders:0")]);
    // Retention would explain that, but not the loss of records that a group has yet to read.
    new.set_config("orders", "retention.bytes", "1000000000");
    work.run().exits(0).sums_up("warnings", "has dropped 50 offsets");
    new.trim("orders", 0, 51);
    work.run().leaves_open(&[("unread_dropped", "billing on orders")]);
}

#[test]
fn deleting_the_evidence_from_the_source_closes_nothing() {
    let (work, old, new) = shop();
    for topic in ["logs", "spare"] {
        old.create(NewTopic::new(topic, 1, 1));
    }
    old.commit("audit", "spare", 0, 0);
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    old.write("logs", 0, 5);
    old.commit("late", "orders", 0, 7);
    let open = [("written_after_cut", "logs:0"), ("committed_after_cut", "late on orders")];
    work.run().leaves_open(&open);

    old.delete_group("late");
    old.wait(old.client.delete_topics(&["logs".to_owned(), "spare".to_owned()])).unwrap();
    work.run().leaves_open(&open).says("has since deleted the topic");
    new.wait(new.client.delete_topics(&["spare".to_owned()])).unwrap();
    work.verify().leaves_open(&[open[0], open[1], ("topic_missing", "spare")]);
}

#[test]
fn a_standby_that_was_stopped_is_open_and_a_new_copy_is_compared_anew() {
    let (work, old, new) = shop();
    let steps = format!("{START}, verify_data");
    work.playbook(&steps).run().exits(0);
    new.wait(new.client.stop_mirror("m", None)).unwrap();
    wait_until("it has stopped", || new.states("m") == [MirrorState::Stopped; 2]);
    work.run().leaves_open(&[("not_copying", "orders")]);

    old.wait(old.client.delete_topics(&["orders".to_owned()])).unwrap();
    old.create(NewTopic::new("orders", 2, 1));
    old.write("orders", 0, 100);
    let (mirror, include) = ("m".to_owned(), "orders".to_owned());
    let anew =
        StartMirrorRequest { mirror, include, force: true, restart: true, ..Default::default() };
    new.wait(new.client.start_mirror_with(&anew)).unwrap();
    let steps = format!("{steps}, wait_for_lag: {{below: 1}}");
    work.playbook(&steps).run().exits(0).never_says("records in 2 partitions equal");
    work.playbook(&format!("{steps}, verify_data")).run().exits(0).sums_up("proven", "100 records");
}

#[test]
fn the_grant_that_an_old_fence_left_on_the_destination_is_open() {
    let (work, _old, new) = shop_with(AUTHORIZER);
    let grant = Acl::allow(ANY_USER, Operation::All, ResourceType::Topic, "orders");
    new.grant(grant.clone());
    work.playbook(START).run().leaves_open(&[("acl_revoked", &grant.to_string())]);
}

#[test]
fn the_report_has_true_counts_and_forgets_no_difference() {
    let (work, old, new) = shop();
    let unread = || {
        Vec::from_iter([0, 1].map(|at| report(&work)["partitions"][at]["not_compared"].as_u64()))
    };
    let output = work.playbook(START).run().exits(0);
    output.sums_up("not_checked", "140 offsets count as moved on the evidence of their offsets");
    assert_eq!(unread(), [Some(100), Some(40)]);
    assert!(!work.read(".migrate/m/report.html").contains("banner good"));

    new.damage("orders-1", 3, true, flip("value-3."));
    work.playbook(&format!("{START}, verify_data, stop_mirror")).run().exits(3);
    let steps = &report(&work)["steps"];
    assert_eq!([&steps[3]["state"], &steps[4]["state"]], ["failed", "pending"]);
    // Taking the step away does not take away what it found.
    work.playbook(&format!("{START}, stop_mirror"))
        .run()
        .leaves_open(&[("records_differ", "orders:1")]);

    new.damage("orders-1", 3, true, flip("value-3."));
    work.playbook(&format!("{START}, verify_data")).run().exits(0);
    assert!(work.read(".migrate/m/report.html").contains("banner good"));
    old.write("orders", 0, 5);
    work.playbook(&format!("{START}, verify_data, stop_mirror")).run().exits(0);
    assert_eq!(unread(), [Some(5), Some(0)]);
}

#[test]
fn the_account_takes_no_more_requests_for_more_topics_and_groups() {
    let requests = |more: usize| {
        let (mut work, old, _new) = shop_with(AUTHORIZER);
        for name in (0..more).map(|number| format!("more-{number}")) {
            old.create(NewTopic::new(&name, 2, 1));
            old.commit(&name, &name, 0, 0);
        }
        work.playbook(&format!("{START}, {FENCE}, stop_mirror")).run().exits(0);
        work.log = "ferry_client=trace";
        work.run().exits(0).text.matches("sending a request").count()
    };
    let (few, many) = (requests(0), requests(15));
    // Calls that race for the first connection to a broker may each open one.
    assert!(few > 0 && many < few + 10, "{few} requests for 1 topic, {many} for 16");
}
