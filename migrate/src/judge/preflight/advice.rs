//! One thing that a preflight has found.

use std::collections::BTreeSet;

use serde::Serialize;

use super::applications::ApplicationKind;
use crate::code::Code;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The migration would fail, or lose something.
    Blocker,
    Warning,
    Note,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Advice {
    pub severity: Severity,
    pub code: Code,
    pub message: String,
    pub remedy: String,
    /// What a `torn` finding is about.
    #[serde(flatten)]
    pub torn: Option<TornApplication>,
}

/// The fields are part of the JSON format.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct TornApplication {
    pub kind: ApplicationKind,
    pub subject: String,
    pub waves: BTreeSet<String>,
    pub topics: BTreeSet<String>,
}
