//! Moves a Kafka cluster onto Ferry by a playbook, and proves the result.
//!
//! `playbook` reads the file, `commands` work through its `steps` and `checks`, `journal` lets a
//! run resume, `observe` reads both clusters, `account` judges them, and `report` says all that is
//! said.

mod account;
mod checks;
mod cli;
mod clients;
mod code;
mod commands;
mod failure;
mod fence;
mod glance;
mod journal;
mod lease;
mod log;
mod migration;
mod observe;
mod outage;
mod playbook;
mod preflight;
mod report;
mod site;
mod steps;
mod survey;
mod zookeeper;

pub use cli::run;
