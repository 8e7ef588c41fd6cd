//! What the account of a rollback is asked, and what the journal says about each topic.

use std::collections::BTreeMap;

use ferry_wire::TopicPartition;

use crate::code::Code;
use crate::journal::{Baseline, Cutover, History, Return};
use crate::playbook::{Playbook, Wave, covers};

pub struct RollbackQuery<'a> {
    /// The whole playbook, as it is written.
    pub playbook: &'a Playbook,
    pub history: &'a History,
    /// The only wave that goes back, if not all do.
    pub wave: Option<&'a str>,
    /// Why the source refused to take something back, by its finding's code and group or topic.
    pub refusals: &'a BTreeMap<(Code, String), String>,
    /// The wave of each topic that one has cut, or is at work on.
    taken: BTreeMap<&'a str, &'a str>,
    /// These are the waves that the journal knows, in the order of their promotions.
    waves: Vec<(&'a Option<String>, &'a Cutover)>,
    /// The destination before each promotion that there has ever been, the earliest first.
    baselines: Vec<(&'a Option<String>, &'a Baseline)>,
}

impl<'a> RollbackQuery<'a> {
    pub fn new(
        playbook: &'a Playbook,
        history: &'a History,
        wave: Option<&'a str>,
        refusals: &'a BTreeMap<(Code, String), String>,
    ) -> Self {
        let is_wave = |wave: &Option<String>| wave.is_some() || playbook.waves.is_empty();
        let mut waves: Vec<_> = history.parts().filter(|(wave, _)| is_wave(wave)).collect();
        waves.sort_by_key(|(_, cutover)| (cutover.stopped_at.is_none(), cutover.stopped_at));
        let stops =
            waves.iter().filter_map(|(wave, it)| Some((wave.as_deref()?, it.stop.as_ref()?)));
        let cut = stops.flat_map(|(wave, stop)| stop.cuts.keys().map(move |it| (&*it.topic, wave)));
        let taken = history.topics_under_way().chain(cut).collect();
        let former =
            history.former_baselines.iter().map(|it| (Some(it.stopped_at), &it.wave, &it.baseline));
        let latest = waves
            .iter()
            .filter_map(|(wave, it)| Some((it.stopped_at, *wave, it.baseline.as_ref()?)));
        let mut baselines = Vec::from_iter(former.chain(latest));
        baselines.sort_by_key(|(stopped_at, ..)| (stopped_at.is_none(), *stopped_at));
        let baselines = baselines.into_iter().map(|(_, wave, it)| (wave, it)).collect();
        Self { playbook, history, wave, refusals, taken, waves, baselines }
    }

    /// Returns the cutovers of the waves that go back and have begun, the earliest first.
    pub fn cutovers(&self) -> impl Iterator<Item = (Option<String>, &'a Cutover)> {
        let chosen = self.waves.iter().filter(|(wave, _)| self.goes_back(wave));
        chosen.map(|(wave, cutover)| ((*wave).clone(), *cutover))
    }

    pub fn goes_back(&self, wave: &Option<String>) -> bool {
        covers(self.wave, wave.as_ref())
    }

    pub fn wave_of(&self, topic: &str) -> Option<String> {
        if let Some(back) = self.earlier_return(topic) {
            return back.wave.clone();
        }
        // A topic that was in use here before the last wave came is not that wave's by default.
        let was_here = |wave: &Wave| {
            let baseline = self.history.part(Some(&wave.name)).baseline.as_ref();
            wave.is_rest && baseline.is_some_and(|it| it.own_topics.contains(topic))
        };
        let written =
            || self.playbook.wave_of(topic).filter(|it| !was_here(it)).map(|wave| &*wave.name);
        self.taken.get(topic).copied().or_else(written).map(str::to_owned)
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
        self.playbook.topics.matches(topic) || self.wave_of(topic).is_some()
    }

    /// Whether this rollback is about the topic.
    pub fn covers(&self, topic: &str) -> bool {
        self.selects_topic(topic) && (self.wave.is_none() || self.goes_back(&self.wave_of(topic)))
    }

    /// The destination before the earliest promotion that goes back.
    pub fn baseline(&self) -> Option<&'a Baseline> {
        let promoted = self.baselines.iter().find(|(wave, _)| self.goes_back(wave));
        promoted.map(|it| it.1).or(self.history.baseline.as_ref())
    }

    /// The destination before this topic's promotion.
    pub fn baseline_of(&self, topic: &str) -> Option<&'a Baseline> {
        let own = self.cutover_of(topic).and_then(|it| it.baseline.as_ref());
        own.or(self.history.baseline.as_ref())
    }

    /// Whether the destination had the topic before any promotion, and not from the mirror. It is
    /// `None` if the journal does not say.
    pub fn is_own(&self, topic: &str) -> Option<bool> {
        let mut baselines = self.baselines.iter().map(|it| it.1);
        let first = baselines.clone().next().or(self.history.baseline.as_ref())?;
        Some(first.own_topics.contains(topic) && !baselines.any(|it| it.copies.contains_key(topic)))
    }

    pub fn has_moved_groups(&self) -> bool {
        self.cutovers().any(|(_, it)| !it.moved_groups.is_empty())
            || self.history.cutover_of(None).is_some_and(|it| !it.moved_groups.is_empty())
    }
}
