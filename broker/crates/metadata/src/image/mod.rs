//! The cluster's state as of one offset of the metadata log.

mod mirror;
mod replay;
mod security;
mod snapshot;
mod synchronous;

use std::sync::Arc;

use ferry_wire::{ApiError, NodeId, Offset, ProducerId, TopicId, TopicPartition};
use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use kafka_protocol::ResponseError;

pub use replay::ReplayError;

use crate::config::{Layers, MIN_INSYNC_REPLICAS, Overrides, Resource};
use crate::records::{AwaitedMirror, Broker, Mirror, Partition, SyncMirror, TopicMirror};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topic {
    pub name: Arc<str>,
    pub id: TopicId,
    /// The partitions, each at its index.
    pub partitions: Vec<Partition>,
    pub configs: Overrides,
    /// The topic's place in a mirror. It stays after a stop, until the mirror is deleted.
    pub mirror: Option<Arc<TopicMirror>>,
    /// Where the metadata log ended when a mirror created the topic. A log that is no newer belongs
    /// to an earlier topic of the same id.
    pub created_at: Option<Offset>,
    /// The synchronous mirror on another cluster for which some of its partitions wait.
    pub awaited: Option<Arc<AwaitedMirror>>,
}

impl Topic {
    pub fn partition(&self, index: i32) -> Option<&Partition> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    pub fn name_of(&self, partition: &Partition) -> TopicPartition {
        TopicPartition::new(self.name.clone(), partition.index)
    }
}

#[derive(Debug, Clone, Copy)]
pub enum TopicChange<'a> {
    /// The topic is new, or different in its partitions, configs or mirror.
    Updated(&'a Arc<Topic>),
    Removed(&'a Arc<Topic>),
}

/// Cloning is cheap: two images share all that they have in common.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ClusterImage {
    /// The offset of the next record to replay.
    end_offset: Offset,
    features: OrdMap<String, i16>,
    brokers: OrdMap<NodeId, Arc<Broker>>,
    topics: OrdMap<TopicId, Arc<Topic>>,
    topic_ids: OrdMap<Arc<str>, TopicId>,
    /// The names that have a '.' or '_', by their collision form.
    colliding_names: OrdMap<String, Arc<str>>,
    /// The configs of everything but topics, which carry their own.
    configs: OrdMap<Resource, Arc<Overrides>>,
    /// The configs of client metrics and the like that were set while Apache Kafka led the quorum. They are
    /// kept for it.
    kafkas_configs: OrdMap<(i8, String, String), crate::records::ConfigEntry>,
    mirrors: OrdMap<String, Arc<Mirror>>,
    sync_mirror: Option<Arc<SyncMirror>>,
    next_producer_id: ProducerId,
    producer_id_floor: ProducerId,
    security: security::Security,
}

static NO_OVERRIDES: Overrides = Overrides::new();

impl ClusterImage {
    pub fn end_offset(&self) -> Offset {
        self.end_offset
    }

    /// The features that are on, with their levels.
    pub fn features(&self) -> impl Iterator<Item = (&str, i16)> {
        self.features.iter().map(|(name, level)| (name.as_str(), *level))
    }

    pub fn feature_level(&self, name: &str) -> i16 {
        self.features.get(name).copied().unwrap_or(0)
    }

    pub fn broker(&self, id: NodeId) -> Option<&Broker> {
        self.brokers.get(&id).map(Arc::as_ref)
    }

    pub fn brokers(&self) -> impl Iterator<Item = &Broker> {
        self.brokers.values().map(Arc::as_ref)
    }

    pub fn live_brokers(&self) -> impl Iterator<Item = &Broker> {
        self.brokers().filter(|broker| !broker.fenced)
    }

    /// Returns whether a broker may lead and join an ISR. With an epoch, only that incarnation
    /// counts.
    pub fn is_active(&self, id: NodeId, epoch: Option<i64>) -> bool {
        self.broker(id).is_some_and(|broker| {
            !broker.fenced
                && !broker.in_controlled_shutdown
                && epoch.is_none_or(|epoch| epoch == broker.epoch)
        })
    }

    /// A topic's override, or else the value set for all brokers under the same name.
    pub(crate) fn cluster_setting(&self, topic: TopicId, name: &str) -> Option<&str> {
        let own = self.topic_by_id(topic).and_then(|topic| topic.configs.get(name));
        own.or_else(|| self.configs(&Resource::AllBrokers).get(name)).map(|value| value.trim())
    }

    /// Leaders and the controller must agree on it, so it comes from the metadata log alone.
    pub fn min_insync_replicas(&self, topic: TopicId) -> usize {
        self.cluster_setting(topic, MIN_INSYNC_REPLICAS)
            .and_then(|value| value.parse().ok())
            .unwrap_or(1)
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.get(self.topic_ids.get(name)?)
    }

    pub fn existing_topic(&self, name: &str) -> Result<&Arc<Topic>, ApiError> {
        self.topic(name).ok_or_else(|| {
            ApiError::new(
                ResponseError::UnknownTopicOrPartition,
                format!("Topic '{name}' does not exist."),
            )
        })
    }

    pub fn topic_by_id(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics.get(&id)
    }

    /// Returns the topics, in the order of their names.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topic_ids.values().filter_map(|id| self.topics.get(id))
    }

    pub fn partition(&self, name: &TopicPartition) -> Option<&Partition> {
        self.topic(&name.topic)?.partition(name.partition)
    }

    pub(crate) fn topic_colliding_with(&self, name: &str) -> Option<&str> {
        self.colliding_names.get(&crate::names::collision_form(name)).map(AsRef::as_ref)
    }

    /// Returns the topics that differ. It costs time in proportion to the change, not to the
    /// cluster.
    pub fn topic_changes_since<'a>(
        &'a self,
        old: &'a Self,
    ) -> impl Iterator<Item = TopicChange<'a>> {
        old.topics.diff(&self.topics).map(|item| match item {
            DiffItem::Add(_, topic) | DiffItem::Update { new: (_, topic), .. } => {
                TopicChange::Updated(topic)
            }
            DiffItem::Remove(_, topic) => TopicChange::Removed(topic),
        })
    }

    pub fn configs(&self, resource: &Resource) -> &Overrides {
        match resource {
            Resource::Topic(name) => self.topic(name).map(|topic| &topic.configs),
            _ => self.configs.get(resource).map(Arc::as_ref),
        }
        .unwrap_or(&NO_OVERRIDES)
    }

    /// The groups that have configs of their own.
    pub fn group_configs(&self) -> impl Iterator<Item = (&str, &Overrides)> {
        self.configs.iter().filter_map(|(resource, configs)| match resource {
            Resource::Group(name) => Some((name.as_str(), &**configs)),
            _ => None,
        })
    }

    /// The configs in force on the broker `id`, which was started with `file`.
    pub fn broker_layers<'a>(&'a self, id: NodeId, file: &'a Overrides) -> Layers<'a> {
        let own = self.configs(&Resource::Broker(id));
        Layers::of_file(file).with_dynamic(own, self.configs(&Resource::AllBrokers))
    }

    /// Returns whether any config of a broker, of all brokers or of a group differs.
    pub fn broker_configs_changed_since(&self, old: &Self) -> bool {
        let of_brokers = |(resource, _): &(&Resource, _)| !matches!(resource, Resource::Group(_));
        !self.configs.ptr_eq(&old.configs)
            && self
                .configs
                .iter()
                .take_while(of_brokers)
                .ne(old.configs.iter().take_while(of_brokers))
    }

    pub(crate) fn next_producer_id(&self) -> ProducerId {
        self.next_producer_id
    }

    /// A broker must drop a block of producer ids that starts below this: mirrored data may use them.
    pub fn producer_id_floor(&self) -> ProducerId {
        self.producer_id_floor
    }
}
