//! The test's own record of what it has done to each cluster.

use std::collections::{BTreeMap, BTreeSet};

use crate::change::{Change, Side};
use crate::contents::{Contents, Key};

/// The playbook leaves out topics and groups whose names begin so.
pub const EXCLUDED: &str = "tmp";

pub fn is_selected(key: &Key) -> bool {
    !key.topic().into_iter().chain(key.group()).any(|name| name.starts_with(EXCLUDED))
}

#[derive(Debug, Default)]
pub struct Model {
    pub source: Contents,
    /// What the source had of each topic at its cut, and of the rest at the last cut.
    pub at_cut: Contents,
    /// What was cut over, with all that its new owners have done since.
    pub destination: Contents,
    /// What was made on the destination before it was in use.
    pub strays: Contents,
    /// What went from the destination with a whole topic or group, after the cut.
    pub destroyed: BTreeSet<Key>,
    /// Each topic that has been cut over, with the number of its wave.
    pub waves: BTreeMap<String, usize>,
    /// The mirror has been started.
    pub is_copying: bool,
    /// The last wave has been cut over.
    pub is_over: bool,
}

impl Model {
    pub fn is_cut(&self, topic: &str) -> bool {
        self.waves.contains_key(topic)
    }

    /// Whether applications use this on the destination by now.
    pub fn has_moved(&self, key: &Key) -> bool {
        self.is_over || key.topic().is_some_and(|topic| self.is_cut(topic))
    }

    /// A wave takes the topics whose names begin with `prefix`. The last one's is empty.
    pub fn cut(&mut self, wave: usize, prefix: &str) {
        let is_last = prefix.is_empty();
        let mut taken = self.source.0.clone();
        taken.retain(|key, _| is_selected(key) && !self.has_moved(key));
        taken.retain(|key, _| key.topic().map_or(is_last, |topic| topic.starts_with(prefix)));
        self.waves.extend(taken.keys().filter_map(Key::topic).map(|it| (it.to_owned(), wave)));
        self.at_cut.0.extend(taken.clone());
        self.destination.0.extend(taken);
        self.is_over = is_last;
    }

    pub fn apply(&mut self, side: Side, change: &Change) {
        if side == Side::Source {
            return self.source.apply(change);
        }
        let mut changed = self.destination.clone();
        changed.apply(change);
        if matches!(change, Change::Delete { .. } | Change::DeleteGroup { .. }) {
            let gone = self.destination.0.keys().filter(|key| !changed.has(key));
            self.destroyed.extend(gone.cloned());
        }
        let (moved, strays) = changed.0.into_iter().partition(|(key, _)| self.has_moved(key));
        self.destination.0 = moved;
        self.strays.0.extend::<BTreeMap<_, _>>(strays);
    }
}
