//! Which wave each topic is in.

use std::collections::HashMap;
use std::sync::Arc;

use ferry_mirror::{FilterError, NameFilter, PatternLists};

use super::wave::Wave;

/// The waves' `topics` and `groups`, as they are written.
#[derive(Debug)]
pub(super) struct Lists {
    /// Of the waves that have a `topics`.
    pub topics: PatternLists,
    /// Of the waves that have a `groups`.
    pub groups: PatternLists,
    /// The last wave's place, if it takes the rest.
    rest: Option<usize>,
    filters: Vec<Arc<NameFilter>>,
}

impl Lists {
    pub fn new(waves: &[Wave]) -> Result<Self, FilterError> {
        let all = || waves.iter().enumerate();
        let topics = all().filter(|(_, wave)| !wave.is_rest);
        let groups = all().filter(|(_, wave)| wave.lists_groups);
        Ok(Self {
            topics: PatternLists::new(topics.map(|(at, it)| (at, it.topics.patterns.include())))?,
            groups: PatternLists::new(groups.map(|(at, it)| (at, it.groups.patterns.include())))?,
            rest: waves.iter().position(|wave| wave.is_rest),
            filters: waves.iter().map(|wave| wave.topics.patterns.clone()).collect(),
        })
    }

    /// The places of the waves that match this topic, in the playbook's order.
    fn matching(&self, topic: &str) -> impl Iterator<Item = usize> {
        let is_excluded = self.filters.first().is_some_and(|it| it.exclude().find(topic).is_some());
        // The filter knows which topics must be named in full, and which are Kafka's own.
        let takes = |place: &usize| self.filters[*place].matches(topic);
        let listed = if is_excluded { Vec::new() } else { self.topics.matching(topic) };
        let listed = listed.into_iter().filter(move |it| !topic.starts_with("__") || takes(it));
        listed.chain(self.rest.into_iter().filter(takes))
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
        let is_cut = vec![false; lists.filters.len()];
        Self { lists: Arc::new(lists), kept: HashMap::new(), is_cut }
    }

    pub fn of(&self, topic: &str) -> Option<usize> {
        let first = || self.lists.matching(topic).find(|place| !self.is_cut[*place]);
        self.kept.get(topic).copied().or_else(first)
    }
}
