//! The `migrate` binary, run as users run it, against embedded brokers.

// Helpers outside `#[test]` functions may fail by panicking too.
#![allow(clippy::unwrap_used)]

mod account;
mod bad_input;
mod checks;
mod cluster;
mod fence;
mod preflight;
mod promotion;
mod resume;
mod rollback;
mod shipped;
mod steps;
mod watching;
mod workspace;
