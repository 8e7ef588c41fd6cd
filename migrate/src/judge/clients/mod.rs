//! Judges who uses each cluster. `list` makes clients of what was observed and puts each in its
//! wave, and `census` says which of them have moved.

mod census;
pub mod describe;
mod facts;
mod list;

pub use census::{Census, ClientKind, MoveState, MovingClient};
pub use facts::{
    Cause, Connections, Extents, Gap, GroupActivity, LastUse, Observation, TransactionalId, Writes,
};
pub use list::{
    Caller, Client, Detail, Logged, Placement, list, producers, transactional_ids_by_producer,
};
