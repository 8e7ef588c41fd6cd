//! Everything that `migrate` says: events, shown to people on stderr and as JSON lines on stdout.

mod document;
mod document_page;
mod file;
mod meter;
pub mod page;
mod screen;
pub mod state;
mod status;
mod waves;

use std::io::Write;
use std::time::{Instant, SystemTime};

use serde::Serialize;

use crate::failure::{Exit, Failure};
use crate::finding::Finding;
use crate::journal::{Approval, Approved};
use crate::judge::clients::{Client, Gap, MovingClient};
use crate::judge::preflight::Advice;
use crate::judge::{Item, Summary};
use crate::playbook::Side;
use crate::words;
use meter::Progress;
use page::Tone;
use screen::Screen;

pub use document::{Ending, Report, Statement};
pub use file::write_whole;
pub use meter::Meter;
pub use status::{PartitionStatus, RunState, StepState, StepStatus, partition_heading};
pub use waves::{Health, Problem, Wait, WaitKind, WaveStatus, wave_lines};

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
        wave: Option<&'a str>,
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
    /// One line of the account, for scripts only.
    Accounted(&'a Item),
    Advice(&'a Advice),
    /// What no preflight can see.
    Unseen {
        message: &'a str,
    },
    Planned {
        message: &'a str,
        next: &'a str,
    },
    Wave {
        name: &'a str,
        topics: &'a [String],
        /// Only `init` has these.
        #[serde(skip_serializing_if = "Option::is_none")]
        groups: Option<&'a [String]>,
        /// It is set for a wave that is in a playbook.
        #[serde(flatten)]
        size: Option<&'a WaveSize>,
    },
    Estimate {
        message: &'a str,
        sample_bytes: u64,
        total_bytes: Option<u64>,
        copy_seconds: f64,
        verify_seconds: f64,
        total_seconds: f64,
    },
    Report {
        json: &'a str,
        html: &'a str,
    },
    Serving {
        url: &'a str,
    },
    Approved(&'a ApprovalGiven),
    Step(&'a StepStatus),
    Partition(&'a PartitionStatus),
    /// Only scripts get it. People get all waves as one table.
    WaveStatus(&'a WaveStatus),
    Status {
        state: RunState,
        message: &'a str,
        lag: Option<i64>,
        lag_back: Option<i64>,
        per_second: Option<u64>,
        seconds_left: Option<u64>,
        next: Option<&'a str>,
        health: Health,
        problems: &'a [Problem],
        waits_for: Option<&'a Wait>,
    },
    Client {
        #[serde(flatten)]
        client: &'a Client,
        message: &'a str,
    },
    WaveClients {
        wave: Option<&'a str>,
        owner: Option<&'a str>,
        selected: bool,
        active_on_source: Option<usize>,
        active_on_destination: Option<usize>,
        clients: Vec<&'a MovingClient>,
        #[serde(skip)]
        line: &'a str,
    },
    ClientsUnseen(&'a Gap),
    /// Ends one look at the clients.
    Clients {
        message: &'a str,
        seconds: Option<f64>,
        unreached: &'a [Side],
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

#[derive(Debug, Serialize)]
pub struct ApprovalGiven {
    pub wave: Option<String>,
    #[serde(flatten)]
    pub approval: Approval,
    pub approved_at: String,
}

impl From<&Approved> for ApprovalGiven {
    fn from(given: &Approved) -> Self {
        let wave = given.wave.clone();
        let approval = given.approval.clone();
        Self { wave, approval, approved_at: words::time(given.time) }
    }
}

#[derive(Debug, Serialize)]
pub struct WaveSize {
    pub owner: Option<String>,
    pub partitions: usize,
    /// It is `None` unless the source tells.
    pub bytes: Option<u64>,
}

pub struct Reporter {
    json: bool,
    screen: Screen,
}

impl Reporter {
    pub fn new(json: bool) -> Self {
        Self { json, screen: Screen::new() }
    }

    pub fn emit(&self, event: Event<'_>) {
        self.write_json(&event);
        self.screen.show(&event);
    }

    /// Only scripts get this event.
    pub fn write_json(&self, event: &Event<'_>) {
        #[derive(Serialize)]
        struct Line<'a> {
            #[serde(flatten)]
            event: &'a Event<'a>,
            time: String,
        }

        if self.json {
            let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
            let line = serde_json::to_string(&Line { event, time })
                .expect("an event has only string keys");
            // A reader that went away must not end a migration halfway.
            self.screen.without_bar(|| drop(writeln!(std::io::stdout(), "{line}")));
        }
    }

    /// Returns the rows and columns, or `None` if people read a log.
    pub fn terminal_size(&self) -> Option<(usize, usize)> {
        self.screen.size()
    }

    /// Replaces what the last call drew on the terminal.
    pub fn redraw(&self, lines: &[String]) {
        self.screen.redraw(lines);
    }

    /// Only people get these lines. No line is wrapped, so that its commands can be copied.
    pub fn table(&self, lines: &[(Tone, String)]) {
        self.screen.table(lines);
    }

    /// Only people get this line, with the time before it.
    pub fn log(&self, text: &str) {
        self.screen.log(text);
    }

    /// Only people get a heading.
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
        let seconds = words::seconds(began.elapsed());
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
            state: failure.next_steps.as_ref().map(|next_steps| &*next_steps.state),
            next: failure.next_steps.as_ref().map(|next_steps| &*next_steps.next),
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
