//! Judges who uses each cluster. `list` makes clients of what was observed and puts each in its
//! wave, `routes` tells forwarded ones from direct ones, and `census` says which have moved.

mod census;
pub mod describe;
mod facts;
mod list;
mod routes;

pub use census::{Census, ClientKind, MoveState, MovingClient};
pub use facts::{
    Cause, Connections, Extents, Gap, GroupActivity, LastUse, Observation, TransactionalId, Writes,
};
pub use list::{
    Caller, Client, Detail, Logged, Placement, Route, list, producers,
    transactional_ids_by_producer,
};
pub use routes::Routes;
