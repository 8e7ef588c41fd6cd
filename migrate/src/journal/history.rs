//! The journal's entries, and what replaying them says about a migration.

use std::collections::BTreeMap;

use ferry_wire::Offset;
use serde::{Deserialize, Serialize};

use super::stored::{ByPartition, Number};
use crate::playbook::{Mistake, Playbook, Side};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Pinned {
        side: Side,
        cluster_id: String,
    },
    /// Steps run one at a time, so this and the next two are about the first unfinished one.
    StepStarted {
        step: String,
    },
    StepFailed {
        message: String,
    },
    StepFinished(FinishedStep),
    /// Written before the stop is asked for, so that a crash cannot lose what was measured.
    /// A forced stop may have measured nothing.
    StopDecided {
        source: Option<Measured>,
        warnings: Vec<String>,
    },
    Stopped(Stop),
    DataCompared(ByPartition<Compared>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FinishedStep {
    pub step: String,
    pub fingerprint: String,
    /// It ended with the cuts known, so a check compared at them.
    pub at_cut: bool,
    pub outcome: Outcome,
}

/// What a step that succeeded has to say.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub message: String,
    /// The message is the result of comparing something, and so belongs under "Proven".
    pub is_proof: bool,
    pub warnings: Vec<String>,
}

impl Outcome {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    pub fn proof(message: impl Into<String>) -> Self {
        Self { is_proof: true, ..Self::new(message) }
    }

    pub fn warnings(self, warnings: Vec<String>) -> Self {
        Self { warnings, ..self }
    }
}

/// A partition's offsets on one cluster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    #[serde(with = "Number")]
    pub start: Offset,
    /// Below `end` while a transaction is open.
    #[serde(with = "Number")]
    pub stable: Offset,
    /// The high watermark: as far as consumers, and the mirror, can read.
    #[serde(with = "Number")]
    pub end: Offset,
    /// Past `end` while the leader has records that its followers lack.
    #[serde(with = "Number")]
    pub written: Offset,
}

/// A group's committed offset in one partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position(#[serde(with = "Number")] pub Offset);

/// By group.
pub type Positions = BTreeMap<String, ByPartition<Position>>;

/// The source at the moment of the decision to stop.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub partitions: ByPartition<Bounds>,
    pub positions: Positions,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub cuts: ByPartition<Cut>,
    /// The groups on the source at the cut, unless it could not be asked.
    pub source_positions: Option<Positions>,
    /// The groups on the destination right after the stop.
    pub destination_positions: Positions,
    /// What the source deleted before it was copied, in words. It outlives the mirror here.
    pub losses: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut {
    /// Absent if the source could not be asked.
    pub source: Option<Bounds>,
    /// Where the copy ends. The stop's markers and the destination's own records lie from here.
    #[serde(with = "Number")]
    pub copied: Offset,
}

impl Cut {
    /// The source's end offset at the stop, as far as it is known.
    pub fn offset(&self) -> Offset {
        self.source.map_or(self.copied, |source| source.written)
    }
}

/// How far `verify_data` has come in one partition, over all its runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compared {
    /// Every earlier offset is accounted for by one of the counts, or holds no record.
    #[serde(with = "Number")]
    pub next: Offset,
    pub equal: u64,
    /// Records that only one side of a compacted topic still has.
    pub compacted: u64,
    /// Offsets that only one side still has, since the other has moved its log start.
    pub expired: u64,
    /// Below this, both sides agree on which records are committed.
    #[serde(with = "Number")]
    pub committed_next: Offset,
    /// Some offset held no record, so the partition may have transactions.
    pub has_gaps: bool,
    /// Of all the equal records, in order.
    pub digest: u64,
    /// The last equal record's offset and hash, which show whether the logs are still the same.
    pub anchor: Option<(i64, u64)>,
    /// The two sides of a compacted partition may differ in some key's latest value.
    pub keys_in_doubt: bool,
    /// When they were last known not to, in milliseconds since 1970.
    pub keys_agreed_at: Option<i64>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Attempt {
    pub step: String,
    /// Counts from 1.
    pub number: u32,
    pub failure: Option<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct History {
    pub cluster_ids: BTreeMap<Side, String>,
    pub finished: Vec<FinishedStep>,
    /// The latest try at the first unfinished step.
    pub attempt: Option<Attempt>,
    pub is_stop_decided: bool,
    pub measured_for_stop: Option<Measured>,
    pub stop_warnings: Vec<String>,
    pub stop: Option<Stop>,
    pub compared: ByPartition<Compared>,
}

impl History {
    pub fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Pinned { side, cluster_id } => drop(self.cluster_ids.insert(side, cluster_id)),
            Entry::StepStarted { step } => {
                let earlier = self.attempt.take().filter(|attempt| attempt.step == step);
                let number = earlier.map_or(1, |attempt| attempt.number.saturating_add(1));
                self.attempt = Some(Attempt { step, number, failure: None });
            }
            Entry::StepFailed { message } => {
                if let Some(attempt) = &mut self.attempt {
                    attempt.failure = Some(message);
                }
            }
            Entry::StepFinished(step) => {
                self.finished.push(step);
                self.attempt = None;
            }
            Entry::StopDecided { source, warnings } => {
                (self.measured_for_stop, self.stop_warnings) = (source, warnings);
                self.is_stop_decided = true;
            }
            Entry::Stopped(stop) => self.stop = Some(stop),
            Entry::DataCompared(partitions) => self.compared.0.extend(partitions.0),
        }
    }

    /// The latest finished step of this name.
    pub fn last(&self, step: &str) -> Option<&FinishedStep> {
        self.finished.iter().rfind(|finished| finished.step == step)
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
