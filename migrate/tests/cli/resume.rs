//! Hooks, crashes, interruptions and the journal.

use rustix::process::{Pid, Signal, kill_process};

use crate::cluster::{AUTHORIZER, TestCluster, wait_until};
use crate::fence::FENCE;
use crate::workspace::{JOURNAL, START, shop, shop_with};

#[test]
fn a_failed_hook_stops_the_run_and_the_next_run_starts_with_it() {
    let (work, old, new) = shop();
    work.write("hook.sh", "echo not-json; env | grep ^MIGRATE_ > env; test -e fixed");
    work.playbook(&format!("run: echo x >> once, {START}, run: sh hook.sh, stop_mirror"));
    assert_eq!(work.status().exits(0).events("status")[0]["state"], "not_started");
    work.run().exits(1).says("not-json").says("exit status: 1").says("4 of 6 steps done");

    let status = work.status().exits(0).says("next:  migrate run p.yaml");
    let states: Vec<_> = status.events("step").iter().map(|step| &step["state"]).collect();
    assert_eq!(states, ["done", "done", "done", "done", "failed", "pending"]);
    assert_eq!(status.events("partition")[0]["destination_offset"], 100);

    work.write("fixed", "");
    work.run().exits(0).says("resuming at step 5 of 6");
    assert_eq!(work.read("once"), "x\n");
    let id = old.wait(old.client.metadata()).unwrap().cluster_id;
    for variable in [
        "NAME=m".to_owned(),
        "STEP=5".to_owned(),
        "ATTEMPT=2".to_owned(),
        "STOPPED=false".to_owned(),
        format!("DESTINATION={}", new.address),
        format!("SOURCE_CLUSTER_ID={id}"),
    ] {
        assert!(work.read("env").contains(&format!("MIGRATE_{variable}\n")), "{variable}");
    }

    // A finished playbook runs no step again.
    let journal = work.read(JOURNAL);
    work.run().exits(0).says("every step has run already");
    assert_eq!(work.read(JOURNAL), journal);
}

#[test]
fn a_hook_has_a_time_out() {
    let (work, _old, _new) = shop();
    work.playbook("run: {command: exec sleep 600, timeout: 1s}");
    work.run().exits(1).says("did not end within 1s");
}

/// A crash leaves the step's work done or undone, and any part of its entries.
#[test]
fn every_step_can_be_repeated_from_each_of_its_journal_entries() {
    let (work, _old, new) = shop();
    let steps = [
        "create_mirror",
        "discover_topics",
        "wait_for_lag",
        "wait_for_zero_lag: {quiet_for: 0s}",
        "sync_groups",
        "verify_data",
        "stop_mirror",
        "verify_offsets",
        "verify_groups",
        "delete_mirror",
    ];
    for last in 0..steps.len() {
        work.playbook(&steps[..=last].join(", ")).run().exits(0);
        let journal = work.read(JOURNAL);
        let mut ends: Vec<_> = journal.match_indices('\n').map(|(end, _)| end).collect();
        let first_of_step = journal.rfind("step_started").unwrap();
        // Nothing is stopped before the decision is on disk.
        ends.retain(|end| *end > first_of_step && !journal[*end..].contains("stop_decided"));
        let end_of_step = journal.rfind("step_finished").unwrap();
        ends.retain(|end| !journal[end_of_step.min(*end)..*end].contains('\n'));
        for end in ends
            .into_iter()
            .filter(|end| !journal[..*end].rsplit('\n').next().unwrap().contains("stop_decided"))
        {
            work.write(JOURNAL, &journal[..end]);
            work.run().exits(0).says(&format!("[{0}/{0}]", last + 1));
        }
    }
    work.run()
        .sums_up("proven", "140 records in 2 partitions equal up to the cut")
        .sums_up("proven", "2 positions of 1 group equal at the cut");
    assert_eq!(new.end("orders", 0), 100);
}

#[test]
fn killing_each_step_in_turn_gives_the_same_end() {
    let (work, old, new) = shop_with(AUTHORIZER);
    work.playbook(&format!(
        "preflight, copy_users, copy_quotas, throttle, {START}, pause_mirror, resume_mirror, \
         throttle: off, sync_groups, move_groups, {FENCE}, unfence_source, run: exit 0, {FENCE}, \
         verify_data, stop_mirror, verify_offsets, verify_groups, verify_configs, verify_acls, \
         verify_retired: {{quiet_for: 0s, idle_groups: billing}}, delete_mirror"
    ));
    // Once as each step begins, and once as it has ended, which is also before the next.
    for (step, at_end) in (1..=24).flat_map(|step| [(step, false), (step, true)]) {
        let process = work.spawn(&["run", "p.yaml"]);
        // The journal tells even if an earlier run was quick enough to get this far.
        wait_until("the run gets there", || {
            let journal = std::fs::read_to_string(work.path(JOURNAL)).unwrap_or_default();
            let finished = journal.matches("step_finished").count();
            finished >= step
                || (!at_end
                    && finished == step - 1
                    && journal.rfind("step_started") > journal.rfind("step_finished"))
        });
        drop(process);
    }
    work.run().exits(0).sums_up("proven", "140 records in 2 partitions equal up to the cut");
    assert_eq!((new.end("orders", 0), new.committed("billing", "orders", 0)), (100, Some(50)));
    assert!(new.acls().is_empty() && new.takes_writes("orders") && !old.takes_writes("orders"));
}

#[test]
fn a_second_run_is_refused_and_ctrl_c_says_what_to_do_next() {
    let (work, _old, _new) = shop();
    work.playbook("create_mirror, discover_topics, wait_for_zero_lag: {quiet_for: 1h}");
    let first = work.spawn(&["run", "p.yaml"]);
    first.wait_for("[3/3]");
    work.run().exits(1).says(&format!("under way (process {})", first.child.id()));
    assert_eq!(work.status().exits(0).events("status")[0]["state"], "running");
    // To the destination, another state folder is another machine.
    let elsewhere = ["run", "p.yaml", "--state-dir", "elsewhere"];
    work.migrate(&elsewhere)
        .exits(1)
        .says("with another state folder, is under way (at 127.0.0.1)");

    kill_process(Pid::from_child(&first.child), Signal::INT).unwrap();
    first
        .finish()
        .exits(1)
        .says("interrupted")
        .says("has not stopped the mirror")
        .says("next:  migrate run p.yaml");
    work.playbook(START).run().exits(0).says("resuming at step 3");
}

#[test]
fn what_has_run_cannot_be_changed() {
    let (mut work, _old, _new) = shop();
    work.playbook(START).run().exits(0);
    for (extra, steps, problem) in [
        ("", START.replace("0s", "1s"), "step 3 (`wait_for_zero_lag`) has changed"),
        ("", format!("run: ls, {START}"), "step 1 is `run`, but `create_mirror` ran there"),
        (
            "",
            "create_mirror".to_owned(),
            "step 2 (`discover_topics`) has run, but is no longer here",
        ),
        ("topics: {exclude: orders}", START.to_owned(), "or `topics`, has changed"),
    ] {
        work.playbook_with(extra, &steps).run().exits(2).says("p.yaml:6: ").says(problem);
    }

    let other = TestCluster::start();
    work.playbook(&format!("{START}, stop_mirror"));
    work.source = other.address.clone();
    work.run().exits(3).says("the source is now cluster");
    work.verify().exits(3).says("the source is now cluster");
    work.migrate(&["run", "p.yaml", "--state-dir", "new"]).exits(3).says("copies from cluster");
}

#[test]
fn a_run_without_its_journal_does_not_restart_a_promoted_mirror() {
    let (work, _old, new) = shop();
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    work.migrate(&["run", "p.yaml", "--state-dir", "new"])
        .exits(3)
        .says("stopped outside this run");
    new.write("orders", 0, 1);
}

#[test]
fn a_step_rides_out_a_restart_for_as_long_as_its_patience_lasts() {
    let (work, mut old, _new) = shop();
    work.write("quick.properties", "default.api.timeout.ms=1000");
    let hold = "run: 'touch held; until test -e go; do sleep 0.05; done; rm go held'";
    let playbook = |patience: &str| {
        work.playbook_with(patience, &format!("{START}, {hold}, verify_data, {hold}, stop_mirror"));
        let config = "  config: quick.properties\ndestination:";
        work.write("p.yaml", work.read("p.yaml").replace("destination:", config));
    };
    let stop_during_hook = |old: &mut TestCluster| {
        wait_until("the hook runs", || work.path("held").exists());
        old.shut_down();
        work.write("go", "");
    };

    playbook("patience: 0s");
    let run = work.spawn(&["run", "p.yaml"]);
    stop_during_hook(&mut old);
    run.finish().exits(1).says("error: source: ").never_says("trying again");
    old.start_again();

    playbook("");
    let run = work.spawn(&["run", "p.yaml"]);
    stop_during_hook(&mut old);
    run.wait_for("trying again for up to 5m");
    old.start_again();
    run.finish().exits(0).sums_up("proven", "140 records in 2 partitions equal up to the cut");
}
