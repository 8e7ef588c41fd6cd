//! `migrate clients`, and the steps that rest on it.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferry_client::NewTopic;
use ferry_wire::mirror::{MirrorState, SteerAction};
use ferry_wire::security::{Acl, Operation, ResourceType};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use serde_json::{Value, json};

use crate::cluster::{AUTHORIZER, PATIENCE, TestCluster, wait_until};
use crate::workspace::{Output, START, Workspace, shop, shop_with, teams, wave};

fn clients(work: &Workspace, more: &[&str]) -> Output {
    work.migrate(&[&["clients", "p.yaml", "--interval", "500ms"], more].concat())
}

/// On a busy machine, a writer may stall for a whole look.
fn clients_when(work: &Workspace, is_ready: impl Fn(&Output) -> bool) -> Output {
    let mut output = None;
    wait_until("the traffic shows", || is_ready(output.insert(clients(work, &[]).exits(0))));
    output.unwrap()
}

fn has_rate(it: &Value) -> bool {
    it["per_second"].as_f64() > Some(0.0)
}

#[track_caller]
fn find<'a>(output: &'a Output, cluster: &str, kind: &str, name: &str) -> &'a Value {
    let is_it = |it: &&Value| it["cluster"] == cluster && it["kind"] == kind && it["name"] == name;
    let found = output.events("client").into_iter().find(is_it);
    found.unwrap_or_else(|| panic!("no {kind} {name} on the {cluster} in\n{}", output.text))
}

/// Each client of a wave as `kind name state`.
fn states(output: &Output, wave: &str) -> Vec<String> {
    let row = output.events("wave_clients").into_iter().find(|it| it["wave"] == wave).unwrap();
    let words =
        |it: &Value| ["kind", "name", "state"].map(|key| it[key].as_str().unwrap()).join(" ");
    row["clients"].as_array().unwrap().iter().map(words).collect()
}

fn config(cluster: &TestCluster, client_id: &str) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &cluster.address).set("client.id", client_id);
    config
}

/// A consumer that assigns its own partition and never commits. Returns once it has read a record.
fn silent_reader(cluster: &TestCluster, client_id: &str, topic: &str) -> BaseConsumer {
    let mut config = config(cluster, client_id);
    config.set("group.id", "unused").set("enable.auto.commit", "false");
    let (consumer, mut from) =
        (config.create::<BaseConsumer>().unwrap(), TopicPartitionList::new());
    from.add_partition_offset(topic, 0, Offset::Beginning).unwrap();
    consumer.assign(&from).unwrap();
    wait_until("a record comes", || {
        matches!(consumer.poll(Duration::from_millis(100)), Some(Ok(_)))
    });
    consumer
}

/// Runs `test` while `work` is repeated.
fn during<T>(work: impl Fn() + Sync, test: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    work();
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                work();
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        test()
    })
}

fn send(producer: &BaseProducer, topic: &str, timestamp: Option<i64>) {
    let record =
        BaseRecord { timestamp, ..BaseRecord::to(topic).partition(0).key("k").payload("v") };
    producer.send(record).unwrap();
    producer.flush(PATIENCE).unwrap();
}

#[test]
fn every_kind_of_client_is_listed_in_its_wave_before_any_run() {
    let (work, old, new) = teams(&[]);
    old.create(NewTopic::new("yearly", 1, 1));
    send(&config(&old, "batch").create().unwrap(), "yearly", Some(1_000_000_000_000));
    work.playbook(&format!("{START}, {}, {}", wave("one", "a", ""), wave("rest", "", "")));
    let _member = old.consume("live", "a", 3);
    let _reader = silent_reader(&old, "odd \u{1b}[2J\u{202e}id", "b");
    let _open = old.begin_transaction("c", 2);
    let idempotent = config(&old, "sure").set("enable.idempotence", "true").create().unwrap();
    let traffic = || {
        send(&idempotent, "a", None);
        old.write_raw("a", "no id");
        old.commit("reads-b", "b", 0, 4);
    };
    let is_busy = |output: &Output| {
        let producers = find(output, "source", "writers", "a")["producers"].as_array().unwrap();
        // It commits the same offset again and again.
        find(output, "source", "group", "reads-b")["active"] == true
            && producers.iter().all(has_rate)
    };
    let output = during(traffic, || clients_when(&work, is_busy));
    let output = output.never_says("\u{1b}").never_says("\u{202e}");

    let live = find(&output, "source", "group", "live");
    assert_eq!((&live["wave"], &live["members"][0]["host"]), (&json!("one"), &json!("127.0.0.1")));
    assert!(live["lag"].as_i64() >= Some(7) && live["members"][0]["lag"] == live["lag"]);
    let quiet = find(&output, "source", "group", "reads-c");
    assert!(quiet["active"] == false && quiet["last_active"].is_string());
    let producers = find(&output, "source", "writers", "a")["producers"].as_array().unwrap();
    let with_id = producers.iter().filter(|it| it["producer_id"].is_i64()).count();
    assert_eq!((producers.len(), with_id), (2, 1));
    assert_eq!(find(&output, "source", "writers", "yearly")["last_active"], "2001-09-09T01:46:40Z");
    let id = find(&output, "source", "transactional_id", "c-10");
    assert_eq!((&id["open"], &id["topics"]), (&json!(true), &json!(["c"])));
    let reader = find(&output, "source", "connection", "odd \u{1b}[2J\u{202e}id");
    assert_eq!((&reader["reads"], &reader["wave"]), (&json!(["b"]), &json!("rest")));
    assert_eq!(
        (&reader["software"], &reader["principal"]),
        (&json!("librdkafka"), &json!("User:ANONYMOUS"))
    );
    let gone = find(&output, "source", "connection", "batch");
    assert_eq!((&gone["open_connections"], &gone["writes"]), (&json!(0), &json!(["yearly"])));
    assert!(states(&output, "rest").contains(&"writers yearly idle".to_owned()));
    assert!(new.wait(new.client.metadata()).unwrap().topics.is_empty(), "nothing was created");
    assert!(!work.path(".migrate").exists());
    clients(&work, &["--wave", "one"]).exits(0).says("group live on a").never_says("reads-b");
    drop(output.never_says("ferry-migrate"));
}

#[test]
fn a_client_has_moved_once_it_works_on_the_destination_and_the_mirror_is_none() {
    let (work, mut old, new) = teams(&[]);
    work.playbook(&format!(
        "{START}, sync_groups, {}, {}",
        wave("one", "a", ""),
        wave("rest", "", "")
    ));
    work.in_wave("run", "one").exits(0);
    let output = during(|| old.write_raw("b", "copied"), || clients(&work, &[])).exits(0);
    assert_eq!(states(&output, "one"), ["group reads-a not_moved", "writers a not_moved"]);
    let is_placed = |it: &&Value| it["cluster"] == "destination" && it["selected"] == true;
    assert_eq!(output.events("client").into_iter().find(is_placed), None);
    drop(output.never_says("ferry-mirror"));

    new.commit("reads-a", "a", 0, 5);
    new.write("a", 0, 1);
    assert_eq!(states(&clients(&work, &[]), "one"), ["group reads-a moved", "writers a moved"]);
    old.write("a", 0, 1);
    assert_eq!(states(&clients(&work, &[]), "one"), ["group reads-a moved", "writers a not_moved"]);

    old.shut_down();
    work.write("quick.properties", "default.api.timeout.ms=1000");
    work.write(
        "p.yaml",
        work.read("p.yaml").replace("source:\n", "source:\n  config: quick.properties\n"),
    );
    let output = clients(&work, &[]).exits(0).says("the source did not answer");
    assert_eq!(states(&output, "one"), ["group reads-a unknown", "writers a unknown"]);
}

#[test]
fn a_topic_that_cannot_be_read_is_still_named_while_it_is_written() {
    let (work, old, _new) = shop_with(AUTHORIZER);
    old.grant(Acl::allow("User:*", Operation::Write, ResourceType::Topic, "orders"));
    old.grant(Acl::allow("User:*", Operation::Describe, ResourceType::Topic, "__consumer_offsets"));
    work.playbook(START);
    let is_busy = |output: &Output| has_rate(find(output, "source", "writers", "orders"));
    let output = during(|| old.write_raw("orders", "x"), || clients_when(&work, is_busy));
    assert_eq!(find(&output, "source", "writers", "orders")["producers"], json!([]));
    output.says("grant this client Read on them").says("Read on topic __consumer_offsets");
}

#[test]
fn watching_reports_a_client_that_came_and_went() {
    let (work, old, _new) = shop();
    let watch =
        work.playbook(START).spawn(&["clients", "p.yaml", "--watch", "--interval", "200ms"]);
    watch.wait_for("Seen at work");
    send(&config(&old, "cron").create().unwrap(), "orders", None);
    watch.wait_for("no longer: source: client cron at 127.0.0.1");
}

#[test]
fn logs_add_clients_and_a_file_that_is_no_log_is_refused() {
    let (work, _old, _new) = shop();
    let line = "[2025-03-04 05:06:07,089] DEBUG Completed request:RequestHeader(apiKey=FETCH, \
        apiVersion=3, clientId=relic, correlationId=3) -- {replica_id=-1,topics=[{topic=orders,\
        partitions=[]}]},response:{} from connection 10.0.0.1:9092-10.0.0.7:41000-2;totalTime:1.5,\
        principal:User:ann,listener:SSL (kafka.request.logger)\r\n";
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(line.as_bytes()).unwrap();
    let packed = packed.finish().unwrap();
    work.playbook(START).write("r.log.1.gz", &packed);
    work.write("r.log", line.replace("05:06", "06:00"));
    let output = clients(&work, &["--source-log", "r.log", "r.log.1.gz"]).exits(0);
    let relic = find(&output, "source", "logged", "relic");
    assert_eq!((&relic["lines"], &relic["too_old"]), (&json!(2), &json!(["Fetch v3"])));
    output.says("reads orders; last at 2025-03-04 06:00:07").says("Too old for Kafka 4: relic");

    work.write("empty.log", "");
    work.write("server.log", "[2025-03-04 05:06:07,089] INFO started (kafka.server.KafkaServer)\n");
    work.write("cut.gz", &packed[..packed.len() / 2]);
    for file in ["empty.log", "server.log", "cut.gz", "absent.log", "."] {
        clients(&work, &["--source-log", "r.log", "--source-log", file]).exits(2).says(file);
    }
}

#[test]
fn a_reader_that_only_the_request_log_shows_keeps_the_old_cluster() {
    let (work, _old, _new) = shop();
    let retire = |timeout| {
        let options =
            format!("source_logs: 'r.log*', idle_groups: '.*', quiet_for: 0s, timeout: {timeout}");
        work.playbook(&format!("{START}, stop_mirror, verify_retired: {{{options}}}")).run()
    };
    retire("1m").exits(2).says("matches no request log");
    let second = std::sync::atomic::AtomicU64::new(0);
    let log_of = |client: &str, body: &str| {
        let at =
            std::time::UNIX_EPOCH + Duration::from_secs(second.fetch_add(1, Ordering::Relaxed));
        let time = humantime::format_rfc3339(at).to_string()[..19].replace('T', " ");
        let line = format!(
            "[{time},000] DEBUG Completed request:RequestHeader(apiKey=FETCH, apiVersion=10, \
             clientId={client}, correlationId=3) -- {{replica_id=-1,{body}}},\
             response:{{}} from connection 10.0.0.1:9092-10.0.0.7:41000-2;\
             totalTime:1.5,principal:User:ann,listener:SSL (kafka.request.logger)\n"
        );
        let file = std::fs::File::options().create(true).append(true).open(work.path("r.log"));
        file.unwrap().write_all(line.as_bytes()).unwrap();
    };
    let log = |client| log_of(client, "topics=[{topic=orders,partitions=[]}]");
    log("tail");
    retire("1s").exits(3).says("r.log* has no new line");
    during(|| log("tail"), || drop(retire("2s").exits(3).says("tail").says("10.0.0.7")));
    // On a quiet topic, only the fetch that opens a session names it.
    during(
        || log_of("line\nbreak", "session_id=7,epoch=9,topics=[]"),
        || {
            drop(
                retire("2s")
                    .exits(3)
                    .says(r#"still reading the source: in the log, client "line\nbreak""#),
            )
        },
    );
    std::fs::rename(work.path("r.log"), work.path("r.log.1")).unwrap();
    during(
        || log("ferry-mirror-m"),
        || drop(retire("1m").exits(0).sums_up("proven", "the old cluster can go")),
    );
}

#[test]
fn a_step_that_is_held_up_names_the_client() {
    let (work, old, new) = shop();
    work.playbook(START).run().exits(0);
    // The lag then holds the steps up, even if the writer stalls.
    new.steer("m", SteerAction::Pause, MirrorState::Paused);
    let producer = config(&old, "till").set("enable.idempotence", "true").create().unwrap();
    during(
        || send(&producer, "orders", None),
        || {
            for (extra, step) in [
                ("", "wait_for_zero_lag: {quiet_for: 0s, timeout: 1s}"),
                ("", "fence_source: {quiet_for: 4s, timeout: 5s}"),
                ("", "stop_mirror: {timeout: 1s}"),
                ("max_pause: 1s", "wait_for_zero_lag, stop_mirror"),
            ] {
                let output = work.playbook_with(extra, &format!("{START}, {step}")).run();
                output
                    .says("written by producer 0 (")
                    .says("records/s")
                    .says("client till at 127.0.0.1");
            }
        },
    );
    let _open = old.begin_transaction("orders", 1);
    let output = work.playbook(&format!("{START}, stop_mirror: {{timeout: 1s}}")).run();
    output.exits(3).says("it belongs to transactional id orders-").says("(producer 1");
}

#[test]
fn the_last_check_covers_every_wave_and_every_kind_of_client() {
    let (work, old, new) = teams(&[]);
    let retire = |options: &str| {
        let waves = format!("{}, {}", wave("one", "a", ""), wave("rest", "", ""));
        work.playbook(&format!("{START}, {waves}, verify_retired: {{quiet_for: 400ms, {options}}}"))
            .run()
    };
    retire("timeout: 500ms").exits(3).says("group reads-a: has neither members nor a new commit");
    // These commits come before the next try begins, so only the stops can tell that they are new.
    ["a", "b", "c"].into_iter().for_each(|it| new.commit(&format!("reads-{it}"), it, 0, 5));

    let reader = silent_reader(&old, "forgotten", "a");
    retire("timeout: 1s").exits(3).says("topic a: still used on the source: client forgotten");
    drop(reader);
    let output = during(|| old.commit("reads-c", "c", 0, 4), || retire("timeout: 1s"));
    output.exits(3).says("group reads-c, topic c: still committing on the source");
    retire("timeout: 2m").exits(0).sums_up("proven", "the old cluster can go");
}
