//! What replaying the journal says about a migration.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::time::SystemTime;

use super::entry::{
    Agreed, Compared, Difference, Entry, Fence, FinishedStep, Ledger, Measured, Outcome, Overrides,
    Position, Positions, Stop,
};
use super::reversal::{Baseline, Returned};
use super::stored::ByPartition;
use crate::playbook::{Mistake, Playbook, Side};

#[derive(Debug, Clone, PartialEq)]
pub struct Attempt {
    pub step: String,
    /// Counts from 1.
    pub number: u32,
    /// When the first attempt began.
    pub began: SystemTime,
    pub failure: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Done {
    entry: FinishedStep,
    pub wave: Option<String>,
    pub began: SystemTime,
    pub ended: SystemTime,
}

impl Deref for Done {
    type Target = FinishedStep;

    fn deref(&self) -> &FinishedStep {
        &self.entry
    }
}

/// How far one wave has come, or a playbook that has none.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Cutover {
    pub moved_groups: Positions,
    pub source_fence: Fence,
    pub is_stop_decided: bool,
    pub measured_for_stop: Option<Measured>,
    pub stop_warnings: Vec<String>,
    pub agreed: Agreed,
    pub baseline: Option<Baseline>,
    pub stop: Option<Stop>,
    /// When the cuts were written down.
    pub stopped_at: Option<SystemTime>,
    /// Set once a rollback past the stop has begun.
    pub destination_fence: Option<Fence>,
    pub copy_back_from: Option<ByPartition<Position>>,
    pub rolled_back: Option<Outcome>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct History {
    pub cluster_ids: BTreeMap<Side, String>,
    pub finished: Vec<Done>,
    /// The latest try at the first unfinished step.
    pub attempt: Option<Attempt>,
    /// The index and message of the step that failed last, even if its pause was then called off.
    pub failed: Option<(usize, String)>,
    pub compared: ByPartition<Compared>,
    pub differences: ByPartition<Difference>,
    pub copies: ByPartition<String>,
    pub late_writes: ByPartition<Difference>,
    pub late_commits: Positions,
    pub users: Ledger,
    pub kept_users: BTreeSet<String>,
    pub quotas: Ledger,
    /// A run has begun, and no account since has been without an open finding.
    pub is_in_doubt: bool,
    pub configs: BTreeMap<String, Overrides>,
    pub acls: Vec<String>,
    /// The destination when the copy began.
    pub baseline: Option<Baseline>,
    pub returned: Returned,
    /// The one that [`Self::cutover`] and [`Self::last`] speak of.
    pub wave: Option<String>,
    /// By wave. It always has `wave`.
    cutovers: BTreeMap<Option<String>, Cutover>,
}

impl Default for History {
    fn default() -> Self {
        Self {
            cluster_ids: BTreeMap::new(),
            finished: Vec::new(),
            attempt: None,
            failed: None,
            compared: ByPartition::default(),
            differences: ByPartition::default(),
            copies: ByPartition::default(),
            late_writes: ByPartition::default(),
            late_commits: Positions::new(),
            users: Ledger::new(),
            kept_users: BTreeSet::new(),
            quotas: Ledger::new(),
            is_in_doubt: false,
            configs: BTreeMap::new(),
            acls: Vec::new(),
            baseline: None,
            returned: Returned::default(),
            wave: None,
            cutovers: [(None, Cutover::default())].into(),
        }
    }
}

impl History {
    pub fn apply(&mut self, entry: Entry, time: SystemTime) {
        let cutover = self.cutovers.entry(self.wave.clone()).or_default();
        match entry {
            Entry::Pinned { side, cluster_id } => drop(self.cluster_ids.insert(side, cluster_id)),
            Entry::StepStarted { step } => {
                self.failed = None;
                let earlier = self.attempt.take().filter(|attempt| attempt.step == step);
                let (number, began) =
                    earlier.map_or((1, time), |it| (it.number.saturating_add(1), it.began));
                self.attempt = Some(Attempt { step, number, began, failure: None });
            }
            Entry::StepFailed { message } => {
                self.failed = Some((self.finished.len(), message.clone()));
                if let Some(attempt) = &mut self.attempt {
                    attempt.failure = Some(message);
                }
            }
            Entry::StepFinished(entry) => {
                let began = self.attempt.take().map_or(time, |attempt| attempt.began);
                self.finished.push(Done { entry, wave: self.wave.clone(), began, ended: time });
            }
            Entry::StopDecided { source, warnings } => {
                (cutover.measured_for_stop, cutover.stop_warnings) = (source, warnings);
                cutover.is_stop_decided = true;
            }
            Entry::Agreed(agreed) => cutover.agreed = agreed,
            Entry::Stopped(stop) => {
                cutover.stop = Some(stop);
                cutover.stopped_at = Some(time);
            }
            Entry::RecordsDiffer(found) => {
                self.differences.0.retain(|place, _| !found.contains_key(place));
                let found = found.0.into_iter().filter_map(|(place, it)| Some((place, it?)));
                self.differences.0.extend(found);
            }
            Entry::UsersCopied { copied, kept } => {
                self.users = copied;
                self.kept_users = kept;
            }
            Entry::TakenLate { writes, commits } => {
                self.late_writes.0.extend(writes.0);
                for (group, positions) in commits {
                    self.late_commits.entry(group).or_default().0.extend(positions.0);
                }
            }
            Entry::CopiesSeen(marks) => {
                for (place, mark) in marks.0 {
                    if self
                        .copies
                        .0
                        .insert(place.clone(), mark.clone())
                        .is_some_and(|it| it != mark)
                    {
                        self.compared.0.remove(&place);
                    }
                }
            }
            Entry::QuotasCopied(copied) => self.quotas = copied,
            Entry::Accounted { is_closed } => self.is_in_doubt = !is_closed,
            Entry::DataCompared(partitions) => self.compared.0.extend(partitions.0),
            Entry::Entered { wave } => self.enter(wave),
            Entry::FenceDecided { side: Side::Source, fence } => cutover.source_fence = fence,
            Entry::FenceDecided { fence, .. } => cutover.destination_fence = Some(fence),
            Entry::Unfenced => cutover.source_fence = Fence::default(),
            Entry::GroupsMoved(positions) => cutover.moved_groups.extend(positions),
            Entry::ConfigsCompared(topics) => self.configs.extend(topics),
            Entry::AclsCompared(acls) => self.acls = acls,
            Entry::Rewound { to } => {
                self.finished.truncate(to);
                self.attempt = None;
                (cutover.is_stop_decided, cutover.measured_for_stop) = (false, None);
                cutover.stop_warnings.clear();
                cutover.agreed = Agreed::default();
            }
            Entry::CopyBackDecided(ends) => cutover.copy_back_from = Some(ends),
            Entry::CopyBaseline(baseline) => self.baseline = Some(baseline),
            Entry::PromotionBaseline(baseline) => cutover.baseline = Some(baseline),
            Entry::ReturnBegun(partitions) => self.returned.begin(partitions),
            Entry::Returned(partitions) => {
                if let Some(bases) = &mut cutover.copy_back_from {
                    bases.0.retain(|place, _| !partitions.contains_key(place));
                }
                self.returned.partitions.0.extend(partitions.0);
            }
            Entry::Settled { positions, configs } => self.returned.settle(positions, configs),
            Entry::RolledBack(outcome) => cutover.rolled_back = Some(outcome),
        }
    }

    fn enter(&mut self, wave: Option<String>) {
        self.cutovers.entry(wave.clone()).or_default();
        self.wave = wave;
    }

    /// The history as that part of the playbook sees it.
    pub fn of(&self, part: &Playbook) -> Self {
        let mut history = self.clone();
        history.enter(part.wave.clone());
        history
    }

    pub fn cutover(&self) -> &Cutover {
        &self.cutovers[&self.wave]
    }

    pub fn cutover_of(&self, wave: Option<&String>) -> Option<&Cutover> {
        self.cutovers.get(&wave.cloned())
    }

    /// The whole playbook, in which each wave that has been cut has just the topics that it took.
    pub fn settle(&self, playbook: &Playbook) -> Playbook {
        playbook.with_waves_cut(|wave| {
            let stop = self.cutover_of(Some(wave))?.stop.as_ref()?;
            Some(stop.cuts.keys().map(|place| &*place.topic).collect())
        })
    }

    pub fn has_done(&self, step: &str) -> bool {
        self.finished.iter().any(|done| done.step == step)
    }

    pub fn cutovers(&self) -> impl Iterator<Item = &Cutover> {
        self.cutovers.values()
    }

    /// Of every wave that has been stopped.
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

    /// The latest finished step of this name, in this wave or outside all.
    pub fn last(&self, step: &str) -> Option<&Done> {
        let counts = |done: &Done| done.wave.is_none() || done.wave == self.wave;
        self.finished.iter().rfind(|done| done.step == step && counts(done))
    }

    /// Steps that have not run may change freely. Those that have must still say what they said.
    pub fn check_against(&self, playbook: &Playbook) -> Result<(), Mistake> {
        const REMEDY: &str = "Put it back as it was: only unfinished steps may change. To run \
                              every step again, hooks too, give a new --state-dir.";
        for (index, done) in self.finished.iter().enumerate() {
            let (number, was) = (index + 1, &done.step);
            let step = playbook.steps.get(index);
            let problem = match step {
                Some(step) if step.fingerprint == done.fingerprint => continue,
                Some(step) if step.name == was => {
                    let or_filter = match step.name {
                        _ if step.wave.is_some() => ", or its wave,",
                        "create_mirror" => ", or `groups`,",
                        "discover_topics" => ", or `topics`,",
                        _ => "",
                    };
                    format!("step {number} (`{was}`){or_filter} has changed since that step ran")
                }
                Some(step) => format!("step {number} is `{}`, but `{was}` ran there", step.name),
                None => format!("step {number} (`{was}`) has run, but is no longer here"),
            };
            let line = step.or(playbook.steps.last()).map_or(1, |step| step.line);
            return Err(Mistake::new(line, problem, REMEDY));
        }
        Ok(())
    }
}
