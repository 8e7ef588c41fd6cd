//! Creating, growing and deleting topics.

use std::sync::Arc;

use ferry_wire::{ApiError, LeaderEpoch, TopicId};
use kafka_protocol::ResponseError;

use super::{Controller, Placement, ReplicaAssignment};
use crate::config::{self, Overrides, Resource};
use crate::names::{METADATA_TOPIC, check_topic_name};
use crate::records::{Partition, TopicCreation, TopicRemoval};
use crate::{Record, Topic};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NewTopic {
    pub name: String,
    /// A random id, or a mirrored topic's id at its source.
    pub id: TopicId,
    pub placement: Placement,
    pub configs: Overrides,
}

impl Controller {
    pub fn create_topic(&mut self, topic: &NewTopic) -> Result<(), ApiError> {
        let NewTopic { name, id, placement, configs } = topic;
        self.check_name_and_id_are_free(name, *id)?;
        let resource = Resource::Topic(name.clone());
        config::check(&resource, configs)?;
        let partitions = placement.partitions(&self.image, *id, &[])?;

        self.emit(Record::Topic(TopicCreation { name: name.clone(), id: *id }));
        self.emit_configs(&resource, configs);
        partitions.into_iter().for_each(|partition| self.emit_new_partition(partition));
        Ok(())
    }

    fn check_name_and_id_are_free(&self, name: &str, id: TopicId) -> Result<(), ApiError> {
        check_topic_name(name)?;
        let (kind, message) = if name == METADATA_TOPIC {
            (
                ResponseError::InvalidRequest,
                format!("The name {name} is kept for the quorum's log."),
            )
        } else if self.image.topic(name).is_some() {
            (ResponseError::TopicAlreadyExists, format!("Topic '{name}' already exists."))
        } else if let Some(other) = self.image.topic_colliding_with(name) {
            let message =
                format!("Topic '{name}' collides with '{other}': '.' and '_' count as equal.");
            (ResponseError::InvalidTopicException, message)
        } else if let Some(other) = self.image.topic_by_id(id) {
            (
                ResponseError::InvalidRequest,
                format!("Topic '{}' already has the id {id}.", other.name),
            )
        } else {
            return Ok(());
        };
        Err(ApiError::new(kind, message))
    }

    pub fn delete_topic(&mut self, id: TopicId) -> Result<Arc<Topic>, ApiError> {
        let topic = self.topic_by_id(id)?;
        topic.check_not_mirrored()?;
        self.emit(Record::RemoveTopic(TopicRemoval { id }));
        Ok(topic)
    }

    /// Grows a topic to `total` partitions.
    pub fn create_partitions(
        &mut self,
        id: TopicId,
        total: i32,
        assignments: Option<Vec<ReplicaAssignment>>,
    ) -> Result<(), ApiError> {
        let topic = self.topic_by_id(id)?;
        topic.check_not_mirrored()?;
        self.grow_topic(&topic, total, assignments)
    }

    pub(super) fn grow_topic(
        &mut self,
        topic: &Topic,
        total: i32,
        assignments: Option<Vec<ReplicaAssignment>>,
    ) -> Result<(), ApiError> {
        let existing = topic.partitions.len() as i32;
        if total <= existing {
            let message = format!(
                "Topic '{}' already has {existing} partition(s); ask for more.",
                topic.name
            );
            return Err(ApiError::new(ResponseError::InvalidPartitions, message));
        }
        let added = total - existing;
        let placement = match assignments {
            Some(assignments) if assignments.len() != added as usize => {
                let message =
                    format!("Give one assignment for each of the {added} new partition(s).");
                return Err(ApiError::new(ResponseError::InvalidReplicaAssignment, message));
            }
            Some(assignments) => Placement::Manual(assignments),
            None => {
                let replicas = topic.partitions.first().map_or(1, |first| first.replicas.len());
                Placement::Spread { partitions: added, replication_factor: replicas as i16 }
            }
        };
        for partition in placement.partitions(&self.image, topic.id, &topic.partitions)? {
            self.emit_new_partition(partition);
        }
        Ok(())
    }

    /// Raises a partition's leader epoch to `at_least`, and returns the epoch that it then has.
    pub fn raise_leader_epoch(
        &mut self,
        id: TopicId,
        index: i32,
        at_least: LeaderEpoch,
    ) -> Result<LeaderEpoch, ApiError> {
        let partition = self.partition(id, index)?;
        if partition.leader_epoch < at_least {
            // A change record has no field for the epoch, so the partition is written anew.
            self.emit(Record::Partition(Partition {
                leader_epoch: at_least,
                partition_epoch: partition.partition_epoch.saturating_add(1),
                ..partition.clone()
            }));
        }
        Ok(partition.leader_epoch.max(at_least))
    }

    pub fn topic(&self, name: &str) -> Result<Arc<Topic>, ApiError> {
        self.image.existing_topic(name).cloned()
    }

    pub(super) fn partition(&self, id: TopicId, index: i32) -> Result<Partition, ApiError> {
        let topic = self.topic_by_id(id)?;
        topic.partition(index).cloned().ok_or_else(|| {
            let message = format!("Topic '{}' has no partition {index}.", topic.name);
            ApiError::new(ResponseError::UnknownTopicOrPartition, message)
        })
    }

    fn topic_by_id(&self, id: TopicId) -> Result<Arc<Topic>, ApiError> {
        (self.image.topic_by_id(id).cloned()).ok_or_else(|| {
            ApiError::new(ResponseError::UnknownTopicId, format!("No topic has the id {id}."))
        })
    }
}
