//! One screen of `status --watch`. It fits the terminal however large the migration is.

use std::cmp::Reverse;

use super::snapshot::Snapshot;
use crate::report::{RunState, StepState, WaveStatus, partition_heading, wave_lines};
use crate::words::{self, count, number, printable};

const MAX_STEPS: usize = 7;
const MAX_MESSAGE_LINES: usize = 3;
const MAX_WARNINGS: usize = 3;
const MAX_QUESTIONS: usize = 2;

pub fn lines(snapshot: &Snapshot, rows: usize, columns: usize) -> Vec<String> {
    let width = columns.saturating_sub(1).max(20);
    let height = rows.saturating_sub(1).max(1);
    let notes = notes(snapshot, width);
    let mut lines = waves(&snapshot.waves, width, height.saturating_sub(notes.len()));
    lines.extend(notes);
    lines.push(String::new());
    lines.extend(steps(snapshot));
    lines.extend(partitions(snapshot, height.saturating_sub(lines.len())));
    lines.truncate(height);
    lines
        .iter()
        .map(|line| console::truncate_str(&printable(line), width, "...").into_owned())
        .collect()
}

/// If they do not all fit, those that need someone come first.
fn waves(waves: &[WaveStatus], width: usize, room: usize) -> Vec<String> {
    if waves.is_empty() {
        return Vec::new();
    }
    let mut shown = Vec::from_iter(waves);
    if waves.len() + 2 > room {
        shown.sort_by_key(|it| {
            let is_asking = it.waits_for.as_ref().is_some_and(|it| it.question.is_some());
            let is_open = it.state != RunState::Finished;
            Reverse((is_asking, it.health, it.state == RunState::Running, is_open))
        });
        shown.truncate(room.saturating_sub(3).max(1));
    }
    let mut lines =
        Vec::from_iter(wave_lines(&shown, Some(width)).into_iter().map(|(_, line)| line));
    if shown.len() < waves.len() {
        lines.push(format!("... and {}", count(waves.len() - shown.len(), "more wave")));
    }
    lines.push(String::new());
    lines
}

fn notes(snapshot: &Snapshot, width: usize) -> Vec<String> {
    let subject = &snapshot.subject;
    let message = format!("{} {}", words::time(snapshot.facts.at), snapshot.message);
    let mut lines = words::wrap(&message, width);
    lines.truncate(MAX_MESSAGE_LINES);
    let problems =
        subject.problems.iter().map(|it| format!("{}: {}", it.health.word(), it.with_cause()));
    let warnings = snapshot.warnings(subject.wave.as_ref()).into_iter();
    lines.extend(problems.chain(warnings.map(|it| format!("warning: {it}"))).take(MAX_WARNINGS));

    // A narrow terminal cuts these from the waves' lines.
    let waits = [subject].into_iter().chain(&snapshot.waves).flat_map(|it| &it.waits_for);
    let mut questions =
        Vec::from_iter(waits.filter_map(|it| it.question.as_ref().zip(it.next.as_ref())));
    questions.dedup();
    for (question, command) in questions.into_iter().take(MAX_QUESTIONS) {
        lines.push(format!("waiting: {question}"));
        lines.extend(words::wrap(&format!("  {command}"), width));
    }
    lines
}

/// Shows the steps around the first that is not done.
fn steps(snapshot: &Snapshot) -> Vec<String> {
    let steps = Vec::from_iter(snapshot.own_steps());
    let current = steps.iter().position(|it| it.state != StepState::Done).unwrap_or(steps.len());
    let first = current.saturating_sub(MAX_STEPS / 2).min(steps.len().saturating_sub(MAX_STEPS));
    let shown = steps.iter().skip(first).take(MAX_STEPS);
    shown.map(|step| step.label() + step.message.as_deref().unwrap_or_default()).collect()
}

fn partitions(snapshot: &Snapshot, room: usize) -> Vec<String> {
    let copies = snapshot.share().copies;
    let Some(room @ 1..) = room.checked_sub(3).filter(|_| !copies.is_empty()) else {
        return Vec::new();
    };
    let mut lines = vec![String::new(), partition_heading()];
    lines.extend(copies.iter().take(room).map(|copy| copy.status.line()));
    if let Some(more @ 1..) = copies.len().checked_sub(room) {
        lines.push(format!("... and {} more, none of them worse", number(more)));
    }
    lines
}
