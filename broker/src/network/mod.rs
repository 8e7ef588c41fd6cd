//! Listeners and connections: bytes in, frames to the handlers, bytes out.

mod connection;
mod limits;
mod listener;
mod login;
mod outgoing;

pub(crate) use limits::NetworkLimits;
pub(crate) use listener::{BoundListener, bind};
pub(crate) use outgoing::{Outgoing, Part};
