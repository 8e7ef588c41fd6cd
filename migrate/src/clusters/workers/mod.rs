//! What `migrate worker` keeps on the destination: a consumer group and a compacted topic.
//!
//! Each partition of that topic stands for a share of the migration's partitions, and holds their
//! results. The workers subscribe to it, so the group gives each share to one of them.

mod membership;
mod results;

use ferry_wire::TopicPartition;
use twox_hash::XxHash3_64;

use super::migration::Migration;
use crate::failure::Result;
use crate::judge::workers_group;

pub use membership::Membership;
pub use results::{Results, WorkerResult};

/// It divides evenly among most numbers of workers.
pub const SHARES: i32 = 24;

/// A topic's partitions fall to the shares in turn, as the shares do to the workers.
pub fn share_of(partition: &TopicPartition) -> i32 {
    let first = XxHash3_64::oneshot(partition.topic.as_bytes()) % SHARES as u64;
    (first as i32 + partition.partition.rem_euclid(SHARES)) % SHARES
}

/// No pattern selects a name that begins with two underscores by accident.
fn results_topic(migration: &str) -> String {
    format!("__ferry_proof_{migration}")
}

impl Migration<'_> {
    /// Ask only if there are [`Results`], since the group needs a right of its own.
    pub async fn count_workers(&self) -> Result<usize> {
        let group = [workers_group(&self.playbook.name)];
        let described = self.destination.client.describe_groups(&group).await.all();
        let described = described.map_err(|error| self.destination.failure(error))?;
        Ok(described.values().map(|group| group.members.len()).sum())
    }
}
