//! What must hold a migration up, and what each waiver allows.

use std::sync::atomic::{AtomicBool, Ordering};

use ferry_client::NewTopic;
use ferry_wire::mirror::{MirrorState, SteerAction};

use crate::cluster::wait_until;
use crate::workspace::{START, shop};

#[test]
fn an_empty_selection_is_no_success() {
    let (work, _old, _new) = shop();
    work.playbook_with("topics: {include: 'order-*'}", START)
        .run()
        .exits(3)
        .says("no topic on the source matches");
    work.playbook_with("topics: {include: [orders, ordres]}", START)
        .run()
        .exits(3)
        .says("topic ordres: ");
    let output =
        work.playbook_with("topics: {include: [orders, 'x.*'], exclude: 'ord*'}", START).run();
    output.exits(0).sums_up("warnings", "`x.*` matches no topic").sums_up("warnings", "`ord*`");
}

#[test]
fn a_topic_that_the_destination_already_has_is_a_blocker() {
    let (work, _old, new) = shop();
    new.create(NewTopic::new("orders", 2, 1));
    new.write("orders", 0, 3);
    work.playbook(START).run().exits(3).says("orders");
    assert_eq!(new.end("orders", 0), 3);
}

#[test]
fn a_topic_that_appears_late_is_migrated_or_else_reported() {
    let (work, old, new) = shop();
    work.playbook(START).run().exits(0);
    old.create(NewTopic::new("late", 1, 1));
    old.write("late", 0, 7);
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0).says("promoted 3 partitions");
    assert_eq!(new.end("late", 0), 7);

    old.create(NewTopic::new("too-late", 1, 1));
    work.verify().exits(3).says("topic too-late: matches the filters, but is not mirrored");
}

#[test]
fn a_forgotten_writer_times_the_wait_out() {
    let (work, old, _new) = shop();
    work.playbook(START).run().exits(0);
    work.playbook(&format!("{START}, wait_for_zero_lag: {{quiet_for: 9s, timeout: 10s}}"));
    let is_over = AtomicBool::new(false);
    let output = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                old.write("orders", 1, 1);
            }
        });
        let output = work.run();
        is_over.store(true, Ordering::Relaxed);
        output
    });
    output.exits(1).says("timed out after 10s").says("the source is still being written");
}

#[test]
fn lag_blocks_a_promotion_and_a_forced_stop_lists_it_as_lost() {
    let (work, old, new) = shop();
    work.playbook(&format!("{START}, sync_groups")).run().exits(0);
    new.steer("m", SteerAction::Pause, MirrorState::Paused);
    old.write("orders", 0, 5);

    work.playbook(&format!("{START}, sync_groups, stop_mirror: {{timeout: 1s}}"));
    work.run().exits(3).says("offset 100: the copy ends here, 5 offsets before");
    assert_eq!(new.states("m"), [MirrorState::Paused; 2]);

    work.playbook(&format!("{START}, sync_groups, stop_mirror: {{force: true}}"));
    work.run().exits(0).sums_up("warnings", "offset 100: 5 offsets were never copied");
    work.verify().exits(3).finds("orders", 0, 100);
}

#[test]
fn records_trimmed_before_the_copy_are_reported_to_the_end() {
    let (work, old, new) = shop();
    work.playbook(START).run().exits(0);
    new.steer("m", SteerAction::Pause, MirrorState::Paused);
    old.write("orders", 0, 20);
    old.trim("orders", 0, 110);
    new.steer("m", SteerAction::Resume, MirrorState::Mirroring);

    let loss = "the source deleted 10 offsets (100 to 109) before they were copied";
    work.playbook(&format!("{START}, stop_mirror, delete_mirror"));
    work.run()
        .exits(0)
        .sums_up("warnings", loss)
        .sums_up("warnings", "were clamped to it (billing)");
    work.verify().exits(0).sums_up("warnings", loss).sums_up("proven", "1 position of 1 group");
}

#[test]
fn a_failed_partition_ends_a_wait_with_its_message() {
    let (work, old, new) = shop();
    old.create(NewTopic::new("doomed", 1, 1));
    work.playbook(START).run().exits(0);
    old.wait(old.client.delete_topics(&["doomed".to_owned()])).unwrap();
    work.playbook(&format!("{START}, wait_for_zero_lag"));
    work.run()
        .exits(1)
        .says("the mirror has FAILED on 1 partition")
        .says("topic doomed, partition 0: ");
    assert!(new.states("m").contains(&MirrorState::Failed));
}

#[test]
fn a_group_that_still_consumes_blocks_a_promotion_unless_allowed() {
    let (work, old, _new) = shop();
    let _member = old.consume("audit", "orders", 5);
    work.playbook(&format!("{START}, stop_mirror: {{timeout: 1s}}"));
    work.run().exits(3).says("group audit, topic orders: still consumed on the source");
    work.playbook(&format!("{START}, stop_mirror: {{allow_active_groups: true}}, verify_groups"));
    work.run().exits(0).sums_up("proven", "of 2 groups equal at the cut");
}

#[test]
fn an_open_transaction_is_named_and_blocks_until_its_producer_is_listed() {
    for commit_later in [false, true] {
        let (work, old, new) = shop();
        work.playbook(START).run().exits(0);
        let producer = old.begin_transaction("orders", 3);
        wait_until("it is copied", || new.end("orders", 0) == 103);

        work.playbook(&format!("{START}, wait_for_zero_lag: {{quiet_for: 0s, timeout: 1s}}"));
        let output = work.run().exits(1).finds("orders", 0, 100);
        let id = output.text.split("producer ").nth(1).unwrap().split(' ').next().unwrap();
        let stop =
            |id: &str, more| format!("{START}, stop_mirror: {{abort_transactions: [{id}]{more}}}");
        work.playbook(&stop("987654321", ", timeout: 1s")).run().exits(3).finds("orders", 0, 100);
        work.playbook(&stop(id, ""))
            .run()
            .exits(0)
            .sums_up("warnings", "aborted the open transaction");

        // Its end on the source is harmless only if it is an abort too.
        old.end_transaction("orders", producer, commit_later);
        if !commit_later {
            work.verify().exits(0).sums_up("proven", "143 records")
        } else {
            work.verify().exits(3).says("offset 100: committed on the source, but aborted")
        };
    }
}
