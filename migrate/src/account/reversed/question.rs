//! What the reversed account is asked, and what the journal says about each topic.

use std::collections::BTreeMap;

use ferry_wire::TopicPartition;

use crate::code::Code;
use crate::journal::{Baseline, Cutover, History, Return};
use crate::playbook::Playbook;

pub struct Question<'a> {
    /// The whole playbook, as it is written.
    pub playbook: &'a Playbook,
    pub history: &'a History,
    /// The only wave that goes back, if not all do.
    pub wave: Option<&'a str>,
    /// Why the source refused to take something back, by its finding's code and group or topic.
    pub refusals: &'a BTreeMap<(Code, String), String>,
}

impl<'a> Question<'a> {
    fn waves(&self) -> Vec<Option<String>> {
        let waves = self.playbook.waves.iter().map(|wave| Some(wave.name.clone()));
        if self.playbook.waves.is_empty() { vec![None] } else { waves.collect() }
    }

    /// Of the waves that go back and have begun, the earliest first.
    pub fn cutovers(&self) -> impl Iterator<Item = (Option<String>, &'a Cutover)> {
        let chosen = self.waves().into_iter();
        let chosen = chosen.filter(|wave| self.wave.is_none() || wave.as_deref() == self.wave);
        chosen.filter_map(|wave| Some((wave.clone(), self.history.cutover_of(wave.as_ref())?)))
    }

    pub fn wave_of(&self, topic: &str) -> Option<String> {
        if let Some(back) = self.earlier_return(topic) {
            return back.wave.clone();
        }
        let (first, mut waves) = (TopicPartition::new(topic, 0), self.playbook.waves.iter());
        let taken = waves.clone().find(|wave| {
            let stop = self.history.cutover_of(Some(&wave.name)).and_then(|it| it.stop.as_ref());
            stop.is_some_and(|stop| stop.cuts.contains_key(&first))
        });
        taken.or_else(|| waves.find(|it| it.topics.names.matches(topic))).map(|it| it.name.clone())
    }

    pub fn cutover_of(&self, topic: &str) -> Option<&'a Cutover> {
        self.history.cutover_of(self.wave_of(topic).as_ref())
    }

    pub fn earlier_return(&self, topic: &str) -> Option<&'a Return> {
        self.history.returned.partitions.get(&TopicPartition::new(topic, 0))
    }

    pub fn is_rolled_back(&self, topic: &str) -> bool {
        self.cutover_of(topic).is_some_and(|it| it.rolled_back.is_some())
    }

    pub fn selects_topic(&self, topic: &str) -> bool {
        self.playbook.topics.names.matches(topic) || self.wave_of(topic).is_some()
    }

    /// Whether this rollback is about the topic.
    pub fn covers(&self, topic: &str) -> bool {
        self.selects_topic(topic)
            && (self.wave.is_none() || self.wave_of(topic).as_deref() == self.wave)
    }

    pub fn selects_group(&self, group: &str) -> bool {
        let waves = self.playbook.waves.iter().map(|wave| &wave.groups);
        waves.chain([&self.playbook.groups]).any(|filter| filter.names.matches(group))
    }

    /// The destination before the earliest promotion that goes back.
    pub fn baseline(&self) -> Option<&'a Baseline> {
        let promoted = self.cutovers().find_map(|(_, cutover)| cutover.baseline.as_ref());
        promoted.or(self.history.baseline.as_ref())
    }

    /// The destination before this topic's promotion.
    pub fn baseline_of(&self, topic: &str) -> Option<&'a Baseline> {
        let own = self.cutover_of(topic).and_then(|it| it.baseline.as_ref());
        own.or(self.history.baseline.as_ref())
    }

    /// Whether the destination had the topic before any promotion, and not from the mirror.
    /// `None` if the journal does not say.
    pub fn is_own(&self, topic: &str) -> Option<bool> {
        let cutovers =
            self.waves().into_iter().filter_map(|it| self.history.cutover_of(it.as_ref()));
        let baselines: Vec<_> = cutovers.filter_map(|it| it.baseline.as_ref()).collect();
        let first = baselines.first().copied().or(self.history.baseline.as_ref())?;
        let was_copied = baselines.iter().any(|it| it.copies.contains_key(topic));
        Some(first.own_topics.contains(topic) && !was_copied)
    }

    pub fn has_moved_groups(&self) -> bool {
        self.cutovers().any(|(_, it)| !it.moved_groups.is_empty())
            || self.history.cutover_of(None).is_some_and(|it| !it.moved_groups.is_empty())
    }
}
