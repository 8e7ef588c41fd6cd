//! What waves would tear apart, plans in mid-project, and the waves that `init` writes.

use ferry_client::NewTopic;
use serde_json::{Value, json};

use crate::cluster::{AUTHORIZER, TestCluster};
use crate::workspace::{Output, START, Workspace, teams, wave};

fn torn(output: &Output) -> Vec<Value> {
    let torn = output.events("advice").into_iter().filter(|it| it["code"] == "torn");
    torn.map(|it| json!([it["kind"], it["subject"], it["waves"]])).collect()
}

fn waves(output: &Output) -> Vec<Value> {
    let waves = output.events("wave").into_iter();
    waves.map(|it| json!([it["name"], it["owner"], it["topics"], it["partitions"]])).collect()
}

fn create(cluster: &TestCluster, topics: &[&str]) {
    topics.iter().for_each(|topic| cluster.create(NewTopic::new(*topic, 1, 1)));
}

fn init(work: &Workspace, waves: &str) -> Output {
    let sides = ["--source", &work.source, "--destination", &work.destination];
    work.migrate(&[&["init", "-o", "p.yaml", "--waves", waves], &sides[..]].concat())
}

#[test]
fn a_plan_finds_what_the_waves_would_tear_apart() {
    let (work, old, _new) = teams(&[]);
    create(&old, &["reads-c-sums-changelog", "stays"]);
    old.create(NewTopic::new("jobs", 1, 1).with_config("cleanup.policy", "compact"));
    old.put("jobs", "connector-s3", Some(r#"{"properties":{"topics":"c","key":"hunter2"}}"#));
    old.put("jobs", "connector-gone", Some(r#"{"properties":{"topics":"b"}}"#));
    old.put("jobs", "connector-gone", None);
    for (group, topic) in [("both", "a"), ("both", "b"), ("half", "c"), ("half", "stays")] {
        old.commit(group, topic, 0, 0);
    }
    let producer = old.begin_transaction("a", 1);
    old.write_with(&producer, "c", 0, 1);
    old.end_transaction("a", producer, true);

    let b = wave("b", "b", "").replace("steps:", "groups: [reads-b, reads-a], steps:");
    let all = [wave("a", "a, jobs, '.*-changelog'", ""), b, wave("rest", "", "")].join(", ");
    work.playbook_with("topics: {exclude: stays}", &format!("preflight, {START}, {all}"));
    let output = work.migrate(&["plan", "p.yaml"]).exits(0).never_says("hunter2");
    let both = json!(["group", "both", ["a", "b"]]);
    let listed = json!(["group", "reads-a", ["a", "b"]]);
    assert_eq!(
        torn(&output),
        [
            both.clone(),
            json!(["group", "half", ["rest"]]),
            listed.clone(),
            json!(["connect", "jobs", ["a", "rest"]]),
            json!(["streams", "reads-c", ["a", "rest"]]),
            json!(["transactional_id", "a-10", ["a", "rest"]]),
        ]
    );
    output
        .says("group half has topics in no wave (stays), wave rest (c)")
        .says("a: team a; 3 topics");

    let output = work.in_wave("plan", "b").exits(0);
    assert_eq!(torn(&output), [both, listed]);
    assert_eq!(waves(&output), [json!(["b", "team b", ["b"], 1])]);
    work.in_wave("run", "b").exits(0).says("group both has topics in wave a (a), wave b (b)");
}

#[test]
fn a_plan_in_mid_project_has_no_false_blocker() {
    for settings in [AUTHORIZER, &[]] {
        let (work, old, new) = teams(settings);
        let all = [wave("a", "a", ""), wave("b", "'b.*'", ""), wave("rest", "", "")].join(", ");
        work.playbook(&format!("preflight, {START}, {all}, delete_mirror"));
        let plans_pass = || {
            work.in_wave("plan", "b").exits(0).never_says("[name_clash]");
            work.migrate(&["plan", "p.yaml"]).exits(0).never_says("[name_clash]")
        };
        work.in_wave("run", "a").exits(0);
        work.in_wave("run", "b").exits(0);
        create(&new, &["b-new"]);
        new.write("b-new", 0, 2);
        work.in_wave("rollback", "b").exits(0);
        plans_pass().says("3 topics left to move");

        work.run().exits(0);
        work.in_wave("rollback", "b").exits(0);
        if settings.is_empty() {
            old.wait(old.client.delete_topics(&["a".to_owned()])).unwrap();
        }
        plans_pass().says("2 topics left to move");

        // What does stand in the way is still found.
        create(&old, &["b-late"]);
        create(&new, &["b-late"]);
        work.in_wave("plan", "b").exits(3).advises("blocker", "name_clash", "b-late");
        work.in_wave("plan", "a").exits(0);
    }
}

#[test]
fn init_proposes_even_waves_that_tear_nothing() {
    let (work, old, _new) = teams(&[]);
    create(&old, &["d"]);
    // The smaller wave comes first, so they must differ however the records are batched.
    old.write("d", 0, 30);
    old.write("a", 0, 25);
    old.write("b", 0, 20);
    old.commit("reads-a", "c", 0, 1);
    for (argument, problem) in [("0", "from 1 to 500"), ("-2", "from 1"), ("x.csv", "cannot read")]
    {
        init(&work, argument).exits(2).says(problem);
    }
    let output = init(&work, "2").exits(0);
    let expected = [json!(["wave-1", null, ["a", "c"], 2]), json!(["wave-2", null, ["b", "d"], 2])];
    assert_eq!(waves(&output), expected);
    assert!(torn(&work.migrate(&["plan", "p.yaml"]).exits(0)).is_empty());

    std::fs::remove_file(work.path("p.yaml")).unwrap();
    assert_eq!(waves(&init(&work, "4").exits(0).says("there cannot be 4 waves")).len(), 3);
}

#[test]
fn init_writes_a_wave_for_each_team_and_they_run() {
    let (work, old, new) = teams(&[]);
    create(&old, &["a.1", "__b"]);
    old.commit("reads-a", "b", 0, 1);
    work.write("teams.csv", "a,x\na,y\n");
    init(&work, "teams.csv").exits(2).says("teams.csv:2: a is given to");
    assert!(!work.path("p.yaml").exists());

    work.write("teams.csv", "\u{feff}Team;Topic\r\nÉquipe: ${A} #1;a*\r\nNull;*b\r\nnull;gone\r\n");
    let output = init(&work, "teams.csv").exits(0).says("teams.csv:4: `gone` matches no topic");
    let expected = [
        json!(["equipe-a-1", "Équipe: ${A} #1", ["a", "a.1"], 2]),
        json!(["null", "Null", ["__b", "b"], 2]),
        json!(["unassigned", null, ["c"], 1]),
    ];
    assert_eq!(waves(&output), expected);
    assert_eq!(torn(&output), [json!(["group", "reads-a", ["equipe-a-1", "null"]])]);
    assert_eq!(waves(&work.migrate(&["plan", "p.yaml"]).exits(0)), expected);

    let text = work.read("p.yaml").replace("source: { ", "source: { quiet_for: 0s, ");
    work.write("p.yaml", text.replace("zero_lag: { ", "zero_lag: { quiet_for: 0s, "));
    work.in_wave("run", "null").exits(0);
    work.migrate(&["run", "p.yaml", "--yes"]).exits(0);
    assert!(["a.1", "__b", "c"].iter().all(|topic| new.takes_writes(topic)));
}
