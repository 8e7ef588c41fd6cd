//! Judges both clusters before anything changes, and says what would go wrong.

mod access;
mod advice;
mod applications;
mod capacity;
mod contents;
mod elections;
mod facts;
mod selection;
mod settings;
mod torn;
mod way_back;

use std::collections::BTreeSet;
use std::fmt::Display;

use super::{Account, Status};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::journal::Outcome;
use crate::words::{self, count};

pub use advice::{Advice, Severity};
pub use applications::{Application, ApplicationKind, Applications, ElectingGroups};
pub use capacity::copy_time;
pub use facts::{Access, Acls, BatchTraits, Contents, Passage, PreflightFacts, Refusal, Settings};
pub use torn::torn_applications;
pub use way_back::mirrors_back_behind_acls;

const UNSEEN: [&str; 2] = [
    "clients older than Kafka 2.1, which Kafka 4 and Ferry refuse",
    "other users of ZooKeeper, which must move before it is shut down",
];

#[derive(Default)]
pub struct Examination {
    /// What could not be seen on this source.
    unseen: Vec<String>,
    pub advice: Vec<Advice>,
    /// What was selected, in words.
    subject: String,
    /// The size of the selected topics in bytes, if the source tells.
    size: Option<u64>,
}

pub fn examine(facts: &PreflightFacts<'_>) -> Examination {
    let mut found = Examination::default();
    access::examine(facts, &mut found);
    selection::examine(facts, &mut found);
    contents::examine(facts, &mut found);
    capacity::examine(facts, &mut found);
    settings::examine(facts, &mut found);
    torn::examine(facts, &mut found);
    elections::examine(facts, &mut found);
    way_back::examine(facts, &mut found);
    found.add_account(&facts.account, &facts.moved);

    let partitions = count(facts.topics.values().sum::<usize>(), "partition");
    let size = found.size.map(|size| format!(", {}", words::bytes(size))).unwrap_or_default();
    let left = if facts.moved.is_empty() { "" } else { " left to move" };
    found.subject = format!("{}{left} ({partitions}{size})", count(facts.topics.len(), "topic"));
    found
}

impl Examination {
    fn add(&mut self, severity: Severity, code: Code, what: impl Display, remedy: impl Display) {
        self.advice.push(Advice {
            severity,
            code,
            message: what.to_string(),
            remedy: remedy.to_string(),
            torn: None,
        });
    }

    /// What would keep `create_mirror` from copying.
    fn add_account(&mut self, account: &Account, moved: &BTreeSet<String>) {
        for item in account.items.iter().filter(|item| item.status != Status::Moved) {
            if item.finding.topic.as_ref().is_some_and(|topic| moved.contains(topic)) {
                continue;
            }
            let finding = &item.finding;
            let code = item.finding.code.unwrap_or(Code::Excluded);
            // The other examinations say which right is missing.
            let Some(remedy) = code.remedy().filter(|_| code != Code::Permission) else { continue };
            match &finding.accept {
                Some(line) => {
                    let remedy = format!("{remedy} Or add to `accept:` the line {line}");
                    self.add(Severity::Blocker, code, &finding.message, remedy);
                }
                None => self.add(
                    Severity::Warning,
                    code,
                    &finding.message,
                    "The playbook lets it pass.",
                ),
            }
        }
    }

    /// Adds a blocker for what a step would later fail with.
    fn add_failure(&mut self, code: Code, failure: Failure) {
        let details: Vec<_> = failure.findings.iter().map(|it| &it.message).collect();
        let what = if details.is_empty() {
            failure.message.clone()
        } else {
            format!("{} ({})", failure.message, words::some_of(details))
        };
        self.add(Severity::Blocker, code, what, failure.remedy.as_deref().unwrap_or("Mend that."));
    }

    /// Makes a warning of each blocker whose code is in `ignore`, and fails if a blocker is left.
    pub fn conclude(&mut self, ignore: &BTreeSet<String>) -> Result<Outcome> {
        let mut waived = Vec::new();
        for advice in &mut self.advice {
            if advice.severity == Severity::Blocker && ignore.contains(advice.code.name()) {
                advice.severity = Severity::Warning;
                waived.push(format!("a blocker was ignored: {}", advice.message));
            }
        }
        self.advice.sort_by_cached_key(|it| (it.severity, it.code.name(), it.clone()));
        self.advice.dedup();

        let tally = |severity| self.advice.iter().filter(|it| it.severity == severity).count();
        match tally(Severity::Blocker) {
            0 => {
                let warnings = count(tally(Severity::Warning), "warning");
                Ok(Outcome::new(format!("no blocker and {warnings} for {}", self.subject))
                    .warnings(waived))
            }
            blockers => {
                Err(Failure::found(format!("preflight found {}", count(blockers, "blocker")))
                    .remedy(
                        "Mend each, or accept it by its code: `preflight: { ignore: [code] }`.",
                    ))
            }
        }
    }

    /// What this preflight could not see, followed by what none can.
    pub fn unseen(&self) -> impl Iterator<Item = &str> {
        self.unseen.iter().map(String::as_str).chain(UNSEEN)
    }
}
