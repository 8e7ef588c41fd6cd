//! The command line, and a module for each command.

mod approve;
mod check;
mod cli;
mod clients;
mod demo;
mod init;
mod job;
mod plan;
mod rehearse;
mod reports;
mod rollback;
mod run;
mod signals;
mod status;
mod summary;
mod verify;
mod worker;

pub use cli::main;
