//! When the active controller last heard from each broker. A new controller starts every session afresh.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ferry_wire::NodeId;

use crate::ClusterImage;

#[derive(Debug)]
pub struct Sessions {
    timeout: Duration,
    active_since: Instant,
    last_contact: HashMap<NodeId, Instant>,
}

impl Sessions {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self { timeout, active_since: now, last_contact: HashMap::new() }
    }

    pub fn heard_from(&mut self, broker: NodeId, now: Instant) {
        self.last_contact.insert(broker, now);
    }

    pub fn silent_since(&self, broker: NodeId) -> Instant {
        *self.last_contact.get(&broker).unwrap_or(&self.active_since)
    }

    fn expiry(&self, broker: NodeId) -> Instant {
        self.silent_since(broker) + self.timeout
    }

    pub fn is_alive(&self, broker: NodeId, now: Instant) -> bool {
        now < self.expiry(broker)
    }

    /// The brokers to fence, the longest silent first: it has the least of the log.
    pub fn expired(&self, image: &ClusterImage, now: Instant) -> Vec<NodeId> {
        let mut silent: Vec<_> = image
            .live_brokers()
            .map(|broker| broker.id)
            .filter(|id| !self.is_alive(*id, now))
            .collect();
        silent.sort_by_key(|id| self.expiry(*id));
        silent
    }

    pub fn next_expiry(&self, image: &ClusterImage) -> Option<Instant> {
        image.live_brokers().map(|broker| self.expiry(broker.id)).min()
    }
}
