//! What one look at one cluster has shown of its clients.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use ferry_client::GroupMember;
use ferry_wire::clients::{ClientIdentity, UseKind};
use ferry_wire::{Offset, ProducerId, Timestamp, TopicPartition};
use serde::Serialize;

use crate::playbook::Side;

/// The offsets of each partition, from its oldest record to its high watermark.
pub type Extents = BTreeMap<TopicPartition, Range<Offset>>;

#[derive(Debug, Clone)]
pub struct Observation {
    pub side: Side,
    pub time: Timestamp,
    /// The time since the look before, over which rates are measured.
    pub watched: Option<Duration>,
    /// If it is false, a gap says why, and all else is empty.
    pub is_reached: bool,
    pub extents: Extents,
    /// The wanted topics of which some partition did not answer.
    pub unseen_topics: BTreeSet<String>,
    /// It has each wanted topic that a client may have written.
    pub writes: BTreeMap<String, Writes>,
    pub groups: BTreeMap<String, GroupActivity>,
    pub transactional_ids: BTreeMap<String, TransactionalId>,
    pub connections: BTreeMap<ClientIdentity, Connections>,
    pub gaps: Vec<Gap>,
}

/// When something was last done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LastUse {
    pub time: Option<Timestamp>,
    /// It was done since the look before, or is under way. No other machine's clock decides this.
    pub is_current: bool,
}

impl LastUse {
    pub fn at(time: Timestamp) -> Self {
        Self { time: (time.0 > 0).then_some(time), is_current: false }
    }

    pub fn current(now: Timestamp) -> Self {
        Self { time: Some(now), is_current: true }
    }

    pub fn add(&mut self, other: Self) {
        self.time = self.time.max(other.time);
        self.is_current |= other.is_current;
    }

    pub fn latest(uses: impl IntoIterator<Item = Self>) -> Self {
        let mut latest = Self::default();
        uses.into_iter().for_each(|it| latest.add(it));
        latest
    }
}

#[derive(Debug, Clone, Default)]
pub struct Writes {
    pub last: LastUse,
    /// The rate in records a second is known once there have been two looks.
    pub per_second: Option<f64>,
    /// `None` stands for all producers that have no id.
    pub producers: BTreeMap<Option<ProducerId>, ProducerActivity>,
    /// The topic had records, and retention has removed them all.
    pub is_emptied: bool,
    /// By partition, the latest unbroken run of markers that was read. A commit is not one of them.
    pub markers: BTreeMap<i32, Range<Offset>>,
}

impl Writes {
    /// A partition's `end`, less the markers that lie just before it.
    pub fn end_of_records(&self, partition: i32, end: Offset) -> Offset {
        self.markers.get(&partition).filter(|it| it.end >= end).map_or(end, |it| it.start)
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct ProducerActivity {
    pub last: LastUse,
    /// This is its share of the topic's rate, by the batches that were read.
    pub per_second: Option<f64>,
}

#[derive(Debug, Clone, Default)]
pub struct GroupActivity {
    pub state: String,
    pub members: Vec<GroupMember>,
    pub positions: BTreeMap<TopicPartition, Offset>,
    /// It has each topic on which it has positions, with its last commit that no mirror made.
    pub commits: BTreeMap<String, LastUse>,
}

impl GroupActivity {
    pub fn topics(&self) -> BTreeSet<&String> {
        let subscribed = self.members.iter().flat_map(|member| member.topics.iter().flatten());
        subscribed.chain(self.commits.keys()).collect()
    }

    pub fn runs_without_topics(&self) -> bool {
        !self.members.is_empty() && self.topics().is_empty()
    }
}

#[derive(Debug, Clone, Default)]
pub struct TransactionalId {
    pub producer_id: ProducerId,
    pub is_open: bool,
    pub last: LastUse,
    /// The topics that it is known to have written. Those of an open transaction are current.
    pub topics: BTreeMap<String, LastUse>,
}

/// What the connections of one identity have done, on all of Ferry's brokers.
#[derive(Debug, Clone, Default)]
pub struct Connections {
    pub open: i32,
    pub last: LastUse,
    pub uses: BTreeMap<(UseKind, String), LastUse>,
}

impl Connections {
    pub fn used(&self, kind: UseKind) -> impl Iterator<Item = (&String, LastUse)> {
        let from = self.uses.range((kind, String::new())..);
        from.take_while(move |(key, _)| key.0 == kind).map(|(key, last)| (&key.1, *last))
    }
}

/// Something that could not be seen.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Gap {
    pub cluster: Side,
    pub cause: Cause,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// No such cluster tells it, or it would cost too much to find out.
    Limit,
    /// This client lacks a right, and knows less of the clients for that.
    Denied,
    /// A call failed, so a client that is at work may be missing from the list.
    Failed,
}
