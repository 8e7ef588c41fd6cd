//! What a node takes from its machine: the time, tasks, threads and sockets.
//!
//! Every driver gets these from here and from nowhere else. The simulator can therefore run the same
//! drivers as the broker: it implements the three traits of [`simulation`], and installs them.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod clock;
mod lifetime;
pub mod net;
pub mod simulation;
mod task;
pub mod thread;

pub use lifetime::{Lifetime, Restart};
pub use task::{blocking, spawn};
