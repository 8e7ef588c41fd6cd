//! Reads and changes the two clusters.
//!
//! `cluster` is one of them, and `migration` is both with the playbook. `observe`, `clients`,
//! `applications` and `records` gather the facts for `judge`. `mirror`, `fence`, `lease`,
//! `replay`, `workers` and `writer` make changes.

pub mod applications;
pub mod clients;
mod cluster;
mod failback;
pub mod fence;
mod forwarding;
mod last_observation;
mod lease;
mod librdkafka;
pub mod log;
mod migration;
mod mirror;
pub mod observe;
pub mod records;
pub mod replay;
pub mod workers;
pub mod writer;
mod zookeeper;

pub use cluster::Cluster;
pub use forwarding::Reach;
pub use lease::Lease;
pub use migration::Migration;
pub use zookeeper::ZooKeeper;
