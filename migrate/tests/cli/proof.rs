//! How records are proven: as bytes, with a second witness, and while the run waits.

use ferry_client::NewTopic;

use crate::cluster::{flip, wait_until};
use crate::workspace::{JOURNAL, START, shop};

#[test]
fn the_report_says_whether_librdkafka_read_a_sample_or_all() {
    let (work, old, _new) = shop();
    old.write("orders", 0, 1900);
    let row = |key: &str| work.report(None)["partitions"][0][key].clone();
    work.playbook(&format!("{START}, verify_data"))
        .run()
        .exits(0)
        .sums_up("proven", "compared as bytes; librdkafka also read a sample of 540");
    assert_eq!((row("identical"), row("witnessed")), (2000.into(), 500.into()));
    assert_eq!(row("witness"), "sample");
    let digest = row("digest");
    let all = "compared as bytes; librdkafka also read all of them";
    work.migrate(&["verify", "p.yaml", "--deep"]).exits(0).sums_up("proven", all);

    // It goes back over what an earlier step has compared only as bytes.
    work.playbook(&format!("{START}, verify_data, verify_data: {{deep: true}}"));
    work.run().exits(0).sums_up("proven", all);
    assert_eq!(
        (row("witness"), row("witnessed"), row("digest")),
        ("all".into(), 2000.into(), digest)
    );
    work.verify().exits(0).sums_up("proven", all);
}

#[test]
fn the_second_witness_finds_what_no_consumer_can_read_on_either_side() {
    let (work, old, new) = shop();
    old.write("orders", 1, 1);
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    let claim_gzip = |batch: &mut [u8]| batch[22] |= 1;
    [&old, &new].iter().for_each(|cluster| cluster.damage("orders-1", 40, true, claim_gzip));
    work.verify().exits(3).finds("orders", 1, 40).says("cannot be decompressed");
}

#[test]
fn bytes_that_differ_for_no_reason_are_a_difference_though_the_records_are_equal() {
    let (work, old, new) = shop();
    old.create(NewTopic::new("latest", 1, 1).with_config("cleanup.policy", "compact"));
    old.put("latest", "key", Some("value"));
    work.playbook(&format!("{START}, stop_mirror")).run().exits(0);
    // Compaction is no reason where it has not been.
    new.damage("latest-0", 0, true, |batch| batch[50] ^= 1);
    work.verify().exits(3).finds("latest", 0, 0).says("producer");
    new.damage("latest-0", 0, true, |batch| batch[50] ^= 1);
    for (byte, part) in [(15, "leader epoch"), (50, "producer"), (56, "producer")] {
        new.damage("orders-1", 0, true, |batch| batch[byte] ^= 1);
        work.verify().exits(3).finds("orders", 1, 0).says(part);
        new.damage("orders-1", 0, true, |batch| batch[byte] ^= 1);
    }
    work.verify().exits(0);
}

#[test]
fn a_run_compares_what_arrives_while_it_waits_for_an_answer() {
    let (work, old, _new) = shop();
    work.playbook(&format!("{START}, verify_data, confirm: Go?, verify_data"));
    let run = work.spawn(&["run", "p.yaml", "--wait-for-approval"]);
    run.wait_for("Waiting for `migrate approve`");
    old.write("orders", 0, 77);
    wait_until("the journal has them", || work.read(JOURNAL).contains(r#""next":177,"equal":177"#));
    work.migrate(&["approve", "p.yaml"]).exits(0);
    run.finish().exits(0).sums_up("proven", "217 records");
}

#[test]
fn a_first_comparison_sees_what_has_happened_during_the_question_before_it() {
    let (work, old, new) = shop();
    old.write("orders", 0, 1);
    let quiet = "wait_for_zero_lag: {quiet_for: 2s}";
    work.playbook(&format!("{START}, {quiet}, confirm: Go?, verify_data"));
    let run = work.spawn(&["run", "p.yaml", "--wait-for-approval"]);
    run.wait_for("Waiting for `migrate approve`");
    new.damage("orders-0", 3, true, flip("value-3."));
    work.migrate(&["approve", "p.yaml"]).exits(0);
    run.finish().exits(3).finds("orders", 0, 3);
}

#[test]
fn a_difference_that_the_run_meets_while_it_waits_is_reported_by_the_next_step() {
    let (work, old, new) = shop();
    let first = format!("{START}, verify_data");
    work.playbook(&first).run().exits(0);
    old.write("orders", 0, 5);
    old.write("orders", 0, 5);
    wait_until("they are copied", || new.end("orders", 0) == 110);
    new.damage("orders-0", 102, true, flip("value-102."));
    work.playbook(&format!("{first}, wait_for_zero_lag: {{quiet_for: 2s}}, verify_data"));
    work.run().exits(3).finds("orders", 0, 102);
}

#[test]
fn a_large_batch_does_not_crowd_out_the_partitions_that_share_its_fetch() {
    let (work, old, _new) = shop();
    for number in 0..12 {
        let topic = format!("large-{number}");
        old.create(NewTopic::new(&topic, 1, 1));
        (0..2).for_each(|_| old.write_raw(&topic, &"x".repeat(900_000)));
    }
    work.playbook(&format!("{START}, verify_data"));
    work.run().exits(0).sums_up("proven", "164 records").sums_up("proven", "compared as bytes;");
}

#[test]
fn librdkafka_reads_every_record_of_replies_that_are_cut_to_bound_its_memory() {
    let (work, old, _new) = shop();
    old.create(NewTopic::new("zeros", 1, 1).with_config("compression.type", "zstd"));
    old.write_raw("zeros", "small");
    (0..30).for_each(|_| old.write_raw("zeros", &"0".repeat(900_000)));
    work.playbook(&format!("{START}, verify_data: {{deep: true}}"));
    work.run().exits(0).sums_up("proven", "171 records").sums_up("proven", "also read all");
}
