//! What an operator's monitoring sees: `/metrics`, `/health` and `/ready`.

mod http;
mod metrics;
mod mirror_metrics;

pub(crate) use http::{Observed, serve};
pub(crate) use metrics::Metrics;
