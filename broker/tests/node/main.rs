//! Tests of a whole node, through its sockets. One binary, because linking is slow.
#![allow(clippy::unwrap_used)]

mod admin;
mod cluster;
mod configs;
mod fetch;
mod frames;
mod groups;
mod handover;
mod limits;
mod listeners;
mod log_dirs;
mod log_offsets;
mod maintenance;
mod manual;
mod mirror;
mod process;
mod produce;
mod security;
mod support;
mod transactions;
