//! Cluster mirroring's decisions. No I/O happens here: the broker's drivers act on the results.
//!
//! A partition's [`Lifecycle`] says when it is fetched and how it stops, and keeps its state in a
//! [`StateShard`]. While it is fetched, its [`Cursor`] turns the source's replies into writes.

mod acl_rules;
mod acls;
mod audit;
mod behaviour;
pub mod calls;
mod changes;
mod config;
mod cursor;
mod failure;
mod filter;
mod group_offsets;
mod lag;
mod lifecycle;
mod old_format;
mod pace;
mod rewind;
mod state;
mod topic_configs;

pub use acl_rules::AclRules;
pub use acls::acl_changes;
pub use audit::{Audit, Entry, GapWatch};
pub use behaviour::behaviour;
pub use changes::{Choice, refuse_all};
pub use config::{FetchConfig, MirrorConfig, OnTrim};
pub use cursor::{Advance, BatchMark, Cursor, Reply, Write, cannot_follow, corrupt, recreated};
pub use failure::{Failure, Halt, RetryPolicy};
pub use filter::{FilterError, MAX_PATTERNS, NameFilter, PatternLists, Patterns, Verdict};
pub use group_offsets::Commit;
pub use lag::LagClock;
pub use lifecycle::{Event, Facts, Lifecycle, Step};
pub use old_format::{convert_old_formats, has_old_format};
pub use pace::{Allowance, Haul, Link, RequestSize};
pub use rewind::{Basis, Comparison, LocalLog, Rewind, Search};
pub use state::{StateKey, StateShard, StoredState};
pub use topic_configs::{CopiedConfigs, SourceConfigs, carried_overrides, copy_configs};
