//! What an operator's monitoring sees: `/metrics`, `/health` and `/ready`.

mod http;
mod metrics;
mod mirror_metrics;
mod network_metrics;

pub(crate) use http::{Observed, serve};
pub(crate) use metrics::Monitored;
