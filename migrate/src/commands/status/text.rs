//! A snapshot as lines of text and of JSON.

use super::frame;
use super::snapshot::Snapshot;
use crate::report::page::Tone;
use crate::report::{Event, Health, Reporter, WaitKind, wave_lines};
use crate::words::{count, number};

const WORST_IN_OVERVIEW: usize = 5;
const WORST_IN_JSON: usize = 20;
const MAX_CLIENTS: usize = 40;

pub fn waves_and_steps(snapshot: &Snapshot, reporter: &Reporter) {
    snapshot.waves.iter().for_each(|wave| reporter.write_json(&Event::WaveStatus(wave)));
    if !snapshot.waves.is_empty() {
        reporter.table(&wave_lines(&Vec::from_iter(&snapshot.waves), None));
    }
    for step in snapshot.steps() {
        if snapshot.is_overview() && step.wave.is_some() {
            reporter.write_json(&Event::Step(&step));
        } else {
            reporter.emit(Event::Step(&step));
        }
    }
}

/// Shows all that follows the steps.
pub fn rest(snapshot: &Snapshot, reporter: &Reporter) {
    let share = snapshot.share();
    let subject = &snapshot.subject;
    for (index, copy) in share.copies.iter().enumerate() {
        if snapshot.is_overview() && (copy.is_even() || index >= WORST_IN_OVERVIEW) {
            reporter.write_json(&Event::Partition(&copy.status));
        } else {
            reporter.emit(Event::Partition(&copy.status));
        }
    }
    if subject.wave.is_some() && !share.clients.is_empty() {
        reporter.heading("Clients");
        let shown = share.clients.iter().take(MAX_CLIENTS).map(|it| {
            (Tone::Plain, format!("  {:<10} {}. {}", it.state_word(), it.name, it.detail))
        });
        let more = share.clients.len().checked_sub(MAX_CLIENTS).filter(|more| *more > 0);
        let all = snapshot.facts.job().command("clients");
        let more = more.map(|it| (Tone::Plain, format!("  ... and {} more: {all}", number(it))));
        reporter.table(&Vec::from_iter(shown.chain(more)));
    }
    for problem in &subject.problems {
        let mark = if problem.health == Health::Critical { "CRITICAL: " } else { "" };
        reporter.warn(format!("{mark}{}", problem.with_cause()));
    }
    snapshot.warnings(subject.wave.as_ref()).iter().for_each(|warning| reporter.warn(warning));
    if snapshot.is_overview() {
        let waves = count(snapshot.waves.len(), "wave");
        reporter.heading(&format!(
            "Add --wave NAME for the steps, partitions and clients of any of the {waves}."
        ));
    }
    reporter.emit(snapshot.event());
    if let Some(wait) = subject.waits_for.as_ref().filter(|it| it.kind == WaitKind::Approval) {
        reporter.table(&[(Tone::Warn, format!("It waits for {}", wait.line()))]);
    }
}

/// Shows each snapshot of `status --watch`.
#[derive(Default)]
pub struct WatchOutput {
    /// What a log was last told of the whole, and of each wave.
    told: Vec<String>,
}

impl WatchOutput {
    pub fn show(&mut self, snapshot: &Snapshot, reporter: &Reporter) {
        let share = snapshot.share();
        snapshot.waves.iter().for_each(|wave| reporter.write_json(&Event::WaveStatus(wave)));
        snapshot.steps().for_each(|step| reporter.write_json(&Event::Step(&step)));
        let worst = share.copies.iter().take(WORST_IN_JSON);
        worst.for_each(|copy| reporter.write_json(&Event::Partition(&copy.status)));
        reporter.write_json(&snapshot.event());
        if let Some((rows, columns)) = reporter.terminal_size() {
            return reporter.redraw(&frame::lines(snapshot, rows, columns));
        }
        let news = log_lines(snapshot);
        let worst = share.copies.first().filter(|it| !it.is_even());
        let worst = worst.map(|it| format!(" The worst is {}.", it.name())).unwrap_or_default();
        for line in news.iter().filter(|line| !self.told.contains(line)) {
            reporter.log(&format!("{line}{}", if *line == snapshot.message { &worst } else { "" }));
        }
        self.told = news;
    }
}

/// A wave's line has no lag, which would make it news each second.
fn log_lines(snapshot: &Snapshot) -> Vec<String> {
    let waves = snapshot.waves.iter().filter_map(|it| {
        let owner = it.owner.as_ref().map(|owner| format!(" ({owner})")).unwrap_or_default();
        let wait = it.waits_for.as_ref().map(|it| format!("; waits for {}", it.line()));
        let [moved, not_moved] = it.client_words();
        Some(format!(
            "Wave {}{owner}: {}, {}; clients moved {moved}, not moved {not_moved}{}",
            it.wave.as_ref()?,
            it.state_word(),
            it.health.word(),
            wait.unwrap_or_default()
        ))
    });
    let subject = &snapshot.subject;
    let question = subject
        .waits_for
        .iter()
        .filter(|it| it.kind == WaitKind::Approval && subject.wave.is_none());
    let question = question.map(|it| format!("It waits for {}", it.line()));
    let problems =
        subject.problems.iter().map(|it| format!("{}: {}", it.health.word(), it.with_cause()));
    waves.chain([snapshot.message.clone()]).chain(question).chain(problems).collect()
}
