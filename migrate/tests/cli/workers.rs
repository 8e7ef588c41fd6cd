//! `migrate worker`: others do the reading, and the run still has the last word.

use ferry_client::NewTopic;

use crate::cluster::{TestCluster, flip, wait_until};
use crate::workspace::{Process, START, Workspace, shop};

const RESULTS: &str = "__ferry_proof_m";

fn worker(work: &Workspace) -> Process {
    work.spawn(&["worker", "p.yaml"])
}

fn results(new: &TestCluster) -> i64 {
    (0..24).map(|share| new.end(RESULTS, share)).sum()
}

#[test]
fn workers_share_the_partitions_and_take_over_from_one_that_dies() {
    let (work, old, new) = shop();
    let cutover = "verify_data, stop_mirror, verify_data, verify_groups";
    work.playbook(&format!("{START}, confirm: Go?, {cutover}"));
    let [first, second] = [worker(&work), worker(&work)];
    [&first, &second].iter().for_each(|it| it.wait_for("taking 12 of the 24 shares"));
    let run = work.spawn(&["run", "p.yaml", "--wait-for-approval"]);
    run.wait_for("Waiting for `migrate approve`");
    // Each has one of the two partitions.
    [&first, &second].iter().for_each(|it| it.wait_for("equal so far"));
    let noted = [first.text(), second.text()].concat();
    assert!(noted.contains("found 100 records") && noted.contains("found 40 records"), "{noted}");

    drop(second);
    let before = results(&new);
    (0..2).for_each(|partition| old.write("orders", partition, 5));
    wait_until("both partitions have a new result", || results(&new) >= before + 2);
    work.migrate(&["approve", "p.yaml"]).exits(0);
    run.finish()
        .exits(0)
        .says("workers have compared 150 records")
        .sums_up("proven", "150 records");
    // It has gone on from the other's result.
    let ended = first.finish().exits(0).says("the mirror copies nothing any more");
    assert!(["found 110 records", "found 50 records"].iter().any(|it| ended.text.contains(it)));

    // The topic and the group are neither an application's, nor in the way of a rollback.
    work.verify().exits(0).never_says(RESULTS).never_says(":workers");
    work.migrate(&["rollback", "p.yaml", "--yes"]).exits(0).never_says(RESULTS);
}

#[test]
fn a_difference_that_a_worker_meets_fails_the_run() {
    let (work, _old, new) = shop();
    work.playbook(START).run().exits(0);
    new.damage("orders-1", 7, true, flip("value-7."));
    let worker = worker(&work);
    worker.wait_for("offset 7: the two records differ in value");
    work.playbook(&format!("{START}, verify_data")).run().exits(3).finds("orders", 1, 7);
}

#[test]
fn the_results_for_an_earlier_copy_prove_nothing_of_the_next() {
    let (work, old, new) = shop();
    old.write("orders", 0, 1);
    work.playbook(START).run().exits(0);
    let worker = worker(&work);
    worker.wait_for("found 141 records equal");
    work.playbook(&format!("{START}, stop_mirror, delete_mirror")).run().exits(0);
    worker.finish().exits(0);

    new.wait(new.client.delete_topics(&["orders".to_owned()])).unwrap();
    new.delete_group("billing");
    let again = ["run", "p.yaml", "--state-dir", "again"];
    work.playbook(START).migrate(&again).exits(0);
    new.damage("orders-0", 3, true, flip("value-3."));
    work.playbook(&format!("{START}, verify_data")).migrate(&again).exits(3).finds("orders", 0, 3);
}

#[test]
fn a_run_does_without_results_that_it_cannot_use() {
    let (work, _old, new) = shop();
    new.create(NewTopic::new(RESULTS, 3, 1));
    work.playbook(&format!("{START}, verify_data"));
    worker(&work).finish().exits(1).says("has 3 partitions, not 24");
    work.run().exits(0).says("going on without the workers").sums_up("proven", "140 records");
}
