//! `verify_configs`: each topic behaves on the destination as it did on the source.

use std::collections::{BTreeMap, BTreeSet};

use ferry_client::{ConfigEntry, ConfigSource, Configs};
use ferry_metadata::config::topic_definition;
use ferry_mirror::Patterns;

use super::{Scope, Verdict};
use crate::failure::{Finding, Result};
use crate::fence::LIMIT_CONFIG;
use crate::journal::{Fence, Outcome, Overrides};
use crate::migration::Migration;
use crate::report::words::{count, some_of};
use crate::site::{overrides, value};

/// These decide what a topic keeps and accepts, so they must agree even as brokers' defaults.
const DECISIVE: [&str; 10] = [
    "cleanup.policy",
    "compression.type",
    "delete.retention.ms",
    "max.compaction.lag.ms",
    LIMIT_CONFIG,
    "message.timestamp.type",
    "min.compaction.lag.ms",
    MIN_INSYNC_REPLICAS,
    "retention.bytes",
    "retention.ms",
];
const MIN_INSYNC_REPLICAS: &str = "min.insync.replicas";
const USUALLY_EXCLUDED: &str = "unclean.leader.election.enable";

/// Why Kafka 4 cannot take this value, if it cannot.
pub fn why_dropped(key: &str, value: &str) -> Option<&'static str> {
    match topic_definition(key) {
        Some(definition) => definition.check(value).err().map(|_| "Kafka 4 refuses this value"),
        None => Some("Kafka 4 has no such config"),
    }
}

/// Also returns each topic's overrides on the destination.
pub async fn verify(
    migration: &Migration<'_>,
    scope: &Scope,
    fence: &Fence,
) -> Result<(Verdict, BTreeMap<String, Overrides>)> {
    let (mut source, copies, metadata) = tokio::try_join!(
        migration.source.topic_configs(scope.topics()),
        migration.destination.topic_configs(scope.topics()),
        migration.destination.metadata(),
    )?;
    if !fence.limited.is_empty() {
        undo_size_limit(&mut source, fence, &migration.source.broker_configs().await?);
    }
    let excluded = migration.playbook.mirror_setting("topic.properties.exclude");
    let excluded = Patterns::parse(excluded.unwrap_or(USUALLY_EXCLUDED)).ok();

    let (mut equal, mut differences) = (0, Vec::new());
    let mut left_out = BTreeMap::<String, Vec<&str>>::new();
    for (topic, original) in &source {
        let (copy, set) = (&copies[topic], [overrides(original), overrides(&copies[topic])]);
        let replicas = metadata.topics.get(topic).and_then(|it| it.partitions.first());
        let keys = set.iter().flat_map(|it| it.keys().map(String::as_str)).chain(DECISIVE);
        for key in keys.filter(|key| is_about_the_topic(key)).collect::<BTreeSet<_>>() {
            let Some(wanted) = value(original, key) else { continue };
            let found = value(copy, key).unwrap_or("nothing");
            let is_capped = || replicas.is_some_and(|it| it.replicas.len().to_string() == found);
            let reason = match key {
                _ if is_same(wanted, found) => {
                    equal += 1;
                    continue;
                }
                MIN_INSYNC_REPLICAS if !scope.is_at_cut() => Some("only the stop applies it"),
                MIN_INSYNC_REPLICAS
                    if is_capped() && wanted.parse().ok() > found.parse::<u32>().ok() =>
                {
                    Some("the destination has fewer replicas")
                }
                _ if excluded.as_ref().is_some_and(|it| it.find(key).is_some()) => {
                    Some("the mirror's `topic.properties.exclude` leaves it out")
                }
                _ => why_dropped(key, wanted),
            };
            match reason {
                Some(reason) => {
                    let what = format!("{key}={wanted} is not on the destination: {reason}");
                    left_out.entry(what).or_default().push(topic);
                }
                None => differences.push(Finding::of_topic(
                    topic,
                    format!("{key} is {wanted} on the source, but {found} on the destination"),
                )),
            }
        }
    }
    let warnings = left_out.iter().map(|(what, topics)| format!("{what} ({})", some_of(topics)));
    let (equal, topics) = (count(equal, "config"), count(source.len(), "topic"));
    let outcome = Outcome::proof(format!("{equal} of {topics} equal")).warnings(warnings.collect());
    let copied = copies.iter().map(|(topic, configs)| (topic.clone(), overrides(configs)));
    Ok((Verdict { differences, outcome }, copied.collect()))
}

fn undo_size_limit(source: &mut BTreeMap<String, Configs>, fence: &Fence, broker: &Configs) {
    for (topic, before) in &fence.limited {
        let Some(configs) = source.get_mut(topic) else { continue };
        let limit = before.get(LIMIT_CONFIG).map(String::as_str);
        let value = limit.or(value(broker, "message.max.bytes")).map(str::to_owned);
        let entry = ConfigEntry { value, source: ConfigSource::Topic };
        configs.insert(LIMIT_CONFIG.to_owned(), entry);
    }
}

/// The others are about one cluster's brokers and mirrors.
fn is_about_the_topic(key: &str) -> bool {
    !key.starts_with("mirror.") && !key.ends_with(".throttled.replicas")
}

/// Versions spell lists and fractions in their own ways.
fn is_same(one: &str, other: &str) -> bool {
    let items =
        |list: &str| BTreeSet::from_iter(list.split(',').map(|it| it.trim().to_lowercase()));
    let fractions = one.parse::<f64>().ok().zip(other.parse::<f64>().ok());
    items(one) == items(other)
        || ((one.contains('.') || other.contains('.')) && fractions.is_some_and(|(a, b)| a == b))
}
