//! What was rolled back can be moved again, with every record once.

use std::time::Duration;

use ferry_client::NewTopic;
use ferry_wire::security::{Acl, Operation, ResourceType};
use rdkafka::Message;
use rdkafka::consumer::Consumer;

use crate::cluster::{AUTHORIZER, TestCluster, wait_until};
use crate::workspace::{START, teams, wave};

/// The committed values of partition 0, up to and with `last`.
fn values(cluster: &TestCluster, topic: &str, last: &str) -> Vec<String> {
    let (consumer, mut places) = (cluster.consumer("check"), rdkafka::TopicPartitionList::new());
    places.add_partition_offset(topic, 0, rdkafka::Offset::Beginning).unwrap();
    consumer.assign(&places).unwrap();
    let mut values = Vec::new();
    wait_until("the last record comes", || {
        while let Some(record) = consumer.poll(Duration::from_millis(50)) {
            values.push(record.unwrap().payload_view::<str>().unwrap().unwrap().to_owned());
        }
        values.last().is_some_and(|it| it == last)
    });
    values
}

fn numbered(numbers: impl Iterator<Item = i32>) -> impl Iterator<Item = String> {
    numbers.map(|number| format!("value-{number}."))
}

#[test]
fn a_wave_goes_back_and_forth_beside_the_others() {
    for settings in [AUTHORIZER, &[]] {
        let (work, old, new) = teams(settings);
        let waves = [wave("a", "a", ""), wave("b", "'b.*'", ""), wave("rest", "", "")];
        work.playbook(&format!("{START}, verify_data, {}, delete_mirror", waves.join(", ")));
        work.in_wave("run", "rest").exits(0);
        work.in_wave("run", "b").exits(0);
        new.end_transaction("b", new.begin_transaction("b", 1), false);
        new.write("b", 0, 3);
        new.commit("reads-b", "b", 0, 14);
        new.create(NewTopic::new("b-new", 1, 1));
        new.write("b-new", 0, 2);
        work.in_wave("rollback", "b").exits(0).says("Wave b of m is rolled back.");

        let report = work.report(None);
        let states = [0, 1, 2].map(|at| &report["waves"][at]["state"]);
        assert_eq!(states, ["not_started", "rolled_back", "finished"]);
        assert_eq!(report["result"], "unfinished");
        assert!(report["waves"][2]["proven"].to_string().contains("copied up to the cut"));
        assert_eq!(work.report(Some("b"))["result"], "rolled_back");
        assert_eq!(work.report(Some("rest"))["result"], "finished");
        assert_eq!(work.status().events("status")[0]["state"], "unfinished");

        old.write_raw("b", "on the source again");
        work.in_wave("run", "a").exits(0);
        work.verify().exits(0).says("Rolled back, and so not compared: b.");
        work.in_wave("verify", "b").exits(3).says("wave b was rolled back");
        work.in_wave("run", "b").exits(0).says("mirroring 2 topics again");
        new.write_raw("b", "moved for good");
        let last = ["on the source again", "moved for good"].map(str::to_owned);
        let expected = Vec::from_iter(numbered((0..10).chain(12..15)).chain(last));
        assert_eq!(values(&new, "b", "moved for good"), expected);
        assert_eq!((new.committed("reads-b", "b", 0), new.end("b-new", 0)), (Some(14), 2));
        assert!(new.takes_writes("b-new"));
        work.verify().exits(0).says("No difference was found at the cut.");
        work.run().exits(0);

        // The second way back starts from the second cut.
        work.in_wave("rollback", "b").exits(0).sums_up("proven", "2 records copied back");
        assert_eq!(values(&old, "b", "moved for good"), expected);
    }
}

#[test]
fn a_playbook_without_waves_runs_again_after_its_mirror_is_gone() {
    let (work, old, new) = teams(AUTHORIZER);
    let steps = |hook: &str| {
        let cutover = "fence_source: {quiet_for: 0s}, verify_data, stop_mirror, delete_mirror";
        format!("run: echo >> once, {START}, run: '{hook}', {cutover}")
    };
    work.playbook_with("groups: {exclude: [own]}", &steps("true")).run().exits(0);
    new.end_transaction("a", new.begin_transaction("a", 2), true);
    new.write("a", 0, 1);
    new.commit("own", "a", 0, 14);
    let accepted =
        work.migrate(&["rollback", "p.yaml", "--yes"]).exits(3).lines_to_accept().to_owned();
    old.write_raw("a", "last");

    // The steps that it does again may be edited, but not those that it keeps.
    work.playbook_with(&format!("groups: {{exclude: [own]}}{accepted}"), &steps("touch again"));
    work.run().exits(0).sums_up("proven", "3 partitions copied up to the cut");
    assert_eq!((work.read("once"), work.path("again").exists()), ("\n".to_owned(), true));
    let expected = numbered((0..12).chain([13])).chain(["last".to_owned()]);
    assert_eq!(values(&new, "a", "last"), Vec::from_iter(expected));
    assert_eq!(new.committed("own", "a", 0), Some(14), "it goes on at the record that it lacks");
    assert!(new.acls().is_empty() && new.takes_writes("a") && !old.takes_writes("a"));
    work.verify().exits(0);
}

#[test]
fn nothing_that_only_the_destination_has_is_cut_unasked() {
    let (work, old, new) = teams(&[]);
    old.set_config("a", "max.message.bytes", "500");
    let steps = format!("{START}, {}", wave("all", "", ""));
    work.playbook(&steps).run().exits(0);
    new.set_config("a", "max.message.bytes", "90000");
    let noise = Vec::from_iter((0..900_u32).map(|it| it.wrapping_mul(2_654_435_761).to_string()));
    new.write_raw("a", &noise.concat());
    new.set_config("a", "max.message.bytes", "500");
    let too_large =
        "accept: [{code: record_too_large, subject: a}, {code: offsets_shifted, subject: a}";
    work.playbook_with(&format!("{too_large}]"), &steps).in_wave("rollback", "all").exits(0);

    // So small a record passes a size limit.
    new.write_raw("b", "x");
    work.run().leaves_open(&[("only_on_destination", "a:0"), ("not_returned", "b:0")]);
    assert_eq!((new.end("a", 0), new.end("b", 0)), (11, 11));
    work.in_wave("rollback", "all").exits(0);
    let accept = format!("{too_large}, {{code: only_on_destination, subject: a}}]");
    work.playbook_with(&accept, &steps).run().exits(0);
    assert_eq!((new.end("a", 0), values(&new, "b", "x").len()), (10, 11));
    assert_eq!(new.configs("a")["max.message.bytes"].value.as_deref(), Some("500"));
}

#[test]
fn a_wave_that_was_rolled_back_can_be_split_or_dropped() {
    let (work, _old, new) = teams(&[]);
    work.playbook(&format!("{START}, {}, {}", wave("ab", "a, b", ""), wave("rest", "", "")));
    work.in_wave("run", "ab").exits(0);
    new.write("a", 0, 1);
    new.write("b", 0, 2);
    work.in_wave("rollback", "ab").exits(0);

    work.playbook(&format!("{START}, {}, {}", wave("a", "a", ""), wave("rest", "", "")));
    work.in_wave("run", "rest").exits(0).sums_up("proven", "wave rest: 2 partitions");
    assert!(!new.takes_writes("a"));
    work.run().exits(0);
    assert_eq!((new.end("a", 0), new.end("b", 0)), (11, 12));
    work.verify().exits(0);
}

#[test]
fn a_run_that_is_killed_at_any_entry_of_its_return_resumes() {
    let (work, old, new) = teams(AUTHORIZER);
    work.playbook(&format!("{START}, {}", wave("all", "", ""))).run().exits(0);
    for (round, entry) in (1..).zip(["restart_decided", "\"restarted", "caught_up"]) {
        new.end_transaction("a", new.begin_transaction("a", 1), true);
        work.in_wave("rollback", "all").exits(0);
        let count = || work.read(crate::workspace::JOURNAL).matches(entry).count();
        let (before, run) = (count(), work.spawn(&["run", "p.yaml"]));
        wait_until(entry, || count() > before);
        drop(run);
        work.in_wave("rollback", "all").exits(0);
        work.run().exits(0);
        assert_eq!((old.end("a", 0), new.end("a", 0)), (10 + 2 * round, 10 + 2 * round));
    }
    work.verify().exits(0);
}

#[test]
fn a_second_and_third_move_lose_nothing_and_take_transactions() {
    let (work, old, new) = teams(AUTHORIZER);
    let cutover = "fence_source: {quiet_for: 0s}, verify_data, stop_mirror, delete_mirror";
    work.playbook(&format!("{START}, {cutover}")).run().exits(0);
    for round in 1..=2 {
        new.end_transaction("a", new.begin_transaction("a", 1), true);
        work.migrate(&["rollback", "p.yaml", "--yes"]).exits(0);
        // The source's retention passes the cut of one topic.
        old.write("b", 0, 2);
        old.trim("b", 0, 9 + 2 * round);
        work.run().exits(0);
        assert_eq!((new.end("a", 0), new.end("b", 0)), (10 + 2 * round, 10 + 2 * round));
        work.verify().exits(0);
    }
    new.end_transaction("a", new.begin_transaction("a", 1), false);
    new.end_transaction("a", new.begin_transaction("a", 1), true);
    assert_eq!(values(&new, "a", "value-16."), Vec::from_iter(numbered((0..11).chain([12, 16]))));
}

#[test]
fn what_was_made_on_the_destination_is_not_its_own_after_a_second_move() {
    let (work, old, new) = teams(AUTHORIZER);
    work.playbook(&format!("{START}, {}, {}", wave("a", "a", ""), wave("bc", "b, c", "")));
    work.in_wave("run", "a").exits(0);
    new.create(NewTopic::new("unlisted", 1, 1));
    new.write("unlisted", 0, 2);
    let grant = Acl::allow("User:x", Operation::Read, ResourceType::Topic, "b");
    work.in_wave("rollback", "a").exits(0).says("is not in this wave is not copied back");
    new.grant(grant.clone());
    work.in_wave("run", "a").exits(0);
    let all = work.migrate(&["rollback", "p.yaml", "--yes"]);
    all.says("go back too: unlisted.").leaves_open(&[("acl_not_returned", &grant.to_string())]);
    assert_eq!((old.end("unlisted", 0), new.takes_writes("unlisted")), (2, false));
}

#[test]
fn the_last_wave_takes_back_no_topic_that_was_in_use_before_it_came() {
    let (work, old, new) = teams(&[]);
    work.playbook(&format!("{START}, {}, {}", wave("a", "a", ""), wave("rest", "", "")));
    work.in_wave("run", "a").exits(0);
    new.create(NewTopic::new("early", 1, 1));
    new.write("early", 0, 2);
    work.in_wave("run", "rest").exits(0);
    new.create(NewTopic::new("late", 1, 1));
    let rest = work.in_wave("rollback", "rest").exits(0).says("go back too: late.");
    rest.sums_up("warnings", "is not in this wave is not copied back (early)");
    assert_eq!(["early", "late"].map(|it| new.takes_writes(it)), [true, false]);
    work.migrate(&["rollback", "p.yaml", "--yes"]).exits(0);
    assert_eq!(old.end("early", 0), new.end("early", 0));
}
