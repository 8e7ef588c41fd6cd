//! What the account and the journal allow `migrate` to claim.

use std::collections::HashSet;

use super::fences::Fences;
use super::{Job, budget};
use crate::account::Account;
use crate::checks;
use crate::journal::{History, Outcome};
use crate::playbook::{Action, Playbook, Step, Wave};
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

/// Of a run whose account has nothing open, about one wave or all. A playbook that touches no
/// cluster has no account.
pub fn of_run(
    playbook: &Playbook,
    wave: Option<&String>,
    history: &History,
    account: Option<&Account>,
    fences: &Fences,
) -> Summary {
    let mut summary =
        account.map(|it| it.summary(&history.settle(playbook), history)).unwrap_or_default();
    let state = mirror_state(playbook, wave, history, fences);
    summary.message = match wave {
        Some(wave) => format!("Wave {wave} of {} has finished. {state}", playbook.name),
        None => format!("{} has finished. {state}", playbook.name),
    };
    summary.pauses = budget::taken(playbook, history);
    summary.pauses.retain(|pause| wave.is_none() || pause.wave.as_ref() == wave);
    summary.warnings.splice(0..0, warnings(playbook, wave, history));
    summary.warnings.extend(fences.warnings());
    let retirement = playbook.actions().filter_map(|action| match action {
        Action::VerifyRetired(options) => Some(options.quiet_for),
        _ => None,
    });
    // Only an account of all waves can say whether the old cluster can go.
    if let Some((account, quiet_for)) = account.zip(retirement.last()).filter(|_| wave.is_none()) {
        let verdict = checks::retirement(account, quiet_for);
        // A wave's own check watched only its topics.
        let is_watched =
            |part: &Playbook| history.last(part.wave.as_ref(), "verify_retired").is_some();
        if playbook.parts().iter().all(is_watched) || !verdict.warnings.is_empty() {
            summary.add("retirement", &verdict);
        }
    }
    summary.completed(playbook, &[])
}

/// Those of the steps that are no checks: of all, or of one wave's and of those outside the waves.
pub fn warnings(playbook: &Playbook, wave: Option<&String>, history: &History) -> Vec<String> {
    // A stop ends with a sync of its own, which makes an earlier one's warnings stale.
    let stale = if history.stops().next().is_some() { "sync_groups" } else { "" };
    let done = || playbook.steps.iter().filter_map(|step| Some((step, history.done(step)?)));
    let counts = |step: &Step| {
        let is_ours = wave.is_none() || step.wave.is_none() || step.wave.as_ref() == wave;
        // No account repeats what `verify_retired` has watched.
        let is_repeated = step.name.starts_with("verify_") && step.name != "verify_retired";
        is_ours && !is_repeated && step.name != stale
    };
    let steps = done().filter(|(step, _)| counts(step));
    let mut warnings: Vec<_> = steps.flat_map(|(_, done)| done.outcome.warnings.clone()).collect();
    let throttles = done().filter(|(step, _)| step.name == "throttle");
    let throttle = throttles.max_by_key(|(_, done)| done.sequence).map(|(step, _)| &step.action);
    if wave.is_none() && matches!(throttle, Some(Action::Throttle { rate: Some(_) })) {
        warnings.push("the destination's throttle is still on; `throttle: off` removes it".into());
    }
    warnings
}

/// Where an unfinished migration stands, or one wave of it.
pub fn standing(job: &Job, wave: Option<&String>, history: &History, fences: &Fences) -> String {
    let playbook = &job.playbook;
    if !history.cutovers().any(|it| it.progress.has_begun()) {
        return "No step has run.".to_owned();
    }
    let leading = playbook.leading_steps().len();
    let is_ours =
        |step: &&Step| wave.is_none() || step.number <= leading || step.wave.as_ref() == wave;
    let steps = playbook.steps.iter().filter(is_ours);
    let done = steps.clone().filter(|step| !history.is_left(step, playbook)).count();
    let (all, mirror) =
        (count(steps.count(), "step"), mirror_state(playbook, wave, history, fences));
    let mut state = format!("{done} of {all} done. {mirror}");
    let parts = history.parts().filter(|(name, _)| wave.is_none() || name.as_ref() == wave);
    for (wave, _) in parts.filter(|(_, it)| !it.source_fence.is_empty() && it.stop.is_none()) {
        state += &format!(" To lift the fence: {}", job.command_in("rollback", wave.as_ref()));
    }
    state
}

/// Of one wave, or of all. Waves that stand alike share a sentence.
pub fn mirror_state(
    playbook: &Playbook,
    wave: Option<&String>,
    history: &History,
    fences: &Fences,
) -> String {
    let state = |wave: Option<&String>| {
        part_state(wave, history).to_owned() + &fences.sentences(&wave.cloned())
    };
    if wave.is_some() || playbook.waves.is_empty() {
        return state(wave);
    }
    let mut states: Vec<(String, Vec<&String>)> = Vec::new();
    for Wave { name, .. } in playbook.waves.iter() {
        let state = state(Some(name));
        match states.iter_mut().find(|(other, _)| *other == state) {
            Some((_, waves)) => waves.push(name),
            None => states.push((state, vec![name])),
        }
    }
    let named = states.into_iter().map(|(state, waves)| match waves[..] {
        [wave] => format!("Wave {wave}: {state}"),
        _ => format!("Waves {}: {state}", some_of(waves)),
    });
    named.collect::<Vec<_>>().join(" ")
}

fn part_state(wave: Option<&String>, history: &History) -> &'static str {
    let cutover = history.part(wave);
    let attempts = [wave, None].map(|wave| &history.part(wave).progress.attempt);
    if cutover.rolled_back.is_some() {
        "It was rolled back, and the source is the cluster to use."
    } else if cutover.destination_fence.is_some() {
        "A rollback has begun: keep applications off both clusters until it has finished."
    } else if cutover.stop.is_some() {
        "The mirror is stopped, and the destination takes writes."
    } else if cutover.is_stop_decided {
        "The mirror was being stopped: keep applications off both clusters until that is settled."
    } else if cutover.restarts > 0 {
        "It is mirrored again since its rollback, and the source is the cluster to use."
    } else if history.last(wave, "discover_topics").is_some() {
        "This playbook has not stopped the mirror."
    } else if attempts.into_iter().flatten().any(|attempt| attempt.step == "discover_topics") {
        "The mirror may have begun to copy; the source is unchanged."
    } else {
        "This playbook has neither started nor stopped a copy."
    }
}
