//! What nodes and tools must agree on: messages, stored states, configs and filters. No I/O happens here.

pub(crate) mod acl_rules;
pub(crate) mod behaviour;
pub mod calls;
pub(crate) mod choice;
mod client_keys;
pub(crate) mod config;
pub(crate) mod failure;
pub(crate) mod filter;
pub(crate) mod state;
mod tagged;
mod tasks;
pub(crate) mod topic_configs;
