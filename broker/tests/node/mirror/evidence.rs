//! The mirror moves, and says that it has caught up, only on evidence.

use ferry_wire::batch::end_txn_marker;
use ferry_wire::mirror::SteerAction;
use ferry_wire::{LeaderEpoch, Now, ProducerEpoch, ProducerId};

use super::faults::{at, copied_abc, stored};
use super::old_source::{Log, OldSource};
use super::*;

/// A value of that key, or its tombstone.
fn keyed(offset: i64, key: &str, value: Option<&str>) -> Vec<u8> {
    at(offset, 1).push(Some(key.as_bytes()), value.map(str::as_bytes)).finish()
}

/// The key "a", as a transaction that a marker at the next offset aborts.
fn aborted(offset: i64) -> [Vec<u8>; 2] {
    let (id, epoch) = (ProducerId(7), ProducerEpoch(0));
    let data =
        at(offset, 1).producer(id, epoch, 0).transactional().push(Some(b"a"), Some(b"!")).finish();
    let mut marker = end_txn_marker(id, epoch, false, 0, Now::read().wall);
    let header = Batch::parse(&marker).unwrap().placed_at(Offset(offset + 1), LeaderEpoch(1));
    marker[..header.len()].copy_from_slice(&header);
    [data, marker]
}

async fn compacted_source(log: Log) -> OldSource {
    let source = OldSource::start(log).await;
    source.change(|script| script.cleanup_policy = "compact".into());
    source
}

/// Copies `before`, and finds `after` on the source when it resumes from a pause.
async fn resumed_at(before: &[Vec<u8>], after: &[Vec<u8>]) -> (OldSource, TestNode) {
    let log = Log::of(before.to_vec());
    let end = log.end;
    let (source, mirror) = tokio::join!(compacted_source(log), destination());
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", end).await;
    mirror.cluster.steer_mirror("m", SteerAction::Pause, None).await.unwrap();
    mirror.until("t", |each| each.state == MirrorState::Paused).await;
    source.come_back_with(Log::of(after.to_vec()));
    mirror.cluster.steer_mirror("m", SteerAction::Resume, None).await.unwrap();
    (source, mirror)
}

#[tokio::test]
async fn records_that_the_source_holds_back_stay_as_lag() {
    let (source, mirror) = copied_abc().await;
    source.change(|script| {
        script.cleanup_policy = "delete".into();
        script.withholds = true;
        script.t.as_mut().unwrap().push(stored(3, 1, &["d"]));
    });
    let enough = source.fetches() + 20;
    eventually("it has asked again", async || (source.fetches() > enough).then_some(())).await;
    mirror.until("t", |each| each.lag() == Some(1)).await;
    source.change(|script| script.withholds = false);
    mirror.copied_up_to("t", 4).await;
    assert_eq!(mirror.read("t", 0, 0).await, ["a", "b", "c", "d"]);
}

#[tokio::test]
async fn a_leader_that_names_another_replica_is_still_copied() {
    let source = compacted_source(Log::of([stored(0, 1, &["a", "b"])])).await;
    source.change(|script| script.prefers_replica = true);
    let mirror = destination().await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 2).await;
    assert_eq!(mirror.read("t", 0, 0).await, ["a", "b"]);
}

#[tokio::test]
async fn a_leader_that_has_missed_its_replacement_is_left() {
    let log = Log { epoch: 1, ..Log::of([stored(0, 1, &["a"])]) };
    let (cut_off, elected) = tokio::join!(OldSource::start(log.clone()), OldSource::start(log));
    let ports = vec![cut_off.port(), elected.port()];
    for broker in [&cut_off, &elected] {
        broker.change(|script| script.brokers = Some((ports.clone(), 0)));
    }
    let mirror = destination().await;
    mirror.mirror(&cut_off.address, "t", &[]).await;
    mirror.copied_up_to("t", 1).await;
    elected.change(|script| {
        script.brokers = Some((ports, 1));
        let log = script.t.as_mut().unwrap();
        log.epoch = 2;
        log.push(stored(1, 2, &["b"]));
    });
    mirror.copied_up_to("t", 2).await;
}

#[tokio::test]
async fn a_recreated_topic_is_noticed_without_the_copys_last_batch() {
    let cases = [
        // Its first batch is another.
        Log::of([stored(0, 1, &["x"]), stored(5, 1, &["y"])]),
        // It has none of the copy's batches, and is not compacted.
        Log::of([stored(5, 1, &["y"])]),
        // It has deleted those offsets, and goes on in an earlier epoch.
        Log { start: 3, ..Log::of([stored(3, 0, &["y"])]) },
    ];
    futures::future::join_all(cases.map(async |log| {
        let (source, mirror) = copied_abc().await;
        source.come_back_with(log);
        mirror.fails_for_good("t", FailureKind::SourceTopicRecreated).await;
        assert_eq!(mirror.read("t", 0, 0).await, ["a", "b", "c"]);
    }))
    .await;
}

#[tokio::test]
async fn a_recreated_topic_is_noticed_by_an_empty_copy() {
    let source = OldSource::start(Log { start: 2, end: 2, ..Log::default() }).await;
    let mirror = destination().await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 2).await;
    source.come_back_with(Log::of([stored(0, 0, &["x", "y"]), stored(2, 0, &["z"])]));
    mirror.fails_for_good("t", FailureKind::SourceTopicRecreated).await;
}

#[tokio::test]
async fn compaction_that_the_copy_came_late_to_is_no_failure() {
    let (kept, [data, marker]) = (keyed(0, "kept", Some("1")), aborted(1));
    let before = [kept.clone(), data, marker, keyed(3, "b", Some("1")), keyed(4, "c", Some("1"))];
    let later = [keyed(6, "b", Some("3")), keyed(7, "c", None), keyed(8, "kept", Some("2"))];
    for after in [[&[kept], &later[..]].concat(), later.to_vec()] {
        let (_source, mirror) = resumed_at(&before, &after).await;
        assert!(!mirror.copied_up_to("t", 9).await.may_miss_tombstones);
    }
}

#[tokio::test]
async fn a_missed_tombstone_fails_the_partition_and_a_recovery_mends_it() {
    let (kept, new) = (keyed(0, "kept", Some("1")), keyed(3, "new", Some("3")));
    let before = [kept.clone(), keyed(1, "deleted", Some("2"))];
    let (_source, mirror) = resumed_at(&before, &[kept, new]).await;
    let message = mirror.fails_for_good("t", FailureKind::MissedTombstone).await;
    assert!(message.contains("from offset 1") && message.contains("--recover"), "{message}");
    assert_eq!(mirror.read("t", 0, 0).await, ["1", "2", "3"]);

    let mirror = mirror.restart().await;
    assert!(mirror.until("t", |each| each.needs_operator).await[0].may_miss_tombstones);
    mirror.cluster.steer_mirror("m", SteerAction::Recover, None).await.unwrap();
    assert!(!mirror.copied_up_to("t", 4).await.may_miss_tombstones);
    assert_eq!(mirror.read("t", 0, 0).await, ["1", "3"]);
}

#[tokio::test]
async fn a_missed_marker_fails_the_partition_and_a_stop_keeps_the_doubt() {
    let (kept, [data, _]) = (keyed(0, "kept", Some("1")), aborted(1));
    let after = [kept.clone(), keyed(3, "new", Some("3"))];
    let (_source, mirror) = resumed_at(&[kept, data], &after).await;
    mirror.fails_for_good("t", FailureKind::MissedTombstone).await;
    assert!(mirror.stop("t").await[0].may_miss_tombstones);
}

#[tokio::test]
async fn a_replica_keeps_nothing_where_its_leader_has_a_gap() {
    let first = stored(0, 1, &["a"]);
    let (source, mut cluster) =
        tokio::join!(compacted_source(Log::of([first.clone()])), TestCluster::start(&BRISK));
    let mirror = cluster.client(0).await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 1).await;
    let leader = cluster.wait_for("t", 0, |now| now.isr.len() == 3).await.leader.unwrap();
    let away = if leader == 1 { 2 } else { 1 };
    let file = cluster.folder(away).join("t-0/00000000000000000000.log");
    let comes_to_hold = async |bytes: &[u8]| {
        let is_equal = async || std::fs::read(&file).ok().filter(|held| held == bytes);
        eventually("the replica holds the source's batches", is_equal).await;
    };
    comes_to_hold(&first).await;

    // As the last leader, it had copied a batch that the source then lost in an election.
    cluster.crash_node(away).await;
    std::fs::write(&file, [first.clone(), stored(1, 1, &["lost"])].concat()).unwrap();
    let elected = stored(5, 2, &["b"]);
    source.come_back_with(Log { epoch: 2, ..Log::of([first.clone(), elected.clone()]) });
    mirror.copied_up_to("t", 6).await;
    cluster.start_node(away).await;
    comes_to_hold(&[first, elected].concat()).await;
}

#[tokio::test]
async fn the_replicas_of_a_copy_that_is_only_a_gap_get_in_sync() {
    let all_compacted = Log { end: 5, ..Log::default() };
    let (source, mut cluster) =
        tokio::join!(compacted_source(all_compacted), TestCluster::start(&BRISK));
    let mirror = cluster.client(0).await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 5).await;
    let leader = cluster.wait_for("t", 0, |now| now.isr.len() == 3).await.leader.unwrap();
    let away = if leader == 1 { 2 } else { 1 };

    cluster.crash_node(away).await;
    cluster.wait_for("t", 0, |now| now.isr.len() == 2).await;
    cluster.start_node(away).await;
    cluster.wait_for("t", 0, |now| now.isr.len() == 3).await;
}
