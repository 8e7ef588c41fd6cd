//! The decisions of a partition's leader and followers, without I/O.

mod follower;
mod leader;
mod position;
mod recovery;
#[cfg(test)]
mod tests;
mod throttle;

pub use follower::{Repair, repair_divergence, repair_out_of_range, repair_overlap};
pub use leader::{FollowerFetch, Leader};
pub use position::{FetchPosition, LogOutline, check_epoch, end_of_epoch};
pub use recovery::{LogEnd, ReadReplicaRequest, ReadReplicaResponse, Verdict, Witness, judge_ends};
pub use throttle::Throttle;
