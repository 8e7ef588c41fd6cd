//! What replaying the journal says about a migration.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::SystemTime;

use ferry_wire::TopicPartition;

use super::compared::Compared;
use super::entry::{Agreed, Approval, Difference, Ledger, Measured, Outcome, Stop, Suspension};
use super::fence::Fence;
use super::offsets::{Position, Positions};
use super::progress::{Attempt, Done, StepProgress};
use super::rollback::{Baseline, MirroredBack, Returned};
use super::stored::{ByPartition, Overrides};
use crate::playbook::{Playbook, Side, Step, covers};

/// The latest account of one wave.
#[derive(Debug, Clone, PartialEq)]
pub struct WaveAccount {
    pub is_closed: bool,
    pub proven: Vec<String>,
    pub time: SystemTime,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Approved {
    pub wave: Option<String>,
    pub approval: Approval,
    pub time: SystemTime,
}

#[derive(Debug, Clone, PartialEq)]
pub struct FormerBaseline {
    pub wave: Option<String>,
    pub stopped_at: SystemTime,
    pub baseline: Baseline,
}

/// How far one wave has come. The steps outside all waves count as one more, with no name.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Cutover {
    pub progress: StepProgress,
    pub account: Option<WaveAccount>,
    pub moved_groups: Positions,
    /// The destination's positions of the moved groups that a rollback has taken back.
    pub returned_groups: Positions,
    pub source_fence: Fence,
    /// Its applications may use either cluster, or could until its switch.
    pub is_forwarded: bool,
    /// It is set once a switch has been asked for, and holds the groups that run through it.
    pub switch: Option<BTreeSet<String>>,
    pub is_stop_decided: bool,
    pub measured_for_stop: Option<Measured>,
    pub stop_warnings: Vec<String>,
    pub agreed: Agreed,
    pub baseline: Option<Baseline>,
    pub stop: Option<Stop>,
    /// When the cuts were written down.
    pub stopped_at: Option<SystemTime>,
    /// It is set once a rollback past the stop has begun.
    pub destination_fence: Option<Fence>,
    pub copy_back_from: Option<ByPartition<Position>>,
    pub rolled_back: Option<Outcome>,
    /// It is set once the return to mirroring has begun, and holds the positions that this commits.
    pub restart: Option<Positions>,
    /// How often it has been rolled back and mirrored again.
    pub restarts: u32,
}

impl Cutover {
    /// Returns its stop, unless that has been rolled back.
    pub fn promotion(&self) -> Option<&Stop> {
        self.stop.as_ref().filter(|_| self.rolled_back.is_none())
    }

    /// The destination passes its clients on to the source, as far as the journal knows.
    pub fn is_forwarding(&self) -> bool {
        self.is_forwarded && !self.is_stop_decided && self.stop.is_none()
    }

    pub fn is_rolling_back(&self) -> bool {
        self.destination_fence.is_some() && self.rolled_back.is_none()
    }

    /// It has begun, and has not been cut. Its topics must not change then.
    pub fn is_under_way(&self) -> bool {
        let has_acted = !self.progress.finished.is_empty() || !self.source_fence.is_empty();
        (has_acted || self.is_stop_decided) && self.stop.is_none() && self.rolled_back.is_none()
    }

    /// Its latest account has something open, or it has changed since.
    pub fn is_in_doubt(&self) -> bool {
        self.account.as_ref().is_some_and(|it| !it.is_closed)
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct History {
    pub cluster_ids: BTreeMap<Side, String>,
    pub compared: ByPartition<Compared>,
    pub differences: ByPartition<Difference>,
    pub copies: ByPartition<String>,
    pub late_writes: ByPartition<Difference>,
    pub late_commits: Positions,
    pub users: Ledger,
    pub kept_users: BTreeSet<String>,
    pub quotas: Ledger,
    /// A run has begun, and no account of everything since has been without an open finding.
    pub is_in_doubt: bool,
    /// The latest command rolled all waves back.
    pub is_all_rolled_back: bool,
    pub configs: BTreeMap<String, Overrides>,
    pub acls: Vec<String>,
    /// The destination when the copy began.
    pub baseline: Option<Baseline>,
    /// The destination before each promotion that has since been rolled back and mirrored again.
    pub former_baselines: Vec<FormerBaseline>,
    pub returned: Returned,
    pub mirrored_back: MirroredBack,
    /// It is set while the source's verification of transactions may be turned off.
    pub suspension: Option<Suspension>,
    /// The wave that each topic was in when a wave last began.
    pub assigned: BTreeMap<String, Option<String>>,
    /// These topics are mirrored again after a rollback, and have yet to catch up.
    pub restarted: BTreeSet<String>,
    pub approvals: Vec<Approved>,
    /// The one that [`Self::cutover`] speaks of.
    pub wave: Option<String>,
    /// It has an entry for each wave that the journal names.
    pub(super) cutovers: BTreeMap<Option<String>, Cutover>,
    /// How many steps have ever finished.
    pub(super) sequence: usize,
}

impl History {
    pub fn cutover(&self) -> &Cutover {
        self.part(self.wave.as_ref())
    }

    pub fn cutover_of(&self, wave: Option<&String>) -> Option<&Cutover> {
        self.cutovers.get(&wave.cloned())
    }

    /// A wave that the journal does not know has done nothing.
    pub fn part(&self, wave: Option<&String>) -> &Cutover {
        static UNTOUCHED: LazyLock<Cutover> = LazyLock::new(Cutover::default);
        self.cutover_of(wave).unwrap_or(&UNTOUCHED)
    }

    /// Returns each wave that the journal knows, whether or not the playbook still does.
    pub fn parts(&self) -> impl Iterator<Item = (&Option<String>, &Cutover)> {
        self.cutovers.iter()
    }

    /// Returns only the `chosen` wave, or all if none is chosen.
    pub fn parts_in(
        &self,
        chosen: Option<&String>,
    ) -> impl Iterator<Item = (&Option<String>, &Cutover)> {
        self.parts().filter(move |(wave, _)| covers(chosen, wave.as_ref()))
    }

    pub fn cutovers(&self) -> impl Iterator<Item = &Cutover> {
        self.cutovers.values()
    }

    pub fn done(&self, step: &Step) -> Option<&Done> {
        self.part(step.wave.as_ref()).progress.finished.get(step.index)
    }

    /// The latest try at this step, if it is the next of its wave.
    pub fn attempt_at(&self, step: &Step) -> Option<&Attempt> {
        let progress = &self.part(step.wave.as_ref()).progress;
        let attempt = progress.attempt.as_ref();
        attempt.filter(|it| step.index == progress.finished.len() && it.step == step.name)
    }

    /// Why this step failed, even if its pause was then called off.
    pub fn failure_at(&self, step: &Step) -> Option<&str> {
        let (index, message) = self.part(step.wave.as_ref()).progress.failed.as_ref()?;
        (*index == step.index).then_some(message)
    }

    /// How many of a wave's steps a run would not do again.
    pub fn steps_kept(&self, wave: Option<&String>, playbook: &Playbook) -> usize {
        let Cutover { progress, rolled_back, .. } = self.part(wave);
        if rolled_back.is_none() || (wave.is_none() && !playbook.waves.is_empty()) {
            return progress.finished.len();
        }
        let start = progress.finished.iter().rposition(|done| done.step == "discover_topics");
        start.filter(|_| wave.is_none()).map_or(0, |index| index + 1)
    }

    /// Whether a run would do this step.
    pub fn is_left(&self, step: &Step, playbook: &Playbook) -> bool {
        step.index >= self.steps_kept(step.wave.as_ref(), playbook)
    }

    /// The whole playbook, in which a wave that has begun keeps its topics, and one that has been
    /// cut has just those that it took.
    pub fn settle(&self, playbook: &Playbook) -> Playbook {
        let is_cut = |wave: &String| self.part(Some(wave)).promotion().is_some();
        playbook.with_topics_kept(self.topics_under_way().chain(self.topics_cut()), is_cut)
    }

    /// Returns each topic of a wave that is under way, with that wave.
    pub fn topics_under_way(&self) -> impl Iterator<Item = (&str, &str)> {
        let waves = self.parts().filter(|(_, it)| it.is_under_way());
        let waves: BTreeSet<_> = waves.filter_map(|(wave, _)| wave.as_deref()).collect();
        let assigned = self.assigned.iter();
        assigned.filter_map(move |(topic, wave)| Some((&**topic, *waves.get(wave.as_deref()?)?)))
    }

    /// Returns each topic of a wave that stands promoted, with that wave.
    pub(super) fn topics_cut(&self) -> impl Iterator<Item = (&str, &str)> {
        let cut = self.parts().filter_map(|(wave, it)| Some((wave.as_deref()?, it.promotion()?)));
        cut.flat_map(|(wave, stop)| {
            let firsts = stop.cuts.keys().filter(|partition| partition.partition == 0);
            firsts.map(move |partition| (&*partition.topic, wave))
        })
    }

    /// The topics that this wave has promoted, or its rollback has taken back.
    pub fn topics_of(&self, wave: &Option<String>) -> BTreeSet<&str> {
        let cutover = self.part(wave.as_ref());
        let cut = cutover.stop.iter().flat_map(|stop| stop.cuts.keys());
        let returned = self.returned.partitions.iter().filter(|(_, back)| back.wave == *wave);
        let fenced = cutover.destination_fence.iter().flat_map(Fence::topics);
        cut.chain(returned.map(|(partition, _)| partition))
            .map(|it| &*it.topic)
            .chain(fenced)
            .collect()
    }

    /// The topics that have gone back to the source, and are not mirrored again yet.
    pub fn topics_rolled_back(&self) -> BTreeSet<&str> {
        let back = self.parts().filter(|(_, cutover)| cutover.rolled_back.is_some());
        back.flat_map(|(wave, _)| self.topics_of(wave)).collect()
    }

    /// Whether the brokers may have written this topic to the source since its cut.
    pub fn may_be_mirrored_back(&self, topic: &str) -> bool {
        let MirroredBack { topics, took_new_topics, .. } = &self.mirrored_back;
        let first = TopicPartition::new(topic, 0);
        topics.contains_key(topic)
            || (*took_new_topics && !self.stops().any(|it| it.cuts.contains_key(&first)))
    }

    pub fn has_done(&self, step: &str) -> bool {
        self.cutovers().any(|it| it.progress.last(step).is_some())
    }

    /// The latest finished step of this name, in this wave or outside all.
    pub fn last(&self, wave: Option<&String>, step: &str) -> Option<&Done> {
        let found = [wave, None].map(|wave| self.part(wave).progress.last(step));
        found.into_iter().flatten().max_by_key(|done| done.sequence)
    }

    /// The playbook has paused this wave's copy, and has not resumed it.
    pub fn is_paused(&self, wave: Option<&String>) -> bool {
        let when = |step| self.last(wave, step).map(|done| done.sequence);
        when("pause_mirror") > when("resume_mirror")
    }

    /// Returns the stop of every wave that has been stopped, also if it was then rolled back.
    pub fn stops(&self) -> impl Iterator<Item = &Stop> {
        self.cutovers().flat_map(|cutover| &cutover.stop)
    }

    /// The waves whose rollback past the stop has begun, or ended.
    pub fn rollbacks(&self) -> impl Iterator<Item = &Cutover> {
        self.cutovers().filter(|cutover| cutover.destination_fence.is_some())
    }

    pub fn stop(&self) -> Option<&Stop> {
        self.cutover().stop.as_ref()
    }
}
