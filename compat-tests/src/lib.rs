//! What the tests and the benchmark against real Apache Kafka are made of.
//!
//! [`Kafka`], [`Ferry`] and [`FerryCluster`] are the servers, and [`Client`] talks to any. [`Java`] runs any main
//! class of a Kafka release, [`Process`] any other program, and [`Playbook`] runs `migrate`.
//! [`Disk`] and [`Links`] fail on demand.
//! Dropping a value ends what it started and, in a failing test, shows the end of its log.

mod client;
mod closing;
mod disk;
mod ferry;
mod ferry_cluster;
mod java;
mod kafka;
mod librdkafka;
mod links;
mod long_link;
mod narrow_links;
mod output;
mod playbook;
mod ports;
mod process;
mod scratch;
pub mod stores;
mod tmpfs;
mod usage;
mod valve;
mod wait;

pub use client::{Client, RawLog};
pub use closing::Closing;
pub use disk::{Disk, DiskFault};
pub use ferry::Ferry;
pub use ferry_client::Isolation;
pub use ferry_cluster::{FerryCluster, FerryClusterBuilder};
pub use java::{
    Java, Jvm, KAFKA_2_1, KAFKA_2_4, KAFKA_2_8, KAFKA_3_9, KAFKA_4_1, KAFKA_4_4, Version,
};
pub use kafka::{Kafka, KafkaBuilder};
pub use librdkafka::{Record, Transactor, Writer};
pub use links::Links;
pub use long_link::LongLink;
pub use narrow_links::NarrowLinks;
pub use output::{Output, hide_logs};
pub use playbook::Playbook;
pub use ports::Port;
pub use process::{Process, binary, curl};
pub use scratch::{Scratch, files_ending, log_on_disk};
pub use tmpfs::Tmpfs;
pub use usage::Usage;
pub use valve::Valve;
pub use wait::{PATIENCE, eventually};
