//! Describing and changing the configs of topics and brokers.

use ferry_wire::text;
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::*;

use crate::support::*;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

/// A config's value and the code of its source.
async fn describe(node: &Client, kind: i8, name: &str, key: &str, version: i16) -> (String, i8) {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configuration_keys(Some(vec![text(key)]));
    let request = DescribeConfigsRequest::default()
        .with_resources(vec![resource])
        .with_include_synonyms(true);
    let config = node.send(&request, version).await.results.remove(0).configs.remove(0);
    assert_eq!(config.synonyms[0].source, config.config_source);
    (config.value.unwrap().to_string(), config.config_source)
}

/// Sets a config, or with no value deletes it. Returns the error code.
pub async fn alter(
    node: &Client,
    (kind, name): (i8, &str),
    key: &str,
    value: Option<&str>,
    version: i16,
) -> i16 {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let config = AlterableConfig::default()
        .with_name(text(key))
        .with_config_operation(value.is_none().into())
        .with_value(value.map(text));
    let resource =
        AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    let request = IncrementalAlterConfigsRequest::default()
        .with_resources(vec![resource.with_configs(vec![config])]);
    node.send(&request, version).await.responses[0].error_code
}

#[tokio::test]
async fn the_nearest_layer_wins_and_survives_a_restart() {
    let node = TestNode::with(&[("log.retention.hours", "1")]).await;
    node.create_topic("t", 1, &[]).await;
    for version in node.versions::<DescribeConfigsRequest>().await {
        assert_eq!(
            describe(&node, TOPIC, "t", "retention.ms", version).await,
            ("3600000".into(), 4)
        );
        assert_eq!(describe(&node, BROKER, "1", "num.partitions", version).await, ("1".into(), 5));
    }
    let layers = [
        ((BROKER, ""), "log.retention.ms", 3),
        ((BROKER, "1"), "log.retention.ms", 2),
        ((TOPIC, "t"), "retention.ms", 1),
    ];
    for (resource, key, source) in layers {
        let value = format!("{source}000000");
        assert_eq!(alter(&node, resource, key, Some(&value), 1).await, 0);
        assert_eq!(describe(&node, TOPIC, "t", "retention.ms", 4).await, (value, source));
    }
    let node = node.restart().await;
    assert_eq!(alter(&node, (TOPIC, "t"), "retention.ms", None, 1).await, 0);
    assert_eq!(describe(&node, TOPIC, "t", "retention.ms", 4).await, ("2000000".into(), 2));
}

#[tokio::test]
async fn a_change_takes_effect_before_its_answer() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    for (resource, key) in
        [((TOPIC, "t"), "max.message.bytes"), ((BROKER, ""), "message.max.bytes")]
    {
        assert_eq!(alter(&node, resource, key, Some("10"), 1).await, 0);
        assert_eq!(node.produce("t", 0, batch(&["a"])).await.error_code, MessageTooLarge.code());
        assert_eq!(alter(&node, resource, key, None, 1).await, 0);
        assert_eq!(node.produce("t", 0, batch(&["a"])).await.error_code, 0);
    }
}

#[tokio::test]
async fn bad_changes_are_refused_at_every_version() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    for version in node.versions::<IncrementalAlterConfigsRequest>().await {
        for (resource, key, value, expected) in [
            ((TOPIC, "t"), "retention.ms", "soon", InvalidConfig),
            ((TOPIC, "t"), "segment.bytes", "1000", InvalidConfig),
            ((TOPIC, "t"), "preallocate", "true", InvalidConfig),
            ((TOPIC, "missing"), "retention.ms", "1", UnknownTopicOrPartition),
            ((BROKER, "1"), "node.id", "2", InvalidRequest),
            ((BROKER, "2"), "log.retention.ms", "1", InvalidRequest),
        ] {
            assert_eq!(
                alter(&node, resource, key, Some(value), version).await,
                expected.code(),
                "{key}"
            );
        }
    }
}

#[tokio::test]
async fn the_older_call_replaces_every_override() {
    use alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let node = TestNode::start().await;
    for version in node.versions::<AlterConfigsRequest>().await {
        let name = format!("t{version}");
        node.create_topic(&name, 1, &[("cleanup.policy", "compact")]).await;
        let config =
            AlterableConfig::default().with_name(text("retention.ms")).with_value(Some(text("5")));
        let resource = AlterConfigsResource::default()
            .with_resource_type(TOPIC)
            .with_resource_name(text(&name));
        let request = AlterConfigsRequest::default()
            .with_resources(vec![resource.with_configs(vec![config])]);
        assert_eq!(node.send(&request, version).await.responses[0].error_code, 0);
        assert_eq!(describe(&node, TOPIC, &name, "retention.ms", 4).await, ("5".into(), 1));
        assert_eq!(describe(&node, TOPIC, &name, "cleanup.policy", 4).await, ("delete".into(), 5));
    }
}

#[tokio::test]
async fn config_resources_are_listed_by_type() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    for version in node.versions::<ListConfigResourcesRequest>().await {
        for (types, expected) in [(vec![], vec!["t", "1"]), (vec![BROKER], vec!["1"])] {
            let response = node
                .send(&ListConfigResourcesRequest::default().with_resource_types(types), version)
                .await;
            assert_eq!(
                response
                    .config_resources
                    .iter()
                    .map(|one| one.resource_name.as_str())
                    .collect::<Vec<_>>(),
                expected
            );
        }
    }
}
