//! What the account and the journal allow `migrate` to claim.

use std::collections::HashSet;

use super::fences::Fences;
use super::{Job, budget};
use crate::account::Account;
use crate::checks;
use crate::journal::{Cutover, History, Outcome};
use crate::playbook::{Action, Playbook};
use crate::report::Summary;
use crate::report::words::{count, some_of};

impl Summary {
    /// Files a check's outcome. `subject` names what it would have compared.
    pub fn add(&mut self, subject: &str, outcome: &Outcome) {
        match outcome.is_proof {
            true => self.proven.push(outcome.message.clone()),
            false => self.not_checked.push(format!("{subject}: {}", outcome.message)),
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
    pub(super) fn completed(mut self, playbook: &Playbook, unchecked: &[&str]) -> Self {
        let mut seen = HashSet::new();
        self.warnings.retain(|warning| seen.insert(warning.clone()));
        for (what, filter) in [("topics", &playbook.topics), ("groups", &playbook.groups)] {
            if filter.include != ".*" || !filter.exclude.is_empty() {
                self.not_checked.push(format!("{what} outside the filter ({filter})"));
            }
        }
        let unchecked: String = unchecked.iter().map(|subject| format!("{subject}, ")).collect();
        let and = if unchecked.is_empty() { "" } else { "and " };
        self.not_checked.push(format!("{unchecked}{and}offsets kept outside Kafka"));
        self
    }
}

/// Of a run whose account has nothing open. A playbook that touches no cluster has no account.
pub fn of_run(
    playbook: &Playbook,
    history: &History,
    account: Option<&Account>,
    fences: &Fences,
) -> Summary {
    let mut summary =
        account.map(|it| it.summary(&history.settle(playbook), history)).unwrap_or_default();
    summary.message =
        format!("{} has finished. {}", playbook.name, mirror_state(playbook, history, fences));
    summary.pauses = budget::taken(playbook, history);
    summary.warnings.splice(0..0, warnings(playbook, history));
    summary.warnings.extend(fences.warnings());
    let retirement = playbook.actions().filter_map(|action| match action {
        Action::VerifyRetired(options) => Some(options.quiet_for),
        _ => None,
    });
    if let Some((account, quiet_for)) = account.zip(retirement.last()) {
        let verdict = checks::retirement(account, quiet_for);
        // A wave's own check watched only its topics.
        let is_whole =
            playbook.parts().iter().all(|it| history.of(it).last("verify_retired").is_some());
        if is_whole || !verdict.warnings.is_empty() {
            summary.add("retirement", &verdict);
        }
    }
    summary.completed(playbook, &[])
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

/// Where an unfinished migration stands.
pub fn standing(job: &Job, history: &History, fences: &Fences) -> String {
    let (done, all) = (history.finished.len(), job.playbook.steps.len());
    if done == 0 && history.attempt.is_none() {
        return "No step has run.".to_owned();
    }
    let mut state = format!(
        "{done} of {} done. {}",
        count(all, "step"),
        mirror_state(&job.playbook, history, fences)
    );
    let is_held = |it: &Cutover| !it.source_fence.is_empty() && it.stop.is_none();
    if history.cutovers().any(is_held) {
        let wave = history.wave.as_ref().map(|it| format!(" --wave {it}")).unwrap_or_default();
        state += &format!(" To lift the fence: {}{wave}", job.command("rollback"));
    }
    state
}

pub fn mirror_state(playbook: &Playbook, history: &History, fences: &Fences) -> String {
    let mut states: Vec<(String, Vec<String>)> = Vec::new();
    for part in playbook.parts() {
        let state = part_state(&history.of(&part)) + &fences.sentences(&part.wave);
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
    let state = if cutover.rolled_back.is_some() {
        "It was rolled back, and the source is the cluster to use."
    } else if cutover.destination_fence.is_some() {
        "A rollback has begun: keep applications off both clusters until it has finished."
    } else if cutover.stop.is_some() {
        "The mirror is stopped, and the destination takes writes."
    } else if cutover.is_stop_decided {
        "The mirror was being stopped: keep applications off both clusters until that is settled."
    } else if history.last("discover_topics").is_some() {
        "This playbook has not stopped the mirror."
    } else if history.attempt.as_ref().is_some_and(|attempt| attempt.step == "discover_topics") {
        "The mirror may have begun to copy; the source is unchanged."
    } else {
        "This playbook has neither started nor stopped a copy."
    };
    state.to_owned()
}
