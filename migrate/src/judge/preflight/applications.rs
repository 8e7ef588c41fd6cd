//! The topics that one application uses together, and that must therefore move together.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ApplicationKind {
    Group,
    TransactionalId,
    Streams,
    Connect,
    Flink,
    SchemaRegistry,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Application {
    pub kind: ApplicationKind,
    pub name: String,
    pub topics: BTreeSet<String>,
    /// The group that its instances form, or in whose name they commit.
    pub group: Option<String>,
}

impl Application {
    /// A Streams application's id is also its group's.
    pub fn new(kind: ApplicationKind, name: String, topics: BTreeSet<String>) -> Self {
        let is_group = matches!(kind, ApplicationKind::Group | ApplicationKind::Streams);
        Self { kind, group: is_group.then(|| name.clone()), name, topics }
    }
}

impl fmt::Display for Application {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            ApplicationKind::Group => "group",
            ApplicationKind::TransactionalId => "transactional id",
            ApplicationKind::Streams => "the Streams application",
            ApplicationKind::Connect => "the Connect cluster of",
            ApplicationKind::Flink => "the Flink job with the transactional id prefix",
            ApplicationKind::SchemaRegistry => "the schema registry on",
        };
        write!(f, "{kind} {}", self.name)
    }
}

#[derive(Debug, Default)]
pub struct Applications {
    pub all: Vec<Application>,
    /// Each is a phrase for what may hide more applications.
    pub unseen: Vec<String>,
    pub electing: ElectingGroups,
}

/// The groups whose members are no consumers, each with whether it has any.
pub type ElectingGroups = BTreeMap<String, bool>;
