//! Sources that are old, broken, gone, or no longer what they were.

use ferry_wire::batch::{BatchBuilder, Control};
use ferry_wire::mirror::OpenTransaction;
use ferry_wire::{LeaderEpoch, Now, ProducerEpoch, ProducerId};

use super::old_source::{Log, OldSource};
use super::*;

pub fn at(offset: i64, epoch: i32) -> BatchBuilder {
    BatchBuilder::new(Now::read().wall).base_offset(Offset(offset)).leader_epoch(LeaderEpoch(epoch))
}

pub fn stored(offset: i64, epoch: i32, values: &[&str]) -> Vec<u8> {
    finish(at(offset, epoch), values).into()
}

/// A mirror that has copied "a", "b" and "c", at epoch 1.
pub async fn copied_abc() -> (OldSource, TestNode) {
    let source = OldSource::start(Log::of([stored(0, 1, &["a"]), stored(1, 1, &["b", "c"])])).await;
    let mirror = destination().await;
    mirror.mirror(&source.address, "t,other", &[("fetch.backoff.ms", "10")]).await;
    mirror.copied_up_to("t", 3).await;
    (source, mirror)
}

async fn assert_untouched_and_others_go_on(source: &OldSource, mirror: &TestNode) {
    assert_eq!(mirror.read("t", 0, 0).await, ["a", "b", "c"]);
    source.change(|script| script.other.push(stored(0, 0, &["other"])));
    mirror.copied_up_to("other", 1).await;
}

#[tokio::test]
async fn gaps_and_elections_are_followed() {
    let batches = [stored(2, 25, &["a"]), stored(7, 25, &["b"])];
    let source = OldSource::start(Log { end: 12, epoch: 25, ..Log::of(batches.clone()) }).await;
    let mirror = destination().await;
    mirror.cluster.create_mirror("m", &settings(&source.address, &[])).await.unwrap();
    let warnings = mirror.cluster.start_mirror("m", "t", "").await.unwrap().warnings.join("\n");
    assert!(
        warnings.contains("message.format.version") && warnings.contains("not 3"),
        "{warnings}"
    );
    mirror.copied_up_to("t", 12).await;
    let epoch = async || {
        let metadata = mirror.cluster.metadata().await.unwrap();
        metadata.topics["t"].partitions[0].leader_epoch.unwrap().0
    };
    assert_eq!(epoch().await, 35);

    // Only the batch shows this election; the next shows only in the metadata.
    let elected = stored(12, 40, &["c"]);
    source.change(|script| script.t.as_mut().unwrap().push(elected.clone()));
    mirror.copied_up_to("t", 13).await;
    assert_eq!(epoch().await, 50);
    source.change(|script| script.t.as_mut().unwrap().epoch = 48);
    eventually("the epoch is ahead again", async || (epoch().await == 58).then_some(())).await;
    assert_eq!(mirror.log("t", 0, 13).await, (0, [batches.concat(), elected].concat()));
}

#[tokio::test]
async fn a_stop_without_the_source_aborts_what_is_open() {
    let producer = ProducerId(7);
    let open = at(1, 0).producer(producer, ProducerEpoch(2), 0).transactional();
    let source =
        OldSource::start(Log::of([stored(0, 0, &["a"]), finish(open, &["open"]).into()])).await;
    let mirror = destination().await;
    mirror.mirror(&source.address, "t", &[]).await;
    let expected = OpenTransaction { producer_id: producer, first_offset: Offset(1) };
    assert_eq!(mirror.copied_up_to("t", 2).await.open_transactions, [expected]);

    source.change(|script| script.down = true);
    mirror.until("t", |each| each.lag().is_none()).await;
    let reply = mirror.cluster.stop_mirror("m", None).await.unwrap();
    assert!(reply.group_sync.result().unwrap_err().message.contains(&source.address));
    let stopped = mirror.stop("t").await.remove(0);
    assert_eq!((stopped.cut_offset, stopped.cut_epoch), (Offset(2), LeaderEpoch(0)));

    let name = TopicPartition::new("t", 0);
    let read =
        mirror.cluster.fetch(&name, Offset(0), 1 << 20, Isolation::ReadCommitted).await.unwrap();
    assert_eq!((read.last_stable, read.aborted[0].producer_id), (Offset(3), producer));
    let markers: Vec<_> =
        batches(&read.records).filter_map(|batch| batch.unwrap().control()).collect();
    assert_eq!(markers, [Control::Abort]);
}

#[tokio::test]
async fn a_source_that_is_another_log_now_fails_by_name() {
    let cases = [
        (vec![stored(0, 1, &["a"])], FailureKind::Diverged),
        (vec![stored(0, 1, &["a"]), stored(1, 1, &["b"])], FailureKind::Diverged),
        (vec![stored(1, 2, &["x", "y"]), stored(3, 2, &["z"])], FailureKind::Diverged),
        (vec![stored(1, 1, &["x", "y"]), stored(3, 1, &["z"])], FailureKind::SourceTopicRecreated),
    ];
    futures::future::join_all(cases.map(async |(batches, kind)| {
        let (source, mirror) = copied_abc().await;
        source.come_back_with(Log::of(batches));
        mirror.fails_for_good("t", kind).await;
        assert_untouched_and_others_go_on(&source, &mirror).await;
    }))
    .await;
}

#[tokio::test]
async fn the_configs_of_a_recreated_topic_do_not_reach_the_old_copy() {
    let (source, mirror) = copied_abc().await;
    source.come_back_with(Log::of([stored(0, 0, &["x", "y", "z"])]));
    mirror.fails_for_good("t", FailureKind::SourceTopicRecreated).await;
    source.change(|script| script.retention_ms = "1".into());
    let has =
        async |topic, config: &str| mirror.overrides(topic).await.iter().any(|it| it == config);
    let followed = async || has("other", "retention.ms=1").await.then_some(());
    eventually("a refresh has run", followed).await;
    assert!(has("t", "retention.ms=-1").await);
}

#[tokio::test]
async fn a_deleted_topic_fails_and_can_still_be_stopped() {
    let (source, mirror) = copied_abc().await;
    source.change(|script| script.t = None);
    mirror.fails_for_good("t", FailureKind::SourceTopicDeleted).await;
    assert_untouched_and_others_go_on(&source, &mirror).await;
    mirror.stop("t").await;
    assert_eq!(mirror.write("t", 0, &["d"]).await, 3);
}

#[tokio::test]
async fn a_topic_with_a_new_id_fails_even_if_it_has_the_same_records() {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 0).await;
    mirror.cluster.steer_mirror("m", SteerAction::Pause, None).await.unwrap();
    mirror.until("t", |each| each.state == MirrorState::Paused).await;
    source.cluster.delete_topics(&["t".into()]).await.unwrap();
    source.create_topic("t", 1, &[]).await;
    mirror.cluster.steer_mirror("m", SteerAction::Resume, None).await.unwrap();
    mirror.fails_for_good("t", FailureKind::SourceTopicRecreated).await;
}

#[tokio::test]
async fn another_cluster_at_the_address_fails_until_the_first_is_back() {
    let (source, mirror) = copied_abc().await;
    let become_cluster = |id: &str| {
        source.change(|script| {
            (script.cluster_id, script.restarts) = (id.into(), script.restarts + 1)
        });
    };
    become_cluster("new");
    source.change(|script| script.t.as_mut().unwrap().push(stored(3, 1, &["d"])));
    let message = mirror.fails_for_good("t", FailureKind::SourceClusterChanged).await;
    assert!(message.contains("cluster new") && message.contains("cluster old"), "{message}");
    assert_eq!(mirror.read("t", 0, 0).await, ["a", "b", "c"]);
    become_cluster("old");
    mirror.cluster.steer_mirror("m", SteerAction::Recover, None).await.unwrap();
    mirror.copied_up_to("t", 4).await;
}

#[tokio::test]
async fn bad_replies_are_retried_and_never_stored() {
    let (source, mirror) = copied_abc().await;
    let good = stored(3, 1, &["d"]);
    let mut damaged = good.clone();
    *damaged.last_mut().unwrap() ^= 1;
    source.change(|script| script.t.as_mut().unwrap().push(damaged));
    let retried = mirror.until("t", |each| each.retry_attempt >= 3).await.remove(0);
    assert!(retried.error_message.unwrap().contains("checksum") && !retried.needs_operator);
    assert_untouched_and_others_go_on(&source, &mirror).await;

    for (garbage, cause) in
        [(vec![0x7f; 8], "over the limit"), (vec![0, 0, 0, 4, 9, 9, 9, 9], "another request")]
    {
        source.change(|script| script.garbage = Some(garbage));
        mirror
            .until("other", |each| each.error_message.as_ref().is_some_and(|m| m.contains(cause)))
            .await;
    }
    source.change(|script| {
        script.garbage = None;
        script.t.as_mut().unwrap().batches[2].1 = good;
    });
    mirror.until("t", |each| each.lag() == Some(0) && each.retry_attempt == 0).await;
    assert_eq!(mirror.read("t", 0, 0).await, ["a", "b", "c", "d"]);
}
