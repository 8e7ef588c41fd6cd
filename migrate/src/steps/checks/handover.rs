//! `verify_handover`: Apache Kafka could take the destination over, one node at a time.

use std::collections::BTreeSet;

use ferry_client::{ClientError, Metadata};
use ferry_wire::TopicPartition;
use ferry_wire::handover::{CheckHandoverRequest, HandoverFinding};
use kafka_protocol::ResponseError;

use crate::clusters::Migration;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::Outcome;
use crate::judge::overrides;
use crate::words::{count, some_of};

pub async fn verify_handover(migration: &Migration<'_>) -> Result<Outcome> {
    let destination = &migration.destination;
    let mirrors = destination.client.list_mirrors().await.map_err(|it| destination.failure(it))?;
    let mut obstacles = Vec::from_iter(mirrors.iter().map(|mirror| {
        Finding::new(format!("mirror {} exists: stop it and delete it", mirror.name))
    }));
    let metadata = destination.metadata().await?;
    let mut unreplicated = BTreeSet::new();
    for (name, topic) in &metadata.topics {
        for (index, partition) in (0..).zip(&topic.partitions) {
            if partition.leader.is_none() || partition.isr.len() < partition.replicas.len() {
                let topic_partition = TopicPartition::new(name.as_str(), index);
                obstacles
                    .push(Finding::of_partition(&topic_partition, "a replica is down or behind"));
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
    let mut configs = ask_brokers(migration, &metadata).await?;
    obstacles.append(&mut configs.obstacles);
    if !obstacles.is_empty() {
        return Err(Failure::found("the destination is not ready for Apache Kafka")
            .findings(obstacles)
            .remedy(
                "Put these right, and run the playbook again. On a node, `ferry-broker handover \
                 --check` prints the lines that its config needs.",
            ));
    }
    let warnings = (!unreplicated.is_empty()).then(|| {
        let topics = some_of(unreplicated);
        format!("topics with one replica are offline while their node is handed over ({topics})")
    });
    let brokers = count(metadata.brokers.len(), "broker");
    let judged = if configs.doubts.is_empty() {
        "and a config that Apache Kafka takes; next, `ferry-broker handover` on each node"
    } else {
        "but not every config is proven; next, `ferry-broker handover --check` on each node"
    };
    let message = format!("{brokers} with no mirror and every replica in sync, {judged}");
    Ok(Outcome::new(message).warnings(configs.doubts.into_iter().chain(warnings).collect()))
}

/// What the brokers say of their own configs.
#[derive(Default)]
struct Configs {
    obstacles: Vec<Finding>,
    /// What was not checked, or depends on how Kafka is started.
    doubts: Vec<String>,
}

async fn ask_brokers(migration: &Migration<'_>, metadata: &Metadata) -> Result<Configs> {
    let destination = &migration.destination;
    let mut configs = Configs::default();
    let mut voters = BTreeSet::new();
    let mut of_cluster = BTreeSet::new();
    for (id, broker) in &metadata.brokers {
        let ask = || async {
            let connection = destination.client.connection(&broker.address).await?;
            let reply = connection.send(&CheckHandoverRequest::default()).await?;
            let refused = |it: ferry_wire::ApiError| {
                ClientError::refused_with("the cluster", it.kind, &it.message)
            };
            reply.status.result().map_err(refused).map(|()| reply)
        };
        let unchecked = |cause| format!("the config of broker {id} was not checked: {cause}");
        let reply = match destination.client.retrying(ask).await {
            Ok(reply) if reply.is_checked => reply,
            Ok(_) => {
                configs.doubts.push(unchecked("it is embedded in a program, and has no file"));
                continue;
            }
            Err(ClientError::Unsupported { .. }) => {
                configs.doubts.push(unchecked("it cannot be asked"));
                continue;
            }
            Err(error) if error.kind() == Some(ResponseError::ClusterAuthorizationFailed) => {
                configs.doubts.push(unchecked("that needs DescribeConfigs on the cluster"));
                continue;
            }
            Err(error) => return Err(destination.failure(error)),
        };
        voters.extend(reply.voters);
        for finding in reply.findings.iter().filter(|it| it.is_obstacle()) {
            if finding.is_conditional
                && (!finding.is_of_cluster || of_cluster.insert(finding.message.clone()))
            {
                configs.doubts.push(format!("broker {id}: {}", describe(finding)));
            } else if !finding.is_of_cluster {
                // The caller has found the cluster's other obstacles for itself.
                configs.obstacles.push(Finding::new(format!("broker {id}: {}", describe(finding))));
            }
        }
    }
    for id in voters.iter().filter(|id| !metadata.brokers.contains_key(id)) {
        configs
            .doubts
            .push(format!("the config of controller {id} was not checked: it serves no clients"));
    }
    Ok(configs)
}

fn describe(finding: &HandoverFinding) -> String {
    let removals = finding.remove.iter().map(|key| format!(" Remove `{key}`."));
    let additions = finding.add.iter().map(|line| format!(" Add `{line}`."));
    [finding.message.clone()].into_iter().chain(removals).chain(additions).collect()
}
