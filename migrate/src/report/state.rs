//! Where a migration and each of its waves stand, by the journal and the locks alone.

use super::status::{RunState, StepState};
use crate::journal::{Cutover, History, Running};
use crate::playbook::{Playbook, Step, Wave};
use crate::words::count;

/// A state, with the verb of the command that goes on from it.
pub struct State {
    pub state: RunState,
    /// A phrase to follow the name.
    pub phrase: String,
    pub next: Option<&'static str>,
}

impl State {
    fn new(state: RunState, phrase: impl Into<String>, next: Option<&'static str>) -> Self {
        Self { state, phrase: phrase.into(), next }
    }

    /// The state of work that has begun and has not ended, with or without a process at it.
    fn open(is_running: bool, phrase: impl Into<String>, verb: &'static str) -> Self {
        if is_running {
            return Self::new(RunState::Running, phrase, None);
        }
        Self::new(RunState::Unfinished, phrase, Some(verb))
    }

    pub fn of_wave(wave: &Wave, playbook: &Playbook, history: &History, running: &Running) -> Self {
        let cutover = history.part(Some(&wave.name));
        let is_running = running.has(Some(&wave.name));
        let done = cutover.progress.finished.len();
        let all = wave.steps.len();
        let is_restarting = || {
            cutover.restart.is_some()
                || history
                    .restarted
                    .iter()
                    .any(|topic| playbook.wave_of(topic).is_some_and(|it| it.name == wave.name))
        };
        if cutover.is_rolling_back() {
            Self::open(is_running, IN_ROLLBACK, "rollback")
        } else if is_running && is_restarting() {
            Self::open(true, "is being mirrored again", "run")
        } else if cutover.rolled_back.is_some() && cutover.is_in_doubt() {
            Self::open(is_running, BACK_IN_DOUBT, "rollback")
        } else if cutover.rolled_back.is_some() {
            Self::new(RunState::RolledBack, "was rolled back", Some("run"))
        } else if done == all && cutover.is_in_doubt() {
            Self::open(is_running, DONE_IN_DOUBT, "run")
        } else if done == all {
            Self::new(RunState::Finished, "has finished", None)
        } else if is_running {
            Self::open(true, format!("{} step {} of its {all}", doing(cutover), done + 1), "run")
        } else if cutover.progress.is_called_off {
            Self::new(RunState::RolledBack, "was rolled back before its promotion", Some("run"))
        } else if let Some((index, _)) =
            cutover.progress.failed.as_ref().filter(|_| cutover.progress.has_begun())
        {
            Self::open(false, format!("has failed at step {} of its {all}", index + 1), "run")
        } else if cutover.progress.has_begun() {
            Self::open(
                false,
                format!("is halted after {done} of its {}", count(all, "step")),
                "run",
            )
        } else {
            Self::new(RunState::NotStarted, "has not started", Some("run"))
        }
    }

    pub fn of_whole(playbook: &Playbook, history: &History, running: &Running) -> Self {
        let is_running = running.any();
        let all = playbook.steps.len();
        let left = playbook.steps.iter().filter(|it| history.is_left(it, playbook));
        let done = all - left.count();
        let is_back = |wave| history.part(wave).rolled_back.is_some();
        let is_all_back = match &*playbook.waves {
            [] => is_back(None),
            waves => {
                history.is_all_rolled_back || waves.iter().all(|wave| is_back(Some(&wave.name)))
            }
        };
        let is_back_in_doubt = match &*playbook.waves {
            [] => history.is_in_doubt,
            _ => history.rollbacks().any(|it| it.is_in_doubt()),
        };
        if history.cutovers().any(|it| it.is_rolling_back()) {
            Self::open(is_running, IN_ROLLBACK, "rollback")
        } else if is_all_back && history.cutovers().any(|it| it.restart.is_some()) {
            Self::open(is_running, "is being mirrored again", "run")
        } else if is_all_back && is_back_in_doubt {
            Self::open(is_running, BACK_IN_DOUBT, "rollback")
        } else if is_all_back {
            Self::new(RunState::RolledBack, "was rolled back", None)
        } else if done == all && history.is_in_doubt {
            Self::open(is_running, DONE_IN_DOUBT, "run")
        } else if done == all {
            Self::new(RunState::Finished, "has finished", None)
        } else if !is_running && !history.cutovers().any(|it| it.progress.has_begun()) {
            Self::new(RunState::NotStarted, "has not started", Some("run"))
        } else if !playbook.waves.is_empty() && !is_before_waves(playbook, history) {
            let is_moved = |wave: &&Wave| {
                Self::of_wave(wave, playbook, history, running).state == RunState::Finished
            };
            let moved = playbook.waves.iter().filter(is_moved).count();
            Self::open(
                is_running,
                format!("has moved {moved} of {}", count(playbook.waves.len(), "wave")),
                "run",
            )
        } else if is_running {
            Self::open(
                true,
                format!("{} step {} of {all}", doing(history.part(None)), done + 1),
                "run",
            )
        } else {
            Self::open(false, format!("is halted after {done} of {}", count(all, "step")), "run")
        }
    }
}

const IN_ROLLBACK: &str = "is in the middle of a rollback";
const BACK_IN_DOUBT: &str = "has gone back to the source, but its account is not closed";
const DONE_IN_DOUBT: &str = "has run every step, but its account is not closed";

fn doing(cutover: &Cutover) -> &'static str {
    let is_asking = cutover.progress.attempt.as_ref().and_then(|it| it.question()).is_some();
    if is_asking { "is waiting at" } else { "is running" }
}

/// The steps before the first wave are not all done.
pub fn is_before_waves(playbook: &Playbook, history: &History) -> bool {
    playbook.leading_steps().last().is_some_and(|step| history.done(step).is_none())
}

/// Also returns the step's result, its open question, or why it failed.
pub fn of_step<'a>(
    step: &Step,
    history: &'a History,
    running: &Running,
) -> (StepState, Option<&'a str>) {
    if let Some(done) = history.done(step) {
        return (StepState::Done, Some(&done.outcome.message));
    }
    match (history.failure_at(step), history.attempt_at(step)) {
        (Some(failure), _) => (StepState::Failed, Some(failure)),
        (None, Some(attempt)) if running.has(step.wave.as_ref()) => match attempt.question() {
            Some((question, _)) => (StepState::Waiting, Some(question)),
            None => (StepState::Running, None),
        },
        (None, Some(_)) => (StepState::Interrupted, None),
        (None, None) => (StepState::Pending, None),
    }
}
