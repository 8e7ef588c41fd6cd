//! The one path by which a partition's replicas, ISR and leader change.

use ferry_wire::{ApiError, LeaderEpoch, NodeId, TopicId};
use kafka_protocol::ResponseError;

use super::Controller;
use super::election::Election;
use crate::Record;
use crate::config::topic_keys;
use crate::records::{Partition, PartitionChange, ReplicaHealth};

/// A leader's request for a new ISR.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IsrChange {
    pub topic_id: TopicId,
    pub index: i32,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: i32,
    /// The new ISR, with the broker epoch at which the leader saw each replica in sync, if it
    /// knows.
    pub isr: Vec<(NodeId, Option<i64>)>,
}

impl IsrChange {
    /// Makes the change that comes from a leader that has lost records, in favour of the replica
    /// that has the most.
    pub fn handing_over(partition: &Partition, successor: NodeId) -> Self {
        let Partition { topic_id, index, leader_epoch, partition_epoch, .. } = *partition;
        Self { topic_id, index, leader_epoch, partition_epoch, isr: vec![(successor, None)] }
    }
}

impl Controller {
    /// Returns the partition as it then is, which has another leader if a reassignment completed.
    pub fn alter_partition(
        &mut self,
        leader: NodeId,
        change: &IsrChange,
    ) -> Result<Partition, ApiError> {
        let old = self.partition(change.topic_id, change.index)?;
        let isr: Vec<_> = change.isr.iter().map(|(id, _)| *id).collect();
        let is_sound = |(place, id)| old.replicas.contains(id) && !isr[..place].contains(id);
        // A leader that has lost records may name the replica that has the most, in its own place.
        let successor = Some(&isr)
            .filter(|isr| isr.len() == 1 && old.health_of(leader) == ReplicaHealth::Lost)
            .map(|isr| isr[0]);
        let may_join = |(id, epoch): &(NodeId, Option<i64>)| {
            let is_fit = old.is_online(*id) || *id == successor.unwrap_or(leader);
            is_fit && self.image.is_active(*id, *epoch)
        };
        let refusal = if change.leader_epoch > old.leader_epoch
            || change.partition_epoch > old.partition_epoch
        {
            Some(ResponseError::NotController)
        } else if change.leader_epoch < old.leader_epoch {
            Some(ResponseError::FencedLeaderEpoch)
        } else if leader != old.leader {
            Some(ResponseError::InvalidRequest)
        } else if change.partition_epoch < old.partition_epoch {
            Some(ResponseError::InvalidUpdateVersion)
        } else if !isr.contains(&successor.unwrap_or(leader))
            || !isr.iter().enumerate().all(is_sound)
        {
            Some(ResponseError::InvalidRequest)
        } else {
            (!change.isr.iter().all(may_join)).then_some(ResponseError::IneligibleReplica)
        };
        if let Some(kind) = refusal {
            return Err(ApiError::new(kind, "The ISR change is out of date or not allowed."));
        }
        // Even an unchanged ISR takes a new epoch, which voids the leader's earlier attempts.
        let dropped = old.isr.iter().filter(|id| !isr.contains(id));
        let eligible = old.eligible.iter().chain(dropped).copied().collect();
        let leader = successor.unwrap_or(leader);
        let new = Partition { isr, eligible, leader, ..old.clone() };
        let new = self.settle(&old, new, Election::IfNeeded);
        self.emit_change(&old, &new);
        self.partition(change.topic_id, change.index)
    }

    /// Holds an election that an operator asked for.
    pub fn elect_leader(
        &mut self,
        topic_id: TopicId,
        index: i32,
        election: Election,
    ) -> Result<(), ApiError> {
        let old = self.partition(topic_id, index)?;
        let (needed, unavailable) = match election {
            Election::Preferred => (
                old.replicas.first() != Some(&old.leader),
                ResponseError::PreferredLeaderNotAvailable,
            ),
            _ => (
                old.leader == NodeId::NONE || !old.is_online(old.leader),
                ResponseError::EligibleLeadersNotAvailable,
            ),
        };
        if !needed {
            return Err(ApiError::new(
                ResponseError::ElectionNotNeeded,
                "The partition has such a leader already.",
            ));
        }
        if self.update_partition(&old, election, |_| {}) {
            Ok(())
        } else {
            Err(ApiError::new(unavailable, "No such replica is alive and in sync."))
        }
    }

    /// Gives each partition back to its first replica, where that one is in sync.
    pub fn elect_preferred_leaders(&mut self) {
        self.update_partitions(
            |partition| partition.replicas.first() != Some(&partition.leader),
            Election::Preferred,
            |_| {},
        );
    }

    /// Revives the leaderless partitions of topics with `unclean.leader.election.enable`.
    pub fn elect_unclean_leaders(&mut self, enabled_by_default: bool) {
        let image = self.image.clone();
        let enabled = |id| {
            let set = image.cluster_setting(id, topic_keys::UNCLEAN_LEADER_ELECTION_ENABLE.name());
            set.map_or(enabled_by_default, |value| value.eq_ignore_ascii_case("true"))
        };
        self.update_partitions(
            |partition| partition.leader == NodeId::NONE && enabled(partition.topic_id),
            Election::Unclean,
            |_| {},
        );
    }

    pub(super) fn update_partitions(
        &mut self,
        chosen: impl Fn(&Partition) -> bool,
        election: Election,
        edit: impl Fn(&mut Partition),
    ) {
        let image = self.image.clone();
        for old in
            image.topics().flat_map(|topic| &topic.partitions).filter(|partition| chosen(partition))
        {
            self.update_partition(old, election, &edit);
        }
    }

    /// Returns whether anything changed.
    pub(super) fn update_partition(
        &mut self,
        old: &Partition,
        election: Election,
        edit: impl FnOnce(&mut Partition),
    ) -> bool {
        let mut new = old.clone();
        edit(&mut new);
        let new = self.settle(old, new, election);
        if new != *old {
            self.emit_change(old, &new);
        }
        new != *old
    }

    /// While too few replicas run for anything to commit, the absent ones lack nothing.
    pub(super) fn emit_new_partition(&mut self, mut partition: Partition) {
        let min_isr = partition.min_isr(self.image.min_insync_replicas(partition.topic_id));
        if partition.isr.len() < min_isr {
            partition.eligible = partition.replicas.clone();
            partition.eligible.retain(|id| !partition.isr.contains(id));
        }
        self.emit(Record::Partition(partition));
    }

    fn emit_change(&mut self, old: &Partition, new: &Partition) {
        let mut change = PartitionChange::between(old, new);
        // A new epoch fences the fetches of a replica that was taken away.
        if old.replicas.iter().any(|id| !new.replicas.contains(id)) {
            change.leader = Some(new.leader);
        }
        self.emit(Record::PartitionChange(change));
    }
}
