use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::offset_delete_request::*;
use kafka_protocol::messages::offset_fetch_request::*;

use super::*;

#[tokio::test]
async fn commit_at_every_version() {
    let node = start(&[]).await;
    for version in node.versions::<OffsetCommitRequest>().await {
        let response = node.send(&commit_request("g", &[9, 0], version.into()), version).await;
        let outcomes = response.topics[0].partitions.iter();
        let outcomes: Vec<_> =
            outcomes.map(|it| (it.partition_index, error_of(it.error_code))).collect();
        assert_eq!(outcomes, [(9, Some(UnknownTopicOrPartition)), (0, None)]);
        let stored = &node.send(&fetch_request("g"), 5).await.topics[0].partitions[0];
        let expected = (version.into(), if version >= 6 { 4 } else { -1 });
        assert_eq!((stored.committed_offset, stored.committed_leader_epoch), expected);
    }
}

#[tokio::test]
async fn fetch_at_every_version_after_a_restart() {
    let node = start(&[]).await;
    commit(&node, "g", 7).await;
    let node = node.restart().await;
    loaded(&node).await;
    for version in node.versions::<OffsetFetchRequest>().await {
        let fetch = async |all: bool| -> Vec<_> {
            if version < 8 {
                let mut request = fetch_request("g");
                request.topics.take_if(|_| all);
                let partitions = node.send(&request, version).await.topics.remove(0).partitions;
                return partitions
                    .into_iter()
                    .map(|it| (it.committed_offset, it.metadata))
                    .collect();
            }
            let topic = OffsetFetchRequestTopics::default().with_name(topic_name(TOPIC));
            let topics = (!all).then(|| vec![topic.with_partition_indexes(vec![0, 1])]);
            let groups = ["other", "g"].map(|group| {
                OffsetFetchRequestGroup::default()
                    .with_group_id(id(group))
                    .with_topics(topics.clone())
            });
            let request = OffsetFetchRequest::default().with_groups(groups.into());
            let mut group = node.send(&request, version).await.groups.remove(1);
            let partitions = group.topics.remove(0).partitions;
            partitions.into_iter().map(|it| (it.committed_offset, it.metadata)).collect()
        };
        let (stored, none) = ((7, Some(text("note"))), (-1, Some(text(""))));
        assert_eq!(fetch(false).await, [stored.clone(), none], "v{version}");
        if version >= 2 {
            assert_eq!(fetch(true).await, [stored], "v{version}");
        }
    }
}

#[tokio::test]
async fn delete_at_every_version() {
    let node = start(&[]).await;
    start_classic(&node, "busy").await;
    for version in node.versions::<OffsetDeleteRequest>().await {
        commit(&node, "idle", 7).await;
        let delete = async |group| {
            let topic = OffsetDeleteRequestTopic::default()
                .with_name(topic_name(TOPIC))
                .with_partitions(vec![OffsetDeleteRequestPartition::default()]);
            let request = OffsetDeleteRequest::default().with_group_id(id(group));
            let response = node.send(&request.with_topics(vec![topic]), version).await;
            error_of(response.error_code)
                .or_else(|| error_of(response.topics[0].partitions[0].error_code))
        };
        assert_eq!(delete("missing").await, Some(GroupIdNotFound));
        assert_eq!(delete("busy").await, Some(GroupSubscribedToTopic));
        assert_eq!(delete("idle").await, None);
        assert_eq!(committed(&node, "idle").await, Ok(-1));
    }
}

#[tokio::test]
async fn a_deleted_topic_takes_its_offsets_along() {
    let node = start(&[]).await;
    commit(&node, "g", 7).await;
    let request = DeleteTopicsRequest::default().with_topic_names(vec![topic_name(TOPIC)]);
    assert_eq!(node.send(&request.with_timeout_ms(60_000), 4).await.responses[0].error_code, 0);
    eventually("the offset is gone", async || {
        (committed(&node, "g").await == Ok(-1)).then_some(())
    })
    .await;
    let node = node.restart().await;
    loaded(&node).await;
    assert_eq!(committed(&node, "g").await, Ok(-1));
}

#[tokio::test]
async fn a_commit_that_the_log_refuses_is_forgotten_and_the_rest_is_kept() {
    let limits =
        [("offsets.topic.segment.bytes", "1048576"), ("offset.metadata.max.bytes", "30000")];
    let node = start(&limits).await;
    commit(&node, "g", 7).await;
    let mut huge = commit_request("g", &[0; 40], 8);
    for partition in &mut huge.topics[0].partitions {
        partition.committed_metadata = Some(text("m".repeat(30_000)));
    }
    let refused = node.send(&huge, 9).await;
    assert_eq!(error_of(refused.topics[0].partitions[0].error_code), Some(UnknownServerError));
    let after = eventually("the shard is back", async || committed(&node, "g").await.ok());
    assert_eq!(after.await, 7);
    commit(&node, "g", 9).await;
}

#[tokio::test]
async fn a_log_of_several_segments_is_loaded_to_its_end() {
    let node = start(&[("offsets.topic.segment.bytes", "1048576")]).await;
    for offset in 0..8 {
        let mut large = commit_request("g", &[0; 100], offset);
        for partition in &mut large.topics[0].partitions {
            partition.committed_metadata = Some(text("m".repeat(4000)));
        }
        assert_eq!(node.send(&large, 9).await.topics[0].partitions[0].error_code, 0);
    }
    let node = node.restart().await;
    loaded(&node).await;
    assert_eq!(committed(&node, "g").await, Ok(7));
}
