//! `status --watch`, `status --serve`, the reports, and what editors and shells are given.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use ferry_client::NewTopic;
use ferry_wire::security::{ANY_USER, Acl, Operation, ResourceType};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};

use crate::cluster::{AUTHORIZER, PATIENCE, wait_until};
use crate::workspace::{JOURNAL, Output, Process, START, Workspace, shop, teams, wave};

fn request(address: &str, line: &str, host: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "{line} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

pub struct Served {
    _process: Process,
    address: String,
}

impl Served {
    pub fn start(work: &Workspace) -> Self {
        let process = work.spawn(&["status", "p.yaml", "--serve", "127.0.0.1:0"]);
        process.wait_for("until Ctrl-C");
        Self { address: process.text().split('/').nth(2).unwrap().to_owned(), _process: process }
    }

    /// The answer, once it has all these texts.
    pub fn shows(&self, path: &str, texts: &[&str]) -> String {
        let mut answer = String::new();
        wait_until(&format!("{path} shows {texts:?}"), || {
            answer = request(&self.address, &format!("GET {path}"), "localhost");
            texts.iter().all(|text| answer.contains(text))
        });
        answer
    }
}

fn wave_status(status: &Output, name: &str) -> Value {
    status.events("wave_status").into_iter().find(|it| it["wave"] == name).unwrap().clone()
}

#[test]
fn each_wave_has_a_line_that_says_what_it_waits_for() {
    let (work, old, mut new) = teams(&[]);
    old.create(NewTopic::new("d", 1, 1));
    old.create(NewTopic::new("e", 1, 1));
    let waves = [
        wave("a", "a", ""),
        wave("b", "b", "confirm: Stopped?,"),
        wave("c", "c", "move_groups,"),
        wave("d", "d", "run: exit 7,"),
        wave("e", "e", ""),
    ];
    work.playbook(&format!("{START}, {}", waves.join(", ")));
    assert_eq!(wave_status(&work.status(), "e")["waits_for"]["kind"], "shared_steps");

    work.in_wave("run", "a").exits(0);
    work.in_wave("run", "d").exits(1);
    let _consumer = old.consume("reads-c", "c", 1);
    let runs = ["b", "c"].map(|wave| work.spawn(&["run", "p.yaml", "--wave", wave]));
    runs[0].wait_for("Stopped?");
    runs[1].wait_for("move_groups");
    wait_until("the consumer is named", || {
        wave_status(&work.status(), "c")["waits_for"]["kind"] == "client"
    });
    new.commit("reads-a", "a", 0, 9);
    let status = work.status().exits(0).never_says("verify_groups");
    let lines = Vec::from_iter(
        status.text.lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" ")),
    );
    let expected = [
        "WAVE OWNER STATE HEALTH LAG MOVED NOT MOVED WAITS FOR",
        "a team a finished ok - 1 1 writers of a to move",
        "b team b waiting ok 0 0 2 an answer: Stopped? -> migrate approve p.yaml --wave b --step 8",
        "c team c running ok 0 0 2 group reads-c to leave the source, at step 13 (move_groups)",
        "d team d failed CRITICAL 0 0 0 a remedy: step 18 (run) failed: ",
        "e team e not started ok 0 0 0 its start -> migrate run p.yaml --wave e",
    ];
    for (line, expected) in lines.iter().zip(expected) {
        assert!(line.starts_with(expected), "no {expected:?} in\n{}", status.text);
    }
    assert!(lines.len() < 15, "{}", status.text);
    assert_eq!([status.events("step").len(), status.events("partition").len()], [26, 5]);
    assert_eq!(wave_status(&status, "b")["state"], "running");

    let own = work.in_wave("status", "b").exits(0).says("b-0").says("group reads-b");
    let own = own.says("b: verify_groups").never_says("a-0").never_says("reads-c");
    assert_eq!([own.events("wave_status").len(), own.events("partition").len()], [1, 1]);

    new.write("a", 0, 1);
    work.migrate(&["status", "p.yaml", "--wave", "a", "--html", "a.html"]).exits(0);
    let page = work.read("a.html");
    assert!(page.contains("<strong>Done</strong>"), "{page}");
    assert!(page.contains(&format!("bootstrap.servers={}", new.address)), "{page}");
    assert!(!["<script", "href=", "reads-b"].iter().any(|it| page.contains(it)), "{page}");
    work.migrate(&["status", "p.yaml", "--html", "no/a.html"]).exits(1).says("cannot write no/a");

    new.shut_down();
    work.write("quick", "default.api.timeout.ms=300");
    let playbook = work.read("p.yaml").replace("${DESTINATION}", "${DESTINATION}\n  config: quick");
    work.write("p.yaml", playbook);
    let status = work.status().exits(1).says("an answer: Stopped?");
    let down = wave_status(&status, "b");
    assert_eq!([&down["health"], &down["lag"]], [&json!("critical"), &Value::Null]);
}

#[test]
fn a_confirm_shows_as_waiting_without_waves_too() {
    let (work, _old, _new) = shop();
    work.playbook("confirm: Is <b> gone?");
    let run = work.spawn(&["run", "p.yaml", "--wait-for-approval"]);
    run.wait_for("gone?");
    let status = work.status().exits(0).says("waiting Is <b> gone?").says("is waiting at step 1");
    let status = status.says("migrate approve p.yaml --step 1");
    assert_eq!(status.events("step")[0]["state"], "running");
    assert_eq!(status.events("status")[0]["waits_for"]["question"], "Is <b> gone?");
    Served::start(&work).shows("/", &["Waiting for an answer", "Is &lt;b&gt; gone?"]);
    drop(run);
    work.status().exits(0).never_says("migrate approve");
}

#[test]
fn a_teams_page_has_nothing_of_the_migrations_login() {
    let work = Workspace::new("127.0.0.1:1", "127.0.0.1:2");
    let login = "default.api.timeout.ms=200\nsecurity.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\n\
                 sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \
                 username=\"mover\" password=\"hunter2\";";
    work.write("login", login);
    work.playbook(&format!("{START}, {}", wave("a", "a", "")));
    work.write("p.yaml", work.read("p.yaml").replace("}\n", "}\n  config: login\n"));
    work.migrate(&["status", "p.yaml", "--wave", "a", "--html", "a.html"]).exits(1);
    let page = work.read("a.html");
    let settings =
        "bootstrap.servers=127.0.0.1:2\nsecurity.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN<";
    assert!(page.contains(settings) && page.contains("Do not change it yet"), "{page}");
    assert!(!page.contains("mover") && !page.contains("hunter2"), "{page}");
}

#[test]
fn the_page_follows_edits_and_says_when_its_files_are_broken() {
    let (work, _old, _new) = teams(&[]);
    work.playbook(&format!("{START}, {}, {}", wave("a", "a", ""), wave("rest", "", "")));
    work.in_wave("run", "a").exits(0);
    let served = Served::start(&work);
    served.shows("/?q=READS-b", &["Found 0 topics and 1 group", "reads-b"]);
    served.shows("/topics/b", &["href=\"/waves/rest\"", "team rest"]);
    served.shows("/waves/a/report", &["Migration report: m, wave a"]);
    served.shows("/waves/a/download", &["attachment; filename=\"m-a.html\""]);
    served.shows("/waves/..%2F..%2Fm/report", &["404 Not Found"]);

    let waves = [wave("a", "a", ""), wave("b", "b", ""), wave("rest", "", "")];
    work.playbook(&format!("{START}, {}", waves.join(", ")));
    served.shows("/topics/b", &["href=\"/waves/b\"", "team b"]);
    let sound = ["migrate_stale{name=\"m\"} 0", "migrate_wave_finished{name=\"m\",wave=\"a\"} 1"];
    let metrics = served.shows("/metrics", &sound);
    let sum = |family: &str| -> i64 {
        let series = metrics.lines().filter(|line| line.starts_with(&format!("{family}{{")));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<i64>().unwrap()).sum()
    };
    assert_eq!([sum("migrate_partitions"), sum("migrate_wave_partitions")], [3, 3]);

    let (playbook, journal) = (work.read("p.yaml"), work.read(JOURNAL));
    for (file, sound_text, broken, cause) in [
        ("p.yaml", &playbook, "steps: [".to_owned(), "p.yaml:"),
        ("p.yaml", &playbook, playbook.replace("name: a,", "name: z,"), "is no longer here"),
        (JOURNAL, &journal, format!("{journal}nonsense\n"), "the journal is damaged"),
        (JOURNAL, &journal, journal.replacen("step_started", "step_smashed", 1), "is damaged"),
    ] {
        work.write(file, broken);
        served.shows("/", &["banner bad", "waves and steps are as of", cause]);
        served.shows("/metrics", &["migrate_stale{name=\"m\"} 1"]);
        work.write(file, sound_text);
        served.shows("/metrics", &sound);
    }
    std::fs::remove_file(work.path(JOURNAL)).unwrap();
    served.shows("/", &["banner bad", "is gone"]);
}

#[test]
fn a_standby_is_green_only_while_both_clusters_answer() {
    let (work, mut old, mut new) = shop();
    work.playbook(START).run().exits(0);
    let served = Served::start(&work);
    served.shows("/", &["banner good", "lag and partitions as of 2"]);
    old.shut_down();
    served.shows("/", &["banner bad", "In trouble", "The source has not answered since"]);
    new.shut_down();
    served.shows("/", &["The destination has not answered since", "lag and partitions unknown"]);
    let metrics = served.shows("/metrics", &["migrate_health{name=\"m\"} 2"]);
    assert!(!metrics.contains("lag_offsets") && !metrics.contains("partitions"), "{metrics}");
}

#[test]
fn a_lifted_fence_and_an_open_account_are_critical_in_their_wave_alone() {
    let (work, old, _new) = teams(AUTHORIZER);
    work.playbook(&format!("{START}, {}, {}", wave("a", "a", ""), wave("rest", "", "")));
    work.run().exits(0);
    let health =
        |status: &Output| ["a", "rest"].map(|it| wave_status(status, it)["health"].clone());
    assert_eq!(health(&work.status()), ["ok", "ok"]);
    work.in_wave("status", "a").says("The source is fenced.");

    let fence = Acl::deny(ANY_USER, Operation::Write, ResourceType::Topic, "a");
    old.wait(old.client.delete_acls(&[fence])).unwrap();
    let status = work.status().exits(0).says("fence is NOT in place on a in wave a");
    assert_eq!(health(&status), ["critical", "ok"]);

    old.write("a", 0, 1);
    work.status().says("Still on the source after the cutover in wave a: writers of a");
    work.in_wave("run", "a").exits(3);
    let status = work.status().says("Wave a has run every step, but its account is not closed");
    assert_eq!(health(&status), ["critical", "ok"]);
}

#[test]
fn a_run_is_watched_and_served_until_it_ends() {
    let (work, _old, _new) = shop();
    work.playbook(&format!("{START}, run: 'until test -e go; do sleep 0.05; done', stop_mirror"));
    work.migrate(&["status", "p.yaml", "--serve", "0.0.0.0:0"]).exits(2).says("not a loopback");
    let watch = work.spawn(&["status", "p.yaml", "--watch"]);
    let serve = work.spawn(&["status", "p.yaml", "--serve", "127.0.0.1:0"]);
    let run = work.spawn(&["run", "p.yaml"]);
    watch.wait_for("is running step 4 of 5. The total lag of 2 partitions is 0.");

    serve.wait_for("until Ctrl-C");
    let address = &serve.text().split('/').nth(2).unwrap().to_owned();
    wait_until("the page has a chart", || request(address, "GET /", address).contains("<polyline"));
    wait_until("the metrics follow", || {
        let metrics = request(address, "GET /metrics", "localhost");
        ["lag_offsets{name=\"m\"} 0", "steps_done{name=\"m\"} 3"]
            .iter()
            .all(|it| metrics.contains(it))
    });
    assert!(request(address, "GET /", "elsewhere.example").starts_with("HTTP/1.1 403"));
    assert!(request(address, "POST /", address).starts_with("HTTP/1.1 405"));

    work.write("go", "");
    run.finish().exits(0);
    assert_eq!(watch.finish().exits(0).events("status").last().unwrap()["state"], "finished");
}

#[test]
fn each_run_leaves_a_report_that_claims_no_more_than_it_did() {
    let (work, old, _new) = shop();
    old.set_config("orders", "retention.ms", "987654321");
    let report = || serde_json::from_str::<Value>(&work.read(".migrate/m/report.json")).unwrap();
    work.playbook(&format!("{START}, verify_data, verify_configs, run: test -e go, stop_mirror"));
    work.run().exits(1).says("report: .migrate/m/report.html");
    assert_eq!(
        (&report()["result"], &report()["summary"]["proven"]),
        (&json!("unfinished"), &json!([]))
    );
    assert!(work.read(".migrate/m/report.html").contains("Not finished"));

    work.write("go", "");
    work.run().exits(0);
    let (report, id) = (report(), old.wait(old.client.metadata()).unwrap().cluster_id);
    for (path, expected) in [
        ("/result", json!("finished")),
        ("/clusters/source/cluster_id", json!(id)),
        ("/partitions/0/cut", json!(100)),
        ("/partitions/1/equal", json!(40)),
        ("/groups/0/destination", json!(50)),
        ("/configs/orders/retention.ms", json!("987654321")),
        ("/steps/6/step", json!("stop_mirror")),
    ] {
        assert_eq!(report.pointer(path), Some(&expected), "{path}");
    }
    assert_ne!(report["partitions"][0]["digest"], report["partitions"][1]["digest"]);
    assert!(report["summary"]["pauses"][0]["seconds"].is_f64());
}

/// A wrong key makes `check` list the right ones.
#[test]
fn the_schema_has_just_the_keys_that_a_playbook_takes() {
    let schema: Value =
        serde_json::from_str(include_str!("../../../playbooks/playbook.schema.json")).unwrap();
    let work = Workspace::new("a:1", "b:1");
    let keys = |object: &Value| {
        BTreeSet::from_iter(object["properties"].as_object().unwrap().keys().cloned())
    };
    let accepted = |extra: &str, steps: &str| {
        let output = work.playbook_with(extra, steps).migrate(&["check", "p.yaml"]).exits(2);
        let remedy = output.events("failed")[0]["remedy"].as_str().unwrap().to_owned();
        let list = remedy.strip_prefix("Use one of: ").unwrap_or_default().trim_end_matches('.');
        list.split_terminator(", ").map(str::to_owned).collect::<BTreeSet<_>>()
    };
    let steps = &schema["definitions"]["step"];
    assert_eq!(accepted("zzz: 1", "preflight"), keys(&schema));
    assert_eq!(accepted("", "zzz"), keys(steps));
    for (step, options) in steps["properties"].as_object().unwrap() {
        assert_eq!(accepted("", &format!("{step}: {{zzz: 1}}")), keys(options), "{step}");
    }
    let codes = &steps["properties"]["preflight"]["properties"]["ignore"]["items"]["enum"];
    assert_eq!(json!(accepted("", "preflight: {ignore: zzz}")), *codes);
}

#[test]
fn completions_name_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let output =
            Command::new(env!("CARGO_BIN_EXE_migrate")).args(["completions", shell]).output();
        let script = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(script.contains("rehearse") && script.contains("state-dir"), "{shell}");
    }
}

#[test]
fn a_wave_is_not_done_while_the_source_has_records_from_after_its_cut() {
    let (work, old, new) = teams(&[]);
    let steps = format!("{START}, {}, {}", wave("a", "a", ""), wave("rest", "", ""));
    work.playbook(&steps).in_wave("run", "a").exits(0);
    let page = || {
        work.migrate(&["status", "p.yaml", "--wave", "a", "--html", "a.html"]).exits(0);
        work.read("a.html")
    };
    // A backfill's records look as if they had been written long ago.
    let mut config = rdkafka::ClientConfig::new();
    let backfill: BaseProducer = config.set("bootstrap.servers", &old.address).create().unwrap();
    backfill.send(BaseRecord::<(), _>::to("a").payload("late").timestamp(1_000)).unwrap();
    backfill.flush(PATIENCE).unwrap();
    new.write("a", 0, 1);
    new.commit("reads-a", "a", 0, 9);
    let stranded = page();
    assert!(
        stranded.contains("Open since the cutover: topic a, partition 0, offset 10"),
        "{stranded}"
    );
    assert!(!stranded.contains("Done") && stranded.contains("banner bad"), "{stranded}");

    work.playbook_with("accept: [{code: written_after_cut, subject: 'a:0'}]", &steps);
    assert!(!page().contains("Open since"));
}

#[test]
fn a_wave_that_was_rolled_back_and_renamed_is_well() {
    let (work, _old, _new) = teams(&[]);
    let playbook = |name| format!("{START}, {}, {}", wave(name, "a", ""), wave("rest", "", ""));
    work.playbook(&playbook("a")).in_wave("run", "a").exits(0);
    work.in_wave("rollback", "a").exits(0);
    assert_eq!(wave_status(&work.playbook(&playbook("x")).status(), "x")["health"], "ok");
}

#[test]
fn a_wave_that_has_moved_is_judged_as_it_is_now() {
    let (work, old, new) = teams(AUTHORIZER);
    let waves = [wave("a", "'a.*'", ""), wave("b", "b", ""), wave("c", "c", "")];
    let retire = "verify_retired: {quiet_for: 0s, idle_groups: '.*'}";
    work.playbook(&format!("{START}, {}, {retire}", waves.join(", ")));
    work.run().exits(0).sums_up("proven", "the old cluster can go");
    let served = Served::start(&work);
    served.shows("/metrics", &["migrate_health{name=\"m\"} 0"]);

    old.create(NewTopic::new("a2", 1, 1));
    new.wait(new.client.delete_topics(&["b".to_owned()])).unwrap();
    new.grant(Acl::allow(ANY_USER, Operation::All, ResourceType::Topic, "c"));
    new.grant(Acl::deny(ANY_USER, Operation::Write, ResourceType::Topic, "c"));
    let status = work.status().says("and so not moved: a2").never_says("can go");
    let health = ["a", "b", "c"].map(|it| wave_status(&status, it)["health"].clone());
    assert_eq!(health, ["warning", "critical", "critical"], "{}", status.text);
    // An edit has the page look again at once.
    work.write("p.yaml", work.read("p.yaml") + "patience: 1m\n");
    served.shows("/waves/c", &["banner bad", "denies everyone to write"]);
}

#[test]
fn a_wave_that_was_rolled_back_before_its_promotion_is_well() {
    let (work, _old, _new) = teams(&[]);
    let waves = [
        wave("a", "a", "move_groups, run: exit 1,"),
        wave("b", "b", "sync_groups, wait_for_lag, run: exit 1,"),
    ];
    work.playbook_with("max_pause: 1h", &format!("{START}, {}", waves.join(", ")));
    work.in_wave("run", "a").exits(1).says("The groups that have moved (reads-a) stay");
    work.in_wave("run", "b").exits(1).never_says("groups that have moved");
    work.migrate(&["rollback", "p.yaml"]).exits(0);
    let status = work.status();
    for wave in ["a", "b"].map(|it| wave_status(&status, it)) {
        assert_eq!([&wave["state"], &wave["health"]], ["rolled_back", "ok"], "{}", status.text);
    }
}
