//! Which brokers hold a new partition.

use std::collections::BTreeSet;

use ferry_wire::{ApiError, LeaderEpoch, NodeId, TopicId};
use kafka_protocol::ResponseError;
use uuid::Uuid;

use crate::ClusterImage;
use crate::records::Partition;

const MAX_PARTITIONS_PER_TOPIC: usize = 100_000;

/// Kafka's mark for a replica whose broker has several folders and chooses among them itself.
const UNASSIGNED_DIRECTORY: Uuid = Uuid::from_u128(1);

/// One partition's replicas, the preferred leader first.
pub type ReplicaAssignment = Vec<NodeId>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Placement {
    Spread { partitions: i32, replication_factor: i16 },
    Manual(Vec<ReplicaAssignment>),
}

impl Placement {
    /// The partitions to add to a topic that has `existing` ones.
    pub(super) fn partitions(
        &self,
        image: &ClusterImage,
        topic_id: TopicId,
        existing: &[Partition],
    ) -> Result<Vec<Partition>, ApiError> {
        let assignments = match self {
            Self::Spread { partitions, replication_factor } => {
                let count = checked_count(*partitions as i64, existing)?;
                let first = (topic_id.0.as_u128() % 0x1_0000) as usize + existing.len();
                spread(image, first, count, *replication_factor)?
            }
            Self::Manual(assignments) => {
                checked_count(assignments.len() as i64, existing)?;
                let width = existing.first().map_or(assignments[0].len(), |p| p.replicas.len());
                assignments.iter().try_for_each(|replicas| check_manual(image, replicas, width))?;
                assignments.clone()
            }
        };
        let indexes = existing.len() as i32..;
        indexes
            .zip(assignments)
            .map(|(i, replicas)| partition(image, topic_id, i, replicas))
            .collect()
    }
}

fn checked_count(count: i64, existing: &[Partition]) -> Result<usize, ApiError> {
    let room = MAX_PARTITIONS_PER_TOPIC.saturating_sub(existing.len());
    usize::try_from(count).ok().filter(|count| (1..=room).contains(count)).ok_or_else(|| {
        let message = format!("A topic must have from 1 to {MAX_PARTITIONS_PER_TOPIC} partitions.");
        ApiError::new(ResponseError::InvalidPartitions, message)
    })
}

fn spread(
    image: &ClusterImage,
    first: usize,
    count: usize,
    replication_factor: i16,
) -> Result<Vec<ReplicaAssignment>, ApiError> {
    let brokers: Vec<_> = image.live_brokers().map(|broker| broker.id).collect();
    let width = usize::try_from(replication_factor).unwrap_or(0);
    if !(1..=brokers.len()).contains(&width) {
        let message = format!(
            "The replication factor must be from 1 to the number of brokers, {}, not {replication_factor}.",
            brokers.len()
        );
        return Err(ApiError::new(ResponseError::InvalidReplicationFactor, message));
    }
    let replicas_from =
        |start| (start..start + width).map(|i| brokers[i % brokers.len()]).collect();
    Ok((first..first + count).map(replicas_from).collect())
}

fn bad_assignment(fault: String) -> ApiError {
    ApiError::new(
        ResponseError::InvalidReplicaAssignment,
        format!("The replica assignment {fault}."),
    )
}

fn check_manual(image: &ClusterImage, replicas: &[NodeId], width: usize) -> Result<(), ApiError> {
    if replicas.len() != width {
        return Err(bad_assignment(format!("must give each partition {width} replica(s)")));
    }
    let mut seen = BTreeSet::new();
    for id in replicas {
        if image.broker(*id).is_none() {
            return Err(bad_assignment(format!("names broker {id}, which is not registered")));
        }
        if !seen.insert(id) {
            return Err(bad_assignment(format!("names broker {id} twice for one partition")));
        }
    }
    Ok(())
}

fn partition(
    image: &ClusterImage,
    topic_id: TopicId,
    index: i32,
    replicas: ReplicaAssignment,
) -> Result<Partition, ApiError> {
    let brokers = || replicas.iter().filter_map(|id| image.broker(*id));
    let isr: Vec<_> = brokers().filter(|broker| !broker.fenced).map(|broker| broker.id).collect();
    let leader = *isr
        .first()
        .ok_or_else(|| bad_assignment(format!("has no live broker for partition {index}")))?;
    let directories = brokers()
        .map(|broker| match broker.log_dirs[..] {
            [only] => only,
            _ => UNASSIGNED_DIRECTORY,
        })
        .collect();
    let leader_epoch = LeaderEpoch(0);
    Ok(Partition {
        index,
        topic_id,
        replicas,
        isr,
        leader,
        leader_epoch,
        directories,
        ..Partition::default()
    })
}
