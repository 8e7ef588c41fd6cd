//! Moves a Kafka cluster onto Ferry by a playbook, and proves the result.
//!
//! The work is to observe, to judge and to act. Each module uses only those below it:
//!
//! - `commands` is the command line, and what each command does from its start to its end.
//! - `steps` act, and then ask the account whether that was enough.
//! - `clusters` reads and changes the two clusters.
//! - `report` shows what was found: on a terminal, as JSON and as pages.
//! - `judge` decides every finding and draws the account, from facts alone.
//!   It touches no cluster and no file.
//! - `journal` records what was done, so that a run can resume.
//! - `failure`, `finding`, `code` and `words` are what the others say things with.
//! - `playbook` parses the file.

mod clusters;
mod code;
mod commands;
mod failure;
mod finding;
mod journal;
mod judge;
#[cfg(test)]
mod manual;
mod playbook;
mod report;
mod steps;
mod words;

pub use commands::main as run;
