//! A shard's timers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

/// Keeps at most one deadline for each key, with the earliest always at hand.
#[derive(Debug)]
pub(crate) struct Deadlines<K> {
    by_key: BTreeMap<K, Instant>,
    by_time: BTreeSet<(Instant, K)>,
}

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Ord + Clone> Deadlines<K> {
    /// Replaces the key's deadline, if it had one.
    pub fn set(&mut self, key: K, at: Instant) {
        self.cancel(&key);
        self.by_key.insert(key.clone(), at);
        self.by_time.insert((at, key));
    }

    pub fn contains(&self, key: &K) -> bool {
        self.by_key.contains_key(key)
    }

    pub fn cancel(&mut self, key: &K) {
        if let Some((key, at)) = self.by_key.remove_entry(key) {
            self.by_time.remove(&(at, key));
        }
    }

    pub fn earliest(&self) -> Option<Instant> {
        self.by_time.first().map(|(at, _)| *at)
    }

    /// Takes the earliest key whose time has come.
    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        self.earliest().filter(|at| *at <= now)?;
        let (_, key) = self.by_time.pop_first()?;
        self.by_key.remove(&key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_a_keys_latest_deadline_fires() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut deadlines = Deadlines::default();
        deadlines.set("moved", at(1));
        deadlines.set("cancelled", at(2));
        deadlines.set("kept", at(3));
        deadlines.set("moved", at(4));
        deadlines.cancel(&"cancelled");
        assert_eq!(deadlines.pop_due(at(2)), None);
        assert_eq!(deadlines.pop_due(at(9)), Some("kept"));
        assert_eq!(deadlines.pop_due(at(9)), Some("moved"));
        assert_eq!(deadlines.earliest(), None);
    }
}
