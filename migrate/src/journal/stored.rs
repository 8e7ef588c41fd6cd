//! How the wire's types are written in the journal.

use std::collections::BTreeMap;

use ferry_wire::{Offset, TopicPartition};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// It lets `#[serde(with = "Number")]` write an offset as a plain number.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Offset")]
pub struct Number(pub i64);

/// A value for each partition, written as `{"topic": {"0": value}}`.
#[derive(Debug, Clone, PartialEq)]
pub struct ByPartition<T>(pub BTreeMap<TopicPartition, T>);

impl<T> Default for ByPartition<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> std::ops::Deref for ByPartition<T> {
    type Target = BTreeMap<TopicPartition, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> FromIterator<(TopicPartition, T)> for ByPartition<T> {
    fn from_iter<I: IntoIterator<Item = (TopicPartition, T)>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl<T: Serialize> Serialize for ByPartition<T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut topics = BTreeMap::<&str, BTreeMap<i32, &T>>::new();
        for (partition, value) in &self.0 {
            topics.entry(&partition.topic).or_default().insert(partition.partition, value);
        }
        topics.serialize(out)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for ByPartition<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut values = BTreeMap::new();
        for (topic, partitions) in BTreeMap::<String, BTreeMap<i32, T>>::deserialize(input)? {
            for (partition, value) in partitions {
                values.insert(TopicPartition::new(topic.as_str(), partition), value);
            }
        }
        Ok(Self(values))
    }
}

pub type Overrides = BTreeMap<String, String>;
