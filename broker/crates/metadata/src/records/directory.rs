//! The folder that a partition's record names for each replica (KIP-858), and what that says of it.
//!
//! Kafka takes a replica for offline if its folder is not one of its broker's. Two reserved ids let
//! a broker say so of one replica, and take it back once the replica is sound.

use ferry_wire::NodeId;
use uuid::Uuid;

use super::Partition;

/// Kafka's mark for a replica whose broker has several folders and chooses among them itself.
pub(crate) const UNASSIGNED: Uuid = Uuid::from_u128(1);
/// Kafka's mark for a replica in a failed folder that its broker cannot name.
const LOST: Uuid = Uuid::from_u128(2);
/// The last of the ids that Kafka reserves. It gives it no meaning.
const OFFLINE: Uuid = Uuid::from_u128(99);

/// How fit a replica is, from the best to the worst. Only an online replica may join an ISR.
/// Another leads only while no online one could.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReplicaHealth {
    #[default]
    Online,
    /// It has all that it had, but its folder takes no writes.
    Offline,
    /// It may lack records that it has acknowledged.
    Lost,
}

impl ReplicaHealth {
    /// Returns the id to record for a replica of this health that lies in `folder`.
    pub fn directory(self, folder: Uuid) -> Uuid {
        match self {
            Self::Online => folder,
            Self::Offline => OFFLINE,
            Self::Lost => LOST,
        }
    }
}

impl Partition {
    pub(crate) fn directory_of(&self, replica: NodeId) -> Option<Uuid> {
        self.directories.get(self.replicas.iter().position(|id| *id == replica)?).copied()
    }

    /// Returns whether the record names a folder for the replica, and another than this one.
    pub fn is_said_to_be_outside(&self, replica: NodeId, folder: Uuid) -> bool {
        self.directory_of(replica).is_some_and(|named| named > OFFLINE && named != folder)
    }

    pub fn health_of(&self, replica: NodeId) -> ReplicaHealth {
        match self.directory_of(replica) {
            Some(OFFLINE) => ReplicaHealth::Offline,
            Some(LOST) => ReplicaHealth::Lost,
            _ => ReplicaHealth::Online,
        }
    }

    /// Returns whether a replica that has just started must not lead before it has compared its log
    /// with the others': it is known to have lost records, or it may lead although it is not known
    /// whole.
    pub fn doubts(&self, replica: NodeId) -> bool {
        let is_last_resort =
            self.last_known_eligible.contains(&replica) && !self.eligible.contains(&replica);
        self.health_of(replica) == ReplicaHealth::Lost
            || (is_last_resort && self.replicas.len() > 1)
    }

    pub fn is_online(&self, replica: NodeId) -> bool {
        self.health_of(replica) == ReplicaHealth::Online
    }
}
