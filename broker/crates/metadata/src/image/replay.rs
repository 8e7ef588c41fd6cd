//! The only way in which an image changes.

use std::cmp::Ordering;
use std::sync::Arc;

use ferry_wire::{Offset, TopicId, WireError};

use super::{ClusterImage, Topic};
use crate::config::{Overrides, Resource};
use crate::features;
use crate::names::collision_form;
use crate::records::{ConfigEntry, NoOp, Partition, PartitionChange, Record};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ReplayError {
    #[error(
        "the cluster uses {name} at level {level}, which this release of Ferry does not implement; \
         start the release, or the Apache Kafka, that wrote it"
    )]
    UnsupportedFeature { name: String, level: i16 },
    #[error("a metadata record refers to {0}, which does not exist")]
    Missing(String),
    #[error("cannot read a mirror's metadata record: {0}")]
    Mirror(#[from] WireError),
}

impl ClusterImage {
    /// Applies the record at [`Self::end_offset`].
    pub fn replay(&mut self, record: &Record) -> Result<(), ReplayError> {
        match record {
            Record::FeatureLevel(feature) => self.set_feature(&feature.name, feature.level)?,
            Record::RegisterBroker(broker) => {
                self.brokers.insert(broker.id, Arc::new(broker.clone()));
            }
            Record::BrokerChange(change) => {
                let broker = (self.brokers.get_mut(&change.id))
                    .ok_or_else(|| ReplayError::Missing(format!("broker {}", change.id)))?;
                let broker = Arc::make_mut(broker);
                broker.fenced = change.fenced.unwrap_or(broker.fenced);
                broker.in_controlled_shutdown |= change.in_controlled_shutdown;
            }
            Record::UnregisterBroker(removal) => drop(self.brokers.remove(&removal.id)),
            Record::Topic(topic) => self.add_topic(topic.name.as_str().into(), topic.id),
            Record::RemoveTopic(removal) => self.remove_topic(removal.id)?,
            Record::Partition(partition) => self.put_partition(partition)?,
            Record::PartitionChange(change) => self.change_partition(change)?,
            Record::Config(entry) => self.set_config(entry)?,
            Record::ProducerIds(ids) => {
                self.producer_id_floor = ids.floor.unwrap_or(self.producer_id_floor);
                self.next_producer_id = ids.next;
            }
            Record::NoOp(NoOp { mirror: Some(bytes) }) => self.replay_mirror(bytes)?,
            Record::NoOp(_) => {}
            Record::Acl(entry) => self.security.add_acl(entry),
            Record::RemoveAcl(removal) => self.security.remove_acl(removal.id)?,
            Record::ScramCredential(credential) => self.security.put_credential(credential),
            Record::RemoveScramCredential(removal) => self.security.remove_credential(removal),
            Record::ClientQuota(change) => self.security.change_quota(change),
        }
        self.end_offset = self.end_offset + 1;
        Ok(())
    }

    /// Passes over the quorum's own control records.
    pub fn skip_to(&mut self, offset: Offset) {
        self.end_offset = offset;
    }

    fn set_feature(&mut self, name: &str, level: i16) -> Result<(), ReplayError> {
        if !features::supports(name, level) {
            return Err(ReplayError::UnsupportedFeature { name: name.into(), level });
        }
        match level {
            0 => self.features.remove(name),
            _ => self.features.insert(name.into(), level),
        };
        Ok(())
    }

    fn add_topic(&mut self, name: Arc<str>, id: TopicId) {
        if name.contains(['.', '_']) {
            self.colliding_names.insert(collision_form(&name), name.clone());
        }
        self.topic_ids.insert(name.clone(), id);
        let topic =
            Topic { name, id, partitions: Vec::new(), configs: Overrides::new(), mirror: None };
        self.topics.insert(id, Arc::new(topic));
    }

    fn remove_topic(&mut self, id: TopicId) -> Result<(), ReplayError> {
        let topic = self.topics.remove(&id).ok_or_else(|| missing_topic(id))?;
        self.topic_ids.remove(&topic.name);
        self.colliding_names.remove(&collision_form(&topic.name));
        Ok(())
    }

    pub(super) fn topic_mut(&mut self, id: TopicId) -> Result<&mut Topic, ReplayError> {
        self.topics.get_mut(&id).map(Arc::make_mut).ok_or_else(|| missing_topic(id))
    }

    fn put_partition(&mut self, partition: &Partition) -> Result<(), ReplayError> {
        let partitions = &mut self.topic_mut(partition.topic_id)?.partitions;
        let index = usize::try_from(partition.index).unwrap_or(usize::MAX);
        match index.cmp(&partitions.len()) {
            Ordering::Less => partitions[index] = partition.clone(),
            Ordering::Equal => partitions.push(partition.clone()),
            Ordering::Greater => {
                return Err(missing_partition(
                    partition.topic_id,
                    partition.index.saturating_sub(1),
                ));
            }
        }
        Ok(())
    }

    fn change_partition(&mut self, change: &PartitionChange) -> Result<(), ReplayError> {
        let partitions = &mut self.topic_mut(change.topic_id)?.partitions;
        let partition = (usize::try_from(change.index).ok().and_then(|i| partitions.get_mut(i)))
            .ok_or_else(|| missing_partition(change.topic_id, change.index))?;
        change.apply_to(partition);
        Ok(())
    }

    fn set_config(&mut self, entry: &ConfigEntry) -> Result<(), ReplayError> {
        let missing =
            || ReplayError::Missing(format!("the config resource {:?}", entry.resource_name));
        let resource = Resource::from_wire(entry.resource_type, &entry.resource_name);
        let resource = resource.map_err(|_| missing())?;
        let configs = match &resource {
            Resource::Topic(name) => {
                let id = *self.topic_ids.get(name.as_str()).ok_or_else(missing)?;
                &mut self.topic_mut(id)?.configs
            }
            resource => Arc::make_mut(self.configs.entry(resource.clone()).or_default()),
        };
        match &entry.value {
            Some(value) => configs.insert(entry.name.clone(), value.clone()),
            None => configs.remove(&entry.name),
        };
        if configs.is_empty() {
            self.configs.remove(&resource);
        }
        Ok(())
    }
}

fn missing_topic(id: TopicId) -> ReplayError {
    ReplayError::Missing(format!("topic {id}"))
}

fn missing_partition(id: TopicId, index: i32) -> ReplayError {
    ReplayError::Missing(format!("partition {index} of topic {id}"))
}
