//! What the journal allows `migrate` to claim.

use std::collections::HashSet;

use super::{Job, budget};
use crate::checks;
use crate::journal::{Cutover, History, Outcome};
use crate::playbook::{Action, Playbook};
use crate::report::Summary;
use crate::report::words::{count, some_of};

impl Summary {
    /// Files a check's outcome. `subject` names what it would have compared.
    pub(super) fn add(&mut self, subject: &str, outcome: &Outcome) {
        match outcome.is_proof {
            true => self.proven.push(outcome.message.clone()),
            false => self.not_checked.push(format!("{subject}: {}", outcome.message)),
        }
        self.warnings.extend_from_slice(&outcome.warnings);
    }

    /// Takes in what was found in one wave, or in a playbook that has none.
    pub(super) fn add_part(&mut self, part: &Playbook, found: Self) {
        let prefix = part.wave.as_ref().map(|wave| format!("wave {wave}: ")).unwrap_or_default();
        let named = |lines: Vec<String>| lines.into_iter().map(|line| format!("{prefix}{line}"));
        self.proven.extend(named(found.proven));
        self.not_checked.extend(named(found.not_checked));
        self.warnings.extend(found.warnings);
    }

    /// Drops repeated warnings, and adds what no check looked at.
    pub(super) fn completed(mut self, playbook: &Playbook, unchecked: &[&str]) -> Self {
        let mut seen = HashSet::new();
        self.warnings.retain(|warning| seen.insert(warning.clone()));
        for (what, filter) in [("topics", &playbook.topics), ("groups", &playbook.groups)] {
            if filter.include != ".*" || !filter.exclude.is_empty() {
                self.not_checked.push(format!("{what} outside the filter ({filter})"));
            }
        }
        for wave in playbook.waves.iter().filter(|it| it.groups.include != playbook.groups.include)
        {
            self.not_checked.push(format!("wave {}: groups other than {}", wave.name, wave.groups));
        }
        if playbook.waves.last().is_some_and(|wave| !wave.is_rest) {
            self.not_checked.push("topics in no wave, which stay read-only".to_owned());
        }
        let unchecked: String = unchecked.iter().map(|subject| format!("{subject}, ")).collect();
        let and = if unchecked.is_empty() { "" } else { "and " };
        self.not_checked.push(format!("{unchecked}{and}offsets kept outside Kafka"));
        self
    }
}

pub fn of_run(playbook: &Playbook, history: &History, was_finished: bool) -> Summary {
    let name = &playbook.name;
    let message = match was_finished {
        true => format!(
            "{name} had finished already. Nothing was done or checked now; this is what that run found."
        ),
        false => format!("{name} has finished. {}", mirror_state(playbook, history)),
    };
    let pauses = budget::taken(playbook, history);
    let mut summary =
        Summary { message, pauses, warnings: warnings(playbook, history), ..Summary::default() };
    for part in playbook.parts() {
        summary.add_part(&part, of_checks(&history.of(&part)));
    }

    let mut unchecked = Vec::new();
    let has_configs = |part: &Playbook| history.of(part).last("verify_configs").is_some();
    unchecked.extend((!playbook.parts().iter().all(has_configs)).then_some("topic configs"));
    for (step, subject) in
        [("verify_acls", "ACLs"), ("copy_quotas", "quotas"), ("copy_users", "users")]
    {
        match history.finished.iter().rfind(|done| done.step == step) {
            Some(done) if done.outcome.is_proof || step == "verify_acls" => {
                summary.add(subject, &done.outcome)
            }
            Some(_) => {}
            None => unchecked.push(subject),
        }
    }
    summary.completed(playbook, &unchecked)
}

/// Those of the steps that are no checks.
pub fn warnings(playbook: &Playbook, history: &History) -> Vec<String> {
    // A stop ends with a sync of its own, which makes an earlier one's warnings stale.
    let stale = if history.stops().next().is_some() { "sync_groups" } else { "" };
    let steps =
        history.finished.iter().filter(|it| !it.step.starts_with("verify_") && it.step != stale);
    let mut warnings: Vec<_> = steps.flat_map(|done| done.outcome.warnings.clone()).collect();
    let done = playbook.steps.iter().take(history.finished.len());
    if let Some(Action::Throttle { rate: Some(_) }) =
        done.rev().find(|it| it.name == "throttle").map(|it| &it.action)
    {
        warnings.push("the destination's throttle is still on; `throttle: off` removes it".into());
    }
    warnings
}

fn of_checks(history: &History) -> Summary {
    let mut summary = Summary::default();
    for (step, subject) in
        [("verify_offsets", "offsets"), ("verify_groups", "groups"), ("verify_data", "records")]
    {
        match (history.last(step), history.stop()) {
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
    for (step, subject) in [("verify_configs", "topic configs"), ("verify_retired", "retirement")] {
        history.last(step).inspect(|check| summary.add(subject, &check.outcome));
    }
    summary
}

/// Where an unfinished migration stands.
pub fn standing(job: &Job, history: &History) -> String {
    let (done, all) = (history.finished.len(), job.playbook.steps.len());
    if done == 0 && history.attempt.is_none() {
        return "No step has run.".to_owned();
    }
    let mut state =
        format!("{done} of {} done. {}", count(all, "step"), mirror_state(&job.playbook, history));
    let is_held = |it: &Cutover| !it.source_fence.is_empty() && it.stop.is_none();
    if history.cutovers().any(is_held) {
        let wave = history.wave.as_ref().map(|it| format!(" --wave {it}")).unwrap_or_default();
        state += &format!(" To lift the fence: {}{wave}", job.command("rollback"));
    }
    state
}

pub fn mirror_state(playbook: &Playbook, history: &History) -> String {
    let mut states: Vec<(String, Vec<String>)> = Vec::new();
    for part in playbook.parts() {
        let state = part_state(&history.of(&part));
        match states.last_mut().filter(|(last, _)| *last == state) {
            Some((_, waves)) => waves.extend(part.wave),
            None => states.push((state, part.wave.into_iter().collect())),
        }
    }
    let named = states.into_iter().map(|(state, waves)| match waves.len() {
        0 => state,
        1 => format!("Wave {}: {state}", waves[0]),
        _ => format!("Waves {}: {state}", some_of(waves)),
    });
    named.collect::<Vec<_>>().join(" ")
}

fn part_state(history: &History) -> String {
    let cutover = history.cutover();
    let mirror = if cutover.rolled_back.is_some() {
        "It was rolled back: the source takes writes, and the destination is fenced."
    } else if cutover.destination_fence.is_some() {
        "A rollback has begun: keep applications off both clusters until it has finished."
    } else if cutover.stop.is_some() {
        "The mirror is stopped, and the destination takes writes."
    } else if cutover.is_stop_decided {
        "The mirror was being stopped: keep applications off both clusters until that is settled."
    } else if history.last("discover_topics").is_some() {
        "This playbook has not stopped the mirror, so its topics on the destination are read-only."
    } else if history.attempt.as_ref().is_some_and(|attempt| attempt.step == "discover_topics") {
        "The mirror may have begun to copy; the source is unchanged."
    } else {
        "This playbook has neither started nor stopped a copy."
    };
    match cutover.source_fence.is_empty() {
        true => mirror.to_owned(),
        false => format!("{mirror} The source is fenced."),
    }
}
