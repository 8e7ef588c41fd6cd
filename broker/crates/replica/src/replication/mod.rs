//! The decisions of a partition's leader and followers, without I/O.

mod follower;
mod leader;
mod position;
mod recovery;
mod sync_mirror;
#[cfg(test)]
mod tests;

pub use follower::{Realignment, after_divergence, after_out_of_range, after_overlap};
pub use leader::{FollowerFetch, Leader};
pub use position::{FetchPosition, LogOutline, check_epoch, end_of_epoch};
pub use recovery::{
    LogEnd, LogEndVerdict, OffsetAndEpoch, ReadReplicaRequest, ReadReplicaResponse, judge_ends,
};
