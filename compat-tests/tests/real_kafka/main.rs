//! Ferry against real Apache Kafka and real clients. `compat-tests/run` builds what these need.

mod applications;
mod benchmark;
mod checks;
mod clients;
mod differential;
mod dump_log;
mod failover;
mod lived_in;
mod migration;
mod mirror_tool;
mod tools;
mod transactions;
