//! A partition's log, in Apache Kafka 4's file formats.
//!
//! A [`Log`] is the one owner of a partition's folder. Any number of [`LogReader`]s read beside
//! it. Every call may block on the disk, and none reads a clock.

mod cache;
pub mod checkpoint;
mod compaction;
mod config;
mod device;
mod disk;
mod disk_state;
mod epoch_order;
mod epochs;
mod error;
mod future;
mod holes;
mod index;
mod inventory;
mod layout;
mod log;
mod producers;
mod reader;
mod scanner;
mod scrub;
mod segment;
mod snapshots;
mod staged;
mod survey;
#[cfg(test)]
mod tests;
mod tidy;
mod timestamps;

pub use cache::FileCache;
pub use compaction::{Cleaned, Compaction, SourceHolds};
pub use config::LogConfig;
pub use device::{Device, FileChange, install_device};
pub use disk::{evict, explain, sync_dir, write_atomically};
pub use disk_state::DiskState;
pub use epochs::{EpochEnd, Epochs};
pub use error::LogError;
pub use future::{Contents, FutureLog, Progress, left_by, settle_moves};
pub use holes::has_holes;
pub use index::AbortedTransaction;
pub use inventory::remove_inventory;
pub use layout::{forget_topic_id, read_topic_id, remove_partition_dir};
pub use log::{Appended, Expired, Log, PartitionState, Patch, Recovery, Salvage, SyncJob, Synced};
pub use producers::{Origin, Producer};
pub use reader::{Checked, FileSlice, Isolation, LogOffsets, LogReader, Read, TimestampedOffset};
pub use scrub::Scrub;
