//! Events as people see them: wrapped, coloured and with a bar on a terminal, and as plain
//! lines with the time in a log.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};
use std::time::{Duration, SystemTime};

use console::{Style, Term};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use super::Event;
use super::meter::Progress;
use super::page::Tone;
use super::status::{PartitionStatus, StepState, StepStatus, partition_heading};
use crate::judge::Summary;
use crate::judge::preflight::{Advice, Severity};
use crate::words::{self, count, number, printable};

const MAX_STEPS_LISTED: usize = 40;
/// Of a run of like lines (topics, findings, warnings), people get this many. JSON has them all.
const MAX_LIKE_LINES: usize = 20;
const MAX_LINES_TO_ACCEPT: usize = 100;
const MAX_WIDTH: usize = 100;

pub struct Screen {
    is_terminal: bool,
    state: Mutex<ScreenState>,
}

#[derive(Default)]
struct ScreenState {
    bar: Option<ProgressBar>,
    /// It is set once a run has begun, since only then does a log's reader care when things
    /// happened.
    shows_time: bool,
    /// The kind of the latest lines, and how many of them came in a row.
    like_lines: Option<(&'static str, usize)>,
    /// How many lines `redraw` has on the screen.
    drawn: usize,
    /// The lines that would accept the findings so far. An error ends with them.
    accept: BTreeSet<String>,
}

fn plain() -> Style {
    Style::new().for_stderr()
}

impl Screen {
    pub fn new() -> Self {
        Self { is_terminal: std::io::stderr().is_terminal(), state: Mutex::default() }
    }

    pub fn show(&self, event: &Event<'_>) {
        if let Event::Finding(finding) = event {
            self.state.lock().accept.extend(finding.accept.clone());
        }
        let Some(position) = self.place_among_like_lines(event) else { return };
        match *event {
            Event::Started { name, source, destination } => {
                self.state.lock().shows_time = !self.is_terminal;
                self.line("", plain(), &format!("{name}: from {source} to {destination}"));
            }
            Event::Valid { name, source, destination, ref topics, ref groups, ref steps } => {
                self.line("✓ ", plain().green(), &format!("The playbook {name} is valid."));
                self.line("  from    ", plain().dim(), source);
                self.line("  to      ", plain().dim(), destination);
                self.line("  topics  ", plain().dim(), topics);
                self.line("  groups  ", plain().dim(), groups);
                let mut shown = steps[..steps.len().min(MAX_STEPS_LISTED)].join(", ");
                if let Some(more @ 1..) = steps.len().checked_sub(MAX_STEPS_LISTED) {
                    shown += &format!(" and {} more", number(more));
                }
                self.line("  steps   ", plain().dim(), &shown);
            }
            Event::StepStarted { number, of, step, wave } => {
                let step = words::step(step, wave);
                self.line(&format!("[{number}/{of}] {step}"), plain().bold(), "");
            }
            Event::StepFinished { message, seconds, .. } => {
                let took = words::duration(Duration::from_secs_f64(seconds.max(0.001)));
                let mark = if self.is_terminal { "    ✓ " } else { "    done: " };
                self.line(mark, plain().green(), &format!("{message} ({took})"));
            }
            Event::Progress(progress) if !self.is_terminal => {
                let waiting = progress.waiting_for.as_ref().map(|what| format!("; {what}"));
                let text = format!("{}{}", figures(progress), waiting.unwrap_or_default());
                self.line("    ", plain(), &format!("{}% {text}", percent(progress)));
            }
            Event::Progress(_) | Event::Cut { .. } | Event::Accounted(_) => {}
            Event::Topic { topic, partitions, included: true, ref reason } => {
                let size = count(partitions, "partition");
                self.line("    + ", plain().green(), &format!("{topic} ({size}) {reason}"));
            }
            Event::Topic { topic, ref reason, .. } => {
                self.line("    - ", plain().dim(), &format!("{topic} {reason}"));
            }
            Event::Note { message } => self.line("    ", plain(), message),
            Event::Warning { message } => self.line("    warning: ", plain().yellow(), message),
            Event::Finding(finding) => {
                let mark = if self.is_terminal { "    ✗ " } else { "    found: " };
                self.line(mark, plain().red(), &finding.message);
            }
            Event::Advice(advice) => self.advice(advice),
            Event::Unseen { message } => self.line("    not seen: ", plain().dim(), message),
            Event::Planned { message, next } => {
                self.gap();
                self.line("", plain(), message);
                self.command(next);
            }
            Event::Wave { name, topics, size: Some(size), .. } => {
                let owner = size.owner.as_ref().map(|it| format!("{it}; ")).unwrap_or_default();
                let bytes = size.bytes.map(|it| format!(", {}", words::bytes(it)));
                let topics = count(topics.len(), "topic");
                let partitions = count(size.partitions, "partition");
                let text = format!("{owner}{topics}, {partitions}{}", bytes.unwrap_or_default());
                self.line(&format!("    {name}: "), plain().dim(), &text);
            }
            Event::Wave { name, topics, groups, .. } => {
                let groups = groups.unwrap_or_default();
                let groups =
                    if groups.is_empty() { "no group".into() } else { words::some_of(groups) };
                self.line(
                    &format!("    {name}: "),
                    plain().dim(),
                    &format!("{}; read by {groups}", words::some_of(topics)),
                );
            }
            Event::Estimate { message, .. } => {
                self.gap();
                self.line("", plain(), message);
            }
            Event::Report { html, .. } => {
                self.gap();
                self.line(&format!("report: {}", printable(html)), plain().dim(), "");
            }
            Event::Serving { url } => {
                self.line("", plain(), &format!("Serving {url} until Ctrl-C."))
            }
            Event::Approved(given) => {
                let who = given.approval.who();
                let question = &given.approval.question;
                self.line("✓ ", plain().green(), &format!("Approved by {who}: {question}"));
            }
            Event::WaveStatus(_) => {}
            Event::Step(step) => self.step(step),
            Event::Partition(partition) => self.partition(partition, position),
            Event::Status { message, next, .. } => {
                self.gap();
                self.line("", plain(), message);
                next.inspect(|command| self.command(command));
            }
            Event::Client { client, message } if client.active => {
                self.line("  * ", plain().green(), message)
            }
            Event::Client { message, .. } => self.line("  - ", plain().dim(), message),
            Event::WaveClients { line, .. } => self.line(&printable(line), plain(), ""),
            Event::ClientsUnseen(gap) => self.line("  - ", plain().yellow(), &gap.message),
            Event::Clients { message, .. } => {
                self.gap();
                self.line("", plain(), message);
            }
            Event::Summary(summary) => self.summary(summary),
            Event::Demo { written, on_source, on_destination, lost, repeated } => {
                self.heading("The shop's own count of orders");
                for (label, value) in [
                    ("written", written),
                    ("read on the old cluster", on_source),
                    ("read on the new cluster", on_destination),
                    ("lost", lost),
                    ("repeated", repeated),
                ] {
                    self.line("  ", plain(), &format!("{label:<24}{:>9}", number(value)));
                }
            }
            Event::Failed { message, remedy, state, next, .. } => {
                self.gap();
                self.line("error: ", plain().red().bold(), message);
                for text in remedy.into_iter().chain(state) {
                    self.line("       ", plain(), text);
                }
                self.lines_to_accept();
                next.inspect(|command| self.command(command));
            }
        }
    }

    pub fn heading(&self, title: &str) {
        self.gap();
        self.line(title, plain().bold(), "");
    }

    pub fn table(&self, lines: &[(Tone, String)]) {
        for (tone, line) in lines {
            let style = match tone {
                Tone::Good => plain().green(),
                Tone::Plain => plain(),
                Tone::Warn => plain().yellow(),
                Tone::Bad => plain().red(),
            };
            self.line(&printable(line), style, "");
        }
        self.gap();
    }

    pub fn size(&self) -> Option<(usize, usize)> {
        let (rows, columns) = Term::stderr().size();
        self.is_terminal.then_some((rows.into(), columns.into()))
    }

    pub fn redraw(&self, lines: &[String]) {
        let drawn = std::mem::replace(&mut self.state.lock().drawn, lines.len());
        let terminal = Term::buffered_stderr();
        let cleared = terminal.clear_last_lines(drawn);
        drop(cleared.and(terminal.write_line(&lines.join("\n"))).and(terminal.flush()));
    }

    pub fn log(&self, text: &str) {
        self.state.lock().shows_time = true;
        self.line("", plain(), text);
    }

    pub fn ask(&self, question: &str) {
        let lines = self.layout("    ? ", plain().cyan(), &format!("{question} [y/n]"));
        drop(write!(std::io::stderr(), "{} ", lines.join("\n")));
    }

    pub fn draw_bar(&self, progress: &Progress) {
        if !self.is_terminal {
            return;
        }
        let mut state = self.state.lock();
        let bar = state.bar.get_or_insert_with(|| {
            let template = "    {bar:16.cyan/dim} {percent:>3}% {prefix}\n    {wide_msg:.dim}";
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            ProgressBar::new(100).with_style(style.progress_chars("━╸─"))
        });
        bar.set_position(percent(progress));
        bar.set_prefix(figures(progress));
        bar.set_message(printable(progress.waiting_for.as_deref().unwrap_or_default()));
    }

    pub fn remove_bar(&self) {
        if let Some(bar) = self.state.lock().bar.take() {
            bar.finish_and_clear();
        }
    }

    pub fn without_bar(&self, write: impl FnOnce()) {
        let bar = self.state.lock().bar.clone();
        match bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    /// The event's place in a run of its kind, counted from 1. It is `None` if it is one too many.
    fn place_among_like_lines(&self, event: &Event<'_>) -> Option<usize> {
        let kind = match event {
            Event::Topic { included: true, .. } => Some("topics that are included"),
            Event::Topic { .. } => Some("topics that are left out"),
            Event::Wave { size: None, .. } => Some("waves"),
            Event::Advice(Advice { torn: Some(_), .. }) => Some("that are torn apart"),
            Event::Finding(_) => Some("findings"),
            Event::Warning { .. } => Some("warnings"),
            Event::Partition(_) => Some("partitions"),
            _ => None,
        };
        let earlier = self.state.lock().like_lines;
        let position = match earlier {
            Some((earlier, seen)) if Some(earlier) == kind => seen + 1,
            Some((earlier, seen)) => {
                self.left_out("    ", seen, earlier);
                1
            }
            None => 1,
        };
        self.state.lock().like_lines = kind.map(|kind| (kind, position));
        (position <= MAX_LIKE_LINES).then_some(position)
    }

    fn left_out(&self, indent: &str, total: usize, what: &str) {
        if total > MAX_LIKE_LINES {
            let more = number(total - MAX_LIKE_LINES);
            self.line(indent, plain(), &format!("... and {more} more {what}; --json lists all"));
        }
    }

    fn advice(&self, advice: &Advice) {
        let (label, style) = match advice.severity {
            Severity::Blocker => ("    blocker:  ", plain().red().bold()),
            Severity::Warning => ("    warning:  ", plain().yellow()),
            Severity::Note => ("    note:     ", plain().dim()),
        };
        self.line(label, style, &format!("{} [{}]", advice.message, advice.code));
        if !advice.remedy.is_empty() {
            self.line("            > ", plain().dim(), &advice.remedy);
        }
    }

    fn step(&self, step: &StepStatus) {
        let style = match step.state {
            StepState::Done => plain().green(),
            StepState::Running => plain().cyan(),
            StepState::Failed => plain().red(),
            StepState::Waiting | StepState::Interrupted => plain().yellow(),
            StepState::Pending => plain().dim(),
        };
        self.line(&step.label(), style, step.message.as_deref().unwrap_or_default());
    }

    fn partition(&self, status: &PartitionStatus, position: usize) {
        if position == 1 {
            self.gap();
            self.line(&partition_heading(), plain().dim(), "");
        }
        self.line(&status.line(), plain(), "");
        if let Some(error) = &status.error {
            self.line("  error: ", plain().red(), error);
        }
    }

    fn summary(&self, summary: &Summary) {
        self.gap();
        self.line("", plain(), &summary.message);
        summary.account.iter().for_each(|totals| self.line("", plain(), &totals.to_string()));
        summary.pauses.iter().for_each(|pause| self.line("", plain(), &pause.message));
        for (title, mark, style, lines) in [
            ("Proven", "  ✓ ", plain().green(), &summary.proven),
            ("Warnings", "  ! ", plain().yellow(), &summary.warnings),
            ("Not checked", "  - ", plain().dim(), &summary.not_checked),
        ] {
            if !lines.is_empty() {
                self.heading(title);
            }
            let mark = if self.is_terminal { mark } else { "  - " };
            lines.iter().take(MAX_LIKE_LINES).for_each(|text| self.line(mark, style.clone(), text));
            self.left_out("  ", lines.len(), "lines");
        }
    }

    /// They have no time in front and are never wrapped, so that they can be pasted.
    fn lines_to_accept(&self) {
        let lines = std::mem::take(&mut self.state.lock().accept);
        if lines.is_empty() {
            return;
        }
        self.line(
            "       ",
            plain(),
            "To go on in spite of a finding, paste its line into the playbook, which takes one `accept:` list:",
        );
        self.write("accept:");
        lines.iter().take(MAX_LINES_TO_ACCEPT).for_each(|line| self.write(&format!("  {line}")));
        if lines.len() > MAX_LINES_TO_ACCEPT {
            self.write(
                "  # --json has the rest. A topic's name as the subject takes all its partitions.",
            );
        }
    }

    /// A command is never wrapped, so that it can be copied.
    fn command(&self, command: &str) {
        self.line(&format!("next:  {}", printable(command)), plain().bold(), "");
    }

    fn gap(&self) {
        if self.is_terminal {
            self.write("");
        }
    }

    fn line(&self, label: &str, style: Style, text: &str) {
        self.write(&self.layout(label, style, text).join("\n"));
    }

    /// `label`, then `text`, whose further lines start under its first.
    fn layout(&self, label: &str, style: Style, text: &str) -> Vec<String> {
        let text = printable(text);
        if !self.is_terminal {
            let time = words::time(SystemTime::now());
            let time =
                if self.state.lock().shows_time { format!("{time} ") } else { String::new() };
            return vec![format!("{time}{label}{text}").trim_end().to_owned()];
        }
        let indent = console::measure_text_width(label);
        let columns = usize::from(Term::stderr().size().1).min(MAX_WIDTH);
        let mut lead = style.apply_to(label).to_string();
        words::wrap(&text, columns.saturating_sub(indent + 1).max(20))
            .into_iter()
            .map(|line| std::mem::replace(&mut lead, " ".repeat(indent)) + &line)
            .collect()
    }

    fn write(&self, text: &str) {
        self.without_bar(|| drop(writeln!(std::io::stderr(), "{text}")));
    }
}

/// It is rounded down, so that 100 means all.
fn percent(progress: &Progress) -> u64 {
    let percent = (u128::from(progress.done) * 100).checked_div(progress.total.into());
    percent.map_or(100, |percent| percent as u64)
}

fn figures(progress: &Progress) -> String {
    let left = progress.total - progress.done;
    if left == 0 {
        return format!("of {}", number(progress.total));
    }
    let mut parts = vec![format!("{} to go", number(left))];
    parts.extend(progress.per_second.map(|rate| format!("{}/s", number(rate))));
    let time_left = progress.seconds_left.map(Duration::from_secs);
    parts.extend(time_left.map(|time| format!("{} left", words::duration(time))));
    parts.join(", ")
}
