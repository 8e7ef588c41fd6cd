//! Cluster mirroring's decisions. No I/O happens here: the broker's drivers act on the results.

mod filter;

pub use filter::{FilterError, NameFilter, Patterns, Verdict};
