//! Waves stand alone: in any order, at the same time, and edited until they begin.

use ferry_client::NewTopic;

use crate::cluster::{AUTHORIZER, TestCluster};
use crate::workspace::{JOURNAL, START, Workspace, teams, wave};

const ASK: &str = "confirm: Begin?, confirm: Stopped?,";

fn three_waves(work: &Workspace, before: &str, after: &str) {
    let waves = [wave("a", "a", before), wave("b", "b", before), wave("rest", "", before)];
    work.playbook(&format!("{START}, {}, {after}", waves.join(", ")));
}

#[test]
fn waves_run_in_any_order_and_a_plain_run_does_what_is_left() {
    let (work, old, new) = teams(AUTHORIZER);
    three_waves(&work, "", "run: echo $MIGRATE_STEP >> ended, delete_mirror");
    work.in_wave("run", "nope").exits(2).says("Use one of: a, b, rest.");
    let rest = work.in_wave("run", "rest").exits(0).says("Wave rest of m has finished.");
    rest.sums_up("proven", "wave rest: 1 partition copied").sums_up("not_checked", "other waves");
    assert_eq!(["a", "b", "c"].map(|it| new.takes_writes(it)), [false, false, true]);
    assert_eq!(work.report(Some("rest"))["result"], "finished");
    assert_eq!(work.report(None)["result"], "unfinished");
    work.status().exits(0).says("has moved 1 of 3 waves");
    work.in_wave("plan", "b").exits(0).says("+ b (1 partition)");

    old.write("a", 0, 5);
    work.in_wave("run", "b").exits(0).never_says("create_mirror");
    work.in_wave("verify", "b").exits(0).says("at the cut in wave b");
    work.verify().exits(0).says("Some topics are still mirrored");
    assert!(!work.path("ended").exists());

    let last = work.run().exits(0).sums_up("proven", "wave b: 1 partition copied");
    let started = last.events("step_started");
    assert_eq!(Vec::from_iter(started.iter().map(|it| &it["number"])), [4, 5, 6, 7, 16, 17]);
    assert_eq!((work.read("ended"), new.end("a", 0)), ("16\n".to_owned(), 15));
    for wave in [None, Some("a"), Some("b"), Some("rest")] {
        assert_eq!(work.report(wave)["result"], "finished", "{wave:?}");
    }
    let own = work.report(Some("a"));
    assert_eq!((&own["owner"], own["partitions"].as_array().unwrap().len()), (&"team a".into(), 1));
}

#[test]
fn a_wave_is_judged_on_itself_and_the_whole_on_every_wave() {
    let (work, old, _new) = teams(&[]);
    three_waves(&work, "", "");
    work.in_wave("run", "b").exits(0);
    old.write("b", 0, 1);
    work.in_wave("run", "a").exits(0).never_says("topic b");
    work.run().leaves_open(&[("written_after_cut", "b:0")]);
    assert_eq!(work.report(Some("b"))["result"], "unfinished");
    assert_eq!(work.report(Some("a"))["result"], "finished");
    work.in_wave("run", "b").leaves_open(&[("written_after_cut", "b:0")]);
    work.in_wave("run", "rest").exits(0);
    assert_eq!(work.in_wave("status", "b").events("status")[0]["state"], "unfinished");

    let accepted = work.run().exits(3).lines_to_accept().to_owned();
    work.write("p.yaml", work.read("p.yaml") + &accepted);
    work.run().exits(0);
    assert_eq!(work.report(Some("b"))["result"], "finished");
}

#[test]
fn one_waves_check_never_says_that_the_old_cluster_can_go() {
    let (work, _old, _new) = teams(&[]);
    let steps = "[stop_mirror, verify_retired: {quiet_for: 0s, idle_groups: ['.*']}]";
    let first = format!("wave: {{name: a, topics: [a], steps: {steps}}}");
    work.playbook(&format!("{START}, {first}, wave: {{name: rest, steps: {steps}}}"));
    work.in_wave("run", "rest").exits(0).never_says("the old cluster can go");
    work.run().exits(0).sums_up("proven", "the old cluster can go");
}

#[test]
fn two_waves_run_at_once_and_neither_runs_twice() {
    let (work, old, new) = teams(AUTHORIZER);
    let acls = old.acls();
    three_waves(&work, "confirm: Stopped?,", "");
    let runs = ["a", "b"].map(|wave| work.spawn(&["run", "p.yaml", "--wave", wave]));
    runs.iter().for_each(|run| run.wait_for("Stopped?"));
    work.in_wave("run", "a").exits(1).says("another run of wave a is under way");
    work.in_wave("rollback", "b").exits(1).says("another run of wave b");
    work.migrate(&["run", "p.yaml", "--yes"]).exits(1).says("another run of wave a");
    work.migrate(&["rollback", "p.yaml", "--yes"]).exits(1).says("another run of wave a");
    let elsewhere = ["run", "p.yaml", "--wave", "rest", "--yes", "--state-dir", "other"];
    work.migrate(&elsewhere).exits(1).says("with another state folder");

    let approvals = ["a", "b"].map(|wave| work.spawn(&["approve", "p.yaml", "--wave", wave]));
    approvals.into_iter().for_each(|it| drop(it.finish().exits(0)));
    let outputs = runs.map(|run| run.finish().exits(0).says("The source is fenced."));
    let shared = outputs.iter().flat_map(|it| it.events("step_finished"));
    assert_eq!(shared.filter(|it| it["step"] == "create_mirror").count(), 1);
    assert_eq!(["a", "b", "c"].map(|it| new.takes_writes(it)), [true, true, false]);
    assert_eq!(["a", "b", "c"].map(|it| old.takes_writes(it)), [false, false, true]);
    work.migrate(&["run", "p.yaml", "--yes"]).exits(0);
    assert_eq!(new.acls(), acls, "no fence was copied");
}

#[test]
fn a_plain_run_leaves_other_waves_free_and_moves_none_again_unasked() {
    let (work, _old, new) = teams(&[]);
    let waves = [wave("a", "a", ""), wave("b", "b", "confirm: Stopped?,"), wave("rest", "", "")];
    work.playbook(&format!("{START}, {}, delete_mirror", waves.join(", ")));
    let run = work.spawn(&["run", "p.yaml", "--wait-for-approval"]);
    run.wait_for("Stopped?");
    work.in_wave("run", "rest").exits(0);
    work.in_wave("rollback", "a").exits(0);
    work.in_wave("approve", "b").exits(0);
    run.finish().exits(1).says("wave a was rolled back while this run went on");
    assert_eq!(["a", "b", "c"].map(|it| new.takes_writes(it)), [false, true, true]);
}

#[test]
fn waves_that_have_not_begun_can_be_edited_split_added_and_dropped() {
    let (work, old, new) = teams(&[]);
    old.create(NewTopic::new("d", 1, 1));
    let playbook = |waves: &[String]| work.playbook(&format!("{START}, {}", waves.join(", ")));
    playbook(&[wave("ab", "a, b", ""), wave("c", "c", ""), wave("rest", "", "")]);
    work.in_wave("run", "c").exits(0);

    // Its pattern matches `c` too, which stays with the wave that has cut it.
    playbook(&[wave("b", "'[bc]'", ""), wave("a", "a, d", "sync_groups,"), wave("c", "c", "")]);
    work.in_wave("run", "b").exits(0).sums_up("proven", "wave b: 1 partition");
    playbook(&[wave("b", "'[bc]'", ""), wave("a", "a, d", "")]);
    work.run().exits(2).says("the wave `c` has begun, but is no longer here");
    playbook(&[wave("b", "b", ""), wave("a", "a, d", ""), wave("c", "c", "")]);
    work.run().exits(2).says("or its wave, has changed");
    playbook(&[wave("a", "a, d", ""), wave("c", "c", ""), wave("b", "'[bc]'", "")]);
    work.run().exits(0).sums_up("proven", "wave a: 2 partitions");
    assert!(new.takes_writes("d"));
}

#[test]
fn no_edit_changes_the_topics_of_a_wave_that_is_under_way() {
    let (work, _old, _new) = teams(&[]);
    let playbook = |first: &str| {
        work.playbook(&format!("{START}, {}, {}", wave("a", first, ""), wave("rest", "", ASK)));
        work.migrate(&["check", "p.yaml"])
    };
    playbook("a, b").exits(0);
    let run = work.spawn(&["run", "p.yaml", "--wave", "rest"]);
    run.wait_for("Begin?");
    playbook("a").exits(0);
    playbook("a, b").exits(0);
    work.in_wave("approve", "rest").exits(0);
    playbook("a").exits(2).says("topic b would join the wave `rest`, which has begun");
    playbook("a, b, c").exits(2).says("topic c would leave the wave `rest`, which has begun");
}

#[test]
fn a_run_that_has_waited_does_not_follow_an_outdated_playbook() {
    let (work, _old, new) = teams(&[]);
    let playbook = |second: &str| {
        let waves =
            [wave("a", "a", "confirm: Stopped?,"), wave("b", second, ""), wave("rest", "", "")];
        work.playbook(&format!("{START}, {}", waves.join(", ")));
    };
    playbook("b");
    let run = work.spawn(&["run", "p.yaml", "--wait-for-approval"]);
    run.wait_for("Stopped?");
    playbook("c");
    work.in_wave("approve", "a").exits(0);
    run.finish().exits(1).says("p.yaml has changed since this run read it");
    assert!(!new.takes_writes("b"));
}

#[test]
fn a_wave_for_a_late_topic_can_follow_a_finished_migration() {
    let (work, old, new) = teams(AUTHORIZER);
    let first = wave("all", "'[a-c]'", "");
    work.playbook(&format!("{START}, {first}, delete_mirror")).run().exits(0);
    old.create(NewTopic::new("late", 1, 1));
    old.write("late", 0, 3);
    work.run().leaves_open(&[("not_moved", "late")]);
    work.playbook(&format!("{START}, {first}, {}, delete_mirror", wave("late", "late", "")));
    work.run().exits(0).says("deleted the mirror");
    assert_eq!((new.end("late", 0), new.takes_writes("a")), (3, true));
}

/// The journal is what `migrate` of 985868f wrote for the same playbook and topics.
#[test]
fn a_journal_of_the_first_release_resumes_in_another_order() {
    let (work, old, new) = teams(AUTHORIZER);
    old.create(NewTopic::new("d", 1, 1));
    let playbook = |first: &str| {
        let cutover = "fence_source: {quiet_for: 0s}, verify_data, stop_mirror";
        let held = "sync_groups, fence_source: {quiet_for: 0s}, run: test -e go, stop_mirror";
        let waves = [("a", cutover), ("b", cutover), ("c", held)].map(|(name, steps)| {
            format!("wave: {{name: {name}, topics: [{name}], steps: [{steps}]}}")
        });
        let rest = format!("wave: {{name: rest, steps: [{cutover}]}}");
        let steps = format!("{START}, {first} {}, {rest}, delete_mirror", waves.join(", "));
        work.playbook_with("max_pause: 1h\ntopics: {exclude: ['tmp-.*']}", &steps);
    };
    playbook("");
    work.run().exits(1).says("The cutover is called off");
    let id =
        |cluster: &TestCluster| cluster.wait(cluster.client.metadata_for(&[])).unwrap().cluster_id;
    let journal = include_str!("journal-985868f.jsonl");
    work.write(
        JOURNAL,
        journal.replace("OLD_CLUSTER", &id(&old)).replace("NEW_CLUSTER", &id(&new)),
    );

    work.status().exits(0).says("has moved 2 of 4 waves");
    old.create(NewTopic::new("e", 1, 1));
    playbook(&(wave("e", "e", "") + ","));
    work.in_wave("run", "rest").exits(0);
    new.write("b", 0, 2);
    work.in_wave("rollback", "b").exits(0).sums_up("proven", "2 records copied back");
    work.write("go", "");
    work.run().exits(0).never_says("sync_groups");
    assert_eq!(new.end("b", 0), 12);
    work.verify().exits(0);
}

#[test]
fn a_wave_that_waits_at_its_first_question_does_not_begin_as_it_was_before_an_edit() {
    let (work, old, new) = teams(&[]);
    old.create(NewTopic::new("d", 1, 1));
    let playbook = |first: &str, second: &str, before: &str| {
        let waves = [wave("x", first, ""), wave("y", second, before), wave("rest", "", ASK)];
        work.playbook(&format!("{START}, {}", waves.join(", ")));
    };
    let other_steps = format!("{ASK} sync_groups,");
    // Its own topics, its own steps, and what the other waves leave it.
    for (name, second, before) in [("y", "b", ASK), ("y", "b, c", &other_steps), ("rest", "b", ASK)]
    {
        playbook("a", "b, c", ASK);
        let run = work.spawn(&["run", "p.yaml", "--wave", name]);
        run.wait_for("Begin?");
        playbook("a", second, before);
        work.in_wave("approve", name).exits(1);
        run.finish().exits(1).says("p.yaml has changed since this run read it");
        work.migrate(&["check", "p.yaml"]).exits(0);
    }

    let run = work.spawn(&["run", "p.yaml", "--wave", "y"]);
    run.wait_for("Begin?");
    playbook("a, other", "b", ASK);
    work.in_wave("approve", "y").exits(0);
    run.wait_for("Stopped?");
    work.in_wave("approve", "y").exits(0);
    run.finish().exits(0);
    assert_eq!(["b", "c"].map(|it| new.takes_writes(it)), [true, false]);
}

#[test]
fn a_topic_that_is_accepted_as_not_moved_keeps_the_old_cluster() {
    let (work, _old, new) = teams(&[]);
    let retire = "verify_retired: {quiet_for: 0s, timeout: 1m}";
    let steps = format!("{START}, {}, {retire}", wave("ab", "a, b", ""));
    work.playbook_with("accept: [{code: not_moved, subject: c}]", &steps)
        .in_wave("run", "ab")
        .exits(0);
    ["a", "b"].iter().for_each(|it| new.commit(&format!("reads-{it}"), it, 0, 5));
    let run = work.run().exits(0).never_says("the old cluster can go").says("2 groups at work");
    run.sums_up("warnings", "keep the old cluster, for topics that have not moved: c");
}

#[test]
fn two_playbooks_on_the_same_clusters_do_not_copy_each_others_fences() {
    let (work, old, new) = teams(AUTHORIZER);
    let acls = old.acls();
    let cutover = "confirm: Go?, fence_source: {quiet_for: 0s}, stop_mirror";
    for name in ["a", "b"] {
        work.playbook_with(
            &format!("topics: {{include: [{name}]}}"),
            &format!("{START}, {cutover}"),
        );
        work.write(name, work.read("p.yaml").replace("name: m", &format!("name: {name}")));
    }
    let waiting = work.spawn(&["run", "b", "--wait-for-approval"]);
    waiting.wait_for("Go?");
    work.migrate(&["run", "a", "--yes"]).exits(0);
    work.migrate(&["approve", "b"]).exits(0);
    waiting.finish().exits(0);
    assert_eq!((new.acls(), ["a", "b"].map(|it| new.takes_writes(it))), (acls, [true, true]));
}
