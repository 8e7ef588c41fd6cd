//! The limits on the copying that a reassignment causes. Replicas in the ISR are never held back.

use std::time::Instant;

use ferry_metadata::config::list_items;
use ferry_replication::Throttle;
use ferry_wire::{NodeId, TopicPartition};
use parking_lot::Mutex;

use crate::node::Node;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Side {
    Leader,
    Follower,
}

#[derive(Default)]
pub(crate) struct Throttles([Mutex<Throttle>; 2]);

impl Throttles {
    pub fn allow(&self, side: Side) -> bool {
        self.0[side as usize].lock().allows(Instant::now())
    }

    pub fn record(&self, side: Side, bytes: usize, bytes_per_second: u64) {
        self.0[side as usize].lock().record(bytes, bytes_per_second, Instant::now());
    }
}

impl Node {
    /// The bytes per second that this broker's side of `follower`'s copy shares with others like it.
    pub fn throttled_rate(
        &self,
        side: Side,
        name: &TopicPartition,
        follower: NodeId,
    ) -> Option<u64> {
        let (replicas_key, rate_key) = match side {
            Side::Leader => {
                ("leader.replication.throttled.replicas", "leader.replication.throttled.rate")
            }
            Side::Follower => {
                ("follower.replication.throttled.replicas", "follower.replication.throttled.rate")
            }
        };
        let image = self.metadata.image();
        let topic = image.topic(&name.topic)?;
        let listed = topic.configs.get(replicas_key)?;
        let applies = lists_replica(listed, name, self.id())
            && !topic.partition(name.partition)?.isr.contains(&follower);
        applies.then(|| self.settings(&image).get(rate_key))
    }
}

/// Reads a `*.throttled.replicas` config.
pub(crate) fn lists_replica(list: &str, name: &TopicPartition, broker: NodeId) -> bool {
    let replica = format!("{}:{broker}", name.partition);
    list_items(list).any(|item| item == "*" || item == replica)
}
