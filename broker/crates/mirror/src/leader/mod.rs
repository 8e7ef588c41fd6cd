//! What the leader of a mirrored partition does. KIP-1279 calls this MirrorMetadataManager.
//!
//! | Part | Job |
//! |---|---|
//! | [`lifecycle`] | Decides, without I/O, on each partition's next step |
//! | [`manager`], [`steps`], [`task`] | Run those steps, in batches |
//! | [`alignment`], [`rewind`] | Find what a log shares with the source's, and cut the rest |
//! | [`promotion`] | Makes a partition writable: it finds the cut, seals the log and releases it |
//! | [`barrier`] | Says what a reader may be told of a copy's end |
//! | [`log_status`] | Tells the coordinator how a log stands to the source's |
//! | [`source_log`] | Reads the source for compaction and for repairs |

mod alignment;
pub(crate) mod lifecycle;
mod log_status;
pub(crate) mod manager;
mod promotion;
pub(crate) mod read_barrier;
pub(crate) mod rewind;
mod source_log;
mod steps;
mod task;
