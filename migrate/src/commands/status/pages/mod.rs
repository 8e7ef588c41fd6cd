//! The status pages: served and kept up to date, or as one file that can be sent.

mod lookup;
mod overview;
mod team;

use std::time::{Duration, SystemTime};

use maud::{Markup, html};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::facts::{Partition, StatusFacts};
use super::snapshot::Snapshot;
use crate::commands::reports::ReportWriter;
use crate::report::page::{Page, Tone, cell, row};
use crate::report::{Health, StepState, StepStatus, Wait, WaveStatus};
use crate::words::{self, number};

pub const SCRIPT: &str = "/live.js";
const MAX_PROBLEMS: usize = 12;
const MAX_WARNINGS: usize = 20;
const WORST_PARTITIONS: usize = 15;
const MAX_OPEN_ROWS: usize = 50;
const NOT_IN_LINKS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Clone, Copy)]
pub struct Pages<'a> {
    snapshot: &'a Snapshot,
    facts: &'a StatusFacts,
    /// A file has no script, and no link to the server.
    is_live: bool,
}

impl<'a> Pages<'a> {
    pub fn live(snapshot: &'a Snapshot) -> Self {
        Self { snapshot, facts: &snapshot.facts, is_live: true }
    }

    pub fn file(snapshot: &'a Snapshot) -> Self {
        Self { is_live: false, ..Self::live(snapshot) }
    }

    /// The page of what the command is about, with the topics and groups that match `wanted`.
    pub fn front(self, wanted: &str) -> String {
        if self.snapshot.subject.wave.is_some() {
            return self.team(&self.snapshot.subject, Some(wanted));
        }
        self.overview(wanted)
    }

    pub fn wave(self, wave: &WaveStatus) -> String {
        self.team(wave, None)
    }

    pub fn missing(self, message: &str) -> String {
        let mut page = Page::new("Not found");
        page.add(html! { nav { (self.home()) } p { (message) } });
        self.finish(page)
    }

    fn finish(self, page: Page) -> String {
        if self.is_live { page.finish_live(SCRIPT) } else { page.finish() }
    }

    fn home(self) -> Markup {
        html! { @if self.is_live { a #home href="/" { "Migration " (self.facts.job().playbook.name) } } }
    }

    /// Links to the page of a wave or of a topic.
    fn link(self, kind: &str, name: &str) -> Markup {
        let is_served = self.is_live && (kind != "waves" || self.snapshot.wave(name).is_some());
        let path = format!("/{kind}/{}", utf8_percent_encode(name, NOT_IN_LINKS));
        html! { @if is_served { a href=(path) { (name) } } @else { (name) } }
    }

    fn links(self, wave: Option<&String>) -> Markup {
        let base = wave.map(|wave| format!("/waves/{wave}")).unwrap_or_default();
        let report_file = ReportWriter::folder(self.facts.job(), wave).join("report.html");
        html! { nav {
            @if self.is_live {
                @if wave != self.snapshot.subject.wave.as_ref() { (self.home()) }
                @if report_file.exists() { a #report href={ (base) "/report" } { "Report" } }
                a #download href={ (base) "/download" } { "Download this page, to send it" }
            } @else if report_file.exists() {
                span.faint { "The operator has the full report: " (report_file.display()) }
            }
        } }
    }

    /// The verdict with all that is wrong, and when each kind of number was taken.
    fn banner(
        self,
        page: &mut Page,
        status: &WaveStatus,
        verdict: &str,
        text: &str,
        has_causes: bool,
    ) {
        if self.snapshot.is_stale() {
            let time = words::time(self.facts.at);
            let text =
                format!("migrate status has been held up since {time}. Nothing below is current.");
            page.banner(Tone::Bad, "STALE", text);
            return;
        }
        let verdict = match status.health {
            Health::Ok => verdict.to_owned(),
            Health::Warning => format!("Needs attention. {verdict}"),
            Health::Critical => format!("In trouble. {verdict}"),
        };
        let more = status.problems.len().saturating_sub(MAX_PROBLEMS);
        let text = html! {
            ul { @for problem in status.problems.iter().take(MAX_PROBLEMS) { li {
                b.(tone_of(problem.health).class()) { (problem.health.word()) ": " }
                @if has_causes { (problem.with_cause()) } @else { (problem.message) } "."
            } } @if more > 0 { li { "And " (number(more)) " more." } } }
            p { (text) }
            @if let Some(wait) = &status.waits_for { div { "It waits for " (waiting(wait)) } }
        };
        page.banner(status.tone(), &verdict, text);
        page.add(self.times());
    }

    fn times(self) -> Markup {
        let observations = &self.facts.observations;
        let of = |what: &str, at: Option<SystemTime>, is_current: bool| match at {
            Some(at) if is_current => format!("{what} as of {}", words::time(at)),
            _ => format!("{what} unknown"),
        };
        html! { p #times.faint {
            @if !self.is_live { "This file does not update itself. " }
            (of("Steps", Some(self.facts.at), self.facts.unreadable.is_none())) "; "
            (of("lag and partitions", observations.mirror.at, observations.mirror.current().is_some())) "; "
            (of("clients", observations.clients.at, observations.clients.current().is_some())) "."
        } }
    }

    /// What is stale has no colour.
    fn toned(self, tone: Tone, text: &str) -> Markup {
        html! { @if self.snapshot.is_stale() { (text) } @else { b.(tone.class()) { (text) } } }
    }

    fn warnings(self, page: &mut Page, mut warnings: Vec<String>) {
        if let Some(more @ 1..) = warnings.len().checked_sub(MAX_WARNINGS) {
            warnings.truncate(MAX_WARNINGS);
            warnings.push(format!("And {} more; migrate status --json lists all.", number(more)));
        }
        page.list("Warnings", warnings);
    }

    fn worst_partitions(self, page: &mut Page, copies: &[&Partition], has_causes: bool) {
        let uneven = Vec::from_iter(copies.iter().copied().filter(|it| !it.is_even()));
        let shown = if copies.len() <= WORST_PARTITIONS { copies } else { &uneven };
        let worst = &shown[..shown.len().min(WORST_PARTITIONS)];
        self.partitions(page, "Partitions, the worst first", worst, has_causes);
        if let Some(more @ 1..) = shown.len().checked_sub(WORST_PARTITIONS) {
            page.aside(format!(
                "And {} more that are not level, none of them worse.",
                number(more)
            ));
        }
    }

    fn partitions(self, page: &mut Page, title: &str, copies: &[&Partition], has_causes: bool) {
        let columns = ["Partition", "Wave", "#Source", "#Copied", "#Lag", "#Behind by", "State"];
        let rows = copies.iter().map(|copy| {
            let it = &copy.status;
            let behind = it.lag_ms.map(i64::unsigned_abs).map(Duration::from_millis);
            let behind = behind.map(words::duration);
            let error = it.error.as_ref().filter(|_| has_causes);
            let cells = [
                html! { (self.link("topics", &it.topic)) "-" (it.partition) },
                html! { @if let Some(wave) = self.facts.wave_of(&it.topic) { (self.link("waves", wave)) } },
                html! { (cell(it.source_offset)) },
                html! { (cell(it.destination_offset)) },
                html! { (cell(it.lag.map(number))) },
                html! { (cell(behind)) },
                html! { (self.copy_state(copy)) @if let Some(error) = error { ": " (error) } },
            ];
            html! { tr id={ "partition/" (copy.name()) } { (row(columns, cells)) } }
        });
        page.rows(title, columns, rows, usize::MAX);
    }

    fn copy_state(self, copy: &Partition) -> Markup {
        let state = &copy.status.state;
        if copy.is_failing() {
            self.toned(Tone::Bad, state)
        } else if copy.is_stalled {
            self.toned(Tone::Bad, &format!("{state}, stalled"))
        } else {
            html! { (state) }
        }
    }

    fn steps(self, page: &mut Page, title: &str, steps: impl Iterator<Item = StepStatus>) {
        let rows = steps.map(|it| {
            let state = match it.state {
                StepState::Failed | StepState::Interrupted => {
                    self.toned(Tone::Bad, it.state.word())
                }
                StepState::Waiting => self.toned(Tone::Warn, it.state.word()),
                _ => html! { (it.state.word()) },
            };
            [
                html! { (it.number) },
                html! { (it.step) },
                state,
                html! { (it.message.unwrap_or_default()) },
            ]
        });
        page.table(title, ["#No.", "Step", "State", "Result"], rows);
    }
}

fn tone_of(health: Health) -> Tone {
    match health {
        Health::Ok => Tone::Good,
        Health::Warning => Tone::Warn,
        Health::Critical => Tone::Bad,
    }
}

fn waiting(wait: &Wait) -> Markup {
    html! { (wait.message) @if let Some(next) = &wait.next { " " code { (next) } } }
}
