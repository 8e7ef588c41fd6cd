//! What the account and the journal allow `migrate` to claim.

use super::job::Job;
use crate::clusters::fence::Fences;
use crate::journal::History;
use crate::judge::{self, Account, Summary};
use crate::playbook::{Action, Playbook, Step, Wave, concerns, covers};
use crate::steps::pause;
use crate::words::{count, some_of};

/// Sums up a run whose account has nothing open, for one wave or for all. A playbook that touches
/// no cluster has no account.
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
    summary.pauses = pause::taken(playbook, history);
    summary.pauses.retain(|pause| covers(wave, pause.wave.as_ref()));
    summary.warnings.splice(0..0, warnings(playbook, wave, history));
    summary.warnings.extend(fences.warnings());
    let retirement = playbook.actions().filter_map(|action| match action {
        Action::VerifyRetired(options) => Some(options.quiet_for),
        _ => None,
    });
    // Only an account of all waves can say whether the old cluster can go.
    if let Some((account, quiet_for)) = account.zip(retirement.last()).filter(|_| wave.is_none()) {
        let verdict = judge::retirement_claim(account, quiet_for);
        // A wave's own check watched only its topics.
        let is_watched =
            |part: &Playbook| history.last(part.wave.as_ref(), "verify_retired").is_some();
        if playbook.parts().iter().all(is_watched) || !verdict.warnings.is_empty() {
            summary.add("retirement", &verdict);
        }
    }
    summary.completed(playbook, &[])
}

/// Collects the warnings of the steps that are not checks. For one wave, it takes that wave's steps
/// and the shared ones.
pub fn warnings(playbook: &Playbook, wave: Option<&String>, history: &History) -> Vec<String> {
    // A stop ends with a sync of its own, which makes an earlier one's warnings stale.
    let stale = if history.stops().next().is_some() { "sync_groups" } else { "" };
    let done = || playbook.steps.iter().filter_map(|step| Some((step, history.done(step)?)));
    let counts = |step: &Step| {
        let is_ours = concerns(wave, step.wave.as_ref());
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
pub fn unfinished_state(
    job: &Job,
    wave: Option<&String>,
    history: &History,
    fences: &Fences,
) -> String {
    let playbook = &job.playbook;
    if !history.cutovers().any(|it| it.progress.has_begun()) {
        return "No step has run.".to_owned();
    }
    let steps = playbook.steps_for(wave);
    let done = steps.clone().filter(|step| !history.is_left(step, playbook)).count();
    let all = count(steps.count(), "step");
    let mirror = mirror_state(playbook, wave, history, fences);
    let mut state = format!("{done} of {all} done. {mirror}");
    let parts = history.parts_in(wave);
    for (wave, _) in parts.filter(|(_, it)| !it.source_fence.is_empty() && it.stop.is_none()) {
        state += &format!(" To lift the fence: {}", job.command_in("rollback", wave.as_ref()));
    }
    state
}

/// Says where the mirror stands for one wave, or for all. Waves that stand alike share a sentence.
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
    } else if cutover.is_forwarded && !cutover.is_forwarding() {
        "The switch is decided, and the destination is the cluster to use."
    } else if cutover.switch.is_some() {
        "A switch was asked for, and the brokers end it on one side or the other. Applications \
         that use the destination can go on."
    } else if cutover.is_forwarded {
        "This playbook has not switched. For the topics that are forwarded, the source is still the truth."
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
