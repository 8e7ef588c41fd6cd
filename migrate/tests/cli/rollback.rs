//! Going back, on either side of the promotion.

use std::time::SystemTime;

use ferry_client::NewTopic;
use ferry_wire::mirror::MirrorState;
use ferry_wire::security::{ANY_USER, Acl, Operation, QuotaEntity, ResourceType, ScramMechanism};
use ferry_wire::{Timestamp, topic_name};
use kafka_protocol::messages::CreatePartitionsRequest;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use serde_json::Value;

use crate::cluster::{AUTHORIZER, PATIENCE, TestCluster, wait_until};
use crate::fence::FENCE;
use crate::workspace::{JOURNAL, Output, START, Workspace, shop, shop_with};

pub fn roll_back(work: &Workspace) -> Output {
    work.migrate(&["rollback", "p.yaml", "--yes"])
}

fn promote(work: &Workspace) {
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
}

/// Fails with just these findings, as `code subject`.
#[track_caller]
pub fn leaves_open(work: &Workspace, expected: &[&str]) -> Output {
    let output = roll_back(work).exits(3);
    let name = |it: &&Value| format!("{} {}", it["code"], it["subject"]).replace('"', "");
    let mut found: Vec<_> = output.events("finding").iter().map(name).collect();
    found.sort();
    assert_eq!(found, expected, "\n{}", output.text);
    output
}

/// Pastes the lines that the findings offer.
pub fn accept(work: &Workspace, output: &Output) {
    let playbook = work.read("p.yaml");
    let head = if playbook.contains("accept:") { "" } else { "accept:\n" };
    let findings = output.events("finding");
    let lines = findings.iter().map(|it| format!("  {}\n", it["accept"].as_str().unwrap()));
    work.write("p.yaml", playbook + head + &lines.collect::<String>());
}

fn report(work: &Workspace) -> Value {
    serde_json::from_str(&work.read(".migrate/m/report.json")).unwrap()
}

/// The offset map's runs in the first partition.
pub fn runs(work: &Workspace) -> Vec<[i64; 3]> {
    let map: Value = serde_json::from_str(&work.read(".migrate/m/offset-map.json")).unwrap();
    let runs = map["partitions"][0]["runs"].as_array().unwrap().iter();
    runs.map(|run| ["destination", "source", "count"].map(|key| run[key].as_i64().unwrap()))
        .collect()
}

fn send(cluster: &TestCluster, record: FutureRecord<'_, str, [u8]>) {
    let mut config = rdkafka::ClientConfig::new();
    let producer: FutureProducer =
        config.set("bootstrap.servers", &cluster.address).create().unwrap();
    cluster.wait(producer.send(record.partition(0), PATIENCE)).unwrap();
}

fn delete(cluster: &TestCluster, topic: &str) {
    cluster.wait(cluster.client.delete_topics(&[topic.to_owned()])).unwrap();
}

fn stop_by_hand(new: &TestCluster, topic: &str) {
    new.wait(new.client.stop_mirror("m", Some(topic))).unwrap();
    wait_until("the topic is stopped", || {
        let mirrors = new.wait(new.client.describe_mirrors(Some("m"))).unwrap();
        let topics = mirrors[0].topics.iter().filter(|it| it.name == topic);
        topics.flat_map(|it| &it.partitions).all(|it| it.state == MirrorState::Stopped)
    });
}

pub fn is_fenced_by_size(cluster: &TestCluster, topic: &str) -> bool {
    cluster.configs(topic)["max.message.bytes"].value.as_deref() == Some("78")
}

#[test]
fn before_the_promotion_it_needs_no_destination() {
    let (work, old, mut new) = shop_with(AUTHORIZER);
    work.playbook(&format!("{START}, {FENCE}, run: exit 1, stop_mirror"));
    roll_back(&work).exits(2).says("no journal of a run");
    work.run().exits(1);
    new.shut_down();
    work.write("quick.properties", "default.api.timeout.ms=500");
    work.write(
        "p.yaml",
        work.read("p.yaml").replace("steps:", "  config: quick.properties\nsteps:"),
    );
    roll_back(&work)
        .exits(0)
        .sums_up("warnings", "the destination was not asked")
        .never_says("Nothing was promoted");
    assert!(old.acls().is_empty() && old.takes_writes("orders"));
}

#[test]
fn after_the_promotion_each_record_comes_back_once_at_its_offset() {
    let (work, old, new) = shop_with(AUTHORIZER);
    work.playbook(&format!("{START}, {FENCE}, stop_mirror")).run().exits(0);
    // The cut is at 100. Then come 5 records, 3 aborted ones, and 2 committed ones.
    new.write("orders", 0, 5);
    for (records, commit) in [(3, false), (2, true)] {
        new.end_transaction("orders", new.begin_transaction("orders", records), commit);
    }
    let consumer = new.consume("billing", "orders", 1);
    work.migrate(&["rollback", "p.yaml"]).exits(2).says("--yes");
    roll_back(&work).exits(3).says("still consumed on the destination");
    drop(consumer);
    new.commit("billing", "orders", 0, 110);

    let promoted = work.read(JOURNAL).len();
    roll_back(&work)
        .exits(0)
        .sums_up("proven", "7 records copied back at the same offsets")
        .never_says("checkpoints");
    // A crash after any entry, with all the work done or not, repeats no record.
    let journal = work.read(JOURNAL);
    let decided = journal.find("copy_back_decided").unwrap();
    for (end, _) in journal.match_indices('\n').filter(|(end, _)| *end > promoted.max(decided)) {
        if !journal[..end].contains("rolled_back") {
            work.write(JOURNAL, &journal[..=end]);
            work.run().exits(3).says("a rollback of this migration has begun");
            roll_back(&work).exits(0).sums_up("proven", "7 records copied back");
        }
    }
    assert_eq!((old.end("orders", 0), old.end("orders", 1)), (112, 40));
    assert_eq!(old.committed("billing", "orders", 0), Some(110));
    assert_eq!(runs(&work), [[100, 100, 12]]);
    assert!(old.takes_writes("orders") && !new.takes_writes("orders"));

    roll_back(&work).exits(0).says("done earlier");
    work.verify().exits(3).says("was rolled back");
    assert_eq!(work.status().exits(0).events("status")[0]["state"], "rolled_back");
}

#[test]
fn a_stray_write_is_named_and_offsets_shift_only_once_that_is_accepted() {
    let (work, old, new) = shop();
    promote(&work);
    new.write("orders", 0, 5);
    for (records, commit) in [(3, false), (2, true)] {
        new.end_transaction("orders", new.begin_transaction("orders", records), commit);
    }
    new.write("orders", 1, 2);
    new.commit("billing", "orders", 0, 110);
    old.write("orders", 0, 20);
    old.commit("billing", "orders", 0, 50);

    let output = leaves_open(&work, &["offsets_shifted orders:0"]);
    let output =
        output.finds("orders", 0, 100).says("a producer with no id has written 20 records");
    assert!(old.end("orders", 1) == 40 && !is_fenced_by_size(&new, "orders"));
    accept(&work, &output);
    accept(&work, &leaves_open(&work, &["position_rewound billing on orders"]));
    roll_back(&work)
        .exits(0)
        .sums_up("warnings", "checkpoints kept outside Kafka")
        .never_says("at the same offsets and read");
    assert_eq!(runs(&work), [[100, 120, 5], [109, 125, 2]]);
    assert_eq!((old.end("orders", 0), old.end("orders", 1)), (127, 42));
}

#[test]
fn new_timestamps_are_announced_before_the_cutover_and_must_be_accepted() {
    let (work, old, new) = shop();
    old.set_config("orders", "message.timestamp.type", "LogAppendTime");
    work.playbook(&format!("preflight, {START}, stop_mirror")).run().exits(0).advises(
        "warning",
        "way_back",
        "new timestamps",
    );
    new.end_transaction("orders", new.begin_transaction("orders", 3), true);
    accept(&work, &leaves_open(&work, &["timestamps_changed orders:0"]));
    roll_back(&work).exits(0).sums_up("warnings", "lost their times");
    assert_eq!(runs(&work), [[100, 100, 4]]);
}

#[test]
fn one_wave_goes_back_and_the_other_stays() {
    let (work, old, new) = shop();
    old.create(NewTopic::new("logs", 1, 1));
    let waves = "wave: {name: a, topics: orders, steps: [stop_mirror]}, wave: {name: b, steps: [stop_mirror]}";
    work.playbook(&format!("{START}, {waves}")).run().exits(0);
    new.write("logs", 0, 3);
    // A writer that was forgotten on the source is neither lost nor taken for a copy.
    old.write("logs", 0, 1);
    work.migrate(&["rollback", "p.yaml", "--wave", "c"]).exits(2).says("Use one of: a, b");
    let roll_back_b = || work.migrate(&["rollback", "p.yaml", "--wave", "b", "--yes"]);
    accept(&work, &roll_back_b().exits(3).finds("logs", 0, 0));
    roll_back_b()
        .exits(0)
        .sums_up("proven", "wave b: 3 records copied back")
        .sums_up("warnings", "other offsets after the cut");
    assert_eq!(old.end("logs", 0), 4);
    assert!(new.takes_writes("orders") && !new.takes_writes("logs"));
}

#[test]
fn what_was_made_on_the_destination_goes_back_and_a_repeat_undoes_nothing() {
    let (work, old, new) = shop();
    new.create(NewTopic::new("its-own", 1, 1));
    old.set_config("orders", "max.message.bytes", "2000");
    let wave = "wave: {name: a, topics: orders, groups: nobody, steps: [fence_source: {method: size_limit, quiet_for: 0s}, stop_mirror]}";
    work.playbook(&format!("{START}, {wave}")).run().exits(0);
    let grown = CreatePartitionsTopic::default().with_name(topic_name("orders")).with_count(3);
    let request =
        CreatePartitionsRequest::default().with_topics(vec![grown.with_assignments(None)]);
    new.wait(new.client.send(&request.with_timeout_ms(30_000))).unwrap();
    new.set_config("orders", "max.message.bytes", "16384");
    new.set_config("orders", "retention.ms", "86400000");
    new.create(NewTopic::new("refunds", 1, 1).with_config("cleanup.policy", "compact"));
    for (topic, partition, records) in [("orders", 2, 9), ("refunds", 0, 4), ("its-own", 0, 1)] {
        new.write(topic, partition, records);
    }
    // Together they are several times the limit, even compressed.
    let noise = |seed: u32| {
        (0..3000u32).flat_map(move |n| {
            crc32c::crc32c(&[(n * n).to_be_bytes(), seed.to_be_bytes()].concat()).to_be_bytes()
        })
    };
    for seed in 0..5 {
        send(&new, FutureRecord::to("orders").payload(&noise(seed).collect::<Vec<_>>()));
    }
    new.commit("billing", "orders", 0, 103);
    new.commit("late", "refunds", 0, 3);

    let output = roll_back(&work).exits(0).sums_up("proven", "18 records copied back");
    assert!(output.events("accounted").iter().any(|it| it["subject"] == "billing on orders"));
    assert_eq!(
        [("orders", 0), ("orders", 2), ("refunds", 0)].map(|it| old.end(it.0, it.1)),
        [105, 9, 4]
    );
    assert_eq!(old.committed("billing", "orders", 0), Some(103));
    assert_eq!(old.committed("late", "refunds", 0), Some(3));
    for (topic, key, value) in [
        ("orders", "max.message.bytes", "16384"),
        ("orders", "retention.ms", "86400000"),
        ("refunds", "cleanup.policy", "compact"),
    ] {
        assert_eq!(old.configs(topic)[key].value.as_deref(), Some(value));
    }
    assert!(!old.wait(old.client.metadata()).unwrap().topics.contains_key("its-own"));
    assert!(new.takes_writes("its-own") && !new.takes_writes("refunds"));
    assert_eq!(report(&work)["result"], "rolled_back");

    // The source is in use again, and someone gets past the destination's fence.
    old.write("orders", 0, 10);
    old.trim("orders", 0, 108);
    old.commit("billing", "orders", 0, 112);
    old.set_config("orders", "retention.ms", "604800000");
    new.set_config("orders", "max.message.bytes", "16384");
    new.write("orders", 0, 2);
    let _reader = old.consume("audit", "orders", 1);
    accept(&work, &leaves_open(&work, &["offsets_shifted orders:0"]));
    roll_back(&work).exits(0).sums_up("proven", "20 records copied back");
    assert_eq!((old.end("orders", 0), old.committed("billing", "orders", 0)), (117, Some(112)));
    assert_eq!(old.configs("orders")["retention.ms"].value.as_deref(), Some("604800000"));
    assert!(!new.takes_writes("orders"));
}

#[test]
fn a_topic_that_was_replaced_deleted_or_trimmed_is_named() {
    let (work, old, new) = shop();
    for topic in ["gone", "trimmed"] {
        old.create(NewTopic::new(topic, 1, 1));
        old.write(topic, 0, 10);
    }
    promote(&work);
    ["orders", "gone"].into_iter().for_each(|topic| delete(&new, topic));
    new.create(NewTopic::new("orders", 2, 1));
    new.write("orders", 0, 100);
    new.commit("billing", "orders", 0, 30);
    new.write("trimmed", 0, 10);
    new.trim("trimmed", 0, 14);

    accept(&work, &leaves_open(&work, &["offsets_shifted orders:0"]));
    let open = ["records_lost trimmed:0", "topic_deleted gone", "topic_replaced orders"];
    let output = leaves_open(&work, &open).says("deleted 4 offsets");
    assert_eq!((old.end("orders", 0), old.end("trimmed", 0)), (200, 20));
    assert_eq!(old.committed("billing", "orders", 0), Some(130));
    assert_eq!(report(&work)["result"], "unfinished");
    assert_eq!(work.status().events("status")[0]["state"], "unfinished");
    leaves_open(&work, &open);
    accept(&work, &output);
    roll_back(&work).exits(0).says("but for what `accept` gives up");
    assert_eq!(old.end("orders", 0), 200);
}

#[test]
fn the_destination_says_what_was_promoted() {
    for is_deleted in [false, true] {
        let (work, old, new) = shop();
        old.create(NewTopic::new("logs", 1, 1));
        work.playbook(&format!("{START}, sync_groups, run: exit 1, stop_mirror")).run().exits(1);
        // The stop aborts this, with a marker that the source lacks.
        let _open = old.begin_transaction("logs", 1);
        wait_until("the record is copied", || {
            let mirrors = new.wait(new.client.describe_mirrors(Some("m"))).unwrap();
            let mut copies = mirrors[0].topics.iter().flat_map(|it| &it.partitions);
            copies.any(|it| !it.open_transactions.is_empty())
        });
        stop_by_hand(&new, "orders");
        if is_deleted {
            stop_by_hand(&new, "logs");
            new.wait(new.client.delete_mirror("m")).unwrap();
            new.write("logs", 0, 2);
        }
        new.write("orders", 0, 7);
        new.commit("billing", "orders", 0, 104);
        work.migrate(&["rollback", "p.yaml"]).exits(2).says("takes writes").never_says("read-only");
        if is_deleted {
            accept(&work, &leaves_open(&work, &["offsets_shifted logs:0"]).says("still open"));
        }
        roll_back(&work).exits(0).never_says("Nothing was promoted");
        let ends = [("orders", 0), ("orders", 1), ("logs", 0)].map(|it| old.end(it.0, it.1));
        assert_eq!(ends, [107, 40, if is_deleted { 3 } else { 1 }]);
        assert_eq!(old.committed("billing", "orders", 0), Some(104));
        assert_eq!(is_fenced_by_size(&new, "logs"), is_deleted);
    }
}

#[test]
fn a_group_that_moved_early_comes_back_with_its_position() {
    let (work, old, mut new) = shop();
    work.playbook(&format!("{START}, move_groups, run: exit 1, stop_mirror")).run().exits(1);
    let reader = new.consume("billing", "orders", 30);
    leaves_open(&work, &["still_consumed billing on orders"; 2]);
    drop(reader);
    work.write("quick.properties", "default.api.timeout.ms=500");
    let playbook = work.read("p.yaml");
    work.write("p.yaml", playbook.replace("steps:", "  config: quick.properties\nsteps:"));
    new.shut_down();
    leaves_open(&work, &["unseen destination"]);
    new.start_again();
    work.write("p.yaml", &playbook);
    roll_back(&work).exits(0).says("Nothing was promoted");
    assert_eq!(old.committed("billing", "orders", 0), Some(80));

    // It reads on at the source, and so must be moved anew.
    old.commit("billing", "orders", 0, 90);
    work.write("p.yaml", playbook.replace("exit 1", "exit 0"));
    work.run().exits(0).says("can now consume on the destination");
    assert_eq!(new.committed("billing", "orders", 0), Some(90));
}

#[test]
fn no_group_skips_a_record_or_is_left_in_silence() {
    let (work, old, new) = shop();
    old.commit("both", "orders", 0, 10);
    work.playbook_with("groups: {exclude: [other]}", &format!("{START}, stop_mirror"))
        .run()
        .exits(0);
    old.write("orders", 0, 3);
    old.commit("both", "orders", 0, 20);
    new.write("orders", 0, 5);
    for (group, position) in [("billing", 105), ("both", 30), ("other", 60)] {
        new.commit(group, "orders", 0, position);
    }
    accept(&work, &leaves_open(&work, &["offsets_shifted orders:0"]));
    let open = [
        "position_not_returned both on orders",
        "position_not_returned other on orders",
        "position_rewound billing on orders",
    ];
    leaves_open(&work, &open);
    let positions = ["billing", "both", "other"].map(|group| old.committed(group, "orders", 0));
    assert_eq!((positions, old.end("orders", 0)), ([Some(100), Some(20), None], 108));
    for (group, position) in [("billing", 108), ("both", 30), ("other", 60)] {
        old.commit(group, "orders", 0, position);
    }
    roll_back(&work).exits(0);
}

#[test]
fn access_that_changed_since_the_cut_is_open_and_the_destinations_own_is_not() {
    let (work, old, new) = shop_with(AUTHORIZER);
    let reads = |user| Acl::allow(user, Operation::Read, ResourceType::Group, "theirs");
    let set_user = |user| {
        new.wait(new.client.set_scram_password(user, ScramMechanism::Sha256, "secret")).unwrap();
        let quota = [(QuotaEntity::user(user), [("producer_byte_rate".to_owned(), 9e6)].into())];
        new.wait(new.client.set_quotas(&quota.into())).unwrap();
    };
    old.grant(reads("User:revoked"));
    new.grant(reads("User:admin"));
    set_user("admin");
    promote(&work);
    new.wait(new.client.delete_acls(&[reads("User:revoked")])).unwrap();
    new.grant(reads("User:ann"));
    set_user("ann");

    let output =
        roll_back(&work).exits(3).says("User:ann").says("User:revoked").never_says("admin");
    let codes: Vec<_> = output.events("finding").iter().map(|it| it["code"].clone()).collect();
    assert_eq!(
        codes,
        ["acl_not_returned", "acl_not_returned", "user_not_returned", "quota_not_returned"]
    );
    accept(&work, &output);
    roll_back(&work).exits(0);
    assert_eq!(old.acls(), [reads("User:revoked")].into());
}

#[test]
fn records_that_the_source_would_refuse_are_found_before_any_fence() {
    let (work, old, new) = shop();
    promote(&work);
    let before = report(&work);
    old.set_config("orders", "max.message.bytes", "500");
    old.set_config("orders", "cleanup.policy", "compact");
    old.set_config("orders", "message.timestamp.before.max.ms", "3600000");
    let noise: Vec<_> = (0..500u32)
        .flat_map(|n| crc32c::crc32c(&(n * n * n).to_be_bytes()).to_be_bytes())
        .collect();
    let long_ago = Timestamp::from(SystemTime::now()).0 - 7_200_000;
    let record = || FutureRecord::to("orders").payload(&b"small"[..]);
    send(&new, record().key("large").payload(&noise));
    send(&new, record());
    send(&new, record().key("old").timestamp(long_ago));
    // This one fits once it is compressed.
    send(&new, record().key("zeros").payload(&[0; 5000]));
    new.write("orders", 0, 50);

    let open = [
        "key_missing orders:0",
        "offsets_shifted orders:0",
        "record_too_large orders:0",
        "timestamp_refused orders:0",
    ];
    let output = leaves_open(&work, &open).says("max.message.bytes is 500").never_says("Write");
    assert!(!is_fenced_by_size(&new, "orders"));
    assert_eq!((old.end("orders", 0), report(&work)), (100, before));
    accept(&work, &output);
    roll_back(&work).exits(0).sums_up("proven", "51 records copied back");
    assert_eq!(old.end("orders", 0), 151);
}

#[test]
fn a_missing_right_is_found_before_any_fence() {
    let (work, old, new) = shop_with(AUTHORIZER);
    let on_group = |make: fn(&str, Operation, ResourceType, &str) -> Acl, operation| {
        make(ANY_USER, operation, ResourceType::Group, "billing")
    };
    work.playbook(&format!("{START}, {FENCE}, stop_mirror")).run().exits(0);
    new.write("orders", 0, 5);
    new.create(NewTopic::new("refunds", 1, 1));
    new.write("refunds", 0, 1);
    new.commit("billing", "orders", 0, 60);
    old.grant(on_group(Acl::allow, Operation::All));
    for operation in
        [Operation::Describe, Operation::DescribeConfigs, Operation::Read, Operation::Write]
    {
        old.grant(Acl::allow(ANY_USER, operation, ResourceType::Topic, "refunds"));
    }
    let cluster = |make: fn(&str, Operation, ResourceType, &str) -> Acl, operation| {
        make(ANY_USER, operation, ResourceType::Cluster, "kafka-cluster")
    };
    old.grant(cluster(Acl::allow, Operation::All));
    old.grant(cluster(Acl::deny, Operation::IdempotentWrite));
    for (denial, open, cause) in [
        (on_group(Acl::deny, Operation::Read), "permission group billing", "lacks Read"),
        (cluster(Acl::deny, Operation::Create), "not_returned refunds:0", "the source says"),
        (
            Acl::deny("User:ANONYMOUS", Operation::Write, ResourceType::Topic, "orders"),
            "permission orders",
            "lacks Write",
        ),
    ] {
        old.grant(denial.clone());
        leaves_open(&work, &[open]).says(cause).says("The source is fenced");
        assert!(new.acls().is_empty());
        old.wait(old.client.delete_acls(&[denial])).unwrap();
    }
    roll_back(&work).exits(0).sums_up("proven", "6 records copied back");
}

#[test]
fn a_source_that_has_lost_the_topic_gets_all_of_it_or_is_refused() {
    let (work, old, new) = shop();
    promote(&work);
    new.write("orders", 0, 5);
    delete(&old, "orders");
    old.create(NewTopic::new("orders", 2, 1));
    old.write("orders", 0, 100);
    leaves_open(&work, &["topic_replaced orders:0"]);
    delete(&old, "orders");
    roll_back(&work).exits(0).sums_up("proven", "145 records copied back");
    assert_eq!((old.end("orders", 0), old.committed("billing", "orders", 0)), (105, Some(50)));
}

#[test]
fn a_position_inside_an_open_transaction_is_waited_for() {
    let (work, old, new) = shop();
    work.playbook_with("patience: 0s", &format!("{START}, stop_mirror")).run().exits(0);
    new.create(NewTopic::new("elsewhere", 1, 1));
    let open = new.begin_transaction("elsewhere", 1);
    let mut config = rdkafka::ClientConfig::new();
    let reader: BaseConsumer = config.set("group.id", "billing").create().unwrap();
    let mut offsets = rdkafka::TopicPartitionList::new();
    offsets.add_partition_offset("orders", 0, rdkafka::Offset::Offset(70)).unwrap();
    open.send_offsets_to_transaction(&offsets, &reader.group_metadata().unwrap(), PATIENCE)
        .unwrap();
    leaves_open(&work, &["unseen group billing"]).says("an open transaction");
    new.end_transaction("elsewhere", open, true);
    wait_until("it is committed", || new.committed("billing", "orders", 0) == Some(70));
    roll_back(&work).exits(0);
    assert_eq!(old.committed("billing", "orders", 0), Some(70));
}

#[test]
fn a_failure_behind_the_fence_rewrites_the_report() {
    let (work, old, new) = shop_with(AUTHORIZER);
    work.playbook_with("patience: 1s", &format!("{START}, {FENCE}, stop_mirror")).run().exits(0);
    let open = new.begin_transaction("orders", 3);
    roll_back(&work).exits(3).says("a transaction is open").says("The destination is fenced");
    let page = work.read(".migrate/m/report.html");
    assert!(page.contains("Not finished") && page.contains("A rollback has begun"), "{page}");
    new.end_transaction("orders", open, true);
    roll_back(&work).exits(0);
    assert_eq!(old.end("orders", 0), 104);
}
