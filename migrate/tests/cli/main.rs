//! The `migrate` binary, run as users run it, against embedded brokers.

// Helpers outside `#[test]` functions may fail by panicking too.
#![allow(clippy::unwrap_used)]

mod bad_input;
mod checks;
mod cluster;
mod promotion;
mod resume;
mod shipped;
mod workspace;
