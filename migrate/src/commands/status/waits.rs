//! What a wave, or a whole migration, waits for.

use super::clients::ClientStatus;
use super::facts::StatusFacts;
use super::files::Files;
use crate::judge::clients::MoveState;
use crate::playbook::Step;
use crate::report::state::{State, is_before_waves};
use crate::report::{RunState, Wait, WaitKind};
use crate::words::{self, count};

pub fn of(
    facts: &StatusFacts,
    wave: Option<&String>,
    state: &State,
    clients: &[&ClientStatus],
) -> Option<Wait> {
    let Files { job, history, .. } = &*facts.files;
    let playbook = &job.playbook;
    let cutover = history.part(wave);
    let next = state.next.map(|verb| job.command_in(verb, wave));
    let command =
        |message: &str| Some(Wait::new(WaitKind::Command, message).ended_by(next.clone()));
    if state.next == Some("rollback") {
        return command("its rollback to be finished");
    }
    if cutover.is_rolling_back() {
        return Some(Wait::new(WaitKind::Step, "its rollback"));
    }
    if state.state == RunState::RolledBack {
        return next.as_ref().and_then(|_| command("a new run"));
    }
    if state.state == RunState::Finished {
        let late = named(clients.iter().filter(|it| it.state == MoveState::NotMoved))?;
        return cutover.promotion().map(|_| Wait::new(WaitKind::Client, format!("{late} to move")));
    }
    let current = |wave: Option<&String>| {
        playbook.steps_of(wave.map(String::as_str)).find(|step| history.is_left(step, playbook))
    };
    if wave.is_some() && is_before_waves(playbook, history) {
        let shared = current(None).and_then(|step| at_step(facts, step, &[], next.clone()));
        let Some(shared) = shared else {
            return Some(Wait::new(WaitKind::SharedSteps, "the shared steps").ended_by(next));
        };
        let message = format!("the shared steps: {}", shared.message);
        return Some(Wait { kind: WaitKind::SharedSteps, message, ..shared });
    }
    let mut steps = playbook.steps_of(wave.map(String::as_str));
    // A pause that was called off has taken the wave back to before the step that failed.
    let failed = steps.find(|step| history.failure_at(step).is_some());
    let step = failed.or_else(|| current(wave));
    if let Some(wait) = step.and_then(|step| at_step(facts, step, clients, next.clone())) {
        return Some(wait);
    }
    match state.state {
        _ if wave.is_none() && !playbook.waves.is_empty() && is_left_to_waves(facts) => None,
        RunState::Running => Some(Wait::new(WaitKind::Step, "the command that is at work on it")),
        RunState::NotStarted => command("its start"),
        _ if step.is_none() => command("its account to be closed"),
        _ => command("a run to go on with it"),
    }
}

/// Some wave has steps left, and its own line says what it waits for.
fn is_left_to_waves(facts: &StatusFacts) -> bool {
    let Files { job, history, .. } = &*facts.files;
    let mut own = job.playbook.steps.iter().filter(|step| step.wave.is_some());
    own.any(|step| history.is_left(step, &job.playbook))
}

/// Returns `None` unless the step has failed, or is under way.
fn at_step(
    facts: &StatusFacts,
    step: &Step,
    clients: &[&ClientStatus],
    next: Option<String>,
) -> Option<Wait> {
    let Files { job, history, .. } = &*facts.files;
    let name = format!("step {} ({})", step.number, step.name);
    let blocking = named(clients.iter().filter(|it| it.holds_up(&step.action)));
    let is_running = facts.running.has(step.wave.as_ref());
    if let Some(failure) = history.failure_at(step) {
        let blocking = blocking.map(|it| format!("; held up by {it}")).unwrap_or_default();
        let message = format!("a remedy: {name} failed: {failure}{blocking}");
        return Some(Wait::new(WaitKind::Failure, message).ended_by(next));
    }
    let attempt = history.attempt_at(step).filter(|_| is_running)?;
    if let Some((question, _)) = attempt.question() {
        let approve = job.command_in("approve", step.wave.as_ref());
        return Some(Wait {
            kind: WaitKind::Approval,
            message: format!("an answer: {question}"),
            question: Some(question.clone()),
            next: Some(format!("{approve} --step {}", step.number)),
        });
    }
    Some(match blocking {
        Some(blocking) => {
            Wait::new(WaitKind::Client, format!("{blocking} to leave the source, at {name}"))
        }
        None => Wait::new(WaitKind::Step, format!("{name}, since {}", words::time(attempt.began))),
    })
}

/// The first by name, and how many more.
fn named<'a>(mut clients: impl Iterator<Item = &'a &'a ClientStatus>) -> Option<String> {
    let first = clients.next()?;
    Some(match clients.count() {
        0 => first.name.clone(),
        more => format!("{} and {}", first.name, count(more, "more client")),
    })
}
