//! The limits on the copying that a reassignment causes. Replicas in the ISR are never held back.

use ferry_cluster::{MetadataCache, Settings};
use ferry_env::clock;
use ferry_metadata::config::{keys, list_items, topic_keys};
use ferry_wire::{NodeId, TopicPartition};
use parking_lot::Mutex;

use crate::rate_limiter::RateLimiter;

#[derive(Debug, Clone, Copy)]
pub enum ThrottleSide {
    Leader,
    Follower,
}

pub struct Throttles {
    id: NodeId,
    settings: Settings,
    metadata: MetadataCache,
    limiters: [Mutex<RateLimiter>; 2],
}

impl Throttles {
    pub(crate) fn new(id: NodeId, settings: Settings, metadata: MetadataCache) -> Self {
        Self { id, settings, metadata, limiters: Default::default() }
    }

    /// Returns whether this broker's side of `follower`'s copy counts toward the rate.
    pub fn applies(&self, side: ThrottleSide, name: &TopicPartition, follower: NodeId) -> bool {
        let key = match side {
            ThrottleSide::Leader => topic_keys::LEADER_REPLICATION_THROTTLED_REPLICAS,
            ThrottleSide::Follower => topic_keys::FOLLOWER_REPLICATION_THROTTLED_REPLICAS,
        };
        self.metadata.image().topic(&name.topic).is_some_and(|topic| {
            topic.configs.get(key.name()).is_some_and(|list| lists_replica(list, name, self.id))
                && topic.partition(name.partition).is_some_and(|it| !it.isr.contains(&follower))
        })
    }

    pub fn is_exceeded(&self, side: ThrottleSide) -> bool {
        let rate = self.settings.get(match side {
            ThrottleSide::Leader => keys::LEADER_REPLICATION_THROTTLED_RATE,
            ThrottleSide::Follower => keys::FOLLOWER_REPLICATION_THROTTLED_RATE,
        });
        !self.limiters[side as usize].lock().delay(rate, clock::instant()).is_zero()
    }

    pub fn record(&self, side: ThrottleSide, bytes: usize) {
        self.limiters[side as usize].lock().spend(bytes);
    }
}

/// Reads a `*.throttled.replicas` config.
pub fn lists_replica(list: &str, name: &TopicPartition, broker: NodeId) -> bool {
    let replica = format!("{}:{broker}", name.partition);
    list_items(list).any(|item| item == "*" || item == replica)
}
