//! Which wave each topic is in.

use std::collections::HashMap;
use std::sync::Arc;

use ferry_mirror::{NameFilter, Patterns};

/// The waves' `topics`, as they are written.
#[derive(Debug)]
pub(super) struct Lists {
    /// The playbook's `exclude`.
    exclude: Patterns,
    waves: Vec<Arc<NameFilter>>,
}

impl Lists {
    pub fn new(exclude: Patterns, waves: Vec<Arc<NameFilter>>) -> Self {
        Self { exclude, waves }
    }

    /// The places of the waves that match this topic, in the playbook's order.
    fn matching(&self, topic: &str) -> impl Iterator<Item = usize> {
        let is_excluded = self.exclude.find(topic).is_some_and(|it| it != "__.*");
        let waves = self.waves.iter().enumerate().filter(move |_| !is_excluded);
        waves.filter(move |(_, names)| names.matches(topic)).map(|(place, _)| place)
    }
}

/// The waves' lists, with what the journal has settled. Waves are known by their places.
#[derive(Debug)]
pub(super) struct Owners {
    pub lists: Arc<Lists>,
    /// Topics that stay with their wave, whatever the lists say.
    pub kept: HashMap<String, usize>,
    /// For each wave, whether it has been cut, and so takes no further topic.
    pub is_cut: Vec<bool>,
}

impl Owners {
    pub fn new(lists: Lists) -> Self {
        let is_cut = vec![false; lists.waves.len()];
        Self { lists: Arc::new(lists), kept: HashMap::new(), is_cut }
    }

    pub fn of(&self, topic: &str) -> Option<usize> {
        let first = || self.lists.matching(topic).find(|place| !self.is_cut[*place]);
        self.kept.get(topic).copied().or_else(first)
    }
}
