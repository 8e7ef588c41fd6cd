//! The client against scripted brokers on loopback.
#![allow(clippy::unwrap_used)]

mod cluster;
mod connection;
mod groups;
mod mock;
