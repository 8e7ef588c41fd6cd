//! Where each wave stands, as JSON and as one line of text.

use console::{Alignment, measure_text_width, pad_str};
use serde::Serialize;

use super::page::{Tone, cell};
use super::status::RunState;
use crate::words::{number, printable};

const MAX_OWNER_WIDTH: usize = 24;
const MIN_OWNER_WIDTH: usize = 8;
/// This is about what the other columns need, with a few words of what a wave waits for.
const WIDTH_BESIDE_OWNER: usize = 80;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ok,
    Warning,
    Critical,
}

impl Health {
    pub fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Critical => "CRITICAL",
        }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Problem {
    pub health: Health,
    pub message: String,
    /// A cluster's own words. They may name the migration's login, so a team's page omits them.
    pub cause: Option<String>,
}

impl Problem {
    pub fn critical(message: impl Into<String>) -> Self {
        Self { health: Health::Critical, message: message.into(), cause: None }
    }

    pub fn warning(message: impl Into<String>) -> Self {
        Self { health: Health::Warning, ..Self::critical(message) }
    }

    pub fn because(self, cause: Option<String>) -> Self {
        Self { cause, ..self }
    }

    pub fn with_cause(&self) -> String {
        let cause = self.cause.as_ref().map(|cause| format!(" ({cause})"));
        format!("{}{}", self.message, cause.unwrap_or_default())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    Approval,
    Client,
    Failure,
    SharedSteps,
    /// A step, or a rollback, that is under way.
    Step,
    /// Nothing happens until someone gives it.
    Command,
}

#[derive(Debug, Clone, Serialize)]
pub struct Wait {
    pub kind: WaitKind,
    /// A phrase to follow "waits for".
    pub message: String,
    pub question: Option<String>,
    /// The command that ends the wait.
    pub next: Option<String>,
}

impl Wait {
    pub fn new(kind: WaitKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), question: None, next: None }
    }

    pub fn ended_by(self, next: Option<String>) -> Self {
        Self { next, ..self }
    }

    pub fn line(&self) -> String {
        let next = self.next.as_ref().map(|next| format!(" -> {next}"));
        format!("{}{}", self.message, next.unwrap_or_default())
    }
}

/// One wave or, with no name, a whole migration. A count is `None` while it is unknown.
#[derive(Debug, Clone, Serialize)]
pub struct WaveStatus {
    pub wave: Option<String>,
    pub owner: Option<String>,
    pub state: RunState,
    pub health: Health,
    /// The worst comes first.
    pub problems: Vec<Problem>,
    pub waits_for: Option<Wait>,
    pub steps: usize,
    pub steps_done: usize,
    pub partitions: Option<usize>,
    pub partitions_failing: Option<usize>,
    pub partitions_stalled: Option<usize>,
    pub lag: Option<i64>,
    /// The offsets that are still to be mirrored back to the source.
    pub lag_back: Option<i64>,
    /// Without a copy there is no lag to know.
    #[serde(skip)]
    pub may_be_copying: bool,
    pub clients_moved: Option<usize>,
    pub clients_not_moved: Option<usize>,
}

impl WaveStatus {
    pub fn waits(&self, kind: WaitKind) -> bool {
        self.waits_for.as_ref().is_some_and(|it| it.kind == kind)
    }

    pub fn state_word(&self) -> &'static str {
        match self.state {
            RunState::NotStarted => "not started",
            RunState::Running if self.waits(WaitKind::Approval) => "waiting",
            RunState::Running => "running",
            RunState::Unfinished if self.waits(WaitKind::Failure) => "failed",
            RunState::Unfinished => "halted",
            RunState::Finished => "finished",
            RunState::RolledBack => "rolled back",
        }
    }

    /// Only what has finished, and is well, is green.
    pub fn tone(&self) -> Tone {
        match self.health {
            Health::Critical => Tone::Bad,
            Health::Warning => Tone::Warn,
            Health::Ok if self.waits(WaitKind::Approval) => Tone::Warn,
            Health::Ok if self.state == RunState::Finished && self.waits_for.is_none() => {
                Tone::Good
            }
            Health::Ok => Tone::Plain,
        }
    }

    pub fn lag_word(&self) -> String {
        match self.lag {
            None if self.may_be_copying => "unknown".to_owned(),
            lag => cell(lag.map(number)),
        }
    }

    /// Counts the clients that have moved, and those that have not.
    pub fn client_words(&self) -> [String; 2] {
        [self.clients_moved, self.clients_not_moved].map(|it| it.map_or("?".to_owned(), number))
    }
}

/// A heading, and a line for each wave. Owners are cut short if the lines must fit a narrow
/// `width`.
pub fn wave_lines(waves: &[&WaveStatus], width: Option<usize>) -> Vec<(Tone, String)> {
    use Alignment::{Left, Right};
    const ALIGNMENTS: [Alignment; 7] = [Left, Left, Left, Left, Right, Right, Right];

    let spare = width.map_or(MAX_OWNER_WIDTH, |it| it.saturating_sub(WIDTH_BESIDE_OWNER));
    let owner_width = spare.clamp(MIN_OWNER_WIDTH, MAX_OWNER_WIDTH);
    let heading = ["WAVE", "OWNER", "STATE", "HEALTH", "LAG", "MOVED", "NOT MOVED"];
    let mut rows = vec![(Tone::Plain, heading.map(str::to_owned), "WAITS FOR".to_owned())];
    rows.extend(waves.iter().map(|it| {
        let owner = printable(&cell(it.owner.as_ref()));
        let [moved, not_moved] = it.client_words();
        let cells = [
            cell(it.wave.as_ref()),
            console::truncate_str(&owner, owner_width, "...").into_owned(),
            it.state_word().to_owned(),
            it.health.word().to_owned(),
            it.lag_word(),
            moved,
            not_moved,
        ];
        (it.tone(), cells, cell(it.waits_for.as_ref().map(Wait::line)))
    }));
    let widths: [usize; 7] = std::array::from_fn(|column| {
        rows.iter().map(|(_, cells, _)| measure_text_width(&cells[column])).max().unwrap_or(0)
    });
    let lines = rows.iter().map(|(tone, cells, waits_for)| {
        let padded = cells.iter().zip(widths).zip(ALIGNMENTS);
        let padded = padded.map(|((cell, width), side)| pad_str(cell, width, side, None) + "  ");
        (*tone, padded.collect::<String>() + &printable(waits_for))
    });
    lines.collect()
}
