//! Brokers, topics and leaders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ferry_env::net::host_and_port;
use ferry_wire::{LeaderEpoch, NodeId, TopicId, TopicPartition, topic_name};
use futures::FutureExt;
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{BrokerId, MetadataRequest};

use super::Cluster;
use super::fan_out::{Replies, Routed, left_out};
use crate::{ClientError, Connection};

/// Cached routes are all forgotten when there are more than this.
pub(super) const MAX_CACHED_ROUTES: usize = 1_000_000;

/// Before this version a broker may report a stale leader epoch.
const RELIABLE_EPOCHS_SINCE: i16 = 9;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Metadata {
    pub cluster_id: String,
    pub controller: Option<NodeId>,
    /// Only the brokers that are running are listed.
    pub brokers: BTreeMap<NodeId, BrokerMetadata>,
    pub topics: BTreeMap<String, TopicMetadata>,
    /// It is false before Kafka 2.4. Leader epochs may then be stale, so fence no request with
    /// them.
    pub reliable_epochs: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct BrokerMetadata {
    /// It has the form `host:port`.
    pub address: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TopicMetadata {
    /// Old clusters have no topic ids.
    pub id: Option<TopicId>,
    pub internal: bool,
    /// A partition's number is its index.
    pub partitions: Vec<PartitionMetadata>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PartitionMetadata {
    pub leader: Option<NodeId>,
    pub leader_epoch: Option<LeaderEpoch>,
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
}

impl Metadata {
    /// Returns every partition of one topic, or none if the topic is not here.
    pub fn partitions_of(&self, topic: &str) -> Vec<TopicPartition> {
        let count = self.topics.get(topic).map_or(0, |topic| topic.partitions.len());
        let topic = Arc::<str>::from(topic);
        (0..).take(count).map(|index| TopicPartition::new(Arc::clone(&topic), index)).collect()
    }

    pub fn partition(&self, partition: &TopicPartition) -> Option<&PartitionMetadata> {
        let index = usize::try_from(partition.partition).ok()?;
        self.topics.get(&*partition.topic)?.partitions.get(index)
    }
}

/// Metadata, and the errors of the topics that are missing from it.
pub(super) type Survey = (Metadata, BTreeMap<String, ClientError>);

impl Cluster {
    /// Fresh metadata of every topic that this client may describe.
    pub async fn metadata(&self) -> Result<Metadata, ClientError> {
        self.retrying(|| self.complete_metadata(None)).await
    }

    /// Fresh metadata of some topics. One is absent only if the cluster says that it does not
    /// exist. Never creates a topic.
    pub async fn metadata_for(&self, topics: &[String]) -> Result<Metadata, ClientError> {
        self.retrying(|| self.complete_metadata(Some(topics))).await
    }

    pub(super) async fn complete_metadata(
        &self,
        topics: Option<&[String]>,
    ) -> Result<Metadata, ClientError> {
        let (metadata, errors) = self.survey(topics).await?;
        let unknown = Some(ResponseError::UnknownTopicOrPartition);
        errors.into_values().find(|error| error.kind() != unknown).map_or(Ok(metadata), Err)
    }

    /// Returns one broker's view, which may be stale.
    pub(super) async fn metadata_from(
        &self,
        connection: &Connection,
        topics: Option<&[String]>,
    ) -> Result<Survey, ClientError> {
        let address = connection.address();
        let version = connection.version_of::<MetadataRequest>()?;
        let entry =
            |name: &String| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request = MetadataRequest::default()
            .with_topics(topics.map(|names| names.iter().map(entry).collect()))
            .with_allow_auto_topic_creation(false);
        let reply = connection.send_at(&request, version).await?;
        ClientError::check(address, reply.error_code, None)?;
        if reply.brokers.is_empty() {
            // It is still starting, so its list of topics means nothing. Try another next time.
            self.cache.lock().connections.remove(address);
            return Err(ClientError::refused(address, ResponseError::BrokerNotAvailable));
        }
        let mut metadata = Metadata {
            cluster_id: reply.cluster_id.map(|id| id.to_string()).unwrap_or_default(),
            controller: NodeId(reply.controller_id.0).known(),
            reliable_epochs: version >= RELIABLE_EPOCHS_SINCE,
            ..Metadata::default()
        };
        for broker in reply.brokers {
            let address = host_and_port(&broker.host, broker.port);
            metadata.brokers.insert(NodeId(broker.node_id.0), BrokerMetadata { address });
        }
        let mut errors = BTreeMap::new();
        for topic in reply.topics {
            let name = topic.name.as_ref().map(|name| name.to_string()).unwrap_or_default();
            match read_topic(&name, topic) {
                Ok(topic) => drop(metadata.topics.insert(name, topic)),
                Err(error) => drop(errors.insert(name, error)),
            }
        }
        for name in topics.unwrap_or_default() {
            if !metadata.topics.contains_key(name) && !errors.contains_key(name) {
                errors.insert(name.clone(), left_out(address, format_args!("topic {name}")));
            }
        }
        Ok((metadata, errors))
    }

    pub(super) fn remember(&self, metadata: &Metadata) {
        let cache = &mut *self.cache.lock();
        cache.brokers = metadata.brokers.iter().map(|(id, b)| (*id, b.address.clone())).collect();
        if cache.leaders.len() > MAX_CACHED_ROUTES {
            cache.leaders.clear();
        }
        for (name, topic) in &metadata.topics {
            for (key, partition) in metadata.partitions_of(name).into_iter().zip(&topic.partitions)
            {
                match partition.leader {
                    Some(leader) => cache.leaders.insert(key, leader),
                    None => cache.leaders.remove(&key),
                };
            }
        }
    }

    /// Makes the next call about these partitions look for their leaders. A leader that was
    /// replaced without hearing of it would not refuse the call, and would answer with old news.
    pub fn forget_leaders<'a>(&self, names: impl IntoIterator<Item = &'a TopicPartition>) {
        let leaders = &mut self.cache.lock().leaders;
        for name in names {
            leaders.remove(name);
        }
    }

    fn cached_leaders(&self, partitions: &[TopicPartition]) -> Option<Vec<String>> {
        let cache = self.cache.lock();
        partitions.iter().map(|key| cache.brokers.get(cache.leaders.get(key)?).cloned()).collect()
    }
}

fn read_topic(name: &str, mut topic: MetadataResponseTopic) -> Result<TopicMetadata, ClientError> {
    ClientError::check(format_args!("topic {name}"), topic.error_code, None)?;
    topic.partitions.sort_by_key(|partition| partition.partition_index);
    let numbered = (0..).zip(&topic.partitions).all(|(index, p)| p.partition_index == index);
    if topic.partitions.is_empty() || !numbered {
        let message = "the broker knows only some of its partitions yet";
        let kind = ResponseError::LeaderNotAvailable;
        return Err(ClientError::refused_with(format_args!("topic {name}"), kind, message));
    }
    let nodes = |ids: &[BrokerId]| ids.iter().map(|id| NodeId(id.0)).collect();
    let partitions = topic.partitions.iter().map(|partition| PartitionMetadata {
        leader: NodeId(partition.leader_id.0).known(),
        leader_epoch: LeaderEpoch(partition.leader_epoch).known(),
        replicas: nodes(&partition.replica_nodes),
        isr: nodes(&partition.isr_nodes),
    });
    Ok(TopicMetadata {
        id: TopicId(topic.topic_id).known(),
        internal: topic.is_internal,
        partitions: partitions.collect(),
    })
}

impl Routed for TopicPartition {
    fn locate<'a>(
        cluster: &'a Cluster,
        keys: &'a [Self],
        fresh: bool,
    ) -> BoxFuture<'a, Replies<Self, String>> {
        async move {
            if !fresh && let Some(addresses) = cluster.cached_leaders(keys) {
                return Ok(keys.iter().cloned().zip(addresses.into_iter().map(Ok)).collect());
            }
            let topics: BTreeSet<&str> = keys.iter().map(|key| &*key.topic).collect();
            let topics: Vec<String> = topics.into_iter().map(str::to_owned).collect();
            let (metadata, errors) = cluster.survey(Some(&topics)).await?;
            let leader_of = |key: &Self| {
                errors.get(&*key.topic).cloned().map_or(Ok(()), Err)?;
                let refused = |kind| ClientError::refused(key, kind);
                let partition = metadata.partition(key);
                let partition =
                    partition.ok_or_else(|| refused(ResponseError::UnknownTopicOrPartition))?;
                let leader = partition.leader.and_then(|id| metadata.brokers.get(&id));
                Ok(leader
                    .ok_or_else(|| refused(ResponseError::LeaderNotAvailable))?
                    .address
                    .clone())
            };
            Ok(keys.iter().map(|key| (key.clone(), leader_of(key))).collect())
        }
        .boxed()
    }
}
