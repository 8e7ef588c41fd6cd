//! A fence for clusters with no authorizer: a size limit that only transaction markers fit under.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use ferry_client::{ClientError, ConfigChanges, ConfigResource};
use ferry_wire::batch::BatchBuilder;
use ferry_wire::{Timestamp, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};

use super::until_none;
use crate::clusters::cluster::Cluster;
use crate::clusters::writer::{LAST_PRODUCE_BY_NAME, with_wrong_checksum};
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::Fence;
use crate::judge::fence::{LIMIT, LIMIT_CONFIG};
use crate::judge::{Topics, overrides, value};
use crate::playbook::Side;

pub(super) async fn plan(cluster: &Cluster, topics: &Topics, fence: &mut Fence) -> Result<()> {
    let behind = out_of_sync(cluster, topics.keys()).await?;
    if !behind.is_empty() {
        return Err(Failure::found("a size limit could stop followers that are behind for good")
            .findings(behind)
            .remedy("Wait until every replica is in sync."));
    }
    let new: Vec<_> = topics.keys().filter(|topic| !fence.limited.contains_key(*topic)).collect();
    for (topic, configs) in cluster.topic_configs(new).await? {
        let before = overrides(&configs);
        if before.get(LIMIT_CONFIG).is_some_and(|limit| limit == LIMIT) {
            return Err(Failure::found(format!("topic {topic} has a fence of some other run"))
                .remedy(format!("Roll that run back, or restore its {LIMIT_CONFIG} by hand.")));
        }
        fence.limited.insert(topic, before);
    }
    Ok(())
}

pub(super) async fn raise(cluster: &Cluster, fence: &Fence, timeout: Duration) -> Result<()> {
    // Before Kafka 2.3 a change replaces every override, so all are sent.
    let limited = fence.limited.iter().map(|(topic, before)| {
        let all = before.iter().map(|(key, value)| (key.clone(), Some(value.clone())));
        (topic, all.chain([(LIMIT_CONFIG.to_owned(), Some(LIMIT.to_owned()))]).collect())
    });
    apply(cluster, limited.collect(), true, timeout).await
}

/// A limit that an operator or the mirror has set since the fence was raised stays.
pub(super) async fn lift(cluster: &Cluster, fence: &Fence, timeout: Duration) -> Result<()> {
    if fence.limited.is_empty() {
        return Ok(());
    }
    let existing = cluster.topics().await?;
    let left = fence.limited.keys().filter(|topic| existing.contains_key(*topic));
    let current = cluster.topic_configs(left).await?;
    let restored = fence.limited.iter().filter_map(|(topic, before)| {
        let before = before.get(LIMIT_CONFIG).cloned();
        let now = overrides(current.get(topic)?).remove(LIMIT_CONFIG);
        // A broker may still show the earlier limit just after the fence was raised.
        let is_ours = now.as_deref() == Some(LIMIT) || now == before;
        is_ours.then(|| (topic, [(LIMIT_CONFIG.to_owned(), before)].into()))
    });
    apply(cluster, restored.collect(), false, timeout).await
}

/// The topics that no longer have the limit.
pub(super) async fn gaps(
    cluster: &Cluster,
    fence: &Fence,
    existing: &Topics,
) -> Result<Vec<String>> {
    let limited = fence.limited.keys().filter(|topic| existing.contains_key(*topic));
    let configs = cluster.topic_configs(limited).await?.into_iter();
    Ok(configs.filter(|(_, it)| value(it, LIMIT_CONFIG) != Some(LIMIT)).map(|it| it.0).collect())
}

async fn apply(
    cluster: &Cluster,
    changes: BTreeMap<&String, ConfigChanges>,
    should_refuse: bool,
    timeout: Duration,
) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let topics: Vec<String> = changes.keys().map(|topic| (*topic).clone()).collect();
    let changes = changes.into_iter().map(|(topic, it)| (ConfigResource::Topic(topic.clone()), it));
    let altered = cluster.client.alter_configs(&changes.collect()).await;
    altered.all().map_err(|error| cluster.failure(error))?;
    until_none("for every leader to learn of the change in size limits", timeout, async || {
        disagreeing(cluster, &topics, should_refuse).await.map_err(|error| cluster.failure(error))
    })
    .await
}

/// Offers each leader a batch with a wrong checksum. A broker looks at the size first, so its
/// refusal shows which limit it applies, and nothing is ever written.
async fn disagreeing(
    cluster: &Cluster,
    topics: &[String],
    should_refuse: bool,
) -> std::result::Result<Vec<Finding>, ClientError> {
    let batch =
        BatchBuilder::new(Timestamp::from(SystemTime::now())).push(None, Some(&[0; 11])).finish();

    let probe = PartitionProduceData::default().with_records(Some(with_wrong_checksum(batch)));

    let metadata = cluster.client.metadata_for(topics).await?;
    let mut found = Vec::new();
    for (id, broker) in &metadata.brokers {
        let led = metadata.topics.iter().filter_map(|(name, topic)| {
            let index = topic.partitions.iter().position(|it| it.leader == Some(*id))?;
            let data = vec![probe.clone().with_index(index as i32)];
            Some(TopicProduceData::default().with_name(topic_name(name)).with_partition_data(data))
        });
        let request = ProduceRequest::default().with_acks(1).with_topic_data(led.collect());
        if request.topic_data.is_empty() {
            continue;
        }
        let connection = cluster.client.connection(&broker.address).await?;
        let version = connection.version_up_to::<ProduceRequest>(LAST_PRODUCE_BY_NAME)?;
        for topic in connection.send_at(&request, version).await?.responses {
            let code = topic.partition_responses.first().map_or(0, |answer| answer.error_code);
            let refuses = match ResponseError::try_from_code(code) {
                Some(ResponseError::MessageTooLarge) => true,
                // This client may not write at all, so only the end offsets can tell.
                Some(ResponseError::TopicAuthorizationFailed) => should_refuse,
                _ => false,
            };
            if refuses != should_refuse {
                let what = format!("{} does not apply the new limit", broker.address);
                found.push(Finding::of_topic(&topic.name, what));
            }
        }
    }
    Ok(found)
}

/// A follower obeys the limit too, so one that was behind when it came is stuck.
pub(super) async fn await_replication(
    cluster: &Cluster,
    fence: &Fence,
    timeout: Duration,
) -> Result<()> {
    if fence.limited.is_empty() {
        return Ok(());
    }
    let look = async || out_of_sync(cluster, fence.limited.keys()).await;
    let waited = until_none("for followers to catch up under the size limit", timeout, look).await;
    waited
        .map_err(|failure| failure.remedy("Lift the fence, then restart those followers' brokers."))
}

async fn out_of_sync(
    cluster: &Cluster,
    topics: impl Iterator<Item = &String>,
) -> Result<Vec<Finding>> {
    // Ferry's followers take whatever their leader has.
    if cluster.side == Side::Destination {
        return Ok(Vec::new());
    }
    let metadata = cluster.metadata().await?;
    let topics = BTreeSet::from_iter(topics);
    let partitions = topics.iter().flat_map(|topic| metadata.partitions_of(topic));
    let short = partitions.filter_map(|topic_partition| {
        let partition = metadata.partition(&topic_partition)?;
        let in_sync = partition.isr.len();
        let all = partition.replicas.len();
        let what = format!("only {in_sync} of {all} replicas are in sync");
        (in_sync < all).then(|| Finding::of_partition(&topic_partition, what))
    });
    Ok(short.collect())
}
