//! Fences, and the pause's budget.

use ferry_wire::security::{Acl, Operation, ResourceType};

use crate::cluster::AUTHORIZER;
use crate::workspace::{JOURNAL, START, shop, shop_with};

pub const FENCE: &str = "fence_source: {quiet_for: 0s}";

#[test]
fn acls_stop_writers_but_not_readers_and_never_reach_the_destination() {
    let (work, old, new) = shop_with(AUTHORIZER);
    old.grant(Acl::allow("User:other", Operation::Read, ResourceType::Group, "theirs"));
    let before = old.acls();
    work.playbook(&format!("{START}, {FENCE}, run: test -e go, stop_mirror, verify_acls"));
    work.run()
        .exits(1)
        .says("denied all but super users to write to 1 topic")
        .says("The source is fenced. To lift the fence: migrate rollback p.yaml");
    assert!(!old.takes_writes("orders"));
    drop(old.consume("reader", "orders", 1));

    work.migrate(&["rollback", "p.yaml"]).exits(0).says("Nothing was promoted");
    assert_eq!(old.acls(), before);
    assert!(old.takes_writes("orders"));

    work.write("go", "");
    work.run().exits(0).says("resuming at step 4").sums_up("proven", "the source's 1 ACL");
    assert_eq!(new.acls(), before);
    assert!(new.takes_writes("orders") && !old.takes_writes("orders"));

    // Nor does the mirror of a later migration copy the fence that this one left.
    old.create(ferry_client::NewTopic::new("later", 1, 1));
    work.playbook_with("topics: {include: later}", &format!("{START}, stop_mirror, verify_acls"));
    work.write("p.yaml", work.read("p.yaml").replace("name: m", "name: second"));
    work.run().exits(0).sums_up("warnings", "fence of an earlier migration");
    assert!(new.takes_writes("orders"));
}

#[test]
fn a_size_limit_is_undone_exactly_and_is_no_difference() {
    let (work, old, new) = shop();
    old.set_config("orders", "retention.ms", "987654321");
    let before = old.configs("orders");
    let fence = "fence_source: {method: size_limit, quiet_for: 0s}";
    let steps = format!("{START}, {fence}, stop_mirror, verify_configs");
    work.playbook(&steps).run().exits(0).sums_up("warnings", "records of up to 10 bytes");
    assert!(!old.takes_writes("orders") && new.takes_writes("orders"));
    work.verify().exits(0).sums_up("proven", "configs of 1 topic equal");

    work.playbook(&format!("{steps}, unfence_source")).run().exits(0);
    assert_eq!(old.configs("orders"), before);
    assert!(old.takes_writes("orders"));
}

#[test]
fn a_limit_that_was_set_since_the_fence_outlasts_it() {
    let (work, old, _new) = shop();
    let steps = format!("{START}, fence_source: {{method: size_limit, quiet_for: 0s}}");
    work.playbook(&steps).run().exits(0);
    old.set_config("orders", "max.message.bytes", "123456");
    let set_by_hand = old.configs("orders");
    work.migrate(&["rollback", "p.yaml"]).exits(0);
    assert_eq!(old.configs("orders"), set_by_hand);
}

#[test]
fn without_an_authorizer_it_only_watches_and_a_forgotten_writer_blocks_it() {
    let (work, old, _new) = shop();
    let before = old.configs("orders");
    work.playbook(&format!("{START}, fence_source: {{method: acls}}"));
    work.run().exits(3).says("the source has no authorizer");

    work.playbook(&format!("{START}, fence_source: {{quiet_for: 2999ms, timeout: 3s}}"));
    let mut run = work.spawn(&["run", "p.yaml"]);
    while run.child.try_wait().unwrap().is_none() {
        old.write("orders", 1, 1);
    }
    run.finish().exits(3).says("topic orders, partition 1").says("Nothing fences it");

    let output = work.playbook(&format!("{START}, {FENCE}")).run().exits(0);
    output.says("changed nothing").sums_up("warnings", "watching is all that can be done");
    assert_eq!(old.configs("orders"), before);
}

#[test]
fn past_its_budget_a_pause_is_called_off_and_begins_anew() {
    let (work, old, _new) = shop_with(AUTHORIZER);
    let open = old.begin_transaction("orders", 3);
    let steps = format!(
        "create_mirror, discover_topics, run: echo x >> stops, {FENCE}, \
         wait_for_zero_lag: {{quiet_for: 0s}}, stop_mirror, run: exit 0"
    );
    work.playbook_with("max_pause: 2s", &steps)
        .run()
        .exits(1)
        .says("used up its `max_pause` of 2s")
        .says("The cutover is called off")
        .finds("orders", 0, 100);
    assert!(old.acls().is_empty());
    old.end_transaction("orders", open, true);

    let output = work.playbook_with("max_pause: 1h", &steps).run().exits(0);
    assert!(output.events("summary")[0]["pauses"][0]["seconds"].as_f64() > Some(1.0));
    output.says("from the start of step 3 (run) to the end of step 7 (run)");
    assert_eq!(work.read("stops"), "x\nx\n");
}

/// The cluster has changed, but the journal has only the decision.
#[test]
fn a_fence_that_was_cut_off_is_still_undone_exactly() {
    for method in ["acls", "size_limit"] {
        let (work, old, _new) = shop_with(AUTHORIZER);
        let before = old.configs("orders");
        let steps = format!("{START}, fence_source: {{method: {method}, quiet_for: 0s}}");
        work.playbook(&steps).run().exits(0);
        let journal = work.read(JOURNAL);
        work.write(JOURNAL, &journal[..journal.rfind("step_finished").unwrap()]);

        work.playbook(&format!("{steps}, unfence_source"))
            .run()
            .exits(0)
            .says("resuming at step 4");
        assert_eq!((old.configs("orders"), old.acls()), (before, [].into()));
    }
}
