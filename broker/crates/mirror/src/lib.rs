//! Cluster mirroring's decisions. No I/O happens here: the broker's drivers act on the results.
//!
//! A partition's [`Lifecycle`] says when it is fetched and how it stops, and keeps its state in a
//! [`StateShard`]. While it is fetched, its [`Cursor`] turns the source's replies into writes.

mod config;
mod cursor;
mod failure;
mod filter;
mod group_offsets;
mod lifecycle;
mod state;
mod topic_configs;

pub use config::{FetchConfig, MirrorConfig, OnTrim};
pub use cursor::{Advance, BatchMark, Cursor, Reply, Write, cannot_follow};
pub use failure::{Failure, Halt, RetryPolicy, fence_epoch};
pub use filter::{FilterError, NameFilter, Patterns, Verdict, withdraw};
pub use group_offsets::Commit;
pub use lifecycle::{Event, Facts, Lifecycle, Step};
pub use state::{StateKey, StateShard, StoredState};
pub use topic_configs::{CopiedConfigs, SourceConfig, copy_configs};
