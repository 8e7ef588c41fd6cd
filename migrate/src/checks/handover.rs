//! `verify_handover`: Apache Kafka could take the destination over, one node at a time.

use std::collections::BTreeSet;

use ferry_wire::TopicPartition;

use crate::failure::{Failure, Finding, Result};
use crate::journal::Outcome;
use crate::migration::Migration;
use crate::report::words::{count, some_of};
use crate::site::overrides;

pub async fn verify(migration: &Migration<'_>) -> Result<Outcome> {
    let destination = &migration.destination;
    let mirrors = destination.cluster.list_mirrors().await.map_err(|it| destination.failure(it))?;
    let mut obstacles = Vec::from_iter(mirrors.iter().map(|mirror| {
        Finding::new(format!("mirror {} exists: stop it and delete it", mirror.name))
    }));
    let metadata = destination.metadata().await?;
    let mut unreplicated = BTreeSet::new();
    for (name, topic) in &metadata.topics {
        for (index, partition) in (0..).zip(&topic.partitions) {
            if partition.leader.is_none() || partition.isr.len() < partition.replicas.len() {
                let place = TopicPartition::new(name.as_str(), index);
                obstacles.push(Finding::of_partition(&place, "a replica is down or behind"));
            } else if partition.replicas.len() == 1 && !topic.internal {
                unreplicated.insert(name);
            }
        }
    }
    for (topic, configs) in destination.topic_configs(metadata.topics.keys()).await? {
        for key in overrides(&configs).keys().filter(|key| key.starts_with("mirror.")) {
            let what = format!("Apache Kafka does not know its config {key}: remove it");
            obstacles.push(Finding::of_topic(&topic, what));
        }
    }
    if !obstacles.is_empty() {
        return Err(Failure::found("the destination is not ready for Apache Kafka")
            .findings(obstacles)
            .remedy("Put these right, and run the playbook again."));
    }
    let warnings = (!unreplicated.is_empty()).then(|| {
        let topics = some_of(unreplicated);
        format!("topics with one replica are offline while their node is handed over ({topics})")
    });
    let brokers = count(metadata.brokers.len(), "broker");
    let message = format!(
        "{brokers} with no mirror and every replica in sync; next, `ferry-broker handover` on each node"
    );
    Ok(Outcome::new(message).warnings(warnings.into_iter().collect()))
}
