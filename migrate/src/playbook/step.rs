//! What a step can say.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_mirror::Patterns;
use ferry_wire::ProducerId;

use super::field::Field;
use super::filter::Filter;
use super::mistake::{Mistake, shortened};
use super::options::STEPS;
use super::yaml::{Node, Value};

#[derive(Debug, Clone)]
pub struct Step {
    pub name: &'static str,
    pub line: usize,
    /// Among all the playbook's steps. It counts from 1.
    pub number: usize,
    /// Among the steps of its wave, or among those outside all waves. It counts from 0.
    pub place: usize,
    /// Changes when what the step says changes, but not with its layout or its variables' values.
    pub fingerprint: String,
    /// The fingerprint of its name and its options alone.
    pub(super) own_fingerprint: String,
    pub action: Action,
    pub wave: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Preflight {
        ignore: BTreeSet<String>,
    },
    CreateMirror {
        config: BTreeMap<String, String>,
    },
    DiscoverTopics {
        restart: bool,
        timeout: Duration,
    },
    /// In bytes a second. `None` lifts the limit.
    Throttle {
        rate: Option<u64>,
    },
    PauseMirror,
    ResumeMirror,
    CopyQuotas,
    CopyUsers {
        replace: bool,
    },
    MoveGroups {
        groups: Option<Names>,
        timeout: Duration,
    },
    FenceSource(FenceOptions),
    UnfenceSource,
    WaitForLag {
        below: i64,
        timeout: Duration,
    },
    WaitForZeroLag {
        quiet_for: Duration,
        timeout: Duration,
    },
    SyncGroups,
    StopMirror(StopOptions),
    VerifyOffsets {
        timeout: Duration,
    },
    VerifyGroups,
    VerifyConfigs,
    VerifyAcls,
    VerifyRetired(RetireOptions),
    VerifyHandover,
    VerifyData {
        timeout: Duration,
    },
    Confirm {
        question: String,
        timeout: Duration,
    },
    Run {
        command: String,
        timeout: Duration,
    },
    DeleteMirror,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StopOptions {
    pub force: bool,
    pub abort_transactions: BTreeSet<ProducerId>,
    pub allow_active_groups: bool,
    pub timeout: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FenceMethod {
    /// ACLs where there is an authorizer, or else only watching.
    Auto,
    Acls,
    SizeLimit,
    Watch,
}

#[derive(Debug, Clone, PartialEq)]
pub struct FenceOptions {
    pub method: FenceMethod,
    /// The brokers' `allow.everyone.if.no.acl.found`, which many of them hide.
    pub allow_everyone: Option<bool>,
    pub quiet_for: Duration,
    pub timeout: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RetireOptions {
    pub idle_groups: Option<Names>,
    /// A file pattern for each broker's request log.
    pub source_logs: Vec<String>,
    pub quiet_for: Duration,
    pub timeout: Duration,
}

/// Patterns, with the text that they were made from.
#[derive(Debug, Clone)]
pub struct Names(pub String, pub Patterns);

impl PartialEq for Names {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Names {
    pub fn matches(&self, name: &str) -> bool {
        self.1.find(name).is_some()
    }
}

impl Step {
    /// Reads `- name` or `- name: options`.
    pub(super) fn read(item: Field<'_>) -> Result<Self, Mistake> {
        let line = item.line();
        let no_options = Node { line, value: Value::Empty };
        let (name, options) = match &item.node.value {
            Value::Text(name) => (name.trim(), &no_options),
            Value::Map(entries) if entries.len() == 1 => (&*entries[0].key, &entries[0].node),
            Value::Map(entries) if entries.len() > 1 => {
                let (first, second) = (shortened(&entries[0].key), shortened(&entries[1].key));
                return Err(Mistake::new(
                    entries[1].line,
                    format!("`{second}` stands beside the step `{first}`"),
                    "Indent an option further than its step's name; start a new step with `- `.",
                ));
            }
            _ => {
                let remedy = "Write `- name` or `- name: { option: value }`.";
                return Err(item.mistake("a step has no name", remedy));
            }
        };
        let &(name, read) =
            STEPS.iter().find(|(known, _)| *known == name).ok_or_else(|| unknown(line, name))?;
        let action = read(Field { name, node: options, ..item })?;
        let fingerprint = hash(name, &options.content().to_string());
        let own_fingerprint = fingerprint.clone();
        Ok(Self {
            name,
            line,
            number: 0,
            place: 0,
            fingerprint,
            own_fingerprint,
            action,
            wave: None,
        })
    }

    pub(super) fn depend_on(&mut self, text: &str) {
        self.fingerprint = hash(&self.fingerprint, text);
    }

    /// The fingerprint that it would have in a wave of this definition.
    pub fn fingerprint_in(&self, wave: &str, topics: &Filter) -> String {
        let fingerprint = hash(&self.own_fingerprint, wave);
        match self.action {
            Action::DiscoverTopics { .. } => hash(&fingerprint, &topics.to_string()),
            _ => fingerprint,
        }
    }
}

fn hash(earlier: &str, text: &str) -> String {
    let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
    [earlier, " ", text].iter().for_each(|part| hasher.update(part.as_bytes()));
    format!("{:016x}", hasher.digest())
}

impl Action {
    /// A person or a script does the work.
    pub fn hands_over(&self) -> bool {
        matches!(self, Self::Confirm { .. } | Self::Run { .. })
    }

    pub fn needs_destination(&self) -> bool {
        !self.hands_over()
    }

    /// It starts, awaits, checks or stops the copy of the topics.
    pub fn needs_a_copy(&self) -> bool {
        !self.hands_over()
            && !matches!(
                self,
                Self::Preflight { .. }
                    | Self::CreateMirror { .. }
                    | Self::Throttle { .. }
                    | Self::CopyQuotas
                    | Self::CopyUsers { .. }
                    | Self::VerifyAcls
                    | Self::VerifyHandover
                    | Self::UnfenceSource
                    | Self::DeleteMirror
            )
    }

    pub fn needs_source(&self) -> bool {
        match self {
            Self::StopMirror(options) => !options.force,
            Self::Confirm { .. }
            | Self::Run { .. }
            | Self::DeleteMirror
            | Self::Throttle { .. }
            | Self::PauseMirror => false,
            _ => true,
        }
    }
}

fn unknown(line: usize, name: &str) -> Mistake {
    let known: Vec<_> = STEPS.iter().map(|(name, _)| *name).chain(["wave"]).collect();
    if let Some((step, _)) = name.split_once([':', ' ']).filter(|(step, _)| known.contains(step)) {
        return Mistake::new(
            line,
            format!("unexpected text after the step `{step}`"),
            format!(
                "Write `- {step}: ...` with a space after the colon; start each step with `- `."
            ),
        );
    }
    match name {
        "wave" => Mistake::new(
            line,
            "a `wave` needs options, and cannot be inside another",
            "Write `- wave: { name: first, topics: [a, b], steps: [...] }` among the top steps.",
        ),
        _ => Mistake::unknown(line, "step", name, "", &known),
    }
}
