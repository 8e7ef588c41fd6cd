//! The calls that only the active controller answers.

mod brokers;
mod directories;
mod envelope;
mod leaders;
mod reassignments;
mod voters;

pub(crate) use envelope::envelope;
