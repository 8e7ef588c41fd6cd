//! What the journal holds. These names are its format.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::{Offset, TopicPartition};
use serde::{Deserialize, Serialize};

use super::compared::Compared;
use super::fence::Fence;
use super::offsets::{Bounds, Position, Positions};
use super::rollback::{Baseline, Return, SettledPositions, Span};
use super::stored::{ByPartition, Number, Overrides};
use crate::finding::Finding;
use crate::playbook::Side;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Pinned {
        side: Side,
        cluster_id: String,
    },
    /// A wave's steps run one at a time, so this and the next two are about its first unfinished
    /// one.
    StepStarted {
        step: String,
    },
    StepFailed {
        message: String,
    },
    StepFinished(FinishedStep),
    /// It is written before the stop is asked for, so that a crash cannot lose what was measured. A
    /// forced stop may have measured nothing.
    StopDecided {
        source: Option<Measured>,
        warnings: Vec<String>,
    },
    Stopped(Stop),
    DataCompared(ByPartition<Compared>),
    /// What follows is about this wave, or about the playbook as a whole.
    Entered {
        wave: Option<String>,
    },
    /// It is written before the cluster is changed, so that a crash cannot lose how to undo that.
    FenceDecided {
        side: Side,
        fence: Fence,
    },
    /// The source's fence is gone.
    Unfenced,
    GroupsMoved(Positions),
    /// It has each topic's overrides on the destination.
    ConfigsCompared(BTreeMap<String, Overrides>),
    AclsCompared(Vec<String>),
    /// A cutover was given up before its stop. Only this many of the wave's steps still count.
    WaveRewound {
        to: usize,
    },
    /// This is like `WaveRewound`, but counts the steps of all waves. It is only read, from
    /// journals of the first release.
    Rewound {
        to: usize,
    },
    /// The source's ends before a pass copies anything back.
    CopyBackDecided(ByPartition<Position>),
    RolledBack(Outcome),
    /// The destination when the copy began.
    CopyBaseline(Baseline),
    /// The destination just before this wave's promotion.
    PromotionBaseline(Baseline),
    /// A rollback takes these partitions up for the first time, or anew.
    ReturnBegun(ByPartition<Return>),
    /// The pass over these partitions has ended.
    Returned(ByPartition<Return>),
    /// What a rollback has found or made equal.
    Settled {
        positions: SettledPositions,
        configs: BTreeMap<String, Overrides>,
    },
    /// It is written just before `StopDecided`.
    Agreed(Agreed),
    /// What a `verify_data` found in the partitions that it read. `None` clears an earlier one.
    RecordsDiffer(ByPartition<Option<Difference>>),
    UsersCopied {
        copied: Ledger,
        /// The destination had these already, with another password, and keeps them.
        kept: BTreeSet<String>,
    },
    QuotasCopied(Ledger),
    /// What the source was seen to take after the cut. It stays open if the source deletes it.
    TakenLate {
        writes: ByPartition<Difference>,
        commits: Positions,
    },
    /// A mark for each partition's copy, which changes when the mirror cuts it or copies it anew.
    /// What was compared under another mark no longer counts.
    CopiesSeen(ByPartition<String>),
    /// Whether the latest account left nothing open. A run writes `false` before its first step.
    Accounted {
        is_closed: bool,
    },
    /// This is like `Accounted`, for one wave.
    WaveAccounted {
        is_closed: bool,
        proven: Vec<String>,
    },
    /// The wave of each topic when some wave began, where that is news.
    Assigned(BTreeMap<String, Option<String>>),
    /// The step under way waits for an answer.
    Asked {
        question: String,
    },
    Approved(Approval),
    /// Today's fingerprints of the wave's finished steps, in place of the first release's.
    Fingerprints(Vec<String>),
    /// A rollback before the promotion has ended, so no group is on the destination any more.
    CalledOff {
        /// What the groups of `move_groups` have left there. The mirror does not replace these.
        positions: Positions,
    },
    /// A rollback of all waves has ended.
    AllRolledBack,
    /// It is written before a wave that was rolled back is mirrored again.
    RestartDecided {
        /// Positions on the destination, in the offsets that their records have on the source.
        positions: Positions,
    },
    /// The wave is as it was before its cutover, and this many of its steps still count.
    Restarted {
        to: usize,
    },
    /// These topics have caught up since their restart.
    CaughtUp(BTreeSet<String>),
    /// The destination passes the wave's clients on to the source.
    Forwarded,
    /// It no longer does, and has not switched.
    Unforwarded,
    /// It is written before a switch is asked for. The brokers then end it one way or the other.
    SwitchAsked {
        /// The groups that consume through the destination, and so go on through the switch.
        running_groups: BTreeSet<String>,
    },
    /// The brokers have refused it, or called it off.
    SwitchCalledOff,
    /// It is written before the brokers are asked to mirror these topics back.
    MirrorBackAsked {
        topics: BTreeSet<String>,
        /// They also take the topics that are made on the destination.
        takes_new_topics: bool,
    },
    /// No broker writes these topics back any more.
    MirrorBackEnded(BTreeSet<String>),
    /// The brokers have found these offsets empty when they came to mirror them back.
    GapsMirroredBack {
        trimmed: ByPartition<Span>,
        compacted: ByPartition<Span>,
    },
    /// It is written before the source's verification of transactions is turned off.
    VerificationSuspended(Suspension),
    VerificationRestored,
}

/// What the source's brokers had as their dynamic default.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Suspension {
    pub before: Option<String>,
}

/// A "yes".
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Approval {
    /// The step's number. A rollback's question has none.
    pub step: Option<usize>,
    pub question: String,
    /// The account that gave it, as `user@host`.
    pub user: String,
    /// Whom that account gave it for.
    pub by: Option<String>,
    pub how: How,
}

impl Approval {
    pub fn who(&self) -> String {
        match &self.by {
            Some(name) => format!("{name} (through {})", self.user),
            None => self.user.clone(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum How {
    /// It was typed at the question.
    Terminal,
    /// It was given with `migrate approve`.
    Approve,
    /// It was given by `--yes`, so nobody has read the question.
    YesFlag,
}

/// The credentials or quotas that this migration has set on the destination, each with the version
/// that the source had then. The version is `None` while a change is under way.
pub type Ledger = BTreeMap<String, Option<String>>;

/// What the two sides agreed on at a cut. A later account tells by it which of them has changed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Agreed {
    pub topic_ids: BTreeMap<String, TopicIds>,
    /// These are the values in effect, by topic.
    pub configs: BTreeMap<String, Overrides>,
}

/// Old clusters have none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TopicIds {
    pub source: Option<String>,
    pub destination: Option<String>,
}

impl TopicIds {
    /// The side that `now` has another topic of this name.
    pub fn replaced(&self, now: &Self) -> Option<Side> {
        let differ = |then: &Option<String>, now: &Option<String>| {
            then.as_ref().zip(now.as_ref()).is_some_and(|(then, now)| then != now)
        };
        let source = differ(&self.source, &now.source).then_some(Side::Source);
        source.or(differ(&self.destination, &now.destination).then_some(Side::Destination))
    }
}

/// The first difference between a partition's records.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    pub offset: Option<i64>,
    pub message: String,
}

impl Difference {
    pub fn finding(&self, partition: &TopicPartition) -> Finding {
        Finding {
            message: self.message.clone(),
            offset: self.offset,
            ..Finding::of_partition(partition, "")
        }
    }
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
    /// It is `None` if the source could not be asked.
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
