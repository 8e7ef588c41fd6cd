//! A restart on the caller's word: it needs no stopped mirror, and copies only what differs.

use ferry_wire::batch::{BatchBuilder, end_txn_marker};
use ferry_wire::mirror::{VouchedLog, VouchedTopic};
use ferry_wire::{LeaderEpoch, Now, ProducerEpoch, ProducerId, TopicId};

use super::faults::{at, stored};
use super::old_source::{Log, OldSource};
use super::*;

impl Client {
    async fn stop_and_forget(&self) {
        self.stop("t").await;
        self.cluster.delete_mirror("m").await.unwrap();
    }

    /// Takes each partition's cut and end.
    async fn vouch(&self, name: &str, logs: &[(i64, i64)]) -> VouchedTopic {
        let log =
            |&(cut, end)| VouchedLog { cut: Offset(cut), end: Offset(end), is_on_source: true };
        let topic_id = TopicId(self.topic_id(name).await);
        VouchedTopic { name: name.into(), topic_id, logs: logs.iter().map(log).collect() }
    }

    async fn restart_at(&self, source: &str, cut: i64, end: i64) {
        self.cluster.create_mirror("m", &settings(source, &[])).await.unwrap();
        let topic = self.vouch("t", &[(cut, end)]).await;
        self.cluster.restart_mirror("m", vec![topic]).await.unwrap();
    }
}

fn cut_ranges(partition: &MirroredPartition) -> Vec<String> {
    partition.truncated_ranges.iter().map(ToString::to_string).collect()
}

/// The second has copied "a" and "b" from a source without topic ids, and then taken "c".
async fn parted() -> (OldSource, TestNode) {
    parted_after(Log::of([stored(0, 1, &["a"]), stored(1, 1, &["b"])])).await
}

async fn parted_after(log: Log) -> (OldSource, TestNode) {
    let (source, mirror) = tokio::join!(OldSource::start(log), destination());
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 2).await;
    mirror.stop_and_forget().await;
    mirror.write("t", 0, &["c"]).await;
    (source, mirror)
}

#[tokio::test]
async fn only_the_difference_is_copied_and_each_stop_resets_the_producers() {
    let (source, mirror) = two_nodes().await;
    let of_producer_7 = |value| {
        let batch = BatchBuilder::new(Now::read().wall);
        finish(batch.producer(ProducerId(7), ProducerEpoch(0), 0), &[value])
    };
    source.create_topic("t", 1, &[]).await;
    source.produce("t", 0, of_producer_7("theirs")).await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 1).await;
    for cut in 1..=3 {
        mirror.stop_and_forget().await;
        // With the source's producer still known, this would pass for a repeat of offset 0.
        for _ in 0..2 {
            let answer = mirror.produce("t", 0, of_producer_7("ours")).await;
            assert_eq!((answer.error_code, answer.base_offset), (0, cut));
        }
        let (_, bytes) = mirror.log("t", 0, cut + 1).await;
        let epoch = batches(&bytes).last().unwrap().unwrap().leader_epoch();
        assert_eq!(i64::from(epoch.0) / 100_000, cut);

        source.write("t", 0, &["ours"]).await;
        mirror.restart_at(&source.address, cut, cut + 1).await;
        let restarted = mirror.copied_up_to("t", cut + 1).await;
        assert_eq!(restarted.bytes_copied as usize, batch(&["ours"]).len());
        assert_eq!(restarted.truncated_ranges, []);
        assert_eq!(mirror.log("t", 0, cut + 1).await, source.log("t", 0, cut + 1).await);
    }
    assert!(!mirror.data.path().join("t-0/truncated").exists());

    // It has selected nothing, so a topic that the source makes anew is not taken.
    mirror.stop("t").await;
    mirror.cluster.delete_topics(&["t".into()]).await.unwrap();
    mirror.cluster.sync_mirror_groups("m", None).await.unwrap();
    assert_eq!(mirror.cluster.list_mirrors().await.unwrap()[0].topic_count, 0);
}

#[tokio::test]
async fn a_topic_that_is_not_as_the_caller_saw_it_is_refused_and_nothing_changes() {
    let (source, mirror) = two_nodes().await;
    for node in [&source, &mirror] {
        for name in ["t", "u"] {
            node.create_topic(name, 1, &[]).await;
            node.write(name, 0, &["a"]).await;
        }
    }
    mirror.create_topic("only-here", 1, &[]).await;
    mirror.cluster.create_mirror("m", &settings(&source.address, &[])).await.unwrap();
    let (t, u) = (mirror.vouch("t", &[(0, 1)]).await, mirror.vouch("u", &[(0, 1)]).await);
    let cases = [
        (mirror.vouch("u", &[(0, 0)]).await, "ends at offset 1, and no longer at 0"),
        (mirror.vouch("u", &[(0, 2)]).await, "ends at offset 1, and no longer at 2"),
        (VouchedTopic { topic_id: t.topic_id, ..u.clone() }, "deleted and made again"),
        (mirror.vouch("u", &[]).await, "another number of partitions"),
        (mirror.vouch("u", &[(2, 1)]).await, "past its log's end"),
        (mirror.vouch("only-here", &[(0, 0)]).await, "The source has no topic"),
        (t.clone(), "named twice"),
    ];
    for (other, cause) in cases {
        let refusal = mirror.cluster.restart_mirror("m", vec![t.clone(), other]).await.unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
        assert_eq!(mirror.cluster.list_mirrors().await.unwrap()[0].topic_count, 0);
    }

    // A topic that was made here has no cut, and another id than the source's.
    source.write("t", 0, &["b"]).await;
    for changed in [true, false] {
        let reply = mirror.cluster.restart_mirror("m", vec![t.clone()]).await.unwrap();
        assert_eq!(reply.topics[0].changed, changed);
        assert_eq!(mirror.copied_up_to("t", 2).await.truncated_ranges, []);
    }
    assert_eq!(mirror.log("t", 0, 2).await, source.log("t", 0, 2).await);
}

#[tokio::test]
async fn what_the_source_refutes_or_has_deleted_is_reported_up_to_the_cut() {
    let [a, b, c] = [(0, "a"), (1, "b"), (2, "c")].map(|(at, value)| stored(at, 1, &[value]));
    let cases = [
        (Log::of([a.clone(), b.clone(), c.clone()]), vec![], vec!["a", "b", "c"]),
        (
            Log::of([a.clone(), stored(1, 1, &["x"]), c.clone()]),
            vec!["0 to 1"],
            vec!["a", "x", "c"],
        ),
        (Log { start: 2, ..Log::of([c]) }, vec!["0 to 1"], vec!["c"]),
        (Log { start: 5, ..Log::of([stored(5, 1, &["f"])]) }, vec!["0 to 1"], vec!["f"]),
    ];
    futures::future::join_all(cases.map(async |(log, cut, values)| {
        // Batches that were made again would have other timestamps.
        let (source, mirror) = parted_after(Log::of([a.clone(), b.clone()])).await;
        let (start, end) = (log.start, log.end);
        let id = mirror.topic_id("t").await;
        source.come_back_with(log);
        mirror.restart_at(&source.address, 2, 3).await;
        let restarted = mirror.copied_up_to("t", end).await;
        assert_eq!(cut_ranges(&restarted), cut);
        assert_eq!((restarted.lost_ranges, mirror.topic_id("t").await), (vec![], id));
        assert_eq!(mirror.read("t", 0, start).await, values);
    }))
    .await;
}

#[tokio::test]
async fn records_that_were_deleted_only_here_come_again() {
    let (source, mirror) = parted().await;
    mirror.trim("t", 1).await;
    source.change(|script| script.t.as_mut().unwrap().push(stored(2, 1, &["c"])));
    mirror.restart_at(&source.address, 2, 3).await;
    mirror.copied_up_to("t", 3).await;
    assert_eq!(mirror.read("t", 0, 0).await, ["a", "b", "c"]);
}

#[tokio::test]
async fn records_that_the_source_lacks_are_reported_and_saved() {
    let (source, mirror) = parted().await;
    mirror.cluster.create_mirror("m", &settings(&source.address, &[])).await.unwrap();
    let mut topic = mirror.vouch("t", &[(2, 3)]).await;
    topic.logs[0].is_on_source = false;
    mirror.cluster.restart_mirror("m", vec![topic]).await.unwrap();
    assert_eq!(cut_ranges(&mirror.copied_up_to("t", 2).await), ["2 to 2"]);
    assert!(mirror.data.path().join("t-0/truncated").exists());
}

#[tokio::test]
async fn three_replicas_end_equal_though_one_is_down_for_a_restart() {
    let (source, mut cluster) = tokio::join!(destination(), TestCluster::start(&BRISK));
    source.create_topic("t", 1, &[]).await;
    source.write("t", 0, &["a"]).await;
    let mirror = cluster.client(0).await;
    mirror.mirror(&source.address, "t", &[("replication.factor", "3")]).await;
    mirror.copied_up_to("t", 1).await;
    for (cut, away) in [(1, None), (2, Some(2))] {
        cluster.wait_for("t", 0, |now| now.isr.len() == 3).await;
        mirror.stop_and_forget().await;
        cluster.client(cluster.leader_of("t", 0).await).await.write("t", 0, &["x", "y"]).await;
        source.write("t", 0, &["z"]).await;
        if let Some(away) = away {
            cluster.stop_node(away).await;
        }
        mirror.restart_at(&source.address, cut, cut + 2).await;
        if let Some(away) = away {
            mirror.until("t", |each| each.destination_offset.0 == cut).await;
            cluster.start_node(away).await;
        }
        let restarted = mirror.copied_up_to("t", cut + 1).await;
        assert_eq!(restarted.bytes_copied as usize, batch(&["z"]).len());
        let (_, original) = source.log("t", 0, cut + 1).await;
        for id in 0..3 {
            let is_equal = async || (segments(&cluster.folder(id)) == original).then_some(());
            eventually("the replica equals the source", is_equal).await;
        }
    }
}

/// The bytes of all segments of t-0.
fn segments(folder: &std::path::Path) -> Vec<u8> {
    let files = std::fs::read_dir(folder.join("t-0")).unwrap().flatten().map(|it| it.path());
    let logs = files.filter(|it| it.extension() == Some("log".as_ref()));
    let logs = std::collections::BTreeSet::from_iter(logs);
    logs.iter().flat_map(|it| std::fs::read(it).unwrap_or_default()).collect()
}

/// The last value of each key that has one.
async fn live_values(node: &Client, end: i64) -> Vec<String> {
    let (_, bytes) = node.log("t", 0, end).await;
    let mut table = std::collections::BTreeMap::new();
    for batch in batches(&bytes).map(Result::unwrap).filter(|batch| !batch.is_control()) {
        for record in &batch.records(1 << 20).unwrap() {
            let record = record.unwrap();
            let value = record.value.map(|it| String::from_utf8_lossy(it).into_owned());
            table.insert(record.key.unwrap().to_vec(), value);
        }
    }
    table.into_values().flatten().collect()
}

#[tokio::test]
async fn a_topic_that_was_compacted_past_its_cut_ends_with_the_sources_keys() {
    let keyed = |offset, key: &str, value: Option<&str>| {
        at(offset, 1).push(Some(key.as_bytes()), value.map(str::as_bytes)).finish()
    };
    let (id, epoch) = (ProducerId(7), ProducerEpoch(0));
    let mut commit = end_txn_marker(id, epoch, true, 0, Now::read().wall);
    let header = Batch::parse(&commit).unwrap().placed_at(Offset(2), LeaderEpoch(1));
    commit[..header.len()].copy_from_slice(&header);
    let in_transaction =
        at(1, 1).producer(id, epoch, 0).transactional().push(Some(b"b"), Some(b"old")).finish();
    let plain = [keyed(1, "b", Some("old")), keyed(2, "z", None)];
    // What the key "b" gets after the cut, whether the source gets that too, and what must remain.
    let cases = [
        (plain.clone(), Some("new"), true, vec!["kept", "new"]),
        (plain.clone(), None, true, vec!["kept"]),
        (plain, None, false, vec!["kept", "old"]),
        ([in_transaction, commit], None, false, vec!["kept", "old"]),
    ];
    futures::future::join_all(cases.map(
        async |([first, second], later, is_returned, expected)| {
            let source =
                OldSource::start(Log::of([keyed(0, "a", Some("kept")), first, second])).await;
            source.change(|script| script.cleanup_policy = "compact".into());
            let cleaner = [("log.initial.task.delay.ms", "0"), ("log.cleaner.backoff.ms", "20")];
            let mirror = TestNode::with(&[&BRISK[..], &cleaner].concat()).await;
            mirror.mirror(&source.address, "t", &[]).await;
            mirror.copied_up_to("t", 3).await;
            mirror.stop_and_forget().await;
            let eager = ["segment.ms", "min.cleanable.dirty.ratio", "delete.retention.ms"];
            let eager = eager.into_iter().zip(["1", "0", "0"]);
            let eager = eager.map(|(key, value)| (key.to_owned(), Some(value.to_owned())));
            let changes =
                [(ferry_client::ConfigResource::Topic("t".into()), eager.collect())].into();
            mirror.cluster.alter_configs(&changes).await.all().unwrap();
            let put = async |key: &str, value: Option<&str>| {
                let mut batch = BatchBuilder::new(Now::read().wall);
                let batch = batch.push(Some(key.as_bytes()), value.map(str::as_bytes)).finish();
                mirror.produce("t", 0, batch.into()).await.base_offset + 1
            };
            put("b", later).await;
            let end = eventually("the old value is cleaned away", async || {
                let end = put("z", None).await;
                let (_, bytes) = mirror.log("t", 0, end).await;
                (!values(&bytes).contains(&"old".to_owned())).then_some(end)
            })
            .await;

            let returned = if is_returned { keyed(3, "b", later) } else { keyed(3, "z", None) };
            source.change(|script| script.t.as_mut().unwrap().push(returned));
            mirror.restart_at(&source.address, 3, end).await;
            let restarted = mirror.copied_up_to("t", 4).await;
            assert_eq!(
                (restarted.may_miss_tombstones, restarted.truncated_ranges),
                (false, vec![])
            );
            assert_eq!(live_values(&mirror, 4).await, expected);
        },
    ))
    .await;
}
