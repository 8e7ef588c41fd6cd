//! Which brokers hold a new partition.

use std::collections::BTreeSet;

use ferry_wire::{ApiError, LeaderEpoch, NodeId, TopicId};
use kafka_protocol::ResponseError;
use uuid::Uuid;

use crate::ClusterImage;
use crate::config::{Resource, keys, list_items};
use crate::records::{Broker, Partition, directory};

const MAX_PARTITIONS_PER_TOPIC: usize = 100_000;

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
    let (cordoned, usable): (Vec<_>, Vec<_>) =
        image.brokers().partition(|broker| is_cordoned(image, broker));
    let (active, inactive): (Vec<_>, Vec<_>) =
        usable.into_iter().partition(|broker| image.is_active(broker.id, None));
    let (width, registered) =
        (usize::try_from(replication_factor).unwrap_or(0), active.len() + inactive.len());
    if !(1..=registered).contains(&width) || active.is_empty() {
        let mut message = format!(
            "The replication factor must be from 1 to the number of brokers, not {replication_factor}; \
             {registered} are registered and {} running.",
            active.len()
        );
        if !cordoned.is_empty() {
            message += &format!(" {} more have all folders in cordoned.log.dirs.", cordoned.len());
        }
        return Err(ApiError::new(ResponseError::InvalidReplicationFactor, message));
    }
    let replicas_of = |place: usize| {
        let mut others = active.clone();
        others.rotate_left(place % active.len());
        let mut chosen = vec![others.remove(0)];
        // Each round shifts the followers, so that a lost broker's partitions spread over all others.
        let shift = (place / active.len()).checked_rem(others.len()).unwrap_or(0);
        others.rotate_left(shift);
        others.extend(&inactive);
        while chosen.len() < width {
            let crowding =
                |broker: &Broker| chosen.iter().filter(|taken| taken.rack == broker.rack).count();
            let best = (0..others.len()).min_by_key(|place| crowding(others[*place])).unwrap_or(0);
            chosen.push(others.remove(best));
        }
        chosen.iter().map(|broker| broker.id).collect()
    };
    Ok((first..first + count).map(replicas_of).collect())
}

/// Returns whether all of its folders are. A broker takes no list that names one twice.
fn is_cordoned(image: &ClusterImage, broker: &Broker) -> bool {
    let list = image.configs(&Resource::Broker(broker.id)).get(keys::CORDONED_LOG_DIRS.name());
    let items = Vec::from_iter(list_items(list.map_or("", String::as_str)));
    items.contains(&"*") || items.len() >= broker.log_dirs.len().max(1)
}

fn bad_assignment(fault: String) -> ApiError {
    ApiError::new(
        ResponseError::InvalidReplicaAssignment,
        format!("The replica assignment {fault}."),
    )
}

pub(super) fn check_manual(
    image: &ClusterImage,
    replicas: &[NodeId],
    width: usize,
) -> Result<(), ApiError> {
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
    let isr: Vec<_> = replicas.iter().copied().filter(|id| image.is_active(*id, None)).collect();
    let leader = *isr
        .first()
        .ok_or_else(|| bad_assignment(format!("has no live broker for partition {index}")))?;
    let directories = replicas.iter().map(|id| first_directory(image, *id)).collect();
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

/// The folder of a replica that is new on its broker.
pub(super) fn first_directory(image: &ClusterImage, broker: NodeId) -> Uuid {
    match image.broker(broker).map(|broker| &broker.log_dirs[..]) {
        Some([only]) => *only,
        _ => directory::UNASSIGNED,
    }
}
