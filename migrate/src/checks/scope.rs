//! What `verify_data` compares: each selected partition on both sides, and its cut if it has one.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::TopicPartition;

pub use crate::account::Pair;
use crate::account::{Aspects, Kind};
use crate::failure::{Finding, Result};
use crate::journal::History;
use crate::migration::Migration;

pub struct Scope {
    pub pairs: BTreeMap<TopicPartition, Pair>,
    /// What is wrong before any record is looked at.
    pub findings: Vec<Finding>,
    pub warnings: Vec<String>,
}

impl Scope {
    pub async fn take(migration: &Migration<'_>, history: &History) -> Result<Self> {
        let account = super::look(migration, history, Aspects::NONE).await?;
        let findings = account.open_in(&[Kind::Topic, Kind::Partition]);
        Ok(Self { findings, warnings: account.warnings(), pairs: account.pairs })
    }

    pub fn is_at_cut(&self) -> bool {
        self.pairs.values().all(|pair| pair.cut.is_some())
    }

    pub fn topics(&self) -> BTreeSet<&str> {
        self.pairs.keys().map(|place| &*place.topic).collect()
    }
}
