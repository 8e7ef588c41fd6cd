//! A fence for clusters with no authorizer: a size limit that only transaction markers fit under.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use ferry_client::{
    ClientError, Cluster, ConfigChanges, ConfigResource, ConfigSource, Configs, Metadata,
};
use ferry_env::clock;
use ferry_metadata::config::Overrides;
use ferry_wire::batch::BatchBuilder;
use ferry_wire::forwarding::TopicFence;
use ferry_wire::mirror::MirrorSetting;
use ferry_wire::{ProducerEpoch, ProducerId, TopicPartition, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};

use super::waiting::{FenceError, Laggard, until_none};

pub const LIMIT_CONFIG: &str = "max.message.bytes";
/// This is the size of a transaction marker. Below it, a commit reports success and never becomes
/// visible.
pub const LIMIT: &str = "78";
/// Later versions name a topic by its id, which old clusters lack.
pub const LAST_PRODUCE_BY_NAME: i16 = 12;
const CHECKSUM_POSITION: usize = 17;

/// What is set on a topic itself.
pub fn overrides(configs: &Configs) -> Overrides {
    let own = configs.iter().filter(|(_, entry)| entry.source == ConfigSource::Topic);
    own.filter_map(|(key, entry)| Some((key.clone(), entry.value.clone()?))).collect()
}

pub fn with_wrong_checksum(mut batch: Vec<u8>) -> Bytes {
    batch[CHECKSUM_POSITION] ^= 0xff;
    batch.into()
}

/// Says of each partition that has a replica out of sync how many are not. A follower of Apache
/// Kafka obeys the limit too, so one that is behind when it comes may be stuck for good.
pub fn out_of_sync<'a>(
    metadata: &Metadata,
    topics: impl IntoIterator<Item = &'a String>,
) -> Vec<(TopicPartition, String)> {
    let partitions = topics.into_iter().flat_map(|topic| metadata.partitions_of(topic));
    let short = partitions.filter_map(|name| {
        let partition = metadata.partition(&name)?;
        let (in_sync, all) = (partition.isr.len(), partition.replicas.len());
        (in_sync < all).then(|| (name, format!("only {in_sync} of {all} replicas are in sync")))
    });
    short.collect()
}

pub async fn plan_size_limit(
    cluster: &Cluster,
    topics: &[String],
) -> Result<Vec<TopicFence>, FenceError> {
    let plan = |(topic, before): (String, Overrides)| {
        if before.get(LIMIT_CONFIG).is_some_and(|limit| limit == LIMIT) {
            return Err(FenceError::OthersFence(topic));
        }
        let overrides = before.into_iter().map(|(key, value)| MirrorSetting { key, value });
        let overrides = overrides.collect();
        Ok(TopicFence { topic, is_limited: true, overrides, ..TopicFence::default() })
    };
    overrides_of(cluster, topics).await?.into_iter().map(plan).collect()
}

async fn overrides_of(
    cluster: &Cluster,
    topics: &[String],
) -> Result<BTreeMap<String, Overrides>, ClientError> {
    let resources = Vec::from_iter(topics.iter().cloned().map(ConfigResource::Topic));
    let described = cluster.describe_configs(&resources).await.all()?;
    let of = |(topic, resource): (&String, _)| (topic.clone(), overrides(&described[resource]));
    Ok(topics.iter().zip(&resources).map(of).collect())
}

/// The fence's topics that have its limit.
pub(super) async fn limited(
    cluster: &Cluster,
    fence: &[TopicFence],
) -> Result<BTreeSet<String>, ClientError> {
    let names = fence.iter().filter(|it| it.is_limited).map(|it| it.topic.clone());
    let current = overrides_of(cluster, &Vec::from_iter(names)).await?.into_iter();
    let limited = current.filter(|(_, it)| it.get(LIMIT_CONFIG).is_some_and(|it| it == LIMIT));
    Ok(limited.map(|(topic, _)| topic).collect())
}

pub(super) async fn raise(
    cluster: &Cluster,
    fence: &[TopicFence],
    timeout: Duration,
) -> Result<(), FenceError> {
    let mut changes = BTreeMap::new();
    for limited in fence.iter().filter(|it| it.is_limited) {
        // Before Kafka 2.3 a change replaces every override, so all are sent.
        let all = limited.overrides.iter().map(|it| (it.key.clone(), Some(it.value.clone())));
        let all = all.chain([(LIMIT_CONFIG.to_owned(), Some(LIMIT.to_owned()))]);
        changes.insert(limited.topic.clone(), all.collect());
    }
    apply(cluster, changes, true, timeout).await
}

/// A limit that an operator or the mirror has set since the fence was raised stays.
pub(super) async fn lift(
    cluster: &Cluster,
    fence: &[TopicFence],
    timeout: Duration,
) -> Result<(), FenceError> {
    let limited = Vec::from_iter(fence.iter().filter(|it| it.is_limited));
    if limited.is_empty() {
        return Ok(());
    }
    let names = Vec::from_iter(limited.iter().map(|it| it.topic.clone()));
    let left = Vec::from_iter(cluster.metadata_for(&names).await?.topics.into_keys());
    let current = overrides_of(cluster, &left).await?;
    let mut changes = BTreeMap::new();
    for TopicFence { topic, overrides, .. } in limited {
        let Some(now) = current.get(topic).map(|it| it.get(LIMIT_CONFIG)) else { continue };
        let before = overrides.iter().find(|it| it.key == LIMIT_CONFIG).map(|it| &it.value);
        // A broker may still show the earlier limit just after the fence was raised.
        if now.is_some_and(|now| now == LIMIT) || now == before {
            changes.insert(topic.clone(), [(LIMIT_CONFIG.to_owned(), before.cloned())].into());
        }
    }
    apply(cluster, changes, false, timeout).await
}

async fn apply(
    cluster: &Cluster,
    changes: BTreeMap<String, ConfigChanges>,
    should_refuse: bool,
    timeout: Duration,
) -> Result<(), FenceError> {
    if changes.is_empty() {
        return Ok(());
    }
    let topics = Vec::from_iter(changes.keys().cloned());
    let changes = changes.into_iter().map(|(topic, it)| (ConfigResource::Topic(topic), it));
    cluster.alter_configs(&changes.collect()).await.all()?;
    let look = || async {
        let answers = offer_bad_batch(cluster, &topics, ProducerId::NONE).await?.into_iter();
        // A broker looks at the size first, so its refusal shows which limit it applies.
        let disagreeing = answers.filter(|answer| match answer.refusal {
            Some(ResponseError::MessageTooLarge) => !should_refuse,
            // This client may not write at all, so only the end offsets can tell.
            Some(ResponseError::TopicAuthorizationFailed) => false,
            _ => should_refuse,
        });
        let laggard = |BadBatchAnswer { topic, address, .. }| Laggard {
            topic: Some(topic),
            what: format!("{address} does not apply the new limit"),
        };
        Ok(disagreeing.map(laggard).collect())
    };
    until_none("for every leader to learn of the change in size limits", timeout, look).await
}

/// Those of the topics that this client may not write.
pub async fn denied_writes(
    cluster: &Cluster,
    topics: &[String],
) -> Result<BTreeSet<String>, ClientError> {
    if topics.is_empty() {
        return Ok(BTreeSet::new());
    }
    let answers = cluster.retrying(|| offer_bad_batch(cluster, topics, ProducerId::NONE)).await?;
    let denied = answers
        .into_iter()
        .filter(|it| it.refusal == Some(ResponseError::TopicAuthorizationFailed));
    Ok(denied.map(|it| it.topic).collect())
}

pub(crate) struct BadBatchAnswer {
    pub topic: String,
    pub address: String,
    pub refusal: Option<ResponseError>,
}

/// Offers each leader of each topic a batch with a wrong checksum. Nothing is ever written, and
/// the refusal shows what else would keep a write out.
pub(crate) async fn offer_bad_batch(
    cluster: &Cluster,
    topics: &[String],
    producer: ProducerId,
) -> Result<Vec<BadBatchAnswer>, ClientError> {
    let mut batch = BatchBuilder::new(clock::wall());
    if producer.known().is_some() {
        batch = batch.producer(producer, ProducerEpoch(0), 0);
    }
    let batch = with_wrong_checksum(batch.push(None, Some(&[0; 11])).finish());
    let probe = PartitionProduceData::default().with_records(Some(batch));

    let metadata = cluster.metadata_for(topics).await?;
    let mut answers = Vec::new();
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
        let connection = cluster.connection(&broker.address).await?;
        let version = connection.version_up_to::<ProduceRequest>(LAST_PRODUCE_BY_NAME)?;
        for topic in connection.send_at(&request, version).await?.responses {
            let code = topic.partition_responses.first().map_or(0, |answer| answer.error_code);
            answers.push(BadBatchAnswer {
                topic: topic.name.to_string(),
                address: broker.address.clone(),
                refusal: ResponseError::try_from_code(code),
            });
        }
    }
    Ok(answers)
}
