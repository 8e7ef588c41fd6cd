//! What follows from an edit of a partition: who stays in the ISR, and who leads.
//!
//! Kafka does this in PartitionChangeBuilder. The eligible replicas are those of KIP-966.

use ferry_wire::NodeId;

use super::Controller;
use super::placement::first_directory;
use crate::records::{Partition, ReplicaHealth};

/// How to choose a leader.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Election {
    /// Keeps the leader if it can go on, and otherwise takes a replica that lacks nothing.
    IfNeeded,
    /// Returns the lead to the first replica, if it is in sync.
    Preferred,
    /// Takes any live replica if there is no better one. This can lose committed records.
    Unclean,
}

impl Controller {
    /// Returns `new` with its folders, ISR, eligible replicas and leader brought into line.
    pub(super) fn settle(
        &self,
        old: &Partition,
        mut new: Partition,
        election: Election,
    ) -> Partition {
        let min_isr = self.image.min_insync_replicas(old.topic_id);
        self.follow_replicas(old, &mut new);
        withdraw_unfit(&mut new);
        let before = new.clone();
        complete_if_ready(&mut new, min_isr);
        self.follow_replicas(&before, &mut new);
        let Partition { replicas, isr, eligible, last_known_eligible, .. } = &mut new;
        for list in [&mut *isr, &mut *eligible, last_known_eligible] {
            list.retain(|id| replicas.contains(id));
        }
        eligible.retain(|id| !isr.contains(id));
        self.elect(&mut new, election);
        if new.isr.len() >= new.min_isr(min_isr) {
            new.eligible.clear();
            new.last_known_eligible.clear();
        }
        assert!(new.isr.iter().all(|id| new.replicas.contains(id)), "an ISR holds only replicas");
        assert!(new.leader.known().is_none_or(|id| new.isr.contains(&id)), "a leader is in sync");
        new
    }

    /// Each replica that stays keeps its folder.
    fn follow_replicas(&self, old: &Partition, new: &mut Partition) {
        if new.replicas != old.replicas {
            let directory =
                |id| old.directory_of(id).unwrap_or_else(|| first_directory(&self.image, id));
            new.directories = new.replicas.iter().copied().map(directory).collect();
        }
    }

    fn elect(&self, partition: &mut Partition, election: Election) {
        let Partition { replicas, isr, eligible, last_known_eligible, leader, .. } = &*partition;
        let is_active = |id: &NodeId| self.image.is_active(*id, None);
        let in_sync = |id: &NodeId| isr.contains(id) && is_active(id);
        let preferred = replicas.first().filter(|_| election == Election::Preferred);
        let chosen = preferred.into_iter().chain([leader]).chain(replicas).copied().find(in_sync);
        if let Some(id) = chosen {
            partition.leader = id;
            return;
        }
        // One that takes no writes can still be read and copied, unless a loss is the lesser evil.
        let is_online = |id: &NodeId| is_active(id) && partition.is_online(*id);
        let insists = election == Election::Unclean && replicas.iter().any(is_online);
        let can_lead = |id: &NodeId| if insists { is_online(id) } else { is_active(id) };
        let whole = [leader].into_iter().chain(replicas).filter(|id| eligible.contains(id));
        let best = whole.copied().filter(can_lead).min_by_key(|id| partition.health_of(*id));
        if let Some(id) = best {
            partition.eligible.retain(|other| *other != id);
            partition.leader = id;
            partition.isr = vec![id];
            return;
        }
        // When every whole replica has crashed, the one that led last has the most. It is awaited.
        let sole = replicas.first().filter(|_| replicas.len() == 1);
        let best_left =
            last_known_eligible.first().or(sole).filter(|id| eligible.is_empty() && can_lead(id));
        if let Some(id) = best_left.copied() {
            partition.last_known_eligible.retain(|other| *other != id);
            partition.leader = id;
            partition.isr = vec![id];
            return;
        }
        // A replica that lost its disk has registered since, so the longest running is the best guess.
        let rank = |id: &&NodeId| {
            (!last_known_eligible.contains(id), self.image.broker(**id).map(|broker| broker.epoch))
        };
        let candidates = replicas.iter().filter(|id| election == Election::Unclean && can_lead(id));
        match candidates.min_by_key(rank).copied() {
            Some(id) => {
                partition.leader = id;
                partition.isr = vec![id];
                partition.eligible.clear();
                partition.last_known_eligible.clear();
            }
            None => partition.leader = NodeId::NONE,
        }
    }
}

/// Takes the replicas that are not online out of the ISR. The election may bring one back to lead.
fn withdraw_unfit(partition: &mut Partition) {
    for id in partition.replicas.clone() {
        let health = partition.health_of(id);
        let Partition { isr, eligible, last_known_eligible, leader, .. } = partition;
        if health == ReplicaHealth::Online || !(isr.contains(&id) || eligible.contains(&id)) {
            continue;
        }
        isr.retain(|other| *other != id);
        if health == ReplicaHealth::Offline {
            eligible.extend((!eligible.contains(&id)).then_some(id));
            continue;
        }
        eligible.retain(|other| *other != id);
        if *leader == id {
            last_known_eligible.retain(|other| *other != id);
            last_known_eligible.insert(0, id);
        } else if !last_known_eligible.contains(&id) {
            last_known_eligible.push(id);
        }
    }
}

/// The old replicas go once the new ones are in sync, and enough stay to keep taking writes.
fn complete_if_ready(partition: &mut Partition, min_isr: usize) {
    let replicas = without(&partition.replicas, &partition.removing_replicas);
    let in_sync = without(&partition.isr, &partition.removing_replicas).len();
    let arrived = without(&partition.adding_replicas, &partition.isr).is_empty();
    if partition.is_reassigning() && arrived && in_sync >= min_isr.clamp(1, replicas.len().max(1)) {
        partition.replicas = replicas;
        partition.adding_replicas.clear();
        partition.removing_replicas.clear();
    }
}

pub(super) fn without(list: &[NodeId], taken: &[NodeId]) -> Vec<NodeId> {
    list.iter().copied().filter(|id| !taken.contains(id)).collect()
}
