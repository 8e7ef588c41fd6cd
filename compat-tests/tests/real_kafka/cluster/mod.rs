//! Three Ferry processes as one cluster.

mod faults;
mod migration;
mod stock_kafka;
pub mod traffic;
