//! Everything that a cluster holds, as one flat map, and what each change does to it.

use std::collections::BTreeMap;
use std::ops::Range;

use ferry_wire::security::{Acl, QuotaEntity};
use ferry_wire::{Timestamp, TopicPartition};

use crate::change::{self, Change};

pub const QUOTA: &str = "producer_byte_rate";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Topic(String),
    /// Its value is the log start offset.
    Partition(TopicPartition),
    Record(TopicPartition, i64),
    Position(String, TopicPartition),
    /// A topic's override.
    Config(String, String),
    Acl(Acl),
    Quota(QuotaEntity, String),
    User(String),
}

impl Key {
    /// `None` for what belongs to the whole cluster.
    pub fn topic(&self) -> Option<&str> {
        match self {
            Self::Topic(topic) | Self::Config(topic, _) => Some(topic),
            Self::Partition(place) | Self::Record(place, _) | Self::Position(_, place) => {
                Some(&place.topic)
            }
            Self::Acl(_) | Self::Quota(..) | Self::User(_) => None,
        }
    }

    pub fn group(&self) -> Option<&str> {
        match self {
            Self::Position(group, _) => Some(group),
            _ => None,
        }
    }
}

pub fn record_text(key: &str, value: &str, timestamp: Timestamp) -> String {
    format!("{key}={value} at {}", timestamp.0)
}

#[derive(Debug, Clone, Default)]
pub struct Contents(pub BTreeMap<Key, String>);

impl Contents {
    pub fn set(&mut self, key: Key, value: impl ToString) {
        self.0.insert(key, value.to_string());
    }

    pub fn has(&self, key: &Key) -> bool {
        self.0.contains_key(key)
    }

    pub fn has_topic(&self, topic: &str) -> bool {
        self.has(&Key::Topic(topic.to_owned()))
    }

    pub fn has_group(&self, group: &str) -> bool {
        self.0.keys().any(|key| key.group() == Some(group))
    }

    pub fn number(&self, key: &Key) -> Option<i64> {
        self.0.get(key).map(|value| value.parse().unwrap())
    }

    pub fn places(&self) -> impl Iterator<Item = &TopicPartition> {
        self.0.keys().filter_map(|key| match key {
            Key::Partition(place) => Some(place),
            _ => None,
        })
    }

    pub fn partition_count(&self, topic: &str) -> i32 {
        self.places().filter(|place| *place.topic == *topic).count() as i32
    }

    /// The offsets of a partition's records. No log here has gaps.
    pub fn offsets(&self, place: &TopicPartition) -> Range<i64> {
        let start = self.number(&Key::Partition(place.clone())).unwrap_or(0);
        let records = Key::Record(place.clone(), 0)..Key::Record(place.clone(), i64::MAX);
        start..start + self.0.range(records).count() as i64
    }

    pub fn apply(&mut self, change: &Change) {
        match change.clone() {
            Change::Create { topic, partitions } | Change::Grow { topic, partitions } => {
                for index in self.partition_count(&topic)..partitions {
                    self.set(Key::Partition(TopicPartition::new(&*topic, index)), 0);
                }
                self.set(Key::Topic(topic), "");
            }
            Change::Delete { topic } => self.0.retain(|key, _| key.topic() != Some(&topic)),
            Change::Write { place, serials } => {
                for (offset, serial) in (self.offsets(&place).end..).zip(serials) {
                    let (key, value, time) = change::record(serial);
                    self.set(Key::Record(place.clone(), offset), record_text(&key, &value, time));
                }
            }
            Change::Join { .. } => {}
            Change::Commit { group, place, offset } => {
                self.set(Key::Position(group, place), offset);
            }
            Change::DeleteGroup { group } => self.0.retain(|key, _| key.group() != Some(&group)),
            Change::Trim { place, before } => {
                for offset in self.offsets(&place).start..before {
                    self.0.remove(&Key::Record(place.clone(), offset));
                }
                self.set(Key::Partition(place), before);
            }
            Change::Alter { topic, key, value } => self.put(Key::Config(topic, key.into()), value),
            Change::Grant(acl) => self.set(Key::Acl(acl), ""),
            Change::Revoke(acl) => drop(self.0.remove(&Key::Acl(acl))),
            Change::Quota { user, rate } => {
                self.put(Key::Quota(QuotaEntity::user(&user), QUOTA.into()), rate);
            }
            Change::AddUser { user } => self.set(Key::User(user), ""),
        }
    }

    /// Sets the key, or removes it.
    pub fn put(&mut self, key: Key, value: Option<impl ToString>) {
        match value {
            Some(value) => self.set(key, value),
            None => drop(self.0.remove(&key)),
        }
    }
}
