//! What groups need to know of the cluster's topics.

use std::collections::HashMap;
use std::sync::Arc;

use ferry_wire::{TopicId, TopicPartition};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TopicInfo {
    pub id: TopicId,
    pub partitions: i32,
}

/// The topics at one moment. All of a broker's shards share one.
#[derive(Debug, Default)]
pub struct Topics {
    by_name: HashMap<Arc<str>, TopicInfo>,
    names: HashMap<TopicId, Arc<str>>,
    /// The metadata log's offset when this was taken.
    pub(super) metadata_offset: i64,
}

impl Topics {
    pub fn new(
        metadata_offset: i64,
        topics: impl IntoIterator<Item = (Arc<str>, TopicInfo)>,
    ) -> Self {
        let by_name: HashMap<_, _> = topics.into_iter().collect();
        let names = by_name.iter().map(|(name, topic)| (topic.id, name.clone())).collect();
        Self { by_name, names, metadata_offset }
    }

    /// Returns whether `topics`, which has no name twice, lists exactly these.
    pub fn same_as<'a>(&self, topics: impl IntoIterator<Item = (&'a str, TopicInfo)>) -> bool {
        let matching = topics
            .into_iter()
            .try_fold(0, |count, (name, info)| (self.get(name) == Some(info)).then_some(count + 1));
        matching == Some(self.by_name.len())
    }

    pub(super) fn get(&self, name: &str) -> Option<TopicInfo> {
        self.by_name.get(name).copied()
    }

    pub(super) fn name_of(&self, id: TopicId) -> Option<&str> {
        self.names.get(&id).map(|name| &**name)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(|name| &**name)
    }

    /// The id of the partition's topic, if the partition exists.
    pub(super) fn id_for(&self, partition: &TopicPartition) -> Option<TopicId> {
        let topic = self.get(&partition.topic)?;
        (0..topic.partitions).contains(&partition.partition).then_some(topic.id)
    }
}
