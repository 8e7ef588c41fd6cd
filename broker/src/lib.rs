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
//!
//! A request passes from `network` through `routing` to `api`. `server` builds every part, and no
//! module imports one that imports it.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod api;
mod broker;
mod config;
mod controller;
mod descriptors;
mod format;
mod handover;
mod lifecycle;
mod logging;
mod metadata_publisher;
mod network;
mod ops;
mod process;
mod quorum;
mod reconfiguration;
mod request;
mod routing;
mod server;

pub use broker::{Broker, check_handover, handover, handover_to};
pub use config::{BrokerConfig, ConfigError, Conversion, convert_config};
pub use format::{FormatOptions, format};
pub use handover::{HandoverReport, KafkaVersion};
pub use logging::start_logging;
pub use process::serve;

pub use server::BrokerError;
