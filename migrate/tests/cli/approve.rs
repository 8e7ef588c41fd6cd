//! `migrate approve`, and the record of who said yes.

use crate::workspace::{START, Workspace, teams, wave};

#[test]
fn an_approval_answers_only_the_question_that_waits() {
    let work = Workspace::new("127.0.0.1:1", "127.0.0.1:2");
    work.playbook("confirm: First?, confirm: Second?, run: touch done");
    work.migrate(&["approve", "p.yaml"]).exits(2).says("has no journal of a run");
    work.run().exits(2).says("--wait-for-approval");

    let killed = work.spawn(&["run", "p.yaml", "--wait-for-approval"]);
    killed.wait_for("First?");
    drop(killed);
    work.migrate(&["approve", "p.yaml"]).exits(1).says("no run waits at a question");

    let run = work.spawn(&["run", "p.yaml", "--wait-for-approval"]);
    run.wait_for("First?");
    let approve = ["approve", "p.yaml", "--step", "1", "--by", "<release job>"];
    let given = work.migrate(&approve).exits(0).says("Approved by <release job> (through ");
    assert_eq!(given.events("approved")[0]["question"], "First?");
    run.wait_for("Second?");
    work.migrate(&approve).exits(1).says("step 2 is waiting, not step 1: Second?");
    assert!(!work.path("done").exists());
    drop(run);

    work.migrate(&["run", "p.yaml", "--yes"]).exits(0).never_says("First?");
    let report = work.report(None);
    let approvals = report["approvals"].as_array().unwrap().iter();
    let given = approvals.map(|it| ["question", "how", "by"].map(|key| it[key].as_str()));
    let expected = [
        [Some("First?"), Some("approve"), Some("<release job>")],
        [Some("Second?"), Some("yes_flag"), None],
    ];
    assert_eq!(Vec::from_iter(given), expected);
    assert!(report["approvals"][1]["user"].as_str().unwrap().contains('@'));
    assert!(work.read(".migrate/m/report.html").contains("&lt;release job"));
}

#[test]
fn a_team_answers_for_its_own_wave_alone() {
    let (work, _old, new) = teams(&[]);
    let waves = [wave("a", "a", "confirm: Stopped?,"), wave("rest", "", "confirm: Stopped?,")];
    work.playbook(&format!("confirm: Copy?, {START}, {}", waves.join(", ")));
    let run = work.spawn(&["run", "p.yaml", "--wave", "a"]);
    run.wait_for("Copy?");
    work.in_wave("approve", "a").exits(1).says("Others are waiting: migrate approve p.yaml");
    work.migrate(&["approve", "p.yaml"]).exits(0);
    run.wait_for("Stopped?");
    work.in_wave("approve", "rest").exits(1).says("migrate approve p.yaml --wave a");
    work.migrate(&["approve", "p.yaml"]).exits(1);
    assert!(!new.takes_writes("a"));
    work.in_wave("approve", "a").exits(0);
    run.finish().exits(0).says("approved by ");

    work.in_wave("rollback", "a").exits(0);
    let approvals = &work.report(Some("a"))["approvals"];
    assert_eq!([0, 1, 2].map(|at| &approvals[at]["how"]), ["approve", "approve", "yes_flag"]);
    assert!(approvals[2]["question"].to_string().contains("copy back?"));
}
