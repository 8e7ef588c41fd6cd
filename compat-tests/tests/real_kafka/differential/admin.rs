//! Topics and configs.

use anyhow::Result;
use ferry_wire::{text, topic_name};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableReplicaAssignment;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_topic_partitions_request::TopicRequest;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::probe::{Probe, creatable};

pub async fn topics(probe: &mut Probe) -> Result<()> {
    probe.topic("a.b", &[]).await?;
    let assigned = |partition, brokers| {
        let assignment = CreatableReplicaAssignment::default()
            .with_partition_index(partition)
            .with_broker_ids(brokers);
        creatable("t", -1, &[]).with_replication_factor(-1).with_assignments(vec![assignment])
    };
    for (label, topic) in [
        ("an existing name", creatable("a.b", 1, &[])),
        ("a colliding name", creatable("a_b", 1, &[])),
        ("an illegal name", creatable("a b", 1, &[])),
        ("a long name", creatable(&"x".repeat(250), 1, &[])),
        ("the metadata log's name", creatable("__cluster_metadata", 1, &[])),
        ("no partition", creatable("t", 0, &[])),
        ("too many partitions", creatable("t", 20_000, &[])),
        ("no replica", creatable("t", 1, &[]).with_replication_factor(0)),
        ("too many replicas", creatable("t", 1, &[]).with_replication_factor(2)),
        ("an unknown config", creatable("t", 1, &[("colour", "red")])),
        ("a bad config", creatable("t", 1, &[("cleanup.policy", "shred")])),
        (
            "configs in conflict",
            creatable("t", 1, &[("min.compaction.lag.ms", "9"), ("max.compaction.lag.ms", "1")]),
        ),
        ("tiered storage", creatable("t", 1, &[("remote.storage.enable", "true")])),
        ("an unknown broker", assigned(0, vec![BrokerId(9)])),
        ("a broker twice", assigned(0, vec![probe.broker; 2])),
        ("a partition left out", assigned(1, vec![probe.broker])),
        ("an assignment and a count", assigned(0, vec![probe.broker]).with_num_partitions(1)),
        ("an assignment", assigned(0, vec![probe.broker])),
    ] {
        probe
            .ask(
                &format!("create with {label}"),
                &CreateTopicsRequest::default().with_topics(vec![topic]),
                4,
            )
            .await?;
    }
    for (name, count) in [("missing", 2), ("t", 1), ("t", 3)] {
        let topic = CreatePartitionsTopic::default()
            .with_name(topic_name(name))
            .with_count(count)
            .with_assignments(None);
        let request =
            CreatePartitionsRequest::default().with_timeout_ms(60_000).with_topics(vec![topic]);
        probe.ask(&format!("grow {name} to {count}"), &request, 3).await?;
    }
    probe.served("t", 2).await?;

    for name in ["a.b", "missing", "a b"] {
        let topic = MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        for version in [1, 7, 13] {
            let request = MetadataRequest::default().with_topics(Some(vec![topic.clone()]));
            let request = request.with_include_topic_authorized_operations(version >= 8);
            probe.ask(&format!("metadata v{version} of {name}"), &request, version).await?;
        }
        let request = DescribeTopicPartitionsRequest::default()
            .with_topics(vec![TopicRequest::default().with_name(topic_name(name))]);
        probe.ask(&format!("describe the partitions of {name}"), &request, 0).await?;
    }
    let unknown = Uuid::from_u128(404);
    let by_id = MetadataRequestTopic::default().with_name(None).with_topic_id(unknown);
    probe
        .ask(
            "metadata of an unknown id",
            &MetadataRequest::default().with_topics(Some(vec![by_id])),
            12,
        )
        .await?;
    for endpoint in 1..=3 {
        let request = DescribeClusterRequest::default()
            .with_endpoint_type(endpoint)
            .with_include_cluster_authorized_operations(true);
        probe
            .ask(&format!("describe the cluster's endpoints of type {endpoint}"), &request, 2)
            .await?;
    }

    let named = |name| DeleteTopicState::default().with_name(Some(topic_name(name)));
    for (label, topic) in [
        ("a missing name", named("missing")),
        ("a missing id", DeleteTopicState::default().with_topic_id(unknown)),
        ("a name and an id", named("t").with_topic_id(unknown)),
        ("a topic", named("t")),
    ] {
        let request =
            DeleteTopicsRequest::default().with_timeout_ms(60_000).with_topics(vec![topic]);
        probe.ask(&format!("delete {label}"), &request, 6).await?;
    }
    Ok(())
}

fn describe(kind: i8, name: &str) -> DescribeConfigsRequest {
    let resource =
        DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    DescribeConfigsRequest::default().with_resources(vec![resource.with_configuration_keys(None)])
}

pub async fn configs(probe: &mut Probe) -> Result<()> {
    probe.topic("configured", &[]).await?;
    let me = probe.broker.0.to_string();
    for (kind, name, key, operation, value) in [
        (2, "configured", "retention.ms", 0, Some("soon")),
        (2, "configured", "retention.ms", 0, None),
        (2, "configured", "retention.ms", 2, Some("1")),
        (2, "configured", "segment.bytes", 0, Some("1000")),
        (2, "configured", "colour", 0, Some("red")),
        (2, "configured", "colour", 1, None),
        (2, "configured", "compression.gzip.level", 0, Some("0")),
        (2, "missing", "retention.ms", 0, Some("1")),
        (4, &me, "node.id", 0, Some("7")),
        (4, &me, "log.retention.ms", 0, Some("soon")),
        (4, "seven", "log.retention.ms", 0, Some("1")),
        (2, "configured", "cleanup.policy", 2, Some("compact")),
    ] {
        let config = AlterableConfig::default()
            .with_name(text(key))
            .with_config_operation(operation)
            .with_value(value.map(text));
        let resource =
            AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![resource.with_configs(vec![config])]);
        let answer = probe.connection.send_at(&request, 1).await?;
        probe.note(
            &format!("operation {operation} on {key} with {value:?}"),
            &answer.responses[0].error_code,
        );
    }
    for (kind, name) in [(2, "missing"), (2, "a b"), (4, "77")] {
        probe.ask(&format!("describe the configs of {name}"), &describe(kind, name), 4).await?;
    }

    let altered = |answer: &DescribeConfigsResponse| {
        answer.results[0].configs.iter().any(|one| one.config_source == 1)
    };
    let mut answer =
        probe.wait_until("the change shows", (&describe(2, "configured"), 4), altered).await?;
    let mut configs = answer.results.remove(0).configs;
    // No release of Kafka has mirroring.
    configs.retain(|config| !config.name.starts_with("mirror."));
    configs.sort_by(|a, b| a.name.cmp(&b.name));
    probe.note(
        "the names of the topic configs",
        &configs.iter().map(|one| &one.name).collect::<Vec<_>>(),
    );
    for config in configs {
        probe.note(
            &format!("the topic config {}", config.name),
            &(config.value, config.config_type, config.read_only),
        );
    }
    Ok(())
}
