//! A KRaft broker with cluster mirroring built in.
//!
//! ```
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! use ferry_broker::{Broker, BrokerConfig};
//!
//! let data = tempfile::tempdir()?;
//! let broker = Broker::start(BrokerConfig::standalone(&data, [("num.partitions", "3")])?).await?;
//! assert!(broker.bootstrap_servers().starts_with("127.0.0.1:"));
//! broker.shutdown().await?;
//! # Ok(()) }
//! ```

mod api;
mod broker;
mod config;
mod controller;
mod controller_link;
mod coordinators;
mod dead_brokers;
mod duties;
mod fetch_session;
mod handover;
mod membership;
mod metadata;
mod mirror;
mod network;
mod node;
mod ops;
mod peers;
mod quorum;
mod replicas;
mod replication;
mod run;
mod server;
mod storage;
mod topics;

pub use broker::{Broker, BrokerError, check_handover, format, handover, handover_to};
pub use config::{BrokerConfig, ConfigError};
pub use handover::{HandoverReport, KafkaVersion};
pub use server::serve;
