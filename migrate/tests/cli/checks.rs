//! Each check can fail, and none fails without cause.

use ferry_client::NewTopic;

use crate::cluster::{TestCluster, flip};
use crate::workspace::{START, Workspace, shop};

fn promoted() -> (Workspace, TestCluster, TestCluster) {
    let (work, old, new) = shop();
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    (work, old, new)
}

#[test]
fn a_write_to_the_source_after_the_cut_is_found() {
    let (work, old, new) = promoted();
    // Equal end offsets must not hide it.
    new.write("orders", 1, 1);
    old.write("orders", 1, 2);
    work.verify()
        .exits(3)
        .finds("orders", 1, 40)
        .says("2 offsets were written to the source after the cut");
    work.migrate(&["verify", "p.yaml", "--state-dir", "no-journal"])
        .exits(3)
        .finds("orders", 1, 40);
    for step in ["verify_offsets", "verify_data"] {
        work.playbook(&format!("{START}, stop_mirror, {step}"))
            .run()
            .exits(3)
            .finds("orders", 1, 40);
    }
}

#[test]
fn a_changed_group_offset_is_found_on_either_side() {
    let (work, old, new) = promoted();
    for (offset, effect) in [(49, "read records again"), (51, "would be skipped")] {
        new.commit("billing", "orders", 0, offset);
        work.verify().exits(3).finds("orders", 0, 50).says("group billing").says(effect);
    }
    new.commit("billing", "orders", 0, 50);
    work.verify().exits(0);
    old.commit("billing", "orders", 0, 60);
    work.playbook(&format!("{START}, stop_mirror, verify_groups"));
    work.run().exits(3).finds("orders", 0, 60).says("committed on the source after the cut");
}

#[test]
fn life_going_on_at_the_destination_is_no_difference() {
    let (work, _old, new) = promoted();
    new.write("orders", 1, 1);
    drop(new.consume("billing", "orders", 51));
    new.write("orders", 0, 5);
    work.verify()
        .exits(0)
        .sums_up("proven", "consumers have since moved 2 on")
        .sums_up("proven", "140 records");
    new.commit("billing", "orders", 0, 20);
    work.verify().exits(3).finds("orders", 0, 50);
}

#[test]
fn a_changed_record_is_found_by_offset_even_with_a_repaired_checksum() {
    let (work, _old, new) = promoted();
    for (text, part) in [("key-37.", "key"), ("value-37.", "value"), ("trace-37.", "headers")] {
        new.damage("orders-0", 37, true, flip(text));
        work.verify()
            .exits(3)
            .finds("orders", 0, 37)
            .says(&format!("differ in {part}"))
            .never_says(text);
        new.damage("orders-0", 37, true, flip(text));
    }
    work.verify().exits(0);
    new.damage("orders-1", 0, true, |batch| batch[34] ^= 1);
    work.verify().exits(3).finds("orders", 1, 0).says("differ in timestamp");
}

#[test]
fn a_corrupt_batch_on_either_side_is_a_difference() {
    for side in ["source", "destination"] {
        let (work, old, new) = shop();
        old.write("orders", 1, 1);
        work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
        let cluster = if side == "source" { &old } else { &new };
        cluster.damage("orders-1", 40, false, flip("value-40."));
        work.verify()
            .exits(3)
            .finds("orders", 1, 40)
            .says(&format!("the {side}'s next batch from here is corrupt"));
    }
}

#[test]
fn a_step_reads_only_what_is_new_but_verify_reads_all() {
    let (work, old, new) = shop();
    // A comparison reads its predecessor's last batch again.
    old.write("orders", 0, 1);
    work.playbook(&format!("{START}, sync_groups, verify_data")).run().exits(0).says("141 records");
    work.verify().exits(0).says("The mirror has not been stopped");
    new.damage("orders-0", 3, true, flip("value-3."));
    old.write("orders", 0, 10);

    work.playbook(&format!("{START}, sync_groups, verify_data, stop_mirror"));
    work.run()
        .exits(0)
        .sums_up("proven", "141 records in 2 partitions equal short of the cut")
        .sums_up("warnings", "10 offsets not compared");
    work.playbook(&format!("{START}, sync_groups, verify_data, stop_mirror, verify_data"));
    work.run().exits(0).sums_up("proven", "151 records in 2 partitions equal up to the cut");
    work.verify().exits(3).finds("orders", 0, 3);
}

#[test]
fn a_log_that_changed_under_the_last_comparison_is_compared_afresh() {
    let (work, old, new) = shop();
    work.playbook(&format!("{START}, verify_data")).run().exits(0);
    new.damage("orders-0", 99, true, flip("value-99."));
    old.write("orders", 0, 1);
    work.playbook(&format!("{START}, verify_data, wait_for_lag: {{below: 1}}, verify_data"));
    work.run().exits(3).finds("orders", 0, 99);
}

#[test]
fn aborted_records_are_compared_and_a_tail_of_markers_ends_the_read() {
    let (work, old, new) = shop();
    for commit in [true, false] {
        old.end_transaction("orders", old.begin_transaction("orders", 5), commit);
    }
    work.playbook(&format!("{START}, stop_mirror, verify_data"));
    work.run().exits(0).sums_up("proven", "150 records").sums_up("proven", "commit status");
    new.damage("orders-0", 108, true, flip("value-108."));
    work.verify().exits(3).finds("orders", 0, 108);
    new.damage("orders-0", 108, true, flip("value-108."));

    // Without its transactional flag, an aborted batch is given to every consumer.
    new.damage("orders-0", 106, true, |batch| batch[22] &= !0x10);
    work.verify()
        .exits(3)
        .finds("orders", 0, 106)
        .says("committed on the destination, but aborted");
}

#[test]
fn retention_is_allowed_for_but_an_early_deletion_is_not() {
    let (work, old, new) = shop();
    old.create(NewTopic::new("capped", 1, 1).with_config("retention.bytes", "1000000000"));
    old.write("capped", 0, 30);
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    old.trim("orders", 0, 25);
    new.trim("capped", 0, 10);
    work.verify()
        .exits(0)
        .sums_up("proven", "135 records")
        .sums_up("warnings", "35 offsets not compared");
    new.trim("orders", 0, 30);
    work.verify().exits(3).finds("orders", 0, 25).says("has not expired");
}

#[test]
fn a_record_on_one_side_only_is_allowed_for_just_where_compaction_explains_it() {
    let (work, old, new) = shop();
    old.create(NewTopic::new("latest", 1, 1).with_config("cleanup.policy", "compact"));
    // Keys of two bytes, the least that librdkafka parses in a control batch.
    let keyed =
        [("aa", Some("1")), ("aa", Some("2")), ("bb", Some("3")), ("bb", None), ("cc", Some("4"))];
    keyed.iter().for_each(|(key, value)| old.put("latest", key, *value));
    old.write("orders", 1, 1);
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    // Consumers skip a control batch, which leaves them the gap that compaction would.
    let hide = |batch: &mut [u8]| batch[22] ^= 0x20;
    new.damage("latest-0", 0, true, hide);
    work.verify().exits(0).sums_up("warnings", "1 record not compared");

    for (cluster, hidden, offset, what) in [
        (&new, &[4][..], 4, "its key's latest value, and the destination lacks it"),
        (&new, &[3], 2, "lives only on the destination: the source has deleted it"),
        (&old, &[4], 4, "lives only on the destination"),
    ] {
        hidden.iter().for_each(|at| cluster.damage("latest-0", *at, true, hide));
        work.verify().exits(3).finds("latest", 0, offset).says(what);
        hidden.iter().for_each(|at| cluster.damage("latest-0", *at, true, hide));
    }
    // A later value on the destination, or a tombstone that has served, explains a gap.
    new.put("latest", "cc", Some("5"));
    [2, 3, 4].iter().for_each(|at| new.damage("latest-0", *at, true, hide));
    work.verify().exits(0).sums_up("warnings", "4 records not compared");

    new.damage("orders-1", 40, true, hide);
    work.verify().exits(3).finds("orders", 1, 40).says("the destination lacks this record");
}

#[test]
fn a_topic_deleted_from_the_destination_is_found() {
    let (work, _old, new) = promoted();
    new.wait(new.client.delete_topics(&["orders".to_owned()])).unwrap();
    work.verify().exits(3).says("topic orders, partition 1: is gone from the destination");
}

#[test]
fn a_header_name_that_is_not_utf8_is_compared_like_any_other() {
    let (work, old, new) = shop();
    let rename = |first_byte| {
        move |batch: &mut [u8]| {
            let name = batch.windows(4).position(|bytes| bytes == b"race").unwrap() - 1;
            batch[name] = first_byte;
        }
    };
    old.damage("orders-0", 0, true, rename(0xff));
    work.playbook(&format!("{START}, verify_data, stop_mirror"));
    work.run().exits(0).says("140 records").never_says("panicked");
    new.damage("orders-0", 0, true, rename(0xfe));
    work.verify().exits(3).finds("orders", 0, 0).says("differ in headers");
}

#[test]
fn many_small_topics_are_compared_as_bytes() {
    let (work, old, _new) = shop();
    for number in 0..100 {
        let topic = format!("small-{number}");
        old.create(NewTopic::new(&topic, 1, 1));
        old.write_raw(&topic, "value");
    }
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    work.verify().exits(0).sums_up("proven", "240 records").sums_up("proven", "as bytes;");
}
