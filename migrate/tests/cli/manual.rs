//! The manual's reference tables say what `migrate` does: nothing is missing, and nothing stale.

#[path = "../../../broker/tests/node/manual/tables.rs"]
mod tables;

use std::collections::BTreeSet;
use std::process::Command;

use rdkafka::ClientConfig;
use tables::{assert_same, names, quoted, rows, section};

use crate::cluster::wait_until;
use crate::watching::Served;
use crate::workspace::{Workspace, teams, wave};

const COMMANDS: &str = include_str!("../../../docs/reference/commands.md");
const FINDINGS: &str = include_str!("../../../docs/reference/findings.md");
const METRICS: &str = include_str!("../../../docs/reference/metrics.md");
const STEPS: &str = include_str!("../../../docs/reference/steps.md");

/// The names that `check` offers in place of an unknown one in this playbook.
fn offered(top_level: &str, steps: &str) -> Vec<String> {
    let work = Workspace::new("a:1", "b:1");
    let output = work.playbook_with(top_level, steps).migrate(&["check", "p.yaml"]).exits(2);
    let remedy = output.events("failed")[0]["remedy"].as_str().unwrap();
    let list = remedy.strip_prefix("Use one of: ").unwrap_or_default().trim_end_matches('.');
    list.split_terminator(", ").map(str::to_owned).collect()
}

fn help(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_migrate")).args(arguments).arg("-h").output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

#[test]
fn commands_are_listed_with_their_flags() {
    let overview = help(&[]);
    let lines = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = lines.map_while(|line| line.split_whitespace().next());
    let commands = commands.filter(|command| *command != "help");
    assert_same(names(COMMANDS, "Command"), commands.map(str::to_owned));

    for row in rows(COMMANDS, "Command") {
        let help = help(&[row[0].trim_matches('`')]);
        // A description that wraps is indented further, and may name another flag.
        let options = help.lines().filter(|it| it.starts_with("  -") || it.starts_with("      -"));
        let flags = options.filter_map(|line| line.split(' ').find(|word| word.starts_with("--")));
        let of_all = ["--help", "--json", "--state-dir"].map(str::to_owned);
        assert_same(quoted(row[1]).chain(of_all), flags.map(str::to_owned));
    }
}

#[test]
fn keys_and_steps_are_listed_with_their_options() {
    assert_same(names(STEPS, "Key"), offered("zzz: 1", "preflight"));
    assert_same(names(STEPS, "Step"), offered("", "zzz"));
    for row in rows(STEPS, "Step") {
        let options = quoted(row[1]).map(|option| option.split(':').next().unwrap().to_owned());
        assert_same(options, offered("", &format!("{}: {{zzz: 1}}", row[0].trim_matches('`'))));
    }
}

#[test]
fn the_codes_of_findings_are_listed() {
    let listed = |heading| names(section(FINDINGS, heading), "Code");
    assert_same(listed("Preflight findings"), offered("", "preflight: {ignore: zzz}"));
    let open = offered("accept: [{code: zzz, subject: a}]", "preflight");
    assert_same(listed("Open findings"), open);
}

#[test]
fn metrics_are_listed() {
    // Some metrics exist only while the lag shrinks, so the copy is of many batches, and slow.
    let (work, old, _new) = teams(&[]);
    let slowly = "throttle: 1kB, create_mirror: {config: {fetch.max.bytes: 1}}, discover_topics";
    let moved = "wave: {name: b, topics: b, steps: [stop_mirror, mirror_back]}";
    work.playbook(&format!("{slowly}, {moved}, {}", wave("rest", "", "run: exit 1,")));
    work.in_wave("run", "b").exits(0);
    let mut producer = ClientConfig::new();
    producer.set("bootstrap.servers", &old.address).set("batch.num.messages", "10");
    old.write_with(&producer.create().unwrap(), "a", 0, 10_000);
    work.run().exits(1);

    let rows = rows(section(METRICS, "`migrate`"), "For the migration");
    let listed = BTreeSet::from_iter(rows.iter().flat_map(|it| quoted(it[0]).chain(quoted(it[1]))));
    let (served, mut seen) = (Served::start(&work), BTreeSet::new());
    wait_until("status has served each metric that the manual lists", || {
        let scrape = served.shows("/metrics", &["migrate_stale"]);
        let gauges =
            scrape.lines().filter_map(|it| it.strip_prefix("# TYPE ")?.strip_suffix(" gauge"));
        seen.extend(gauges.map(str::to_owned));
        seen.is_superset(&listed)
    });
    assert_same(listed, seen);
}
