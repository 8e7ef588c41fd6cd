//! Finds Kafka Connect's clusters by the records in their config, status and offset topics.
//!
//! A worker has one `bootstrap.servers`, so those three and all its connectors' topics move
//! together.

use std::collections::{BTreeMap, BTreeSet};

use ferry_client::{ClientError, ConfigResource, GroupDescription, Isolation};
use ferry_mirror::Patterns;
use ferry_wire::TopicPartition;
use ferry_wire::batch::batches;
use futures::{StreamExt, stream};
use serde_json::Value;

use super::{Uses, streams};
use crate::clusters::cluster::Cluster;
use crate::journal::Bounds;
use crate::judge::preflight::{Application, ApplicationKind};
use crate::judge::{Topics, partitions_of, value};
use crate::words::some_of;

const TOPICS_AT_ONCE: usize = 16;
const FETCH_BYTES: i32 = 1 << 20;
const MAX_BYTES_A_TOPIC: usize = 64 << 20;
/// The keys under which connectors commonly name their topics.
const TOPIC_SETTINGS: [&str; 5] = [
    "topics",
    "topic",
    "kafka.topic",
    "errors.deadletterqueue.topic.name",
    "offsets.storage.topic",
];
const ENDINGS: [&str; 6] = ["offsets", "offset", "configs", "config", "statuses", "status"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Config,
    Status,
    Offsets,
}

/// What one record says. Nothing else of it is kept, since a connector's config holds secrets.
#[derive(Debug, PartialEq)]
struct ConnectRecord {
    role: Role,
    connector: Option<String>,
    topics: Vec<String>,
    /// A sink's `topics.regex`.
    pattern: Option<String>,
    /// A sink's group, unless it is the usual one.
    group: Option<String>,
}

/// The latest entry of each key.
type ConnectRecords = BTreeMap<Vec<u8>, ConnectRecord>;

pub(super) async fn find(
    source: &Cluster,
    topics: &Topics,
    reads: &Uses,
    groups: &BTreeMap<String, GroupDescription>,
    unseen: &mut Vec<String>,
) -> Vec<Application> {
    let (stores, unread) = stores(source, topics).await;
    if !unread.is_empty() {
        unseen.push(format!("whether Connect keeps its state in {}", some_of(unread)));
    }
    let mut applications = clusters(topics, reads, &stores);
    let workers =
        groups.iter().filter(|(_, it)| it.protocol_type == "connect" && !it.members.is_empty());
    let workers: Vec<_> = workers.map(|(group, _)| group).collect();
    // Nothing in Connect's topics names the workers' group.
    if let ([only], [group]) = (&mut applications[..], &workers[..]) {
        only.group = Some((*group).clone());
    }
    if workers.len() > applications.len() {
        unseen.push(format!("the topics of some of the Connect workers in {}", some_of(workers)));
    }
    if !applications.is_empty() {
        unseen.push(
            "topics that a source connector's config does not name, before Connect 2.5".into(),
        );
    }
    applications
}

/// The topics that hold Connect's records, and those that could not be read.
async fn stores(
    source: &Cluster,
    topics: &Topics,
) -> (BTreeMap<String, ConnectRecords>, BTreeSet<String>) {
    let candidates = topics.iter().filter(|(topic, _)| !streams::is_internal(topic));
    let resources: Vec<_> = candidates.map(|it| ConfigResource::Topic(it.0.clone())).collect();
    let mut likely = Topics::new();
    let mut unread = BTreeSet::new();
    for (resource, configs) in source.client.describe_configs(&resources).await {
        let ConfigResource::Topic(topic) = resource else { continue };
        // Connect before 2.6 also takes topics that were made without compaction.
        let is_compacted =
            |it| value(it, "cleanup.policy").is_some_and(|it| it.contains("compact"));
        if stem(&topic).is_some() || configs.as_ref().map_or(true, is_compacted) {
            likely.extend(topics.get_key_value(&topic).map(|(name, size)| (name.clone(), *size)));
        }
    }
    let mut logs = BTreeMap::<String, Vec<_>>::new();
    for (partition, bounds) in source.bounds_of_each(&Vec::from_iter(partitions_of(&likely))).await
    {
        match bounds {
            Ok(bounds) => {
                logs.entry(partition.topic.to_string()).or_default().push((partition, bounds))
            }
            Err(_) => drop(unread.insert(partition.topic.to_string())),
        }
    }
    let reading = logs.into_iter().map(async |(topic, logs)| (topic, read(source, &logs).await));
    let results: Vec<_> = stream::iter(reading).buffered(TOPICS_AT_ONCE).collect().await;
    let mut stores = BTreeMap::new();
    for (topic, result) in results {
        let (entries, is_whole) = result.unwrap_or_default();
        unread.extend((!is_whole).then(|| topic.clone()));
        stores.extend((!entries.is_empty()).then_some((topic, entries)));
    }
    (stores, unread)
}

/// Stops after one batch if that is not Connect's. Also says whether it has read all that it had
/// to.
async fn read(
    source: &Cluster,
    logs: &[(TopicPartition, Bounds)],
) -> Result<(ConnectRecords, bool), ClientError> {
    let mut entries = ConnectRecords::new();
    let mut bytes = 0;
    let mut is_connects = false;
    for (partition, bounds) in logs {
        let mut next = bounds.start;
        while next < bounds.end {
            let size = if is_connects { FETCH_BYTES } else { 1 };
            let fetched =
                source.client.fetch(partition, next, size, Isolation::ReadUncommitted).await?;
            let from = next;
            let mut has_records = false;
            for batch in batches(&fetched.records).flatten() {
                next = next.max(batch.next_offset());
                let records = batch.records(MAX_BYTES_A_TOPIC).ok().filter(|_| !batch.is_control());
                for record in records.iter().flat_map(|it| it.iter().flatten()) {
                    has_records = true;
                    let Some(key) = record.key else { continue };
                    if let Some(value) = record.value {
                        entries.extend(entry(key, value).map(|entry| (key.to_vec(), entry)));
                        is_connects |= !entries.is_empty();
                    } else {
                        is_connects |= entry(key, br#"{"properties":{},"state":""}"#).is_some();
                        entries.remove(key);
                    }
                }
            }
            bytes += fetched.records.len();
            if (has_records && !is_connects) || bytes > MAX_BYTES_A_TOPIC {
                return Ok((entries, !is_connects));
            }
            if next == from {
                break;
            }
        }
    }
    Ok((entries, true))
}

fn entry(key: &[u8], value: &[u8]) -> Option<ConnectRecord> {
    let key = str::from_utf8(key).ok()?;
    let plain = |role, connector: Option<&str>| {
        let connector = connector.map(str::to_owned);
        ConnectRecord { role, connector, topics: Vec::new(), pattern: None, group: None }
    };
    if let Some(rest) = key.strip_prefix("status-topic-") {
        let (topic, connector) = rest.split_once(":connector-")?;
        return Some(ConnectRecord {
            topics: vec![topic.to_owned()],
            ..plain(Role::Status, Some(connector))
        });
    }
    if let Some(key) = json(key.as_bytes()) {
        let [connector, Value::Object(_)] = &key.as_array()?[..] else { return None };
        return Some(plain(Role::Offsets, Some(connector.as_str()?)));
    }
    let value = json(value)?;
    if let Some(connector) = key.strip_prefix("connector-") {
        let settings = value["properties"].as_object()?;
        let setting = |key: &str| Some(settings.get(key)?.as_str()?.to_owned());
        let lists: Vec<_> = TOPIC_SETTINGS.into_iter().filter_map(setting).collect();
        return Some(ConnectRecord {
            topics: lists
                .iter()
                .flat_map(|it| it.split(','))
                .map(|it| it.trim().to_owned())
                .collect(),
            pattern: setting("topics.regex"),
            group: setting("consumer.override.group.id"),
            ..plain(Role::Config, Some(connector))
        });
    }
    let has = |start: &str, field: &str| key.starts_with(start) && value.get(field).is_some();
    if has("status-connector-", "state") || has("status-task-", "state") {
        return Some(plain(Role::Status, key.strip_prefix("status-connector-")));
    }
    let others = [
        ("task-", "properties"),
        ("commit-", "tasks"),
        ("target-state-", "state"),
        ("tasks-fencing-", "task-count"),
        ("restart-connector-", "only-failed"),
        ("logger-cluster-", "level"),
        ("session-key", "algorithm"),
    ];
    others.iter().any(|(start, field)| has(start, field)).then(|| plain(Role::Config, None))
}

/// An old worker's converter may wrap everything in a schema.
fn json(bytes: &[u8]) -> Option<Value> {
    let mut value: Value = serde_json::from_slice(bytes).ok()?;
    Some(value.get_mut("payload").map(Value::take).unwrap_or(value))
}

/// What the three topics of a cluster usually start with.
fn stem(topic: &str) -> Option<&str> {
    ENDINGS.iter().find_map(|ending| topic.strip_suffix(ending))
}

fn clusters(
    topics: &Topics,
    reads: &Uses,
    stores: &BTreeMap<String, ConnectRecords>,
) -> Vec<Application> {
    let connectors = |topic: &String| -> BTreeSet<&String> {
        stores[topic].values().filter_map(|entry| entry.connector.as_ref()).collect()
    };
    let is_config = |topic: &&String| stores[*topic].values().any(|it| it.role == Role::Config);
    let (configs, others): (Vec<_>, Vec<_>) = stores.keys().partition(is_config);
    let mut members: Uses =
        configs.iter().map(|it| ((*it).clone(), [(*it).clone()].into())).collect();
    let by_stem: BTreeMap<_, _> = configs.iter().filter_map(|it| Some((stem(it)?, *it))).collect();
    let known: Vec<_> = configs.iter().map(|config| (*config, connectors(config))).collect();

    // Names come first: a topic may be empty, and two clusters may have connectors of one name.
    let mut by_name = Uses::new();
    for (topic, stem) in topics.keys().filter_map(|topic| Some((topic, stem(topic)?))) {
        if let Some(config) = by_stem.get(stem) {
            members.entry((*config).clone()).or_default().insert(topic.clone());
        } else if stem.contains("connect") && !stores.contains_key(topic) {
            by_name.entry(stem.to_owned()).or_default().insert(topic.clone());
        }
    }
    for topic in others.into_iter().filter(|it| stem(it).is_none_or(|it| !by_stem.contains_key(it)))
    {
        let own = connectors(topic);
        let shared = known.iter().map(|(config, all)| (all.intersection(&own).count(), *config));
        if let Some((1.., config)) = shared.max() {
            members.entry(config.clone()).or_default().insert(topic.clone());
        }
    }
    by_name.retain(|_, topics| topics.len() > 1);
    members.extend(by_name.into_values().filter_map(|it| Some((it.first()?.clone(), it))));

    let applications = members.into_iter().map(|(name, mut own)| {
        let entries: Vec<_> =
            own.iter().filter_map(|it| stores.get(it)).flat_map(ConnectRecords::values).collect();
        for entry in entries {
            own.extend(entry.topics.iter().cloned());
            if let Some(pattern) = entry.pattern.as_ref().and_then(|it| Patterns::parse(it).ok()) {
                own.extend(topics.keys().filter(|it| pattern.find(it).is_some()).cloned());
            }
            if let Some(connector) = entry.connector.as_ref().filter(|_| entry.role == Role::Config)
            {
                let group = entry.group.clone().unwrap_or(format!("connect-{connector}"));
                own.extend(reads.get(&group).into_iter().flatten().cloned());
            }
        }
        Application::new(ApplicationKind::Connect, name, own)
    });
    applications.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_is_known_by_its_records_whatever_its_topics_are_called() {
        let records = [
            ("one", "connector-s3", r#"{"properties":{"topics":"a, b","topics.regex":"log-.*"}}"#),
            ("one", "connector-db", r#"{"schema":null,"payload":{"properties":{"topic":"c"}}}"#),
            ("two", "status-topic-d:connector-db", "{}"),
            ("three", r#"{"schema":null,"payload":["db",{"table":"t"}]}"#, "{}"),
            ("b-configs", "connector-db", r#"{"properties":{"topic":"z"}}"#),
            ("b-configs", "session-key", r#"{"algorithm":"x"}"#),
            ("chores", "task-1", r#"{"title":"sweep"}"#),
            ("pairs", r#"["stranger",{}]"#, "{}"),
        ];
        let mut stores = BTreeMap::<String, ConnectRecords>::new();
        for (topic, key, value) in records {
            if let Some(entry) = entry(key.as_bytes(), value.as_bytes()) {
                stores.entry(topic.into()).or_default().insert(key.into(), entry);
            }
        }
        let topics =
            "log-1 b-configs b-status order-status order-config connect-offsets connect-status";
        let topics = topics.split(' ').map(|name| (name.to_owned(), 1)).collect();
        let reads = [("connect-s3".to_owned(), ["e".to_owned()].into())].into();
        let applications = clusters(&topics, &reads, &stores);
        assert_eq!(
            Vec::from_iter(applications.into_iter().map(|it| Vec::from_iter(it.topics).join(" "))),
            [
                "b-configs b-status z",
                "connect-offsets connect-status",
                "a b c d e log-1 one three two"
            ]
        );
    }
}
