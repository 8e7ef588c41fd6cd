//! Replicas that fail while their broker goes on (KIP-858).

use ferry_wire::{ApiError, NodeId, TopicId};
use kafka_protocol::ResponseError;
use uuid::Uuid;

use super::{Controller, Election};
use crate::records::{Partition, ReplicaHealth};

impl Controller {
    /// Notes which folder holds a replica, or that [it is not online](ReplicaHealth::directory).
    pub fn assign_replica(
        &mut self,
        broker: NodeId,
        (topic_id, index): (TopicId, i32),
        directory: Uuid,
    ) -> Result<(), ApiError> {
        let old = self.partition(topic_id, index)?;
        if !old.replicas.contains(&broker) {
            let message = format!("Broker {broker} has no replica of the partition.");
            return Err(ApiError::new(ResponseError::NotLeaderOrFollower, message));
        }
        self.update_partition(&old, Election::IfNeeded, |new| assign(new, broker, directory));
        Ok(())
    }

    /// Apache Kafka's brokers name their failed folders in each heartbeat, and not their replicas.
    pub fn fail_directories(&mut self, broker: NodeId, failed: &[Uuid]) {
        if !failed.is_empty() {
            let offline = ReplicaHealth::Offline.directory(Uuid::nil());
            self.update_partitions(
                |partition| partition.directory_of(broker).is_some_and(|it| failed.contains(&it)),
                Election::IfNeeded,
                |partition| assign(partition, broker, offline),
            );
        }
    }
}

fn assign(partition: &mut Partition, broker: NodeId, directory: Uuid) {
    let mut places = partition.replicas.iter().zip(&mut partition.directories);
    if let Some((_, assigned)) = places.find(|(id, _)| **id == broker) {
        *assigned = directory;
    }
}
