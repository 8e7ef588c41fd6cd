//! A partition's log, in Apache Kafka 4's file formats.
//!
//! A [`Log`] is the one owner of a partition's folder. Any number of [`LogReader`]s read beside
//! it. Every call may block on the disk, and none reads a clock.

mod cache;
pub mod checkpoint;
mod compaction;
mod config;
mod disk;
mod epochs;
mod error;
mod index;
mod layout;
mod log;
mod producers;
mod reader;
mod scanner;
mod segment;
mod snapshots;
#[cfg(test)]
mod tests;

pub use cache::FileCache;
pub use compaction::{Cleaned, Compaction, SourceHolds};
pub use config::LogConfig;
pub use disk::{sync_dir, write_atomically};
pub use epochs::{EpochEnd, Epochs};
pub use error::LogError;
pub use index::AbortedTransaction;
pub use layout::{read_topic_id, remove_partition_dir};
pub use log::{Appended, Expired, Log, Origin, PartitionState, Recovery, SyncJob, Synced};
pub use producers::Producer;
pub use reader::{FileSlice, Isolation, LogOffsets, LogReader, Read, TimestampedOffset};
