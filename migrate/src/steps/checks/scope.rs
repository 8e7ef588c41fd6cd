//! What `verify_data` compares: each selected partition on both sides, and its cut if it has one.

use std::collections::BTreeMap;

use ferry_wire::TopicPartition;

use super::look;
use crate::clusters::Migration;
use crate::failure::Result;
use crate::finding::Finding;
use crate::journal::History;
use crate::judge::{Aspects, Kind, Pair};

pub struct ComparedPartitions {
    pub pairs: BTreeMap<TopicPartition, Pair>,
    /// What is wrong before any record is looked at.
    pub findings: Vec<Finding>,
    pub warnings: Vec<String>,
}

impl ComparedPartitions {
    pub async fn take(migration: &Migration<'_>, history: &History) -> Result<Self> {
        let account = look(migration, history, Aspects::NONE).await?;
        let findings = account.open_in(&[Kind::Topic, Kind::Partition]);
        Ok(Self { findings, warnings: account.warnings(), pairs: account.pairs })
    }

    pub fn is_at_cut(&self) -> bool {
        self.pairs.values().all(|pair| pair.cut.is_some())
    }
}
