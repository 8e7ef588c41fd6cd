//! The calls that describe the cluster, and that create, grow and delete topics.

use ferry_wire::{text, topic_name};
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;

use crate::support::*;

fn metadata_of(names: &[&str]) -> MetadataRequest {
    let topics =
        names.iter().map(|name| MetadataRequestTopic::default().with_name(Some(topic_name(name))));
    MetadataRequest::default().with_topics(Some(topics.collect()))
}

/// `None` for a topic that does not exist.
async fn partition_count(node: &Client, name: &str) -> Option<usize> {
    let response = node.send(&metadata_of(&[name]).with_allow_auto_topic_creation(false), 12).await;
    (response.topics[0].error_code == 0).then(|| response.topics[0].partitions.len())
}

fn creatable(name: &str, partitions: i32) -> CreatableTopic {
    CreatableTopic::default()
        .with_name(topic_name(name))
        .with_num_partitions(partitions)
        .with_replication_factor(-1)
}

#[tokio::test]
async fn the_cluster_describes_itself_at_every_version() {
    let node = TestNode::with(&[("cluster.id", "harbour"), ("node.id", "4")]).await;
    for version in node.versions::<ApiVersionsRequest>().await {
        let response = node.send(&ApiVersionsRequest::default(), version).await;
        assert_eq!((response.api_keys[0].api_key, response.api_keys[0].min_version), (0, 0));
        let level =
            response.finalized_features.iter().find(|feature| &feature.name == "metadata.version");
        assert_eq!(level.map(|feature| feature.max_version_level), (version >= 3).then_some(27));
    }
    for version in node.versions::<DescribeClusterRequest>().await {
        let response = node.send(&DescribeClusterRequest::default(), version).await;
        let broker = &response.brokers[0];
        assert_eq!((response.cluster_id.as_str(), broker.broker_id.0), ("harbour", 4));
        assert_eq!(format!("{}:{}", broker.host, broker.port), node.address);
    }
}

#[tokio::test]
async fn metadata_creates_topics_on_demand_at_every_version() {
    let node = TestNode::with(&[("num.partitions", "2")]).await;
    for version in node.versions::<MetadataRequest>().await {
        let name = format!("t{version}");
        let response = node.send(&metadata_of(&[&name, "a/b"]), version).await;
        let topics: Vec<_> = response
            .topics
            .iter()
            .map(|topic| (topic.error_code, topic.partitions.len()))
            .collect();
        assert_eq!(topics, [(0, 2), (InvalidTopicException.code(), 0)], "v{version}");
        let all = MetadataRequest::default().with_topics((version == 0).then(Vec::new));
        assert_eq!(node.send(&all, version).await.topics.len(), version as usize + 1);
    }
    assert_eq!(partition_count(&node, "not-asked-to-create").await, None);

    let closed = TestNode::with(&[("auto.create.topics.enable", "false")]).await;
    assert_eq!(
        closed.send(&metadata_of(&["t"]), 1).await.topics[0].error_code,
        UnknownTopicOrPartition.code()
    );
}

#[tokio::test]
async fn topics_are_created_at_every_version() {
    let node = TestNode::start().await;
    for version in node.versions::<CreateTopicsRequest>().await {
        let name = format!("t{version}");
        let typo = CreatableTopicConfig::default()
            .with_name(text("retention.sm"))
            .with_value(Some(text("1")));
        let topics = vec![
            creatable(&name, 3),
            creatable("none", 0),
            creatable("typo", 1).with_configs(vec![typo]),
        ];
        let request = CreateTopicsRequest::default().with_topics(topics);
        for (validate_only, first, exists) in
            [(true, 0, None), (false, 0, Some(3)), (false, TopicAlreadyExists.code(), Some(3))]
        {
            let response =
                node.send(&request.clone().with_validate_only(validate_only), version).await;
            let errors: Vec<_> = response.topics.iter().map(|topic| topic.error_code).collect();
            assert_eq!(
                errors,
                [first, InvalidPartitions.code(), InvalidConfig.code()],
                "v{version}"
            );
            assert!(
                response.topics[2]
                    .error_message
                    .as_ref()
                    .unwrap()
                    .contains("Did you mean retention.ms?")
            );
            assert_eq!(partition_count(&node, &name).await, exists);
        }
    }
    let huge = CreateTopicsRequest::default().with_topics(vec![creatable("huge", i32::MAX)]);
    assert_eq!(node.send(&huge, 7).await.topics[0].error_code, PolicyViolation.code());
}

#[tokio::test]
async fn a_deleted_topic_leaves_nothing_to_its_successor() {
    let node = TestNode::start().await;
    for version in node.versions::<DeleteTopicsRequest>().await {
        node.create_topic("t", 1, &[]).await;
        assert_eq!(node.write("t", 0, &["a"]).await, 0);
        let request = match version {
            ..6 => DeleteTopicsRequest::default().with_topic_names(vec![topic_name("t")]),
            _ => DeleteTopicsRequest::default().with_topics(vec![
                DeleteTopicState::default().with_topic_id(node.topic_id("t").await),
            ]),
        };
        assert_eq!(node.send(&request, version).await.responses[0].error_code, 0);
        let gone = if version < 6 { UnknownTopicOrPartition } else { UnknownTopicId };
        assert_eq!(node.send(&request, version).await.responses[0].error_code, gone.code());
        assert!(!node.data.path().join("t-0").exists());
    }
}

#[tokio::test]
async fn topics_grow_at_every_version() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    for version in node.versions::<CreatePartitionsRequest>().await {
        let count = i32::from(version) + 2;
        let topic = CreatePartitionsTopic::default()
            .with_name(topic_name("t"))
            .with_count(count)
            .with_assignments(None);
        let request = CreatePartitionsRequest::default().with_topics(vec![topic]);
        assert_eq!(node.send(&request, version).await.results[0].error_code, 0);
        assert_eq!(
            node.send(&request, version).await.results[0].error_code,
            InvalidPartitions.code()
        );
        assert_eq!(node.write("t", count - 1, &["a"]).await, 0);
    }
}

#[tokio::test]
async fn partitions_are_described_page_by_page() {
    let node = TestNode::start().await;
    node.create_topic("a", 3, &[]).await;
    node.create_topic("b", 1, &[]).await;
    node.create_topic("c", 1, &[]).await;
    assert_eq!(node.versions::<DescribeTopicPartitionsRequest>().await, 0..=0);
    let mut request = DescribeTopicPartitionsRequest::default().with_response_partition_limit(2);
    let mut pages = Vec::new();
    loop {
        let response = node.send(&request, 0).await;
        let page = response.topics.iter().flat_map(|topic| {
            topic
                .partitions
                .iter()
                .map(|one| format!("{}{}", topic.name.as_ref().unwrap().0, one.partition_index))
        });
        pages.push(page.collect::<Vec<_>>().join(" "));
        let Some(next) = response.next_cursor else { break };
        let cursor = describe_topic_partitions_request::Cursor::default();
        request.cursor = Some(
            cursor.with_topic_name(next.topic_name).with_partition_index(next.partition_index),
        );
    }
    assert_eq!(pages, ["a0 a1", "a2 b0", "c0"]);
}

#[tokio::test]
async fn partitions_are_spread_over_the_log_dirs_and_found_again() {
    let disks = tempfile::tempdir().unwrap();
    let dirs = format!("{0}/one,{0}/two", disks.path().display());
    let node = TestNode::with(&[("log.dirs", &dirs)]).await;
    node.create_topic("t", 4, &[]).await;
    let bytes = batch(&["a"]);
    for partition in 0..4 {
        node.produce("t", partition, bytes.clone()).await;
    }
    let node = node.restart().await;
    for version in node.versions::<DescribeLogDirsRequest>().await {
        let response =
            node.send(&DescribeLogDirsRequest::default().with_topics(None), version).await;
        let sizes: Vec<Vec<_>> = (response.results.iter())
            .map(|dir| {
                dir.topics[0].partitions.iter().map(|one| one.partition_size as usize).collect()
            })
            .collect();
        assert_eq!(sizes, [[bytes.len(); 2]; 2]);
        assert_eq!(response.results[0].usable_bytes > 0, version >= 4);
    }
}
