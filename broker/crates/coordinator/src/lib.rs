//! The group and transaction coordinators as state machines.

mod deadlines;
pub mod group;
mod partitioning;
mod shard;
pub mod transaction;

use deadlines::Deadlines;
pub use partitioning::partition_for;
pub use shard::{Decision, Record, Shard, Ticket, Transaction};
