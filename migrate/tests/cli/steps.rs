//! The steps around the copy: steering it, moving groups, and configs, ACLs, quotas and users.

use ferry_client::ConfigResource;
use ferry_wire::mirror::MirrorState;
use ferry_wire::security::{Acl, Operation, QuotaEntity, ResourceType, ScramMechanism};

use crate::cluster::{AUTHORIZER, wait_until};
use crate::workspace::{START, shop, shop_with};

#[test]
fn a_copy_is_throttled_paused_and_resumed() {
    let (work, old, new) = shop();
    let rate = || {
        let all = new.wait(new.client.describe_configs(&[ConfigResource::BrokerDefaults]));
        let configs = all.all().unwrap().into_values().next().unwrap();
        configs.get("mirror.replication.throttled.rate").and_then(|entry| entry.value.clone())
    };
    let steps = format!("throttle: 1.5 MB/s, {START}, pause_mirror");
    work.playbook(&steps).run().exits(0).sums_up("warnings", "throttle is still on");
    assert_eq!(
        (rate().as_deref(), new.states("m")),
        (Some("1500000"), vec![MirrorState::Paused; 2])
    );

    old.write("orders", 0, 5);
    work.playbook(&format!("{steps}, throttle: off, resume_mirror"))
        .run()
        .exits(0)
        .never_says("still on");
    wait_until("the copy goes on", || new.end("orders", 0) == 105);
    assert_eq!(rate(), None);
}

#[test]
fn consumers_move_ahead_of_producers_once_they_have_left_the_source() {
    let (work, old, new) = shop();
    let consumer = old.consume("billing", "orders", 5);
    let steps = format!("{START}, move_groups: {{groups: bill.*, timeout: 1s}}");
    work.playbook(&steps).run().exits(3).says("still consumed on the source");
    drop(consumer);
    work.run().exits(0).says("1 group (billing) can now consume");
    assert_eq!(new.committed("billing", "orders", 0), old.committed("billing", "orders", 0));

    drop(new.consume("billing", "orders", 5));
    work.playbook(&format!("{steps}, stop_mirror, verify_groups"));
    let output = work.run().exits(0).sums_up("proven", "consumers have since moved 1 on");
    output.never_says("warning");
}

#[test]
fn a_config_or_an_acl_that_differs_is_found() {
    let (work, old, new) = shop_with(AUTHORIZER);
    let steps = format!("{START}, run: test -e go, verify_configs, verify_acls, stop_mirror");
    work.playbook(&steps).run().exits(1);
    // The steps do not wait for the mirror's own next look.
    let acl = Acl::allow("User:a", Operation::Read, ResourceType::Group, "g");
    old.grant(acl.clone());
    old.set_config("orders", "retention.ms", "987654321");
    old.set_config("orders", "unclean.leader.election.enable", "true");
    work.write("go", "");
    work.run().exits(0).sums_up("warnings", "unclean.leader.election.enable=true is not on");

    new.set_config("orders", "retention.ms", "123456789");
    new.wait(new.client.delete_acls(&[acl])).unwrap();
    work.verify()
        .exits(3)
        .says("retention.ms is 987654321 on the source, but 123456789 on the destination")
        .says("the destination lacks ALLOW User:a");
}

#[test]
fn quotas_are_copied_and_users_without_zookeeper_are_named() {
    let (work, old, new) = shop();
    let quotas =
        [(QuotaEntity::user("a"), [("producer_byte_rate".to_owned(), 1024.0)].into())].into();
    old.wait(old.client.set_quotas(&quotas)).unwrap();
    old.wait(old.client.set_scram_password("a", ScramMechanism::Sha256, "one")).unwrap();
    work.playbook("copy_quotas, copy_users")
        .run()
        .exits(3)
        .says("lacks the SCRAM-SHA-256 password of user a");
    assert_eq!(new.wait(new.client.describe_quotas()).unwrap(), quotas);

    new.wait(new.client.set_scram_password("a", ScramMechanism::Sha256, "two")).unwrap();
    work.run()
        .exits(0)
        .sums_up("proven", "1 quota copied")
        .sums_up("warnings", "neither copied nor compared");
}

#[test]
fn the_source_is_retired_only_when_its_groups_work_on_the_destination() {
    let (work, old, new) = shop();
    old.commit("dead", "orders", 0, 1);
    let steps = format!("{START}, stop_mirror");
    let retire = |options: &str| {
        work.playbook(&format!("{steps}, verify_retired: {{quiet_for: 200ms, {options}}}")).run()
    };
    retire("timeout: 500ms").exits(3).says("group billing: has neither members nor a new commit");
    new.commit("billing", "orders", 0, 60);
    let straggler = old.consume("dead", "orders", 1);
    retire("idle_groups: dead, timeout: 500ms").exits(3).says("still consumed on the source");
    drop(straggler);
    retire("idle_groups: dead").exits(0).sums_up("proven", "the old cluster can go");

    old.write("orders", 1, 1);
    work.playbook("verify_retired");
    work.migrate(&["run", "p.yaml", "--state-dir", "later"]).exits(3).finds("orders", 1, 40);
}

#[test]
fn a_stopped_mirror_is_taken_up_again_only_when_asked() {
    let (work, old, new) = shop();
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    old.write("orders", 0, 5);
    work.playbook(
        "discover_topics: {restart: true}, wait_for_zero_lag: {quiet_for: 0s}, verify_data",
    );
    let output = work.migrate(&["run", "p.yaml", "--state-dir", "again"]).exits(0);
    output.says("only what is new is copied for orders").sums_up("proven", "145 records");
    assert!(!new.takes_writes("orders"));
}
