//! The manual's reference tables say what the broker does: nothing is missing, and nothing stale.

mod links;
mod tables;

use std::collections::BTreeSet;

use ferry_mirror::MirrorConfig;
use ferry_wire::text;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use kafka_protocol::messages::{ApiVersionsRequest, DescribeConfigsRequest};
use tables::{assert_same, names, quoted, rows, section};

use crate::process::Process;
use crate::support::*;

const CONFIGS: &str = include_str!("../../../docs/reference/configs.md");
const METRICS: &str = include_str!("../../../docs/reference/metrics.md");
const API_KEYS: &str = include_str!("../../../docs/reference/api-keys.md");

const TOPIC: (i8, &str) = (2, "t");
const BROKER: (i8, &str) = (4, "1");
/// How DescribeConfigs marks a value that the node was started with, and one that nobody has set.
const STATIC_SOURCE: i8 = 4;
const DEFAULT_SOURCE: i8 = 5;

async fn describe(node: &Client, (kind, name): (i8, &str)) -> Vec<DescribeConfigsResourceResult> {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configuration_keys(None);
    let request = DescribeConfigsRequest::default()
        .with_resources(vec![resource])
        .with_include_synonyms(true);
    node.send(&request, 4).await.results.remove(0).configs
}

/// A default as the manual writes it, but without backticks.
fn spelled(default: &str) -> String {
    match default {
        "" => "none".into(),
        "2147483647" | "9223372036854775807" => "unlimited".into(),
        other => other.into(),
    }
}

/// The default is among the synonyms even if the test's node sets another value.
fn name_and_default(config: &DescribeConfigsResourceResult) -> (String, String) {
    let default = config.synonyms.iter().find(|synonym| synonym.source == DEFAULT_SOURCE);
    let default = default.and_then(|synonym| synonym.value.as_deref());
    (config.name.to_string(), spelled(default.unwrap_or_default()))
}

fn listed_name_and_default(row: &[&str]) -> (String, String) {
    (row[0].replace('`', ""), row[1].replace(['`', ' '], ""))
}

fn topic_rows() -> Vec<Vec<&'static str>> {
    rows(section(CONFIGS, "Topic configs"), "Config")
}

#[tokio::test]
async fn broker_configs_are_listed_with_their_defaults_and_whether_they_are_dynamic() {
    let mut described = describe(&*TestNode::start().await, BROKER).await;
    // These stand in the table of topic configs, which the next test checks.
    let for_topics = BTreeSet::from_iter(topic_rows().iter().flat_map(|row| quoted(row[2])));
    described.retain(|config| !for_topics.contains(config.name.as_str()));
    let secure = names(CONFIGS, "Security config");
    let is_secure = |it: &mut DescribeConfigsResourceResult| secure.contains(&it.name.to_string());
    assert_eq!(described.extract_if(.., is_secure).count(), secure.len());

    let listed = rows(section(CONFIGS, "Broker configs"), "Config");
    assert_same(
        listed.iter().map(|row| (listed_name_and_default(row), row[2] == "yes")),
        described.iter().map(|config| (name_and_default(config), !config.read_only)),
    );
    assert!(ferry_security::OBEYED_KEYS.iter().all(|key| secure.iter().any(|it| it == key)));
    let idle = ferry_metadata::config::IDLE_CONFIGS.iter().map(|it| it.name.to_owned());
    assert_same(names(CONFIGS, "Idle config"), idle);
}

#[tokio::test]
async fn topic_configs_are_listed_with_their_defaults_and_their_broker_configs() {
    let (listed, plain) = (topic_rows(), TestNode::start().await);
    plain.create_topic("t", 1, &[]).await;
    let defaults = describe(&plain, TOPIC).await;
    assert_same(
        listed.iter().map(|row| listed_name_and_default(row)),
        defaults.iter().map(name_and_default),
    );

    // DescribeConfigs names a broker config as a synonym only if it is set.
    let mut settings = Vec::new();
    for row in &listed {
        let config = defaults.iter().find(|it| quoted(row[0]).eq([it.name.as_str()])).unwrap();
        settings.extend(quoted(row[2]).map(|key| (key, config.value.as_deref().unwrap())));
    }
    let settings = Vec::from_iter(settings.iter().map(|(key, value)| (key.as_str(), *value)));
    let node = TestNode::with(&settings).await;
    node.create_topic("t", 1, &[]).await;
    let synonyms = describe(&node, TOPIC).await.into_iter().map(|config| {
        let set = config.synonyms.iter().filter(|synonym| synonym.source == STATIC_SOURCE);
        (config.name.to_string(), Vec::from_iter(set.map(|synonym| synonym.name.to_string())))
    });
    let in_order = |row: &Vec<&str>| (row[0].replace('`', ""), Vec::from_iter(quoted(row[2])));
    assert_same(listed.iter().map(in_order), synonyms);
}

#[test]
fn mirror_configs_are_listed_with_their_defaults() {
    let page = section(CONFIGS, "Mirror configs");
    assert_same(
        rows(page, "Config").iter().map(|row| listed_name_and_default(row)),
        MirrorConfig::keys().filter_map(|(key, default)| Some((key.into(), spelled(default?)))),
    );
    let listed = [names(page, "Config"), names(page, "Client config")].concat();
    assert_same(listed, MirrorConfig::keys().map(|(key, _)| key.to_owned()));
}

#[tokio::test]
async fn metrics_are_listed_with_their_types() {
    let data = tempfile::tempdir().unwrap();
    let settings = ["metrics.listener=127.0.0.1:0", "log.initial.task.delay.ms=0"];
    let broker = Process::start(data.path(), "", &settings).await;
    let scrape = broker.get("/metrics").await;
    let families = scrape.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let series = families.map(|(name, kind)| match kind {
        "counter" => (format!("{name}_total"), kind),
        _ => (name.to_owned(), kind),
    });
    let listed = rows(section(METRICS, "The broker"), "Metric");
    assert_same(listed.iter().map(|row| (row[0].replace('`', ""), row[1])), series);
}

#[tokio::test]
async fn ferrys_own_api_keys_are_listed() {
    let for_brokers = rows(API_KEYS, "Key").into_iter().filter(|row| row[2] != "The controller");
    let listed = for_brokers.flat_map(|row| {
        let (first, last) = row[0].split_once(" to ").unwrap_or((row[0], row[0]));
        first.parse::<i16>().unwrap()..=last.parse().unwrap()
    });
    let served = TestNode::start().await.send(&ApiVersionsRequest::default(), 0).await.api_keys;
    assert_same(listed, served.iter().map(|api| api.api_key).filter(|key| *key >= 12790));
}
