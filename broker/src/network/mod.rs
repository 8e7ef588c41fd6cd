//! Listeners and connections: bytes in, frames to the handlers, bytes out.

mod caller;
mod clients;
mod connection;
mod descriptors;
mod incoming;
mod limits;
mod listener;
mod login;
mod memory;
mod outgoing;
mod slots;
mod transfer;

pub(crate) use clients::Introduction;
pub(crate) use descriptors::Descriptors;
pub(crate) use limits::NetworkLimits;
pub(crate) use listener::{BoundListener, accept, bind};
pub(crate) use outgoing::{Outgoing, Part};
