//! The copy and the stop.

use std::collections::BTreeMap;

use ferry_client::NewTopic;
use ferry_wire::batch::{BatchBuilder, Compression};
use ferry_wire::{LeaderEpoch, Now, ProducerEpoch, ProducerId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::InitProducerIdRequest;
use rustix::process::Signal;

use super::*;
use crate::maintenance::{aged, busy_node};
use crate::process::Process;

#[tokio::test]
async fn the_copy_has_the_sources_bytes_starts_and_ids() {
    let (source, mirror) = two_nodes().await;
    for topic in ["codecs", "trimmed", "empty", "emptied"] {
        source.create_topic(topic, 1, &[]).await;
    }
    use Compression::*;
    for codec in [None, Gzip, Snappy, Lz4, Zstd] {
        let batch = finish(BatchBuilder::new(Now::read().wall).compression(codec), &["a", "b"]);
        assert_eq!(source.produce("codecs", 0, batch).await.error_code, 0);
    }
    for (topic, before) in [("trimmed", 4), ("emptied", 6)] {
        source.write(topic, 0, &["a", "b", "c"]).await;
        source.write(topic, 0, &["d", "e", "f"]).await;
        source.trim(topic, before).await;
    }
    mirror.mirror(&source.address, ".*", &[]).await;
    mirror.copied_up_to("codecs", 10).await;
    source.write("codecs", 0, &["live"]).await;
    source.trim("codecs", 3).await;

    for (topic, start, end) in
        [("codecs", 3, 11), ("trimmed", 4, 6), ("empty", 0, 0), ("emptied", 6, 6)]
    {
        assert_eq!(mirror.copied_up_to(topic, end).await.lost_ranges, []);
        let name = TopicPartition::new(topic, 0);
        let followed = async || (mirror.log_start(&name).await == Offset(start)).then_some(());
        eventually("the log start has followed", followed).await;
        assert_eq!(mirror.log(topic, 0, end).await, source.log(topic, 0, end).await);
        assert_eq!(mirror.topic_id(topic).await, source.topic_id(topic).await);
    }
}

#[tokio::test]
async fn a_topic_is_read_only_until_its_stop_and_across_restarts() {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    source.write("t", 0, &["a"]).await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 1).await;

    let mirror = mirror.restart().await;
    let refused = mirror.produce("t", 0, batch(&["x"])).await;
    assert_eq!(refused.error_code, ResponseError::PolicyViolation.code());
    assert!(refused.error_message.unwrap().contains("mirror 'm'"));
    let trim = [(TopicPartition::new("t", 0), Offset(1))].into();
    let refusals = [
        mirror.cluster.delete_records(&trim).await.all().map(drop),
        mirror.cluster.delete_topics(&["t".into()]).await,
        mirror.cluster.delete_mirror("m").await.map(drop),
    ];
    assert_eq!(
        refusals.map(|each| each.unwrap_err().kind()),
        [Some(ResponseError::PolicyViolation); 3]
    );

    source.write("t", 0, &["b"]).await;
    mirror.copied_up_to("t", 2).await;
    assert_eq!(mirror.stop("t").await[0].cut_offset, Offset(2));
    source.write("t", 0, &["late"]).await;
    let mirror = mirror.restart().await;
    assert_eq!(mirror.write("t", 0, &["c"]).await, 2, "the stop takes no offset");
    assert_eq!(mirror.stop("t").await[0].destination_offset, Offset(2));
    assert_eq!(mirror.read("t", 0, 0).await, ["a", "b", "c"]);

    let restart = mirror.cluster.start_mirror("m", "t", "").await.unwrap_err();
    assert!(restart.to_string().contains("'t' exists on the destination"), "{restart}");
    // The same id comes back, and must not meet the state of its earlier copy.
    mirror.cluster.delete_topics(&["t".into()]).await.unwrap();
    mirror.cluster.start_mirror("m", "t", "").await.unwrap();
    mirror.copied_up_to("t", 3).await;
    assert_eq!(mirror.read("t", 0, 0).await, ["a", "b", "late"]);
}

#[tokio::test]
async fn after_a_stop_old_producers_are_forgotten_and_old_epochs_are_known() {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    let new_id = async |node: &Client| {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        ProducerId(node.send(&request, 4).await.producer_id.0)
    };
    let first_batch_of = |id, value| {
        finish(BatchBuilder::new(Now::read().wall).producer(id, ProducerEpoch(0), 0), &[value])
    };
    let theirs = new_id(&source).await;
    assert_eq!(new_id(&mirror).await, theirs, "the two clusters' ids collide");
    source.produce("t", 0, first_batch_of(theirs, "old")).await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 1).await;
    let end_of_epoch_5 = async || {
        let asked = BTreeMap::from([(TopicPartition::new("t", 0), LeaderEpoch(5))]);
        let ends = mirror.cluster.offsets_for_leader_epochs(&asked).await.all().unwrap();
        ends.into_values().flatten().map(|end| end.end_offset.0).next()
    };
    assert_eq!(end_of_epoch_5().await, Some(1));

    mirror.stop("t").await;
    assert_eq!(end_of_epoch_5().await, Some(1));
    assert_eq!(mirror.produce("t", 0, first_batch_of(theirs, "new")).await.base_offset, 1);
    assert_eq!(mirror.read("t", 0, 0).await, ["old", "new"]);
    assert!(new_id(&mirror).await > theirs + 100_000);
}

#[tokio::test]
async fn a_paused_topic_stands_still_and_a_trim_meanwhile_waits_for_the_operator() {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    source.write("t", 0, &["a"]).await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 1).await;
    let steer = async |action| mirror.cluster.steer_mirror("m", action, None).await.unwrap();
    let lose_two_records = async || {
        steer(SteerAction::Pause).await;
        mirror.until("t", |each| each.state == MirrorState::Paused && each.lag().is_none()).await;
        source.write("t", 0, &["lost", "lost"]).await;
        let kept = source.write("t", 0, &["kept"]).await;
        source.trim("t", kept).await;
        steer(SteerAction::Resume).await;
    };
    lose_two_records().await;
    let message = mirror.fails_for_good("t", FailureKind::SourceTrimmed).await;
    assert!(message.contains("offsets 1 to 2"), "{message}");
    assert_eq!(mirror.read("t", 0, 0).await, ["a"]);
    steer(SteerAction::Recover).await;
    mirror.copied_up_to("t", 4).await;

    let follow = [("mirror.on.source.trim".into(), "follow".into())].into();
    mirror.cluster.alter_mirror("m", &follow).await.unwrap();
    lose_two_records().await;
    let lost = mirror.copied_up_to("t", 7).await.lost_ranges;
    assert_eq!(lost.iter().map(ToString::to_string).collect::<Vec<_>>(), ["1 to 2", "4 to 5"]);
    assert_eq!(mirror.log("t", 0, 7).await, source.log("t", 0, 7).await);
}

#[tokio::test]
async fn the_copy_drops_only_what_its_source_has_dropped() {
    let never = [("log.initial.task.delay.ms", "86400000"), ("log.cleaner.backoff.ms", "86400000")];
    let source = TestNode::with(&never).await;
    let mirror =
        busy_node(&[&BRISK[..], &[("mirror.log.cleaner.backoff.ms", "20")]].concat()).await;
    let expiring = [("retention.ms", "3600000"), ("segment.ms", "1")];
    let compacted =
        [("cleanup.policy", "compact"), ("segment.ms", "1"), ("min.cleanable.dirty.ratio", "0")];
    source.create_topic("aged", 1, &expiring).await;
    source.create_topic("compacted", 1, &compacted).await;
    mirror.mirror(&source.address, ".*", &[]).await;
    for (offset, (hours, value)) in (0..).zip([(9, "one"), (8, "two"), (0, "three")]) {
        for topic in ["aged", "compacted"] {
            source.put(topic, aged(hours), "k", Some(value)).await;
            mirror.copied_up_to(topic, offset + 1).await;
        }
    }
    // A topic of its own shows that the chores have had their turns.
    mirror.create_topic("own", 1, &[expiring[0], compacted[1]]).await;
    let let_chores_run = async || {
        for _ in 0..5 {
            let end = mirror.produce("own", 0, finish(aged(9), &["x"])).await.base_offset + 1;
            mirror.comes_to_hold("own", end, &[]).await;
        }
    };
    let_chores_run().await;
    mirror.comes_to_hold("compacted", 0, &["one", "two", "three"]).await;
    source.trim("aged", 1).await;
    mirror.comes_to_hold("aged", 1, &["two", "three"]).await;

    mirror.stop("aged").await;
    let_chores_run().await;
    mirror.comes_to_hold("aged", 1, &["two", "three"]).await;
}

#[tokio::test]
async fn compaction_follows_the_source_and_does_not_break_the_copy() {
    let source = busy_node(&[]).await;
    let mirror =
        busy_node(&[&BRISK[..], &[("mirror.log.cleaner.backoff.ms", "20")]].concat()).await;
    let compacted =
        [("cleanup.policy", "compact"), ("segment.ms", "1"), ("min.cleanable.dirty.ratio", "0")];
    source.create_topic("compacted", 1, &compacted).await;
    mirror.mirror(&source.address, ".*", &[]).await;
    for (offset, value) in (0..).zip(["one", "two", "three"]) {
        source.put("compacted", aged(9 - offset), "k", Some(value)).await;
        mirror.copied_up_to("compacted", offset + 1).await;
    }
    mirror.comes_to_hold("compacted", 0, &["two", "three"]).await;

    let mirror = mirror.restart().await;
    source.put("compacted", aged(0), "other", Some("four")).await;
    mirror.comes_to_hold("compacted", 0, &["three", "four"]).await;
}

#[tokio::test]
async fn a_thousand_partitions_start_copy_and_stop() {
    let (source, mirror) = two_nodes().await;
    source.cluster.create_topics(&[NewTopic::new("wide", 1000, 1)]).await.unwrap();
    for partition in 0..1000 {
        source.write("wide", partition, &["a"]).await;
    }
    mirror.mirror(&source.address, "wide", &[]).await;
    mirror.copied_up_to("wide", 1).await;
    let cuts = mirror.stop("wide").await.into_iter().map(|each| each.cut_offset);
    assert!(cuts.eq([Offset(1); 1000]));
    assert_eq!(mirror.write("wide", 999, &["b"]).await, 1);
}

#[tokio::test]
async fn kills_during_the_copy_and_the_stop_change_nothing() {
    const BATCHES: i64 = 60;
    let source = TestNode::start().await;
    source.create_topic("t", 3, &[]).await;
    let value = "x".repeat(20_000);
    for index in 0..3 * BATCHES {
        source.write("t", index as i32 % 3, &[&value, &index.to_string()]).await;
    }
    source.trim("t", 3).await;
    let data = tempfile::tempdir().unwrap();
    let start =
        async || Process::start(data.path(), "", &["mirror.state.topic.num.partitions=1"]).await;
    let mut mirror = start().await;
    mirror.client.mirror(&source.address, "t", &[("fetch.response.max.bytes", "30000")]).await;
    for reached in [0, 10, 40, 80] {
        mirror.client.until("t", |each| each.destination_offset >= Offset(reached)).await;
        mirror.end(Signal::KILL).await;
        mirror = start().await;
    }
    mirror.client.copied_up_to("t", 2 * BATCHES).await;
    mirror.client.cluster.stop_mirror("m", None).await.unwrap();
    for _ in 0..4 {
        mirror.end(Signal::KILL).await;
        mirror = start().await;
    }
    let stopped = mirror.client.until("t", |each| each.state == MirrorState::Stopped).await;
    for MirroredPartition { partition, cut_offset, lost_ranges, .. } in stopped {
        assert_eq!((cut_offset.0, lost_ranges), (2 * BATCHES, vec![]));
        let ours = mirror.client.log("t", partition, cut_offset.0).await;
        assert!(ours == source.log("t", partition, cut_offset.0).await);
        assert_eq!(mirror.client.write("t", partition, &["new"]).await, cut_offset.0);
    }
}
