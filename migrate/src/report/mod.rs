//! Everything that `migrate` says: events, shown to people on stderr and as JSON lines on stdout.

mod meter;
mod screen;
pub mod words;

use std::io::Write;
use std::time::{Instant, SystemTime};

use serde::Serialize;

use crate::failure::{Exit, Failure, Finding};
pub use meter::{Meter, Progress};
use screen::Screen;

/// The names and fields here are the JSON format, which scripts rely on.
#[derive(Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event<'a> {
    Started {
        name: &'a str,
        source: &'a str,
        destination: &'a str,
    },
    Valid {
        name: &'a str,
        source: &'a str,
        destination: &'a str,
        topics: String,
        groups: String,
        steps: Vec<&'a str>,
    },
    StepStarted {
        number: usize,
        of: usize,
        step: &'a str,
    },
    StepFinished {
        number: usize,
        step: &'a str,
        message: &'a str,
        seconds: f64,
    },
    Progress(&'a Progress),
    Topic {
        topic: &'a str,
        partitions: usize,
        included: bool,
        reason: String,
    },
    Cut {
        topic: &'a str,
        partition: i32,
        offset: Option<i64>,
        copied: i64,
    },
    Note {
        message: &'a str,
    },
    Warning {
        message: &'a str,
    },
    /// A difference or a blocker.
    Finding(&'a Finding),
    Step {
        number: usize,
        step: &'a str,
        state: StepState,
        message: Option<&'a str>,
    },
    Partition(&'a PartitionStatus),
    Status {
        state: RunState,
        message: &'a str,
        lag: Option<i64>,
        next: Option<&'a str>,
    },
    Summary(&'a Summary),
    Demo {
        written: usize,
        on_source: usize,
        on_destination: usize,
        lost: usize,
        repeated: usize,
    },
    Failed {
        exit_code: u8,
        message: &'a str,
        remedy: Option<&'a str>,
        /// Where the migration stands now.
        state: Option<&'a str>,
        /// The command that goes on from there.
        next: Option<&'a str>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StepState {
    Done,
    Running,
    Failed,
    Interrupted,
    Pending,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    NotStarted,
    Running,
    Unfinished,
    Finished,
}

#[derive(Debug, Serialize)]
pub struct PartitionStatus {
    pub topic: String,
    pub partition: i32,
    pub state: String,
    pub source_offset: Option<i64>,
    pub destination_offset: Option<i64>,
    pub lag: Option<i64>,
    pub error: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub message: String,
    pub proven: Vec<String>,
    pub warnings: Vec<String>,
    pub not_checked: Vec<String>,
}

pub struct Report {
    json: bool,
    screen: Screen,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { json, screen: Screen::new() }
    }

    pub fn emit(&self, event: Event<'_>) {
        #[derive(Serialize)]
        struct Line<'a> {
            #[serde(flatten)]
            event: &'a Event<'a>,
            time: String,
        }

        if self.json {
            let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
            let line = serde_json::to_string(&Line { event: &event, time })
                .expect("an event has only string keys");
            // A reader that went away must not end a migration halfway.
            self.screen.without_bar(|| drop(writeln!(std::io::stdout(), "{line}")));
        }
        self.screen.show(&event);
    }

    /// For people only.
    pub fn heading(&self, title: &str) {
        self.screen.heading(title);
    }

    pub fn note(&self, message: impl AsRef<str>) {
        self.emit(Event::Note { message: message.as_ref() });
    }

    pub fn warn(&self, message: impl AsRef<str>) {
        self.emit(Event::Warning { message: message.as_ref() });
    }

    pub fn step_finished(&self, number: usize, step: &str, message: &str, began: Instant) {
        let seconds = began.elapsed().as_millis() as f64 / 1000.0;
        self.emit(Event::StepFinished { number, step, message, seconds });
    }

    pub fn findings(&self, findings: &[Finding]) {
        findings.iter().for_each(|finding| self.emit(Event::Finding(finding)));
    }

    /// Says why a command ends, and returns its exit code.
    pub fn failed(&self, failure: &Failure) -> Exit {
        self.findings(&failure.findings);
        self.emit(Event::Failed {
            exit_code: failure.exit as u8,
            message: &failure.message,
            remedy: failure.remedy.as_deref(),
            state: failure.standing.as_ref().map(|standing| &*standing.state),
            next: failure.standing.as_ref().map(|standing| &*standing.next),
        });
        failure.exit
    }

    /// Leaves the cursor after the question.
    pub fn ask(&self, question: &str) {
        self.screen.ask(question);
    }

    pub fn meter(&self) -> Meter<'_> {
        Meter::new(self)
    }
}
