//! Synchronous mirrors in the image, on their sources and where they run.

use ferry_wire::Offset;
use ferry_wire::mirror::DesiredState;

use super::{ClusterImage, Topic};
use crate::records::{AwaitedMirror, SyncMirror, TopicMirror};

impl Topic {
    /// The mirror that must have a record of the partition before it counts as committed.
    pub fn awaited_by(&self, partition: i32) -> Option<&AwaitedMirror> {
        self.awaited.as_deref().filter(|it| it.partitions.binary_search(&partition).is_ok())
    }
}

impl TopicMirror {
    pub fn sync_term(&self) -> Option<Offset> {
        (self.term > Offset(0)).then_some(self.term)
    }

    /// Returns whether a stop must still learn which of the topic's transactions to commit.
    pub fn awaits_conclusion(&self) -> bool {
        self.desired == DesiredState::Stopped
            && self.sync_term().is_some()
            && !self.conclusion.is_reached
    }
}

impl ClusterImage {
    /// The mirror on another cluster for which this one waits, or last did.
    pub fn sync_mirror(&self) -> Option<&SyncMirror> {
        self.sync_mirror.as_deref()
    }

    /// How many partitions wait for that mirror.
    pub fn awaiting_partition_count(&self) -> usize {
        self.topics().filter_map(|topic| topic.awaited.as_ref()).map(|it| it.partitions.len()).sum()
    }

    /// The term of one of this cluster's mirrors, if it has `mode=sync` and a running topic.
    pub fn sync_term(&self, mirror: &str) -> Option<Offset> {
        let mut topics = self.topics_of_mirror(mirror);
        topics.find(|(_, it)| it.desired != DesiredState::Stopped)?.1.sync_term()
    }
}
