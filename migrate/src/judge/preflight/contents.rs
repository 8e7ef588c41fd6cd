//! What the selected topics hold, and what stands in their way on the destination.

use std::collections::{BTreeMap, BTreeSet};

use ferry_metadata::config::topic_definition;
use ferry_mirror::carried_overrides;

use super::advice::Severity::{Blocker, Note, Warning};
use super::facts::{Contents, PreflightFacts};
use super::{Examination, access};
use crate::code::Code;
use crate::judge::facts::{overrides, partitions_of};
use crate::playbook::Action;
use crate::words::some_of;

pub(super) fn examine(facts: &PreflightFacts<'_>, found: &mut Examination) {
    clashes(facts, found);
    dropped_configs(facts, found);
    records(facts, found);
    zookeeper_groups(facts, found);
}

fn clashes(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let mut same = Vec::new();
    let mut other = Vec::new();
    for topic in facts.topics.keys().filter(|topic| !facts.begun.contains(*topic)) {
        let Some(there) = facts.destination.topics.get(topic) else { continue };
        let is_copy =
            there.id.is_some() && there.id == facts.source.topics.get(topic).and_then(|it| it.id);
        if is_copy { same.push(topic) } else { other.push(topic) }
    }
    let restarts = |action: &Action| matches!(action, Action::DiscoverTopics { restart: true, .. });
    if facts.playbook.actions().any(restarts) {
        same.append(&mut other);
    }
    if !other.is_empty() {
        let what = format!("the destination has other topics named {}", some_of(other));
        found.add(Blocker, Code::NameClash, what, "Delete them there, or exclude them.");
    }
    if !same.is_empty() {
        let what = format!("the destination has an earlier copy of {}", some_of(same));
        let remedy = "A failback cuts from it what the source never got. To take up a stopped \
                      mirror, write `discover_topics: { restart: true }`.";
        found.add(Warning, Code::NameClash, what, remedy);
    }
}

fn dropped_configs(facts: &PreflightFacts<'_>, found: &mut Examination) {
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
        found.add(Warning, Code::DroppedConfig, what, "Check that this will do.");
    }
}

fn records(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let Contents { bounds, samples, open_transactions, .. } = &facts.contents;
    let leaderless: Vec<_> =
        partitions_of(&facts.topics).filter(|it| !bounds.contains_key(it)).collect();
    if !leaderless.is_empty() {
        let what = format!("the source has no leader for {}", some_of(leaderless));
        found.add(Blocker, Code::NoLeader, what, "Start their brokers.");
    }

    let open: Vec<_> = bounds.iter().filter(|(_, it)| it.stable < it.end).map(|it| it.0).collect();

    let mut denied = Vec::new();
    let mut old = Vec::new();
    let mut transactional = BTreeSet::new();
    transactional.extend(open.iter().map(|partition| &*partition.topic));
    for (topic, sample) in samples {
        match sample {
            Some(sample) => {
                old.extend(sample.has_old_format.then_some(topic));
                transactional.extend(sample.has_transactions.then_some(topic.as_str()));
            }
            None => denied.push(topic),
        }
    }
    access::report_denied(found, "Read", "topics", &denied);
    if !old.is_empty() {
        let what = format!("records from before Kafka 0.11 will be converted ({})", some_of(old));
        let remedy = "Offsets and content stay. Upgrade any client that still needs that format.";
        found.add(Warning, Code::OldFormat, what, remedy);
    }
    if !transactional.is_empty() {
        for (partition, transactions) in open_transactions {
            // Retention has taken its first record, so nobody will end it.
            for it in transactions.iter().filter(|it| it.first_offset < bounds[partition].start) {
                let id = it.producer_id;
                let what = format!("producer {id} has a hanging transaction in {partition}");
                let remedy = format!(
                    "Abort it with kafka-transactions, or give `stop_mirror` `abort_transactions: [{id}]`."
                );
                found.add(Warning, Code::Transactions, what, remedy);
            }
        }
        let now = if open.is_empty() {
            String::new()
        } else {
            format!("; open now in {}", some_of(open))
        };
        let what = format!("transactions are in use ({}){now}", some_of(transactional));
        let remedy = "Stop those producers cleanly: a promotion waits for every open transaction.";
        found.add(Note, Code::Transactions, what, remedy);
    }
}

fn zookeeper_groups(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let mut groups = match facts.contents.zookeeper_groups.clone() {
        Ok(groups) => groups,
        Err(failure) => return found.add_failure(Code::Zookeeper, failure),
    };
    groups.retain(|_, topics| topics.iter().any(|topic| facts.topics.contains_key(topic)));
    if !groups.is_empty() {
        let what =
            format!("offsets in ZooKeeper are not migrated: groups {}", some_of(groups.keys()));
        let remedy = "Move them to a client of Kafka 2.1 or later that commits to Kafka, unless they are dead.";
        found.add(Warning, Code::ZookeeperGroups, what, remedy);
    }
}
