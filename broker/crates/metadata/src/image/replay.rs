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
                if let Some(folders) = change.log_dirs.as_ref().filter(|it| !it.is_empty()) {
                    broker.log_dirs.clone_from(folders);
                }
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
            Record::NoOp(_)
            | Record::BeginTransaction(_)
            | Record::EndTransaction(_)
            | Record::RegisterController(_)
            | Record::UnregisterController(_) => {}
            Record::ClearEligible(clearance) => self.clear_eligible(&clearance.topic)?,
            Record::Acl(entry) => self.security.add_acl(entry),
            Record::RemoveAcl(removal) => self.security.remove_acl(removal.id)?,
            Record::ScramCredential(credential) => self.security.put_credential(credential),
            Record::RemoveScramCredential(removal) => self.security.remove_credential(removal),
            Record::DelegationToken(token) => self.security.put_token(token),
            Record::RemoveDelegationToken(removal) => self.security.remove_token(&removal.id),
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
        let topic = Topic {
            name,
            id,
            partitions: Vec::new(),
            configs: Overrides::new(),
            mirror: None,
            created_at: None,
            awaited: None,
        };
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

    fn clear_eligible(&mut self, name: &str) -> Result<(), ReplayError> {
        let topics = self.topics().filter(|topic| name.is_empty() || *topic.name == *name);
        let changes: Vec<_> = (topics.flat_map(|topic| &topic.partitions))
            .filter(|it| !it.eligible.is_empty() || !it.last_known_eligible.is_empty())
            .map(|it| PartitionChange {
                index: it.index,
                topic_id: it.topic_id,
                eligible: Some(Vec::new()),
                last_known_eligible: Some(Vec::new()),
                ..PartitionChange::default()
            })
            .collect();
        changes.iter().try_for_each(|change| self.change_partition(change))
    }

    fn set_config(&mut self, entry: &ConfigEntry) -> Result<(), ReplayError> {
        let own = [Resource::TOPIC_TYPE, Resource::BROKER_TYPE, Resource::GROUP_TYPE];
        if !own.contains(&entry.resource_type) {
            let key = (entry.resource_type, entry.resource_name.clone(), entry.name.clone());
            match entry.value {
                Some(_) => self.kafkas_configs.insert(key, entry.clone()),
                None => self.kafkas_configs.remove(&key),
            };
            return Ok(());
        }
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

#[cfg(test)]
mod tests {
    use ferry_wire::NodeId;
    use uuid::Uuid;

    use super::*;
    use crate::records::TopicCreation;

    #[test]
    fn what_only_kafka_writes_is_replayed_and_kept() {
        let (mut image, topic_id) = (ClusterImage::default(), TopicId(Uuid::from_u128(7)));
        let (resource_name, name, value) = ("g".into(), "a".into(), Some("b".into()));
        let of_client_metrics =
            Record::Config(ConfigEntry { resource_type: 16, resource_name, name, value });
        for record in [
            Record::Topic(TopicCreation { name: "t".into(), id: topic_id }),
            Record::Partition(Partition {
                topic_id,
                eligible: vec![NodeId(1)],
                ..Default::default()
            }),
            Record::decode(b"\x01\x1c\x00\x02t\x00").unwrap(),
            Record::decode(b"\x01\x1b\x00anything").unwrap(),
            of_client_metrics.clone(),
        ] {
            image.replay(&record).unwrap();
        }
        let partition = &image.topic("t").unwrap().partitions[0];
        assert_eq!((&partition.eligible[..], partition.partition_epoch), (&[][..], 1));
        assert!(image.to_records().contains(&of_client_metrics));
    }
}
