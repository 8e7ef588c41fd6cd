//! What the account is asked, and so what each topic is expected to be by now.

use std::collections::{BTreeMap, BTreeSet};

use ferry_mirror::Verdict;
use ferry_wire::TopicPartition;

use super::mirror::Mirror;
use crate::journal::{Cut, Cutover, History};
use crate::playbook::{Action, Playbook, covers};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// Nothing is copied yet, so only what would be lost or opened counts.
    Start,
    /// The applications of the current wave are about to be stopped.
    Pause,
    /// The current wave is about to be made writable.
    Promotion,
    /// A check that was asked for by name. It judges the current wave alone, and takes any
    /// difference for one, even if `force` or the destination's owner made it.
    Check,
    /// `verify_retired` is about to say whether the old cluster can go.
    Retirement,
    End,
}

/// What to look at besides topics and partitions. The account as such takes all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Aspects {
    pub groups: bool,
    pub configs: bool,
    pub access: bool,
    pub identity: bool,
}

impl Aspects {
    pub const ALL: Self = Self { groups: true, configs: true, access: true, identity: true };
    pub const NONE: Self = Self { groups: false, configs: false, access: false, identity: false };
}

/// Which waves an account judges. What belongs to no topic counts for every wave.
#[derive(Debug, Clone)]
pub enum Focus {
    /// It judges every wave but these, which other processes are changing just now.
    AllBut(BTreeSet<String>),
    Only(String),
}

impl Default for Focus {
    fn default() -> Self {
        Self::AllBut(BTreeSet::new())
    }
}

impl Focus {
    pub fn takes(&self, wave: Option<&String>) -> bool {
        match self {
            Self::AllBut(others) => wave.is_none_or(|wave| !others.contains(wave)),
            Self::Only(only) => wave == Some(only),
        }
    }

    pub fn is_partial(&self) -> bool {
        !matches!(self, Self::AllBut(others) if others.is_empty())
    }
}

pub struct Query<'a> {
    /// The whole playbook, in which each wave that has been cut has just the topics that it took.
    pub playbook: Playbook,
    pub history: &'a History,
    pub occasion: Occasion,
    pub aspects: Aspects,
    /// The current wave.
    pub wave: Option<String>,
    pub focus: Focus,
    cuts: BTreeMap<&'a str, BTreeMap<i32, Cut>>,
    /// These topics have gone back to the source, and are not mirrored again yet.
    rolled_back: BTreeSet<&'a str>,
    /// The waves whose copy the playbook has paused.
    paused: BTreeSet<Option<String>>,
    is_over: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Stage {
    /// Kafka's own topics, and those of waves that are not judged.
    Outside,
    /// The playbook leaves the topic out. The reason is a phrase to follow its name.
    Excluded(String),
    Waiting,
    /// The source is the cluster to use again, and the topic waits to be moved anew.
    RolledBack,
    Copying,
    Promoting,
    Cut,
    /// It is selected, and no promotion is left that would take it.
    Missed,
}

impl Stage {
    pub fn is_selected(&self) -> bool {
        !matches!(self, Self::Outside | Self::Excluded(_))
    }

    pub fn is_compared(&self) -> bool {
        matches!(self, Self::Copying | Self::Promoting | Self::Cut)
    }
}

impl<'a> Query<'a> {
    pub fn new(whole: &Playbook, history: &'a History, occasion: Occasion) -> Self {
        let mut cuts = BTreeMap::<_, BTreeMap<_, _>>::new();
        let promotions = history.cutovers().filter_map(Cutover::promotion);
        for (partition, cut) in promotions.flat_map(|stop| stop.cuts.iter()) {
            cuts.entry(&*partition.topic).or_default().insert(partition.partition, *cut);
        }
        let waves = whole.waves.iter().map(|wave| Some(wave.name.clone())).chain([None]);
        let has_stopped = |wave| history.part(wave).promotion().is_some();
        Self {
            playbook: history.settle(whole),
            history,
            occasion,
            aspects: Aspects::ALL,
            wave: None,
            focus: Focus::default(),
            cuts,
            rolled_back: history.topics_rolled_back(),
            paused: waves.filter(|wave| history.is_paused(wave.as_ref())).collect(),
            is_over: whole.stops().next().is_some() && whole.stops().all(|it| has_stopped(it.0)),
        }
    }

    /// The topics whose cuts are in the journal.
    pub fn cut_topics(&self) -> impl Iterator<Item = &'a str> {
        self.cuts.keys().copied()
    }

    /// Without a journal, a stopped partition's cut is where the mirror says that the copy ended.
    pub fn cut(&self, partition: &TopicPartition, mirror: &Mirror) -> Option<Cut> {
        match self.cuts.get(&*partition.topic) {
            Some(cuts) => cuts.get(&partition.partition).copied(),
            None => {
                let copied = mirror.partitions.get(partition)?.cut_offset.known()?;
                Some(Cut { source: None, copied })
            }
        }
    }

    /// Of a topic that has a cut, it says that this run set out to keep it copied, and did not make
    /// that cut.
    pub fn is_stopped_elsewhere(&self, topic: &str) -> bool {
        self.occasion == Occasion::End
            && self.history.has_done("discover_topics")
            && !self.cuts.contains_key(topic)
    }

    pub fn wave_of(&self, topic: &str) -> Option<&String> {
        self.playbook.wave_of(topic).map(|wave| &wave.name)
    }

    /// Whether the name is a topic's of a wave that is not judged.
    pub fn is_of_another_wave(&self, topic: &str) -> bool {
        self.focus.is_partial() && self.wave_of(topic).is_some_and(|it| !self.focus.takes(Some(it)))
    }

    pub fn cutover_of(&self, topic: &str) -> Option<&'a Cutover> {
        self.history.cutover_of(self.wave_of(topic))
    }

    /// Whether the playbook starts, awaits, checks or stops a copy at all.
    pub fn is_about_a_copy(&self) -> bool {
        matches!(self.occasion, Occasion::Start | Occasion::Check)
            || self.playbook.actions().any(Action::needs_a_copy)
    }

    pub fn promotes(&self) -> bool {
        self.playbook.stops().next().is_some()
    }

    /// Whether every promotion of the playbook has happened. Nothing follows the source after that.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    fn has_stopped(&self, wave: Option<&String>) -> bool {
        self.history.part(wave).promotion().is_some()
    }

    /// Whether `force: true` has given up what is wrong with this topic, or with the whole cluster.
    pub fn is_forced(&self, topic: Option<&str>) -> bool {
        let stop_of = |own| self.playbook.stops().find(|(wave, _)| *wave == own);
        let stop = match (topic.filter(|topic| self.cuts.contains_key(topic)), &self.focus) {
            (Some(topic), _) => stop_of(self.wave_of(topic)),
            (None, Focus::Only(wave)) => stop_of(Some(wave)),
            // One wave's `force` gives up nothing that a wave still to come needs.
            (None, _) => self.playbook.stops().last().filter(|_| self.is_over),
        };
        self.occasion != Occasion::Check
            && stop.is_some_and(|(wave, options)| options.force && self.has_stopped(wave))
    }

    /// A `verify_retired` lists it among the groups that are not meant to move.
    pub fn is_idle_group(&self, group: &str) -> bool {
        self.playbook.actions().any(|action| match action {
            Action::VerifyRetired(it) => {
                it.idle_groups.as_ref().is_some_and(|it| it.matches(group))
            }
            _ => false,
        })
    }

    /// The playbook has paused this wave's copy, and has not resumed it.
    pub fn is_paused(&self, wave: Option<&String>) -> bool {
        !self.paused.is_empty() && self.paused.contains(&wave.cloned())
    }

    /// Whether the source's topic may hold what the brokers have written back, and is to be judged.
    pub fn is_mirrored_back(&self, topic: &str, mirror: &Mirror) -> bool {
        self.history.may_be_mirrored_back(topic)
            && match self.stage(topic, mirror) {
                Stage::Cut => true,
                Stage::Missed | Stage::Copying => !mirror.has(topic),
                _ => false,
            }
    }

    pub fn stage(&self, topic: &str, mirror: &Mirror) -> Stage {
        let wave = self.wave_of(topic);
        let verdict = self.playbook.topics.patterns.verdict(topic);
        let is_current = wave == self.wave.as_ref();
        let is_elsewhere = self.occasion == Occasion::Check && !covers(self.wave.as_ref(), wave);
        if verdict == Verdict::Internal || is_elsewhere || !self.focus.takes(wave) {
            return Stage::Outside;
        }
        if !verdict.is_included() && wave.is_none() {
            return Stage::Excluded(verdict.to_string());
        }
        if !self.is_about_a_copy() {
            return Stage::Excluded("is copied by no step of the playbook".to_owned());
        }
        if self.occasion == Occasion::Start {
            return Stage::Waiting;
        }
        let is_back = self.rolled_back.contains(topic);
        if !is_back && self.cut(&TopicPartition::new(topic, 0), mirror).is_some() {
            return Stage::Cut;
        }
        if self.is_over() && wave.is_none() {
            return Stage::Missed;
        }
        if is_back {
            return Stage::RolledBack;
        }
        // The mirror does not look for the new topics of a wave whose others it does not copy.
        if self.history.part(wave).rolled_back.is_some() {
            return Stage::Waiting;
        }
        match self.occasion {
            Occasion::Promotion if is_current => Stage::Promoting,
            Occasion::Pause | Occasion::Promotion | Occasion::Retirement if !is_current => {
                Stage::Waiting
            }
            _ => Stage::Copying,
        }
    }
}
