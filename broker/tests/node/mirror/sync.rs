//! Topics, configs and groups that follow the source.

use ferry_client::{CommittedOffset, ConfigResource, ConfigSource, GroupOffsets};
use ferry_wire::mirror::OffsetOutcome;
use ferry_wire::{text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::{CreatePartitionsRequest, DeleteGroupsRequest, OffsetDeleteRequest};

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

    async fn set_configs(&self, topic: &str, configs: &[(&str, &str)]) {
        let changes = configs.iter().map(|&(key, value)| (key.into(), Some(value.into())));
        let changes = [(ConfigResource::Topic(topic.into()), changes.collect())].into();
        self.cluster.alter_configs(&changes).await.all().unwrap();
    }

    async fn delete_group(&self, group: &str) {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![text(group).into()]);
        assert_eq!(self.send(&request, 2).await.results[0].error_code, 0);
    }

    /// The groups that are here after a sync.
    async fn synced_groups(&self) -> Vec<String> {
        self.cluster.sync_mirror_groups("m", None).await.unwrap();
        self.cluster.list_groups().await.unwrap().into_iter().collect()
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

#[tokio::test]
async fn a_sync_on_demand_carries_all_over_but_a_frozen_size_limit() {
    // At the default interval, only the syncs that this test asks for can be relied on.
    let (source, mirror) = tokio::join!(TestNode::start(), TestNode::start());
    source.create_topic("t", 1, &[("max.message.bytes", "5000")]).await;
    mirror.mirror(&source.address, "t", &[("frozen.topics", "t")]).await;
    source.set_configs("t", &[("max.message.bytes", "78"), ("retention.ms", "-1")]).await;
    mirror.set_configs("t", &[("cleanup.policy", "compact"), ("flush.ms", "9")]).await;
    let grow = CreatePartitionsTopic::default().with_name(topic_name("t")).with_count(2);
    let grow = CreatePartitionsRequest::default().with_topics(vec![grow.with_assignments(None)]);
    assert_eq!(source.send(&grow, 3).await.results[0].error_code, 0);
    for _ in 0..2 {
        mirror.cluster.sync_mirror_groups("m", None).await.unwrap();
    }
    assert_eq!(
        mirror.overrides("t").await,
        ["flush.ms=9", "max.message.bytes=5000", "retention.ms=-1"]
    );
    assert_eq!(mirror.cluster.metadata().await.unwrap().partitions_of("t").len(), 2);
}

#[tokio::test]
async fn offsets_leave_with_the_sources_but_local_commits_stay() {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 2, &[]).await;
    source.write("t", 0, &["a", "b"]).await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.until("t", |each| each.lag() == Some(0)).await;
    for group in ["deleted", "kept", "moved", "shrunk"] {
        source.commit(group, 1).await;
    }
    let second = GroupOffsets::from([(TopicPartition::new("t", 1), CommittedOffset::default())]);
    source.cluster.commit_offsets("shrunk", &second).await.unwrap();
    assert_eq!(mirror.synced_groups().await, ["deleted", "kept", "moved", "shrunk"]);
    mirror.commit("moved", 2).await;
    mirror.commit("ours", 2).await;

    source.delete_group("deleted").await;
    source.delete_group("moved").await;
    let first = OffsetDeleteRequestTopic::default().with_name(topic_name("t"));
    let first = first.with_partitions(vec![OffsetDeleteRequestPartition::default()]);
    let request = OffsetDeleteRequest::default().with_group_id(text("shrunk").into());
    assert_eq!(source.send(&request.with_topics(vec![first]), 0).await.error_code, 0);
    let mirror = mirror.restart().await;
    assert_eq!(mirror.synced_groups().await, ["kept", "moved", "ours", "shrunk"]);
    let left = mirror.cluster.committed_offsets(&["shrunk".into()]).await.all().unwrap();
    assert_eq!(left["shrunk"], second);

    // A failover needs them most when the source has lost the topic.
    source.cluster.delete_topics(&["t".into()]).await.unwrap();
    assert_eq!(mirror.synced_groups().await, ["kept", "moved", "ours", "shrunk"]);
}

#[tokio::test]
async fn a_failback_removes_offsets_from_before_it_that_the_other_side_lacks() {
    let (primary, standby) = tokio::join!(destination(), destination());
    primary.create_topic("t", 1, &[]).await;
    primary.write("t", 0, &["a"]).await;
    primary.commit("known", 1).await;
    standby.mirror(&primary.address, "t", &[]).await;
    standby.copied_up_to("t", 1).await;
    standby.stop("t").await;
    primary.commit("late", 1).await;
    primary.commit("private", 1).await;
    primary.write("t", 0, &["lost"]).await;

    let back = settings(&standby.address, &[("groups.exclude", "private")]);
    primary.cluster.create_mirror("m", &back).await.unwrap();
    assert_eq!(primary.restart_t(false).await, None);
    primary.until("t", |each| each.lag() == Some(0)).await;
    assert_eq!(primary.synced_groups().await, ["known", "private"]);
}
