//! What the two clusters had at one moment. `observe` gathers it, and the account judges it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use ferry_client::{Configs, GroupDescription};
use ferry_wire::security::Acl;
use ferry_wire::{NodeId, Offset, Timestamp, TopicId, TopicPartition};

use crate::journal::{Bounds, ByPartition, Position};
use crate::migration::Mirror;

/// An answer, or why there is none. Silence is never an answer.
pub type Seen<T> = Result<T, Unseen>;

#[derive(Debug, Clone)]
pub struct Unseen {
    pub why: String,
    /// This client lacks a right.
    pub is_denied: bool,
    /// It may pass by itself, as when a broker restarts.
    pub is_passing: bool,
}

pub struct Facts {
    /// When the first question was put, so nothing here is older.
    pub time: SystemTime,
    pub source: Seen<Cluster>,
    /// It is read before the source, so that a copy never seems to be ahead.
    pub destination: Seen<Cluster>,
    /// The destination's mirror of the playbook's name. It is empty if there is none.
    pub mirror: Mirror,
    /// Partitions in which the source has, since the cut, only aborted what the stop aborted too.
    pub only_aborted: BTreeSet<TopicPartition>,
    /// Absent if they were not asked for, or cannot be listed without a step that copies them.
    pub users: Option<Seen<Copies>>,
    pub quotas: Option<Seen<Copies>>,
}

/// Beyond the list of topics, it holds only what the question is about.
pub struct Cluster {
    pub topics: BTreeMap<String, Seen<Topic>>,
    /// Topics that exist, but that this client may not describe.
    pub hidden: Seen<BTreeSet<String>>,
    pub bounds: BTreeMap<TopicPartition, Seen<Bounds>>,
    /// The first record that is stamped later than the partition's cut, in topics that have no id.
    pub first_since_cut: BTreeMap<TopicPartition, Option<Offset>>,
    /// The offset and the time of the oldest record, in partitions that have been cut.
    pub first_records: BTreeMap<TopicPartition, (Offset, Timestamp)>,
    /// Each topic's configs, as each of its leaders has them.
    pub configs: BTreeMap<String, Seen<BTreeMap<NodeId, Configs>>>,
    pub groups: Seen<BTreeMap<String, Seen<Group>>>,
    /// `None` if the cluster has no authorizer.
    pub acls: Seen<Option<BTreeSet<Acl>>>,
    /// Whether everyone may use what has no ACL, if the cluster lets that be found out.
    pub is_open_to_all: Option<bool>,
    /// Each broker's configs. It is empty if this client may not see them.
    pub brokers: Vec<Configs>,
}

#[derive(Debug, Clone, Copy)]
pub struct Topic {
    pub id: Option<TopicId>,
    pub partitions: usize,
    pub replicas: usize,
}

#[derive(Default)]
pub struct Group {
    pub description: GroupDescription,
    pub positions: ByPartition<Position>,
}

/// Credentials or quotas, by subject.
pub type Copies = BTreeMap<String, Copy>;

#[derive(Debug, Clone, PartialEq)]
pub struct Copy {
    /// Changes whenever the source's value does, and is no secret. `None` if the source has none.
    pub version: Option<String>,
    pub destination: Likeness,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Likeness {
    Absent,
    Equal,
    Different,
    /// The destination has one, but the two cannot be compared.
    Present,
    /// Ferry has no such thing.
    Unsupported,
}
