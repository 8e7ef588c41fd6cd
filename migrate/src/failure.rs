//! Why a command did not succeed, and the exit code that says so.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;

use ferry_wire::{Offset, TopicPartition};
use serde::Serialize;

use crate::code::Code;
use crate::playbook::Mistake;
use crate::report::words::quoted;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// A cluster error, a time-out, a failed hook or an interruption.
    Unfinished = 1,
    /// A bad command line or playbook.
    BadInput = 2,
    /// A check found a blocker or a difference.
    Found = 3,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
    pub remedy: Option<String>,
    pub findings: Vec<Finding>,
    pub standing: Option<Box<Standing>>,
    /// It may pass by itself, as when a broker restarts or a leader moves.
    pub is_passing: bool,
    /// A cluster is not the one that the journal speaks for.
    pub is_stranger: bool,
}

/// Where a migration stands, and the command that goes on from there.
#[derive(Debug, Clone)]
pub struct Standing {
    pub state: String,
    pub next: String,
}

impl Failure {
    fn new(exit: Exit, message: impl Display) -> Self {
        let message = message.to_string();
        Self {
            exit,
            message,
            remedy: None,
            findings: Vec::new(),
            standing: None,
            is_passing: false,
            is_stranger: false,
        }
    }

    pub fn unfinished(message: impl Display) -> Self {
        Self::new(Exit::Unfinished, message)
    }

    pub fn bad_input(message: impl Display) -> Self {
        Self::new(Exit::BadInput, message)
    }

    pub fn found(message: impl Display) -> Self {
        Self::new(Exit::Found, message)
    }

    /// For open findings, each of whose codes has a remedy.
    pub fn open(message: impl Display, findings: Vec<Finding>) -> Self {
        let codes: BTreeSet<_> = findings.iter().filter_map(|finding| finding.code).collect();
        let remedies: Vec<_> = codes.into_iter().filter_map(Code::remedy).collect();
        let remedy = (!remedies.is_empty()).then(|| remedies.join(" "));
        Self { remedy, findings, ..Self::found(message) }
    }

    pub fn in_playbook(path: &Path, mistake: Mistake) -> Self {
        Self::bad_input(format!("{}:{}: {}", path.display(), mistake.line, mistake.problem))
            .remedy(mistake.remedy)
    }

    pub fn remedy(self, remedy: impl Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    pub fn passing(self, is_passing: bool) -> Self {
        Self { is_passing, ..self }
    }

    pub fn findings(self, findings: Vec<Finding>) -> Self {
        Self { findings, ..self }
    }
}

/// One difference or blocker. The message stands alone; the other fields are for scripts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Finding {
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
    /// The name by which `accept` knows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// The line for the playbook's `accept`, if that would settle it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accept: Option<String>,
}

impl Finding {
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), ..Self::default() }
    }

    pub fn of_topic(topic: &str, what: impl Display) -> Self {
        let message = format!("topic {topic}: {what}");
        Self { message, topic: Some(topic.to_owned()), ..Self::default() }
    }

    pub fn of_group(group: &str, what: impl Display) -> Self {
        let message = format!("group {group}: {what}");
        Self { message, group: Some(group.to_owned()), ..Self::default() }
    }

    pub fn of_partition(place: &TopicPartition, what: impl Display) -> Self {
        Self {
            message: format!("topic {}, partition {}: {what}", place.topic, place.partition),
            topic: Some(place.topic.to_string()),
            partition: Some(place.partition),
            ..Self::default()
        }
    }

    pub fn at(place: &TopicPartition, offset: Offset, what: impl Display) -> Self {
        let TopicPartition { topic, partition } = place;
        Self {
            message: format!("topic {topic}, partition {partition}, offset {offset}: {what}"),
            offset: Some(offset.0),
            ..Self::of_partition(place, "")
        }
    }

    pub fn place(&self) -> Option<TopicPartition> {
        Some(TopicPartition::new(self.topic.as_deref()?, self.partition?))
    }

    /// Names a subject other than its group, topic or partition.
    pub fn about(self, subject: impl Display) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }

    pub fn coded(self, code: Code) -> Self {
        let subject = match (&self.group, &self.topic, self.partition) {
            (Some(group), Some(topic), _) => Some(format!("{group} on {topic}")),
            (Some(group), None, _) => Some(format!("group {group}")),
            (None, Some(topic), Some(partition)) => Some(format!("{topic}:{partition}")),
            (None, topic, _) => topic.clone(),
        };
        Self { code: Some(code), subject: self.subject.or(subject), ..self }
    }

    /// Adds the line that accepts it. It must have a code.
    pub fn acceptable(self) -> Self {
        let line = |(code, subject)| format!("- {{ code: {code}, subject: {} }}", quoted(subject));
        Self { accept: self.code.zip(self.subject.as_deref()).map(line), ..self }
    }

    pub fn in_group(self, group: &str) -> Self {
        let message = format!("group {group}, {}", self.message);
        Self { message, group: Some(group.to_owned()), ..self }
    }
}
