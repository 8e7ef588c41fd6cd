//! Asks the controller for the ISR changes that this broker's leaders want, all in one request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_cluster::{ControllerChannel, NodeIdentity};
use ferry_env::{blocking, clock};
use ferry_metadata::IsrChange;
use ferry_metadata::config::keys;
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::AlterPartitionRequest;
use kafka_protocol::messages::alter_partition_request::{BrokerState, PartitionData, TopicData};

use crate::manager::ReplicaManager;
use crate::partition::Partition;

const LONGEST_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// This pause lets the joiners of one fetch gather, and keeps a refused change from spinning.
const PAUSE_AFTER_REQUEST: Duration = Duration::from_millis(20);

pub(crate) async fn maintain(replicas: Arc<ReplicaManager>, controller: ControllerChannel) {
    let interval =
        (replicas.settings.get(keys::REPLICA_LAG_TIME_MAX_MS) / 2).min(LONGEST_CHECK_INTERVAL);
    loop {
        let _either = tokio::time::timeout(interval, replicas.joiner_waits.notified()).await;
        if replicas.metadata.image().brokers().nth(1).is_none() {
            continue;
        }
        let owner = replicas.clone();
        let changes =
            blocking(move || owner.all().into_iter().filter_map(propose).collect::<Vec<_>>()).await;
        if !changes.is_empty() {
            submit(&controller, &replicas.identity, changes).await;
            tokio::time::sleep(PAUSE_AFTER_REQUEST).await;
        }
    }
}

fn propose(partition: Arc<Partition>) -> Option<(Arc<Partition>, IsrChange)> {
    // The watermark may have been waiting for a joiner that has since gone.
    if partition.newly_committed().is_some() {
        partition.with_log(|_| ());
    }
    // With the log held, the watermark cannot pass a joiner between the test and the proposal.
    let wanted = |leader: &mut crate::replication::Leader, offsets: ferry_log::LogOffsets| {
        leader.propose(offsets.high_watermark, offsets.end, clock::instant())
    };
    partition.with_followers(|leader, _| leader.partition().replicas.get(1).copied()).ok()??;
    let change = partition.with_log(|_| partition.with_followers(wanted)).ok()??;
    let isr: Vec<_> = change.isr.iter().map(|(id, _)| id.0).collect();
    tracing::info!(partition = %partition.name(), ?isr, "asking for a new ISR");
    Some((partition, change))
}

pub(crate) async fn submit(
    controller: &ControllerChannel,
    identity: &NodeIdentity,
    changes: Vec<(Arc<Partition>, IsrChange)>,
) {
    let mut topics = HashMap::<_, Vec<_>>::new();
    for (_, change) in &changes {
        let member = |(id, epoch): &(ferry_wire::NodeId, Option<i64>)| {
            BrokerState::default()
                .with_broker_id(id.0.into())
                .with_broker_epoch(epoch.unwrap_or(-1))
        };
        let partition = PartitionData::default()
            .with_partition_index(change.index)
            .with_leader_epoch(change.leader_epoch.0)
            .with_partition_epoch(change.partition_epoch)
            .with_new_isr_with_epochs(change.isr.iter().map(member).collect());
        topics.entry(change.topic_id.0).or_default().push(partition);
    }
    let topics = topics
        .into_iter()
        .map(|(id, partitions)| TopicData::default().with_topic_id(id).with_partitions(partitions));
    let request = AlterPartitionRequest::default()
        .with_broker_id(identity.id.0.into())
        .with_broker_epoch(identity.broker_epoch())
        .with_topics(topics.collect());

    // One attempt only: a leader must know whether an earlier attempt may still take effect.
    let mut answers = HashMap::<_, Option<ResponseError>>::new();
    match controller.send(&request).await {
        Err(error) => tracing::warn!("cannot change an ISR yet: {}", error.message),
        Ok(response) => answers.extend(response.topics.iter().flat_map(|topic| {
            topic
                .partitions
                .iter()
                .map(|one| ((topic.topic_id, one.partition_index), one.error_code.err()))
        })),
    }
    for (partition, change) in changes {
        let answer = answers.get(&(change.topic_id.0, change.index)).copied();
        if answer != Some(None) {
            let _no_longer_leading =
                partition.with_followers(|leader, _| leader.failed(&change, answer.flatten()));
        }
    }
}
