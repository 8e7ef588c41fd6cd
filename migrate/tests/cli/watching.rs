//! `status --watch`, `status --serve`, the reports, and what editors and shells are given.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};

use crate::cluster::wait_until;
use crate::workspace::{START, Workspace, shop};

fn request(address: &str, line: &str, host: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "{line} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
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
