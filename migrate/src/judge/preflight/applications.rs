//! The topics that one application uses together, and that must therefore move together.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ApplicationKind {
    Group,
    TransactionalId,
    Streams,
    Connect,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Application {
    pub kind: ApplicationKind,
    pub name: String,
    pub topics: BTreeSet<String>,
}

impl Application {
    /// A Streams application's id is also its group's.
    pub fn group(&self) -> Option<&str> {
        matches!(self.kind, ApplicationKind::Group | ApplicationKind::Streams).then_some(&self.name)
    }
}

impl fmt::Display for Application {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            ApplicationKind::Group => "group",
            ApplicationKind::TransactionalId => "transactional id",
            ApplicationKind::Streams => "the Streams application",
            ApplicationKind::Connect => "the Connect cluster of",
        };
        write!(f, "{kind} {}", self.name)
    }
}

#[derive(Debug, Default)]
pub struct Applications {
    pub all: Vec<Application>,
    /// Each is a phrase for what may hide more applications.
    pub unseen: Vec<String>,
}
