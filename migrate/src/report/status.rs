//! Where steps and partitions stand, as JSON and as rows of text.

use serde::Serialize;

use super::page::cell;
use crate::words;

const NAME_WIDTH: usize = 25;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StepState {
    Done,
    Running,
    /// The step waits for an answer. Scripts have always known that as `running`.
    #[serde(rename = "running")]
    Waiting,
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
    RolledBack,
}

#[derive(Debug, Serialize)]
pub struct PartitionStatus {
    pub topic: String,
    pub partition: i32,
    pub state: String,
    pub source_offset: Option<i64>,
    pub destination_offset: Option<i64>,
    pub lag: Option<i64>,
    pub lag_ms: Option<i64>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct StepStatus {
    pub number: usize,
    pub step: &'static str,
    pub wave: Option<String>,
    pub state: StepState,
    pub message: Option<String>,
}

impl StepState {
    pub fn word(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Failed => "failed",
            Self::Interrupted => "cut off",
            Self::Pending => "",
        }
    }
}

impl StepStatus {
    /// What stands before its message.
    pub fn label(&self) -> String {
        let name = words::step(&format!("{:<17}", self.step), self.wave.as_deref());
        // In a plan, a step that has not run has a message.
        let is_plan = self.state == StepState::Pending && self.message.is_some();
        let width = if is_plan { 0 } else { 8 };
        format!("{:>3} {name} {:<width$}", self.number, self.state.word())
    }
}

impl PartitionStatus {
    /// A long name loses its start, since its end tells partitions apart.
    pub fn line(&self) -> String {
        let name = format!("{}-{}", self.topic, self.partition);
        let name = match name.len().checked_sub(NAME_WIDTH) {
            Some(excess @ 1..) => format!("...{}", name.get(excess + 3..).unwrap_or(&name)),
            _ => name,
        };
        let [source, copied, lag] =
            [self.source_offset, self.destination_offset, self.lag].map(cell);
        row([&name, &source, &copied, &lag, &self.state])
    }
}

pub fn partition_heading() -> String {
    row(["PARTITION", "SOURCE", "COPIED", "LAG", "STATE"])
}

fn row([name, source, copied, lag, state]: [&str; 5]) -> String {
    format!("{name:<NAME_WIDTH$} {source:>12} {copied:>12} {lag:>10}  {state}")
}
