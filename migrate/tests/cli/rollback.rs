//! Going back, on either side of the promotion.

use ferry_client::NewTopic;
use serde_json::{Value, json};

use crate::cluster::AUTHORIZER;
use crate::fence::FENCE;
use crate::workspace::{JOURNAL, Output, START, Workspace, shop, shop_with};

fn roll_back(work: &Workspace) -> Output {
    work.migrate(&["rollback", "p.yaml", "--yes"])
}

#[test]
fn before_the_promotion_it_needs_no_destination() {
    let (work, old, mut new) = shop_with(AUTHORIZER);
    work.playbook(&format!("{START}, {FENCE}, run: exit 1, stop_mirror"));
    roll_back(&work).exits(2).says("no journal of a run");
    work.run().exits(1);
    new.shut_down();
    work.write("quick.properties", "default.api.timeout.ms=500");
    work.write(
        "p.yaml",
        work.read("p.yaml").replace("steps:", "  config: quick.properties\nsteps:"),
    );
    roll_back(&work).exits(0).sums_up("warnings", "the destination was not asked");
    assert!(old.acls().is_empty() && old.takes_writes("orders"));
}

#[test]
fn after_the_promotion_each_committed_record_comes_back_once() {
    let (work, old, new) = shop_with(AUTHORIZER);
    work.playbook(&format!("{START}, {FENCE}, stop_mirror")).run().exits(0);
    // The cut is at 100. Then come 5 records, 3 aborted ones, and 2 committed ones.
    new.write("orders", 0, 5);
    for (records, commit) in [(3, false), (2, true)] {
        new.end_transaction("orders", new.begin_transaction("orders", records), commit);
    }
    let consumer = new.consume("billing", "orders", 1);
    work.migrate(&["rollback", "p.yaml"]).exits(2).says("--yes").says("checkpoints kept outside");
    roll_back(&work).exits(3).says("still consumed on the destination");
    drop(consumer);
    new.commit("billing", "orders", 0, 110);

    let promoted = work.read(JOURNAL).len();
    roll_back(&work)
        .exits(0)
        .sums_up("proven", "7 records copied back")
        .sums_up("warnings", "checkpoints");
    // A crash after any entry, with all the work done or not, repeats no record.
    let journal = work.read(JOURNAL);
    let decided = journal.find("copy_back_decided").unwrap();
    for (end, _) in journal.match_indices('\n').filter(|(end, _)| *end > promoted.max(decided)) {
        if !journal[..end].contains("rolled_back") {
            work.write(JOURNAL, &journal[..=end]);
            work.run().exits(3).says("a rollback of this migration has begun");
            roll_back(&work).exits(0).sums_up("proven", "7 records copied back");
        }
    }
    assert_eq!((old.end("orders", 0), old.end("orders", 1)), (107, 40));
    assert_eq!(old.committed("billing", "orders", 0), Some(106));
    let map: Value = serde_json::from_str(&work.read(".migrate/m/offset-map.json")).unwrap();
    let run = |destination, source, count| json!({"destination": destination, "source": source, "count": count});
    assert_eq!(map["partitions"][0]["runs"], json!([run(100, 100, 5), run(109, 105, 2)]));
    assert!(old.takes_writes("orders") && !new.takes_writes("orders"));

    roll_back(&work).exits(0).says("done earlier");
    work.run().exits(3).says("was rolled back");
    assert_eq!(work.status().exits(0).events("status")[0]["state"], "rolled_back");
}

#[test]
fn one_wave_goes_back_and_the_other_stays() {
    let (work, old, new) = shop();
    old.create(NewTopic::new("logs", 1, 1));
    let waves = "wave: {name: a, topics: orders, steps: [stop_mirror]}, wave: {name: b, steps: [stop_mirror]}";
    work.playbook(&format!("{START}, {waves}")).run().exits(0);
    new.write("logs", 0, 3);
    // A writer that was forgotten on the source is neither lost nor taken for a copy.
    old.write("logs", 0, 1);
    work.migrate(&["rollback", "p.yaml", "--wave", "c"]).exits(2).says("Use one of: a, b");
    work.migrate(&["rollback", "p.yaml", "--wave", "b", "--yes"])
        .exits(0)
        .sums_up("proven", "wave b: 3 records copied back")
        .sums_up("warnings", "other offsets after the cut");
    assert_eq!(old.end("logs", 0), 4);
    assert!(new.takes_writes("orders") && !new.takes_writes("logs"));
}
