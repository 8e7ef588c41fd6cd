//! Topics, configs and groups that follow the source.

use ferry_client::{CommittedOffset, ConfigResource, ConfigSource, GroupOffsets};
use ferry_wire::mirror::OffsetOutcome;
use ferry_wire::topic_name;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::CreatePartitionsRequest;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;

use super::*;

impl Client {
    pub(super) async fn overrides(&self, topic: &str) -> Vec<String> {
        let described = self.cluster.describe_configs(&[ConfigResource::Topic(topic.into())]).await;
        let configs = described.all().unwrap().into_values().flatten();
        let own = configs.filter(|(_, entry)| entry.source == ConfigSource::Topic);
        own.map(|(name, entry)| format!("{name}={}", entry.value.unwrap())).collect()
    }

    async fn commit(&self, group: &str, offset: i64) {
        let committed =
            CommittedOffset { offset: Offset(offset), leader_epoch: None, metadata: "note".into() };
        let offsets = GroupOffsets::from([(TopicPartition::new("t", 0), committed)]);
        self.cluster.commit_offsets(group, &offsets).await.unwrap();
    }

    async fn committed(&self, group: &str) -> Option<(i64, String)> {
        let offsets = self.cluster.committed_offsets(&[group.into()]).await.all().unwrap();
        let first = offsets.into_values().flatten().next();
        first.map(|(_, committed)| (committed.offset.0, committed.metadata))
    }

    async fn topic_names(&self) -> Vec<String> {
        let mirrors = self.cluster.describe_mirrors(Some("m")).await.unwrap();
        mirrors[0].topics.iter().map(|topic| topic.name.clone()).collect()
    }
}

#[tokio::test]
async fn new_topics_partitions_and_configs_follow_until_the_stop() {
    let source = TestNode::with(&[("log.retention.hours", "1")]).await;
    let mirror = destination().await;
    source.create_topic("app-a", 1, &[("segment.ms", "5000"), ("min.insync.replicas", "2")]).await;
    source.create_topic("app-tmp", 1, &[]).await;
    mirror.mirror(&source.address, "app-.*", &[("topics.exclude", ".*-tmp")]).await;
    assert_eq!(mirror.overrides("app-a").await, ["retention.ms=3600000", "segment.ms=5000"]);

    let changes = [("segment.ms".into(), None), ("retention.ms".into(), Some("-1".into()))];
    let changes = [(ConfigResource::Topic("app-a".into()), changes.into())].into();
    source.cluster.alter_configs(&changes).await.all().unwrap();
    let grow = CreatePartitionsTopic::default().with_name(topic_name("app-a")).with_count(3);
    let grow = CreatePartitionsRequest::default().with_topics(vec![grow.with_assignments(None)]);
    assert_eq!(source.send(&grow, 3).await.results[0].error_code, 0);
    source.create_topic("app-b", 1, &[]).await;
    mirror.copied_up_to("app-b", 0).await;
    assert_eq!(mirror.until("app-a", |each| each.lag() == Some(0)).await.len(), 3);
    assert_eq!(mirror.overrides("app-a").await, ["retention.ms=-1"]);

    mirror.stop("app-a").await;
    assert_eq!(mirror.overrides("app-a").await, ["min.insync.replicas=1", "retention.ms=-1"]);
    mirror.cluster.delete_topics(&["app-a".into()]).await.unwrap();
    source.create_topic("app-c", 1, &[]).await;
    mirror.copied_up_to("app-c", 0).await;
    assert_eq!(mirror.topic_names().await, ["app-b", "app-c"]);
}

#[tokio::test]
async fn one_topic_in_the_way_refuses_the_whole_start() {
    let (source, mirror) = two_nodes().await;
    for topic in ["a", "b"] {
        source.create_topic(topic, 1, &[]).await;
    }
    mirror.create_topic("b", 1, &[]).await;
    mirror.cluster.create_mirror("m", &settings(&source.address, &[])).await.unwrap();
    let refusal = mirror.cluster.start_mirror("m", ".*", "").await.unwrap_err();
    assert!(refusal.to_string().contains("named 'b' exists on the destination"), "{refusal}");
    assert_eq!(mirror.topic_names().await, [""; 0]);

    let started = mirror.cluster.start_mirror("m", "a,typo", "").await.unwrap();
    assert!(started.topics[0].changed && started.warnings[0].contains("no topic 'typo'"));
    assert!(!mirror.cluster.start_mirror("m", "a", "").await.unwrap().topics[0].changed);
    let typo = mirror.cluster.stop_mirror("m", Some("a,typo")).await.unwrap_err();
    assert_eq!(typo.kind(), Some(ResponseError::UnknownTopicOrPartition));
    assert_eq!(mirror.copied_up_to("a", 0).await.state, MirrorState::Mirroring);
}

#[tokio::test]
async fn a_mirror_of_this_cluster_or_of_the_wrong_one_is_refused() {
    let (source, mirror) = two_nodes().await;
    for wrong in
        [settings(&mirror.address, &[]), settings(&source.address, &[("source.cluster.id", "x")])]
    {
        let refusal = mirror.cluster.create_mirror("m", &wrong).await.unwrap_err();
        assert_eq!(refusal.kind(), Some(ResponseError::InconsistentClusterId), "{refusal}");
    }
    assert_eq!(mirror.cluster.list_mirrors().await.unwrap(), []);
}

#[tokio::test]
async fn groups_are_clamped_and_filtered_and_local_commits_are_kept() {
    let source = TestNode::with(&[("offsets.topic.num.partitions", "2")]).await;
    // At the default interval, only the syncs that this test asks for can be relied on.
    let mirror = TestNode::with(&[("offsets.topic.num.partitions", "2")]).await;
    source.create_topic("t", 1, &[]).await;
    source.write("t", 0, &["a", "b", "c", "d"]).await;
    source.trim("t", 2).await;
    mirror.mirror(&source.address, "t", &[("groups.exclude", "private")]).await;
    mirror.copied_up_to("t", 4).await;
    for (group, offset) in [("ahead", 9), ("behind", 1), ("exact", 3), ("moved", 2), ("private", 3)]
    {
        source.commit(group, offset).await;
    }
    mirror.commit("moved", 4).await;

    let mirror = mirror.restart().await;
    let synced = mirror.cluster.sync_mirror_groups("m", None).await.unwrap();
    let account = synced.iter().map(|sync| {
        (sync.group.as_str(), sync.offsets[0].outcome, sync.offsets[0].destination_offset.0)
    });
    let expected = [
        ("ahead", OffsetOutcome::ClampedToEnd, 4),
        ("behind", OffsetOutcome::ClampedToStart, 2),
        ("exact", OffsetOutcome::Synced, 3),
        ("moved", OffsetOutcome::CommittedOnDestination, 4),
    ];
    assert_eq!(account.collect::<Vec<_>>(), expected);
    assert_eq!(mirror.committed("ahead").await, Some((4, String::new())));
    assert_eq!(mirror.committed("private").await, None);

    source.commit("exact", 4).await;
    mirror.stop("t").await;
    assert_eq!(
        mirror.committed("exact").await,
        Some((4, "note".into())),
        "the stop syncs once more"
    );
    source.commit("exact", 2).await;
    assert_eq!(mirror.cluster.sync_mirror_groups("m", None).await.unwrap(), []);
}

#[tokio::test]
async fn groups_follow_unasked() {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    source.write("t", 0, &["a", "b"]).await;
    mirror.mirror(&source.address, "t", &[]).await;
    source.commit("g", 1).await;
    let followed = async || mirror.committed("g").await.filter(|(offset, _)| *offset == 1);
    eventually("the commit is mirrored", followed).await;
}
