//! What the two clusters had at one moment. `clusters` gathers it, and the account judges it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use ferry_client::{Configs, GroupDescription};
pub use ferry_mirror::fence::overrides;
use ferry_mirror::replay::Divergence;
pub use ferry_wire::mirror::LEASE_PROTOCOL_TYPE;

const WORKERS_SUFFIX: &str = ":workers";
use ferry_wire::security::Acl;
use ferry_wire::{NodeId, Offset, Timestamp, TopicId, TopicPartition};

use super::mirror::Mirror;
use crate::code::Code;
use crate::failure::Failure;
use crate::journal::{Bounds, ByPartition, Position};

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
    /// When the first request was sent, so nothing here is older.
    pub time: SystemTime,
    pub source: Seen<ClusterFacts>,
    /// It is read before the source, so that a copy never seems to be ahead.
    pub destination: Seen<ClusterFacts>,
    /// The destination's mirror of the playbook's name. It is empty if there is none.
    pub mirror: Mirror,
    /// Since the cut, the source has only aborted here what the stop aborted too.
    pub only_aborted: BTreeSet<TopicPartition>,
    /// The source's partitions that the brokers may have written back, and whether the last batches
    /// of each are a replay's.
    pub replayed: BTreeMap<TopicPartition, Seen<Option<Divergence>>>,
    /// It is `None` if the users were not asked for, or cannot be listed without a step that copies
    /// them.
    pub users: Option<Seen<Counterparts>>,
    pub quotas: Option<Seen<Counterparts>>,
}

/// Beyond the list of topics, it holds only what the query is about.
pub struct ClusterFacts {
    pub topics: BTreeMap<String, Seen<Topic>>,
    /// These topics exist, but this client may not describe them.
    pub hidden: Seen<BTreeSet<String>>,
    pub bounds: BTreeMap<TopicPartition, Seen<Bounds>>,
    /// The first record that is stamped later than the partition's cut, in topics that have no id.
    pub first_since_cut: BTreeMap<TopicPartition, Option<Offset>>,
    /// The offset and the time of the oldest record, in partitions that have been cut.
    pub first_records: BTreeMap<TopicPartition, (Offset, Timestamp)>,
    /// These are each topic's configs, as each of its leaders has them.
    pub configs: BTreeMap<String, Seen<BTreeMap<NodeId, Configs>>>,
    pub groups: Seen<BTreeMap<String, Seen<Group>>>,
    /// It is `None` if the cluster has no authorizer.
    pub acls: Seen<Option<BTreeSet<Acl>>>,
    /// Whether everyone may use what has no ACL, if the cluster lets that be found out.
    pub is_open_to_all: Option<bool>,
    /// These are each broker's configs. It is empty if this client may not see them.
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
pub type Counterparts = BTreeMap<String, Counterpart>;

#[derive(Debug, Clone, PartialEq)]
pub struct Counterpart {
    /// Changes whenever the source's value does, and is no secret. It is `None` if the source has
    /// none.
    pub version: Option<String>,
    pub destination: Comparison,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Comparison {
    Absent,
    Equal,
    Different,
    /// The destination has one, but the two cannot be compared.
    Present,
    /// Ferry has no such thing.
    Unsupported,
}

/// Partition counts, by topic.
pub type Topics = BTreeMap<String, usize>;

pub fn partitions_of(topics: &Topics) -> impl Iterator<Item = TopicPartition> {
    topics.iter().flat_map(|(topic, count)| {
        (0..).take(*count).map(|partition| TopicPartition::new(topic.as_str(), partition))
    })
}

pub fn value<'a>(configs: &'a Configs, key: &str) -> Option<&'a str> {
    configs.get(key)?.value.as_deref()
}

pub struct Disks {
    /// The size of each partition's largest replica, in bytes.
    pub sizes: BTreeMap<TopicPartition, u64>,
    /// The free space in bytes, summed over all brokers. Kafka tells it from 3.3 on.
    pub free: Option<u64>,
}

impl Disks {
    pub fn size_of(&self, is_wanted: impl Fn(&str) -> bool) -> u64 {
        let wanted = self.sizes.iter().filter(|(partition, _)| is_wanted(&partition.topic));
        wanted.map(|(_, size)| *size).fold(0, u64::saturating_add)
    }
}

pub(super) fn effective(configs: &Configs) -> BTreeMap<String, String> {
    configs.iter().filter_map(|(key, entry)| Some((key.clone(), entry.value.clone()?))).collect()
}

impl Unseen {
    pub(super) fn code(&self) -> Code {
        if self.is_denied { Code::Permission } else { Code::Unseen }
    }
}

impl From<Failure> for Unseen {
    fn from(failure: Failure) -> Self {
        Self { why: failure.message, is_denied: false, is_passing: failure.is_passing }
    }
}

/// The consumer group of a migration's workers. No migration's name has a colon.
pub fn workers_group(migration: &str) -> String {
    format!("{LEASE_PROTOCOL_TYPE}-{migration}{WORKERS_SUFFIX}")
}

/// Whether the group is a run's lock or that of its workers, and so no application.
pub fn is_own_group(name: &str, description: &GroupDescription) -> bool {
    description.protocol_type == LEASE_PROTOCOL_TYPE
        || (name.starts_with(LEASE_PROTOCOL_TYPE) && name.ends_with(WORKERS_SUFFIX))
}
