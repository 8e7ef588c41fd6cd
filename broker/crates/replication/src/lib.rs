//! The decisions of a partition's leader and followers, without I/O.

mod follower;
mod leader;
#[cfg(test)]
mod tests;
mod throttle;

pub use follower::{Repair, repair_divergence, repair_out_of_range};
pub use leader::{FollowerFetch, Leader};
pub use throttle::Throttle;
