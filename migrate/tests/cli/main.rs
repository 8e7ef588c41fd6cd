//! The `migrate` binary, run as users run it, against embedded brokers.

// Helpers outside `#[test]` functions may fail by panicking too.
#![allow(clippy::unwrap_used)]

mod account;
mod approve;
mod bad_input;
mod checks;
mod clients;
mod cluster;
mod elections;
mod fence;
mod manual;
mod mirror_back;
mod moving_again;
mod no_stop;
mod planning;
mod preflight;
mod promotion;
mod proof;
mod resume;
mod rollback;
mod shipped;
mod steps;
mod watching;
mod waves;
mod workers;
mod workspace;
