//! The group and transaction coordinators as state machines.
