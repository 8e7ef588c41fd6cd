//! What the journal allows `migrate` to claim.

use std::collections::HashSet;

use crate::checks;
use crate::journal::{History, Outcome};
use crate::playbook::Playbook;
use crate::report::Summary;
use crate::report::words::count;

impl Summary {
    /// Files a check's outcome. `subject` names what it would have compared.
    pub(super) fn add(&mut self, subject: &str, outcome: &Outcome) {
        match outcome.is_proof {
            true => self.proven.push(outcome.message.clone()),
            false => self.not_checked.push(format!("{subject}: {}", outcome.message)),
        }
        self.warnings.extend_from_slice(&outcome.warnings);
    }

    /// Drops repeated warnings, and adds what no check looks at.
    pub(super) fn completed(mut self, playbook: &Playbook) -> Self {
        let mut seen = HashSet::new();
        self.warnings.retain(|warning| seen.insert(warning.clone()));
        for (what, filter) in [("topics", &playbook.topics), ("groups", &playbook.groups)] {
            if filter.include != ".*" || !filter.exclude.is_empty() {
                self.not_checked.push(format!("{what} outside the filter ({filter})"));
            }
        }
        self.not_checked
            .push("topic configs, ACLs, quotas, users, and offsets kept outside Kafka".to_owned());
        self
    }
}

pub fn of_run(playbook: &Playbook, history: &History, was_finished: bool) -> Summary {
    let name = &playbook.name;
    let message = match was_finished {
        true => format!(
            "{name} had finished already. Nothing was done or checked now; this is what that run found."
        ),
        false => format!("{name} has finished. {}", mirror_state(history)),
    };
    let mut summary = Summary { message, ..Summary::default() };

    // A stop ends with a sync of its own, which makes an earlier one's warnings stale.
    let stale = if history.stop.is_some() { "sync_groups" } else { "" };
    for finished in &history.finished {
        if !finished.step.starts_with("verify_") && finished.step != stale {
            summary.warnings.extend_from_slice(&finished.outcome.warnings);
        }
    }
    for (step, subject) in
        [("verify_offsets", "offsets"), ("verify_groups", "groups"), ("verify_data", "records")]
    {
        match (history.last(step), &history.stop) {
            (None, _) => summary.not_checked.push(format!("{subject}: the playbook has no {step}")),
            (Some(check), Some(stop)) if !check.at_cut && step == "verify_data" => {
                let cuts = stop.cuts.iter().map(|(place, cut)| (place, cut.offset()));
                summary.add(subject, &checks::data_conclusion(&history.compared, cuts, true));
            }
            (Some(check), Some(_)) if !check.at_cut => {
                summary
                    .not_checked
                    .push(format!("{subject} at the cut: {step} ran only before it"));
            }
            (Some(check), _) => summary.add(subject, &check.outcome),
        }
    }
    summary.completed(playbook)
}

/// Where an unfinished migration stands.
pub fn standing(playbook: &Playbook, history: &History) -> String {
    let (done, all) = (history.finished.len(), playbook.steps.len());
    if done == 0 && history.attempt.is_none() {
        return "No step has run.".to_owned();
    }
    format!("{done} of {} done. {}", count(all, "step"), mirror_state(history))
}

pub fn mirror_state(history: &History) -> &'static str {
    if history.stop.is_some() {
        "The mirror is stopped, and the destination takes writes."
    } else if history.is_stop_decided {
        "The mirror was being stopped: keep applications off both clusters until that is settled."
    } else if history.last("discover_topics").is_some() {
        "This playbook has not stopped the mirror, so its topics on the destination are read-only."
    } else if history.attempt.as_ref().is_some_and(|attempt| attempt.step == "discover_topics") {
        "The mirror may have begun to copy; the source is unchanged."
    } else {
        "This playbook has neither started nor stopped a copy."
    }
}
