//! The calls that only the active controller answers.

mod brokers;
mod envelope;
mod leaders;
mod reassignments;

pub(super) use envelope::forward;
