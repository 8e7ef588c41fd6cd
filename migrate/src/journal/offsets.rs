//! Partitions' offsets and groups' positions. These names are part of the journal's format.

use std::collections::BTreeMap;

use ferry_wire::{Offset, TopicPartition};
use serde::{Deserialize, Serialize};

use super::stored::{ByPartition, Number};

/// A partition's offsets on one cluster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    #[serde(with = "Number")]
    pub start: Offset,
    /// The last stable offset. It is below `end` while a transaction is open, and never above it.
    #[serde(with = "Number")]
    pub stable: Offset,
    /// The high watermark: as far as consumers, and the mirror, can read.
    #[serde(with = "Number")]
    pub end: Offset,
    /// The leader's log end offset. It is past `end` while the leader has records that its
    /// followers lack, and never below it.
    #[serde(with = "Number")]
    pub written: Offset,
}

/// A group's committed offset in one partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position(#[serde(with = "Number")] pub Offset);

/// Each group's committed offsets.
pub type Positions = BTreeMap<String, ByPartition<Position>>;

pub fn position(positions: &Positions, group: &str, partition: &TopicPartition) -> Option<Offset> {
    Some(positions.get(group)?.get(partition)?.0)
}

/// The positions in `now` that `then` does not have.
pub fn commits_since<'a>(
    then: &Positions,
    now: &'a Positions,
) -> impl Iterator<Item = (&'a str, &'a TopicPartition, Offset)> {
    let each = now.iter().flat_map(|(group, offsets)| {
        offsets.iter().map(move |(partition, position)| (group.as_str(), partition, position.0))
    });
    each.filter(|(group, partition, offset)| position(then, group, partition) != Some(*offset))
}
