//! What a preflight has measured.

use std::collections::{BTreeMap, BTreeSet};

use ferry_client::{ClientError, Configs, GroupDescription, Metadata};
use ferry_wire::security::Acl;

use super::applications::Applications;
use crate::failure::{Failure, Result};
use crate::journal::{Bounds, ByPartition, History};
use crate::judge::Account;
use crate::judge::facts::{Disks, Topics};
use crate::judge::progress::Transactions;
use crate::judge::rollback::SourceAbilities;
use crate::playbook::{Playbook, Wave};

/// A cluster's ACLs, or `None` if it has no authorizer. It is empty also if this client may not see
/// the ACLs.
pub type Acls = Option<BTreeSet<Acl>>;

pub struct PreflightFacts<'a> {
    /// The playbook as the wave that is examined sees it.
    pub playbook: &'a Playbook,
    pub history: &'a History,
    /// The whole playbook, in which each wave has the topics that the journal gives it.
    pub settled: Playbook,
    /// The only wave whose torn applications are reported, if there is one.
    pub wave: Option<&'a String>,
    pub source: Metadata,
    pub destination: Metadata,
    /// The topics that are selected on the source, and have yet to move.
    pub topics: Topics,
    /// The topics that stand promoted, so that nothing can keep them from moving.
    pub moved: BTreeSet<String>,
    /// The configs of `topics`. A topic whose configs this client may not see is missing.
    pub configs: BTreeMap<String, Configs>,
    /// The topics that this migration has taken up already.
    pub begun: BTreeSet<String>,
    pub source_disks: Option<Disks>,
    /// The destination's free space in bytes, if it tells.
    pub free_space: Option<u64>,
    pub access: Access,
    pub contents: Contents,
    pub settings: Settings,
    pub abilities: SourceAbilities,
    /// This client may not write these topics on the source, as a rollback would have to.
    pub unwritable: BTreeSet<String>,
    pub passage: Passage,
    /// It is empty if no wave is left to move.
    pub applications: Applications,
    /// The account of what would be lost or laid open if the copy began now.
    pub account: Account,
}

/// Whether `mirror_back` would get through the source's fence.
#[derive(PartialEq, Eq)]
pub enum Passage {
    /// That is also so if the playbook has no such step, or no fence of ACLs.
    Free,
    Barred,
    Untried,
}

/// What can be reached and read on the source.
pub struct Access {
    /// It has each broker's newest versions of Fetch and Metadata, or why it cannot be reached from
    /// here.
    pub versions: Vec<std::result::Result<(i16, i16), ClientError>>,
    /// It maps each address of the source to the destination's brokers that cannot use it, and why.
    pub blocked: BTreeMap<String, Vec<(String, String)>>,
    /// It is `None` if this client may not list groups, and has `None` for one that it may not
    /// describe.
    pub groups: Option<BTreeMap<String, Option<GroupDescription>>>,
}

/// What the selected topics hold.
pub struct Contents {
    /// The offsets of each partition that has a leader.
    pub bounds: ByPartition<Bounds>,
    /// It has `None` for a topic that this client may not read.
    pub samples: BTreeMap<String, Option<BatchTraits>>,
    pub open_transactions: Transactions,
    /// The groups that keep offsets in ZooKeeper, each with its topics.
    pub zookeeper_groups: Result<BTreeMap<String, Vec<String>>>,
}

/// What the first and the last batch of a topic's longest partition show.
#[derive(Default)]
pub struct BatchTraits {
    pub has_old_format: bool,
    pub has_transactions: bool,
}

/// What the brokers are set up with, and what the playbook's steps will need.
pub struct Settings {
    /// The configs of one broker of the source, and of one of the destination.
    pub brokers: [Configs; 2],
    pub acls: [Acls; 2],
    /// Why the source does not give its quotas, if the playbook copies them.
    pub quotas_refusal: Option<Refusal>,
    /// Why the source does not give its SCRAM users, if the playbook copies them.
    pub users_refusal: Option<Refusal>,
    /// The program of each hook that cannot be executed, by the step's number.
    pub missing_hooks: BTreeMap<usize, String>,
}

pub enum Refusal {
    /// The source is too old to have the call.
    Unsupported,
    /// This client lacks a right. It holds the error's message.
    Denied(String),
    /// They are kept in ZooKeeper, and cannot be read there.
    InZooKeeper(Failure),
}

impl PreflightFacts<'_> {
    pub(super) fn has_moved(&self, wave: &Wave) -> bool {
        self.history.part(Some(&wave.name)).promotion().is_some()
    }
}
