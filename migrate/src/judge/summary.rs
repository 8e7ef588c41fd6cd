//! What a command has proven, and what it has not looked at.

use std::collections::HashSet;

use serde::Serialize;

use super::Totals;
use crate::journal::Outcome;
use crate::playbook::Playbook;

#[derive(Debug, Serialize)]
pub struct PauseTaken {
    pub wave: Option<String>,
    pub seconds: f64,
    pub message: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub message: String,
    pub pauses: Vec<PauseTaken>,
    pub proven: Vec<String>,
    pub warnings: Vec<String>,
    pub not_checked: Vec<String>,
    pub account: Option<Totals>,
}

impl Summary {
    /// Files a check's outcome. `subject` names what it would have compared.
    pub fn add(&mut self, subject: &str, outcome: &Outcome) {
        if outcome.is_proof {
            self.proven.push(outcome.message.clone());
        } else {
            self.not_checked.push(format!("{subject}: {}", outcome.message));
        }
        self.warnings.extend_from_slice(&outcome.warnings);
    }

    /// Takes in what was found in one wave, or in a playbook that has none.
    pub fn add_part(&mut self, wave: Option<&String>, found: Self) {
        let prefix = wave.map(|wave| format!("wave {wave}: ")).unwrap_or_default();
        let named = |lines: Vec<String>| lines.into_iter().map(|line| format!("{prefix}{line}"));
        self.proven.extend(named(found.proven));
        self.not_checked.extend(named(found.not_checked));
        self.warnings.extend(found.warnings);
    }

    /// Drops repeated warnings, and adds what no check looked at.
    pub fn completed(mut self, playbook: &Playbook, unchecked: &[&str]) -> Self {
        let mut seen = HashSet::new();
        self.warnings.retain(|warning| seen.insert(warning.clone()));
        for (what, filter) in [("topics", &playbook.topics), ("groups", &playbook.groups)] {
            if &*filter.include != ".*" || !filter.exclude.is_empty() {
                self.not_checked.push(format!("{what} outside the filter ({filter})"));
            }
        }
        let unchecked: String = unchecked.iter().map(|subject| format!("{subject}, ")).collect();
        let and = if unchecked.is_empty() { "" } else { "and " };
        self.not_checked.push(format!("{unchecked}{and}offsets kept outside Kafka"));
        self
    }
}
