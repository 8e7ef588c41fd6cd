//! What the selected topics hold, and what stands in their way on the destination.

use std::collections::{BTreeMap, BTreeSet};

use ferry_client::{ClientError, Isolation};
use ferry_metadata::config::topic_definition;
use ferry_mirror::{carried_overrides, has_old_format};
use ferry_wire::TopicPartition;
use ferry_wire::batch::batches;
use futures::{StreamExt, stream};

use super::Severity::{Blocker, Note, Warning};
use super::{Examination, Facts, access};
use crate::failure::Result;
use crate::journal::Bounds;
use crate::playbook::Action;
use crate::report::words::some_of;
use crate::site::{is_denied, overrides, partitions_of};
use crate::survey;
use crate::zookeeper::ZooKeeper;

const SAMPLES_AT_ONCE: usize = 16;

pub(super) async fn examine(facts: &Facts<'_>, found: &mut Examination) -> Result<()> {
    clashes(facts, found);
    dropped_configs(facts, found);
    records(facts, found).await?;
    zookeeper_groups(facts, found).await;
    Ok(())
}

fn clashes(facts: &Facts<'_>, found: &mut Examination) {
    let (mut same, mut other) = (Vec::new(), Vec::new());
    for topic in facts.topics.keys().filter(|topic| !facts.begun.contains(*topic)) {
        let Some(there) = facts.destination.topics.get(topic) else { continue };
        let is_copy =
            there.id.is_some() && there.id == facts.source.topics.get(topic).and_then(|it| it.id);
        if is_copy { same.push(topic) } else { other.push(topic) }
    }
    let restarts = |action: &Action| matches!(action, Action::DiscoverTopics { restart: true, .. });
    if facts.migration.playbook.actions().any(restarts) {
        same.append(&mut other);
    }
    if !other.is_empty() {
        let what = format!("the destination has other topics named {}", some_of(other));
        found.add(Blocker, "name_clash", what, "Delete them there, or exclude them.");
    }
    if !same.is_empty() {
        let what = format!("the destination has an earlier copy of {}", some_of(same));
        let remedy = "A failback cuts from it what the source never got. To take up a stopped \
                      mirror, write `discover_topics: { restart: true }`.";
        found.add(Warning, "name_clash", what, remedy);
    }
}

fn dropped_configs(facts: &Facts<'_>, found: &mut Examination) {
    let mut dropped = BTreeMap::<_, Vec<_>>::new();
    for (topic, configs) in &facts.configs {
        for (key, value) in overrides(configs) {
            let carried = carried_overrides(&[(key.clone(), value.clone())].into());
            let what = match (carried.get(&key), topic_definition(&key)) {
                (Some(other), _) if *other != value => format!("{key}={value} will become {other}"),
                (None, None) if carried.is_empty() => {
                    format!("{key}={value} will be dropped: Kafka 4 has no such config")
                }
                (None, Some(it)) if it.check(&value).is_err() => {
                    format!("{key}={value} will be dropped: Kafka 4 refuses this value")
                }
                _ => continue,
            };
            dropped.entry(what).or_default().push(topic);
        }
    }
    for (what, topics) in dropped {
        let what = format!("{what} ({})", some_of(topics));
        found.add(Warning, "dropped_config", what, "Check that this will do.");
    }
}

#[derive(Default)]
struct Sample {
    has_old_format: bool,
    has_transactions: bool,
}

async fn records(facts: &Facts<'_>, found: &mut Examination) -> Result<()> {
    let source = &facts.migration.source;
    let is_led = |place: &_| facts.source.partition(place).is_some_and(|it| it.leader.is_some());
    let (led, leaderless): (Vec<_>, Vec<_>) = partitions_of(&facts.topics).partition(is_led);
    if !leaderless.is_empty() {
        let what = format!("the source has no leader for {}", some_of(leaderless));
        found.add(Blocker, "no_leader", what, "Start their brokers.");
    }
    let bounds = source.bounds(&led).await?;
    let open: Vec<_> = bounds.iter().filter(|(_, it)| it.stable < it.end).map(|it| it.0).collect();

    // Each topic's longest partition stands for it.
    let mut longest = BTreeMap::<&str, (&TopicPartition, &Bounds)>::new();
    for (place, it) in bounds.iter() {
        let best = longest.entry(&place.topic).or_insert((place, it));
        if it.end - it.start > best.1.end - best.1.start {
            *best = (place, it);
        }
    }
    let samples =
        longest.values().map(async |(at, it)| (at.topic.to_string(), sample(facts, at, it).await));
    let samples: Vec<_> = stream::iter(samples).buffered(SAMPLES_AT_ONCE).collect().await;
    let (mut denied, mut old, mut transactional) = (Vec::new(), Vec::new(), BTreeSet::new());
    transactional.extend(open.iter().map(|place| &*place.topic));
    for (topic, sample) in &samples {
        match sample {
            Ok(sample) => {
                old.extend(sample.has_old_format.then_some(topic));
                transactional.extend(sample.has_transactions.then_some(topic.as_str()));
            }
            Err(error) if is_denied(error) => denied.push(topic),
            Err(error) if error.kind() == Some(kafka_protocol::ResponseError::OffsetOutOfRange) => {
            }
            Err(error) => return Err(source.failure(error.clone())),
        }
    }
    access::report_denied(found, "Read", "topics", &denied);
    if !old.is_empty() {
        let what = format!("records from before Kafka 0.11 will be converted ({})", some_of(old));
        let remedy = "Offsets and content stay. Upgrade any client that still needs that format.";
        found.add(Warning, "old_format", what, remedy);
    }
    if !transactional.is_empty() {
        let named =
            survey::transactions(source, &Vec::from_iter(open.iter().copied().cloned())).await;
        for (place, transactions) in &named {
            // Retention has taken its first record, so nobody will end it.
            for it in transactions.iter().filter(|it| it.first_offset < bounds[place].start) {
                let id = it.producer_id;
                let what = format!("producer {id} has a hanging transaction in {place}");
                let remedy = format!(
                    "Abort it with kafka-transactions, or give `stop_mirror` `abort_transactions: [{id}]`."
                );
                found.add(Warning, "transactions", what, remedy);
            }
        }
        let now = match open.is_empty() {
            true => String::new(),
            false => format!("; open now in {}", some_of(open)),
        };
        let what = format!("transactions are in use ({}){now}", some_of(transactional));
        let remedy = "Stop those producers cleanly: a promotion waits for every open transaction.";
        found.add(Note, "transactions", what, remedy);
    }
    Ok(())
}

/// Reads the first batch and the last.
async fn sample(
    facts: &Facts<'_>,
    place: &TopicPartition,
    bounds: &Bounds,
) -> std::result::Result<Sample, ClientError> {
    let mut sample = Sample::default();
    for offset in [bounds.start, bounds.start.max(bounds.end + -1)] {
        let cluster = &facts.migration.source.cluster;
        let records = cluster.fetch(place, offset, 1, Isolation::ReadUncommitted).await?.records;
        sample.has_old_format |= has_old_format(&records);
        sample.has_transactions |= batches(&records).flatten().any(|it| it.is_transactional());
    }
    Ok(sample)
}

async fn zookeeper_groups(facts: &Facts<'_>, found: &mut Examination) {
    let groups = match ZooKeeper::of(facts.migration).await {
        Ok(Some(mut zookeeper)) => zookeeper.groups().await,
        Ok(None) => return,
        Err(failure) => Err(failure),
    };
    let mut groups = match groups {
        Ok(groups) => groups,
        Err(failure) => return found.add_failure("zookeeper", failure),
    };
    groups.retain(|_, topics| topics.iter().any(|topic| facts.topics.contains_key(topic)));
    if !groups.is_empty() {
        let what =
            format!("offsets in ZooKeeper are not migrated: groups {}", some_of(groups.keys()));
        let remedy = "Move them to a client of Kafka 2.1 or later that commits to Kafka, unless they are dead.";
        found.add(Warning, "zookeeper_groups", what, remedy);
    }
}
