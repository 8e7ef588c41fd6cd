//! A set of partitions, named by topic id.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::fields::{Field, Reader, Writer};
use ferry_wire::{TopicId, WireError};

use crate::group::Topics;
use crate::group::embedded::NamedPartitions;

pub(super) type Partition = (TopicId, i32);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Partitions(pub BTreeSet<Partition>);

impl Partitions {
    /// Leaves out topics that do not exist.
    pub fn from_names(named: &NamedPartitions, topics: &Topics) -> Self {
        let known = named.iter().filter_map(|(name, it)| Some((topics.get(name)?.id, it)));
        known.flat_map(|(id, partitions)| partitions.iter().map(move |it| (id, *it))).collect()
    }

    /// Leaves out topics that do not exist.
    pub fn with_names(&self, topics: &Topics) -> NamedPartitions {
        let by_topic = self.by_topic().into_iter();
        by_topic.filter_map(|(id, it)| Some((topics.name_of(id)?.to_owned(), it))).collect()
    }

    pub fn by_topic(&self) -> BTreeMap<TopicId, Vec<i32>> {
        let mut by_topic = BTreeMap::<_, Vec<_>>::new();
        for (topic, partition) in &self.0 {
            by_topic.entry(*topic).or_default().push(*partition);
        }
        by_topic
    }
}

impl FromIterator<Partition> for Partitions {
    fn from_iter<I: IntoIterator<Item = Partition>>(partitions: I) -> Self {
        Self(partitions.into_iter().collect())
    }
}

impl Field for Partitions {
    fn write(&self, out: &mut Writer) {
        out.array(self.by_topic(), |out, (topic, partitions)| {
            out.put(&topic).put(&partitions).no_tags();
        });
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let mut all = BTreeSet::new();
        input.array(|input| {
            let topic: TopicId = input.get()?;
            all.extend(input.get::<Vec<i32>>()?.into_iter().map(|partition| (topic, partition)));
            input.skip_tags()
        })?;
        Ok(Self(all))
    }
}
