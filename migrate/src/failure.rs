//! Why a command did not succeed, and the exit code that says so.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;

use crate::code::Code;
use crate::finding::Finding;
use crate::playbook::Mistake;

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
    pub next_steps: Option<Box<NextSteps>>,
    /// It may pass by itself, as when a broker restarts or a leader moves.
    pub is_passing: bool,
    /// A cluster is not the one that the journal speaks for.
    pub is_other_cluster: bool,
}

/// Where a migration stands, and the command that goes on from there.
#[derive(Debug, Clone)]
pub struct NextSteps {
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
            next_steps: None,
            is_passing: false,
            is_other_cluster: false,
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

    /// Fails with open findings, each of whose codes has a remedy.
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
