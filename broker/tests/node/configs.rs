//! Describing and changing the configs of topics and brokers.

use ferry_wire::text;
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::*;

use crate::support::*;

const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;
const LOGGERS: i8 = 8;
const GROUP: i8 = 32;

pub async fn entry(
    node: &Client,
    (kind, name): (i8, &str),
    key: &str,
    version: i16,
) -> describe_configs_response::DescribeConfigsResourceResult {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configuration_keys(Some(vec![text(key)]));
    let request = DescribeConfigsRequest::default()
        .with_resources(vec![resource])
        .with_include_synonyms(true)
        .with_include_documentation(version >= 3);
    node.send(&request, version).await.results.remove(0).configs.remove(0)
}

/// A config's value and the code of its source.
async fn describe(node: &Client, kind: i8, name: &str, key: &str, version: i16) -> (String, i8) {
    let config = entry(node, (kind, name), key, version).await;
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
        for (types, expected) in [(vec![], vec!["t", "1", "1"]), (vec![BROKER], vec!["1"])] {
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

#[tokio::test]
async fn a_config_that_means_nothing_here_is_stored_and_says_so() {
    let node = TestNode::start().await;
    assert_eq!(
        alter(&node, (BROKER, ""), "num.io.threads", Some("0"), 1).await,
        InvalidRequest.code()
    );
    assert_eq!(alter(&node, (BROKER, ""), "num.io.threads", Some("16"), 1).await, 0);
    let stored = entry(&node, (BROKER, "1"), "num.io.threads", 4).await;
    assert_eq!(stored.value.as_deref(), Some("16"));
    assert_eq!(stored.documentation.as_deref(), Some("It has no effect in Ferry."));
}

#[tokio::test]
async fn a_group_has_its_own_heartbeat_within_the_brokers_bounds() {
    const KEY: &str = "consumer.heartbeat.interval.ms";
    let node = TestNode::with(&[("group.consumer.heartbeat.interval.ms", "5000")]).await;
    for (key, value) in [(KEY, "100"), ("share.isolation.level", "read_committed")] {
        assert_eq!(alter(&node, (GROUP, "slow"), key, Some(value), 1).await, InvalidConfig.code());
    }
    assert_eq!(alter(&node, (GROUP, "slow"), KEY, Some("9000"), 1).await, 0);
    let node = node.restart().await;
    assert_eq!(describe(&node, GROUP, "slow", KEY, 4).await, ("9000".into(), 8));
    for (group, expected) in [("slow", 9000), ("other", 5000)] {
        let find = FindCoordinatorRequest::default().with_key(text(group));
        let join = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(GroupId(text(group)))
            .with_member_id(text("m"))
            .with_rebalance_timeout_ms(1000)
            .with_subscribed_topic_names(Some(vec![ferry_wire::topic_name("t")]))
            .with_topic_partitions(Some(Vec::new()));
        let joined = eventually("the member joins", async || {
            node.send(&find, 3).await;
            Some(node.send(&join, 1).await).filter(|it| it.error_code == 0)
        });
        assert_eq!(joined.await.heartbeat_interval_ms, expected);
    }
}

#[tokio::test]
async fn a_logger_follows_the_one_above_it_until_it_is_set() {
    const MIRROR: &str = "ferry.mirror";
    let data = tempfile::tempdir().unwrap();
    let node = crate::process::Process::start(data.path(), "", &[]).await;
    let level = async || entry(&node.client, (LOGGERS, "1"), MIRROR, 4).await.value.unwrap();
    for (logger, value, error, expected) in [
        ("root", Some("WARN"), None, "WARN"),
        (MIRROR, Some("DEBUG"), None, "DEBUG"),
        (MIRROR, Some("LOUD"), Some(InvalidConfig), "DEBUG"),
        ("kafka.log", Some("INFO"), Some(InvalidConfig), "DEBUG"),
        ("root", None, Some(InvalidRequest), "DEBUG"),
        (MIRROR, None, None, "WARN"),
    ] {
        let code = alter(&node.client, (LOGGERS, "1"), logger, value, 1).await;
        assert_eq!((code, &*level().await), (error.map_or(0, |it| it.code()), expected));
    }
}
