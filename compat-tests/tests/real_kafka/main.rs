//! Ferry against real Apache Kafka and real clients. `compat-tests/run` builds what these need.

mod applications;
mod benchmark;
mod checks;
mod clients;
mod cluster;
mod differential;
mod dump_log;
mod equality;
mod failover;
mod handover;
mod helm;
mod lived_in;
mod migration;
mod mirroring;
mod no_stop;
mod packaging;
mod playbooks;
mod properties;
mod security;
mod tools;
mod transactions;
mod tutorial;
mod way_back;
