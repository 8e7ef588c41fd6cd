//! Which wave each topic is in.

use std::collections::HashMap;
use std::sync::Arc;

use ferry_mirror::{NameFilter, PatternLists};

/// The waves' `topics` and `groups`, as they are written.
#[derive(Debug)]
pub(super) struct Lists {
    /// These are the lists of the waves that have a `topics`.
    pub topics: PatternLists,
    /// These are the lists of the waves that have a `groups`.
    pub groups: PatternLists,
    /// The last wave's index, if it takes the rest.
    pub rest: Option<usize>,
    pub filters: Vec<Arc<NameFilter>>,
}

impl Lists {
    /// The indexes of the waves that match this topic, in the playbook's order.
    fn matching(&self, topic: &str) -> impl Iterator<Item = usize> {
        let is_excluded = self.filters.first().is_some_and(|it| it.exclude().find(topic).is_some());
        // The filter knows which topics must be named in full, and which are Kafka's own.
        let takes = |index: &usize| self.filters[*index].matches(topic);
        let listed = if is_excluded { Vec::new() } else { self.topics.matching(topic) };
        let listed = listed.into_iter().filter(move |it| !topic.starts_with("__") || takes(it));
        listed.chain(self.rest.into_iter().filter(takes))
    }
}

/// The waves' lists, with what the journal has settled. Waves are known by their indexes.
#[derive(Debug)]
pub(super) struct Owners {
    pub lists: Arc<Lists>,
    /// These topics stay with their wave, whatever the lists say.
    pub kept: HashMap<String, usize>,
    /// It says of each wave whether it has been cut, and so takes no further topic.
    pub is_cut: Vec<bool>,
}

impl Owners {
    pub fn new(lists: Lists) -> Self {
        let is_cut = vec![false; lists.filters.len()];
        Self { lists: Arc::new(lists), kept: HashMap::new(), is_cut }
    }

    pub fn of(&self, topic: &str) -> Option<usize> {
        let first = || self.lists.matching(topic).find(|index| !self.is_cut[*index]);
        self.kept.get(topic).copied().or_else(first)
    }
}
